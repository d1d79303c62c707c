"""Telling a model about the pad token."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from hfpad.errors import HfpadError, warn
from hfpad.modeling.facts import unwrap


@contextlib.contextmanager
def with_pad_token(model: Any, pad_id: int) -> Iterator[None]:
    """Run a model for inference, and hand it back as it was. A decoder's classifier finds rows' ends by the pad id."""
    inner = unwrap(model)
    if pad_id >= inner.get_input_embeddings().num_embeddings:
        raise HfpadError(f"The model has no embedding for the pad id {pad_id}. Call tok.configure(model) first.")
    config = inner.config.get_text_config()
    own_pad_id = getattr(config, "pad_token_id", None)
    training = [module for module in model.modules() if module.training]
    config.pad_token_id = pad_id
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        config.pad_token_id = own_pad_id
        for module in training:
            module.training = True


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
