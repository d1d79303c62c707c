"""Taking any rows from an Arrow column, which may be far larger than memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hfpad import _compat
from hfpad.arrays.arrow import from_arrow, is_list
from hfpad.arrays.ragged import Array, Ragged, offsets_of

_SHORT_VIEW = 12  # bytes
_PAGE = 2**30  # A view's offset has 32 bits, so a large chunk counts as several buffers.


def row_order(dataset: Any) -> Array | None:
    """Where a dataset's rows are in its table, after `shuffle` or `select`."""
    rows = _compat.selected_rows(dataset)
    return None if rows is None else rows.to_numpy().astype(np.int64)


def list_lengths(column: pa.ChunkedArray) -> Array:
    """The length of each list, and 0 for a missing one. No value is read."""
    return pc.list_value_length(column).fill_null(0).to_numpy().astype(np.int64)


def text_sizes(column: pa.Array | pa.ChunkedArray) -> Array:
    """For each row, the bytes of text and of files in it, at any depth. Only offsets are read."""
    if isinstance(column, pa.ChunkedArray):
        return np.concatenate([np.zeros(0, np.int64), *map(text_sizes, column.chunks)])
    if column.type in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        return pc.binary_length(column).fill_null(0).to_numpy().astype(np.int64)
    if is_list(column.type):
        return Ragged.from_lengths(text_sizes(column.flatten()), list_lengths(column)).row_sums()
    fields = column.flatten() if pa.types.is_struct(column.type) else ()
    return sum(map(text_sizes, fields), np.zeros(len(column), np.int64))


def reader_of(column: pa.ChunkedArray) -> Array | NumberLists | Objects:
    """Something that is indexed by rows. Plain numbers are loaded; all else stays where it is."""
    chunks = [from_arrow(chunk) for chunk in column.chunks if len(chunk)]
    lists = [chunk for chunk in chunks if isinstance(chunk, Ragged)]
    shapes = {chunk.values.shape[1:] for chunk in lists}
    if len(lists) == len(chunks) and len(shapes) == 1 and 0 not in shapes.pop():
        return NumberLists(lists)
    numbers = [chunk for chunk in chunks if isinstance(chunk, np.ndarray)]
    return np.concatenate(numbers) if numbers and len(numbers) == len(chunks) else Objects(column)


class NumberLists:
    """A column of lists of numbers, in the chunks that Arrow keeps it in.

    Rows are joined as bytes, which for short ones is several times as fast as concatenating arrays.
    """

    def __init__(self, chunks: Sequence[Ragged]) -> None:
        self._dtype, self._shape = chunks[0].values.dtype, (-1, *chunks[0].values.shape[1:])
        self._bytes = [chunk.values.reshape(-1).view(np.uint8).data for chunk in chunks]
        self._size = size = self._dtype.itemsize * math.prod(self._shape[1:])
        self._lengths = np.concatenate([chunk.lengths for chunk in chunks])
        # For each row: its chunk, and the bytes where it starts and stops there.
        self._places = np.concatenate(
            [np.stack([np.full(len(c), n), c.starts * size, c.offsets[1:] * size], 1) for n, c in enumerate(chunks)],
            dtype=np.int32 if max(map(len, self._bytes)) < 2**31 else np.int64,
        )

    def __getitem__(self, rows: Array) -> Ragged:
        chunks, places = self._bytes, zip(*self._places.take(rows, 0).T.tolist(), strict=True)
        joined = bytearray().join([chunks[n][start:stop] for n, start, stop in places])
        return Ragged.from_lengths(np.frombuffer(joined, self._dtype).reshape(self._shape), self._lengths[rows])

    def parts(self, rows: Array, starts: Array, lengths: Array) -> Array:
        """A part of each of these rows, end to end.

        The parts are described as a binary view array, whose bytes Arrow joins with no Python loop. A view is four
        32-bit numbers: a size, a prefix that only comparisons read, a buffer, and an offset. A short one is a size
        and the bytes themselves.
        """
        chunks, firsts, _ = self._places.take(rows, 0).astype(np.int64).T
        firsts, sizes = firsts + starts * self._size, lengths * self._size
        used, buffers = np.unique(chunks << 32 | firsts // _PAGE, return_inverse=True)
        views = np.stack([sizes, np.zeros_like(sizes), buffers, firsts % _PAGE], 1, dtype=np.int32)
        for part in np.flatnonzero(sizes <= _SHORT_VIEW).tolist():
            views[part, 1:].view(np.uint8)[: sizes[part]] = self._bytes[chunks[part]][firsts[part] :][: sizes[part]]
        pages = (self._bytes[key >> 32][key % 2**32 * _PAGE :] for key in used.tolist())
        described = pa.Array.from_buffers(pa.binary_view(), len(rows), [None, *map(pa.py_buffer, (views, *pages))])
        joined = described.cast(pa.large_binary()).buffers()[2]
        return np.frombuffer(joined, self._dtype, sizes.sum() // self._dtype.itemsize).reshape(self._shape)


class Objects:
    """Any other column."""

    def __init__(self, column: pa.ChunkedArray) -> None:
        self._column = column
        self._chunks = column.chunks
        self._offsets = offsets_of([len(chunk) for chunk in self._chunks])

    def __getitem__(self, rows: Array) -> list[Any]:
        return [self._column[row].as_py() for row in rows.tolist()]

    def take(self, rows: Array) -> pa.Array:
        """At least one row, as Arrow. Arrow's own `take` would first join all the chunks in memory."""
        order = np.argsort(rows)
        ascending = rows[order]
        chunks, firsts = np.unique(np.searchsorted(self._offsets, ascending, "right") - 1, return_index=True)
        parts = zip(chunks.tolist(), np.split(ascending, firsts[1:]), strict=True)
        taken = pa.concat_arrays([self._chunks[n].take(part - self._offsets[n]) for n, part in parts])
        return taken.take(np.argsort(order))
