"""Running a language model without the logits that nobody reads."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedModel

from hfpad.batches.layout import BOUNDARY_KEYS
from hfpad.errors import HfpadError
from hfpad.modeling.compiling import passed_over, uncompiled
from hfpad.modeling.head.output_layer import Head, TargetPlaces
from hfpad.modeling.stand_in import replaced_forward

# Any other input may have a part in the loss that the probe has not seen.
_KNOWN_INPUTS = {"input_ids", "inputs_embeds", "attention_mask", "position_ids", "token_type_ids", "labels"}
_KNOWN_INPUTS |= {"use_cache", "output_hidden_states", "output_router_logits", *BOUNDARY_KEYS}
_CERTAIN = 1e4


@contextlib.contextmanager
def loss_only(model: PreTrainedModel, head: Head, weights: torch.Tensor | None = None) -> Iterator[None]:
    """For a while, this thread's calls of the model with labels give its own loss and no logits.

    The model's own `forward` still runs, inside whatever wraps it, such as PEFT, autocast or DDP:

    1. It is given two made-up labels in place of the batch's.
    2. Its output layer takes the cross-entropy at the real targets, and returns logits that predict the two perfectly.
    3. The model's loss is then only what it adds to the cross-entropy, such as a router's loss. The two are summed.

    Args:
        weights: One for each label. The cross-entropy is then their weighted mean.
    """
    call = _Call(head, weights=weights)
    with replaced_forward(head.layer, call.run_layer), replaced_forward(model, call.run_model):
        yield


def head_input(model: torch.nn.Module, head: Head, inputs: Mapping[str, Any]) -> torch.Tensor:
    """The hidden states that the model, or a wrapper around it, gives its output layer."""
    call = _Call(head, skips_layer=True)
    with replaced_forward(head.layer, call.run_layer):
        model(**inputs)
    return call.take_result()


@dataclass(eq=False)
class _Call:
    """One thread's forward pass. If it `skips_layer`, its result is the loss at `targets`, or the layer's input."""

    head: Head
    skips_layer: bool = False
    targets: TargetPlaces | None = None
    weights: torch.Tensor | None = None
    result: torch.Tensor | None = None

    @uncompiled
    def run_layer(self, forward: Callable[..., torch.Tensor], hidden: torch.Tensor) -> torch.Tensor:
        if not self.skips_layer:
            return forward(hidden)
        self.result = hidden if self.targets is None else self.head.loss(hidden, self.targets)
        logits = torch.full((1, 2, self.head.shape[0]), -_CERTAIN, device=hidden.device)
        logits[..., 0] = _CERTAIN
        return logits

    @passed_over
    def run_model(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        labels = None if args else self._begin(kwargs)
        return forward(*args, **kwargs) if labels is None else self._end(forward(**{**kwargs, "labels": labels}))

    def take_result(self) -> torch.Tensor:
        result, self.result, self.targets, self.skips_layer = self.result, None, None, False
        if result is None:
            raise HfpadError("The model did not call its output layer. In a Trainer, pass head_at_targets=False.")
        return result

    @uncompiled
    def _begin(self, inputs: Mapping[str, Any]) -> torch.Tensor | None:
        """The made-up labels, or None if this call must run as it is."""
        given = {name: value for name, value in inputs.items() if value is not None}
        labels, tokens = given.get("labels"), given.get("input_ids", given.get("inputs_embeds"))
        if labels is None or tokens is None or given.keys() - _KNOWN_INPUTS:
            return None
        if labels.shape != tokens.shape[:2] or labels.dtype != torch.int64:
            return None
        self.targets, self.skips_layer = self.head.targets(labels, self.weights), True
        return labels.new_zeros(1, 2)

    @uncompiled
    def _end(self, output: Any) -> Any:
        loss = output["loss"] + self.take_result().to(output["loss"].device)
        return type(output)(**{**output, "loss": loss, "logits": None})
