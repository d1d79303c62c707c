"""Sharing prefixes for the length of one call, and counting what a model shares."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
import transformers

from hfpad.arrays.convert import to_numpy
from hfpad.arrays.ragged import Ragged
from hfpad.batches.layout import BOUNDARY_KEYS
from hfpad.errors import HfpadError
from hfpad.modeling.facts.backbone import module_under_head
from hfpad.modeling.facts.model_facts import unwrap
from hfpad.modeling.facts.structure import virtual_tokens
from hfpad.modeling.model_state import state_of_model
from hfpad.modeling.padding_free.flat_forward import FlatForward, asked_to_share
from hfpad.modeling.padding_free.flat_probe import FlatTrial
from hfpad.modeling.padding_free.flattening import attach, flat_forward_of, padding_free, restorer_of
from hfpad.modeling.padding_free.towers import KINDS
from hfpad.modeling.probes.probe import CouldNotTry, ModelProbe
from hfpad.modeling.threads import lent, turn, variable_set
from hfpad.planning.prefix_trees import with_items_apart

_ROWS = ("input_ids", "attention_mask", "position_ids", "token_type_ids", *BOUNDARY_KEYS)


@contextlib.contextmanager
def sharing_prefixes(wrapper: torch.nn.Module) -> Iterator[bool]:
    """Make a model share prefixes in this thread's flat batches, and say whether it can. Others are not affected."""
    model, forward, loan = unwrap(wrapper), None, contextlib.ExitStack()
    probe, backbone = ModelProbe(model), module_under_head(model)
    try:
        if not virtual_tokens(wrapper):
            forward = probe.once(("sharing", state_of_model(model)), partial(_sharing_forward, probe, model))
    except CouldNotTry as failure:
        logging.getLogger("hfpad").warning("%s It shares no prefixes.", failure)
    try:
        if forward and forward.is_lent:
            with turn(model):  # No trial has the model apart meanwhile.
                loan.enter_context(lent((backbone, "sharing"), _attached(forward, model)))
        with variable_set(asked_to_share, backbone if forward else None):
            yield forward is not None
    finally:
        with turn(model):
            loan.close()


def _sharing_forward(probe: ModelProbe, model: transformers.PreTrainedModel) -> FlatForward | None:
    """The model's own FlatForward, or if it has none, one to lend it. None if it cannot share prefixes."""
    backbone = module_under_head(model)
    with turn(model, alone=True):
        if own := flat_forward_of(model):
            if own.shares_prefixes:
                return own
            with probe.trial():
                trial = FlatTrial(probe, model, backbone)
                return own if not own.mixers and trial.allows(trial.can_share) else None
        restore = restorer_of(model)
        try:
            with variable_set(asked_to_share, backbone):
                forward = flat_forward_of(padding_free(model, share_prefixes=True))
        except CouldNotTry:
            raise
        except HfpadError:
            return None
        restore()
        return forward if forward and forward.shares_prefixes else None


@contextlib.contextmanager
def _attached(forward: FlatForward, model: torch.nn.Module) -> Iterator[None]:
    restore = restorer_of(model)
    attach(forward, model)
    try:
        yield
    finally:
        restore()


def borrowed_tokens(model: torch.nn.Module, batch: Mapping[str, Any]) -> int:
    """How many of a batch's tokens the model will take from other rows, and not compute."""
    forward = flat_forward_of(model)
    if forward is None:
        return 0
    inputs = {name: batch[name] for name in _ROWS if name in batch}
    if (layout := getattr(batch, "made_layout", None)) and layout.media:
        inputs.pop("token_type_ids", None)
        ids = to_numpy(inputs["input_ids"]).copy()
        item_ids = [getattr(forward.module.config, f"{kind}_token_id", None) or -1 for kind in KINDS]
        rows = Ragged.from_lengths(ids[layout.is_real], layout.lengths)
        ids[layout.is_real] = with_items_apart(rows, layout.media, item_ids).values
        inputs["input_ids"] = torch.from_numpy(ids)
    return forward.count_borrowed(inputs)
