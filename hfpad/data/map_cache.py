"""Where `prepare` has `datasets.map` keep its result."""

from __future__ import annotations

import tempfile
from pathlib import Path

import datasets
from datasets.fingerprint import generate_random_fingerprint, get_temporary_cache_files_directory

from hfpad.errors import HfpadError
from hfpad.storage import cache_folder, is_whole


def cache_file(source: datasets.Dataset, key: str) -> str:
    """The `cache_file_name` for a map over `source`. What is there and damaged is deleted, so that it is made again.

    The result for a source in memory goes to the folder that `datasets` deletes when the process ends.
    """
    if not source.cache_files or not datasets.is_caching_enabled():
        return str(Path(get_temporary_cache_files_directory(), f"cache-{generate_random_fingerprint()}.arrow"))
    name, folders = f"cache-{key}.arrow", _folders(source)
    folder = next(filter(_can_write, folders), None)
    if folder is None:
        raise HfpadError(f"Cannot write to {' or '.join(map(str, folders))}. Set HF_DATASETS_CACHE.")
    for shard in folder.glob(f"cache-{key}*.arrow"):
        if not is_whole(shard):
            shard.unlink(missing_ok=True)
    return str(folder / name)


def cached_shards(source: datasets.Dataset, key: str) -> list[Path]:
    """The files of a cached result: one for each process that finished."""
    return [shard for folder in _folders(source) for shard in folder.glob(f"cache-{key}*.arrow")]


def _folders(source: datasets.Dataset) -> list[Path]:
    """Beside the source, as `datasets` would choose; or else in hfpad's cache."""
    return [*(Path(file["filename"]).parent for file in source.cache_files[:1]), cache_folder() / "prepared"]


def _can_write(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()  # Permission bits do not show a read-only mount.
    except OSError:
        return False
    return True
