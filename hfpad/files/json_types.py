"""The Arrow type of JSON values, learned from all of them. A string is always a string, whatever it looks like."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from hfpad import _compat
from hfpad.errors import HfpadError, cite
from hfpad.files.data_file import option

_MAX_KEYS = 1000  # Each key costs every row a slot, so an object that is a lookup table takes quadratic room.
_HUGE_INT = "a whole number beyond 64 bits"
_KINDS = {str: "text", int: "a number", float: "a number", bool: "true or false", list: "a list", dict: "an object"}
_SCALARS = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}

# A struct would give each tool's arguments the keys of all the others, in one order and one type, and a chat template
# would print that. So they are stored as JSON, as is content that is a string in one message and parts in another.
_HAS_JSON = _compat.has_json_feature()
_ARGUMENTS = r".*\.(tool_calls\[](\.function)?|function_call)\.(arguments|parameters|args|input)"
_VERBATIM = re.compile(rf"{_ARGUMENTS}|tools\[]|(chat_)?template_kwargs")
# In Label Studio, `text` is a string in a span and a list in a note. In LLaVA's data, `image` is a path or a list.
_MAY_MIX = re.compile(r".+\[]\.content|(annotations|completions|predictions|drafts)\[]\..+|(image|audio)s?")


class InferredType:
    """The type of all values seen at one path of the records, such as `messages[].role`.

    Args:
        where: What comes before a record's number in a message.
        levels: How many lists and objects may still be nested, this one included.
    """

    def __init__(self, where: str, levels: int, path: str = "") -> None:
        self._where = where
        self._levels = levels
        self._path = path
        self._is_verbatim = _HAS_JSON and bool(_VERBATIM.fullmatch(path))
        self._may_mix = self._is_verbatim or (_HAS_JSON and bool(_MAY_MIX.fullmatch(path)))
        self._types: set[type] = set()
        self._kinds: dict[str, int] = {}  # each with the first record that has it
        self._fields: dict[str, InferredType] = {}
        self._element: InferredType | None = None

    def add(self, value: Any, number: int) -> None:
        kind = type(value)
        if value is None:
            return
        if kind is int and not -(2**63) <= value < 2**63:
            self._add_kind(str, _HUGE_INT, number)
        elif kind not in self._types or _HUGE_INT in self._kinds:
            self._add_kind(kind, _KINDS[kind], number)
        if self._is_verbatim:
            return
        if kind is dict:
            for key, inner in value.items():
                (self._fields.get(key) or self._new_field(key, number)).add(inner, number)
        elif kind is list:
            self._element = self._element or InferredType(self._where, self._levels - 1, f"{self._path}[]")
            for inner in value[:1] if set(map(type, value)) == {str} else value:
                self._element.add(inner, number)

    @property
    def arrow_type(self) -> pa.DataType:
        if self._is_json:
            return pa.json_()
        if self._element:
            return pa.list_(self._element.arrow_type)
        if dict in self._types:
            return pa.struct({key: inner.arrow_type for key, inner in self._fields.items()})
        if self._becomes_text:
            return pa.string()
        return next((_SCALARS[kind] for kind in (float, *_SCALARS) if kind in self._types), pa.null())

    def notes(self) -> Iterator[str]:
        """A note for each path whose values become text."""
        if self._is_json:
            return
        if self._becomes_text:
            yield f"{self._clash()}, so all its values were read as text."
        for inner in self._inner:
            yield from inner.notes()

    @property
    def needs_converting(self) -> bool:
        return self._is_json or self._becomes_text or any(inner.needs_converting for inner in self._inner)

    def converted(self, value: Any) -> Any:
        """A value that was added, converted to `arrow_type`."""
        if self._is_json:
            return None if value is None else json.dumps(value, ensure_ascii=False)
        if isinstance(value, dict):
            return {key: self._fields[key].converted(inner) for key, inner in value.items()}
        if self._element and value:
            return [self._element.converted(inner) for inner in value]
        return json.dumps(value) if self._becomes_text and not isinstance(value, str | None) else value

    @property
    def _inner(self) -> list[InferredType]:
        return [*self._fields.values(), *filter(None, [self._element])]

    @property
    def _is_json(self) -> bool:
        is_nested = self._may_mix and bool(self._types & {list, dict})
        return is_nested and (self._is_verbatim or len(self._types) > 1)

    @property
    def _becomes_text(self) -> bool:
        return len(self._kinds) > 1 or _HUGE_INT in self._kinds

    def _add_kind(self, kind: Any, described: str, number: int) -> None:
        if kind in (list, dict) and not self._levels:
            raise HfpadError(
                f"{self._where} {number}, is nested too deeply at {cite(self._path)}. "
                f"Flatten it, or raise {option('max_depth')}."
            )
        self._types.add(kind)
        self._kinds.setdefault(described, number)
        if len(self._types) > 1 and self._types & {list, dict} and not self._may_mix:
            raise HfpadError(f"{self._clash()}. A column holds one kind of value: make them agree.")

    def _new_field(self, key: str, number: int) -> InferredType:
        if re.search("[\0\ud800-\udfff]", key):
            raise HfpadError(f"{self._where} {number}, has the key {cite(key)}, which cannot be stored. Rename it.")
        if len(self._fields) == _MAX_KEYS:
            raise HfpadError(
                f"{self._where} {number}, brings {cite(self._path) if self._path else 'the records'} to more than "
                f"{_MAX_KEYS:,} different keys, and each would be a column. Store such data as a list."
            )
        self._fields[key] = InferredType(self._where, self._levels - 1, f"{self._path}.{key}" if self._path else key)
        return self._fields[key]

    def _clash(self) -> str:
        *earlier, (kind, number) = self._kinds.items()
        contrast = f", where {self._where.split()[-1]} {earlier[0][1]} has {earlier[0][0]}" if earlier else ""
        return f"{self._where} {number}, has {kind} in {cite(self._path)}{contrast}"


def nested_array(values: list[Any], kind: pa.DataType) -> pa.Array:
    """`pa.array`, which cannot itself fill the JSON inside a list or a struct."""
    storage = _storage_type(kind)
    return pa.array(values, kind) if storage == kind else pa.array(values, storage).view(kind)


def _storage_type(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_list(kind):
        return pa.list_(kind.value_field.with_type(_storage_type(kind.value_type)))
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_storage_type(field.type)) for field in kind])
    return pa.string() if getattr(kind, "extension_name", None) == "arrow.json" else kind
