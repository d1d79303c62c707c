"""Checks of what a Trainer does with batches: how it weights micro-batches, and in what order it predicts."""

from __future__ import annotations

import math
from collections.abc import Mapping
from itertools import chain
from typing import Any

import datasets
import torch

from hfpad import _compat
from hfpad.checking.drawing import plain_loader
from hfpad.checking.findings import NotApplicable, NotRun, Problem, percent, share
from hfpad.checking.passes import Inputs
from hfpad.checking.split_step import split_step
from hfpad.checking.subject import Subject
from hfpad.loading.loader import Loader
from hfpad.modeling.probes.comparison import RandomRounding
from hfpad.training.loss_trial import last_weights, shaken
from hfpad.training.trainer import TrainerMixin

_TOLERANCE = 0.02  # A mixture of experts adds a small loss for each micro-batch.
_MARGIN, _TOO_NOISY = 3, 0.2
_PREDICTED_ROWS = 64


def loss_depends_on_accumulation(subject: Subject) -> Problem | None:
    """A few rows as one batch, and as a step of two unlike micro-batches. The gradient must be the same.

    The loss is compared too, since one that runs its own backward pass shows no gradient here.
    """
    trainer = _trainer_of(subject)
    if trainer.args.gradient_accumulation_steps == 1:
        raise NotApplicable("gradient_accumulation_steps is 1.")
    weights = last_weights([each for each in subject.model.parameters() if each.requires_grad])
    if not weights:
        raise NotRun("No weight of the model is trained.")
    step = split_step(subject)

    def gradient(*micro_batches: Inputs) -> torch.Tensor:
        return subject.passes.gradient(micro_batches, weights, is_plain=subject.has_own_loss).double()

    with subject.passes.running(), shaken(weights):
        whole, parts = gradient(step.whole).sum(0), gradient(*step.parts)
        part_sizes = parts[:, 1:].norm(dim=1)
        used = slice(1, None) if part_sizes.any() else slice(1)
        size = float(max(whole[used].norm(), parts[:, used].norm(dim=1).max()))
        if not (math.isfinite(size) and size):
            raise NotRun(f"On {step.names} the loss is {float(whole[0]):g}, and has no gradient to compare.")
        error = float((parts.sum(0) - whole)[used].norm()) / size
        if error <= _TOLERANCE:
            return None
        torch.manual_seed(1)  # A loss may draw random numbers.
        with RandomRounding():
            noise = float((gradient(step.whole).sum(0) - whole)[used].norm()) / size
    if noise > _TOO_NOISY:
        raise NotRun(f"The gradient of one batch differs by {percent(noise)} from one run to the next.")
    if error <= _MARGIN * noise:
        return None

    # What each micro-batch would have to be multiplied by, if any factors give the whole.
    factors = torch.linalg.lstsq(parts[:, used].T, whole[used, None]).solution[:, 0]
    is_mendable = float((factors @ parts - whole)[used].norm()) / size <= max(_TOLERANCE, _MARGIN * noise)
    is_summed = abs(float(factors.sum()) - 1) < 0.1
    if is_mendable and factors.min() > 0 and part_sizes.any():
        cause = f"The two count {1 / factors[0]:.2f} and {1 / factors[1]:.2f} times as much as they should."
        cause += " Their means are added up, so the gradient grows with gradient_accumulation_steps." * is_summed
        stock_fix = (
            "divide the summed loss by the whole step's count, num_items_in_batch, in a compute_loss_func or your "
            "compute_loss; with class weights, by the step's sum of weights."
            + " For a mean over rows, trainer.model_accepts_loss_kwargs = False is enough."
            * is_summed
        )
        hfpad_fix = "hfpad.Trainer finds by trial what a loss is a mean over, and weights each micro-batch by that."
    else:
        cause = "No weighting of the two mends it: the loss compares rows with each other, or has two denominators."
        stock_fix = "set gradient_accumulation_steps=1, with the largest batch that fits; more do not make it larger."
        hfpad_fix = "hfpad.Trainer warns of such a loss, and never splits its batches."
    if setting := subject.is_generated and _compat.setting_by_micro_batch(trainer):
        stock_fix = f"do without {setting}, which works within each micro-batch; or set gradient_accumulation_steps=1."
        hfpad_fix = "hfpad.TrainerMixin leaves this Trainer's loss as it is, so the same."
    return Problem(
        f"As two micro-batches, {step.names} give a gradient that differs by {percent(error)} from theirs as one "
        f"batch, and a loss of {float(parts[:, 0].sum()):.4g} in place of {float(whole[0]):.4g}. {cause} "
        f"Here is {step.example.name}:",
        stock_fix,
        hfpad_fix,
        subject.quote(step.example),
    )


def predictions_out_of_order(subject: Subject) -> Problem | None:
    """The order in which `predict` would read rows. Only hfpad's Trainer puts its outputs back afterwards."""
    trainer = _trainer_of(subject)
    if "input_ids" not in subject.drawn[0].batch and subject.examples:
        raise NotApplicable("This Trainer's predict gives nothing for each row.")
    if isinstance(subject.loader, Loader) and isinstance(trainer, TrainerMixin):
        return None
    dataset: Any = trainer.eval_dataset
    dataset = next(iter(dataset.values())) if isinstance(dataset, Mapping) else dataset
    dataset = subject.dataset if dataset is None else dataset
    if isinstance(dataset, torch.utils.data.IterableDataset) or not hasattr(dataset, "__len__"):
        raise NotApplicable("The data is a stream, which no sampler reorders.")
    rows = range(min(len(dataset), _PREDICTED_ROWS))
    head = dataset.select(rows) if isinstance(dataset, datasets.Dataset) else torch.utils.data.Subset(dataset, rows)
    loader = plain_loader(trainer.get_test_dataloader(head))
    if isinstance(loader, Loader):
        return None
    batches = getattr(loader.batch_sampler, "batch_sampler", loader.batch_sampler)  # those of all ranks
    order = [int(number) for number in chain.from_iterable(batches)]
    if not (moved := [place for place, number in enumerate(order) if place != number]):
        return None
    wrong = {f"row {order[moved[0]]}"} if dataset is subject.dataset else set()
    example = next((each for each in subject.examples if each.name in wrong), subject.examples[0])
    return Problem(
        f"predict() would return {share(len(moved), len(order), 'row')} in another place: prediction {moved[0]} is "
        f"that of row {order[moved[0]]}. Metrics on the labels that come with them are right; anything that is matched "
        f"with the dataset by position is not. Here is {example.name}:",
        'set trainer.args.train_sampling_strategy = "random" before predicting, since it also picks that sampler.',
        "hfpad.Trainer groups by length, and returns predictions in the dataset's order.",
        subject.quote(example),
    )


def _trainer_of(subject: Subject) -> Any:
    if subject.trainer is None:
        raise NotApplicable("That is up to your own loop.")
    return subject.trainer
