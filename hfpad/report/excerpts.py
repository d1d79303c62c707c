"""What a report quotes: the text that falls off, as it was typed, and one row with its labels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import datasets
import numpy as np

from hfpad.arrays.ragged import Array, Nested
from hfpad.checking.display import MarkedRow
from hfpad.checking.marking import marked_rows
from hfpad.data.mapper import Mapper
from hfpad.encoding.encoder import Encoder
from hfpad.encoding.setup import Setup
from hfpad.encoding.texts import is_text
from hfpad.report.outcomes import Outcome
from hfpad.tasks.base import Task

_CONTEXT, _SHOWN = 60, 240  # characters
_SHOWN_TOKENS = 120


@dataclass(frozen=True)
class Excerpt:
    """Where one row is cut: the last of the text that is `kept` there, and the first that is `lost`."""

    row: int
    max_length: int | None
    tokens_dropped: int
    kept: str
    lost: str


def excerpts(dataset: datasets.Dataset, task: Task, setup: Setup, outcome: Outcome) -> list[Excerpt]:
    """From the row that loses most, a middling one, and the one that loses least."""
    cut = np.flatnonzero(outcome.costs.tokens_dropped)
    if not len(cut) or setup.policy.windows:
        return []
    ranked, found = cut[np.argsort(-outcome.costs.tokens_dropped[cut], kind="stable")], []
    for place in dict.fromkeys(ranked[[0, len(ranked) // 2, -1]].tolist()):
        row = int(outcome.examples[place])
        block = dataset.with_format("arrow")[[row]]
        whole, kept = (_ids(Mapper(each, task, "error", ()), block) for each in (setup.unlimited(), setup))
        if len(kept) < len(whole):  # or the cut is in a target, or in a question that is cut at any limit
            before, lost = _quoted(
                whole, *_gap(whole, kept), [dataset[row][name] for name in task.columns], Encoder(setup)
            )
            before = f"…{before[-_CONTEXT:]}" if len(before) > _CONTEXT else before
            lost = f"{lost[:_SHOWN]}…" if len(lost) > _SHOWN else lost
            found.append(Excerpt(row, setup.max_length, int(outcome.costs.tokens_dropped[place]), before, lost))
    return found


def labelled_row(dataset: datasets.Dataset, task: Task, setup: Setup, outcome: Outcome) -> Sequence[MarkedRow]:
    """An example of middling length, as `show` gives it. Of its windows, the first that has the answer."""
    number = int(outcome.examples[np.argsort(outcome.tokens, kind="stable")[len(outcome.tokens) // 2]])
    mapper, block = Mapper(setup, task, "error", ()), dataset.with_format("arrow")[[number]]
    rows = mapper.table(block, [number], *mapper.rows(block, [number])).to_pylist()
    row = next((row for row in rows if row.get("end_positions")), rows[0])
    return marked_rows([row], setup.vocabulary.tokenizer, task.schema(), width=_SHOWN_TOKENS, first_number=number).rows


def _ids(mapper: Mapper, block: Any) -> Array:
    ids: Any = mapper.rows(block, [0])[0].columns["input_ids"]
    return (ids.values.values if isinstance(ids, Nested) else ids.values).astype(np.int64)


def _gap(whole: Array, kept: Array) -> tuple[int, int]:
    """Where the first run of tokens that `kept` lacks starts, and where the last stops."""
    before, after = (
        int(np.append(a[: len(kept)] == b, False).argmin()) for a, b in ((whole, kept), (whole[::-1], kept[::-1]))
    )
    return before, len(whole) - min(after, len(kept) - before)


def _quoted(whole: Array, start: int, stop: int, values: list[Any], encoder: Encoder) -> tuple[str, str]:
    """The text before a gap, and in it: from the source where its tokens can be found, and otherwise decoded."""
    for text in _texts(values) if encoder.vocabulary.engine.has_offsets else ():
        tokens = encoder.tokenize([text], spans=True)
        ids = tokens.ids.values.astype(np.int64)
        first, misaligned = divmod(whole.tobytes().find(ids.tobytes(), max(start - len(ids) + 1, 0) * 8), 8)
        if tokens.spans is not None and not misaligned and first <= start < first + len(ids):
            begin, end = tokens.spans[start - first, 0], tokens.spans[min(stop - first, len(ids)) - 1, 1]
            return text[:begin], text[begin:end]
    decode = encoder.vocabulary.tokenizer.decode
    before, lost = whole[max(start - _CONTEXT, 0) : start], whole[start : min(stop, start + _SHOWN)]
    return decode(before.tolist()), decode(lost.tolist())


def _texts(values: list[Any]) -> Iterator[str]:
    """What a task may have tokenized: a prompt with its completion, a text, joined words, or a choice."""
    strings = list(filter(is_text, values))
    yield from dict.fromkeys(["".join(strings), *strings])
    for value in values:
        if isinstance(value, list) and all(map(is_text, value)):
            yield from (" ".join(value), *value)
