"""Content that is a list of parts, as OpenAI, Anthropic, Axolotl and LLaMA-Factory write it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from hfpad.encoding.media_items import MediaItem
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
    return len(content) > 0 and all(part.get("type") in _TEXT_TYPES or is_media_part(part) for part in content)


def is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)


def read_part(given: Mapping[str, Any]) -> Message:
    """A part with any text or reasoning under `text`, and with "text" as the type of all text."""
    part = {"type": "text", **present(given)}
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


def item_in(part: Mapping[str, Any]) -> MediaItem | None:
    """The image or the clip that a processor has placed in a part."""
    item = part.get(str(part.get("type")))
    return item if isinstance(item, MediaItem) else None


def items_of(messages: Iterable[Message]) -> Iterator[MediaItem]:
    parts = (part for message in messages if has_parts(message) for part in message["content"])
    return filter(None, map(item_in, parts))


def refuse_media(messages: Iterable[Message]) -> None:
    """Refuse any media that no processor has placed."""
    for number, message in enumerate(messages):
        parts = [part for part in message["content"] if not item_in(part)] if has_parts(message) else []
        for part in filter(is_media_part, parts):
            raise media_error(f"has the part {cite(part)} in message {number}")
        for key, value in (entry for item in (message, *parts) for entry in item.items()):
            if is_media_name(key) and holds_something(value):
                raise media_error(f"has {key}={cite(value)} in message {number}")


def media_error(problem: str) -> HfpadError:
    return HfpadError(
        f"{problem}, and a tokenizer reads only text, so the model would never see it. "
        "Use hfpad.PolicyProcessor with conversations, as for tasks.Chat. Or leave out the rows that have media, or "
        "take the media out."
    )


def is_media_name(name: Any) -> bool:
    return isinstance(name, str) and MEDIA.fullmatch(name) is not None


def media_kind(name: str) -> str:
    """`"image_url"` -> `"image"`."""
    return next(kind for kind in ("image", "audio", "video") if kind in name.lower())


def holds_something(value: Any) -> bool:
    """Whether a value is more than nulls, blank text and empty containers."""
    if isinstance(value, Mapping | list | tuple):
        return any(map(holds_something, value.values() if isinstance(value, Mapping) else value))
    return bool(value.strip()) if isinstance(value, str) else value is not None


def present(item: Mapping[str, Any]) -> Message:
    return {key: value for key, value in item.items() if value is not None}


def is_media_part(part: Mapping[str, Any]) -> bool:
    kind = part.get("type")
    # A directory listing has records of the type "file" too.
    return is_media_name(kind) or (kind in _FILE_TYPES and not {"file", "file_id", "file_data"}.isdisjoint(part))
