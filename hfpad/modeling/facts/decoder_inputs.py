"""A decoder's inputs, which are its labels shifted behind the start token."""

from __future__ import annotations

import torch

from hfpad.modeling.facts.model_facts import find_model
from hfpad.schema import IGNORE


def without_start_token(labels: torch.Tensor, start: int) -> torch.Tensor:
    """Labels less a leading start token, which the shift would double. One that stands alone is the end token too.

    >>> without_start_token(torch.tensor([[1, 5, 2], [6, 2, -100]]), start=1).tolist()
    [[5, 2], [6, 2]]
    """
    if labels.shape[1] < 2 or not (begins := (labels[:, 0] == start) & (labels[:, 1] != IGNORE)).any():
        return labels
    moved = torch.where(begins[:, None], torch.nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORE), labels)
    return moved[:, :-1] if (moved[:, -1] == IGNORE).all() else moved


def decoder_inputs_for(model: torch.nn.Module, labels: torch.Tensor) -> torch.Tensor | None:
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
