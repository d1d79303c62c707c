"""Seeing which attention kernels run, and when the host waits for the device."""

import contextlib
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.gpu.support import DEVICE

VARLEN = "_flash_attention_forward"


class Call(NamedTuple):
    """`plan` is what cuDNN would plan for, or None if it was switched off, or if the operator never goes to it."""

    name: str
    arguments: tuple
    options: dict
    plan: tuple | None


class Kernels(TorchDispatchMode):
    """The forward calls of attention kernels."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        if "attention" in name and "backward" not in name:
            is_open = "cudnn" in name or (name != VARLEN and torch.backends.cuda.cudnn_sdp_enabled())
            shapes = tuple(each.shape for each in tree_leaves((args, kwargs)) if torch.is_tensor(each))
            self.calls.append(Call(name, args, kwargs or {}, shapes if is_open else None))
        return operator(*args, **kwargs or {})

    @property
    def names(self):
        return [call.name for call in self.calls]

    @property
    def plans(self):
        return {call.plan for call in self.calls} - {None}


@contextlib.contextmanager
def waits():
    """A growing list with an entry for each time that the host waits for the device. Each says where."""
    if DEVICE.type == "cpu":
        with PretendDevice() as device:
            yield device.waits
        return
    found = []

    def note(message, category, path, line, *_):
        if "called a synchronizing" in str(message):
            found.append(f"{Path(path).name}:{line}")

    with warnings.catch_warnings():
        warnings.filterwarnings("always", ".*called a synchronizing")
        warnings.showwarning = note
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield found
        finally:
            torch.cuda.set_sync_debug_mode("default")


_HOST = torch.device("cpu", 1)
_READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal", "allclose", "__contains__"}
_SIZED_BY_VALUES = {"nonzero", "argwhere", "unique", "unique_consecutive", "masked_select", "bincount"}
_FROM_PYTHON = {"tensor", "as_tensor", "new_tensor"}


class PretendDevice(TorchFunctionMode):
    """Treats the CPU as two places. It counts what would wait for a GPU, and refuses what a GPU would refuse.

    A tensor is on the host if it came from NumPy, from `.cpu()`, from a call that named no device, or only from such
    tensors. Its `device` is then `cpu:1`. Every other tensor is on the device. Backward passes are not seen.
    """

    def __init__(self):
        super().__init__()
        self.waits = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        if name == "__get__" and function.__self__.__name__ == "device":
            return _HOST if _is_on_host(args[0]) else function(*args)
        is_host, place = all(map(_is_on_host, tensors)), _place_named(name, args, kwargs)
        is_moved = place is not None and (place == "host") != is_host
        if self._would_wait(name, args, kwargs, tensors, is_host=is_host, is_moved=is_moved):
            frame = sys._getframe(1)
            self.waits.append(f"{name} at {Path(frame.f_code.co_filename).name}:{frame.f_lineno}")
        result = function(*args, **kwargs)
        if is_moved and name in ("to", "cpu"):
            result = result.clone()
        if name != "__get__" or function.__self__.__name__ != "grad":
            for each in tree_leaves(result):
                if isinstance(each, torch.Tensor) and not any(each is given for given in tensors):
                    each.is_on_host = is_host != is_moved
        return result

    def _would_wait(self, name, args, kwargs, tensors, *, is_host, is_moved):
        if name in ("to", "cpu"):
            return is_moved and not kwargs.get("non_blocking")
        if name in _FROM_PYTHON:
            return is_moved or (name == "new_tensor" and not is_host)
        if is_host:
            return False
        if name == "numpy":
            raise TypeError("A tensor on the device cannot become an array.")
        if name in ("__getitem__", "__setitem__") and not _is_on_host(args[0]):
            indices = tree_leaves(args[1], lambda each: isinstance(each, list))
            return any(map(_index_waits, indices))
        is_mixed = any(_is_on_host(each) and each.ndim for each in tensors)
        if is_mixed and name not in ("copy_", "__set__", "type_as", "expand_as", "view_as"):
            raise RuntimeError(f"{name} was given tensors on the host and on the device.")
        counts_repeats = name == "repeat_interleave" and len(tensors) > 1 and "output_size" not in kwargs
        return is_mixed or counts_repeats or name in _READS | _SIZED_BY_VALUES or (name == "where" and len(args) == 1)


def _is_on_host(tensor):
    known = vars(tensor).get("is_on_host")
    return not tensor.untyped_storage().resizable() if known is None else known  # NumPy's memory cannot be resized.


def _index_waits(index):
    if isinstance(index, torch.Tensor):
        return index.dtype == torch.bool or _is_on_host(index) == bool(index.ndim)
    return isinstance(index, list) or hasattr(index, "__array__")


def _place_named(name, args, kwargs):
    if name == "cpu":
        return "host"
    for value in (kwargs.get("device"), *(args[1:2] if name == "to" else ())):
        if isinstance(value, torch.Tensor):
            return "host" if _is_on_host(value) else "device"
        if isinstance(value, str | torch.device):
            return "host" if value in ("cpu", _HOST) else "device"
    return None
