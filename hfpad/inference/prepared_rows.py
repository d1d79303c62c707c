"""Prepared rows, and the predictions that go with them, as arrays."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import datasets
import numpy as np

from hfpad.arrays.arrow import from_arrow
from hfpad.arrays.convert import to_numpy
from hfpad.arrays.ragged import Array
from hfpad.arrays.stored import row_order
from hfpad.data.record import Record, find_record
from hfpad.errors import HfpadError, RowError, check_choice, check_list, cite, count, warn
from hfpad.formats import is_joined
from hfpad.policies import Side
from hfpad.tasks.empty_windows import thins_windows
from hfpad.tasks.row_text import TEXT, TEXT_START, joined_text
from hfpad.tasks.word_rule import OF_SPANS, WordRule

_TRAINER_FILL = -100  # what `Trainer.predict` pads with, on the right, to join batches of different widths


@dataclass(frozen=True)
class Head:
    """What a classifier's config says of its outputs.

    Attributes:
        words: How `tag` reads a tagger, or None if by the first piece of each run of letters. By default as spans.
    """

    names: Sequence[str | None] = ()
    problem_type: str | None = None
    words: WordRule | None = OF_SPANS


class NamedPredictions(np.ndarray[Any, Any]):
    """Logits or label ids that their dataset's record does not describe.

    Attributes:
        label_names: The model's, if its ids are not the dataset's.
        side: How the batches were padded, if not as the record says.
    """

    label_names: Sequence[str | None] | None = None
    head: Head = Head()
    side: Side | None = None

    def __array_finalize__(self, source: Any) -> None:
        self.label_names, self.head = getattr(source, "label_names", None), head_of(source)
        self.side = getattr(source, "side", None)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if array.ndim == 0 else super().__array_wrap__(array, context)


def head_of(predictions: object) -> Head:
    return predictions.head if isinstance(predictions, NamedPredictions) else Head()


class PreparedRows:
    """A dataset from `prepare`, or some of its rows, in any order.

    Args:
        needed: The columns that it must have, besides `example_index`.
        tasks: Those that write them, for the error.

    Attributes:
        source: For each row, its example.
        examples: How many the source dataset had, skipped ones included.
    """

    def __init__(self, prepared: Any, needed: Sequence[str], tasks: str) -> None:
        names = ["example_index", *needed]
        if not isinstance(prepared, datasets.Dataset):
            raise HfpadError(f"prepared must be a Dataset from {tasks}, with {names}, not {cite(prepared)}.")
        if missing := [name for name in names if name not in prepared.column_names]:
            raise HfpadError(
                f"prepared must be a Dataset from {tasks}, with {names}, and this one lacks {missing}. "
                "Keep those columns. If an earlier release made the rows, prepare them again."
            )
        check_whole(prepared)
        if is_joined(prepared):
            raise joined_error()
        self._dataset, self.record = prepared, find_record(prepared)
        self.source: Array = self["example_index"]
        if not isinstance(self.source, np.ndarray):
            raise HfpadError("These rows are packed. Predict and decode the prepared rows that they were packed from.")
        if problem := missing_windows(prepared):
            warn(problem)
        ledger = self.record and self.record.ledger
        self.examples = max(int(self.source.max(initial=-1)) + 1, ledger.rows_in if ledger else 0)

    def __len__(self) -> int:
        return len(self._dataset)

    def __contains__(self, name: str) -> bool:
        return name in self._dataset.column_names

    def __getitem__(self, name: str) -> Any:
        """Numbers as an array, lists of numbers as a `Ragged`, and anything else as a list."""
        column = self._dataset.with_format("arrow", columns=[name])[:][name]
        values = from_arrow(column)
        return column.to_pylist() if values is None else values

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self._dataset.column_names else default

    def rows_by_example(self) -> list[Array]:
        return grouped(self.source, self.examples)

    def texts(self) -> list[str]:
        """Each example's text, as far as its rows hold it."""
        starts, parts = self[TEXT_START], self[TEXT]
        return [joined_text(starts[rows].tolist(), [parts[row] for row in rows]) for rows in self.rows_by_example()]

    def label_names(self, predictions: object, given: Sequence[str | None] | None) -> Sequence[str | None]:
        """Those that the user gave; or the model's, if hfpad's Trainer put them on the predictions; or the rows'."""
        return (
            check_list("label_names", () if given is None else given, "names")
            or getattr(predictions, "label_names", None)
            or (self.record and self.record.label_names)
            or ()
        )

    def at_real_tokens(self, predictions: Any, lengths: Array, side: Side | None) -> Array:
        """Per-token predictions without their padding, end to end.

        Args:
            side: How the batches were padded; by default as hfpad's Trainer noted, or else as the record says.
        """
        check_choice("padding_side", side, ("right", "left", None))
        side = side or getattr(predictions, "side", None)
        is_left = (side or (self.record and self.record.policy.padding.side)) == "left"
        predictions, rows = self.one_for_each_row(predictions), []
        for number, (row, length) in enumerate(zip(map(to_numpy, predictions), lengths.tolist(), strict=True)):
            if not row.ndim or row.dtype.kind not in "iuf":
                raise RowError([number], f"is {cite(predictions[number])}, not a logit or an id for each token.")
            width = len(row)
            if row.dtype.kind == "f" and width:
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

    def one_for_each_row(self, predictions: Any) -> list[Any]:
        predictions = check_list("The predictions", predictions, "rows of logits")
        if len(predictions) != len(self):
            raise HfpadError(f"There are {len(predictions)} rows of logits for {len(self)} prepared rows.")
        return predictions


def logits_in(predictions: Any) -> Any:
    """The logits in what `Trainer.predict` returns, or among the several outputs of a model such as BART."""
    predictions = getattr(predictions, "predictions", predictions)
    ranks = [getattr(part, "ndim", 0) for part in predictions] if isinstance(predictions, tuple) else []
    is_outputs = bool(ranks) and (ranks[0] == 3 or (ranks[0] == 2 and set(ranks) != {2}))
    return predictions[0] if is_outputs else predictions


def grouped(owners: Array, count: int) -> list[Array]:
    """For each number below `count`, the places in `owners` that have it."""
    order = np.argsort(owners, kind="stable")
    return [order[start:stop] for start, stop in pairwise(np.searchsorted(owners[order], np.arange(count + 1)))]


def check_whole(prepared: object) -> None:
    """Refuse to evaluate rows from which windows were left out: the model would be spared its false alarms."""
    record: Record | None = find_record(prepared)
    if record and thins_windows(record.task) and (record.ledger is None or record.ledger.windows_left_out):
        raise HfpadError(
            "These rows were prepared with keep_empty, which is for training: they lack windows that have no target. "
            "Prepare data for evaluation without it. In a DatasetDict, it applies only to the split named 'train'."
        )


def missing_windows(prepared: object) -> str | None:
    """What to say of rows that were split or filtered by window, as far as the table that they came from shows it."""
    if not isinstance(prepared, datasets.Dataset) or "example_index" not in prepared.column_names:
        return None
    if (order := row_order(prepared)) is None:
        return None
    source = prepared.data["example_index"].to_numpy()
    examples, held = np.unique(source[order], return_counts=True)
    if not (partial := int((held < np.bincount(source)[examples]).sum())):
        return None
    return (
        f"These rows have only some of the windows of {count(partial, 'example')}, whose results would rest on a part "
        "of the text. Split the examples before prepare, which also keeps one text out of both training and "
        "evaluation; or filter the rows by example_index."
    )


def joined_error() -> HfpadError:
    return HfpadError(
        "These rows join several prepared datasets or streams, or repeat some rows, so example_index no longer "
        "tells their examples apart. Predict and decode each part alone, or join the sources first and then prepare."
    )
