"""Keeping padding out of a question-answering head's loss and predictions. The models' own softmax takes it in."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from hfpad.schema import IGNORE


def span_losses(output: Any, batch: Mapping[str, torch.Tensor]) -> torch.Tensor | None:
    """Each row's loss, with the softmax over real tokens only. None unless it is such a head's, for a padded batch."""
    return _loss(output, batch, "none")


def span_loss(output: Any, batch: Mapping[str, torch.Tensor]) -> torch.Tensor | None:
    """The mean of `span_losses` over the rows that have a target."""
    return _loss(output, batch, "mean")


def _loss(output: Any, batch: Mapping[str, torch.Tensor], reduction: str) -> torch.Tensor | None:
    if not isinstance(output, Mapping) or "start_logits" not in output or "attention_mask" not in batch:
        return None
    width = batch["attention_mask"].shape[1]  # As in the models, a position past the row is no target.
    start, end = (
        torch.nn.functional.cross_entropy(
            _masked(output[f"{side}_logits"].float(), batch["attention_mask"], -torch.inf),
            batch[f"{side}_positions"].reshape(-1).clamp(0, width),
            ignore_index=width,
            reduction=reduction,
        )
        for side in ("start", "end")
    )
    return (start + end) / 2


def without_padded_spans(logits: Any, mask: torch.Tensor | None) -> Any:
    """Start and end logits that no argmax can take to the padding."""
    if mask is None or not isinstance(logits, tuple):
        return logits
    spans = [
        _masked(part, mask, IGNORE) if part.ndim == mask.ndim == 2 and part.shape[1] >= mask.shape[1] else part
        for part in logits[:2]
    ]
    return (*spans, *logits[2:])


def _masked(logits: torch.Tensor, mask: torch.Tensor, fill: float) -> torch.Tensor:
    """The text's logits, with `fill` at the padding. A learned prompt's columns, which come first, are left out."""
    return logits[:, -mask.shape[1] :].masked_fill(mask.to(logits.device) == 0, fill)
