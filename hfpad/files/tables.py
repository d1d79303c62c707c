"""Rows of cells, from a CSV file or a sheet, to named columns of strings."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import pyarrow as pa

from hfpad.errors import HfpadError, count, show
from hfpad.files.files import NOTHING, Contents, File, in_blocks
from hfpad.files.headers import Row, column_names, could_be_header, find_header
from hfpad.files.options import option

SAMPLE_ROWS = 100


@dataclass(frozen=True)
class Grid:
    """A table's cells, before its header is known.

    Attributes:
        rows: Walks the rows that are not blank, from `header_line` on if that is given.
        where: What comes before a row's number in a message.
        is_delimited: Whether a row's cells were counted out by delimiters, so that a wrong count is a fault.
    """

    file: File
    rows: Callable[[], Iterator[Row]]
    where: str
    is_delimited: bool


def read_grid(grid: Grid) -> Contents:
    """The rows below the header. A column with neither a name nor a value is left out."""
    sample, given = list(islice(grid.rows(), SAMPLE_ROWS)), grid.file.options.header_line
    if given and (not sample or sample[0].line != given):
        raise HfpadError(f"{grid.where} {given}, is blank or past the end, and so cannot be {option('header_line')}.")
    if not sample:
        return NOTHING
    if given == 0:
        start, header = 0, Row(0, [""] * len(sample[0].cells))
    else:
        start = 1 + (0 if given else _guess_header(grid, sample))
        header = sample[start - 1]
    columns = _columns(grid, header, sample[start:])
    schema = pa.schema(dict.fromkeys(columns.values(), pa.string()))
    return Contents(schema, _blocks(grid, header, start, list(columns), schema))


def _guess_header(grid: Grid, sample: Sequence[Row]) -> int:
    place = find_header(sample)
    header = sample[place]
    if place:
        grid.file.notes.append(
            f"{grid.where} {header.line}, was taken as the header, and {count(place, 'title row')} above it skipped, "
            f"from {show(' '.join(sample[0].filled))} on. If that is wrong, pass {option('header_line')}."
        )
    elif not could_be_header(header, sample[1:]):
        grid.file.notes.append(
            f"{grid.where} {header.line}, was taken as the header, but looks like data: {show(header.cells)}. "
            f"Pass {option('header_line')} with the header's number, or with 0 if there is none."
        )
    return place


def _columns(grid: Grid, header: Row, body: Sequence[Row]) -> dict[int, str]:
    """The name of each column that is kept, by its place."""
    names = dict(enumerate(column_names(header.cells)))
    used = {place for row in body for place, cell in enumerate(row.cells) if cell.strip()}
    unnamed = sorted(place for place in used if not names.get(place) and (place in names or not grid.is_delimited))
    names |= {place: f"column_{place + 1}" for place in unnamed}
    if header.line and any(unnamed):  # A first column with no name is an index, as pandas and R write it.
        grid.file.notes.append(
            f"{grid.where} {header.line}, names no {' and no '.join(show(names[place]) for place in unnamed[:5])}, "
            f"where there are values. If it is not the header, pass {option('header_line')}."
        )
    columns = {place: name for place, name in sorted(names.items()) if name}
    seen = set()
    for name in columns.values():
        if name in seen:
            raise HfpadError(
                f"{grid.where} {header.line}, names two columns {show(name)}. "
                f"Rename one, or pass {option('header_line')} if that is not the header."
            )
        seen.add(name)
    return columns


def _blocks(grid: Grid, header: Row, start: int, places: list[int], schema: pa.Schema) -> Iterator[pa.Table]:
    for block in in_blocks(_body(grid, header, start, places), lambda cells: sum(map(len, cells))):
        yield pa.table(list(zip(*block, strict=True)), schema=schema)


def _body(grid: Grid, header: Row, start: int, places: list[int]) -> Iterator[list[str]]:
    width, row, repeats = places[-1] + 1, header, []
    for row in islice(grid.rows(), start, None):
        if width > 1 and row.cells == header.cells:
            repeats.append(row.line)
        elif len(row.cells) == width == len(places):
            yield row.cells
        else:
            yield _fitted(grid, header, row, places)
    if repeats:
        grid.file.notes.append(
            f"{grid.where} {repeats[0]}, repeats the header: {count(len(repeats), 'such row')} skipped."
        )
    if row is not header and row.filled[0].lower().rstrip(":") in ("total", "totals", "grand total", "sum"):
        grid.file.notes.append(f"{grid.where} {row.line}, looks like a row of totals, and was read as data.")


def _fitted(grid: Grid, header: Row, row: Row, places: list[int]) -> list[str]:
    """The cells of a row that has others than the columns' own. No value may be left out."""
    cells = [row.cells[place] if place < len(row.cells) else "" for place in places]
    is_short = grid.is_delimited and len(row.cells) <= places[-1]
    if not is_short and len(Row(row.line, cells).filled) == len(row.filled):
        return cells
    if not grid.is_delimited or len(row.cells) == len(header.cells):
        place = next(place for place, cell in enumerate(row.cells) if cell.strip() and place not in places)
        raise HfpadError(
            f"{grid.where} {row.line}, has {show(row.cells[place])} in column {place + 1}, which has no name. "
            "Name that column in the header, or clear the cell."
        )
    reference = f"the header on line {header.line}" if header.line else "the first row"
    raise HfpadError(
        f"{grid.where} {row.line}, has {count(len(row.cells), 'cell')}, and {reference} has {len(header.cells)}: "
        f"{show(row.cells)}. A cell that holds the delimiter or a line break needs double quotes around it. "
        f"If the table was misjudged, pass {option('delimiter')} or {option('header_line')}."
    )
