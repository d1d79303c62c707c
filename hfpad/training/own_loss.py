"""The `Objective` of a loss that hfpad does not know: what `loss_unit` says, or else what a `LossTrial` finds."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, Literal

import datasets
import numpy as np
import torch
import transformers
from accelerate.utils import extract_model_from_parallel, gather_object, is_peft_model

from hfpad import _compat
from hfpad.errors import HfpadError
from hfpad.loading.gather import is_stored
from hfpad.loading.indexed import Collate
from hfpad.loading.loader import Loader
from hfpad.modeling.facts.input_names import input_names
from hfpad.modeling.facts.model_facts import find_model
from hfpad.modeling.model_state import on_trial, unnoticed
from hfpad.schema import LOSS_WEIGHT, Schema
from hfpad.training.loss_trial import LossTrial, Verdict
from hfpad.training.objective import Objective, has_own_loss
from hfpad.training.ranks import is_sharded, ranks_per_batch
from hfpad.training.restoring import undoing_writes
from hfpad.training.split_examples import Splitting
from hfpad.training.terms import Count, Inputs, count_examples, count_one, count_rows
from hfpad.training.weighted_loss import UnusableWeights, WeightedLoss

LossUnit = Literal["token", "row", "example"] | None
TRIAL_ROWS = 16

_INEXACT = (
    "This loss is no mean or sum over targets, rows or examples, as one over in-batch negatives is not. Each "
    "micro-batch on each rank gets its own loss, and a step averages those, so the result depends on the batch size: "
    "accumulation and more ranks do not make a larger batch. hfpad never splits its batches further."
)
_NEARLY = (
    "This loss is close to a mean over targets or rows, and micro-batches are weighted as for one. But a part of it is "
    "not, as a router's loss is not, so the result depends on the batch size a little. hfpad never splits its batches "
    "further."
)


def is_loss_unknown(trainer: transformers.Trainer, head: Schema) -> bool:
    """Whether the loss is anything but that of a head of transformers which hfpad knows, such as a contrastive one."""
    inner, outer = find_model(trainer.model), extract_model_from_parallel(trainer.model, keep_torch_compile=False)
    is_stock = type(inner).__module__.startswith("transformers.") and (outer is inner or is_peft_model(outer))
    return has_own_loss(trainer) or not (is_stock and (head.loss or "start_positions" in input_names(outer)))


@dataclass(frozen=True)
class OwnLoss:
    """A Trainer's loss, to be tried on the rows of one of its loaders.

    Attributes:
        compute: The loss of a batch, given `num_items_in_batch`, as a step would compute it.
    """

    trainer: transformers.Trainer
    weighted: WeightedLoss
    splitting: Splitting
    compute: Callable[[Inputs, torch.Tensor | None], torch.Tensor]

    def objective(self, declared: Objective, unit: LossUnit, loader: Any, batch: Inputs) -> Objective:
        """Correct the objective that the Trainer's settings declare. All ranks must call this together."""
        targets = self.weighted.targets
        if unit is not None:
            plain = replace(targets, column=None, class_weights=None)
            counts: dict[str, Count] = {"token": plain, "row": count_rows, "example": count_examples}
            declared = replace(declared, terms=counts[unit], reduction="mean", needs_count=_takes_count(declared))
            if not targets.is_weighted(batch):
                return declared
        found = self._try(declared, loader)
        return declared if unit is not None and found.caution else found

    def _try(self, declared: Objective, loader: Any) -> Objective:
        needs_count, counts = _takes_count(declared), [declared.terms]
        verdict: Verdict | str
        try:
            rows, collate = _sample_of(loader)
            collate = partial(_collate_copies, collate)
            if len(rows) < 2:
                return declared
            try:
                verdict, counts = self._verdict(rows, collate, needs_count)
            except TypeError:  # It may divide by `num_items_in_batch`, which was None.
                verdict, counts = self._verdict(rows, collate, needs_count := True)
        except UnusableWeights:
            raise
        except Exception as error:
            verdict = f"{type(error).__name__}: {error}"
        if declared.ranks > 1:  # Rounding must not make them disagree.
            verdict = max(gather_object([verdict]), key=lambda each: isinstance(each, str))
        if isinstance(verdict, str):
            caution = f"hfpad could not try what this loss is a mean over ({verdict}), and takes it to be the targets."
            return replace(declared, caution=f"{caution} Say which it is with loss_unit='token', 'row' or 'example'.")
        declared = replace(declared, divides_itself=verdict.divides_itself)
        caution = "" if verdict.is_exact else _NEARLY if verdict.reduction else _INEXACT
        if declared.reduction == "counted" and verdict.reduction != "mean":
            return replace(declared, caution=caution)
        if verdict.reduction == "sum" and not needs_count:
            return replace(declared, reduction="sum", caution=caution)
        # A sum over `num_items_in_batch` is a mean over the targets, once it is given its own batch's.
        terms = {None: count_one, "sum": declared.terms, "mean": counts[verdict.choice]}[verdict.reduction]
        return replace(declared, terms=terms, reduction="mean", needs_count=needs_count, caution=caution)

    def _verdict(self, rows: Sequence[Any], collate: Collate, needs_count: bool) -> tuple[Verdict, list[Count]]:
        trainer, is_weighted = self.trainer, False
        tried: list[Inputs] = []
        is_whole = not is_sharded(trainer) and ranks_per_batch(trainer) == 1
        weights = [each for each in trainer.model.parameters() if each.requires_grad and is_whole]
        count = torch.tensor(100.0, device=trainer.args.device) if needs_count else None

        def loss(batch: Inputs) -> torch.Tensor:
            nonlocal is_weighted
            calls = self.weighted.calls
            with writes_undone(), _second_passes_differing(trainer.model):
                result = self.compute(batch, count)
                is_weighted |= self.weighted.calls > calls
            tried.append(batch)
            return result

        with _untraced(trainer) as writes_undone:
            verdict = (trial := LossTrial(loss, self.weighted.targets, weights)).run(rows, collate, self.splitting)
            verdict = replace(verdict, divides_itself=_divides_itself(trainer, partial(loss, tried[0])))
        has_classes = self.weighted.targets.class_weights is not None
        if not verdict.reads_weights or (has_classes and not is_weighted):
            name = "class_weights" if verdict.reads_weights else f"the column {LOSS_WEIGHT!r}"
            raise UnusableWeights(
                f"The loss of {type(trainer).__name__} ignores {name}. Take it from super().compute_loss, which "
                f"applies the weights, or apply them yourself, as with inputs.pop({LOSS_WEIGHT!r})."
            )
        return verdict, trial.counts


@torch.no_grad()
def _divides_itself(trainer: transformers.Trainer, loss: Callable[[], torch.Tensor]) -> bool:
    """Whether a loss divides by `gradient_accumulation_steps`, as scripts do where the stock Trainer does not."""
    if (steps := trainer.args.gradient_accumulation_steps) == 1:
        return False
    divided = float(loss().mean())
    with _compat.overriding(trainer.args, gradient_accumulation_steps=1):
        return divided != 0 and math.isclose(divided * steps, float(loss().mean()), rel_tol=0.1)


@contextlib.contextmanager
def _second_passes_differing(model: torch.nn.Module) -> Iterator[None]:
    """Stand in for dropout where ids run twice, as under R-Drop, whose term for the difference would be 0.

    Every token's embedding is scaled alike, so the difference does not depend on the split.
    """
    seen: list[torch.Tensor] = []

    def disturb(module: torch.nn.Module, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> torch.Tensor:
        repeats = sum(torch.equal(each, ids) for ids in inputs[:1] for each in seen)
        seen.extend(inputs[:1])
        return output * torch.linspace(0.7, 1.3, output.shape[-1]).to(output) ** repeats

    with contextlib.ExitStack() as hooks:
        if (inner := find_model(model)) is not None and inner.main_input_name == "input_ids":
            hooks.enter_context(inner.get_input_embeddings().register_forward_hook(disturb))
        yield


def _takes_count(objective: Objective) -> bool:
    return objective.reduction == "counted" or objective.needs_count


@contextlib.contextmanager
def _untraced(trainer: transformers.Trainer) -> Iterator[Callable[[], contextlib.AbstractContextManager[None]]]:
    """The model in training mode but without dropout, and no logs. Yields what undoes the writes of one call."""
    model = trainer.model
    tops = {model, find_model(model) or model}
    functions = [vars(kind).get("compute_loss") for kind in type(trainer).__mro__]
    gradients = [(each, each.grad) for each in model.parameters()]
    silenced = _compat.overriding(trainer, log=lambda *args, **kwargs: None, **_compat.accumulating(1))
    with on_trial(model), unnoticed(), silenced:
        try:
            for module in tops:  # These put the loss together, and may do that otherwise in evaluation.
                module.training = True
            for each, _ in gradients:  # A loss may call `backward` itself.
                each.grad = None
            yield undoing_writes(trainer, *functions)
        finally:
            for each, gradient in gradients:
                each.grad = gradient


def _sample_of(loader: Any) -> tuple[Sequence[Any], Collate]:
    """Some of a loader's rows, the same on every rank, and its collator. No row of a stream is used up."""
    source = loader.dataset
    if isinstance(loader, Loader) and loader.batch_sampler is None:
        return loader.first_rows, source.collate
    dataset, collate = (source.dataset, source.collate) if isinstance(loader, Loader) else (source, loader.collate_fn)
    if isinstance(dataset, datasets.IterableDataset):
        return list(islice(dataset, TRIAL_ROWS)), collate
    if not hasattr(dataset, "__len__") or isinstance(dataset, torch.utils.data.IterableDataset):
        raise HfpadError("its stream may not be read twice")
    places = np.random.default_rng(0).choice(len(dataset), min(len(dataset), TRIAL_ROWS), replace=False)
    return [dataset[place] for place in sorted({*places.tolist(), *_extremes(dataset)})], collate


def _collate_copies(collate: Collate, rows: Any) -> Any:
    """A trial collates a row several times, and a collator may change it, as TRL's for images does."""
    return collate(_copied(rows))


def _copied(value: Any) -> Any:
    """New dicts and lists, at any depth, of the same values."""
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    return [*map(_copied, value)] if type(value) is list else value


def _extremes(dataset: Any) -> Iterator[int]:
    """The rows with the least and the greatest value of each column of numbers, such as a rare weight or label."""
    for name in dataset.column_names if is_stored(dataset) else ():
        dtype = getattr(dataset.features[name], "dtype", "")
        if dtype.startswith(("int", "uint", "float", "bool")) and name not in ("length", "example_index"):
            values = dataset.with_format("numpy")[name][:]
            yield from (int(values.argmin()), int(values.argmax()))
