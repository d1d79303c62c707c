"""What hfpad raises and warns, and the small checks that most of it starts from."""

from __future__ import annotations

import contextlib
import difflib
import numbers
import os
import re
import reprlib
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any


class _PlainMessage(Exception):
    """Spells out control characters in its message, so that no path or cell in it can act on a terminal."""

    def __str__(self) -> str:
        return "\n".join(map(visible, self._message().split("\n")))

    def _message(self) -> str:
        return super().__str__()


class HfpadError(_PlainMessage, ValueError):
    """Bad input or an impossible request. The message says what would fix it."""


class HfpadWarning(_PlainMessage, UserWarning):
    """Something was cut or skipped, or deserves a second look."""


class EngineError(_PlainMessage, RuntimeError):
    """A fast engine gave other ids than the tokenizer's own backend, so the rows that it made before are in doubt."""


class LoadingError(HfpadError, OSError):
    """A tokenizer or a model was not found. Also an `OSError`, as in transformers."""


class RowError(HfpadError):
    """Some rows cannot be used; the others can.

    Args:
        rows: The bad rows.
        problem: What is wrong with the first of them, and the fix. It follows "Row 3" in the message.
        column: The column at fault, if one is.
    """

    def __init__(self, rows: Iterable[int], problem: str, column: str | None = None) -> None:
        self.rows = [int(row) for row in rows]
        self.problem = problem
        self.column = column
        super().__init__(self.rows, problem, column)

    def _message(self) -> str:
        first, *others = self.rows
        column = f" of column {self.column!r}" if self.column else ""
        also = f" Also affected: {name_rows(others)}." if others else ""
        return f"Row {first}{column} {self.problem}{also}"

    def renumbered(self, numbers: Any, advice: str = "") -> RowError:
        """The same error, with row `i` called `numbers[i]`."""
        return RowError([numbers[row] for row in self.rows], f"{self.problem} {advice}".rstrip(), self.column)


class RejectedRowError(RowError):
    """Rows that the data itself marks as not to be used. They are skipped and counted, whatever `on_invalid` says."""


def warn(message: str) -> None:
    """Warn, pointing at the first caller outside hfpad."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] == "hfpad":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, HfpadWarning, stacklevel=level)


_ACTIVE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 60
_SHORT.maxlist = _SHORT.maxtuple = 12


def cite(value: object) -> str:
    """A user's value as it goes into a message: short, with control characters escaped."""
    return visible(_SHORT.repr(value))


def visible(text: str) -> str:
    """A text in which nothing can act on a terminal or reorder a line: such characters are spelt out, as `\\x1b`."""
    return _ACTIVE.sub(lambda match: ascii(match[0])[1:-1], text)


def count(number: int, noun: str) -> str:
    """`1 row`, `1,200 rows`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def name_rows(rows: Sequence[int]) -> str:
    """`row 3`, or `rows 3, 5, 8, 13, 21 and 4 more`."""
    listed = ", ".join(str(row) for row in rows[:5])
    more = f" and {len(rows) - 5:,} more" if len(rows) > 5 else ""
    return f"row{'' if len(rows) == 1 else 's'} {listed}{more}"


def suggest(word: object, options: Iterable[Any]) -> str:
    """The sentences that point from a wrong name to the right ones."""
    options = list(options)
    close = difflib.get_close_matches(str(word), [option for option in options if isinstance(option, str)], n=1)
    listed = ", ".join(map(cite, options[:20])) + (", ..." if len(options) > 20 else "")
    return (f"Did you mean {cite(close[0])}? " if close else "") + f"Choose from {listed}."


def check_choice(name: str, value: object, options: Sequence[str | None]) -> None:
    """Refuse a value that is not one of the options."""
    if not isinstance(value, str | None) or value not in options:
        raise HfpadError(f"{name} cannot be {cite(value)}. {suggest(value, options)}")


def check_int(name: str, value: object, minimum: int = 1) -> int:
    """Return a whole number of at least `minimum` as an `int`, and refuse anything else."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise HfpadError(f"{name} must be a whole number of at least {minimum}, not {cite(value)}.")
    return int(value)


def check_type(name: str, value: object, kind: Any, what: str) -> None:
    """Refuse a value that is no instance of `kind`, which `what` puts in words."""
    if not isinstance(value, kind):
        raise HfpadError(f"{name} must be {what}, not {cite(value)}.")


def check_list(name: str, values: Any, what: str) -> list[Any]:
    """Return a list, an array, a column or the like as a list. Refuse a single value, a string and a mapping."""
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable) or getattr(values, "ndim", 1) == 0:
        raise HfpadError(f"{name} must be a list of {what}, not {cite(values)}.")
    return list(values)


def check_path(name: str, value: object) -> Path:
    """Return a string or a path as a `Path`. Refuse anything else: `open` would take a number for an open file."""
    if not isinstance(value, str | os.PathLike) or value == "":
        raise HfpadError(f"{name} must be a path, not {cite(value)}.")
    return Path(value)


@contextlib.contextmanager
def loading(what: str, name: object) -> Iterator[None]:
    """Around a `from_pretrained`: turn its failure to find `name` into a `LoadingError`."""
    if not isinstance(name, str | os.PathLike) or name == "":
        raise LoadingError(f"A {what} is loaded by its name on the hub, or from a folder, not from {cite(name)}.")
    try:
        yield
    except OSError as error:
        raise LoadingError(f"Cannot load the {what} {cite(os.fspath(name))}. {error}") from error
