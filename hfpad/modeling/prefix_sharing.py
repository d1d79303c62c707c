"""Sharing prefixes for the length of one call, and counting what a model shares."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

from hfpad.errors import HfpadError
from hfpad.modeling.facts import unwrap
from hfpad.modeling.flat_forward import FlatForward
from hfpad.modeling.flattening import attach, flat_forward_of, padding_free, shares_prefixes
from hfpad.modeling.trial import input_device, is_half_precision

_ROWS = ("input_ids", "attention_mask", "position_ids", "token_type_ids", "cu_seq_lens_q")

# For each model, what it was like when it was last tried, and the forward that passed.
_tried: weakref.WeakKeyDictionary[Any, tuple[Hashable, FlatForward | None]] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def sharing_prefixes(model: Any) -> Iterator[bool]:
    """Make a model share prefixes in flat batches for a while, and say whether it can. It is then as it was."""
    if shares_prefixes(model):
        yield True
        return
    before = flat_forward_of(model)
    try:
        state = _state_of(padding_free(model, enabled=False))
        tried_in, forward = _tried.get(model, (None, None))
        if tried_in != state:
            with contextlib.suppress(HfpadError):
                padding_free(model, share_prefixes=True)
            forward = flat_forward_of(model) if shares_prefixes(model) else None
            _tried[model] = state, forward
            if forward is None:
                padding_free(model, enabled=False)
        elif forward:
            attach(forward, model)
        yield forward is not None
    finally:
        padding_free(model, enabled=False)
        if before:
            attach(before, model)


def _state_of(model: Any) -> Hashable:
    """It changes when a model is moved, cast, given other settings or layers, or wrapped in hooks."""
    inner = unwrap(model)
    layers = tuple((id(module), id(vars(module).get("forward"))) for module in model.modules())
    settings = inner.config.to_json_string(use_diff=False), inner.config._attn_implementation
    return input_device(model), inner.dtype, is_half_precision(model), settings, layers


def borrowed_tokens(model: Any, batch: Mapping[str, Any]) -> int:
    """How many of a batch's tokens the model will take from other rows, and not compute."""
    forward = flat_forward_of(model)
    return forward.count_borrowed({name: batch[name] for name in _ROWS if name in batch}) if forward else 0
