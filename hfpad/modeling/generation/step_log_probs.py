"""The log-probabilities of the tokens that `model.generate` chooses, without keeping the logits of every step."""

from __future__ import annotations

from typing import Any

import torch
import transformers


class StepLogProbs(transformers.StoppingCriteria):
    """A criterion that stops nothing: only a criterion is shown the chosen tokens. `keep` is for the model's hook.

    It serves where each step is one pass, and a row stays in its place: not beams, an assistant or guidance.
    """

    def __init__(self) -> None:
        self.steps: list[torch.Tensor] = []

    def keep(self, module: torch.nn.Module, args: Any, output: Any) -> None:
        self._log_probs = output.logits[:, -1].float().log_softmax(-1)

    def __call__(self, input_ids: torch.Tensor, scores: Any, **kwargs: Any) -> torch.Tensor:
        chosen = input_ids[:, -1:].clamp(0, self._log_probs.shape[1] - 1)  # A finished row's filler may be any id.
        self.steps.append(self._log_probs.gather(1, chosen.to(self._log_probs.device)))
        return torch.zeros_like(input_ids[:, -1], dtype=torch.bool)
