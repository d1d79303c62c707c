"""Between NumPy and Arrow, sharing buffers where they can be shared."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from hfpad.arrays.ragged import Array, Nested, Ragged


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def to_arrow(column: Nested | Ragged | Array | pa.Array) -> pa.Array:
    """A column as Arrow. Extra axes become lists."""
    if isinstance(column, pa.Array):
        return column
    if isinstance(column, Nested | Ragged):
        return pa.ListArray.from_arrays(pa.array(column.offsets, pa.int32()), to_arrow(column.values))
    if column.ndim == 1:
        return pa.array(column)
    rows, width, *rest = column.shape
    return to_arrow(Ragged(column.reshape(rows * width, *rest), np.arange(rows + 1) * width))


def from_arrow(column: pa.Array | pa.ChunkedArray) -> Ragged | Array | None:
    """Numbers as an array, lists of numbers or of equal vectors as a Ragged, and anything else as None."""
    if column.null_count:
        return None
    kind = column.type
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return column.to_numpy(zero_copy_only=False)
    if not is_list(kind):
        return None
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    values = from_arrow(column.flatten())
    if isinstance(values, Ragged):
        widths = np.unique(values.lengths)
        if len(widths) != 1:
            return None
        values = values.values.reshape(len(values), widths[0], *values.values.shape[1:])
    return None if values is None else Ragged.from_lengths(values, column.value_lengths().to_numpy())
