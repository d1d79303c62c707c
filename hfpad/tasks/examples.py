"""A block of source rows, as a task sees it."""

from __future__ import annotations

import json
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import datasets
import numpy as np
import pyarrow as pa

from hfpad.arrays.arrow import is_list
from hfpad.arrays.ragged import Array
from hfpad.encoding.texts import check_texts
from hfpad.errors import HfpadError, RowError, cite, suggest

T = TypeVar("T")


class Examples:
    """Columns of Python values, with the dataset's features where those are known."""

    def __init__(self, columns: Mapping[str, list[Any]], features: Mapping[str, Any] | None = None) -> None:
        self._columns = columns
        self.features = features or {}
        self._numbers = np.arange(len(next(iter(columns.values()), ())))  # in the block that these were taken from
        self._memo: dict[Hashable, dict[int, Any]] = {}

    @classmethod
    def of(cls, block: pa.Table | Mapping[str, Any], names: Sequence[str]) -> Examples:
        """Read the named columns of an Arrow table or a mapping."""
        if isinstance(block, pa.Table):
            check_columns(names, block.column_names)
            features = datasets.Features.from_arrow_schema(block.schema)
            table = block.select(names)
            return cls(_decoded(table, features), features)
        check_columns(names, block)
        if any(isinstance(block[name], str | Mapping) or not isinstance(block[name], Iterable) for name in names):
            raise HfpadError("A mapper takes many rows at once. Call map with batched=True.")
        return cls({name: as_python(block[name]) for name in names})

    def __len__(self) -> int:
        return len(next(iter(self._columns.values())))

    def __getitem__(self, column: str) -> list[Any]:
        return self._columns[column]

    def take(self, rows: Array) -> Examples:
        chosen = rows.tolist()
        taken = Examples({name: [values[i] for i in chosen] for name, values in self._columns.items()}, self.features)
        taken._numbers, taken._memo = self._numbers[rows], self._memo
        return taken

    def memoized(self, key: Hashable, compute: Callable[[], Sequence[T]]) -> list[T]:
        """`compute()`, a value for each example, unless examples from the same block have all of them under this key.

        It is for work that no limit changes: a block is run again after a bad row, and under each limit of a report.
        """
        known, numbers = self._memo.setdefault(key, {}), self._numbers.tolist()
        if not numbers or not all(number in known for number in numbers):
            known.update(zip(numbers, compute(), strict=True))
        return [known[number] for number in numbers]

    def texts(self, column: str, *, may_be_blank: bool = True) -> list[str]:
        """A column of valid strings."""
        texts = self[column]
        check_texts(texts, column)
        if not may_be_blank and (blank := [row for row, text in enumerate(texts) if not text.strip()]):
            raise RowError(blank, "is empty.", column)
        return texts

    def any_valid(self, test: Callable[[Examples], bool]) -> bool:
        """`test(examples)`, for those that it does not refuse."""
        used = np.arange(len(self))
        while True:
            try:
                return test(self.take(used))
            except RowError as error:
                used = np.delete(used, error.rows)

    def all_texts(self, example: int) -> Iterator[str]:
        """Every string in one example, at any depth."""
        return texts_in([values[example] for values in self._columns.values()])

    def parse(self, column: str, read: Callable[..., T], *beside: Sequence[Any]) -> list[T]:
        """`read(value, *values beside it)` for each row. The rows where it raises `HfpadError` make one `RowError`."""
        parsed, problems = [], {}
        for row, values in enumerate(zip(self[column], *beside, strict=True)):
            try:
                parsed.append(read(*values))
            except HfpadError as error:
                problems[row] = error.problem if isinstance(error, RowError) else str(error)
        if problems:
            raise RowError(problems, next(iter(problems.values())), column)
        return parsed


def texts_in(value: Any) -> Iterator[str]:
    """The strings in a cell, at any depth."""
    if isinstance(value, str):
        yield value
    for part in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from texts_in(part)


def check_columns(needed: Iterable[str], present: Iterable[str]) -> None:
    """Refuse a dataset that lacks a column."""
    present = list(present)
    for column in needed:
        if column not in present:
            raise HfpadError(f"There is no column {cite(column)}. {suggest(column, present)}")


def list_columns(source: Any) -> dict[str, bool]:
    """For each column of a dataset, a table or a block, whether it holds lists. Nothing if they are not known."""
    if isinstance(source, Mapping):
        firsts = {name: next(iter(values), None) for name, values in source.items() if isinstance(values, Iterable)}
        return {name: isinstance(first, list | tuple | np.ndarray) for name, first in firsts.items()}
    schema = (
        source.schema
        if isinstance(source, pa.Table)
        else getattr(getattr(source, "features", None), "arrow_schema", ())
    )
    return {column.name: is_list(column.type) for column in schema}


def _decoded(table: pa.Table, features: Any) -> dict[str, list[Any]]:
    """A table's columns as lists, with what is stored as JSON read back."""
    columns = table.to_pydict()
    for name, values in columns.items():
        if "Json" in repr(features[name]):
            columns[name] = [_from_json(value, features[name]) for value in values]
    return columns


def _from_json(value: Any, feature: Any) -> Any:
    """The decoder of `datasets` would read 0.3 as 0.30000000000000004."""
    if isinstance(value, dict):
        return {key: _from_json(item, feature[key]) for key, item in value.items()}
    if isinstance(value, list):
        return [_from_json(item, getattr(feature, "feature", None)) for item in value]
    return json.loads(value) if value is not None and type(feature).__name__ == "Json" else value


def as_python(values: Any) -> list[Any]:
    """A column that a formatted dataset gave as arrays or tensors, as Python values."""

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, np.ndarray) and value.dtype == object:
            return [plain(item) for item in value]
        return value.tolist() if hasattr(value, "tolist") else value

    return [plain(value) for value in values]
