"""Conversations to rows that fit the policy: render, tokenize, then truncate or split into windows."""

from __future__ import annotations

import json
from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any, Literal

from hfpad.chat.chat_template import ChatTemplate
from hfpad.chat.expanded_rows import ExpandingTokenizer, check_all_written
from hfpad.chat.other_keys import unwritten_keys
from hfpad.chat.parts import Message, items_of
from hfpad.chat.rendering import Conversation
from hfpad.chat.row_texts import RowText, RowTexts, TooManyRenderingsError, for_reading, for_training
from hfpad.chat.row_totals import totals
from hfpad.chat.tokenizing import ChatRow, ChatTokenizer
from hfpad.chat.truncation import Encode, truncated, width, windows
from hfpad.encoding.encoder import Encoder
from hfpad.errors import HfpadError

Purpose = Literal["train", "prompt", "read"]

_MOST_RENDERINGS = 16
"""A conversation with more replies that need a rendering of their own gets its rows once the limit is known."""


@dataclass(frozen=True)
class Example:
    """A conversation as it was read.

    Attributes:
        trained: For each message, its weight in the loss. Empty unless the conversation is for training.
        options: Its `template_kwargs`.
        left_out: The names of what its source row had, and it lacks.
        media: Its cell in each column of images or audio.
    """

    messages: Sequence[Message]
    trained: Sequence[float] = ()
    tools: Any = None
    options: Mapping[str, Any] | None = None
    left_out: Sequence[str] = ()
    media: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class EncodedChat:
    """The rows of one conversation, and what they cost.

    Attributes:
        tokens_in: How many tokens its rows have with no limit.
        left_out: How often the template left out each field.
        uncut: Its rows with no limit; or where those are too many to make, the whole conversation as one.
    """

    template: ChatTemplate
    chat: Conversation
    rows: Sequence[ChatRow]
    tokens_in: int
    tokens_dropped: int
    left_out: Counter[str]
    uncut: Sequence[ChatRow]

    @property
    def media_counts(self) -> tuple[int, int]:
        """How many images and clips it has, and how many of those are in no row."""
        given = {*map(id, items_of(self.chat.messages))}
        return len(given), len(given - {id(item) for row in self.rows for item in row.media})


@dataclass(frozen=True, eq=False)
class Draft:
    """A conversation that is ready for its template.

    Attributes:
        left_out: What is left out whatever its rows are.
        texts: Its rows with no limit, or None where the template rewrites so many turns that they are put off.
    """

    template: ChatTemplate
    chat: Conversation
    left_out: Counter[str]
    texts: RowTexts | None

    @property
    def rows(self) -> Sequence[RowText]:
        return self.texts.rows if self.texts else ()


class ChatEncoder:
    """Renders, tokenizes and shortens conversations.

    Args:
        purpose: To `"train"` on the replies, to `"prompt"` for the next one, or to `"read"` the whole and classify it.
    """

    def __init__(self, encoder: Encoder, purpose: Purpose) -> None:
        self._encoder = encoder
        self._purpose = purpose
        self._processing, tokenize = encoder.vocabulary.processing, ChatTokenizer(encoder.vocabulary)
        self._tokenize = ExpandingTokenizer(tokenize, self._processing) if self._processing else tokenize
        self._templates: dict[str, ChatTemplate] = {}

    def template(self, options: Mapping[str, Any] | None = None) -> ChatTemplate:
        key = json.dumps(options or {}, default=repr)
        if key not in self._templates:
            vocabulary, reserved = self._encoder.vocabulary, self._processing.reserved if self._processing else ()
            self._templates[key] = ChatTemplate(vocabulary.tokenizer, vocabulary.controls, options, reserved)
        return self._templates[key]

    def check(self, options: Mapping[str, Any] | None) -> None:
        """Raise the errors that are the tokenizer's or the template's, so that they are never skipped as bad rows."""
        template = self.template(options)
        if self._purpose == "train" and not self._encoder.vocabulary.engine.has_offsets:
            self._encoder.tokenize([], spans=True)  # raises
        if self._purpose == "train" and options is not None:
            template.delimiters  # noqa: B018 - learning them raises if the template cannot be trained on

    def whole(self, examples: Sequence[Example]) -> list[EncodedChat | Draft | HfpadError]:
        """Each conversation with no limit, or its draft if its rows are put off, or why it cannot be used."""
        drafts = [self._draft(example) for example in examples]
        valid = [draft for draft in drafts if isinstance(draft, Draft)]
        rows = iter(self._tokenize([(row, draft.chat) for draft in valid for row in draft.rows]))
        return [
            self._encoded(draft, draft.texts, [*islice(rows, len(draft.rows))])
            if isinstance(draft, Draft) and draft.texts
            else draft
            for draft in drafts
        ]

    def fit(self, whole: EncodedChat | Draft | HfpadError) -> EncodedChat:
        """A result of `whole` under the policy."""
        if isinstance(whole, HfpadError):
            raise whole
        limit, policy, template = self._encoder.max_length, self._encoder.policy, whole.template
        encode: Encode = partial(self._rows, template)
        if isinstance(whole, Draft):
            if limit is None or len(self._prompt(template, whole.chat, whole.chat.last_trained)) <= limit:
                texts = for_training(template, whole.chat)
                return self.fit(self._encoded(whole, texts, self._tokenized(whole.chat, texts.rows)))
            whole, encode = self._opening(whole, limit), partial(self._rows_or_long_prompt, template, limit)
        elif limit is None or width(whole.rows) <= limit:
            return whole
        if policy.truncation.strategy == "error":
            length = max(width(whole.rows), *self._lengths(template, [whole.chat]))
            raise HfpadError(f"has {length:,} tokens, over max_length={limit}, and the policy forbids cutting.")
        if policy.windows:
            rows, dropped = windows(whole.chat, encode, partial(self._lengths, template), limit, policy.windows.stride)
            return replace(whole, rows=rows, tokens_dropped=min(dropped, whole.tokens_in))
        kept = truncated(whole.chat, whole.rows, encode, limit, policy.truncation.side)
        return replace(whole, rows=kept, tokens_dropped=max(whole.tokens_in - sum(map(len, kept)), 0))

    def _draft(self, example: Example) -> Draft | HfpadError:
        try:
            template = self.template(example.options)
            messages, unused = example.messages, list[str]()
            if self._processing:
                messages, unused = self._processing.place(messages, example.media)
            chat = template.conversation(messages, example.trained, example.tools)
            if self._processing:
                check_all_written(template, chat, self._processing)
            left_out = Counter([*example.left_out, *unused]) + unwritten_keys(template, messages, chat.tools)
            try:
                return Draft(template, chat, left_out, self._row_texts(template, chat, _MOST_RENDERINGS))
            except TooManyRenderingsError:
                return Draft(template, chat, left_out, None)
        except HfpadError as error:
            return error
        except RecursionError:
            return HfpadError("is nested too deeply to render. Flatten its tool arguments and schemas.")

    def _row_texts(self, template: ChatTemplate, chat: Conversation, most_renderings: int | None = None) -> RowTexts:
        if self._purpose == "train":
            return for_training(template, chat, most_renderings=most_renderings)
        return for_reading(template, chat, is_prompt=self._purpose == "prompt")

    def _encoded(
        self, draft: Draft, made: RowTexts, results: Sequence[ChatRow | HfpadError]
    ) -> EncodedChat | HfpadError:
        rows = [row for row in results if isinstance(row, ChatRow)]
        if len(rows) < len(results):
            return next(error for error in results if isinstance(error, HfpadError))
        if self._purpose == "train" and not any(row.is_target[1:].any() for row in rows):
            return HfpadError(f"has no token to train on: {_why_no_target(draft.chat, made.left_out)}")
        left_out = draft.left_out + made.left_out
        return EncodedChat(draft.template, draft.chat, rows, sum(map(len, rows)), 0, left_out, uncut=rows)

    def _opening(self, draft: Draft, limit: int) -> EncodedChat:
        """A long conversation with the counts of all its rows, but only the rows of the replies whose prompts fit."""
        template, chat = draft.template, draft.chat

        def encode(part: Conversation) -> tuple[list[int], Counter[str]]:
            texts = for_training(template, part)
            return [*map(len, self._tokenized(part, texts.rows))], texts.left_out

        tokens, left_out = totals(chat, encode, partial(self._lengths, template))
        replies = [n for n, message in enumerate(chat.messages) if message["role"] == "assistant"]
        fitting = bisect_left(replies, True, 1, key=lambda number: len(self._prompt(template, chat, number)) > limit)
        rows = self._rows(template, chat.take(range(replies[fitting - 1] + 1)))
        uncut = [self._prompt(template, chat, len(chat.messages))]
        return EncodedChat(template, chat, rows, tokens, 0, draft.left_out + left_out, uncut)

    def _rows(self, template: ChatTemplate, chat: Conversation) -> list[ChatRow]:
        return self._tokenized(chat, self._row_texts(template, chat).rows)

    def _rows_or_long_prompt(self, template: ChatTemplate, limit: int, chat: Conversation) -> list[ChatRow]:
        """The rows, unless the prompt of the last trained reply is enough to show that they are over the limit."""
        if any(chat.trained) and len(prompt := self._prompt(template, chat, chat.last_trained)) > limit:
            return [prompt]
        return self._rows(template, chat)

    def _prompt(self, template: ChatTemplate, chat: Conversation, count: int) -> ChatRow:
        """The first `count` messages, and at least one, as a row."""
        return self._tokenized(chat, [RowText(template.render.text(chat, max(count, 1)))])[0]

    def _tokenized(self, chat: Conversation, rows: Sequence[RowText]) -> list[ChatRow]:
        return _raising(self._tokenize([(row, chat) for row in rows]))

    def _lengths(self, template: ChatTemplate, chats: Sequence[Conversation]) -> list[int]:
        texts = [(RowText(template.render.text(chat)), chat) for chat in chats]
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
        return "every reply has a weight of 0, or another mark that says not to train it."
    names = " and ".join(name for name in left_out if name != "tools" and not name.endswith(" message"))
    return f"its replies have only {names or 'empty fields'}, and the chat template leaves them out."
