"""Which files of a folder or a glob are the data."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from hfpad.errors import HfpadError, cite, count, suggest
from hfpad.files.data_file import FORMATS, option, suffix_of

TEXT_SUFFIXES = (".txt", ".text", ".md", ".markdown", ".rst")

_SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_OTHER_SPLITS = ("eval", "evaluation", "holdout", "heldout", "testa", "testb")  # CoNLL-2003 has the last two.


def data_files(source: Path, split: str | None, format: str | None) -> tuple[list[Path], list[str]]:
    """The data files of a folder or a glob in order of name, and notes on those that were left out."""
    where, is_folder = str(source), source.is_dir()
    matches = [source] if is_folder else [Path(match) for match in glob.glob(str(source), recursive=True)]
    files = {path for match in matches for path in _files_in(match) if path.name.lower().split(".")[0] != "readme"}
    found = sorted(files, key=_natural_order)
    formats = {path: FORMATS.get(suffix_of(path)) for path in found}
    if format:
        paths = [path for path in found if is_folder and formats[path] == format] or found
    else:  # CoNLL files beside other data are usually what that data was converted from.
        paths = [path for path in found if formats[path] not in (None, "conll")] or list(filter(formats.get, found))
    if not paths:
        raise HfpadError(f"No data file is in {where}. The extensions are {', '.join(FORMATS)}, each also with .gz.")
    notes = []
    if others := sorted(set(found) - set(paths), key=_natural_order):
        which = f"of another {option('format')}" if any(map(formats.get, others)) else "of no known type"
        notes.append(f"In {where}, {_listed(others, which)}.")

    root = source if is_folder else Path(os.path.commonpath([path.parent for path in paths]))
    splits = {path: _split_of(path.relative_to(root)) for path in paths}
    names = sorted(set(filter(None, splits.values())))
    if split is None and is_folder and len(names) > 1:
        split = choose_split(where, names, None)
    if split is None or (split == "train" and not names):
        return paths, notes
    chosen = choose_split(where, names or ["train"], _SPLITS.get(split, split))
    if others := [path for path in paths if splits[path] != chosen]:
        notes.append(f"In {where}, {_listed(others, f'outside split {chosen!r}')}. See {option('split')}.")
    return [path for path in paths if splits[path] == chosen], notes


def text_files(folder: Path) -> tuple[list[Path], list[str]]:
    """The files of prose in a folder and below it in order of name, and a note on those that were left out."""
    found = sorted(_files_in(folder), key=_natural_order)
    paths = [path for path in found if suffix_of(path) in TEXT_SUFFIXES]
    if not paths:
        raise HfpadError(f"No text file is in {folder}. The extensions are {', '.join(TEXT_SUFFIXES)}.")
    others = [path for path in found if suffix_of(path) not in TEXT_SUFFIXES]
    return paths, [f"In {folder}, {_listed(others, 'of another type')}. Name a file to have it read."] if others else []


def choose_split(source: str, names: Sequence[str], split: str | None) -> str:
    """The split that was asked for, or else `train`, or else the only one."""
    if split is None and len(names) == 1:
        return names[0]
    if (split or "train") not in names:
        raise HfpadError(
            f"{source} has no split {cite(split or 'train')}. Pass another as {option('split')}. "
            f"{suggest(split or '', names)}"
        )
    return split or "train"


def _files_in(path: Path) -> Iterator[Path]:
    if path.is_dir():
        try:
            children = list(path.iterdir())
        except OSError as error:
            raise HfpadError(f"Cannot read {path}: {error.strerror}.") from None
        for child in children:
            is_loop = child.is_symlink() and path.resolve().is_relative_to(child.resolve())
            if not child.name.startswith((".", "__MACOSX")) and not is_loop:
                yield from _files_in(child)
    elif not path.exists():
        raise HfpadError(f"{path} is a link that leads nowhere. Mend it or remove it.")
    elif not path.name.startswith("~$"):  # ~$ marks Excel's lock
        yield path


def _natural_order(path: Path) -> tuple[list[str], str]:
    """`part-2` comes before `part-10`."""
    return [re.sub(r"\d+", lambda digits: digits[0].zfill(20), part) for part in path.parts], str(path)


def _split_of(path: Path) -> str | None:
    words = re.findall("[a-z]+", str(path).lower())
    found = [_SPLITS[word] for word in words if word in _SPLITS] or [word for word in words if word in _OTHER_SPLITS]
    return next(iter(found), None)


def _listed(paths: Sequence[Path], which: str) -> str:
    names = ", ".join(cite(path.name) for path in paths[:5]) + (", ..." if len(paths) > 5 else "")
    return f"{count(len(paths), 'file')} {which} went unread: {names}"
