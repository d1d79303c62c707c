"""Attention over sequences that lie end to end in one row.

Each sequence goes through the model's own attention function under the model's own mask, as it would alone. That is
why sliding windows, soft caps and attention sinks need no code here. No mask over the whole row is ever made.
A sequence that borrows a prefix attends as if that were in a cache: its own queries, over all its keys and values.
Where the mask is no more than a window, and torch's variable-length kernel can run, one call of it serves the row.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property, partial
from typing import Any

import torch
import transformers

from hfpad.arrays.convert import upload
from hfpad.arrays.ragged import Array, real_cells
from hfpad.errors import HfpadError
from hfpad.modeling.compiling import passed_over, uncompiled
from hfpad.modeling.cudnn import without_cudnn
from hfpad.modeling.model_state import ATTENTION_PREFIX
from hfpad.modeling.padding_free.segments import Segments, running
from hfpad.modeling.padding_free.varlen import UNLIMITED, Window, attend_fused, can_replace, has_kernel, slides_rightly

BASES = ("sdpa", "eager")

_REGISTRY = transformers.AttentionInterface()
_WHOLE_ROW = ("position_ids", "cache_position")  # which models pass along, and only FlashAttention reads
_NO_SKIP = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}  # To skip, it would read the padding.


class SegmentMasks:
    """What layers get in place of a mask. It travels with their arguments, so gradient checkpointing finds it again."""

    def __init__(self, segments: Segments, make: Callable[..., Any], request: Mapping[str, Any]) -> None:
        self.segments = segments
        self._make = make
        self._request = request
        # It may try the kernel. Inside a checkpointed layer, that call would be missing when the layer runs again.
        self._may_slide = "local_size" in request and has_kernel(segments.device) and slides_rightly(segments.device)
        if segments.shares and self._allows(0, 1):
            raise HfpadError("Prefixes cannot be shared where a token attends to those after it.")

    def __getitem__(self, index: tuple[slice, ...]) -> SegmentMasks:
        """A model that can keep some queries' masks slices them even to keep all."""
        if any(part not in (slice(None), slice(0, None)) for part in index):
            raise HfpadError("The masks of a flat row cannot be cut to some of its tokens.")
        return self

    @cached_property
    def by_group(self) -> list[Any]:
        tree = self.segments.tree
        return [self._for(tree.lengths[group], tree.shared[group]) for group in self.segments.groups]

    @cached_property
    def are_plain(self) -> bool:
        """Whether a sequence needs no mask but, in a decoder, the causal one, as long as no local limit binds."""
        short = {"batch_size": 1, "q_length": 2, "kv_length": 2, "attention_mask": None, "local_size": None}
        return self._make(**{**self._request, **short}) is None

    @cached_property
    def window(self) -> Window | None:
        """The sliding window that says all that the masks do, if one does. Attention in chunks has none."""
        if not self.are_plain:
            return None
        size = self._request.get("local_size")
        if size is None or self.segments.longest[1] < size:
            return UNLIMITED
        for left, right in ((size - 1, 0), (size, size), (size - 1, size - 1)):
            edges = {-left - 1: False, -left: True, right: True, right + 1: False}
            queries = (2 * size, 2 * size + 1)  # The first of them would begin a chunk.
            if all(self._allows(query, query + step) == edges[step] for query in queries for step in edges):
                return (left, right) if self._may_slide else None
        return None

    def _allows(self, query: int, key: int) -> bool:
        """The model's rule for one pair of tokens, worked out on the host."""
        return bool(self._request["mask_function"](*torch.tensor([0, 0, query, key])))

    def _for(self, lengths: Array, shared: Array) -> Any:
        width, device, allows = int(lengths[0]), self.segments.device, self._request["mask_function"]
        request = {**self._request, "batch_size": len(lengths), "kv_length": width, "attention_mask": None}
        request["q_length"] = width - int(shared[0])
        if lengths.min() < width:
            request |= {"attention_mask": upload(real_cells(lengths, width), device), **_NO_SKIP}
        if not shared[0]:  # The model made its rule for a batch of one row.
            return self._make(**{**request, "mask_function": lambda row, *rest: allows(row * 0, *rest)})
        device = torch.device(self._request.get("device", device))
        firsts, lasts = upload(shared, device), upload(lengths - 1, device)

        def allows_after_prefix(row: Any, head: Any, query: Any, key: Any) -> Any:
            return allows(row * 0, head, torch.minimum(firsts[row] + query, lasts[row]), key)

        return self._make(**{**request, "mask_function": allows_after_prefix, **_NO_SKIP})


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
    attend = _eager_of(kind) if base == "eager" else _REGISTRY[base]
    if not isinstance(attention_mask, SegmentMasks):
        return attend(module, query, key, value, attention_mask, *args, **options)
    return _attend_apart(attend, module, (query, key, value), attention_mask, args, options), None


@uncompiled  # Its shapes and its number of calls change with every batch.
def _attend_apart(
    attend: Callable[..., Any],
    module: torch.nn.Module,
    inputs: Sequence[torch.Tensor],
    masks: SegmentMasks,
    args: Sequence[Any],
    options: Mapping[str, Any],
) -> torch.Tensor:
    segments = masks.segments
    options = {name: option for name, option in options.items() if name not in _WHOLE_ROW}
    states = [state[0].transpose(0, 1) for state in inputs]  # (tokens, heads, size)
    if segments.may_fuse and not args and can_replace(attend, states, options) and masks.window:
        return attend_fused(module, states, segments, masks.window, options)[None]

    queries, keys, outputs = segments.queries, segments.keys, []
    with without_cudnn():
        for mask, *parts in zip(masks.by_group, queries.split(states[0]), *map(keys.split, states[1:]), strict=True):
            mask = None if mask is None else mask.to(states[0].device)
            outputs.append(attend(module, *(part.transpose(1, 2) for part in parts), mask, *args, **options)[0])
    return queries.join(outputs)[None]


@cache
def _eager_of(kind: type) -> Callable[..., Any]:
    """The eager attention of a layer's class. It is not in the registry: each model's file has its own."""
    files = (sys.modules[base.__module__] for base in kind.__mro__)
    return next(file.eager_attention_forward for file in files if hasattr(file, "eager_attention_forward"))


for _base in BASES:
    transformers.AttentionInterface.register(ATTENTION_PREFIX + _base, partial(_attention, _base))
    transformers.AttentionMaskInterface.register(ATTENTION_PREFIX + _base, partial(_mask, _base))
