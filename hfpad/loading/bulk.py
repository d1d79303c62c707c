"""Collate several small batches of equal width in one call, since per-call overhead dominates."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np

from hfpad.arrays.ragged import Array, offsets_of
from hfpad.batches.batch import Batch
from hfpad.loading.sampler import Indices

_TOKENS_AHEAD = 250_000


def in_bulk(batches: Iterator[Any], count: int, lengths: Array, make: Callable[[Indices], Batch]) -> Iterator[Batch]:
    """The same batches as `map(make, batches)`, sooner.

    A batch's width must follow from its longest row, and each of its values must be a tensor with the rows on axis 0.

    Args:
        count: How many batches there are. The iterator is not run out ahead of time, which would end its epoch.
    """
    ahead = max(_TOKENS_AHEAD * count // max(int(lengths.sum()), 1), 1)
    for first in range(0, count, ahead):
        yield from _window(list(islice(batches, min(ahead, count - first))), lengths, make)
    yield from map(make, batches)


def _window(batches: Sequence[Indices], lengths: Array, make: Callable[[Indices], Batch]) -> list[Batch]:
    if not all(batches):  # A filler has no width.
        return list(map(make, batches))
    bounds = offsets_of([len(batch) for batch in batches])
    rows = np.fromiter(chain.from_iterable(batches), np.intp, bounds[-1])
    alike = defaultdict(list)
    for place, longest in enumerate(np.maximum.reduceat(lengths[rows], bounds[:-1]).tolist()):
        alike[longest].append(place)

    made: dict[int, Batch] = {}
    for places in alike.values():
        joined = Indices(chain.from_iterable(batches[place] for place in places))
        joined.epoch = batches[0].epoch
        whole = make(joined)
        made.update(zip(places, _split(whole, [batches[p] for p in places]) if places[1:] else [whole], strict=True))
    return [made[place] for place in range(len(batches))]


def _split(whole: Batch, parts: Sequence[Indices]) -> Iterator[Batch]:
    sizes = [len(part) for part in parts]
    inputs, extras = (
        {name: tensor.split_with_sizes(sizes) for name, tensor in each.items()} for each in (whole.data, whole.extras)
    )
    for place, part in enumerate(parts):
        own = {name: tensors[place] for name, tensors in extras.items()}
        batch = Batch(extras=own, offset_mapping=own.get("offset_mapping"))
        batch.data, batch.indices = {name: tensors[place] for name, tensors in inputs.items()}, list(part)
        batch.schema = whole.schema
        yield batch
