"""From start and end logits to answers, with all windows on one scale."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

from hfpad.arrays.ragged import Array, Ragged, offsets_of, ranges
from hfpad.encoding.words import Words
from hfpad.errors import RowError, check_int
from hfpad.tasks.question_answering import CONTEXT, no_answer_columns

Answer = dict[str, Any]

# With no limit on an answer's length, a window has too many spans to list, and nearly all have no weight. So a span of
# more than `_SHORT` tokens is listed only if it begins and ends among its window's `_EDGES` likeliest starts and ends.
_SHORT, _EDGES = 15, 64
# A long span is often the start of one likely answer and the end of another, so it must win by this much.
_LONG_PENALTY = 1.0


@dataclass(frozen=True, eq=False)
class Scored:
    """Windows with their logits.

    Attributes:
        source: For each window, its question.
        logits: For each token, its start and end logit.
        offset_mapping, sequence_ids: The columns that `QuestionAnswering` writes.
    """

    source: Array
    logits: Ragged
    offset_mapping: Ragged
    sequence_ids: Ragged

    @classmethod
    def of(cls, source: Array, columns: Mapping[str, Any], logits: Ragged) -> Scored:
        return cls(source, logits, columns["offset_mapping"], columns["sequence_ids"])

    def by_question(self, questions: int) -> Iterator[Scored]:
        order = np.argsort(self.source, kind="stable")
        for start, stop in pairwise(np.searchsorted(self.source[order], np.arange(questions + 1))):
            rows = order[start:stop]
            yield Scored(
                self.source[rows], *(c.take(rows) for c in (self.logits, self.offset_mapping, self.sequence_ids))
            )


@dataclass(frozen=True, eq=False)
class Candidates:
    """What one document offers in answer to a question. The defaults are those of a document without windows.

    Attributes:
        spans: The best ones, as their logit and their start and stop in the context.
        total: The log-sum-exp of the logits of all its spans.
        no_answer: The lowest logit that one of its windows gives to "no answer".
    """

    context: str
    spans: Sequence[tuple[float, int, int]] = ()
    total: float = -np.inf
    no_answer: float = np.inf


@dataclass(frozen=True)
class Decoder:
    """Ranks spans by start logit + end logit over all the windows of all documents.

    A softmax for each window or document would let those without the answer vote as loudly as the one that has it. Here
    a span that several windows hold counts once, in the window where it has the most context, and one softmax over all
    spans and "no answer" gives the scores.
    """

    top_k: int = 1
    max_answer_len: int | None = None
    handle_impossible_answer: bool = False
    align_to_words: bool = True

    def __post_init__(self) -> None:
        check_int("top_k", self.top_k)
        if self.max_answer_len is not None:
            check_int("max_answer_len", self.max_answer_len)

    def decode(self, windows: Scored, contexts: Sequence[str]) -> Iterator[list[Answer]]:
        """For each question, its best answers; the empty one if there is no other."""
        return (self.ranked([each])[1] for each in self.candidates(windows, contexts))

    def candidates(self, windows: Scored, contexts: Sequence[str]) -> Iterator[Candidates]:
        """For each question and its context, the best spans."""
        if not np.isfinite(windows.logits.values).all():
            rows = windows.logits.row_numbers()[~np.isfinite(windows.logits.values).all(1)]
            raise RowError(np.unique(windows.source[rows]), "has logits that are NaN or infinite. Check the model.")
        words = lru_cache(maxsize=1)(Words)  # Questions about one context usually come together.
        for own, context in zip(windows.by_question(len(contexts)), contexts, strict=True):
            yield self._candidates(own, context, words(context)) if len(own.source) else Candidates(context)

    def ranked(self, documents: Sequence[Candidates]) -> tuple[list[int | None], list[Answer]]:
        """The best answers to one question over all its documents, and the document of each; None for no answer."""
        # The window that is surest of an answer speaks for them all: the others were bound to have none.
        no_answer = min((each.no_answer for each in documents), default=np.inf)
        if no_answer == np.inf:
            return [None], [empty_answer()]
        total = np.logaddexp.reduce(sorted(each.total for each in documents), initial=no_answer)
        found: list[tuple[float, str, int, int, int | None]] = [
            (logit, each.context, start, stop, number)
            for number, each in enumerate(documents)
            for logit, start, stop in each.spans
        ]
        found.sort(key=lambda span: span[1])  # so that ties do not depend on the order of the documents
        if self.handle_impossible_answer or not found:
            found.append((no_answer, "", 0, 0, None))
        best = sorted(found, key=lambda span: -span[0])[: self.top_k]
        answers = [_answer(context, start, stop, np.exp(logit - total)) for logit, context, start, stop, _ in best]
        return [span[-1] for span in best], answers

    def _candidates(self, windows: Scored, context: str, words: Words) -> Candidates:
        no_answer = windows.logits.values[windows.logits.starts + no_answer_columns(windows.sequence_ids)].sum(1).min()
        starts, stops, logits = _in_best_windows(*self._spans(windows, words))
        total = np.logaddexp.reduce(logits, initial=-np.inf)
        if self.align_to_words:
            starts, stops, logits = _merged(*words.widened(starts, stops), logits)
        best = np.argsort(-logits, kind="stable")[: self.top_k]
        return Candidates(context, [(logits[i], starts[i], stops[i]) for i in best], total, float(no_answer))

    def _spans(self, windows: Scored, words: Words) -> tuple[Array, Array, Array, Array]:
        """Each candidate of each window: its start and stop, its logit, and the characters on its shorter side."""
        is_context, window_of = windows.sequence_ids.values == CONTEXT, windows.logits.row_numbers()
        tokens, edges = np.flatnonzero(is_context), offsets_of(windows.sequence_ids.like(is_context).row_sums())
        places = np.arange(len(tokens))
        reach = np.minimum(edges[window_of[tokens] + 1] - places, self.max_answer_len or _SHORT)
        first, last = np.repeat(tokens, reach), tokens[ranges(places, reach)]
        characters, logits = windows.offset_mapping.values, windows.logits.values.astype(np.float64)
        scores = logits[first, 0] + logits[last, 1]
        if self.max_answer_len is None:
            longer = np.concatenate([_long_spans(own, logits) for own in np.split(tokens, edges[1:-1])], 1)
            first, last = np.concatenate([(first, last), longer], 1)
            scores = np.append(scores, logits[longer[0], 0] + logits[longer[1], 1] - _LONG_PENALTY)

        starts, stops = words.trimmed(characters[first, 0], characters[last, 1])
        opening, closing = tokens[edges[window_of[first]]], tokens[edges[window_of[first] + 1] - 1]
        margins = np.minimum(starts - characters[opening, 0], characters[closing, 1] - stops)
        has_text = starts < stops
        return starts[has_text], stops[has_text], scores[has_text], margins[has_text]


def _long_spans(tokens: Array, logits: Array) -> Array:
    """The first and the last tokens of one window's likely spans of over `_SHORT` tokens."""
    starts, ends = tokens[np.argsort(-logits[tokens], 0, kind="stable")[:_EDGES]].T
    firsts, lasts = np.nonzero(ends - starts[:, None] >= _SHORT)
    return np.stack([starts[firsts], ends[lasts]])


def _in_best_windows(starts: Array, stops: Array, scores: Array, margins: Array) -> tuple[Array, Array, Array]:
    """Each distinct span, with its score where its margin is widest. Of several there, the highest."""
    order, firsts = _equal_spans(starts, stops)
    widest = np.repeat(np.maximum.reduceat(margins[order], firsts), np.diff(firsts, append=len(order)))
    scores = np.where(margins[order] == widest, scores[order], -np.inf)
    return starts[order[firsts]], stops[order[firsts]], np.maximum.reduceat(scores, firsts)


def _merged(starts: Array, stops: Array, scores: Array) -> tuple[Array, Array, Array]:
    """Each distinct span, with the log-sum-exp of its scores."""
    order, firsts = _equal_spans(starts, stops)
    return starts[order[firsts]], stops[order[firsts]], np.logaddexp.reduceat(scores[order], firsts)


def _equal_spans(starts: Array, stops: Array) -> tuple[Array, Array]:
    """The order that puts equal spans together, and where each run of them begins in it."""
    keys = starts << 32 | stops
    order = np.argsort(keys, kind="stable")
    return order, np.flatnonzero(np.diff(keys[order], prepend=-1))


def empty_answer() -> Answer:
    """The answer to a question that had no text to read."""
    return _answer("", 0, 0, 0)


def _answer(context: str, start: Any, end: Any, score: Any) -> Answer:
    return {"score": min(float(score), 1.0), "start": int(start), "end": int(end), "answer": context[start:end]}
