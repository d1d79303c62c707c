"""From a prepared dataset to batches of tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch

from hfpad.collating.collator import Collator, for_dataset
from hfpad.collating.frames import main_input_of_row
from hfpad.data.foreign_rows import schema_of_head
from hfpad.encoding.batch import Batch
from hfpad.errors import HfpadError, check_int, show
from hfpad.loading.batching import Batching, checked_max_tokens
from hfpad.loading.gather import visible_columns
from hfpad.loading.indexed import Collate, IndexedSource
from hfpad.loading.lengths import Measure
from hfpad.loading.sampler import EpochSampler
from hfpad.loading.streams import StreamSource
from hfpad.planning.batches import Budget
from hfpad.policies import Policy
from hfpad.schema import Schema
from hfpad.tasks.base import Task
from hfpad.tokenizer import PolicyTokenizer

BUFFER_SIZE = 10_000


def make_loader(
    prepared: Any,
    tok: PolicyTokenizer | Policy,
    *,
    batch_size: int | None = None,
    max_tokens: int | Literal["auto"] | None = None,
    quadratic_length: int | None = None,
    shuffle: bool = True,
    seed: int = 0,
    rank: int | None = None,
    world_size: int | None = None,
    task: Task | str | None = None,
    pad_values: Mapping[str, float] | None = None,
    buffer_size: int = BUFFER_SIZE,
    **dataloader_kwargs: Any,
) -> Loader:
    """A `DataLoader` that batches by length, as `LengthBatchSampler` describes, and pads as `Collator` does.

        for batch in make_loader(prepared, tok, max_tokens=4096):
            model(**batch.to(model.device)).loss.backward()

    Args:
        prepared: A dataset, a stream, or a list of rows.
        tok: A tokenizer; or a `Policy`, for sequences that are not text.
        max_tokens: With `"auto"`, the budget that makes about as many batches as `batch_size` would.
        rank, world_size: By default those of `torch.distributed`, if it is running.
        task: By default the one in the dataset's record.
        buffer_size: How many rows of a stream are grouped at a time.
        **dataloader_kwargs: For `DataLoader`, such as `num_workers` and `pin_memory`.
    """
    if taken := {"sampler", "batch_sampler", "collate_fn", "drop_last"} & dataloader_kwargs.keys():
        raise HfpadError(
            f"make_loader decides {min(taken)} itself. For more control, use LengthBatchSampler and Collator."
        )
    max_tokens, prepared = checked_max_tokens(max_tokens), visible_columns(prepared)
    if max_tokens == "auto" and batch_size is None:
        raise HfpadError("max_tokens='auto' makes as many batches as a batch size would. Pass batch_size= too.")
    # A stream would not meet a mistake until it is read.
    Budget(batch_size, None if max_tokens == "auto" else max_tokens, quadratic_length)
    collator = for_dataset(Collator(tok, task=task, pad_values=pad_values), prepared)
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    if world_size is None:
        world_size = torch.distributed.get_world_size() if is_distributed else 1
    if rank is None:
        if world_size > 1 and not is_distributed:
            raise HfpadError(f"With world_size={world_size}, say which rank this is: pass rank=.")
        rank = torch.distributed.get_rank() if world_size > 1 else 0
    policy, schema = collator.setup.policy, budget_schema(collator)
    batching = Batching(batch_size, max_tokens, quadratic_length, policy, schema, shuffle, seed, rank, world_size)
    batching = replace(batching, measure=Measure(main_input_for(collator)))
    return Loader(prepared, collator, batching, buffer_size=check_int("buffer_size", buffer_size), **dataloader_kwargs)


def main_input_for(collator: Collator) -> str | Callable[[Any], str]:
    """The column that this collator pads by, or what finds it in a row."""
    return partial(main_input_of_row, pad_values=collator.pad_values) if collator.tokenizer is None else "input_ids"


def budget_schema(collator: Collator) -> Schema:
    """What a token budget must know of the rows that this collator pads."""
    schema = collator.schema if collator.schema.loss else schema_of_head(collator.setup.facts)
    return replace(schema, target_policy=collator.setup.target_policy(schema))


class Loader(torch.utils.data.DataLoader[Any]):
    """The loader of `make_loader` and the Trainers. Each pass over it is the next epoch."""

    def __init__(
        self,
        dataset: Any,
        collate: Collate,
        batching: Batching,
        *,
        buffer_size: int = BUFFER_SIZE,
        with_extras: bool = True,
        **options: Any,
    ) -> None:
        is_indexed = isinstance(dataset, Sized) and not isinstance(dataset, torch.utils.data.IterableDataset)
        if isinstance(dataset, Mapping | str) or not (is_indexed or isinstance(dataset, Iterable)):
            raise HfpadError(f"A loader takes one dataset, such as prepared['train'], not {show(dataset)}.")
        # DataLoader would otherwise draw from the global generator, and a resumed run's dropout would differ.
        options.setdefault("generator", torch.Generator().manual_seed(batching.seed + batching.rank))
        self._epochs: EpochSampler | StreamSource
        if is_indexed:
            self._epochs = batching.sampler(dataset)
            source = IndexedSource(dataset, collate, seed=batching.seed, with_extras=with_extras)
            super().__init__(source, batch_sampler=self._epochs, collate_fn=unchanged, **options)
        else:
            self._epochs = StreamSource(dataset, collate, batching, buffer_size)
            super().__init__(self._epochs, batch_size=None, collate_fn=unchanged, **options)
        self.batching = batching
        self.label_names: Sequence[str | None] | None = None  # the model's, if the labels were renumbered for it
        self._seen: dict[str, int] = {}
        # `accelerator.prepare` hands back a loader with this mark, where it would shard it a second time.
        self._is_accelerate_prepared = batching.world_size > 1

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        epoch = self._epochs.epoch
        first = self._epochs._next_batch if isinstance(self._epochs, EpochSampler) else 0
        for seen, batch in enumerate(self._batches(), first + 1):
            self._seen = {"epoch": epoch, "batch": seen}
            yield batch
        self.set_epoch(epoch + 1)

    def _batches(self) -> Iterator[Batch]:
        if isinstance(self.dataset, IndexedSource) and not self.num_workers and not self.pin_memory:
            # With nothing to do but pass a batch along, DataLoader's iterator takes a third of the time.
            return self.dataset.batches(self._sampler)
        return super().__iter__()

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch. A state that was just loaded for that epoch is kept."""
        self._epochs.set_epoch(epoch)
        self._seen = {}

    def state_dict(self) -> dict[str, Any]:
        """The sampler's state at the last batch that was handed out, however far workers have fetched ahead."""
        if self.num_workers and not self.in_order:
            raise HfpadError("With in_order=False, no state can say which batches were seen. Leave it out.")
        return {**self._sampler.state_dict(), **self._seen}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass continue with the batch after that one."""
        self._sampler.load_state_dict(state)
        self._seen = {}

    @property
    def _sampler(self) -> EpochSampler:
        if not isinstance(self._epochs, EpochSampler):
            raise HfpadError(
                "A stream's loader has no state. To resume, call set_epoch and skip the batches that were seen."
            )
        return self._epochs


def unchanged(batch: Any) -> Any:
    return batch
