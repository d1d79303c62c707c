"""Columns of loss weights, read and checked. `prepare`, `pack` and the collator all read them here."""

from __future__ import annotations

import contextlib
import json
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from hfpad.arrays.convert import to_numpy
from hfpad.arrays.ragged import Array, Ragged, ranges
from hfpad.errors import RowError, cite

_FIX = "A weight is a finite number of at least 0; a row has one, or a list with one for each label."


@dataclass(frozen=True, eq=False)
class Weights:
    """The weights of some rows, as float32.

    Attributes:
        cells: Each row's list, or a list of its one number.
        is_list: For each row, whether it had a list.
        column: The column to name in errors.
    """

    cells: Ragged
    is_list: Array
    column: str

    @classmethod
    def read(cls, values: Ragged | Array | Sequence[Any], column: str) -> Weights:
        """Read numbers and lists of numbers, also as the text of CSV cells. A null is 1."""
        if isinstance(values, Ragged):
            cells, is_list = values, np.ones(len(values), bool)
        elif isinstance(values, np.ndarray) and values.ndim == 1:
            cells, is_list = Ragged(values, np.arange(len(values) + 1)), np.zeros(len(values), bool)
        else:
            cells, is_list = _parsed(values, column)
        with np.errstate(over="ignore"):
            weights = cells.values.astype(np.float32)
        if len(bad := np.argwhere(~((weights >= 0) & (weights < np.inf)))):
            rows = np.unique(cells.row_numbers()[bad[:, 0]])
            raise RowError(rows, f"has the weight {cells.values[tuple(bad[0])]:g}. {_FIX}", column)
        return cls(cells.like(weights), is_list, column)

    def numbers(self, reason: str) -> Array:
        """One number for each row. `reason` says why a longer list cannot be used."""
        if (rows := np.flatnonzero((self.cells.lengths != 1) | (self.cells.values.ndim > 1))).size:
            raise RowError(
                rows, f"is {cite(self.cells[rows[0]].tolist())}, but {reason}. Give one number.", self.column
            )
        return self.cells.values

    def spread(self, lengths: Array, noun: str = "labels") -> Ragged:
        """Lists of these lengths, in which a row's number is repeated: `2, [1, 0]` -> `[2, 2, 2], [1, 0]`."""
        if (rows := np.flatnonzero(self.is_list & (self.cells.lengths != lengths))).size:
            problem = f"has {self.cells.lengths[rows[0]]} weights for {lengths[rows[0]]} {noun}."
            raise RowError(rows, f"{problem} Give one for each, or one number.", self.column)
        if self.is_list.all():
            return self.cells
        steps = ranges(np.zeros_like(lengths), lengths) * self.is_list.repeat(lengths)
        return Ragged.from_lengths(self.cells.values[self.cells.starts.repeat(lengths) + steps], lengths)


def is_numeric(kind: pa.DataType) -> bool:
    """Whether a column of this type can only hold one number for each row, or nulls."""
    tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal, pa.types.is_null)
    return any(test(kind) for test in tests)


def from_text(cell: Any) -> Any:
    """What a CSV cell holds: a number, a JSON list, or None if it is blank. Anything else stays as it is."""
    if not isinstance(cell, str):
        return cell
    for parse in (float, json.loads):
        with contextlib.suppress(ValueError, RecursionError):
            return parse(cell)
    return cell if cell.strip() else None


def _parsed(cells: Array | Sequence[Any], column: str) -> tuple[Ragged, Array]:
    arrays = [_as_array(from_text(cell)) for cell in cells]
    if bad := [row for row, array in enumerate(arrays) if array is None]:
        raise RowError(bad, f"is {cite(cells[bad[0]])}. {_FIX}", column)
    good = [array for array in arrays if array is not None]
    values = np.concatenate([np.zeros(0), *(array.ravel() for array in good)])
    return Ragged.from_lengths(values, [array.size for array in good]), np.array([a.ndim > 0 for a in good], bool)


def _as_array(cell: Any) -> Array | None:
    """A number or a flat list of them as an array; None for anything else."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if (array := to_numpy(cell)).dtype.kind in "biuf":
            return array if array.ndim < 2 else None
        items = [1 if item is None else from_text(item) for item in array.ravel().tolist()]
        if array.ndim < 2 and all(isinstance(item, numbers.Real | Decimal) for item in items):
            return np.array(items, np.float64).reshape(array.shape)
    return None
