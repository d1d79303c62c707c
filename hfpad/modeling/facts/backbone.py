"""A model's hidden states, without its head."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import Any

import torch
import transformers

from hfpad.modeling.facts.model_facts import unwrap
from hfpad.modeling.facts.structure import virtual_tokens


class _Reached(Exception):
    """Ends a forward pass at the backbone, and carries its output."""


def backbone_of(model: torch.nn.Module) -> Any:
    """The model without its head; of an encoder-decoder, the encoder."""
    inner = unwrap(model)
    return inner.get_encoder() if inner.config.is_encoder_decoder else inner.base_model


def module_under_head(model: torch.nn.Module) -> Any:
    """The module that a head calls with the ids. OPT's head reaches past its base model, to a decoder."""
    base = unwrap(model).base_model
    decoder = getattr(base, "decoder", None)
    return decoder if isinstance(decoder, transformers.PreTrainedModel) else base


def inner_decoder(backbone: Any) -> Any | None:
    """The language model inside a backbone that also has towers for images or audio."""
    if not isinstance(backbone, transformers.PreTrainedModel) or backbone.config.get_text_config() is backbone.config:
        return None
    decoder = backbone.get_decoder()
    return decoder if isinstance(decoder, transformers.PreTrainedModel) and decoder is not backbone else None


def run_backbone(model: torch.nn.Module, inputs: Mapping[str, torch.Tensor]) -> Any:
    """The backbone's output. A learned prompt is added by PEFT's wrapper, so that is entered, and left at the head."""
    if not virtual_tokens(model):
        return backbone_of(model)(**inputs)

    owner = threading.get_ident()

    def stop(module: torch.nn.Module, args: Any, output: Any) -> None:
        if threading.get_ident() == owner:
            raise _Reached(output)

    if unwrap(model).config.is_encoder_decoder:
        last, inputs = backbone_of(model), {**inputs, "decoder_input_ids": inputs["input_ids"][:, :1]}
    else:
        last = module_under_head(model)
    try:
        with last.register_forward_hook(stop):
            return model(**inputs)
    except _Reached as reached:
        return reached.args[0]
