"""Tokenizes a context with each of its choices, and finds the one place from which they are all scored."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

import numpy as np

from hfpad.arrays.ragged import Array, Ragged
from hfpad.encoding.encoder import Encoder
from hfpad.errors import RowError, cite
from hfpad.tasks.causal_lm import without_bos
from hfpad.tasks.completion import split_at_completions

# In tokens before a context's end: where its tail begins, where the seam does, and from where a choice may change them.
_TAIL, _SEAM, _OPEN = 12, 8, 4


def tokenize_choices(texts: list[str], choices: list[str], owners: Array, encoder: Encoder) -> tuple[Ragged, Array]:
    """The ids of each `text + choice`, and how many of them are context: those that all of one owner begin with.

    After "sledge: ", the space is a part of the token " none", but a token of its own before "2". Spaces at a text's
    end therefore go to the choice, and so does any token that differs between the choices.
    """
    contexts = [text.rstrip(" \t") or text for text in texts]
    endings = [text[len(context) :] + choice for text, context, choice in zip(texts, contexts, choices, strict=True)]
    before, after = _split(contexts, endings, encoder)
    if rows := [row for row, ids in enumerate(after) if not len(ids)]:
        raise RowError(rows, f"is {cite(choices[rows[0]])}, which makes no token. Leave it out.", "continuations")
    firsts = np.searchsorted(owners, owners)
    shared = np.array([common_length(ids, before[first]) for ids, first in zip(before, firsts, strict=True)])
    whole = [np.concatenate(pair) for pair in zip(before, after, strict=True)]
    return Ragged.from_lengths(np.concatenate(whole), np.array(list(map(len, whole)))), least_by_owner(shared, owners)


def least_by_owner(values: Array, owners: Array) -> Array:
    """For each value, the least of its owner's. Owners ascend: `[3, 2, 5]` of `[0, 0, 1]` -> `[2, 2, 5]`."""
    _, firsts, counts = np.unique(owners, return_index=True, return_counts=True)
    return np.repeat(np.minimum.reduceat(values, firsts), counts)


def common_length(first: Array, second: Array) -> int:
    """How many ids two rows begin with alike."""
    size = min(len(first), len(second))
    return int(np.append(first[:size] != second[:size], True).argmax())


@dataclass(frozen=True, eq=False)
class _Tail:
    """The end of a context, which stands in for it before each choice.

    Attributes:
        settled: The context's ids, but for the last few, which a choice may change.
        expected: The ids that the tail has up to the same place.
    """

    text: str
    settled: Array
    expected: Array


def _split(contexts: list[str], endings: list[str], encoder: Encoder) -> tuple[list[Array], list[Array]]:
    """As `split_at_completions`, but a context that occurs several times is tokenized once.

    Only its tail is tokenized again. A choice that changes more than the tail's last tokens gets the whole context.
    """
    tails = _tails([context for context, count in Counter(contexts).items() if count > 1], encoder)
    shown = [tails[context].text if context in tails else context for context in contexts]
    before, after = ([ids[row] for row in range(len(ids))] for ids in split_at_completions(shown, endings, encoder))
    for row, context in enumerate(contexts):
        if (tail := tails.get(context)) is None:
            continue
        if common_length(before[row], tail.expected) == len(tail.expected):
            before[row] = np.concatenate([tail.settled, before[row][len(tail.expected) :]])
        else:
            before[row], after[row] = (ids[0] for ids in split_at_completions([context], [endings[row]], encoder))
    return before, after


def _tails(contexts: list[str], encoder: Encoder) -> dict[str, _Tail]:
    """The tail of each context that ends in the same ids as its tail does alone."""
    if not contexts:
        return {}
    tokens = encoder.tokenize(contexts, spans=True)
    assert tokens.spans is not None
    spans, whole = tokens.ids.like(tokens.spans), without_bos(tokens, encoder).ids
    texts = [text[spans[row][-_TAIL, 0] :] if len(whole[row]) > _TAIL else "" for row, text in enumerate(contexts)]
    alone = without_bos(encoder.tokenize(texts), encoder).ids
    return {
        context: _Tail(texts[row], whole[row][:-_OPEN], alone[row][:-_OPEN])
        for row, context in enumerate(contexts)
        if common_length(whole[row][::-1], alone[row][::-1]) >= _SEAM
    }
