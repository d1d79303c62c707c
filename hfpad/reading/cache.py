"""Files as a memory-mapped dataset in the `datasets` cache."""

from __future__ import annotations

import hashlib
import json
import tempfile
from collections.abc import Sequence
from dataclasses import astuple
from pathlib import Path

import datasets
import pyarrow as pa
from datasets.table import MemoryMappedTable

from hfpad.errors import HfpadError
from hfpad.reading.files import File
from hfpad.reading.readers import read_files

READER_VERSION = 1  # Raise it when the rows or the notes for a file change.


def cached(files: Sequence[File]) -> tuple[datasets.Dataset, list[str]]:
    """The files' rows and their readers' notes. The key is also the fingerprint, so `map` hits its cache too."""
    key = _key(files)
    folder = Path(datasets.config.HF_DATASETS_CACHE) / "hfpad" / key
    if not folder.is_dir():
        try:
            _write(files, folder)
        except OSError as error:
            if not folder.is_dir():  # If it is, another process was faster.
                raise HfpadError(f"Cannot write to {folder.parent}: {error}. Set HF_DATASETS_CACHE.") from error
    try:
        table = MemoryMappedTable.from_file(str(folder / "rows.arrow"))
        notes = json.loads((folder / "notes.json").read_bytes())
    except (OSError, ValueError) as error:
        raise HfpadError(f"The cached copy of {files[0]} is damaged. Delete {folder}.") from error
    return datasets.Dataset(table, fingerprint=key), notes


def _key(files: Sequence[File]) -> str:
    facts: list[object] = [READER_VERSION]
    for file in files:
        status = file.path.stat()
        facts += [file.path.name, str(file.path.resolve()), status.st_size, status.st_mtime_ns, astuple(file.options)]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]


def _write(files: Sequence[File], folder: Path) -> None:
    """Make the folder appear whole, or not at all."""
    contents = read_files(files)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".incomplete", dir=folder.parent) as scratch:
        draft = Path(scratch) / folder.name
        draft.mkdir()
        with pa.OSFile(str(draft / "rows.arrow"), "wb") as sink, pa.ipc.new_stream(sink, contents.schema) as writer:
            for block in contents.blocks:
                writer.write_table(block)
        (draft / "notes.json").write_text(json.dumps([note for file in files for note in file.notes]))
        draft.rename(folder)
