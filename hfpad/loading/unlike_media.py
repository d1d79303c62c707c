"""Finding out before a run whether its rows' media can share a batch, so that no rare row ends it hours in."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import pyarrow.compute as pc

from hfpad.arrays.ragged import Ragged
from hfpad.arrays.stored import list_lengths, row_order
from hfpad.batches.layout import SEQ_LENGTHS
from hfpad.collating.collator import Collator
from hfpad.errors import HfpadError, RowError
from hfpad.loading.gather import is_stored
from hfpad.schema import MEDIA_ITEMS


def refusal_to_mix(rows: Any, collator: Collator) -> HfpadError | None:
    """What the collator would raise for a batch of the rows whose media are least alike, in number and in size.

    That batch is made only if the model or the processor is known to mind some batches.
    """
    facts, processing = collator.setup.facts, collator.setup.vocabulary.processing
    if processing is None or not is_stored(rows) or {MEDIA_ITEMS, SEQ_LENGTHS} & {*rows.column_names} != {MEDIA_ITEMS}:
        return None
    if len(rows) < 2 or (processing.takes_mixed_batches and not facts.media_right_difference):
        return None
    column, order = rows.data[MEDIA_ITEMS], row_order(rows)
    sizes = pc.struct_field(pc.list_flatten(column), "size").to_pylist()
    areas = Ragged.from_lengths(np.array([*map(math.prod, sizes)], np.int64), list_lengths(column))
    areas = areas if order is None else areas.take(order)
    extremes = (int(find()) for each in (areas.lengths, areas.row_sums()) for find in (each.argmin, each.argmax))
    chosen = sorted({0, 1, *extremes})
    try:
        collator([rows[row] for row in chosen])
    except HfpadError as error:
        return error.renumbered(chosen) if isinstance(error, RowError) else error
    return None
