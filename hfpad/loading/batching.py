"""From a dataset's rows to a sampler: measuring the rows, and choosing the plan."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from hfpad.arrays.ragged import Array
from hfpad.collating.choices import choice_count
from hfpad.collating.columns import is_sequence
from hfpad.errors import RowError, show
from hfpad.loading.gather import has_nested_lists, is_list_column, is_stored, stored_lengths
from hfpad.loading.sampler import EpochSampler, LengthBatchSampler, Plan, identity_of
from hfpad.planning.batches import Budget, PlainPlanner
from hfpad.planning.widths import padded_width, target_width
from hfpad.policies import Policy
from hfpad.schema import STANDARD, Schema


@dataclass(frozen=True)
class Batching:
    """How a loader forms batches: `LengthBatchSampler`'s arguments, and what it takes to measure a row.

    Attributes:
        by_length: Whether to group by length at all.
        schema: It says which columns have a length of their own, and in `target_policy` how those are padded.
    """

    batch_size: int | None
    max_tokens: int | None
    quadratic_length: int | None
    policy: Policy
    schema: Schema
    shuffle: bool
    seed: int
    rank: int
    world_size: int
    by_length: bool = True
    length_column: str = "length"

    def sampler(self, rows: Any) -> EpochSampler:
        """A sampler over a dataset or a list of rows. Their lengths are read only if they are needed."""
        dealing: Any = {"shuffle": self.shuffle, "seed": self.seed, "rank": self.rank, "world_size": self.world_size}
        if not self.by_length:
            assert self.batch_size is not None
            identity = {**identity_of(np.zeros(0), Budget(self.batch_size)), "rows": len(rows)}
            return EpochSampler(
                Plan(identity, partial(PlainPlanner, len(rows), self.batch_size, self.world_size)), **dealing
            )

        lengths, choices = self._lengths(rows)
        max_tokens = self.max_tokens and max(self.max_tokens // (choices or 1), 1)
        sizes: Any = {
            "batch_size": self.batch_size,
            "max_tokens": max_tokens,
            "quadratic_length": self.quadratic_length,
        }
        sampler = LengthBatchSampler(lengths, policy=self.policy, **sizes, **dealing)
        if max_tokens and (widths := self._widest(rows, lengths)) is not None:
            # A row is as costly as its widest column. A state that was saved under the sources' plan still resumes.
            sampler._prefer(Plan.by_length(widths, Budget(**sizes), self.world_size, shuffle=self.shuffle))
        return sampler

    def _lengths(self, rows: Any) -> tuple[Array, int]:
        """The number of tokens in each row, or in its longest choice; and how many choices rows have, if any."""
        columns = getattr(rows, "column_names", ())
        if is_stored(rows) and "input_ids" in columns and not has_nested_lists(rows, "input_ids"):
            return stored_lengths(rows, "input_ids"), 0

        def ids_of(number: int) -> Any:
            row = rows[number]
            if not isinstance(row, Mapping) or row.get("input_ids") is None:
                raise RowError([number], f"is {show(row)}, not a dict with input_ids. Tokenize with tok.prepare first.")
            return row["input_ids"]

        if self.length_column in columns:
            first = rows[0].get("input_ids") if len(rows) else None
            return stored_lengths(rows, self.length_column), choice_count(first)
        choices = choice_count(ids_of(0)) if len(rows) else 0
        lengths = [max(map(len, ids)) if choices else len(ids) for ids in map(ids_of, range(len(rows)))]
        return np.array(lengths, np.int64), choices

    def _widest(self, rows: Any, lengths: Array) -> Array | None:
        """The padded width of each row's source or targets, whichever is more. None if no row's targets are wider."""
        names = [*self.schema.names_per("target_token"), *STANDARD.names_per("target_token")]
        if is_stored(rows):
            found = [stored_lengths(rows, name) for name in names if is_list_column(rows, name)]
        else:
            present = [name for name in names if len(rows) and is_sequence(rows[0].get(name))]
            found = [np.array([len(rows[row][name]) for row in range(len(rows))]) for name in present]
        if not found:
            return None
        targets = _each(partial(target_width, policy=self.schema.target_policy or Policy()), np.max(found, axis=0))
        sources = _each(partial(padded_width, padding=self.policy.padding, max_length=self.policy.max_length), lengths)
        return np.maximum(targets, sources) if (targets > sources).any() else None


def _each(width: Any, lengths: Array) -> Array:
    distinct, places = np.unique(lengths, return_inverse=True)
    return np.array([width(length) for length in distinct.tolist()], np.int64)[places]
