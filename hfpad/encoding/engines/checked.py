"""Runs a fast engine, and compares a sample of its ids with the `tokenizers` backend."""

from __future__ import annotations

import random
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from hfpad.arrays.ragged import Array, Ragged
from hfpad.encoding.engines.base import RustPanicError, Tokens, catching_panics
from hfpad.encoding.engines.fast import FAST_ENGINES, FastEngine, ToIds
from hfpad.encoding.engines.rust import RustEngine
from hfpad.encoding.engines.unsafe_text import unsafe_rows
from hfpad.encoding.engines.verdicts import Verdict
from hfpad.errors import EngineError, HfpadError, cite, warn

LOAD_AFTER_CHARS = 500_000
"""`"auto"` loads a fast engine after this many characters, since a smaller job would not repay the loading."""

CHECK_EVERY = 128
"""One text in this many is compared with the backend, and at least one in every call."""

_HARD_TEXTS = (
    "It's 12,345.678 -- they'LL say \"no\"!?  We've\ttabs,\r\nbreaks \n\n  and   spaces. ",
    " def camelCase_name(x1):\n        return x1**2  # <b>https://host/a_b?c=1</b>\n",
    "Naïve cafe\u0301 İstanbul ΟΔΟΣ Straße ﬁ ½ ’s\xa0Привет",
    "مرحبا हिन्दी ไทย 中文，かな 한국 \u1112\u1161\u11ab 👩\u200d🔬",
    f"{'a' * 100} {'ab' * 51} {'=' * 90}{' ' * 70}{'9' * 20}",
    " ",
    "",
)
_PROBED_TOKENS = 512


class CheckedEngine:
    """Sends a text to a fast engine if that is known to be exact for it, and otherwise to the backend.

    Args:
        choice: `"auto"`, or the name of a fast engine, which is then loaded at once and must be usable.
    """

    has_offsets = True
    ties_to_first = False

    def __init__(self, backend: RustEngine, choice: str) -> None:
        self._backend = backend
        self.choice = choice
        self._to_ids: ToIds | None = None
        self._load_was_tried = False
        self._characters = 0
        self._lock = threading.Lock()
        if choice != "auto":
            self._to_ids, self._load_was_tried = self._load(FAST_ENGINES[choice]), True

    def __reduce__(self) -> tuple[Any, ...]:
        # Leave out the loaded engine: each process loads its own, and loading must not change the hash in `datasets`.
        return CheckedEngine, (self._backend, "auto"), {"choice": self.choice}

    @property
    def name(self) -> str:
        fast = self._candidate()
        return fast.name if fast and self._loaded(fast) else self._backend.name

    @property
    def fingerprint(self) -> str:
        # The ids should be the same, but engine="tokenizers" must never get rows that a fast engine cached.
        fast = self._candidate()
        return self._backend.fingerprint + (f" {fast.name} {fast.version}" if fast else "")

    @property
    def context_chars(self) -> int | None:
        return self._backend.context_chars

    def expect(self, characters: int) -> None:
        """Say that a job of about this size is starting, so that a large one starts with the fast engine."""
        if characters >= LOAD_AFTER_CHARS:
            self._characters = characters

    def retire(self) -> None:
        """Stop using the fast engine."""
        self.choice = self._backend.name

    def tokenize(self, texts: Sequence[str], *, escape: bool, spans: bool = False, words: bool = False) -> Tokens:
        to_ids = None if spans or words or not texts else self._engine_for(texts)
        if to_ids is None:
            return self._backend.tokenize(texts, escape=escape, spans=spans, words=words)

        for_backend = unsafe_rows(texts, self._backend.missing_bytes)
        try:
            with catching_panics():
                ids = to_ids(_with_blanks(texts, for_backend))
        except RustPanicError as error:
            warn(f"{self.name} panicked with {cite(str(error))}. The tokenizers backend does the rest of the work.")
            self.retire()
            return self._backend.tokenize(texts, escape=escape)
        except ValueError:  # It refused the batch, as at a limit of its regex library. Earlier rows are not affected.
            return self._backend.tokenize(texts, escape=escape)
        if escape or self._backend.splits_special_tokens:
            for_backend |= self._has_control_token(ids)  # Escaping changes no other text.

        unsafe, fast_rows = np.flatnonzero(for_backend), np.flatnonzero(~for_backend)
        sample = fast_rows[len(ids.values) % min(len(fast_rows) or 1, CHECK_EVERY) :: CHECK_EVERY]
        expected = self._backend.tokenize([texts[row] for row in (*unsafe, *sample)], escape=escape).ids
        for number, row in enumerate(sample, len(unsafe)):
            if not np.array_equal(ids[row], expected[number]):
                raise self._mismatch_error(texts[row])
        if not unsafe.size:
            return Tokens(ids)
        order = np.arange(len(texts))
        order[unsafe] = len(texts) + np.arange(len(unsafe))
        return Tokens.joined([Tokens(ids), Tokens(expected)]).take(order)

    def _has_control_token(self, ids: Ragged) -> Array:
        return ids.like(np.isin(ids.values, self._backend.control_ids)).row_sums() > 0

    def _engine_for(self, texts: Sequence[str]) -> ToIds | None:
        if self.choice == "auto" and not self._load_was_tried:
            self._characters += sum(map(len, texts))
            if self._characters < LOAD_AFTER_CHARS:
                return None
        fast = self._candidate()
        return self._loaded(fast) if fast else None

    def _candidate(self) -> FastEngine | None:
        """The fast engine for this kind of tokenizer, if it is installed and wanted."""
        wanted = (fast for fast in FAST_ENGINES.values() if self.choice in ("auto", fast.name))
        return next((fast for fast in wanted if fast.is_installed and fast.supports(self._backend.config)), None)

    def _loaded(self, fast: FastEngine) -> ToIds | None:
        with self._lock:
            if not self._load_was_tried:
                try:
                    self._to_ids = self._load(fast)
                except HfpadError:
                    self._to_ids = None
                self._load_was_tried = True
        return self._to_ids

    def _load(self, fast: FastEngine) -> ToIds:
        """Load a fast engine and compare it with the backend on the probe texts. Raises if it cannot be used."""
        if not fast.is_installed:
            raise HfpadError(f"engine={fast.name!r} needs {fast.name} {fast.version}. Install hfpad[fast].")
        if not fast.supports(self._backend.config):
            raise HfpadError(f"{fast.name} is not known to be exact for this kind of tokenizer. Use engine='auto'.")
        verdict = Verdict(self.fingerprint)
        passed = verdict.read()
        if passed is False and self.choice == "auto":  # A named engine is probed again, to show what it misreads.
            raise HfpadError(f"{fast.name} failed its probe before.")
        probes = [] if passed else _probe_texts(self._backend)
        try:
            with catching_panics():
                to_ids = fast.load(self._backend.json_for_ids())
                ids = to_ids(probes)
            expected = self._backend.tokenize(probes, escape=False).ids
        except Exception as error:  # This may be a full disk, so it is not remembered.
            raise HfpadError(f"{fast.name} cannot read this tokenizer: {error}. Use engine='auto'.") from error
        compared = np.flatnonzero(~(self._has_control_token(ids) & self._backend.splits_special_tokens)).tolist()
        wrong = [probes[row] for row in compared if not np.array_equal(ids[row], expected[row])]
        verdict.write(passed=not wrong)
        if wrong:
            raise HfpadError(f"{fast.name} gives wrong ids for {cite(wrong[0])}. Use engine='auto'.")
        return to_ids

    def _mismatch_error(self, text: str) -> EngineError:
        name = self.name
        self.retire()
        return EngineError(
            f"{name} gave wrong ids for {cite(text)}, and only a sample of its rows was checked. "
            "Discard what it made, and make it again with engine='tokenizers'."
        )


def _with_blanks(texts: Sequence[str], is_blank: Array) -> Sequence[str]:
    if not is_blank.any():
        return texts
    return ["" if blank else text for text, blank in zip(texts, is_blank.tolist(), strict=True)]


def _probe_texts(backend: RustEngine) -> Sequence[str]:
    """Hard text, pieces of the vocabulary, and each added token beside letters, spaces and itself."""
    added = [token["content"] for token in backend.config["added_tokens"]]
    added = random.Random(0).sample(added, min(len(added), _PROBED_TOKENS))
    probes = [
        *_HARD_TEXTS,
        *backend.random_words(_PROBED_TOKENS),
        *(f"{token} a{token}b  {token}  c {token.upper()} {token.lower()}.{token}{token}" for token in added),
    ]
    return _with_blanks(probes, unsafe_rows(probes, backend.missing_bytes))
