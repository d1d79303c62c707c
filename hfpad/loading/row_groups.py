"""Finding the rows that one example was made into, such as a conversation's turns, and those that share an image."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from hfpad.arrays.ragged import Array
from hfpad.arrays.stored import row_order
from hfpad.batches.layout import SEQ_LENGTHS
from hfpad.encoding.media_items import digests_in, first_digests, has_repeats, joined_by_media
from hfpad.loading.gather import is_stored
from hfpad.policies import Policy
from hfpad.schema import MEDIA_ITEMS, Schema

_COLUMN = "example_index"


def rows_may_share(schema: Schema, policy: Policy) -> bool:
    """Whether an example's rows may begin alike, for a causal model. Its windows do not."""
    return schema.loss == "next_tokens" and policy.windows is None


def example_groups(rows: Any) -> Array | None:
    """For each row of a dataset or a list, a number for its example. None if no example has several rows.

    An example's rows are stored side by side. Equal indices that lie apart come from datasets that were concatenated.
    """
    order = None
    if is_stored(rows) and _COLUMN in rows.column_names and pa.types.is_integer(rows.data[_COLUMN].type):
        examples, order = rows.data[_COLUMN].to_numpy(), row_order(rows)
    elif isinstance(rows, list) and all(
        isinstance(row, Mapping) and row.get(_COLUMN) is not None and np.ndim(row[_COLUMN]) == 0 for row in rows
    ):
        examples = np.array([row[_COLUMN] for row in rows])
    else:
        return None
    groups = np.append(0, np.cumsum(examples[1:] != examples[:-1]))[: len(examples)]
    groups = groups if order is None else groups[order]
    return groups if np.bincount(groups).max(initial=0) > 1 else None


def media_groups(rows: Any) -> Array | None:
    """The same, where rows that begin with the same image or clip are also one group. None if no rows do."""
    if is_stored(rows) and MEDIA_ITEMS in rows.column_names and SEQ_LENGTHS not in rows.column_names:
        firsts = first_digests(rows.data[MEDIA_ITEMS], row_order(rows))
    elif isinstance(rows, list) and all(isinstance(row, Mapping) and SEQ_LENGTHS not in row for row in rows):
        firsts = [next(iter(digests_in(row.get(MEDIA_ITEMS))), None) for row in rows]
    else:
        return None
    if not has_repeats(firsts):
        return None
    return joined_by_media(np.arange(len(rows)) if (found := example_groups(rows)) is None else found, firsts)
