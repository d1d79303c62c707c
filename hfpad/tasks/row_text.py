"""The text that prepared rows carry, so that predictions can be decoded and scored without the source dataset."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from hfpad.arrays.ragged import Array, Ragged
from hfpad.schema import Column

TEXT, TEXT_START = "row_text", "row_text_start"
LOST_LABELS = "lost_labels"
"""In an example's first row, as JSON: the gold labels that are in none of its rows. Metrics count them as missed."""

PER_ROW = Column("bookkeeping", per="row")
TEXT_SCHEMA = {TEXT: PER_ROW, TEXT_START: PER_ROW}

_MARGIN = 64  # characters beyond a cut, enough to finish a word


def text_of_rows(texts: Sequence[str], source: Array, offset_mapping: Ragged, is_text: Array) -> dict[str, Array]:
    """For each row, the part of its text that it reads, up to where the next window begins; and where that starts.

    Args:
        is_text: For each token, whether it is of that text.
    """
    spans = Ragged.from_lengths(offset_mapping.values[is_text], offset_mapping.like(is_text).row_sums())
    starts, stops, has_text = np.zeros(len(source), np.int32), np.zeros(len(source), np.int32), spans.lengths > 0
    starts[has_text] = spans.values[spans.starts[has_text], 0]
    stops[has_text] = spans.values[spans.offsets[1:][has_text] - 1, 1]
    order = np.lexsort((starts, source))
    is_next = source[order[1:]] == source[order[:-1]]
    before, after = order[:-1][is_next], order[1:][is_next]
    stops[before] = np.maximum(stops[before], starts[after])
    starts, stops = np.maximum(starts - _MARGIN, 0), stops + _MARGIN
    places = zip(source.tolist(), starts.tolist(), stops.tolist(), strict=True)
    return {TEXT: strings([texts[example][start:stop] for example, start, stop in places]), TEXT_START: starts}


def joined_text(starts: Sequence[int], parts: Sequence[str]) -> str:
    """A text from its rows' parts. What none holds becomes spaces: `[1, 2], ["ab", "bc"]` -> `" abc"`."""
    pieces, length = [], 0
    for start, part in sorted(zip(starts, parts, strict=True)):
        pieces.append(" " * (start - length) + part[max(length - start, 0) :])
        length += len(pieces[-1])
    return "".join(pieces)


def in_first_rows(source: Array, values: Sequence[Sequence[Any]]) -> Array:
    """A column with each example's list as JSON in its first row. The other rows, and empty lists, are ""."""
    is_first = np.diff(source, prepend=-1) > 0
    rows = zip(source.tolist(), is_first.tolist(), strict=True)
    return strings([json.dumps(values[example]) if first and values[example] else "" for example, first in rows])


def strings(values: Sequence[str]) -> Array:
    """Strings as a column of `Rows`, which Arrow takes for strings even if there are none."""
    return np.array(values, object if values else str)
