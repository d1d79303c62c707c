"""Counting the terms of a loss: a batch's targets, rows or examples, each with its weight."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from hfpad.arrays.convert import to_numpy
from hfpad.batches.layout import layout_of
from hfpad.modeling.facts.heads import CTC_LABELS
from hfpad.schema import IGNORE, LOSS_WEIGHT, Schema

Inputs = Mapping[str, Any]
Count = Callable[[Inputs], float]
"""What the sum of a batch's terms is divided by, to give their mean."""


@dataclass(frozen=True, eq=False)
class Targets:
    """The terms of a model's own loss: its labels, or its rows where it has none.

    Attributes:
        head: If it does not say what the loss is a mean over, each batch's own schema does.
        column: The key of the batch that weights them, if the batch has it.
        class_weights: A weight for each class, by which those are multiplied.
        ignored: The label that is no target.
    """

    head: Schema
    column: str | None = LOSS_WEIGHT
    class_weights: torch.Tensor | None = None
    ignored: int = IGNORE

    def __call__(self, batch: Inputs) -> float:
        labels = _labels(batch)
        if labels is None or self.head == CTC_LABELS:
            rows = count_rows(batch) if labels is None else len(labels)
            return column_sum(batch, self.column) if self.column and self.column in batch else rows
        weights = self.weights(batch) if self.is_weighted(batch) else self._is_target(labels)
        return float((weights[..., 1:] if self.shifts(batch) else weights).sum(dtype=_wide(labels)))

    def is_weighted(self, batch: Inputs) -> bool:
        return self.column in batch or self.class_weights is not None

    def shifts(self, batch: Inputs) -> bool:
        """Whether a label is predicted from the column before it, so that a row's first is no target."""
        schema = self.head if self.head.loss else getattr(batch, "schema", None) or self.head
        return schema.loss == "next_tokens" and "shift_labels" not in batch

    def weights(self, batch: Inputs) -> torch.Tensor:
        """The weight of each label, unshifted.

        labels 0 1 -100, a row's weight of 2, class weights 1 5  ->  2 10 0
        """
        labels = _labels(batch)
        assert labels is not None
        weights = self._is_target(labels).float()
        if self.column and self.column in batch:
            weights = weights * _spread(batch[self.column].to(labels.device), labels, batch)
        if self.class_weights is not None:  # Floats are multi-hot vectors, with a term for each class.
            by_class = self.class_weights.to(labels.device)
            weights = weights * (by_class if labels.is_floating_point() else by_class[labels * (weights > 0)])
        return weights

    def _is_target(self, labels: torch.Tensor) -> torch.Tensor:
        is_regression = labels.is_floating_point() and labels.ndim < 2
        return torch.ones_like(labels, dtype=torch.bool) if is_regression else labels != self.ignored


def _labels(batch: Inputs) -> torch.Tensor | None:
    labels = batch.get("shift_labels", batch.get("labels"))
    return labels if torch.is_tensor(labels) else None


def _wide(values: torch.Tensor) -> torch.dtype:
    return torch.float64 if values.device.type == "cpu" else torch.float32


def _spread(weights: torch.Tensor, labels: torch.Tensor, batch: Inputs) -> torch.Tensor:
    """Weights for each label or for each sequence, in a shape that broadcasts over the labels."""
    if weights.ndim == 1 and len(weights) != len(labels):  # The sequences share a flat row.
        lengths = torch.from_numpy(layout_of(batch).lengths).to(weights.device)
        return weights.repeat_interleave(lengths, output_size=labels.numel()).view(labels.shape)
    return weights.view(*weights.shape, *[1] * (labels.ndim - weights.ndim))


def count_rows(batch: Inputs) -> float:
    """The rows that a batch has, or would have if it were padded."""
    if torch.is_tensor(batch.get("input_ids")) and (layout := layout_of(batch)).is_flat:
        return len(layout.lengths)
    return next((len(value) for value in batch.values() if torch.is_tensor(value) and value.ndim), 1)


def count_examples(batch: Inputs) -> float:
    """As `count_rows`, but where the batch has an `example_index`, an example's windows count once."""
    return len(np.unique(to_numpy(batch["example_index"]))) if "example_index" in batch else count_rows(batch)


def count_labelled_rows(batch: Inputs, targets: Targets) -> float:
    """The rows that have a target."""
    return int(targets.weights(batch)[:, targets.shifts(batch) :].flatten(1).any(1).sum())


def column_sum(batch: Inputs, column: str, first: int = 0) -> float:
    """The sum of a mask or of weights, from a column on. A part of a batch may lack the key, as text lacks pixels."""
    if column not in batch:
        return 0
    return float((batch[column][:, first:] if first else batch[column]).sum(dtype=_wide(batch[column])))


def count_one(batch: Inputs) -> float:
    """For a loss that is a property of the whole batch."""
    return 1
