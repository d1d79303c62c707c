"""From the outputs of a flat row back to what the caller of a padded batch expects."""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

import torch
import transformers

from hfpad.modeling.compiling import uncompiled

CACHES = ("cache", "past_key_values")
"""What transformers calls a cache, and what it used to."""


class NoCache(transformers.DynamicCache):
    """What a caller gets for a cache that it did not ask for. With None, its next call would lose the context."""


@dataclass(frozen=True, eq=False)
class Scatter:
    """Puts the outputs of a flat row back in the shape of the caller's batch.

    Attributes:
        size: How many tokens the row has.
        tokens: For each cell of the batch its token, or `size` for padding. None if the batch is that row.
        owes_cache: Whether stock code would have returned a cache.
    """

    size: int
    tokens: torch.Tensor | None
    owes_cache: bool = False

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
        elif torch.is_tensor(output) and output.ndim == 3 and output.shape[:2] == (1, self.size):
            return _gather(output[0], tokens).unflatten(0, tokens.shape)
        elif torch.is_tensor(output) and name == "router_logits":  # which have one axis for rows and columns
            return _gather(output, tokens)
        return output


def _gather(flat: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(flat, (0, 0, 0, 1)).index_select(0, tokens.flatten().to(flat.device))


pending: ContextVar[Scatter | None] = ContextVar("hfpad_scatter", default=None)
"""That of the row which a backbone is working on."""


def scatter_before_pooler(backbone: Any) -> list[Any]:
    """The hooks for a pooler inside the backbone, which reads column 0 of each row."""
    if not isinstance(pooler := getattr(backbone, "pooler", None), torch.nn.Module):
        return []
    if hasattr(backbone, "encoder"):  # ALBERT's pooler is given only that column.
        return [backbone.encoder.register_forward_hook(_scatter_pending)]
    return [pooler.register_forward_pre_hook(_scatter_pending)]


@uncompiled
def _scatter_pending(module: torch.nn.Module, *inputs_and_output: Any) -> Any:
    scatter = pending.get()
    return None if scatter is None else scatter(inputs_and_output[-1])
