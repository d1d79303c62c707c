"""When a Trainer tries its model: once that is where it will run, in the precision it will run in, on every rank."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from hfpad.collating.collator import Collator
from hfpad.modeling.facts import find_model
from hfpad.modeling.flattening import padding_free


class Placement:
    """Configures a Trainer's model, and runs the probe and `padding_free` at the first moment that they can run.

    That is at once if the Trainer has already placed the model. Otherwise it is the first step of training or
    evaluation, which all ranks reach together, and by which the model has been moved, cast and sharded.

    Args:
        is_free: Whether the model must go through `padding_free`.
    """

    def __init__(self, trainer: Any, model: Any, *, is_free: bool) -> None:
        collator = trainer.data_collator
        self._collator = collator if isinstance(collator, Collator) else None
        self._is_free, self._is_needed = is_free, find_model(model) is not None
        self._tried: set[tuple[torch.device, torch.dtype]] = set()
        self._was_renumbered = False
        if self._is_needed and _is_placed(trainer):
            self._try(trainer, model)
        elif self._is_needed and self._collator is not None:
            self._collator.tokenizer.configure(model, probe=False)  # The embedding must grow before it is sharded.

    def before_step(self, trainer: Any, inputs: Any) -> None:
        """Try the model if it has not been tried as it is now, and correct a batch that was made before that."""
        if self._is_needed and _circumstances(trainer.model) not in self._tried:
            assumed = self._first_position
            self._try(trainer, trainer.model)
            self._was_renumbered |= self._first_position != assumed
        if self._was_renumbered and "attention_mask" in inputs:  # The loader's workers keep the old numbering.
            inputs.pop("position_ids", None)
            if (first := self._first_position) is not None:
                mask = inputs["attention_mask"]
                inputs["position_ids"] = (mask.cumsum(-1) + first - 1) * mask

    @property
    def _first_position(self) -> int | None:
        return None if self._collator is None else self._collator.setup.first_position

    def _try(self, trainer: Any, model: Any) -> None:
        circumstances = _circumstances(model)
        with trainer.accelerator.autocast():
            if self._is_free:
                with root_gathered(model):
                    padding_free(model)
            if self._collator is not None:
                self._collator.tokenizer.configure(model)
        self._tried.add(circumstances)


@contextlib.contextmanager
def root_gathered(model: Any) -> Iterator[None]:
    """FSDP gathers the embedding and the head in the outermost `forward`. This is for calls that go around it."""
    if hasattr(type(model), "summon_full_params"):
        with model.summon_full_params(model, recurse=False, writeback=False):
            yield
    elif hasattr(type(model), "unshard"):  # FSDP2
        with torch.no_grad():
            model.unshard()
        try:
            yield
        finally:
            model.reshard()
    else:
        yield


def _is_placed(trainer: Any) -> bool:
    is_final = trainer.model_init is None and not trainer.is_fsdp_enabled and not trainer.is_deepspeed_enabled
    return is_final and (trainer.place_model_on_device or trainer.is_model_parallel)


def _circumstances(model: Any) -> tuple[torch.device, torch.dtype]:
    weight = next(model.parameters())
    return weight.device, weight.dtype
