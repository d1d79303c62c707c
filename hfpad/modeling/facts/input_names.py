"""The names that a model takes, whether or not it is from transformers."""

from __future__ import annotations

import inspect
from collections.abc import Callable

import torch

from hfpad.modeling.facts.model_facts import find_model
from hfpad.modeling.facts.structure import forward_parameters


def input_names(model: torch.nn.Module) -> frozenset[str]:
    """The parameters of its `forward`, and of that of the transformers model in it."""
    return frozenset(name for each in (model, find_model(model) or model) for name in forward_parameters(each))


def takes(forward: Callable[..., object], name: str) -> bool:
    """Whether a `forward` can be given this keyword."""
    parameters = inspect.signature(forward).parameters.values()
    return any(each.name == name or each.kind == each.VAR_KEYWORD for each in parameters)
