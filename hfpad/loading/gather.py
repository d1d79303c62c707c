"""Taking rows straight from a dataset's Arrow buffers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hfpad.arrays.arrow import from_arrow, is_list
from hfpad.arrays.ragged import Array, Ragged
from hfpad.encoding.padder import IGNORE
from hfpad.loading.columns import Columns


def is_stored(dataset: Any) -> bool:
    """Whether a dataset's rows are what its Arrow table holds."""
    return isinstance(dataset, datasets.Dataset) and dataset.format["type"] != "custom"


def has_nested_lists(dataset: datasets.Dataset, column: str) -> bool:
    kind = dataset.data[column].type
    return is_list(kind) and is_list(kind.value_type)


def lacks_targets(dataset: datasets.Dataset) -> bool:
    """Whether a dataset has lists of labels, and every one of them is -100. It stops at the first that is not."""
    if not len(dataset) or "labels" not in dataset.column_names or not is_list(dataset.data["labels"].type):
        return False
    blocks = dataset.with_format("arrow", columns=["labels"]).iter(1000)
    return all(
        pc.unique(pc.list_flatten(block["labels"], recursive=True)).to_pylist() in ([], [IGNORE]) for block in blocks
    )


def stored_lengths(dataset: datasets.Dataset, column: str) -> Array:
    """For each row, the length of its list in a column, or the column's number. No token is read."""
    stored = dataset.data[column]
    values = stored if pa.types.is_integer(stored.type) else pc.list_value_length(stored)
    lengths, order = values.fill_null(0).to_numpy().astype(np.int64), _row_order(dataset)
    return lengths if order is None else lengths[order]


def _row_order(dataset: datasets.Dataset) -> Array | None:
    """Where the rows are in the table, after `shuffle` or `select`. `datasets` has no public name for this."""
    return None if dataset._indices is None else dataset._indices.column(0).to_numpy().astype(np.int64)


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
        return _row_order(self._dataset)

    @cached_property
    def _readers(self) -> dict[str, Array | _Lists | _Objects]:
        return {name: _reader(self._dataset.data[name]) for name in self._names}

    def __call__(self, indices: Sequence[int]) -> Columns:
        rows = np.fromiter(indices, np.intp, len(indices)) if self._order is None else self._order[indices]
        return Columns({name: reader[rows] for name, reader in self._readers.items()})


class _Lists:
    """A column of lists of numbers, in the chunks that Arrow keeps it in.

    Rows are joined as bytes, which for short ones is several times as fast as concatenating arrays.
    """

    def __init__(self, chunks: Sequence[Ragged]) -> None:
        self._dtype, self._shape = chunks[0].values.dtype, (-1, *chunks[0].values.shape[1:])
        self._bytes = [chunk.values.reshape(-1).view(np.uint8).data for chunk in chunks]
        size = self._dtype.itemsize * math.prod(self._shape[1:])
        self._lengths = np.concatenate([chunk.lengths for chunk in chunks])
        # For each row: its chunk, and the bytes where it starts and stops there.
        self._places = np.concatenate(
            [np.stack([np.full(len(c), n), c.starts * size, c.offsets[1:] * size], 1) for n, c in enumerate(chunks)],
            dtype=np.int32 if max(map(len, self._bytes)) < 2**31 else np.int64,
        )

    def __getitem__(self, rows: Array) -> Ragged:
        chunks = self._bytes
        joined = bytearray().join([chunks[n][start:stop] for n, start, stop in self._places.take(rows, 0).tolist()])
        return Ragged.from_lengths(np.frombuffer(joined, self._dtype).reshape(self._shape), self._lengths[rows])


class _Objects:
    """Any other column, as Python values."""

    def __init__(self, column: pa.ChunkedArray) -> None:
        self._column = column

    def __getitem__(self, rows: Array) -> list[Any]:
        return [self._column[row].as_py() for row in rows.tolist()]


def _reader(column: pa.ChunkedArray) -> Array | _Lists | _Objects:
    chunks = [from_arrow(chunk) for chunk in column.chunks if len(chunk)]
    lists = [chunk for chunk in chunks if isinstance(chunk, Ragged)]
    if (
        len(lists) == len(chunks)
        and len({chunk.values.shape[1:] for chunk in lists}) == 1
        and 0 not in lists[0].values.shape[1:]
    ):
        return _Lists(lists)
    numbers = [chunk for chunk in chunks if isinstance(chunk, np.ndarray)]
    return np.concatenate(numbers) if numbers and len(numbers) == len(chunks) else _Objects(column)
