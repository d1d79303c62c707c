"""Trainers whose results do not depend on how the rows were batched."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sized
from typing import TYPE_CHECKING, Any

import datasets
import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

from hfpad.encoding.padder import IGNORE
from hfpad.errors import HfpadError, check_int
from hfpad.ledger import warn
from hfpad.loading.collator import Collator
from hfpad.loading.gather import is_packed, is_stored, lacks_targets
from hfpad.loading.loader import Loader, task_of
from hfpad.loading.sources import Batching
from hfpad.modeling.facts import ModelFacts, find_model
from hfpad.modeling.flattening import padding_free
from hfpad.policies import Policy
from hfpad.tasks.base import Task
from hfpad.tokenizer import PolicyTokenizer
from hfpad.training.evaluation import Evaluation
from hfpad.training.losses import has_spans, span_loss, weight_of
from hfpad.training.progress import EpochKeeper, Meter, size_of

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
    gather_function: Any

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
        self._is_weightless = False
        self._meters = {"loss": Meter(), "train_loss": Meter()}  # since the last log with that key

    def call_model_init(self, trial: Any = None) -> Any:
        model = super().call_model_init(trial)
        if hasattr(self, "data_collator"):
            self._configure(model)
        return model

    def _configure(self, model: Any) -> None:
        kind = None
        if find_model(model) is not None:
            kind = ModelFacts.of(model).labels
            if isinstance(self.data_collator, Collator):
                self.data_collator.tokenizer.configure(model)
            if self._is_free:
                with self.accelerator.autocast():
                    padding_free(model)
        self._is_causal = kind == "causal_lm"

    @property
    def _is_free(self) -> bool:
        tok = self.data_collator.tokenizer if isinstance(self.data_collator, Collator) else self.processing_class
        return isinstance(tok, PolicyTokenizer) and tok.policy.padding.strategy == "free"

    # Batches

    def get_train_dataloader(self) -> Any:
        if is_stored(self.train_dataset) and lacks_targets(self.train_dataset):
            raise HfpadError("Every label of the training set is -100, so there is no token to train on.")
        loader = self._loader(self.train_dataset, self._train_batch_size, is_training=True)
        self._keeper.loader = loader
        if self._resumed_from and not self.args.ignore_data_skip:
            self._keeper.check(self._resumed_from)
        return super().get_train_dataloader() if loader is None else loader

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        chosen = self.eval_dataset if eval_dataset is None else eval_dataset
        dataset = self.eval_dataset[chosen] if isinstance(chosen, str) else chosen
        loader = self._loader(dataset, self.args.eval_batch_size, predicts=self.compute_metrics is not None)
        return super().get_eval_dataloader(eval_dataset) if loader is None else loader

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        loader = self._loader(test_dataset, self.args.eval_batch_size, predicts=True)
        return super().get_test_dataloader(test_dataset) if loader is None else loader

    def _loader(
        self, dataset: Any, batch_size: int, *, is_training: bool = False, predicts: bool = False
    ) -> Loader | None:
        """hfpad's loader, or None where the user asked for something that only the stock one does."""
        args = self.args
        strategy = getattr(args, "train_sampling_strategy", "random")
        by_length = bool(self.max_tokens or strategy == "group_by_length" or getattr(args, "group_by_length", False))
        is_stream = not isinstance(dataset, Sized) or isinstance(dataset, torch.utils.data.IterableDataset)
        if dataset is None or self._needs_stock_loader(strategy, by_length, is_training, is_stream):
            return None
        if args.dataloader_drop_last and is_training:
            warn("Batches by length never drop rows, so dataloader_drop_last is ignored.")
        # Outputs that are kept a batch at a time cannot be put back in order.
        by_length = by_length and (is_training or args.eval_do_concat_batches)

        collate, policy = self.data_collator, Policy()
        if isinstance(collate, Collator):
            collate = collate._for_task(task_of(dataset, collate.tokenizer))
            if predicts and not args.prediction_loss_only:
                if is_packed(dataset):
                    raise HfpadError(
                        "Predictions are one to a row, and these rows are packed. Leave this set unpacked."
                    )
                collate = collate._padded() if collate._is_free else collate
            policy = collate.tokenizer._policy_in_force
        elif isinstance(dataset, datasets.Dataset):
            dataset = self._remove_unused_columns(dataset)
        else:
            collate = self._get_collator_with_removed_columns(collate)
        batching = Batching(
            batch_size=None if self.max_tokens and by_length else batch_size,
            max_tokens=self.max_tokens,
            quadratic_length=self.quadratic_length,
            policy=policy,
            shuffle=is_training and (by_length or strategy != "sequential"),
            seed=args.seed if args.data_seed is None else args.data_seed,
            rank=args.process_index,
            world_size=args.world_size,
            by_length=by_length,
        )
        workers = args.dataloader_num_workers if is_training or not is_stream else 0  # Workers interleave a stream.
        return Loader(
            dataset,
            collate,
            batching,
            with_extras=False,
            length_column=args.length_column_name,
            num_workers=workers,
            pin_memory=args.dataloader_pin_memory and args.device.type != "cpu",
            persistent_workers=args.dataloader_persistent_workers and is_training and workers > 0,
            prefetch_factor=args.dataloader_prefetch_factor if workers else None,
            multiprocessing_context=getattr(args, "dataloader_multiprocessing_context", None) if workers else None,
        )

    def _needs_stock_loader(self, strategy: str, by_length: bool, is_training: bool, is_stream: bool) -> bool:
        parallelism = getattr(self.accelerator, "parallelism_config", None)
        if getattr(parallelism, "non_data_parallel_size", 1) > 1:
            if by_length:
                raise HfpadError("hfpad batches by length only when every process has rows of its own (data parallel).")
            return True
        if not is_training:
            return is_stream and self.args.batch_eval_metrics
        has_own_sampler = type(self)._get_train_sampler is not transformers.Trainer._get_train_sampler
        is_plain = strategy in ("random", "sequential") and not has_own_sampler and not self.args.dataloader_drop_last
        return not by_length and not is_plain

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        is_latest = resume_from_checkpoint is True
        self._resumed_from = get_last_checkpoint(self.args.output_dir) if is_latest else resume_from_checkpoint or None
        self._meters = {key: Meter() for key in self._meters}
        is_sharded = self.is_fsdp_enabled or self.is_deepspeed_enabled
        if self.args.world_size > 1 and self.model_wrapped is self.model and not is_sharded:
            # Evaluating first marks the model as prepared. accelerate would then not wrap it for training,
            # and each rank would keep its gradients to itself.
            self.model._is_accelerate_prepared = False
        return super().train(resume_from_checkpoint, *args, **kwargs)

    # Losses

    @property
    def _loss_scales_itself(self) -> bool:
        """Whether the user's loss divides a sum by `num_items_in_batch`. Any other loss is a mean over its batch."""
        return self.compute_loss_func is not None or bool(getattr(self, "loss_is_scaled_for_ga", False))

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: Any) -> Any:
        """Count a step's targets over all ranks. The model is not told: not every head divides by the count."""
        sizes = [size_of(batch, skips_padding=self._is_free) for batch in batch_samples]
        counts = [
            sum(weight_of(batch, is_causal=self._is_causal) for batch in batch_samples),
            sum(real for real, _ in sizes),
            sum(cells for _, cells in sizes),
        ]
        if self.args.world_size > 1:
            counts = self.accelerator.reduce(torch.tensor(counts, device=device), "sum").tolist()
        self._step_weight, *self._step_tokens = counts
        if not self._loss_scales_itself:
            return None
        ranks = 1 if self.args.average_tokens_across_devices else self.args.world_size
        return torch.tensor(max(self._step_weight, 1), device=device) / ranks

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> Any:
        samples, count = super().get_batch_samples(epoch_iterator, num_batches, device)
        for meter in self._meters.values():
            meter.real, meter.cells = meter.real + self._step_tokens[0], meter.cells + self._step_tokens[1]
        # Where a stream ends in the middle of a step, older releases do not take it, and carry its gradients over.
        missing = num_batches - len(samples) if samples and self._keeper.loader is not None else 0
        return [_NO_BATCH] * missing + samples, count

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        if inputs is _NO_BATCH:
            return torch.zeros((), device=self.args.device)
        weight = weight_of(inputs, is_causal=self._is_causal)
        self._is_weightless = not weight
        # The Trainer divides a mean loss by this, to give micro-batches equal shares. Here a share is a batch's part
        # of the targets. Gradients are averaged over ranks, which the share makes up for.
        micro_batches = getattr(self, "current_gradient_accumulation_steps", 1)
        total = max(self._step_weight, weight)
        self.current_gradient_accumulation_steps = total / (weight * self.args.world_size) if weight else torch.inf
        try:
            loss = super().training_step(model, inputs, num_items_in_batch)
        finally:
            self.current_gradient_accumulation_steps, self._is_weightless = micro_batches, False
        return loss if weight else torch.zeros_like(loss)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        shift = getattr(find_model(self.model), "prepare_decoder_input_ids_from_labels", None)
        takes_labels_away = self.label_smoother is not None or self.compute_loss_func is not None
        if takes_labels_away and shift and "labels" in inputs and "decoder_input_ids" not in inputs:
            inputs["decoder_input_ids"] = shift(inputs["labels"])
        is_span_task = "start_positions" in inputs and not self._loss_scales_itself
        result = super().compute_loss(
            model, inputs, return_outputs=return_outputs or is_span_task, num_items_in_batch=num_items_in_batch
        )
        loss, output = result if return_outputs or is_span_task else (result, None)
        if is_span_task and output is not None and has_spans(output, inputs):
            loss = span_loss(output, inputs)
        if self._is_weightless:
            loss = loss.nan_to_num() * 0  # A mean over no targets is NaN.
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

        evaluation = Evaluation(self.accelerator, None if dataloader.batch_sampler is None else len(dataloader))
        started, compute_metrics, gather = time.perf_counter(), self.compute_metrics, self.gather_function
        self._evaluation, self.gather_function = evaluation, evaluation.gather
        if compute_metrics is not None:
            self.compute_metrics = evaluation.metrics(compute_metrics, "loss" in self.args.include_for_metrics)
        try:
            output = super().evaluation_loop(dataloader, description, **options, metric_key_prefix=metric_key_prefix)
        finally:
            self._evaluation, self.compute_metrics, self.gather_function = None, compute_metrics, gather
        for meter in self._meters.values():
            meter.started += time.perf_counter() - started

        if evaluation.loss is not None:
            output.metrics[f"{metric_key_prefix}_loss"] = evaluation.loss
        predictions, labels = evaluation.in_order((output.predictions, output.label_ids))
        return output._replace(predictions=predictions, label_ids=labels, num_samples=evaluation.rows)

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        weight, indices = weight_of(inputs, is_causal=self._is_causal), getattr(inputs, "indices", None)
        self._step_weight = 0
        loss, logits, labels = super().prediction_step(model, inputs, *args, **kwargs)
        logits = _without_padded_spans(logits, inputs.get("attention_mask")) if self._answers_questions else logits
        if self._evaluation is None or indices is None:
            return loss, logits, labels
        mean = None if loss is None else float(loss)
        if mean is not None and self._loss_scales_itself and self._step_weight and weight:
            mean *= self._step_weight / (weight * self.args.world_size)
        self._evaluation.add(indices, mean, weight)
        return None, logits, labels

    @property
    def _answers_questions(self) -> bool:
        return "start_positions" in self.label_names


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
