"""Builds private `tokenizers` backends around a shared model.

Truncation and padding are mutable state that every call to the transformers tokenizer rewrites, so hfpad cannot use its
backend. Nor does it use those features: `tokenizers` 0.23.1 and 0.23.2 lose overflow windows, and truncating a pair
there takes quadratic memory. The model holds no such state, and is the only part that is slow to build.
"""

from __future__ import annotations

import base64
import json
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import tokenizers

from hfpad.arrays.convert import flatten
from hfpad.arrays.ragged import Ragged
from hfpad.encoding.engines.base import BackendError, RustPanicError, catching_panics
from hfpad.encoding.engines.safe_tokenizers import Spec, has_independent_words
from hfpad.encoding.engines.word_cache import WordCache, keeps_white_space

_NO_MODEL = {"type": "WordLevel", "vocab": {}, "unk_token": ""}
_PLACEHOLDER = "\U000e0ffd\U000e0f1b"  # Unassigned code points, which end a grapheme as control characters do.


@dataclass(frozen=True, eq=False)
class Backends:
    """One tokenizer as two backends, each built on first use: a lean one for ids, and one that gets offsets right.

    Attributes:
        config: The `tokenizer.json`, whose model is ignored.
        model: The `tokenizers` model, which is not copied.
    """

    config: Spec
    model: Any
    split_special_tokens: bool

    @cached_property
    def to_ids(self) -> Callable[[Sequence[str]], Ragged]:
        backend = self._build({**self.config, "post_processor": None})

        def encode(texts: Sequence[str]) -> Ragged:
            return ids_of(run(backend.encode_batch_fast, texts))

        normalize = str if backend.normalizer is None else backend.normalizer.normalize_str
        is_sampled = getattr(self.model, "alpha", None)  # Subword regularization draws each word anew.
        if has_independent_words(self.config) and keeps_white_space(normalize) and not is_sampled:
            return WordCache(encode, normalize).encode
        return encode

    @cached_property
    def with_offsets(self) -> Any:
        config = dict(self.config)
        # Under this scheme the ids depend on the offsets, so correcting those would change the ids.
        if '"prepend_scheme": "first"' not in json.dumps(config["pre_tokenizer"]):
            config["normalizer"] = _with_correct_offsets(config["normalizer"])
        backend = self._build(config)
        if isinstance(backend.post_processor, tokenizers.processors.TemplateProcessing):
            backend.post_processor = None  # With no special tokens to add, it would only copy each encoding.
        return backend

    def escaping(self, controls: Set[str], tokenizer_json: str) -> Backends:
        """Backends with which no text produces one of these control tokens.

        Not matching them as added tokens is not enough: a SentencePiece vocabulary also holds `</s>` as an ordinary
        piece. They are renamed to start with a space, which these models never see, and keep their ids and scores.
        """
        added = [{**token, "special": token["content"] in controls} for token in self.config["added_tokens"]]
        model = self.model
        if self.config["model"]["type"] != "BPE":  # BPE reaches a token only through merges, which name it.
            spec = json.loads(tokenizer_json)["model"]
            names = {name: f" {name}" for name in controls - {spec.get("unk_token")}}  # That one is found by its name.
            added = [{**token, "content": names.get(token["content"], token["content"])} for token in added]
            if isinstance(spec["vocab"], dict):
                spec["vocab"] = {names.get(piece, piece): number for piece, number in spec["vocab"].items()}
            else:
                spec["vocab"] = [(names.get(piece, piece), score) for piece, score in spec["vocab"]]
            model = tokenizers.Tokenizer.from_str(json.dumps({"model": spec})).model
        return Backends({**self.config, "added_tokens": added}, model, split_special_tokens=True)

    def _build(self, config: Spec) -> Any:
        backend = tokenizers.Tokenizer.from_str(json.dumps({**config, "model": _NO_MODEL, "added_tokens": []}))
        backend.model = self.model
        # They are numbered as when a tokenizer.json is loaded: by the model's vocabulary, or else in order after it.
        added = ({key: value for key, value in token.items() if key != "id"} for token in config["added_tokens"])
        backend.add_tokens([tokenizers.AddedToken(**token) for token in added])
        backend.encode_special_tokens = self.split_special_tokens
        return backend


def run(encode_batch: Callable[..., list[Any]], texts: Sequence[str]) -> list[Any]:
    """Call a backend's method, and turn its errors and panics into a `BackendError`."""
    try:
        with catching_panics():
            return encode_batch(texts, add_special_tokens=False)
    except Exception as error:
        if type(error) in (Exception, RustPanicError):  # The library raises a bare `Exception`.
            raise BackendError(str(error)) from error
        raise


def ids_of(encodings: Sequence[Any]) -> Ragged:
    rows = [encoding.ids for encoding in encodings]
    return Ragged.from_lengths(flatten(rows).astype(np.int32), [len(row) for row in rows])


def _with_correct_offsets(normalizer: dict[str, Any] | None) -> dict[str, Any] | None:
    """Keep SentencePiece's normalizer from deleting control characters, and delete them after it.

    Its offsets shift when it deletes one from the start of a text, or after a character that it expanded. While it
    runs, a placeholder keeps the characters on either side from combining, as the control character did.
    """
    if normalizer and normalizer["type"] == "Sequence":
        return {**normalizer, "normalizers": [_with_correct_offsets(step) for step in normalizer["normalizers"]]}
    if not normalizer or normalizer["type"] != "Precompiled" or not normalizer["precompiled_charsmap"]:
        return normalizer
    normalize = tokenizers.normalizers.Precompiled(base64.b64decode(normalizer["precompiled_charsmap"])).normalize_str
    deleted = "".join(rf"\x{{{code:x}}}" for code in range(0xA0) if not normalize(chr(code)))
    hide = {"type": "Replace", "pattern": {"Regex": f"[{deleted}]+"}, "content": _PLACEHOLDER}
    delete = {"type": "Replace", "pattern": {"String": _PLACEHOLDER}, "content": ""}
    is_needed = deleted and normalize(_PLACEHOLDER) == _PLACEHOLDER
    return {"type": "Sequence", "normalizers": [hide, normalizer, delete]} if is_needed else normalizer
