"""Packed rows, taken apart again: a batch is always made of single sequences."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from hfpad.arrays.ragged import Array, Ragged, offsets_of, ranges
from hfpad.batches.layout import SEQ_LENGTHS, layout_of
from hfpad.collating.columns import Columns, Values, as_column, is_sequence
from hfpad.data.foreign_rows import packed_per
from hfpad.errors import RowError
from hfpad.schema import Column, Schema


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
        if SEQ_LENGTHS in columns.values:
            _complete(columns, ids)
            return cls(_checked(columns.numeric(SEQ_LENGTHS), ids))
        positions, mask = columns.values.get("position_ids"), columns.values.get("attention_mask")
        if not isinstance(positions, Ragged) or (isinstance(mask, Ragged) and not mask.values.all()):
            return None
        lengths = layout_of({"input_ids": ids.values, "position_ids": positions.values}).lengths
        if not np.array_equal(ranges(np.zeros_like(lengths), lengths), positions.values):
            return None
        packs = Ragged(lengths, offsets_of(lengths).searchsorted(ids.offsets))
        return cls(packs) if np.array_equal(packs.row_sums(), ids.lengths) else None

    @property
    def owners(self) -> Array:
        """For each sequence, its row."""
        return self.sequences.row_numbers()

    @property
    def are_shared(self) -> bool:
        """Whether any row holds several sequences."""
        return len(self.sequences.values) > len(self.sequences)

    def unpacked(self, columns: Columns, declared: Schema, *, keeps_positions: bool) -> Columns:
        """A row for each sequence."""
        ids = columns.values["input_ids"]
        assert isinstance(ids, Ragged)
        values = {
            name: self._column(column, ids, declared.columns.get(name)) for name, column in columns.values.items()
        }
        if not keeps_positions:
            values.pop("position_ids", None)
        if "length" in values:
            values["length"] = self.sequences.values
        return Columns(values, columns.dtypes)

    def _column(self, column: Values, ids: Ragged, declared: Column | None) -> Values:
        if isinstance(column, np.ndarray):
            return column[self.owners]
        bounds = offsets_of(self.sequences.values)
        if isinstance(column, Ragged):
            per = packed_per(column.lengths, ids, self.sequences, declared)
            return (
                column.take(self.owners)
                if per == "row"
                else Ragged(column.values, bounds)
                if per == "token"
                else column.values
            )
        per = packed_per(
            np.array([len(cell) if is_sequence(cell) else -1 for cell in column]), ids, self.sequences, declared
        )
        if per == "row":
            return [column[row] for row in self.owners]
        values = [value for cell in column for value in cell]
        return as_column(values) if per == "sequence" else [values[start:stop] for start, stop in pairwise(bounds)]


def _complete(columns: Columns, ids: Ragged) -> None:
    """Make packs of one sequence of the rows that have nulls, as those do which were joined with packed rows."""
    cells = columns.values[SEQ_LENGTHS]
    if isinstance(cells, list) and any(cell is None for cell in cells):
        sizes = zip(cells, ids.lengths.tolist(), strict=True)
        columns.values[SEQ_LENGTHS] = as_column([[size] if cell is None else cell for cell, size in sizes])
        columns.values.pop("position_ids", None)


def _checked(sequences: Ragged | Array, ids: Ragged) -> Ragged:
    if not isinstance(sequences, Ragged) or sequences.values.ndim > 1 or sequences.values.dtype.kind not in "iu":
        raise RowError([0], "must be a list of whole numbers: the lengths of the row's sequences.", SEQ_LENGTHS)
    sequences = sequences.like(sequences.values.astype(np.int64))
    is_bad = (sequences.row_sums() != ids.lengths) | (sequences.like(sequences.values < 1).row_sums() > 0)
    if (rows := np.flatnonzero(is_bad | (ids.lengths == 0))).size:
        problem = f"is {sequences[rows[0]].tolist()}, which does not describe {ids.lengths[rows[0]]} tokens."
        raise RowError(rows, f"{problem} Do not cut or pad a packed row.", SEQ_LENGTHS)
    return sequences
