"""Conversations, with the loss on what the assistant says."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np

from hfpad.arrays.convert import flatten
from hfpad.arrays.ragged import Ragged
from hfpad.chat.conversations import ChatEncoder, Conversation
from hfpad.chat.messages import read_messages, read_tools
from hfpad.chat.replies import ReplyFinder
from hfpad.encoding.encoder import Costs, Encoder
from hfpad.errors import HfpadError
from hfpad.schema import IGNORE, Schema
from hfpad.tasks.alignment import touched_ranges
from hfpad.tasks.base import Rows, Task
from hfpad.tasks.causal_lm import with_own_labels
from hfpad.tasks.examples import Examples


@dataclass(frozen=True)
class Chat(Task):
    """The loss is on the assistant's turns and their end-of-turn tokens, under any chat template.

        <|im_start|>user Hi<|im_end|> <|im_start|>assistant Hello!<|im_end|>
        - - - - - - - - - - - - - - - - - - - - - - - - - - ^^^^^^^^^^^^^^^^

    The ids are those of `apply_chat_template`, except that a control token's text in a message stays text.
    A conversation that is too long loses whole turns, on the policy's side.

    Args:
        messages: The column of conversations: `role` and `content`, or ShareGPT's `from` and `value`.
        tools: A column of tool schemas, if the template is to list them.
    """

    name = "chat"
    label_kind = "causal_lm"
    column_fields = ("messages", "tools")
    takes_windows = False

    messages: str = "messages"
    _: KW_ONLY
    tools: str | None = None

    def schema(self) -> Schema:
        return replace(with_own_labels(super().schema()), has_prompts=True)

    def rows(self, examples: Examples, encoder: Encoder) -> Rows:
        encode = ChatEncoder(encoder, is_prompt=False)
        find_replies = ReplyFinder(encode.render)
        if not encoder.vocabulary.engine.has_offsets:
            encoder.tokenize([], spans=True)  # raises, for the whole dataset rather than for each row

        def read(value: Any, tools: Any) -> tuple[Conversation, Any]:
            conversation = encode(read_messages(value), tools)
            replies = find_replies(conversation.messages, tools, conversation.rendered)
            is_target = touched_ranges([conversation.rendered.text], conversation.tokens, [replies]) >= 0
            if not is_target[1:].any():
                raise HfpadError("has no token to train on: the assistant says nothing in it.")
            return conversation, np.where(is_target, conversation.tokens.ids.values, IGNORE)

        tools = [None] * len(examples) if self.tools is None else examples.parse(self.tools, read_tools)
        parsed = examples.parse(self.messages, read, tools)
        return conversation_rows([conversation for conversation, _ in parsed], {"labels": [row for _, row in parsed]})


def conversation_rows(conversations: Sequence[Conversation], per_token: Mapping[str, Sequence[Any]]) -> Rows:
    """One row for each conversation, with more columns that have a value for each token."""
    ids = [conversation.tokens.ids.values for conversation in conversations]
    lengths = np.array([len(row) for row in ids], np.int64)
    tokens_in = np.array([conversation.tokens_in for conversation in conversations], np.int64)
    columns = {
        name: Ragged.from_lengths(flatten(rows).astype(np.int32), lengths)
        for name, rows in {"input_ids": ids, **per_token}.items()
    }
    return Rows(
        np.arange(len(ids)), columns, Costs(tokens_in, np.maximum(tokens_in - lengths, 0), np.zeros_like(lengths))
    )
