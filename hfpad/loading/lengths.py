"""Measuring rows: of text, of preference pairs, and of frames."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from hfpad.arrays.ragged import Array
from hfpad.batches.layout import SEQ_LENGTHS
from hfpad.collating.choices import choice_count
from hfpad.collating.columns import column_names, is_sequence
from hfpad.encoding.media_items import digests_in
from hfpad.errors import RowError, cite
from hfpad.loading.gather import first_row, has_nested_lists, is_list_column, is_stored, stored_lengths
from hfpad.schema import MEDIA_ITEMS

_PAIR = ("chosen_ids", "rejected_ids")
_PROMPT = "prompt_ids"


@dataclass(frozen=True)
class Measure:
    """How to find the length of a row.

    Attributes:
        main_input: The column that holds the sequence, with time as its first axis; or what finds it in a row.
        length_column: A column of lengths, for a dataset whose rows are only made when they are read.
        pair_limit: The length at which the collator cuts the two sequences of a preference pair.
        collate: A collator that may make the ids itself. Rows that have none are collated alone, to be measured.
    """

    main_input: str | Callable[[Any], str] = "input_ids"
    length_column: str = "length"
    pair_limit: int | None = None
    collate: Callable[[Any], Mapping[str, Any]] | None = None

    def __call__(self, rows: Any) -> tuple[Array, int]:
        """The length of each row's longest sequence, and how many sequences a row becomes in a batch."""
        if not len(rows):
            return np.zeros(0, np.int64), 1
        name = self.main_input if isinstance(self.main_input, str) else self.main_input(first_row(rows))
        is_text = name == "input_ids"
        if is_stored(rows) and is_list_column(rows, name) and not (is_text and has_nested_lists(rows, name)):
            return stored_lengths(rows, name), 1
        first = first_row(rows)
        if is_pair(first):
            prompts = lengths_in(rows, _PROMPT) if _PROMPT in first else 0
            lengths = prompts + np.maximum(*(lengths_in(rows, side) for side in _PAIR))
            return lengths.clip(max=self.pair_limit or lengths.max()), 2
        choices = choice_count(first.get("input_ids")) if is_text and isinstance(first, Mapping) else 0
        if self.length_column in getattr(rows, "column_names", ()):
            return stored_lengths(rows, self.length_column), choices or 1
        if choices:
            cells = (_cell(rows, number, "input_ids") for number in range(len(rows)))
            return np.array([max(map(len, cell)) for cell in cells], np.int64), choices
        if is_text and self.collate and isinstance(first, Mapping) and name not in first and self._shapes(first):
            shapes = [self._shapes(rows[number]) for number in range(len(rows))]
            widths = [max(width for _, width in each) for each in shapes]
            return np.array(widths, np.int64), max(sum(count for count, _ in each) for each in shapes)
        return lengths_in(rows, name), 1

    def _shapes(self, row: Mapping[str, Any]) -> list[tuple[int, ...]]:
        """Those of the ids that the collator makes of a row, such as `chosen_input_ids`. Each has its prompt."""
        assert self.collate is not None
        try:
            batch = self.collate([dict(row)])
        except (KeyError, ValueError):  # It needs ids too.
            return []
        names = ["input_ids"] if "input_ids" in batch else [name for name in batch if name.endswith("_input_ids")]
        return [np.shape(batch[name]) for name in names if not name.startswith("prompt") and np.ndim(batch[name]) == 2]

    def checksum(self, rows: Iterable[Any]) -> int:
        """A checksum of these rows in this order."""
        total = 0
        for row in rows:
            total = zlib.crc32(self._summary(row), total) if isinstance(row, Mapping) else total
        return total

    def _summary(self, row: Mapping[str, Any]) -> bytes:
        """A row's ids and media, or else its length: frames may be augmented in another way at each reading."""
        ids = row.get("input_ids", row.get(_PAIR[0]))
        if ids is None:
            frames: Any = row.get(self.main_input if isinstance(self.main_input, str) else self.main_input(row))
            ids = len(frames) if is_sequence(frames) else 0
        try:
            return np.asarray(ids, np.int64).tobytes() + "".join(_digests(row)).encode()
        except (TypeError, ValueError):  # choices of several lengths, or what the collator will refuse
            return ascii(ids).encode()


def _digests(row: Mapping[str, Any]) -> tuple[str, ...]:
    """Those of a row's images and clips. A pack has a list of them for each sequence."""
    cells = row.get(MEDIA_ITEMS) if SEQ_LENGTHS in row else [row.get(MEDIA_ITEMS)]
    return tuple(digest for cell in (() if cells is None else cells) for digest in digests_in(cell))


def is_pair(row: Any) -> bool:
    """Whether a row holds a chosen and a rejected sequence, under TRL's names. They may share a prompt."""
    return isinstance(row, Mapping) and all(name in row for name in _PAIR)


def has_pairs(dataset: Any) -> bool:
    return is_pair(dict.fromkeys(column_names(dataset)))


def lengths_in(rows: Any, column: str) -> Array:
    """The length of each row's sequence in a column."""
    if is_stored(rows) and is_list_column(rows, column):
        return stored_lengths(rows, column)
    return np.array([len(_cell(rows, number, column)) for number in range(len(rows))], np.int64)


def _cell(rows: Any, number: int, column: str) -> Any:
    row = rows[number]
    if not isinstance(row, Mapping) or row.get(column) is None:
        fix = "Tokenize with tok.prepare" if column == "input_ids" else "Make that column"
        raise RowError([number], f"is {cite(row)}, not a dict with {column}. {fix} first.")
    return row[column]
