"""From whatever a dataset holds for an image or a clip to a `MediaItem`, and from that to what a processor takes."""

from __future__ import annotations

import base64
import contextlib
import hashlib
import io
import os
import re
import urllib.request
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import fsspec
import numpy as np

from hfpad.encoding.media_items import RATE_KEYS, MediaItem
from hfpad.errors import HfpadError, cite
from hfpad.media import images

NOUNS = {"image": "image", "audio": "clip"}

_PROTOCOL = re.compile(r"(?:^|::)([a-z][a-z0-9+.-]+)://", re.IGNORECASE)
_LOCAL_PROTOCOLS = {"file", "zip", "tar", "gzip"}  # A stream of `datasets` points into archives with these.
_DATA_URL = re.compile(r"data:[^,]*;base64,")
_BASE64 = re.compile(r"[A-Za-z0-9+/\s]{64,}={0,2}\s*")
_SOURCE_KEYS = ("bytes", "data", "base64", "path", "url")
_SECONDS_TO_FETCH = 60


@dataclass(frozen=True)
class ItemReader:
    """Reads paths, URLs, base64, bytes, Pillow images, arrays, and the cells of `datasets`' `Image` and `Audio`.

    Attributes:
        root: The folder that relative paths begin in.
        sampling_rate: The processor's. An array that names no rate is taken to have it.
    """

    root: Path | None = None
    fetch_urls: bool = False
    sampling_rate: int = 16_000

    def item(self, kind: str, value: Any) -> MediaItem:
        """Check and measure one image or clip. An error's message reads on from "has"."""
        source = _source_in(value)
        with _blaming(kind, source):
            found = self._located(kind, source)
            if isinstance(found, Path):
                return _item_at(self, kind, str(found), stamp_of(found))
            return MediaItem(kind, self.size(kind, found), _digest(found), content=found)

    def open(self, item: MediaItem) -> Any:
        """A Pillow image, or samples."""
        with _blaming(item.kind, item.path or item.content):
            content = item.content or Path(item.path or "").read_bytes()
            opened: Any = images.open_image(content) if item.kind == "image" else self._samples(content)
            if (size := opened.size if item.kind == "image" else opened.shape) != item.size:
                raise HfpadError(f"its size was {item.size} when the row was prepared, and is {size} now")
        return opened

    def size(self, kind: str, content: bytes) -> tuple[int, ...]:
        return images.image_size(content) if kind == "image" else self._samples(content).shape

    def _samples(self, content: bytes) -> Any:
        from hfpad.media.clips import open_clip

        return open_clip(content, self.sampling_rate)

    def _located(self, kind: str, source: Any) -> Path | bytes:
        """A file's place on disk, or else its content."""
        if isinstance(source, bytes | bytearray | memoryview):
            return bytes(source)
        if isinstance(source, io.BytesIO):
            return source.getvalue()
        if not isinstance(source, str | os.PathLike):
            return images.image_file(source) if kind == "image" else self._clip_file(source)
        text = os.fspath(source)
        if prefix := _DATA_URL.match(text):
            return base64.b64decode(text[prefix.end() :])
        if protocols := {protocol.lower() for protocol in _PROTOCOL.findall(text)}:
            return self._fetched(text, protocols)
        path = Path(self.root or "", os.path.expanduser(text)).absolute()
        if os.path.isfile(path):
            return path
        if _BASE64.fullmatch(text):
            return base64.b64decode(text)
        hint = "" if os.path.isabs(text) else "; relative paths begin in the media_root of the PolicyProcessor"
        raise HfpadError(f"there is no file {str(path)[:300]!r}{hint}")

    def _fetched(self, url: str, protocols: set[str]) -> bytes:
        if not self.fetch_urls and not protocols <= _LOCAL_PROTOCOLS:
            raise HfpadError("a URL in the data is fetched only under PolicyProcessor(..., fetch_urls=True)")
        is_web = url.lower().startswith(("http://", "https://"))
        with urllib.request.urlopen(url, timeout=_SECONDS_TO_FETCH) if is_web else fsspec.open(url) as file:
            return file.read()

    def _clip_file(self, source: Any) -> bytes:
        from hfpad.media.clips import clip_file

        if hasattr(source, "get_all_samples"):  # what `datasets` decodes to
            decoded = source.get_all_samples()
            return clip_file(decoded.data, decoded.sample_rate)
        if isinstance(source, Mapping):
            samples = source["array" if "array" in source else "raw"]
            return clip_file(samples, rate_in(source) or self.sampling_rate)
        return clip_file(source, self.sampling_rate)


def blank(kind: str, size: tuple[int, ...]) -> Any:
    """A black image, or silence."""
    return images.blank_image(size) if kind == "image" else np.zeros(size, np.float32)


def rate_in(record: Mapping[str, Any]) -> Any:
    """The sampling rate that it states, if any."""
    return next((record[key] for key in RATE_KEYS if record.get(key)), None)


def stamp_of(path: str | Path) -> str:
    """What changes when a file does. Empty for one that is gone."""
    try:
        status = os.stat(path)
    except OSError:
        return ""
    return f"{status.st_size}:{status.st_mtime_ns}"


@lru_cache(4096)
def _item_at(reader: ItemReader, kind: str, path: str, stamp: str) -> MediaItem:
    content = Path(path).read_bytes()
    return MediaItem(kind, reader.size(kind, content), _digest(content), path, stamp)


def _digest(content: bytes) -> str:
    return hashlib.blake2b(content, digest_size=16).hexdigest()


def _source_in(value: Any) -> Any:
    """What a record points at, as in `{"bytes": None, "path": "a.png"}`. One with samples stays as it is."""
    if not isinstance(value, Mapping) or any(value.get(key) is not None for key in ("array", "raw")):
        return value
    return next((_source_in(value[key]) for key in _SOURCE_KEYS if value.get(key) is not None), value)


@contextlib.contextmanager
def _blaming(kind: str, source: Any) -> Iterator[None]:
    """Any failure is the file's: decoders raise errors of every type."""
    try:
        yield
    except ImportError as error:  # It is no fault of the row's, and must not be skipped as one.
        raise ImportError(f"{error}. Install hfpad with the extra `media`.") from error
    except MemoryError:
        raise
    except Exception as error:
        reason = re.sub(r" ?<_io\.BytesIO.*?>", "", str(error)).rstrip(".") or type(error).__name__
        raise HfpadError(f"the {NOUNS[kind]} {cite(source)}, which cannot be read: {reason}.") from None
