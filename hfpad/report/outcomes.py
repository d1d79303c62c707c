"""What several policies lose, found by running the task itself under each."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import datasets
import numpy as np
import pyarrow as pa

from hfpad.arrays.ragged import Array, Nested, Ragged
from hfpad.data.mapper import Mapper
from hfpad.encoding.encoder import Costs, Encoder
from hfpad.encoding.engines.base import Tokens
from hfpad.encoding.padder import IGNORE
from hfpad.errors import RowError
from hfpad.ledger import Ledger
from hfpad.policies import Padding
from hfpad.tasks.base import Rows, Task

_BLOCK_ROWS = 1000


@dataclass(frozen=True, eq=False)
class Outcome:
    """What `prepare` would make, without the tokens.

    Attributes:
        source, widths: For each row, its example, and its length; with choices, the longest one's.
        examples: The examples that are not skipped. The other arrays have a value for each of these.
        tokens: In the example's rows, special tokens included.
        targets: Its labels that a loss would count, if they are one to a token.
    """

    source: Array
    widths: Array
    examples: Array
    tokens: Array
    targets: Array
    tokens_in: Array
    tokens_dropped: Array
    answers_lost: Array

    @classmethod
    def of(cls, rows: Rows, examples: Array, task: Task) -> Outcome:
        ids, labels = rows.columns["input_ids"], rows.columns.get("labels")
        assert isinstance(ids, Nested | Ragged)
        tokens = np.diff(ids.values.offsets[ids.offsets]) if isinstance(ids, Nested) else ids.lengths
        targets = np.zeros_like(tokens)
        if has_targets(task) and isinstance(labels, Ragged):
            is_predicted = labels.positions() >= (task.label_kind == "causal_lm")
            targets = labels.like((labels.values != IGNORE) & is_predicted).row_sums()
        sums = (np.bincount(rows.source, each, len(examples)).astype(np.int64) for each in (tokens, targets))
        return cls(examples[rows.source], ids.lengths, examples, *sums, *vars(rows.costs).values())

    @classmethod
    def joined(cls, parts: Sequence[Outcome]) -> Outcome:
        """Several outcomes as one, in the examples' order."""
        source, widths, *others = (np.concatenate([getattr(part, f.name) for part in parts]) for f in fields(cls))
        rows, examples = np.argsort(source, kind="stable"), np.argsort(others[0])
        return cls(source[rows], widths[rows], *(values[examples] for values in others))

    def within(self, limit: int) -> Outcome:
        """The examples that fit. Each must be one row."""
        return Outcome(*(getattr(self, field.name)[self.widths <= limit] for field in fields(self)))

    def ledger(self, rows_in: int) -> Ledger:
        costs = Costs(self.tokens_in, self.tokens_dropped, self.answers_lost)
        return costs.ledger(len(self.source), rows_in - len(self.examples))


def has_targets(task: Task) -> bool:
    return task.label_kind == "causal_lm" or (task.label_kind == "token_classification" and len(task.columns) > 1)


def unlimited(encoder: Encoder) -> Encoder:
    """The same encoder, cutting nothing."""
    whole = copy.copy(encoder)
    whole.policy, whole.max_length = replace(encoder.policy, max_length=None, windows=None, padding=Padding()), None
    return whole


def run_whole(dataset: datasets.Dataset, task: Task, encoder: Encoder) -> Outcome:
    """Every example, with no limit."""
    mapper = Mapper(unlimited(encoder), task, "skip", ())
    blocks = _blocks(dataset, np.arange(len(dataset)), "Measuring")
    return Outcome.joined([_run(mapper, block, numbers) for block, numbers in blocks])


def run_limited(dataset: datasets.Dataset, task: Task, encoders: Sequence[Encoder], whole: Outcome) -> list[Outcome]:
    """Every example under each encoder. Only those over its limit are run, since a limit changes no other."""
    limits = [encoder.max_length or int(whole.widths.max()) for encoder in encoders]
    parts = [[whole.within(limit)] for limit in limits]
    for block, numbers in _blocks(dataset, whole.examples[whole.widths > min(limits)], "Cutting"):
        widths, memory = whole.widths[np.searchsorted(whole.examples, numbers)], _Remembering(encoders[0].vocabulary)
        for place in np.argsort(limits):  # The lowest limit has all the texts.
            encoder = copy.copy(encoders[place])
            encoder.vocabulary = memory
            if (is_over := widths > limits[place]).any():
                parts[place].append(_run(Mapper(encoder, task, "skip", ()), block.filter(is_over), numbers[is_over]))
    return [Outcome.joined(each) for each in parts]


def problem_with(dataset: datasets.Dataset, row: int, task: Task, encoder: Encoder) -> str | None:
    """The error that `prepare` would give for a row."""
    try:
        Mapper(encoder, task, "error", ()).rows(dataset.with_format("arrow")[[row]], [row])
    except RowError as error:
        return str(error)
    return None


def _run(mapper: Mapper, block: pa.Table, numbers: Array) -> Outcome:
    rows, used = mapper.rows(block, numbers.tolist())
    return Outcome.of(rows, numbers[used], mapper.task)


def _blocks(dataset: datasets.Dataset, rows: Array, doing: str) -> Iterator[tuple[pa.Table, Array]]:
    tables = dataset.with_format("arrow")
    with datasets.utils.tqdm(total=len(rows), desc=doing, unit=" rows", delay=1, leave=False) as bar:
        for start in range(0, len(rows), _BLOCK_ROWS):
            numbers = rows[start : start + _BLOCK_ROWS]
            is_run = numbers[-1] - numbers[0] == len(numbers) - 1
            yield tables[int(numbers[0]) : int(numbers[-1]) + 1] if is_run else tables[numbers.tolist()], numbers
            bar.update(len(numbers))


class _Remembering:
    """A vocabulary that tokenizes a block's texts once, however many limits they are tried under."""

    def __init__(self, vocabulary: Any) -> None:
        self._vocabulary = vocabulary
        self._seen: dict[tuple[Any, ...], tuple[Tokens, int]] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._vocabulary, name)

    def tokenize(self, texts: Sequence[str], **options: bool) -> Tokens:
        keys = [(text, *options.items()) for text in texts]
        known = [self._seen[key] for key in keys if key in self._seen]
        if known and len(known) == len(keys) and all(tokens is known[0][0] for tokens, _ in known):
            return known[0][0].take(np.array([row for _, row in known]))
        tokens = self._vocabulary.tokenize(texts, **options)
        self._seen.update({key: (tokens, row) for row, key in enumerate(keys)})
        return tokens
