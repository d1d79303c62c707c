"""A context, and several endings of which one is right."""

from __future__ import annotations

import numbers
from collections import Counter
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import datasets
import numpy as np

from hfpad.arrays.arrow import is_list
from hfpad.arrays.ragged import Nested
from hfpad.encoding.encoder import Encoder
from hfpad.encoding.texts import is_text
from hfpad.errors import HfpadError, RowError, check_int, cite
from hfpad.schema import Schema
from hfpad.tasks.base import Rows, Task
from hfpad.tasks.examples import Examples
from hfpad.tasks.label_names import blocks


@dataclass(frozen=True)
class MultipleChoice(Task):
    """Each choice is paired with the context. A batch has the shape (rows, choices, width).

    Args:
        choices: The column that holds each row's list of choices.
        label: The column with the number of the right choice, from 0; or None for rows without labels.
        choice_count: How many choices a row must have; by default as many as most rows. A choice that was only
            padding would take part in the softmax, so a row with another number is invalid.
    """

    name = "multiple_choice"
    label_kind = "multiple_choice"
    column_fields = ("context", "choices", "label")
    takes_windows = False

    context: str = "context"
    _: KW_ONLY
    choices: str = "choices"
    label: str | None = None
    choice_count: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.choice_count is not None:
            self._set("choice_count", check_int("choice_count", self.choice_count, minimum=2))

    def schema(self) -> Schema:
        return replace(super().schema(), choices=self.choice_count)

    def settled(self, splits: Sequence[Any]) -> MultipleChoice:
        if self.choice_count or not all(isinstance(split, datasets.Dataset) for split in splits):
            return self
        lists = (block for block in blocks(self.choices, splits) if is_list(block.type))
        counts = Counter(size for block in lists for size in block.value_lengths().to_pylist() if size and size > 1)
        return replace(self, choice_count=max(counts, key=counts.__getitem__, default=None))

    def rows(self, examples: Examples, encoder: Encoder) -> Rows:
        contexts, choices = examples.texts(self.context), examples.parse(self.choices, self._checked_choices)
        labels = (
            {} if self.label is None else {"labels": np.array(examples.parse(self.label, _label, choices), np.int64)}
        )
        counts = np.array([len(options) for options in choices], np.int64)
        example = np.repeat(np.arange(len(counts)), counts)
        texts = [contexts[row] for row in example], [option for options in choices for option in options]
        try:
            encoded = encoder.encode(*map(encoder.tokenize, texts))
        except RowError as error:
            raise RowError(dict.fromkeys(example[error.rows]), error.problem) from None
        inputs = {name: Nested.from_counts(column, counts) for name, column in encoded.model_inputs().items()}
        return Rows(np.arange(len(counts)), {**inputs, **labels}, encoded.costs().summed(example))

    def _checked_choices(self, choices: Any) -> Sequence[str]:
        if not isinstance(choices, list | tuple) or len(choices) < 2 or not all(map(is_text, choices)):
            raise HfpadError(f"is {cite(choices)}, not a list of two or more strings.")
        if len(choices) != (self.choice_count or len(choices)):
            raise HfpadError(f"has {len(choices)} choices, where choice_count is {self.choice_count}.")
        return choices


def _label(label: Any, choices: Sequence[str]) -> int:
    if not isinstance(label, numbers.Integral) or not 0 <= int(label) < len(choices):
        raise HfpadError(f"is {cite(label)}, not the number of a choice, from 0 to {len(choices) - 1}.")
    return int(label)
