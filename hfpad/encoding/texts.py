"""Checking that texts are texts."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

from hfpad.errors import HfpadError, RowError, cite
from hfpad.settings import limit_in_force


def text_columns(text: Any, text_pair: Any = None) -> list[list[str]]:
    """The first and, if given, second texts of a call, checked."""
    given = {"text": text} if text_pair is None else {"text": text, "text_pair": text_pair}
    columns = {name: as_list(texts, name) for name, texts in given.items()}
    if len(sizes := dict.fromkeys(map(len, columns.values()))) > 1:
        raise HfpadError("text has {} rows and text_pair has {}. Give one of each for every pair.".format(*sizes))
    for name, texts in columns.items():
        check_texts(texts, name)
    return list(columns.values())


def as_list(texts: Any, name: str) -> list[Any]:
    """A string, or any ordered collection (a `datasets` column, a Series, an array), as a list."""
    if isinstance(texts, str):
        return [texts]
    is_table = isinstance(texts, Mapping) or hasattr(texts, "columns") or hasattr(texts, "column_names")
    if is_table or isinstance(texts, bytes | Set) or not isinstance(texts, Iterable):
        hint = " Pass one of its columns." if is_table else ""
        raise HfpadError(f"{name} must be a string or a list of strings, not {cite(texts)}.{hint}")
    return texts.to_pylist() if hasattr(texts, "to_pylist") else list(texts)


def check_texts(texts: Sequence[Any], column: str) -> None:
    """Refuse the rows that are not valid Unicode strings, or are too long."""
    bad = [row for row, text in enumerate(texts) if not is_text(text)]
    if bad:
        value = texts[bad[0]]
        what = "which holds a lone surrogate and so is not valid Unicode" if isinstance(value, str) else "not a string"
        raise RowError(bad, f"is {cite(value)}, {what}.", column)
    check_sizes(texts, column)


def check_sizes(texts: Sequence[str], column: str | None = None) -> None:
    """Refuse the texts that are over the limit."""
    limit = limit_in_force("text_chars")
    if max(map(len, texts), default=0) > limit:
        rows = [row for row, text in enumerate(texts) if len(text) > limit]
        size = f"has {len(texts[rows[0]]):,} characters, over the limit of {limit:,} for one text."
        raise RowError(rows, f"{size} Split it, or raise hfpad.limits.text_chars.", column)


def is_text(value: object) -> bool:
    if not isinstance(value, str):
        return False
    try:
        return value.isascii() or bool(value.encode())
    except UnicodeEncodeError:
        return False
