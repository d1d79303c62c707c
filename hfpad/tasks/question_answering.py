"""Extractive question answering: a question, a context, and where the answer is."""

from __future__ import annotations

import json
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np

from hfpad.arrays.ragged import Array, Ragged, offsets_of, ranges
from hfpad.encoding.encoder import Encoded, Encoder
from hfpad.errors import HfpadError, check_int, cite
from hfpad.policies import Policy, Truncation, Windows
from hfpad.schema import Schema, standard
from hfpad.tasks.base import Rows, Task
from hfpad.tasks.empty_windows import checked_share, take_rows, thinned
from hfpad.tasks.examples import Examples
from hfpad.tasks.row_text import PER_ROW, TEXT_SCHEMA, strings, text_of_rows

CONTEXT = 1
"""The context is the second text."""
ANSWER_TEXTS = "answer_texts"
"""The column of a question's gold answers, as JSON, for metrics."""


@dataclass(frozen=True)
class QuestionAnswering(Task):
    """Windows over a context, labelled with the answer's first and last token. Use it with `Policy.for_qa()`.

    Every gold answer is a target in the windows that hold it, and a window that holds several is repeated for each.
    Answers that overlap are one answer as different annotators marked it, and the first that fits stands for them.
    A window that holds no whole answer points at the CLS token (or at column 0 if there is none).

    Args:
        answers: The column of answers, as in SQuAD: `{"text": [...], "answer_start": [...]}`, or a list of
            `{"text": ..., "answer_start": ...}`. An empty one means unanswerable. None for rows without labels.
        max_question_length: A longer question is cut to this many tokens, and counted.
        keep_empty, seed: The share of the windows without an answer to keep for training, and the seed of that choice.
    """

    name = "question_answering"
    label_kind = "question_answering"
    column_fields = ("question", "context", "answers")

    question: str = "question"
    _: KW_ONLY
    context: str = "context"
    answers: str | None = None
    max_question_length: int = 64
    keep_empty: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("max_question_length", check_int("max_question_length", self.max_question_length))
        self._set("keep_empty", checked_share(self.keep_empty))
        self._set("seed", check_int("seed", self.seed, minimum=0))

    def schema(self) -> Schema:
        gold = {**standard("start_positions", "end_positions"), **TEXT_SCHEMA, ANSWER_TEXTS: PER_ROW}
        return (
            super().schema().with_columns(**standard("offset_mapping", "sequence_ids"), **gold if self.answers else {})
        )

    def default_policy(self, max_length: int | None, model_limit: int | None) -> Policy:
        limit = min(model_limit or 384, 384) if max_length is None else max_length
        return Policy.for_qa(limit, min(limit // 3, 128))

    def with_windows(self, policy: Policy, windows: Windows) -> Policy:
        return replace(policy, truncation=Truncation("only_second"), windows=windows)

    def remedy(self, encoder: Encoder) -> str:
        questions = f"To keep more of the questions, raise max_question_length (now {self.max_question_length})."
        return questions if encoder.policy.windows else f"To keep every context whole, use Policy.for_qa(). {questions}"

    def rows(self, examples: Examples, encoder: Encoder) -> Rows:
        if encoder.policy.windows and encoder.policy.truncation.strategy != "only_second":
            raise HfpadError("Windows must slide over the context. Use Truncation('only_second'), or Policy.for_qa().")
        questions = examples.texts(self.question, may_be_blank=False)
        contexts = examples.texts(self.context, may_be_blank=False)
        answers = None if self.answers is None else examples.parse(self.answers, _answer_characters, contexts)

        question, context = (encoder.tokenize(texts, spans=True) for texts in (questions, contexts))
        plan = encoder.plan([np.minimum(question.ids.lengths, self.max_question_length), context.ids.lengths])
        encoded = encoder.encode(question, context, plan=plan)
        sequence_ids, offsets = encoded.layout.sequence_ids(), encoded.offset_mapping()
        rows = Rows.of(encoded, offset_mapping=offsets, sequence_ids=sequence_ids)
        if answers is None:
            return rows

        gold = [
            json.dumps([text[start:stop] for start, stop in each]) for text, each in zip(contexts, answers, strict=True)
        ]
        for_metrics = text_of_rows(contexts, plan.source, offsets, sequence_ids.values == CONTEXT)
        for_metrics[ANSWER_TEXTS] = strings(gold)[plan.source]
        windows, positions, answers_lost = _targets(encoded, answers)
        has_answer = positions[:, 0] >= 0
        start, end = np.where(has_answer, positions.T, no_answer_columns(sequence_ids)[windows])
        rows = replace(rows, columns={**rows.columns, **for_metrics})
        rows = rows if len(windows) == len(rows.source) else take_rows(rows, windows)
        columns = {**rows.columns, "start_positions": start, "end_positions": end}
        rows = Rows(rows.source, columns, replace(rows.costs, answers_lost=answers_lost))
        return thinned(rows, has_answer, self.keep_empty, self.seed)


def no_answer_columns(sequence_ids: Ragged) -> Array:
    """The column that stands for "no answer" in each row: where the CLS token is, and 0 if there is none.

    CLS is first, or else, as in XLNet, it follows the separator at the end.
    """
    is_special, ends = sequence_ids.values < 0, sequence_ids.offsets[1:]
    is_last = ~is_special[sequence_ids.starts] & is_special[ends - 1] & is_special[ends - 2]
    return np.where(is_last, sequence_ids.lengths - 1, 0)


def _answer_characters(answers: Any, context: str) -> list[tuple[int, int]]:
    """The characters of each distinct answer, without the space around it."""
    spans = []
    for text, start in _listed(answers):
        if not isinstance(text, str) or not text.strip() or not isinstance(start, numbers.Integral):
            raise HfpadError(f"has the answer {cite(text)} at {cite(start)}. It needs some text and a whole number.")
        start = int(start)
        if start < 0 or not context.startswith(text, start):
            found = context.find(text)
            where = f"It is at {found}." if found >= 0 else "It is nowhere in the context."
            raise HfpadError(
                f"has the answer {cite(text)} with answer_start {start}, "
                f"where the context has {cite(context[max(start, 0) : start + len(text)])}. {where}"
            )
        spans.append((start + len(text) - len(text.lstrip()), start + len(text.rstrip())))
    return list(dict.fromkeys(spans))


def _listed(answers: Any) -> list[tuple[Any, Any]]:
    """The (text, start) pairs of any of the usual layouts."""
    if isinstance(answers, list | tuple):
        return [pair for answer in answers for pair in _listed(answer)]
    if isinstance(answers, Mapping) and {"text", "answer_start"} <= answers.keys():
        texts, starts = answers["text"], answers["answer_start"]
        if not isinstance(texts, list | tuple):
            return [(texts, starts)]
        if isinstance(starts, Sequence) and len(starts) == len(texts):
            return list(zip(texts, starts, strict=True))
    raise HfpadError(
        f"is {cite(answers)}. Answers look like {{'text': [...], 'answer_start': [...]}}, "
        "with two empty lists if the question has none."
    )


def _targets(encoded: Encoded, answers: Sequence[Sequence[tuple[int, int]]]) -> tuple[Array, Array, Array]:
    """The rows to make: for each, its window, and the columns of its answer's first and last token, or -1 for none.

    Also returns for each example how many of its answers are no target, and overlap none.
    """
    context, source = encoded.tokens[CONTEXT], encoded.plan.source
    assert context.spans is not None
    counts = np.array([len(each) for each in answers], np.int64)
    characters = np.array([span for each in answers for span in each], np.int64).reshape(-1, 2)
    offsets = context.ids.like(context.spans)
    offsets = offsets if (counts == 1).all() else offsets.take(np.repeat(np.arange(len(counts)), counts))
    first, last = _answer_tokens(offsets, characters)

    # Each window is paired with each answer of its example.
    windows = np.repeat(np.arange(len(source)), counts[source])
    paired = ranges(offsets_of(counts)[source], counts[source])
    start, end, holds = _columns(encoded, windows, first[paired], last[paired])
    targets: list[list[tuple[int, int]]] = [[] for _ in source]
    for window, *target in np.stack([windows, start, end], 1)[holds].tolist():
        if not any(target[0] <= other[1] and other[0] <= target[1] for other in targets[window]):
            targets[window].append((target[0], target[1]))
    rows = [(window, *target) for window, each in enumerate(targets) for target in each or [(-1, -1)]]
    table = np.array(rows, np.int64).reshape(-1, 3)

    is_held = Ragged.from_lengths(np.bincount(paired[holds], minlength=len(characters)) > 0, counts)
    lost = np.zeros(len(counts), np.int64)
    for example in np.flatnonzero(is_held.row_sums() < counts).tolist():
        counted = [span for span, held in zip(answers[example], is_held[example], strict=True) if held]
        for span in answers[example]:
            if not any(span[0] < other[1] and other[0] < span[1] for other in counted):
                counted.append(span)
                lost[example] += 1
    return table[:, 0], table[:, 1:], lost


def _answer_tokens(spans: Ragged, characters: Array) -> tuple[Array, Array]:
    """In each context, the first and last token that overlap the answer. If none does, the last is before the first."""
    starts, stops = np.repeat(characters.T.astype(spans.values.dtype), spans.lengths, 1)
    places = np.flatnonzero((spans.values[:, 1] > starts) & (spans.values[:, 0] < stops))
    rows = np.searchsorted(spans.offsets, places, "right") - 1
    first, last = spans.lengths, np.full(len(spans), -1)
    np.minimum.at(first, rows, places - spans.starts[rows])
    np.maximum.at(last, rows, places - spans.starts[rows])
    return first, last


def _columns(encoded: Encoded, windows: Array, first: Array, last: Array) -> tuple[Array, Array, Array]:
    """In each of these windows, the columns of an answer's first and last token, and whether it holds them all."""
    spans = encoded.plan.spans[CONTEXT]
    spans = replace(spans, starts=spans.starts[windows], stops=spans.stops[windows])
    first, last = first[:, None], last[:, None]
    # Two pieces that touch were not cut apart, and an answer may run from one into the other.
    is_joined = spans.stops[:, :1] == spans.starts[:, -1:]
    holds = (spans.starts <= first) & (first <= last) & (last < np.where(is_joined, spans.stops[:, -1:], spans.stops))
    sizes = spans.stops - spans.starts
    shifts = encoded.layout.first_columns(CONTEXT)[windows, None] + sizes.cumsum(1) - sizes - spans.starts
    shift = np.take_along_axis(shifts, holds.argmax(1)[:, None], 1)
    return (first + shift)[:, 0], (last + shift)[:, 0], holds.sum(1) > 0
