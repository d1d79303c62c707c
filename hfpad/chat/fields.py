"""The fields of a message: each piece of it that a template could write or leave out."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from typing import NamedTuple

from hfpad.chat.messages import REPLY_KEYS, ROLES
from hfpad.chat.parts import Message, has_parts, is_text_part

THINK_TAGS = ("<think>", "</think>")
INLINE_REASONING = "reasoning in <think> tags"

_THOUGHT = re.compile(r"(\s*<think>)?(.*?)(</think>)(.*)", re.DOTALL)


class Field(NamedTuple):
    """A field's name, as a warning gives it, and its text. A tool call's text is the name of its function."""

    name: str
    text: str

    def is_in(self, rendered: str) -> bool:
        """Whether a template wrote all of it, as it is or as a JSON string. White space does not count."""
        rendered = "".join(rendered.split())
        text = self.text.strip()
        forms = (text, *(json.dumps(text, ensure_ascii=flag)[1:-1] for flag in (False, True)))
        return any("".join(form.split()) in rendered for form in forms)


def split_thought(content: str) -> tuple[str, str] | None:
    """`"<think>Hm.</think>Yes."` -> `("Hm.", "Yes.")`, and None for content that does not open with such a block."""
    match = _THOUGHT.fullmatch(content)
    return (match[2], match[4]) if match and match[1] else None


def fields_of(message: Message) -> list[Field]:
    """The fields that are not blank."""
    fields: list[Field] = []

    def note(field: Field) -> str:
        fields.append(field)
        return field.text

    with_fields(message, note)
    return fields


def with_fields(message: Message, rewrite: Callable[[Field], str]) -> Message:
    """A copy of a message with new text in each field that is not blank, visited in the order of `fields_of`."""
    role, message = message["role"], dict(message)

    def visit(name: str, text: str) -> str:
        return rewrite(Field(name, text)) if text.strip() else text

    def visit_content(text: str) -> str:
        if role != "assistant":
            return visit(f"{role if role in ROLES else 'other'} message", text)
        if THINK_TAGS[1] in text and (match := _THOUGHT.fullmatch(text)):
            return f"{match[1] or ''}{visit(INLINE_REASONING, match[2])}{match[3]}{visit('content', match[4])}"
        if text.lstrip().startswith(THINK_TAGS[0]):  # It is never closed, and the prompt may hold the tag.
            space, tag, rest = text.partition(THINK_TAGS[0])
            return space + tag + visit("content", rest)
        return visit("content", text)

    if role == "assistant":
        rewritten: dict[str, str] = {}  # The same reasoning under several keys is one field.
        for key, text in message.items():
            if key in REPLY_KEYS and isinstance(text, str):
                message[key] = rewritten[text] = rewritten.get(text) or visit(key, text)
    content = message.get("content", "")
    if isinstance(content, str):
        message["content"] = visit_content(content)
    elif has_parts(message):
        message["content"] = [{**p, "text": visit_content(p["text"])} if is_text_part(p) else p for p in content]
    if "tool_calls" in message:
        message["tool_calls"] = [
            {**call, "function": {**call["function"], "name": visit("tool_calls", call["function"]["name"])}}
            for call in message["tool_calls"]
        ]
    return message
