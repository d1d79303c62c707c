"""What a loss is a mean over, and so what each part of a step contributes to it.

Accumulation, ranks, a token budget, evaluation and running clips by length all split some rows into parts. The rule is
the same for each: a part's weight is the number of terms in its mean, and its share is its weight over that of all.

    parts     [2.0, 4.0]   [6.0]   []
    losses    3.0          6.0     NaN
    shares    2/3          1/3     0       ->  4.0, the mean of all three terms
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
import transformers

from hfpad.data.foreign_rows import schema_of_head
from hfpad.modeling.facts.heads import CTC_LABELS, ctc_reduction
from hfpad.modeling.facts.model_facts import ModelFacts, find_model
from hfpad.schema import Schema
from hfpad.training.ranks import ranks_per_batch
from hfpad.training.terms import Count, Inputs, count_one, count_rows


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
        terms: Counts a batch's terms.
        reduction: What the loss of a batch is: the `"mean"` of its terms; their `"sum"`, as for a CTC head by default;
            or `"counted"`, their sum divided by the step's `num_items_in_batch`, as a `compute_loss_func` returns.
        ranks: How many processes average their gradients.
        counts_all_ranks: `average_tokens_across_devices`, under which the Trainer multiplies a counted loss by `ranks`.
        is_left_to_stock: Whether the Trainer's own count and scaling apply. They must where ranks split a sequence, or
            share the batch of a counted loss.
        needs_count: Whether a mean must be given its own batch's `num_items_in_batch`, and not None.
        divides_itself: Whether the loss divides by `gradient_accumulation_steps`, which it must then be told is 1.
        caution: Why the loss may depend on the split after all. Its batches are then never split further.
    """

    terms: Count
    reduction: Literal["mean", "sum", "counted"] = "mean"
    ranks: int = 1
    counts_all_ranks: bool = True
    is_left_to_stock: bool = False
    needs_count: bool = False
    divides_itself: bool = False
    caution: str = ""

    @classmethod
    def of(cls, trainer: transformers.Trainer, terms: Count) -> Objective:
        """The objective that a Trainer's settings declare."""
        is_counted = trainer.compute_loss_func is not None or bool(getattr(trainer, "loss_is_scaled_for_ga", False))
        return cls(
            terms,
            "counted" if is_counted else "sum" if ctc_reduction(trainer.model) == "sum" else "mean",
            trainer.args.world_size,
            trainer.args.average_tokens_across_devices,
            is_left_to_stock=ranks_per_batch(trainer) > (1 if is_counted else trainer.get_tp_size()),
        )

    def weight(self, batch: Inputs) -> float:
        """How many terms a batch's loss has, or their total weight. A filler has none."""
        return 0 if getattr(batch, "is_filler", False) else self.terms(batch)

    def share(self, weight: float, total: float) -> float:
        """What a part's loss is multiplied by in a whole of `total` terms. A sum or a counted loss needs nothing."""
        return weight and (weight / (total or weight) if self.reduction == "mean" else 1)

    def joined(self, losses: Sequence[torch.Tensor], weights: Sequence[float]) -> torch.Tensor:
        """The loss of a whole, from those of its parts, each of which was computed as if it were alone."""
        total = sum(weights)
        parts = [_scaled(loss, self.share(weight, total)) for loss, weight in zip(losses, weights, strict=True)]
        return sum(parts[1:], parts[0])

    def of_replicas(self, loss: torch.Tensor, batch: Inputs, devices: int) -> torch.Tensor:
        """A batch's loss, where `DataParallel` returns one for each device's rows. Stock takes their plain mean."""
        if devices < 2 or loss.ndim != 1 or not 1 < len(loss) <= devices:
            return loss
        chunks = {name: value.chunk(devices) for name, value in batch.items() if getattr(value, "ndim", 0)}
        replicas = [{name: each[number] for name, each in chunks.items()} for number in range(len(loss))]
        return self.joined(loss.unbind(), [*map(self.weight, replicas)])

    def in_evaluation(self) -> Objective:
        """How evaluation joins the means of its batches. As in stock, a loss with no terms counts once for each row."""
        return replace(self, terms=count_rows if self.terms is count_one else self.terms, reduction="mean")

    def per_term(self, loss: torch.Tensor, weight: float) -> torch.Tensor:
        """A loss as the mean of its terms, which is what evaluation reports even for a sum."""
        return loss / (weight or 1) if self.reduction == "sum" else loss

    @property
    def applies_shares(self) -> bool:
        """Whether `for_backward` does all the scaling, so that the Trainer must not divide by the micro-batches."""
        return self.reduction != "counted" and not self.is_left_to_stock

    def for_backward(self, loss: torch.Tensor, weight: float, total: float) -> torch.Tensor:
        """A micro-batch's part of the step's loss, for gradients that are added up and then averaged over the ranks."""
        factor = self.share(weight, total) * (self.ranks if self.applies_shares else 1)
        return loss if self.is_left_to_stock else _scaled(loss, factor)

    def count(self, weight: float, total: float, device: torch.device) -> torch.Tensor | None:
        """`num_items_in_batch` for a part of a step. A model is not told it: not every head divides by it."""
        if self.reduction == "counted":
            return torch.tensor(total or 1.0, device=device) / (1 if self.counts_all_ranks else self.ranks)
        return torch.tensor(weight or 1.0, device=device) if self.needs_count else None

    def count_alone(self, weight: float, device: torch.device) -> torch.Tensor | None:
        """The `num_items_in_batch` with which one batch's loss comes out as its own mean."""
        return self.count(weight, (weight or 1) * self.ranks, device)


def _scaled(loss: torch.Tensor, factor: float) -> torch.Tensor:
    return loss * factor if factor else loss.nan_to_num() * 0  # A mean over no terms is NaN.
