"""A fast engine, under the eye of the tokenizer's own backend."""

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
from hfpad.encoding.engines.unsafe_text import in_doubt
from hfpad.errors import EngineError, HfpadError, show
from hfpad.ledger import warn

WORTH_LOADING = 500_000
"""How many characters go by before `"auto"` loads a fast engine."""

CHECK_EVERY = 128
"""One text in so many is tokenized by both engines, and at least one of every call."""

_PROBES = (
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
    """Gives a fast engine the work that it is known to get right, and the backend the rest.

    Args:
        choice: `"auto"`, or the name of a fast engine, which is then loaded at once and must be usable.
    """

    has_offsets = True
    ties_to_first = False

    def __init__(self, backend: RustEngine, choice: str) -> None:
        self._backend = backend
        self.choice = choice
        self._to_ids: ToIds | None = None
        self._is_tried = False
        self._characters = 0
        self._lock = threading.Lock()
        if choice != "auto":
            self._to_ids, self._is_tried = self._load(FAST_ENGINES[choice]), True

    def __reduce__(self) -> tuple[Any, ...]:
        # Each process loads its own, and use does not change a cache key.
        return CheckedEngine, (self._backend, "auto"), {"choice": self.choice}

    @property
    def name(self) -> str:
        fast = self._candidate()
        return fast.name if fast and self._loaded(fast) else self._backend.name

    @property
    def fingerprint(self) -> str:
        # The ids are the same, but rows that were cached by a fast engine must not reach one who distrusts it.
        fast = self._candidate()
        return self._backend.fingerprint + (f" {fast.name} {fast.version}" if fast else "")

    @property
    def reach(self) -> int | None:
        return self._backend.reach

    def retire(self) -> None:
        """Leave everything to the backend from now on."""
        self.choice = self._backend.name

    def tokenize(self, texts: Sequence[str], *, escape: bool, spans: bool = False, words: bool = False) -> Tokens:
        to_ids = None if spans or words or not texts else self._worth_using(texts)
        if to_ids is None:
            return self._backend.tokenize(texts, escape=escape, spans=spans, words=words)

        is_left = in_doubt(texts, self._backend.lacking_bytes)
        try:
            with catching_panics():
                ids = to_ids(_blanked(texts, is_left))
        except RustPanicError as error:
            warn(f"{self.name} panicked with {show(str(error))}. The tokenizers backend does the rest of the work.")
            self.retire()
            return self._backend.tokenize(texts, escape=escape)
        except ValueError:  # It gave up, as at the limits of its pattern matcher, which casts no doubt on other rows.
            return self._backend.tokenize(texts, escape=escape)
        if escape or self._backend.splits_controls:
            is_left |= self._holds_control(ids)  # Escaping changes no other text.

        left, made = np.flatnonzero(is_left), np.flatnonzero(~is_left)
        sample = made[len(ids.values) % min(len(made) or 1, CHECK_EVERY) :: CHECK_EVERY]
        true = self._backend.tokenize([texts[row] for row in (*left, *sample)], escape=escape).ids
        for number, row in enumerate(sample, len(left)):
            if not np.array_equal(ids[row], true[number]):
                raise self._failure(texts[row])
        if not left.size:
            return Tokens(ids)
        order = np.arange(len(texts))
        order[left] = len(texts) + np.arange(len(left))
        return Tokens.joined([Tokens(ids), Tokens(true)]).take(order)

    def _holds_control(self, ids: Ragged) -> Array:
        return ids.like(np.isin(ids.values, self._backend.control_ids)).row_sums() > 0

    def _worth_using(self, texts: Sequence[str]) -> ToIds | None:
        if self.choice == "auto" and not self._is_tried:
            self._characters += sum(map(len, texts))
            if self._characters < WORTH_LOADING:
                return None
        fast = self._candidate()
        return self._loaded(fast) if fast else None

    def _candidate(self) -> FastEngine | None:
        """The fast engine for this kind of tokenizer, if it is installed and wanted."""
        wanted = (fast for fast in FAST_ENGINES.values() if self.choice in ("auto", fast.name))
        return next((fast for fast in wanted if fast.is_installed and fast.fits(self._backend.outline)), None)

    def _loaded(self, fast: FastEngine) -> ToIds | None:
        with self._lock:
            if not self._is_tried:
                try:
                    self._to_ids = self._load(fast)
                except HfpadError:
                    self._to_ids = None
                self._is_tried = True
        return self._to_ids

    def _load(self, fast: FastEngine) -> ToIds:
        """Load an engine and probe it with this very tokenizer, or say why it cannot be used."""
        if not fast.is_installed:
            raise HfpadError(f"engine={fast.name!r} needs {fast.name} {fast.version}. Install hfpad[fast].")
        if not fast.fits(self._backend.outline):
            raise HfpadError(f"{fast.name} is not known to be exact for this kind of tokenizer. Use engine='auto'.")
        probes = _probes(self._backend)
        try:
            with catching_panics():
                to_ids = fast.load(self._backend.spec())
                ids = to_ids(probes)
        except Exception as error:
            raise HfpadError(f"{fast.name} cannot read this tokenizer: {error}. Use engine='auto'.") from error
        true = self._backend.tokenize(probes, escape=False).ids
        for row in np.flatnonzero(~(self._holds_control(ids) & self._backend.splits_controls)).tolist():
            if not np.array_equal(ids[row], true[row]):
                raise HfpadError(f"{fast.name} gives wrong ids for {show(probes[row])}. Use engine='auto'.")
        return to_ids

    def _failure(self, text: str) -> EngineError:
        name = self.name
        self.retire()
        return EngineError(
            f"{name} gave wrong ids for {show(text)}, and only a sample of its rows was checked. "
            "Discard what it made, and make it again with engine='tokenizers'."
        )


def _blanked(texts: Sequence[str], is_blank: Array) -> Sequence[str]:
    if not is_blank.any():
        return texts
    return ["" if blank else text for text, blank in zip(texts, is_blank.tolist(), strict=True)]


def _probes(backend: RustEngine) -> Sequence[str]:
    """Hard text, pieces of the vocabulary, and the added tokens in every kind of place."""
    added = [token["content"] for token in backend.outline["added_tokens"]]
    added = random.Random(0).sample(added, min(len(added), _PROBED_TOKENS))
    probes = [
        *_PROBES,
        *backend.random_words(_PROBED_TOKENS),
        *(f"{token} a{token}b  {token}  c {token.upper()} {token.lower()}.{token}{token}" for token in added),
    ]
    return _blanked(probes, in_doubt(probes, backend.lacking_bytes))
