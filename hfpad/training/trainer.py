"""Trainers whose results do not depend on how the rows were batched."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

from hfpad import _compat
from hfpad._compat import overriding
from hfpad.batches.batch import Batch
from hfpad.errors import HfpadError, check_type, cite
from hfpad.loading.batching import checked_max_tokens
from hfpad.loading.loader import Loader
from hfpad.modeling.facts.heads import decoder_inputs_for
from hfpad.modeling.facts.model_facts import find_model, unwrap
from hfpad.modeling.padding_free.flattening import shares_prefixes
from hfpad.modeling.padding_free.prefix_sharing import borrowed_tokens
from hfpad.tasks.base import Task
from hfpad.training.by_example import by_example, check_evaluation_sets, checked_metrics, rows_of, with_rows
from hfpad.training.collators import choose_collator, collators_tokenizer
from hfpad.training.dataloaders import Loaders
from hfpad.training.evaluation import Evaluation
from hfpad.training.labels import LabelContract, head_to_note
from hfpad.training.meter import Meter, countable, size_of
from hfpad.training.objective import Objective, has_own_loss, head_of
from hfpad.training.placement import Placement, TokenAligner, runs_flat
from hfpad.training.prompts import continue_prompts
from hfpad.training.ranks import check_same_rows, checksum_of, is_sharded, is_spread, ranks_per_batch, uneven_gathering
from hfpad.training.resuming import EpochKeeper
from hfpad.training.saved_settings import save_beside_adapter, save_settings
from hfpad.training.span_logits import span_loss, without_padded_spans
from hfpad.training.speech_batches import Speech
from hfpad.training.target_logits import TargetLogits, obstacle_in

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
        head_at_targets: In steps that need only a language model's loss, make logits only at the targets, a chunk at a
            time. The loss and the gradients are the same.
        task, pad_values: For the `Collator`. The task is by default the one in each dataset's record.
    """

    data_collator: Any
    _step_weight = 0  # of the step in progress, over all ranks
    _resumed_from: str | None = None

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
        self._placement, self._target_logits = Placement(), TargetLogits()
        self._keeper, self._meter = EpochKeeper(), Meter()
        if type(self).__init__ is TrainerMixin.__init__ and isinstance(self, Trainer | Seq2SeqTrainer):
            _check_stock_arguments(self, *args, **kwargs)
        if "compute_metrics" in kwargs:
            kwargs["compute_metrics"] = checked_metrics(kwargs["compute_metrics"])
        super().__init__(*args, **kwargs)
        _compat.check_private_names(self)
        self.data_collator = choose_collator(self, [*args, *kwargs.values()], task, pad_values)
        self._configure(self.model)
        check_evaluation_sets(self)
        self.add_callback(self._keeper)
        self.add_callback(TokenAligner(collators_tokenizer(self)))

    def call_model_init(self, trial: Any = None) -> torch.nn.Module:
        model = super().call_model_init(trial)
        if hasattr(self, "data_collator"):  # not yet in the stock `__init__`
            self._configure(model)
        return model

    def _configure(self, model: torch.nn.Module) -> None:
        self._head = head_of(model)
        if find_model(model) is not None:
            self._placement.adopt(self, model)
        self._speech = Speech.of(model, may_split=not is_spread(self))
        self._labels = LabelContract(model, has_own_loss=has_own_loss(self))
        self._labels.relabel(self.train_dataset, self.data_collator, is_training=True)
        save_settings(model, self.train_dataset, getattr(self.data_collator, "tokenizer", self.processing_class))

    @property
    def _loaders(self) -> Loaders:
        return Loaders(self, self._head, self._labels, self._speech)

    def get_train_dataloader(self) -> Any:
        loader = self._loaders.for_training(super().get_train_dataloader)
        keeps_place = not self.args.ignore_data_skip and ranks_per_batch(self) == 1
        checkpoint = self._resumed_from if keeps_place else None
        return self._keeper.follow(loader, checkpoint, self.args.gradient_accumulation_steps)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        chosen = self.eval_dataset if eval_dataset is None else eval_dataset
        dataset = self.eval_dataset[chosen] if isinstance(chosen, str) else chosen
        stock = partial(super().get_eval_dataloader, eval_dataset)
        return with_rows(self._loaders.of(dataset, stock, predicts=self.compute_metrics is not None), dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        stock = partial(super().get_test_dataloader, test_dataset)
        return with_rows(self._loaders.of(test_dataset, stock, predicts=True), test_dataset)

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        super().save_model(output_dir, *args, **kwargs)
        if self.args.should_save:
            save_beside_adapter(self.model, output_dir or self.args.output_dir)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        is_latest = resume_from_checkpoint is True
        self._resumed_from = get_last_checkpoint(self.args.output_dir) if is_latest else resume_from_checkpoint or None
        self._meter = Meter()
        self._target_logits.begin_run(self.model)
        is_kept = self.model_init is None  # Otherwise the model is replaced, and between Optuna's trials it is None.
        if self.args.world_size > 1 and is_kept and self.model_wrapped is self.model and not is_sharded(self):
            # Evaluating marks a model as prepared. It would not be wrapped in DDP, and ranks would share no gradients.
            setattr(self.model, _compat.PREPARED, False)
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> Any:
        """Take a step's batches, and count their targets and tokens over all ranks."""
        batches, stock_count = super().get_batch_samples(epoch_iterator, num_batches, device)
        objective = Objective.of(self, self._head)
        own = totals = torch.tensor([(0,) * 5, *(self._counts_of(batch, objective) for batch in batches)]).sum(0)
        if objective.ranks > 1:
            totals = self.accelerator.reduce(own.to(device, copy=True), "sum")
        checksum, self._step_weight, *tokens = totals.tolist()
        check_same_rows(int(own[0]), checksum, objective.ranks)
        self._meter.add([count // ranks_per_batch(self) for count in tokens])
        if objective.is_left_to_stock:
            return batches, stock_count
        # Where a stream ends in the middle of a step, older releases do not take it, and carry its gradients over.
        missing = num_batches - len(batches) if batches and self._keeper.loader is not None else 0
        return [_NO_BATCH] * missing + batches, objective.count(self._step_weight, device)

    def _counts_of(self, batch: Any, objective: Objective) -> tuple[int, ...]:
        """A batch's checksum and weight, and the tokens that the `Meter` counts."""
        borrowed = borrowed_tokens(self.model, batch) if self._shares_prefixes else 0
        return checksum_of(batch), objective.weight(batch), *size_of(batch, skips_padding=runs_flat(self)), borrowed

    def training_step(self, model: torch.nn.Module, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        """The stock step, on this micro-batch's share of the step's loss."""
        if inputs is _NO_BATCH:
            return torch.zeros((), device=self.args.device)
        objective, compute_loss = Objective.of(self, self._head), self.compute_loss
        weight, flags = objective.weight(inputs), _compat.not_dividing() if objective.applies_shares else {}

        def weighted_loss(*args: Any, **kwargs: Any) -> torch.Tensor:
            return objective.for_backward(compute_loss(*args, **kwargs), weight, self._step_weight)

        with self._running(inputs, weighted_loss, is_loss_only=True), overriding(self, **flags):
            return super().training_step(model, inputs, num_items_in_batch)

    @contextlib.contextmanager
    def _running(self, batch: Any, compute_loss: Callable[..., Any], *, is_loss_only: bool) -> Iterator[None]:
        """What surrounds a stock step of training or evaluation."""
        self._placement.before_step(self, batch)
        if self.args.accelerator_config.non_blocking and isinstance(batch, Batch):
            batch.to(self.args.device, non_blocking=True)  # as accelerate's loaders do
        with contextlib.ExitStack() as stack:
            if is_loss_only and self.head_at_targets and self._head.loss in ("tokens", "next_tokens"):
                kinds = type(self).__mro__
                obstacle = obstacle_in(self, kinds[kinds.index(TrainerMixin) :])
                stack.enter_context(self._target_logits.only(self.model, obstacle, self.accelerator.autocast))
            if self._speech:
                stack.enter_context(self._speech.unpadded(batch, self._head))
            with overriding(self, compute_loss=compute_loss), uneven_gathering(self.accelerator):
                yield

    def compute_loss(
        self, model: torch.nn.Module, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        labels = inputs.get("labels")
        if self.label_smoother is not None and torch.is_tensor(labels) and labels.is_floating_point():
            raise HfpadError("label_smoothing_factor needs class ids, and these labels are floats. Set it to 0.")
        takes_labels_away = self.label_smoother is not None or self.compute_loss_func is not None
        needs_shift = takes_labels_away and torch.is_tensor(labels) and "decoder_input_ids" not in inputs
        if needs_shift and (shifted := decoder_inputs_for(self.model, labels)) is not None:
            inputs["decoder_input_ids"] = shifted
        is_span_task = "start_positions" in inputs and num_items_in_batch is None
        try:
            result = super().compute_loss(
                model, inputs, return_outputs=return_outputs or is_span_task, num_items_in_batch=num_items_in_batch
            )
        except ValueError as error:
            if labels is None and "did not return a loss" in str(error):
                raise HfpadError(
                    f"The batch has no labels, only {list(inputs)}. Give the task its label column; or for a language "
                    "model's rows that have no record, pass task= to the Trainer, as in task='causal_lm' or "
                    "task=tasks.MaskedLM()."
                ) from error
            raise
        loss, output = result if return_outputs or is_span_task else (result, None)
        if is_span_task and (masked_loss := span_loss(output, inputs)) is not None:
            loss = masked_loss
        return (loss, output) if return_outputs else loss

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        self._meter.write_to(logs, shares_prefixes=self._shares_prefixes)
        super().log(logs, *args, **kwargs)

    @property
    def _shares_prefixes(self) -> bool:
        return find_model(self.model) is not None and shares_prefixes(self.model)

    def _track_num_input_tokens(self, inputs: Any) -> None:
        super()._track_num_input_tokens(countable(inputs, self.args.include_num_input_tokens_seen))

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        self._target_logits.begin_run(self.model)
        return super().evaluate(*args, **kwargs)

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
        with by_example(self, dataloader, description):
            return self._in_order(loop, dataloader, metric_key_prefix) if isinstance(dataloader, Loader) else loop()

    def _in_order(self, loop: Callable[[], Any], dataloader: Loader, metric_key_prefix: str) -> Any:
        head = head_to_note(self.model, rows_of(dataloader))
        blank, with_losses = self._speech.blank if self._speech else None, "loss" in self.args.include_for_metrics
        evaluation = Evaluation(Objective(self._head), dataloader, self.args.process_index, blank, head)
        metrics = self.compute_metrics and partial(evaluation.metrics, self.compute_metrics, with_losses)
        step, gathering = partial(evaluation.step, self.prediction_step), _compat.gathering_with(evaluation.gather)
        with overriding(self, prediction_step=step, compute_metrics=metrics, **gathering), self._meter.paused():
            return evaluation.finish(loop(), f"{metric_key_prefix}_loss")

    def prediction_step(
        self, model: torch.nn.Module, inputs: Any, prediction_loss_only: bool, ignore_keys: Any = None, **options: Any
    ) -> Any:
        """The stock step, with the batch's own loss, and predictions that its padding has no part in."""
        generates = getattr(self.args, "predict_with_generate", False) and not prediction_loss_only
        if generates and self._speech:
            self._speech.check_generation(inputs)
        has_vocabulary = collators_tokenizer(self) is not None
        has_prompts = generates and has_vocabulary and not unwrap(self.model).config.is_encoder_decoder
        objective, compute_loss = Objective.of(self, self._head), self.compute_loss
        weight, is_loss_only = objective.weight(inputs), prediction_loss_only or has_prompts

        def loss_alone(*args: Any, **kwargs: Any) -> Any:
            if not objective.is_left_to_stock:
                kwargs["num_items_in_batch"] = objective.count_alone(weight, self.args.device)
            return compute_loss(*args, **kwargs)

        loss = logits = labels = None
        with self._running(inputs, loss_alone, is_loss_only=is_loss_only):
            if not has_prompts or "labels" in inputs:
                step = super().prediction_step
                loss, logits, labels = step(model, inputs, is_loss_only, ignore_keys=ignore_keys, **options)
        if has_prompts:
            logits, labels = continue_prompts(self, inputs, options or _compat.generation_arguments(self))
        if "start_positions" in self.label_names:
            logits = without_padded_spans(logits, inputs.get("attention_mask"))
        if self._speech:
            self._speech.cut(logits, inputs)
        return None if loss is None else objective.per_term(loss, weight), logits, labels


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
