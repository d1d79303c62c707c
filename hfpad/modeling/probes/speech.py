"""Whether a mask hides padded frames from a speech model. Many normalize or convolve over time, and then none does."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from hfpad.batches.layout import BatchLayout, layout_of
from hfpad.errors import HfpadError
from hfpad.modeling.facts.input_names import takes
from hfpad.modeling.facts.structure import normalizes_over_time
from hfpad.modeling.probes.probe import BatchFails, ModelProbe, answer_in
from hfpad.schema import Column, Schema

_TARGETS = ("labels", "decoder_input_ids", "decoder_attention_mask")

Inputs = Mapping[str, Any]
Forward = Callable[..., Any]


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
        if normalizes_over_time(model) or not takes(forward, "attention_mask"):
            return False
        [alone] = self.split([[int(self.layout.lengths.argmin())]])
        doubled = {key: torch.cat([alone[key], 0 * alone[key]], 1) for key in (self.name, "attention_mask")}
        probe = ModelProbe(model)
        with probe.trial():
            reference = probe.compare([lambda: torch.atleast_1d(answer_in(forward(**alone))[0])])
            try:
                answer = probe.attempt(lambda: torch.atleast_1d(answer_in(forward(**alone | doubled))[0]), reference)
            except BatchFails:
                return False
            return reference.is_rounding(reference.difference(answer, tokens=len(reference.expected[0])))

    @cached_property
    def layout(self) -> BatchLayout:
        return layout_of({"attention_mask": self.is_real})

    def split(self, groups: Sequence[Sequence[int]]) -> list[dict[str, Any]]:
        """The inputs for each group of rows, with no more padding than it needs."""
        for key in self.inputs.keys() - {self.name, "attention_mask"}:  # It might run over the padded frames.
            if getattr(self.inputs[key], "ndim", 0) > (2 if key in _TARGETS else 1):
                raise HfpadError(f"These clips cannot be run apart with {key!r}. Use batches of one row.")
        schema = Schema({self.name: Column("input"), **dict.fromkeys(_TARGETS, Column("target", per="row"))})
        return self.layout.split(self.inputs, groups, schema=schema)


def first_output(output: Any) -> torch.Tensor | None:
    """The first tensor of an output that is not a loss: usually the logits."""
    parts = output.values() if isinstance(output, Mapping) else output if isinstance(output, tuple) else [output]
    return next((part for part in parts if torch.is_tensor(part) and part.ndim), None)
