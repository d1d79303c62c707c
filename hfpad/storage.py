"""Folders that appear whole or not at all."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def drafted(folder: Path, *, overwrite: bool = False) -> Iterator[Path]:
    """A draft to write in, which becomes `folder` if the block ends well.

    A kill leaves only a hidden `.NAME.*.incomplete` beside the folder. Without `overwrite`, a folder that has anything
    in it by then is an `OSError`.
    """
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".incomplete", f".{folder.name}.", folder.parent) as scratch:
        draft, replaced = Path(scratch, "new"), Path(scratch, "old")
        draft.mkdir()
        yield draft
        for path in filter(Path.is_file, draft.rglob("*")):
            with path.open("r+b") as file:
                os.fsync(file.fileno())  # A full disk may not show before this.
        if overwrite and folder.exists():
            folder.rename(replaced)
        try:
            draft.rename(folder)
        except BaseException:
            if replaced.exists():
                replaced.rename(folder)
            raise
