"""A stock tokenizer can change at any time, and a setup never does. This keeps the second in step with the first."""

from __future__ import annotations

import contextlib
import threading
from dataclasses import replace
from typing import Any

from hfpad.auto.stock_call import run
from hfpad.encoding.engines.copies import copy_tokenizer, state_of, unshare_model
from hfpad.encoding.setup import Setup
from hfpad.encoding.unknown_tokens import RARE_LETTERS
from hfpad.encoding.vocabulary import Vocabulary
from hfpad.modeling.facts.model_facts import ModelFacts
from hfpad.policies import PadToken, Policy

COPY_AFTER_CHARS = 100_000
"""A vocabulary is made for speed alone only once so much text has come without a change to the tokenizer."""


class Snapshots:
    """The vocabulary and the setup of a tokenizer, made on demand and again after it has changed.

    A pickled copy is empty, so that use never changes a cache key.

    Attributes:
        lock: Held while the stock tokenizer is in use, since each of its calls rewrites the backend's settings.
    """

    def __init__(self, engine: str) -> None:
        self.lock = threading.RLock()
        self.engine = engine
        self._has_lent = False
        self._model_may_differ = False
        self._model_hash: int | None = None
        self.forget()

    def __reduce__(self) -> tuple[type[Snapshots], tuple[str]]:
        return Snapshots, (self.engine,)

    def forget(self) -> None:
        """Start again, as after a change that `state_of` cannot see."""
        self._state: list[Any] | None = None
        self._vocabulary: Vocabulary | None = None
        self.latest_setup: Setup | None = None
        self._setup_key: tuple[Any, ...] = ()
        self._characters = 0
        self._has_unknown_tokens: bool | None = None

    def has_unknown_tokens(self, tokenizer: Any) -> bool:
        """Whether the tokenizer has text that it cannot spell. One that is made of bytes has none."""
        if self._has_unknown_tokens is None:
            self._has_unknown_tokens = False
            # A backend with no unknown token raises on such text, and some tokenizers take no plain text at all.
            with self.lock, contextlib.suppress(Exception):
                ids = run(tokenizer, tokenizer.encode, {"text": RARE_LETTERS, "add_special_tokens": False})
                self._has_unknown_tokens = tokenizer.unk_token_id in ids
        return self._has_unknown_tokens

    def lend_backend(self, tokenizer: Any) -> Any:
        """The tokenizer's backend, for a user who may change it. From now on no copy shares its model."""
        with self.lock:
            backend = tokenizer.backend_tokenizer
            if not self._has_lent:
                unshare_model(backend)
            self._has_lent = self._model_may_differ = True
            return backend

    def with_copy(self, tokenizer: Any) -> tuple[Any, Snapshots]:
        """A copy of the tokenizer, and snapshots for it that start with this vocabulary and its loaded engine."""
        other = Snapshots(self.engine)
        with self.lock:
            copy = self._copy(tokenizer)
            self._notice_changes(tokenizer)
            other._state, other._vocabulary = [*state_of(copy), None], self._vocabulary
        return copy, other

    def repays(self, tokenizer: Any, characters: int) -> bool:
        """Count a batch, and say whether the vocabulary is worth having for it.

        A program that changes the tokenizer before each batch, as with `src_lang`, thus never waits for one.
        """
        with self.lock:
            self._notice_changes(tokenizer)
            before, self._characters = self._characters, self._characters + characters
            return self._vocabulary is not None or before >= COPY_AFTER_CHARS

    def vocabulary(self, tokenizer: Any, pad_token: PadToken) -> Vocabulary:
        with self.lock:
            self._notice_changes(tokenizer)
            if self._vocabulary is None:
                self._vocabulary = Vocabulary(self._copy(tokenizer), pad_token, self.engine)
            self._vocabulary = self._vocabulary.with_pad_token(pad_token)
            return self._vocabulary

    def setup(self, tokenizer: Any, policy: Policy, facts: ModelFacts) -> Setup:
        with self.lock:
            vocabulary = self.vocabulary(tokenizer, policy.pad_token)
            if tokenizer.padding_side != (policy.padding.side or vocabulary.tokenizer.padding_side):
                policy = replace(policy, padding=replace(policy.padding, side=tokenizer.padding_side))
            key = (vocabulary, policy, facts)
            if self.latest_setup is None or key != self._setup_key:
                self.latest_setup, self._setup_key = Setup.resolve(*key), key
            return self.latest_setup

    def _copy(self, tokenizer: Any) -> Any:
        return copy_tokenizer(tokenizer, shares_model=not self._has_lent)

    def _notice_changes(self, tokenizer: Any) -> None:
        if self._model_may_differ:  # Reading the whole model takes too long to do for every batch.
            self._model_hash = hash(tokenizer.backend_tokenizer.model.__getstate__())
            self._model_may_differ = False
        if (state := [*state_of(tokenizer), self._model_hash]) != self._state:
            self.forget()
            self._state = state
