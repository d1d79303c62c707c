"""Telling a model about the pad token."""

from __future__ import annotations

from typing import Any

import torch

from hfpad.ledger import warn
from hfpad.modeling.facts import unwrap


def set_pad_token(model: Any, pad_id: int) -> None:
    """Write the pad id into a model's configs, and give it an embedding row if it has none."""
    model = unwrap(model)
    generation = getattr(model, "generation_config", None)
    for config in (model.config, model.config.get_text_config(), generation):
        if config is not None:
            config.pad_token_id = pad_id
    if pad_id < model.get_input_embeddings().num_embeddings:
        return

    model.resize_token_embeddings(pad_id + 1)
    embedding = model.get_input_embeddings().weight
    with torch.no_grad():
        embedding[pad_id] = 0
    if generation is not None:
        generation.suppress_tokens = [*(generation.suppress_tokens or ()), pad_id]
    if getattr(model.get_output_embeddings(), "weight", None) is embedding:
        warn(
            f"{type(model).__name__} shares its embedding with its output layer, so the new pad token gets a logit "
            "of 0, which can outweigh every real token. generate() now suppresses it, but the loss counts it until "
            "the model is trained. PadToken('eos') leaves the model as it was."
        )
