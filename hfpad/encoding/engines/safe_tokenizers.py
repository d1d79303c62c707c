"""Decides from a `tokenizer.json` whether a fast engine is exact for it, and whether its texts can be split.

These are allowlists. To allow another kind of tokenizer, add a case to
`tests/encoding/engines/tokenizer_cases.py`, and check that `make sweep-engines` finds no difference on it.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence, Set
from typing import Any

Spec = Mapping[str, Any]

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD, _SYMBOLS = r"[^\r\n\p{L}\p{N}]?", r" ?[^\s\p{L}\p{N}]+"

WORD_PATTERNS = {
    "qwen2": rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}|{_SYMBOLS}[\r\n]*|{_SPACES}",
    "llama3": rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|{_SPACES}",
    "o200k": (
        rf"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?"
        rf"|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n/]*|{_SPACES}"
    ),
}
"""The patterns by which byte-level tokenizers split words, besides GPT-2's, which is built in."""

_WHITE_SPACE_PATTERN = re.compile(r"( |\\[snrt]|[\[\]|+]|\{\d,\})+")
_CONTEXT = 64


def is_byte_level_bpe(spec: Spec) -> bool:
    """Whether this is a kind on which `fastokens` gives the backend's ids."""
    model, steps = spec["model"], _steps(spec["pre_tokenizer"])
    extras = ("dropout", "unk_token", "continuing_subword_prefix", "end_of_word_suffix", "byte_fallback")
    if model["type"] != "BPE" or any(map(model.get, extras)) or not steps:
        return False
    *splits, to_bytes = steps
    known = [
        [{"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}]
        for pattern in WORD_PATTERNS.values()
    ]
    return (
        to_bytes["type"] == "ByteLevel"
        and (not splits if to_bytes["use_regex"] else splits in known and not to_bytes["add_prefix_space"])
        and _steps(spec["normalizer"]) in ([], [{"type": "NFC"}])
        and not _strips_into_another(spec["added_tokens"])
        and (bool(_steps(spec["normalizer"])) or _match_in_one_pass(spec["added_tokens"]))
    )


def is_bert_wordpiece(spec: Spec) -> bool:
    """Whether this is a kind on which `tokie` gives the backend's ids."""
    model = spec["model"]
    usual = {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True, "strip_accents": None}
    return (
        model["type"] == "WordPiece"
        and (model["continuing_subword_prefix"], model["max_input_chars_per_word"]) == ("##", 100)
        and spec["pre_tokenizer"] == {"type": "BertPreTokenizer"}
        and spec["normalizer"] in ({**usual, "lowercase": True}, {**usual, "lowercase": False})
        and all(map(_is_plain_added_token, spec["added_tokens"]))
    )


def has_independent_words(spec: Spec) -> bool:
    """Whether this is a Unigram tokenizer whose ids for a text are those of its words, joined."""
    steps = _steps(spec["pre_tokenizer"])
    return (
        spec["model"]["type"] == "Unigram"
        and [step["type"] for step in _steps(spec["normalizer"])] in ([], ["Precompiled"])
        and [step["type"] for step in steps] == ["WhitespaceSplit", "Metaspace"]
        and steps[1]["prepend_scheme"] != "first"
        and all(map(_stays_within_a_word, spec["added_tokens"]))
    )


def _stays_within_a_word(token: Spec) -> bool:
    """An added token spans a space if it holds one, strips those after it, or is normalized into one."""
    return not token["rstrip"] and bool(re.fullmatch("[!-~]+" if token["normalized"] else r"\S+", token["content"]))


def _is_plain_added_token(token: Spec) -> bool:
    """`tokie` misreads added tokens that are `single_word`, one character long, or changed by more than lowercasing."""
    return not token["single_word"] and bool(re.fullmatch("[!-~]{2,}", token["content"]))


def _strips_into_another(tokens: Sequence[Spec]) -> bool:
    """Whether an added token could swallow the white space that another starts with. Even the backend fails at it."""
    return any(token["rstrip"] for token in tokens) and any(token["content"][:1].isspace() for token in tokens)


def _match_in_one_pass(tokens: Sequence[Spec]) -> bool:
    """Whether matching all added tokens at once, as `fastokens` does with no normalizer, gives the backend's result.

    The backend matches the raw ones first, and the normalized ones in the rest. That is the same if they never overlap.
    """
    raw, normalized = ({t["content"] for t in tokens if t["normalized"] == flag} for flag in (False, True))
    if not raw or not normalized:
        return True
    sees_neighbours = any(t["single_word"] or t["content"] != t["content"].strip() for t in tokens)
    return not (sees_neighbours or _can_start_inside(raw, normalized) or _can_start_inside(normalized, raw))


def _can_start_inside(inner: Set[str], outer: Set[str]) -> bool:
    heads = {token[:stop] for token in inner for stop in range(1, len(token) + 1)}
    tails = {token[start:] for token in outer for start in range(len(token))}
    return any(tail in heads or any(tail[:stop] in inner for stop in range(len(tail))) for tail in tails)


def context_chars(spec: Spec) -> int | None:
    """How many characters on each side decide whether a word ends at some place. None if it is unbounded."""
    if not all(map(_is_local, [*_steps(spec["normalizer"]), *_steps(spec["pre_tokenizer"])])):
        return None
    return _CONTEXT + max((len(token["content"]) for token in spec["added_tokens"]), default=0)


def _is_local(step: Spec) -> bool:
    """Whether a step looks only at nearby characters. A pattern such as `<[^>]*>` does not, nor does `FixedLength`."""
    pattern = step.get("pattern", {})
    if regex := pattern.get("Regex"):
        return regex in WORD_PATTERNS.values() or bool(_WHITE_SPACE_PATTERN.fullmatch(regex))
    return step["type"] != "FixedLength" and len(pattern.get("String", "")) < _CONTEXT


def _steps(stage: Spec | None) -> list[Spec]:
    """A normalizer or a pre-tokenizer as a flat list."""
    if stage is None:
        return []
    if stage["type"] != "Sequence":
        return [stage]
    return [step for part in stage.get("normalizers", stage.get("pretokenizers")) for step in _steps(part)]
