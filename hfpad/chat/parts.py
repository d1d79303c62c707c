"""Content that is a list of parts, as OpenAI, Anthropic, Axolotl and LLaMA-Factory write it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from hfpad.errors import HfpadError, cite

Message = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
"""Where templates look for a reply's reasoning. They are also the types of a part that holds it."""
TOOL_ROLES = ("tool", "ipython")
CALL_TYPES = ("tool_call", "tool_use", "function_call")
MEDIA = re.compile(r"(input_|output_)?(image|audio|video)s?(_(url|path|file|base64)s?)?", re.IGNORECASE)
"""Matches the name of a part's type, a key or a column that holds media."""

_TEXT_TYPES = ("text", "input_text", "output_text", "summary_text", "refusal")
_FILE_TYPES = ("file", "input_file")


def has_parts(message: Message) -> bool:
    """Whether the content is a list of parts. A tool's result may also be a list of records, with any keys."""
    content = message.get("content")
    if not isinstance(content, list | tuple) or not all(isinstance(part, Mapping) for part in content):
        return False
    if message["role"] not in TOOL_ROLES:
        return all("type" in part or "text" in part or any(map(is_media_name, part)) for part in content)
    return len(content) > 0 and all(part.get("type") in _TEXT_TYPES or _is_media(part) for part in content)


def is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)


def read_part(number: int, given: Mapping[str, Any]) -> Message:
    """A part with any text or reasoning under `text`, and with "text" as the type of all text. Media are refused."""
    part = {"type": "text", **present(given)}
    if _is_media(part):
        raise media_error(f"has the part {cite(present(given))} in message {number}")
    refuse_media_keys(number, part)
    kind = part["type"]
    if kind in (*_TEXT_TYPES, *REASONING_KEYS):
        key = next((key for key in (kind, "text", "value", "content") if key in part), "text")
        if isinstance(text := joined_text(part.get(key)), str):
            del part[key]
            return {**part, "type": "text" if kind in _TEXT_TYPES else "reasoning", "text": text}
    return part


def joined_text(value: Any) -> Any:
    """The text of a list of plain text parts. Anything else stays as it is."""
    if isinstance(value, list | tuple) and all(is_text_part(part) and len(present(part)) == 2 for part in value):
        return "".join(part["text"] for part in value)
    return value


def refuse_media_keys(number: int, item: Mapping[str, Any]) -> None:
    for key, value in item.items():
        if is_media_name(key) and holds_something(value):
            raise media_error(f"has {key}={cite(value)} in message {number}")


def media_error(problem: str) -> HfpadError:
    return HfpadError(
        f"{problem}, and a tokenizer reads only text, so the model would never see it. "
        "Leave out the rows that have media, or take the media out of them."
    )


def is_media_name(name: Any) -> bool:
    return isinstance(name, str) and MEDIA.fullmatch(name) is not None


def holds_something(value: Any) -> bool:
    """Whether a value is more than nulls, blank text and empty containers."""
    if isinstance(value, Mapping | list | tuple):
        return any(map(holds_something, value.values() if isinstance(value, Mapping) else value))
    return bool(value.strip()) if isinstance(value, str) else value is not None


def present(item: Mapping[str, Any]) -> Message:
    return {key: value for key, value in item.items() if value is not None}


def _is_media(part: Mapping[str, Any]) -> bool:
    kind = part.get("type")
    # A directory listing has records of the type "file" too.
    return is_media_name(kind) or (kind in _FILE_TYPES and not {"file", "file_id", "file_data"}.isdisjoint(part))
