"""What several policies lose, found by running the task itself under each."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from itertools import chain
from typing import Any

import datasets
import numpy as np

from hfpad.arrays.ragged import Array, Nested, Ragged
from hfpad.arrays.stored import row_order
from hfpad.data.mapper import Mapper
from hfpad.encoding.costs import Costs
from hfpad.encoding.engines.base import Tokens
from hfpad.encoding.setup import Setup
from hfpad.errors import RowError
from hfpad.ledger import Ledger
from hfpad.schema import IGNORE, Schema
from hfpad.tasks.base import Rows, Task
from hfpad.tasks.examples import Examples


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
    costs: Costs

    @classmethod
    def of(cls, rows: Rows, examples: Array, schema: Schema) -> Outcome:
        ids, labels = rows.columns["input_ids"], rows.columns.get("labels")
        assert isinstance(ids, Nested | Ragged)
        tokens = np.diff(ids.values.offsets[ids.offsets]) if isinstance(ids, Nested) else ids.lengths
        targets = np.zeros_like(tokens)
        if isinstance(labels, Ragged) and has_token_targets(schema):
            is_predicted = labels.positions() >= (schema.loss == "next_tokens")
            targets = labels.like((labels.values != IGNORE) & is_predicted).row_sums()
        sums = [np.bincount(rows.source, each, len(examples)).astype(np.int64) for each in (tokens, targets)]
        return cls(examples[rows.source], ids.lengths, examples, sums[0], sums[1], rows.costs)

    @classmethod
    def joined(cls, parts: Sequence[Outcome]) -> Outcome:
        """Several outcomes as one, in the examples' order."""
        arrays = {f.name: np.concatenate([getattr(part, f.name) for part in parts]) for f in fields(cls)[:-1]}
        whole = cls(**arrays, costs=Costs.joined([part.costs for part in parts]))
        return whole._take(np.argsort(whole.source, kind="stable"), np.argsort(whole.examples))

    def _take(self, rows: Array, examples: Array) -> Outcome:
        by_example = self.examples[examples], self.tokens[examples], self.targets[examples]
        return Outcome(self.source[rows], self.widths[rows], *by_example, self.costs.take(examples))

    @property
    def longest(self) -> Array:
        """For each example, the width of its widest row."""
        return np.maximum.reduceat(self.widths, np.searchsorted(self.source, self.examples))

    def within(self, limit: int) -> Outcome:
        """The examples whose rows all fit."""
        fits = self.longest <= limit
        return self._take(fits[np.searchsorted(self.examples, self.source)], fits)

    def ledger(self, rows_in: int) -> Ledger:
        return self.costs.ledger(len(self.source), rows_in - len(self.examples))


@dataclass(frozen=True, eq=False)
class Block:
    """Some examples, and their numbers in the dataset."""

    examples: Examples
    numbers: Array

    def where(self, is_chosen: Array) -> Block:
        return Block(self.examples.take(np.flatnonzero(is_chosen)), self.numbers[is_chosen])


def has_token_targets(schema: Schema) -> bool:
    """Whether rows that have labels have one for each token."""
    return "labels" in schema.names_per("token")


def run_whole(dataset: datasets.Dataset, task: Task, setup: Setup) -> tuple[Outcome, Block]:
    """Every example, with no limit; and the last block, which remembers work such as rendering its conversations."""
    mapper, parts = Mapper(setup.unlimited(), task, "skip", ()), []
    for block in _blocks(dataset, mapper, np.arange(len(dataset)), "Measuring"):
        parts.append(_run(mapper, block))
    return Outcome.joined(parts), block


def run_limited(
    dataset: datasets.Dataset, task: Task, setups: Sequence[Setup], whole: Outcome, last: Block
) -> list[Outcome]:
    """Every example under each setup. Only those over its limit are run, since a limit changes no other."""
    limits = [setup.max_length or int(whole.widths.max()) for setup in setups]
    parts, longest = [[whole.within(limit)] for limit in limits], whole.longest
    too_long = whole.examples[longest > min(limits)]
    earlier = _blocks(dataset, Mapper(setups[0], task, "skip", ()), too_long[too_long < last.numbers[0]], "Cutting")
    for block in chain(earlier, [last.where(np.isin(last.numbers, too_long))]):
        widths = longest[np.searchsorted(whole.examples, block.numbers)]
        vocabulary: Any = _MemoizedVocabulary(setups[0].vocabulary)
        for place in np.argsort(limits):  # The lowest limit has all the texts.
            if (is_over := widths > limits[place]).any():
                mapper = Mapper(replace(setups[place], vocabulary=vocabulary), task, "skip", ())
                parts[place].append(_run(mapper, block.where(is_over)))
    return [Outcome.joined(each) for each in parts]


def problem_with(dataset: datasets.Dataset, row: int, task: Task, setup: Setup) -> str | None:
    """The error that `prepare` would give for a row."""
    try:
        Mapper(setup, task, "error", ()).rows(dataset.with_format("arrow")[[row]], [row])
    except RowError as error:
        return str(error)
    return None


def _run(mapper: Mapper, block: Block) -> Outcome:
    rows, used = mapper.run(block.examples, block.numbers.tolist())
    return Outcome.of(rows, block.numbers[used], mapper.task.schema())


def _blocks(dataset: datasets.Dataset, mapper: Mapper, rows: Array, doing: str) -> Iterator[Block]:
    tables, order = dataset.with_format("arrow"), row_order(dataset)
    size = mapper.block_rows(dataset.data.table, rows if order is None else order[rows])
    with datasets.utils.tqdm(total=len(rows), desc=doing, unit=" rows", delay=1, leave=False) as bar:
        for start in range(0, len(rows), size):
            numbers = rows[start : start + size]
            is_run = numbers[-1] - numbers[0] == len(numbers) - 1
            table = tables[int(numbers[0]) : int(numbers[-1]) + 1] if is_run else tables[numbers.tolist()]
            yield Block(Examples.of(table, mapper.task.columns), numbers)
            bar.update(len(numbers))


class _MemoizedVocabulary:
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
