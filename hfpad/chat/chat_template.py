"""A chat template, with all that has been learned about it."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

from hfpad.chat.delimiters import Delimiters
from hfpad.chat.message_format import MessageFormat
from hfpad.chat.parts import Message, has_parts, is_text_part, refuse_media
from hfpad.chat.rendering import Conversation, Renderer, any_of
from hfpad.chat.turns import in_order_of_calls
from hfpad.encoding.texts import is_text
from hfpad.errors import HfpadError, warn

_PRIVATE_USE = range(0xE000, 0xF900)


class ChatTemplate:
    """A tokenizer's chat template under some `template_kwargs`. Each probe runs when its answer is first needed.

    Args:
        controls: The text of the special tokens.
        reserved: The tokens of images and audio, which not even a reply may hold.
    """

    def __init__(
        self,
        tokenizer: Any,
        controls: Collection[str],
        options: Mapping[str, Any] | None = None,
        reserved: Collection[str] = (),
    ) -> None:
        self._tokenizer = tokenizer
        self._controls, self._reserved = {*controls, *reserved}, set(reserved)
        self._options = dict(options or {})
        self._warned: set[str] = set()
        self.render = Renderer(self._tokenizer)
        self.render.check_options(self._options)
        self.message_format = MessageFormat(self.render, self._options)

    @cached_property
    def delimiters(self) -> Delimiters:
        added = (token.content for token in self._tokenizer.added_tokens_decoder.values())
        return Delimiters(self.message_format, {*added, *self._controls}, self._tokenizer.eos_token)

    @cached_property
    def control(self) -> re.Pattern[str]:
        """Matches the tokens that only the template may write."""
        return any_of(self._controls | self._separators)

    def conversation(
        self, messages: Sequence[Message], trained: Sequence[float] = (), tools: Any = None
    ) -> Conversation:
        """Messages in this template's format, in which no text can forge a turn.

        A reply may hold special tokens, unless they would end or begin a turn. Nothing else may hold any.
        """
        refuse_media(messages)
        messages, tools = self.message_format.adapt(messages), self.message_format.adapt_tools(tools)
        everything = json.dumps([messages, tools, self._options], ensure_ascii=False, default=str)
        if not is_text(everything):
            raise HfpadError("has a lone surrogate, which is not valid Unicode.")
        escape, marker = _unused_characters(everything)
        options = self._options
        if self.control.search(everything) or self._has_odd_controls:
            messages = [
                _escaped(message, self._turn_token if message["role"] == "assistant" else self.control, escape)
                for message in messages
            ]
            tools = _escaped(tools, self.control, escape)
            own = self._tokenizer.special_tokens_map  # such as `eos_token`, which an option may replace
            options = {
                key: item if key in own else _escaped(item, self.control, escape) for key, item in options.items()
            }
        messages = [self._with_parts_apart(message, escape) for message in messages]
        chat = Conversation(messages, trained, tools, options, escape, marker)
        # Without the ids, only its place ties a result to its call.
        return chat if self.render.uses("tool_call_id") else chat.take(in_order_of_calls(messages))

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)

    @cached_property
    def _separators(self) -> set[str]:
        """The tokens between turns. Some tokenizers do not mark them as special."""
        try:
            return self.delimiters.separators
        except HfpadError:  # Such a template cannot be trained on, but it may still make a prompt.
            return set()

    @cached_property
    def _has_odd_controls(self) -> bool:
        """Whether JSON spells some control token differently, so that a search of JSON would miss it."""
        return any(json.dumps(token, ensure_ascii=False)[1:-1] != token for token in self._controls | self._separators)

    @cached_property
    def _turn_token(self) -> re.Pattern[str]:
        tokenizer = self._tokenizer
        ends = {tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token, *self.delimiters.turn_tokens}
        return any_of(ends & self._controls | self._separators | self._reserved)

    def _with_parts_apart(self, message: Message, escape: str) -> Message:
        """Keep the text of two parts from joining into a control token."""
        parts = message.get("content", "")
        if not has_parts(message) or len(parts) < 2:
            return message

        def closed(text: str) -> str:
            kept = text.rstrip()
            return text if not kept or kept.endswith(tuple(self._controls)) else kept + escape + text[len(kept) :]

        return {**message, "content": [{**p, "text": closed(p["text"])} if is_text_part(p) else p for p in parts]}


def _unused_characters(text: str) -> tuple[str, str]:
    """Two private-use characters that a text neither holds nor spells out."""
    unused = (chr(code) for code in _PRIVATE_USE if chr(code) not in text and f"\\u{code:x}" not in text)
    escape, marker = next(unused, None), next(unused, None)
    if escape is None or marker is None:
        raise HfpadError("holds every private-use character, and two are needed to find its turns. Take some out.")
    return escape, marker


def _escaped(value: Any, control: re.Pattern[str], escape: str) -> Any:
    """Put an escape after the first character of every control token in some nested data."""
    if isinstance(value, str):
        return re.sub(rf"(?={control.pattern}).", rf"\g<0>{escape}", value, flags=re.DOTALL)
    if isinstance(value, Mapping):
        return {_escaped(key, control, escape): _escaped(item, control, escape) for key, item in value.items()}
    return [_escaped(item, control, escape) for item in value] if isinstance(value, list | tuple) else value
