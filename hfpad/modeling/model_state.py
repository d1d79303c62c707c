"""What every probe shares: running a user's model without leaving a trace, and measuring how far two outputs differ."""

from __future__ import annotations

import contextlib
import math
import random
import warnings
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import torch
import transformers

from hfpad.modeling.facts.model_facts import unwrap

# Relative errors. A position that is wrong makes about 1; rounding in float32 makes about 1e-6.
TOLERANCE = 5e-3
TOLERANCE_IN_HALF_PRECISION = 0.1


class Switches:
    """The settings that a model changes by itself as it runs, as they are now.

    BigBird, for one, swaps its sparse attention for full attention at the first short input, and never swaps back.
    Dynamic NTK keeps the rotary frequencies of the longest input so far. Elsewhere only submodules and string
    attributes are kept: numbers and flags go with caches, which must stay in step with them.
    """

    def __init__(self, model: Any) -> None:
        self._kept: list[tuple[dict[str, Any], dict[str, Any]]] = []
        for module in model.modules():
            own = vars(module)
            if "dynamic" in str(own.get("rope_type")):
                self._kept += [(own, dict(own)), (module._buffers, dict(module._buffers))]
            elif strings := {name: value for name, value in own.items() if isinstance(value, str)}:
                self._kept.append((own, strings))
            if module._modules:
                self._kept.append((module._modules, dict(module._modules)))

    def restore(self) -> None:
        for holder, values in self._kept:
            holder.update(values)


@contextlib.contextmanager
def evaluating(model: Any) -> Iterator[Switches]:
    """Evaluation mode and no gradients. Afterwards each module has its own mode and its switches back."""
    modes, switches = {module: module.training for module in model.modules()}, Switches(model)
    # RWKV divides its weights in place when it first runs in evaluation mode.
    unscaled = [module for module in modes if getattr(module, "layers_are_rescaled", None) is False]
    try:
        with torch.no_grad():
            model.eval()
            yield switches
    finally:
        switches.restore()
        torch.clear_autocast_cache()  # Weights that were cast without gradients must not serve a training step.
        for module in unscaled:
            module.training = True
            module._rescale_layers()
        model.train(modes[model])  # Hub kernels follow this call, and not the flags.
        for module, mode in modes.items():
            module.training = mode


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
def on_trial(model: Any) -> Iterator[Switches]:
    """`evaluating`, with no trace left in the random state."""
    with random_state_kept(input_device(model)), evaluating(model) as switches:
        yield switches


@contextlib.contextmanager
def unnoticed() -> Iterator[None]:
    """Keep a probe's made-up inputs out of the user's logs, and out of `torch.compile`'s cache of graphs."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(max(verbosity, transformers.logging.ERROR))
    try:
        with warnings.catch_warnings(), torch.compiler.set_stance("force_eager"):
            warnings.simplefilter("ignore")
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def input_device(model: Any) -> torch.device:
    """Where a model's inputs go. Offloaded weights lie on the meta device; accelerate's hook says where they run."""
    device = next((weight.device for weight in model.parameters()), torch.device("cpu"))
    if device.type != "meta":
        return device
    hooks = (getattr(module, "_hf_hook", None) for module in model.modules())
    places = (getattr(part, "execution_device", None) for hook in hooks for part in getattr(hook, "hooks", [hook]))
    return next((torch.device(place) for place in places if place is not None), device)


def is_half_precision(model: Any) -> bool:
    """Whether it computes in 16 bits or fewer, by its weights or under autocast."""
    device = input_device(model).type
    is_autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return is_autocast or any(weight.dtype.itemsize < 4 for weight in model.parameters())


def state_of_model(model: Any) -> Hashable:
    """A value that changes when a model is moved, cast, given other settings or layers, or wrapped in hooks."""
    inner = unwrap(model)
    layers = tuple((id(module), id(vars(module).get("forward"))) for module in model.modules())
    settings = inner.config.to_json_string(use_diff=False), inner.config._attn_implementation
    return input_device(model), inner.dtype, is_half_precision(model), settings, layers


def tolerance_of(model: Any) -> float:
    """The largest `relative_error` that rounding explains, in the precision that the model runs in here."""
    return TOLERANCE_IN_HALF_PRECISION if is_half_precision(model) else TOLERANCE


def magnitude(values: torch.Tensor) -> float:
    """The root mean square."""
    return float(torch.linalg.vector_norm(values.detach().float())) / max(values.numel(), 1) ** 0.5


def relative_error(actual: torch.Tensor, expected: torch.Tensor, scale: float | None = None) -> float:
    """The magnitude of the difference over `scale`, by default that of `expected`; infinite where either holds NaN.

    >>> round(relative_error(torch.tensor([3.0, 5.0]), torch.tensor([3.0, 4.0])), 3)
    0.2
    """
    error = magnitude(actual.float() - expected.float()) / max(magnitude(expected) if scale is None else scale, 1e-30)
    return math.inf if math.isnan(error) else error
