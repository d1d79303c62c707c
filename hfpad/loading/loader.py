"""From a prepared dataset to batches of tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, Literal

import torch
from torch.utils.data import DistributedSampler

from hfpad import _compat
from hfpad.batches.batch import Batch
from hfpad.collating.collator import Collator, for_dataset
from hfpad.collating.frames import main_input_of_row
from hfpad.data.foreign_rows import schema_of_head
from hfpad.data.ray_blocks import is_ray_dataset
from hfpad.errors import HfpadError, check_int, cite
from hfpad.formats import versioned
from hfpad.loading.batching import Batching, checked_max_tokens
from hfpad.loading.gather import visible_columns
from hfpad.loading.indexed import Collate, IndexedSource
from hfpad.loading.lengths import Measure
from hfpad.loading.sampler import EpochSampler, Position, changed_run
from hfpad.loading.streams import StreamSource
from hfpad.loading.unlike_media import refusal_to_mix
from hfpad.planning.batches import Budget
from hfpad.policies import Policy, Side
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
    check_int("seed", seed, minimum=0)
    for name, value, least in (("rank", rank, 0), ("world_size", world_size, 1)):
        if value is not None:
            check_int(name, value, least)
    group_size = _group_size()
    is_assumed, world_size = world_size is None, (group_size or 1) if world_size is None else world_size
    if rank is None:
        if world_size > 1 and not group_size:
            raise HfpadError(f"With world_size={world_size}, say which rank this is: pass rank=.")
        rank = torch.distributed.get_rank() if world_size > 1 else 0
    policy, schema = collator.setup.policy, budget_schema(collator)
    batching = Batching(batch_size, max_tokens, quadratic_length, policy, schema, shuffle, seed, rank, world_size)
    batching = replace(batching, measure=Measure(main_input_for(collator)), assumes_world_size=is_assumed)
    check_int("buffer_size", buffer_size)
    if (batch_size != 1 or max_tokens == "auto") and (refusal := refusal_to_mix(prepared, collator)):
        raise refusal
    return Loader.of(prepared, collator, batching, buffer_size=buffer_size, **dataloader_kwargs)


def _group_size() -> int | None:
    """The world size of `torch.distributed`, if it is running."""
    is_running = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_world_size() if is_running else None


def main_input_for(collator: Collator) -> str | Callable[[Any], str]:
    """The column that this collator pads by, or what finds it in a row."""
    return partial(main_input_of_row, pad_values=collator.pad_values) if collator.tokenizer is None else "input_ids"


def budget_schema(collator: Collator) -> Schema:
    """What a token budget must know of the rows that this collator pads."""
    schema = collator.schema if collator.schema.loss else schema_of_head(collator.setup.facts)
    return replace(schema, target_policy=collator.setup.target_policy(schema))


class Loader(torch.utils.data.DataLoader[Any]):
    """The loader of `make_loader` and the Trainers. Each pass over it is the next epoch.

    Lightning builds a loader again from its attributes, so `__init__` takes just those. Make one with `Loader.of`.

    Attributes:
        first_rows: Some rows of a stream, once its first batch was read, if `Batching.first_rows` asks for them.
        padding_side: How a Trainer pads the rows, if their record says otherwise.
    """

    first_rows: Sequence[Any] = ()
    padding_side: Side | None = None

    def __init__(
        self, dataset: Any, *, epochs: EpochSampler | StreamSource, batching: Batching, **options: Any
    ) -> None:
        super().__init__(dataset, **options)
        self.epochs, self.batching = epochs, batching
        vars(self)["sampler"] = _RankSampler(self.sampler, epochs, batching)  # DataLoader forbids the assignment.
        self.label_names: Sequence[str | None] | None = None  # the model's, if the labels were renumbered for it
        self._seen: Position | None = None  # None between passes
        self._checksum = self._loaded_checksum = 0  # of a stream's rows: up to there, and up to a loaded state
        # `accelerator.prepare` hands back a loader with this mark, where it would shard it a second time.
        setattr(self, _compat.PREPARED, batching.world_size > 1)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_epochs" in state:  # as 0.2.0 pickled it
            state |= {"epochs": state.pop("_epochs"), "_seen": None, "_checksum": 0, "_loaded_checksum": 0}
        vars(self).update(state)

    @classmethod
    def of(
        cls,
        dataset: Any,
        collate: Collate,
        batching: Batching,
        *,
        buffer_size: int = BUFFER_SIZE,
        with_extras: bool = True,
        **options: Any,
    ) -> Loader:
        if is_ray_dataset(dataset):
            raise HfpadError(
                "A loader cannot read a Ray dataset. Store it with write_parquet(folder), and pass "
                "datasets.Dataset.from_parquet(f'{folder}/*.parquet') and its task=."
            )
        is_indexed = isinstance(dataset, Sized) and not isinstance(dataset, torch.utils.data.IterableDataset)
        if isinstance(dataset, Mapping | str) or not (is_indexed or isinstance(dataset, Iterable)):
            raise HfpadError(f"A loader takes one dataset, such as prepared['train'], not {cite(dataset)}.")
        # DataLoader would otherwise draw from the global generator, and a resumed run's dropout would differ.
        options.setdefault("generator", torch.Generator().manual_seed(batching.seed + batching.rank))
        options.update(batching=batching, collate_fn=unchanged)
        if not is_indexed:
            stream = StreamSource(dataset, collate, batching, buffer_size)
            return cls(stream, epochs=stream, batch_size=None, **options)
        sampler = batching.sampler(dataset)
        source = IndexedSource(dataset, collate, seed=batching.seed, with_extras=with_extras)
        return cls(source, epochs=sampler, batch_sampler=sampler, **options)

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        start = self.epochs.start
        following = Position(start.epoch + 1)
        self.epochs.set_epoch(start.epoch)
        batches = self._batches() if self.batch_sampler is not None else self._stream_from(start.batch)
        for seen, batch in enumerate(batches, start.batch + 1):
            self._seen = Position(start.epoch, seen)
            # A rank that only looks at one batch must not get an epoch ahead of the others.
            is_look = self.batching.world_size > 1 and seen == start.batch + 1 and seen != self._steps
            self.epochs.start = start if is_look else following
            yield batch
        self.set_epoch(following.epoch)

    @property
    def _steps(self) -> int | None:
        return None if self.batch_sampler is None else len(self)

    def _batches(self) -> Iterator[Batch]:
        is_plain = self.batch_sampler is self.epochs and not self.num_workers and not self.pin_memory
        if is_plain and isinstance(self.dataset, IndexedSource) and isinstance(self.epochs, EpochSampler):
            # With nothing to do but pass a batch along, DataLoader's iterator takes a third of the time.
            return self.dataset.batches(self.epochs)
        return super().__iter__()

    def _stream_from(self, first: int) -> Iterator[Batch]:
        """A stream's batches after so many, which must be those that the loaded state had seen."""
        batches = map(self._without_first_rows, self._batches())
        checksum = sum(batch.buffer_checksum or 0 for batch in islice(batches, first))
        if first and checksum != self._loaded_checksum:
            raise changed_run("other data, or a stream in another order")
        for batch in batches:
            self._checksum = checksum = checksum + (batch.buffer_checksum or 0)
            yield batch

    def _without_first_rows(self, batch: Batch) -> Batch:
        self.first_rows, batch.first_rows = batch.first_rows or self.first_rows, ()
        return batch

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch. A state that was just loaded for that epoch is kept."""
        self.epochs.set_epoch(epoch)
        self._seen = None

    @property
    def can_resume(self) -> bool:
        return self.in_order or not self.num_workers

    def state_dict(self) -> dict[str, Any]:
        """The place of the last batch that was handed out, however far workers have fetched ahead."""
        if not self.can_resume:
            raise HfpadError("With in_order=False, no state can say which batches were seen. Leave it out.")
        position = (self._seen or self.epochs.start)._asdict()
        if isinstance(self.epochs, EpochSampler):
            return {**self.epochs.state_dict(), **position}
        checksum = self._checksum if self._seen else self._loaded_checksum
        return versioned({**position, **self._stream_settings(self.epochs), "checksum": checksum})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass continue with the batch after that one. A stream is read up to there again."""
        if isinstance(self.epochs, EpochSampler):
            self.epochs.load_state_dict(state)
        else:
            self.epochs.start = Position.of_state(state, self._stream_settings(self.epochs))
            self._loaded_checksum = state.get("checksum", 0)
        self._seen = None

    def _stream_settings(self, stream: StreamSource) -> dict[str, Any]:
        return {**stream.identity, "num_workers": max(self.num_workers, 1)}


class _RankSampler(DistributedSampler[Any]):
    """A loader's `sampler`. Lightning and many loops set the epoch on it, and its type tells them not to shard."""

    def __init__(self, inner: Iterable[Any], epochs: EpochSampler | StreamSource, batching: Batching) -> None:
        super().__init__((), batching.world_size, batching.rank)  # type: ignore[arg-type]
        self._inner, self._epochs, self._is_assumed = inner, epochs, batching.assumes_world_size

    def __iter__(self) -> Iterator[Any]:
        return iter(self._inner)

    def set_epoch(self, epoch: int) -> None:
        if self._is_assumed and (size := _group_size() or 1) > self.num_replicas:
            raise HfpadError(
                f"This loader was made before the {size} processes were started, so each would read every row. "
                "Call make_loader afterwards (for Lightning, in train_dataloader), or pass rank= and world_size=."
            )
        self._epochs.set_epoch(epoch)


def unchanged(batch: Any) -> Any:
    return batch
