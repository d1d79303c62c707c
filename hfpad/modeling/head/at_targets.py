"""Running a language model without the logits that nobody reads."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from hfpad.errors import HfpadError
from hfpad.modeling.compiling import passed_over, uncompiled
from hfpad.modeling.head.output_layer import Head
from hfpad.modeling.padding_free.mixers import BOUNDS
from hfpad.modeling.stand_in import StandIn

# Any other input may have a part in the loss that the probe has not seen.
_KNOWN_INPUTS = {"input_ids", "inputs_embeds", "attention_mask", "position_ids", "token_type_ids", "labels", *BOUNDS}
_KNOWN_INPUTS |= {"use_cache", "output_hidden_states", "output_router_logits"}
_CERTAIN = 1e4


@contextlib.contextmanager
def loss_only(model: Any, head: Head) -> Iterator[None]:
    """For a while, a call of the model with labels gives its own loss and no logits.

    The model's own `forward` still runs, inside whatever wraps it, such as PEFT, autocast or DDP:

    1. It is given two made-up labels in place of the batch's.
    2. Its output layer takes the cross-entropy at the real targets, and returns logits that predict the two perfectly.
    3. The model's loss is then only what it adds to the cross-entropy, such as a router's loss. The two are summed.
    """
    with _installed(_Layer(head)) as layer, _installed(_Model(model, layer)):
        yield


def head_input(model: Any, head: Head, inputs: Mapping[str, Any]) -> torch.Tensor:
    """The hidden states that the model, or a wrapper around it, gives its output layer."""
    with _installed(_Layer(head)) as layer:
        layer.is_skipped = True
        model(**inputs)
    return layer.take_result()


@contextlib.contextmanager
def _installed(stand_in: Any) -> Iterator[Any]:
    stand_in.install()
    try:
        yield stand_in
    finally:
        stand_in.remove()


class _Layer(StandIn):
    """Stands in for the output layer. While it `is_skipped`, its result is the loss for `labels`, or else its input."""

    def __init__(self, head: Head) -> None:
        super().__init__(head.layer)
        self.head = head
        self.is_skipped = False
        self.labels: torch.Tensor | None = None
        self._result: torch.Tensor | None = None

    @uncompiled
    def run(self, hidden: torch.Tensor) -> torch.Tensor:
        if not self.is_skipped:
            return self.original(hidden)
        self._result = hidden if self.labels is None else self.head.loss(hidden, self.labels)
        logits = torch.full((1, 2, self.head.shape[0]), -_CERTAIN, device=hidden.device)
        logits[..., 0] = _CERTAIN
        return logits

    def take_result(self) -> torch.Tensor:
        result, self._result, self.labels, self.is_skipped = self._result, None, None, False
        if result is None:
            raise HfpadError("The model did not call its output layer. In a Trainer, pass head_at_targets=False.")
        return result


class _Model(StandIn):
    def __init__(self, model: Any, layer: _Layer) -> None:
        super().__init__(model)
        self._layer = layer

    @passed_over
    def run(self, *args: Any, **kwargs: Any) -> Any:
        labels = None if args else self._begin(kwargs)
        if labels is None:
            return self.original(*args, **kwargs)
        return self._end(self.original(**{**kwargs, "labels": labels}))

    @uncompiled
    def _begin(self, inputs: Mapping[str, Any]) -> torch.Tensor | None:
        """The made-up labels, or None if this call must run as it is."""
        given = {name: value for name, value in inputs.items() if value is not None}
        labels, tokens = given.get("labels"), given.get("input_ids", given.get("inputs_embeds"))
        if labels is None or tokens is None or given.keys() - _KNOWN_INPUTS:
            return None
        if labels.shape != tokens.shape[:2] or labels.dtype != torch.int64:
            return None
        self._layer.labels, self._layer.is_skipped = labels, True
        return labels.new_zeros(1, 2)

    @uncompiled
    def _end(self, output: Any) -> Any:
        loss = output["loss"] + self._layer.take_result().to(output["loss"].device)
        return type(output)(**{**output, "loss": loss, "logits": None})
