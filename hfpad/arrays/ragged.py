"""The one data structure: rows of unequal length, laid out like an Arrow list column."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]


def offsets_of(lengths: Array | Sequence[int]) -> Array:
    """`[2, 0, 3]` -> `[0, 2, 2, 5]`."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    offsets[1:] = lengths
    np.add.accumulate(offsets, out=offsets)
    return offsets


def ranges(starts: Array, lengths: Array) -> Array:
    """Many `arange`s end to end: starts `[10, 4]` and lengths `[2, 3]` -> `[10, 11, 4, 5, 6]`."""
    offsets = offsets_of(lengths)
    return np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])


def real_cells(lengths: Array, width: int, side: str = "right") -> Array:
    """The mask of a padded batch: True where rows of these lengths lie, when the padding is on `side`.

    No length is over `width`.
    """
    prefixes = _prefix_masks(width)
    if side == "right":
        return prefixes[lengths]
    if side == "left":
        return ~prefixes[width - lengths]
    before = (width - lengths) // 2
    return prefixes[before + lengths] & ~prefixes[before]


@lru_cache(maxsize=512)
def _prefix_masks(width: int) -> Array:
    """Row `n` is True in its first `n` cells. The rows are views of one array of `2 * width` bytes."""
    return sliding_window_view(np.repeat([True, False], width), width)[::-1]


@dataclass(frozen=True, eq=False)
class Ragged:
    """Row `i` is `values[offsets[i]:offsets[i + 1]]`.

    `offsets` runs from 0 to `len(values)`. `values` may have more axes, for a vector per token.
    """

    values: Array
    offsets: Array

    @classmethod
    def from_lengths(cls, values: Array, lengths: Array | Sequence[int]) -> Ragged:
        return cls(values, offsets_of(lengths))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, row: int) -> Array:
        return self.values[self.offsets[row] : self.offsets[row + 1]]

    @property
    def starts(self) -> Array:
        return self.offsets[:-1]

    @property
    def lengths(self) -> Array:
        return self.offsets[1:] - self.offsets[:-1]

    def row_numbers(self) -> Array:
        """For each value, its row."""
        return np.repeat(np.arange(len(self)), self.lengths)

    def positions(self) -> Array:
        """For each value, its place in its row."""
        return ranges(np.zeros(len(self), np.int64), self.lengths)

    def has_rows_of(self, other: Ragged) -> bool:
        """Whether every row is as long as the other's."""
        return self.offsets.data == other.offsets.data

    def like(self, values: Array) -> Ragged:
        """Other values in the same rows."""
        return Ragged(values, self.offsets)

    def take(self, rows: Array) -> Ragged:
        """The given rows, in the given order."""
        lengths = self.offsets[rows + 1] - self.offsets[rows]
        return Ragged.from_lengths(self.values[ranges(self.offsets[rows], lengths)], lengths)

    def slice(self, starts: Array | int, lengths: Array) -> Ragged:
        """A part of each row."""
        return Ragged.from_lengths(self.values[ranges(self.starts + starts, lengths)], lengths)

    def lasts(self, default: Any) -> Array:
        """The last value of each row, or `default` for an empty one."""
        lasts, is_filled = np.full(len(self), default, self.values.dtype), self.lengths > 0
        lasts[is_filled] = self.values[self.offsets[1:][is_filled] - 1]
        return lasts

    def row_sums(self) -> Array:
        """The sum of each row of whole numbers or booleans."""
        return np.diff(offsets_of(self.values)[self.offsets])

    def padded(self, cells: Array, fill: Any, dtype: DTypeLike | None = None) -> Array:
        """A rectangle with the values in `cells` (see `real_cells`) and `fill` elsewhere."""
        out = np.empty(cells.shape + self.values.shape[1:], self.values.dtype if dtype is None else dtype)
        out[...] = fill
        out[cells] = self.values
        return out

    def tolist(self) -> list[list[Any]]:
        values = self.values.tolist()
        return [values[start:stop] for start, stop in pairwise(self.offsets.tolist())]


@dataclass(frozen=True, eq=False)
class Nested:
    """Rows of several sequences each: row `i` is rows `offsets[i]` up to `offsets[i + 1]` of `values`."""

    values: Ragged
    offsets: Array

    @classmethod
    def from_counts(cls, values: Ragged, counts: Array) -> Nested:
        return cls(values, offsets_of(counts))

    @property
    def lengths(self) -> Array:
        """The length of each row's longest sequence. No row is without one."""
        return np.maximum.reduceat(self.values.lengths, self.offsets[:-1])

    def tolist(self) -> list[list[Any]]:
        sequences = self.values.tolist()
        return [sequences[start:stop] for start, stop in pairwise(self.offsets.tolist())]
