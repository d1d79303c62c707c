"""Files as a memory-mapped dataset in the `datasets` cache."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

import datasets
import pyarrow as pa
from datasets.table import MemoryMappedTable
from filelock import FileLock

from hfpad import __version__
from hfpad.errors import HfpadError
from hfpad.reading.files import BLOCK_SIZE, File
from hfpad.reading.readers import read_files


def cached(files: Sequence[File]) -> tuple[datasets.Dataset, list[str]]:
    """The files' rows and their readers' notes. The key is also the fingerprint, so `map` hits its cache too."""
    key = _key(files)
    folder = Path(datasets.config.HF_DATASETS_CACHE).absolute() / "hfpad" / key
    try:
        if not folder.is_dir():
            folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(folder.with_suffix(".lock")):
                if not folder.is_dir():  # or another process held the lock, and did the work
                    _write(files, folder)
    except OSError as error:
        raise HfpadError(f"Cannot write to {folder.parent}: {error}. Set HF_DATASETS_CACHE.") from error
    try:
        table = MemoryMappedTable.from_file(str(folder / "rows.arrow"))
        notes = json.loads((folder / "notes.json").read_bytes())
    except (OSError, ValueError) as error:
        raise HfpadError(f"The cached copy of {files[0]} is damaged. Delete {folder}.") from error
    return datasets.Dataset(table, fingerprint=key), notes


def _key(files: Sequence[File]) -> str:
    """A digest of the content, because a file can change and keep both its size and its time."""
    digest = hashlib.sha256(__version__.encode())
    for file in files:
        with file.open(unpack=False) as stream:
            digest.update(f"{file.path!r} {file.options} {os.fstat(stream.fileno()).st_size}".encode())
            while chunk := stream.read(BLOCK_SIZE):
                digest.update(chunk)
    return digest.hexdigest()[:32]


def _write(files: Sequence[File], folder: Path) -> None:
    """Make the folder appear whole, or not at all. The draft of a process that was killed is written over."""
    draft = folder.with_suffix(".incomplete")
    draft.mkdir(exist_ok=True)
    try:
        contents = read_files(files)
        with pa.OSFile(str(draft / "rows.arrow"), "wb") as sink, pa.ipc.new_stream(sink, contents.schema) as writer:
            for block in contents.blocks:
                writer.write_table(block)
        (draft / "notes.json").write_text(json.dumps([note for file in files for note in file.notes]))
        if _key(files) != folder.name:
            which = files[0] if len(files) == 1 else f"One of the files from {files[0]} on"
            raise HfpadError(f"{which} changed while it was read. Try again when it is complete.")
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
