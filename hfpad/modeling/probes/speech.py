"""Whether a mask hides padded frames from a speech model. Many normalize or convolve over time, and then none does."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from hfpad.errors import HfpadError
from hfpad.modeling.probes.probe import BatchFails, ModelProbe, answer_in

SPEECH_INPUTS = ("input_values", "input_features")
PADDED_FRAMES = "This model's answers change when its frames are padded."
_TARGETS = ("labels", "decoder_input_ids", "decoder_attention_mask")

Inputs = Mapping[str, Any]
Forward = Callable[..., Any]


def normalizes_over_time(model: torch.nn.Module) -> bool:
    """Whether it is, or holds, a speech model with a group norm, which takes its statistics over all frames."""
    speech = (part for part in model.modules() if getattr(part, "main_input_name", None) in SPEECH_INPUTS)
    return any(isinstance(layer, torch.nn.GroupNorm) for part in speech for layer in part.modules())


@dataclass(frozen=True, eq=False)
class PaddedClips:
    """A model's inputs, of which `name` holds frames that are padded along the second axis."""

    inputs: Inputs
    name: str
    is_real: torch.Tensor

    @classmethod
    def find(cls, inputs: Inputs, name: str) -> PaddedClips | None:
        frames, mask = inputs.get(name), inputs.get("attention_mask")
        if frames is None or mask is None or mask.shape != frames.shape[:2] or mask.all():
            return None
        return cls(inputs, name, mask != 0)

    @property
    def lengths(self) -> torch.Tensor:
        return self.is_real.sum(1)

    def is_padding_hidden(self, model: torch.nn.Module, forward: Forward) -> bool:
        """Whether the shortest clip gets the same output alone and padded on the right to twice its length."""
        if normalizes_over_time(model) or not _takes_mask(forward):
            return False
        alone = self._shortest()
        doubled = {key: torch.cat([alone[key], 0 * alone[key]], 1) for key in (self.name, "attention_mask")}
        probe = ModelProbe(model)
        with probe.trial():
            reference = probe.compare([lambda: torch.atleast_1d(answer_in(forward(**alone))[0])])
            try:
                answer = probe.attempt(lambda: torch.atleast_1d(answer_in(forward(**alone | doubled))[0]), reference)
            except BatchFails:
                return False
            return reference.is_rounding(reference.difference(answer, tokens=len(reference.expected[0])))

    def _shortest(self) -> dict[str, Any]:
        """The inputs for the shortest clip, with no padding."""
        alone, row = dict(self.inputs), int(self.lengths.argmin())
        for key, values in alone.items():
            if key in (self.name, "attention_mask"):
                alone[key] = values[row][self.is_real[row]][None]
            elif torch.is_tensor(values) and values.ndim:
                if values.ndim > (2 if key in _TARGETS else 1):
                    raise HfpadError(f"These clips cannot be run apart with {key!r}. Use batches of one row.")
                alone[key] = values[row][None]
        return alone


def first_output(output: Any) -> torch.Tensor | None:
    """The first tensor of an output that is not a loss: usually the logits."""
    parts = output.values() if isinstance(output, Mapping) else output if isinstance(output, tuple) else [output]
    return next((part for part in parts if torch.is_tensor(part) and part.ndim), None)


def _takes_mask(forward: Forward) -> bool:
    parameters = inspect.signature(forward).parameters.values()
    return any(each.name == "attention_mask" or each.kind is each.VAR_KEYWORD for each in parameters)
