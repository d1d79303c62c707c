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
from hfpad.files.options import Options

T = TypeVar("T")

BLOCK_SIZE = 4 << 20  # characters
BLOCK_ROWS = 10_000


@dataclass(frozen=True)
class File:
    """A file to read, and the notes in which its reader tells of each guess that could be wrong."""

    path: Path
    options: Options
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return shown(self.path)

    @contextmanager
    def open(self, *, unpack: bool = True) -> Iterator[Any]:
        """The bytes, unpacked if they are gzip, whatever the name says."""
        try:
            with self.path.open("rb") as stream:
                yield gzip.GzipFile(fileobj=stream) if unpack and stream.peek(2).startswith(b"\x1f\x8b") else stream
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


def shown(path: Path) -> str:
    """A path as it goes into a message. Unlike other values, it is never shortened."""
    return str(path) if str(path).isprintable() else repr(str(path))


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
