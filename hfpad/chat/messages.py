"""Reading a conversation, and shortening it by whole turns."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from hfpad.encoding.texts import is_text
from hfpad.errors import HfpadError, show, suggest

Message = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "function_response": "tool"}


def read_messages(value: Any) -> list[Message]:
    """A conversation in transformers' form, from that or from ShareGPT's `from` and `value`."""
    if not isinstance(value, list | tuple) or not value or not all(isinstance(item, Mapping) for item in value):
        raise HfpadError(f"is {show(value)}, not a list of messages such as {{'role': 'user', 'content': 'Hi'}}.")
    return [_read_message(number, without_nulls(item)) for number, item in enumerate(value)]


def _read_message(number: int, message: Message) -> Message:
    if "role" not in message and "from" in message:
        message["role"] = message.pop("from")
        if "value" in message:
            message["content"] = message.pop("value")
    role = message.get("role")
    role = _SHAREGPT_ROLES.get(role, role) if isinstance(role, str) else role
    if role not in _ROLES:
        raise HfpadError(f"has the unknown role {show(role)} in message {number}. {suggest(role, _ROLES)}")
    if not message.get("tool_calls"):
        message.pop("tool_calls", None)
    if "content" not in message and "tool_calls" not in message:
        raise HfpadError(f"has no content in message {number}.")
    if not is_text(json.dumps(message, ensure_ascii=False, default=str)):
        raise HfpadError(f"has a lone surrogate in message {number}, which is not valid Unicode.")
    return {"content": "", **message, "role": role}


def read_tools(value: Any) -> list[Any] | None:
    """Tool schemas, from a list or from its JSON."""
    try:
        tools = json.loads(value) if isinstance(value, str) and value else value
    except ValueError:
        tools = value
    if tools and not isinstance(tools, list | tuple):
        raise HfpadError(f"is {show(value)}, not a list of tool schemas.")
    return without_nulls(tools) if tools else None


def without_nulls(value: Any) -> Any:
    """Arrow gives each dict of a column the keys of all the others, as None, and templates would print them."""
    if isinstance(value, Mapping):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list | tuple) else value


def shortenings(messages: Sequence[Message], side: str, *, is_prompt: bool) -> list[tuple[int, int]]:
    """Ways to leave out whole turns that keep a conversation valid, shortest first, as the range to leave out.

    The system turn always stays. Cutting right ends it at an earlier reply. Cutting left starts it at a later user
    turn, and cutting the middle does that but keeps the first exchange too.
    """
    roles = [message["role"] for message in messages]
    if side == "right":
        return [(number + 1, len(roles)) for number, role in enumerate(roles[:-1]) if role == "assistant"]
    opening = next((number for number, role in enumerate(roles) if role not in ("system", "developer")), 0)
    last = len(roles) if is_prompt else max((n for n, role in enumerate(roles) if role == "assistant"), default=0)
    starts = [n for n in range(opening + 1, last) if roles[n] == "user" and roles[n - 1] != "user"]
    gaps = [(opening, start) for start in reversed(starts)]
    return gaps[:1] + [(starts[0], start) for start in reversed(starts[1:])] if side == "middle" else gaps
