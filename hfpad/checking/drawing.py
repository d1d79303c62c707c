"""Drawing a bounded number of a loader's batches, each with the rows that it was made from, in this process."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

import torch

from hfpad.checking.findings import NotRun, describe
from hfpad.errors import HfpadError, name_rows
from hfpad.training.restoring import reachable

_LEAST_BATCHES, _MOST_BATCHES, _ENOUGH_ROWS, _ENOUGH_TOKENS = 2, 256, 512, 250_000


@dataclass(frozen=True, eq=False)
class Drawn:
    """A batch as the collator made it.

    Attributes:
        rows: The dataset's rows, with all their columns. Empty where a stream is collated out of sight.
        numbers: Their places in the dataset.
    """

    batch: Mapping[str, Any]
    rows: Sequence[Any]
    numbers: Sequence[int]


def plain_loader(loader: Any) -> Any:
    """torch's loader inside accelerate's."""
    return getattr(loader, "base_dataloader", loader)


def draw(loader: Any, dataset: Any) -> list[Drawn]:
    """The first batches of an epoch. No worker is started.

    Args:
        dataset: What the loader was made from, before any columns were removed.
    """
    drawn, rows, tokens = [], 0, 0
    is_stream = isinstance(loader.dataset, torch.utils.data.IterableDataset)
    for each in islice(_from_stream(loader) if is_stream else _by_index(loader, dataset), _MOST_BATCHES):
        if not isinstance(each.batch, Mapping):
            kind = type(each.batch).__name__
            raise NotRun(f"A batch is a {kind}. The collator must give a dict of the model's inputs, by their names.")
        drawn.append(each)
        ids = each.batch.get("input_ids", ())
        rows, tokens = rows + (len(each.rows) or len(ids)), tokens + (ids.numel() if torch.is_tensor(ids) else 0)
        if len(drawn) >= _LEAST_BATCHES and (rows >= _ENOUGH_ROWS or tokens >= _ENOUGH_TOKENS or not tokens):
            break
    if not drawn:
        raise HfpadError("The dataset gives no batch to check. Check what was filtered out or skipped.")
    return drawn


def collated_together(loader: Any, drawn: Sequence[Drawn]) -> Mapping[str, Any]:
    """The rows of several batches as one."""
    if isinstance(loader.dataset, torch.utils.data.IterableDataset):
        return _collated(loader, [row for each in drawn for row in each.rows], [])
    numbers = [number for each in drawn for number in each.numbers]
    return _collated(loader, _fetched(loader.dataset, numbers), numbers)


def _by_index(loader: Any, dataset: Any) -> Iterator[Drawn]:
    if loader.batch_sampler is None:  # Each item is a batch already.
        yield from (Drawn(loader.collate_fn(loader.dataset[index]), [], []) for index in loader.sampler)
        return
    for numbers in filter(len, loader.batch_sampler):
        rows = _fetched(dataset, [int(number) for number in numbers])
        given = rows if loader.dataset is dataset else _fetched(loader.dataset, numbers)
        yield Drawn(_collated(loader, given, numbers), rows, list(map(int, numbers)))


def _from_stream(loader: Any) -> Iterator[Drawn]:
    held = (each for each in reachable(loader.dataset) if not isinstance(each, count))
    if any(isinstance(each, Iterator) for each in held):
        raise NotRun(
            "The stream holds an iterator or an open file, so rows that are read here would be missing from training. "
            "Pass a list of some of its rows as dataset=."
        )
    stream = iter(loader.dataset)
    if loader.batch_size is None:
        yield from (Drawn(loader.collate_fn(batch), [], []) for batch in stream)
        return
    for first in count(0, loader.batch_size):
        if not (rows := list(islice(stream, loader.batch_size))):
            return
        numbers = range(first, first + len(rows))
        yield Drawn(_collated(loader, rows, numbers), rows, numbers)


def _fetched(dataset: Any, numbers: Any) -> Any:
    """As a `DataLoader` fetches."""
    fetch = getattr(dataset, "__getitems__", None)
    return fetch(numbers) if fetch else [dataset[number] for number in numbers]


def _collated(loader: Any, rows: Any, numbers: Sequence[int]) -> Any:
    if isinstance(rows, list):  # Many collators pop from rows or extend their lists.
        rows = [{name: _copied(value) for name, value in row.items()} if isinstance(row, dict) else row for row in rows]
    try:
        return loader.collate_fn(rows)
    except HfpadError:
        raise
    except Exception as error:
        raise HfpadError(
            f"The collator fails on {name_rows(numbers)}, as it would in training. Fix that first: {describe(error)}"
        ) from error


def _copied(value: Any) -> Any:
    return copy.copy(value) if isinstance(value, list) else value
