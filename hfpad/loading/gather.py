"""Taking rows straight from a dataset's Arrow buffers."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hfpad.arrays.arrow import is_list
from hfpad.arrays.ragged import Array
from hfpad.arrays.stored import NumberLists, Objects, list_lengths, reader_of, row_order
from hfpad.batches.layout import SEQ_LENGTHS
from hfpad.collating.columns import Columns
from hfpad.schema import IGNORE, MEDIA_ITEMS


def is_stored(dataset: Any) -> bool:
    """Whether a dataset's rows are what its Arrow table holds."""
    return isinstance(dataset, datasets.Dataset) and dataset.format["type"] != "custom"


def visible_columns(dataset: Any) -> Any:
    """A dataset without the columns that `with_format(columns=...)` hides, which its Arrow table still holds."""
    if not is_stored(dataset) or dataset.format["output_all_columns"]:
        return dataset
    names = [name for name in dataset.column_names if name in dataset.format["columns"]]
    return dataset if names == dataset.column_names else dataset.select_columns(names)


def first_row(rows: Any) -> Any:
    """The first row. Of a stored dataset, no audio or image in it is decoded."""
    return rows.with_format("arrow")[:1].to_pylist()[0] if is_stored(rows) else rows[0]


def sampled_rows(rows: Any) -> list[Any]:
    """The ids and media of a few rows from all over a dataset. Empty if its rows are made as they are read."""
    places = np.linspace(0, len(rows) - 1, min(len(rows), 32), dtype=int).tolist()
    if is_stored(rows) and "input_ids" in rows.column_names:
        media = [name for name in (MEDIA_ITEMS, SEQ_LENGTHS) if {name, MEDIA_ITEMS} <= {*rows.column_names}]
        return rows.with_format("arrow", columns=["input_ids", *media])[places].to_pylist()
    return [rows[place] for place in places] if isinstance(rows, list) else []


def is_list_column(dataset: datasets.Dataset, column: str) -> bool:
    return column in dataset.column_names and is_list(dataset.data[column].type)


def has_nested_lists(dataset: datasets.Dataset, column: str) -> bool:
    kind = dataset.data[column].type
    return is_list(kind) and is_list(kind.value_type)


def lacks_targets(dataset: datasets.Dataset) -> bool:
    """Whether a dataset has lists of labels, and every one of them is -100. It stops at the first that is not."""
    if not len(dataset) or not is_list_column(dataset, "labels"):
        return False
    blocks = dataset.with_format("arrow", columns=["labels"]).iter(1000)
    return all(
        pc.unique(pc.list_flatten(block["labels"], recursive=True)).to_pylist() in ([], [IGNORE]) for block in blocks
    )


def stored_lengths(dataset: datasets.Dataset, column: str) -> Array:
    """For each row, the length of its list in a column, or the column's number. No token is read."""
    stored, order = dataset.data[column], row_order(dataset)
    lengths = stored.fill_null(0).to_numpy() if pa.types.is_integer(stored.type) else list_lengths(stored)
    return (lengths if order is None else lengths[order]).astype(np.int64)


class Gatherer:
    """Columns for any rows of a dataset. Tokens stay in their memory-mapped file until a batch needs them."""

    def __init__(self, dataset: datasets.Dataset, names: Sequence[str]) -> None:
        self._dataset = dataset
        self._names = names

    def __reduce__(self) -> tuple[type[Gatherer], tuple[Any, ...]]:
        # A dataset pickles as its file's name; the views would be copied.
        return Gatherer, (self._dataset, self._names)

    @cached_property
    def _order(self) -> Array | None:
        return row_order(self._dataset)

    @cached_property
    def _readers(self) -> dict[str, Array | NumberLists | Objects]:
        return {name: reader_of(self._dataset.data[name]) for name in self._names}

    def has_only_numbers_beside(self, column: str) -> bool:
        """Whether a column holds flat lists of numbers, and every other a number for each row."""
        others = (reader for name, reader in self._readers.items() if name != column)
        is_flat = isinstance(self._readers.get(column), NumberLists) and not has_nested_lists(self._dataset, column)
        return is_flat and all(isinstance(reader, np.ndarray) for reader in others)

    def __call__(self, indices: Sequence[int]) -> Columns:
        rows = np.fromiter(indices, np.intp, len(indices)) if self._order is None else self._order[indices]
        return Columns({name: reader[rows] for name, reader in self._readers.items()})
