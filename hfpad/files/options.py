"""What the user can say about files, and the limits on one record."""

from __future__ import annotations

import codecs
from dataclasses import dataclass

from hfpad.errors import HfpadError, check_int, show

MAX_RECORD_CHARS = 50_000_000
MAX_DEPTH = 32
_DEEPEST = 60  # Arrow's files hold no more than 64 levels.


@dataclass(frozen=True)
class Options:
    """The arguments of `read_dataset`, checked. `None` leaves a choice to the reader."""

    encoding: str | None = None
    delimiter: str | None = None
    header_line: int | None = None
    sheet: str | None = None
    max_record_chars: int = MAX_RECORD_CHARS
    max_depth: int = MAX_DEPTH

    def __post_init__(self) -> None:
        if self.encoding is not None and not _is_encoding(self.encoding):
            raise HfpadError(
                f"{option('encoding')} must be one such as 'utf-8' or 'cp1252', not {show(self.encoding)}."
            )
        if self.delimiter is not None and not _is_delimiter(self.delimiter):
            raise HfpadError(f"{option('delimiter')} must be one character or 'tab', not {show(self.delimiter)}.")
        if self.header_line is not None:
            check_int(option("header_line"), self.header_line, minimum=0)
        check_int(option("max_record_chars"), self.max_record_chars)
        if check_int(option("max_depth"), self.max_depth) > _DEEPEST:
            raise HfpadError(f"{option('max_depth')} can be at most {_DEEPEST}, as Arrow stores nothing deeper.")

    def too_long(self, record: str) -> HfpadError:
        return HfpadError(
            f"{record} is longer than {self.max_record_chars:,} characters. "
            f"Split it, or raise {option('max_record_chars')}."
        )


def option(name: str) -> str:
    """An option as a message names it, for Python and the command line: `header_line= (--header-line)`."""
    return f"{name}= (--{name.replace('_', '-')})"


def _is_encoding(name: str) -> bool:
    try:
        return bool("a".encode(codecs.lookup(name).name))
    except (LookupError, TypeError, ValueError):
        return False


def _is_delimiter(value: object) -> bool:
    return isinstance(value, str) and len(value) == 1 and value not in '"\r\n'
