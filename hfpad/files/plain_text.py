"""Text files, whole or line by line."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Iterator
from functools import partial
from itertools import islice, zip_longest
from pathlib import Path

import pyarrow as pa

from hfpad.errors import HfpadError, show
from hfpad.files.encodings import encoding_of
from hfpad.files.files import BLOCK_SIZE, Contents, File, in_blocks
from hfpad.files.options import Options, option
from hfpad.ledger import warn


def read_text(path: str | Path, *, encoding: str | None = None) -> str:
    """A whole text file, which may be gzip, with `\\n` for every line end. A guessed encoding gives a warning."""
    file = File(Path(os.path.expanduser(path)), Options(encoding=encoding))
    text = Text(file).whole()
    for note in file.notes:
        warn(note)
    return text


class Text:
    """A file's decoded text, with `\\n` for every line end. It can be walked more than once."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._encoding = encoding_of(file)

    def whole(self) -> str:
        return "".join(self.pieces(BLOCK_SIZE))

    def lines(self) -> Iterator[str]:
        """Every line. One that is too long for a record is refused before the rest of it is read."""
        options = self._file.options
        for number, line in enumerate(self.pieces(min(options.max_record_chars + 1, sys.maxsize)), 1):
            if len(line) > options.max_record_chars and not line.endswith("\n"):
                raise options.too_long(f"{self._file}, line {number},")
            yield line.removeprefix("\ufeff")  # Files that were joined end to end each bring a byte-order mark.

    def filled(self) -> Iterator[tuple[int, str]]:
        """The lines that are not blank, each after its number."""
        return ((number, line) for number, line in enumerate(self.lines(), 1) if line.strip())

    def pieces(self, size: int) -> Iterator[str]:
        """The lines, with those longer than `size` in several pieces."""
        try:
            yield from self._decoded("strict", size)
        except UnicodeError:
            # The decoder works on blocks, and knows no lines. The bad one is where two ways of forgiving differ.
            pairs = enumerate(zip_longest(self._decoded("ignore"), self._decoded("replace")), 1)
            number, line = next((number, other) for number, (one, other) in pairs if one != other)
            raise HfpadError(
                f"{self._file}, line {number}, is not {self._encoding}: see {show(line.strip())}. "
                f"Mend that line, or pass the right {option('encoding')}."
            ) from None

    def _decoded(self, errors: str, size: int = -1) -> Iterator[str]:
        with self._file.open() as stream, io.TextIOWrapper(stream, self._encoding, errors) as text:
            yield from iter(partial(text.readline, size), "")


def read_lines(file: File) -> Contents:
    """Plain text: a row for each line that is not blank."""
    text, schema = Text(file), pa.schema({"text": pa.string()})
    tabs = [line.strip().count("\t") for _, line in islice(text.filled(), 20)]
    if len(tabs) > 1 and min(tabs) == max(tabs) > 0:
        file.notes.append(
            f"{file} was read as one text a line, but its first lines all have tabs. "
            f"If it is a table, pass 'tab' as {option('delimiter')}."
        )
    texts = (line.removesuffix("\n") for _, line in text.filled())
    return Contents(schema, (pa.table([block], schema=schema) for block in in_blocks(texts, len)))
