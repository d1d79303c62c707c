"""Rendering a conversation, and learning where everything landed, without knowing the template.

The conversation is rendered a second time with marks in it: one at the end of each message's text, and one inside
anything in a message that reads like a control token. Taking the marks out must give the first text again. If it
does, they show where each message ends, and the control tokens that are left whole are the template's own.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jinja2

from hfpad.chat.messages import Message
from hfpad.encoding.vocabulary import Vocabulary
from hfpad.errors import HfpadError


@dataclass(frozen=True)
class Rendered:
    """A conversation as text.

    Attributes:
        ends: For each message that has text, where that ends, white space aside.
        controls: Where the template's own control tokens are.
    """

    text: str
    ends: Mapping[int, int]
    controls: Sequence[tuple[int, int]]


class Renderer:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._tokenizer = vocabulary.tokenizer
        if not self._tokenizer.chat_template:
            raise HfpadError(
                "This tokenizer has no chat template. Use an instruction-tuned model's tokenizer, "
                "or set chat_template before you wrap it."
            )
        self._control = re.compile(
            "|".join(map(re.escape, sorted(vocabulary.controls, key=len, reverse=True))) or "(?!)"
        )

    def is_control(self, text: str) -> bool:
        return self._control.fullmatch(text) is not None

    def plain(self, messages: Sequence[Message], tools: Any = None, *, is_prompt: bool = False) -> str:
        """What `apply_chat_template` makes. A prompt ends with the assistant's header."""
        try:
            return self._tokenizer.apply_chat_template(
                list(messages), tools=tools, tokenize=False, add_generation_prompt=is_prompt
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise HfpadError(f"is refused by the chat template: {error}") from None

    def __call__(self, messages: Sequence[Message], tools: Any = None, *, is_prompt: bool = False) -> Rendered:
        text = self.plain(messages, tools, is_prompt=is_prompt)
        stem = "Hfpad0mark"
        while stem in text:
            stem += "Q"
        split = self._split_controls([messages, tools], f"{stem}Z")
        marked = [_with_end_mark(message, f"{stem}{number}Z") for number, message in enumerate(split[0])]
        # Text alternates with the numbers in the marks.
        parts = re.split(rf"{stem}(\d*)Z", self.plain(marked, split[1], is_prompt=is_prompt))
        if "".join(parts[::2]) != text:
            raise HfpadError("cannot be masked reliably: the chat template rewrites the text of its messages.")

        ends, controls, place = {}, [], 0
        for part, number in zip(parts[::2], [*parts[1::2], ""], strict=True):
            controls += [(place + match.start(), place + match.end()) for match in self._control.finditer(part)]
            place += len(part)
            if number:
                ends[int(number)] = place
        if missing := [n for n, message in enumerate(marked) if n not in ends and text_of(message).strip()]:
            raise HfpadError(
                f"cannot be masked reliably: the chat template leaves out or rewrites message {missing[0]}."
            )
        return Rendered(text, ends, controls)

    def _split_controls(self, value: Any, mark: str) -> Any:
        """Put a mark after the first character of every control token in some nested data."""
        if isinstance(value, str):
            return self._control.sub(lambda match: match[0][0] + mark + match[0][1:], value)
        if isinstance(value, Mapping):
            return {self._split_controls(key, mark): self._split_controls(item, mark) for key, item in value.items()}
        return [self._split_controls(item, mark) for item in value] if isinstance(value, list | tuple) else value


def text_of(message: Message) -> str:
    """A message's text, whether its content is a string or a list of parts."""
    content = message["content"]
    if isinstance(content, list):
        return "".join(part["text"] for part in content if _is_text_part(part))
    return content if isinstance(content, str) else ""


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)


def _with_end_mark(message: Message, mark: str) -> Message:
    def marked(text: str) -> str:
        kept = text.rstrip()  # The mark goes before white space, which the template may trim.
        return kept + mark + text[len(kept) :] if kept else text

    content = message["content"]
    if isinstance(content, list):
        content = [{**part, "text": marked(part["text"])} if _is_text_part(part) else part for part in content]
    return {**message, "content": marked(content) if isinstance(content, str) else content}
