"""What makes a loss independent of batching."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from hfpad.schema import IGNORE, Schema


def weight_of(batch: Mapping[str, Any], head: Schema) -> int:
    """How many terms a batch's mean loss is the mean of: its target tokens, or else its examples.

    Args:
        head: What the model's head makes of labels. If that is unknown, the batch's own schema says.
    """
    if getattr(batch, "is_filler", False):
        return 0
    labels = batch.get("shift_labels", batch.get("labels"))
    if not torch.is_tensor(labels):
        return next((len(value) for value in batch.values() if torch.is_tensor(value) and value.ndim), 1)
    schema = head if head.loss else getattr(batch, "schema", None) or head
    if schema.loss == "next_tokens" and "shift_labels" not in batch:
        labels = labels[..., 1:]
    return labels.numel() if labels.is_floating_point() and labels.ndim < 2 else int((labels != IGNORE).sum())


def has_spans(output: Any, batch: Mapping[str, Any]) -> bool:
    """Whether this is a question-answering head's output for a padded batch."""
    return isinstance(output, Mapping) and "start_logits" in output and "attention_mask" in batch


def span_loss(output: Mapping[str, torch.Tensor], batch: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """The question-answering loss with the softmax over real tokens only. The models' own takes in the padding."""
    is_padding = batch["attention_mask"] == 0
    width = is_padding.shape[1]  # As in the models, a position past the row is no target.
    start, end = (
        torch.nn.functional.cross_entropy(
            output[f"{side}_logits"].float().masked_fill(is_padding, -torch.inf),
            batch[f"{side}_positions"].reshape(-1).clamp(0, width),
            ignore_index=width,
        )
        for side in ("start", "end")
    )
    return (start + end) / 2
