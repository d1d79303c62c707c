"""Heads that are trained with connectionist temporal classification, whose labels have a length of their own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from hfpad.modeling.facts.model_facts import find_model
from hfpad.modeling.facts.structure import has_head
from hfpad.schema import IGNORE, Column, Schema

CTC_LABELS = Schema({"labels": Column("target", per="target_token", fill=IGNORE)}, loss="rows")


def ctc_reduction(wrapper: torch.nn.Module) -> str | None:
    """Whether a model's CTC loss is the `"mean"` or the `"sum"` over its rows. None if it has another head."""
    model = find_model(wrapper)
    if model is None or not has_head(model, "ForCTC"):
        return None
    return getattr(model.config, "ctc_loss_reduction", "mean")


def frame_counter(model: torch.nn.Module) -> Callable[[torch.Tensor], torch.Tensor] | None:
    """What turns the lengths of a CTC model's inputs into those of its logits. transformers has no public name."""
    names = ("_get_feat_extract_output_lengths", "_get_subsampling_output_length")
    return next((getattr(model, name) for name in names if hasattr(model, name)), None)


def end_in_blanks(logits: Any, blank: int | None) -> None:
    """Make the blank win, in place, in the frames that are all -100. An argmax would take class 0 there."""
    if blank and getattr(logits, "ndim", 0) == 3 and blank < logits.shape[-1]:
        logits[..., blank][(logits == IGNORE).all(-1)] = IGNORE + 1
