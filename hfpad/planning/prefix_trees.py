"""Which tokens of a batch a causal model must compute, when rows that begin alike share their beginning."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hfpad.arrays.ragged import Array, Ragged, offsets_of, ranges
from hfpad.planning.batches import Budget

_LEAST_SAVING = 0.03  # A smaller share of a batch's tokens does not pay for gathering keys, values and outputs.
MOST_COPIES = 16  # Each row still gets its own keys, values and outputs, so those are bounded too.
_KINSHIP = 8  # Rows with less than one part in so many in common are not worth keeping together.


@dataclass(frozen=True, eq=False)
class PrefixTree:
    """A batch in which each row borrows its first tokens from other rows, and computes the rest.

        rows   a b c d     shared 0     computed  a b c d e f     sources  0 1 2 3
               a b e              2                                        0 1 4
               a b e f            3                                        0 1 4 5

    Attributes:
        lengths: Of the rows.
        shared: For each row, how many of its first tokens are borrowed.
        order: The rows in such an order that each borrows only from the one before it.
    """

    lengths: Array
    shared: Array
    order: Array

    @classmethod
    def unshared(cls, lengths: Array) -> PrefixTree:
        return cls(lengths, np.zeros_like(lengths), np.arange(len(lengths)))

    @property
    def own(self) -> Array:
        """For each row, how many tokens it computes."""
        return self.lengths - self.shared

    @cached_property
    def computed(self) -> Array:
        """The tokens that are computed, by their places among all the rows' tokens, end to end."""
        return ranges(self.lengths.cumsum() - self.own, self.own)

    @cached_property
    def sources(self) -> Ragged:
        """For each token of each row, the one of `computed` that stands for it."""
        sources = Ragged.from_lengths(np.full(self.lengths.sum(), -1), self.lengths)
        sources.values[self.computed] = np.arange(len(self.computed))
        if self.shared.any():
            # Go down each column with the rows in order. A borrowed token is the last computed one above it.
            tokens = ranges(sources.starts[self.order], self.lengths[self.order])
            tokens = tokens[np.argsort(sources.positions()[tokens], kind="stable")]
            last_computed = np.maximum.accumulate(np.where(sources.values[tokens] < 0, 0, np.arange(len(tokens))))
            sources.values[tokens] = sources.values[tokens[last_computed]]
        return sources

    def longest_first(self) -> Array:
        """The rows by falling length, except that those with much in common stay together, as they are in `order`."""
        shared, lengths = self.shared[self.order], self.lengths[self.order]
        by_all = shared[1:].min() if len(shared) > 1 else 0
        begins_group = _KINSHIP * (shared - by_all) <= np.maximum(lengths, np.roll(lengths, 1)) - by_all
        longest = np.maximum.reduceat(lengths, np.flatnonzero(begins_group))
        return self.order[np.argsort(-longest[begins_group.cumsum() - 1], kind="stable")]


def plan_prefixes(rows: Ragged, hidden_size: int | None = None) -> PrefixTree:
    """Find the prefix tree of some rows of ids.

    1. Sort the rows. A row's longest match with any row before it is then its match with the one just before.
    2. Drop the matches that would cost more time than they save.

    Args:
        hidden_size: The model's, for step 2. With None, every distinct token is computed exactly once.
    """
    order = np.array(sorted(range(len(rows)), key=lambda row: rows[row].tobytes()), np.int64)
    lengths, shared = rows.lengths, np.zeros(len(rows), np.int64)
    shared[order[1:]] = _common_lengths(rows.take(order[:-1]), rows.take(order[1:]))
    if hidden_size is not None:
        # In multiplications a layer, over the hidden size: a borrowed token saves 12 * hidden_size. But attention for a
        # row that borrows needs a mask, and so scores own * length pairs twice, where a causal kernel skips half.
        shared *= 12 * hidden_size * shared + lengths**2 > 2 * (lengths - shared) * lengths
        shared *= shared.sum() >= _LEAST_SAVING * lengths.sum()
    return PrefixTree(lengths, shared, order)


def with_items_apart(rows: Ragged, media: Sequence[Hashable], item_ids: Sequence[int]) -> Ragged:
    """Ids in which the tokens of images and clips are equal only in rows whose `media` are."""
    numbers = {each: -1 - number for number, each in enumerate(media)}
    of_row = np.array([numbers[each] for each in media], np.int64).repeat(rows.lengths)
    return rows.like(np.where(np.isin(rows.values, item_ids), of_row, rows.values))


def count_computed(rows: Ragged, hidden_size: int | None = None) -> int:
    """How many tokens of these rows are computed, when they are one batch that shares prefixes."""
    return int(plan_prefixes(rows, hidden_size).own.sum())


def batch_by_prefix(rows: Ragged, budget: Budget) -> Ragged:
    """Batches of rows that begin alike, under a budget of computed tokens.

    The rows are sorted. A batch takes as many as fit, and then ends where, in its second half, the least is shared.
    """
    budget.check(rows.lengths)
    tree, limit = plan_prefixes(rows), budget.max_tokens or np.inf
    shared = np.append(tree.shared[tree.order], 0)
    computed, real = offsets_of(tree.own[tree.order]), offsets_of(tree.lengths[tree.order])
    edges = [0]
    while (start := edges[-1]) < len(rows):
        stop = min(
            computed.searchsorted(computed[start] - shared[start] + limit, "right") - 1,
            real.searchsorted(real[start] + MOST_COPIES * limit, "right") - 1,
            start + (budget.batch_size or len(rows)),
        )
        edges.append(stop - int(shared[stop : (start + stop) // 2 : -1].argmin()))
    return Ragged(tree.order, np.array(edges))


def _common_lengths(firsts: Ragged, seconds: Ragged) -> Array:
    """For each pair of rows, the length of the prefix that they have in common."""
    limits = np.minimum(firsts.lengths, seconds.lengths)
    left, right = firsts.slice(0, limits), seconds.slice(0, limits)
    differences = np.append(np.flatnonzero(left.values != right.values), len(left.values))
    return np.minimum(differences[np.searchsorted(differences, left.starts)] - left.starts, limits)
