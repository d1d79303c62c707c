"""Putting an evaluation back together: uneven batches from several ranks, in the dataset's order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object, recursively_apply

from hfpad.training.labels import NamedPredictions


class Evaluation:
    """Follows one run of the stock evaluation loop, which assumes equal batches that come in order.

    Args:
        steps: How many batches each rank gets, if that is known.
        label_names: The model's, if its ids are not the dataset's. Outputs then carry them, for `decode_tags`.
    """

    def __init__(self, accelerator: Any, steps: int | None, label_names: Sequence[str | None] | None) -> None:
        self._label_names = label_names
        self._accelerator = accelerator
        self._steps_left = steps
        self._counts: list[int] = []  # at this step, each rank's real rows
        self._indices: list[int] = []
        self._row_losses: list[float] = []
        self._loss_sum = 0.0
        self._weight = 0

    def add(self, indices: Sequence[int], loss: float | None, weight: int) -> None:
        """Take note of this rank's batch and its mean loss. Every rank must call it at every step."""
        shares = gather_object([(list(indices), loss, weight)])
        self._counts = [len(rows) for rows, _, _ in shares]
        for rows, mean, terms in shares:
            self._indices += rows
            self._row_losses += [np.nan if mean is None else mean] * len(rows)
            if mean is not None and terms:
                self._loss_sum += mean * terms
                self._weight += terms
        if self._steps_left is not None:
            self._steps_left -= 1

    @property
    def rows(self) -> int:
        return len(self._indices)

    @property
    def loss(self) -> float | None:
        return self._loss_sum / self._weight if self._weight else None

    def gather(self, outputs: Any) -> Any:
        """This step's outputs from all ranks, without fillers."""
        return outputs if len(self._counts) == 1 else recursively_apply(self._gather, outputs)

    def _gather(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.ndim == 0:
            return self._accelerator.gather(tensor)
        even = tensor.new_zeros(max(self._counts), *tensor.shape[1:])
        even[: len(tensor)] = tensor[: len(even)]
        parts = self._accelerator.gather(even).chunk(len(self._counts))
        return torch.cat([part[:count] for part, count in zip(parts, self._counts, strict=True)])

    def in_order(self, outputs: Any) -> Any:
        """All steps' outputs, in the dataset's order. What has no row for each example is left as it is."""
        order = np.argsort(self._indices)
        is_in_order = (order == np.arange(len(order))).all()

        def reorder(values: Any) -> Any:
            values = values[order] if values.shape[:1] == order.shape and not is_in_order else values
            if self._label_names is not None:
                values = values.view(NamedPredictions)
                values.label_names = self._label_names
            return values

        return recursively_apply(reorder, outputs, test_type=lambda value: isinstance(value, np.ndarray))

    def metrics(self, compute: Callable[..., Any], with_losses: bool) -> Callable[..., Any]:
        """Wrap `compute_metrics`, so that it sees rows in order, or with `batch_eval_metrics` knows the last batch."""

        def wrapped(prediction: Any, **per_batch: Any) -> Any:
            if with_losses:
                losses = self._row_losses[-sum(self._counts) :] if per_batch else self._row_losses
                prediction.losses = torch.tensor(losses) if per_batch else np.array(losses, np.float32)
            names = [
                name
                for name in ("predictions", "label_ids", "inputs", "losses")
                if getattr(prediction, name) is not None
            ]
            parts = {name: getattr(prediction, name) for name in names}
            if per_batch:
                return compute(type(prediction)(**parts), compute_result=self._steps_left == 0)
            return compute(type(prediction)(**self.in_order(parts)))

        return wrapped
