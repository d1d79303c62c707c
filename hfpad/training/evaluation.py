"""Putting an evaluation back together: uneven batches from several ranks, in the dataset's order."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object, recursively_apply

from hfpad.loading.loader import Loader
from hfpad.modeling.facts.ctc import end_in_blanks
from hfpad.schema import IGNORE
from hfpad.training import internals
from hfpad.training.labels import NamedPredictions
from hfpad.training.losses import unpadded, weight_of
from hfpad.training.ranks import check_same_rows, checksum_of, gather_rows, uneven_gathering
from hfpad.training.trainer_base import TrainerBase, overriding


class EvaluationMixin(TrainerBase):
    """Makes the evaluation loss a mean over targets, and keeps predictions in the dataset's order."""

    compute_metrics: Any
    _evaluation: Evaluation | None = None

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        options = {"prediction_loss_only": prediction_loss_only, "ignore_keys": ignore_keys}
        if not isinstance(dataloader, Loader):
            return super().evaluation_loop(dataloader, description, **options, metric_key_prefix=metric_key_prefix)

        steps = None if dataloader.batch_sampler is None else len(dataloader)
        blank, started = self._speech.blank if self._speech else None, time.perf_counter()
        evaluation = Evaluation(self.args.process_index, steps, dataloader.label_names, blank)
        metrics = self.compute_metrics and evaluation.metrics(
            self.compute_metrics, "loss" in self.args.include_for_metrics
        )
        with overriding(
            self, _evaluation=evaluation, compute_metrics=metrics, **internals.gathering_with(evaluation.gather)
        ):
            output = super().evaluation_loop(dataloader, description, **options, metric_key_prefix=metric_key_prefix)
        for meter in self._meters.values():
            meter.started += time.perf_counter() - started

        if evaluation.loss is not None:
            output.metrics[f"{metric_key_prefix}_loss"] = evaluation.loss
        end_in_blanks(output.predictions, blank)
        predictions, labels = evaluation.in_order((output.predictions, output.label_ids))
        return output._replace(predictions=predictions, label_ids=labels, num_samples=evaluation.rows)

    def prediction_step(self, model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any) -> Any:
        if self._speech and getattr(self.args, "predict_with_generate", False) and not prediction_loss_only:
            self._speech.check_generation(inputs)
        weight, indices = weight_of(inputs, self._head), getattr(inputs, "indices", None)
        count = None
        if self._loss_scales_itself:  # With this count it gives the batch's mean. The Trainer multiplies by the ranks.
            ranks = self.args.world_size if self.args.average_tokens_across_devices else 1
            count = torch.tensor(max(weight, 1) * ranks, device=self.args.device)
        compute_loss = self.compute_loss

        def mean_loss(*args: Any, **kwargs: Any) -> Any:
            own_count = {} if self._leaves_scaling_to_stock else {"num_items_in_batch": count}
            return compute_loss(*args, **{**kwargs, **own_count})

        self._send_ahead(inputs)
        with (
            overriding(self, compute_loss=mean_loss),
            uneven_gathering(self.accelerator),
            unpadded(self._speech, inputs, self._head),
        ):
            loss, logits, labels = super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)
        if loss is not None and self._loss_is_sum:
            loss = loss / max(weight, 1)
        logits = _without_padded_spans(logits, inputs.get("attention_mask")) if self._answers_questions else logits
        if self._speech:
            self._speech.cut(logits, inputs)
        if self._evaluation is None or indices is None:
            return loss, logits, labels
        self._evaluation.add(indices, None if loss is None else float(loss), weight, checksum_of(inputs))
        return None, logits, labels

    @property
    def _answers_questions(self) -> bool:
        return "start_positions" in self.label_names


def _without_padded_spans(logits: Any, mask: torch.Tensor | None) -> Any:
    """Start and end logits that no argmax can take to the padding."""
    if mask is None or not isinstance(logits, tuple):
        return logits
    spans = [  # A learned prompt's columns come before the text's.
        part[:, -mask.shape[1] :].masked_fill(mask.to(part.device) == 0, IGNORE)
        if part.ndim == mask.ndim == 2 and part.shape[1] >= mask.shape[1]
        else part
        for part in logits[:2]
    ]
    return (*spans, *logits[2:])


class Evaluation:
    """Follows one run of the stock evaluation loop, which assumes equal batches that come in order.

    Args:
        steps: How many batches each rank gets, if that is known.
        label_names: The model's, if its ids are not the dataset's. Outputs then carry them, for `decode_tags`.
        blank: A CTC head's, for the frames that joining batches adds.
    """

    def __init__(
        self, rank: int, steps: int | None, label_names: Sequence[str | None] | None, blank: int | None
    ) -> None:
        self._blank = blank
        self._label_names = label_names
        self._rank = rank
        self._steps_left = steps
        self._counts: list[int] = []  # at this step, each rank's real rows
        self._indices: list[int] = []
        self._row_losses: list[float] = []
        self._loss_sum = 0.0
        self._weight = 0

    def add(self, indices: Sequence[int], loss: float | None, weight: int, checksum: int) -> None:
        """Take note of this rank's batch and its mean loss. Every rank must call it at every step."""
        shares = gather_object([(list(indices), loss, weight, checksum)])
        check_same_rows(checksum, sum(share[-1] for share in shares), len(shares))
        self._counts = [len(rows) for rows, *_ in shares]
        for rows, mean, terms, _ in shares:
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
        if len(self._counts) == 1:
            return outputs
        is_filler = not self._counts[self._rank]
        return gather_rows(recursively_apply(lambda part: part[:0] if is_filler and part.ndim else part, outputs))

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
            end_in_blanks(prediction.predictions, self._blank)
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
