"""Heads that are trained with connectionist temporal classification, whose labels have a length of their own."""

from __future__ import annotations

from typing import Any

from hfpad.modeling.facts import find_model
from hfpad.schema import IGNORE, Column, Schema

CTC_LABELS = Schema({"labels": Column("target", per="target_token", fill=IGNORE)}, loss="rows")


def ctc_reduction(wrapper: Any) -> str | None:
    """Whether a model's CTC loss is the `"mean"` or the `"sum"` over its rows. None if it has another head."""
    model = find_model(wrapper)
    is_ctc = any(kind.__name__.endswith("ForCTC") for kind in type(model).__mro__)
    return getattr(model.config, "ctc_loss_reduction", "mean") if model is not None and is_ctc else None
