"""Keeping prompts out of TRL's fused head, which without its GPU kernel scores every column and then masks them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from hfpad.modeling.facts.model_facts import unwrap
from hfpad.schema import IGNORE

_BY_COLUMN = {"shift_labels", "support_ids", "score_ids"}


@contextlib.contextmanager
def skipping_prompts(model: torch.nn.Module) -> Iterator[None]:
    """For a while, the columns before a batch's first target are cut off after the backbone, and come back as zeros."""
    skipped = 0

    def cut_labels(module: torch.nn.Module, args: Any, given: dict[str, Any]) -> Any:
        nonlocal skipped
        labels, skipped = given.get("labels"), 0
        if not given.get("fused_lm_head") or labels is None or labels.is_cuda or given.keys() & _BY_COLUMN:
            return None
        skipped = int((labels[:, 1:] != IGNORE).any(0).int().argmax())
        return args, {**given, "labels": labels[:, skipped:]}

    def cut_states(module: torch.nn.Module, args: Any, output: Any) -> None:
        if skipped:
            output.last_hidden_state = output.last_hidden_state[:, skipped:]

    def fill(module: torch.nn.Module, args: Any, output: Any) -> None:
        nonlocal skipped
        for name, values in list(output.items()) if skipped else ():
            if values.ndim > 1:
                output[name] = torch.cat([values.new_zeros(len(values), skipped, *values.shape[2:]), values], 1)
        skipped = 0

    with (
        model.register_forward_pre_hook(cut_labels, with_kwargs=True),
        unwrap(model).base_model.register_forward_hook(cut_states),
        model.register_forward_hook(fill),
    ):
        yield
