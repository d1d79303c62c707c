"""Trainers whose results do not depend on how the rows were batched."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sized
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import transformers
from accelerate.utils import gather_object
from transformers.trainer_utils import get_last_checkpoint

from hfpad.collating.collator import Collator, for_dataset, never_flat
from hfpad.data.foreign_rows import schema_of_head
from hfpad.data.record import declared_schema
from hfpad.errors import HfpadError, check_int, warn
from hfpad.loading.batching import Batching
from hfpad.loading.gather import is_packed, is_stored, lacks_targets
from hfpad.loading.loader import Loader, budget_schema
from hfpad.modeling.facts import ModelFacts, find_model
from hfpad.modeling.flattening import padding_free
from hfpad.policies import Policy
from hfpad.schema import IGNORE, Schema
from hfpad.tasks.base import Task
from hfpad.tokenizer import PolicyTokenizer
from hfpad.training import internals
from hfpad.training.evaluation import Evaluation
from hfpad.training.labels import LabelContract, Relabelled
from hfpad.training.losses import has_spans, span_loss, weight_of
from hfpad.training.progress import Meter, size_of
from hfpad.training.resuming import EpochKeeper

_Base: Any = transformers.Trainer if TYPE_CHECKING else object
_NO_BATCH = {"input_ids": torch.zeros(0, 0, dtype=torch.int64)}


class TrainerMixin(_Base):
    """hfpad's batching and losses, for any Trainer: `class Mine(TrainerMixin, OtherTrainer)`.

    A step's loss and the evaluation loss are means over real examples or target tokens, however those were split among
    micro-batches and ranks. `predict` and `evaluate` keep the dataset's order. Other arguments are the Trainer's own;
    with `processing_class=tok` it needs no collator.

    Args:
        max_tokens: Group by length, and fill each batch up to this many padded tokens. It takes the place of the
            per-device batch sizes. Under `Padding("free")` it counts real tokens, and the model goes through
            `padding_free`.
        quadratic_length: See `LengthBatchSampler`.
        task, pad_values: For the `Collator`. The task is by default the one in each dataset's record.
    """

    compute_metrics: Any

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        data_collator: Any = None,
        *others: Any,
        max_tokens: int | None = None,
        quadratic_length: int | None = None,
        task: Task | str | None = None,
        pad_values: Mapping[str, float] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(model, args, data_collator, *others, **kwargs)
        internals.check(self)
        self.max_tokens = None if max_tokens is None else check_int("max_tokens", max_tokens)
        self.quadratic_length = quadratic_length
        tok = self.processing_class
        if data_collator is None and isinstance(tok, PolicyTokenizer | transformers.PreTrainedTokenizerBase):
            own = tok.with_policy(tok.policy) if isinstance(tok, PolicyTokenizer) else PolicyTokenizer(tok)
            self.data_collator = Collator(own, task=task, pad_values=pad_values)
        elif task is not None or pad_values is not None:
            raise HfpadError("task and pad_values are for the Trainer's own collator. Pass processing_class=tok alone.")
        self._configure(self.model)
        self._keeper = EpochKeeper()
        self.add_callback(self._keeper)
        self._resumed_from: str | None = None
        self._evaluation: Evaluation | None = None
        self._step_weight = 0
        self._has_own_loader = self._has_compared_streams = False
        self._meters = {"loss": Meter(), "train_loss": Meter()}  # since the last log with that key

    def call_model_init(self, trial: Any = None) -> Any:
        model = super().call_model_init(trial)
        if hasattr(self, "data_collator"):
            self._configure(model)
        return model

    def _configure(self, model: Any) -> None:
        self._head = Schema()
        if find_model(model) is not None:
            self._head = schema_of_head(ModelFacts.of(model))
            if isinstance(self.data_collator, Collator):
                self.data_collator.tokenizer.configure(model)
            if self._is_free:
                with self.accelerator.autocast():
                    padding_free(model)
        has_own_loss = self.compute_loss_func is not None or not self._has_stock_loss
        self._labels = LabelContract(model, has_own_loss=has_own_loss)
        self._labels.relabel(self.train_dataset, self.data_collator, is_training=True)

    @property
    def _has_stock_loss(self) -> bool:
        owners = {kind for kind in type(self).__mro__ if "compute_loss" in vars(kind)}
        return owners == {TrainerMixin, transformers.Trainer}

    @property
    def _is_free(self) -> bool:
        tok = self.data_collator.tokenizer if isinstance(self.data_collator, Collator) else self.processing_class
        return isinstance(tok, PolicyTokenizer) and tok.policy.padding.strategy == "free"

    # Batches

    def get_train_dataloader(self) -> Any:
        dataset, args = self.train_dataset, self.args
        if isinstance(dataset, Sized) and not len(dataset):
            raise HfpadError("The training set has no rows. Check what was filtered out or skipped.")
        if is_stored(dataset) and lacks_targets(dataset):
            raise HfpadError("Every label of the training set is -100, so there is no token to train on.")
        loader = self._loader(dataset, super().get_train_dataloader, is_training=True)
        for each in self.eval_dataset.values() if isinstance(self.eval_dataset, Mapping) else [self.eval_dataset]:
            self._labels.relabel(each, self.data_collator)  # Fail before the first step, not at the first evaluation.
        self._has_own_loader = isinstance(loader, Loader)
        if not self._has_own_loader:
            return loader
        checkpoint = None if args.ignore_data_skip else self._resumed_from
        return self._keeper.follow(loader, checkpoint, args.gradient_accumulation_steps)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        chosen = self.eval_dataset if eval_dataset is None else eval_dataset
        dataset = self.eval_dataset[chosen] if isinstance(chosen, str) else chosen
        stock = partial(super().get_eval_dataloader, eval_dataset)
        return self._loader(dataset, stock, predicts=self.compute_metrics is not None)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return self._loader(test_dataset, partial(super().get_test_dataloader, test_dataset), predicts=True)

    def _loader(
        self, dataset: Any, stock: Callable[[], Any], *, is_training: bool = False, predicts: bool = False
    ) -> Any:
        """hfpad's loader, or the `stock` one where the user asked for something that only it does."""
        args = self.args
        collate: Any = self.data_collator
        policy, schema = Policy(), declared_schema(dataset) if self._head.loss is None else self._head
        if is_own := isinstance(collate, Collator):
            collate = for_dataset(collate, dataset)
            if predicts and not args.prediction_loss_only:
                if is_packed(dataset):
                    raise HfpadError(
                        "Predictions are one to a row, and these rows are packed. Leave this set unpacked."
                    )
                collate = never_flat(collate)
            policy, schema = collate.setup.policy, budget_schema(collate)
        collate = self._labels.relabel(dataset, collate, is_training=is_training)

        strategy = getattr(args, "train_sampling_strategy", "random")
        by_length = bool(self.max_tokens or strategy == "group_by_length" or getattr(args, "group_by_length", False))
        is_stream = not isinstance(dataset, Sized) or isinstance(dataset, torch.utils.data.IterableDataset)
        if dataset is None or self._needs_stock_loader(strategy, by_length, is_training, is_stream):
            with _overriding(self, data_collator=collate):
                return stock()
        if args.dataloader_drop_last and is_training:
            warn("Batches by length never drop rows, so dataloader_drop_last is ignored.")
        # Outputs that are kept a batch at a time cannot be put back in order.
        by_length = by_length and (is_training or args.eval_do_concat_batches)
        batch_size = internals.train_batch_size(self) if is_training else args.eval_batch_size
        batching = Batching(
            batch_size=None if self.max_tokens and by_length else batch_size,
            max_tokens=self.max_tokens,
            quadratic_length=self.quadratic_length,
            policy=policy,
            schema=schema,
            shuffle=is_training and (by_length or strategy != "sequential"),
            seed=args.seed if args.data_seed is None else args.data_seed,
            rank=args.process_index,
            world_size=args.world_size,
            by_length=by_length,
            length_column=args.length_column_name,
        )
        workers = args.dataloader_num_workers if is_training or not is_stream else 0  # Workers interleave a stream.
        loader = Loader(
            *((dataset, collate) if is_own else internals.without_unused_columns(self, dataset, collate)),
            batching,
            with_extras=False,
            num_workers=workers,
            pin_memory=args.dataloader_pin_memory and args.device.type != "cpu",
            persistent_workers=args.dataloader_persistent_workers and is_training and workers > 0,
            prefetch_factor=args.dataloader_prefetch_factor if workers else None,
            multiprocessing_context=getattr(args, "dataloader_multiprocessing_context", None) if workers else None,
        )
        loader.label_names = self._labels.names if isinstance(collate, Relabelled) and collate.ids else None
        return loader

    def _needs_stock_loader(self, strategy: str, by_length: bool, is_training: bool, is_stream: bool) -> bool:
        parallelism = getattr(self.accelerator, "parallelism_config", None)
        if getattr(parallelism, "non_data_parallel_size", 1) > 1:
            if by_length:
                raise HfpadError("hfpad batches by length only when every process has rows of its own (data parallel).")
            return True
        if not is_training:
            return is_stream and self.args.batch_eval_metrics
        is_plain = strategy in ("random", "sequential") and not self.args.dataloader_drop_last
        return not by_length and (not is_plain or internals.has_own_sampler(self))

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        is_latest = resume_from_checkpoint is True
        self._resumed_from = get_last_checkpoint(self.args.output_dir) if is_latest else resume_from_checkpoint or None
        self._meters = {key: Meter() for key in self._meters}
        is_sharded = self.is_fsdp_enabled or self.is_deepspeed_enabled
        if self.args.world_size > 1 and self.model_wrapped is self.model and not is_sharded:
            internals.allow_wrapping(self.model)  # or each rank would keep its gradients to itself
        return super().train(resume_from_checkpoint, *args, **kwargs)

    # Losses

    @property
    def _loss_scales_itself(self) -> bool:
        """Whether the user's loss divides a sum by `num_items_in_batch`. Any other loss is a mean over its batch."""
        return self.compute_loss_func is not None or bool(getattr(self, "loss_is_scaled_for_ga", False))

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> Any:
        """Take a step's batches, and count their targets over all ranks.

        The model is not told the count, since not every head divides by it.
        """
        samples, _ = super().get_batch_samples(epoch_iterator, num_batches, device)
        sizes = [(weight_of(batch, self._head), *size_of(batch, skips_padding=self._is_free)) for batch in samples]
        counts = torch.tensor([(0, 0, 0), *sizes]).sum(0)
        if self.args.world_size > 1:
            counts = self.accelerator.reduce(counts.to(device), "sum")
            self._compare_streams(samples)
        self._step_weight, real, cells = counts.tolist()
        for meter in self._meters.values():
            meter.real, meter.cells = meter.real + real, meter.cells + cells
        ranks = 1 if self.args.average_tokens_across_devices else self.args.world_size
        count = torch.tensor(max(self._step_weight, 1), device=device) / ranks if self._loss_scales_itself else None
        # Where a stream ends in the middle of a step, older releases do not take it, and carry its gradients over.
        missing = num_batches - len(samples) if samples and self._has_own_loader else 0
        return [_NO_BATCH] * missing + samples, count

    def _compare_streams(self, samples: list[Any]) -> None:
        if not self._has_compared_streams:
            self._has_compared_streams = True
            if len(set(gather_object([getattr(batch, "buffer_checksum", None) for batch in samples[:1]]))) > 1:
                warn(
                    "The ranks read different rows from this stream. Each takes only its share of what it reads, so "
                    "rows are missed. Give every rank the whole stream, and seed whatever is random in it."
                )

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        """Weight a micro-batch's mean loss by its share of the step's targets."""
        if inputs is _NO_BATCH:
            return torch.zeros((), device=self.args.device)
        weight, compute_loss = weight_of(inputs, self._head), self.compute_loss
        factor, flags = 1.0, {}
        if weight and not self._loss_scales_itself:
            factor = weight / max(self._step_weight, weight) * self.args.world_size  # Ranks' gradients are averaged.
            if hasattr(transformers.Trainer, "loss_is_scaled_for_ga"):
                flags = {"loss_is_scaled_for_ga": True}
            elif self.is_in_train:
                factor *= internals.loss_divisor(self)

        def weighted(*args: Any, **kwargs: Any) -> torch.Tensor:
            loss = compute_loss(*args, **kwargs)
            return loss * factor if weight else loss.nan_to_num() * 0  # A mean over no targets is NaN.

        with _overriding(self, compute_loss=weighted, **flags):
            return super().training_step(model, inputs, num_items_in_batch)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        labels = inputs.get("labels")
        if self.label_smoother is not None and torch.is_tensor(labels) and labels.is_floating_point():
            raise HfpadError("label_smoothing_factor needs class ids, and these labels are floats. Set it to 0.")
        shift = getattr(find_model(self.model), "prepare_decoder_input_ids_from_labels", None)
        takes_labels_away = self.label_smoother is not None or self.compute_loss_func is not None
        if takes_labels_away and shift and labels is not None and "decoder_input_ids" not in inputs:
            inputs["decoder_input_ids"] = shift(labels)
        is_span_task = "start_positions" in inputs and num_items_in_batch is None
        try:
            result = super().compute_loss(
                model, inputs, return_outputs=return_outputs or is_span_task, num_items_in_batch=num_items_in_batch
            )
        except ValueError as error:
            if labels is None and "did not return a loss" in str(error):
                raise HfpadError(
                    f"The batch has no labels, only {list(inputs)}. Give the task its label column; or for a language "
                    "model's rows that have no record, pass task= to the Trainer, such as task=tasks.MaskedLM()."
                ) from error
            raise
        loss, output = result if return_outputs or is_span_task else (result, None)
        if is_span_task and output is not None and has_spans(output, inputs):
            loss = span_loss(output, inputs)
        return (loss, output) if return_outputs else loss

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        for key in self._meters.keys() & logs.keys():
            logs.update(self._meters[key].logs())
            self._meters[key] = Meter()
        super().log(logs, *args, **kwargs)

    # Evaluation

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        options = {"prediction_loss_only": prediction_loss_only, "ignore_keys": ignore_keys}
        if not isinstance(dataloader, Loader):
            return super().evaluation_loop(dataloader, description, **options, metric_key_prefix=metric_key_prefix)

        steps = None if dataloader.batch_sampler is None else len(dataloader)
        evaluation, started = Evaluation(self.accelerator, steps, dataloader.label_names), time.perf_counter()
        metrics = self.compute_metrics and evaluation.metrics(
            self.compute_metrics, "loss" in self.args.include_for_metrics
        )
        with _overriding(
            self, _evaluation=evaluation, compute_metrics=metrics, **internals.gathering_with(evaluation.gather)
        ):
            output = super().evaluation_loop(dataloader, description, **options, metric_key_prefix=metric_key_prefix)
        for meter in self._meters.values():
            meter.started += time.perf_counter() - started

        if evaluation.loss is not None:
            output.metrics[f"{metric_key_prefix}_loss"] = evaluation.loss
        predictions, labels = evaluation.in_order((output.predictions, output.label_ids))
        return output._replace(predictions=predictions, label_ids=labels, num_samples=evaluation.rows)

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        weight, indices = weight_of(inputs, self._head), getattr(inputs, "indices", None)
        count = None
        if self._loss_scales_itself:  # With this count it gives the batch's mean. The Trainer multiplies by the ranks.
            ranks = self.args.world_size if self.args.average_tokens_across_devices else 1
            count = torch.tensor(max(weight, 1) * ranks, device=self.args.device)
        compute_loss = self.compute_loss

        def mean_loss(*args: Any, **kwargs: Any) -> Any:
            return compute_loss(*args, **{**kwargs, "num_items_in_batch": count})

        with _overriding(self, compute_loss=mean_loss):
            loss, logits, labels = super().prediction_step(model, inputs, *args, **kwargs)
        logits = _without_padded_spans(logits, inputs.get("attention_mask")) if self._answers_questions else logits
        if self._evaluation is None or indices is None:
            return loss, logits, labels
        self._evaluation.add(indices, None if loss is None else float(loss), weight)
        return None, logits, labels

    @property
    def _answers_questions(self) -> bool:
        return "start_positions" in self.label_names


@contextlib.contextmanager
def _overriding(trainer: Any, **attributes: Any) -> Iterator[None]:
    """Give a Trainer other attributes or methods for a while. They go before those of any subclass."""
    own = {name: value for name, value in vars(trainer).items() if name in attributes}
    vars(trainer).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(trainer)[name]
        vars(trainer).update(own)


def _without_padded_spans(logits: Any, mask: torch.Tensor | None) -> Any:
    """Start and end logits that no argmax can take to the padding."""
    if mask is None or not isinstance(logits, tuple):
        return logits
    spans = [
        part.masked_fill(mask.to(part.device) == 0, IGNORE) if part.shape == mask.shape else part for part in logits[:2]
    ]
    return (*spans, *logits[2:])


class Trainer(TrainerMixin, transformers.Trainer):
    """`transformers.Trainer`, with what `TrainerMixin` describes."""


class Seq2SeqTrainer(TrainerMixin, transformers.Seq2SeqTrainer):
    """`transformers.Seq2SeqTrainer`, with what `TrainerMixin` describes."""
