"""Files as a memory-mapped dataset in the `datasets` cache."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import datasets

from hfpad import __version__
from hfpad.errors import HfpadError
from hfpad.files.data_file import BLOCK_SIZE, File
from hfpad.files.readers import read_files
from hfpad.storage import cached_rows, write_atomically, write_rows

_NOTES = "notes.json"


def read_cached(files: Sequence[File]) -> tuple[datasets.Dataset, list[str]]:
    """The files' rows and their readers' notes. The key is also the fingerprint, so `map` hits its cache too."""
    key = _key(files)
    table, folder = cached_rows(key, partial(_write, files, key))
    try:
        notes = json.loads((folder / _NOTES).read_bytes())
    except (OSError, ValueError):  # The rows are whole, so only the notes are made again.
        for _ in read_files(files).blocks:
            pass
        notes = _notes(files)
        with contextlib.suppress(OSError):
            write_atomically(folder / _NOTES, json.dumps(notes))
    return datasets.Dataset(table, fingerprint=key), notes


def _notes(files: Sequence[File]) -> list[str]:
    return [note for file in files for note in file.notes]


def _key(files: Sequence[File]) -> str:
    """A digest of the content, because a file can change and keep both its size and its time."""
    digest = hashlib.sha256(__version__.encode())
    for file in files:
        with file.open(unpack=False) as stream:
            digest.update(f"{file.path!r} {file.options} {os.fstat(stream.fileno()).st_size}".encode())
            while chunk := stream.read(BLOCK_SIZE):
                digest.update(chunk)
    return digest.hexdigest()[:32]


def _write(files: Sequence[File], key: str, folder: Path) -> None:
    contents = read_files(files)
    write_rows(folder, contents.schema, contents.blocks)
    (folder / _NOTES).write_text(json.dumps(_notes(files)))
    if _key(files) != key:
        which = files[0] if len(files) == 1 else f"One of the files from {files[0]} on"
        raise HfpadError(f"{which} changed while it was read. Try again when it is complete.")
