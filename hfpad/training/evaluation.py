"""Putting an evaluation back together: uneven batches from several ranks, in the dataset's order."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers
from accelerate.utils import gather_object, recursively_apply
from transformers.trainer_utils import EvalLoopOutput

from hfpad.batches.batch import Batch
from hfpad.collating.collator import Collator
from hfpad.inference.prepared_rows import Head
from hfpad.loading.loader import Loader
from hfpad.modeling.facts.heads import end_in_blanks
from hfpad.training.labels import noted
from hfpad.training.ranks import check_same_rows, checksum_of, gather_rows
from hfpad.training.trainer_loss import TrainerLoss

_OF_MEDIA = [f"{kind}_{what}" for kind in ("image", "video", "audio") for what in ("hidden_states", "outputs")]
_NOT_PREDICTIONS = [*_OF_MEDIA, "rope_deltas", "attention_mask", "labels", "cache", "past_key_values"]


def keys_not_by_row(trainer: transformers.Trainer) -> list[str] | None:
    """The `ignore_keys` under a `PolicyProcessor`. A tower's outputs are by item, and a batch of text has none."""
    collator = trainer.data_collator
    if not isinstance(collator, Collator) or collator.tokenizer is None or not collator.setup.vocabulary.processing:
        return None
    own = getattr(getattr(trainer.model, "config", None), "keys_to_ignore_at_inference", ())
    return [*own, *_NOT_PREDICTIONS]


class Evaluation:
    """Follows one run of the stock evaluation loop, which assumes equal batches that come in order.

    Args:
        blank: A CTC head's blank id, for the frames that joining batches adds.
        head: What to note on the predictions, for those who decode them.
    """

    def __init__(
        self, loss: TrainerLoss, loader: Loader, rank: int, blank: int | None, head: Head | None = None
    ) -> None:
        self._loss, self._rank, self._blank, self._head = loss, rank, blank, head
        self._label_names = loader.label_names  # Set if the model's ids are not the dataset's, for `decode_tags`.
        self._side = loader.padding_side
        self._steps_left = math.inf if loader.batch_sampler is None else len(loader)
        self._counts: list[int] = []  # at this step, each rank's real rows
        self._indices: list[int] = []
        self._row_losses: list[float] = []
        self._parts: list[tuple[float, float]] = []  # the mean loss and the weight of each batch that has both

    def step(self, step: Callable[..., Any], model: torch.nn.Module, batch: Batch, *args: Any, **kwargs: Any) -> Any:
        """Run a `prediction_step`, and take note of every rank's rows and loss in place of the stock loop."""
        counted = batch.copy()
        loss, logits, labels = step(model, batch, *args, **kwargs)
        counted.update(batch)  # A subclass may change the labels, or take them.
        objective = self._loss.objective(counted).in_evaluation()
        weight = objective.weight(counted)
        ranks = gather_object([(batch.indices, None if loss is None else float(loss), weight, checksum_of(batch))])
        check_same_rows(checksum_of(batch), sum(checksum for *_, checksum in ranks), len(ranks))
        self._counts = [len(rows) for rows, *_ in ranks]
        for rows, mean, terms, _ in ranks:
            self._indices += rows
            self._row_losses += [np.nan if mean is None else mean] * len(rows)
            if mean is not None and terms:
                self._parts.append((mean, terms))
        if len(self._parts) > 1:
            self._loss.warn_of_split(objective)
        self._steps_left -= 1
        return None, logits, labels

    def finish(self, output: EvalLoopOutput, loss_key: str) -> EvalLoopOutput:
        """The stock loop's output, with the loss of all rows together, and the predictions in the dataset's order."""
        if self._parts:
            means, weights = zip(*self._parts, strict=True)
            output.metrics[loss_key] = float(np.average(means, weights=weights))
        end_in_blanks(output.predictions, self._blank)
        predictions, labels = self._in_order((output.predictions, output.label_ids))
        return output._replace(predictions=predictions, label_ids=labels, num_samples=len(self._indices))

    def gather(self, outputs: Any) -> Any:
        """This step's outputs from all ranks, without fillers."""
        if len(self._counts) == 1:
            return outputs
        is_filler = not self._counts[self._rank]
        return gather_rows(recursively_apply(lambda part: part[:0] if is_filler and part.ndim else part, outputs))

    def _in_order(self, outputs: Any) -> Any:
        """All steps' outputs, in the dataset's order. What has no row for each example is left as it is."""
        order = np.argsort(self._indices)
        is_in_order = (order == np.arange(len(order))).all()

        def reorder(values: Any) -> Any:
            values = values[order] if values.shape[:1] == order.shape and not is_in_order else values
            return noted(values, self._label_names, self._head, self._side)

        return recursively_apply(reorder, outputs, test_type=lambda value: isinstance(value, np.ndarray))

    def metrics(self, compute: Callable[..., Any], with_losses: bool, prediction: Any, **per_batch: Any) -> Any:
        """Call `compute_metrics` with rows in order, or under `batch_eval_metrics` tell it which batch is the last."""
        end_in_blanks(prediction.predictions, self._blank)
        if with_losses:
            losses = self._row_losses[-sum(self._counts) :] if per_batch else self._row_losses
            prediction.losses = torch.tensor(losses) if per_batch else np.array(losses, np.float32)
        names = ("predictions", "label_ids", "inputs", "losses")
        parts = {name: part for name in names if (part := getattr(prediction, name)) is not None}
        if per_batch:
            return compute(type(prediction)(**parts), compute_result=self._steps_left == 0)
        return compute(type(prediction)(**self._in_order(parts)))
