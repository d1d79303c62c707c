"""Deciding, step by step, whether anything reads the logits."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Hashable, Iterator, Sequence

import torch
import transformers
from accelerate.utils import extract_model_from_parallel, is_peft_model

from hfpad import _compat
from hfpad.modeling.facts.model_facts import unwrap
from hfpad.modeling.head.at_targets import loss_only
from hfpad.modeling.head.output_layer import Head
from hfpad.modeling.head.reading import read_head
from hfpad.modeling.model_state import state_of_model
from hfpad.training.objective import has_own_loss, is_overridden
from hfpad.training.ranks import is_spread, ranks_per_batch

_Context = contextlib.AbstractContextManager[None]


class TargetLogits:
    """Runs a language model's head at the targets only. It finds the head at a run's first step, as it then runs."""

    def __init__(self) -> None:
        self._found: Head | str | None = None  # A string is the reason why the logits stay whole.
        self._found_in: Hashable = None
        self._is_new_run = False

    def begin_run(self) -> None:
        """Look again at the run's first step. Until then the Trainer may change the model, as it does for Liger."""
        self._is_new_run = True

    @contextlib.contextmanager
    def only(
        self,
        model: torch.nn.Module,
        obstacle: str | None,
        autocast: Callable[[], _Context],
        weights: torch.Tensor | None,
    ) -> Iterator[bool]:
        """For a step that needs only the loss: skip the other logits, or log once why not. Yields whether it does."""
        inner = unwrap(model)
        if self._is_new_run and not (isinstance(self._found, Head) and self._found_in == state_of_model(inner)):
            self._found = None
        before, self._is_new_run = self._found, False
        if obstacle:
            self._found = obstacle
        elif before is None or (isinstance(before, Head) and not before.is_of(inner)):
            self._found_in = state_of_model(inner)
            with autocast():
                self._found = read_head(inner)
        if isinstance(self._found, Head):
            with loss_only(inner, self._found, weights):
                yield True
            return
        if self._found != before:
            name = type(inner).__name__
            logging.getLogger("hfpad").info("%s computes logits for every token, since %s.", name, self._found)
        yield False


def obstacle_in(trainer: transformers.Trainer, bases: Sequence[type]) -> str | None:
    """What in a Trainer may read the logits, or keeps the head from running apart. `bases` come after the mixin."""
    if is_overridden(bases, "training_step", "prediction_step"):
        return "the Trainer has steps of its own"
    if has_own_loss(trainer):
        return "the Trainer has a loss of its own"
    if trainer.label_smoother is not None:
        return "labels are smoothed"
    inner, outer = unwrap(trainer.model), extract_model_from_parallel(trainer.model, keep_torch_compile=False)
    is_watched = any(_compat.has_hooks(each, on_output_only=True) for each in (outer, inner))
    if is_watched or (outer is not inner and not is_peft_model(outer)):
        return "a module or a hook around it may read them"
    if ranks_per_batch(trainer) > 1 or is_spread(trainer):
        return "it runs under FSDP, DeepSpeed, DataParallel, or tensor or context parallelism"
    if trainer.accelerator.state.dynamo_plugin.fullgraph:
        return "it is compiled as one graph"
    return None
