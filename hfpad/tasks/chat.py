"""Conversations, with the loss on what the assistant says."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import Any, Literal

from hfpad.chat.conversations import Example
from hfpad.chat.messages import Message, read_choice, read_messages, read_options, read_tools, read_turns
from hfpad.encoding.encoder import Encoder
from hfpad.errors import HfpadError, check_choice, show, warn
from hfpad.schema import Schema
from hfpad.tasks.base import Rows, Task
from hfpad.tasks.causal_lm import with_own_labels
from hfpad.tasks.chat_rows import as_written, conversation_rows
from hfpad.tasks.examples import Examples

_SHAPES: Sequence[Mapping[str, Any]] = (  # The usual names of a conversation's columns.
    {"messages": "messages"},
    {"messages": "conversations"},
    {"messages": "conversation"},
    {"messages": "prompt", "completion": "completion"},
    {"messages": "instruction", "input": "input", "completion": "output"},
    {"messages": "instruction", "completion": "output"},
)
_COMPANIONS = {"tools": "tools", "template_kwargs": "chat_template_kwargs", "system": "system"}


@dataclass(frozen=True)
class Chat(Task):
    """The loss is on each reply and its stop token, exactly as the model will see it when it answers that turn.

        <|im_start|>user Hi<|im_end|> <|im_start|>assistant Hello!<|im_end|>
        - - - - - - - - - - - - - - - - - - - - - - - - - - ^^^^^^^^^^^^^^^^

    A conversation is one row, unless the template rewrites earlier turns, as by dropping their reasoning.
    One that is too long loses whole turns on the policy's side, or goes into windows of whole turns.

    Args:
        messages: The column of conversations: `role` and `content`, or ShareGPT's `from` and `value`.
            With `completion`, the column of prompts, which may also be text.
        tools: A column of tool schemas.
        train_on: The `"assistant"`'s replies, the `"last"` of them, or `"all"` turns.
            A message's own `weight` or `train` overrules it.
        template_kwargs: Variables for the template, such as `{"enable_thinking": False}`, or a column of them.
        completion: A column of messages or of text that follows the prompt. Only it is trained.
        input: A column of text that follows the prompt's, as in Alpaca.
        system: A column of system prompts.
    """

    name = "chat"
    label_kind = "causal_lm"
    column_fields = ("messages", "tools", "completion", "input", "system")

    messages: str = "messages"
    _: KW_ONLY
    tools: str | None = None
    train_on: Literal["assistant", "last", "all"] = "assistant"
    template_kwargs: Mapping[str, Any] | str | None = field(default=None, hash=False)
    completion: str | None = None
    input: str | None = None
    system: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("Chat.train_on", self.train_on, ("assistant", "last", "all"))
        if not isinstance(self.template_kwargs, str | None):
            try:
                self._set("template_kwargs", json.loads(json.dumps({**self.template_kwargs})))
            except (TypeError, ValueError):
                raise HfpadError(
                    "Chat.template_kwargs must name a column, or be a dict of plain data such as "
                    f"{{'enable_thinking': False}}, not {show(self.template_kwargs)}."
                ) from None

    @property
    def columns(self) -> list[str]:
        options = [self.template_kwargs] if isinstance(self.template_kwargs, str) else []
        return list(dict.fromkeys([*super().columns, *options]))

    def for_columns(self, holds_lists: Mapping[str, bool]) -> Chat:
        """Where it names no column of its own, it finds those of the usual shapes by their names."""
        task, names = self, holds_lists.keys()
        if self.messages == "messages" and self.completion is None and self.input is None:
            task = replace(self, **next((shape for shape in _SHAPES if set(shape.values()) <= names), {}))
        found: dict[str, Any] = {key: name for key, name in _COMPANIONS.items() if name in names - set(task.columns)}
        if task.messages == "messages":  # This shape keeps its system prompt among the messages.
            found.pop("system", None)
        if "template_kwargs" in found and task.template_kwargs is not None:
            warn("The column 'chat_template_kwargs' is not used, since the task has template_kwargs of its own.")
        return replace(task, **{key: name for key, name in found.items() if getattr(task, key) is None})

    def remedy(self, encoder: Encoder) -> str:
        if encoder.policy.windows:
            return f"Those turns had nothing to train. To keep them, raise max_length (now {encoder.max_length})."
        return encoder.remedy

    def schema(self) -> Schema:
        return replace(with_own_labels(super().schema()), has_prompts=True)

    def rows(self, examples: Examples, encoder: Encoder) -> Rows:
        fixed = None if isinstance(self.template_kwargs, str) else self.template_kwargs or {}
        return conversation_rows(examples, self.messages, partial(self._read, examples), encoder, "train", fixed)

    def _read(self, examples: Examples) -> list[Example]:
        cells = as_written(examples, self.columns)

        def read(column: Any, reader: Callable[[Any], Any]) -> list[Any]:
            return cells.parse(column, reader) if isinstance(column, str) else [column] * len(cells)

        return cells.parse(
            self.messages,
            self._example,
            read(self.system, _optional_text),
            read(self.input, _optional_text),
            read(self.completion, partial(read_turns, role="assistant")),
            read(self.tools, read_tools),
            read(self.template_kwargs, read_options),
        )

    def _example(
        self,
        value: Any,
        system: str | None,
        more: str | None,
        completion: list[Message] | None,
        tools: Any,
        options: Any,
    ) -> Example:
        if more:
            if not isinstance(value, str):
                raise HfpadError(f"is {show(value)}, but must be text for column {self.input!r} to follow it.")
            value = f"{value}\n\n{more}"
        prompt = read_messages(value) if completion is None else read_turns(value, "user")
        if system and prompt[0]["role"] != "system":
            prompt.insert(0, {"role": "system", "content": system})
        messages = [*prompt, *(completion or ())]
        replies = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
        replies = replies if completion is None else [n for n in replies if n >= len(prompt)]
        chosen = {"assistant": set(replies), "last": set(replies[-1:]), "all": range(len(messages))}[self.train_on]
        own = [read_choice(number, message) for number, message in enumerate(messages)]
        return Example(
            messages, [n in chosen if choice is None else choice for n, choice in enumerate(own)], tools, options
        )


def _optional_text(value: Any) -> str | None:
    if not isinstance(value, str | None):
        raise HfpadError(f"is {show(value)}, not a string.")
    return value if value and value.strip() else None
