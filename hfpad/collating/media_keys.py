"""A batch's images and clips: from the rows' `media_items` to the processor's keys."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from hfpad.arrays.convert import TensorKind
from hfpad.arrays.ragged import Ragged
from hfpad.batches.layout import BatchLayout
from hfpad.collating.columns import Columns, is_sequence
from hfpad.collating.unpacking import Packs
from hfpad.encoding.media_items import REPLY_APART, MediaItem
from hfpad.encoding.setup import Setup
from hfpad.errors import HfpadError, RowError, cite, warn
from hfpad.schema import MEDIA_ITEMS, Schema


def take_items(columns: Columns, packs: Packs | None, setup: Setup) -> list[list[MediaItem]] | None:
    """Take the column of media out, as the items of each sequence. None if no sequence has any."""
    cells = columns.values.pop(MEDIA_ITEMS, None)
    if not isinstance(cells, list):  # Lists that are all empty pass for numbers.
        return None
    items: list[list[MediaItem]] = []
    for row, cell in enumerate(cells):
        count = 1 if packs is None else int(packs.sequences.lengths[row])
        try:
            own = _by_sequence(cell, count)
            items += [[*map(MediaItem.from_cell, () if each is None else each)] for each in own]
        except (TypeError, KeyError, ValueError):
            raise RowError([row], f"is {cite(cell)}, which proc.prepare did not write.", MEDIA_ITEMS) from None
    if any(items) and setup.vocabulary.processing is None:
        raise HfpadError("These rows have images or audio. Give the collator their PolicyProcessor, and no tokenizer.")
    return items if any(items) else None


def _by_sequence(cell: Any, count: int) -> Sequence[Any]:
    """A row's lists of items. A packed row has one for each sequence; a mixture's plain text has a null."""
    if cell is None or not len(cell):
        return [None] * count
    own = cell if cell[0] is None or is_sequence(cell[0]) else [cell]
    if len(own) != count:
        raise ValueError
    return own


def media_keys(
    arrays: dict[str, Any],
    items: Sequence[Sequence[MediaItem]] | None,
    schema: Schema,
    layout: BatchLayout,
    setup: Setup,
) -> tuple[dict[str, Any], Schema, BatchLayout]:
    """What the processor adds to these arrays; and the schema and the layout that also describe that.

    A padded batch with media loses its position ids: the model counts its own, on several axes for M-RoPE.
    """
    assert setup.vocabulary.processing is not None
    items, ids = items or [()] * len(layout.lengths), arrays["input_ids"][layout.is_real]
    made = setup.vocabulary.processing.inputs(Ragged.from_lengths(ids, layout.lengths), items, layout)
    values = {name: value for name, value in made.values.items() if name not in arrays}
    schema = schema.with_columns(**{name: made.columns[name] for name in values})
    if not any(items):
        return values, schema, layout
    if "labels" in arrays and setup.vocabulary.processing.makes_labels:  # A loader and the Trainer refuse such rows.
        warn(REPLY_APART)
    if not layout.is_flat:
        arrays.pop("position_ids", None)
    setup.facts.check_takes(schema.names_per("media_item"))
    if len(items) > 1:
        setup.facts.check_media(is_padded=made.is_padded, is_shifted=not layout.is_real[:, 0].all())
    sizes = {**layout.sizes, **made.sizes, MEDIA_ITEMS: np.array([*map(len, items)])}
    sources = [tuple(item.digest for item in each) for each in items]
    return values, schema, replace(layout, sizes=sizes, media=sources)


def converted(values: Mapping[str, Any], kind: TensorKind) -> dict[str, Any]:
    """A processor's tensors as the kind that a collator returns."""

    def one(value: Any) -> Any:
        return value if kind == "pt" or not torch.is_tensor(value) else value.numpy() if kind else value.tolist()

    return {name: one(value) for name, value in values.items()}
