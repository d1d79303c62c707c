"""What the columns of prepared rows mean. A task declares it, and all later stages read it."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass, field, replace
from typing import Any, Literal, get_args

from hfpad.errors import HfpadError, check_choice, cite
from hfpad.policies import Policy
from hfpad.settings import Settings

IGNORE = -100
"""The label that losses leave out."""

LOSS_WEIGHT = "loss_weight"
"""The column of a row's weight in the loss: a number, or one for each label. Also the key of a batch's weights."""

TOKEN_WEIGHT = "token_weight"
"""The column of the weights that a task found in a text, such as those of a chat's replies: one for each token.

It is kept apart from `loss_weight` so that rows with numbers there can be joined with these. A batch has the product.
"""

WEIGHT_COLUMNS = (LOSS_WEIGHT, TOKEN_WEIGHT)

MEDIA_ITEMS = "media_items"
"""The column of a row's images and clips, as files. A batch has the processor's keys in its place."""

Axis = Literal["token", "target_token", "choice", "frame", "media_item", "row"]
"""What a column runs over. Cutting, packing, collating and splitting follow from it."""

PADDED_AXES = ("target_token", "frame")
"""The axes that are padded on the right, to a width of their own."""


@dataclass(frozen=True)
class Column(Settings):
    """What one column of a task's rows holds.

    Args:
        role: An `"input"` of the model or the loss; a `"target"`; a `"position"`, which is a target that points at a
            token; or `"bookkeeping"`, which goes to `batch.extras`.
        per: It has a value for each `"token"`, `"target_token"` of a decoder, `"choice"`, `"frame"` or `"media_item"`;
            or one for the `"row"` as a whole. The media items of a batch's rows are laid end to end on axis 0.
        fill: What it is padded with.
        required: Whether rows that lack it are refused.
    """

    role: Literal["input", "target", "position", "bookkeeping"] = "input"
    _: KW_ONLY
    per: Axis = "token"
    fill: float = 0
    required: bool = False

    def __post_init__(self) -> None:
        check_choice("Column.role", self.role, ("input", "target", "position", "bookkeeping"))
        check_choice("Column.per", self.per, get_args(Axis))
        if not isinstance(self.fill, numbers.Real):
            raise HfpadError(f"Column.fill must be a number, not {cite(self.fill)}.")


@dataclass(frozen=True)
class Masking:
    """How tokens are chosen for masked language modelling. `tasks.MaskedLM` describes the fields."""

    probability: float = 0.15
    whole_word: bool = False


@dataclass(frozen=True)
class Schema:
    """The columns of a task's rows, and how they are trained on. The empty schema declares nothing.

    Attributes:
        loss: What a loss is a mean over: `"rows"`; the `"tokens"` that have a label; or `"next_tokens"`, which are
            those less each row's first, since a token is predicted from the one before it.
        label_names: The classes, in the order of their ids.
        copies_ids: Whether rows without labels get their own ids as labels.
        masking: If set, rows without labels are masked afresh for each batch.
        has_prompts: Whether targets follow a prompt, from which a row must not be split. In a mixture with plain
            text it is `"some"`: the rows whose labels leave tokens out.
        choices: How many sequences a multiple-choice row holds.
        target_policy: How columns with a value for each target token are padded.
    """

    columns: Mapping[str, Column] = field(default_factory=dict)
    loss: Literal["rows", "tokens", "next_tokens"] | None = None
    label_names: Sequence[str] | None = None
    copies_ids: bool = False
    masking: Masking | None = None
    has_prompts: bool | Literal["some"] = False
    choices: int | None = None
    target_policy: Policy | None = None

    def with_columns(self, **columns: Column) -> Schema:
        """This schema with more columns, or with other meanings for some."""
        return replace(self, columns={**self.columns, **columns})

    def names_per(self, per: str) -> list[str]:
        """The columns that run over this axis."""
        return [name for name, column in self.columns.items() if column.per == per]

    def check_present(self, names: Any) -> None:
        """Refuse rows with these columns if they lack one that is required."""
        for name, column in self.columns.items():
            if column.required and name not in names:
                raise HfpadError(
                    f"The task's schema has the column {name!r}, but these rows have only {cite(list(names))}. "
                    "Make them with tok.prepare and this task, and keep the column under that name. In the stock "
                    "Trainer, set remove_unused_columns=False."
                )

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Schema:
        parts = {
            "columns": {name: Column.from_dict(column) for name, column in stored["columns"].items()},
            "label_names": stored["label_names"] and tuple(stored["label_names"]),
            "masking": stored["masking"] and Masking(**stored["masking"]),
            "target_policy": stored["target_policy"] and Policy.from_dict(stored["target_policy"]),
        }
        return cls(**{**stored, **parts})


TOKEN_INPUTS = ("input_ids", "token_type_ids", "attention_mask", "position_ids")
STANDARD = Schema(
    {
        **dict.fromkeys(TOKEN_INPUTS, Column("input")),
        **dict.fromkeys(("decoder_input_ids", "decoder_attention_mask"), Column("input", per="target_token")),
        **dict.fromkeys(("start_positions", "end_positions"), Column("position", per="row")),
        **dict.fromkeys(("length", "example_index"), Column("bookkeeping", per="row")),
        **dict.fromkeys(("sequence_ids", "word_ids"), Column("bookkeeping", fill=-1)),
        MEDIA_ITEMS: Column("input", per="media_item"),
        "offset_mapping": Column("bookkeeping"),
        "special_tokens_mask": Column("bookkeeping", fill=1),
    }
)
"""The columns whose names mean the same in every task."""


def standard(*names: str) -> dict[str, Column]:
    return {name: STANDARD.columns[name] for name in names}


def is_weight(value: Any) -> bool:
    """Whether a value is a number from 0 up to the largest float32."""
    return isinstance(value, numbers.Real) and not value < 0 and value <= 3.4e38
