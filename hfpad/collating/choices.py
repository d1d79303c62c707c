"""Multiple-choice rows, which are collated one choice to a row and then folded back."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from hfpad.arrays.convert import flatten
from hfpad.arrays.ragged import Ragged
from hfpad.batches.layout import BatchLayout
from hfpad.collating.columns import Columns, Values, is_sequence
from hfpad.errors import HfpadError, RowError
from hfpad.schema import TOKEN_INPUTS, Schema


def has_choices(column: Values) -> bool:
    """Whether a column of ids has a list for each choice."""
    if isinstance(column, Ragged):
        return column.values.ndim == 2
    return isinstance(column, list) and choice_count(column[0]) > 0


def choice_count(input_ids: Any) -> int:
    """How many choices one row's ids hold, or 0 if they are a flat list."""
    return len(input_ids) if is_sequence(input_ids) and len(input_ids) and is_sequence(input_ids[0]) else 0


def unfold_choices(columns: Columns, declared: Schema) -> int:
    """Give each choice a row of its own in the per-token inputs, in place. Returns how many choices a row has."""
    per_token = [name for name in declared.names_per("token") if declared.columns[name].role == "input"]
    for name in (name for name in dict.fromkeys([*TOKEN_INPUTS, *per_token]) if name in columns.values):
        columns.values[name], choices = _unfolded(columns.values[name], name)
    return choices


def fold_choices(arrays: dict[str, Any], layout: BatchLayout, declared: Schema, choices: int) -> BatchLayout:
    """Give the per-token arrays an axis of choices, in place. Returns their layout."""
    for name in {*TOKEN_INPUTS, *declared.names_per("token")} & arrays.keys():
        if len(arrays[name]) == len(layout.lengths):  # A label for each row is not unfolded, whatever the task's are.
            arrays[name] = arrays[name].reshape(-1, choices, *arrays[name].shape[1:])
    for name in declared.names_per("choice") & arrays.keys():
        if arrays[name].shape[1:2] != (choices,):
            raise RowError([0], f"needs a value for each of its {choices} choices.", name)
    return replace(layout, examples=layout.rows // choices, choices=choices)


def _unfolded(column: Values, name: str) -> tuple[Ragged, int]:
    cells = column.tolist() if isinstance(column, Ragged) else column
    counts = np.array([choice_count(cell) for cell in cells])
    if counts.max() < 2:
        raise HfpadError(f"Column {name!r} holds lists of lists. Give each row flat, with no batch axis.")
    if (odd := np.flatnonzero(counts != counts[0])).size:
        problem = (
            f"has {counts[odd[0]]} choices, where others have {counts[0]}. Padding would take part in the softmax."
        )
        raise RowError(odd, problem, name)
    rows = [choice for cell in cells for choice in cell]
    return Ragged.from_lengths(flatten(rows), [len(row) for row in rows]), int(counts[0])
