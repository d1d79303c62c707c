"""From a label for each token to entities in a text. `tag` and `decode_entities` share it."""

from __future__ import annotations

import re
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from hfpad.arrays.ragged import Array, offsets_of
from hfpad.encoding.words import Words, is_unspaced
from hfpad.tasks.span_labels import visible_ranges
from hfpad.tasks.tag_schemes import OUTSIDE, Scheme
from hfpad.tasks.word_rule import WordRule

Entity = dict[str, Any]


def choose_windows(rows: Array, keys: Array, is_read: Array, labels: Array, scheme: Scheme | None) -> Array:
    """For each distinct token, in the order of the keys, which of its copies in several windows decides its label.

    That is the copy with the most context, unless it has no label. All arrays have a value for each copy.

    Args:
        keys: Equal for the copies of one token.
        labels: Negative for none.
        scheme: For a model that learned each span whole in one window. An entity that a window sees across the edge
            of its share is then taken whole from that window.
    """
    rank = is_read.astype(np.int64)
    if scheme is not None and len(labels):
        known = np.maximum(labels, -1)
        goes_on = scheme.continues(known, np.zeros(len(labels) - 1, bool)) & (rows[1:] == rows[:-1])
        runs = np.cumsum(np.append(0, ~goes_on))
        rank += 2 * ((np.bincount(runs, is_read) > 0)[runs] & (scheme.kinds[known] != OUTSIDE))
    order = np.lexsort((-np.where(labels < 0, -1, rank), keys))
    return order[np.diff(keys[order], prepend=-1) > 0]


class Reading:
    """One text: what the model is shown, and which of its tokens speak for which characters.

    A model that learned only first pieces is shown the words with a space between them, as in training.
    """

    def __init__(self, text: str, rule: WordRule | None) -> None:
        self._text = text
        self._all_pieces = rule is not None and rule.all_pieces
        self._of_spans = rule is not None and rule.is_of_spans
        self._words = None if rule is None or rule.all_pieces else np.array(rule.split(text), np.int64).reshape(-1, 2)
        self.shown = text if self._words is None else " ".join(text[start:stop] for start, stop in self._words.tolist())

    def word_numbers(self, spans: Array) -> Array:
        """Each token's word in `shown`. As in training, a token belongs to the word that it ends in, or before."""
        if self._words is None:
            starts = np.array([match.start() for match in re.finditer(r"\S+", self.shown)], np.int64)
        else:
            starts = offsets_of(self._words[:, 1] - self._words[:, 0] + 1)
        return np.searchsorted(starts, spans[:, 1], "right") - 1

    def entities(self, spans: Array, labels: Array, scores: Array, scheme: Scheme) -> list[Entity]:
        """Put entities together from each token's characters in `shown`, and its label and score."""
        tokens, starts, stops = self._reach(spans)
        return join_entities(self._text, starts, stops, labels[tokens], scores[tokens], scheme, self._is_inside_word)

    def _reach(self, spans: Array) -> tuple[Array, Array, Array]:
        """The tokens that may be read, and the characters that each would label."""
        if self._words is not None:
            starts, stops = self._words[self.word_numbers(spans)].T
            return np.arange(len(spans)), starts, stops
        words = None if self._of_spans else Words(self._text)
        starts, stops = words.trimmed(spans[:, 0], spans[:, 1]) if words else visible_ranges(self._text, spans)
        tokens = np.flatnonzero(starts < stops)
        starts, stops = starts[tokens], stops[tokens]
        return (tokens, *words.widened(starts, stops)) if words and not self._all_pieces else (tokens, starts, stops)

    def _is_inside_word(self, place: int) -> bool:
        """Whether two pieces that meet here, and are both read, are of one word. Spans know no words."""
        pair = self._text[place - 1 : place + 1]
        if self._of_spans or any(map(is_unspaced, pair)):
            return False
        return self._all_pieces or (self._words is None and pair.isalnum())


def join_entities(
    text: str,
    starts: Array,
    stops: Array,
    labels: Array,
    scores: Array,
    scheme: Scheme,
    is_inside_word: Callable[[int], bool] = lambda place: False,
) -> list[Entity]:
    """Entities from labelled ranges of characters. Of ranges that overlap, the first decides for all."""
    if not len(labels):
        return []
    firsts = np.flatnonzero(np.append(True, starts[1:] >= np.maximum.accumulate(stops)[:-1]))
    starts, stops, labels, scores = starts[firsts], np.maximum.reduceat(stops, firsts), labels[firsts], scores[firsts]
    is_same_word = starts[1:] == stops[:-1]
    is_same_word[is_same_word] = [is_inside_word(place) for place in starts[1:][is_same_word].tolist()]
    return [
        {
            "entity_group": kind,
            "score": float(scores[first:after].mean()),
            "word": text[starts[first] : stops[after - 1]],
            "start": int(starts[first]),
            "end": int(stops[after - 1]),
        }
        for first, after, kind in entity_runs(labels, scheme, is_same_word)
    ]


def entity_runs(labels: Array, scheme: Scheme, is_same_word: Array | None = None) -> list[tuple[int, int, str]]:
    """The start, stop and kind of each entity in a sequence: `B-X I-X O B-Y` -> `[(0, 2, "X"), (3, 4, "Y")]`."""
    if not len(labels):
        return []
    goes_on = scheme.continues(labels, np.zeros(len(labels) - 1, bool) if is_same_word is None else is_same_word)
    bounds = np.flatnonzero(np.concatenate([[True], ~goes_on, [True]])).tolist()
    runs = zip(pairwise(bounds), scheme.kinds[labels[bounds[:-1]]].tolist(), strict=True)
    return [(first, after, kind) for (first, after), kind in runs if kind != OUTSIDE]
