"""Padding labels, whose right treatment depends on the task."""

from __future__ import annotations

from typing import Any

import numpy as np

from hfpad.arrays.convert import with_room_for
from hfpad.arrays.ragged import Array, Ragged, real_cells
from hfpad.encoding.padder import IGNORE
from hfpad.errors import HfpadError, RowError
from hfpad.loading.frame import Frame
from hfpad.planning.widths import padded_width
from hfpad.policies import Policy

KINDS = (
    "classification",
    "question_answering",
    "token_classification",
    "causal_lm",
    "masked_lm",
    "seq2seq",
    "multiple_choice",
)


def infer_kind(labels: Ragged, frame: Frame) -> str:
    """The task that list labels belong to, or one that treats this batch the same. Where they differ, it asks."""
    are_vectors = labels.values.dtype.kind == "f" and labels.lengths.min() == labels.lengths.max()
    if are_vectors and not frame.fits(labels):
        return "classification"
    labels = frame.trimmed(labels, "labels", " If they are not one per token, say so with Collator(task=...).")
    input_ids, cells = frame.trimmed(frame.input_ids, "input_ids"), frame.cells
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


def stack_vectors(column: Ragged, name: str) -> Array:
    """Lists that all have one length, as a rectangle."""
    lengths = column.lengths
    size = int(lengths[0]) if len(lengths) else 0
    if (rows := np.flatnonzero(lengths != size)).size:
        raise RowError(rows, f"has {lengths[rows[0]]} values, where row 0 has {size}.", name)
    return column.values.reshape(len(lengths), size, *column.values.shape[1:])


def pad_targets(column: Ragged, fill: Any, policy: Policy) -> Array:
    """Pad a decoder's column to its own width, and on the right, where the causal mask hides the padding."""
    longest = int(column.lengths.max(initial=0))
    width = max(padded_width(longest, policy.padding, policy.max_length), longest)
    return column.like(with_room_for(column.values, fill)).padded(real_cells(column.lengths, width), fill)


def ignore_targets_after_padding(labels: Array, mask: Array) -> None:
    """A causal model predicts each token from the one before. Alone, a row's first token is therefore no target."""
    labels[:, 1:][mask[:, :-1] == 0] = IGNORE
