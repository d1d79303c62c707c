"""Trainers whose results do not depend on how the rows were batched."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, Literal

import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

from hfpad.chat.stopping import add_stop_tokens
from hfpad.collating.collator import Collator
from hfpad.data.foreign_rows import schema_of_head
from hfpad.encoding.holder import is_hfpad_tokenizer, setup_of
from hfpad.errors import HfpadError, check_type, cite
from hfpad.loading.batching import checked_max_tokens
from hfpad.modeling.facts.ctc import CTC_LABELS, ctc_reduction
from hfpad.modeling.facts.model_facts import ModelFacts, find_model
from hfpad.modeling.pad_token import own_pad_id, set_pad_token
from hfpad.schema import Schema
from hfpad.tasks.base import Task
from hfpad.tokenizer import as_hfpad_tokenizer
from hfpad.training import internals
from hfpad.training.collators import ExtractorCollator, extractor_for, has_default_collator
from hfpad.training.dataloaders import LoaderMixin
from hfpad.training.evaluation import EvaluationMixin
from hfpad.training.labels import LabelContract
from hfpad.training.losses import LossMixin
from hfpad.training.placement import PlacementMixin
from hfpad.training.progress import Meter
from hfpad.training.prompts import PromptMixin
from hfpad.training.resuming import EpochKeeper
from hfpad.training.speech_batches import Speech
from hfpad.training.tagger_words import save_word_rule
from hfpad.training.target_logits import TargetLogitsMixin


class TrainerMixin(
    LoaderMixin, LossMixin, EvaluationMixin, PlacementMixin, PromptMixin, TargetLogitsMixin, internals.TokenCountMixin
):
    """hfpad's batching and losses, for any Trainer: `class Mine(TrainerMixin, OtherTrainer)`.

    A step's loss and the evaluation loss are means over real examples or target tokens, however those were split among
    micro-batches and ranks. `predict` and `evaluate` keep the dataset's order. Other arguments go to the other Trainer
    as they are. With `processing_class=tok` it needs no collator, and one that a subclass makes stays.

    Args:
        max_tokens: Group by length, and fill each batch up to this many padded tokens. It takes the place of the
            per-device batch sizes. Under `Padding("free")` it counts real tokens, and the model goes through
            `padding_free`. `"auto"` is the budget that gives about as many steps as the batch size would.
        quadratic_length: See `LengthBatchSampler`.
        share_prefixes: See `padding_free`. By default prefixes are shared under `Padding("free")`, except with NEFTune,
            or with dropout under a loss of your own.
        head_at_targets: In steps that need only a language model's loss, make logits only at the targets, a chunk at a
            time. The loss and the gradients are the same.
        task, pad_values: For the `Collator`. The task is by default the one in each dataset's record.
    """

    data_collator: Any

    def __init__(
        self,
        *args: Any,
        max_tokens: int | Literal["auto"] | None = None,
        quadratic_length: int | None = None,
        share_prefixes: bool | None = None,
        head_at_targets: bool = True,
        task: Task | str | None = None,
        pad_values: Mapping[str, float] | None = None,
        **kwargs: Any,
    ) -> None:
        self.max_tokens, self.quadratic_length = checked_max_tokens(max_tokens), quadratic_length
        self.share_prefixes, self.head_at_targets = share_prefixes, head_at_targets
        if type(self).__init__ is TrainerMixin.__init__ and isinstance(self, Trainer | Seq2SeqTrainer):
            _check_stock_arguments(self, *args, **kwargs)
        super().__init__(*args, **kwargs)
        internals.check(self)
        tok, is_default = self.processing_class, has_default_collator(self, [*args, *kwargs.values()])
        if is_default and (is_hfpad_tokenizer(tok) or isinstance(tok, transformers.PreTrainedTokenizerBase)):
            own = as_hfpad_tokenizer(tok)
            own = own.with_policy(setup_of(own, "Trainer").asked)  # a copy, which learns about the model
            self.data_collator = Collator(own, task=task, pad_values=pad_values)
        elif task is not None or pad_values is not None:
            raise HfpadError("task and pad_values are for the Trainer's own collator. Pass processing_class=tok alone.")
        elif is_default and (extractor := extractor_for(self.model, tok)):
            self.data_collator = ExtractorCollator(extractor)
        self._configure(self.model)
        self._keeper = EpochKeeper()
        self.add_callback(self._keeper)
        self.add_callback(_TokenAligner(self._collators_tokenizer))
        self._meters = {"loss": Meter(), "train_loss": Meter()}  # since the last log with that key

    def call_model_init(self, trial: Any = None) -> Any:
        model = super().call_model_init(trial)
        if hasattr(self, "data_collator"):
            self._configure(model)
        return model

    def _configure(self, model: Any) -> None:
        self._head = Schema()
        if find_model(model) is not None:
            self._head = CTC_LABELS if ctc_reduction(model) else schema_of_head(ModelFacts.of(model))
            self._adopt(model)
        is_spread = self.is_fsdp_enabled or self.is_deepspeed_enabled or self.args.n_gpu > 1
        self._speech = Speech.of(model, may_split=not is_spread)
        self._labels = LabelContract(model, has_own_loss=self._has_own_loss)
        self._labels.relabel(self.train_dataset, self.data_collator, is_training=True)
        save_word_rule(model, self.train_dataset, getattr(self.data_collator, "tokenizer", self.processing_class))

    @property
    def _has_own_loss(self) -> bool:
        return self.compute_loss_func is not None or not self._has_stock_loss

    @property
    def _has_stock_loss(self) -> bool:
        owners = {kind for kind in type(self).__mro__ if "compute_loss" in vars(kind)}
        return owners == {LossMixin, transformers.Trainer}

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        is_latest = resume_from_checkpoint is True
        self._resumed_from = get_last_checkpoint(self.args.output_dir) if is_latest else resume_from_checkpoint or None
        self._meters = {key: Meter() for key in self._meters}
        is_sharded = self.is_fsdp_enabled or self.is_deepspeed_enabled
        is_kept = self.model_init is None  # Otherwise the model is replaced, and between Optuna's trials it is None.
        if self.args.world_size > 1 and is_kept and self.model_wrapped is self.model and not is_sharded:
            internals.allow_wrapping(self.model)  # or each rank would keep its gradients to itself
        return super().train(resume_from_checkpoint, *args, **kwargs)


def _check_stock_arguments(trainer: Any, /, model: Any = None, args: Any = None, *_: Any, **others: Any) -> None:
    """Refuse the values on which the stock Trainer fails without saying why."""
    if model is not None or others.get("model_init") is None:
        check_type("model", model, torch.nn.Module, "a model, such as AutoModel.from_pretrained(name)")
    if isinstance(trainer, transformers.Seq2SeqTrainer) and not hasattr(args, "generation_config"):
        raise HfpadError(f"args must be Seq2SeqTrainingArguments, not {cite(args)}.")
    check_type("args", args, transformers.TrainingArguments | None, "TrainingArguments")
    for name in ("train_dataset", "eval_dataset"):
        if not hasattr(dataset := others.get(name), "__getitem__"):
            check_type(name, dataset, Iterable | None, "a dataset")


class _TokenAligner(transformers.TrainerCallback):
    """Gives the model the tokenizer's special tokens and the chat template's stop tokens, whatever the collator.

    The Trainer aligns special tokens only with a stock tokenizer, which `PolicyTokenizer` is not. In transformers 5.6
    it also erases the model's pad id if that tokenizer has none, though the collator pads with a fallback.
    """

    def __init__(self, collators_tokenizer: Any | None) -> None:
        self._collators_tokenizer = collators_tokenizer

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        model, tok = kwargs["model"], kwargs["processing_class"]
        is_skipped = is_hfpad_tokenizer(tok) and not isinstance(tok, transformers.PreTrainedTokenizerBase)
        stock = setup_of(tok, "Trainer").vocabulary.tokenizer if is_hfpad_tokenizer(tok) else tok
        if is_skipped and hasattr(model, "config"):
            internals.align_special_tokens(model, stock)
        if self._collators_tokenizer is not None and find_model(model) is not None and own_pad_id(model) is None:
            set_pad_token(model, setup_of(self._collators_tokenizer, "Trainer").pad_id)
        if isinstance(stock, transformers.PreTrainedTokenizerBase):
            add_stop_tokens(model, stock)


class Trainer(TrainerMixin, transformers.Trainer):
    """`transformers.Trainer`, with what `TrainerMixin` describes."""


class Seq2SeqTrainer(TrainerMixin, transformers.Seq2SeqTrainer):
    """`transformers.Seq2SeqTrainer`, with what `TrainerMixin` describes."""
