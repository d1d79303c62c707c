"""From a dataset's rows to a sampler: settling the budget, and choosing the plan."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import numpy as np

from hfpad.arrays.ragged import Array
from hfpad.collating.columns import is_sequence
from hfpad.errors import HfpadError, check_int, cite, warn
from hfpad.loading.gather import is_list_column, is_stored
from hfpad.loading.lengths import Measure, lengths_in
from hfpad.loading.row_groups import example_groups, media_groups, rows_may_share
from hfpad.loading.sampler import EpochSampler, LengthBatchSampler, Plan, identity_of
from hfpad.planning.batches import Budget, PlainPlanner
from hfpad.planning.budgets import least_budget, matching_budget
from hfpad.planning.widths import padded_width, target_width
from hfpad.policies import Policy
from hfpad.schema import STANDARD, Schema

MaxTokens = int | Literal["auto"] | None


def checked_max_tokens(max_tokens: Any) -> MaxTokens:
    if not isinstance(max_tokens, str):
        return None if max_tokens is None else check_int("max_tokens", max_tokens)
    if max_tokens != "auto":
        raise HfpadError(f"max_tokens must be a whole number or 'auto', not {cite(max_tokens)}.")
    return "auto"


@dataclass(frozen=True)
class Batching:
    """How a loader forms batches: `LengthBatchSampler`'s arguments, and what it takes to measure a row.

    Attributes:
        max_tokens: With `"auto"`, `batch_size` is no limit: the budget is chosen to make as many batches as it would.
        by_length: Whether to group by length at all.
        schema: It says which columns have a length of their own, and in `target_policy` how those are padded.
        foreign_policy: How the collator pads, if it is not hfpad's.
        headroom: From 1, for `max_tokens` as it is, down to 0, for the least budget that every row fits in.
        assumes_world_size: Whether `world_size` was read from `torch.distributed`, which may be started later.
        global_batch_size: If set, a batch is this rank's whole share of a step of so many examples.
        first_rows: How many of a stream's rows to hand over with its first batch.
        shares_prefixes: Whether the model shares them even in padded batches.
    """

    batch_size: int | None
    max_tokens: MaxTokens
    quadratic_length: int | None
    policy: Policy
    schema: Schema
    shuffle: bool
    seed: int
    rank: int
    world_size: int
    by_length: bool = True
    measure: Measure = field(default_factory=Measure)
    foreign_policy: Policy | None = None
    headroom: float = 1
    assumes_world_size: bool = False
    global_batch_size: int | None = None
    first_rows: int = 0
    shares_prefixes: bool = False

    @property
    def counts_real_tokens(self) -> bool:
        """Whether padding is left out of the budget."""
        return (self.foreign_policy or self.policy).padding.strategy == "free"

    def sampler(self, rows: Any) -> EpochSampler:
        """A sampler over a dataset or a list of rows. Their lengths are read only if they are needed."""
        dealing: Any = {"shuffle": self.shuffle, "seed": self.seed, "rank": self.rank, "world_size": self.world_size}
        is_flat = (self.policy.padding.strategy == "free" or self.shares_prefixes) and not self.foreign_policy
        by_media = media_groups(rows) if is_flat and (self.shuffle or self.by_length) else None
        if self.global_batch_size:
            examples = np.arange(len(rows)) if (found := example_groups(rows)) is None else found
            return EpochSampler(Plan.by_step(examples, self.global_batch_size, self.world_size, by_media), **dealing)
        if not self.by_length or (self.max_tokens is None and by_media is not None):
            assert self.batch_size is not None
            marks = np.zeros(0) if by_media is None else by_media
            identity = {**identity_of(marks, Budget(self.batch_size)), "rows": len(rows)}
            build = partial(PlainPlanner, len(rows), self.batch_size, self.world_size, groups=by_media)
            return EpochSampler(Plan(identity, build), **dealing)

        lengths, sequences = self.measure(rows)
        options = {"quadratic_length": self.quadratic_length, "policy": self.policy, **dealing}
        if self.max_tokens is None:
            return LengthBatchSampler(lengths, batch_size=self.batch_size, **options)
        may_share = self.policy.padding.strategy == "free" and rows_may_share(self.schema, self.policy)
        groups = example_groups(rows) if may_share and not self.foreign_policy else None
        groups = groups if by_media is None or self.policy.padding.strategy != "free" else by_media
        widths, budget = self._budget(rows, lengths, sequences, groups)
        sampler = LengthBatchSampler(lengths, batch_size=budget.batch_size, max_tokens=budget.max_tokens, **options)
        # A state that was saved under the plain plan still resumes.
        if groups is not None:
            sampler._prefer(Plan.by_example(widths, groups, budget, self.world_size, shuffle=self.shuffle))
        elif widths is not lengths or self.foreign_policy:
            sampler._prefer(Plan.by_length(widths, budget, self.world_size, shuffle=self.shuffle))
        return sampler

    def _budget(self, rows: Any, lengths: Array, sequences: int, groups: Array | None) -> tuple[Array, Budget]:
        """What each row counts for, and the budget for one of a row's sequences."""
        policy = self.foreign_policy or self.policy
        budget = Budget(1, None, self.quadratic_length, policy.padding, policy.max_length)
        widths = self._widest(rows, lengths, policy)
        if widths is not lengths:  # They are padded already.
            budget = Budget(1, None, self.quadratic_length)
        if self.max_tokens == "auto":
            assert self.batch_size is not None
            matching = matching_budget(widths, budget, self.batch_size, groups)
            return widths, replace(budget, batch_size=None, max_tokens=matching)

        assert isinstance(self.max_tokens, int)
        tokens, least = max(self.max_tokens // sequences, 1), least_budget(widths, budget)
        if self.foreign_policy and widths is lengths and least_budget(lengths, Budget(1)) <= tokens < least:
            warn(
                f"The collator pads the longest row to {least * sequences:,} tokens, over max_tokens="
                f"{self.max_tokens}, so that is the budget. Lower the collator's pad_to_multiple_of or max_length."
            )
            tokens = least
        if self.headroom < 1 and least < tokens:
            tokens = round(least * (tokens / least) ** self.headroom)
        return widths, replace(budget, batch_size=self.batch_size, max_tokens=tokens)

    def _widest(self, rows: Any, lengths: Array, policy: Policy) -> Array:
        """The padded width of each row's source or targets, whichever is more; `lengths` if no targets are wider."""
        names = [*self.schema.names_per("target_token"), *STANDARD.names_per("target_token")]
        if is_stored(rows):
            names = [name for name in names if is_list_column(rows, name)]
        else:
            names = [name for name in names if len(rows) and is_sequence(rows[0].get(name))]
        if not names:
            return lengths
        longest = np.max([lengths_in(rows, name) for name in names], axis=0)
        targets = _each(partial(target_width, policy=self.schema.target_policy or Policy()), longest)
        sources = _each(partial(padded_width, padding=policy.padding, max_length=policy.max_length), lengths)
        return np.maximum(targets, sources) if (targets > sources).any() else lengths


def _each(width: Any, lengths: Array) -> Array:
    distinct, places = np.unique(lengths, return_inverse=True)
    return np.array([width(length) for length in distinct.tolist()], np.int64)[places]
