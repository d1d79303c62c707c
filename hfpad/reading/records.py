"""JSON and JSON Lines, told apart by content.

Records are walked twice, for their types and then for their values, so a key may first appear on the last line.
Python's `json` does the parsing, because Arrow's reader turns text that looks like a date into a timestamp.
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import pyarrow as pa

from hfpad.errors import HfpadError, show
from hfpad.reading.files import NOTHING, Contents, File, in_blocks, suffix_of
from hfpad.reading.shapes import Shape
from hfpad.reading.squad import is_squad, squad_dataset
from hfpad.reading.texts import Lines


class _Record(NamedTuple):
    number: int
    value: Any
    size: int


def read_json(file: File) -> Contents:
    lines = Lines(file)
    head = [line for _, line in islice(lines.filled(), 2)]
    if not head:
        return NOTHING
    is_named_lines = suffix_of(file.path) != ".json"
    if len(head) > 1 and _begins_json_lines(head[0].strip(), is_named_lines):
        return _contents(
            file, "line", lambda: (_Record(n, _parse(file, line, n), len(line)) for n, line in lines.filled())
        )
    text = "".join(lines)
    document = _parse(file, text, 1)
    if is_squad(document):
        table = squad_dataset(document, str(file)).data.table
        return Contents(table.schema, [table])
    values = [document] if is_named_lines and not isinstance(document, list) else _records_in(file, document)
    size = len(text) // max(len(values), 1)
    return _contents(file, "record", lambda: (_Record(n, value, size) for n, value in enumerate(values, 1)))


def _begins_json_lines(line: str, is_named_lines: bool) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return is_named_lines and line != "{" and not line.startswith("[")
    return True


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content = dict(pairs)
    if len(content) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"an object has the key {show(key)} twice")
    return content


# pandas writes a missing value as NaN, in a column of text too.
_DECODER = json.JSONDecoder(
    object_pairs_hook=_unique_keys, parse_constant=lambda word: None if word == "NaN" else float(word)
)


def _parse(file: File, text: str, line: int) -> Any:
    try:
        return _DECODER.decode(text.rstrip())
    except json.JSONDecodeError as error:
        raise HfpadError(
            f"{file}, line {line + error.lineno - 1}, is not JSON: {error.msg.removesuffix(' at')} at character "
            f"{error.colno}, near {show(text[max(error.pos - 20, 0) : error.pos + 20].strip())}. Mend that line."
        ) from None
    except (ValueError, RecursionError) as error:
        raise HfpadError(f"{file}, in the JSON that starts on line {line}, cannot be read: {error}.") from None


def _records_in(file: File, document: Any) -> list[Any]:
    """The rows of a whole document: a list, columns of one length, a list in a wrapper, or a single record."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    parts = list(document.values())
    wrapped = [key for key, part in document.items() if isinstance(part, list) and part and isinstance(part[0], dict)]
    if len(wrapped) > 1:
        raise HfpadError(f"{file} holds several lists of records, {show(wrapped)}. Save each as a file of its own.")
    if wrapped and wrapped != ["messages"]:
        if others := [key for key in document if key not in wrapped]:
            file.notes.append(f"Of {file}, the records in {show(wrapped[0])} were read, and not {show(others)}.")
        return document[wrapped[0]]
    if parts and all(isinstance(part, dict) and list(part) == list(parts[0]) for part in parts):
        if not all(key.isdigit() for key in parts[0]):
            file.notes.append(f"{file} was read as one row a key, without the keys: {show(list(document))}.")
            return parts
        parts = [list(part.values()) for part in parts]  # pandas' columns, each from row number to value
    if parts and not wrapped and all(isinstance(part, list) and len(part) == len(parts[0]) for part in parts):
        return [dict(zip(document, row, strict=True)) for row in zip(*parts, strict=True)]
    file.notes.append(f"{file} holds one object and no list of records, and was read as a single row.")
    return [document]


def _contents(file: File, unit: str, records: Callable[[], Iterable[_Record]]) -> Contents:
    where = f"{file}, {unit}"
    shape = Shape(where)
    for record in records():
        shape.add(_row(record, where), record.number)
    if pa.types.is_null(shape.arrow_type):
        return NOTHING
    schema, notes = pa.schema(list(shape.arrow_type)), list(shape.notes())
    file.notes.extend(notes)

    def table(block: list[_Record]) -> pa.Table:
        rows = [_row(record, where) for record in block]
        try:
            return pa.Table.from_pylist([shape.conformed(row) for row in rows] if notes else rows, schema)
        except (UnicodeError, pa.ArrowException) as error:
            if len(block) > 1:  # One at a time, they show which is at fault.
                return pa.concat_tables(table([record]) for record in block)
            cause = "half of a character, as a lone surrogate" if isinstance(error, UnicodeError) else error
            raise HfpadError(f"{where} {block[0].number}, holds what cannot be stored: {cause}. Mend it.") from None

    def blocks() -> Iterator[pa.Table]:
        yield from map(table, in_blocks(records(), lambda record: record.size))

    return Contents(schema, blocks())


def _row(record: _Record, where: str) -> dict[str, Any]:
    if isinstance(record.value, str):
        return {"text": record.value}
    if not isinstance(record.value, dict):
        raise HfpadError(f'{where} {record.number}, is {show(record.value)}. Make it an object: {{"text": "..."}}.')
    return record.value
