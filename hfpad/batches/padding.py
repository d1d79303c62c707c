"""Rows to arrays. `pad_rows` is the one function that pads: for a tokenizer's call, the collator and inference."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from hfpad.arrays.convert import with_room_for
from hfpad.arrays.ragged import Array, Ragged, offsets_of, ranges, real_cells
from hfpad.encoding.setup import Setup
from hfpad.errors import RowError
from hfpad.planning.widths import padded_width, target_width
from hfpad.schema import IGNORE, TOKEN_INPUTS, Schema


@dataclass(frozen=True, eq=False)
class Padded:
    """Rows in a rectangle. `cells` is True where their tokens lie: masks come from here, never from comparing ids."""

    lengths: Array
    cells: Array

    def mark(self, batch: dict[str, Any], first_position: int | None) -> None:
        """Add what tells a model where the rows lie, unless they brought their own."""
        if "attention_mask" not in batch:
            batch["attention_mask"] = self.cells.astype(np.int64)
        if first_position is not None and "position_ids" not in batch:
            mask = batch["attention_mask"]
            batch["position_ids"] = (mask.cumsum(-1) + (first_position - 1)) * mask

    def ignore_first_targets(self, batch: dict[str, Any]) -> None:
        """A token after padding has nothing to be predicted from, like the first token of a row alone."""
        batch["labels"][:, 1:][batch["attention_mask"][:, :-1] == 0] = IGNORE


class Flat(Padded):
    """Rows end to end in one, with no padding.

    input_ids       a a a b b
    position_ids    0 1 2 0 1
    labels          - a a - b
    cu_seq_lens_q   0     3   5
    """

    def mark(self, batch: dict[str, Any], first_position: int | None) -> None:
        batch.pop("attention_mask", None)
        if "position_ids" not in batch:
            batch["position_ids"] = ranges(np.zeros_like(self.lengths), self.lengths)[None]
        for side in "qk":
            batch[f"cu_seq_lens_{side}"] = offsets_of(self.lengths).astype(np.int32)
            batch[f"max_length_{side}"] = int(self.lengths.max())

    def ignore_first_targets(self, batch: dict[str, Any]) -> None:
        batch["labels"][0, offsets_of(self.lengths)[:-1]] = IGNORE


def pad_rows(
    columns: Mapping[str, Ragged | Array], schema: Schema, setup: Setup, *, flat: bool = False
) -> tuple[dict[str, Any], Padded]:
    """Each column as one array, as the schema describes it; and where the rows lie in those.

    Columns with a value for each token must be as long as `input_ids`. Nothing is cut.
    """
    input_ids = columns["input_ids"]
    assert isinstance(input_ids, Ragged)
    layout, batch = _lay_out(input_ids.lengths, setup, flat), {}
    if setup.watch is not None and not flat:
        setup.watch.check(input_ids, layout.cells.shape[1])
    for name, values in columns.items():
        column = schema.columns[name]
        fill = setup.fills.get(name, column.fill)
        if not isinstance(values, Ragged) or column.per == "row":
            stacked = stack_vectors(values, name) if isinstance(values, Ragged) else values
            if column.role == "position" and layout.cells.size:
                stacked = (stacked.T + layout.cells.argmax(1)).T
            batch[name] = stacked
        elif name in TOKEN_INPUTS:
            batch[name] = values.padded(layout.cells, fill, np.int64)
        else:
            cells = layout.cells if column.per == "token" else _target_cells(values.lengths, schema, setup)
            batch[name] = values.like(with_room_for(values.values, fill)).padded(cells, fill)
    layout.mark(batch, setup.first_position)
    if schema.loss == "next_tokens" and isinstance(columns.get("labels"), Ragged):
        layout.ignore_first_targets(batch)
    return batch, layout


def stack_vectors(column: Ragged, name: str) -> Array:
    """Lists that all have one length, as a rectangle."""
    lengths = column.lengths
    size = int(lengths[0]) if len(lengths) else 0
    if (rows := np.flatnonzero(lengths != size)).size:
        raise RowError(rows, f"has {lengths[rows[0]]} values, where row 0 has {size}.", name)
    return column.values.reshape(len(lengths), size, *column.values.shape[1:])


def _lay_out(lengths: Array, setup: Setup, flat: bool) -> Padded:
    longest = int(lengths[lengths.argmax()]) if len(lengths) else 0  # a fifth of the time of `max`
    if setup.max_length is not None and longest > setup.max_length:
        rows = np.flatnonzero(lengths > setup.max_length)
        problem = f"has {lengths[rows[0]]:,} tokens, over max_length={setup.max_length}. Nothing is cut while padding"
        raise RowError(rows, f"{problem}: {_remedy(setup)}", "input_ids")
    if flat:
        return Flat(lengths, np.ones((1, lengths.sum()), bool))
    width = padded_width(longest, setup.policy.padding, setup.max_length)
    return Padded(lengths, real_cells(lengths, width, setup.side))


def _target_cells(lengths: Array, schema: Schema, setup: Setup) -> Array:
    """A decoder's columns have their own width, and are padded on the right, where the causal mask hides it."""
    return real_cells(lengths, target_width(int(lengths.max(initial=0)), setup.target_policy(schema)))


def _remedy(setup: Setup) -> str:
    """What to do about a row over the limit, which may be the model's and stand in no policy."""
    if setup.asked.max_length is not None:
        return "prepare the rows under this policy, or raise max_length."
    cut = "cut the rows to this limit of the model's, with prepare or truncation=True"
    return f"{cut}." if setup.facts.limit_is_hard else f"{cut}, or allow longer ones with Policy(max_length=...)."
