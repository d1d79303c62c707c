"""Choosing a token budget for some rows. A `Budget` here says only what a row costs: its limits are not read."""

from __future__ import annotations

from bisect import bisect_left

import numpy as np

from hfpad.arrays.ragged import Array
from hfpad.planning.batches import Budget


def least_budget(lengths: Array, budget: Budget) -> int:
    """The lowest `max_tokens` that every row fits in."""
    return budget.row_cost(int(lengths.max(initial=0)))


def matching_budget(lengths: Array, budget: Budget, batch_size: int, groups: Array | None = None) -> int:
    """The lowest `max_tokens` that makes no more batches than `batch_size` does. Without padding, an estimate.

    `groups` are those of `FlatPlanner`.

    >>> matching_budget(np.array([10, 10, 2, 2, 2, 2]), Budget(1), batch_size=2)  # [10], [10], [2, 2, 2, 2]
    10
    """
    least, wanted = least_budget(lengths, budget), -(-len(lengths) // batch_size)
    distinct, counts = (part[::-1] for part in np.unique(lengths, return_counts=True))
    costs = np.array([budget.row_cost(length) for length in distinct.tolist()], np.int64)
    if wanted and budget.padding.strategy == "free":
        total = int(costs @ counts)
        # A batch ends at the row that does not fit, which is more often a long one, and half of it would have fitted.
        if groups is not None:  # Or at such a group. One that is larger than a batch counts as several.
            costs = np.bincount(groups, costs[np.searchsorted(-distinct, -lengths)])
            costs, counts = np.minimum(costs, total / wanted), np.maximum(costs * wanted / total, 1)
        unused = np.square(costs, dtype=float) @ counts / total / 2
        return max(int(total / wanted + unused) + 1, least)
    runs = list(zip(costs.tolist(), counts.cumsum().tolist(), strict=True))

    def is_enough(max_tokens: int) -> bool:
        batches = placed = 0
        for cost, rows in runs:  # as `BatchPlanner` cuts them, longest first
            if rows > placed:
                capacity = max_tokens // cost
                more = -(-(rows - placed) // capacity)
                batches, placed = batches + more, placed + more * capacity
        return batches <= wanted

    return least + bisect_left(range(least, least * batch_size), True, key=is_enough)


def round_budget(tokens: int, least: int = 1) -> int:
    """The nearest of ..., 512, 768, 1024, 1536, 2048, ... that is no less than `least`.

    >>> round_budget(1100), round_budget(1100, least=1100)
    (1024, 1536)
    """
    rounds = (size << power for power in range(max(tokens, least).bit_length()) for size in (2, 3))
    return min((size for size in rounds if size >= least), key=lambda size: abs(size - tokens))
