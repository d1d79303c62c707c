"""Where a table's header is, and what its columns are called."""

from __future__ import annotations

import re
import statistics
import unicodedata
from collections import Counter
from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

from hfpad.files.column_names import name_key

_USUAL_NAMES = {"text", "sentence", "content", "review", "comment", "question", "prompt", "label", "id"}
_MAX_TITLE_ROWS = 20
_NUMBER = re.compile(r"[-+]?\d[\d.,:/ -]*")  # or a date
_IN_BRACKETS = re.compile(r"\(.+\)|\[.+\]")
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "?"}


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [cell.strip() for cell in self.cells if cell.strip()]

    @property
    def is_blank(self) -> bool:
        return not any(map(str.strip, self.cells))

    @property
    def has_usual_name(self) -> bool:
        return any(name_key(cell) in _USUAL_NAMES for cell in self.cells)


def find_header(rows: Sequence[Row]) -> int:
    """The index of the header among a table's first non-blank rows. It is 0 unless those above it are titles."""
    width = statistics.median_high(len(row.filled) for row in rows[len(rows) // 2 :])
    for place, row in enumerate(rows[:_MAX_TITLE_ROWS]):
        if not _is_title(row, width):
            if width == len(row.filled) == 1 and not row.has_usual_name:
                continue  # In a single column, only its name tells a header from a title.
            return place if _could_be_header(row, rows[place + 1 :]) else 0
    return 0


def _is_title(row: Row, width: int) -> bool:
    filled = row.filled
    if filled[0].endswith(":"):  # Exported:,2024-01-31
        return len(filled) <= 2 and not any(cell.endswith(":") for cell in filled[1:])
    return len(filled) <= width / 2 and not row.has_usual_name


def _could_be_header(row: Row, below: Sequence[Row]) -> bool:
    """False for a row that looks like data: it has a number or a sentence, or a value that recurs in its column."""
    recurs = any(
        cell.strip() and cell == under for other in below for cell, under in zip(row.cells, other.cells, strict=False)
    )
    if row.has_usual_name and all(len(cell.split()) == 1 for cell in row.filled):
        return True
    has_number = any(_NUMBER.fullmatch(cell) for cell in row.filled)
    has_sentence = any(len(cell.split()) > 4 or (" " in cell and cell[-1] in ".!?") for cell in row.filled)
    # A name of several words, above texts of as few, is more likely one of them.
    has_phrase = any(
        len(cell.split()) >= 3
        and any(3 <= len(other.cells[place].split()) <= len(cell.split()) for other in below if other.cells[place:])
        for place, cell in enumerate(row.cells)
    )
    return not (recurs or has_number or ((has_sentence or has_phrase) and not row.has_usual_name))


def looks_like_data(row: Row, below: Sequence[Row]) -> bool:
    """Whether to doubt a header: it reads as data, or it has no usual name and no cell stands out from its column."""
    if not _could_be_header(row, below):
        return True
    if row.has_usual_name or not below:
        return False
    columns = zip_longest(*(other.cells for other in below), fillvalue="")
    is_sentence = any(cell.endswith(("。", "！", "？")) for cell in row.filled)
    return is_sentence or not any(map(_stands_out, row.cells, columns))


def _stands_out(name: str, column: Sequence[str]) -> bool:
    """Whether a cell is unlike the values below it: they are missing, numbers, a few labels, or much longer."""
    values = [value.strip() for value in column if value.strip()]
    if not values or all(map(_NUMBER.fullmatch, values)) or len(set(values)) <= len(values) / 3:
        return bool(name.strip())
    return statistics.median_low(map(len, values)) >= 3 * len(name)


def unit_cells(row: Row, below: Sequence[Row]) -> list[str]:
    """The cells of a table's first row that look like units: no number above numbers, or alone in brackets.

    A row that has a number above numbers is data, and has none. So is one with a single remark, such as `[deleted]`.
    """
    above_numbers, in_brackets = [], []
    for place, cell in enumerate(map(str.strip, row.cells)):
        values = [value for other in below if (value := "".join(other.cells[place : place + 1]).strip())]
        numbers = [value for value in values if value.lower() not in _MISSING]
        if len(numbers) > 1 and all(map(_NUMBER.fullmatch, numbers)):
            if cell.lower() in _MISSING:
                continue
            if re.match(r"[-+]?[.,]?\d", cell) and not re.fullmatch(r"1/[^\W\d]+", cell):  # but 1/s is a unit
                return []
            above_numbers.append(cell)
        elif values and (cell == "-" or _IN_BRACKETS.fullmatch(cell)) and not any(v[0] == cell[0] for v in values):
            in_brackets.append(cell)
    return above_numbers + in_brackets if above_numbers or len(in_brackets) > 1 else []


def column_names(cells: Sequence[str]) -> list[str]:
    """Header cells in lower case with single spaces. Names that differ only in case keep it."""
    names = [" ".join(re.sub("[\0\ufeff]", "", unicodedata.normalize("NFC", cell)).split()) for cell in cells]
    uses = Counter(name.lower() for name in names)
    return [name.lower() if uses[name.lower()] == 1 else name for name in names]
