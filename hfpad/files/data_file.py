"""What every reader takes, a file with its options, and what it returns: a schema and blocks of rows."""

from __future__ import annotations

import codecs
import gzip
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa

from hfpad.errors import HfpadError, check_choice, check_int, cite

T = TypeVar("T")

BLOCK_SIZE = 4 << 20  # characters
BLOCK_ROWS = 10_000
MAX_RECORD_CHARS = 50_000_000
MAX_DEPTH = 32
_ARROW_DEPTH = 60  # Arrow's files hold no more than 64 levels.
_ONE_CHAR = re.compile('[^"\r\n]')
FORMATS = {
    **{f".{name}": name for name in ("csv", "tsv", "json", "jsonl", "xlsx", "parquet", "conll")},
    **{".ndjson": "jsonl", ".xlsm": "xlsx", ".txt": "text"},
    **dict.fromkeys([".conllu", ".iob", ".iob2", ".bio"], "conll"),
}


@dataclass(frozen=True)
class Options:
    """The arguments of `read_dataset`, checked. `None` leaves a choice to the reader."""

    format: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    header_line: int | None = None
    sheet: str | None = None
    max_record_chars: int = MAX_RECORD_CHARS
    max_depth: int = MAX_DEPTH

    def __post_init__(self) -> None:
        if self.format is not None:
            check_choice(option("format"), self.format, sorted(set(FORMATS.values())))
        try:
            "".encode("utf-8" if self.encoding is None else codecs.lookup(self.encoding).name)
        except (LookupError, TypeError, ValueError):
            raise HfpadError(f"{option('encoding')} must be one such as 'cp1252', not {cite(self.encoding)}.") from None
        if self.delimiter is not None and not (isinstance(self.delimiter, str) and _ONE_CHAR.fullmatch(self.delimiter)):
            raise HfpadError(f"{option('delimiter')} must be one character or 'tab', not {cite(self.delimiter)}.")
        if self.header_line is not None:
            check_int(option("header_line"), self.header_line, minimum=0)
        check_int(option("max_record_chars"), self.max_record_chars)
        if check_int(option("max_depth"), self.max_depth) > _ARROW_DEPTH:
            raise HfpadError(f"{option('max_depth')} can be at most {_ARROW_DEPTH}, as Arrow stores nothing deeper.")

    def too_long(self, record: str) -> HfpadError:
        return HfpadError(
            f"{record} is longer than {self.max_record_chars:,} characters. "
            f"Split it, or raise {option('max_record_chars')}."
        )


def option(name: str) -> str:
    """An option as a message names it, for Python and the command line: `header_line= (--header-line)`."""
    return f"{name}= (--{name.replace('_', '-')})"


@dataclass(frozen=True)
class File:
    """A file to read. Its reader adds a note for each guess that could be wrong, and the notes become one warning."""

    path: Path
    options: Options = Options()
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return str(self.path)

    @property
    def format(self) -> str | None:
        return self.options.format or FORMATS.get(suffix_of(self.path))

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


class Contents(NamedTuple):
    """A file's columns, and its rows in blocks. The file is not held open before the first block is asked for."""

    schema: pa.Schema
    blocks: Iterable[pa.Table]


EMPTY = Contents(pa.schema([]), ())


def suffix_of(path: Path) -> str:
    """`.csv` for `a.csv`, `a.CSV ` and `a.csv.gz`."""
    return Path(path.name.lower().strip().removesuffix(".gz").rstrip()).suffix.replace(" ", "")


def in_blocks(items: Iterable[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    """Group the items into lists that are bounded both in number and in total size."""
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
