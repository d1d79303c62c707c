"""Running a user's model without leaving a trace, while other threads may be running it too."""

from __future__ import annotations

import contextlib
import logging
import random
import threading
import warnings
from collections.abc import Hashable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from hfpad import _compat
from hfpad.modeling.cudnn import without_cudnn
from hfpad.modeling.facts.model_facts import unwrap
from hfpad.modeling.sharding import reshard
from hfpad.modeling.stand_in import lasting_forward
from hfpad.modeling.threads import books, lent, turn

if TYPE_CHECKING:
    from transformers import PreTrainedModel

ATTENTION_PREFIX = "hfpad_"
"""Before the name of an attention implementation that hfpad has wrapped."""

_evaluations: list[set[torch.nn.Module]] = []  # The modules of each `evaluating` in progress.
_own_modes: dict[torch.nn.Module, tuple[bool, bool]] = {}  # Of those modules: was it training, and was it unscaled?


class Switches:
    """A snapshot of the settings that a model changes by itself as it runs.

    BigBird, for one, swaps its sparse attention for full attention at the first short input, and never swaps back.
    Dynamic NTK keeps the rotary frequencies of the longest input so far. Elsewhere only submodules and string
    attributes are kept: numbers and flags go with caches, which must stay in step with them.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self._model, self._is_stateful = model, False
        self._kept: list[tuple[dict[str, Any], dict[str, Any]]] = []
        with turn(model):
            for module in model.modules():
                own = dict(vars(module))
                if "dynamic" in str(own.get("rope_type")):
                    own = {name: value for name, value in own.items() if isinstance(value, int | float | torch.Tensor)}
                    self._kept += [(vars(module), own), (buffers := _compat.buffers(module), dict(buffers))]
                elif strings := {name: value for name, value in own.items() if isinstance(value, str)}:
                    self._kept.append((vars(module), strings))
                if children := _compat.submodules(module):
                    self._kept.append((children, dict(children)))
                self._is_stateful |= _is_stateful(module)

    def restore(self) -> None:
        for holder, values in self._kept:
            holder.update(values)

    @contextlib.contextmanager
    def running(self, *, alone: bool = False) -> Iterator[None]:
        """A turn to run the model, which then gets its switches back. A model that keeps state runs alone."""
        with turn(self._model, alone=alone or self._is_stateful):
            try:
                yield
            finally:
                self.restore()


def _is_stateful(module: torch.nn.Module) -> bool:
    """Whether it writes to itself as it runs, as BigBird, RWKV, RecurrentGemma, M-RoPE and offloaded layers do."""
    keeps_state = vars(module).keys() & {"layers_are_rescaled", "recurrent_states", "rope_deltas"}
    switches_attention = hasattr(type(module), "set_attention_type")
    return bool(keeps_state) or fetches_weights(module) or rescales(module) or switches_attention


def fetches_weights(module: torch.nn.Module) -> bool:
    """Whether accelerate has offloaded its weights, and brings them to the device for each of its calls."""
    return any(getattr(hook, "offload", False) for hook in _compat.accelerate_hooks(module))


def rescales(module: torch.nn.Module) -> bool:
    """Whether it is a rotary embedding whose frequencies depend on the longest position: LongRoPE or dynamic NTK."""
    kind = str(vars(module).get("rope_type"))  # a name, or a name for each type of layer
    return "dynamic" in kind or "longrope" in kind


@contextlib.contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[Switches]:
    """Evaluation mode and no gradients. A module gets its own mode back when the last call that uses it ends."""
    modules, switches = set(model.modules()), Switches(model)
    with turn(model), books:
        new = modules - _own_modes.keys()
        _own_modes.update({each: (each.training, vars(each).get("layers_are_rescaled") is False) for each in new})
        _evaluations.append(modules)
    try:
        with torch.no_grad(), without_cudnn():  # Hardly a shape comes twice in inference, or in a trial.
            with turn(model), books:
                if any(each.training for each in modules):
                    model.eval()
            yield switches
    finally:
        torch.clear_autocast_cache()  # Weights that were cast without gradients must not serve a training step.
        with switches.running(), books:
            _evaluations.remove(modules)
            _hand_back(model, {each: _own_modes.pop(each) for each in modules.difference(*_evaluations)})


def _hand_back(model: torch.nn.Module, modes: dict[Any, tuple[bool, bool]]) -> None:
    if model in modes and modes[model][0] and _own_modes.keys().isdisjoint(model.modules()):
        model.train()  # Hub kernels follow this call, and not the flags.
    for module, (was_training, was_unscaled) in modes.items():
        if was_unscaled:
            _compat.undo_rescaling(module)
        if module.training != was_training:
            module.training = was_training


@contextlib.contextmanager
def random_state_kept(device: torch.device) -> Iterator[None]:
    """Leave no trace in the random state of torch, NumPy or Python."""
    numpy_state, python_state = np.random.get_state(), random.getstate()
    devices = [] if device.type in ("cpu", "meta") else [device]
    try:
        with torch.random.fork_rng(devices, device_type=device.type if devices else "cpu"):
            yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)


@contextlib.contextmanager
def on_trial(model: torch.nn.Module) -> Iterator[Switches]:
    """`evaluating`, with no trace left in the random state. hfpad's other calls wait, so a trial may change the model.

    A user's own thread does not wait: wrap a trial's hooks in `threads.in_this_thread`.
    """
    with turn(model, alone=True), random_state_kept(input_device(model)), evaluating(model) as switches:
        try:
            yield switches
        finally:
            model.eval()  # for the calls that are waiting
            reshard(model)


@contextlib.contextmanager
def unnoticed() -> Iterator[None]:
    """Hide this thread's warnings and transformers' logs, and keep made-up inputs out of `torch.compile`'s cache.

    `warnings.catch_warnings` and the logging level would act on every thread, so both filters ask who is calling.
    """
    owner, filters = threading.get_ident(), warnings.filters

    class AnyWarningHere(type):
        def __subclasscheck__(cls, category: type) -> bool:
            return threading.get_ident() == owner

    def is_shown(record: logging.LogRecord) -> bool:
        return threading.get_ident() != owner or record.levelno >= logging.ERROR or "transformers" not in record.name

    with contextlib.ExitStack() as undo:
        category: Any = AnyWarningHere("Unnoticed", (Warning,), {})
        warnings.simplefilter("ignore", category)
        undo.callback(lambda: _drop_filter(category, filters, warnings.filters))
        for handler in (*logging.getLogger("transformers").handlers, *logging.root.handlers):
            handler.addFilter(is_shown)
            undo.callback(handler.removeFilter, is_shown)
        undo.enter_context(lent("stance", _eager()))
        yield


def _drop_filter(category: type, *lists: Any) -> None:
    """From the list that it was put in, and from any copy that another thread's `catch_warnings` has made."""
    for filters in lists:
        with contextlib.suppress(ValueError):
            filters.remove(("ignore", None, category, None, 0))


@contextlib.contextmanager
def _eager() -> Iterator[None]:
    with torch.compiler.set_stance("force_eager"):  # It takes effect when it is made, not when it is entered.
        yield


def input_device(model: torch.nn.Module) -> torch.device:
    """Where a model's inputs go. Offloaded weights lie on the meta device; accelerate's hook says where they run."""
    device = next((weight.device for weight in model.parameters()), torch.device("cpu"))
    if device.type != "meta":
        return device
    places = (
        getattr(hook, "execution_device", None)
        for module in model.modules()
        for hook in _compat.accelerate_hooks(module)
    )
    return next((torch.device(place) for place in places if place is not None), device)


def on_device_of(model: torch.nn.Module, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Inputs on a model's device, with those that are floats, such as pixels, in its precision."""
    device, dtype = input_device(model), unwrap(model).dtype
    return {
        name: value.to(device, dtype if value.is_floating_point() else None) if torch.is_tensor(value) else value
        for name, value in inputs.items()
    }


def is_half_precision(model: torch.nn.Module) -> bool:
    """Whether it computes in 16 bits or fewer, by its weights or under autocast."""
    device = input_device(model).type
    is_autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return is_autocast or any(weight.dtype.itemsize < 4 for weight in model.parameters())


def own_attention(model: PreTrainedModel) -> str:
    """The name of a model's attention implementation, whether or not hfpad has wrapped that."""
    return (_compat.attention_of(model.config) or "eager").removeprefix(ATTENTION_PREFIX)


def state_of_model(model: torch.nn.Module) -> Hashable:
    """A value that changes when a model is moved, cast or given other settings or layers; but not by a call's loans."""
    inner = unwrap(model)
    with turn(model), books:
        layers = tuple((id(each), id(lasting_forward(each)), id(type(each).forward)) for each in model.modules())
        attention = own_attention(inner)
        settings = repr({**inner.config.to_dict(), "pad_token_id": None})
    return input_device(model), inner.dtype, is_half_precision(model), attention, settings, layers
