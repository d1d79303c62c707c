"""Fitting a conversation into a limit by whole turns. The system turn always stays."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from hfpad.arrays.ragged import offsets_of
from hfpad.chat.messages import exchange_starts
from hfpad.chat.rendering import Conversation
from hfpad.chat.tokenizing import ChatRow
from hfpad.errors import HfpadError

Encode = Callable[[Conversation], Sequence[ChatRow]]


def width(rows: Sequence[ChatRow]) -> int:
    return max(map(len, rows), default=0)


def truncated(chat: Conversation, rows: Sequence[ChatRow], encode: Encode, limit: int, side: str) -> Sequence[ChatRow]:
    """The rows of the longest valid part of a conversation that fits.

    Cutting right ends it at an earlier reply. Cutting left starts it at a later exchange, and cutting the middle does
    that but keeps the first exchange too. If cutting right would leave no trained reply, it is cut on the left.
    """
    roles = [message["role"] for message in chat.messages]
    if side == "right" and chat.trained:
        if kept := [cut for row in rows if (cut := row.within(limit)) is not None]:
            return kept
        if "assistant" in roles and chat.trained[roles.index("assistant")]:
            raise _too_long(
                min((stop + len(end) for row in rows for stop, end in row.cuts), default=width(rows)), limit
            )
        side = "left"

    if side == "right":
        gaps = [(number + 1, len(roles)) for number, role in enumerate(roles[:-1]) if role == "assistant"]
    else:
        last = max((number for number, is_trained in enumerate(chat.trained) if is_trained), default=len(roles))
        opening, *starts = (start for n, start in enumerate(exchange_starts(chat.messages)) if not n or start <= last)
        gaps = [(opening, start) for start in reversed(starts)]
        if side == "middle":
            gaps = gaps[:1] + [(starts[0], start) for start in reversed(starts[1:])]

    tried: dict[tuple[int, int], Sequence[ChatRow]] = {}

    def is_over(gap: tuple[int, int]) -> bool:
        tried[gap] = encode(chat.take([*range(gap[0]), *range(gap[1], len(roles))]))
        return width(tried[gap]) > limit

    fitting = bisect_left(gaps, True, key=is_over)  # The gaps go from the widest to the narrowest.
    if not fitting or not tried[gaps[fitting - 1]]:
        raise _too_long(width(tried[gaps[min(fitting, len(gaps) - 1)]] if gaps else rows), limit)
    return tried[gaps[fitting - 1]]


def windows(
    chat: Conversation, encode: Encode, measure: Callable[[Sequence[Conversation]], list[int]], limit: int, stride: int
) -> tuple[list[ChatRow], int]:
    """Rows of whole exchanges in which each trained message is a target once, and the tokens that are in none.

    A window begins with as many exchanges of the one before as fit in `stride` tokens, as context.

    Args:
        measure: The length of each of some conversations. Windows are planned from these, and then checked.
    """
    edges = [*exchange_starts(chat.messages), len(chat.messages)]
    count = len(edges) - 1

    def window(low: int, high: int, done: int = 0) -> Conversation:
        """The system turn and some exchanges. Of those, what an earlier window has trained is only context."""
        numbers = [*range(edges[0]), *range(edges[low], edges[high])]
        part = chat.take(numbers)
        if not chat.trained or not done:
            return part
        return replace(part, trained=[chat.trained[number] and number >= edges[done] for number in numbers])

    *alone, pair = measure([*(window(n, n + 1) for n in range(count)), window(0, min(2, count))])
    fixed = max(alone[0] + alone[1] - pair, 0) if count > 1 else 0  # the system turn, BOS and the like
    ends = offsets_of(np.maximum(np.array(alone) - fixed, 0)).tolist()
    wanted = [n for n, (a, b) in enumerate(pairwise(edges)) if not chat.trained or any(chat.trained[a:b])]

    rows: list[ChatRow] = []
    done = dropped = 0  # The exchanges before `done` have been trained, or had nothing to train.
    for first in wanted:
        if first < done:
            continue
        # The window is the exchanges from `low` up to `high`, and must hold the `first` that is still wanted.
        within_stride = bisect_left(ends, ends[done] - stride)
        within_limit = bisect_left(ends, ends[first + 1] + fixed - limit)
        low = min(max(within_stride, within_limit), first)
        high = max(bisect_left(ends, ends[low] + limit - fixed + 1) - 1, first + 1)
        while width(made := encode(window(low, high, done))) > limit:
            if (low, high) == (first, first + 1):
                raise _too_long(width(made), limit)
            low, high = (low, high - 1) if high > first + 1 else (low + 1, high)
        rows += made
        dropped += max(ends[low] - ends[done], 0)
        done = high
    return rows, dropped + ends[-1] - ends[done]


def _too_long(needed: int, limit: int) -> HfpadError:
    return HfpadError(
        f"needs {needed:,} tokens for a single exchange, which is never cut. Raise max_length (now {limit})."
    )
