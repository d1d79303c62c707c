"""Running a Trainer's steps of training and evaluation, each in the parts that its `Objective` and memory allow."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import transformers
from torch.nn.parallel import DistributedDataParallel

from hfpad import _compat
from hfpad._compat import overriding
from hfpad.batches.batch import Batch
from hfpad.modeling.cudnn import PlannedShapes
from hfpad.modeling.facts.model_facts import find_model, unwrap
from hfpad.planning.batches import Budget
from hfpad.training.accumulation import Accumulation, obstacle_to_retrying, runs_in_lockstep
from hfpad.training.collators import has_features
from hfpad.training.fitting import Fitting, Prediction
from hfpad.training.idle_towers import IdleTowers, trains_only_towers
from hfpad.training.meter import Meter, tokens_of
from hfpad.training.objective import Objective, is_overridden
from hfpad.training.placement import Placement, runs_flat, skipping_padding
from hfpad.training.ranks import check_same_rows, checksum_of, ranks_per_batch, uneven_gathering
from hfpad.training.speech_batches import Speech
from hfpad.training.split_examples import Examples, Splitting
from hfpad.training.target_logits import TargetLogits, obstacle_in
from hfpad.training.terms import Inputs
from hfpad.training.trainer_loss import TrainerLoss


class StepRunner:
    """The steps of one Trainer on one model.

    Args:
        bases: The Trainer's classes that come after the mixin.
    """

    def __init__(
        self,
        trainer: transformers.Trainer,
        bases: Sequence[type],
        loss: TrainerLoss,
        placement: Placement,
        speech: Speech | None,
    ) -> None:
        self._trainer, self._bases, self._loss = trainer, bases, loss
        self._placement, self._speech, self._target_logits = placement, speech, TargetLogits()
        self._is_wrapped = is_overridden([kind for kind in type(trainer).__mro__ if kind not in bases], "training_step")
        self._training, self._evaluation = Fitting("training"), Fitting("evaluation")
        self._splitting, self._idle_towers = Splitting(), IdleTowers.of(trainer)
        if self._idle_towers:
            trainer.remove_callback(IdleTowers)  # that of an earlier model
            trainer.add_callback(self._idle_towers)
        # A compiled graph keeps the kernel that it was traced with, and from its second shape on serves them all.
        self._shapes = PlannedShapes(1) if trainer.args.torch_compile else PlannedShapes()
        self._total = 0.0  # the weight of the step in progress, over all ranks
        self._accumulation: Accumulation | None = None

    def begin_run(self, *, is_nested: bool) -> None:
        """Before training or evaluating. An evaluation `is_nested` if it is part of a training run."""
        self._target_logits.begin_run()
        if not is_nested:
            self._loss.forget()
            self._accumulation = None

    def begin_step(self, batches: Sequence[Any], loader: Any, meter: Meter) -> Objective:
        """Count a step's terms and tokens over all ranks."""
        if batches:
            self._splitting = self._ready(loader, batches[0], self._training)
        trainer, objective = self._trainer, self._loss.objective(batches[0] if batches else {})
        if batches and trainer.global_batch_size:
            self._fit_step(objective)
        splitting = None if objective.caution else self._splitting
        counts = [(checksum_of(batch), objective.weight(batch), 0, 0, 0) for batch in batches]
        # These parts are only counted: a `training_step` of the user's may yet change a batch before it is split.
        parts = (part for batch in batches for part in self._training.parts(batch, splitting))
        counts += [(0, 0, *tokens_of(trainer, part)) for part in parts]
        own = totals = torch.tensor([(0,) * 5, *counts], dtype=torch.float64).sum(0)
        if objective.ranks > 1:
            totals = trainer.accelerator.reduce(own.to(trainer.args.device, copy=True), "sum")
        checksum, self._total, *tokens = totals.tolist()
        check_same_rows(int(own[0]), int(checksum), objective.ranks)
        copies = ranks_per_batch(trainer) // trainer.get_sp_size()  # Under Ulysses each has counted only its part.
        meter.add([count // copies for count in tokens])
        if len(batches) > 1 or objective.ranks > 1:
            self._loss.warn_of_split(objective)
        self._accumulation = None
        return objective

    def _fit_step(self, objective: Objective) -> None:
        """Under `global_batch_size`, a batch is a rank's whole share of a step, and the budget is that of its parts."""
        trainer, fitting = self._trainer, self._training
        fitting.remedy = "Lower global_batch_size." if objective.caution else ""
        if fitting.budget is None or trainer.args.auto_find_batch_size:
            has_tokens = isinstance(trainer.max_tokens, int) and not trainer.args.auto_find_batch_size
            limits = (None, trainer.max_tokens) if has_tokens else (_compat.train_batch_size(trainer), None)
            fitting.budget = Budget(limits[0], limits[1], trainer.quadratic_length)

    def count(self, objective: Objective) -> torch.Tensor | None:
        """The `num_items_in_batch` of the step that has begun."""
        return objective.count(self._total, self._total, self._trainer.args.device)

    def _ready(self, loader: Any, batch: Any, fitting: Fitting, *, has_loss: bool = True) -> Splitting:
        """Try the model and the loss if that is still to be done, and say how this loader's batches are split."""
        trainer = self._trainer
        self._placement.before_step(trainer, batch)
        # A flat backbone does not make the logits for a loss of the user's any smaller.
        pads_logits = self._loss.targets.head.loss in ("tokens", "next_tokens") and self._loss.is_unknown
        is_flat = runs_flat(trainer)
        splitting = Splitting.of(loader, self._placement.keeps_width, is_flat and not pads_logits)
        if loader is not None and has_loss:
            self._loss.find(loader, batch, splitting, self._loss_on_trial)
        counts_real_tokens = getattr(getattr(loader, "batching", None), "counts_real_tokens", False)
        if pads_logits and counts_real_tokens and fitting.budget is None and isinstance(trainer.max_tokens, int):
            fitting.budget = Budget(max_tokens=trainer.max_tokens)
        return splitting

    def _loss_on_trial(self, batch: Inputs, count: torch.Tensor | None) -> torch.Tensor:
        """The loss of a batch as a step computes it, but with nothing sent to other ranks' DDP."""
        trainer, model = self._trainer, self._trainer.model_wrapped
        batch = Batch({name: value.clone() if torch.is_tensor(value) else value for name, value in batch.items()})
        with contextlib.ExitStack() as stack:
            if isinstance(model, DistributedDataParallel):
                stack.enter_context(overriding(model, forward=model.module))
            stack.enter_context(self._running(batch, has_own_count=True, is_loss_only=False))
            stack.enter_context(trainer.compute_loss_context_manager())
            return trainer.compute_loss(
                model, _compat.prepared_inputs(trainer, batch), num_items_in_batch=_for_replicas(count, trainer)
            )

    def train(self, stock: Callable[..., torch.Tensor], model: torch.nn.Module, batch: Any, count: Any) -> torch.Tensor:
        """Add a micro-batch's share of the step's gradient, with the `stock` method."""
        trainer, objective = self._trainer, self._loss.objective(batch)
        accumulation, is_last = self._accumulation, trainer.accelerator.sync_gradients
        if accumulation is None:
            obstacle = obstacle_to_retrying(trainer, model, objective)
            is_alone = self._is_wrapped or not trainer.is_in_train  # What else the step does is unknown.
            if is_alone and (objective.ranks > 1 or any(each.grad is not None for each in model.parameters())):
                obstacle = obstacle or "the Trainer's own training_step has left gradients"
            splitting = None if objective.caution else self._splitting
            backward = partial(self._backward, stock, model, objective, count)
            accumulation = Accumulation(trainer, model, self._training, splitting, obstacle, backward)
            self._accumulation = None if is_alone else accumulation
        try:
            return accumulation.add(batch, is_last=is_last)
        finally:
            if is_last:
                self._accumulation = None

    def _backward(
        self, stock: Callable[..., torch.Tensor], model: torch.nn.Module, objective: Objective, count: Any, part: Any
    ) -> torch.Tensor:
        trainer, compute_loss, weight = self._trainer, self._trainer.compute_loss, objective.weight(part)
        flags = _compat.not_dividing() | _compat.accumulating(1) if objective.applies_shares else {}
        count = objective.count_alone(weight, trainer.args.device) if objective.needs_count else count
        settings = {"gradient_accumulation_steps": 1} if objective.divides_itself else {}

        def weighted_loss(*args: Any, **kwargs: Any) -> torch.Tensor:
            with overriding(trainer.args, **settings):
                loss = objective.of_replicas(compute_loss(*args, **kwargs), part, trainer.args.n_gpu)
            if not loss.requires_grad and trains_only_towers(trainer) and not has_features(part):
                loss = loss.detach().requires_grad_()  # Text alone reaches no trained weight, and adds no gradient.
            return objective.for_backward(loss, weight, self._total)

        running = self._running(part, has_own_count=objective.needs_count, is_loss_only=True, is_training=True)
        is_void = not weight and not objective.is_left_to_stock
        with running, overriding(trainer, compute_loss=weighted_loss, **flags), _adding_zeros(model, is_void):
            return stock(model, part, _for_replicas(count, trainer))

    @contextlib.contextmanager
    def evaluating(self, batch: Any, *, is_loss_only: bool) -> Iterator[Callable[[Any], Any]]:
        """Around a stock step of evaluation. Yields what makes its loss the mean of this batch's terms."""
        trainer, objective, compute_loss = self._trainer, self._loss.objective(batch), self._trainer.compute_loss
        weight = objective.weight(batch)

        def loss_alone(*args: Any, **kwargs: Any) -> Any:
            if not objective.is_left_to_stock:
                count = objective.count_alone(weight, trainer.args.device)
                kwargs["num_items_in_batch"] = _for_replicas(count, trainer)
            result = compute_loss(*args, **kwargs)
            joined = partial(objective.of_replicas, batch=batch, devices=trainer.args.n_gpu)
            return (joined(result[0]), *result[1:]) if isinstance(result, tuple) else joined(result)

        running = self._running(batch, has_own_count=objective.needs_count, is_loss_only=is_loss_only)
        flags = {} if objective.is_left_to_stock else _compat.accumulating(1) | _compat.not_counting()
        with running, overriding(trainer, compute_loss=loss_alone, **flags):
            yield lambda loss: None if loss is None else objective.per_term(loss, weight)

    def predict(
        self, loader: Any, step: Callable[..., Prediction], model: Any, batch: Any, *args: Any, **kwargs: Any
    ) -> Prediction:
        """Run a `prediction_step`, in parts if the batch does not fit."""
        trainer = self._trainer
        has_labels = all(name in batch for name in trainer.label_names)
        has_loss = has_labels or is_overridden(type(trainer).__mro__, "prediction_step")
        splitting = self._ready(loader, batch, self._evaluation, has_loss=has_loss)
        objective = self._loss.objective(batch).in_evaluation()
        obstacle = "the loss may depend on the split" if objective.caution else runs_in_lockstep(trainer)

        def join(examples: Examples, groups: Any, parts: list[Any], results: list[Prediction]) -> Prediction:
            losses, logits, labels = zip(*results, strict=True)
            is_decoded = getattr(trainer.args, "predict_with_generate", False) or _has_decoder(trainer.model)
            loss = None if losses[0] is None else objective.joined(losses, [*map(objective.weight, parts)])
            joined = partial(examples.join, groups=groups, follows_tokens=not is_decoded)
            return loss, joined(logits), joined(labels)

        return self._evaluation.predict(
            batch, splitting, obstacle, lambda part: step(model, part, *args, **kwargs), join
        )

    @contextlib.contextmanager
    def _running(
        self, batch: Any, *, has_own_count: bool, is_loss_only: bool, is_training: bool = False
    ) -> Iterator[None]:
        """What surrounds any call of `compute_loss`.

        Args:
            has_own_count: Whether `num_items_in_batch` is this batch's, so that nobody must multiply by the ranks.
        """
        trainer, targets = self._trainer, self._loss.targets
        self._placement.before_step(trainer, batch)
        if trainer.args.accelerator_config.non_blocking and isinstance(batch, Batch):
            batch.to(trainer.args.device, non_blocking=True)  # as accelerate's loaders do
        with contextlib.ExitStack() as stack:
            shapes = (value.shape for value in batch.values() if torch.is_tensor(value))
            stack.enter_context(self._shapes.running((is_training, *shapes)))
            if is_loss_only and trainer.head_at_targets and targets.head.loss in ("tokens", "next_tokens"):
                weights = targets.weights(batch) if targets.is_weighted(batch) and "labels" in batch else None
                obstacle, autocast = obstacle_in(trainer, self._bases), trainer.accelerator.autocast
                is_on = stack.enter_context(self._target_logits.only(trainer.model, obstacle, autocast, weights))
                stack.enter_context(overriding(self._loss, is_head_weighting=is_on))
            if self._speech:
                stack.enter_context(self._speech.unpadded(batch, targets.head))
            if self._idle_towers:
                stack.enter_context(self._idle_towers.running(batch, is_training=is_training))
            if runs_flat(trainer) and (self._loss.is_unknown or trainer.args.n_gpu > 1):
                stack.enter_context(skipping_padding(trainer.model))
            if has_own_count or trainer.args.n_gpu > 1:
                stack.enter_context(overriding(trainer.args, average_tokens_across_devices=False))
            with uneven_gathering(trainer.accelerator):
                yield


@contextlib.contextmanager
def _adding_zeros(model: torch.nn.Module, is_void: bool) -> Iterator[None]:
    """A part with no terms runs so that no rank waits for it. Its mean may be 0 / 0, whose gradient must not count."""
    with contextlib.ExitStack() as hooks:
        for each in model.parameters() if is_void else ():
            if each.requires_grad:
                hooks.enter_context(each.register_hook(torch.zeros_like))
        yield


def _for_replicas(count: Any, trainer: transformers.Trainer) -> Any:
    """`DataParallel` cannot hand out a tensor that has no rows."""
    return float(count) if count is not None and trainer.args.n_gpu > 1 else count


def _has_decoder(model: torch.nn.Module) -> bool:
    return find_model(model) is not None and unwrap(model).config.is_encoder_decoder
