"""Rows to arrays. `pad_rows` is the one function that pads: for a tokenizer's call, the collator and inference."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from hfpad.arrays.convert import with_room_for
from hfpad.arrays.ragged import Array, Ragged, offsets_of, real_cells
from hfpad.batches.layout import BatchLayout
from hfpad.errors import RowError
from hfpad.planning.widths import padded_width, target_width
from hfpad.policies import Policy
from hfpad.schema import IGNORE, TOKEN_INPUTS, Schema


@dataclass(frozen=True, match_args=False)  # Frozen, so that the members are read-only.
class PadSetup(Protocol):
    """What padding reads of a tokenizer's `Setup`, where each is described."""

    policy: Policy
    asked: Policy
    facts: Any
    fills: Mapping[str, int]
    first_position: int | None
    watch: Any

    def target_policy(self, schema: Schema) -> Policy: ...


def pad_rows(
    columns: Mapping[str, Ragged | Array], schema: Schema, setup: PadSetup, *, flat: bool = False
) -> tuple[dict[str, Any], BatchLayout]:
    """Each column as one array, as its axis in the schema demands; and where the rows lie in those.

    Columns with a value for each token must be as long as `input_ids`. Nothing is cut. Masks come from the lengths,
    never from comparing ids, and rows that bring a mask or position ids keep them.
    """
    input_ids = columns["input_ids"]
    assert isinstance(input_ids, Ragged)
    layout, batch, sizes = _lay_out(input_ids.lengths, setup, flat), {}, {}
    if setup.watch is not None and not flat:
        setup.watch.check(input_ids, layout.is_real.shape[1])
    for name, values in columns.items():
        column = schema.columns[name]
        fill = setup.fills.get(name, column.fill)
        if not isinstance(values, Ragged) or column.per in ("row", "choice"):
            stacked = stack_vectors(values, name) if isinstance(values, Ragged) else values
            if column.role == "position" and layout.is_real.size:
                stacked = (stacked.T + layout.is_real.argmax(1)).T
            batch[name] = stacked
        elif name in TOKEN_INPUTS:
            batch[name] = values.padded(layout.is_real, fill, np.int64)
        elif column.per == "token":
            batch[name] = _padded(values, layout.is_real, fill)
        elif column.per == "media_item":
            batch[name], sizes[name] = values.values, values.lengths
        else:  # On the right, where a decoder's causal mask hides the padding.
            sizes[name] = lengths = values.lengths
            policy = setup.target_policy(schema) if column.per == "target_token" else Policy()
            batch[name] = _padded(values, real_cells(lengths, target_width(int(lengths.max(initial=0)), policy)), fill)

    for name, values in layout.model_inputs().items():
        batch.setdefault(name, values)
    if flat:
        batch.pop("attention_mask", None)
    elif setup.first_position is not None and "position_ids" not in batch:
        mask = batch["attention_mask"]
        batch["position_ids"] = (mask.cumsum(-1) + (setup.first_position - 1)) * mask
    if schema.loss == "next_tokens" and isinstance(columns.get("labels"), Ragged):
        # A token after padding or another sequence has nothing to be predicted from, like the first of a row alone.
        if flat:
            batch["labels"][0, offsets_of(layout.lengths)[:-1]] = IGNORE
        else:
            batch["labels"][:, 1:][batch["attention_mask"][:, :-1] == 0] = IGNORE
    return batch, replace(layout, sizes=sizes) if sizes else layout


def stack_vectors(column: Ragged, name: str) -> Array:
    """Lists that all have one length, as a rectangle."""
    lengths = column.lengths
    size = int(lengths[0]) if len(lengths) else 0
    if (rows := np.flatnonzero(lengths != size)).size:
        raise RowError(rows, f"has {lengths[rows[0]]} values, where row 0 has {size}.", name)
    return column.values.reshape(len(lengths), size, *column.values.shape[1:])


def _padded(column: Ragged, cells: Array, fill: float) -> Array:
    return column.like(with_room_for(column.values, fill)).padded(cells, fill)


def _lay_out(lengths: Array, setup: PadSetup, flat: bool) -> BatchLayout:
    longest = int(lengths[lengths.argmax()]) if len(lengths) else 0  # a fifth of the time of `max`
    limit, padding = setup.policy.max_length, setup.policy.padding
    if limit is not None and longest > limit:
        rows = np.flatnonzero(lengths > limit)
        problem = f"has {lengths[rows[0]]:,} tokens, over max_length={limit}. Nothing is cut while padding"
        raise RowError(rows, f"{problem}: {_remedy(setup)}", "input_ids")
    if flat:
        return BatchLayout.flat(lengths)
    return BatchLayout.padded(lengths, width=padded_width(longest, padding, limit), side=padding.side or "right")


def _remedy(setup: PadSetup) -> str:
    """What to do about a row over the limit, which may be the model's and stand in no policy."""
    if setup.asked.max_length is not None:
        return "prepare the rows under this policy, or raise max_length."
    cut = "cut the rows to this limit of the model's, with prepare or truncation=True"
    return f"{cut}." if setup.facts.limit_is_hard else f"{cut}, or allow longer ones with Policy(max_length=...)."
