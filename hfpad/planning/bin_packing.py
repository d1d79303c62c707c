"""Packing sequences into rows. The plan is made on the histogram, so its cost follows the distinct lengths."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right, insort
from collections import Counter
from collections.abc import Iterable

import numpy as np

from hfpad.arrays.padding import as_lengths
from hfpad.arrays.ragged import Array, offsets_of, ranges
from hfpad.errors import RowError, check_int

Pattern = tuple[tuple[int, ...], int]
"""The lengths that share a row, and how many rows are like that."""

# How many 64-bit words the exact search may shift before best fit does the rest: about a second's work.
_SEARCH_BUDGET = 200_000_000
_STEP_COST = 200
# How many bits the search for one row may hold (64 MB). Each of its steps keeps a bit for each token of room.
_SEARCH_MEMORY = 2**29


def plan_packs(lengths: Iterable[int], max_length: int, *, max_sequences: int | None = None) -> Array:
    """For each sequence, the number of its row. It never takes more rows than best-fit decreasing.

    >>> plan_packs([5, 2, 3, 6], 8).tolist()
    [0, 1, 0, 1]

    Args:
        max_sequences: The most sequences in a row.
    """
    sizes, max_length = as_lengths(lengths), check_int("max_length", max_length)
    cap = max_length if max_sequences is None else check_int("max_sequences", max_sequences)
    check_filled(sizes)
    if (rows := np.flatnonzero(sizes > max_length)).size:
        raise RowError(rows, f"has {sizes[rows[0]]:,} tokens, over max_length={max_length}. Raise max_length.")
    if not len(sizes):
        return sizes

    order = _ascending(sizes)
    firsts = np.flatnonzero(np.diff(sizes[order], prepend=0))
    counts = dict(zip(sizes[order[firsts]].tolist(), np.diff(firsts, append=len(sizes)).tolist(), strict=True))
    patterns = _best_fit(counts, max_length, cap)
    if _rows_in(patterns) > max(-(-int(sizes.sum()) // max_length), -(-len(sizes) // cap)):
        # Exact fills are best where short sequences abound. Where they are scarce, best fit spends them better.
        others = _exact_fills(counts, max_length, cap), _refilled(patterns, max_length, cap)
        patterns = min(patterns, *others, key=_rows_in)

    # Each length of each pattern is a run of slots, one in each of the pattern's rows.
    slot_lengths = np.array([length for members, _ in patterns for length in members])
    repeats = np.array([repeat for _, repeat in patterns])
    owners = np.repeat(np.arange(len(patterns)), [len(members) for members, _ in patterns])[_ascending(slot_lengths)]
    plan = np.empty_like(sizes)
    plan[order] = ranges(offsets_of(repeats)[owners], repeats[owners])
    return plan


def check_filled(lengths: Array) -> None:
    if (rows := np.flatnonzero(lengths == 0)).size:
        raise RowError(rows, "is empty, so there is nothing of it to pack. Leave it out.")


def _ascending(values: Array) -> Array:
    return np.argsort(values.astype(np.min_scalar_type(values.max())), kind="stable")  # 16 bits sort in linear time


def _rows_in(patterns: list[Pattern]) -> int:
    return sum(repeat for _, repeat in patterns)


def _best_fit(counts: dict[int, int], max_length: int, cap: int) -> list[Pattern]:
    """Longest first, each into the fullest row that takes it. Rows that are alike are handled as one."""
    closed: list[Pattern] = []
    unfilled: list[tuple[int, Pattern]] = [(max_length, ((), sum(counts.values())))]  # by the room that is left

    def put(room: int, members: tuple[int, ...], repeat: int) -> None:
        if repeat and room and len(members) < cap:
            insort(unfilled, (room, (members, repeat)))
        elif repeat:
            closed.append((members, repeat))

    for length, left in sorted(counts.items(), reverse=True):
        while left:
            room, (members, repeat) = unfilled.pop(bisect_left(unfilled, (length,)))
            each = min(room // length, cap - len(members), left)
            taken = min(repeat, left // each)
            put(room - each * length, members + (length,) * each, taken)
            put(room, members, repeat - taken)
            left -= each * taken
    return closed + [pattern for _, pattern in unfilled if pattern[0]]


def _refilled(patterns: list[Pattern], max_length: int, cap: int) -> list[Pattern]:
    """Keep the rows that are full, and pack the others again."""
    loose: Counter[int] = Counter()
    for members, repeat in patterns:
        for length in members if sum(members) < max_length else ():
            loose[length] += repeat
    return [pattern for pattern in patterns if sum(pattern[0]) == max_length] + _exact_fills(loose, max_length, cap)


def _exact_fills(counts: dict[int, int], max_length: int, cap: int) -> list[Pattern]:
    """Fill the row of the longest sequence as full as any can, and repeat that row while its lengths last."""
    # Multiples of 128 can never fill 1,000,000 tokens, and the search would try them all. So it counts in 128s.
    unit = math.gcd(*counts) or 1
    left = {length // unit: count for length, count in counts.items()}
    lengths, width, patterns = sorted(left), max_length // unit, []
    budget = _SEARCH_BUDGET
    while lengths and budget > 0 and width < _SEARCH_MEMORY // 16:
        longest = lengths[-1]
        left[longest] -= 1
        others, steps = _fullest(lengths, left, width - longest, cap - 1)
        left[longest] += 1
        budget -= steps * (_STEP_COST + width // 64)
        uses = Counter([longest, *others])
        repeat = min(left[length] // used for length, used in uses.items())
        patterns.append((tuple(length * unit for length in (longest, *others)), repeat))
        for length, used in uses.items():
            left[length] -= used * repeat
            if not left[length]:
                del lengths[bisect_left(lengths, length)]
    return patterns + _best_fit({length * unit: count for length, count in left.items()}, max_length, cap)


def _fullest(lengths: list[int], left: dict[int, int], room: int, cap: int) -> tuple[list[int], int]:
    """Subset sum, keeping short sequences for later: the lengths that fill `room` best, and the steps that took.

    Bit `n` of `sums` says that the sequences tried so far can add up to `n`. They are tried longest first.
    """
    tried: list[tuple[int, int]] = []
    sums, within = 1, (2 << room) - 1
    steps_left = _SEARCH_MEMORY // (room + 1)
    for place in reversed(range(bisect_right(lengths, room))):
        length = lengths[place]
        copies = min(left[length], room // length, cap, steps_left)
        for _ in range(copies):
            tried.append((length, sums))
            sums |= sums << length & within
        steps_left -= copies
        if sums >> room or not steps_left:
            break
    total, chosen = sums.bit_length() - 1, []
    for length, sums_before in reversed(tried):
        if not sums_before >> total & 1:
            chosen.append(length)
            total -= length
    return chosen[::-1][:cap], len(tried) + 1
