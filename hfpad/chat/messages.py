"""Reading conversations in the shapes that people store them in, into transformers' form."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from hfpad.chat.marks import MARK_KEYS, REASONING_PARTS
from hfpad.chat.parts import (
    CALL_TYPES,
    REASONING_KEYS,
    TOOL_ROLES,
    Message,
    has_parts,
    is_media_name,
    is_media_part,
    is_text_part,
    joined_text,
    present,
    read_part,
)
from hfpad.errors import HfpadError, cite, suggest

REPLY_KEYS = (*REASONING_KEYS, "tool_plan", "refusal", "function_calls")
"""Where a reply may have text, besides its content."""

ROLES = ("system", "developer", "user", "assistant", *TOOL_ROLES)
_CALL_ROLES = ("function_call", "function-call", "tool_call")
_OTHER_ROLES = {
    "human": "user",
    **dict.fromkeys(["gpt", "model", "bot", *_CALL_ROLES], "assistant"),
    **dict.fromkeys(["observation", "observations", "function", "function_response", "function-response"], "tool"),
    "tool_response": "tool",
}


def is_conversation(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) > 0 and all(isinstance(item, Mapping) for item in value)


def read_messages(value: Any) -> list[Message]:
    """A conversation from OpenAI's form, old or new, or from ShareGPT's `from` and `value`. It may be JSON text."""
    if not is_conversation(messages := from_json(value)):
        raise HfpadError(f"is {cite(value)}, not a list of messages such as {{'role': 'user', 'content': 'Hi'}}.")
    return [
        _read_message(number, message) for number, item in enumerate(messages) for message in _unfolded(present(item))
    ]


def read_turns(value: Any, role: str) -> list[Message]:
    """Messages, from a list of them, from one, or from text that `role` says."""
    if type(value) is int:  # as in {"instruction": "2 + 2?", "output": 4}
        value = str(value)
    if isinstance(value, str):
        if not value.strip():
            raise HfpadError("is empty.")
        return [{"role": role, "content": value}]
    return read_messages([value] if isinstance(value, Mapping) else value)


def read_history(value: Any) -> list[Message]:
    """Earlier exchanges, from pairs of a question and its reply, or from messages."""
    pairs = from_json(value)
    if not pairs or is_conversation(pairs):
        return read_messages(pairs) if pairs else []
    if not isinstance(pairs, list | tuple) or not all(map(_is_pair, pairs)):
        raise HfpadError(
            f"is {cite(value)}, not a list of pairs such as [['Which city?', 'Porto.']]. "
            "If it is no part of the conversation, remove the column."
        )
    return read_messages([{"user": question, "assistant": answer} for question, answer in pairs])


def _is_pair(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2 and all(isinstance(text, str) for text in value)


def _unfolded(item: Message) -> list[Message]:
    """The messages that one item of a conversation stands for, each with `role` and `content` under those names.

    It may be a whole exchange, `{"human": ..., "assistant": ...}`, or have the results of tools among its parts.
    """
    for key, other in (("role", "from"), ("content", "value")):
        if key not in item and other in item:
            item[key] = item.pop(other)
    if "role" not in item:
        asker, replier = (
            next((key for key in item if _OTHER_ROLES.get(key, key) == role), None) for role in ("user", "assistant")
        )
        if {"input", "output"} <= item.keys() and not (asker or replier):  # XTuner's and Capybara's
            system = [{"role": "system", "content": text} for text in [item.pop("system", "")] if text]
            return system + _unfolded({"user": item.pop("input"), "assistant": item.pop("output"), **item})
        if asker and replier:
            return [
                {"role": asker, "content": item.pop(asker)},
                {"role": replier, "content": item.pop(replier), **item},
            ]
    elif item["role"] == "user" and has_parts(item):
        results = [present(part) for part in item["content"] if part.get("type") == "tool_result"]
        if results:
            rest = [part for part in item["content"] if part.get("type") != "tool_result"]
            keys = {key: value for key, value in item.items() if key not in ("role", "content")}
            return [{**keys, **_result(part)} for part in results] + [{**item, "content": rest}] * bool(rest)
    return [item]


def _result(part: Message) -> Message:
    """Anthropic's `tool_result` part as a message."""
    keys = {"tool_call_id" if key == "tool_use_id" else key: value for key, value in part.items() if value is not False}
    del keys["type"]
    return {"content": "", **keys, "role": "tool"}


def _read_message(number: int, message: Message) -> Message:
    given = message.get("role")
    message["role"] = role = _OTHER_ROLES.get(given, given) if isinstance(given, str) else given
    if not isinstance(role, str):
        raise unknown_role(number, role)

    if role in TOOL_ROLES and isinstance(result := message.get("content"), Mapping):
        message |= _as_media_result(present(result))
    calls = [message.pop(key, None) for key in ("tool_calls", "function_call")]
    if given in _CALL_ROLES and not any(calls):
        calls = [joined_text(message.pop("content", None))]
    if has_parts(message):
        calls.insert(0, _read_parts(number, message))
    elif not isinstance(content := message.get("content", ""), str) and role not in TOOL_ROLES:
        raise HfpadError(f"has the content {cite(content)} in message {number}. Give a string or a list of parts.")
    if made := [_read_call(number, call) for listed in calls for call in _listed(from_json(listed))]:
        message["tool_calls"] = made
    if not message.keys() & {"content", "tool_calls", *REPLY_KEYS} and not any(map(is_media_name, message)):
        raise HfpadError(f"has no content in message {number}.")

    if role == "assistant":
        _read_reasoning(number, message)
    return message


def _as_media_result(result: Message) -> Message:
    """The keys of a tool's message whose result is one image or clip, or MCP's record of parts with some. Else none."""
    if is_media_name(result.get("type")):  # A record that only tells of an image, with its title or size, is data.
        is_pointer = len(result) == 2 and any(key in ("path", "url") or is_media_name(key) for key in result)
        is_item = is_pointer or not result.keys().isdisjoint(("data", "base64"))
        return {"content": [result]} if is_item else {}
    has_media = has_parts({**result, "role": "tool"}) and any(map(is_media_part, result["content"]))
    return {key: value for key, value in result.items() if key != "role" and value is not False} if has_media else {}


def _read_reasoning(number: int, message: Message) -> None:
    """Put a reply's reasoning, as text, under each key where a template may look for it."""
    for key in filter(message.get, REASONING_KEYS):
        if has_parts({**message, "content": message[key]}):
            parts = [*map(read_part, message[key])]
            if all(map(is_text_part, parts)):
                message[key] = _joined_reasoning(message, parts, "")
        if not isinstance(message[key], str):
            raise _bad_reasoning(number, message[key])
    if reasoning := next(filter(None, map(message.get, REASONING_KEYS)), None):
        message.update({key: message.get(key) or reasoning for key in REASONING_KEYS})
        message.setdefault(REASONING_PARTS, [{"text": reasoning}])


def _joined_reasoning(message: Message, parts: list[Message], separator: str) -> str:
    """The text of some parts. The message keeps them for their marks, and takes their other keys, to be counted."""
    message[REASONING_PARTS] = parts
    for part in parts:
        message.update({key: value for key, value in part.items() if key not in ("type", "text", *MARK_KEYS, *message)})
    return separator.join(part["text"] for part in parts if part["text"])


def _bad_reasoning(number: int, value: Any) -> HfpadError:
    return HfpadError(f"has the reasoning {cite(value)} in message {number}. Give a string.")


def unknown_role(number: int, role: Any) -> HfpadError:
    return HfpadError(f"has the unknown role {cite(role)} in message {number}. {suggest(role, ROLES)}")


def _read_parts(number: int, message: Message) -> list[Any]:
    """Put the content's parts in their usual form, and move reasoning to the message's own key. Returns the calls."""
    parts, thoughts, calls = [], [], []
    for part in map(read_part, message["content"]):
        if part["type"] == "reasoning" and isinstance(part.get("text"), str):
            thoughts.append(part)
        elif part["type"] in CALL_TYPES and message["role"] == "assistant":
            calls.append(
                {"function": from_json(part.pop("value")), **part, "type": "function"} if "value" in part else part
            )
        else:
            parts.append(part)
    message["content"] = parts or ""
    if thoughts:
        if not isinstance(own := joined_text(message.get("reasoning_content", "")), str):
            raise _bad_reasoning(number, own)
        message["reasoning_content"] = _joined_reasoning(message, [{"text": own}, *thoughts], "\n")
    return calls


def _read_call(number: int, call: Any) -> Message:
    """A call as `{"type": "function", "function": {"name": ..., "arguments": ...}}`, with its arguments parsed."""
    call = present(call) if isinstance(call, Mapping) else {"function": call}
    if "function" not in call:
        call.pop("type", None)
        call = {"function": call, **{key: call.pop(key) for key in ("id", *MARK_KEYS) if key in call}}
    function = call["function"]
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise HfpadError(
            f"has the tool call {cite(function)} in message {number}. Write {{'name': ..., 'arguments': {{...}}}}."
        )
    function = present(function)
    key = next((key for key in ("arguments", "parameters", "args", "input") if key in function), "arguments")
    arguments = from_json(function.get(key)) or {}
    function = {name: value for name, value in function.items() if name == "arguments" or name != key}
    return {"type": "function", **call, "function": {**function, "arguments": arguments}}


def read_tools(value: Any) -> list[Any] | None:
    """Tool schemas, from a list or from its JSON."""
    tools = from_json(value)
    if isinstance(tools, list | tuple):
        tools = [from_json(tool) for tool in tools]
        if all(isinstance(tool, Mapping) for tool in tools):
            return tools or None
    if tools:
        raise HfpadError(f"is {cite(value)}, not a list of tool schemas.")
    return None


def as_tool(schema: Mapping[str, Any]) -> Mapping[str, Any]:
    """A function's bare schema, as OpenAI's older `functions` has it, in the form of a tool."""
    if "name" not in schema or "function" in schema or schema.get("type", "function") != "function":
        return schema
    function = {"parameters" if key == "input_schema" else key: item for key, item in schema.items() if key != "type"}
    return {"type": "function", "function": function}


def read_options(value: Any) -> dict[str, Any] | None:
    """Variables for a template, from a dict or from its JSON."""
    options = from_json(value)
    if options and not isinstance(options, Mapping):
        raise HfpadError(f"is {cite(value)}, not a dict such as {{'enable_thinking': False}}.")
    return present(options) if options else None


def from_json(value: Any) -> Any:
    """The data that a string spells, if it is JSON. Anything else stays as it is."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value] if value else []
