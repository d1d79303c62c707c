"""A Trainer's loss: computing that of one batch, with its weights, and knowing its `Objective`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, get_args

import torch
import transformers

from hfpad._compat import overriding
from hfpad.errors import HfpadError, check_choice, warn
from hfpad.modeling.facts.heads import CTC_LABELS, ctc_reduction, decoder_inputs_for
from hfpad.modeling.facts.input_names import input_names
from hfpad.schema import LOSS_WEIGHT, Schema
from hfpad.training.objective import Objective, is_overridden
from hfpad.training.own_loss import LossUnit, OwnLoss, is_loss_unknown
from hfpad.training.span_logits import span_loss
from hfpad.training.split_examples import Splitting
from hfpad.training.terms import Inputs, Targets
from hfpad.training.weighted_loss import UnusableWeights, WeightedLoss


class TrainerLoss:
    """The loss of one Trainer on one model.

    Args:
        bases: The Trainer's classes that come after the mixin.

    Attributes:
        is_head_weighting: Set while the head at targets applies the weights, and leaves no logits.
    """

    def __init__(
        self,
        trainer: transformers.Trainer,
        model: torch.nn.Module,
        bases: Sequence[type],
        head: Schema,
        unit: LossUnit,
        class_weights: torch.Tensor | None,
    ) -> None:
        if unit is not None:
            check_choice("loss_unit", unit, get_args(get_args(LossUnit)[0]))
        self._trainer, self._unit = trainer, unit
        self._is_stock_below = not is_overridden(bases, "compute_loss")
        self.targets = Targets(head, None if LOSS_WEIGHT in input_names(model) else LOSS_WEIGHT, class_weights)
        self._weighted = WeightedLoss(model, self.targets)
        self._plain = Objective(Targets(head, None), "sum" if ctc_reduction(model) == "sum" else "mean")
        self._found: dict[bool, Objective] = {}  # for batches with weights, and without
        self._has_warned = self.is_head_weighting = False

    @property
    def is_unknown(self) -> bool:
        return is_loss_unknown(self._trainer, self.targets.head)

    def forget(self) -> None:
        """Before a run. The user may have changed the loss since the last."""
        self._found, self._has_warned = {}, False

    def objective(self, batch: Inputs) -> Objective:
        """What `find` has found for such batches, or else what the Trainer's settings declare."""
        return self._found.get(LOSS_WEIGHT in batch) or Objective.of(self._trainer, self.targets)

    def find(self, loader: Any, batch: Inputs, splitting: Splitting, compute: Callable[..., torch.Tensor]) -> None:
        """Try the loss on a loader's rows, unless it is known. `batch` is one of its batches, on every rank."""
        if (LOSS_WEIGHT in batch) in self._found:
            return
        objective = self.objective(batch)
        if self.targets.is_weighted(batch) and (reason := self._why_unweighted(objective)):
            raise UnusableWeights(f"hfpad cannot apply loss_weight or class_weights {reason}.")
        if not self.is_unknown:
            self._check_unit()
        elif not objective.is_left_to_stock:
            own = OwnLoss(self._trainer, self._weighted, splitting, compute)
            objective = own.objective(objective, self._unit, loader, batch)
        self._found[LOSS_WEIGHT in batch] = objective

    def _why_unweighted(self, objective: Objective) -> str | None:
        if self._trainer.compute_loss_func is not None:
            return "to a compute_loss_func, which is given only the outputs and the labels. Override compute_loss"
        if objective.is_left_to_stock:
            return "where ranks split a sequence. Use data parallelism"
        if self.is_unknown:
            return None
        if self._trainer.args.use_liger_kernel:
            return "to Liger's fused loss. Set use_liger_kernel=False"
        return "to a CTC loss. Apply them in a compute_loss of your own" if self.targets.head == CTC_LABELS else None

    def _check_unit(self) -> None:
        has_rows = self.targets.head.loss in ("rows", None)
        if self._unit not in (None, "token", "row" if has_rows else None):
            raise HfpadError(
                f"loss_unit={self._unit!r} says what a compute_loss of your own is a mean over. This Trainer has none, "
                f"and the model's loss is a mean over {'rows' if has_rows else 'tokens'}. Leave loss_unit out, or "
                f"give the rows a {LOSS_WEIGHT} column."
            )

    def warn_of_split(self, objective: Objective) -> None:
        """Say once a run that the loss may depend on the split, if it may. For a step or an evaluation in parts."""
        if objective.caution and not self._has_warned:
            self._has_warned = True
            warn(objective.caution)

    def compute(self, stock: Callable[..., Any], inputs: Any, *, return_outputs: bool, count: Any) -> Any:
        """The `stock` method's result, with a span loss that padding has no part in, and with the batch's weights."""
        self._prepare(inputs)
        batch, is_weighted = dict(inputs), self._is_stock_below and self.targets.is_weighted(inputs)
        if is_weighted:
            inputs = {name: value for name, value in inputs.items() if name != self.targets.column}
        is_span_task = "start_positions" in inputs and count is None and self._trainer.compute_loss_func is None
        has_outputs = return_outputs or is_span_task or is_weighted
        try:
            with self._smoothing(batch):
                result = stock(inputs, return_outputs=has_outputs, num_items_in_batch=None if is_weighted else count)
        except ValueError as error:
            if "labels" not in batch and "did not return a loss" in str(error):
                raise HfpadError(
                    f"The batch has no labels, only {list(batch)}. Give the task its label column; or for a language "
                    "model's rows that have no record, pass task= to the Trainer, as in task='causal_lm' or "
                    "task=tasks.MaskedLM()."
                ) from error
            raise
        loss, output = result if has_outputs else (result, None)
        if self._is_stock_below and count is None:
            loss = self._plain.of_replicas(loss, batch, self._trainer.args.n_gpu)
        if is_span_task and (masked_loss := span_loss(output, batch)) is not None:
            loss = masked_loss
        if is_weighted:
            loss = self._with_weights(loss, output, batch, count)
        return (loss, output) if return_outputs else loss

    def _prepare(self, inputs: Any) -> None:
        """Check the labels, and give an encoder-decoder its inputs where the stock method takes the labels away."""
        trainer, labels = self._trainer, inputs.get("labels")
        if trainer.label_smoother is not None and torch.is_tensor(labels) and labels.is_floating_point():
            raise HfpadError("label_smoothing_factor needs class ids, and these labels are floats. Set it to 0.")
        takes_labels_away = trainer.label_smoother is not None or trainer.compute_loss_func is not None
        needs_shift = takes_labels_away and torch.is_tensor(labels) and "decoder_input_ids" not in inputs
        if needs_shift and (shifted := decoder_inputs_for(trainer.model, labels)) is not None:
            inputs["decoder_input_ids"] = shifted

    def _smoothing(self, batch: Inputs) -> contextlib.AbstractContextManager[None]:
        """The stock Trainer shifts the labels that it smooths only if the model's class is a listed causal LM."""
        smoother = self._trainer.label_smoother
        if smoother is None or not self.targets.shifts(batch):
            return contextlib.nullcontext()

        def shifting(output: Any, labels: torch.Tensor, shift_labels: bool = True, **options: Any) -> torch.Tensor:
            return smoother(output, labels, shift_labels=True, **options)

        return overriding(self._trainer, label_smoother=shifting)

    def _with_weights(self, loss: torch.Tensor, output: Any, batch: Inputs, count: Any) -> torch.Tensor:
        args = self._trainer.args
        if not self.is_head_weighting or output.get("logits") is not None:
            loss = self._weighted(loss, output, batch, args.label_smoothing_factor)
        if count is None:
            return loss
        return loss * self.targets(batch) / count * (args.world_size if args.average_tokens_across_devices else 1)
