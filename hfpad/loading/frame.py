"""Where the rows of a batch lie in its rectangle."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hfpad.arrays.convert import with_room_for
from hfpad.arrays.ragged import Array, Ragged
from hfpad.encoding.padder import Padder
from hfpad.errors import RowError


@dataclass(frozen=True, eq=False)
class Frame:
    """Places every column of a batch alike. Padding that the rows came with is taken off, since it may be on the
    wrong side.

    Attributes:
        input_ids: The rows as they came.
        kept: For each row, where its real tokens begin and how many there are; None if all are real.
        cells: Where those go in the batch.
    """

    input_ids: Ragged
    kept: tuple[Array, Array] | None
    cells: Array

    @classmethod
    def of(cls, input_ids: Ragged, mask: Ragged | None, padder: Padder) -> Frame:
        kept, lengths = None, input_ids.lengths
        if mask is not None and np.count_nonzero(mask.values) < len(mask.values):
            real = mask.values != 0
            starts, stops = mask.lengths, np.zeros_like(lengths)
            np.minimum.at(starts, mask.row_numbers()[real], mask.positions()[real])
            np.maximum.at(stops, mask.row_numbers()[real], mask.positions()[real] + 1)
            lengths = np.maximum(stops - starts, 0)
            kept = starts, lengths
        if np.count_nonzero(lengths) < len(lengths):
            problem = "is empty, so a model would have nothing to read. Leave it out."
            raise RowError(np.flatnonzero(lengths == 0), problem, "input_ids")
        return cls(input_ids, kept, padder.cells(lengths))

    def flat(self) -> Frame:
        """The same rows, end to end in one."""
        return replace(self, cells=np.ones((1, self.lengths.sum()), bool))

    @property
    def lengths(self) -> Array:
        """How many real tokens each row has."""
        return self.input_ids.lengths if self.kept is None else self.kept[1]

    def fits(self, column: Ragged) -> bool:
        """Whether a column has one value for each token."""
        return column is self.input_ids or column.has_rows_of(self.input_ids)

    def trimmed(self, column: Ragged, name: str, advice: str = "") -> Ragged:
        """A per-token column at the real tokens."""
        if not self.fits(column):
            lengths = self.input_ids.lengths
            rows = np.flatnonzero(column.lengths != lengths)
            raise RowError(rows, f"has {column.lengths[rows[0]]} values for {lengths[rows[0]]} tokens.{advice}", name)
        return column if self.kept is None else column.slice(*self.kept)

    def padded(self, column: Ragged, name: str, fill: Any) -> Array:
        """A per-token column as a rectangle, in a dtype that holds the fill too."""
        column = self.trimmed(column, name)
        return column.like(with_room_for(column.values, fill)).padded(self.cells, fill)

    def shifted(self, positions: Array, name: str) -> Array:
        """Labels that point at a token, moved along with their row."""
        shape = (-1, *[1] * (positions.ndim - 1))
        lengths = self.lengths.reshape(shape)
        inside = positions if self.kept is None else positions - self.kept[0].reshape(shape)
        if (outside := np.argwhere((inside < 0) | (inside >= lengths))).size:
            problem = f"points at token {positions[tuple(outside[0])]} of {lengths.flat[outside[0, 0]]}."
            raise RowError(np.unique(outside[:, 0]), f"{problem} For no answer, point at the first token.", name)
        return inside + self.cells.argmax(1).reshape(shape) if self.cells.size else positions
