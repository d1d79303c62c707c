"""Counting the tokens in all the rows of a long conversation, in linear time, without making those rows.

Where a template rewrites earlier turns, each row repeats the history before it. So the conversation is taken a few
exchanges at a time:

1. A part is encoded after the exchange before it, and that exchange is encoded alone. The difference is what the part
   adds: some rows, and tokens to the rows that it goes on from.
2. Each new row also holds the history that was skipped, whose length is added up along the way.

That is exact if the template writes an exchange alike wherever it stands in the history, and otherwise an estimate.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise

from hfpad.chat.rendering import Conversation
from hfpad.chat.truncation import Measure
from hfpad.chat.turns import exchange_starts, steps

_PART_MESSAGES = 6
_LONG_EXCHANGE = 24  # One with more messages is taken a few tool steps at a time.


def totals(
    chat: Conversation, encode: Callable[[Conversation], tuple[Sequence[int], Counter[str]]], measure: Measure
) -> tuple[int, Counter[str]]:
    """The tokens in a conversation's rows, and the fields that they leave out.

    Args:
        encode: The lengths of a conversation's rows, and the fields that they leave out.
    """
    edges = [*exchange_starts(chat.messages), len(chat.messages)]
    needs: dict[int, list[int]] = {}  # for each exchange or step, the messages of its exchange that it needs
    for start, stop in pairwise(edges):
        needs |= {start: [], **(steps(chat.messages, start, stop) if stop - start > _LONG_EXCHANGE else {})}

    def part(start: int, stop: int) -> Conversation:
        return chat.take([*range(edges[0]), *needs[start], *range(start, stop)])

    tokens, skipped, first, left_out = 0, 0, edges[0], Counter[str]()
    for start, stop in pairwise([*needs, edges[-1]]):
        is_last = stop == edges[-1]
        # The unit that the next part begins with must have a row for that part to go on from.
        if not is_last and (start - first < _PART_MESSAGES or not any(chat.trained[start:stop])):
            continue
        lengths, fields = encode(part(first, stop))
        tokens += sum(lengths) + len(lengths) * skipped
        left_out.update(fields)
        if not is_last:
            with_history, alone = measure([part(first, stop), overlap := part(start, stop)])
            skipped, first = skipped + with_history - alone, start
            lengths, fields = encode(overlap)
            tokens -= sum(lengths) + len(lengths) * skipped
            left_out.subtract(fields)
    return tokens, +left_out
