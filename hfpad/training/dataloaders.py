"""Building a Trainer's data loaders."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sized
from functools import partial
from typing import Any

import torch

from hfpad.collating.collator import Collator, for_dataset, never_flat
from hfpad.data.record import declared_schema
from hfpad.errors import HfpadError, warn
from hfpad.loading.batching import Batching
from hfpad.loading.gather import is_packed, is_stored, lacks_targets
from hfpad.loading.loader import Loader, budget_schema
from hfpad.policies import Policy
from hfpad.training import internals
from hfpad.training.labels import Relabelled
from hfpad.training.resuming import EpochKeeper
from hfpad.training.trainer_base import TrainerBase, overriding


class LoaderMixin(TrainerBase):
    """Gives the Trainer hfpad's loader, for training, evaluation and prediction."""

    max_tokens: int | None
    quadratic_length: int | None
    _keeper: EpochKeeper
    _resumed_from: str | None = None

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
            with overriding(self, data_collator=collate):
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
