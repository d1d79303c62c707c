"""What makes a loss independent of batching."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
import transformers

from hfpad.errors import HfpadError
from hfpad.modeling.facts.ctc import CTC_LABELS
from hfpad.modeling.facts.decoder_inputs import decoder_inputs_for
from hfpad.modeling.facts.model_facts import find_model
from hfpad.modeling.padding_free.flattening import shares_prefixes
from hfpad.modeling.padding_free.prefix_sharing import borrowed_tokens
from hfpad.schema import IGNORE, Schema
from hfpad.training import internals
from hfpad.training.progress import Meter, size_of
from hfpad.training.ranks import check_same_rows, checksum_of, uneven_gathering
from hfpad.training.speech_batches import Speech
from hfpad.training.trainer_base import TrainerBase, overriding

_NO_BATCH = {"input_ids": torch.zeros(0, 0, dtype=torch.int64)}


class LossMixin(TrainerBase):
    """Makes a step's loss a mean over its targets, however they were split among micro-batches and ranks."""

    _step_weight = 0

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> Any:
        """Take a step's batches, and count their targets over all ranks.

        The model is not told the count, since not every head divides by it.
        """
        samples, stock_count = super().get_batch_samples(epoch_iterator, num_batches, device)
        own = counts = torch.tensor([(0, 0, 0, 0, 0), *map(self._counts_of, samples)]).sum(0)
        if self.args.world_size > 1:
            counts = self.accelerator.reduce(own.to(device, copy=True), "sum")
        checksum, self._step_weight, *tokens = counts.tolist()
        check_same_rows(int(own[0]), checksum, self.args.world_size)
        for meter in self._meters.values():
            meter.add(*(count // self._ranks_per_batch for count in tokens))
        if self._leaves_scaling_to_stock:
            return samples, stock_count
        ranks = 1 if self.args.average_tokens_across_devices else self.args.world_size
        count = torch.tensor(max(self._step_weight, 1), device=device) / ranks if self._loss_scales_itself else None
        # Where a stream ends in the middle of a step, older releases do not take it, and carry its gradients over.
        missing = num_batches - len(samples) if samples and self._has_own_loader else 0
        return [_NO_BATCH] * missing + samples, count

    def _counts_of(self, batch: Any) -> tuple[int, ...]:
        """A batch's checksum and weight, and what a `Meter` counts."""
        borrowed = borrowed_tokens(self.model, batch) if self._shares_prefixes else 0
        return checksum_of(batch), weight_of(batch, self._head), *size_of(batch, skips_padding=self._is_free), borrowed

    @property
    def _shares_prefixes(self) -> bool:
        return find_model(self.model) is not None and shares_prefixes(self.model)

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        """Weight a micro-batch's mean loss by its share of the step's targets."""
        if inputs is _NO_BATCH:
            return torch.zeros((), device=self.args.device)
        if self._leaves_scaling_to_stock:
            return super().training_step(model, inputs, num_items_in_batch)
        weight, compute_loss = weight_of(inputs, self._head), self.compute_loss
        factor, flags = 1.0, {}
        if weight and not self._loss_scales_itself:
            share = 1 if self._loss_is_sum else weight / max(self._step_weight, weight)
            factor = share * self.args.world_size  # Ranks' gradients are averaged.
            if hasattr(transformers.Trainer, "loss_is_scaled_for_ga"):
                flags = {"loss_is_scaled_for_ga": True}
            elif self.is_in_train:
                factor *= internals.loss_divisor(self)

        def weighted(*args: Any, **kwargs: Any) -> torch.Tensor:
            loss = compute_loss(*args, **kwargs)
            return loss * factor if weight else loss.nan_to_num() * 0  # A mean over no targets is NaN.

        self._send_ahead(inputs)
        with (
            overriding(self, compute_loss=weighted, **flags),
            uneven_gathering(self.accelerator),
            unpadded(self._speech, inputs, self._head),
        ):
            return super().training_step(model, inputs, num_items_in_batch)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        labels = inputs.get("labels")
        if self.label_smoother is not None and torch.is_tensor(labels) and labels.is_floating_point():
            raise HfpadError("label_smoothing_factor needs class ids, and these labels are floats. Set it to 0.")
        takes_labels_away = self.label_smoother is not None or self.compute_loss_func is not None
        needs_shift = takes_labels_away and torch.is_tensor(labels) and "decoder_input_ids" not in inputs
        if needs_shift and (shifted := decoder_inputs_for(self.model, labels)) is not None:
            inputs["decoder_input_ids"] = shifted
        is_span_task = "start_positions" in inputs and num_items_in_batch is None
        try:
            result = super().compute_loss(
                model, inputs, return_outputs=return_outputs or is_span_task, num_items_in_batch=num_items_in_batch
            )
        except ValueError as error:
            if labels is None and "did not return a loss" in str(error):
                raise HfpadError(
                    f"The batch has no labels, only {list(inputs)}. Give the task its label column; or for a language "
                    "model's rows that have no record, pass task= to the Trainer, as in task='causal_lm' or "
                    "task=tasks.MaskedLM()."
                ) from error
            raise
        loss, output = result if return_outputs or is_span_task else (result, None)
        if is_span_task and output is not None and has_spans(output, inputs):
            loss = span_loss(output, inputs)
        return (loss, output) if return_outputs else loss

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        for key in self._meters.keys() & logs.keys():
            logs.update(self._meters[key].logs(shares_prefixes=self._shares_prefixes))
            self._meters[key] = Meter()
        super().log(logs, *args, **kwargs)


def unpadded(speech: Speech | None, batch: Mapping[str, Any], head: Schema) -> contextlib.AbstractContextManager[None]:
    """For a step: keep padding from the answers of a speech model, if there is one."""
    return speech.unpadded(batch, partial(weight_of, head=head)) if speech else contextlib.nullcontext()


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
    if head is CTC_LABELS:
        return len(labels)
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
    start, end = (  # A learned prompt's columns come before the text's.
        torch.nn.functional.cross_entropy(
            output[f"{side}_logits"][:, -width:].float().masked_fill(is_padding, -torch.inf),
            batch[f"{side}_positions"].reshape(-1).clamp(0, width),
            ignore_index=width,
        )
        for side in ("start", "end")
    )
    return (start + end) / 2
