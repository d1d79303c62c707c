"""When a Trainer tries its model: once that is where it will run, in the precision it will run in, on every rank."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from hfpad.collating.collator import Collator
from hfpad.encoding.configuring import probe_tokens
from hfpad.encoding.holder import is_hfpad_tokenizer, setup_of
from hfpad.errors import HfpadError, warn
from hfpad.modeling.flattening import padding_free_for_training, shares_prefixes
from hfpad.modeling.probe import probed_facts
from hfpad.policies import Policy
from hfpad.tokenizer import as_hfpad_tokenizer
from hfpad.training.collators import foreign_policy
from hfpad.training.trainer_base import TrainerBase


class PlacementMixin(TrainerBase):
    """Configures the model, and runs the probe and `padding_free` at the first moment that they can run.

    That is at once if the Trainer has already placed the model. Otherwise it is the first step of training or
    evaluation, which all ranks reach together, and by which the model has been moved, cast and sharded.
    """

    _tried: set[tuple[torch.device, torch.dtype]] | None = None  # None for a model that is not from transformers
    _was_renumbered = False
    _has_warned = False

    def _adopt(self, model: Any) -> None:
        """Take a new transformers model."""
        self._tried = set()
        if _is_placed(self):
            self._try(model)
        elif self._collators_tokenizer is not None:
            self._collators_tokenizer.configure(model, probe=False)  # The embedding must grow before it is sharded.

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        self._before_step(inputs)
        return super().training_step(model, inputs, *args, **kwargs)

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        self._before_step(inputs)
        return super().prediction_step(model, inputs, *args, **kwargs)

    def _before_step(self, inputs: Any) -> None:
        """Try the model if it has not been tried as it is now, and correct a batch that was made before that."""
        if self._tried is not None and _circumstances(self.model) not in self._tried:
            assumed = self._first_position
            self._try(self.model)
            self._was_renumbered |= self._first_position != assumed
        if self._was_renumbered and "attention_mask" in inputs:  # The loader's workers keep the old numbering.
            inputs.pop("position_ids", None)
            if (first := self._first_position) is not None:
                mask = inputs["attention_mask"]
                inputs["position_ids"] = (mask.cumsum(-1) + first - 1) * mask

    @property
    def _collators_tokenizer(self) -> Any | None:
        return self.data_collator.tokenizer if isinstance(self.data_collator, Collator) else None

    @property
    def _first_position(self) -> int | None:
        return None if self._collators_tokenizer is None else self.data_collator.setup.first_position

    def _warn_if_padding_disturbs(self, model: Any) -> None:
        """For another library's collator. Its side is unknown, so nothing is refused, and both sides must differ."""
        tok, policy = self.processing_class, foreign_policy(self.data_collator) or Policy()
        is_tokenizer = is_hfpad_tokenizer(tok) or isinstance(tok, transformers.PreTrainedTokenizerBase)
        if not is_tokenizer or policy.padding.strategy != "longest" or self._is_free or self._has_warned:
            return
        try:
            tokens = probe_tokens(setup_of(as_hfpad_tokenizer(tok), "Trainer").vocabulary)
        except HfpadError:  # The tokenizer needs more than text.
            return
        with self.accelerator.autocast():
            facts = probed_facts(model, tokens)
        if facts.left_difference and (caution := facts.caution("right")):
            self._has_warned = True
            warn(caution)

    def _try(self, model: Any) -> None:
        if not isinstance(self.data_collator, Collator):
            self._warn_if_padding_disturbs(model)
        circumstances = _circumstances(model)
        with self.accelerator.autocast():
            if self._collators_tokenizer is not None:
                self._collators_tokenizer.configure(model)
            if self._is_free or (self.share_prefixes is False and shares_prefixes(model)):
                neftune = bool(self.args.neftune_noise_alpha)
                with root_gathered(model):
                    padding_free_for_training(model, self.share_prefixes, neftune=neftune, own_loss=self._has_own_loss)
        self._tried = {circumstances, *(self._tried or ())}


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
