"""The layers that sentence-transformers puts after a transformer, rebuilt from their settings and weights."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hfpad.errors import HfpadError, cite
from hfpad.inference.saved_modules import Module, unknown_error

# The library's names for what its modules read and write.
TOKENS, ALL_LAYERS, VECTOR, SCORES = "token_embeddings", "all_layer_embeddings", "sentence_embedding", "scores"

Function = Callable[[Tensor], Tensor]
_NAMES = ("module_input_name", "module_output_name")


@dataclass(frozen=True)
class Layer:
    """A function from one named feature to another.

    Attributes:
        is_optional: Whether it is passed over if there is no feature for it to read.
    """

    reads: str
    writes: str
    function: Function
    is_optional: bool = False

    @classmethod
    def of(cls, module: Module) -> Layer:
        config = module.config
        reads = config.get("module_input_name") or VECTOR
        writes = config.get("module_output_name") or reads
        match module.kind:
            case "Dense":
                module.check_keys(*_NAMES, "in_features", "out_features", "bias", "activation_function", "use_residual")
                return cls(reads, writes, _loaded(_Dense(config), module))
            case "Normalize":
                module.check_keys(*_NAMES)
                return cls(reads, writes, partial(nn.functional.normalize, dim=-1), is_optional=True)
            case "LayerNorm":
                module.check_keys("dimension")
                norm = nn.ModuleDict({"norm": nn.LayerNorm(config["dimension"])})
                return cls(VECTOR, VECTOR, _loaded(norm, module)["norm"])
            case "Dropout":
                return cls(VECTOR, VECTOR, nn.Identity(), is_optional=True)
            case "WeightedLayerPooling":
                module.check_keys("embedding_dimension", "word_embedding_dimension", "layer_start", "num_hidden_layers")
                mean = partial(_weighted_mean, module.weights()["layer_weights"], config.get("layer_start", 4))
                return cls(ALL_LAYERS, TOKENS, mean, is_optional=True)
        raise unknown_error(f"modules include {cite(module.kind)}")


def run_layers(layers: Sequence[Layer], features: dict[str, Tensor], result: str) -> Tensor:
    """The feature called `result`, after the layers."""
    for layer in layers:
        if layer.reads in features or not layer.is_optional:
            given = _feature(features, layer.reads)
            function = layer.function.to(given.device) if isinstance(layer.function, nn.Module) else layer.function
            try:
                features[layer.writes] = function(given)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                raise HfpadError(
                    f"The checkpoint's modules cannot take vectors of {given.shape[-1]} values ({cite(str(error))}). "
                    "Use its own model and pooling."
                ) from error
    return _feature(features, result)


def activation(name: Any) -> Function:
    """An activation of `torch.nn`, from its dotted name. No checkpoint's own code is imported."""
    if callable(name):
        return name
    found = getattr(nn, name.rpartition(".")[2], None) if name.startswith("torch.nn.") else None
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise unknown_error(f"activation is {cite(name)}")
    return found().eval()


class _Dense(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        sizes = config["in_features"], config["out_features"]
        linear = partial(nn.utils.skip_init, nn.Linear, *sizes)  # which draws none of the caller's random numbers
        self.linear = linear(bias=config.get("bias", True))
        self.activation_function = activation(config.get("activation_function", "torch.nn.Tanh"))
        self.residual = None
        if config.get("use_residual"):
            self.residual = nn.Identity() if sizes[0] == sizes[1] else linear(bias=False)

    def forward(self, values: Tensor) -> Tensor:
        output = self.activation_function(self.linear(values))
        return output if self.residual is None else output + self.residual(values)


def _loaded(layer: Any, module: Module) -> Any:
    layer.load_state_dict(module.weights())
    return layer.float().eval().requires_grad_(False)


def _weighted_mean(weights: Tensor, first: int, states: Tensor) -> Tensor:
    return torch.tensordot((weights / weights.sum()).to(states), states[first:], 1)


def _feature(features: dict[str, Tensor], name: str) -> Tensor:
    if name not in features:
        raise HfpadError(
            f"The checkpoint's modules make no {cite(name)} where it is needed. "
            "Use embed for an embedding model, rerank for a cross-encoder, and sentence-transformers for any other."
        )
    return features[name]
