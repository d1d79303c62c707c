"""The best widths for a histogram of lengths."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from hfpad.arrays.padding import as_lengths
from hfpad.arrays.ragged import Array, offsets_of, ranges
from hfpad.errors import HfpadError, check_int


def choose_buckets(lengths: Iterable[int], count: int, *, multiple_of: int | None = None) -> tuple[int, ...]:
    """The widths, at most `count` of them, that leave the least padding. The result is exact.

        >>> choose_buckets([3, 4, 4, 9, 10, 30], 3)
        (4, 10, 30)

    Give them to `Padding("buckets", buckets=...)`, and `torch.compile` sees no other widths.
    """
    count = check_int("count", count)
    multiple = 1 if multiple_of is None else check_int("multiple_of", multiple_of)
    sizes = np.maximum(as_lengths(lengths), 1)
    if not len(sizes):
        raise HfpadError("There are no lengths to choose buckets for.")
    widths, rows = np.unique(-(-sizes // multiple) * multiple, return_counts=True)
    rows_before = offsets_of(rows)

    # cells[i] is the least that the rows up to width i can take, with the buckets so far and the last one at i.
    cells, choices = widths * rows_before[1:], []
    for _ in range(min(count, len(widths)) - 1):
        cells, first = _with_another_bucket(np.append(0, cells[:-1]), widths, rows_before)
        choices.append(first)
    chosen = [len(widths) - 1]
    for first in reversed(choices):
        if first[chosen[-1]] == 0:
            break
        chosen.append(first[chosen[-1]] - 1)
    return tuple(widths[chosen[::-1]].tolist())


def _with_another_bucket(cells_before: Array, widths: Array, rows_before: Array) -> tuple[Array, Array]:
    """For a last bucket at each width, the fewest cells, and the first width that it then holds.

    That first width never falls as the bucket widens, so each one found narrows the search for those beside it:
    n log n steps, a level of the halving at a time.
    """
    size = len(widths)
    cells, first = np.zeros(size, np.int64), np.zeros(size + 1, np.int64)  # first[-1] stays 0, as a bound
    for level in reversed(range(size.bit_length())):
        gap = 1 << level
        lasts = np.arange(gap - 1, size, 2 * gap)
        low = first[lasts - gap]
        high = np.minimum(np.where(lasts + gap < size, first[np.minimum(lasts + gap, size)], size), lasts)
        tried, owner = ranges(low, high - low + 1), np.repeat(lasts, high - low + 1)
        costs = cells_before[tried] + widths[owner] * (rows_before[owner + 1] - rows_before[tried])
        best = np.lexsort((costs, owner))[offsets_of(high - low + 1)[:-1]]
        cells[lasts], first[lasts] = costs[best], tried[best]
    return cells, first
