"""Trainers whose results do not depend on how the rows were batched."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

from hfpad import _compat
from hfpad._compat import overriding
from hfpad.errors import HfpadError, check_int, check_type, cite
from hfpad.ledger import Ledger
from hfpad.loading.batching import checked_max_tokens
from hfpad.loading.loader import Loader
from hfpad.modeling.facts.model_facts import find_model, unwrap
from hfpad.tasks.base import Task
from hfpad.training.by_example import by_example, check_evaluation_sets, checked_metrics, rows_of, with_rows
from hfpad.training.class_weights import ClassWeights, weights_by_class
from hfpad.training.collators import choose_collator, collators_tokenizer
from hfpad.training.dataloaders import Loaders
from hfpad.training.evaluation import Evaluation, keys_not_by_row
from hfpad.training.labels import LabelContract, head_to_note
from hfpad.training.meter import Meter, countable, is_sharing
from hfpad.training.objective import has_own_loss, head_of, is_overridden
from hfpad.training.other_trainers import refuse_options, why_left_alone
from hfpad.training.own_loss import LossUnit
from hfpad.training.placement import Placement, TokenAligner
from hfpad.training.prompts import continue_prompts
from hfpad.training.ranks import is_sharded, is_spread, ranks_per_batch
from hfpad.training.resuming import EpochKeeper
from hfpad.training.rollouts import sharing_prompts
from hfpad.training.saved_settings import save_beside_adapter, save_settings
from hfpad.training.span_logits import without_padded_spans
from hfpad.training.speech_batches import Speech
from hfpad.training.step_runner import StepRunner
from hfpad.training.trainer_loss import TrainerLoss
from hfpad.training.trl_cuts import Cuts

_Trainer: Any = transformers.Trainer if TYPE_CHECKING else object
_NO_BATCH = {"input_ids": torch.zeros(0, 0, dtype=torch.int64)}


class TrainerMixin(_Trainer):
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
        global_batch_size: The examples in a step, over all ranks. It takes the place of `gradient_accumulation_steps`:
            the batch size or `max_tokens` then says only how much runs at once.
        loss_unit: What a `compute_loss` of your own is a mean over: `"token"`, `"row"` or `"example"`. By default that
            is found by trial.
        class_weights: A weight for each class, as a list or by label name; or `"balanced"`.
        head_at_targets: In steps that need only a language model's loss, make logits only at the targets, a chunk at a
            time. The loss and the gradients are the same.
        task, pad_values: For the `Collator`. The task is by default the one in each dataset's record.
    """

    data_collator: Any
    _resumed_from: str | None = None

    def __init__(
        self,
        *args: Any,
        max_tokens: int | Literal["auto"] | None = None,
        quadratic_length: int | None = None,
        share_prefixes: bool | None = None,
        global_batch_size: int | None = None,
        loss_unit: LossUnit = None,
        class_weights: ClassWeights = None,
        head_at_targets: bool = True,
        task: Task | str | None = None,
        pad_values: Mapping[str, float] | None = None,
        **kwargs: Any,
    ) -> None:
        self.max_tokens, self.quadratic_length = checked_max_tokens(max_tokens), quadratic_length
        self.share_prefixes, self.head_at_targets = share_prefixes, head_at_targets
        self.global_batch_size = (
            None if global_batch_size is None else check_int("global_batch_size", global_batch_size)
        )
        # Not as attributes of these names, which many subclasses have.
        self._given: dict[str, Any] = {"loss_unit": loss_unit, "class_weights": class_weights}
        self._placement, self._keeper, self._meter, self._cuts = Placement(), EpochKeeper(), Meter(), Cuts()
        if type(self).__init__ is TrainerMixin.__init__ and isinstance(self, Trainer | Seq2SeqTrainer):
            _check_stock_arguments(self, *args, **kwargs)
        if "compute_metrics" in kwargs:
            kwargs["compute_metrics"] = checked_metrics(kwargs["compute_metrics"])
        if global_batch_size:
            args, kwargs = tuple(map(_unaccumulated, args)), {name: _unaccumulated(kwargs[name]) for name in kwargs}
        super().__init__(*args, **kwargs)
        _compat.check_private_names(self)
        self._left_alone = why_left_alone(self, self._bases)
        if self._left_alone:
            batching = {"max_tokens": max_tokens, "global_batch_size": global_batch_size}
            refuse_options(self, self._left_alone, **batching, **self._given, task=task, pad_values=pad_values)
        else:
            self.data_collator = choose_collator(self, [*args, *kwargs.values()], task, pad_values)
            self.add_callback(TokenAligner(collators_tokenizer(self)))
        self._configure(self.model)
        self._cuts.count_elsewhere(self, [*args, *kwargs.values()])
        check_evaluation_sets(self)
        self.add_callback(self._keeper)

    @property
    def ledger(self) -> Ledger:
        """What the other Trainer has itself cut or dropped of its datasets, as TRL's do at their `max_length`."""
        return self._cuts.ledger

    @property
    def _bases(self) -> tuple[type, ...]:
        """The classes that come after the mixin."""
        return type(self).__mro__[type(self).__mro__.index(TrainerMixin) + 1 :]

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """TRL's hook, in which it tokenizes and cuts."""
        stock = super()._prepare_dataset
        return self._cuts.count(lambda rows: stock(rows, *args, **kwargs), dataset, [*args, *kwargs.values()])

    def call_model_init(self, trial: Any = None) -> torch.nn.Module:
        model = super().call_model_init(trial)
        if hasattr(self, "_left_alone"):  # not yet in the stock `__init__`
            self._configure(model)
        return model

    def _configure(self, model: torch.nn.Module) -> None:
        if find_model(model) is not None and (self.share_prefixes or not self._left_alone):
            self._placement.adopt(self, model)
        if self._left_alone:
            return
        self._speech = Speech.of(model, may_split=not is_spread(self))
        self._labels = LabelContract(model, has_own_loss=has_own_loss(self))
        ids = getattr(self._labels.relabel(self.train_dataset, self.data_collator, is_training=True), "ids", None)
        save_settings(model, self.train_dataset, getattr(self.data_collator, "tokenizer", self.processing_class))
        weights = weights_by_class(self._given["class_weights"], model, self.train_dataset, ids)
        self._loss = TrainerLoss(self, model, self._bases, head_of(model), self._given["loss_unit"], weights)
        self._steps = StepRunner(self, self._bases, self._loss, self._placement, self._speech)

    @property
    def _loaders(self) -> Loaders:
        return Loaders(self, self._loss, self._labels, self._speech, is_overridden(self._bases, "get_train_dataloader"))

    def get_train_dataloader(self) -> Any:
        if self._left_alone:
            return super().get_train_dataloader()
        loader = self._loaders.for_training(super().get_train_dataloader)
        keeps_place = not self.args.ignore_data_skip and ranks_per_batch(self) == 1
        checkpoint = self._resumed_from if keeps_place else None
        return self._keeper.follow(loader, checkpoint, self.args.gradient_accumulation_steps)

    def get_total_train_batch_size(self, args: Any) -> int:
        return self.global_batch_size or super().get_total_train_batch_size(args)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        if self._left_alone:
            return super().get_eval_dataloader(eval_dataset)
        chosen = self.eval_dataset if eval_dataset is None else eval_dataset
        dataset = self.eval_dataset[chosen] if isinstance(chosen, str) else chosen
        stock = partial(super().get_eval_dataloader, eval_dataset)
        return with_rows(self._loaders.of(dataset, stock, predicts=self.compute_metrics is not None), dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        stock = partial(super().get_test_dataloader, test_dataset)
        return (
            stock()
            if self._left_alone
            else with_rows(self._loaders.of(test_dataset, stock, predicts=True), test_dataset)
        )

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        super().save_model(output_dir, *args, **kwargs)
        if self.args.should_save:
            save_beside_adapter(self.model, output_dir or self.args.output_dir)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        is_latest = resume_from_checkpoint is True
        self._resumed_from = get_last_checkpoint(self.args.output_dir) if is_latest else resume_from_checkpoint or None
        self._meter = Meter()
        self._begin_run(is_nested=False)
        is_kept = self.model_init is None  # Otherwise the model is replaced, and between Optuna's trials it is None.
        if self.args.world_size > 1 and is_kept and self.model_wrapped is self.model and not is_sharded(self):
            # Evaluating marks a model as prepared. It would not be wrapped in DDP, and ranks would share no gradients.
            setattr(self.model, _compat.PREPARED, False)
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> Any:
        """Take a step's batches, and count their targets and tokens over all ranks."""
        batches, stock_count = super().get_batch_samples(epoch_iterator, num_batches, device)
        if self._left_alone:
            return batches, stock_count
        loader = self.callback_handler.train_dataloader if self._keeper.loader is None else self._keeper.loader
        objective = self._steps.begin_step(batches, loader, self._meter)
        if objective.is_left_to_stock:
            return batches, stock_count
        # Where a stream ends in the middle of a step, older releases do not take it, and carry its gradients over.
        missing = num_batches - len(batches) if batches and self._keeper.loader is not None else 0
        return [_NO_BATCH] * missing + batches, self._steps.count(objective)

    def training_step(self, model: torch.nn.Module, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        """The stock step, on this micro-batch's share of the step's loss, and in parts if it does not fit."""
        if inputs is _NO_BATCH:
            return torch.zeros((), device=self.args.device)
        if not self._left_alone:
            return self._steps.train(super().training_step, model, inputs, num_items_in_batch)
        self._placement.before_step(self, inputs)
        with sharing_prompts(self, self._meter):
            return super().training_step(model, inputs, num_items_in_batch)

    def compute_loss(
        self, model: torch.nn.Module, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        stock = partial(super().compute_loss, model)
        if self._left_alone:
            return stock(inputs, return_outputs=return_outputs, num_items_in_batch=num_items_in_batch)
        return self._loss.compute(stock, inputs, return_outputs=return_outputs, count=num_items_in_batch)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        self._meter.write_to(logs, shares_prefixes=is_sharing(self))
        super().log(logs, *args, **kwargs)

    def _track_num_input_tokens(self, inputs: Any) -> None:
        super()._track_num_input_tokens(countable(inputs, self.args.include_num_input_tokens_seen))

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        self._begin_run(is_nested=self.is_in_train)
        return super().evaluate(*args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        self._begin_run(is_nested=self.is_in_train)
        return super().predict(*args, **kwargs)

    def _begin_run(self, *, is_nested: bool) -> None:
        if not self._left_alone:
            self._steps.begin_run(is_nested=is_nested)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        options = {"prediction_loss_only": prediction_loss_only, "ignore_keys": ignore_keys}
        loop = partial(super().evaluation_loop, dataloader, description, **options, metric_key_prefix=metric_key_prefix)
        if self._left_alone:
            with self._meter.paused():
                return loop()
        step = partial(self._steps.predict, dataloader, self.prediction_step)
        with by_example(self, dataloader, description), overriding(self, prediction_step=step), self._meter.paused():
            return self._in_order(loop, dataloader, metric_key_prefix) if isinstance(dataloader, Loader) else loop()

    def _in_order(self, loop: Callable[[], Any], dataloader: Loader, metric_key_prefix: str) -> Any:
        head = head_to_note(self.model, rows_of(dataloader))
        blank, with_losses = self._speech.blank if self._speech else None, "loss" in self.args.include_for_metrics
        evaluation = Evaluation(self._loss, dataloader, self.args.process_index, blank, head)
        metrics = self.compute_metrics and partial(evaluation.metrics, self.compute_metrics, with_losses)
        step, gathering = partial(evaluation.step, self.prediction_step), _compat.gathering_with(evaluation.gather)
        with overriding(self, prediction_step=step, compute_metrics=metrics, **gathering):
            return evaluation.finish(loop(), f"{metric_key_prefix}_loss")

    def prediction_step(
        self, model: torch.nn.Module, inputs: Any, prediction_loss_only: bool, ignore_keys: Any = None, **options: Any
    ) -> Any:
        """The stock step, with the batch's own loss, and predictions that its padding has no part in."""
        ignore_keys = keys_not_by_row(self) if ignore_keys is None else ignore_keys
        step = partial(super().prediction_step, model, inputs, ignore_keys=ignore_keys, **options)
        if self._left_alone:
            return step(prediction_loss_only)
        generates = getattr(self.args, "predict_with_generate", False) and not prediction_loss_only
        if generates and self._speech:
            self._speech.check_generation(inputs)
        has_vocabulary = collators_tokenizer(self) is not None
        has_prompts = generates and has_vocabulary and not unwrap(self.model).config.is_encoder_decoder
        is_loss_only, (loss, logits, labels) = prediction_loss_only or has_prompts, (None,) * 3
        with self._steps.evaluating(inputs, is_loss_only=is_loss_only) as per_term:
            if not has_prompts or "labels" in inputs:
                loss, logits, labels = step(is_loss_only)
        if has_prompts:
            logits, labels = continue_prompts(self, inputs, options or _compat.generation_arguments(self))
        if "start_positions" in self.label_names:
            logits = without_padded_spans(logits, inputs.get("attention_mask"))
        if self._speech:
            self._speech.cut(logits, inputs)
        return per_term(loss), logits, labels


def _unaccumulated(argument: Any) -> Any:
    """A Trainer's argument; if it is the `TrainingArguments`, a copy under which each batch is a step."""
    if isinstance(argument, transformers.TrainingArguments):
        argument = copy.copy(argument)
        argument.gradient_accumulation_steps = 1
    return argument


def _check_stock_arguments(
    trainer: TrainerMixin, /, model: object = None, args: Any = None, *_: Any, **others: Any
) -> None:
    """Refuse the values on which the stock Trainer fails without saying why."""
    if model is not None or others.get("model_init") is None:
        check_type("model", model, torch.nn.Module, "a model, such as AutoModel.from_pretrained(name)")
    if isinstance(trainer, transformers.Seq2SeqTrainer) and not hasattr(args, "generation_config"):
        raise HfpadError(f"args must be Seq2SeqTrainingArguments, not {cite(args)}.")
    check_type("args", args, transformers.TrainingArguments | None, "TrainingArguments")
    for name in ("train_dataset", "eval_dataset"):
        if not hasattr(dataset := others.get(name), "__getitem__"):
            check_type(name, dataset, Iterable | None, "a dataset")


class Trainer(TrainerMixin, transformers.Trainer):
    """`transformers.Trainer`, with what `TrainerMixin` describes."""


class Seq2SeqTrainer(TrainerMixin, transformers.Seq2SeqTrainer):
    """`transformers.Seq2SeqTrainer`, with what `TrainerMixin` describes."""
