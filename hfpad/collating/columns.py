"""Whatever a collator is given, as columns."""

from __future__ import annotations

import numbers
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from operator import itemgetter
from typing import Any
from weakref import WeakKeyDictionary

import datasets
import numpy as np
import pyarrow as pa

from hfpad.arrays.arrow import from_arrow
from hfpad.arrays.convert import flatten, is_tensor, to_numpy
from hfpad.arrays.ragged import Array, Ragged
from hfpad.errors import HfpadError, RowError, cite

Values = Ragged | Array | list[Any]
"""Lists of numbers, numbers, or anything else."""

_STREAM_COLUMNS: WeakKeyDictionary[datasets.IterableDataset, Collection[str]] = WeakKeyDictionary()


@dataclass
class Columns:
    """The columns of a batch.

    Attributes:
        dtypes: For each column that came as arrays or tensors, its dtype. Python and Arrow numbers have no say in
            the dtype of a tensor.
    """

    values: dict[str, Values] = field(default_factory=dict)
    dtypes: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, rows: Any) -> Columns:
        """Read a list of rows, a mapping of columns, or an Arrow table."""
        self = cls()
        rows = getattr(rows, "pa_table", rows)  # what `Dataset.map` passes is a lazy view of a table
        if isinstance(rows, pa.Table):
            for name in rows.column_names:
                column = from_arrow(rows[name])
                self.values[name] = as_column(rows[name].to_pylist()) if column is None else column
            return self
        for name, cells in _cells_by_column(rows).items():
            self.values[name] = as_column(cells)
            if cells and hasattr(cells[0], "dtype"):
                self.dtypes[name] = cells[0].dtype
        return self

    def rename(self, old: str, new: str, values: Values) -> None:
        del self.values[old]
        self.values[new] = values
        if old in self.dtypes:
            self.dtypes[new] = self.dtypes.pop(old)

    def numeric(self, name: str) -> Ragged | Array:
        """A column that must hold numbers, or lists of numbers, in every row."""
        column = self.values[name]
        if not isinstance(column, list):
            return column
        shapes = [_shape_of(cell) for cell in column]
        expected = next((shape for shape in shapes if shape is not None), None)
        bad = [row for row, shape in enumerate(shapes) if shape is None or shape != expected] or [0]
        cell = column[bad[0]]
        if cell is None:
            raise RowError(bad, "is missing. Give every row a value, or none of them.", name)
        raise RowError(bad, f"is {cite(cell)}. This column needs a number, or a list of numbers, in every row.", name)


def _cells_by_column(rows: Any) -> dict[str, list[Any]]:
    if isinstance(rows, (list, Sequence)):  # A list is recognized in a fraction of the time.
        return _transposed(rows)
    if isinstance(rows, Mapping):
        return _checked(rows)
    raise HfpadError(f"A collator takes a list of rows or a dict of columns, not {cite(rows)}.")


def _transposed(rows: Sequence[Any]) -> dict[str, list[Any]]:
    if rows and set(map(type, rows)) == {dict} and len(set(map(len, rows))) == 1:
        try:  # the usual case, in a third of the time
            return {name: list(map(itemgetter(name), rows)) for name in rows[0]}
        except KeyError:
            pass
    if bad := [number for number, row in enumerate(rows) if type(row) is not dict and not isinstance(row, Mapping)]:
        raise RowError(bad, f"is {cite(rows[bad[0]])}, not a dict with input_ids. Tokenize with tok.prepare first.")
    names = {name: None for row in rows for name in row} if rows else {"input_ids": None}
    return {name: [row.get(name) for row in rows] for name in names}


def _checked(columns: Mapping[str, Any]) -> dict[str, list[Any]]:
    sizes = {name: len(cells) if is_sequence(cells) else None for name, cells in columns.items()}
    if None in sizes.values() or len(set(sizes.values())) > 1:
        raise HfpadError(f"Each column needs a value for every row, but the columns' sizes are {sizes}.")
    return {name: list(cells) for name, cells in columns.items()}


def column_names(dataset: Any) -> Collection[str]:
    """The columns of a dataset, a list of rows or a stream of `datasets`, which may have to be begun. Else none."""
    if isinstance(dataset, datasets.IterableDataset) and not dataset.column_names:
        if dataset not in _STREAM_COLUMNS:
            _STREAM_COLUMNS[dataset] = list(next(iter(dataset), ()))
        return _STREAM_COLUMNS[dataset]
    if isinstance(dataset, datasets.Dataset | datasets.IterableDataset):
        return dataset.column_names
    return dataset[0].keys() if isinstance(dataset, Sequence) and dataset and isinstance(dataset[0], Mapping) else ()


def is_sequence(cell: Any) -> bool:
    return isinstance(cell, (list, tuple)) or getattr(cell, "ndim", 0) > 0


def as_column(cells: list[Any]) -> Values:
    """The cells as numbers if they all are, and otherwise as they came."""
    try:
        if not cells or is_sequence(cells[0]):
            values = flatten(cells)
            offsets = np.fromiter(accumulate(map(len, cells), initial=0), np.int64, len(cells) + 1)
            column: Ragged | Array = Ragged(values, offsets)
        else:
            column = values = np.array([to_numpy(cell) for cell in cells] if is_tensor(cells[0]) else cells)
    except (TypeError, ValueError):
        return cells
    return column if values.dtype.kind in "biuf" else cells


def _shape_of(cell: Any) -> tuple[int, ...] | None:
    """What must be the same in every row for cells to be collated together, or None if this one cannot be."""
    column = as_column([cell])
    if isinstance(column, Ragged):
        return (-1, *column.values.shape[1:])
    return () if isinstance(cell, numbers.Number) or not isinstance(column, list) else None
