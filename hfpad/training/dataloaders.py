"""Building a Trainer's data loaders."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import transformers
from transformers import TrainingArguments

from hfpad import _compat
from hfpad.batches.layout import SEQ_LENGTHS
from hfpad.collating.collator import Collator, for_dataset, for_model, never_flat, reads
from hfpad.collating.columns import as_column, column_names
from hfpad.collating.stock_trainer import PACKED_PREDICTIONS
from hfpad.data.record import declared_schema, find_record
from hfpad.errors import HfpadError, count, warn
from hfpad.loading.batching import Batching
from hfpad.loading.gather import first_row, is_stored, lacks_targets, visible_columns
from hfpad.loading.indexed import Collate
from hfpad.loading.lengths import Measure, has_pairs
from hfpad.loading.loader import Loader, budget_schema, main_input_for
from hfpad.loading.unlike_media import refusal_to_mix
from hfpad.modeling.facts.input_names import input_names, takes
from hfpad.policies import Policy
from hfpad.schema import STANDARD, WEIGHT_COLUMNS
from hfpad.training.collators import (
    extractor_for,
    foreign_policy,
    lays_end_to_end,
    main_input_of,
    sequence_column,
    stacking_collator,
    with_media_required,
)
from hfpad.training.labels import LabelContract, Relabelled
from hfpad.training.objective import has_own_loss
from hfpad.training.own_loss import TRIAL_ROWS
from hfpad.training.ranks import ranks_per_batch
from hfpad.training.restoring import LIBRARIES, package_of
from hfpad.training.speech_batches import Speech
from hfpad.training.split_sequences import collator_for_split
from hfpad.training.trainer_loss import TrainerLoss
from hfpad.training.weight_columns import collate_as_weights, collate_with_weights


@dataclass(frozen=True)
class Loaders:
    """Turns a Trainer's arguments into hfpad's loader, or into the `stock` one if they ask for what only it does."""

    trainer: transformers.Trainer
    loss: TrainerLoss
    labels: LabelContract
    speech: Speech | None
    has_own_loader: bool  # Whether the other Trainer makes its own loader for training.

    def for_training(self, stock: Callable[[], Any]) -> Any:
        dataset, others = visible_columns(self.trainer.train_dataset), self.trainer.eval_dataset
        if dataset is None:
            raise HfpadError("There is nothing to train on. Pass train_dataset=.")
        if isinstance(dataset, Sized) and not len(dataset):
            raise HfpadError("The training set has no rows. Check what was filtered out or skipped.")
        if is_stored(dataset) and lacks_targets(dataset):
            raise HfpadError("Every label of the training set is -100, so there is no token to train on.")
        loader = self.of(dataset, stock, is_training=True)
        for each in others.values() if isinstance(others, Mapping) else [others]:
            self.labels.relabel(each, self.trainer.data_collator)  # Fail now, not at the first evaluation.
        has_budget = isinstance(self.trainer.max_tokens, int) and not self.trainer.global_batch_size
        if has_budget and loader.batch_sampler is not None:
            _log_changed_steps(self.trainer.args, self.trainer.max_tokens, len(loader), len(dataset))
        return loader

    def of(self, dataset: Any, stock: Callable[[], Any], *, is_training: bool = False, predicts: bool = False) -> Any:
        """The loader of any dataset. `predicts` says that its outputs are wanted, and not only its loss."""
        trainer, args, dataset = self.trainer, self.trainer.args, visible_columns(dataset)
        collator, predicts = trainer.data_collator, predicts and not args.prediction_loss_only
        if is_own := isinstance(collator, Collator):
            if predicts and SEQ_LENGTHS in column_names(dataset):
                raise HfpadError(PACKED_PREDICTIONS)
            collator = for_model(for_dataset(collator, dataset), trainer.model, _wanted(trainer, dataset))
            planned = never_flat(collator) if predicts else collator
            collator = never_flat(collator) if predicts or self.loss.is_unknown or args.n_gpu > 1 else collator
        collate = stacking_collator if collator is transformers.default_data_collator else collator
        collate = self._with_weights(collate, dataset)
        collate = collate if is_own else with_media_required(collate, dataset, trainer.model)
        extractor = extractor_for(trainer.model, trainer.processing_class)
        collate = self.speech.collator(collate, extractor) if self.speech else collate
        collate = self.labels.relabel(dataset, collate, is_training=is_training)
        collate = collator_for_split(trainer, collate, is_training=is_training)

        by_length = bool(trainer.max_tokens) or args.train_sampling_strategy == "group_by_length"
        is_stream = not isinstance(dataset, Sized) or isinstance(dataset, torch.utils.data.IterableDataset)
        keeps_loader = self.has_own_loader and is_training and not (by_length or trainer.global_batch_size)
        if dataset is None or keeps_loader or _needs_stock_loader(trainer, by_length, is_training, is_stream):
            needed = [name for name in column_names(dataset) if reads(collator, name)] if is_own else WEIGHT_COLUMNS
            with _compat.overriding(trainer, data_collator=collate, **_compat.keeping_columns(trainer, needed)):
                return stock()
        if args.dataloader_drop_last and is_training:
            warn("hfpad's batches never drop rows, so dataloader_drop_last is ignored.")
        batching = self._batching(
            dataset, planned if is_own else collator, is_training=is_training, has_extractor=bool(extractor)
        )
        # To be put back in the dataset's order, outputs must be joined, and one to a row.
        is_one_to_a_row = not predicts or not (lays_end_to_end(collator) or has_pairs(dataset))
        if is_training and trainer.global_batch_size:
            shuffle = args.train_sampling_strategy != "sequential"
            batching = replace(batching, global_batch_size=trainer.global_batch_size, shuffle=shuffle)
        elif not by_length or not (is_training or (args.eval_do_concat_batches and is_one_to_a_row)):
            shuffle = is_training and args.train_sampling_strategy != "sequential"
            batching = replace(batching, by_length=False, shuffle=shuffle)
        elif isinstance(trainer.max_tokens, int):
            batching = _with_budget(batching, args, trainer.max_tokens, _compat.train_batch_size(trainer))
        is_single = batching.batch_size == 1 and batching.max_tokens != "auto" and not batching.global_batch_size
        if is_own and not is_single and (refusal := refusal_to_mix(dataset, collator)):
            if is_training:
                raise refusal
            batching = replace(batching, batch_size=1, max_tokens=None, quadratic_length=None)
        rows, pruned = dataset, collate
        if not is_own:
            with _compat.overriding(trainer, **_compat.keeping_columns(trainer, WEIGHT_COLUMNS)):
                rows, pruned = _compat.without_unused_columns(trainer, dataset, collate)
            batching = replace(batching, measure=replace(batching.measure, collate=pruned))
        loader = Loader.of(rows, pruned, batching, with_extras=False, **_torch_options(args, is_training, is_stream))
        loader.label_names = self.labels.names if isinstance(collate, Relabelled) and collate.ids else None
        if is_own and (record := find_record(dataset)) and record.policy.padding.side != collator.setup.side:
            loader.padding_side = collator.setup.side
        return loader

    def _with_weights(self, collate: Collate, dataset: Any) -> Collate:
        """A collator whose batches have the rows' weights as `loss_weight`, if the rows may have any."""
        if isinstance(collate, Collator):
            declared = {name for name, column in collate.schema.columns.items() if column.role == "input"}
            known = {*input_names(self.trainer.model), *self.trainer.label_names, *STANDARD.columns, *WEIGHT_COLUMNS}
            has_weights = "weights" in {*declared, *collate.pad_values} - known and not self.loss.is_unknown
            return partial(collate_as_weights, collate, "weights") if has_weights else collate
        if (names := column_names(dataset)) and not set(WEIGHT_COLUMNS).intersection(names):
            return collate
        package = package_of(collate if inspect.isfunction(collate) else type(collate))
        return partial(collate_with_weights, collate, package in LIBRARIES)

    def _batching(self, dataset: Any, collator: Any, *, is_training: bool, has_extractor: bool) -> Batching:
        """Batches by length for a dataset, under the Trainer's arguments."""
        trainer, args, is_own = self.trainer, self.trainer.args, isinstance(collator, Collator)
        size, ranks = _compat.train_batch_size(trainer) if is_training else args.eval_batch_size, _splitters(args)
        if size % ranks and trainer.max_tokens is None:
            raise HfpadError(f"With split_batches, the batch size must be a multiple of {ranks}, not {size}.")
        schema = head if (head := self.loss.targets.head).loss else declared_schema(dataset)
        main_input: Any = main_input_for(collator) if is_own else main_input_of(trainer.model)
        if not is_own and main_input != "input_ids" and not has_extractor:
            main_input = partial(sequence_column, main_input=main_input)
        return Batching(
            batch_size=max(size // ranks, 1),
            max_tokens=trainer.max_tokens,
            quadratic_length=trainer.quadratic_length,
            policy=collator.setup.policy if is_own else Policy(),
            schema=budget_schema(collator) if is_own else schema,
            shuffle=is_training,
            seed=args.seed if args.data_seed is None else args.data_seed,
            rank=args.process_index,
            world_size=args.world_size,
            measure=Measure(main_input, args.length_column_name, getattr(collator, "max_length", None)),
            foreign_policy=None if is_own else foreign_policy(collator),
            shares_prefixes=bool(trainer.share_prefixes),
            first_rows=TRIAL_ROWS if self.loss.is_unknown else 0,
        )


def _wanted(trainer: transformers.Trainer, dataset: Any) -> list[str]:
    """The columns of numbers that the stock Trainer would hand to the user's own loss or `forward`.

    Those are its `label_names`; and under `remove_unused_columns=False` all of them, unless `pad_values` chooses.
    """
    is_own_model = not type(trainer.model).forward.__module__.startswith(("transformers.", "peft.", "torch."))
    is_read = has_own_loss(trainer) or (is_own_model and takes(trainer.model.forward, "any other keyword"))
    if trainer.args.remove_unused_columns or trainer.data_collator.pad_values or not is_read or dataset is None:
        return trainer.label_names
    row = first_row(dataset) if isinstance(dataset, Sized) and len(dataset) else {}
    return [*trainer.label_names, *(name for name, cell in row.items() if not isinstance(as_column([cell]), list))]


def _needs_stock_loader(trainer: transformers.Trainer, by_length: bool, is_training: bool, is_stream: bool) -> bool:
    by_length |= is_training and bool(trainer.global_batch_size)
    if ranks_per_batch(trainer) > 1:
        if by_length:
            raise HfpadError("hfpad plans batches only when every process has rows of its own (data parallel).")
        return True
    if not is_training:
        return is_stream and trainer.args.batch_eval_metrics
    is_plain = trainer.args.train_sampling_strategy in ("random", "sequential")
    return not by_length and (not is_plain or trainer.args.dataloader_drop_last or _compat.has_own_sampler(trainer))


def _splitters(args: TrainingArguments) -> int:
    """How many ranks divide a batch size or a budget among them: all under `split_batches`, and otherwise one."""
    return args.world_size if args.accelerator_config.split_batches else 1


def _with_budget(batching: Batching, args: TrainingArguments, max_tokens: int, batch_size: int) -> Batching:
    """Put `max_tokens` in the batch size's place, lowered as far as `auto_find_batch_size` has lowered that."""
    if args.auto_find_batch_size and args.train_batch_size == 1:
        warn("auto_find_batch_size lowers max_tokens as it lowers the batch size, which is 1. Raise that to 8.")
    headroom = (batch_size - 1) / (args.train_batch_size - 1) if batch_size < args.train_batch_size else 1
    return replace(batching, batch_size=None, max_tokens=max(max_tokens // _splitters(args), 1), headroom=headroom)


def _torch_options(args: TrainingArguments, is_training: bool, is_stream: bool) -> dict[str, Any]:
    """The arguments for torch's `DataLoader`."""
    options = {"pin_memory": args.dataloader_pin_memory and args.device.type != "cpu"}
    if not args.dataloader_num_workers or (is_stream and not is_training):  # Workers interleave a stream.
        return options
    in_order, context = _compat.worker_options(args)
    needs_order = args.save_strategy != "no" or (is_stream and args.world_size > 1)
    if is_training and needs_order and not in_order:
        warn("dataloader_in_order=False is ignored: checkpoints, and ranks that share a stream, need the order.")
    return options | {
        "num_workers": args.dataloader_num_workers,
        "persistent_workers": args.dataloader_persistent_workers and is_training,
        "prefetch_factor": args.dataloader_prefetch_factor,
        "in_order": in_order or needs_order or not is_training,
        "multiprocessing_context": context,
    }


def _log_changed_steps(args: TrainingArguments, max_tokens: int, batches: int, rows: int) -> None:
    """Say so if the budget makes four times as many steps as the batch size would, or a quarter as many."""
    usual_rows = max(args.train_batch_size // _splitters(args), 1) * args.world_size * args.gradient_accumulation_steps
    steps, usual = -(-batches // args.gradient_accumulation_steps), -(-rows // usual_rows)
    if args.max_steps <= 0 and not args.process_index and max(steps, usual) >= 4 * min(steps, usual):
        logging.getLogger("hfpad").warning(
            f"hfpad: max_tokens={max_tokens} makes {count(steps, 'optimizer step')} an epoch, where a batch size of "
            f"{args.train_batch_size} makes {usual:,}. Tune the learning rate and the epochs for that, or use "
            "max_tokens='auto'."
        )
