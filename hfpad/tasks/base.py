"""What a task is: columns in, labelled rows out."""

from __future__ import annotations

import dataclasses
import uuid
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from hfpad.arrays.ragged import Array, Nested, Ragged
from hfpad.encoding.costs import Costs
from hfpad.encoding.encoder import Encoded, Encoder
from hfpad.errors import HfpadError, check_choice, cite
from hfpad.policies import Policy, Truncation, Windows
from hfpad.schema import IGNORE, Column, Masking, Schema, standard
from hfpad.settings import Settings
from hfpad.tasks.examples import Examples


@dataclass(frozen=True, eq=False)
class Rows:
    """What a task made of some examples.

    Attributes:
        source: For each row, its example.
        columns: `input_ids` and the rest, with a value or a list for each row.
        costs: What each example lost.
    """

    source: Array
    columns: Mapping[str, Nested | Ragged | Array]
    costs: Costs

    @property
    def input_ids(self) -> Ragged:
        input_ids = self.columns["input_ids"]
        assert isinstance(input_ids, Ragged)
        return input_ids

    @classmethod
    def of(cls, encoded: Encoded, **columns: Ragged | Array) -> Rows:
        """The model inputs of `encoded`, and more columns."""
        return cls(encoded.plan.source, {**encoded.model_inputs(), **columns}, encoded.costs())

    def with_columns(self, **columns: Ragged | Array) -> Rows:
        """These rows with more columns, or with other values in some."""
        return dataclasses.replace(self, columns={**self.columns, **columns})


def has_fractions(weights: Array | Sequence[float]) -> bool:
    """Whether some weight is neither 0 nor 1, so that labels alone cannot express it."""
    return not np.isin(weights, (0, 1)).all()


_COMMON = standard("input_ids", "token_type_ids", "length", "example_index")
_TOKEN_LABELS = {"labels": Column("target", fill=IGNORE)}
_ROW_LABELS = {"labels": Column("target", per="row")}

LABEL_KINDS = {
    "classification": Schema(_ROW_LABELS, "rows"),
    "question_answering": Schema(loss="rows"),
    "token_classification": Schema(_TOKEN_LABELS, "tokens"),
    "causal_lm": Schema(_TOKEN_LABELS, "next_tokens", copies_ids=True),
    "masked_lm": Schema(_TOKEN_LABELS, "tokens", masking=Masking()),
    "seq2seq": Schema({"labels": Column("target", per="target_token", fill=IGNORE)}, "tokens"),
    "multiple_choice": Schema(_ROW_LABELS, "rows"),
}
"""The usual ways to label rows, by the names that `Task.label_kind` and `Collator(task=...)` take."""


@dataclass(frozen=True)
class Task(Settings, ABC):
    """The base of all tasks: a frozen dataclass whose fields name the dataset's columns. Write its `rows`."""

    name: ClassVar[str] = "task"
    """The task's name in records."""

    label_kind: ClassVar[str | None] = None
    """The one of `LABEL_KINDS` that its schema starts from."""

    takes_windows: ClassVar[bool] = True

    column_fields: ClassVar[tuple[str, ...]] = ()
    """The fields that name columns. One that may be None is optional."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.name in self.column_fields and not isinstance(
                value, str | None if "None" in str(field.type) else str
            ):
                raise HfpadError(f"{type(self).__name__}.{field.name} must name a column, not be {cite(value)}.")

    @property
    def columns(self) -> list[str]:
        """The columns that the task reads."""
        named = (getattr(self, field) for field in self.column_fields)
        return list(dict.fromkeys(column for column in named if column is not None))

    def schema(self) -> Schema:
        """What the columns of its rows mean."""
        check_choice(f"{type(self).__name__}.label_kind", self.label_kind, (*LABEL_KINDS, None))
        kind = Schema() if self.label_kind is None else LABEL_KINDS[self.label_kind]
        return dataclasses.replace(kind.with_columns(**_COMMON), label_names=getattr(self, "label_names", None))

    def for_columns(self, holds_lists: Mapping[str, bool]) -> Task:
        """This task with the columns that it finds by itself, given each column's name and whether it holds lists."""
        return self

    def settled(self, splits: Sequence[Any]) -> Task:
        """This task with whatever must be the same in every batch and split, such as label names, filled in."""
        return self

    def for_split(self, split: Any) -> Task:
        """This task as it applies to one split."""
        return self

    def finds_weights(self, examples: Examples) -> bool:
        """For a task with the field `weighted`: whether some of these examples weight their tokens."""
        return False

    def expects_weights(self, features: Mapping[str, Any]) -> bool | None:
        """For a task with the field `weighted`: whether data with these features does, or None if they do not tell."""
        return None

    def default_policy(self, max_length: int | None, model_limit: int | None) -> Policy | None:
        """The policy to use where the user gave none, if plain truncation does not suit this task."""
        return None

    def with_windows(self, policy: Policy, windows: Windows) -> Policy:
        """The policy, changed to keep long texts whole if this task can."""
        return dataclasses.replace(policy, truncation=Truncation(), windows=windows) if self.takes_windows else policy

    def remedy(self, encoder: Encoder) -> str:
        """How to drop fewer tokens."""
        return encoder.remedy if self.takes_windows else f"To keep more, raise max_length (now {encoder.max_length})."

    def cache_key(self, encoder: Encoder) -> Any:
        """Whatever about the task decides its rows."""
        return repr((self.name, self.to_dict()))

    def code_key(self, split: Any = None) -> str:
        """What stands in a cache key for the user's code. It could depend on anything, so its rows are never reused."""
        return "" if type(self).__module__.startswith("hfpad.") else uuid.uuid4().hex

    @abstractmethod
    def rows(self, examples: Examples, encoder: Encoder) -> Rows:
        """Make the rows of some examples, which may be none.

        Raises:
            RowError: For examples that cannot be used. Under `on_invalid="skip"` the task is run again without them.
        """
