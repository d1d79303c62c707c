"""Extractive question answering: a question, a context, and where the answer is."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np

from hfpad.arrays.ragged import Array, Ragged
from hfpad.encoding.encoder import Encoded, Encoder
from hfpad.errors import HfpadError, check_int, cite
from hfpad.policies import Policy, Truncation, Windows
from hfpad.schema import Schema, standard
from hfpad.tasks.base import Rows, Task
from hfpad.tasks.examples import Examples

CONTEXT = 1
"""The context is the second text."""


@dataclass(frozen=True)
class QuestionAnswering(Task):
    """Windows over a context, labelled with the answer's first and last token. Use it with `Policy.for_qa()`.

    A window that does not hold the whole answer, and every window of an unanswerable question, points at the
    CLS token (or at column 0 if there is none).

    Args:
        answers: The column of answers, as in SQuAD: `{"text": [...], "answer_start": [...]}`, or a list of
            `{"text": ..., "answer_start": ...}`. The first is trained on, and none means unanswerable.
            None for rows without labels.
        max_question_length: A longer question is cut to this many tokens, and counted.
    """

    name = "question_answering"
    label_kind = "question_answering"
    column_fields = ("question", "context", "answers")

    question: str = "question"
    _: KW_ONLY
    context: str = "context"
    answers: str | None = None
    max_question_length: int = 64

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("max_question_length", check_int("max_question_length", self.max_question_length))

    def schema(self) -> Schema:
        answers = ("start_positions", "end_positions") if self.answers else ()
        return super().schema().with_columns(**standard("offset_mapping", "sequence_ids", *answers))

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
        sequence_ids = encoded.layout.sequence_ids()
        rows = Rows.of(encoded, offset_mapping=encoded.offset_mapping(), sequence_ids=sequence_ids)
        if answers is None:
            return rows

        characters = np.array(answers, np.int64).reshape(-1, 2)
        assert context.spans is not None
        start, end, holds_answer = _columns(encoded, *_answer_tokens(context.ids.like(context.spans), characters))
        no_answer = no_answer_columns(sequence_ids)
        positions = {
            "start_positions": np.where(holds_answer, start, no_answer),
            "end_positions": np.where(holds_answer, end, no_answer),
        }
        is_lost = characters[:, 1] > 0
        is_lost[plan.source[holds_answer]] = False
        return Rows(rows.source, {**rows.columns, **positions}, replace(rows.costs, answers_lost=is_lost))


def no_answer_columns(sequence_ids: Ragged) -> Array:
    """The column that stands for "no answer" in each row: where the CLS token is, and 0 if there is none.

    CLS is first, or else, as in XLNet, it follows the separator at the end.
    """
    is_special, ends = sequence_ids.values < 0, sequence_ids.offsets[1:]
    is_last = ~is_special[sequence_ids.starts] & is_special[ends - 1] & is_special[ends - 2]
    return np.where(is_last, sequence_ids.lengths - 1, 0)


def _answer_characters(answers: Any, context: str) -> tuple[int, int]:
    """The characters of the first answer without the space around it, or (0, 0) if there is none."""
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
    return spans[0] if spans else (0, 0)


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


def _answer_tokens(spans: Ragged, characters: Array) -> tuple[Array, Array]:
    """In each context, the first and last token that overlap the answer. If none does, the last is before the first."""
    starts, stops = np.repeat(characters.T.astype(spans.values.dtype), spans.lengths, 1)
    places = np.flatnonzero((spans.values[:, 1] > starts) & (spans.values[:, 0] < stops))
    rows = np.searchsorted(spans.offsets, places, "right") - 1
    first, last = spans.lengths, np.full(len(spans), -1)
    np.minimum.at(first, rows, places - spans.starts[rows])
    np.maximum.at(last, rows, places - spans.starts[rows])
    return first, last


def _columns(encoded: Encoded, first: Array, last: Array) -> tuple[Array, Array, Array]:
    """In each row, the columns of the answer's first and last token, and whether it holds them all."""
    plan = encoded.plan
    spans = plan.spans[CONTEXT]
    first, last = first[plan.source, None], last[plan.source, None]
    # Two pieces that touch were not cut apart, and an answer may run from one into the other.
    is_joined = spans.stops[:, :1] == spans.starts[:, -1:]
    holds = (spans.starts <= first) & (first <= last) & (last < np.where(is_joined, spans.stops[:, -1:], spans.stops))
    sizes = spans.stops - spans.starts
    shifts = encoded.layout.first_columns(CONTEXT)[:, None] + sizes.cumsum(1) - sizes - spans.starts
    shift = np.take_along_axis(shifts, holds.argmax(1)[:, None], 1)
    return (first + shift)[:, 0], (last + shift)[:, 0], holds.sum(1) > 0
