"""Noticing images and audio that a processor's task would not read, or not as the dataset gives them."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from itertools import islice
from typing import Any

import datasets
import pyarrow as pa

from hfpad.arrays.arrow import is_list
from hfpad.chat.parts import holds_something, is_media_name
from hfpad.errors import HfpadError
from hfpad.tasks.examples import list_columns

_ROWS_SEEN = 32
_LIKE_MEDIA = re.compile(r"(image|img|photo|picture|audio)s?(_?\d+|_?(file)?(path|file|name)s?)?", re.IGNORECASE)
_FILE_NAME = re.compile(r"[^\n]{1,500}\.(png|jpe?g|webp|gif|bmp|tiff?|wav|mp3|flac|ogg|opus|m4a|mp4)", re.IGNORECASE)
_PART_IN_JSON = re.compile(r'"type":\s*"(input_)?(image|audio)')


def refuse_unread_media(source: Any, used: Collection[str]) -> None:
    """Refuse media in a column that is not used. Beside media that is read, only in one named like `image_2`.

    It goes by the column's name, its type and its first values.
    """
    schema = getattr(source, "schema", None) or getattr(getattr(source, "features", None), "arrow_schema", ())
    files, names = [column.name for column in schema if _holds_files(column.type)], list_columns(source)

    def seems_media(name: str) -> bool:
        return name in files or bool(_LIKE_MEDIA.fullmatch(name)) or any(map(_is_media, _first_cells(source, name)))

    unread = [name for name in names if name not in used and seems_media(name)]
    read = (name for name in names if name in used)
    if unread and any(is_media_name(name) or _has_media_part([*_first_cells(source, name)]) for name in read):
        unread = [name for name in unread if name[-1].isdigit()]  # Others may be its paths, masks or thumbnails.
    if not unread:
        return
    fix = f"List each row's in one column 'images' or 'audios', as dataset.rename_column({unread[0]!r}, 'images') does."
    if is_media_name(unread[0]):
        fix = "This task reads only text. Write each row as a conversation, as for tasks.Chat."
    raise HfpadError(
        f"Column {unread[0]!r} seems to hold media, and the model would never see them. {fix} If they are not for the "
        "model, remove the column; or to carry it along unread, name it in keep_columns."
    )


def refuse_converted_images(source: Any, used: Collection[str]) -> None:
    """Refuse a column whose images `datasets` would change as it decodes them. hfpad reads their files."""
    for name, feature in (getattr(source, "features", None) or {}).items():
        if name in used and (mode := getattr(getattr(feature, "feature", feature), "mode", None)) not in (None, "RGB"):
            raise HfpadError(
                f"Column {name!r} has mode={mode!r}, which only `datasets` applies. Convert the images with "
                "dataset.map, and cast the column to one without a mode."
            )


def _first_cells(source: Any, name: str) -> Iterator[Any]:
    """Nothing for a stream, whose blocks are looked at as they come."""
    source = source.data.table if isinstance(source, datasets.Dataset) else source
    if isinstance(source, pa.Table):
        return iter(source[name].slice(0, _ROWS_SEEN).to_pylist())
    return islice(source[name] if isinstance(source, Mapping) else (), _ROWS_SEEN)


def _holds_files(arrow_type: pa.DataType) -> bool:
    """Whether it is how `datasets` stores its `Image` and `Audio`."""
    if is_list(arrow_type):
        return _holds_files(arrow_type.value_type)
    return pa.types.is_struct(arrow_type) and {each.name for each in arrow_type} == {"bytes", "path"}


def _is_media(cell: Any) -> bool:
    """Whether it is, or begins with, a file's name, a Pillow image or a clip."""
    if isinstance(cell, list | tuple):
        return bool(cell) and _is_media(cell[0])
    if isinstance(cell, Mapping):
        return {"bytes", "path"} <= cell.keys() or {"array", "sampling_rate"} <= cell.keys()
    if isinstance(cell, str):
        return _FILE_NAME.fullmatch(cell) is not None
    return hasattr(cell, "getpixel") or hasattr(cell, "get_all_samples")


def _has_media_part(value: Any) -> bool:
    """Whether some messages hold media of their own, at any depth, even as JSON."""
    if isinstance(value, Mapping):
        is_part = is_media_name(value.get("type"))
        own = (item for key, item in value.items() if is_media_name(key) or (is_part and key not in ("type", "index")))
        return any(map(holds_something, own)) or _has_media_part([*value.values()])
    if isinstance(value, str):
        return _PART_IN_JSON.search(value) is not None
    return isinstance(value, list | tuple) and any(map(_has_media_part, value))
