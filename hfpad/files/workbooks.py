"""Excel workbooks.

openpyxl reads them. python-calamine is faster, but it gives 7 for a cell formatted as 007, and an empty string for
both an error such as #N/A and a formula with no saved result.
"""

from __future__ import annotations

import datetime
import re
import warnings
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import islice
from typing import Any

import openpyxl
from openpyxl.utils.escape import unescape

from hfpad.errors import HfpadError, cite, suggest
from hfpad.files.column_names import name_key
from hfpad.files.data_file import EMPTY, Contents, File, option
from hfpad.files.grids import SAMPLE_ROWS, Grid
from hfpad.files.headers import Row


def read_workbook(file: File) -> Contents:
    sheet = _choose_sheet(file)
    if sheet is None:
        return EMPTY
    return Grid(file, partial(_rows, file, sheet), f"{file}, sheet {cite(sheet)}, row", is_delimited=False).read()


def _choose_sheet(file: File) -> str | None:
    """The sheet that was asked for, or the only one that is not empty, or the only one with a table."""
    with _open(file, results=False) as book:
        names = [sheet.title for sheet in book.worksheets]
        if (wanted := file.options.sheet) is not None:
            for name in sorted(names, key=lambda name: name != wanted):
                if name_key(name) == name_key(str(wanted)):
                    return name
            raise HfpadError(f"{file} has no sheet {cite(wanted)}. {suggest(wanted, names)}")
        samples = {name: list(islice(_nonblank_rows(book[name]), SAMPLE_ROWS)) for name in names}
    used = [name for name in names if samples[name]]
    if len(used) <= 1:
        return next(iter(used), None)
    tables = [name for name in used if _is_table(samples[name])]
    if len(tables) != 1:
        raise HfpadError(f"{file} has several sheets. Name one with {option('sheet')}. {suggest('', used)}")
    others = ", ".join(cite(name) for name in used if name not in tables)
    file.notes.append(
        f"Of {file}, sheet {cite(tables[0])} was read, and not {others}. To choose, pass {option('sheet')}."
    )
    return tables[0]


def _is_table(rows: list[Row]) -> bool:
    return sum(len(row.filled) > 1 for row in rows) > 1 or any(row.has_usual_name for row in rows[:-1])


@contextmanager
def _open(file: File, *, results: bool) -> Iterator[Any]:
    """The workbook, with either its formulas or their saved results."""
    with file.open() as stream:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", module="openpyxl")  # They concern styles, which are not read.
                book = openpyxl.load_workbook(stream, read_only=True, data_only=results)
            with closing(book):
                for sheet in book.worksheets:
                    sheet.reset_dimensions()  # Some programs state a wrong size, and rows beyond it would be lost.
                yield book
        except HfpadError:
            raise
        except Exception as error:  # Damage shows as whatever the zip or XML code happens to raise.
            raise HfpadError(f"Cannot read {file} as an xlsx workbook: {cite(str(error))}.") from error


def _nonblank_rows(sheet: Any) -> Iterator[Row]:
    rows = (Row(line, [_text(cell) for cell in cells]) for line, cells in enumerate(sheet.iter_rows(), 1))
    return (row for row in rows if not row.is_blank)


def _rows(file: File, sheet: str) -> Iterator[Row]:
    with closing(_cells(file, sheet, results=True)) as results:  # It is opened at the first formula, if there is one.
        for line, cells in _cells(file, sheet, results=False):
            if line < (file.options.header_line or 0):
                continue
            if formulas := [place for place, cell in enumerate(cells) if cell.data_type == "f"]:
                cells = next(cells for number, cells in results if number == line)
            for cell in (cells[place] for place in formulas):
                if cell.value is None and cell.data_type == "n":
                    raise HfpadError(
                        f"{file}, sheet {cite(sheet)}, has a formula with no saved result in cell {cell.coordinate}. "
                        "Open the workbook in a spreadsheet program, and save it."
                    )
            row = Row(line, [_text(cell) for cell in cells])
            if not row.is_blank:
                yield row


def _cells(file: File, sheet: str, *, results: bool) -> Generator[tuple[int, Any], None, None]:
    with _open(file, results=results) as book:
        yield from enumerate(book[sheet].iter_rows(), 1)


def _text(cell: Any) -> str:
    """A cell as it was typed, as far as the workbook tells. Dates are in ISO form."""
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, str):
        return unescape(value).encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # joins surrogate pairs
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        digits = f"{value:.15g}" if isinstance(value, float) else str(value)  # Excel shows 15 digits.
        is_padded = digits.isdigit() and re.fullmatch("0+", cell.number_format or "")
        return digits.zfill(len(cell.number_format)) if is_padded else digits
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return str(value)
