"""Batches of rows, under a row count and a token budget."""

from __future__ import annotations

import heapq
from bisect import bisect_left
from dataclasses import dataclass, field
from itertools import chain, pairwise

import numpy as np

from hfpad.arrays.ragged import Array, Ragged, offsets_of
from hfpad.errors import HfpadError, RowError, check_int
from hfpad.planning.widths import padded_width
from hfpad.policies import Padding


@dataclass(frozen=True)
class Budget:
    """What one batch may hold.

    Attributes:
        max_tokens: The most that `rows x padded width` may be; without padding, the most real tokens.
        quadratic_length: The width at which attention costs as much as the rest of the model. With it, a row of
            width `w` counts as `w + w * w / quadratic_length` tokens.
        padding, max_length: How widths are rounded.
        extra_width: What each row will grow by after padding, as in generation.
    """

    batch_size: int | None = None
    max_tokens: int | None = None
    quadratic_length: int | None = None
    padding: Padding = field(default_factory=Padding)
    max_length: int | None = None
    extra_width: int = 0

    def __post_init__(self) -> None:
        for name in ("batch_size", "max_tokens", "quadratic_length"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, check_int(name, getattr(self, name)))
        if self.batch_size is None and self.max_tokens is None:
            raise HfpadError("Say how large a batch may be: set batch_size, max_tokens, or both.")

    def row_cost(self, longest: int) -> int:
        """What each row counts for in a batch whose longest row has this length."""
        width = max(padded_width(longest, self.padding, self.max_length), longest, 1) + self.extra_width
        return width + (-(-width * width // self.quadratic_length) if self.quadratic_length else 0)

    def check(self, lengths: Array) -> None:
        """Refuse the rows that are over the budget alone."""
        if len(lengths) and not self.rows(longest := int(lengths.max())):
            shortest = bisect_left(range(longest), True, key=lambda length: not self.rows(length))
            rows = np.flatnonzero(lengths >= shortest)
            raise RowError(
                rows,
                f"counts for {self.row_cost(int(lengths[rows[0]])):,} tokens, over max_tokens={self.max_tokens}. "
                f"Raise max_tokens to {self.row_cost(longest):,}, or prepare the rows with a lower max_length.",
            )

    def rows(self, longest: int) -> int:
        """How many rows such a batch may hold."""
        if self.max_tokens is None:
            assert self.batch_size is not None
            return self.batch_size
        by_tokens = self.max_tokens // self.row_cost(longest)
        return min(by_tokens, self.batch_size or by_tokens)


class BatchPlanner:
    """Cuts the rows, longest first, into batches that are as full as the budget allows.

    The batches' sizes depend on the lengths alone, so every epoch has as many. Their number is a multiple of
    `world_size`, and the batches that are split to get there are those with the shortest rows.
    """

    def __init__(self, lengths: Array, budget: Budget, world_size: int = 1) -> None:
        budget.check(lengths)
        self._world_size = world_size
        longest = int(lengths.max(initial=0))
        self._lengths = lengths
        # NumPy sorts 16-bit keys by radix, in linear time.
        self._order = np.argsort(longest - lengths.astype(np.min_scalar_type(longest)), kind="stable")
        distinct, counts = _histogram(lengths)
        self._groups = offsets_of(counts)  # where each length begins in `_order`
        self._costs = np.array([budget.row_cost(length) for length in distinct], np.int64)
        self._capacities = np.array([budget.rows(length) for length in distinct], np.int64)
        self._distinct = np.array(distinct, np.int64)
        self._bounds = offsets_of(_evened(self._fullest_sizes(), world_size))
        self.steps = (len(self._bounds) - 1) // world_size

    def plan(self, rng: np.random.Generator | None = None) -> tuple[Ragged, Array]:
        """One epoch: the batches, and a (steps, world_size) table of which rank takes which at each step.

        A step's batches have similar costs, and the most expensive step is first, so that running out of memory
        happens at once. With `rng`, membership and the order of the other steps are random.
        """
        batches = Ragged(self._order if rng is None else self._mixed(rng), self._bounds)
        # Rows trade only with their neighbours, so far from a change of length, a batch's longest is as it was sorted.
        edges = np.concatenate([[0], self._bounds, self._bounds[-1:]])
        kinds = np.searchsorted(self._groups, batches.starts, "right") - 1
        is_mixed = np.searchsorted(self._groups, edges[:-3], "right") < np.searchsorted(self._groups, edges[3:], "left")
        mixed = np.flatnonzero(is_mixed & (batches.lengths > 0))
        rows = batches.take(mixed)
        kinds[mixed] = np.searchsorted(-self._distinct, -np.maximum.reduceat(self._lengths[rows.values], rows.starts))
        return batches, _scheduled(batches.lengths * np.append(self._costs, 0)[kinds], self._world_size, rng)

    def _fullest_sizes(self) -> list[int]:
        sizes: list[int] = []
        placed = 0
        for stop, capacity in zip(self._groups[1:].tolist(), self._capacities.tolist(), strict=True):
            count = max(-(-(stop - placed) // capacity), 0)  # the batches whose longest row has this length
            sizes += [capacity] * count
            placed += capacity * count
        if sizes:
            sizes[-1] -= placed - len(self._order)
        return sizes

    def _mixed(self, rng: np.random.Generator) -> Array:
        """Shuffle rows of equal length, then let neighbouring batches trade a quarter of theirs, within budget."""
        order = self._order.copy()
        for start, stop in pairwise(self._groups.tolist()):
            rng.shuffle(order[start:stop])

        sizes, seams = np.diff(self._bounds), self._bounds[1:-1]
        longest_allowed = self._groups[np.searchsorted(self._capacities, sizes[1:])]
        reach = np.minimum(np.maximum(sizes // 4, 1), sizes // 2)
        starts, stops = np.maximum(seams - reach[:-1], longest_allowed), seams + reach[1:]
        crossed = np.searchsorted(self._groups, stops, "left") - np.searchsorted(self._groups, starts, "right")
        for start, stop in zip(starts[crossed > 0].tolist(), stops[crossed > 0].tolist(), strict=True):
            rng.shuffle(order[start:stop])
        return order


class FlatPlanner:
    """Random batches of at most so many real tokens. Without padding, there is no reason to group by length.

    A shuffle decides how many batches it takes, and every epoch must have as many. So that number is the most of a
    few trial shuffles. An epoch that needs fewer splits some, and one that needs more is drawn again.

    Args:
        groups: For each row, a number. Rows with the same one stay in one batch, or in as few as the budget allows.
    """

    _TRIALS = 4
    _REDRAWS = 16

    def __init__(
        self, lengths: Array, budget: Budget, world_size: int = 1, *, shuffle: bool, groups: Array | None = None
    ) -> None:
        budget.check(lengths)
        self._budget = budget
        self._world_size = world_size
        self._shuffle = shuffle
        distinct, places = np.unique(lengths, return_inverse=True)
        self._row_costs = np.array([budget.row_cost(length) for length in distinct.tolist()], np.int64)[places]
        # A unit is what is shuffled: a row, or some rows of a group.
        self._units = None if groups is None else self._units_of(groups)
        self._costs = self._row_costs if self._units is None else self._cost_of(self._units)
        most = max(len(self._sizes(self._trial(number))) for number in range(self._TRIALS if shuffle else 1))
        self.steps = -(-most // world_size)

    def plan(self, rng: np.random.Generator | None = None) -> tuple[Ragged, Array]:
        """See `BatchPlanner.plan`."""
        count = self.steps * self._world_size
        draws = (rng.permutation(len(self._costs)) for _ in range(self._REDRAWS)) if rng else ()
        for order in chain(draws, map(self._trial, [0])):
            if len(sizes := self._sizes(order)) <= count:
                break
        batches = Ragged.from_lengths(order, _evened(sizes, max(count, 1)))
        if self._units is not None:
            rows = self._units.take(order)
            batches = Ragged(rows.values, rows.offsets[batches.offsets])
        return batches, _scheduled(self._cost_of(batches), self._world_size, rng)

    def _units_of(self, groups: Array) -> Ragged:
        """The groups, with those that are over the budget cut up."""
        whole = Ragged.from_lengths(np.argsort(groups, kind="stable"), np.unique(groups, return_counts=True)[1])
        is_over = self._cost_of(whole) > self._budget.max_tokens
        is_over |= whole.lengths > (self._budget.batch_size or len(groups))
        cuts = [
            whole.starts[group] + np.cumsum(_cut(self._row_costs[whole[group]], None, self._budget))
            for group in np.flatnonzero(is_over).tolist()
        ]
        return Ragged(whole.values, np.unique(np.concatenate([whole.offsets, *cuts])))

    def _cost_of(self, rows: Ragged) -> Array:
        return rows.like(self._row_costs[rows.values]).row_sums()

    def _trial(self, number: int) -> Array:
        units = len(self._costs)
        return np.random.default_rng(number).permutation(units) if self._shuffle else np.arange(units)

    def _sizes(self, order: Array) -> list[int]:
        return _cut(self._costs[order], None if self._units is None else self._units.lengths[order], self._budget)


def _cut(costs: Array, rows: Array | None, budget: Budget) -> list[int]:
    """Cut units of these costs and so many rows, by default one each, wherever the next would not fit."""
    assert budget.max_tokens
    limits = [(offsets_of(costs), budget.max_tokens)]
    if budget.batch_size:
        limits.append((np.arange(len(costs) + 1) if rows is None else offsets_of(rows), budget.batch_size))
    start, sizes = 0, []
    while start < len(costs):
        stop = min([int(totals.searchsorted(totals[start] + limit, "right")) - 1 for totals, limit in limits])
        sizes.append(stop - start)
        start = stop
    return sizes


class PlainPlanner:
    """Batches of a fixed size, whatever the lengths: in the dataset's order, or at random. Ranks take turns.

    Args:
        groups: For each row, a number from 0. Rows with the same one come one after another.
    """

    def __init__(self, rows: int, batch_size: int, world_size: int = 1, *, groups: Array | None = None) -> None:
        self._groups = groups
        full, rest = divmod(rows, batch_size)
        self._bounds = offsets_of(_evened([batch_size] * full + [rest] * (rest > 0), world_size))
        self._schedule = np.arange(len(self._bounds) - 1).reshape(-1, world_size)
        self.steps = len(self._schedule)

    def plan(self, rng: np.random.Generator | None = None) -> tuple[Ragged, Array]:
        """See `BatchPlanner.plan`."""
        rows = int(self._bounds[-1])
        order = np.arange(rows) if rng is None else rng.permutation(rows)
        if self._groups is not None:
            order = np.argsort(order[self._groups], kind="stable")
        return Ragged(order, self._bounds), self._schedule


class StepPlanner:
    """Steps of `size` examples, the same on any number of ranks. A rank's batch is its whole share of a step.

    Args:
        examples: For each row, a number. Rows with the same one stay together.
        groups: For each row, a number from 0. In a shuffle, examples whose first rows have the same one stay in line.
    """

    def __init__(self, examples: Array, size: int, world_size: int = 1, *, groups: Array | None = None) -> None:
        self._rows = Ragged.from_lengths(
            np.argsort(examples, kind="stable"), np.unique(examples, return_counts=True)[1]
        )
        self._world_size = world_size
        self._groups = None if groups is None else groups[self._rows.values[self._rows.starts]]
        starts = np.arange(0, len(self._rows), size)
        sizes = np.minimum(size, len(self._rows) - starts)
        shares = -(-sizes[:, None] * np.arange(world_size) // world_size)  # Rank 0 is the last to go without.
        self._bounds = np.append(starts[:, None] + shares, len(self._rows))
        self.steps = len(starts)

    def plan(self, rng: np.random.Generator | None = None) -> tuple[Ragged, Array]:
        """See `BatchPlanner.plan`."""
        rows = self._rows if rng is None else self._rows.take(self._shuffled(rng))
        schedule = np.arange(self.steps * self._world_size).reshape(-1, self._world_size)
        return Ragged(rows.values, rows.offsets[self._bounds]), schedule

    def _shuffled(self, rng: np.random.Generator) -> Array:
        if self._groups is None:
            return rng.permutation(len(self._rows))
        return np.argsort(rng.permutation(self._groups.max() + 1)[self._groups], kind="stable")


Planner = BatchPlanner | FlatPlanner | PlainPlanner | StepPlanner


def _scheduled(costs: Array, world_size: int, rng: np.random.Generator | None) -> Array:
    schedule = np.argsort(-costs, kind="stable").reshape(-1, world_size)
    if rng is not None:
        schedule[1:] = rng.permuted(schedule[1:][rng.permutation(len(schedule[1:]))], axis=1)
    return schedule


def _evened(sizes: list[int], world_size: int) -> list[int]:
    """Split the last batches until every rank has as many. Only if there are too few rows, add empty ones."""
    missing = -len(sizes) % world_size
    if not missing:
        return sizes
    first = len(sizes) - len(sizes) % world_size
    spare = sum(sizes[first:]) - len(sizes[first:])
    while first and spare < missing:
        first -= 1
        spare += sizes[first] - 1
    parts = dict.fromkeys(range(first, len(sizes)), 1)
    queue = [(-float(sizes[batch]), batch) for batch in parts]
    heapq.heapify(queue)
    for _ in range(min(missing, spare)):
        _, batch = heapq.heappop(queue)
        parts[batch] += 1
        heapq.heappush(queue, (-sizes[batch] / parts[batch], batch))
    split = [(sizes[batch] + part) // count for batch, count in parts.items() for part in range(count)]
    return [*sizes[:first], *split, *[0] * max(missing - spare, 0)]


def _histogram(lengths: Array) -> tuple[list[int], Array]:
    """The distinct lengths, longest first, and how often each occurs."""
    if lengths.max(initial=0) > len(lengths):
        distinct, counts = np.unique(lengths, return_counts=True)
    else:
        counts = np.bincount(lengths)
        distinct, counts = np.flatnonzero(counts), counts[counts > 0]
    return distinct[::-1].tolist(), counts[::-1]
