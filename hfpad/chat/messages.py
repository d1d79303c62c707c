"""Reading conversations in the shapes that people store them in, into transformers' form."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from hfpad.errors import HfpadError, show, suggest

Message = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
"""Where templates look for a reply's reasoning."""
REPLY_KEYS = (*REASONING_KEYS, "tool_plan", "refusal", "function_calls")
"""Where a reply may have text, besides its content."""

_TOOL_ROLES = ("tool", "ipython")
ROLES = ("system", "developer", "user", "assistant", *_TOOL_ROLES)
_TEXT_TYPES = ("text", "input_text", "output_text")
_OTHER_ROLES = {
    "human": "user",
    **dict.fromkeys(["gpt", "model", "function_call", "tool_call"], "assistant"),
    **dict.fromkeys(["observation", "function", "function_response", "tool_response"], "tool"),
}


def is_conversation(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) > 0 and all(isinstance(item, Mapping) for item in value)


def read_messages(value: Any) -> list[Message]:
    """A conversation from OpenAI's form, old or new, or from ShareGPT's `from` and `value`. It may be JSON text."""
    if not is_conversation(messages := from_json(value)):
        raise HfpadError(f"is {show(value)}, not a list of messages such as {{'role': 'user', 'content': 'Hi'}}.")
    return [_read_message(number, _present(item)) for number, item in enumerate(messages)]


def read_turns(value: Any, role: str) -> list[Message]:
    """Messages, from a list of them, from one, or from text that `role` says."""
    if isinstance(value, str):
        if not value.strip():
            raise HfpadError("is empty.")
        return [{"role": role, "content": value}]
    return read_messages([value] if isinstance(value, Mapping) else value)


def _read_message(number: int, message: Message) -> Message:
    if "role" not in message and "from" in message:
        message["role"] = message.pop("from")
        if "value" in message:
            message["content"] = message.pop("value")
    given = message.get("role")
    message["role"] = role = _OTHER_ROLES.get(given, given) if isinstance(given, str) else given
    if not isinstance(role, str):
        raise unknown_role(number, role)

    calls = [message.pop(key, None) for key in ("tool_calls", "function_call")]
    if given in ("function_call", "tool_call") and not any(calls):
        calls = [message.pop("content", None)]
    if made := [_read_call(number, call) for listed in calls for call in _listed(from_json(listed))]:
        message["tool_calls"] = made
    if not message.keys() & {"content", "tool_calls", *REPLY_KEYS}:
        raise HfpadError(f"has no content in message {number}.")

    content = message.get("content", "")
    if has_parts(message):
        _read_parts(message)
    elif not isinstance(content, str) and role not in _TOOL_ROLES:
        raise HfpadError(f"has the content {show(content)} in message {number}. Give a string or a list of parts.")
    if reasoning := next((message[key] for key in REASONING_KEYS if message.get(key)), None):
        if not isinstance(reasoning, str):
            raise HfpadError(f"has the reasoning {show(reasoning)} in message {number}. Give a string.")
        message.update({key: message.get(key) or reasoning for key in REASONING_KEYS})
    return message


def unknown_role(number: int, role: Any) -> HfpadError:
    return HfpadError(f"has the unknown role {show(role)} in message {number}. {suggest(role, ROLES)}")


def _read_parts(message: Message) -> None:
    """Give text parts their usual form, and move parts of reasoning to the message's own key."""
    parts, thoughts = [], []
    for part in map(_present, message["content"]):
        kind = part.get("type", "text")
        if kind in REASONING_KEYS and isinstance(thought := part.get(kind, part.get("text")), str):
            thoughts.append(thought)
        else:
            parts.append({**part, "type": "text"} if kind in _TEXT_TYPES else part)
    message["content"] = parts or ""
    if thoughts:
        message["reasoning_content"] = "\n".join(filter(None, [message.get("reasoning_content"), *thoughts]))


def _read_call(number: int, call: Any) -> Message:
    """A call as `{"type": "function", "function": {"name": ..., "arguments": ...}}`, with its arguments parsed."""
    call = _present(call) if isinstance(call, Mapping) else {"function": call}
    if "function" not in call:
        call.pop("type", None)
        call = {"function": call, **({"id": call.pop("id")} if "id" in call else {})}
    function = call["function"]
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise HfpadError(
            f"has the tool call {show(function)} in message {number}. Write {{'name': ..., 'arguments': {{...}}}}."
        )
    function = _present(function)
    key = next((key for key in ("arguments", "parameters", "args", "input") if key in function), "arguments")
    arguments = from_json(function.get(key)) or {}
    function = {name: value for name, value in function.items() if name == "arguments" or name != key}
    return {"type": "function", **call, "function": {**function, "arguments": arguments}}


def read_choice(number: int, message: Message) -> bool | None:
    """Whether a message asks to be trained, by its `weight` or `train`. None if it has neither."""
    choices = {key: message[key] for key in ("weight", "train") if key in message}
    for key, value in choices.items():
        if value not in (0, 1):
            raise HfpadError(
                f"has {key}={show(value)} in message {number}. A message is trained or it is not: give 1 or 0."
            )
    return all(choices.values()) if choices else None


def read_tools(value: Any) -> list[Any] | None:
    """Tool schemas, from a list or from its JSON."""
    tools = from_json(value)
    if isinstance(tools, list | tuple):
        tools = [from_json(tool) for tool in tools]
        if all(isinstance(tool, Mapping) for tool in tools):
            return tools or None
    if tools:
        raise HfpadError(f"is {show(value)}, not a list of tool schemas.")
    return None


def read_options(value: Any) -> dict[str, Any] | None:
    """Variables for a template, from a dict or from its JSON."""
    options = from_json(value)
    if options and not isinstance(options, Mapping):
        raise HfpadError(f"is {show(value)}, not a dict such as {{'enable_thinking': False}}.")
    return _present(options) if options else None


def from_json(value: Any) -> Any:
    """The data that a string spells, if it is JSON. Anything else stays as it is."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def has_parts(message: Message) -> bool:
    """Whether the content is a list of parts. A tool's result may also be a list of records, with any keys."""
    content = message.get("content")
    if not isinstance(content, list | tuple) or not all(isinstance(part, Mapping) for part in content):
        return False
    if message["role"] not in _TOOL_ROLES:
        return all("type" in part or "text" in part for part in content)
    kinds = (*_TEXT_TYPES, "image", "image_url", "audio", "video")
    return len(content) > 0 and all(part.get("type") in kinds for part in content)


def is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)


def exchange_starts(messages: Sequence[Message]) -> list[int]:
    """Where each exchange begins: a user's turn, with all that follows up to the next. The system turn is in none."""
    roles = [message["role"] for message in messages]
    first = next((number for number, role in enumerate(roles) if role not in ("system", "developer")), 0)
    return [first, *(n for n in range(first + 1, len(roles)) if roles[n] == "user" and roles[n - 1] != "user")]


def _present(item: Mapping[str, Any]) -> Message:
    return {key: value for key, value in item.items() if value is not None}


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value] if value else []
