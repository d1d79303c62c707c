"""Rows under a processor, which writes each placeholder out to the tokens of its image or clip.

The template writes one token for an item, and all the work on turns and targets is done on that text. Only just before
it is tokenized is it expanded, and its targets moved. So every limit counts an item's tokens, and every cut, being
between turns, takes whole items.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from hfpad.chat.chat_template import ChatTemplate
from hfpad.chat.parts import items_of
from hfpad.chat.rendering import Conversation
from hfpad.chat.row_texts import RowText
from hfpad.chat.tokenizing import ChatRow, ChatTokenizer
from hfpad.encoding.media_items import Expansion, MediaItem, Processing
from hfpad.errors import HfpadError, count


@dataclass(frozen=True, eq=False, kw_only=True)
class _ExpandedRow(ChatRow):
    """A row that is made again when it is cut: an image's tokens may depend on how many others there are.

    Attributes:
        ending_at: The row that ends after one of its trained replies, by that reply's place among them.
    """

    ending_at: Callable[[int], ChatRow]

    def within(self, limit: int) -> ChatRow | None:
        if len(self) <= limit:
            return self
        rows = (self.ending_at(number) for number, (stop, _) in [*enumerate(self.cuts)][::-1] if stop <= limit)
        return next((row for row in rows if len(row) <= limit), None)


class ExpandingTokenizer:
    """A `ChatTokenizer` for the rows of a processor."""

    def __init__(self, tokenize: ChatTokenizer, processing: Processing) -> None:
        self._tokenize, self._processing = tokenize, processing

    def __call__(self, row_texts: Sequence[tuple[RowText, Conversation]]) -> list[ChatRow | HfpadError]:
        results: dict[int, ChatRow | HfpadError] = {}
        expanded = {}
        for number, (row_text, chat) in enumerate(row_texts):
            try:
                items = self._items(row_text.text, chat)
                expanded[number] = items, self._processing.expand(row_text.text, items, chat.marker)
            except HfpadError as error:
                results[number] = error
        moved = [(_moved(row_texts[n][0], expansion), row_texts[n][1]) for n, (_, expansion) in expanded.items()]
        for number, row in zip(expanded, self._tokenize(moved), strict=True):
            results[number] = (
                row if isinstance(row, HfpadError) else self._framed(row, *expanded[number], *row_texts[number])
            )
        return [results[number] for number in range(len(row_texts))]

    def _items(self, text: str, chat: Conversation) -> list[MediaItem]:
        """The items of a row, which is the beginning of its conversation. Each kind stays in its order."""
        left = {kind: text.count(token) for kind, token in self._processing.placeholders.items()}
        items = []
        for item in items_of(chat.messages):
            left[item.kind] -= 1
            items += [item] * (left[item.kind] >= 0)
        return items

    def _framed(
        self, row: ChatRow, items: list[MediaItem], expansion: Expansion, row_text: RowText, chat: Conversation
    ) -> ChatRow:
        before, after = (np.array(ids, row.ids.dtype) for ids in (expansion.before, expansion.after))
        return _ExpandedRow(
            np.concatenate([before, row.ids, after]),
            np.pad(row.weights, (len(before), len(after))),
            [(len(before) + stop, np.append(suffix, after)) for stop, suffix in row.cuts],
            items,
            ending_at=partial(self._ending_at, row_text, chat),
        )

    def _ending_at(self, row_text: RowText, chat: Conversation, number: int) -> ChatRow:
        reply = row_text.replies[number]
        targets = [(start, min(stop, reply.stop), w) for start, stop, w in row_text.targets if start < reply.stop]
        text = row_text.text[: reply.stop] + reply.ending.suffix
        [row] = self([(RowText(text, targets, row_text.replies[: number + 1]), chat)])
        if isinstance(row, HfpadError):
            raise row
        return row


def check_all_written(template: ChatTemplate, chat: Conversation, processing: Processing) -> None:
    """Refuse a conversation unless the template writes one placeholder for each item. Only their order ties them."""
    if not (kinds := Counter(item.kind for item in items_of(chat.messages))):
        return
    text = template.render.text(chat)
    for kind, token in processing.placeholders.items():
        if text.count(token) != kinds[kind]:
            raise HfpadError(
                f"has {count(kinds[kind], f'{kind} part')}, and the chat template writes "
                f"{count(text.count(token), 'placeholder')}. Some templates take media only in the user's turns."
            )


def _moved(row_text: RowText, expansion: Expansion) -> RowText:
    """A row in its expanded text. What the processor wrote is no target."""
    pieces = [(start, stop, place - start) for start, stop, place in expansion.pieces]
    targets = [
        (max(low, start) + shift, min(high, stop) + shift, weight)
        for low, high, weight in row_text.targets
        for start, stop, shift in pieces
        if max(low, start) < min(high, stop)
    ]
    replies = [
        replace(reply, stop=reply.stop + next(shift for start, _, shift in pieces[::-1] if start < reply.stop))
        for reply in row_text.replies
    ]
    return RowText(expansion.text, targets, replies, row_text.last)
