"""The reader for each format, and several files as one table."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.parquet as pq

from hfpad.errors import HfpadError, cite
from hfpad.files.column_names import name_key
from hfpad.files.conll import note_if_conll, read_conll
from hfpad.files.data_file import BLOCK_SIZE, EMPTY, FORMATS, Contents, File, in_blocks, option, suffix_of
from hfpad.files.delimited import read_delimited
from hfpad.files.json_records import read_json
from hfpad.files.json_types import nested_array
from hfpad.files.plain_text import Text

_OLD_EXCEL = b"\xd0\xcf\x11\xe0"
_MAX_PARQUET_ROWS = 2048  # Dictionary encoding hides how long the rows are.
_REMEDY = "Make the files agree, or pick those that do with a pattern such as '*.csv'."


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
        return EMPTY
    first, features = parts[0][0], _features(parts[0][0], parts[0][1].schema)
    for file, contents in parts[1:]:
        features = _merged(first, features, file, _features(file, contents.schema))
    schema = features.arrow_schema  # Given any other schema, `datasets` would cast the whole table in memory.
    return Contents(schema, (block for file, contents in parts for block in _cast(file, contents, schema)))


def _read_workbook(file: File) -> Contents:
    from hfpad.files.workbooks import read_workbook  # Importing openpyxl takes longer than reading most other files.

    return read_workbook(file)


def _read(file: File) -> Contents:
    with file.open() as stream:
        head = stream.read(8)
    if not head:
        return EMPTY
    if head.startswith(_OLD_EXCEL):
        raise HfpadError(f"{file} is an old or password-protected Office file. Save it as xlsx or CSV.")
    is_table = file.options.delimiter or file.options.header_line is not None
    match file.format:
        case _ if head.startswith(b"PK\x03\x04") and suffix_of(file.path) != ".zip":
            return _read_workbook(file)
        case name if name == "parquet" or head.startswith(b"PAR1\x15"):
            with _open_parquet(file) as parquet:
                return Contents(parquet.schema_arrow, _parquet_blocks(file))
        case "xlsx":
            return _read_workbook(file)
        case "json" | "jsonl":
            return read_json(file)
        case "conll":
            return read_conll(file)
        case name if name in ("csv", "tsv") or is_table:
            return read_delimited(file)
        case "text":
            return _read_lines(file)
    raise HfpadError(
        f"Cannot tell how to read {file}. The extensions are {', '.join(FORMATS)}, each also with .gz. "
        f'For another, pass {option("format")}, as in format="conll".'
    )


def _read_lines(file: File) -> Contents:
    """Plain text: a row for each line that is not blank."""
    text, schema = Text(file), pa.schema({"text": pa.string()})
    note_if_conll(file, text)
    tabs = [line.strip().count("\t") for _, line in islice(text.nonblank_lines(), 20)]
    if len(tabs) > 1 and min(tabs) == max(tabs) > 0 and not file.options.format:
        file.notes.append(
            f"{file} was read as one text a line, but its first lines all have tabs. "
            f"If it is a table, pass 'tab' as {option('delimiter')}."
        )
    texts = (line.removesuffix("\n") for _, line in text.nonblank_lines())
    return Contents(schema, (pa.table([block], schema=schema) for block in in_blocks(texts, len)))


@contextmanager
def _open_parquet(file: File) -> Iterator[pq.ParquetFile]:
    with file.open() as stream:
        try:
            yield pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)  # or a row group is read whole
        except pa.ArrowException as error:
            raise HfpadError(f"Cannot read {file} as Parquet: {cite(str(error))}.") from error


def _parquet_blocks(file: File) -> Iterator[pa.Table]:
    with _open_parquet(file) as parquet:
        for number in range(parquet.num_row_groups):
            group = parquet.metadata.row_group(number)
            rows = min(BLOCK_SIZE * group.num_rows // max(group.total_byte_size, 1) + 1, _MAX_PARQUET_ROWS)
            for batch in parquet.iter_batches(rows, row_groups=[number], use_threads=False):
                yield pa.Table.from_batches([batch])


def _features(file: File, schema: pa.Schema) -> datasets.Features:
    try:
        features = datasets.Features.from_arrow_schema(schema)
    except (TypeError, ValueError) as error:
        raise HfpadError(f"{file} has a column of a type that a dataset cannot hold: {error}") from None
    if len(features) < len(schema):
        raise HfpadError(f"{file} has two columns of one name: {cite(schema.names)}. Rename one.")
    return features


def _spellings(file: File, names: Sequence[str], wanted: Sequence[str]) -> list[str]:
    """Each wanted column's name among a file's own names, which may differ in case and spaces."""
    exact, by_key = set(names), {name_key(name): name for name in names}
    found = [name if name in exact else by_key[name_key(name)] for name in wanted]
    if set(found) != exact:
        raise HfpadError(f"{file} has columns that differ only in case or spaces: {cite(names)}. {_REMEDY}")
    return found


def _merged(first: File, features: datasets.Features, file: File, others: datasets.Features) -> datasets.Features:
    """Features that also hold another file's rows."""
    names, other_names = list(features), list(others)
    if sorted(map(name_key, names)) != sorted(map(name_key, other_names)):
        raise HfpadError(f"{file} has the columns {cite(other_names)}, and {first} has {cite(names)}. {_REMEDY}")
    merged = {}
    for name, other_name in zip(names, _spellings(file, other_names, names), strict=True):
        ours, theirs = features[name], others[other_name]
        merged[name] = ours if ours == theirs else _widened(ours, theirs)
        if merged[name] is None:
            raise HfpadError(f"Column {cite(name)} is {theirs} in {file}, and {ours} in {first}. {_REMEDY}")
    return datasets.Features(merged)


def _widened(*features: Any) -> Any:
    """The feature that holds the values of both, or None."""
    schemas = [datasets.Features(column=feature).arrow_schema.remove_metadata() for feature in features]
    if [datasets.Features.from_arrow_schema(schema)["column"] for schema in schemas] != list(features):
        return None  # One is more than an Arrow type, such as a ClassLabel, so an id would have two meanings.
    try:
        return datasets.Features.from_arrow_schema(pa.unify_schemas(schemas, promote_options="permissive"))["column"]
    except pa.ArrowException:
        return None


def _cast(file: File, contents: Contents, schema: pa.Schema) -> Iterator[pa.Table]:
    names = _spellings(file, contents.schema.names, schema.names)
    for block in contents.blocks:
        try:
            yield pa.table(list(map(_as_type, block.select(names).columns, schema.types)), schema=schema)
        except pa.ArrowException as error:
            raise HfpadError(f"The values of {file} do not fit the types of the other files: {error}") from None


def _as_type(column: pa.ChunkedArray, kind: pa.DataType) -> pa.ChunkedArray:
    if column.type == kind:
        return column
    if pa.types.is_nested(kind):  # Arrow's cast fails on a list of objects in which one key is always null.
        return pa.chunked_array([nested_array(column.to_pylist(), kind)])
    return column.cast(kind)
