"""The engine for fast tokenizers, and the only module that touches `tokenizers`.

It works on private copies of the backend, because the backend's truncation and padding are mutable state that every
call to the transformers tokenizer rewrites. hfpad uses neither: `tokenizers` 0.23.1 and 0.23.2 lose overflow windows,
and truncating a pair there takes quadratic memory.
"""

from __future__ import annotations

import base64
import hashlib
import json
from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import tokenizers

from hfpad.arrays.convert import flatten
from hfpad.arrays.ragged import Ragged
from hfpad.encoding.engine import Tokens
from hfpad.encoding.offsets import cover_composed_characters


class RustEngine:
    has_offsets = True
    ties_to_first = False

    def __init__(self, tokenizer: Any) -> None:
        self._json: str = tokenizer.backend_tokenizer.to_str()
        self._controls = sorted(tokenizer.all_special_tokens)
        self._splits_controls = bool(tokenizer.split_special_tokens)

    def __getstate__(self) -> dict[str, Any]:
        # A pickled backend forgets `encode_special_tokens`, so each process builds its own.
        return {name: vars(self)[name] for name in ("_json", "_controls", "_splits_controls")}

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(json.dumps([self._spec(), self._controls, self._splits_controls]).encode()).hexdigest()

    def tokenize(self, texts: Sequence[str], *, escape: bool, spans: bool = False, words: bool = False) -> Tokens:
        backend = self._escaping if escape else self._parsing
        encode = backend.encode_batch if spans or words else backend.encode_batch_fast
        encodings = encode(texts, add_special_tokens=False)
        rows = [encoding.ids for encoding in encodings]
        ids = Ragged.from_lengths(flatten(rows).astype(np.int32), [len(row) for row in rows])

        characters = None
        if spans:
            bounds = chain.from_iterable(chain.from_iterable(encoding.offsets for encoding in encodings))
            characters = np.fromiter(bounds, np.int32, 2 * len(ids.values)).reshape(-1, 2)
            if backend.normalizer is not None:
                cover_composed_characters(texts, ids.like(characters), backend.normalizer.normalize_str)
        numbers = flatten([encoding.word_ids for encoding in encodings]).astype(np.int32) if words else None
        return Tokens(ids, characters, numbers)

    @cached_property
    def _parsing(self) -> Any:
        return _build(self._spec(), split_controls=self._splits_controls)

    @cached_property
    def _escaping(self) -> Any:
        spec = self._spec()
        _hide_controls(spec, self._controls)
        return _build(spec, split_controls=True)

    def _spec(self) -> dict[str, Any]:
        return {**json.loads(self._json), "truncation": None, "padding": None}


def _build(spec: dict[str, Any], *, split_controls: bool) -> Any:
    # Under this scheme the ids depend on the offsets, so mending those would change the ids.
    if '"prepend_scheme": "first"' not in json.dumps(spec["pre_tokenizer"]):
        spec["normalizer"] = _with_true_offsets(spec["normalizer"])
    backend = tokenizers.Tokenizer.from_str(json.dumps(spec))
    backend.encode_special_tokens = split_controls
    return backend


def _with_true_offsets(normalizer: dict[str, Any] | None) -> dict[str, Any] | None:
    """Delete leading control characters before SentencePiece's normalizer can.

    When it deletes one from the start of a text, it shifts every later offset by one character.
    """
    if normalizer and normalizer["type"] == "Sequence":
        return {**normalizer, "normalizers": [_with_true_offsets(step) for step in normalizer["normalizers"]]}
    if not normalizer or normalizer["type"] != "Precompiled" or not normalizer["precompiled_charsmap"]:
        return normalizer
    normalize = tokenizers.normalizers.Precompiled(base64.b64decode(normalizer["precompiled_charsmap"])).normalize_str
    deleted = "".join(rf"\x{{{code:x}}}" for code in range(0xA0) if not normalize(chr(code)))
    strip = {"type": "Replace", "pattern": {"Regex": rf"\A[{deleted}]+"}, "content": ""}
    return {"type": "Sequence", "normalizers": [strip, normalizer]} if deleted else normalizer


def _hide_controls(spec: dict[str, Any], names: Sequence[str]) -> None:
    """Put the control tokens out of the reach of any text.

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
