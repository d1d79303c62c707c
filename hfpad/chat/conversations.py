"""Conversations to rows that fit the policy: render, tokenize, then truncate or split into windows."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, Literal

from hfpad.chat.chat_template import ChatTemplate
from hfpad.chat.messages import Message
from hfpad.chat.rendering import Conversation
from hfpad.chat.row_texts import RowText, RowTexts, for_reading, for_training
from hfpad.chat.tokenizing import ChatRow, ChatTokenizer
from hfpad.chat.truncation import truncated, width, windows
from hfpad.encoding.encoder import Encoder
from hfpad.errors import HfpadError

Purpose = Literal["train", "prompt", "read"]


@dataclass(frozen=True)
class Example:
    """A conversation as it was read.

    Attributes:
        trained: For each message, whether the loss is on it. Empty unless the conversation is for training.
        options: Its `template_kwargs`.
    """

    messages: Sequence[Message]
    trained: Sequence[bool] = ()
    tools: Any = None
    options: Mapping[str, Any] | None = None


@dataclass(frozen=True, eq=False)
class EncodedChat:
    """The rows of one conversation, and what they cost.

    Attributes:
        tokens_in: How many tokens its rows have with no limit.
        left_out: How often the template left out each field.
    """

    template: ChatTemplate
    chat: Conversation
    rows: Sequence[ChatRow]
    tokens_in: int
    tokens_dropped: int
    left_out: Counter[str]


class ChatEncoder:
    """Renders, tokenizes and shortens conversations.

    Args:
        purpose: To `"train"` on the replies, to `"prompt"` for the next one, or to `"read"` the whole and classify it.
    """

    def __init__(self, encoder: Encoder, purpose: Purpose) -> None:
        self._encoder = encoder
        self._purpose = purpose
        self._tokenize = ChatTokenizer(encoder.vocabulary)
        self._templates: dict[str, ChatTemplate] = {}

    def template(self, options: Mapping[str, Any] | None = None) -> ChatTemplate:
        key = json.dumps(options or {}, default=repr)
        if key not in self._templates:
            vocabulary = self._encoder.vocabulary
            self._templates[key] = ChatTemplate(vocabulary.tokenizer, vocabulary.controls, options)
        return self._templates[key]

    def check(self, options: Mapping[str, Any] | None) -> None:
        """Raise the errors that are the tokenizer's or the template's, so that they are never skipped as bad rows."""
        template = self.template(options)
        if self._purpose == "train" and not self._encoder.vocabulary.engine.has_offsets:
            self._encoder.tokenize([], spans=True)  # raises
        if self._purpose == "train" and options is not None:
            template.delimiters  # noqa: B018 - learning them raises if the template cannot be trained on

    def whole(self, examples: Sequence[Example]) -> list[EncodedChat | HfpadError]:
        """Each conversation with no limit, or the reason why it cannot be used."""
        drafts = [self._draft(example) for example in examples]
        valid = [draft for draft in drafts if not isinstance(draft, HfpadError)]
        rows = iter(self._tokenize([(row, chat.escape) for _, chat, made in valid for row in made.rows]))
        return [
            draft if isinstance(draft, HfpadError) else self._encoded(*draft, [*islice(rows, len(draft[2].rows))])
            for draft in drafts
        ]

    def fit(self, whole: EncodedChat | HfpadError) -> EncodedChat:
        """A result of `whole` under the policy."""
        if isinstance(whole, HfpadError):
            raise whole
        limit, policy = self._encoder.max_length, self._encoder.policy
        if limit is None or width(whole.rows) <= limit:
            return whole
        if policy.truncation.strategy == "error":
            raise HfpadError(
                f"has {width(whole.rows):,} tokens, over max_length={limit}, and the policy forbids cutting."
            )
        encode = partial(self._rows, whole.template)
        if policy.windows:
            measure = partial(self._lengths, whole.template)
            rows, dropped = windows(whole.chat, encode, measure, limit, policy.windows.stride)
            return replace(whole, rows=rows, tokens_dropped=min(dropped, whole.tokens_in))
        # A prompt's latest turn is the one to answer, so it is never the one to go.
        side = "left" if self._purpose == "prompt" and policy.truncation.side == "right" else policy.truncation.side
        kept = truncated(whole.chat, whole.rows, encode, limit, side)
        return replace(whole, rows=kept, tokens_dropped=max(whole.tokens_in - sum(map(len, kept)), 0))

    def _draft(self, example: Example) -> tuple[ChatTemplate, Conversation, RowTexts] | HfpadError:
        try:
            template = self.template(example.options)
            chat = template.conversation(example.messages, example.trained, example.tools)
            return template, chat, self._row_texts(template, chat)
        except HfpadError as error:
            return error
        except RecursionError:
            return HfpadError("is nested too deeply to render. Flatten its tool arguments and schemas.")

    def _row_texts(self, template: ChatTemplate, chat: Conversation) -> RowTexts:
        if self._purpose == "train":
            return for_training(template, chat)
        return for_reading(template, chat, is_prompt=self._purpose == "prompt")

    def _encoded(
        self, template: ChatTemplate, chat: Conversation, made: RowTexts, results: Sequence[ChatRow | HfpadError]
    ) -> EncodedChat | HfpadError:
        rows = [row for row in results if isinstance(row, ChatRow)]
        if len(rows) < len(results):
            return next(error for error in results if isinstance(error, HfpadError))
        if self._purpose == "train" and not any(row.is_target[1:].any() for row in rows):
            return HfpadError(f"has no token to train on: {_why_no_target(chat, made.left_out)}")
        return EncodedChat(template, chat, rows, sum(map(len, rows)), 0, made.left_out)

    def _rows(self, template: ChatTemplate, chat: Conversation) -> list[ChatRow]:
        return _raising(self._tokenize([(row, chat.escape) for row in self._row_texts(template, chat).rows]))

    def _lengths(self, template: ChatTemplate, chats: Sequence[Conversation]) -> list[int]:
        texts = [(RowText(template.render.text(chat)), chat.escape) for chat in chats]
        return [len(row) for row in _raising(self._tokenize(texts))]


def _raising(results: Sequence[ChatRow | HfpadError]) -> list[ChatRow]:
    for result in results:
        if isinstance(result, HfpadError):
            raise result
    return [result for result in results if isinstance(result, ChatRow)]


def _why_no_target(chat: Conversation, left_out: Counter[str]) -> str:
    if not any(message["role"] == "assistant" for message in chat.messages):
        return "the assistant says nothing in it."
    if not any(chat.trained):
        return "every reply has a weight of 0, or train set to false."
    names = " and ".join(name for name in left_out if name != "tools" and not name.endswith(" message"))
    return f"its replies have only {names or 'empty fields'}, and the chat template leaves them out."
