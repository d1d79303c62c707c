"""Batches for ranks that each take a part of every sequence: context parallelism, and DeepSpeed's Ulysses.

Both replace the model's attention with a causal one over the whole row, and drop its mask. Padding on the right is
then harmless. Padding on the left is not, and neither are several sequences in a row.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import transformers

from hfpad.batches.layout import layout_of
from hfpad.errors import HfpadError
from hfpad.loading.indexed import Collate
from hfpad.modeling.facts.model_facts import find_model
from hfpad.modeling.model_state import own_attention
from hfpad.schema import IGNORE

_WHERE = "Where ranks split a sequence, attention takes no mask"


def splits_sequences(trainer: transformers.Trainer) -> bool:
    return trainer.get_cp_size() * trainer.get_sp_size() > 1


def refuse_flat_rows(trainer: transformers.Trainer) -> None:
    """For a model that is to run flat. Each rank would take its part of a row for whole sequences."""
    if splits_sequences(trainer):
        raise HfpadError(
            f"{_WHERE}, and each rank has only a part of a row. Leave out Padding('free'), padding_free and "
            "share_prefixes, or use data parallelism."
        )


def collator_for_split(trainer: transformers.Trainer, collate: Collate, *, is_training: bool) -> Collate:
    """A collator whose batches such ranks can take, or else are refused."""
    if not splits_sequences(trainer):
        return collate
    model, parts = find_model(trainer.model), trainer.get_sp_size()
    reads_positions = parts > 1 and model is not None and "flash" in own_attention(model)
    return partial(_collate, collate, parts > 1, parts if is_training else 1, reads_positions)


def _collate(collate: Collate, needs_positions: bool, parts: int, reads_positions: bool, rows: Sequence[Any]) -> Any:
    """Ulysses needs position ids, by which FlashAttention finds boundaries, and a width that its ranks divide."""
    batch: Any = collate(rows)
    if not torch.is_tensor(ids := batch.get("input_ids")) or ids.ndim != 2:
        return batch
    layout = layout_of(batch)
    if layout.has_holes or layout.is_real.argmax(1).any():
        raise HfpadError(f"{_WHERE}, so tokens would attend to the padding before them. Pad on the right.")
    if layout.is_packed and not reads_positions:
        raise HfpadError(f"{_WHERE}, so the sequences in a row would see each other. Give each a row of its own.")
    if needs_positions and "position_ids" not in batch:
        missing = -ids.shape[1] % parts
        for name, values in list(batch.items()):
            if torch.is_tensor(values) and values.shape == ids.shape:
                batch[name] = F.pad(values, (0, missing), value=IGNORE if name.endswith("labels") else 0)
        batch["position_ids"] = torch.arange(ids.shape[1] + missing).repeat(len(ids), 1)
    return batch
