"""How messages group into turns, exchanges and the steps of a tool loop."""

from __future__ import annotations

from collections.abc import Sequence

from hfpad.chat.messages import REPLY_KEYS
from hfpad.chat.parts import TOOL_ROLES, Message, holds_something


def turns(messages: Sequence[Message]) -> list[range]:
    """The messages of each turn. One that only calls tools goes on with the reply before it."""

    def goes_on(before: Message, message: Message) -> bool:
        is_call = before["role"] == message["role"] == "assistant" and "tool_calls" in message
        return is_call and not holds_something([message.get(key) for key in ("content", *REPLY_KEYS)])

    starts = [n for n, message in enumerate(messages) if not n or not goes_on(messages[n - 1], message)]
    return [*map(range, starts, [*starts[1:], len(messages)])]


def as_one(turn: Sequence[Message]) -> Message:
    """The messages of a turn as one, with all their calls."""
    if len(turn) == 1:
        return turn[0]
    keys = {key: value for message in reversed(turn) for key, value in message.items()}
    return {**keys, "tool_calls": [call for message in turn for call in message.get("tool_calls", ())]}


def with_calls_joined(messages: Sequence[Message]) -> list[Message]:
    return [as_one(messages[turn.start : turn.stop]) for turn in turns(messages)]


def in_order_of_calls(messages: Sequence[Message]) -> list[int]:
    """The messages' numbers, with the results of parallel calls in the order of those calls, going by their ids."""
    order = list(range(len(messages)))
    for number, message in enumerate(messages):
        if len(ids := [call.get("id") for call in message.get("tool_calls", ())]) > 1:
            first, stop = number + 1, number + 1 + len(ids)
            answered = [result.get("tool_call_id") for result in messages[first:stop]]
            if all(isinstance(each, str) and ids.count(each) == answered.count(each) == 1 for each in ids):
                order[first:stop] = [first + answered.index(each) for each in ids]
    return order


def exchange_starts(messages: Sequence[Message]) -> list[int]:
    """Where each exchange begins: a user's turn, with all that follows up to the next. The system turn is in none."""
    roles = [message["role"] for message in messages]
    first = next((number for number, role in enumerate(roles) if role not in ("system", "developer")), 0)
    return [first, *(n for n in range(first + 1, len(roles)) if roles[n] == "user" and roles[n - 1] != "user")]


def steps(messages: Sequence[Message], start: int, stop: int) -> dict[int, list[int]]:
    """Where each later step of one exchange begins, and the earlier messages of the exchange that it needs.

    A step is the results of some calls, with the reply to them. It needs the user's task, and those calls:

        0 user   1 call | 2 result   3 call | 4 result   5 answer    ->    {2: [0, 1], 4: [0, 3]}
    """
    replies = [number for number in range(start, stop) if messages[number]["role"] == "assistant"]
    return {
        number + 1: [*range(start, replies[0]), number]
        for number in replies
        if number + 1 < stop and _is_result(messages[number], messages[number + 1])
    }


def _is_result(reply: Message, following: Message) -> bool:
    """Some templates have a role of their own for results."""
    return following["role"] in TOOL_ROLES or ("tool_calls" in reply and following["role"] != "assistant")
