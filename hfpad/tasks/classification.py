"""One label, several labels, or a number, for a text or a pair."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

import datasets
import numpy as np

from hfpad.arrays.ragged import Array
from hfpad.encoding.encoder import Encoder
from hfpad.encoding.media_items import items_column
from hfpad.errors import HfpadError, check_choice, cite
from hfpad.policies import Policy, Windows
from hfpad.schema import MEDIA_ITEMS
from hfpad.tasks.base import Rows, Task
from hfpad.tasks.chat_rows import holds_conversations, rows_to_classify, spells_conversations
from hfpad.tasks.companions import CONTEXT, SETTING, checked_companions, find_companions
from hfpad.tasks.examples import Examples
from hfpad.tasks.label_names import (
    INTEGERS,
    Integers,
    LabelIds,
    blocks,
    checked_names,
    declared_names,
    distinct_values,
    element_of,
    kind_of,
    settle_integers,
    settle_names,
)

_CLASSES_ALWAYS_ALLOWED = 10_000


@dataclass(frozen=True)
class Classification(Task):
    """Sequence classification and regression. Every window of a text gets the text's label.

    The text may be a conversation, as for a reward model. It is read through the chat template, and `text_pair` is
    then the reply that follows it. One that is too long loses its oldest turns.

    The label column's type decides what `labels` holds:

        "card_arrival", 3, True     a class id
        0.7                         a float, for regression
        ["a", "c"], [0, 2]          a multi-hot vector of floats
        [1, 0, 1], [0.9, 0.0, 0.1]  the same vector, as floats

    Args:
        label: The label column, or None for rows without labels.
        label_names: The names in the order of their ids. By default those of the column's `ClassLabel`, or else
            its strings in all splits, sorted.
        integers: Where `label_names` are numbers, such as "1" to "5", whether integers in the column are those
            `"names"` or their `"ids"`. By default they are names, unless one of them spells none.
        companions: The columns that go with a conversation, such as `tools` and `system`. It finds them itself.
    """

    name = "classification"
    label_kind = "classification"
    column_fields = ("text", "text_pair", "label")

    text: str = "text"
    _: KW_ONLY
    text_pair: str | None = None
    label: str | None = None
    label_names: Sequence[str] | None = None
    integers: Integers = None
    companions: Sequence[str] = field(default=(), compare=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("label_names", checked_names(self.label_names))
        check_choice("integers", self.integers, INTEGERS)
        self._set("companions", checked_companions(self.companions))

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys([*super().columns, *self.companions]))

    def for_columns(self, holds_lists: Mapping[str, bool]) -> Classification:
        if self.text not in holds_lists:
            return self
        names = holds_lists if holds_lists[self.text] else ()
        return replace(self, companions=find_companions(names, {*SETTING, *CONTEXT}, super().columns))

    def settled(self, splits: Sequence[Any]) -> Classification:
        if self.label is None:
            return self
        names = settle_names(self.label_names, self.label, splits)
        stored = [split for split in splits if isinstance(split, datasets.Dataset)]
        if len(stored) == len(splits) and not declared_names(
            None, self.label, [s.features[self.label] for s in stored]
        ):
            kinds = {kind_of(split.data[self.label].type) for split in stored}
            if "lists of integers" in kinds:
                names = _names_for_integer_lists(self.label, stored, names)
            elif "floats" in kinds and names is None:
                _refuse_ids_as_floats(self.label, stored)
        return replace(self, label_names=names, integers=self.integers or settle_integers(names, self.label, splits))

    def with_windows(self, policy: Policy, windows: Windows) -> Policy:
        return super().with_windows(policy, windows) if self.text_pair is None else policy  # Which text would slide?

    def remedy(self, encoder: Encoder) -> str:
        return encoder.remedy if self.text_pair is None else encoder.pair_remedy

    def for_split(self, split: Any) -> Classification:
        """Benchmarks such as GLUE hide their test labels as a `ClassLabel` of -1. Such a split gets no labels."""
        if (
            self.label is not None
            and isinstance(split, datasets.Dataset)
            and isinstance(split.features[self.label], datasets.ClassLabel)
            and distinct_values(self.label, [split]) == {-1}
        ):
            return replace(self, label=None)
        return self

    def rows(self, examples: Examples, encoder: Encoder) -> Rows:
        is_chat = holds_conversations(examples, self.text)
        is_chat |= encoder.vocabulary.processing is not None and spells_conversations(examples, self.text)
        texts = [examples.texts(column) for column in (self.text, self.text_pair) if column is not None and not is_chat]
        labels = None if self.label is None else self._labels(examples, self.label)
        if is_chat:
            rows = rows_to_classify(examples, self.text, self.text_pair, self.companions, encoder)
        else:
            rows = Rows.of(encoder.encode(*map(encoder.tokenize, texts)))
            if encoder.vocabulary.processing:  # Its rows have this column before any text shows that it is JSON.
                rows = replace(rows, columns={**rows.columns, MEDIA_ITEMS: items_column([()] * len(rows.source))})
        return rows if labels is None else replace(rows, columns={**rows.columns, "labels": labels[rows.source]})

    def _labels(self, examples: Examples, column: str) -> Array:
        values, feature = examples[column], examples.features.get(column)
        ids = LabelIds(self.label_names, self.integers, column, feature)
        lists = [value for value in values if isinstance(value, list | tuple)]
        if lists or element_of(feature) is not feature:
            ids.check_readable([label for labels in lists for label in labels if isinstance(label, str)])
            size = len(ids.names or next(filter(None, lists), ()))
            vectors = examples.parse(column, lambda labels: _vector(labels, ids, size))
            return np.array(vectors, np.float32).reshape(len(values), size)

        ids.check_readable(values)
        has_floats = any(isinstance(value, float) and not math.isnan(value) for value in values)
        if ids.names is None and (has_floats or "float" in getattr(feature, "dtype", "")):
            return np.array(examples.parse(column, _number), np.float32)
        # A column of ids with a gap in it comes out of pandas as floats.
        return np.array(examples.parse(column, lambda label: ids(int(label) if _is_whole(label) else label)), np.int64)


def _is_whole(value: Any) -> bool:
    return isinstance(value, float) and value.is_integer()


def _number(value: Any) -> float:
    if not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise HfpadError(f"is {cite(value)}, not a finite number.")
    return float(value)


def _vector(labels: Any, ids: LabelIds, size: int) -> list[float]:
    if not isinstance(labels, list | tuple):
        raise HfpadError(f"is {cite(labels)}, where other rows have a list of labels.")
    # From three classes up, a full row of 0s and 1s repeats a value, so it cannot be a list of ids.
    is_multi_hot = len(labels) == size and all(label in (0, 1) for label in labels) and (size > 2 or not ids.names)
    if is_multi_hot or any(isinstance(label, float | bool) for label in labels):
        if len(labels) != size:
            raise HfpadError(f"has {len(labels)} values, where a label vector has {size}.")
        return [_number(label) for label in labels]
    if ids.names is None:
        raise HfpadError(f"is {cite(labels)}, not a vector of {size} zeros and ones. For ids, pass label_names.")
    chosen = {ids(label) for label in labels}
    if len(chosen) < len(labels) and not isinstance(labels[0], str):
        raise HfpadError(f"is {cite(labels)}, which repeats an id. For multi-hot vectors, cast the column to floats.")
    return [float(number in chosen) for number in range(size)]


def _names_for_integer_lists(column: str, splits: Sequence[Any], names: Sequence[str] | None) -> Sequence[str] | None:
    """Lists of ids need the number of classes: name them "0", "1" and so on. Multi-hot vectors need no names."""
    sizes = {size for block in blocks(column, splits) for size in block.value_lengths().unique().to_pylist()} - {None}
    values = distinct_values(column, splits)
    highest = max(values, default=0)
    is_multi_hot = highest <= 1 and len(sizes) <= 1 and sizes != {1}
    if is_multi_hot and sizes == {2} and names and len(names) == 2:
        raise HfpadError(
            f"Column {column!r} looks like multi-hot pairs, which label_names would turn into lists of ids. "
            "Cast it to floats, or leave out label_names."
        )
    if names or is_multi_hot:
        return names
    # Every row's vector is as long as the highest id, so a row with a stray one is invalid.
    plausible = [value for value in values if 0 <= value < max(_CLASSES_ALWAYS_ALLOWED, 10 * len(values))]
    return [str(number) for number in range(max(plausible, default=0) + 1)]


def _refuse_ids_as_floats(column: str, splits: Sequence[Any]) -> None:
    values = np.concatenate([[], *(block.to_numpy(zero_copy_only=False) for block in blocks(column, splits))])
    present = values[np.isfinite(values)]
    if 0 < len(present) < len(values) and not (present % 1).any():
        raise HfpadError(
            f"Column {column!r} holds whole numbers as floats, with gaps, as pandas makes of class ids that have one. "
            "If they are classes, pass label_names. For regression, filter out the rows that have no number."
        )
