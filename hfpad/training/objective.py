"""What a loss is a mean over, and so what each part of a step contributes to it.

Accumulation, ranks, a token budget, evaluation and running clips by length all split some rows into parts. The rule is
the same for each: a part's weight is the number of terms in its mean, and its share is its weight over that of all.

    parts     [2.0, 4.0]   [6.0]   []
    losses    3.0          6.0     NaN
    shares    2/3          1/3     0       ->  4.0, the mean of all three terms
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
import transformers

from hfpad.batches.layout import layout_of
from hfpad.data.foreign_rows import schema_of_head
from hfpad.modeling.facts.heads import CTC_LABELS, ctc_reduction
from hfpad.modeling.facts.model_facts import ModelFacts, find_model
from hfpad.schema import IGNORE, Schema
from hfpad.training.ranks import ranks_per_batch


def head_of(model: torch.nn.Module) -> Schema:
    """The labels that a model's head takes. It is the empty schema if the head is unknown."""
    if find_model(model) is None:
        return Schema()
    return CTC_LABELS if ctc_reduction(model) else schema_of_head(ModelFacts.of(model))


def has_own_loss(trainer: transformers.Trainer) -> bool:
    """Whether anyone but transformers and hfpad has a hand in the loss."""
    is_set = trainer.compute_loss_func is not None or "compute_loss" in vars(trainer)
    return is_set or is_overridden(type(trainer).__mro__, "compute_loss")


def is_overridden(kinds: Sequence[type], *methods: str) -> bool:
    """Whether one of these classes, other than those of transformers and hfpad, defines one of these methods."""
    others = (kind for kind in kinds if not kind.__module__.startswith(("hfpad.", "transformers.")))
    return any(vars(kind).keys() & methods for kind in others)


@dataclass(frozen=True)
class Objective:
    """Makes a loss independent of how its rows were split.

    Attributes:
        head: See `head_of`. If it does not say what the loss is a mean over, each batch's own schema does.
        reduction: What the loss of a batch is: the `"mean"` of its terms; their `"sum"`, as for a CTC head by default;
            or `"counted"`, their sum divided by `num_items_in_batch`, as a `compute_loss_func` returns.
        ranks: How many processes average their gradients.
        counts_all_ranks: `average_tokens_across_devices`, under which the Trainer multiplies a counted loss by `ranks`.
        is_left_to_stock: Whether the Trainer's own count and scaling apply. They must where ranks split a sequence, or
            share the batch of a counted loss.
    """

    head: Schema
    reduction: Literal["mean", "sum", "counted"] = "mean"
    ranks: int = 1
    counts_all_ranks: bool = True
    is_left_to_stock: bool = False

    @classmethod
    def of(cls, trainer: transformers.Trainer, head: Schema) -> Objective:
        """The objective under a Trainer's present settings."""
        is_counted = trainer.compute_loss_func is not None or bool(getattr(trainer, "loss_is_scaled_for_ga", False))
        is_sum = head == CTC_LABELS and ctc_reduction(trainer.model) == "sum"
        return cls(
            head,
            "counted" if is_counted else "sum" if is_sum else "mean",
            trainer.args.world_size,
            trainer.args.average_tokens_across_devices,
            is_left_to_stock=ranks_per_batch(trainer) > (1 if is_counted else trainer.get_tp_size()),
        )

    def weight(self, batch: Mapping[str, Any]) -> int:
        """How many terms a batch's loss has: its target tokens, or else its examples. A filler has none."""
        if getattr(batch, "is_filler", False):
            return 0
        labels = batch.get("shift_labels", batch.get("labels"))
        if not torch.is_tensor(labels):
            if torch.is_tensor(batch.get("input_ids")) and (layout := layout_of(batch)).is_flat:
                return len(layout.lengths)
            return next((len(value) for value in batch.values() if torch.is_tensor(value) and value.ndim), 1)
        if self.head == CTC_LABELS:
            return len(labels)
        schema = self.head if self.head.loss else getattr(batch, "schema", None) or self.head
        if schema.loss == "next_tokens" and "shift_labels" not in batch:
            labels = labels[..., 1:]
        return labels.numel() if labels.is_floating_point() and labels.ndim < 2 else int((labels != IGNORE).sum())

    def share(self, weight: int, total: int) -> float:
        """What a part's loss is multiplied by in a whole of `total` terms. A sum or a counted loss needs nothing."""
        return weight / max(total, weight, 1) if self.reduction == "mean" else min(weight, 1)

    def joined(self, losses: Sequence[torch.Tensor], weights: Sequence[int]) -> torch.Tensor:
        """The loss of a whole, from those of its parts, each of which was computed as if it were alone."""
        total = sum(weights)
        parts = [_scaled(loss, self.share(weight, total)) for loss, weight in zip(losses, weights, strict=True)]
        return sum(parts[1:], parts[0])

    def per_term(self, loss: torch.Tensor, weight: int) -> torch.Tensor:
        """A loss as the mean of its terms, which is what evaluation reports even for a sum."""
        return loss / max(weight, 1) if self.reduction == "sum" else loss

    @property
    def applies_shares(self) -> bool:
        """Whether `for_backward` does all the scaling, so that the Trainer must not divide by the micro-batches."""
        return self.reduction != "counted" and not self.is_left_to_stock

    def for_backward(self, loss: torch.Tensor, weight: int, total: int) -> torch.Tensor:
        """A micro-batch's part of the step's loss, for gradients that are added up and then averaged over the ranks."""
        factor = self.share(weight, total) * (self.ranks if self.applies_shares else 1)
        return loss if self.is_left_to_stock else _scaled(loss, factor)

    def count(self, total: int, device: torch.device) -> torch.Tensor | None:
        """`num_items_in_batch` for a step of `total` terms. A model is not told it: not every head divides by it."""
        if self.reduction != "counted":
            return None
        return torch.tensor(max(total, 1), device=device) / (1 if self.counts_all_ranks else self.ranks)

    def count_alone(self, weight: int, device: torch.device) -> torch.Tensor | None:
        """The `num_items_in_batch` with which one batch's loss comes out as its own mean."""
        return self.count(max(weight, 1) * self.ranks, device)


def _scaled(loss: torch.Tensor, factor: float) -> torch.Tensor:
    return loss * factor if factor else loss.nan_to_num() * 0  # A mean over no terms is NaN.
