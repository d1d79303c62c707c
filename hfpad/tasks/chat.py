"""Conversations, with the loss on what the assistant says."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import Any, Literal

from hfpad.chat.conversations import Example
from hfpad.chat.marks import PartlyTrained, has_float_marks, read_marks
from hfpad.chat.messages import from_json, read_history, read_messages, read_options, read_tools, read_turns
from hfpad.chat.parts import Message, joined_text
from hfpad.chat.turns import as_one, turns
from hfpad.encoding.encoder import Encoder
from hfpad.errors import HfpadError, check_choice, check_type, cite
from hfpad.schema import Schema
from hfpad.tasks.base import Rows, Task, has_fractions
from hfpad.tasks.causal_lm import with_own_labels
from hfpad.tasks.chat_rows import as_written, conversation_rows
from hfpad.tasks.companions import (
    CONTEXT,
    OPTIONS,
    RATINGS,
    REPLIES,
    SETTING,
    SYSTEM,
    WEIGHTS,
    Beside,
    checked_companions,
    find_companions,
    read_companions,
    refuse_zero_labels,
)
from hfpad.tasks.examples import Examples

_PROMPTS = ("instruction", "prompt", "query", "question", "input")
_ANSWERS = ("output", "response", "completion", "answer", "chosen")
_SHAPES: Sequence[Mapping[str, str]] = (  # The usual names of a conversation's columns. The first that fits counts.
    *({"messages": name} for name in ("messages", "conversations", "conversation")),
    {"messages": "prompt", "completion": "completion"},
    *(
        {"messages": prompt, **more, "completion": reply}
        for prompt in _PROMPTS
        for reply in _ANSWERS
        for more in ({"input": "input"}, {"input": "context"}, {"input": "question"}, {})
        if not more or (prompt in ("instruction", "question") and prompt != more["input"])
    ),
    *({"messages": name} for name in ("chosen", "chosen_messages", "texts")),
)
_STANDARD_PAIRS = (("prompt", "completion"), ("instruction", "output"))  # TRL's and Alpaca's, whatever is beside them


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
            A message's own mark, such as `weight`, `train` or `loss`, overrules it. A fraction weights it.
        template_kwargs: Variables for the template, such as `{"enable_thinking": False}`, or a column of them.
        completion: A column of messages or of text that follows the prompt. Only it is trained.
        input: A column of text that follows the prompt's, as in Alpaca.
        system: A column of system prompts.
        history: A column of earlier exchanges, as pairs or as messages. They are context.
        loss_mask: A column with a flag for each message, which says whether to train it.
        weighted: Whether the rows have `token_weight`, which fractional marks need. `prepare` finds that out.
        companions: More columns that it knows by name, such as `functions`, `label` and `images`. It finds them itself.
    """

    name = "chat"
    label_kind = "causal_lm"
    column_fields = ("messages", "tools", "completion", "input", "system", "history", "loss_mask")

    messages: str = "messages"
    _: KW_ONLY
    tools: str | None = None
    train_on: Literal["assistant", "last", "all"] = "assistant"
    template_kwargs: Mapping[str, Any] | str | None = field(default=None, hash=False)
    completion: str | None = None
    input: str | None = None
    system: str | None = None
    history: str | None = None
    loss_mask: str | None = None
    weighted: bool = False
    companions: Sequence[str] = field(default=(), compare=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("Chat.train_on", self.train_on, ("assistant", "last", "all"))
        check_type("Chat.weighted", self.weighted, bool, "True or False")
        self._set("companions", checked_companions(self.companions))
        if not isinstance(self.template_kwargs, str | None):
            try:
                self._set("template_kwargs", json.loads(json.dumps({**self.template_kwargs})))
            except (TypeError, ValueError):
                raise HfpadError(
                    "Chat.template_kwargs must name a column, or be a dict of plain data such as "
                    f"{{'enable_thinking': False}}, not {cite(self.template_kwargs)}."
                ) from None

    @property
    def columns(self) -> list[str]:
        options = [self.template_kwargs] if isinstance(self.template_kwargs, str) else []
        return list(dict.fromkeys([*super().columns, *options, *self.companions]))

    def for_columns(self, holds_lists: Mapping[str, bool]) -> Chat:
        """Where it names no column of its own, it finds those of the usual shapes by their names."""
        if not holds_lists:
            return self
        task, names = replace(self, companions=()), holds_lists.keys()
        if self.messages == "messages" and self.completion is None and self.input is None:
            task = replace(task, **_shape_of(names))
        usual = {"tools": ["tools"], "template_kwargs": ["chat_template_kwargs"], "loss_mask": ["loss_mask"]}
        if task.completion and not holds_lists.get(task.messages):  # A list of messages has its own history.
            usual["history"] = ["history"]
        for key, known in {**usual, "system": list(SYSTEM)}.items():
            found: Any = next((name for name in known if name in names and name not in task.columns), None)
            task = replace(task, **{key: found}) if getattr(task, key) is None else task
        wanted = {*SETTING, *CONTEXT, *RATINGS, *WEIGHTS, *(REPLIES if task.completion is None else ())}
        wanted |= {OPTIONS} if holds_lists.get(OPTIONS) else set()
        return replace(task, companions=find_companions(names, wanted, task.columns))

    def for_split(self, split: Any) -> Chat:
        if self.completion != "output":  # Beside Alpaca's columns a label is a class, and a verdict is a `kto_tag`.
            refuse_zero_labels(self.companions, split)
        return self

    def remedy(self, encoder: Encoder) -> str:
        if encoder.policy.windows:
            return f"Those turns had nothing to train. To keep them, raise max_length (now {encoder.max_length})."
        return encoder.remedy

    def schema(self) -> Schema:
        return replace(with_own_labels(super().schema()), has_prompts=True)

    def rows(self, examples: Examples, encoder: Encoder) -> Rows:
        fixed = None if isinstance(self.template_kwargs, str) else self.template_kwargs or {}
        read = partial(self._read, examples, takes_media=encoder.vocabulary.processing is not None)
        return conversation_rows(examples, self.messages, read, encoder, "train", fixed, weighted=self.weighted)

    def finds_weights(self, examples: Examples) -> bool:
        chats = self._read(examples, takes_media=True)
        details = (message.get("train_detail") for chat in chats for message in chat.messages)
        weights = [weight for each in details if isinstance(each, PartlyTrained) for weight in each.weights]
        return has_fractions([*weights, *(weight for chat in chats for weight in chat.trained)])

    def expects_weights(self, features: Mapping[str, Any]) -> bool | None:
        marked = [features[name] for name in (self.messages, self.completion, self.history) if name]
        flags = features[self.loss_mask] if self.loss_mask else None
        if any(map(has_float_marks, marked)) or "float" in repr(flags):
            return True
        texts = [flags, *([] if self.completion else marked)]  # A prompt or a completion that is text is no JSON.
        has_json = "Json" in repr([marked, flags]) or any("string" in getattr(each, "dtype", "") for each in texts)
        return None if has_json else False

    def _read(self, examples: Examples, *, takes_media: bool) -> list[Example]:
        cells = as_written(examples, self.columns)

        def read(column: Any, reader: Callable[[Any], Any]) -> list[Any]:
            return cells.parse(column, reader) if isinstance(column, str) else [column] * len(cells)

        return cells.parse(
            self.messages,
            self._example,
            read_companions(cells, self.companions, takes_media=takes_media),
            read(self.system, _optional_text),
            read(self.history, read_history),
            read(self.input, _passages),
            read(self.completion, partial(read_turns, role="assistant")),
            read(self.loss_mask, from_json),
            read(self.tools, read_tools),
            read(self.template_kwargs, read_options),
        )

    def _example(
        self,
        value: Any,
        beside: Beside,
        system: str | None,
        history: list[Message] | None,
        more: str | None,
        completion: list[Message] | None,
        flags: Any,
        tools: Any,
        options: Any,
    ) -> Example:
        prompt, completion = self._turns(value, more, completion, beside)
        own = self._flagged([*prompt, *completion], flags)
        context = beside.with_system([*(history or ()), *own], system)[: -len(own)]
        first = len(context) + (len(prompt) if completion else 0)  # The replies before it are only context.
        messages: list[Message] = []
        marks, replies = [], []
        for turn in turns(given := [*context, *own]):
            marks.append(mark := read_marks(turn.start, given[turn.start : turn.stop]))
            message = as_one(given[turn.start : turn.stop])
            if message["role"] == "assistant" and turn.stop > first:
                replies.append(len(messages))
            messages.append({**message, "train_detail": mark.partly} if mark.partly else message)
        chosen = {"assistant": set(replies), "last": set(replies[-1:]), "all": range(len(messages))}[self.train_on]
        trained = [weight * (n in chosen if choice is None else choice) for n, (choice, weight, _) in enumerate(marks)]
        tools, options = beside.tools(tools), beside.options(options)
        return Example(messages, trained, tools, options, beside.left_out(messages, tools), beside.media)

    def _turns(
        self, value: Any, more: str | None, completion: list[Message] | None, beside: Beside
    ) -> tuple[list[Message], list[Message]]:
        """The prompt and the completion, which is empty where the first is a whole conversation."""
        if more:
            if not isinstance(value, str):
                raise HfpadError(f"is {cite(value)}, but must be text for column {self.input!r} to follow it.")
            value = f"{value}\n\n{more}"
        if self.messages == "conversations" and isinstance(value, list) and all(type(text) is str for text in value):
            value = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(value)]  # LIMA's
        prompt = read_messages(value) if completion is None else read_turns(value, "user")
        if completion is None:
            reply = beside.take(REPLIES) if prompt[-1]["role"] != "assistant" else None
            completion = [] if reply is None else read_turns(reply, "assistant")
        # Preference data often has the prompt again in each of its two conversations.
        for start in range(len(completion) - len(prompt)):
            if completion[0]["role"] != "assistant" and completion[start : start + len(prompt)] == prompt:
                return completion[: start + len(prompt)], completion[start + len(prompt) :]
        return prompt, completion

    def _flagged(self, messages: list[Message], flags: Any) -> list[Message]:
        """The messages, each with its flag from the `loss_mask` column as a mark."""
        if flags is None:
            return messages
        if not isinstance(flags, list | tuple) or len(flags) != len(messages):
            raise HfpadError(
                f"has {len(messages)} messages, and column {self.loss_mask!r} has {cite(flags)}. "
                "Give a flag for each message, or remove that column."
            )
        pairs = zip(messages, flags, strict=True)
        return [message if flag is None else {**message, "loss_mask": flag} for message, flag in pairs]


def _shape_of(names: Set[str]) -> Mapping[str, Any]:
    """The task's fields for columns of these names. Where two could be the prompt or the reply, the user must say."""
    shape = next((shape for shape in _SHAPES if set(shape.values()) <= names), {})
    rivals = [name for name in (*_PROMPTS[:-1], *_ANSWERS) if name in names - set(shape.values())]
    if rivals and "completion" in shape and (shape["messages"], shape["completion"]) not in _STANDARD_PAIRS:
        raise HfpadError(
            f"The prompt and the reply could be in any of {cite([*shape.values(), *rivals])}. Name them, as in "
            f"tasks.Chat({shape['messages']!r}, completion={shape['completion']!r})."
        )
    return shape


def _passages(value: Any) -> str | None:
    """Text, or a list of passages with a blank line between them."""
    is_list = isinstance(value, list | tuple) and all(isinstance(text, str) for text in value)
    return _optional_text("\n\n".join(value) if is_list else value)


def _optional_text(value: Any) -> str | None:
    if not isinstance(value := joined_text(value), str | None):
        raise HfpadError(f"is {cite(value)}, not a string.")
    return value if value and value.strip() else None
