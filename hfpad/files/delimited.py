"""CSV and TSV.

Python's `csv` does the parsing. Arrow's reader is faster, but it drops a stray quote or lets it swallow the rows
below in silence, and it knows no line numbers. The delimiter is not left to CleverCSV, which splits a single
column of text at its punctuation.
"""

from __future__ import annotations

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from hfpad.errors import HfpadError, cite
from hfpad.files.conll import note_if_conll
from hfpad.files.data_file import Contents, File, option
from hfpad.files.grids import SAMPLE_ROWS, Grid
from hfpad.files.headers import Row, find_header
from hfpad.files.plain_text import Text

_DELIMITERS = ",;\t|"
_SAMPLE_LINES = 1000


def read_delimited(file: File) -> Contents:
    csv.field_size_limit(2**31 - 1)  # The default refuses a long document, and there is no setting for one reader.
    text = Text(file, newline="")
    if not file.options.delimiter and file.options.header_line is None:
        note_if_conll(file, text)
    declared = re.fullmatch(r'"?sep=(.)"?[,;\s]*', next(text.lines(), ""), re.IGNORECASE)
    skip = max((file.options.header_line or 0) - 1, 1 if declared else 0)
    head = list(islice(text.lines(), skip, skip + _SAMPLE_LINES))
    delimiter = file.options.delimiter or (declared[1] if declared else _guess_delimiter(file, head, skip))
    dialect: dict[str, Any] = {"delimiter": delimiter}
    if table := _sample(file, head, skip, delimiter):
        first, *others = table[0].cells
        dialect["skipinitialspace"] = bool(others) and first[:1] != " " and all(cell[:1] == " " for cell in others)
        if delimiter == "\t" and _quotes_are_text(islice(text.lines(), table[0].line - 1, None)):
            dialect["quoting"] = csv.QUOTE_NONE
            file.notes.append(f"{file} has double quotes that do not enclose whole cells, so all were kept as text.")

    def rows() -> Iterator[Row]:
        return _rows(file, islice(text.lines(), skip, None), skip, strict=True, **dialect)

    return Grid(file, rows, f"{file}, line", is_delimited=True).read()


def _rows(file: File, lines: Iterable[str], skipped: int, **dialect: Any) -> Iterator[Row]:
    line, size = skipped + 1, 0

    def bounded() -> Iterator[str]:
        nonlocal size
        for text in lines:
            size += len(text)
            if size > file.options.max_record_chars + len("\r\n"):
                raise file.options.too_long(f"{file}, line {line}, opens a double quote, and the row that it starts")
            yield text

    reader = csv.reader(bounded(), **dialect)
    try:
        for cells in reader:
            row = Row(line, cells)
            if not row.is_blank:
                yield row
            line, size = skipped + reader.line_num + 1, 0
    except csv.Error as error:
        raise HfpadError(
            f"{file}, line {line}, starts a row whose double quotes do not enclose whole cells ({cite(str(error))}). "
            'Put the cell in quotes, and double those inside it: """Hi"" she said". '
            f"If {cite(dialect['delimiter'])} is not the delimiter, pass {option('delimiter')}."
        ) from None


def _sample(file: File, head: Sequence[str], skipped: int, delimiter: str) -> list[Row]:
    """The first rows from the header on, when split at this delimiter."""
    rows = list(islice(_rows(file, head, skipped, delimiter=delimiter), SAMPLE_ROWS))
    return rows[find_header(rows) :] if rows and file.options.header_line is None else rows


def _guess_delimiter(file: File, head: Sequence[str], skipped: int) -> str:
    """The delimiter that splits the header and gives the most rows of its width, or else the format's usual one."""
    usual = "," if file.format == "csv" else "\t"
    fits = {}
    for delimiter in dict.fromkeys(usual + _DELIMITERS):
        table = _sample(file, head, skipped, delimiter)
        if table and len(table[0].cells) > 1:
            fits[delimiter] = sum(len(row.cells) == len(table[0].cells) for row in table), len(table[0].cells)
    best = max(fits, key=fits.__getitem__, default=usual)
    rivals = [delimiter for delimiter in fits if delimiter != best and fits[delimiter][0] == fits[best][0]]
    if rivals:
        file.notes.append(
            f"{file} was split at {cite(best)}, but {cite(rivals[0])} fits its first lines as well. "
            f"To choose, pass {option('delimiter')}."
        )
    return best


def _quotes_are_text(lines: Iterable[str]) -> bool:
    """Whether a TSV file is unquoted: every line has the same number of tabs, and some line is not valid quoting."""
    tabs, is_broken = set(), False
    for line in filter(str.strip, lines):
        tabs.add(line.count("\t"))
        if '"' in line and not is_broken:
            try:
                next(csv.reader([line], delimiter="\t", strict=True))
            except csv.Error:
                is_broken = True
    return is_broken and len(tabs) == 1 and tabs != {0}
