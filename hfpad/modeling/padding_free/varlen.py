"""The FlashAttention kernel inside torch, which takes a whole flat row in one call, and needs no plan for its shape."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from hfpad import _compat
from hfpad.modeling.memory import is_out_of_memory
from hfpad.modeling.padding_free.segments import Segments

Window = tuple[int, int]
"""How many tokens to its left and to its right a token attends to. -1 is all of them."""

UNLIMITED: Window = (-1, -1)
_CAUSAL: Window = (-1, 0)
_DTYPES = (torch.float16, torch.bfloat16)
_LARGEST_HEAD, _LARGEST_HEAD_WITH_DROPOUT = 256, 192
# Stock SDPA ignores the options that it does not name, such as `output_router_logits`. A soft cap it may refuse.
_NAMED = {*inspect.signature(sdpa_attention_forward).parameters, "softcap"}
_BEYOND_KERNEL = _NAMED - {"dropout", "scaling", "is_causal"}


def has_kernel(device: torch.device) -> bool:
    """Whether the kernel can run on a device, in half precision, and the user has not turned it off."""
    return _is_built_for(device) and torch.backends.cuda.flash_sdp_enabled()


@cache
def _is_built_for(device: torch.device) -> bool:
    is_built = device.type == "cuda" and torch.backends.cuda.is_flash_attention_available()
    return is_built and torch.cuda.get_device_capability(device) >= (8, 0)


def _kernel_dtype(value: torch.Tensor) -> torch.dtype | None:
    """The precision in which the kernel would run here, or None if it cannot."""
    if not has_kernel(device := value.device):
        return None
    dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else value.dtype
    return dtype if dtype in _DTYPES else None


def can_replace(attend: Callable[..., Any], states: Sequence[torch.Tensor], options: Mapping[str, Any]) -> bool:
    """Whether the kernel does what `attend` would with these queries, keys, values and options, masks apart."""
    size, largest = states[0].shape[-1], _LARGEST_HEAD_WITH_DROPOUT if options.get("dropout") else _LARGEST_HEAD
    fits = size % 8 == 0 and size <= largest and states[2].shape[-1] == size
    asks_more = any(options.get(name) is not None for name in _BEYOND_KERNEL)
    return attend is sdpa_attention_forward and fits and not asks_more and _kernel_dtype(states[2]) is not None


@cache
@torch.no_grad()
def slides_rightly(device: torch.device) -> bool:
    """Whether the kernel keeps to a window here. A model's own window is too wide for the probe's rows to show that.

    With equal scores, a token's output is the mean of the values that it sees. Each value marks its own column.
    """
    values = torch.eye(8, dtype=torch.float16, device=device)[:, None]
    keys, columns = torch.zeros_like(values), torch.arange(8, device=device)
    query_bounds, key_bounds = (torch.tensor([0, size], dtype=torch.int32, device=device) for size in (5, 8))
    distances = columns[3:, None] - columns

    def keeps_to(left: int, right: int) -> bool:
        means = _compat.varlen_attention(keys[3:], keys, values, query_bounds, key_bounds, 5, 8, window=(left, right))
        return torch.equal(means[:, 0] > 0, (-right <= distances) & (distances <= left))

    try:
        return keeps_to(2, 0) and keeps_to(2, 2)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        return False


def attend_fused(
    module: torch.nn.Module,
    states: Sequence[torch.Tensor],
    segments: Segments,
    window: Window,
    options: Mapping[str, Any],
) -> torch.Tensor:
    """Attention over a flat row's queries, keys and values, each as `(tokens, heads, size)`."""
    if window == UNLIMITED:  # Without a mask, stock code asks the layer.
        is_causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
        window = _CAUSAL if is_causal else UNLIMITED
    dtype, device = _kernel_dtype(states[2]), states[0].device
    query, key, value = (state.to(dtype).contiguous() for state in states)
    bounds = key_bounds = segments.bounds.to(device)
    if segments.shares:  # The kernel lines a sequence's queries up with its last keys.
        sources, key_bounds = (each.to(device) for each in segments.all_keys)
        key, value = key.index_select(0, sources), value.index_select(0, sources)
    return _compat.varlen_attention(
        *(query, key, value, bounds, key_bounds, *segments.longest),
        window=window,
        scale=options.get("scaling"),
        dropout=options.get("dropout") or 0.0,
    )
