"""Folders that appear whole or not at all, and hfpad's part of the `datasets` cache."""

from __future__ import annotations

import contextlib
import glob
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import datasets
import pyarrow as pa
from datasets.table import MemoryMappedTable
from filelock import FileLock

from hfpad.errors import HfpadError

_DRAFT = ".incomplete"
_ROWS = "rows.arrow"


@contextlib.contextmanager
def drafted(folder: Path, *, overwrite: bool = False) -> Iterator[Path]:
    """A draft to write in, which becomes `folder` if the block ends well.

    A kill leaves a hidden draft beside the folder, which the next try deletes. Without `overwrite`, a folder that has
    anything in it by then is an `OSError`.
    """
    folder.parent.mkdir(parents=True, exist_ok=True)
    for lock in folder.parent.glob(f".{glob.escape(folder.name)}.*{_DRAFT}/lock"):
        with contextlib.suppress(OSError), FileLock(lock, timeout=0):  # A live process holds its own.
            shutil.rmtree(lock.parent)
    with tempfile.TemporaryDirectory(_DRAFT, f".{folder.name}.", folder.parent) as scratch, FileLock(f"{scratch}/lock"):
        draft, replaced = Path(scratch, "new"), Path(scratch, "old")
        draft.mkdir()
        yield draft
        for path in filter(Path.is_file, draft.rglob("*")):
            with path.open("r+b") as file:
                os.fsync(file.fileno())  # A full disk may not show before this.
        try:
            if overwrite and folder.exists():
                folder.rename(replaced)
            draft.rename(folder)
        finally:
            if replaced.exists() and not folder.exists():
                replaced.rename(folder)


def cached_rows(key: str, write: Callable[[Path], None]) -> tuple[MemoryMappedTable, Path]:
    """The rows that `write` puts in a folder with `write_rows`, and that folder. It runs once for each key."""
    folder = Path(datasets.config.HF_DATASETS_CACHE).absolute() / "hfpad" / key
    try:
        if not folder.is_dir():
            folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(folder.with_suffix(".lock")):
                if not folder.is_dir():  # or another process held the lock, and did the work
                    with drafted(folder) as draft:
                        write(draft)
    except OSError as error:
        raise HfpadError(f"Cannot write to {folder.parent}: {error}. Set HF_DATASETS_CACHE.") from error
    try:
        return MemoryMappedTable.from_file(str(folder / _ROWS)), folder
    except (OSError, ValueError) as error:
        raise HfpadError(f"A cached copy of these rows is damaged. Delete {folder}.") from error


def write_rows(folder: Path, schema: pa.Schema, blocks: Iterable[pa.Table]) -> None:
    with pa.OSFile(str(folder / _ROWS), "wb") as sink, pa.ipc.new_stream(sink, schema) as writer:
        for block in blocks:
            writer.write_table(block)
