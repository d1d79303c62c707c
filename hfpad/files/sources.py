"""A file, a folder, a glob or a hub name, as a dataset."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa

from hfpad.errors import HfpadError, cite, count, warn
from hfpad.files.cache import read_cached
from hfpad.files.data_file import FORMATS, MAX_DEPTH, MAX_RECORD_CHARS, File, Options, option, suffix_of
from hfpad.files.folders import choose_split, data_files
from hfpad.files.json_records import record_contents

_HUB_NAME = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(:(?P<config>[^\\]+))?", re.ASCII)
_MAX_NOTES = 10


def read_dataset(
    source: str | Path | list[Any],
    *,
    format: str | None = None,
    split: str | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    header_line: int | None = None,
    sheet: str | None = None,
    max_record_chars: int = MAX_RECORD_CHARS,
    max_depth: int = MAX_DEPTH,
) -> datasets.Dataset:
    """Data as people save it. Text stays text, and one warning tells of every guess that could be wrong.

        read_dataset("reviews.csv")
        read_dataset("shards/*.jsonl.gz")
        read_dataset("eng.train", format="conll")
        read_dataset("nyu-mll/glue:sst2", split="validation")

    Args:
        source: A CSV, TSV, JSON, JSON Lines, SQuAD, Parquet, xlsx, CoNLL or text file, which may be gzip; a folder or
            a glob of them; a folder made by `save_to_disk`; or a hub dataset, as `owner/name` or `owner/name:config`.
            Or a list of records, such as spaCy's training tuples, which is read as a JSON file of them would be.
        format: `"csv"`, `"tsv"`, `"json"`, `"jsonl"`, `"parquet"`, `"xlsx"`, `"conll"` or `"text"`. By default, what
            the extension says.
        split: Of a hub dataset or a folder. By default `train`, or the only one.
        encoding: Of text that has no byte-order mark.
        delimiter: One character, or `"tab"`. With it, a `.txt` file is a table.
        header_line: The number of a table's header line, from 1; or 0 if it has none.
        sheet: The name of a workbook's sheet.
        max_record_chars: The longest line, CSV row or JSON record that is accepted.
        max_depth: How many lists and objects may be nested in a JSON record, itself included.
    """
    if isinstance(source, list) and source and all(isinstance(each, dict | tuple | list) for each in source):
        return _from_records(source, Options(max_record_chars=max_record_chars, max_depth=max_depth))
    if not isinstance(source, str | os.PathLike) or not str(source).strip():
        raise HfpadError(f"The source must be a file, a folder, a glob or a hub dataset's name, not {cite(source)}.")
    delimiter = "\t" if delimiter in ("tab", "\\t") else delimiter
    options = Options(format, encoding, delimiter, header_line, sheet, max_record_chars, max_depth)
    path = Path(os.path.expanduser(source))

    if os.path.isfile(path):
        choose_split(str(path), ["train"], split)
        return _read(path, [path], options, [])
    if os.path.isfile(path / "dataset_dict.json") or (
        os.path.isfile(path / "state.json") and any(path.glob("*.arrow"))
    ):
        return _load_saved(path, split)
    if os.path.isfile(path / "dataset_infos.json") and any(path.glob("*.parquet")):  # as Ray writes
        return _one_split(str(path), datasets.load_dataset(str(path)), split)
    if os.path.isdir(path) or re.search(r"[*?]|\[.+\]", str(path)):
        paths, notes = data_files(path, split, format)
        return _read(path, paths, options, notes)
    if isinstance(source, str) and (hub := _HUB_NAME.fullmatch(source)) and not _looks_like_path(Path(hub["name"])):
        return _load_from_hub(hub["name"], hub["config"], split)
    if os.path.exists(path):
        raise HfpadError(f"{path} is a pipe or a device, which can be read only once. Save it as a file.")
    hint = "" if path.suffix else " A hub dataset is named as owner/name."
    raise HfpadError(f"There is no file or folder {path}.{hint}")


def _looks_like_path(path: Path) -> bool:
    return os.path.isdir(path.parent) or suffix_of(path) in {*FORMATS, ".zip", ".xls", ".arrow"}


def _read(source: Path, paths: list[Path], options: Options, notes: list[str]) -> datasets.Dataset:
    dataset, guesses = read_cached([File(path, options) for path in paths])
    notes = [*notes, *guesses]
    if len(notes) > _MAX_NOTES:
        notes[_MAX_NOTES:] = [f"To see {count(len(notes) - _MAX_NOTES, 'more note')}, read fewer files at once."]
    if not len(dataset):
        header = f", only the header {cite(dataset.column_names)}" if dataset.column_names else ""
        raise HfpadError(" ".join([f"{source} has no rows{header}.", *notes]))
    if notes:
        warn(" ".join(notes))
    return dataset


def _from_records(records: list[Any], options: Options) -> datasets.Dataset:
    file = File(Path("The list"), options)
    try:
        contents = record_contents(file, json.loads(json.dumps(records, default=lambda value: value.tolist())))
    except (AttributeError, TypeError, RecursionError) as error:
        raise HfpadError(f"The records must hold only what JSON can: {error}.") from None
    if not contents.schema.names:
        raise HfpadError("The records have no keys.")
    dataset = datasets.Dataset(pa.concat_tables(contents.blocks))
    if file.notes:
        warn(" ".join(file.notes))
    return dataset


def _load_saved(folder: Path, split: str | None) -> datasets.Dataset:
    try:
        saved = datasets.load_from_disk(str(folder))
    except (OSError, KeyError, ValueError) as error:
        raise HfpadError(f"Cannot load the dataset saved in {folder}: {error}") from error
    return _one_split(str(folder), saved, split)


def _load_from_hub(name: str, config: str | None, split: str | None) -> datasets.Dataset:
    try:
        loaded = datasets.load_dataset(name, config, split=split)
    except Exception as error:  # The hub's client, its HTTP library and each builder have errors of their own.
        raise HfpadError(
            f"{cite(name)} is no file or folder, and it failed to load as a hub dataset: {error} "
            f"(A config is given as name:config, and a split with {option('split')}.)"
        ) from error
    return _one_split(name, loaded, None)


def _one_split(source: str, loaded: Any, split: str | None) -> datasets.Dataset:
    splits = loaded if isinstance(loaded, Mapping) else {"train": loaded}
    return splits[choose_split(source, list(splits), split)]
