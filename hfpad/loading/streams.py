"""Batches from a stream, which has no length and can only be read from its start."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import chain, groupby, islice
from typing import Any

import numpy as np
import torch

from hfpad import _compat
from hfpad.batches.batch import Batch
from hfpad.collating.masking import MaskSeed
from hfpad.data.record import find_record
from hfpad.errors import HfpadError, RowError, warn
from hfpad.loading.batching import Batching
from hfpad.loading.indexed import Collate, collate_batch
from hfpad.loading.sampler import Position


class StreamSource(torch.utils.data.IterableDataset[Any]):
    """Batches a stream, a buffer at a time.

    Every rank reads the whole stream and takes its share of each buffer, so all of them stop at the same step.

    Attributes:
        start: Where the loader's next pass begins.
    """

    def __init__(self, stream: Any, collate: Collate, batching: Batching, buffer_size: int) -> None:
        if batching.world_size > 1:
            _check_same_on_all_ranks(stream)
        if "example_index" in (getattr(stream, "column_names", None) or ()) and find_record(stream) is None:
            warn(
                "This stream holds prepared rows but not their record, which to_iterable_dataset and exports drop. "
                "So its tokenizer cannot be verified, and its task is unknown unless you pass task=. "
                "To keep the record, make the stream first and then call tok.prepare on it."
            )
        self.stream = stream
        self._collate = collate
        self._batching = batching
        step = (batching.batch_size or 1) * batching.world_size
        self._buffer_size = max(buffer_size // step, 1) * step if batching.by_length else step
        self.start = Position()
        self._epoch = torch.tensor(0).share_memory_()  # so that persistent workers see it change

    @property
    def identity(self) -> dict[str, Any]:
        """The settings that decide the batches."""
        if size := self._batching.global_batch_size:
            return {"global_batch_size": size, "shuffle": self._batching.shuffle, "seed": self._batching.seed}
        names = ("world_size", "batch_size", "max_tokens", "quadratic_length", "shuffle", "seed")
        return {**{name: getattr(self._batching, name) for name in names}, "buffer_size": self._buffer_size}

    @property
    def collate(self) -> Collate:
        return self._collate

    def set_epoch(self, epoch: int) -> None:
        self.start = self.start.in_epoch(epoch)
        self._epoch.fill_(epoch)

    def __iter__(self) -> Iterator[Batch]:
        epoch = int(self._epoch)
        if self._batching.shuffle and hasattr(self.stream, "set_epoch"):
            self.stream.set_epoch(epoch)
        rows, first = iter(self.stream), 0
        first_rows = list(islice(rows, self._batching.first_rows))
        for buffer in self._buffers(chain(first_rows, rows)):
            for batch in self._batches(buffer, first, epoch):
                batch.first_rows, first_rows = first_rows, []  # which the loader takes off
                yield batch
            first += len(buffer)

    def _buffers(self, rows: Iterator[Any]) -> Iterator[list[Any]]:
        """So many rows at a time; or under `global_batch_size`, the rows of a step's examples."""
        if not (size := self._batching.global_batch_size):
            return iter(lambda: list(islice(rows, self._buffer_size)), [])
        examples = (list(its) for _, its in groupby(rows, _example_of))
        return iter(lambda: [*chain.from_iterable(islice(examples, size))], [])

    def _batches(self, buffer: list[Any], first: int, epoch: int) -> Iterator[Batch]:
        try:
            sampler = self._batching.sampler(buffer)
            sampler.set_epoch(epoch << 48 | first)  # another shuffle for each buffer
            planned = list(sampler)
        except RowError as error:
            raise error.renumbered(range(first, first + len(buffer))) from None
        worker = torch.utils.data.get_worker_info()  # Each numbers its own part of the stream from 0.
        seed = self._batching.seed + (worker.id << 32 if worker else 0)
        checksum = self._batching.measure.checksum(buffer)
        for indices in planned:
            chosen = indices or [0]
            mask_seed = MaskSeed(seed, epoch, [first + index for index in chosen])
            batch = collate_batch(self._collate, [buffer[index] for index in chosen], mask_seed, is_filler=not indices)
            batch.buffer_checksum = checksum
            yield batch


def _example_of(row: Any) -> object:
    """A value that is equal for the rows of one example. A pack, or a row that does not say, is its own."""
    index = row.get("example_index") if isinstance(row, Mapping) else None
    return index if index is not None and np.ndim(index) == 0 else object()


def _check_same_on_all_ranks(stream: Any) -> None:
    """Refuse a stream of `datasets` that shows in its settings that each rank would read other rows."""
    if _compat.is_split_by_node(stream):
        raise HfpadError(
            "This stream went through split_dataset_by_node, and sharing it among the ranks again would lose rows. "
            "Pass the whole stream: each rank takes its share."
        )
    for is_seeded in map(_is_seeded, _compat.stream_generators(stream)):
        if is_seeded is None:
            warn(
                "Under NumPy 1, hfpad cannot tell whether this stream was shuffled or interleaved with a seed. "
                "Without one, each rank reads another order, and rows are repeated and missed."
            )
        elif not is_seeded:
            raise HfpadError(
                "This stream is shuffled or interleaved without a seed, so each rank would read another order, and "
                "rows would be repeated and missed. Pass a seed, as in stream.shuffle(seed=42)."
            )


def _is_seeded(generator: Any) -> bool | None:
    """False if NumPy seeded this generator from the system, which gives it 128 bits. None if that cannot be told."""
    bits = getattr(generator, "bit_generator", None)
    if not isinstance(bits, np.random.PCG64):
        return True
    seed: Any = bits.seed_seq
    # A copy may have forgotten its seed. The increment shows whether this one is the true one.
    if np.random.PCG64(seed).state["state"]["inc"] != bits.state["state"]["inc"]:
        return _compat.copies_keep_seeds() or None
    return not (isinstance(seed.entropy, int) and seed.entropy.bit_length() > 64)
