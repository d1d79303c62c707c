"""From Python lists, NumPy arrays and tensors to flat NumPy values."""

from __future__ import annotations

import array
import importlib
import sys
from collections.abc import Sequence
from functools import cache
from itertools import chain
from types import ModuleType
from typing import Any, Literal

import numpy as np

from hfpad.arrays.ragged import Array

TensorKind = Literal["pt", "np"] | None
TENSOR_KINDS = ("pt", "np", None)


def is_tensor(value: object) -> bool:
    """Whether this is a torch tensor, without importing torch to find out."""
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def to_numpy(value: Any) -> Array:
    """A list, an array or a tensor as an array. NumPy has no bfloat16, so that widens to float32."""
    if not is_tensor(value):
        return np.asarray(value)
    value = value.detach().cpu()
    return (value.float() if value.dtype == sys.modules["torch"].bfloat16 else value).numpy()


def convert(values: Array, kind: TensorKind) -> Any:
    """An array as a tensor that shares its memory, as itself, or as lists."""
    if kind != "pt":
        return values if kind == "np" else values.tolist()
    return _torch().from_numpy(values if values.flags.writeable else values.copy())


def upload(values: Array, device: Any) -> Any:
    """An array as a tensor on a device. A plain copy to a GPU would wait for all the work that is queued there."""
    tensor = convert(values, "pt").pin_memory() if device.type == "cuda" else convert(values, "pt")
    return tensor.to(device, non_blocking=device.type in ("cuda", "cpu"))  # Others may read it after it is freed.


@cache
def _torch() -> ModuleType:
    """Imported on first use."""
    return importlib.import_module("torch")


def holds(dtype: np.dtype[Any], value: Any) -> bool:
    """Whether a dtype can store a value. Rounding a float is storing it, and overflowing is not."""
    value = np.asarray(value)
    if value.dtype == dtype or value.dtype.kind not in "biuf":
        return bool(np.can_cast(value.dtype, dtype))
    with np.errstate(all="ignore"):
        cast = value.astype(dtype)
    return bool(np.all(np.isfinite(cast) == np.isfinite(value) if dtype.kind == "f" else cast == value))


def with_room_for(values: Array, fill: Any) -> Array:
    """The values in their own dtype if that holds the fill, and otherwise in a wider one."""
    return (
        values if holds(values.dtype, fill) else values.astype(np.promote_types(values.dtype, np.asarray(fill).dtype))
    )


def flatten(rows: Sequence[Any]) -> Array:
    """The values of all rows end to end, in a dtype that holds every one. No values at all give integers."""
    if set(map(type, rows)) <= {list}:
        first = next(chain.from_iterable(rows), 0)
        if type(first) is int and (values := _flatten_ints(rows)) is not None:
            return values
        return np.array(list(chain.from_iterable(rows)))
    filled = [to_numpy(row) for row in rows if len(row)]
    # An empty list has no dtype of its own, and NumPy's guess would turn integers into floats.
    typed = [to_numpy(row) for row in rows[:1] if hasattr(row, "dtype")]
    return np.concatenate(filled or typed or [np.zeros(0, np.int64)])


def _flatten_ints(rows: Sequence[list[Any]]) -> Array | None:
    """None unless every value is an integer.

    `array` refuses floats where NumPy would round them, and its unsigned path is three times as fast as any other.
    """
    for code in "Qq":
        buffer = array.array(code)
        try:
            for row in rows:
                buffer.fromlist(row)
        except (OverflowError, TypeError):
            continue
        values = np.frombuffer(buffer, np.int64)
        if code == "q" or not buffer or values[values.argmin()] >= 0:  # a fifth of the time of `min`
            return values
    return None
