"""Label names, which must mean the same ids in every batch and split."""

from __future__ import annotations

import numbers
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import datasets
import pyarrow as pa
import pyarrow.compute as pc

from hfpad.arrays.arrow import is_list
from hfpad.errors import HfpadError, cite, suggest, warn

Integers = Literal["ids", "names"] | None
INTEGERS = ("ids", "names", None)
_SEPARATORS = ";|,"  # Not the slash: "yes/no" beside "yes" and "no" is a class.


def checked_names(names: Any) -> tuple[str, ...] | None:
    """The `label_names` that a user gave, as a tuple."""
    if names is None:
        return None
    if isinstance(names, Mapping):
        raise HfpadError("label_names must be a list in the order of the ids. For a config: list(id2label.values()).")
    listed = tuple(names) if isinstance(names, Iterable) and not isinstance(names, str | set | frozenset) else ()
    if not listed or not all(isinstance(name, str) for name in listed) or len(set(listed)) < len(listed):
        raise HfpadError(
            f"label_names must be a list of distinct strings, in the order of their ids, not {cite(names)}."
        )
    return tuple(map(str, listed))


def element_of(feature: Any) -> Any:
    """The feature of a column's values, or of their elements if they are lists."""
    return getattr(feature, "feature", feature)


def settle_names(given: Sequence[str] | None, column: str, splits: Sequence[Any]) -> Sequence[str] | None:
    """The names that were given, or the column's `ClassLabel`'s, or else its strings in all splits, sorted."""
    names = declared_names(given, column, [(split.features or {}).get(column) for split in splits])
    if names is not None or not all(isinstance(split, datasets.Dataset) for split in splits):
        return names
    kinds = {kind_of(split.data[column].type) for split in splits} - {"nothing"}
    if len(kinds) > 1:
        raise HfpadError(
            f"Column {column!r} holds {' in one split and '.join(sorted(kinds))} in another, so its labels would not "
            "mean the same. Cast the splits to one type, or pass label_names."
        )
    found = distinct_values(column, splits) if kinds & {"strings", "lists of strings"} else ()
    names = merged_spellings(value for value in found if value.strip())
    if kinds == {"strings"}:
        _check_single_labels(column, names)
    _check_lookalikes(column, names)
    return names or None


def names_among(column: str, labels: Iterable[str]) -> tuple[str, ...]:
    """The sorted names of the labels that were found in a column, unless some differ only in case."""
    names = merged_spellings(labels)
    _check_lookalikes(column, names)
    return names


def _tidy(label: str) -> str:
    """A label without what no reader can see: its Unicode form, and extra spaces."""
    return " ".join(unicodedata.normalize("NFC", label).split())


def _grouped(names: Iterable[str], key: Callable[[str], str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(key(name), []).append(name)
    return groups


def merged_spellings(labels: Iterable[str]) -> tuple[str, ...]:
    """The sorted names, with one for all spellings that look the same: `["b", " a", "a"]` -> `("a", "b")`."""
    names = [tidy if len(group) > 1 else group[0] for tidy, group in _grouped(labels, _tidy).items()]
    return tuple(sorted(names, key=_as_number if all(map(str.isdecimal, names)) else None))


def _as_number(name: str) -> tuple[int, str]:
    """A CSV file has its class ids as text, and "10" must not come before "2"."""
    return int(name), name


def _check_lookalikes(column: str, names: Sequence[str]) -> None:
    """Refuse `Spam` beside `spam`, or `1` beside `1.0`. Single letters may well be classes in both cases."""
    groups = _grouped(names, lambda name: re.sub(r"\.0*$", "", unicodedata.normalize("NFKC", _tidy(name)).casefold()))
    if alike := [group for group in groups.values() if len(group) > 1]:
        problem = (
            f"Column {column!r} has labels that differ only in case or spelling: {cite(alike)}. "
            "If they mean the same, clean the column; if each is a class of its own, pass label_names."
        )
        if any(len(name) > 1 for group in alike for name in group):
            raise HfpadError(problem)
        warn(problem)


def _check_single_labels(column: str, names: Sequence[str]) -> None:
    """Refuse strings that hold several labels each, as a CSV file has them, and point out those that may be scores."""
    if all(re.fullmatch(r"\[.*\]", name.strip(), re.DOTALL) for name in names):
        sizes = {name.count(",") for name in names}
        if lists := [name for name in names if "," in name and (len(sizes) > 1 or re.match(r"\s*\[['\"]", name))]:
            raise _several_labels(column, lists[0], f"ast.literal_eval(row[{column!r}])")
    for separator in _SEPARATORS:
        if joined := _joined_labels(names, separator):
            raise _several_labels(column, joined[0], _splitting(column, separator))
    is_numeric = all(re.fullmatch(r"-?\d*\.?\d+([eE][-+]?\d+)?", name.strip()) for name in names)
    if is_numeric and (scores := [name for name in names if float(name) % 1]):
        warn(
            f"Column {column!r} holds numbers as strings, such as {cite(scores[0])}, and each is taken as a class. "
            f"For regression, use dataset.cast_column({column!r}, datasets.Value('float32')); else pass label_names."
        )


def _joined_labels(names: Sequence[str], separator: str) -> list[str]:
    """The names that are labels joined by the separator, if at least half of those that have it are.

    A part is a label if it also stands alone, or comes first in one name and later in another. The parts of
    `Arts, Crafts` do neither, nor do the later ones of a path such as `Billing|Refund`.
    """
    parts = {name: _parts(name, separator) for name in names}
    joined = {name: own for name, own in parts.items() if len(set(own)) > 1}
    firsts, later = {own[0] for own in joined.values()}, {part for own in joined.values() for part in own[1:]}
    labels = {own[0] for own in parts.values() if len(own) == 1} | (firsts & later)
    found = [name for name, own in joined.items() if labels.issuperset(own)]
    return found if 2 * len(found) >= len(joined) else []


def _parts(label: str, separator: str) -> list[str]:
    return list(filter(None, map(_tidy, label.split(separator))))


def _splitting(column: str, separator: str) -> str:
    return f"[part.strip() for part in row[{column!r}].split({separator!r}) if part.strip()]"


def _several_labels(column: str, label: str, as_list: str) -> HfpadError:
    return HfpadError(
        f"Column {column!r} has {cite(label)}, which looks like several labels in one string. For multi-label "
        f"classification, make it a list: dataset.map(lambda row: {{{column!r}: {as_list}}}). "
        "If it is one class, list it in label_names."
    )


def settle_integers(names: Sequence[str] | None, column: str, splits: Sequence[Any]) -> Integers:
    """`"ids"` if the names are numbers, but the column holds integers that spell none of them."""
    spelt = _spelt(names)
    if not spelt or not all(isinstance(split, datasets.Dataset) for split in splits):
        return None
    if any(isinstance(element_of(split.features[column]), datasets.ClassLabel) for split in splits):
        return None
    values = {value for value in distinct_values(column, splits) if isinstance(value, numbers.Number)}
    return "ids" if (values - spelt.keys()) & set(range(len(spelt))) else None


def _spelt(names: Sequence[str] | None) -> dict[int, int]:
    """If the names are whole numbers other than their own ids, the id for each: `["1", "2"]` -> `{1: 0, 2: 1}`."""
    if not names or not all(re.fullmatch("0|-?[1-9][0-9]*", name) for name in names):
        return {}
    ids = {int(name): number for number, name in enumerate(names)}
    return {} if list(ids) == list(ids.values()) else ids


def distinct_values(column: str, splits: Sequence[Any]) -> set[Any]:
    """The values in a column, or in its lists."""
    found: set[Any] = set()
    for block in blocks(column, splits):
        found.update(pc.unique(pc.list_flatten(block, recursive=True) if is_list(block.type) else block).to_pylist())
    return found - {None}


def kind_of(arrow_type: pa.DataType) -> str:
    """What a column holds, in words."""
    types = pa.types
    if is_list(arrow_type):
        inner = kind_of(arrow_type.value_type)
        return inner if inner == "nothing" else f"lists of {inner}"
    if types.is_dictionary(arrow_type):
        return kind_of(arrow_type.value_type)
    if types.is_integer(arrow_type) or types.is_boolean(arrow_type):
        return "integers"
    if "string" in str(arrow_type) and not types.is_nested(arrow_type):
        return "strings"
    return "floats" if types.is_floating(arrow_type) else "nothing" if types.is_null(arrow_type) else "other values"


def declared_names(given: Sequence[str] | None, column: str, features: Iterable[Any]) -> Sequence[str] | None:
    """The one list of names that the user and the columns' `ClassLabel`s agree on, if any gives one."""
    elements = map(element_of, features)
    lists = {tuple(element.names) for element in elements if isinstance(element, datasets.ClassLabel)}
    lists |= {tuple(given)} if given else set()
    if len(lists) > 1:
        raise HfpadError(
            f"Column {column!r} is given different label names, {' and '.join(map(cite, sorted(lists)))}, so an id "
            "would have two meanings. Cast every split to one ClassLabel, and leave out label_names."
        )
    return next(iter(lists), None)


def blocks(column: str, splits: Sequence[Any]) -> Iterator[pa.Array]:
    """A column of some datasets, a part at a time."""
    for split in splits:
        for table in split.with_format("arrow", columns=[column]).iter(10_000):
            yield table[column].combine_chunks()


class LabelIds:
    """Turns one label, a name or an id, into its id."""

    def __init__(self, given: Sequence[str] | None, integers: Integers, column: str, feature: Any) -> None:
        self.names = declared_names(given, column, [feature])
        self._column = column
        self._ids = {name: number for number, name in enumerate(self.names or ())}
        self._by_tidy_name = _grouped(self._ids, _tidy)
        are_ids = integers == "ids" or isinstance(element_of(feature), datasets.ClassLabel)
        self._spelt = {} if are_ids else _spelt(self.names)
        self._is_in_doubt = bool(self._spelt) and integers is None
        self._has_suggested = False

    def check_readable(self, values: Sequence[Any]) -> None:
        """Refuse labels whose meaning is not settled. That is no fault of a row, so it is never skipped."""
        if self.names is None and any(isinstance(value, str) and value.strip() for value in values):
            raise HfpadError(
                f"Column {self._column!r} holds strings, and a stream or a mapper cannot see them all to number them. "
                "Pass label_names=[...] to the task, or cast the column to a ClassLabel."
            )
        for label in sorted({value for value in values if isinstance(value, str)} - self._ids.keys()):
            for separator in _SEPARATORS:
                if len(parts := _parts(label, separator)) > 1 and self._by_tidy_name.keys() >= set(parts):
                    raise _several_labels(self._column, label, _splitting(self._column, separator))
        only_ids = set(range(len(self._spelt))) - self._spelt.keys() if self._is_in_doubt else ()
        if found := [value for value in values if type(value) in (int, float) and value in only_ids]:
            raise HfpadError(
                f"Column {self._column!r} holds {found[0]}, which spells none of label_names. "
                "Say whether its integers are ids or names: pass integers='ids' or integers='names' to the task."
            )

    def __call__(self, label: Any) -> int:
        if self._spelt and isinstance(label, numbers.Integral) and not isinstance(label, bool):
            label = str(label)
        if isinstance(label, str) and label.strip():
            if label not in self._ids and len(spellings := self._by_tidy_name.get(_tidy(label), [])) == 1:
                label = spellings[0]
            if label not in self._ids:
                # Only the first bad row is shown, and a suggestion takes long among many names.
                advice, self._has_suggested = "" if self._has_suggested else suggest(label, self._ids), True
                raise HfpadError(f"is {cite(label)}, which is not in label_names. {advice}")
            return self._ids[label]
        if not isinstance(label, numbers.Integral):
            raise HfpadError(f"is {cite(label)}, not a label.")
        if int(label) < 0 or (self.names and int(label) >= len(self.names)):
            allowed = f"from 0 to {len(self.names) - 1}. For more, pass label_names" if self.names else "from 0 up"
            raise HfpadError(f"is {label}, and label ids run {allowed}.")
        return int(label)
