"""Batches from a dataset whose rows can be read in any order."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from hfpad.arrays.stored import row_order
from hfpad.batches.batch import Batch
from hfpad.batches.layout import FLAT_KEYS, SEQ_LENGTHS
from hfpad.collating.collator import Collator, reads
from hfpad.collating.frames import main_input_of_row
from hfpad.collating.masking import MaskSeed
from hfpad.data.foreign_rows import check_spelling, is_telling, schema_of_table
from hfpad.errors import HfpadError, RowError, cite
from hfpad.loading.bulk import in_bulk
from hfpad.loading.gather import Gatherer, first_row, has_nested_lists, is_list_column, is_stored, stored_lengths
from hfpad.loading.sampler import EpochSampler
from hfpad.schema import IGNORE

Collate = Callable[[Any], Mapping[str, Any]]


def collate_batch(collate: Collate, rows: Any, seed: MaskSeed, *, is_filler: bool) -> Batch:
    """Collate the rows at `seed.rows` of a dataset. A filler gets labels that a loss ignores, where there are such."""
    try:  # A subclass of `Collator` may have its own `__call__`.
        made = collate(rows, mask_seed=seed) if type(collate) is Collator else collate(rows)
    except RowError as error:
        raise error.renumbered(seed.rows) from None
    if type(made) is not Batch and not isinstance(made, Mapping):
        raise HfpadError(f"The collator must return a dict of tensors, not {cite(made)}.")
    batch = made if type(made) is Batch else Batch(made)
    batch.indices = [] if is_filler else list(seed.rows)
    if type(made) is not Batch and batch.keys() & FLAT_KEYS:  # TRL's collator lists its padding as one more sequence.
        batch.real_tokens = sum(len(row.get("input_ids", ())) for row in rows)
    if is_filler:
        if torch.is_tensor(labels := batch.get("labels")) and not labels.is_floating_point():
            batch["labels"] = torch.full_like(labels, IGNORE)
        for name in {"start_positions", "end_positions"} & batch.keys():
            batch[name] = torch.full_like(batch[name], batch["input_ids"].shape[-1])
    return batch


def _with_schema_of(dataset: Any, collator: Collator) -> Collator:
    """Infer what is not declared once, from all rows, so that no batch's rows can agree by chance."""
    names = set(dataset.column_names)
    if (
        collator.tokenizer is None
        or not is_list_column(dataset, "input_ids")
        or has_nested_lists(dataset, "input_ids")
        or names & {SEQ_LENGTHS, "position_ids"}
    ):
        return collator
    other, order = copy.copy(collator), row_order(dataset)
    table = dataset.data.table.drop_columns([*filter(is_telling, names)])  # The collator decides on those.
    other.schema = schema_of_table(table, collator.schema, order)
    return other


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
        # A subclass may expect rows, and so does a format that sets a dtype.
        if is_stored(dataset) and type(collate) is Collator and not dataset.format["format_kwargs"]:
            self._collate = collate = _with_schema_of(dataset, collate)
            check_spelling(collate.pad_values, dataset.column_names)
            has_frames = collate.tokenizer is None and len(dataset)
            main = main_input_of_row(first_row(dataset), collate.pad_values) if has_frames else None
            names = [name for name in dataset.column_names if with_extras or name == main or reads(collate, name)]
            self._gatherer = Gatherer(dataset, names)

    @property
    def collate(self) -> Collate:
        """The collate function. A `Collator` has the schema that was inferred from the whole dataset."""
        return self._collate

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        return self.dataset[index]

    def __getitems__(self, indices: Sequence[int]) -> Batch:
        seed = MaskSeed(self._seed, getattr(indices, "epoch", 0), indices or [0])
        return collate_batch(self._collate, (self._gatherer or self._rows)(seed.rows), seed, is_filler=not indices)

    def batches(self, sampler: EpochSampler) -> Iterator[Batch]:
        """The rest of an epoch, in this process."""
        collate: Any = self._collate
        is_plain = self._gatherer and self._gatherer.has_only_numbers_beside("input_ids")
        if not is_plain or collate.setup.is_free or collate.return_tensors != "pt":
            return map(self.__getitems__, sampler)
        count = len(sampler) - sampler.start.batch
        return in_bulk(iter(sampler), count, stored_lengths(self.dataset, "input_ids"), self.__getitems__)

    def _rows(self, indices: Sequence[int]) -> list[Any]:
        if hasattr(self.dataset, "__getitems__"):
            return self.dataset.__getitems__(list(indices))
        return [self.dataset[index] for index in indices]
