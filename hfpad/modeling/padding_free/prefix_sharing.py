"""Sharing prefixes for the length of one call, and counting what a model shares."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

from hfpad.errors import HfpadError
from hfpad.modeling.model_state import state_of_model
from hfpad.modeling.padding_free.flat_forward import FlatForward
from hfpad.modeling.padding_free.flattening import attach, flat_forward_of, padding_free, restorer_of, shares_prefixes

_ROWS = ("input_ids", "attention_mask", "position_ids", "token_type_ids", "cu_seq_lens_q")

# For each model, what it was like when it was last tried, and the forward that passed.
_tried: weakref.WeakKeyDictionary[Any, tuple[Hashable, FlatForward | None]] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def sharing_prefixes(model: Any) -> Iterator[bool]:
    """Make a model share prefixes in flat batches for a while, and say whether it can. It is then as it was."""
    if shares_prefixes(model):
        yield True
        return
    restore = restorer_of(model)
    try:
        state = state_of_model(padding_free(model, enabled=False))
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
        restore()


def borrowed_tokens(model: Any, batch: Mapping[str, Any]) -> int:
    """How many of a batch's tokens the model will take from other rows, and not compute."""
    forward = flat_forward_of(model)
    return forward.count_borrowed({name: batch[name] for name in _ROWS if name in batch}) if forward else 0
