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
from hfpad.loading.collator import Collator
from hfpad.loading.gather import Gatherer, is_stored, stored_lengths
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

    def sampler(self, rows: int, lengths: Callable[[], Array]) -> EpochSampler:
        """A sampler over so many rows. Their lengths are read only if they are needed."""
        settings = dict(vars(self))
        if settings.pop("by_length"):
            return LengthBatchSampler(lengths(), **settings)
        assert self.batch_size is not None
        planner = PlainPlanner(rows, self.batch_size, self.world_size)
        identity = {**identity_of(np.zeros(0), Budget(self.batch_size)), "rows": rows}
        return EpochSampler(
            planner, identity, **{key: settings[key] for key in ("shuffle", "seed", "rank", "world_size")}
        )


def lengths_of(rows: Any, length_column: str = "length") -> Array:
    """The number of tokens in each row of a dataset."""
    columns = getattr(rows, "column_names", ())
    if is_stored(rows) and "input_ids" in columns:
        return stored_lengths(rows, "input_ids")
    if length_column in columns:
        return stored_lengths(rows, length_column)
    lengths = np.empty(len(rows), np.int64)
    for number in range(len(rows)):
        row = rows[number]
        if not isinstance(row, Mapping) or row.get("input_ids") is None:
            raise RowError([number], f"is {show(row)}, not a dict with input_ids. Tokenize with tok.prepare first.")
        lengths[number] = len(row["input_ids"])
    return lengths


def finished(collate: Collate, fetch: Callable[[Sequence[int]], Any], indices: Sequence[int], first: int = 0) -> Batch:
    """Fetch and collate some rows. For none, make a filler: row 0, with labels that a loss ignores where it can.

    Args:
        first: The place in the dataset of what `fetch` calls row 0.
    """
    try:
        made = collate(fetch(indices or [0]))
    except RowError as error:
        raise error.renumbered([first + index for index in indices or [0]]) from None
    if type(made) is not Batch and not isinstance(made, Mapping):
        raise HfpadError(f"The collator must return a dict of tensors, not {show(made)}.")
    batch = made if type(made) is Batch else Batch(made)
    batch.indices = [first + index for index in indices] if first else list(indices)
    if not indices:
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

    def __init__(self, dataset: Any, collate: Collate, *, with_extras: bool) -> None:
        self.dataset = dataset
        self._collate = collate
        self._gatherer = None
        if is_stored(dataset) and type(collate) is Collator:  # A subclass may expect rows.
            names = [name for name in dataset.column_names if with_extras or collate.is_input(name)]
            self._gatherer = Gatherer(dataset, names)

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        return self.dataset[index]

    def __getitems__(self, indices: Sequence[int]) -> Batch:
        return finished(self._collate, self._gatherer or self._rows, indices)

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
            sampler = self._batching.sampler(len(buffer), lambda: lengths_of(buffer))
        except RowError as error:
            raise error.renumbered(range(first, first + len(buffer))) from None
        sampler.set_epoch(epoch << 48 | first)  # another draw for each buffer
        for indices in sampler:
            yield finished(self._collate, lambda chosen: [buffer[index] for index in chosen], indices, first)
