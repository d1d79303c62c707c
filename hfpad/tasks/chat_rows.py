"""Rows of conversations, for every task that reads them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from hfpad.arrays.ragged import Ragged
from hfpad.chat.conversations import ChatEncoder, EncodedChat, Example, Purpose
from hfpad.chat.messages import is_conversation, read_messages, read_turns
from hfpad.chat.nulls import without_filled_nulls
from hfpad.encoding.encoder import Costs, Encoder
from hfpad.ledger import CHAT_FIELDS
from hfpad.schema import IGNORE
from hfpad.tasks.base import Rows
from hfpad.tasks.examples import Examples


def as_written(examples: Examples, columns: Sequence[str]) -> Examples:
    """Some columns without the nulls that Arrow filled in."""
    features = examples.features
    return Examples(
        {name: [without_filled_nulls(cell, features.get(name)) for cell in examples[name]] for name in columns}
    )


def conversation_rows(
    examples: Examples,
    column: str,
    read: Callable[[], Sequence[Example]],
    encoder: Encoder,
    purpose: Purpose,
    options: Mapping[str, Any] | None,
) -> Rows:
    """The rows of some conversations under the policy, with `labels` if they are for training.

    Args:
        column: The column to blame for a conversation that cannot be used.
        read: Reads the examples. It is not called where they have been rendered under another limit.
        options: The `template_kwargs` of all of them, or None if each has its own.
    """
    encode = ChatEncoder(encoder, purpose)

    def whole() -> Sequence[Any]:
        encode.check(options)
        return encode.whole(read())

    chats = Examples({column: examples.memoized("conversations", whole)}).parse(column, encode.fit)
    rows = [row for chat in chats for row in chat.rows]
    values = np.concatenate([np.zeros(0, np.int32), *(row.ids for row in rows)]).astype(np.int32)
    ids = Ragged.from_lengths(values, [len(row) for row in rows])
    columns = {"input_ids": ids}
    if purpose == "train":
        is_target = np.concatenate([np.zeros(0, bool), *(row.is_target for row in rows)])
        columns["labels"] = ids.like(np.where(is_target, values, np.int32(IGNORE)))
    return Rows(np.repeat(np.arange(len(chats)), [len(chat.rows) for chat in chats]), columns, _costs(chats))


def _costs(chats: Sequence[EncodedChat]) -> Costs:
    bits = [sum(1 << CHAT_FIELDS.index(name) for name in chat.left_out) for chat in chats]
    costs = [
        (chat.tokens_in, chat.tokens_dropped, 0, chat.left_out.total(), bit)
        for chat, bit in zip(chats, bits, strict=True)
    ]
    return Costs(*np.array(costs, np.int64).reshape(-1, 5).T)


def holds_conversations(examples: Examples, column: str) -> bool:
    """Whether a column has lists of messages, going by its feature or else by its first value that is not None."""
    element = getattr(examples.features.get(column), "feature", None)
    if element is not None:
        return isinstance(element, Mapping) or type(element).__name__ == "Json"
    return is_conversation(next((cell for cell in examples[column] if cell is not None), None))


def rows_to_classify(examples: Examples, column: str, reply: str | None, encoder: Encoder) -> Rows:
    """Whole conversations, each followed by what its cell in the `reply` column holds, if there is one."""

    def read() -> list[Example]:
        cells = as_written(examples, [column] if reply is None else [column, reply])
        replies = [[]] * len(cells) if reply is None else cells.parse(reply, lambda cell: read_turns(cell, "assistant"))
        return cells.parse(column, lambda cell, more: Example([*read_messages(cell), *more]), replies)

    return conversation_rows(examples, column, read, encoder, "read", {})
