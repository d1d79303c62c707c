"""Finds the folder that a model was loaded from, on disk or on the hub, and fetches files from it.

transformers remembers a model's name, but neither its `subfolder` nor its `revision`. Whatever it loaded is on disk,
though: under that name, or in the hub's cache. Of the folders there, the one with the model's weights is taken.
"""

from __future__ import annotations

import contextlib
import json
import os
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors
import torch
import transformers
from transformers import PreTrainedModel

from hfpad.errors import HfpadError, cite

_DEPTHS = ("", "*/", "*/*/")
_MATRICES_COMPARED = 8
_UNKNOWN_DISTANCE = 1e-30  # Weights that cannot be compared lose only to equal ones.


class UnreachableError(HfpadError):
    """A file may exist but could not be fetched, as when the hub is out of reach."""

    def __init__(self, name: str, file: str) -> None:
        super().__init__(f"{cite(file)} of {cite(name)} could not be fetched, if it exists.")
        self.may_have_none = file.endswith("modules.json")  # and so be a plain transformers model


@dataclass(frozen=True)
class Folder:
    """One folder of a checkpoint.

    Attributes:
        name: A folder on disk, or a repository on the hub.
        snapshot: Where the hub's cache has the repository's revision. By default the main branch is meant.
    """

    name: str
    snapshot: Path | None = None
    subfolder: str = "."

    @property
    def path(self) -> Path:
        return Path(self.snapshot or self.name, self.subfolder)

    def __truediv__(self, part: str) -> Folder:
        return replace(self, subfolder=posixpath.normpath(posixpath.join(self.subfolder, part)))

    def file(self, *names: str) -> Path | None:
        """The file that has one of these names, on disk; or None if the folder has none."""
        files = [self / name for name in names]
        on_disk = next((file.path for file in files if file.path.is_file()), None)
        if on_disk or Path(self.name).is_dir() or self.subfolder.startswith(".."):
            return on_disk
        for file in files:
            if isinstance(found := _fetch(file), OSError):
                raise UnreachableError(self.name, file.subfolder)
            if found:
                return found
        return None

    def json(self, *names: str) -> Any:
        file = self.file(*names)
        return file and json.loads(file.read_text("utf-8"))


def folders_of(tokenizer: Any, model: PreTrainedModel | None = None) -> list[Folder]:
    """The folders that a model, or else the tokenizer, may have been loaded from. Usually there is one."""
    # A model with an adapter has its base's name, and the tokenizer is stored with the adapter.
    is_adapted = hasattr(model, "peft_config") and tokenizer.name_or_path
    name = str((tokenizer if model is None else model.config).name_or_path)
    with contextlib.suppress(UnreachableError):
        if is_adapted and Folder(str(tokenizer.name_or_path)).file("adapter_config.json"):
            name, model = str(tokenizer.name_or_path), None
    if not name:
        return []
    own = _tokenizer_folder(tokenizer) if str(tokenizer.name_or_path) == name else None
    found = list(_folders_under(name, own, "tokenizer_config.json" if model is None else "config.json"))
    folders = [
        folder for folder in found if _has_model(folder.path) or (model is None and folder.path.absolute() == own)
    ]
    if model is None and not folders:  # Only the tokenizer has been downloaded.
        folders = found
    if model is not None and len(folders) > 1:
        distances = [_distance(model, folder.path) for folder in folders]
        folders = [folder for folder, distance in zip(folders, distances, strict=True) if distance == min(distances)]
    return [folder for folder in folders if folder.path.absolute() == own] or folders or [Folder(name)]


def forget_failures() -> None:
    """Let the next call ask the hub again."""
    _fetch.cache_clear()


def _tokenizer_folder(tokenizer: Any) -> Path | None:
    """Where hfpad loaded it from, or its vocabulary file is. A stock one with only `tokenizer.json` may not know."""
    if folder := getattr(tokenizer, "loaded_from", None):
        return Path(folder).absolute()
    files = (getattr(tokenizer, "init_kwargs", {}).get(key) for key in ("vocab_file", "tokenizer_file"))
    return next((Path(file).parent.absolute() for file in files if isinstance(file, str | os.PathLike)), None)


def _folders_under(name: str, tokenizer_folder: Path | None, marker: str) -> Iterator[Folder]:
    """Those on disk that hold a file of the name `marker`."""
    roots = [Folder(name)]
    if not Path(name).is_dir():
        usual = Path(huggingface_hub.constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots")
        others = [path for path in (tokenizer_folder or usual).parents if path.parts[-2:] == usual.parts[-2:]]
        roots = [Folder(name, path) for each in sorted({usual, *others}) for path in sorted(each.glob("*"))]
    for root in roots:
        for file in (file for depth in _DEPTHS for file in sorted(root.path.glob(depth + marker))):
            yield root / file.parent.relative_to(root.path).as_posix()


def _has_model(path: Path) -> bool:
    """Whether it holds a transformers model, and not one that was exported, or a module of sentence-transformers."""
    has_weights = any(path.glob("*.safetensors")) or any(path.glob("pytorch_model*.bin"))
    config = path / "config.json"
    return has_weights and config.is_file() and b'"model_type"' in config.read_bytes()


def _distance(model: PreTrainedModel, path: Path) -> float:
    """How far the first rows of a few of the model's matrices are from a folder's. Training moves them little."""
    matrices = {
        name.replace("base_layer.", ""): value
        for name, value in model.base_model.named_parameters()
        if value.ndim == 2 and value.is_floating_point() and not value.is_meta
    }
    names, gaps = list(matrices)[-_MATRICES_COMPARED:], []
    for file in path.glob("*.safetensors"):
        with contextlib.suppress(safetensors.SafetensorError), safetensors.safe_open(file, "pt") as stored:
            keys = {key.removeprefix(f"{model.base_model_prefix}."): key for key in stored.keys()}  # noqa: SIM118
            for name in keys.keys() & names:
                ours, theirs = matrices[name].detach()[:1], stored.get_slice(keys[name])[:1]
                is_alike = ours.shape == theirs.shape
                gaps.append(float((ours - theirs.to(ours)).float().abs().mean()) if is_alike else torch.inf)
    return max(gaps, default=torch.inf if any(path.glob("*.safetensors")) else _UNKNOWN_DISTANCE)


@cache
def _fetch(file: Folder) -> Path | OSError | None:
    """A file from the hub; None if it has none; or what went wrong."""
    where = {"revision": file.snapshot.name, "cache_dir": file.snapshot.parents[2]} if file.snapshot else {}
    try:
        return Path(transformers.utils.cached_file(file.name, file.subfolder, **where))
    except OSError as error:
        return None if _is_known_to_lack(file, where, error) else error


def _is_known_to_lack(file: Folder, where: dict[str, Any], error: BaseException | None) -> bool:
    """Whether the hub has said that there is no such file: just now, or earlier, as its cache remembers."""
    hidden = (huggingface_hub.errors.RepositoryNotFoundError, huggingface_hub.errors.RevisionNotFoundError)
    while error is not None and not isinstance(error, hidden):
        if getattr(getattr(error, "response", None), "status_code", None) in (403, 404):  # A mirror may say 403.
            return True
        error = error.__cause__
    with contextlib.suppress(ValueError):  # not the name of a repository
        return huggingface_hub.try_to_load_from_cache(file.name, file.subfolder, **where) is not None
    return False
