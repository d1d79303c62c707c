"""A decoder's inputs, for a loss that is computed outside the model, which is then never given the labels."""

from __future__ import annotations

from typing import Any

import torch

from hfpad.modeling.facts import find_model
from hfpad.schema import IGNORE


def decoder_inputs_for(model: Any, labels: torch.Tensor) -> torch.Tensor | None:
    """The labels shifted one step to the right, as the model would shift them. None if it needs no such inputs."""
    inner = find_model(model)
    if inner is None:
        return None
    if hasattr(inner, "prepare_decoder_input_ids_from_labels"):
        return inner.prepare_decoder_input_ids_from_labels(labels)
    start = getattr(inner.config, "decoder_start_token_id", None)
    if start is None or not (inner.config.is_encoder_decoder and inner.can_generate()):
        return None
    # M2M100 and Blenderbot shift only inside `forward`.
    shifted = torch.nn.functional.pad(labels[:, :-1], (1, 0), value=start)
    return shifted.masked_fill(shifted == IGNORE, inner.config.pad_token_id)
