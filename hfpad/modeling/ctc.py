"""Heads that are trained with connectionist temporal classification, whose labels have a length of their own."""

from __future__ import annotations

from typing import Any

from hfpad.modeling.facts import find_model
from hfpad.modeling.structure import has_head
from hfpad.schema import IGNORE, Column, Schema

CTC_LABELS = Schema({"labels": Column("target", per="target_token", fill=IGNORE)}, loss="rows")


def ctc_reduction(wrapper: Any) -> str | None:
    """Whether a model's CTC loss is the `"mean"` or the `"sum"` over its rows. None if it has another head."""
    model = find_model(wrapper)
    if model is None or not has_head(model, "ForCTC"):
        return None
    return getattr(model.config, "ctc_loss_reduction", "mean")
