"""Rows of cells, from a CSV file or a sheet, to named columns of strings."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import pyarrow as pa

from hfpad.errors import HfpadError, cite, count
from hfpad.files.data_file import EMPTY, Contents, File, in_blocks, option
from hfpad.files.headers import Row, column_names, find_header, looks_like_data, unit_cells

SAMPLE_ROWS = 100
_HEADER_LINE = option("header_line")
_TOTALS = ("total", "totals", "grand total", "sum")
_OFFSET_COLUMN = re.compile(r"(.*[ _.-])?(start|begin|offset|span)s?([ _.-](char|index|idx|pos)\w*)?", re.IGNORECASE)


@dataclass(frozen=True)
class Grid:
    """A table's cells, before its header is known.

    Attributes:
        rows: Iterates over the rows that are not blank, from `header_line` on if that is given.
        where: What comes before a row's number in a message.
        is_delimited: True for CSV, where a row with the wrong number of cells is an error.
    """

    file: File
    rows: Callable[[], Iterator[Row]]
    where: str
    is_delimited: bool

    def read(self) -> Contents:
        """The rows below the header. A column with neither a name nor a value is left out."""
        sample, given = list(islice(self.rows(), SAMPLE_ROWS)), self.file.options.header_line
        if given and (not sample or sample[0].line != given):
            raise HfpadError(f"{self.where} {given}, is blank or past the end, and so cannot be {_HEADER_LINE}.")
        if not sample:
            return EMPTY
        start = min(given, 1) if given is not None else self._guess_header(sample) + 1
        header = sample[start - 1] if start else Row(0, [""] * len(sample[0].cells))
        columns = self._columns(header, sample[start:])
        if start and sample[start:] and self._skips_units(sample[start], sample[start + 1 :]):
            start += 1
        schema = pa.schema(dict.fromkeys(columns.values(), pa.string()))
        blocks = in_blocks(self._body(header, start, list(columns)), lambda cells: sum(map(len, cells)))
        return Contents(schema, (pa.table(list(zip(*block, strict=True)), schema=schema) for block in blocks))

    def _note(self, line: int, text: str) -> None:
        self.file.notes.append(f"{self.where} {line}, {text}")

    def _guess_header(self, sample: Sequence[Row]) -> int:
        place = find_header(sample)
        if place:
            skipped = f"{count(place, 'title row')} above it skipped, from {cite(' '.join(sample[0].filled))} on"
            self._note(sample[place].line, f"was taken as the header, and {skipped}. If not, pass {_HEADER_LINE}.")
        elif looks_like_data(sample[0], sample[1:]):
            self._note(
                sample[0].line,
                f"was taken as the header, but looks like data: {cite(sample[0].cells)}. If there is no header, pass "
                "header_line=0 (--header-line 0), and otherwise the header's number.",
            )
        return place

    def _skips_units(self, row: Row, below: Sequence[Row]) -> bool:
        """Whether the row below the header holds only units. One that may hold more is kept. Both get a note."""
        units = unit_cells(row, below) if len(row.cells) > 1 else []
        if len(units) == len(row.filled) and self.file.options.header_line is None:
            self._note(row.line, f"is a row of units, and was skipped: {cite(units)}. To keep it, pass {_HEADER_LINE}.")
            return True
        if units:
            self._note(row.line, f"was read as data, but {cite(units)} may be units. If so, delete that row.")
        return False

    def _columns(self, header: Row, body: Sequence[Row]) -> dict[int, str]:
        """The name of each column that is kept, by its position."""
        names = dict(enumerate(column_names(header.cells)))
        used = {place for row in body for place, cell in enumerate(row.cells) if cell.strip()}
        unnamed = sorted(place for place in used if not names.get(place) and (place in names or not self.is_delimited))
        names |= {place: f"column_{place + 1}" for place in unnamed}
        if header.line and any(unnamed):  # A first column with no name is an index, as pandas and R write it.
            missing = " and no ".join(cite(names[place]) for place in unnamed[:5])
            self._note(header.line, f"names no {missing}, above values. If it is not the header, pass {_HEADER_LINE}.")
        columns = {place: name for place, name in sorted(names.items()) if name}
        if repeated := [name for name, uses in Counter(columns.values()).items() if uses > 1]:
            raise HfpadError(
                f"{self.where} {header.line}, names two columns {cite(repeated[0])}. "
                f"Rename one, or pass {_HEADER_LINE} if that is not the header."
            )
        return columns

    def _body(self, header: Row, start: int, places: list[int]) -> Iterator[list[str]]:
        width, repeats, shortened = places[-1] + 1, [], []
        has_offsets = any(_OFFSET_COLUMN.fullmatch(name) for name in header.filled)
        for row in self._without_totals(start):
            if width > 1 and row.cells == header.cells:
                repeats.append(row.line)
                continue
            cells = row.cells if len(row.cells) == width == len(places) else self._named_cells(header, row, places)
            if not has_offsets and "\r" in "".join(cells):
                if _may_shift_offsets(cells):
                    shortened.append(row.line)
                cells = [re.sub(r"\r\n?", "\n", cell) for cell in cells]
            yield cells
        if repeats:
            self._note(repeats[0], f"repeats the header: {count(len(repeats), 'such row')} skipped.")
        if shortened:
            self._note(
                shortened[0],
                rf"has a cell whose \r\n became \n ({count(len(shortened), 'such row')}), so character offsets that "
                r"count the \r are now wrong. JSON Lines and Parquet keep a text unchanged.",
            )

    def _without_totals(self, start: int) -> Iterator[Row]:
        """The rows from `start` on, but for a last one that is called a total and does sum those above it."""
        last = None
        for row in islice(self.rows(), start, None):
            if last:
                yield last
            last = row
        if last is None:
            return
        if last.filled[0].lower().rstrip(":") in _TOTALS:
            if self.file.options.header_line is None and _sums_up(last, islice(self.rows(), start, None)):
                self._note(last.line, f"sums the rows above it, and was skipped. To keep it, pass {_HEADER_LINE}.")
                return
            self._note(last.line, "looks like a row of totals, and was read as data.")
        yield last

    def _named_cells(self, header: Row, row: Row, places: list[int]) -> list[str]:
        """The cells under the named columns. A value outside them, or a short CSV row, is an error."""
        cells = [row.cells[place] if place < len(row.cells) else "" for place in places]
        is_short = self.is_delimited and len(row.cells) <= places[-1]
        if not is_short and len(Row(row.line, cells).filled) == len(row.filled):
            return cells
        if not self.is_delimited or len(row.cells) == len(header.cells):
            place = min({place for place, cell in enumerate(row.cells) if cell.strip()} - set(places))
            raise HfpadError(
                f"{self.where} {row.line}, has {cite(row.cells[place])} in column {place + 1}, which has no name. "
                "Name that column in the header, or clear the cell."
            )
        reference = f"the header on line {header.line}" if header.line else "the first row"
        raise HfpadError(
            f"{self.where} {row.line}, has {count(len(row.cells), 'cell')}, and {reference} has {len(header.cells)}: "
            f"{cite(row.cells)}. A cell that holds the delimiter or a line break needs double quotes around it. "
            f"If the table was misjudged, pass {option('delimiter')} or {_HEADER_LINE}."
        )


def _may_shift_offsets(cells: Sequence[str]) -> bool:
    """Whether a cell will lose a character, while another has a number that could be an offset into it."""
    numbered = {place for place, cell in enumerate(cells) if re.search(r"\d", cell)}
    return any("\r\n" in cell and numbered - {place} for place, cell in enumerate(cells))


def _sums_up(total: Row, rows: Iterable[Row]) -> bool:
    """Whether each filled cell after the first is the sum of the numbers above it, of which there are several."""
    places = [place for place, cell in enumerate(total.cells) if cell.strip()][1:]
    sums, terms = dict.fromkeys(places, 0.0), 0
    try:
        for row in rows:
            numbers = {place: float("".join(row.cells[place : place + 1]).strip() or 0) for place in places}
            if row.line == total.line:
                return terms > 1 and all(math.isclose(sums[place], numbers[place]) for place in places)
            sums = {place: sums[place] + numbers[place] for place in places}
            terms += any(numbers.values())
    except ValueError:
        pass
    return False
