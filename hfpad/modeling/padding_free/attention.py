"""Attention over sequences that lie end to end in one row.

Each sequence goes through the model's own attention function under the model's own mask, as it would alone. That is
why sliding windows, soft caps and attention sinks need no code here. No mask over the whole row is ever made.
A sequence that borrows a prefix attends as if that were in a cache: its own queries, over all its keys and values.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import torch
import transformers

from hfpad._compat import varlen_kernel
from hfpad.arrays.ragged import Array, real_cells
from hfpad.errors import HfpadError
from hfpad.modeling.compiling import passed_over, uncompiled
from hfpad.modeling.model_state import ATTENTION_PREFIX
from hfpad.modeling.padding_free.segments import Segments, running

BASES = ("sdpa", "eager")

_WHOLE_ROW = ("position_ids", "cache_position")  # which models pass along, and only FlashAttention reads
_KNOWN_TO_KERNEL = ("scaling", "is_causal", "sliding_window", "use_cache", "deterministic", "num_items_in_batch")


class SegmentMasks:
    """What layers get in place of a mask. It travels with their arguments, so gradient checkpointing finds it again."""

    def __init__(self, segments: Segments, make: Callable[..., Any], request: Mapping[str, Any]) -> None:
        self.segments = segments
        self._make = make
        self._request = request
        if segments.shares and request["mask_function"](*torch.tensor([0, 0, 0, 1])):
            raise HfpadError("Prefixes cannot be shared where a token attends to those after it.")

    @cached_property
    def by_group(self) -> list[Any]:
        tree = self.segments.tree
        return [self._for(tree.lengths[group], tree.shared[group]) for group in self.segments.groups]

    @cached_property
    def are_plain(self) -> bool:
        """Whether even the longest sequence needs no mask but, in a decoder, the causal one."""
        return self._for(self.segments.tree.lengths.max(keepdims=True), np.zeros(1, int)) is None

    def _for(self, lengths: Array, shared: Array) -> Any:
        width, device, allows = int(lengths[0]), self.segments.device, self._request["mask_function"]
        padding = None if lengths.min() == width else torch.from_numpy(real_cells(lengths, width)).to(device)
        request = {**self._request, "batch_size": len(lengths), "kv_length": width, "attention_mask": padding}
        request["q_length"] = width - int(shared[0])
        if not shared[0]:  # The model made its rule for a batch of one row.
            return self._make(**{**request, "mask_function": lambda row, *rest: allows(row * 0, *rest)})
        firsts, lasts = (torch.from_numpy(each).to(request.get("device", device)) for each in (shared, lengths - 1))

        def allows_after_prefix(row: Any, head: Any, query: Any, key: Any) -> Any:
            return allows(row * 0, head, torch.minimum(firsts[row] + query, lasts[row]), key)

        return self._make(**{**request, "mask_function": allows_after_prefix, "allow_is_causal_skip": False})


@uncompiled
def _mask(base: str, **request: Any) -> Any:
    make, segments = transformers.AttentionMaskInterface()[base], running.get()
    return make(**request) if segments is None else SegmentMasks(segments, make, request)


@passed_over
def _attention(
    base: str,
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    *args: Any,
    **options: Any,
) -> tuple[torch.Tensor, Any]:
    kind: type = module.__class__
    attend = _eager_of(kind) if base == "eager" else transformers.AttentionInterface()[base]
    if not isinstance(attention_mask, SegmentMasks):
        return attend(module, query, key, value, attention_mask, *args, **options)
    return _attend_apart(attend, base, module, (query, key, value), attention_mask, args, options), None


@uncompiled  # Its shapes and its number of calls change with every batch.
def _attend_apart(
    attend: Callable[..., Any],
    base: str,
    module: torch.nn.Module,
    inputs: Sequence[torch.Tensor],
    masks: SegmentMasks,
    args: Sequence[Any],
    options: Mapping[str, Any],
) -> torch.Tensor:
    segments = masks.segments
    options = {name: option for name, option in options.items() if name not in _WHOLE_ROW}
    states = [state[0].transpose(0, 1) for state in inputs]  # (tokens, heads, size)
    if base == "sdpa" and segments.may_fuse and not args and _kernel_applies(states, options) and masks.are_plain:
        return _fused(module, states, segments, options)[None]

    queries, keys, outputs = segments.queries, segments.keys, []
    for mask, *parts in zip(masks.by_group, queries.split(states[0]), *map(keys.split, states[1:]), strict=True):
        mask = None if mask is None else mask.to(states[0].device)
        outputs.append(attend(module, *(part.transpose(1, 2) for part in parts), mask, *args, **options)[0])
    return queries.join(outputs)[None]


@cache
def _eager_of(kind: type) -> Callable[..., Any]:
    """The eager attention of a layer's class. It is not in the registry: each model's file has its own."""
    files = (sys.modules[base.__module__] for base in kind.__mro__)
    return next(file.eager_attention_forward for file in files if hasattr(file, "eager_attention_forward"))


def _kernel_dtype(value: torch.Tensor) -> torch.dtype | None:
    """The precision in which the kernel would run here, or None if it cannot."""
    if not value.is_cuda or torch.cuda.get_device_capability(value.device) < (8, 0):
        return None
    dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else value.dtype
    return dtype if dtype in (torch.float16, torch.bfloat16) else None


def has_kernel(device: torch.device) -> bool:
    """Whether torch's variable-length kernel can run on a device, in half precision."""
    return _kernel_dtype(torch.empty(0, dtype=torch.float16, device=device)) is not None and varlen_kernel() is not None


def _kernel_applies(states: list[torch.Tensor], options: Mapping[str, Any]) -> bool:
    size = states[0].shape[-1]
    if (
        _kernel_dtype(states[2]) is None
        or varlen_kernel() is None
        or size % 8
        or size > 256
        or states[2].shape[-1] != size
    ):
        return False
    asked = (option for name, option in options.items() if name not in _KNOWN_TO_KERNEL)
    return not any(torch.is_tensor(option) or option for option in asked)  # dropout, a soft cap, a bias


def _fused(
    module: torch.nn.Module, states: list[torch.Tensor], segments: Segments, options: Mapping[str, Any]
) -> torch.Tensor:
    kernel, dtype, heads = varlen_kernel(), _kernel_dtype(states[2]), states[0].shape[1]
    assert kernel is not None
    assert dtype is not None
    is_causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    bounds = key_bounds = segments.bounds.to(states[0].device)
    if segments.shares:  # The kernel lines a sequence's queries up with its last keys.
        keys, key_bounds = (each.to(bounds.device) for each in segments.all_keys)
        states = [states[0], *(state.index_select(0, keys) for state in states[1:])]
    return kernel(
        *(state.to(dtype).repeat_interleave(heads // state.shape[1], 1) for state in states),
        *(bounds, key_bounds, int(segments.tree.own.max()), int(segments.tree.lengths.max())),
        scale=options.get("scaling"),
        window_size=(-1, 0 if is_causal else -1),
    )


for _base in BASES:
    transformers.AttentionInterface.register(ATTENTION_PREFIX + _base, partial(_attention, _base))
    transformers.AttentionMaskInterface.register(ATTENTION_PREFIX + _base, partial(_mask, _base))
