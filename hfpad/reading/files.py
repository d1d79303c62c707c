"""What every reader takes and gives."""

from __future__ import annotations

import gzip
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa

from hfpad.errors import HfpadError

T = TypeVar("T")

BLOCK_SIZE = 4 << 20  # characters
BLOCK_ROWS = 10_000


@dataclass(frozen=True)
class Options:
    """What the user said about the files. `None` leaves it to the reader."""

    encoding: str | None = None
    delimiter: str | None = None
    header_line: int | None = None
    sheet: str | None = None


@dataclass(frozen=True)
class File:
    """A file to read, and the notes in which its reader tells of each guess that could be wrong."""

    path: Path
    options: Options
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return str(self.path)

    @contextmanager
    def open(self) -> Iterator[Any]:
        """The bytes, unpacked if they are gzip, whatever the name says."""
        try:
            with self.path.open("rb") as stream:
                yield gzip.GzipFile(fileobj=stream) if stream.peek(2).startswith(b"\x1f\x8b") else stream
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise HfpadError(f"{self} is a damaged or incomplete gzip file: {error}.") from None
        except OSError as error:
            raise HfpadError(f"Cannot read {self}: {error.strerror or error}.") from None

    def head(self, size: int) -> bytes:
        with self.open() as stream:
            return stream.read(size)


class Contents(NamedTuple):
    """A file's columns, and its rows in blocks. The file is not held open before the first block is asked for."""

    schema: pa.Schema
    blocks: Iterable[pa.Table]


NOTHING = Contents(pa.schema([]), ())


def suffix_of(path: Path) -> str:
    """`.csv` for `a.csv`, `a.CSV ` and `a.csv.gz`."""
    return Path(path.name.lower().strip().removesuffix(".gz").rstrip()).suffix.replace(" ", "")


def option(name: str) -> str:
    """An option as a message names it, for Python and the command line: `header_line= (--header-line)`."""
    return f"{name}= (--{name.replace('_', '-')})"


def in_blocks(items: Iterable[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    """The items in lists of a bounded size, be they many and short or few and long."""
    block: list[T] = []
    size = 0
    for item in items:
        block.append(item)
        size += size_of(item)
        if size >= BLOCK_SIZE or len(block) >= BLOCK_ROWS:
            yield block
            block, size = [], 0
    if block:
        yield block
