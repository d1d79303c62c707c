"""Taking a padded batch apart, for a model that padding or other rows would disturb."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal

import torch

from hfpad.batches.layout import layout_of
from hfpad.modeling.facts.model_facts import ModelFacts

Sharing = Literal["any", "equal_lengths", "none"]
"""Which rows may share a batch."""

Part = tuple[list[int], dict[str, torch.Tensor]]
"""Some rows of a batch, and their inputs."""

_BY_STRICTNESS: tuple[Sharing, ...] = ("any", "equal_lengths", "none")


def strictest(*sharings: Sharing) -> Sharing:
    return max(sharings, key=_BY_STRICTNESS.index)


def sharing_at_width(facts: ModelFacts, mask: torch.Tensor, side: str, new_tokens: int = 0) -> Sharing:
    """What a threshold in the model's config demands of this batch."""
    threshold = facts.threshold
    if threshold is not None and threshold.counts_all_rows:
        return "none"
    if threshold is not None and threshold.disturbs(int(mask.sum(1).min()), mask.shape[1], side, new_tokens):
        return "equal_lengths"
    return "any"


def split_batch(inputs: Mapping[str, torch.Tensor], sharing: Sharing, counted_id: int | None = None) -> list[Part]:
    """The parts in which a batch may run. Unless any rows may share one, they have no padding and no position ids.

        input_ids   a a a        a a a      b b
                    b b .   ->              c c
                    c c .

    Args:
        counted_id: A token that all rows of a part must hold equally often.
    """
    count = len(inputs["attention_mask"])
    if sharing == "any" and counted_id is None:
        return [(list(range(count)), dict(inputs))]
    layout, zeros = layout_of(inputs), [0] * count
    keys = {"any": zeros, "equal_lengths": layout.lengths.tolist(), "none": range(count)}[sharing]
    is_counted = None if counted_id is None else (inputs["input_ids"] == counted_id) & inputs["attention_mask"].bool()
    groups: dict[tuple[int, int], list[int]] = {}
    for row, key in enumerate(zip(keys, zeros if is_counted is None else is_counted.sum(1).tolist(), strict=True)):
        groups.setdefault(key, []).append(row)
    kept = {name: values for name, values in inputs.items() if sharing == "any" or name != "position_ids"}
    return list(zip(groups.values(), layout.split(kept, list(groups.values())), strict=True))
