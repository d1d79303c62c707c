"""Recognising that a device has run out of memory, and giving back what a failed pass still holds."""

from __future__ import annotations

import gc
import re

import torch
from accelerate.utils.memory import clear_device_cache

# What a plain RuntimeError says: on a CPU, on Apple's and Intel's devices, and inside cuBLAS and cuDNN.
_NO_MEMORY = re.compile(r"out of memory|allocate memory|not enough memory|ALLOC\w*_FAILED|bad_alloc", re.I)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether a smaller batch might have run."""
    is_typed = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return is_typed or (isinstance(error, RuntimeError) and bool(_NO_MEMORY.search(str(error))))


def release_memory() -> None:
    """Free a failed pass's tensors. Call it after the `except` block, whose traceback keeps them alive."""
    gc.collect()
    clear_device_cache()
