"""Padding labels, whose right treatment depends on the task."""

from __future__ import annotations

from typing import Any

import numpy as np

from hfpad.arrays.ragged import Array, Ragged, real_cells
from hfpad.encoding.padder import IGNORE
from hfpad.errors import HfpadError, RowError

KINDS = ("classification", "question_answering", "token_classification", "causal_lm", "seq2seq")


def infer_kind(labels: Ragged, input_ids: Ragged, cells: Array) -> str:
    """The task that list labels belong to, or one that treats this batch the same. Where they differ, it asks."""
    lengths = labels.lengths
    are_vectors = labels.values.dtype.kind == "f" and lengths.min() == lengths.max()
    if not np.array_equal(lengths, input_ids.lengths):
        if are_vectors:
            return "classification"
        check_per_token(labels, input_ids, "labels", " If they are not one per token, say so with Collator(task=...).")
    if cells.all():
        return "token_classification"
    if are_vectors and len(labels) > 1:
        raise _ask("a vector for each row, or one for each token", "classification", "token_classification")
    if labels.values.ndim > 1 or labels.values.dtype.kind == "f":
        return "token_classification"
    # Only the first label of a row with padding before it is treated differently by a causal model.
    if (labels.values[labels.starts[~cells[:, 0]]] == IGNORE).all():
        return "token_classification"
    if np.array_equal(labels.values, input_ids.values):
        return "causal_lm"
    raise _ask("next-token targets or tags, which left padding treats differently", "causal_lm", "token_classification")


def _ask(doubt: str, *kinds: str) -> HfpadError:
    options = " or ".join(f"Collator(tok, task={kind!r})" for kind in kinds)
    return HfpadError(f"The labels could be {doubt}. Say which: {options}.")


def check_per_token(column: Ragged, input_ids: Ragged, name: str, advice: str = "") -> None:
    """Refuse the rows where a column does not have one value for each token."""
    if not np.array_equal(column.offsets, input_ids.offsets):
        rows = np.flatnonzero(column.lengths != input_ids.lengths)
        problem = f"has {column.lengths[rows[0]]} values for {input_ids.lengths[rows[0]]} tokens.{advice}"
        raise RowError(rows, problem, name)


def stack_vectors(column: Ragged, name: str) -> Array:
    """Lists that all have one length, as a rectangle."""
    lengths = column.lengths
    size = int(lengths[0]) if len(lengths) else 0
    if (rows := np.flatnonzero(lengths != size)).size:
        raise RowError(rows, f"has {lengths[rows[0]]} values, where row 0 has {size}.", name)
    return column.values.reshape(len(lengths), size, *column.values.shape[1:])


def pad_targets(column: Ragged, fill: Any, multiple_of: int | None) -> Array:
    """Pad a decoder's column to its own width, and on the right, where the causal mask hides the padding."""
    multiple = multiple_of or 1
    width = -(-int(column.lengths.max(initial=0)) // multiple) * multiple
    return column.padded(real_cells(column.lengths, width), fill)


def ignore_targets_after_padding(labels: Array, mask: Array) -> None:
    """A causal model predicts each token from the one before. Alone, a row's first token is therefore no target."""
    labels[:, 1:][mask[:, :-1] == 0] = IGNORE


def shift_positions(positions: Array, cells: Array, name: str) -> Array:
    """Move labels that point at a token along with their row."""
    lengths = cells.sum(1).reshape(-1, *[1] * (positions.ndim - 1))
    if (outside := np.argwhere((positions < 0) | (positions >= lengths))).size:
        problem = f"points at token {positions[tuple(outside[0])]} of {lengths.flat[outside[0, 0]]}."
        raise RowError(np.unique(outside[:, 0]), f"{problem} For no answer, point at token 0.", name)
    return positions + cells.argmax(1).reshape(lengths.shape) if cells.size else positions
