"""From the weights of examples to those of the rows that a task made of them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from hfpad.arrays.ragged import Array, Ragged
from hfpad.data.weights import Weights, is_numeric
from hfpad.errors import HfpadError, RowError
from hfpad.schema import LOSS_WEIGHT, TOKEN_WEIGHT
from hfpad.tasks.base import Rows, Task
from hfpad.tasks.examples import Examples, as_python

WeightKind = Literal["numbers", "any"]
"""What a source's `loss_weight` can hold. It is known before any row is read, since it decides the rows' features."""


class UnweightedTaskError(HfpadError):
    """An example weights its tokens, and the rows that were begun have no column for that."""


def weight_kind(source: Any) -> WeightKind | None:
    """What the `loss_weight` of a dataset, a table or a block can hold. None if it is not known to have one."""
    if isinstance(source, Mapping):
        if not isinstance(source.get(LOSS_WEIGHT), Iterable):
            return None
        return "any" if any(isinstance(cell, str | list) for cell in as_python(source[LOSS_WEIGHT])) else "numbers"
    schema = (
        source.schema if isinstance(source, pa.Table) else getattr(getattr(source, "features", 0), "arrow_schema", None)
    )
    if schema is None or LOSS_WEIGHT not in schema.names:
        return None
    return "numbers" if is_numeric(schema.field(LOSS_WEIGHT).type) else "any"


def with_weights(rows: Rows, cells: Sequence[Any] | None, kind: WeightKind | None) -> Rows:
    """The rows with the product of their examples' weights and any `loss_weight` that the task gave them, checked."""
    factors = [] if cells is None else [_of_examples(Weights.read(cells, LOSS_WEIGHT), rows, kind)]
    if (own := rows.columns.get(LOSS_WEIGHT)) is not None:
        try:
            factors.append(_of_task(own, rows))
        except RowError as error:
            raise RowError(np.unique(rows.source[error.rows]), error.problem, error.column) from None
    if not factors:
        return rows
    lists = next((each for each in factors if isinstance(each, Ragged)), None)
    if lists is None:
        return rows.with_columns(**{LOSS_WEIGHT: np.prod(np.array(factors), axis=0)})
    values = [each.values if isinstance(each, Ragged) else each.repeat(lists.lengths) for each in factors]
    return rows.with_columns(**{LOSS_WEIGHT: lists.like(np.prod(values, axis=0))})


def _of_examples(weights: Weights, rows: Rows, kind: WeightKind | None) -> Ragged | Array:
    """A number for each row. Where examples have lists of labels, and may have lists of weights, a list."""
    labels, words, word_counts = (rows.columns.get(name) for name in ("labels", "word_ids", "word_count"))
    if kind == "any" and isinstance(words, Ragged) and isinstance(word_counts, np.ndarray):
        counts = weights.cells.lengths
        counts[rows.source] = word_counts
        by_word = weights.spread(counts, "words")
        places = by_word.starts[rows.source].repeat(words.lengths) + words.values
        return words.like(np.where(words.values < 0, np.float32(0), by_word.values[places]))
    if kind == "any" and (classes := _class_count(labels)) is not None:
        return weights.spread(np.full(len(weights.cells), classes), "classes").take(rows.source)
    return weights.numbers("only a tagger's words and the classes of multi-label data have a weight each")[rows.source]


def _of_task(own: Any, rows: Rows) -> Ragged | Array:
    weights, labels = Weights.read(own, LOSS_WEIGHT), rows.columns.get("labels", rows.columns["input_ids"])
    if isinstance(own, np.ndarray) and own.ndim == 1:
        return weights.cells.values
    if isinstance(labels, Ragged):
        return weights.spread(labels.lengths)
    return weights.spread(np.full(len(rows.source), _class_count(labels) or 1))


def _class_count(labels: Any) -> int | None:
    """The width of multi-hot labels."""
    return labels.shape[1] if isinstance(labels, np.ndarray) and labels.ndim == 2 else None


def lacks_token_weights(task: Task) -> bool:
    """Whether a task could weight tokens, and has not been told to."""
    return getattr(task, "weighted", None) is False


def shows_token_weights(task: Task, block: pa.Table | Mapping[str, Any]) -> bool:
    """Whether the first block of some data weights tokens, or has the features of data that does."""
    try:
        examples = Examples.of(block, task.columns)
        expected = task.expects_weights(examples.features) if examples.features else None
        return examples.any_valid(task.finds_weights) if expected is None else expected
    except HfpadError:  # It is raised again when the rows are made.
        return False


def with_token_weights(task: Any) -> Task:
    return replace(task, weighted=True)


def check_weighted(task: Task, rows: Rows, numbers: Array) -> None:
    """Refuse rows that have `token_weight` where others of their dataset have not. `numbers` are their examples'."""
    if lacks_token_weights(task) and isinstance(weights := rows.columns.get(TOKEN_WEIGHT), Ragged):
        row = weights.row_numbers()[np.isin(weights.values, (0, 1)).argmin()]
        raise UnweightedTaskError(
            f"Row {numbers[row]} has a weight other than 0 or 1, for which all the rows need the column "
            f"{TOKEN_WEIGHT!r} from the start. Pass weighted=True to the task."
        )
