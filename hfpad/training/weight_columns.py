"""Getting a dataset's weights into the Trainer's batches as `loss_weight`, where the collator would not."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from hfpad.batches.layout import layout_of
from hfpad.data.weights import Weights
from hfpad.errors import HfpadError
from hfpad.loading.indexed import Collate
from hfpad.schema import LOSS_WEIGHT, TOKEN_WEIGHT, WEIGHT_COLUMNS


def collate_with_weights(collate: Collate, is_stock: bool, rows: Sequence[Any]) -> Any:
    """Another collator, with the weights taken around it.

    Args:
        is_stock: Whether it is a library's, which would drop them or fail to pad them. The user's may collate them.
    """
    names = [name for name in WEIGHT_COLUMNS if any(isinstance(row, Mapping) and name in row for row in rows)]
    if not names:
        return collate(rows)
    columns = [Weights.read([row.get(name) for row in rows], name) for name in names]
    hidden = names if is_stock else [TOKEN_WEIGHT]
    batch: Any = collate([{name: cell for name, cell in row.items() if name not in hidden} for row in rows])
    if torch.is_tensor(batch.get(LOSS_WEIGHT)) and TOKEN_WEIGHT not in names:
        return batch
    if len(columns) > 1 or columns[0].is_list.any():
        raise HfpadError(
            f"These rows have a weight for each label in {names[-1]!r}, and hfpad cannot know where this collator "
            "puts the labels. Leave data_collator out, and pass processing_class=tok."
        )
    layout = layout_of(batch)
    if layout.is_flat and len(layout.lengths) != len(rows):
        raise HfpadError(f"This collator's sequences are not its rows, so {LOSS_WEIGHT!r} cannot follow them.")
    batch[LOSS_WEIGHT] = torch.from_numpy(columns[0].numbers("the row has one label"))
    return batch


def collate_as_weights(collate: Collate, name: str, rows: Any) -> Any:
    """hfpad's collator, for a task whose weights have another name, which neither the model nor its loss reads."""
    batch: Any = collate(rows)
    if name in batch:
        if LOSS_WEIGHT in batch:
            raise HfpadError(f"These rows have both {name!r} and {LOSS_WEIGHT!r}. Put their product in the second.")
        batch[LOSS_WEIGHT] = batch.pop(name).float()
    return batch
