"""Speech models on padded frames. Many normalize or convolve over time, so that no mask hides the padding.

Such a model runs once for each length in a batch, and its outputs are joined as if it had run once.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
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
        alone = self._rows(self.lengths.argmin()[None], forward)
        doubled = {key: torch.cat([alone[key], 0 * alone[key]], 1) for key in (self.name, "attention_mask")}
        probe = ModelProbe(model)
        with probe.trial():
            reference = probe.compare([lambda: torch.atleast_1d(answer_in(forward(**alone))[0])])
            try:
                answer = probe.attempt(lambda: torch.atleast_1d(answer_in(forward(**alone | doubled))[0]), reference)
            except BatchFails:
                return False
            return reference.is_rounding(reference.difference(answer, tokens=len(reference.expected[0])))

    def run_by_length(self, forward: Forward, share_of: Callable[[Inputs], float], fill: float) -> Any:
        """The output that the clips get without their padding, filled up on the right.

        Args:
            share_of: For some of the rows, what their loss is multiplied by in the batch's.
        """
        lengths = self.lengths
        groups = [(lengths == length).nonzero()[:, 0] for length in lengths.unique()]
        parts = [self._rows(rows, forward) for rows in groups]
        outputs = [forward(**part) for part in parts]
        return _joined(outputs, [*map(share_of, parts)], torch.cat(groups).argsort().tolist(), fill)

    def _rows(self, rows: torch.Tensor, forward: Forward) -> dict[str, Any]:
        """The inputs for some rows of one length, with no padding."""
        part = dict(self.inputs)
        for key, values in part.items():
            if key in (self.name, "attention_mask"):
                part[key] = values[rows][self.is_real[rows]].unflatten(0, (len(rows), -1))
            elif torch.is_tensor(values) and values.ndim:
                if values.ndim > (2 if key in _TARGETS else 1):
                    raise HfpadError(f"These clips cannot be run apart with {key!r}. Use batches of one row.")
                part[key] = values[rows]
        if not _takes_mask(forward):
            del part["attention_mask"]
        return part


def first_output(output: Any) -> torch.Tensor | None:
    """The first tensor of an output that is not a loss: usually the logits."""
    parts = output.values() if isinstance(output, Mapping) else output if isinstance(output, tuple) else [output]
    return next((part for part in parts if torch.is_tensor(part) and part.ndim), None)


def _takes_mask(forward: Forward) -> bool:
    parameters = inspect.signature(forward).parameters.values()
    return any(each.name == "attention_mask" or each.kind is each.VAR_KEYWORD for each in parameters)


def _joined(parts: Sequence[Any], shares: Sequence[float], order: Sequence[int], fill: float) -> Any:
    """Outputs as one: losses are added by their shares, and rows put in order. A cache becomes None."""
    first = parts[0]
    if isinstance(first, Mapping):
        return type(first)(**{key: _joined([part[key] for part in parts], shares, order, fill) for key in first})
    if isinstance(first, tuple):  # LayerDrop may leave some shorter.
        return tuple(_joined(each, shares, order, fill) for each in zip(*parts, strict=False))
    if not torch.is_tensor(first):
        return None
    if not first.ndim:  # A mean over no targets is NaN.
        return sum(loss * share if share else loss.nan_to_num() * 0 for loss, share in zip(parts, shares, strict=True))
    rows = [row for part in parts for row in part]
    joined = first.new_full((len(rows), *map(max, zip(*(row.shape for row in rows), strict=True))), fill)
    for place, number in enumerate(order):
        joined[place][tuple(map(slice, rows[number].shape))] = rows[number]
    return joined
