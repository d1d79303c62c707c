"""Readying a Trainer's model. It is tried once it is where it will run, in the precision it will run in."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, MutableMapping, Sized
from typing import Any

import torch
import transformers

from hfpad._compat import align_special_tokens, overriding
from hfpad.batches.layout import layout_of
from hfpad.chat.stopping import add_stop_tokens
from hfpad.collating.collator import Collator
from hfpad.encoding.configuring import as_run, probe_tokens
from hfpad.encoding.holder import is_hfpad_tokenizer, setup_of
from hfpad.errors import HfpadError, warn
from hfpad.modeling.facts.batch_watch import padding_problem
from hfpad.modeling.facts.model_facts import ModelFacts, find_model, unwrap
from hfpad.modeling.facts.structure import is_decoder
from hfpad.modeling.last_token import read_last_token
from hfpad.modeling.pad_token import own_pad_id, set_pad_token
from hfpad.modeling.padding_free.flattening import flat_forward_of, padding_free_for_training, shares_prefixes
from hfpad.modeling.probes.causality import looks_ahead
from hfpad.modeling.probes.padded_rows import probed_facts
from hfpad.modeling.probes.training_mask import sees_left_padding
from hfpad.policies import Policy
from hfpad.tokenizer import as_hfpad_tokenizer
from hfpad.training.collators import collators_tokenizer, foreign_policy, is_tokenizer
from hfpad.training.objective import has_own_loss, head_of
from hfpad.training.other_trainers import share_prefixes_beside
from hfpad.training.ranks import is_sharded
from hfpad.training.split_sequences import refuse_flat_rows


def runs_flat(trainer: transformers.Trainer) -> bool:
    """Whether the Trainer's model goes through `padding_free`."""
    tok = trainer.data_collator.tokenizer if isinstance(trainer.data_collator, Collator) else trainer.processing_class
    return bool(trainer.share_prefixes) or (is_hfpad_tokenizer(tok) and setup_of(tok, "Trainer").is_free)


def skipping_padding(model: torch.nn.Module) -> contextlib.AbstractContextManager[None]:
    """For a while, a decoder that went through `padding_free` runs padded batches flat too."""
    forward = None if find_model(model) is None else flat_forward_of(model)
    return contextlib.nullcontext() if forward is None else overriding(forward, keeps_padding=False)


class Placement:
    """Configures a Trainer's model, and runs the probe and `padding_free` at the first moment that they can run.

    That is at once if the Trainer has already placed the model. Otherwise it is the first step of training or
    evaluation, which all ranks reach together, and by which the model has been moved, cast and sharded.
    """

    def __init__(self) -> None:
        self._tried: set[tuple[torch.device, torch.dtype]] | None = None  # None if the model is not to be tried
        self._was_renumbered = False
        self._disturbed: ModelFacts | None = None  # The model's facts, if some padding changes its answers.
        self._fixed_width: int | None = None
        self._sees_left_padding = False  # in training only

    @property
    def keeps_width(self) -> bool:
        """Whether the model's answers depend on how far its rows are padded."""
        return self._disturbed is not None

    def adopt(self, trainer: transformers.Trainer, model: torch.nn.Module) -> None:
        """Take a new transformers model."""
        if runs_flat(trainer) or flat_forward_of(model):
            refuse_flat_rows(trainer)
        # Ulysses joins the ranks' rows into one, so a trial's rows would not be alone.
        self._tried = set() if trainer.get_sp_size() == 1 else None
        is_final = self._tried is not None and trainer.model_init is None and not is_sharded(trainer)
        if is_final and (trainer.place_model_on_device or trainer.is_model_parallel):
            self._try(trainer, model)
        elif (tok := collators_tokenizer(trainer)) is not None:
            tok.configure(model, probe=False)  # The embedding must grow before it is sharded.

    def before_step(self, trainer: transformers.Trainer, batch: Any) -> None:
        """Try the model if it has not been tried as it is now, and correct a batch that was made before that."""
        if self._tried is not None and _circumstances(trainer.model) not in self._tried:
            assumed = _first_position(trainer)
            self._try(trainer, trainer.model)
            self._was_renumbered |= _first_position(trainer) != assumed
        if not isinstance(batch, MutableMapping):  # such as prompts, which the Trainer has yet to continue
            return
        self._check_padding(trainer, batch)
        if self._was_renumbered and "attention_mask" in batch:  # The loader's workers keep the old numbering.
            batch.pop("position_ids", None)
            if (first := _first_position(trainer)) is not None:
                mask = batch["attention_mask"]
                batch["position_ids"] = (mask.cumsum(-1) + first - 1) * mask

    def _check_padding(self, trainer: transformers.Trainer, batch: Any) -> None:
        """Refuse a batch whose padding changes an answer. Even hfpad's collator may have made it before the probe."""
        if self._sees_left_padding and trainer.is_in_train and layout_of(batch).is_real.argmax(1).any():
            raise HfpadError(
                "In training this model ignores its attention mask, as those that Unsloth patches do, so tokens would "
                "attend to the padding before them. Use Padding(side='right'), or set padding_side='right'."
            )
        if self._disturbed is None or getattr(mask := batch.get("attention_mask"), "ndim", None) != 2:
            return
        is_harmful = padding_problem(self._disturbed, mask, is_fixed=False)
        if is_harmful and (problem := padding_problem(self._disturbed, mask, is_fixed=self._is_fixed(trainer, mask))):
            raise HfpadError(problem)

    def _is_fixed(self, trainer: transformers.Trainer, mask: torch.Tensor) -> bool:
        """Whether all batches are this wide. For an unknown collator that is assumed, until a batch has another."""
        if isinstance(trainer.data_collator, Collator):
            return trainer.data_collator.setup.policy.padding.strategy == "max_length"
        if self._fixed_width is None:
            rows = trainer.eval_dataset if trainer.train_dataset is None else trainer.train_dataset
            self._fixed_width = 0 if _pads_to_longest(trainer.data_collator, rows) else mask.shape[1]
        return mask.shape[1] == self._fixed_width

    def _probe_for_foreign_collator(self, trainer: transformers.Trainer, model: torch.nn.Module) -> ModelFacts | None:
        """What the probe finds with the Trainer's own tokenizer, if it has one."""
        if not is_tokenizer(tok := trainer.processing_class):
            return None
        try:
            vocabulary = setup_of(as_hfpad_tokenizer(tok), "Trainer").vocabulary
        except HfpadError:  # The tokenizer needs more than text.
            return None
        read_last_token(model, vocabulary.tokenizer)
        strategy = (foreign_policy(trainer.data_collator) or Policy()).padding.strategy
        if strategy == "free" or runs_flat(trainer):
            return None
        facts = as_run(probed_facts(model, probe_tokens(vocabulary)), model)
        # The collator's side is unknown until it makes a batch, so warn only if padding on either side matters.
        is_new = self._disturbed is None and strategy == "longest"
        if is_new and facts.left_difference and (caution := facts.caution("right")):
            warn(caution)
        return facts

    def _try(self, trainer: transformers.Trainer, model: torch.nn.Module) -> None:
        circumstances, tok, facts = _circumstances(model), collators_tokenizer(trainer), None
        collator, is_free, share = trainer.data_collator, runs_flat(trainer), trainer.share_prefixes
        with trainer.accelerator.autocast():
            _check_causal(trainer, model)
            if tok is not None:
                tok.configure(model)
                facts = collator.setup.facts
            elif not isinstance(collator, Collator):
                facts = self._probe_for_foreign_collator(trainer, model)
            if is_free or (share is False and shares_prefixes(model)):
                neftune = bool(trainer.args.neftune_noise_alpha)
                padding_free_for_training(model, share, neftune=neftune, own_loss=has_own_loss(trainer))
                if share:
                    share_prefixes_beside(trainer)
                if tok is not None and facts and facts != as_run(facts, model):
                    tok.configure(model)
            elif facts and facts.is_decoder and facts.is_exact("left") and _may_pad_left(trainer):
                self._sees_left_padding = sees_left_padding(model)
        sides = ("left", "right") if tok is None else (collator.setup.side,)
        self._disturbed = facts if facts and any(map(facts.minds_padding, sides)) and not is_free else None
        self._tried = {circumstances, *(self._tried or ())}


def _check_causal(trainer: transformers.Trainer, model: torch.nn.Module) -> None:
    """Refuse a model that would be trained on next tokens which it sees. Only one whose config hints so is tried."""
    config = unwrap(model).config
    is_encoder = getattr(config, "is_decoder", None) is False and not is_decoder(config)
    if not (is_encoder or getattr(config, "is_causal", None) is False) or has_own_loss(trainer):
        return
    if head_of(model).loss == "next_tokens" and looks_ahead(model):
        raise HfpadError(
            f"This {type(unwrap(model)).__name__} sees the tokens that it is to predict, so it would learn to copy "
            f"them. Load it with {'is_decoder' if is_encoder else 'is_causal'}=True; or train a masked language model, "
            "with AutoModelForMaskedLM and tasks.MaskedLM."
        )


class TokenAligner(transformers.TrainerCallback):
    """Gives the model the tokenizer's special tokens and the chat template's stop tokens, whatever the collator.

    The Trainer aligns special tokens only with a stock tokenizer, which `PolicyTokenizer` is not. In transformers 5.6
    it also erases the model's pad id if that tokenizer has none, though the collator pads with a fallback.
    """

    def __init__(self, collators_tokenizer: Any | None) -> None:
        self._collators_tokenizer = collators_tokenizer

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        model, tok = kwargs["model"], kwargs["processing_class"]
        stock = setup_of(tok, "Trainer").vocabulary.tokenizer if is_hfpad_tokenizer(tok) else tok
        if stock is not tok and not isinstance(tok, transformers.PreTrainedTokenizerBase) and hasattr(model, "config"):
            align_special_tokens(model, stock)
        if self._collators_tokenizer is not None and find_model(model) is not None and own_pad_id(model) is None:
            set_pad_token(model, setup_of(self._collators_tokenizer, "Trainer").pad_id)
        if isinstance(stock, transformers.PreTrainedTokenizerBase):
            add_stop_tokens(model, stock)


def _may_pad_left(trainer: transformers.Trainer) -> bool:
    collator = trainer.data_collator
    if isinstance(collator, Collator):
        return collator.setup.side == "left"
    holders = (collator, getattr(collator, "tokenizer", None), trainer.processing_class)
    return any(getattr(holder, "padding_side", None) == "left" for holder in holders)


def _pads_to_longest(collator: Any, dataset: Any) -> bool:
    """Whether a stock collator is given no width, and rows of several lengths."""
    is_stock = type(collator).__module__.startswith("transformers.")
    is_indexed = isinstance(dataset, Sized) and not isinstance(dataset, Mapping | torch.utils.data.IterableDataset)
    if not is_stock or not is_indexed or getattr(collator, "padding", None) == "max_length":
        return False
    rows = (dataset[number] for number in range(min(len(dataset), 100)))
    return len({len(row.get("input_ids", ())) for row in rows if isinstance(row, Mapping)}) > 1


def _first_position(trainer: transformers.Trainer) -> int | None:
    return None if collators_tokenizer(trainer) is None else trainer.data_collator.setup.first_position


def _circumstances(model: torch.nn.Module) -> tuple[torch.device, torch.dtype]:
    weight = next(model.parameters())
    return weight.device, weight.dtype
