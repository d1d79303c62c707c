"""JSON and JSON Lines, told apart by content.

Records are walked twice, for their types and then for their values, so a key may first appear on the last line.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any, NamedTuple

import pyarrow as pa

from hfpad.errors import HfpadError, show
from hfpad.files.files import BLOCK_SIZE, NOTHING, Contents, File, in_blocks, suffix_of
from hfpad.files.parsing import parse_json
from hfpad.files.plain_text import Text
from hfpad.files.shapes import Shape
from hfpad.files.squad import is_squad, squad_dataset


class _Record(NamedTuple):
    number: int
    value: Any
    size: int


def read_json(file: File) -> Contents:
    text, is_named_lines = Text(file), suffix_of(file.path) != ".json"
    # A whole document is often on one line, to which the limit of a record does not apply.
    lines = text.lines() if is_named_lines else text.pieces(max(file.options.max_record_chars, BLOCK_SIZE))
    head = list(islice(filter(None, map(str.strip, lines)), 2))
    if not head:
        return NOTHING
    if len(head) > 1 and _begins_json_lines(head[0], is_named_lines):
        return _contents(
            file, "line", lambda: (_Record(n, parse_json(file, line, n), len(line)) for n, line in text.filled())
        )
    document = parse_json(file, text.whole())
    if is_squad(document):
        table = squad_dataset(document, str(file)).data.table
        return Contents(table.schema, [table])
    values = [document] if is_named_lines and not isinstance(document, list) else _records_in(file, document)
    records = [_Record(n, value, _size(value)) for n, value in enumerate(values, 1)]
    return _contents(file, "record", lambda: records)


def _begins_json_lines(line: str, is_named_lines: bool) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return is_named_lines and line != "{" and not line.startswith("[")
    return True


def _size(value: Any) -> int:
    """The characters that a record would take as a line of its own."""
    return len(json.dumps(value, ensure_ascii=False, separators=(",", ":"))) + 1


def _records_in(file: File, document: Any) -> list[Any]:
    """The rows of a whole document: a list, columns of one length, a list in a wrapper, or a single record."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    if {"columns", "data"} <= document.keys() <= {"columns", "index", "data"}:
        raise HfpadError(f"{file} keeps its column names apart from its rows. Save it with orient='records'.")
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
    shape = Shape(where, file.options.max_depth)
    for record in records():
        if record.size > file.options.max_record_chars + 1:  # with its line end
            raise file.options.too_long(f"{where} {record.number},")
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

    return Contents(schema, map(table, in_blocks(records(), lambda record: record.size)))


def _row(record: _Record, where: str) -> dict[str, Any]:
    if isinstance(record.value, str):
        return {"text": record.value}
    if not isinstance(record.value, dict):
        raise HfpadError(f'{where} {record.number}, is {show(record.value)}. Make it an object: {{"text": "..."}}.')
    return record.value
