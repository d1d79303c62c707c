"""Fitting a conversation into a limit by whole turns. The system turn stays, and in a tool loop so does the task."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from hfpad.arrays.ragged import offsets_of
from hfpad.chat.parts import has_parts, item_in, items_of
from hfpad.chat.rendering import Conversation
from hfpad.chat.tokenizing import ChatRow
from hfpad.chat.turns import exchange_starts, steps
from hfpad.errors import HfpadError

Encode = Callable[[Conversation], Sequence[ChatRow]]
Measure = Callable[[Sequence[Conversation]], list[int]]
"""The length of each of some conversations, rendered whole."""


def width(rows: Sequence[ChatRow]) -> int:
    return max(map(len, rows), default=0)


def truncated(chat: Conversation, rows: Sequence[ChatRow], encode: Encode, limit: int, side: str) -> Sequence[ChatRow]:
    """The rows of the longest valid part of a conversation that fits.

    Cutting right ends it at an earlier reply. Cutting left starts it at a later exchange, and cutting the middle does
    that but keeps the first exchange too. It is cut on the left if cutting right would leave no trained reply, and if
    it is not for training: its last turn is then the one to answer or to rate.
    If the last exchange is too long by itself, its oldest tool steps go.
    """
    roles = [message["role"] for message in chat.messages]
    if side == "right" and chat.trained:
        if kept := [cut for row in rows if (cut := row.within(limit)) is not None]:
            return kept
        if "assistant" in roles and chat.trained[roles.index("assistant")]:
            raise _too_long(
                min((stop + len(end) for row in rows for stop, end in row.cuts), default=width(rows)), limit
            )

    last = chat.last_trained
    opening, *starts = (start for n, start in enumerate(exchange_starts(chat.messages)) if not n or start <= last)
    gaps = [(opening, start) for start in reversed(starts)]
    if side == "middle":
        gaps = gaps[:1] + [(starts[0], start) for start in reversed(starts[1:])]
    tried: dict[tuple[int, int], Sequence[ChatRow]] = {}
    loop = steps(chat.messages, [opening, *starts][-1], min(last + 1, len(roles)))

    def is_over(gap: tuple[int, int]) -> bool:
        needed = loop.get(gap[1], [])
        part = chat.take([*range(gap[0]), *needed, *range(gap[1], len(roles))])
        if needed and part.trained:  # The call is only context: the result that led to it is gone.
            call = gap[0] + len(needed) - 1
            part = replace(part, trained=[*part.trained[:call], 0, *part.trained[call + 1 :]])
        tried[gap] = encode(part)
        return width(tried[gap]) > limit

    fitting = bisect_left(gaps, True, key=is_over)  # The gaps go from the widest to the narrowest.
    if not fitting and len(loop) > 1:
        gaps = [(opening, start) for start in reversed([*loop][1:])]
        fitting = bisect_left(gaps, True, key=is_over)
    if not fitting or not tried[gaps[fitting - 1]]:
        raise _too_long(width(tried[gaps[min(fitting, len(gaps) - 1)]] if gaps else rows), limit)
    return tried[gaps[fitting - 1]]


def windows(chat: Conversation, encode: Encode, measure: Measure, limit: int, stride: int) -> tuple[list[ChatRow], int]:
    """Rows of whole units in which each trained message is a target once, and the tokens that are in none.

    A unit is an exchange, or a tool step of one that is too long. A window begins with as many units of the one before
    as fit in `stride` tokens, as context. Windows are planned from the units' lengths, and then checked.
    """
    units = [*_units(chat, encode, measure, limit)]
    if any(items_of(chat.messages)):
        units = [_with_room_for_media(unit, chat, measure) for unit in units]
    starts, needs, leads, sizes = zip(*units, strict=True)
    edges, ends = [*starts, len(chat.messages)], offsets_of(np.maximum(sizes, 0)).tolist()

    def window(low: int, high: int, done: int) -> Conversation:
        """Some units after what the first needs. What an earlier window has trained is only context."""
        numbers = [*needs[low], *range(edges[low], edges[high])]
        part = _with_earlier_media(chat, numbers)
        if not chat.trained or not done:
            return part
        return replace(part, trained=[chat.trained[number] * (number >= edges[done]) for number in numbers])

    wanted = [n for n, (a, b) in enumerate(pairwise(edges)) if not chat.trained or any(chat.trained[a:b])]
    rows: list[ChatRow] = []
    done = dropped = 0  # The units before `done` have been trained, or had nothing to train.
    for first in wanted:
        if first < done:
            continue
        # The window is the units from `low` up to `high`, and must hold the `first` that is still wanted.
        within_stride = bisect_left(ends, ends[done] - stride)
        within_limit = bisect_left(ends, ends[first + 1] + leads[first] - limit)
        low = min(max(within_stride, within_limit), first)
        high = max(bisect_left(ends, ends[low] + limit - leads[low] + 1) - 1, first + 1)
        while width(made := encode(window(low, high, done))) > limit:
            if (low, high) == (first, first + 1):
                raise _too_long(width(made), limit)
            low, high = (low, high - 1) if high > first + 1 else (low + 1, high)
        rows += made
        dropped += max(ends[low] - ends[done], 0)
        done = high
    return rows, dropped + ends[-1] - ends[done]


class _Unit(NamedTuple):
    """An exchange or a tool step.

    Attributes:
        needs: The messages that come before it in a window that it opens.
        lead, size: The tokens that those take, with BOS and the like, and the tokens that it adds.
    """

    start: int
    needs: list[int]
    lead: int
    size: int


def _units(chat: Conversation, encode: Encode, measure: Measure, limit: int) -> Iterator[_Unit]:
    edges = [*exchange_starts(chat.messages), len(chat.messages)]
    system = [*range(edges[0])]
    exchanges = [chat.take([*system, *range(*span)]) for span in pairwise(edges)]
    *alone, pair = measure([*exchanges, chat.take(range(edges[:3][-1]))])
    fixed = max(alone[0] + alone[1] - pair, 0) if len(alone) > 1 else 0
    for (start, stop), exchange, length in zip(pairwise(edges), exchanges, alone, strict=True):
        loop = steps(chat.messages, start, stop)
        if not loop or (length <= limit and width(encode(exchange)) <= limit):
            yield _Unit(start, system, fixed, length - fixed)
            continue
        needs = [system, *([*system, *needed] for needed in loop.values())]
        spans = [*map(range, [start, *loop], [*loop, stop])]
        leads = [fixed, *measure([*map(chat.take, needs[1:])])]
        lengths = measure([chat.take([*needed, *span]) for needed, span in zip(needs, spans, strict=True)])
        for span, needed, lead, with_lead in zip(spans, needs, leads, lengths, strict=True):
            yield _Unit(span.start, needed, lead, with_lead - lead)


def _with_earlier_media(chat: Conversation, numbers: Sequence[int]) -> Conversation:
    """Some messages. If their first user's turn has no image or clip, it gets those that the user showed last.

    <image> Q1 A1 | Q2 A2 Q3 A3   ->   <image> Q2 A2 Q3 A3
    """
    part = chat.take(numbers)
    place = next((place for place, message in enumerate(part.messages) if message["role"] == "user"), None)
    if place is None or any(items_of([first := part.messages[place]])):
        return part
    earlier = (each for each in reversed(chat.messages[: numbers[place]]) if each["role"] == "user")
    if (shown := next((each for each in earlier if any(items_of([each]))), None)) is None:
        return part
    own = first["content"] if has_parts(first) else [{"type": "text", "text": first["content"]}]
    opening = {**first, "content": [*filter(item_in, shown["content"]), *own]}
    return replace(part, messages=[*part.messages[:place], opening, *part.messages[place + 1 :]])


def _with_room_for_media(unit: _Unit, chat: Conversation, measure: Measure) -> _Unit:
    """A unit whose lead also counts the earlier media that it would bring to a window."""
    numbers = [*unit.needs, unit.start]
    with_media, without = measure([_with_earlier_media(chat, numbers), chat.take(numbers)])
    return unit._replace(lead=unit.lead + with_media - without)


def _too_long(needed: int, limit: int) -> HfpadError:
    return HfpadError(
        f"needs {needed:,} tokens for a single exchange or tool step, which is never cut. "
        f"Raise max_length (now {limit})."
    )
