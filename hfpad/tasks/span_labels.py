"""From character spans to a label for each token, in the one window that trains the token.

1. The windows are the policy's, whatever the spans, so that evaluation reads a text exactly as `tag` does.
2. A span becomes the tokens that it touches. If one of them reaches outside it, the span is lost.
3. All its tokens are trained in the window that holds it with the most context. If every window cuts it, it gets one
   more window, which trains nothing else and is never read for a prediction.
4. Of spans that overlap, the longest stays. The tokens of a lost span are trained as nothing, not as `O`.
"""

from __future__ import annotations

import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from hfpad.arrays.ragged import Array, Ragged, offsets_of
from hfpad.encoding.encoder import Encoded, Encoder
from hfpad.encoding.words import Words
from hfpad.errors import cite
from hfpad.planning import cuts
from hfpad.schema import IGNORE
from hfpad.tasks.span_formats import Annotation, Span
from hfpad.tasks.tag_schemes import Tags


class LostSpan(NamedTuple):
    """A span that is no label, in words for the ledger. A metric counts a gold one as missed."""

    span: Span
    example: str
    is_gold: bool


@dataclass(frozen=True, eq=False)
class Labelled:
    """Rows with their labels.

    Attributes:
        token_numbers: Each token's place in its text, and -1 at special tokens.
        is_read: Whether this is the window of the policy where the token has the most context.
        spans_in, losses: For each example.
    """

    encoded: Encoded
    labels: Ragged
    token_numbers: Ragged
    is_read: Ragged
    spans_in: Array
    losses: Sequence[Sequence[LostSpan]]


def label_spans(texts: Sequence[str], annotations: Sequence[Annotation], tags: Tags, encoder: Encoder) -> Labelled:
    """Tokenize, cut and label texts whose spans have been checked."""
    tokens = encoder.tokenize(texts, spans=True)
    assert tokens.spans is not None
    ids, plan = tokens.ids, encoder.plan([tokens.ids.lengths])
    bases = offsets_of([len(text) + 1 for text in texts])[ids.row_numbers(), None]
    characters = ids.like(np.stack(visible_ranges(" ".join(texts), tokens.spans + bases), 1) - bases)
    room = encoder.budget(encoder.vocabulary.template(1)) if encoder.policy.windows else None

    first_rows = offsets_of(np.bincount(plan.source, minlength=len(texts)))
    readers = ids.like(_best_windows(ids, plan, first_rows))
    trainers, labels = ids.like(readers.values.copy()), ids.like(np.full(len(ids.values), tags.outside, np.int32))
    spans_in, added = np.zeros(len(texts), np.int64), []
    losses: list[list[LostSpan]] = [[] for _ in texts]
    for number, annotation in enumerate(annotations):
        if annotation.spans or annotation.rivals:
            rows = slice(first_rows[number], first_rows[number + 1])
            windows = _Windows(plan.spans[0].starts[rows], plan.spans[0].stops[rows], readers[number], room)
            text = _Text(texts[number], characters[number], windows, labels[number], trainers[number])
            spans_in[number], losses[number] = text.label(annotation, tags)
            added += [(number, *window) for window in windows.added]

    encoded = encoder.encode(tokens, plan=_with_windows(plan, added))
    gather, source = encoded.layout.gather, encoded.plan.source
    numbers = gather([ids.positions().astype(np.int32)], -1)
    window = (np.arange(len(source)) - np.searchsorted(source, source))[numbers.row_numbers()]
    is_read, is_trained = (gather([each.values], -1).values == window for each in (readers, trainers))
    targets = np.where(is_trained, gather([labels.values], IGNORE).values, IGNORE).astype(np.int32)
    return Labelled(encoded, numbers.like(targets), numbers, numbers.like(is_read), spans_in, losses)


def visible_ranges(text: str, offsets: Array) -> tuple[Array, Array]:
    """Each token's characters, less white space, and with the accents after it that the tokenizer stripped.

    A token that is only white space ends up with `stop <= start`.
    """
    words = Words(text)
    starts, stops = words.trimmed(offsets[:, 0], offsets[:, 1])
    following = np.append(offsets[1:, 0], len(text))[: len(offsets)]
    is_before_gap = (starts < stops) & (stops < following) & (words.trimmed(stops, stops)[0] == stops)
    for token in np.flatnonzero(is_before_gap).tolist():
        while stops[token] < following[token] and unicodedata.category(text[stops[token]]).startswith("M"):
            stops[token] += 1
    return starts, stops


def _best_windows(ids: Ragged, plan: cuts.CutPlan, first_rows: Array) -> Array:
    """For each token, the number within its text of the window where it has the most context."""
    starts, _ = cuts.best_window_bounds(plan.source, plan.spans[0])
    shares = np.maximum(starts, 0) + ids.starts[plan.source]
    return np.searchsorted(shares, np.arange(len(ids.values)), "right") - 1 - first_rows[ids.row_numbers()]


def _with_windows(plan: cuts.CutPlan, added: Sequence[tuple[int, int, int]]) -> cuts.CutPlan:
    """A plan with more windows, each as its example, start and stop. They follow their example's own."""
    if not added:
        return plan
    [spans] = plan.spans
    rows = np.concatenate([np.column_stack([plan.source, spans.starts, spans.stops]), added])
    source, starts, stops = rows[np.argsort(rows[:, 0], kind="stable")].T
    return replace(plan, source=source, spans=(cuts.Spans.of(starts, stops),))


class _Windows:
    """The rows of one text.

    Args:
        starts, stops: Those of each row's pieces. A row has two if the middle is cut out, and is then the only one.
        readers: For each token, the window where it has the most context.
        room: How many tokens a window holds, or None if the policy has no windows.
    """

    def __init__(self, starts: Array, stops: Array, readers: Array, room: int | None) -> None:
        self._starts, self._stops, self._rows = starts.ravel().tolist(), stops.ravel().tolist(), len(starts)
        if room is None and self._stops[0] == self._starts[-1]:  # The two pieces touch, so nothing was cut.
            self._starts, self._stops = self._starts[:1], self._stops[-1:]
        self._readers, self._room = readers, room
        self.added: list[tuple[int, int]] = []

    def can_hold(self, first: int, after: int) -> bool:
        return bool(self._holding(first, after)) or after - first <= (self._room or 0)

    def trainer_of(self, first: int, after: int) -> int:
        """The window for tokens that `can_hold` accepts. It is one that reads some of them, wherever that can be."""

        def merit(window: int) -> tuple[bool, int]:
            reads_some = self._readers[first] <= window <= self._readers[after - 1]
            return reads_some, min(first - self._starts[window], self._stops[window] - after)

        if self._room is None:
            return 0
        if holding := self._holding(first, after):
            return max(holding, key=merit)
        start = min(max(first - (self._room - (after - first)) // 2, 0), len(self._readers) - self._room)
        self.added.append((start, start + self._room))
        return self._rows + len(self.added) - 1

    def _holding(self, first: int, after: int) -> range:
        return range(bisect_left(self._stops, after), bisect_right(self._starts, first))


class _Text:
    """One text that is being labelled. It writes each token's label, and the window that trains it, in place."""

    def __init__(self, text: str, characters: Array, windows: _Windows, labels: Array, trainers: Array) -> None:
        self._text, self._windows, self._labels, self._trainers = text, windows, labels, trainers
        self._visible = np.flatnonzero(characters[:, 0] < characters[:, 1])
        self._starts, self._stops = np.maximum.accumulate(characters[self._visible]).T.tolist()
        self._is_taken = np.zeros(len(labels), bool)

    def label(self, annotation: Annotation, tags: Tags) -> tuple[int, list[LostSpan]]:
        """Returns how many distinct spans there were, and those that were lost."""
        spans = dict.fromkeys(map(self._trimmed, annotation.spans))
        rivals = [span for span in dict.fromkeys(map(self._trimmed, annotation.rivals)) if span not in spans]
        losses = []
        for span in sorted(spans, key=lambda span: (span.start - span.end, span.start)):
            if reason := self._place(span, tags):
                is_gold = span.label is not None and span.start < span.end
                losses.append(self._lost(span, reason, is_gold=is_gold))
        losses += [self._lost(span, "is only another annotator's", is_gold=False) for span in rivals]
        return len(spans) + len(rivals), losses

    def _place(self, span: Span, tags: Tags) -> str | None:
        """Label a span's tokens, or return why that cannot be done."""
        low, high = bisect_right(self._stops, span.start), bisect_left(self._starts, span.end)
        if low >= high or span.start == span.end:
            return "has no token"
        first, after = int(self._visible[low]), int(self._visible[high - 1]) + 1
        start, stop = self._starts[low], self._stops[high - 1]
        if span.label is None:
            reason = "has no label"
        elif start < span.start or stop > span.end:
            reason = f"begins or ends inside a token of {cite(self._text[start:stop])}"
        elif not self._windows.can_hold(first, after):
            reason = "is cut away: no row holds it whole"
        elif self._is_taken[first:after].any():
            reason = "overlaps another span"
        elif self._would_merge(low, high, labels := tags.of_span(span.label, after - first), tags):
            reason = "follows or precedes another of its kind, and label_names has no B- tag to part them"
        else:
            self._labels[first:after], self._is_taken[first:after] = labels, True
            self._trainers[first:after] = self._windows.trainer_of(first, after)
            return None
        self._labels[first:after][~self._is_taken[first:after]] = IGNORE
        return reason

    def _would_merge(self, low: int, high: int, labels: Sequence[int], tags: Tags) -> bool:
        """Whether these labels would be read as one entity with a neighbour's, as under a scheme with only `I-`."""
        if tags.scheme.opens[labels[0]]:
            return False
        neighbours = self._visible[[place for place in (low - 1, high) if 0 <= place < len(self._visible)]]
        kinds = tags.scheme.kinds[self._labels[neighbours[self._is_taken[neighbours]]]]
        return not tags.scheme.closes[labels[-1]] and tags.scheme.kinds[labels[0]] in kinds

    def _trimmed(self, span: Span) -> Span:
        """A span without the white space that a mouse selects along with it."""
        there = self._text[span.start : span.end]
        start = span.start + len(there) - len(there.lstrip())
        return Span(start, start + len(there.strip()), span.label)

    def _lost(self, span: Span, reason: str, *, is_gold: bool) -> LostSpan:
        label = f" ({cite(span.label)})" if span.label else ""
        return LostSpan(span, f"{cite(self._text[span.start : span.end])}{label}, which {reason}", is_gold)
