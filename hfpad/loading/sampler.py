"""Batch samplers: every row once an epoch, as many steps on every rank, and a state of a few integers."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from hfpad.arrays.padding import as_lengths
from hfpad.arrays.ragged import Array
from hfpad.errors import HfpadError, check_int, cite
from hfpad.formats import unversioned, versioned
from hfpad.planning.batches import BatchPlanner, Budget, FlatPlanner, Planner, StepPlanner
from hfpad.policies import Policy


class Indices(list[int]):
    """The rows of a batch. It tells a loader's workers which epoch it belongs to."""

    __slots__ = ("epoch",)
    epoch: int


class Position(NamedTuple):
    """An epoch, and how many of its batches are behind."""

    epoch: int = 0
    batch: int = 0

    @classmethod
    def of_state(cls, state: Any, identity: Mapping[str, Any]) -> Position:
        """The position in a saved state, which must agree with `identity`: all that decides the batches."""
        stored = unversioned(state, "The sampler's state")
        for name, value in {"global_batch_size": None, **identity}.items():
            if stored.get(name) != value:
                change = "other data" if name == "lengths" else f"{name}={cite(stored.get(name))}, not {cite(value)}"
                raise changed_run(change)
        return cls(*(check_int(name, stored.get(name), minimum=0) for name in cls._fields))

    def in_epoch(self, epoch: int) -> Position:
        """This position if it is in that epoch, and otherwise that epoch's start."""
        return self if check_int("epoch", epoch, minimum=0) == self.epoch else Position(int(epoch))


def changed_run(change: str) -> HfpadError:
    return HfpadError(f"This state was saved with {change}, so resuming from it would repeat and miss rows.")


@dataclass(frozen=True, eq=False)
class Plan:
    """A planner that is built at its first use, and its `identity`: all that decides its batches."""

    identity: Mapping[str, Any]
    build: Callable[[], Planner]

    @classmethod
    def by_length(cls, lengths: Array, budget: Budget, world_size: int, *, shuffle: bool) -> Plan:
        is_flat = budget.padding.strategy == "free" and budget.max_tokens is not None
        kind = partial(FlatPlanner, shuffle=shuffle) if is_flat else BatchPlanner
        return cls(identity_of(lengths, budget), partial(kind, lengths, budget, world_size))

    @classmethod
    def by_example(cls, lengths: Array, groups: Array, budget: Budget, world_size: int, *, shuffle: bool) -> Plan:
        """Flat batches in which the rows of a group stay together."""
        identity = {**identity_of(np.append(lengths, groups), budget), "rows": len(lengths)}
        return cls(identity, partial(FlatPlanner, lengths, budget, world_size, shuffle=shuffle, groups=groups))

    @classmethod
    def by_step(cls, examples: Array, size: int, world_size: int, groups: Array | None = None) -> Plan:
        """Steps of `size` examples. A state of this plan resumes on any number of ranks."""
        marks = _digest(examples if groups is None else np.append(examples, groups))
        identity = {"global_batch_size": size, "world_size": None, "rows": len(examples), "lengths": marks}
        return cls(identity, partial(StepPlanner, examples, size, world_size, groups=groups))

    @cached_property
    def planner(self) -> Planner:
        return self.build()


class EpochSampler:
    """Deals one rank its share of a plan's batches, which depend only on the seed and the epoch.

    Attributes:
        start: Where the next pass begins.
    """

    def __init__(self, plan: Plan, *, shuffle: bool, seed: int, rank: int, world_size: int) -> None:
        self._plans = [plan]  # the one in force, and others that a saved state may belong to
        self.shuffle = bool(shuffle)
        self.seed = check_int("seed", seed, minimum=0)
        self.rank = check_int("rank", rank, minimum=0)
        self.world_size = world_size
        if rank >= world_size:
            raise HfpadError(f"rank={rank} does not exist in world_size={world_size}. Ranks count from 0.")
        self.start = Position()
        self._dealt: tuple[int, int] = self.start  # the epoch, and its batches so far

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "start" not in state:  # 0.2.0 pickled its place as three values.
            epoch, dealt, is_resuming = (state.pop(name) for name in ("epoch", "_dealt", "_is_resuming"))
            state |= {"start": Position(epoch, dealt * is_resuming), "_dealt": (epoch, dealt)}
        vars(self).update(state)

    @property
    def epoch(self) -> int:
        return self._dealt[0]

    def _prefer(self, plan: Plan) -> None:
        self._plans = [plan, *(other for other in self._plans if other is not plan)]

    @property
    def _planner(self) -> Planner:
        return self._plans[0].planner

    @property
    def _identity(self) -> dict[str, Any]:
        return {"world_size": self.world_size, **self._plans[0].identity, "shuffle": self.shuffle, "seed": self.seed}

    def __len__(self) -> int:
        return self._planner.steps

    def __iter__(self) -> Iterator[list[int]]:
        """Yield an epoch's batches. The next pass is the next epoch.

        With several ranks, that takes a pass to its last batch: one that looks at a batch must not get ahead.
        """
        epoch, first = self.start
        following = Position(epoch + 1)
        self.start = following if self.world_size == 1 else Position(epoch)
        batches, schedule = self._planner.plan(np.random.default_rng([self.seed, epoch]) if self.shuffle else None)
        mine, rows = schedule[first:, self.rank], batches.values.data
        bounds = zip(batches.offsets[mine].tolist(), batches.offsets[mine + 1].tolist(), strict=True)
        for dealt, (start, stop) in enumerate(bounds, first + 1):
            indices = Indices(rows[start:stop])
            indices.epoch, self._dealt = epoch, (epoch, dealt)
            if dealt == len(schedule):
                self.start = following
            yield indices
        self.start = self._dealt = following

    @property
    def drop_last(self) -> bool:
        """Always False. accelerate reads this before it shards the batches, so it raises if they are sharded."""
        if self.world_size > 1:
            raise HfpadError(
                "This sampler already gives each rank its share, and sharding it again would lose rows. "
                "Keep its DataLoader out of accelerator.prepare, or use hfpad.make_loader."
            )
        return False

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch. A state that was just loaded for that epoch is kept."""
        self.start = self._dealt = self.start.in_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Where the sampler is, as plain data that is the same on every rank.

        Workers fetch ahead of what training has seen. With them, take the state from `make_loader`'s loader.
        """
        return versioned({"epoch": self.epoch, "batch": self._dealt[1], **self._identity})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass continue from a state. It must be of the same data, settings and world size."""
        stored = unversioned(state, "The sampler's state")
        self._prefer(max(self._plans, key=lambda plan: sum(stored.get(k) == v for k, v in plan.identity.items())))
        self.start = self._dealt = Position.of_state(state, self._identity)


class LengthBatchSampler(EpochSampler):
    """Batches of rows with similar lengths, for a `DataLoader`'s `batch_sampler`.

    Every row comes once an epoch. Membership and order change each epoch and follow the seed, but `len()` does not
    change. The most expensive batch is first, so that running out of memory happens at once. Ranks get equal step
    counts by splitting batches; only where there are too few rows for that does a rank get an empty batch.

    Args:
        batch_size: The most rows in a batch.
        max_tokens: The most that `rows x padded width` may be. A row that is over it alone is an error.
        quadratic_length: Count a row of width `w` as `w + w * w / quadratic_length` tokens, for attention.
        policy: The collator's policy, if it rounds widths up. Under `Padding("free")`, `max_tokens` counts real
            tokens, and batches are random instead of grouped.
        shuffle: If False, every epoch runs from the most expensive batch to the least.
    """

    def __init__(
        self,
        lengths: Iterable[int],
        *,
        batch_size: int | None = None,
        max_tokens: int | None = None,
        quadratic_length: int | None = None,
        policy: Policy | None = None,
        shuffle: bool = True,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        if not isinstance(policy, Policy | None):
            raise HfpadError(f"policy must be a Policy, such as tok.policy, not {cite(policy)}.")
        policy = policy or Policy()
        if policy.padding.strategy == "max_length" and policy.max_length is None:
            raise HfpadError("The sampler cannot see the model's limit. Give the policy a max_length.")
        sizes, world_size = as_lengths(lengths), check_int("world_size", world_size)
        budget = Budget(batch_size, max_tokens, quadratic_length, policy.padding, policy.max_length)
        plan = Plan.by_length(sizes, budget, world_size, shuffle=shuffle)
        super().__init__(plan, shuffle=shuffle, seed=seed, rank=rank, world_size=world_size)
        len(self)  # Refuse a row that is over the budget now, not at the first batch.


def identity_of(lengths: Array, budget: Budget) -> dict[str, Any]:
    """What a saved state must share with the sampler that loads it."""
    padding = budget.padding
    return {
        "rows": len(lengths),
        "lengths": _digest(lengths),
        "batch_size": budget.batch_size,
        "max_tokens": budget.max_tokens,
        "quadratic_length": budget.quadratic_length,
        "widths": [padding.strategy, padding.multiple_of, list(padding.buckets or ()), budget.max_length],
    }


def _digest(numbers: Array) -> str:
    return hashlib.sha256(numbers.astype("<u4").data).hexdigest()[:16]
