"""What a loader reads from: a dataset or a stream, giving finished batches."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch

from hfpad.arrays.ragged import Array
from hfpad.encoding.batch import Batch
from hfpad.encoding.padder import IGNORE
from hfpad.errors import HfpadError, RowError, show
from hfpad.loading.bulk import in_bulk
from hfpad.loading.choices import choice_count
from hfpad.loading.collator import Collator
from hfpad.loading.columns import Columns
from hfpad.loading.gather import Gatherer, has_nested_lists, is_stored, stored_lengths
from hfpad.loading.masking import Draw
from hfpad.loading.sampler import EpochSampler, LengthBatchSampler, identity_of
from hfpad.planning.batches import Budget, PlainPlanner
from hfpad.policies import Policy

Collate = Callable[[Any], Mapping[str, Any]]


@dataclass(frozen=True)
class Batching:
    """How a loader forms batches: `LengthBatchSampler`'s arguments, and whether to group by length at all."""

    batch_size: int | None
    max_tokens: int | None
    quadratic_length: int | None
    policy: Policy
    shuffle: bool
    seed: int
    rank: int
    world_size: int
    by_length: bool = True

    def sampler(self, rows: Any, length_column: str = "length") -> EpochSampler:
        """A sampler over a dataset or a list of rows. Their lengths are read only if they are needed."""
        settings = dict(vars(self))
        if settings.pop("by_length"):
            lengths, choices = _lengths_of(rows, length_column)
            if self.max_tokens and choices:
                settings["max_tokens"] = max(self.max_tokens // choices, 1)
            return LengthBatchSampler(lengths, **settings)
        assert self.batch_size is not None
        planner = PlainPlanner(len(rows), self.batch_size, self.world_size)
        identity = {**identity_of(np.zeros(0), Budget(self.batch_size)), "rows": len(rows)}
        return EpochSampler(
            planner, identity, **{key: settings[key] for key in ("shuffle", "seed", "rank", "world_size")}
        )


def _lengths_of(rows: Any, length_column: str) -> tuple[Array, int]:
    """The number of tokens in each row, or in its longest choice; and how many choices rows have, if any."""
    columns = getattr(rows, "column_names", ())
    if is_stored(rows) and "input_ids" in columns and not has_nested_lists(rows, "input_ids"):
        return stored_lengths(rows, "input_ids"), 0

    def ids_of(number: int) -> Any:
        row = rows[number]
        if not isinstance(row, Mapping) or row.get("input_ids") is None:
            raise RowError([number], f"is {show(row)}, not a dict with input_ids. Tokenize with tok.prepare first.")
        return row["input_ids"]

    if length_column in columns:
        first = rows[0].get("input_ids") if len(rows) else None
        return stored_lengths(rows, length_column), choice_count(first)
    choices = choice_count(ids_of(0)) if len(rows) else 0
    lengths = [max(map(len, ids)) if choices else len(ids) for ids in map(ids_of, range(len(rows)))]
    return np.array(lengths, np.int64), choices


def finished(collate: Collate, rows: Any, draw: Draw, *, is_filler: bool) -> Batch:
    """Collate the rows at `draw.rows` of a dataset. A filler gets labels that a loss ignores, where there are such."""
    try:
        if type(collate) is Collator:  # A subclass may have its own `__call__`.
            made: Mapping[str, Any] = collate._collate(rows if type(rows) is Columns else Columns.of(rows), draw)
        else:
            made = collate(rows)
    except RowError as error:
        raise error.renumbered(draw.rows) from None
    if type(made) is not Batch and not isinstance(made, Mapping):
        raise HfpadError(f"The collator must return a dict of tensors, not {show(made)}.")
    batch = made if type(made) is Batch else Batch(made)
    batch.indices = [] if is_filler else list(draw.rows)
    if is_filler:
        if torch.is_tensor(labels := batch.get("labels")) and not labels.is_floating_point():
            batch["labels"] = torch.full_like(labels, IGNORE)
        for name in {"start_positions", "end_positions"} & batch.keys():
            batch[name] = torch.full_like(batch[name], batch["input_ids"].shape[-1])
    return batch


class IndexedSource(torch.utils.data.Dataset[Any]):
    """A dataset that gives a whole batch at once: from its Arrow buffers, if it has them and the collator is hfpad's.

    Args:
        with_extras: Also gather the columns that are not model inputs.
    """

    def __init__(self, dataset: Any, collate: Collate, *, seed: int, with_extras: bool) -> None:
        self.dataset = dataset
        self._seed = seed
        self._collate = collate
        self._gatherer = None
        if is_stored(dataset) and type(collate) is Collator:  # A subclass may expect rows.
            names = [name for name in dataset.column_names if with_extras or collate._is_input(name)]
            self._gatherer = Gatherer(dataset, names)

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        return self.dataset[index]

    def __getitems__(self, indices: Sequence[int]) -> Batch:
        draw = Draw(self._seed, getattr(indices, "epoch", 0), indices or [0])
        return finished(self._collate, (self._gatherer or self._rows)(draw.rows), draw, is_filler=not indices)

    def batches(self, sampler: EpochSampler) -> Iterator[Batch]:
        """The rest of an epoch, in this process."""
        collate: Any = self._collate
        is_plain = self._gatherer and self._gatherer.has_only_numbers_beside("input_ids")
        if not is_plain or collate._is_free or collate.return_tensors != "pt":
            return map(self.__getitems__, sampler)
        count = len(sampler) - sampler._next_batch
        return in_bulk(iter(sampler), count, stored_lengths(self.dataset, "input_ids"), self.__getitems__)

    def _rows(self, indices: Sequence[int]) -> list[Any]:
        if hasattr(self.dataset, "__getitems__"):
            return self.dataset.__getitems__(list(indices))
        return [self.dataset[index] for index in indices]


class StreamSource(torch.utils.data.IterableDataset[Any]):
    """Batches a stream, a buffer at a time.

    Every rank reads the whole stream and takes its share of each buffer, so all of them stop at the same step.
    """

    def __init__(self, stream: Any, collate: Collate, batching: Batching, buffer_size: int) -> None:
        self.stream = stream
        self._collate = collate
        self._batching = batching
        step = (batching.batch_size or 1) * batching.world_size
        self._buffer_size = max(buffer_size // step, 1) * step if batching.by_length else step
        self._epoch = torch.tensor(0).share_memory_()  # so that persistent workers see it change

    @property
    def epoch(self) -> int:
        return int(self._epoch)

    def set_epoch(self, epoch: int) -> None:
        self._epoch.fill_(epoch)

    def __iter__(self) -> Iterator[Batch]:
        epoch = self.epoch
        if self._batching.shuffle and hasattr(self.stream, "set_epoch"):
            self.stream.set_epoch(epoch)
        rows, first = iter(self.stream), 0
        while buffer := list(islice(rows, self._buffer_size)):
            yield from self._batches(buffer, first, epoch)
            first += len(buffer)

    def _batches(self, buffer: list[Any], first: int, epoch: int) -> Iterator[Batch]:
        try:
            sampler = self._batching.sampler(buffer)
        except RowError as error:
            raise error.renumbered(range(first, first + len(buffer))) from None
        sampler.set_epoch(epoch << 48 | first)  # another draw for each buffer
        worker = torch.utils.data.get_worker_info()  # Each numbers its own part of the stream from 0.
        seed = self._batching.seed + (worker.id << 32 if worker else 0)
        for indices in sampler:
            chosen = indices or [0]
            draw = Draw(seed, epoch, [first + index for index in chosen])
            yield finished(self._collate, [buffer[index] for index in chosen], draw, is_filler=not indices)
