"""Truncation and windows, which are one thing: a plan of spans, computed from lengths alone."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hfpad.arrays.ragged import Array, Ragged, ranges
from hfpad.errors import HfpadError, RowError
from hfpad.policies import Truncation, Windows
from hfpad.settings import limit_in_force


@dataclass(frozen=True, eq=False)
class Spans:
    """What each output row keeps of one text: tokens `starts[i, k]` up to `stops[i, k]`, for each piece `k`.

    There is one piece, or two when the middle is cut out.
    """

    starts: Array
    stops: Array

    @classmethod
    def of(cls, starts: Array, stops: Array) -> Spans:
        """One piece a row."""
        return cls(starts[:, None], stops[:, None])


@dataclass(frozen=True, eq=False)
class CutPlan:
    """How examples of one or more texts become rows.

    Attributes:
        source: For each output row, its example. Ascending, and every example is there.
        spans: For each text, what the rows keep of it.
        kept: For each example, how many of its tokens are in some row.
    """

    source: Array
    spans: tuple[Spans, ...]
    kept: Array


def plan_cuts(
    lengths: Sequence[Array],
    budget: int | None,
    truncation: Truncation,
    windows: Windows | None = None,
    *,
    ties_to_first: bool = False,
) -> CutPlan:
    """Fit single texts or pairs into `budget` tokens.

    Args:
        lengths: The token counts of the first texts and, for pairs, of the second.
        budget: `max_length` less the special tokens, or None for no limit.
        ties_to_first: Who gets the odd token when both texts of a pair are cut: the first text, as in the Python
            tokenizers, or the longer one, as in the Rust ones.

    Raises:
        RowError: For the examples that this policy cannot fit.
    """
    if windows and len(lengths) == 2 and truncation.strategy == "longest_first":
        raise HfpadError(
            "Windows on a pair must know which text to slide over. "
            "Use Truncation('only_second') or Truncation('only_first'), or Policy.for_qa()."
        )
    room = list(lengths) if budget is None else _share(lengths, budget, truncation, windows, ties_to_first)
    if windows is None:
        spans = tuple(cut(length, kept, truncation.side) for length, kept in zip(lengths, room, strict=True))
        return CutPlan(np.arange(len(lengths[0])), spans, np.sum(room, axis=0))

    sliding = len(lengths) - 1 if truncation.strategy == "only_second" else 0
    source, slid = _slide(lengths[sliding], room[sliding], windows.stride, truncation.side)
    whole = [Spans.of(np.zeros_like(source), length[source]) for length in lengths]
    return CutPlan(source, (*whole[:sliding], slid, *whole[sliding + 1 :]), np.sum(lengths, axis=0))


def plan_word_windows(begins_word: Ragged, room: int, stride: int) -> CutPlan:
    """Windows that break only between words, and overlap by as many whole words as `stride` allows.

    Args:
        begins_word: For each token, whether it is a word's first. No word is longer than `room`.
    """
    windows = []
    for row, length in enumerate(begins_word.lengths.tolist()):
        start = 0
        edges = np.append(np.flatnonzero(begins_word[row]), length).tolist() if length > room else []
        while length - start > room:
            beyond = bisect_right(edges, start + room)
            windows.append((row, start, edges[beyond - 1]))
            # The next window must reach the word that did not fit in this one.
            start = edges[bisect_left(edges, max(edges[beyond - 1] - stride, edges[beyond] - room))]
        windows.append((row, start, length))
    source, starts, stops = np.array(windows, np.int64).reshape(-1, 3).T
    _check_counts(np.bincount(source))
    return CutPlan(source, (Spans.of(starts, stops),), begins_word.lengths)


def plan_short_windows(lengths: Array, budget: int, room: int, stride: int) -> CutPlan:
    """A text that fits in `budget` tokens stays whole, and a longer one gets windows of only `room`."""
    source, spans = _slide(lengths, np.where(lengths <= budget, lengths, room), stride, "right")
    return CutPlan(source, (spans,), lengths)


def best_window_bounds(source: Array, spans: Spans) -> tuple[Array, Array]:
    """Share a text out among its windows: each token goes to the one where it has the most context.

        window 0   a a a a . .
        window 1       . . b b b b      they meet in the middle of their overlap

    Returns where each window's share starts and stops. The first reaches back to -inf, and the last on to inf.
    """
    starts, stops = np.full(len(source), -np.inf), np.full(len(source), np.inf)
    before = np.flatnonzero(source[1:] == source[:-1])
    stops[before] = starts[before + 1] = (spans.stops[before, 0] + spans.starts[before + 1, 0] + 1) // 2
    return starts, stops


def _share(
    lengths: Sequence[Array], budget: int, truncation: Truncation, windows: Windows | None, ties_to_first: bool
) -> list[Array]:
    """How many tokens of each text go in a row."""
    total = np.sum(lengths, axis=0)
    over = total > budget
    if not over.any():
        return list(lengths)
    strategy = truncation.strategy
    if strategy == "error" or (strategy == "only_second" and len(lengths) == 1):
        rows = np.flatnonzero(over)
        reason = "forbids cutting" if strategy == "error" else "has no second text to cut"
        raise RowError(
            rows,
            f"has {total[rows[0]]:,} tokens where max_length leaves room for {budget:,}, and Truncation({strategy!r}) "
            f"{reason}. Raise max_length, or use Truncation('longest_first') or windows.",
        )
    if len(lengths) == 1:
        return [np.minimum(total, budget)]

    first, second = lengths
    if strategy == "longest_first":
        half = budget // 2 + budget % 2 * (ties_to_first | (first > second))
        kept = np.minimum(first, np.maximum(half, budget - second))
        return [kept, np.minimum(second, budget - kept)]

    whole, shortened = (second, first) if strategy == "only_first" else (first, second)
    needed = windows.stride + 1 if windows else 1
    if (rows := np.flatnonzero(over & (budget - whole < needed))).size:
        which, length = "second" if strategy == "only_first" else "first", whole[rows[0]]
        need, fix = (f"windows with stride={needed - 1} need {needed}", "lower the stride, ") if windows else ("", "")
        raise RowError(
            rows,
            f"has a {which} text of {length:,} tokens, which leaves room for {max(budget - length, 0)} of the other"
            f"{need and ', and '}{need}. Raise max_length, {fix}or shorten the {which} text.",
        )
    kept = np.minimum(shortened, budget - whole)
    return [kept, second] if strategy == "only_first" else [first, kept]


def cut(lengths: Array, kept: Array, side: str) -> Spans:
    """Keep so many tokens of each text, cutting on a side."""
    zero = np.zeros_like(lengths)
    if side == "right":
        return Spans.of(zero, kept)
    if side == "left":
        return Spans.of(lengths - kept, lengths)
    tail = kept // 2
    return Spans(np.stack([zero, lengths - tail], 1), np.stack([kept - tail, lengths], 1))


def _slide(lengths: Array, room: Array, stride: int, side: str) -> tuple[Array, Spans]:
    """Full windows from one end, and what is left in the last. Cutting left starts from the end of the text."""
    step = np.maximum(room - stride, 1)
    counts = 1 + -(-(lengths - room) // step)
    _check_counts(counts)
    source = np.repeat(np.arange(len(lengths)), counts)
    starts = ranges(np.zeros_like(counts), counts) * step[source]
    stops = np.minimum(starts + room[source], lengths[source])
    if side == "left":
        starts, stops = lengths[source] - stops, lengths[source] - starts
    return source, Spans.of(starts, stops)


def _check_counts(windows: Array) -> None:
    """Refuse the texts that make too many windows, before any is filled."""
    limit = limit_in_force("windows_per_text")
    if (rows := np.flatnonzero(windows > limit)).size:
        raise RowError(
            rows,
            f"would make {windows[rows[0]]:,} windows, over the limit of {limit:,} for one text. "
            "Lower the stride, raise max_length, or raise hfpad.limits.windows_per_text.",
        )
