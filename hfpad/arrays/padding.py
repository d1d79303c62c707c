"""Padding for sequences of anything."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Mapping, Sized
from typing import Any, Literal

import numpy as np

from hfpad.arrays.convert import flatten, holds, is_tensor, to_numpy, with_room_for
from hfpad.arrays.ragged import Array, Ragged, real_cells
from hfpad.errors import HfpadError, RowError, check_choice, check_int, cite


def pad_sequences(
    seqs: Iterable[Any],
    pad_value: Any = 0,
    max_len: int | None = None,
    *,
    side: Literal["right", "left", "both"] = "right",
    truncate: Literal["right", "left", "error"] = "right",
    batch_first: bool = True,
    return_mask: bool = False,
) -> Any:
    """Pad rows of ints, floats, strings or feature vectors to one width.

        >>> pad_sequences([[5, 12, 8], [6]]).tolist()
        [[5, 12, 8], [6, 0, 0]]
        >>> pad_sequences([["a", "b", "c"], ["d"]], "-", 2, side="left").tolist()
        [['a', 'b'], ['-', 'd']]

    Lists and arrays give a NumPy array. Tensors give a tensor on their device, and gradients flow through it.

    Args:
        pad_value: The filler. The rows' dtype is kept if it can hold this value, and widened if not.
        max_len: The width; by default the longest row's.
        side: Where the padding goes. With `"both"`, an odd cell goes to the right.
        truncate: The end that is cut from a row longer than `max_len`, or `"error"`.
        batch_first: Whether the shape is (rows, width, ...) rather than (width, rows, ...).
        return_mask: Also return a boolean mask that is True at the real values.
    """
    check_choice("side", side, ("right", "left", "both"))
    check_choice("truncate", truncate, ("right", "left", "error"))
    if 0 in np.shape(pad_value):
        raise HfpadError(f"pad_value must be a value to pad with, not {cite(pad_value)}.")
    rows = _checked_rows(seqs)
    lengths = np.array([len(row) for row in rows], np.int64)
    width = int(lengths.max(initial=0)) if max_len is None else check_int("max_len", max_len, minimum=0)
    if (too_long := np.flatnonzero(lengths > width)).size:
        if truncate == "error":
            problem = (
                f"has {lengths[too_long[0]]} values, over max_len={width}. Raise max_len, or choose an end to cut."
            )
            raise RowError(too_long, problem)
        rows = [row[:width] if truncate == "right" else row[max(len(row) - width, 0) :] for row in rows]
        lengths = np.minimum(lengths, width)

    mask: Any = real_cells(lengths, width, side)
    if any(is_tensor(row) for row in rows):
        padded, mask = _pad_tensors(rows, mask, pad_value)
    else:
        values = _flat_values(rows, pad_value)
        padded = Ragged.from_lengths(values, lengths).padded(mask, pad_value)
    if not batch_first:
        padded, mask = padded.swapaxes(0, 1), mask.swapaxes(0, 1)
    return (padded, mask) if return_mask else padded


def padding_waste(lengths: Iterable[int], width: int | None = None) -> float:
    """The share of a batch that is padding: 1 - real tokens / (rows x width).

        >>> padding_waste([6, 2])
        0.3333333333333333

    Args:
        width: By default the longest row's. A longer row counts as cut to it.
    """
    sizes = as_lengths(lengths)
    width = int(sizes.max(initial=0)) if width is None else check_int("width", width, minimum=0)
    cells = len(sizes) * width
    return (cells - int(np.minimum(sizes, width).sum())) / cells if cells else 0.0


def as_lengths(lengths: Any) -> Array:
    """Any collection of row lengths as a checked array."""
    if hasattr(lengths, "source") and hasattr(lengths.source, "with_format"):  # a `datasets` column, read in one go
        lengths = lengths.source.with_format("arrow", columns=[lengths.column_name])[:][lengths.column_name]
    try:
        is_plain = isinstance(lengths, Iterable) and not hasattr(lengths, "__array__")
        sizes = flatten([lengths if type(lengths) is list else list(lengths)]) if is_plain else to_numpy(lengths)
    except ValueError:  # rows of unequal length, not their lengths
        sizes = np.array(None)
    if sizes.ndim != 1 or (sizes.size and (sizes.dtype.kind not in "iu" or sizes.min() < 0)):
        raise HfpadError(f"lengths must be one whole number of at least 0 for each row, not {cite(lengths)}.")
    return sizes.astype(np.int64, copy=False)


def _checked_rows(seqs: Iterable[Any]) -> list[Any]:
    if not isinstance(seqs, Iterable):
        raise HfpadError(f"pad_sequences takes a list of sequences, not {cite(seqs)}.")
    rows = list(seqs)
    first_shape = None
    for number, row in enumerate(rows):
        if isinstance(row, str | bytes | Mapping | set) or not isinstance(row, Sized) or getattr(row, "ndim", 1) == 0:
            raise RowError([number], f"is {cite(row)}, not a sequence. For a single sequence, pass [sequence].")
        if len(row):
            shape = tuple(np.shape(next(iter(row))))  # type: ignore[call-overload]
            first_shape = shape if first_shape is None else first_shape
            if shape != first_shape:
                raise RowError([number], f"holds values of shape {shape}, and earlier rows of shape {first_shape}.")
    return rows


def _flat_values(rows: list[Any], pad_value: Any) -> Array:
    """The rows' values, in a dtype that also holds the pad value."""
    try:
        values = flatten(rows)
    except ValueError as error:
        raise HfpadError(f"The feature vectors in these rows differ in size: {error}") from error
    pad = np.asarray(pad_value)
    if not values.size and pad.dtype.kind in "US":
        return values.astype(pad.dtype)
    if "O" not in (values.dtype.kind, pad.dtype.kind) and (values.dtype.kind in "US") != (pad.dtype.kind in "US"):
        raise HfpadError(
            f"Rows that hold {cite(values.ravel()[:1].tolist())} cannot be padded with {cite(pad_value)}. "
            "Pad strings with a string and numbers with a number: set pad_value."
        )
    return with_room_for(values, pad)


def _pad_tensors(rows: list[Any], cells: Array, pad_value: Any) -> tuple[Any, Any]:
    import torch

    if not (isinstance(pad_value, numbers.Number | np.bool_) or is_tensor(pad_value)):
        raise HfpadError(f"Tensors cannot be padded with {cite(pad_value)}. Set pad_value to a number.")
    example = next(row for row in rows if is_tensor(row))
    values = torch.cat([torch.as_tensor(row, device=example.device) for row in rows if len(row)] or [example])
    pad = to_numpy(pad_value)
    if not holds(to_numpy(values.new_empty(0)).dtype, pad):
        values = values.to(torch.promote_types(values.dtype, torch.as_tensor(pad_value).dtype))
    mask = torch.from_numpy(cells).to(values.device)
    padded = values.new_full(cells.shape + values.shape[1:], pad.item())
    padded[mask] = values
    return padded, mask
