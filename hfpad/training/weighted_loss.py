"""A model's own loss with a weight for each term: `sum(w * l) / sum(w)`, computed again from its logits."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F

from hfpad.errors import HfpadError
from hfpad.schema import IGNORE
from hfpad.training.span_logits import span_losses
from hfpad.training.terms import Inputs, Targets

_TOLERANCE = 0.03  # A model may take its loss in bfloat16.
_ADVICE = "Apply the weights in a compute_loss of your own, or train without them."


class UnusableWeights(HfpadError):
    """The loss cannot apply the weights that it was given."""


class WeightedLoss:
    """Weights the loss of one model, once it has seen that this is the plain mean of the usual terms."""

    def __init__(self, model: torch.nn.Module, targets: Targets) -> None:
        self.targets, self._model = targets, model
        self.calls = 0
        self._is_verified = False

    def __call__(self, loss: torch.Tensor, output: Any, batch: Inputs, smoothing: float) -> torch.Tensor:
        """The weighted loss, from the plain `loss` of this batch and the model's output."""
        self.calls += 1
        if (losses := span_losses(output, batch)) is not None:
            weights = batch[str(self.targets.column)].to(losses.device)
            return losses @ weights / weights.sum()
        logits, labels = output.get("logits") if isinstance(output, Mapping) else None, batch.get("labels")
        if logits is None or labels is None or "shift_labels" in batch:
            raise UnusableWeights(f"To weight this model's loss, hfpad needs its labels and its logits. {_ADVICE}")
        labels, weights = labels.to(logits.device), self.targets.weights(batch).to(logits.device)
        if labels.is_floating_point() or logits.shape[-1] == 1:
            losses, weights = self._by_value(logits, labels).flatten(), weights.flatten()
            plain, total = losses.mean(), losses @ weights
        else:
            plain, total, weights = self._by_class(logits, labels, weights, self.targets.shifts(batch), smoothing)
        weighted = total / weights.sum().clamp(min=torch.finfo(weights.dtype).tiny)
        if any(name.endswith("_loss") for name in output):  # such as a router's, which stays as it is
            return loss - plain + weighted
        self._verify(loss, plain)
        return weighted

    def _by_value(self, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """The terms of regression, or of multi-label classification."""
        self._check_fits(logits.numel() == labels.numel())
        kind = getattr(getattr(self._model, "config", None), "problem_type", None)
        is_regression = kind == "regression" or (kind is None and logits.shape[-1] == 1)
        function = F.mse_loss if is_regression else F.binary_cross_entropy_with_logits
        return function(logits.float().view(labels.shape), labels.float(), reduction="none")

    def _by_class(
        self, logits: torch.Tensor, labels: torch.Tensor, weights: torch.Tensor, shifts: bool, smoothing: float
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The plain mean of the cross-entropies, their weighted sum, and the weights."""
        if logits.ndim == 3 and labels.ndim == 2:  # A learned prompt's columns come first.
            sides = (logits.shape[1] - labels.shape[1] - shifts, int(shifts))
            labels, weights = F.pad(labels, sides, value=IGNORE), F.pad(weights, sides)
        self._check_fits(logits.shape[:-1].numel() == labels.numel())
        places = (labels.flatten() != IGNORE).nonzero()[:, 0]
        log_probs = logits.flatten(0, -2).index_select(0, places).float().log_softmax(-1)
        labels, weights = labels.flatten()[places], weights.flatten()[places]
        losses = F.nll_loss(log_probs, labels, reduction="none")
        plain, total = losses.mean(), losses @ weights
        if smoothing:  # As in `F.cross_entropy`, the smoothed part has each class's own weight.
            by_class = self.targets.class_weights
            by_class = log_probs.new_ones(log_probs.shape[1]) if by_class is None else by_class.to(logits.device)
            by_row = (weights / by_class[labels]).nan_to_num()
            plain = plain.lerp(-log_probs.mean(), smoothing)
            total = total.lerp(-(log_probs * by_class).mean(1) @ by_row, smoothing)
        return plain, total, weights

    def _verify(self, loss: torch.Tensor, plain: torch.Tensor) -> None:
        if not self._is_verified and plain.isfinite():
            self._check_fits(bool(abs(loss.detach() - plain.detach()) <= _TOLERANCE * (plain.detach().abs() + 0.01)))
            self._is_verified = True

    def _check_fits(self, fits: bool) -> None:
        if not fits:
            raise UnusableWeights(
                f"The loss of {type(self._model).__name__} is no plain mean of cross-entropies or squared errors, so "
                f"hfpad cannot weight its terms. {_ADVICE}"
            )
