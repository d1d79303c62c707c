"""Shared prefixes for a model on FlashAttention, whose calls of the kernel stay its own.

transformers finds the kernel by the name in the config, so that name cannot change as SDPA's does. The function that
is registered under it is wrapped instead. The wrapper passes on every call but those of a row with shared prefixes.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers

from hfpad.modeling.compiling import passed_over, uncompiled
from hfpad.modeling.padding_free.segments import Segments
from hfpad.modeling.threads import books

_SEGMENTS = "hfpad_segments"  # It travels with the layers' arguments, so gradient checkpointing finds it again.


def flash_inputs(attention: str, segments: Segments) -> dict[str, Any]:
    """The inputs that tell a model on this kind of FlashAttention where the sequences of its flat row lie."""
    inputs: dict[str, Any] = {f"cu_seq_lens_{side}": segments.bounds for side in "qk"}
    inputs |= dict(zip(("max_length_q", "max_length_k"), segments.longest, strict=True))
    if not segments.shares:
        return inputs
    with books:
        if getattr(attend := transformers.AttentionInterface()[attention], "func", None) is not _attention:
            transformers.AttentionInterface.register(attention, partial(_attention, attend))
    return inputs | {_SEGMENTS: segments}


@passed_over
def _attention(attend: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    if _SEGMENTS in options:
        return _attend_to_borrowed(attend, options.pop(_SEGMENTS), *args, **options)
    return attend(*args, **options)


@uncompiled
def _attend_to_borrowed(
    attend: Callable[..., Any],
    segments: Segments,
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    /,
    *args: Any,
    **options: Any,
) -> Any:
    """Give each sequence all its keys and values. The kernel lines its queries up with the last of them."""
    sources, bounds = (each.to(key.device) for each in segments.all_keys)
    key, value = (state.transpose(1, 2).index_select(1, sources).transpose(1, 2) for state in (key, value))
    return attend(module, query, key, value, *args, **options | {"cu_seq_lens_k": bounds})
