"""From an attention mask to what plain PyTorch layers want.

Every function takes a mask of shape (rows, width) that is 1 or True at real tokens, padded on either side.
"""

from __future__ import annotations

from typing import Any

import torch

from hfpad.errors import HfpadError, cite

__all__ = ["additive_mask", "key_padding_mask", "last_token_pool", "mean_pool", "position_ids", "to_nested"]


def key_padding_mask(mask: Any) -> torch.Tensor:
    """True at the padding, as `nn.MultiheadAttention` and `nn.TransformerEncoder` want it."""
    return ~_real(mask)


def additive_mask(mask: Any, dtype: torch.dtype, *, causal: bool = False) -> torch.Tensor:
    """A mask to add to attention scores: 0 where a query may look, and very negative elsewhere.

    The shape is (rows, 1, 1, width), or (rows, 1, width, width) if causal. For `[0, 1, 1]`, causal:

        0 0 0    a query with nothing to look at may look anywhere, or its softmax would be NaN;
        - 0 -    it is padding, so its output is never used
        - 0 0
    """
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise HfpadError(f"An additive mask needs a floating-point dtype, not {cite(dtype)}.")
    allowed = _real(mask)[:, None, None, :]
    if causal:
        width = allowed.shape[-1]
        allowed = allowed & allowed.new_ones(width, width).tril()
    hidden = ~allowed & allowed.any(-1, keepdim=True)
    return torch.zeros_like(hidden, dtype=dtype).masked_fill(hidden, torch.finfo(dtype).min)


def position_ids(mask: Any) -> torch.Tensor:
    """Number the real tokens from 0, and the padding 0: `[0, 0, 1, 1, 1]` -> `[0, 0, 0, 1, 2]`."""
    real = _real(mask)
    return (real.cumsum(-1) - 1) * real


def mean_pool(hidden: Any, mask: Any) -> torch.Tensor:
    """The mean of each row's real tokens, even if the padding holds NaN. A row with none gives zeros."""
    hidden, real = _aligned(hidden, mask)
    real = real.reshape(*real.shape, *[1] * (hidden.ndim - 2))
    # Half precision overflows in a long sum.
    total = hidden.masked_fill(~real, 0).sum(1, dtype=torch.promote_types(hidden.dtype, torch.float32))
    mean = total / real.sum(1).clamp(min=1)
    return mean.to(hidden.dtype) if hidden.is_floating_point() else mean


def last_token_pool(hidden: Any, mask: Any) -> torch.Tensor:
    """Each row's last real token. A row with none gives zeros."""
    hidden, real = _aligned(hidden, mask)
    last = real & (real.cumsum(1) == real.sum(1, keepdim=True))
    pooled = hidden.new_zeros(len(hidden), *hidden.shape[2:])
    pooled[real.any(1)] = hidden[last]
    return pooled


def to_nested(padded: Any, mask: Any) -> torch.Tensor:
    """The real tokens as a jagged nested tensor. Gradients flow through it."""
    padded, real = _aligned(padded, mask)
    offsets = torch.nn.functional.pad(real.sum(1).cumsum(0), (1, 0))
    return torch.nested.nested_tensor_from_jagged(padded[real], offsets)


def _tensor(name: str, values: Any) -> torch.Tensor:
    try:
        return torch.as_tensor(values)
    except (RuntimeError, TypeError, ValueError) as error:
        raise HfpadError(f"{name} must be a tensor, an array or lists of one length, not {cite(values)}.") from error


def _real(mask: Any) -> torch.Tensor:
    mask = _tensor("A mask", mask)
    if mask.ndim != 2:
        raise HfpadError(f"A mask must have the shape (rows, width), not {tuple(mask.shape)}.")
    return mask != 0


def _aligned(values: Any, mask: Any) -> tuple[torch.Tensor, torch.Tensor]:
    values, real = _tensor("The values", values), _real(mask)
    if values.shape[:2] != real.shape:
        raise HfpadError(f"A mask of shape {tuple(real.shape)} does not fit values of shape {tuple(values.shape)}.")
    return values, real.to(values.device)
