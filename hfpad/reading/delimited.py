"""CSV and TSV.

Python's `csv` does the parsing. Arrow's reader is faster, but it drops a stray quote or lets it swallow the rows
below without a word, and it knows no line numbers.
"""

from __future__ import annotations

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from hfpad.errors import HfpadError, show
from hfpad.reading.files import Contents, File, option, suffix_of
from hfpad.reading.headers import Row, find_header
from hfpad.reading.tables import SAMPLE_ROWS, Grid, read_grid
from hfpad.reading.texts import Lines

_DELIMITERS = ",;\t|"
_SAMPLE_LINES = 1000


def read_delimited(file: File) -> Contents:
    csv.field_size_limit(2**31 - 1)  # The default refuses a long document, and there is no setting for one reader.
    lines = Lines(file)
    declared = re.fullmatch(r'"?sep=(.)"?[,;\t ]*\n?', next(iter(lines), ""), re.IGNORECASE)
    skip = max((file.options.header_line or 0) - 1, 1 if declared else 0)
    head = list(islice(lines, skip, skip + _SAMPLE_LINES))
    delimiter = file.options.delimiter or (declared[1] if declared else _guess_delimiter(file, head))
    dialect: dict[str, Any] = {"delimiter": delimiter}
    if table := _sample(file, head, delimiter):
        first, *others = table[0].cells
        dialect["skipinitialspace"] = bool(others) and first[:1] != " " and all(cell[:1] == " " for cell in others)
        if delimiter == "\t" and _quotes_are_text(lines, skip + table[0].line - 1):
            dialect["quoting"] = csv.QUOTE_NONE
            file.notes.append(f"{file} has double quotes that do not enclose whole cells, so all were kept as text.")

    def rows() -> Iterator[Row]:
        return _rows(file, islice(lines, skip, None), skip, strict=True, **dialect)

    return read_grid(Grid(file, rows, f"{file}, line", is_delimited=True))


def _rows(file: File, lines: Iterable[str], skipped: int, **dialect: Any) -> Iterator[Row]:
    reader, line = csv.reader(lines, **dialect), skipped + 1
    try:
        for cells in reader:
            row = Row(line, cells)
            if not row.is_blank:
                yield row
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise HfpadError(
            f"{file}, line {line}, starts a row whose double quotes do not enclose whole cells ({show(str(error))}). "
            'Put the cell in quotes, and double those inside it: """Hi"" she said". '
            f"If {show(dialect['delimiter'])} is not the delimiter, pass {option('delimiter')}."
        ) from None


def _sample(file: File, head: Sequence[str], delimiter: str) -> list[Row]:
    """The first rows from the header on, as this delimiter would have them."""
    rows = list(islice(_rows(file, head, 0, delimiter=delimiter), SAMPLE_ROWS))
    return rows[find_header(rows) :] if rows and file.options.header_line is None else rows


def _guess_delimiter(file: File, head: Sequence[str]) -> str:
    """The one that splits the header, and the most rows like it. Without any, the one that the extension names."""
    usual = "," if suffix_of(file.path) == ".csv" else "\t"
    fits = {}
    for delimiter in dict.fromkeys(usual + _DELIMITERS):
        table = _sample(file, head, delimiter)
        if table and len(table[0].cells) > 1:
            fits[delimiter] = sum(len(row.cells) == len(table[0].cells) for row in table), len(table[0].cells)
    best = max(fits, key=fits.__getitem__, default=usual)
    rivals = [delimiter for delimiter in fits if delimiter != best and fits[delimiter][0] == fits[best][0]]
    if rivals:
        file.notes.append(
            f"{file} was split at {show(best)}, but {show(rivals[0])} fits its first lines as well. "
            f"To choose, pass {option('delimiter')}."
        )
    return best


def _quotes_are_text(lines: Lines, skip: int) -> bool:
    """Whether a TSV file knows no quoting, as many do: each line is a whole row, which quoting would break or join."""
    reader = csv.reader(islice(lines, skip, None), delimiter="\t", strict=True)
    try:
        if all(reader.line_num == number for number, _ in enumerate(reader, 1)):
            return False
        tabs_needed = 1  # A single column's quoted line break is no sign of anything.
    except csv.Error:
        tabs_needed = 0
    tabs = {line.count("\t") for number, line in lines.filled() if number > skip}
    return len(tabs) == 1 and min(tabs) >= tabs_needed
