"""Gives a Trainer's `compute_metrics` the rows that are being evaluated, so that it can score examples, not windows."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import datasets
import torch
import transformers

from hfpad._compat import overriding
from hfpad.collating.collator import Collator
from hfpad.errors import HfpadError, cite
from hfpad.inference.prepared_rows import check_whole
from hfpad.training.auto_metrics import auto_metrics, check_scorable

L = TypeVar("L")

_ROWS = "hfpad_rows"


def _auto(prediction: transformers.EvalPrediction, compute_result: bool = True) -> dict[str, float]:
    """Stands for `"auto"` in the stock Trainer, which needs a function. `by_example` puts the real one in its place."""
    raise HfpadError("compute_metrics='auto' works inside evaluate and predict, which know the rows. Call those.")


def checked_metrics(compute_metrics: object) -> Any:
    """The `compute_metrics` that a user gave, as the stock Trainer takes it."""
    if isinstance(compute_metrics, str) and compute_metrics == "auto":
        return _auto
    if compute_metrics is not None and not callable(compute_metrics):
        raise HfpadError(f"compute_metrics must be a function or 'auto', not {cite(compute_metrics)}.")
    return compute_metrics


def check_evaluation_sets(trainer: transformers.Trainer) -> None:
    """Refuse now, and not after the first epoch, what cannot be evaluated."""
    sets, is_auto = trainer.eval_dataset, checked_metrics(trainer.compute_metrics) is _auto
    for dataset in map(_selected, sets.values() if isinstance(sets, Mapping) else [sets]):
        check_whole(dataset)
        if is_auto:
            check_scorable(trainer.model, dataset)


def with_rows(loader: L, dataset: object) -> L:
    """A loader that remembers its dataset, with the columns that are removed for the collator."""
    setattr(loader, _ROWS, _selected(dataset))
    return loader


def _selected(dataset: Any) -> Any:
    """Torch's `Subset`, as `random_split` makes, hides a dataset's columns and record. The same rows, with those."""
    if type(dataset) is torch.utils.data.Subset and isinstance(whole := _selected(dataset.dataset), datasets.Dataset):
        return whole.select([int(row) % len(whole) for row in dataset.indices], keep_in_memory=True)
    return dataset


def rows_of(loader: object) -> Any:
    return getattr(loader, _ROWS, getattr(loader, "dataset", None))


@contextlib.contextmanager
def by_example(trainer: transformers.Trainer, loader: object, description: str) -> Iterator[None]:
    """Around an evaluation loop. A function of the user's finds the rows as `prediction.prepared`."""
    own, rows = checked_metrics(trainer.compute_metrics), rows_of(loader)
    if description != "Prediction":
        check_whole(rows)

    def compute(prediction: Any, **options: Any) -> Any:
        prediction.prepared = rows
        return own(prediction, **options)

    def compute_auto(prediction: Any) -> dict[str, float]:
        return auto_metrics(trainer.model, rows, prediction, _padding_side(trainer))

    metrics: Callable[..., Any] | None = compute_auto if own is _auto else own and compute
    # An example's windows may lie in different batches.
    arguments = {"batch_eval_metrics": False} if own is _auto else {}
    with overriding(trainer, compute_metrics=metrics), overriding(trainer.args, **arguments):
        yield


def _padding_side(trainer: transformers.Trainer) -> Any:
    collator: Any = trainer.data_collator
    if isinstance(collator, Collator):
        return collator.setup.side
    return getattr(getattr(collator, "tokenizer", None), "padding_side", None)
