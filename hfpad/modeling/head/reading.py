"""Finding what a language model does between its output layer and its loss, by watching it run."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from hfpad import limits
from hfpad._compat import tree_leaves
from hfpad.modeling.head.at_targets import loss_only
from hfpad.modeling.head.output_layer import Head, Step, is_hooked
from hfpad.modeling.model_state import fetches_weights
from hfpad.modeling.probes.probe import CouldNotTry, ModelProbe
from hfpad.modeling.stand_in import StandIn
from hfpad.modeling.threads import in_this_thread
from hfpad.schema import IGNORE

_CASTS = (torch.Tensor.float, torch.Tensor.to, torch.Tensor.type_as, torch.Tensor.contiguous)


class _Unsuitable(Exception):
    """Says why a model's head cannot be run at targets only."""


def read_head(model: PreTrainedModel, *, with_loss: bool = True) -> Head | str:
    """The head of a transformers model, or the reason why it cannot be run apart from the model.

    1. Run two short rows, and record each operation on the output layer's result.
    2. Those must form one chain that ends in a plain cross-entropy. Those that keep the shape become `Head.steps`.
    3. The `Head` must give the model's own logits and loss, in training and in evaluation.

    Args:
        with_loss: False if only its logits in evaluation will be used. That takes one forward pass in place of four.
    """
    if limits.probe_tokens <= 0:
        return "probes are turned off"
    probe = ModelProbe(model)
    try:
        with probe.trial():
            try:
                return _read(model, probe, with_loss)
            except _Unsuitable as reason:
                return str(reason)
    except CouldNotTry as failure:
        logging.getLogger("hfpad").warning("%s It computes logits for every token.", failure)
        return f"a trial failed: {failure}"


def _read(model: PreTrainedModel, probe: ModelProbe, with_loss: bool) -> Head:
    layer, inputs, head = _output_layer(model, with_loss), _trial_batch(model, probe), None

    def loss(head: Head, dtype: torch.dtype) -> torch.Tensor:
        with loss_only(model, head):
            return model(**inputs)["loss"].reshape(1).to(dtype)

    for is_training in (True, False) if with_loss else (False,):
        model.training = is_training  # of the top module alone, which puts the loss together
        trace = probe.run(partial(_Trace, model, layer, inputs))
        head = head or trace.head(model, layer, inputs["labels"])
        logits, targets = trace.cross_entropy()
        own_targets = head.targets(inputs["labels"])
        apart = probe.compare([partial(head.logits, own_targets.states_in(trace.hidden))])
        if own_targets.ids.tolist() != targets.tolist() or not apart.is_rounding(apart.difference(logits)):
            raise _Unsuitable("its logits at the targets come out differently")
        if with_loss:
            apart = probe.compare([partial(loss, head, trace.loss.dtype)])
            if not apart.is_rounding(apart.difference(trace.loss.reshape(1))):
                raise _Unsuitable("its loss comes out differently")
    assert head is not None
    return head


def _output_layer(model: PreTrainedModel, with_loss: bool) -> torch.nn.Module:
    layer = model.get_output_embeddings()
    if model.config.is_encoder_decoder or not isinstance(layer, torch.nn.Module) or StandIn.on(model):
        raise _Unsuitable("it is not a causal or masked language model with an output layer")
    # Each call of an offloaded layer fetches its weights, but a loss would need them for its backward pass too.
    is_offloaded = any(weight.is_meta for weight in layer.parameters())
    if is_hooked(layer) or (is_offloaded and (with_loss or not fetches_weights(layer))):
        raise _Unsuitable("its output layer has hooks, or is offloaded")
    return layer


def _trial_batch(model: PreTrainedModel, probe: ModelProbe) -> dict[str, torch.Tensor]:
    """Some labels are special tokens or lie on padding, since a model may leave such labels out."""
    config = model.config.get_text_config()
    ids, labels = torch.stack(probe.rows(10, 10, 10, 10)).split(2)
    special = [getattr(config, f"{role}_token_id", None) for role in ("pad", "bos", "eos")]
    special = [number for number in tree_leaves(special) if number is not None and 0 <= number < config.vocab_size][:6]
    labels[0, 1 : len(special) + 3] = torch.tensor([IGNORE, *special, IGNORE])
    mask = torch.ones_like(ids)
    mask[1, -2:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


@dataclass(frozen=True, eq=False)
class _Call:
    logits: torch.Tensor
    step: Step
    result: Any


class _Trace(TorchFunctionMode):
    """One forward pass, in which the logits are followed from the output layer on.

    Attributes:
        hidden: The output layer's input.
        loss: The model's.
    """

    def __init__(self, model: PreTrainedModel, layer: torch.nn.Module, inputs: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self._chain: list[_Call] = []  # the operations on the logits, apart from casts
        self._depths: dict[int, tuple[int, torch.Tensor]] = {}  # by id: how many of those a tensor has been through
        self._forks = False
        calls = []

        def begin(module: torch.nn.Module, args: tuple[Any, ...], output: torch.Tensor) -> None:
            calls.append((args[0], output))
            self._depths[id(output)] = 0, output

        with layer.register_forward_hook(in_this_thread(begin)), self:
            self.loss = model(**inputs)["loss"]
        if len(calls) != 1 or calls[0][0].shape[:-1] != inputs["labels"].shape:
            raise _Unsuitable("it does not call its output layer once, on all tokens")
        if self._forks:
            raise _Unsuitable("it reads its logits for more than the cross-entropy")
        self.hidden, self._raw = calls[0]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        read = [self._depths[id(value)][0] for value in tree_leaves((args, kwargs)) if id(value) in self._depths]
        if not read or not any(map(torch.is_tensor, tree_leaves(result))):
            return result
        is_first = bool(args) and id(args[0]) in self._depths
        if function in _CASTS:
            self._depths |= {id(result): (read[0], result)} if is_first else {}
        elif is_first and read == [len(self._chain)]:
            self._chain.append(_Call(args[0], Step(function, args[1:], kwargs or {}), result))
            self._depths |= {} if function is F.cross_entropy else {id(result): (len(self._chain), result)}
        else:
            self._forks = True
        return result

    def cross_entropy(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The logits and the labels that the model's cross-entropy took, at its targets."""
        if not self._chain or (call := self._chain[-1]).step.function is not F.cross_entropy:
            raise _Unsuitable("its loss is not torch's cross-entropy")
        (labels,), options = call.step.args, call.step.kwargs
        if options.get("weight") is not None or options.get("label_smoothing") or options.get("reduction") == "none":
            raise _Unsuitable("its cross-entropy is weighted or smoothed")
        is_target = labels != options.get("ignore_index", IGNORE)
        return call.logits.movedim(1, -1)[is_target], labels[is_target]

    def head(self, model: PreTrainedModel, layer: torch.nn.Module, labels: torch.Tensor) -> Head:
        shift = int(len(self.cross_entropy()[1]) < (labels != IGNORE).sum())
        steps = tuple(call.step for call in takewhile(lambda call: call.result.shape[:-1] == labels.shape, self._chain))
        kept = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
        if any(id(tensor) not in kept for step in steps for tensor in step.tensors):
            raise _Unsuitable("it combines its logits with another computed tensor")
        return Head(layer, layer.forward, (self._raw.shape[-1], self.hidden.shape[-1]), steps, shift)
