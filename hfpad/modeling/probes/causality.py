"""Whether a model with a causal head is causal. BERT's family has such a head, and attends both ways by default."""

from __future__ import annotations

from typing import Any

import torch

from hfpad.modeling.model_state import input_device, on_trial, relative_error, unnoticed
from hfpad.modeling.probes.comparison import answer_in

_ROUNDING = 1e-4  # Both runs have the same shapes, so a causal model gives all but the same bits in any precision.


def looks_ahead(model: Any) -> bool:
    """Whether the logits at a token change with the tokens after it."""
    rows = torch.tensor([[[10, 11, 12, 13]], [[10, 11, 14, 15]]], device=input_device(model))
    with on_trial(model), unnoticed():
        first, second = (answer_in(model(input_ids=ids))[:, :-2] for ids in rows)
    return relative_error(first, second) > _ROUNDING
