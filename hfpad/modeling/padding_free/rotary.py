"""Rotary embeddings whose frequencies depend on the longest position that they are given: LongRoPE and dynamic NTK."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from hfpad.modeling.compiling import passed_over, uncompiled
from hfpad.modeling.padding_free.segments import running
from hfpad.modeling.stand_in import StandIn


def find_rescaling_rotaries(backbone: torch.nn.Module) -> list[torch.nn.Module]:
    """`rope_type` is a name, or a name for each type of layer."""
    kinds = ((module, str(vars(module).get("rope_type"))) for module in backbone.modules())
    return [module for module, kind in kinds if "dynamic" in kind or "longrope" in kind]


class FlatRotary(StandIn):
    """Stands in for such an embedding's `forward`, so that one long sequence does not rescale its neighbours."""

    @passed_over
    def run(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(self.by_name(args, kwargs))

    @uncompiled
    def _run(self, given: dict[str, Any]) -> Any:
        segments = running.get()
        if segments is None or not segments.rescales:
            return self.original(**given)
        lengths = segments.tree.lengths
        positions = given["position_ids"].split(lengths.tolist(), -1)
        # Dynamic NTK keeps the frequencies of its longest input, until a short one comes.
        self.original(**{**given, "position_ids": torch.zeros_like(positions[0])})
        parts = {row: self.original(**{**given, "position_ids": positions[row]}) for row in np.argsort(lengths)}
        outputs = [parts[row] for row in sorted(parts)]
        if torch.is_tensor(outputs[0]):  # complex numbers, in place of cosines and sines
            return torch.cat(outputs, 1)
        return tuple(torch.cat(part, 1) for part in zip(*outputs, strict=True))
