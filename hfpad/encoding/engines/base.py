"""The interface of an engine, which tokenizes whole texts with no special tokens, truncation or padding."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from hfpad.arrays.ragged import Array, Ragged, ranges


@dataclass(frozen=True, eq=False)
class Tokens:
    """The tokens of some texts.

    Attributes:
        spans: For each value of `ids`, its character offsets, as start and stop. None unless asked for.
        words: For each value of `ids`, its word id. None unless asked for.
    """

    ids: Ragged
    spans: Array | None = None
    words: Array | None = None

    @classmethod
    def joined(cls, parts: Sequence[Tokens]) -> Tokens:
        """Concatenate the rows of one or more parts."""

        def chained(arrays: Sequence[Any]) -> Any:
            return None if arrays[0] is None else np.concatenate(arrays)

        ids = Ragged.from_lengths(chained([p.ids.values for p in parts]), chained([p.ids.lengths for p in parts]))
        return cls(ids, chained([part.spans for part in parts]), chained([part.words for part in parts]))

    def take(self, rows: Array) -> Tokens:
        """The given rows, in the given order."""
        lengths = self.ids.lengths[rows]
        places = ranges(self.ids.starts[rows], lengths)
        spans, words = (None if values is None else values.take(places, 0) for values in (self.spans, self.words))
        return Tokens(Ragged.from_lengths(self.ids.values.take(places), lengths), spans, words)


class Engine(Protocol):
    """Turns texts into ids. A call changes no setting, so threads can share an engine."""

    has_offsets: bool
    ties_to_first: bool
    """Whether `longest_first` truncation favours the first text of a pair in a tie. See `plan_cuts`."""

    @property
    def name(self) -> str:
        """The name of the library that tokenizes large jobs which need no offsets."""

    @property
    def context_chars(self) -> int | None:
        """How many characters on each side decide whether a text can be split at a place. None if it never can."""

    @property
    def fingerprint(self) -> str:
        """Changes whenever the ids could, and is the same in every process."""

    def tokenize(self, texts: Sequence[str], *, escape: bool, spans: bool = False, words: bool = False) -> Tokens:
        """Tokenize valid texts. With `escape`, a control token in a text is read as ordinary characters."""


class BackendError(RuntimeError):
    """The `tokenizers` library failed on a batch, by an error or a panic."""


class RustPanicError(RuntimeError):
    """A panic in a Rust extension, as an ordinary exception."""


@contextmanager
def catching_panics() -> Iterator[None]:
    """Turn a `PanicException` into a `RustPanicError`.

    It is a `BaseException`, which would pass every handler. Each extension has its own class, which cannot be imported.
    """
    try:
        yield
    except BaseException as error:
        if type(error).__name__ == "PanicException":
            raise RustPanicError(str(error)) from error
        raise
