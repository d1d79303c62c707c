"""JSON and JSON Lines, told apart by content.

Records are read twice, for their types and then for their values, so a key may first appear on the last line.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any, NamedTuple

import pyarrow as pa

from hfpad.errors import HfpadError, cite
from hfpad.files.annotations import as_record, is_annotated_text, spacy_examples
from hfpad.files.data_file import BLOCK_SIZE, EMPTY, Contents, File, in_blocks
from hfpad.files.json_parser import parse_json
from hfpad.files.json_types import InferredType, nested_array
from hfpad.files.plain_text import Text
from hfpad.files.squad import is_squad, squad_contents

_TOKEN_KEYS = {"tokens": str, "words": str, "input_ids": int}  # Such a list is one sentence, and not a column.


class _Record(NamedTuple):
    number: int
    value: Any
    size: int


def read_json(file: File) -> Contents:
    text, is_jsonl = Text(file, is_json=True), file.format == "jsonl"
    # A whole document is often on one line, to which the limit of a record does not apply.
    lines = text.lines() if is_jsonl else text.pieces(max(file.options.max_record_chars, BLOCK_SIZE))
    head = list(islice(filter(None, map(str.strip, lines)), 2))
    if not head:
        return EMPTY
    if len(head) > 1 and _begins_json_lines(head[0], is_jsonl):
        return _contents(file, "line", lambda: _line_records(file, text))
    document = parse_json(file, text.whole())
    if is_squad(document):
        return squad_contents(document, file)
    is_one = (is_jsonl and not isinstance(document, list)) or is_annotated_text(document)
    return record_contents(file, [document] if is_one else spacy_examples(document) or _records_in(file, document))


def record_contents(file: File, values: list[Any]) -> Contents:
    """Records that have been parsed."""
    records = [_Record(n, value, _size(value)) for n, value in enumerate(values, 1)]
    return _contents(file, "record", lambda: records)


def _line_records(file: File, text: Text) -> Iterable[_Record]:
    return (_Record(number, parse_json(file, line, number), len(line)) for number, line in text.nonblank_lines())


def _begins_json_lines(line: str, is_jsonl: bool) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return is_jsonl and line != "{" and not line.startswith("[")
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
        raise HfpadError(f"{file} holds several lists of records, {cite(wrapped)}. Save each as a file of its own.")
    if wrapped and wrapped != ["messages"]:
        if others := [key for key in document if key not in wrapped]:
            file.notes.append(f"Of {file}, the records in {cite(wrapped[0])} were read, and not {cite(others)}.")
        return document[wrapped[0]]
    if parts and all(isinstance(part, dict) and list(part) == list(parts[0]) for part in parts):
        if not all(key.isdigit() for key in parts[0]):
            file.notes.append(f"{file} was read as one row a key, without the keys: {cite(list(document))}.")
            return parts
        parts = [list(part.values()) for part in parts]  # pandas' columns, each from row number to value
    is_record = wrapped or any(_is_list_of(document.get(key), kind) for key, kind in _TOKEN_KEYS.items())
    if parts and not is_record and all(isinstance(part, list) and len(part) == len(parts[0]) for part in parts):
        if all(not isinstance(value, list) and len(str(value).split()) < 2 for part in parts for value in part):
            file.notes.append(f"{file} was read as columns. If it is one record, put it in a list: [{{...}}].")
        return [dict(zip(document, row, strict=True)) for row in zip(*parts, strict=True)]
    file.notes.append(f"{file} holds one object and no list of records, and was read as a single row.")
    return [document]


def _is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list) and set(map(type, value)) == {kind}


def _contents(file: File, unit: str, records: Callable[[], Iterable[_Record]]) -> Contents:
    where = f"{file}, {unit}"
    inferred = InferredType(where, file.options.max_depth)
    for record in records():
        if record.size > file.options.max_record_chars + 1:  # with its line end
            raise file.options.too_long(f"{where} {record.number},")
        inferred.add(_row(record, where), record.number)
    if pa.types.is_null(inferred.arrow_type):
        return EMPTY
    schema, needs_converting = pa.schema(list(inferred.arrow_type)), inferred.needs_converting
    file.notes.extend(inferred.notes())

    def table(block: list[_Record]) -> pa.Table:
        rows = [_row(record, where) for record in block]
        rows = [inferred.converted(row) for row in rows] if needs_converting else rows
        try:
            columns = [nested_array([row.get(field.name) for row in rows], field.type) for field in schema]
            return pa.table(columns, schema=schema)
        except (UnicodeError, pa.ArrowException) as error:
            if len(block) > 1:  # Convert them one at a time, to find the record at fault.
                return pa.concat_tables(table([record]) for record in block)
            cause = "half of a character, as a lone surrogate" if isinstance(error, UnicodeError) else error
            raise HfpadError(f"{where} {block[0].number}, holds what cannot be stored: {cause}. Mend it.") from None

    return Contents(schema, map(table, in_blocks(records(), lambda record: record.size)))


def _row(record: _Record, where: str) -> dict[str, Any]:
    if isinstance(record.value, str):
        return {"text": record.value}
    if (row := as_record(record.value)) is None:
        raise HfpadError(f'{where} {record.number}, is {cite(record.value)}. Make it an object: {{"text": "..."}}.')
    return row
