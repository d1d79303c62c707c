"""Keeping each prompt's images and clips in order where `generate` copies the prompt for its samples or beams.

`generate` repeats each entry of a tensor's first axis, which is right only where a row has exactly one:

    a row with the clips A B, twice     generate: A A B B     right: A B A B
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from hfpad.modeling.threads import in_this_thread

Inputs = dict[str, torch.Tensor]
Make = Callable[[Sequence[int], Inputs], Mapping[str, Any]]
"""Given some rows of a batch, and their ids and mask as they will run: their other inputs."""


class ItemOrder:
    """Makes prompts' media inputs, and makes them again for the copies that reach the model."""

    def __init__(self, make: Make) -> None:
        self._make = make
        self._rows: Sequence[int] = ()
        self._inputs: Inputs = {}
        self._entries: dict[str, int] = {}  # on the first axis of each key that is not by token

    def make(self, rows: Sequence[int], inputs: Inputs) -> Mapping[str, Any]:
        """The inputs for the next call of `generate`."""
        made, by_token = self._make(rows, inputs), inputs["input_ids"].shape
        tensors = {name: value for name, value in made.items() if torch.is_tensor(value)}
        self._rows, self._inputs = rows, inputs
        self._entries = {name: len(value) for name, value in tensors.items() if value.shape[:2] != by_token}
        return made

    def kept_in(self, model: torch.nn.Module) -> AbstractContextManager[Any]:
        """Around calls of this model's `generate`."""
        return model.register_forward_pre_hook(in_this_thread(self._for_copies), with_kwargs=True)

    def _for_copies(self, model: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        given = {name: kwargs[name] for name in self._entries if torch.is_tensor(kwargs.get(name))}
        copies = max((len(value) // self._entries[name] for name, value in given.items()), default=1)
        if copies < 2:
            return None
        inputs = {name: values.repeat_interleave(copies, 0) for name, values in self._inputs.items()}
        made = self._make([row for row in self._rows for _ in range(copies)], inputs)
        return args, kwargs | {name: made[name].to(value) for name, value in given.items()}
