"""The guard that keeps a flat batch from a model that was not checked."""

from __future__ import annotations

from typing import Any

import torch

from hfpad import _compat
from hfpad.errors import HfpadError

_MOVES = ("to", "cpu", "cuda", "pin_memory", "long", "view", "reshape", "contiguous", "clone", "detach")


class FlatIds(torch.Tensor):
    """The `input_ids` of a flat batch: an ordinary tensor, except that it cannot be embedded.

    A stock model would accept a flat batch, and let its examples see each other. A model that went
    through `padding_free` takes the guard off first. Moves and reshapes keep the guard; other operations strip it.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.embedding:
            raise HfpadError(
                "A flat batch reached a model that was not checked for it, where its examples could see each other. "
                "Call hfpad.padding_free(model) first, or use hfpad.Trainer, or a policy without Padding('free')."
            )
        with _compat.as_plain_tensors():
            result = func(*args, **(kwargs or {}))
        is_moved = getattr(func, "__name__", "") in _MOVES and isinstance(args[0], cls)
        return result.as_subclass(cls) if is_moved else result

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.clone()
