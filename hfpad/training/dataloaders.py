"""Building a Trainer's data loaders."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sized
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import transformers
from transformers.trainer_utils import has_length

from hfpad.collating.collator import Collator, for_dataset, for_model, never_flat, reads
from hfpad.collating.columns import column_names
from hfpad.collating.stock_trainer import PACKED_PREDICTIONS
from hfpad.data.record import declared_schema
from hfpad.errors import HfpadError, count, warn
from hfpad.loading.batching import Batching, MaxTokens
from hfpad.loading.gather import is_stored, lacks_targets, visible_columns
from hfpad.loading.lengths import Measure, has_pairs
from hfpad.loading.loader import Loader, budget_schema, main_input_for
from hfpad.policies import Policy
from hfpad.training import internals
from hfpad.training.collators import (
    extractor_for,
    foreign_policy,
    lays_end_to_end,
    main_input_of,
    sequence_column,
    stacking_collator,
)
from hfpad.training.labels import Relabelled
from hfpad.training.resuming import EpochKeeper, check_place
from hfpad.training.trainer_base import TrainerBase, overriding


class LoaderMixin(TrainerBase):
    """Gives the Trainer hfpad's loader, for training, evaluation and prediction."""

    max_tokens: MaxTokens
    quadratic_length: int | None
    _keeper: EpochKeeper
    _resumed_from: str | None = None

    def get_train_dataloader(self) -> Any:
        dataset, args = visible_columns(self.train_dataset), self.args
        if dataset is None:
            raise HfpadError("There is nothing to train on. Pass train_dataset=.")
        if isinstance(dataset, Sized) and not len(dataset):
            raise HfpadError("The training set has no rows. Check what was filtered out or skipped.")
        if is_stored(dataset) and lacks_targets(dataset):
            raise HfpadError("Every label of the training set is -100, so there is no token to train on.")
        loader = self._loader(dataset, super().get_train_dataloader, is_training=True)
        for each in self.eval_dataset.values() if isinstance(self.eval_dataset, Mapping) else [self.eval_dataset]:
            self._labels.relabel(each, self.data_collator)  # Fail before the first step, not at the first evaluation.
        self._has_own_loader = isinstance(loader, Loader)
        checkpoint = None if args.ignore_data_skip else self._resumed_from
        if not self._has_own_loader:
            if checkpoint and has_length(loader) and self._ranks_per_batch == 1:
                check_place(loader, checkpoint, args.gradient_accumulation_steps)
            return loader
        self._log_changed_steps(loader)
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
        args, dataset = self.args, visible_columns(dataset)
        collate: Any = (
            stacking_collator if self.data_collator is transformers.default_data_collator else self.data_collator
        )
        if is_own := isinstance(collate, Collator):
            collate = for_model(for_dataset(collate, dataset), self.model)
            if predicts and not args.prediction_loss_only:
                if "seq_lengths" in column_names(dataset):
                    raise HfpadError(PACKED_PREDICTIONS)
                collate = never_flat(collate)
        collator = collate
        if self._speech:
            collate = self._speech.collator(collate, extractor_for(self.model, self.processing_class))
        collate = self._labels.relabel(dataset, collate, is_training=is_training)

        strategy = args.train_sampling_strategy
        by_length = bool(self.max_tokens) or strategy == "group_by_length"
        is_stream = not isinstance(dataset, Sized) or isinstance(dataset, torch.utils.data.IterableDataset)
        if dataset is None or self._needs_stock_loader(strategy, by_length, is_training, is_stream):
            needed = [name for name in column_names(dataset) if reads(collator, name)] if is_own else []
            with overriding(self, data_collator=collate, **internals.keeping_columns(self, needed)):
                return stock()
        if args.dataloader_drop_last and is_training:
            warn("Batches by length never drop rows, so dataloader_drop_last is ignored.")
        batching = self._batching(dataset, collator, is_training=is_training)
        if by_length and (is_training or self._can_reorder(dataset, predicts)):
            batching = self._with_budget(batching)
        else:
            batching = replace(batching, by_length=False, shuffle=is_training and strategy != "sequential")
        workers = args.dataloader_num_workers if is_training or not is_stream else 0  # Workers interleave a stream.
        loader = Loader.of(
            *((dataset, collate) if is_own else internals.without_unused_columns(self, dataset, collate)),
            batching,
            with_extras=False,
            num_workers=workers,
            pin_memory=args.dataloader_pin_memory and args.device.type != "cpu",
            persistent_workers=args.dataloader_persistent_workers and is_training and workers > 0,
            prefetch_factor=args.dataloader_prefetch_factor if workers else None,
            in_order=not (is_training and _may_be_out_of_order(args, is_stream=is_stream)),
            multiprocessing_context=getattr(args, "dataloader_multiprocessing_context", None) if workers else None,
        )
        loader.label_names = self._labels.names if isinstance(collate, Relabelled) and collate.ids else None
        return loader

    def _batching(self, dataset: Any, collator: Any, *, is_training: bool) -> Batching:
        """Batches by length for a dataset, under the Trainer's arguments."""
        args, is_own = self.args, isinstance(collator, Collator)
        batch_size = self._share(internals.train_batch_size(self) if is_training else args.eval_batch_size)
        schema = self._head if self._head.loss else declared_schema(dataset)
        main_input: Any = main_input_for(collator) if is_own else main_input_of(self.model)
        if not is_own and main_input != "input_ids" and not extractor_for(self.model, self.processing_class):
            main_input = partial(sequence_column, main_input=main_input)
        return Batching(
            batch_size=batch_size,
            max_tokens=self.max_tokens,
            quadratic_length=self.quadratic_length,
            policy=collator.setup.policy if is_own else Policy(),
            schema=budget_schema(collator) if is_own else schema,
            shuffle=is_training,
            seed=args.seed if args.data_seed is None else args.data_seed,
            rank=args.process_index,
            world_size=args.world_size,
            measure=Measure(main_input, args.length_column_name, getattr(collator, "max_length", None)),
            foreign_policy=None if is_own else foreign_policy(collator),
        )

    def _with_budget(self, batching: Batching) -> Batching:
        """Put a numeric `max_tokens` in the batch size's place, lowered as far as `auto_find_batch_size` has got."""
        if not isinstance(self.max_tokens, int):
            return batching
        first, now = self.args.train_batch_size, internals.train_batch_size(self)
        if self.args.auto_find_batch_size and first == 1:
            warn("auto_find_batch_size lowers max_tokens as it lowers the batch size, which is 1. Raise that to 8.")
        ranks = self.args.world_size if self.args.accelerator_config.split_batches else 1
        headroom = (now - 1) / (first - 1) if now < first else 1
        return replace(batching, batch_size=None, max_tokens=max(self.max_tokens // ranks, 1), headroom=headroom)

    def _share(self, batch_size: int) -> int:
        """One rank's batch size. Under `split_batches`, the Trainer's is that of all ranks together."""
        ranks = self.args.world_size if self.args.accelerator_config.split_batches else 1
        if batch_size % ranks and self.max_tokens is None:
            raise HfpadError(f"With split_batches, the batch size must be a multiple of {ranks}, not {batch_size}.")
        return max(batch_size // ranks, 1)

    def _log_changed_steps(self, loader: Loader) -> None:
        """Say so if the budget makes four times as many steps as the batch size would, or a quarter as many."""
        args, counts_epochs = self.args, loader.batch_sampler is not None and self.args.max_steps <= 0
        if not isinstance(self.max_tokens, int) or not counts_epochs or args.process_index:
            return
        rows = self._share(args.train_batch_size) * args.world_size * args.gradient_accumulation_steps
        steps, usual = -(-len(loader) // args.gradient_accumulation_steps), -(-len(self.train_dataset) // rows)
        if max(steps, usual) >= 4 * min(steps, usual):
            logging.getLogger("hfpad").warning(
                f"hfpad: max_tokens={self.max_tokens} makes {count(steps, 'optimizer step')} an epoch, where a batch "
                f"size of {args.train_batch_size} makes {usual:,}. Tune the learning rate and the epochs for that, "
                "or use max_tokens='auto'."
            )

    def _can_reorder(self, dataset: Any, predicts: bool) -> bool:
        """Whether outputs can be put back in the dataset's order: they must be joined, and one to a row."""
        has_outputs = predicts and not self.args.prediction_loss_only
        is_one_to_a_row = not has_outputs or not (lays_end_to_end(self.data_collator) or has_pairs(dataset))
        return self.args.eval_do_concat_batches and is_one_to_a_row

    def _needs_stock_loader(self, strategy: str, by_length: bool, is_training: bool, is_stream: bool) -> bool:
        if self._ranks_per_batch > 1:
            if by_length:
                raise HfpadError("hfpad batches by length only when every process has rows of its own (data parallel).")
            return True
        if not is_training:
            return is_stream and self.args.batch_eval_metrics
        is_plain = strategy in ("random", "sequential") and not self.args.dataloader_drop_last
        return not by_length and (not is_plain or internals.has_own_sampler(self))


def _may_be_out_of_order(args: Any, *, is_stream: bool) -> bool:
    """Whether workers may hand batches over as they finish. No checkpoint could then say which were seen."""
    if getattr(args, "dataloader_in_order", True) or not args.dataloader_num_workers:
        return False
    if args.save_strategy != "no" or (is_stream and args.world_size > 1):
        warn("dataloader_in_order=False is ignored: checkpoints, and ranks that share a stream, need the order.")
        return False
    return True
