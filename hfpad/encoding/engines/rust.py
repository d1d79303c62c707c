"""The engine for fast tokenizers, and the only module that touches `tokenizers`.

It works on private copies of the backend, because the backend's truncation and padding are mutable state that every
call to the transformers tokenizer rewrites. hfpad uses neither: `tokenizers` 0.23.1 and 0.23.2 lose overflow windows,
and truncating a pair there takes quadratic memory.
"""

from __future__ import annotations

import base64
import hashlib
import json
import random
from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import tokenizers

from hfpad.arrays.convert import flatten
from hfpad.arrays.ragged import Array, Ragged
from hfpad.encoding.engines import safe_tokenizers
from hfpad.encoding.engines.base import Tokens
from hfpad.encoding.engines.offsets import cover_composed_characters, recount_spans, undo_trimming_of_prefix_spaces


class RustEngine:
    name = "tokenizers"
    has_offsets = True
    ties_to_first = False

    def __init__(self, tokenizer: Any) -> None:
        backend = tokenizer.backend_tokenizer
        backend.no_truncation()
        backend.no_padding()
        self._json: str = backend.to_str()
        self._controls = sorted(tokenizer.all_special_tokens)
        self.splits_special_tokens = bool(tokenizer.split_special_tokens)

    def __getstate__(self) -> dict[str, Any]:
        # A pickled backend forgets `encode_special_tokens`, so each process builds its own.
        return {name: vars(self)[name] for name in ("_json", "_controls", "splits_special_tokens")}

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(f"{self._json}{self._controls}{self.splits_special_tokens}".encode()).hexdigest()

    def spec(self) -> dict[str, Any]:
        """The tokenizer's `tokenizer.json`."""
        return json.loads(self._json)

    @cached_property
    def config(self) -> safe_tokenizers.Spec:
        """The `tokenizer.json` without its vocabulary and merges."""
        spec = self.spec()
        return {**spec, "model": {key: value for key, value in spec["model"].items() if key not in ("vocab", "merges")}}

    @cached_property
    def context_chars(self) -> int | None:
        return safe_tokenizers.context_chars(self.config)

    @cached_property
    def control_ids(self) -> list[int]:
        """The ids of the control tokens, which escaped text never produces."""
        added = self.config["added_tokens"]
        return [token["id"] for token in added if token["special"] or token["content"] in self._controls]

    def random_words(self, count: int) -> list[str]:
        """The text of some pieces of the vocabulary, the same ones every time."""
        ids = random.Random(0).choices(range(self._parsing_backend.get_vocab_size(with_added_tokens=False)), k=count)
        return [self._parsing_backend.decode([number]) for number in ids]

    def tokenize(self, texts: Sequence[str], *, escape: bool, spans: bool = False, words: bool = False) -> Tokens:
        backend = self._escaping_backend if escape else self._parsing_backend
        encode = backend.encode_batch if spans or words else backend.encode_batch_fast
        encodings = encode(texts, add_special_tokens=False)
        rows = [encoding.ids for encoding in encodings]
        ids = Ragged.from_lengths(flatten(rows).astype(np.int32), [len(row) for row in rows])

        numbers = flatten([encoding.word_ids for encoding in encodings]).astype(np.int32) if words else None
        return Tokens(ids, self._spans(backend, texts, encodings, ids) if spans else None, numbers)

    def _spans(self, backend: Any, texts: Sequence[str], encodings: Sequence[Any], ids: Ragged) -> Array:
        bounds = chain.from_iterable(chain.from_iterable(encoding.offsets for encoding in encodings))
        spans = ids.like(np.fromiter(bounds, np.int32, 2 * len(ids.values)).reshape(-1, 2))
        if "trim_offsets=True" in repr(backend.post_processor):
            undo_trimming_of_prefix_spaces(texts, spans, lambda index: backend.id_to_token(ids.values[index]))
        if missing := self.missing_bytes:
            for row, text in enumerate(texts):
                if len((data := text.encode()).translate(None, missing)) < len(data):
                    recount_spans(text, encodings[row].tokens, np.frombuffer(missing, np.uint8), spans[row])
        if backend.normalizer is not None:
            cover_composed_characters(texts, spans, backend.normalizer.normalize_str)
        return spans.values

    @cached_property
    def missing_bytes(self) -> bytes:
        """The bytes for which a byte-level vocabulary has no token, not even an unknown one."""
        model = self._parsing_backend.model
        if "ByteLevel" not in repr(self._parsing_backend.pre_tokenizer) or getattr(model, "unk_token", "") is not None:
            return b""
        # The alphabet spells a printable byte as itself, and the others, in order, from U+0100 up.
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        order = sorted(range(256), key=lambda byte: chr(byte) not in alphabet)
        return bytes(byte for byte, letter in zip(order, alphabet, strict=True) if model.token_to_id(letter) is None)

    @cached_property
    def _parsing_backend(self) -> Any:
        return _build(self._json, self.config, split_special_tokens=self.splits_special_tokens)

    @cached_property
    def _escaping_backend(self) -> Any:
        spec = self.spec()
        _hide_controls(spec, self._controls)
        return _build(json.dumps(spec), self.config, split_special_tokens=True)


def _build(spec: str, config: safe_tokenizers.Spec, *, split_special_tokens: bool) -> Any:
    normalizer = _with_correct_offsets(config["normalizer"])
    # Under this scheme the ids depend on the offsets, so correcting those would change the ids.
    if normalizer != config["normalizer"] and '"prepend_scheme": "first"' not in json.dumps(config["pre_tokenizer"]):
        spec = json.dumps({**json.loads(spec), "normalizer": normalizer})
    backend = tokenizers.Tokenizer.from_str(spec)
    backend.encode_special_tokens = split_special_tokens
    if isinstance(backend.post_processor, tokenizers.processors.TemplateProcessing):
        backend.post_processor = None  # With no special tokens to add, it would only copy each encoding.
    return backend


def _with_correct_offsets(normalizer: dict[str, Any] | None) -> dict[str, Any] | None:
    """Delete control characters before SentencePiece's normalizer can.

    Its offsets shift when it deletes one from the start of a text, or after a character that it expanded. Those
    that might keep two characters from combining are left to it, so the ids stay the same.
    """
    if normalizer and normalizer["type"] == "Sequence":
        return {**normalizer, "normalizers": [_with_correct_offsets(step) for step in normalizer["normalizers"]]}
    if not normalizer or normalizer["type"] != "Precompiled" or not normalizer["precompiled_charsmap"]:
        return normalizer
    normalize = tokenizers.normalizers.Precompiled(base64.b64decode(normalizer["precompiled_charsmap"])).normalize_str
    deleted = "".join(rf"\x{{{code:x}}}" for code in range(0xA0) if not normalize(chr(code)))
    pattern = rf"\A[{deleted}]+|[{deleted}]++(?![^ -~\p{{Lu}}\p{{Ll}}\p{{Han}}\p{{N}}\p{{P}}])"
    strip = {"type": "Replace", "pattern": {"Regex": pattern}, "content": ""}
    return {"type": "Sequence", "normalizers": [strip, normalizer]} if deleted else normalizer


def _hide_controls(spec: dict[str, Any], names: Sequence[str]) -> None:
    """Change `spec` in place, so that no text produces a control token.

    Not matching them as added tokens is not enough: a SentencePiece vocabulary also holds `</s>` as an ordinary
    piece. They are renamed to start with a space, which these models never see, and keep their ids and scores.
    """
    model = spec["model"]
    controls = {*names, *(token["content"] for token in spec["added_tokens"] if token["special"])}
    # BPE reaches a token only through merges, which name it; and the unknown token is found by its name.
    hidden = set() if model["type"] == "BPE" else controls - {model.get("unk_token")}

    def rename(piece: str) -> str:
        return f" {piece}" if piece in hidden else piece

    for token in spec["added_tokens"]:
        token.update(special=token["content"] in controls, content=rename(token["content"]))
    if isinstance(model["vocab"], dict):
        model["vocab"] = {rename(piece): number for piece, number in model["vocab"].items()}
    else:
        model["vocab"] = [[rename(piece), score] for piece, score in model["vocab"]]
