"""Deciding, step by step, whether anything reads the logits."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Hashable
from typing import Any

from accelerate.utils import extract_model_from_parallel, is_peft_model

from hfpad.modeling.facts.model_facts import find_model
from hfpad.modeling.head.at_targets import loss_only
from hfpad.modeling.head.output_layer import Head
from hfpad.modeling.head.reading import has_output_hooks, read_head
from hfpad.modeling.model_state import state_of_model
from hfpad.training.trainer_base import TrainerBase

_STEPS = ("training_step", "prediction_step")
_OWN_LOSS = "the Trainer has a loss of its own"
_log = logging.getLogger("hfpad")


class TargetLogitsMixin(TrainerBase):
    """Runs a language model's head at the targets only, in steps that need nothing but the model's own loss."""

    head_at_targets: bool
    _has_own_loss: Any
    _found_head: Head | str | None = None  # Found at a run's first step, where and how the model then runs.
    _found_in: Hashable = None

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._forget_head()
        return super().train(*args, **kwargs)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        self._forget_head()
        return super().evaluate(*args, **kwargs)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._without_logits():
            return super().training_step(*args, **kwargs)

    def prediction_step(self, model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any) -> Any:
        with self._without_logits() if prediction_loss_only else contextlib.nullcontext():
            return super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)

    def _forget_head(self) -> None:
        """Before a run: only a head of the model as it still is need not be found again."""
        if "compute_loss" in vars(self):  # It shows only here. During a step, hfpad's own covers it.
            self._found_head = _OWN_LOSS
        elif not isinstance(self._found_head, Head) or self._found_in != self._model_state():
            self._found_head = None

    def _model_state(self) -> Hashable:
        model = find_model(self.model)  # None between Optuna's trials
        return None if model is None else state_of_model(model)

    def _without_logits(self) -> contextlib.AbstractContextManager[None]:
        if not self.head_at_targets or self._head.loss not in ("tokens", "next_tokens"):
            return contextlib.nullcontext()
        model, before = find_model(self.model), self._found_head
        if obstacle := self._obstacle(model):
            self._found_head = obstacle
        elif before is None or (isinstance(before, Head) and not before.is_of(model)):
            self._found_in = self._model_state()
            with self.accelerator.autocast():
                self._found_head = read_head(model)
        if isinstance(self._found_head, Head):
            return loss_only(model, self._found_head)
        if self._found_head != before:
            _log.info("%s computes logits for every token, since %s.", type(model).__name__, self._found_head)
        return contextlib.nullcontext()

    def _obstacle(self, model: Any) -> str | None:
        """What in the Trainer's settings may read the logits, or keeps the head from running apart."""
        kinds = type(self).__mro__
        inner_steps = [kind for kind in kinds[kinds.index(TargetLogitsMixin) + 1 :] if vars(kind).keys() & _STEPS]
        if any(not kind.__module__.startswith(("hfpad.", "transformers.")) for kind in inner_steps):
            return "the Trainer has steps of its own"
        if self._has_own_loss:
            return _OWN_LOSS
        if self.label_smoother is not None:
            return "labels are smoothed"
        outer = extract_model_from_parallel(self.model, keep_torch_compile=False)
        if (outer is not model and not is_peft_model(outer)) or any(map(has_output_hooks, (outer, model))):
            return "a module or a hook around it may read them"
        if self._ranks_per_batch > 1 or self.is_fsdp_enabled or self.is_deepspeed_enabled or self.args.n_gpu > 1:
            return "it runs under FSDP, DeepSpeed, DataParallel, or tensor or context parallelism"
        if self.accelerator.state.dynamo_plugin.fullgraph:
            return "it is compiled as one graph"
        return None
