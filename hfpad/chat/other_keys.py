"""The keys of a message that mean nothing to hfpad. They reach the template, and are counted unless it uses them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from hfpad.chat.chat_template import ChatTemplate
from hfpad.chat.marks import MARK_KEYS
from hfpad.chat.messages import REPLY_KEYS
from hfpad.chat.parts import TOOL_ROLES, Message, has_parts, holds_something, is_text_part

_OF_A_MESSAGE = {"role", "content", "tool_calls", *MARK_KEYS}
_OF_A_RESULT = {"name", "tool_call_id"}  # They tie it to its call, and so does its place.
_OF_A_PART = {"type", "text", *MARK_KEYS}
_OF_A_CALL = {"type", "id", "index", "function", *MARK_KEYS}
_OF_A_FUNCTION = {"name", "arguments"}


def unwritten_keys(template: ChatTemplate, messages: Sequence[Message], tools: Any) -> Counter[str]:
    """For each such key that makes no difference to what the template writes, how many messages have it."""
    holders: dict[tuple[str, Any], list[int]] = {}
    for number, message in enumerate(messages):
        for key in {
            key for item, known in _items(message) for key in item.keys() - known if holds_something(item[key])
        }:
            holders.setdefault((message["role"], key), []).append(number)

    def matters(taken: Collection[tuple[str, Any]], count: int | None = None) -> bool:
        render, given = template.message_format.attempt, messages[:count]
        return render(given, tools) != render([_without(message, taken) for message in given], tools)

    does_any_matter = bool(holders) and matters(holders)
    left_out: Counter[str] = Counter()
    for (role, key), numbers in holders.items():
        is_written = does_any_matter and matters([(role, key)])
        # A template may write it only while its message is the last.
        if not is_written and not (template.render.uses(str(key)) and matters([(role, key)], numbers[0] + 1)):
            left_out[str(key)] += len(numbers)
    return left_out


def _items(message: Message) -> Iterator[tuple[Message, set[str]]]:
    """A message, its text parts and its calls, each with the keys that hfpad knows there."""
    role = message["role"]
    said = {key for key in REPLY_KEYS if role == "assistant" and isinstance(message.get(key), str)}
    yield message, _OF_A_MESSAGE | (_OF_A_RESULT if role in TOOL_ROLES else said)
    if has_parts(message):
        yield from ((part, _OF_A_PART) for part in message["content"] if is_text_part(part))
    for call in message.get("tool_calls", ()):
        yield from ((call, _OF_A_CALL), (call["function"], _OF_A_FUNCTION))


def _without(message: Message, taken: Collection[tuple[str, Any]]) -> Message:
    """A copy without the other keys that are taken from its role."""
    copy = dict(message)
    if has_parts(message):
        copy["content"] = [*map(dict, message["content"])]
    if "tool_calls" in message:
        copy["tool_calls"] = [{**call, "function": dict(call["function"])} for call in message["tool_calls"]]
    for item, known in _items(copy):
        for key in [key for key in item.keys() - known if (message["role"], key) in taken]:
            del item[key]
    return copy
