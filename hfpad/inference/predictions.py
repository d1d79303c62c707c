"""Reading what `Trainer.predict` returns for prepared rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import datasets
import numpy as np

from hfpad.arrays.arrow import from_arrow
from hfpad.arrays.convert import to_numpy
from hfpad.arrays.ragged import Array, Ragged
from hfpad.data.record import Record, find_record
from hfpad.errors import HfpadError, RowError, check_choice, show
from hfpad.formats import is_joined
from hfpad.policies import Side

_TRAINER_FILL = -100  # what `Trainer.predict` pads with, on the right, to join batches of different widths


def read_columns(prepared: Any, names: Sequence[str], task: str) -> dict[str, Any]:
    """Some columns of a dataset that was prepared with a task, as arrays."""
    if not isinstance(prepared, datasets.Dataset) or not set(names) <= set(prepared.column_names):
        raise HfpadError(f"prepared must be a Dataset from tasks.{task}, with {list(names)}, not {show(prepared)}.")
    if is_joined(prepared):
        raise joined_error()
    table = prepared.with_format("arrow", columns=list(names))[:]
    return {name: from_arrow(table[name]) for name in names}


def joined_error() -> HfpadError:
    return HfpadError(
        "These rows join several prepared datasets, or repeat some rows, so example_index no longer tells their "
        "examples apart. Predict and decode each part alone, or join the sources first and then prepare."
    )


def at_real_tokens(predictions: Any, lengths: Array, record: Record | None, side: Side | None) -> Array:
    """Per-token predictions without their padding, end to end.

    Args:
        side: How the batches were padded; by default as the record says.
    """
    check_choice("padding_side", side, ("right", "left", None))
    is_left = (side or (record and record.policy.padding.side)) == "left"
    if len(predictions) != len(lengths):
        raise HfpadError(f"There are {len(predictions)} rows of logits for {len(lengths)} prepared rows.")
    rows = []
    for number, (row, length) in enumerate(zip(map(to_numpy, predictions), lengths.tolist(), strict=True)):
        width = len(row)
        if row.dtype.kind == "f":
            width -= int(np.argmax((row[::-1] != _TRAINER_FILL).reshape(width, -1).any(1)))
        elif is_left and width != length:
            raise HfpadError("Under left padding, ids do not show where a row ends. Pass the logits.")
        if length > width:
            raise RowError(
                [number],
                f"has {length} tokens but {width} logits, so the logits are not in the order of the prepared rows. "
                "The stock Trainer shuffles them when it groups by length; hfpad.Trainer does not.",
            )
        rows.append(row[width - length : width] if is_left else row[:length])
    return np.concatenate(rows)


def decode_tags(
    prepared: datasets.Dataset,
    predictions: Any,
    *,
    padding_side: Side | None = None,
    label_names: Sequence[str | None] | None = None,
) -> list[list[Any]]:
    """For each example that `tasks.TokenClassification` read, a tag for each word: its name, or else its id.

        tags = hfpad.decode_tags(prepared, trainer.predict(prepared).predictions)

    A word that was cut off gets None, and an example that was skipped an empty list.

    Args:
        predictions: For each row of `prepared`, in its order, each token's logits or label id.
        padding_side: How the batches were padded; by default as the policy of `prepared` says.
        label_names: The model's, in the order of its ids. By default those that hfpad's Trainer put on the
            predictions, or else those of `prepared`.
    """
    columns = read_columns(prepared, ("example_index", "word_ids", "scores_word", "word_count"), "TokenClassification")
    record, source, word_ids = find_record(prepared), columns["example_index"], columns["word_ids"]
    counts = np.zeros(
        max(source.max(initial=-1) + 1, record.ledger.rows_in if record and record.ledger else 0), np.int64
    )
    if not len(prepared):
        return [[] for _ in counts]
    counts[source] = columns["word_count"]

    is_scored = columns["scores_word"].values
    found = at_real_tokens(predictions, word_ids.lengths, record, padding_side)[is_scored]
    words = Ragged.from_lengths(np.full(counts.sum(), -1), counts)
    places = words.starts[source[word_ids.row_numbers()]] + word_ids.values
    if len(np.unique(places[is_scored])) < len(found) or (counts[source] != columns["word_count"]).any():
        raise joined_error()
    words.values[places[is_scored]] = found.argmax(1) if found.ndim == 2 else np.maximum(found, -1)

    highest = int(words.values.max(initial=-1))
    names = (
        label_names
        or getattr(predictions, "label_names", None)
        or (record and record.label_names)
        or range(highest + 1)
    )
    if highest >= len(names):
        raise HfpadError(f"A prediction is label {highest}, and the rows were prepared with {len(names)} label names.")
    return words.like(np.array([*names, None], object)[words.values]).tolist()
