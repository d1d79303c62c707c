"""The reader for each file, and several files as one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import datasets
import pyarrow as pa

from hfpad.errors import HfpadError, show
from hfpad.files.column_names import find_column, name_key
from hfpad.files.delimited import read_delimited
from hfpad.files.files import NOTHING, Contents, File, suffix_of
from hfpad.files.parquet import read_parquet
from hfpad.files.plain_text import read_lines
from hfpad.files.records import read_json
from hfpad.files.workbooks import read_workbook

READERS = {
    **dict.fromkeys([".csv", ".tsv"], read_delimited),
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], read_json),
    **dict.fromkeys([".xlsx", ".xlsm"], read_workbook),
    ".parquet": read_parquet,
    ".txt": read_lines,
}
_SIGNATURES = {b"PAR1\x15": read_parquet, b"PK\x03\x04": read_workbook}
_OLD_EXCEL = b"\xd0\xcf\x11\xe0"


def read_files(files: Sequence[File]) -> Contents:
    """The rows of all the files, which must have the same columns, in any order, case and spacing."""
    parts = []
    for file in files:
        contents = _read(file)
        if contents.schema.names:
            parts.append((file, contents))
        else:
            file.notes.append(f"{file} is empty.")
    if not parts:
        return NOTHING
    first, schema = parts[0][0], _storable(parts[0][0], parts[0][1].schema)
    for file, contents in parts[1:]:
        schema = _joined(first, schema, file, _storable(file, contents.schema))
    return Contents(schema, (block for file, contents in parts for block in _cast(file, contents, schema)))


def _read(file: File) -> Contents:
    head, suffix, options = file.head(8), suffix_of(file.path), file.options
    if not head:
        return NOTHING
    if head.startswith(_OLD_EXCEL):
        raise HfpadError(f"{file} is an old or password-protected Office file. Save it as xlsx or CSV.")
    reader = READERS.get(suffix)
    if suffix != ".zip":
        reader = next((known for signature, known in _SIGNATURES.items() if head.startswith(signature)), reader)
    if reader in (None, read_lines) and (options.delimiter or options.header_line is not None):
        reader = read_delimited
    if reader is None:
        raise HfpadError(
            f"Cannot tell how to read {file}. The extensions are {', '.join(READERS)}, each also with .gz."
        )
    return reader(file)


def _storable(file: File, schema: pa.Schema) -> pa.Schema:
    """The schema as `datasets` has it. Given any other, it would cast the whole table in memory."""
    try:
        storable = datasets.Features.from_arrow_schema(schema).arrow_schema
    except (TypeError, ValueError) as error:
        raise HfpadError(f"{file} has a column of a type that a dataset cannot hold: {error}") from None
    if len(storable) < len(schema):
        raise HfpadError(f"{file} has two columns of one name: {show(schema.names)}. Rename one.")
    return storable


def _joined(first: File, schema: pa.Schema, file: File, other: pa.Schema) -> pa.Schema:
    """A schema that also holds another file's rows."""
    remedy = "Make the files agree, or pick those that do with a pattern such as '*.csv'."
    if sorted(map(name_key, schema.names)) != sorted(map(name_key, other.names)):
        raise HfpadError(f"{file} has the columns {show(other.names)}, and {first} has {show(schema.names)}. {remedy}")
    features, others = map(datasets.Features.from_arrow_schema, (schema, other))
    for name, ours in features.items():
        theirs = others[find_column(other.empty_table(), name)]
        if ours != theirs:
            features[name] = _widened(ours, theirs)
        if features[name] is None:
            raise HfpadError(f"Column {show(name)} is {theirs} in {file}, and {ours} in {first}. {remedy}")
    return features.arrow_schema


def _widened(*features: Any) -> Any:
    """The feature that holds the values of both, or None."""
    schemas = [datasets.Features(column=feature).arrow_schema.remove_metadata() for feature in features]
    if [datasets.Features.from_arrow_schema(schema)["column"] for schema in schemas] != list(features):
        return None  # They say more than their types do, as a ClassLabel does: an id would have two meanings.
    try:
        return datasets.Features.from_arrow_schema(pa.unify_schemas(schemas, promote_options="permissive"))["column"]
    except pa.ArrowException:
        return None


def _cast(file: File, contents: Contents, schema: pa.Schema) -> Iterator[pa.Table]:
    for block in contents.blocks:
        try:
            yield pa.table(
                [_as_type(block[find_column(block, each.name)], each.type) for each in schema], schema=schema
            )
        except pa.ArrowException as error:
            raise HfpadError(f"The values of {file} do not fit the types of the other files: {error}") from None


def _as_type(column: pa.ChunkedArray, kind: pa.DataType) -> pa.ChunkedArray:
    if column.type == kind:
        return column
    if pa.types.is_nested(kind):  # Arrow's cast fails on a list of objects in which one key is always null.
        return pa.chunked_array([column.to_pylist()], kind)
    return column.cast(kind)
