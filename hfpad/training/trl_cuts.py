"""Counting the tokens that TRL's trainers cut at their `max_length`, and the rows that they drop."""

from __future__ import annotations

import contextlib
import copy
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import datasets
import numpy as np
import transformers

from hfpad._compat import overriding
from hfpad.arrays.ragged import Array
from hfpad.collating.columns import column_names
from hfpad.encoding.holder import is_hfpad_tokenizer, tally_of
from hfpad.errors import warn
from hfpad.ledger import Ledger
from hfpad.loading.lengths import lengths_in

_REMEDY = "The Trainer cuts at the max_length of its own arguments. Raise that, or set it to None."
_PROMPT, _REPLIES = "prompt_ids", ("chosen_ids", "rejected_ids", "completion_ids")
_JOINED = ("chosen_input_ids", "rejected_input_ids")  # each with its prompt


class Cuts:
    """What one Trainer has cut. It is added to the ledger of the Trainer's tokenizer too, if that is hfpad's."""

    def __init__(self) -> None:
        self.ledger = Ledger()

    def count(self, prepare: Callable[[Any], Any], dataset: Any, arguments: Sequence[Any]) -> Any:
        """Run TRL's preparation of a dataset. Its other `arguments` hold the tokenizer and the config."""
        config = next((each for each in arguments if isinstance(each, transformers.TrainingArguments)), None)
        tok = next(filter(is_hfpad_tokenizer, arguments), None)
        return _prepared_and_counted(prepare, dataset, config, partial(self._add, tok))

    def count_elsewhere(self, trainer: transformers.Trainer, arguments: Sequence[Any]) -> None:
        """Count the cuts that a Trainer with these arguments makes outside that preparation."""
        if not self.ledger.rows_in:
            given = [each for each in arguments if isinstance(each, datasets.Dataset)]
            self._add(trainer.processing_class, _cut_elsewhere(trainer, given))

    def _add(self, tok: Any, ledger: Ledger) -> None:
        if is_hfpad_tokenizer(tok):
            tally_of(tok).add_later_losses(ledger)
        had_losses, self.ledger = _has_losses(self.ledger), self.ledger + ledger
        if _has_losses(ledger) and not had_losses:
            warn(f"{self.ledger}. {_REMEDY} This is the only warning; trainer.ledger counts all its datasets.")


def _has_losses(ledger: Ledger) -> bool:
    return bool(ledger.tokens_dropped or ledger.rows_skipped)


def _prepared_and_counted(prepare: Callable[[Any], Any], dataset: Any, args: Any, add: Callable[[Ledger], None]) -> Any:
    """Run TRL's preparation of a dataset, and give `add` what it lost: at once, or for a stream as that is read."""
    limit = getattr(args, "max_length", None)
    if limit is None or not isinstance(dataset, datasets.Dataset | datasets.IterableDataset):
        return prepare(dataset)
    is_packed = getattr(args, "packing", False)
    if isinstance(dataset, datasets.IterableDataset):
        if is_packed and getattr(args, "packing_strategy", None) != "bfd":  # What overflows goes to the next row.
            return prepare(dataset)
        counted = partial(datasets.IterableDataset.filter, function=partial(_count_row, limit=limit, add=add))
        with _at_first_ids(dataset, counted) as start, _counting_drops(limit, add):
            return prepare(start)
    uncut: list[datasets.Dataset] = []
    with _at_first_ids(dataset, lambda rows: uncut.append(rows) or rows) as start:  # type: ignore[func-returns-value]
        prepared = prepare(start)
    if uncut and _has_ids(prepared.column_names):
        before, after = _lengths(uncut[0]), _lengths(prepared)
        skipped = 0 if is_packed else max(len(uncut[0]) - len(prepared), 0)
        add(_ledger(before, int(after.clip(max=limit).sum()), limit, rows_out=len(prepared), rows_skipped=skipped))
    return prepared


@contextlib.contextmanager
def _at_first_ids(dataset: Any, visit: Callable[[Any], Any]) -> Iterator[Any]:
    """Pass a dataset through `visit` when it first has token ids. TRL tokenizes and cuts in one call, with no hook."""
    if _has_ids(column_names(dataset)):
        yield visit(dataset)
        return
    kind = datasets.Dataset if isinstance(dataset, datasets.Dataset) else datasets.IterableDataset
    stock, is_visited = kind.map, False

    def watched(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_visited
        rows = stock(*args, **kwargs)
        if is_visited or not _has_ids(next(iter(rows), ())):
            return rows
        is_visited = True
        return visit(rows)

    with mock.patch.object(kind, "map", watched):
        yield dataset


def _counting_drops(limit: int, add: Callable[[Ledger], None]) -> contextlib.AbstractContextManager[Any]:
    """While in force, a filter that is put on a stream counts the rows that it drops, with what was left of them."""
    stock = datasets.IterableDataset.filter

    def watched(stream: Any, function: Callable[..., bool], **options: Any) -> Any:
        return stock(stream, partial(_count_drop, function, limit=limit, add=add), **options)

    return mock.patch.object(datasets.IterableDataset, "filter", watched)


def _count_drop(
    keeps: Callable[..., bool], row: Mapping[str, Any], *, limit: int, add: Callable[[Ledger], None]
) -> bool:
    if not (is_kept := keeps(row)) and _has_ids(row):
        add(Ledger(rows_out=-1, rows_skipped=1, tokens_dropped=int(_lengths([row]).clip(max=limit).sum())))
    return is_kept


def _count_row(row: Mapping[str, Any], *, limit: int, add: Callable[[Ledger], None]) -> bool:
    lengths = _lengths([row])
    add(_ledger(lengths, int(lengths.clip(max=limit).sum()), limit, rows_out=1))
    return True


def _has_ids(names: Collection[str]) -> bool:
    return any(name in names for name in ("input_ids", *_REPLIES))


def _lengths(rows: Any) -> Array:
    """Sequences by rows: the length of each, with its prompt."""
    names = column_names(rows)
    replies = [lengths_in(rows, name) for name in _REPLIES if name in names]
    if not replies:
        return lengths_in(rows, "input_ids")[None]
    return np.stack(replies) + (lengths_in(rows, _PROMPT) if _PROMPT in names else 0)


def _ledger(lengths: Array, kept: int, limit: int, *, rows_out: int, rows_skipped: int = 0) -> Ledger:
    dropped = max(int(lengths.sum()) - kept, 0)
    cut = int((lengths > limit).any(0).sum()) if dropped else 0
    return Ledger(lengths.shape[1], rows_out, cut, rows_skipped, int(lengths.sum()), dropped)


def _cut_elsewhere(trainer: transformers.Trainer, given: Sequence[Any]) -> Ledger:
    """What is lost of the training set by trainers that cut as they tokenize a row, as ORPO does, or collate one.

    Args:
        given: The datasets among the Trainer's arguments.
    """
    rows, collator = trainer.train_dataset, trainer.data_collator
    if not isinstance(rows, datasets.Dataset) or not len(rows):
        return Ledger()
    if hasattr(trainer, "tokenize_row") and set(_JOINED) <= set(rows.column_names):
        limit, kept = trainer.max_length, np.stack([lengths_in(rows, name) for name in _JOINED])
        lengths = kept.copy()
        with overriding(trainer, max_length=sys.maxsize):
            for row in np.flatnonzero((kept >= limit).any(0)).tolist():
                whole = trainer.tokenize_row(rows[row])
                lengths[:, row] = [len(whole[name]) for name in _JOINED]
        skipped = max(len(given[0]) - len(rows), 0) if given else 0
        ledger = _ledger(lengths, int(kept.sum()), limit, rows_out=len(rows), rows_skipped=skipped)
        return replace(ledger, rows_in=len(rows) + skipped)
    limit = getattr(collator, "max_length", None)
    is_raw_chat = "messages" in rows.column_names and not {"image", "images"} & set(rows.column_names)
    if not is_raw_chat or not isinstance(limit, int) or not type(collator).__module__.startswith("trl."):
        return Ledger()
    unlimited = copy.copy(collator)
    unlimited.max_length = sys.maxsize
    lengths = np.array([[int(unlimited([row])["attention_mask"].sum()) for row in rows]])
    return _ledger(lengths, int(lengths.clip(max=limit).sum()), limit, rows_out=len(rows))
