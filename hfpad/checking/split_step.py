"""Making the step that accumulation is tried on: a few of the user's rows as one batch, and as two unlike ones.

Both have as many rows, if the loader's batches do, since a mean over rows is then right. They differ in what else a
loss may be a mean over: their targets, their lengths and their classes.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch

from hfpad.batches.batch import Batch
from hfpad.checking.drawing import Drawn, collated
from hfpad.checking.findings import NotRun
from hfpad.checking.passes import Inputs
from hfpad.checking.subject import Example, Subject
from hfpad.errors import name_rows
from hfpad.loading.loader import Loader
from hfpad.schema import IGNORE
from hfpad.training.own_loss import TRIAL_ROWS
from hfpad.training.rollouts import taken
from hfpad.training.split_examples import Splitting

_ROWS = 2  # of a micro-batch, at most
_UNLIKE = 3  # times the targets. Longer rows would only cost more.


@dataclass(frozen=True)
class SplitStep:
    """A batch and its two parts.

    Attributes:
        names: Their rows, in words.
        example: One to show, of the first part where that can be told.
    """

    whole: Inputs
    parts: Sequence[Inputs]
    names: str
    example: Example


@dataclass(frozen=True)
class _Row:
    """A row of the dataset, as its sequences in a batch."""

    drawn: Drawn
    place: int
    examples: Sequence[Example]

    @property
    def tokens(self) -> int:
        return sum(len(each.ids) for each in self.examples)

    @property
    def targets(self) -> int:
        """Those of a row with labels for tokens; otherwise its tokens."""
        labels = [each.labels if each.line.labels is not None else each.line.token_labels for each in self.examples]
        return sum(int(np.count_nonzero(each[1:] != IGNORE)) for each in labels) if len(labels[0]) else self.tokens

    @property
    def label(self) -> str:
        return repr(self.examples[0].line.label)


def split_step(subject: Subject) -> SplitStep:
    if subject.is_generated:
        return _of_completions(subject)
    rows = [
        _Row(drawn, place, own)
        for drawn, examples in subject.by_batch.items()
        for place in range(len(drawn.given))
        if (own := [each for each in examples if each.row == place])
    ]
    if not rows:
        return _of_a_batch(subject)
    first, second = _unlike([each for each in rows if each.targets], _sizes(subject))
    chosen = [*first, *second]

    def batch_of(some: Sequence[_Row]) -> Inputs:
        return collated(subject.loader, [each.drawn.given[each.place] for each in some], _numbers(some))

    # Cutting the whole apart keeps what a collator has drawn at random, such as masks.
    whole = batch_of(chosen)
    pool = _splitting(subject).examples_of(whole)
    sizes = [1 if pool and len(pool) == len(chosen) else len(each.examples) for each in chosen]
    if pool and len(pool) == sum(sizes) and "input_ids" in whole:
        parts: Sequence[Inputs] = pool.split(np.split(np.arange(len(pool)), [sum(sizes[: len(first)])]))
    elif _is_same(whole, batch_of(chosen)):
        parts = [batch_of(first), batch_of(second)]
    else:
        raise NotRun("The collator draws at random, and it is not known how to split its batches.")
    names = " beside ".join(name_rows(_numbers(each)) for each in (first, second))
    return SplitStep(whole, parts, names, first[0].examples[0])


def _numbers(rows: Sequence[_Row]) -> list[int]:
    return [each.drawn.numbers[each.place] for each in rows]


def _sizes(subject: Subject) -> tuple[int, int]:
    """The rows of the two parts: as many in each, unless the loader's batches differ in that too."""
    sizes = {len(each.given) for each in subject.drawn[:-1] or subject.drawn}
    return (1, _ROWS) if len(sizes) > 1 else (min(_ROWS, *sizes),) * 2


def _unlike(rows: list[_Row], sizes: tuple[int, int]) -> tuple[list[_Row], list[_Row]]:
    """The rows with fewest targets and of the rarest class, and rows with several times as many or of the commonest."""
    if len(rows) < 2:
        raise NotRun("There are fewer than two rows with targets.")
    few, many = sizes if len(rows) >= sum(sizes) else (1, 1)
    classes = Counter(each.label for each in rows)
    rows = sorted(rows, key=lambda each: (classes[each.label], each.label, each.targets, each.tokens))
    enough, commonest = _UNLIKE * rows[few - 1].targets, rows[-1].label
    others = sorted(rows[few:], key=lambda each: (each.label != commonest, -min(each.targets, enough), each.tokens))
    return rows[:few], others[:many]


def _splitting(subject: Subject) -> Splitting:
    widths = {len(each.line.ids) for each in subject.examples}
    return Splitting(subject.has_pairs, keeps_width=len(widths) == 1 < len(subject.drawn))


def _is_same(first: Inputs, second: Inputs) -> bool:
    return all(torch.equal(value, second[name]) for name, value in first.items() if torch.is_tensor(value))


def _of_a_batch(subject: Subject) -> SplitStep:
    """Where a stream is collated out of sight: the shortest and the longest examples of one batch."""
    drawn = max(subject.by_batch, key=lambda each: len(subject.by_batch[each]))
    source, batch = subject.loader.dataset, drawn.batch
    if isinstance(subject.loader, Loader) and subject.loader.batch_sampler is None:  # Its batches may be single rows.
        batch = source.collate(list(islice(source.stream, TRIAL_ROWS)))
    pool = _splitting(subject).examples_of(batch)
    if pool is None or len(pool) < 2:
        raise NotRun("The batches come ready-made, and cannot be split. Pass a list of some rows as dataset=.")
    order, half = np.argsort(pool.lengths, kind="stable").tolist(), min(len(pool) // 2, _ROWS)
    whole, *parts = pool.split([order[:half] + order[-half:], order[:half], order[-half:]])
    return SplitStep(whole, parts, f"{2 * half} rows", min(subject.by_batch[drawn], key=lambda each: len(each.ids)))


def _of_completions(subject: Subject) -> SplitStep:
    """Completions of one micro-batch. They are given unlike lengths and advantages, which chance may not have."""
    drawn = max(subject.by_batch, key=lambda each: int(each.batch["completion_mask"].sum()))
    count = len(drawn.batch["completion_mask"])
    sized = (each for each in drawn.batch.values() if isinstance(each, list) or getattr(each, "ndim", 0) > 0)
    if any(len(each) != count for each in sized):
        raise NotRun("It is not known which of a micro-batch's images are whose, so it cannot be split.")
    half = min(_ROWS, count)
    rows = drawn.batch["completion_mask"].sum(1).argsort(descending=True, stable=True).cpu()
    rows = rows[torch.arange(2 * half).roll(half) % count]
    whole = Batch({name: taken(values, rows) for name, values in drawn.batch.items()})
    mask = whole["completion_mask"]
    mask[:half, max(int(mask.sum(1).max()) // _UNLIKE, 1) :] = 0
    if "advantages" in whole:
        ramp = torch.linspace(-1, 2, 2 * half).to(whole["advantages"])
        whole["advantages"] = ramp.view(-1, *[1] * (whole["advantages"].ndim - 1)).expand_as(whole["advantages"])
    parts = [{name: taken(values, each) for name, values in whole.items()} for each in torch.arange(2 * half).chunk(2)]
    return SplitStep(whole, parts, f"{2 * half} completions", subject.by_batch[drawn][int(rows[0])])
