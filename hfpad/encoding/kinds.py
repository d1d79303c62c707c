"""What hfpad knows to be true of a kind of tokenizer, told from its `tokenizer.json`.

Everything here is a list of what is known to be safe. A kind joins it with a case in `tests/kinds.py`, once
`python -m tests.sweep_engines` finds no difference on that case.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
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
        and all(map(_is_simple, spec["added_tokens"]))
    )


def _is_simple(token: Spec) -> bool:
    """`tokie` has other word boundaries, and misses an added token that is changed by more than its case."""
    return not token["single_word"] and bool(re.fullmatch("[!-~]+", token["content"]))


def reach(spec: Spec) -> int | None:
    """How many characters on each side decide whether a word ends at some place. None if there is no telling."""
    if not all(map(_is_local, [*_steps(spec["normalizer"]), *_steps(spec["pre_tokenizer"])])):
        return None
    return _CONTEXT + max((len(token["content"]) for token in spec["added_tokens"]), default=0)


def _is_local(step: Spec) -> bool:
    """A pattern such as `<[^>]*>` can look any distance ahead, and `FixedLength` counts from the start."""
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
