"""Finding by trial what a loss of the user's is a mean over.

Three rows of uneven lengths run as one batch, and then as two. If the loss is a mean over some terms, the whole's
gradient is that of the parts, each times its share of those terms:

    targets   9 | 2 2      a mean over targets:  whole = 9/13 first + 4/13 second
    rows      1 | 1 1      a mean over rows:     whole =  1/3 first +  2/3 second

Gradients are compared, and not only losses, since an untrained model has nearly the same loss on every row. Eight rows
then do the same, with the extremes of each column on opposite sides: a rare weight, or a label that most rows lack.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from hfpad.arrays.convert import to_numpy
from hfpad.arrays.ragged import Array
from hfpad.batches.batch import Batch
from hfpad.loading.indexed import Collate
from hfpad.modeling.memory import is_out_of_memory, release_memory
from hfpad.modeling.probes.comparison import RandomRounding
from hfpad.schema import IGNORE, LOSS_WEIGHT, Schema
from hfpad.training.split_examples import Examples, Splitting
from hfpad.training.terms import Count, Inputs, Targets, column_sum, count_examples, count_labelled_rows, count_rows

_FLOOR, _MARGIN = 1e-3, 3  # A fit is exact within the floor, or within so many times the noise that was measured.
_NEAR = 0.05  # A loss that is this close, as with a small auxiliary term, is still better weighted than not.
_WEIGHTS, _LARGEST_WEIGHT = 16, 2**22  # Of the model's last so many weights, the gradient of those up to this size
_POOL = 32  # examples to choose the rows from
_SIDES = (3, 5)  # the examples in the parts of the larger batch
_NOT_WEIGHTS = ("labels", "shift_labels", "position_ids")


@dataclass(frozen=True)
class Verdict:
    """What a trial found. It is plain data, so that one rank can give it to the others.

    Attributes:
        reduction: None if the loss is neither a mean nor a sum over its rows' terms.
        choice: Which of the trial's `counts` it is a mean over.
        is_exact: False if it only comes close to that, or if the trial could not tell.
        reads_weights: False if it is the same whatever the batch's `loss_weight`.
        divides_itself: See `Objective`.
    """

    reduction: Literal["mean", "sum"] | None
    choice: int = 0
    is_exact: bool = True
    reads_weights: bool = True
    divides_itself: bool = False


class LossTrial:
    """One trial of one loss. It leaves the model's weights as they were.

    Args:
        loss: A batch's loss, without dropout. It must leave no trace.
        targets: What the model's own loss would be a mean over.
        weights: The model's trained weights. With none, as under sharding, only the losses are compared.

    Attributes:
        counts: What the loss might be a mean over. Of those that fit equally well, the first is taken.
    """

    def __init__(
        self, loss: Callable[[Inputs], torch.Tensor], targets: Targets, weights: Sequence[torch.Tensor]
    ) -> None:
        self._loss, self._targets = loss, targets
        self._weights = last_weights(weights)
        self.counts: list[Count] = []

    def run(self, rows: Sequence[Any], collate: Collate, splitting: Splitting) -> Verdict:
        """Try the loss on some of these rows. Any error of the whole batch is raised."""
        larger = _diverse_batch(rows, collate, splitting)
        with shaken(self._weights):
            for second in (larger, None):
                try:
                    return self._judge(*_uneven_batch(rows, collate, splitting, self._targets, 3), second)
                except Exception as error:
                    if not is_out_of_memory(error):
                        raise
                release_memory()
            return self._judge(*_uneven_batch(rows, collate, splitting, self._targets, 2), None)

    def _judge(self, batch: Batch, parts: Sequence[Batch], larger: tuple[Batch, list[Batch]] | None) -> Verdict:
        with _Watcher() as watcher:
            whole = self._measure(batch)
        if larger is not None and not whole.isfinite().all():  # These rows may have none of the loss's terms.
            return self._judge(*larger, None)
        self.counts = _counts(batch, self._targets, watcher.class_weights)
        with RandomRounding():
            again = self._measure(batch)
        reads_weights = LOSS_WEIGHT not in batch or not torch.equal(whole, self._measure(_reweighted(batch, 3)))
        try:
            split = torch.stack([self._measure(part) for part in parts])
            errors = self._errors(whole, parts, split)
            if larger is not None:
                measured = torch.stack([self._measure(part) for part in larger[1]])
                errors = np.maximum(errors, self._errors(self._measure(larger[0]), larger[1], measured))
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return Verdict(None, is_exact=False, reads_weights=reads_weights)  # It needs the other rows.

        choice = int(np.argmax(errors <= 1.02 * errors.min() + _FLOOR / 10))
        tolerance = max(_FLOOR, _MARGIN * _distance(again, whole, split))
        is_guess = choice < len(self.counts) and getattr(self.counts[choice], "func", None) is column_sum
        if errors[choice] > max(tolerance, 0 if is_guess else _NEAR):  # Of many columns, one comes close by chance.
            return Verdict(None, is_exact=False, reads_weights=reads_weights)
        verdict = Verdict("mean", choice, bool(errors[choice] <= tolerance), reads_weights)
        if choice == len(self.counts):
            return replace(verdict, reduction="sum", choice=0)
        if self.counts[choice] is count_rows and self._skips_unlabelled(batch, parts, [whole[0], split[1, 0]]):
            return replace(verdict, choice=choice + 1)
        return verdict

    def _errors(self, whole: torch.Tensor, parts: Sequence[Batch], split: torch.Tensor) -> Array:
        """How far the whole is from the parts' mean under each of the `counts`, and last from their sum."""

        def fit(count: Count) -> float:
            sizes = torch.tensor([count(part) for part in parts], dtype=torch.float64)
            mean = sizes[sizes > 0] / sizes.sum() @ split[sizes > 0]
            return _distance(mean, whole, split) if sizes.min() >= 0 else np.inf

        return np.array([*map(fit, self.counts), _distance(split.sum(0), whole, split)])

    def _measure(self, batch: Inputs) -> torch.Tensor:
        """The loss and then its gradient, as one vector."""
        with torch.set_grad_enabled(bool(self._weights)):
            loss = self._loss(batch).mean()
        found = torch.autograd.grad(loss, self._weights, materialize_grads=True) if loss.requires_grad else ()
        return torch.cat([each.detach().flatten().cpu().double() for each in (loss, *found)])

    def _skips_unlabelled(self, batch: Batch, parts: Sequence[Batch], losses: Sequence[torch.Tensor]) -> bool:
        """Whether a mean over rows leaves out a row without targets, and does not count it as a loss of 0."""
        if not _has_token_labels(batch) or not parts[0].indices:
            return False
        blank = batch.copy()
        blank["labels"] = batch["labels"].clone()
        blank["labels"][parts[0].indices] = IGNORE
        loss, (whole, rest) = self._measure(blank)[0], losses
        return bool(loss != whole and abs(loss - rest) < abs(rest) / 10)


def _distance(other: torch.Tensor, whole: torch.Tensor, split: torch.Tensor) -> float:
    """The relative difference of two measurements. The loss, which comes first, counts as much as the gradient."""
    scale = torch.full_like(whole, float(whole[1:].norm()))
    scale[0] = split[:, 0].abs().nan_to_num().max()
    return float(((other - whole) / scale.clamp(min=1e-30)).norm().nan_to_num(np.inf))


def _has_token_labels(batch: Inputs) -> bool:
    labels = batch.get("labels")
    return torch.is_tensor(labels) and labels.ndim == 2 and not labels.is_floating_point() and len(labels) > 1


def _counts(batch: Inputs, targets: Targets, class_weights: Sequence[tuple[torch.Tensor | None, int]]) -> list[Count]:
    """All that a loss of this batch might be a mean over, the likeliest first."""
    labels, plain = batch.get("labels"), replace(targets, column=None, class_weights=None)
    has_ids = torch.is_tensor(labels) and not labels.is_floating_point()
    counts: list[Count] = [
        replace(each, class_weights=weights, ignored=ignored)
        for weights, ignored in (class_weights if has_ids else ())
        for each in (plain, targets)
        if weights is None or int(batch["labels"].max()) < len(weights)
    ]
    counts += [targets, plain, count_rows]
    if _has_token_labels(batch):
        counts.append(partial(count_labelled_rows, targets=plain))  # It must come right after `count_rows`.
        counts += [replace(plain, head=Schema(loss=loss)) for loss in ("tokens", "next_tokens")]
    counts.append(count_examples)
    for name, values in batch.items():
        if torch.is_tensor(values) and values.ndim in (1, 2) and name not in _NOT_WEIGHTS and not name.endswith("ids"):
            counts += [partial(column_sum, column=name, first=first) for first in range(values.ndim)]
            if torch.is_tensor(labels) and values.shape == labels.shape[: values.ndim]:
                counts.append(replace(plain, column=name))
    return counts


def _uneven_batch(
    rows: Sequence[Any], collate: Collate, splitting: Splitting, targets: Targets, size: int
) -> tuple[Batch, list[Batch]]:
    """A batch of `size` short examples, and its two parts: one example, and the others, which are unlike it."""
    if (pool := splitting.examples_of(_as_batch(collate(rows), len(rows)))) is None:
        whole, *parts = (_as_batch(collate(some), len(some)) for some in (rows[:size], rows[:1], rows[1:size]))
        return whole, parts
    first, *others = _unlike(pool, replace(targets, column=None, class_weights=None), size)
    return _whole_and_parts(pool, [[first], others])


def _diverse_batch(rows: Sequence[Any], collate: Collate, splitting: Splitting) -> tuple[Batch, list[Batch]] | None:
    """A larger batch and its two parts: one has each column's least value, and the other its greatest."""
    pool = splitting.examples_of(_as_batch(collate(rows), len(rows)))
    if pool is None or len(pool) <= _SIDES[0]:
        return None
    order = np.argsort(pool.lengths, kind="stable")
    columns = (each for each in pool.batch.values() if torch.is_tensor(each) and each.shape == (len(pool),))
    wishes = [
        (side, int(order[find(to_numpy(values.double())[order])]))
        for values in columns
        for side, find in enumerate((np.argmin, np.argmax))
        if values.min() != values.max()
    ]
    sides: list[list[int]] = [[], []]
    for side, example in wishes + [(side, int(example)) for example in order for side in (1, 0)]:
        if len(sides[side]) < min(_SIDES[side], len(pool) - 1) and example not in sides[0] + sides[1]:
            sides[side].append(example)
    return _whole_and_parts(pool, sides)


def _whole_and_parts(pool: Examples, groups: Sequence[Sequence[int]]) -> tuple[Batch, list[Batch]]:
    chosen = sorted(example for group in groups for example in group)
    whole = _as_batch(_reweighted(pool.split([chosen])[0], 2, every=True), len(chosen))
    examples = pool.splitting.examples_of(whole)
    assert examples is not None
    return whole, examples.split([[*map(chosen.index, group)] for group in groups])


def _unlike(pool: Examples, targets: Targets, size: int) -> list[int]:
    """The shortest example that differs much from the very shortest ones, in targets or in its class; then those."""
    order = np.argsort(pool.lengths, kind="stable")[:_POOL].tolist()
    alone = dict(zip(order, pool.split([[each] for each in order]), strict=True))
    labelled = [each for each in order if targets(alone[each])]
    order = labelled if len(labelled) >= size else order
    others, rest = order[: min(size, len(order)) - 1], order[min(size, len(order)) - 1 :]

    def extent(example: int) -> float:
        return max(targets(alone[example]) if "labels" in alone[example] else pool.lengths[example], 1)

    def unlikeness(example: int) -> float:
        labels = [alone[each].get("labels") for each in (example, others[0])]
        if all(torch.is_tensor(each) and each.numel() == 1 for each in labels):
            return float(labels[0] != labels[1])
        return min(abs(math.log2(extent(example) * len(others) / sum(map(extent, others)))), 1)

    return [max(rest, key=unlikeness), *others]


def _as_batch(made: Any, rows: int) -> Batch:
    batch = made if isinstance(made, Batch) else Batch(made)
    batch.indices = list(range(rows))
    return batch


def _reweighted(batch: Batch, factor: float, *, every: bool = False) -> Batch:
    """A batch whose `loss_weight`, or `every` column of floats that may be weights, differs from row to row.

    With equal weights, a loss that divides by their sum could not be told from one that divides by their number.
    """
    other = batch.copy()
    for name, values in batch.items():
        is_float = torch.is_tensor(values) and values.is_floating_point() and values.ndim in (1, 2)
        is_weight = name == LOSS_WEIGHT or (every and is_float and "weight" in name)
        if is_weight or (every and is_float and values.ndim == 1 and name != "labels"):
            ramp = torch.linspace(1, factor, values.numel(), device=values.device).view(values.shape) ** 2
            other[name] = (values + (values == 0)) / ramp  # A probability stays one.
    return other


def last_weights(weights: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """A few of a model's trained weights whose gradient is cheap: small ones, near the loss."""
    last = [each for each in weights if each.is_floating_point()][-_WEIGHTS:]
    return [each for each in last if each.numel() <= _LARGEST_WEIGHT] or last[-1:]


@contextlib.contextmanager
def shaken(weights: Sequence[torch.Tensor]) -> Iterator[None]:
    """Move some weights for a while. A head of zeros, or a policy that equals its reference, hides what a loss does."""
    kept, generator = [each.detach().clone() for each in weights], torch.Generator().manual_seed(0)
    try:
        for each in weights:
            size = float(each.detach().float().square().mean().sqrt()) or 0.1
            each.data.add_(torch.randn(each.shape, generator=generator).to(each), alpha=size / 10)
        yield
    finally:
        for each, own in zip(weights, kept, strict=True):
            each.data.copy_(own)


class _Watcher(TorchFunctionMode):
    """Notes the class weights that a loss uses, each with the label that it ignores."""

    def __init__(self) -> None:
        super().__init__()
        self.class_weights: list[tuple[torch.Tensor | None, int]] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        if function in (F.cross_entropy, F.nll_loss):
            weights, ignored = options.get("weight"), options.get("ignore_index", IGNORE)
            if weights is not None or ignored != IGNORE:
                self.class_weights.append((weights if weights is None else weights.detach().float().cpu(), ignored))
        elif function is torch.Tensor.__getitem__ and _is_look_up(*args):
            self.class_weights.append((args[0].float().cpu(), IGNORE))
        return function(*args, **options)


def _is_look_up(table: torch.Tensor, index: Any) -> bool:
    """Whether `table[index]` may be `weights[labels]`."""
    is_table = table.ndim == 1 and table.is_floating_point() and not table.requires_grad
    return is_table and torch.is_tensor(index) and index.dtype == torch.int64
