"""Files and folders that appear whole or not at all, and hfpad's part of the `datasets` cache."""

from __future__ import annotations

import contextlib
import glob
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from hfpad.errors import HfpadError

if TYPE_CHECKING:  # They load on first use, since saving a policy needs neither.
    import pyarrow as pa
    from datasets.table import MemoryMappedTable

_DRAFT = ".incomplete"
_ROWS = "rows.arrow"
_END_MARK_BYTES = 8  # of an Arrow stream


def write_atomically(path: str | Path, text: str) -> None:
    """Write a UTF-8 file so that a kill or a full disk leaves the old file or the new one. Makes its folder."""
    path = Path(path).resolve()  # A link stays a link.
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}{_DRAFT}")
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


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


def cache_folder() -> Path:
    """hfpad's folder in the `datasets` cache."""
    import datasets

    return Path(datasets.config.HF_DATASETS_CACHE).absolute() / "hfpad"


def is_whole(path: Path) -> bool:
    """Whether an Arrow stream file can be read to its end mark. Arrow itself takes one that is cut between blocks."""
    import pyarrow as pa

    try:
        with pa.memory_map(str(path)) as file:
            blocks, end = pa.ipc.open_stream(file), file.tell()
            for block in blocks:
                block.validate()
                end = file.tell()
            return bool(file.size() - end == _END_MARK_BYTES)
    except (OSError, pa.ArrowException):
        return False


def cached_rows(key: str, write: Callable[[Path], None]) -> tuple[MemoryMappedTable, Path]:
    """The rows that `write` puts in a folder with `write_rows`, and that folder.

    It runs once for each key, and again if the rows are found damaged.
    """
    from datasets.table import MemoryMappedTable

    folder = cache_folder() / key
    try:
        if not is_whole(folder / _ROWS):
            folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(folder.with_suffix(".lock")):
                if not is_whole(folder / _ROWS):  # or another process held the lock, and did the work
                    with drafted(folder, overwrite=True) as draft:
                        write(draft)
    except OSError as error:
        raise HfpadError(f"Cannot write to {folder.parent}: {error}. Set HF_DATASETS_CACHE.") from error
    return MemoryMappedTable.from_file(str(folder / _ROWS)), folder


def write_rows(folder: Path, schema: pa.Schema, blocks: Iterable[pa.Table]) -> None:
    import pyarrow as pa

    with pa.OSFile(str(folder / _ROWS), "wb") as sink, pa.ipc.new_stream(sink, schema) as writer:
        for block in blocks:
            writer.write_table(block)
