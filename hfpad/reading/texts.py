"""Text files, whole or line by line."""

from __future__ import annotations

import io
from collections.abc import Iterator
from itertools import islice, zip_longest
from pathlib import Path

import pyarrow as pa

from hfpad.errors import HfpadError
from hfpad.ledger import warn
from hfpad.reading.encodings import encoding_of
from hfpad.reading.files import Contents, File, Options, in_blocks, option


def read_text(path: str | Path, *, encoding: str | None = None) -> str:
    """A whole text file, which may be gzip, with its line ends as they are. A guessed encoding gives a warning."""
    file = File(Path(path).expanduser(), Options(encoding=encoding))
    text = "".join(Lines(file, newline=""))
    for note in file.notes:
        warn(note)
    return text


class Lines:
    """A file's decoded lines, which can be walked more than once. `newline` is as for `open`."""

    def __init__(self, file: File, newline: str | None = None) -> None:
        self._file = file
        self._newline = newline
        self._encoding = encoding_of(file)

    def __iter__(self) -> Iterator[str]:
        try:
            yield from self._decoded("strict")
        except UnicodeDecodeError as error:
            # The decoder works on blocks, and knows no lines. The bad one is where two ways of forgiving differ.
            pairs = enumerate(zip_longest(self._decoded("ignore"), self._decoded("replace")), 1)
            number = next(number for number, (one, other) in pairs if one != other)
            raise HfpadError(
                f"{self._file}, line {number}, is not {self._encoding}: {error.reason}. "
                f"Mend that line, or pass the right {option('encoding')}."
            ) from None

    def filled(self) -> Iterator[tuple[int, str]]:
        """The lines that are not blank, each after its number."""
        return ((number, line) for number, line in enumerate(self, 1) if not line.isspace())

    def _decoded(self, errors: str) -> Iterator[str]:
        with self._file.open() as stream, io.TextIOWrapper(stream, self._encoding, errors, self._newline) as lines:
            yield from lines


def read_lines(file: File) -> Contents:
    """Plain text: a row for each line that is not blank."""
    lines, schema = Lines(file), pa.schema({"text": pa.string()})
    tabs = [line.strip().count("\t") for _, line in islice(lines.filled(), 20)]
    if len(tabs) > 1 and min(tabs) == max(tabs) > 0:
        file.notes.append(
            f"{file} was read as one text a line, but its first lines all have tabs. "
            f"If it is a table, pass 'tab' as {option('delimiter')}."
        )
    texts = (line.removesuffix("\n") for _, line in lines.filled())
    return Contents(schema, (pa.table([block], schema=schema) for block in in_blocks(texts, len)))
