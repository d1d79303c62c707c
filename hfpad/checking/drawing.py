"""Drawing a bounded number of a loader's batches, each with the rows that it was made from, in this process."""

from __future__ import annotations

import contextlib
import copy
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count, islice
from typing import Any

import numpy as np
import torch

from hfpad import _compat
from hfpad.arrays.convert import to_numpy
from hfpad.checking.findings import NotRun, describe
from hfpad.checking.passes import Passes, attempted
from hfpad.errors import HfpadError, name_rows
from hfpad.loading.indexed import IndexedSource
from hfpad.training.dry_run import as_in_training
from hfpad.training.restoring import reachable
from hfpad.training.rollouts import as_rows, generated_batches

_LEAST_BATCHES, _MOST_BATCHES, _ENOUGH_ROWS, _ENOUGH_TOKENS = 2, 256, 512, 250_000
_ROWS_WITH_MEDIA = 32  # Their images are decoded, and kept.
_MEDIA = re.compile(r"pixel_values|image_patches|flattened_patches|input_features|input_values|audio_values")


@dataclass(frozen=True, eq=False)
class Drawn:
    """A batch as a training step gets it.

    Attributes:
        rows: The dataset's rows, with all their columns. Empty where a stream is collated out of sight.
        numbers: Their places in the dataset.
        given: Those rows as the collator got them. Empty too if the batch was generated.
        sides: Its sequences under the usual keys: the batch itself, or one for `chosen_` and one for `rejected_`.
    """

    batch: Mapping[str, Any]
    rows: Sequence[Any] = ()
    numbers: Sequence[int] = ()
    given: Sequence[Any] = ()
    sides: Sequence[Mapping[str, Any]] = ()


def media_in(inputs: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """The images and the audio of a batch."""
    return {name: value for name, value in inputs.items() if _MEDIA.search(name) and torch.is_tensor(value)}


def plain_loader(loader: Any) -> Any:
    """torch's loader inside accelerate's."""
    return getattr(loader, "base_dataloader", loader)


def draw(loader: Any, dataset: Any, passes: Passes) -> list[Drawn]:
    """The first batches of an epoch. No worker is started.

    Args:
        dataset: What the loader was made from, before any columns were removed.
    """
    drawn, rows, tokens = [], 0, 0
    is_stream = isinstance(loader.dataset, torch.utils.data.IterableDataset)
    for each in islice(_from_stream(loader) if is_stream else _by_index(loader, dataset), _MOST_BATCHES):
        if _compat.has_rollouts(passes.trainer):
            return _generated(passes, each)
        if not isinstance(each.batch, Mapping):
            kind = type(each.batch).__name__
            raise NotRun(f"A batch is a {kind}. The collator must give a dict of the model's inputs, by their names.")
        drawn.append(replace(each, sides=_sides(each.batch, passes)))
        ids = [side["input_ids"] for side in drawn[-1].sides]
        rows, tokens = rows + (len(each.rows) or sum(map(len, ids))), tokens + sum(map(np.size, map(to_numpy, ids)))
        is_enough = rows >= (_ROWS_WITH_MEDIA if media_in(each.batch) else _ENOUGH_ROWS) or tokens >= _ENOUGH_TOKENS
        if len(drawn) >= _LEAST_BATCHES and (is_enough or not tokens):
            break
    if not drawn:
        raise HfpadError("The dataset gives no batch to check. Check what was filtered out or skipped.")
    return drawn


def _sides(batch: Mapping[str, Any], passes: Passes) -> list[Mapping[str, Any]]:
    """Of several sides, only those with labels are trained on, if any has them. A loss may also tokenize by itself."""
    names = [name for name, ids in batch.items() if name.endswith("input_ids") and getattr(ids, "ndim", 0) > 1]
    if "input_ids" in names:
        return [batch]
    prefixes = [name.removesuffix("input_ids") for name in names if not name.endswith("decoder_input_ids")]
    sides = [{key.removeprefix(each): batch[key] for key in batch if key.startswith(each)} for each in prefixes]
    if not sides and passes.trainer is not None and not passes.is_spread and not media_in(batch):
        with contextlib.suppress(NotRun), attempted():
            sides = [dict(passes.call_for(batch).inputs)]
    return [each for each in sides if "labels" in each] or [*sides]


def _generated(passes: Passes, prompts: Drawn) -> list[Drawn]:
    """The micro-batches that the Trainer generates from one batch of prompts. Its reward functions are called."""
    trainer = passes.trainer
    if passes.is_spread or getattr(trainer, "use_vllm", False):
        raise NotRun("Generating involves other processes. Run the check once in one process, with use_vllm=False.")
    with attempted(), passes.running(), as_in_training(trainer):
        batches = generated_batches(trainer, prompts.batch)
    drawn = []
    for batch, places in batches:
        side, mask = as_rows(batch), batch["completion_mask"] * batch.get("tool_mask", 1)
        side["completion_mask"] = torch.cat([torch.zeros_like(batch["prompt_mask"]), mask], 1)
        rows, numbers = ([each[place] for place in places if each] for each in (prompts.rows, prompts.numbers))
        drawn.append(Drawn(batch, rows, numbers, sides=[side]))
    return drawn


def _by_index(loader: Any, dataset: Any) -> Iterator[Drawn]:
    if loader.batch_sampler is None:  # Each item is a batch already.
        yield from (Drawn(loader.collate_fn(loader.dataset[index])) for index in loader.sampler)
        return
    for numbers in filter(len, loader.batch_sampler):
        rows = _fetched(dataset, [int(number) for number in numbers])
        given = rows if loader.dataset is dataset else _fetched(loader.dataset, numbers)
        batch = _through(loader.collate_fn, given, numbers)
        if isinstance(source := loader.dataset, IndexedSource):  # It has collated them itself.
            given = rows if source.dataset is dataset else _fetched(source.dataset, numbers)
        yield Drawn(batch, rows, list(map(int, numbers)), given if isinstance(given, list) else ())


def _from_stream(loader: Any) -> Iterator[Drawn]:
    held = (each for each in reachable(loader.dataset) if not isinstance(each, count))
    if any(isinstance(each, Iterator) for each in held):
        raise NotRun(
            "The stream holds an iterator or an open file, so rows that are read here would be missing from training. "
            "Pass a list of some of its rows as dataset=."
        )
    stream = iter(loader.dataset)
    if loader.batch_size is None:
        yield from (Drawn(loader.collate_fn(batch)) for batch in stream)
        return
    for first in count(0, loader.batch_size):
        if not (rows := list(islice(stream, loader.batch_size))):
            return
        numbers = range(first, first + len(rows))
        yield Drawn(collated(loader, rows, numbers), rows, numbers, rows)


def _fetched(dataset: Any, numbers: Any) -> Any:
    """As a `DataLoader` fetches."""
    fetch = getattr(dataset, "__getitems__", None)
    return fetch(numbers) if fetch else [dataset[number] for number in numbers]


def collated(loader: Any, rows: Any, numbers: Sequence[int]) -> Any:
    """The loader's batch of these rows, which stay as they are."""
    source = loader.dataset
    return _through(source.collate if isinstance(source, IndexedSource) else loader.collate_fn, rows, numbers)


def _through(collate: Callable[[Any], Any], rows: Any, numbers: Sequence[int]) -> Any:
    if isinstance(rows, list):  # Many collators pop from rows or extend their lists.
        rows = [*map(_copied, rows)]
    try:
        return collate(rows)
    except HfpadError:
        raise
    except Exception as error:
        raise HfpadError(
            f"The collator fails on {name_rows(numbers)}, as it would in training. Fix that first: {describe(error)}"
        ) from error


def _copied(value: Any) -> Any:
    """Chats too, into whose messages a collator may put the images."""
    if isinstance(value, dict):
        return {name: _copied(each) for name, each in value.items()}
    is_nested = isinstance(value, list) and bool(value) and isinstance(value[0], dict | list)
    return [*map(_copied, value)] if is_nested else copy.copy(value) if isinstance(value, list) else value
