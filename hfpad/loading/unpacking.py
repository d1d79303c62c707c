"""Packed rows, taken apart again: a batch is always made of single sequences."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from hfpad.arrays.ragged import Array, Ragged, offsets_of
from hfpad.errors import RowError
from hfpad.loading.columns import Column, Columns, as_column, is_sequence


@dataclass(frozen=True, eq=False)
class Packs:
    """For each packed row, the lengths of its sequences."""

    sequences: Ragged

    @classmethod
    def find(cls, columns: Columns) -> Packs | None:
        """Read `seq_lengths`, or where the stock Trainer has removed that, position ids that count from 0."""
        ids = columns.values.get("input_ids")
        if not isinstance(ids, Ragged) or ids.values.ndim > 1 or not len(ids.values):
            return None
        if "seq_lengths" in columns.values:
            return cls(_checked(columns.numeric("seq_lengths"), ids))
        positions, mask = columns.values.get("position_ids"), columns.values.get("attention_mask")
        if not _is_like(positions, ids) or (isinstance(mask, Ragged) and not mask.values.all()):
            return None
        assert isinstance(positions, Ragged)
        begins = positions.like(positions.values == 0)
        lengths = np.diff(np.flatnonzero(begins.values), append=len(ids.values))
        if not np.array_equal(Ragged.from_lengths(ids.values, lengths).positions(), positions.values):
            return None
        packs = Ragged.from_lengths(lengths, begins.row_sums())
        return cls(packs) if np.array_equal(packs.row_sums(), ids.lengths) else None

    @property
    def owners(self) -> Array:
        """For each sequence, its row."""
        return self.sequences.row_numbers()

    @property
    def are_shared(self) -> bool:
        """Whether any row holds several sequences."""
        return len(self.sequences.values) > len(self.sequences)

    def unpacked(self, columns: Columns, keeps_positions: bool) -> Columns:
        """A row for each sequence."""
        ids = columns.values["input_ids"]
        assert isinstance(ids, Ragged)
        values = {name: self._column(column, ids) for name, column in columns.values.items()}
        if not keeps_positions:
            values.pop("position_ids", None)
        if "length" in values:
            values["length"] = self.sequences.values
        return Columns(values, columns.typed)

    def _column(self, column: Column, ids: Ragged) -> Column:
        if isinstance(column, Ragged):
            if _is_like(column, ids):
                return Ragged(column.values, offsets_of(self.sequences.values))
            return column.values if _is_like(column, self.sequences) else column.take(self.owners)
        if not isinstance(column, list):
            return column[self.owners]
        sizes = [len(cell) if is_sequence(cell) else -1 for cell in column]
        if sizes == self.sequences.lengths.tolist():
            return as_column([value for cell in column for value in cell])
        if sizes == ids.lengths.tolist():
            tokens, bounds = [value for cell in column for value in cell], offsets_of(self.sequences.values)
            return [tokens[start:stop] for start, stop in pairwise(bounds)]
        return [column[row] for row in self.owners]


def _is_like(column: Column | None, other: Ragged) -> bool:
    return isinstance(column, Ragged) and column.has_rows_of(other)


def _checked(sequences: Ragged | Array, ids: Ragged) -> Ragged:
    if not isinstance(sequences, Ragged) or sequences.values.ndim > 1 or sequences.values.dtype.kind not in "iu":
        raise RowError([0], "must be a list of whole numbers: the lengths of the row's sequences.", "seq_lengths")
    sequences = sequences.like(sequences.values.astype(np.int64))
    is_bad = (sequences.row_sums() != ids.lengths) | (sequences.like(sequences.values < 1).row_sums() > 0)
    if (rows := np.flatnonzero(is_bad | (ids.lengths == 0))).size:
        problem = f"is {sequences[rows[0]].tolist()}, which does not describe {ids.lengths[rows[0]]} tokens."
        raise RowError(rows, f"{problem} Do not cut or pad a packed row.", "seq_lengths")
    return sequences
