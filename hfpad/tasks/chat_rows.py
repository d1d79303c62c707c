"""Rows of conversations, for every task that reads them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from hfpad.arrays.ragged import Ragged
from hfpad.chat.conversations import ChatEncoder, EncodedChat, Example, Purpose
from hfpad.chat.messages import from_json, is_conversation, read_messages, read_turns
from hfpad.chat.parts import Message
from hfpad.chat.tokenizing import ChatRow
from hfpad.chat.turns import with_calls_joined
from hfpad.encoding.costs import Costs, joined_names
from hfpad.encoding.encoder import Encoder
from hfpad.encoding.media_items import items_column
from hfpad.encoding.unknown_tokens import count_unknown
from hfpad.schema import IGNORE, MEDIA_ITEMS, TOKEN_WEIGHT
from hfpad.tasks.base import Rows, has_fractions
from hfpad.tasks.companions import Beside, read_companions
from hfpad.tasks.examples import Examples


def as_written(examples: Examples, columns: Sequence[str]) -> Examples:
    """Some columns without the nulls that Arrow filled in."""
    features = examples.features
    return Examples(
        {name: [_without_filled_nulls(cell, features.get(name)) for cell in examples[name]] for name in columns}
    )


def conversation_rows(
    examples: Examples,
    column: str,
    read: Callable[[], Sequence[Example]],
    encoder: Encoder,
    purpose: Purpose,
    options: Mapping[str, Any] | None,
    *,
    weighted: bool = False,
) -> Rows:
    """The rows of some conversations under the policy, with `labels` if they are for training.

    Args:
        column: The column to blame for a conversation that cannot be used.
        read: Reads the examples. It is not called where they have been rendered under another limit.
        options: The `template_kwargs` of all of them, or None if each has its own.
        weighted: Give the rows `token_weight` even if each target's is 1.
    """
    encode = ChatEncoder(encoder, purpose)

    def whole() -> Sequence[Any]:
        encode.check(options)
        return encode.whole(read())

    chats = Examples({column: examples.memoized("conversations", whole)}).parse(column, encode.fit)
    rows = [row for chat in chats for row in chat.rows]
    ids = _ids_of(rows)
    columns: dict[str, Any] = {"input_ids": ids}
    if encoder.vocabulary.processing:
        columns[MEDIA_ITEMS] = items_column(row.media for row in rows)
    if purpose == "train":
        weights = np.concatenate([np.zeros(0, np.float32), *(row.weights for row in rows)])
        columns["labels"] = ids.like(np.where(weights > 0, ids.values, np.int32(IGNORE)))
        if weighted or has_fractions(weights):
            columns[TOKEN_WEIGHT] = ids.like(weights)
    source = np.repeat(np.arange(len(chats)), [len(chat.rows) for chat in chats])
    return Rows(source, columns, _costs(chats, encoder))


def _ids_of(rows: Sequence[ChatRow]) -> Ragged:
    values = np.concatenate([np.zeros(0, np.int32), *(row.ids for row in rows)]).astype(np.int32)
    return Ragged.from_lengths(values, [len(row) for row in rows])


def _costs(chats: Sequence[EncodedChat], encoder: Encoder) -> Costs:
    by_row = count_unknown(encoder.vocabulary, _ids_of([row for chat in chats for row in chat.uncut]))
    tokens_unknown = Ragged.from_lengths(by_row, [len(chat.uncut) for chat in chats]).row_sums()
    counts = [(chat.tokens_in, chat.tokens_dropped, chat.left_out.total(), *chat.media_counts) for chat in chats]
    tokens_in, dropped, left_out, media_in, media_dropped = np.array(counts, np.int64).reshape(-1, 5).T
    names = joined_names(chat.left_out for chat in chats)
    return Costs(
        tokens_in,
        dropped,
        fields_left_out=left_out,
        field_names=names,
        tokens_unknown=tokens_unknown,
        media_in=media_in,
        media_dropped=media_dropped,
    )


def holds_conversations(examples: Examples, column: str) -> bool:
    """Whether a column has lists of messages, going by its feature or else by its first value that is not None."""
    element = getattr(examples.features.get(column), "feature", None)
    if element is not None:
        return isinstance(element, Mapping) or type(element).__name__ == "Json"
    return is_conversation(next((cell for cell in examples[column] if cell is not None), None))


def spells_conversations(examples: Examples, column: str) -> bool:
    """Whether a column has lists of messages as JSON text, going by its first value that is not None."""
    first = from_json(next((cell for cell in examples[column] if cell is not None), None))
    return is_conversation(first) and all(message.keys() & {"role", "from"} for message in first)


def rows_to_classify(
    examples: Examples, column: str, reply: str | None, companions: Sequence[str], encoder: Encoder
) -> Rows:
    """Whole conversations, each followed by what its cell in the `reply` column holds, if there is one."""

    def example(cell: Any, more: list[Message], beside: Beside) -> Example:
        messages = with_calls_joined(beside.with_system([*read_messages(cell), *more]))
        tools, options = beside.tools(), beside.options()
        return Example(messages, (), tools, options, beside.left_out(messages), beside.media)

    def read() -> list[Example]:
        cells = as_written(examples, [column, *([] if reply is None else [reply]), *companions])
        replies = [[]] * len(cells) if reply is None else cells.parse(reply, lambda cell: read_turns(cell, "assistant"))
        beside = read_companions(cells, companions, takes_media=encoder.vocabulary.processing is not None)
        return cells.parse(column, example, replies, beside)

    return conversation_rows(examples, column, read, encoder, "read", {})


def _without_filled_nulls(value: Any, feature: Any) -> Any:
    """A cell as it was before Arrow stored it, going by its `datasets` feature, or by its looks if that is None.

    Arrow gives each dict of a column the keys of all the others, as None, and a template would print them. But
    `{"unit": null}` is also a valid argument of a tool call, and `"default": null` a valid part of a schema.
    """
    if feature is not None:
        return _by_feature(value, feature)
    return _without_nulls(value) if _looks_filled(value) else value


def _by_feature(value: Any, feature: Any) -> Any:
    if isinstance(value, list) and hasattr(feature, "feature"):
        return [_by_feature(item, feature.feature) for item in value]
    if not isinstance(value, Mapping) or not isinstance(feature, Mapping):
        return value  # What is stored as JSON comes back as it was.
    nulls = [key for key, item in value.items() if item is None]
    # A key that no row has a value for cannot have come from another row's value.
    are_own = all(getattr(feature.get(key), "dtype", None) == "null" for key in nulls)
    return {key: _by_feature(item, feature.get(key)) for key, item in value.items() if are_own or item is not None}


def _looks_filled(value: Any) -> bool:
    """Whether a null stands where only Arrow puts one: outside a call's arguments and a schema's constants."""
    if isinstance(value, Mapping):
        items = (item for key, item in value.items() if key not in ("arguments", "content", "default", "const", "enum"))
        return any(item is None or _looks_filled(item) for item in items)
    return isinstance(value, list | tuple) and any(map(_looks_filled, value))


def _without_nulls(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list | tuple) else value
