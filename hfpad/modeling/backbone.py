"""A model's hidden states, without its head."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from hfpad.modeling.adapters import virtual_tokens
from hfpad.modeling.facts import unwrap


class _Reached(Exception):
    """Ends a forward pass at the backbone, and carries its output."""


def backbone_of(model: Any) -> Any:
    """The model without its head; of an encoder-decoder, the encoder."""
    inner = unwrap(model)
    return inner.get_encoder() if inner.config.is_encoder_decoder else inner.base_model


def run_backbone(model: Any, inputs: Mapping[str, torch.Tensor]) -> Any:
    """The backbone's output. A learned prompt is added by PEFT's wrapper, so that is entered, and left at the head."""
    backbone = backbone_of(model)
    if not virtual_tokens(model):
        return backbone(**inputs)

    def stop(module: Any, args: Any, output: Any) -> None:
        raise _Reached(output)

    if unwrap(model).config.is_encoder_decoder:
        inputs = {**inputs, "decoder_input_ids": inputs["input_ids"][:, :1]}
    # OPT's head reaches past its base model, to a decoder.
    modules = [backbone, *(module for name, module in backbone.named_children() if name == "decoder")]
    hooks = [module.register_forward_hook(stop) for module in modules]
    try:
        return model(**inputs)
    except _Reached as reached:
        return reached.args[0]
    finally:
        for hook in hooks:
            hook.remove()
