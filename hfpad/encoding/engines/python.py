"""The engine for tokenizers with no fast backend: slower, and without offsets."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from hfpad.arrays.convert import flatten
from hfpad.arrays.ragged import Ragged
from hfpad.encoding.engines.base import Tokens
from hfpad.errors import HfpadError


class PythonEngine:
    name = "python"
    context_chars = None
    has_offsets = False
    ties_to_first = True

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    @cached_property
    def fingerprint(self) -> str:
        tokenizer = self._tokenizer
        merges = getattr(tokenizer, "bpe_ranks", None)
        state = (type(tokenizer), sorted(tokenizer.get_vocab().items()), sorted(tokenizer.init_kwargs.items()), merges)
        return hashlib.sha256(repr(state).encode()).hexdigest()

    def tokenize(self, texts: Sequence[str], *, escape: bool, spans: bool = False, words: bool = False) -> Tokens:
        tokenizer = self._tokenizer
        if spans or words:
            raise HfpadError(
                f"This needs character offsets, and {type(tokenizer).__name__} has no fast backend to give them. "
                "Use a tokenizer that has a tokenizer.json."
            )
        options = {"split_special_tokens": True} if escape else {}
        rows = [tokenizer.encode(text, add_special_tokens=False, verbose=False, **options) for text in texts]
        return Tokens(Ragged.from_lengths(flatten(rows).astype(np.int32), [len(row) for row in rows]))
