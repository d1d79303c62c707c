"""Checks of what a Trainer does with batches: how it weights micro-batches, and in what order it predicts."""

from __future__ import annotations

import math
from collections.abc import Mapping
from itertools import chain
from typing import Any

import datasets
import numpy as np
import torch

from hfpad.checking.drawing import Drawn, collated_together, plain_loader
from hfpad.checking.findings import NotRun, Problem, share
from hfpad.checking.subject import Subject
from hfpad.loading.loader import Loader
from hfpad.training.objective import Objective
from hfpad.training.terms import Targets
from hfpad.training.trainer import TrainerMixin

_WEIGHT_TOLERANCE = 0.02  # A mixture of experts adds a small loss for each micro-batch.
_PREDICTED_ROWS = 64


def loss_depends_on_accumulation(subject: Subject) -> Problem | None:
    """Two micro-batches, each as a step of its own and then as one step.

    The ratio of those losses is the weight that each gets, whatever the precision and however alike their losses are.
    One batch of the same rows would weight each by its share of the targets.
    """
    trainer = _trainer_of(subject)
    if trainer.args.gradient_accumulation_steps == 1:
        raise NotRun("gradient_accumulation_steps is 1.")
    pair = _unlike_pair(subject)
    batches, targets = [each.batch for each in pair], np.array(list(pair.values()))
    alone = np.array([subject.losses([batch])[0] for batch in batches])
    if not (np.isfinite(alone).all() and alone.all()):
        raise NotRun(f"The losses of two micro-batches are {alone[0]:g} and {alone[1]:g}.")
    accumulated = np.array(subject.losses(batches))
    weights, shares = accumulated / alone, targets / targets.sum()
    if np.allclose(weights, shares, rtol=_WEIGHT_TOLERANCE, atol=0):
        return None
    whole = float(shares @ alone)
    if subject.has_own_loss:  # It may be a mean over something else, or a sum.
        [merged] = subject.losses([collated_together(subject.loader, list(pair))])
        if abs(merged - accumulated.sum()) <= abs(merged - whole):
            return None
        whole = merged
    is_summed = math.isclose(weights.sum(), 2, rel_tol=_WEIGHT_TOLERANCE)
    return Problem(
        f"Two micro-batches with {targets[0]:,.0f} and {targets[1]:,.0f} targets are weighted {weights[0]:.2f} and "
        f"{weights[1]:.2f}, where one batch of the same rows would give {shares[0]:.2f} and {shares[1]:.2f}. "
        f"The step's loss is {accumulated.sum():.4g} in place of {whole:.4g}."
        + " Their means are added up, so the gradient grows with gradient_accumulation_steps."
        * is_summed,
        "pass a compute_loss_func that divides the summed loss by num_items_in_batch, or do so in your compute_loss."
        + " For a mean over rows, trainer.model_accepts_loss_kwargs = False is enough." * is_summed,
        "hfpad.Trainer weights each micro-batch by its targets, for any head.",
    )


def _unlike_pair(subject: Subject) -> dict[Drawn, float]:
    """The full batches with the fewest and the most targets, and how many those are."""
    counts = {drawn: Objective(Targets(subject.head, None)).weight(drawn.batch) for drawn in subject.drawn}
    size = getattr(subject.loader.batch_sampler, "batch_size", None) if not isinstance(subject.loader, Loader) else None
    usable = [drawn for drawn, number in counts.items() if number and size in (None, len(drawn.rows))]
    if len(usable) < 2:
        raise NotRun("There are fewer than two full batches with targets.")
    usable.sort(key=counts.__getitem__)
    return {drawn: counts[drawn] for drawn in (usable[0], usable[-1])}


def predictions_out_of_order(subject: Subject) -> Problem | None:
    """The order in which `predict` would read rows. Only hfpad's Trainer puts its outputs back afterwards."""
    trainer = _trainer_of(subject)
    if isinstance(subject.loader, Loader) and isinstance(trainer, TrainerMixin):
        return None
    dataset: Any = trainer.eval_dataset
    dataset = next(iter(dataset.values())) if isinstance(dataset, Mapping) else dataset
    dataset = subject.dataset if dataset is None else dataset
    if isinstance(dataset, torch.utils.data.IterableDataset) or not hasattr(dataset, "__len__"):
        raise NotRun("The data is a stream, which no sampler reorders.")
    rows = range(min(len(dataset), _PREDICTED_ROWS))
    head = dataset.select(rows) if isinstance(dataset, datasets.Dataset) else torch.utils.data.Subset(dataset, rows)
    loader = plain_loader(trainer.get_test_dataloader(head))
    if isinstance(loader, Loader):
        return None
    batches = getattr(loader.batch_sampler, "batch_sampler", loader.batch_sampler)  # those of all ranks
    order = [int(number) for number in chain.from_iterable(batches)]
    if not (moved := [place for place, number in enumerate(order) if place != number]):
        return None
    return Problem(
        f"predict() would return {share(len(moved), len(order), 'row')} in another place: prediction {moved[0]} is "
        f"that of row {order[moved[0]]}. Metrics on the labels that come with them are right; anything that is matched "
        "with the dataset by position is not.",
        'set trainer.args.train_sampling_strategy = "random" before predicting, since it also picks that sampler.',
        "hfpad.Trainer groups by length, and returns predictions in the dataset's order.",
    )


def _trainer_of(subject: Subject) -> Any:
    if subject.trainer is None:
        raise NotRun("That is up to your own loop.")
    return subject.trainer
