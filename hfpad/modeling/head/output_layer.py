"""A language model's output layer, applied to a few tokens at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch.utils.checkpoint import checkpoint

from hfpad import _compat
from hfpad.schema import IGNORE

CHUNK_LOGITS = 2**25
_WIDE_CHUNK_ROWS = 1024


@dataclass(frozen=True, eq=False)
class Step:
    """One thing that a model does to its logits after the output layer, such as `logits / 30` or `tanh(logits)`."""

    function: Callable[..., torch.Tensor]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [value for value in (*self.args, *self.kwargs.values()) if torch.is_tensor(value)]


@dataclass(frozen=True, eq=False)
class TargetPlaces:
    """A batch's targets: for each, the place of the token that predicts it among all cells, its id and its weight."""

    places: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor

    def states_in(self, hidden: torch.Tensor) -> torch.Tensor:
        """The hidden states that predict them, as `(targets, hidden size)`."""
        return hidden.flatten(0, -2).index_select(0, self.places.to(hidden.device))


@dataclass(frozen=True, eq=False)
class Head:
    """All that lies between a model's last hidden states and its loss. `read_head` finds it.

    Attributes:
        layer: The output layer.
        project: That layer's own `forward`.
        shape: Of its weight: the vocabulary's size and the hidden size.
        steps: The model's scaling, soft cap or bias.
        shift: 1 if a token predicts the next column's label, 0 if it predicts its own.
    """

    layer: torch.nn.Module
    project: Callable[[torch.Tensor], torch.Tensor]
    shape: tuple[int, int]
    steps: tuple[Step, ...]
    shift: int

    def is_of(self, model: transformers.PreTrainedModel) -> bool:
        """Whether the model still has this output layer, as it was."""
        layer = self.layer
        return model.get_output_embeddings() is layer and layer.forward == self.project and not is_hooked(layer)

    def targets(self, labels: torch.Tensor, weights: torch.Tensor | None = None) -> TargetPlaces:
        """Find the targets. That waits for the device, so do it before the forward pass, while nothing is queued.

        Args:
            weights: One for each label, for a weighted mean. A label of weight 0 costs nothing.
        """
        weights = torch.ones_like(labels, dtype=torch.float32) if weights is None else weights.to(labels.device)
        weights = F.pad(weights, (labels.shape[-1] - weights.shape[-1], 0))  # A learned prompt's columns come first.
        labels, weights = (F.pad(each[..., self.shift :], (0, self.shift)).flatten() for each in (labels, weights))
        places = ((labels != IGNORE) & (weights > 0)).nonzero()[:, 0]
        return TargetPlaces(places, labels[places], weights[places])

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """What the model would give for these hidden states, in float32 at least."""
        return self.finish(self.project(hidden[None])[0])

    def finish(self, raw: torch.Tensor) -> torch.Tensor:
        logits = raw.to(torch.promote_types(raw.dtype, torch.float32), copy=bool(self.steps))[None]
        for step in self.steps:
            logits = step.function(logits, *step.args, **step.kwargs)
        return logits[0]

    def chunks(self, rows: int) -> Iterator[slice]:
        """One or more slices of rows to project. Each reads the whole weight, so a wide model's are larger."""
        return chunks_of(rows, self.shape[0], least=min(self.shape[1], _WIDE_CHUNK_ROWS))

    def loss(self, hidden: torch.Tensor, found: TargetPlaces) -> torch.Tensor:
        """A batch's mean cross-entropy. As in the models, it is NaN without targets, and the gradient is then zero."""
        hidden, targets, weights = found.states_in(hidden), found.ids.to(hidden.device), found.weights.to(hidden.device)
        chunks, dtype = list(self.chunks(len(targets))), _dtype_of_products(hidden)
        parts = ((hidden[rows], targets[rows], weights[rows]) for rows in chunks)
        if len(chunks) == 1 or not torch.is_grad_enabled():
            total: Any = sum(self._summed_loss(*part) for part in parts)
        elif self._is_linear and dtype != torch.float16:  # whose gradients underflow until the loss is scaled
            apply: Any = _LinearLoss.apply
            total = apply(self, dtype, targets, weights, hidden, self.layer.weight, self.layer.bias)
        else:
            total = sum(checkpoint(self._summed_loss, *part, use_reentrant=False) for part in parts)
        return total / weights.sum().to(total.device) if len(targets) else total + torch.nan

    def _summed_loss(self, hidden: torch.Tensor, targets: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        logits = self.logits(hidden)
        return (F.cross_entropy(logits, targets.to(logits.device), reduction="none") * weights.to(logits.device)).sum()

    @property
    def _is_linear(self) -> bool:
        """Whether nothing is trained here but a plain weight and bias, and nothing has wrapped the layer."""
        is_plain = getattr(self.project, "__func__", None) is torch.nn.Linear.forward
        is_plain = is_plain and type(self.layer.weight) is torch.nn.Parameter  # A quantized one is a subclass.
        return is_plain and not any(tensor.requires_grad for step in self.steps for tensor in step.tensors)


def chunks_of(rows: int, words: int, *, least: int = 1) -> Iterator[slice]:
    """One or more slices of rows, each with few enough logits to hold in float32."""
    size = max(CHUNK_LOGITS // words, least)
    return (slice(start, start + size) for start in range(0, max(rows, 1), size))


def is_hooked(layer: torch.nn.Module) -> bool:
    """Whether other code sees a layer's calls: the user's, or that of tensor parallelism or FSDP."""
    return any(map(_compat.has_hooks, layer.modules()))


class _LinearLoss(torch.autograd.Function):
    """A linear head's summed cross-entropy. Each chunk's gradients are taken at once, so no logits are kept or redone.

    `F.linear_cross_entropy` is as fast, but has no soft cap, and needs torch 2.13.
    """

    @staticmethod
    def forward(ctx: Any, head: Head, dtype: torch.dtype, *inputs: Any) -> torch.Tensor:
        """The inputs are the targets, their weights, the hidden states, and the layer's weight and bias."""
        ctx.save_for_backward(*inputs)
        ctx.compute = partial(_linear_loss, head, dtype, ctx.needs_input_grad[4:])
        total, ctx.gradients = ctx.compute(*inputs)
        return total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, scale: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        """Scale the stored gradients in place, as they are too large to copy. A second call computes them again."""
        gradients, ctx.gradients = ctx.gradients or ctx.compute(*ctx.saved_tensors)[1], None
        return *[None] * 4, *(None if gradient is None else gradient.mul_(scale) for gradient in gradients)


def _linear_loss(
    head: Head,
    dtype: torch.dtype,
    needs_gradient: Sequence[bool],
    targets: torch.Tensor,
    weights: torch.Tensor,
    *inputs: Any,
) -> tuple[torch.Tensor, tuple[torch.Tensor | None, ...]]:
    """The summed cross-entropy, with products in `dtype`, and its gradient for each of the inputs that needs one."""
    wide, chunks = torch.promote_types(dtype, torch.float32), list(head.chunks(len(targets)))
    of_hidden, of_weight, of_bias = (
        torch.zeros_like(tensor, dtype=wide) if is_needed else None
        for tensor, is_needed in zip(inputs, needs_gradient, strict=True)
    )
    hidden, weight, bias = inputs[0].to(dtype), inputs[1].to(dtype), inputs[2]
    total, buffer = hidden.new_zeros((), dtype=wide), hidden.new_empty(chunks[0].stop, len(weight))
    for rows in chunks:
        raw = torch.mm(hidden[rows], weight.T, out=buffer[: len(targets[rows])])
        losses, of_raw = _loss_and_gradient(raw if bias is None else raw.add_(bias), targets[rows], head)
        each = weights[rows, None].to(wide)  # They scale the narrow matrices, and never the logits.
        total += (losses * each[:, 0]).sum()
        if of_hidden is not None:
            of_hidden[rows] = (of_raw @ weight) * each
        if of_weight is not None and dtype == wide:
            of_weight.addmm_(of_raw.T, hidden[rows] * each)
        elif of_weight is not None:
            of_weight += of_raw.T @ (hidden[rows] * each).to(dtype)
        if of_bias is not None:
            of_bias += (of_raw.T @ each.to(dtype))[:, 0]
    return total, (of_hidden, None if of_weight is None else of_weight.to(inputs[1].dtype), of_bias)


def _loss_and_gradient(raw: torch.Tensor, targets: torch.Tensor, head: Head) -> tuple[torch.Tensor, torch.Tensor]:
    """The cross-entropies of a layer's output, and the gradient of their sum, which may overwrite that output."""
    if head.steps or raw.dtype.itemsize < 4:
        with torch.enable_grad():
            losses = F.cross_entropy(head.finish(raw := raw.detach().requires_grad_()), targets, reduction="none")
            return losses.detach(), torch.autograd.grad(losses.sum(), raw)[0]
    losses = F.nll_loss(torch.log_softmax(raw, -1, out=raw), targets, reduction="none")
    return losses, raw.exp_().scatter_add_(1, targets[:, None], raw.new_full((len(raw), 1), -1))


def _dtype_of_products(hidden: torch.Tensor) -> torch.dtype:
    device = hidden.device.type
    is_autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_autocast else hidden.dtype
