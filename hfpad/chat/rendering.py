"""Rendering a conversation, and learning where everything landed, without knowing the template.

This uses two private-use characters that the conversation does not hold.

- An *escape* goes inside anything in a message that reads like a control token, and stays there until the text is
  tokenized. The control tokens that are left whole are therefore the template's own.
- A *marker* goes at the end of each field of each message, in a second rendering. Where it comes out is where the field
  ends, and if it does not come out, the template left the field out.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jinja2

from hfpad.chat.fields import Field, with_fields
from hfpad.chat.parts import Message
from hfpad.errors import HfpadError, cite


@dataclass(frozen=True)
class Conversation:
    """All that a template is given, escaped.

    Attributes:
        trained: For each message, its weight in the loss, which is 0 if it is only context.
        options: More variables for the template.
        escape, marker: The two private-use characters.
    """

    messages: Sequence[Message]
    trained: Sequence[float] = ()
    tools: Any = None
    options: Mapping[str, Any] | None = None
    escape: str = "\ue000"
    marker: str = "\ue001"

    @property
    def last_trained(self) -> int:
        """The number of the last message that is trained, or else one past the end."""
        return max((n for n, weight in enumerate(self.trained) if weight), default=len(self.messages))

    def take(self, numbers: Iterable[int]) -> Conversation:
        """The conversation with only these messages."""
        numbers = list(numbers)
        trained = [self.trained[number] for number in numbers] if self.trained else ()
        return replace(self, messages=[self.messages[number] for number in numbers], trained=trained)


@dataclass(frozen=True)
class Marked:
    """A rendering with markers, which have been taken out again.

    Attributes:
        text: The plain rendering, unless the markers changed what the template did.
        ends: For each message, where each field that was written ends, white space aside, by the field's number.
    """

    text: str
    ends: Sequence[Mapping[int, int]]

    def end_of(self, message: int) -> int:
        """Where the last field of a message ends, or 0 if none was written."""
        return max(self.ends[message].values(), default=0)


class Renderer:
    """Calls a tokenizer's chat template."""

    def __init__(self, tokenizer: Any) -> None:
        if not getattr(tokenizer, "chat_template", None):
            raise HfpadError(
                "This tokenizer has no chat template. Use an instruction-tuned model's tokenizer, "
                "or set chat_template before you wrap it."
            )
        self._tokenizer = tokenizer
        self._reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters, "messages", "conversations"}

    def check_options(self, options: Mapping[str, Any]) -> None:
        """Refuse the keys that `apply_chat_template` would act on itself, such as `chat_template` and `tokenize`."""
        for key in options:
            if not isinstance(key, str) or key in self._reserved - {"documents"}:
                hint = "Pass tools as tools." if key == "tools" else "Take it out."
                raise HfpadError(f"template_kwargs has {cite(key)}, which is no variable for a template. {hint}")

    def mentions(self, word: str) -> bool:
        """Whether the template's source has a word as a string literal."""
        return re.search(rf"['\"]{re.escape(word)}\\?['\"]", str(self._tokenizer.chat_template)) is not None

    def uses(self, name: str) -> bool:
        """Whether the template's source has a name anywhere, as it must to look up a key."""
        return name in str(self._tokenizer.chat_template)

    def plain(self, messages: Sequence[Message], tools: Any = None, *, is_prompt: bool = False, **options: Any) -> str:
        """What `apply_chat_template` makes. A prompt ends with the assistant's header."""
        try:
            return self._tokenizer.apply_chat_template(
                list(messages), tools=tools, tokenize=False, add_generation_prompt=is_prompt, **options
            )
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
            reason = str(error).rstrip(".!")
            raise HfpadError(f"is refused by the chat template, which cannot express it: {reason}.") from None

    def text(self, chat: Conversation, count: int | None = None, *, is_prompt: bool = False) -> str:
        """The first `count` messages, or all."""
        text = self.plain(chat.messages[:count], chat.tools, is_prompt=is_prompt, **(chat.options or {}))
        for character in (chat.escape, chat.marker):  # `tojson` and `repr` may write them as \ue000.
            text = text.replace(ascii(character)[1:-1], character)
        return text

    def marked(self, chat: Conversation, count: int | None = None, *, is_prompt: bool = False) -> Marked:
        """The same, with the place of each field. A template that refuses the markers gives no text and no places."""
        owners: list[tuple[int, int]] = []

        def with_markers(number: int, message: Message) -> Message:
            first = len(owners)

            def mark(field: Field) -> str:
                owners.append((number, len(owners) - first))
                kept = field.text.rstrip()  # The marker goes before white space, which the template may trim.
                return f"{kept}{chat.marker}{len(owners) - 1}{chat.marker}{field.text[len(kept) :]}"

            return with_fields(message, mark)

        messages = [with_markers(*numbered) for numbered in enumerate(chat.messages[:count])]
        ends: list[dict[int, int]] = [{} for _ in messages]
        try:
            text = self.text(replace(chat, messages=messages), is_prompt=is_prompt)
        except HfpadError:
            return Marked("", ends)
        parts, place = re.split(rf"{chat.marker}(\d+){chat.marker}", text), 0
        for part, marker in zip(parts[::2], parts[1::2], strict=False):
            place += len(part)
            number, field = owners[int(marker)]
            ends[number].setdefault(field, place)  # A tool's name may come again, in the header of its result.
        return Marked("".join(parts[::2]), ends)


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """A pattern for the longest of some texts."""
    return re.compile("|".join(map(re.escape, sorted(filter(None, texts), key=len, reverse=True))) or "(?!)")
