"""Whether a model with a causal head is causal. BERT's family has such a head, and attends both ways by default."""

from __future__ import annotations

import torch

from hfpad.modeling.probes.comparison import FLOAT32_TOLERANCE
from hfpad.modeling.probes.probe import ModelProbe, answer_in


def looks_ahead(model: torch.nn.Module) -> bool:
    """Whether the logits at a token change with the tokens after it."""
    probe = ModelProbe(model)

    def logits(ending: torch.Tensor) -> torch.Tensor:
        return answer_in(probe.model(input_ids=torch.cat([start, ending])[None]))[0, :-2]

    start, first, second = probe.rows(2, 2, 2)
    with probe.trial():  # Both runs have the same shapes, so a causal model rounds them alike in any precision.
        return probe.compare([lambda: logits(first)]).difference(logits(second)) > FLOAT32_TOLERANCE
