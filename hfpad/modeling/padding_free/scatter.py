"""Putting the outputs of a call that was laid out otherwise back in the shape of the caller's batch."""

from __future__ import annotations

from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

import numpy as np
import torch
import transformers

from hfpad.arrays.ragged import Array
from hfpad.modeling.compiling import uncompiled
from hfpad.planning.prefix_trees import PrefixTree

CACHES = ("cache", "past_key_values")
"""What transformers calls a cache, and what it used to."""

_HANDED_BACK = ("attention_mask", "labels")  # Some backbones return these to their heads.


class NoCache(transformers.DynamicCache):
    """Takes the place of a cache that was not made. Passing it back is an error, where None would lose the context."""


@dataclass(frozen=True, eq=False)
class Scatter:
    """Gives each cell of the caller's batch the output of the cell that was computed for it.

    Attributes:
        shape: The rows and the width of what was computed.
        tokens: For each cell of the batch that cell, counted through the rows, or one past the last for padding.
            None if the batch is what was computed.
        owes_cache: Whether stock code would have returned a cache.
    """

    shape: tuple[int, ...]
    tokens: torch.Tensor | None
    owes_cache: bool = False

    @classmethod
    def of(cls, is_real: Array, tree: PrefixTree, device: torch.device, *, owes_cache: bool = False) -> Scatter:
        """From the flat row that computes a tree's tokens, to a batch with these real cells."""
        shape = (1, len(tree.computed))
        tokens = np.full(is_real.shape, shape[1])
        tokens[is_real] = tree.sources.values
        return cls(shape, None if is_real.shape == shape else torch.from_numpy(tokens).to(device), owes_cache)

    @uncompiled
    def __call__(self, output: Any) -> Any:
        if self.owes_cache and is_dataclass(output):
            caches = {field.name: NoCache() for field in fields(output) if field.name in CACHES}
            output = replace(output, **caches)  # type: ignore[type-var]
        return output if self.tokens is None else self._scattered(output, self.tokens)

    def _scattered(self, output: Any, tokens: torch.Tensor, name: str = "") -> Any:
        if isinstance(output, dict):
            for key in list(output):
                output[key] = self._scattered(output[key], tokens, key)
        elif isinstance(output, tuple):
            return tuple(self._scattered(part, tokens, name) for part in output)
        elif torch.is_tensor(output) and output.ndim == 3 and output.shape[:2] == self.shape:
            return _gather(output.flatten(0, 1), tokens).unflatten(0, tokens.shape)
        elif torch.is_tensor(output) and name == "router_logits":  # which have one axis for rows and columns
            return _gather(output, tokens)
        elif torch.is_tensor(output) and name in _HANDED_BACK and output.shape == self.shape:
            return _gather(output.reshape(-1, 1), tokens).view(tokens.shape)
        return output


def _gather(flat: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(flat, (0, 0, 0, 1)).index_select(0, tokens.flatten().to(flat.device))
