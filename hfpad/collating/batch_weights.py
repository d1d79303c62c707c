"""From the weight columns of some rows to a batch's `loss_weight`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from hfpad.arrays.ragged import Ragged, offsets_of
from hfpad.collating.columns import Columns, Values, is_sequence
from hfpad.collating.unpacking import Packs
from hfpad.data.weights import Weights, from_text
from hfpad.errors import RowError
from hfpad.schema import LOSS_WEIGHT, TOKEN_WEIGHT, WEIGHT_COLUMNS, Column, Schema

_FOR_ROW = Column("input", per="row")


def take_weights(columns: Columns, packs: Packs | None) -> list[Weights]:
    """Take the weight columns out of the rows, and read them for each sequence."""
    taken = []
    for name in WEIGHT_COLUMNS:
        if name not in columns.values:
            continue
        columns.dtypes.pop(name, None)
        values = columns.values.pop(name)
        values = values if packs is None else _by_sequence(values, packs, name)
        try:
            taken.append(Weights.read(values, name))
        except RowError as error:
            raise error if packs is None else error.renumbered(packs.owners) from None
    return taken


def _by_sequence(column: Values, packs: Packs, name: str) -> Values:
    """The weights of packed rows, each of which has one number, one for each sequence, or one for each token."""
    sequences = packs.sequences
    if isinstance(column, np.ndarray):
        return column[packs.owners]
    if isinstance(column, Ragged):
        if column.values.ndim == 1 and column.has_rows_of(sequences):
            return column.values
        if np.array_equal(column.lengths, sequences.row_sums()) and not column.has_rows_of(sequences):
            return Ragged.from_lengths(column.values, sequences.values)
        column = column.tolist()
    cells: list[Any] = []
    for row, cell in enumerate(map(from_text, column)):
        bounds = offsets_of(sequences[row]).tolist()
        if not is_sequence(cell):
            cells += [cell] * (len(bounds) - 1)
        elif len(cell) == len(bounds) - 1:
            cells += list(cell)
        elif len(cell) == bounds[-1]:
            cells += [cell[start:stop] for start, stop in pairwise(bounds)]
        else:
            problem = f"has {len(cell)} weights for {len(bounds) - 1} packed sequences of {bounds[-1]} tokens in all."
            raise RowError([row], f"{problem} Give one for each sequence, or one for each token.", name)
    return cells


def add_weights(rows: dict[str, Any], weights: Sequence[Weights], schema: Schema, declared: Schema) -> Schema:
    """Add the product of the weights to the rows, in place: numbers if all are, or else lists as long as the labels.

    Rows that have no labels yet, as in masked language modelling, may have a weight for each token.
    """
    labels, ids = rows.get("labels"), rows["input_ids"]
    # Such a column gives the shape of the labels also to a batch in which it is all nulls.
    listed = {TOKEN_WEIGHT, *declared.names_per("token")}
    has_positions = any(column.role == "position" for column in schema.columns.values())
    has_one_target = declared.choices or has_positions or schema.loss == "rows"
    has_label_lists = isinstance(labels, Ragged) or (labels is None and not has_one_target)
    has_lists = any(each.is_list.any() or each.column in listed for each in weights)
    if has_lists and isinstance(labels, np.ndarray) and labels.ndim == 2:  # multi-hot labels that came out of packs
        widths = np.full(len(labels), labels.shape[1])
        rows[LOSS_WEIGHT] = np.prod([each.spread(widths).values for each in weights], axis=0).reshape(labels.shape)
        return schema.with_columns(**{LOSS_WEIGHT: _FOR_ROW})
    if not has_label_lists or not has_lists:
        rows[LOSS_WEIGHT] = np.prod([each.numbers("the row has one label") for each in weights], axis=0)
        return schema.with_columns(**{LOSS_WEIGHT: _FOR_ROW})

    like, noun = (ids, "tokens") if labels is None else (labels, "labels")
    product = np.ones(like.values.shape, np.float32)
    for each in weights:
        values = each.spread(like.lengths, noun).values
        if values.shape[1:] not in ((), product.shape[1:]):
            raise RowError([0], f"has lists of {values.shape[1]} weights, which do not fit the {noun}.", each.column)
        product.T[...] *= values.T  # A token's weight stands for each of its labels, if it has several.
    rows[LOSS_WEIGHT] = like.like(product)
    column = Column() if labels is None else replace(schema.columns["labels"], role="input", fill=0, required=False)
    return schema.with_columns(**{LOSS_WEIGHT: column})
