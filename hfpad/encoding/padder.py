"""Rows to rectangles: the one place that decides a batch's width, mask and position ids."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch

from hfpad.arrays.ragged import Array, Ragged, real_cells
from hfpad.encoding.encoder import Encoder
from hfpad.errors import RowError
from hfpad.modeling.facts import ModelFacts, find_config
from hfpad.planning.widths import padded_width
from hfpad.policies import Padding, Side

TensorKind = Literal["pt", "np"] | None
TENSOR_KINDS = ("pt", "np", None)
IGNORE = -100
"""The label that losses leave out."""


@dataclass(frozen=True)
class Padder:
    """A padding policy, settled for one tokenizer and model.

    Attributes:
        first_position: The number to count position ids from, or None if the model needs none.
    """

    padding: Padding
    max_length: int | None
    side: Side
    pad_id: int
    pad_type_id: int
    first_position: int | None

    @classmethod
    def of(cls, encoder: Encoder) -> Padder:
        tokenizer, padding, facts = encoder.vocabulary.tokenizer, encoder.policy.padding, encoder.facts
        side = padding.side or tokenizer.padding_side
        facts.check_side(side)
        first_position = None
        if side == "left":
            # Position ids that start at the wrong number do harm in silence, so look for the tokenizer's model.
            if facts.inputs is None and (config := find_config(tokenizer.name_or_path, local_files_only=True)):
                facts = ModelFacts.of(config)
            first_position = facts.first_position(tokenizer.pad_token_id)
        return cls(
            padding, encoder.max_length, side, tokenizer.pad_token_id, tokenizer.pad_token_type_id, first_position
        )

    def width(self, longest: int) -> int:
        """The width of a batch whose longest row has this length."""
        return padded_width(longest, self.padding, self.max_length)

    def cells(self, lengths: Array) -> Array:
        """Where rows of these lengths lie in their batch. Masks come from here, never from comparing ids."""
        longest = int(lengths[lengths.argmax()]) if len(lengths) else 0  # a fifth of the time of `max`
        if self.max_length is not None and longest > self.max_length:
            rows = np.flatnonzero(lengths > self.max_length)
            problem = (
                f"has {lengths[rows[0]]:,} tokens, over max_length={self.max_length}. Nothing is cut while padding: "
                "prepare the rows under this policy, or raise max_length."
            )
            raise RowError(rows, problem, "input_ids")
        return real_cells(lengths, self.width(longest), self.side)

    def model_inputs(self, columns: Mapping[str, Ragged], cells: Array) -> dict[str, Array]:
        """Pad the standard inputs among `columns`, and add the mask and position ids that they lack."""
        fills = {"input_ids": self.pad_id, "token_type_ids": self.pad_type_id, "attention_mask": 0, "position_ids": 0}
        inputs = {name: columns[name].padded(cells, fill, np.int64) for name, fill in fills.items() if name in columns}
        if "attention_mask" not in inputs:
            inputs["attention_mask"] = cells.astype(np.int64)
        if self.first_position is not None and "position_ids" not in inputs:
            mask = inputs["attention_mask"]
            inputs["position_ids"] = (mask.cumsum(-1) + (self.first_position - 1)) * mask
        return inputs


def convert(values: Array, kind: TensorKind) -> Any:
    """An array as a tensor that shares its memory, as itself, or as lists."""
    if kind == "pt":
        return torch.from_numpy(values if values.flags.writeable else values.copy())
    return values if kind == "np" else values.tolist()
