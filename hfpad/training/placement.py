"""When a Trainer tries its model: once that is where it will run, in the precision it will run in, on every rank."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sized
from typing import Any

import torch
import transformers

from hfpad.collating.collator import Collator
from hfpad.encoding.configuring import as_run, probe_tokens
from hfpad.encoding.holder import is_hfpad_tokenizer, setup_of
from hfpad.errors import HfpadError, warn
from hfpad.modeling.facts.batch_watch import padding_problem
from hfpad.modeling.facts.model_facts import ModelFacts
from hfpad.modeling.last_token import read_last_token
from hfpad.modeling.padding_free.flattening import padding_free_for_training, shares_prefixes
from hfpad.modeling.probes.padding import probed_facts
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
    _disturbed: ModelFacts | None = None  # The model's facts, if some padding changes its answers.
    _fixed_width: int | None = None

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
        self._check_padding(inputs)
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

    def _check_padding(self, inputs: Any) -> None:
        """Refuse a batch whose padding changes an answer. Even hfpad's collator may have made it before the probe."""
        if self._disturbed is None or getattr(mask := inputs.get("attention_mask"), "ndim", None) != 2:
            return
        if padding_problem(self._disturbed, mask, is_fixed=False):
            problem = padding_problem(self._disturbed, mask, is_fixed=self._is_fixed(mask.shape[1]))
            if problem:
                raise HfpadError(problem)

    def _is_fixed(self, width: int) -> bool:
        """Whether every batch has this width. Of a collator that cannot be read, that is believed until one has not."""
        if isinstance(self.data_collator, Collator):
            return self.data_collator.setup.policy.padding.strategy == "max_length"
        if self._fixed_width is None:
            rows = self.eval_dataset if self.train_dataset is None else self.train_dataset
            self._fixed_width = 0 if _pads_to_longest(self.data_collator, rows) else width
        return width == self._fixed_width

    def _configure_without_collator(self, model: Any) -> ModelFacts | None:
        """For another library's collator: what the probe finds with the Trainer's tokenizer, if it has one."""
        tok = self.processing_class
        if not is_hfpad_tokenizer(tok) and not isinstance(tok, transformers.PreTrainedTokenizerBase):
            return None
        try:
            vocabulary = setup_of(as_hfpad_tokenizer(tok), "Trainer").vocabulary
        except HfpadError:  # The tokenizer needs more than text.
            return None
        read_last_token(model, vocabulary.tokenizer)
        strategy = (foreign_policy(self.data_collator) or Policy()).padding.strategy
        if strategy == "free" or self._is_free:
            return None
        facts = as_run(probed_facts(model, probe_tokens(vocabulary)), model)
        # Its side is unknown until it makes a batch, so there is notice only if both sides differ.
        is_new = self._disturbed is None and strategy == "longest"
        if is_new and facts.left_difference and (caution := facts.caution("right")):
            warn(caution)
        return facts

    def _try(self, model: Any) -> None:
        circumstances, tok, facts = _circumstances(model), self._collators_tokenizer, None
        with self.accelerator.autocast():
            if tok is not None:
                tok.configure(model)
                facts = self.data_collator.setup.facts
            elif not isinstance(self.data_collator, Collator):
                facts = self._configure_without_collator(model)
            if self._is_free or (self.share_prefixes is False and shares_prefixes(model)):
                neftune = bool(self.args.neftune_noise_alpha)
                with root_gathered(model):
                    padding_free_for_training(model, self.share_prefixes, neftune=neftune, own_loss=self._has_own_loss)
                if tok is not None and facts and facts != as_run(facts, model):
                    tok.configure(model)
        sides = ("left", "right") if tok is None else (self.data_collator.setup.side,)
        self._disturbed = facts if facts and any(map(facts.minds_padding, sides)) and not self._is_free else None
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


def _pads_to_longest(collator: Any, dataset: Any) -> bool:
    """Whether a stock collator is given no width, and rows of several lengths."""
    is_stock = type(collator).__module__.startswith("transformers.")
    is_indexed = isinstance(dataset, Sized) and not isinstance(dataset, Mapping | torch.utils.data.IterableDataset)
    if not is_stock or not is_indexed or getattr(collator, "padding", None) == "max_length":
        return False
    rows = (dataset[number] for number in range(min(len(dataset), 100)))
    return len({len(row.get("input_ids", ())) for row in rows if isinstance(row, Mapping)}) > 1


def _is_placed(trainer: Any) -> bool:
    is_final = trainer.model_init is None and not trainer.is_fsdp_enabled and not trainer.is_deepspeed_enabled
    return is_final and (trainer.place_model_on_device or trainer.is_model_parallel)


def _circumstances(model: Any) -> tuple[torch.device, torch.dtype]:
    weight = next(model.parameters())
    return weight.device, weight.dtype
