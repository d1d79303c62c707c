"""Putting each image and clip of a row where its conversation has a place for it.

1. A part such as `{"type": "image", "path": ...}` brings its own.
2. Those in a message's `images` key, and then those in the row's `images` column, go in order to the parts that
   bring none; or else to the `<image>` tags in content that is a string; or else before the first user's text, if that
   is a string.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from hfpad.chat.marks import MARK_KEYS
from hfpad.chat.messages import from_json
from hfpad.chat.parts import Message, has_parts, holds_something, is_media_name, is_media_part, media_kind
from hfpad.encoding.media_items import RATE_KEYS, MediaItem
from hfpad.errors import HfpadError, cite, count
from hfpad.media.item_reader import NOUNS, ItemReader, rate_in
from hfpad.media.prompt_format import PromptFormat

_SOURCE_KEYS = ("bytes", "url", "path", "base64", "data", "source", "value", "content")


class Placer:
    """Places the media of one row.

    Attributes:
        left_out: The names of the keys and columns that were not used.
    """

    def __init__(self, reader: ItemReader, prompts: PromptFormat) -> None:
        self._reader, self._prompts, self._tokens = reader, prompts, prompts.placeholders
        self._rate = None  # that of the row's samples, if it states one
        self.left_out: list[str] = []

    def place(self, given: Sequence[Message], cells: Mapping[str, Any]) -> list[Message]:
        """The messages with each media part as `{"type": "image", "image": MediaItem}`."""
        self._rate, cells = rate_in(cells), {name: cells[name] for name in cells if name not in RATE_KEYS}
        messages = [self._with_own_media(number, message) for number, message in enumerate(given)]
        for kind, column in self._columns(cells).items():
            self._fill(messages, kind, self._items(column, cells[column], f"column {column!r}"), f"column {column!r}")
        for kind in NOUNS:
            if places := _empty_parts(messages, kind):
                raise HfpadError(
                    f"has {count(len(places), f'{kind} placeholder')}, and no {NOUNS[kind]} for them. Give each part "
                    f"its {NOUNS[kind]}, as in {{'type': {kind!r}, 'path': ...}}, or list them in a column '{kind}s'."
                )
        return messages

    def _columns(self, cells: Mapping[str, Any]) -> dict[str, str]:
        """For each kind its column. Beside `image`, one such as `image_url` only says where that came from."""
        columns: dict[str, str] = {}
        for name in sorted(cells, key=lambda name: (not _holds_media(cells[name]), len(name))):
            if columns.setdefault(media_kind(name), name) != name and _holds_media(cells[name]):
                self.left_out.append(f"column {name!r}")
        return columns

    def _with_own_media(self, number: int, given: Message) -> Message:
        where = f"message {number}"
        message = {key: value for key, value in given.items() if not is_media_name(key)}
        if has_parts(message):
            message["content"] = [part for each in message["content"] for part in self._parts(each, where)]
        for key in filter(is_media_name, given):
            if items := self._items(key, given[key], where):
                self._fill([message], media_kind(key), items, where)
        return message

    def _parts(self, part: Message, where: str) -> Iterator[Message]:
        """A media part in its usual form. Any other stays, after the media that its keys hold."""
        keys = [key for key in part if is_media_name(key) and _holds_media(part[key])]
        if not is_media_part(part):
            yield from (_part(item) for key in keys for item in self._items(key, part[key], where))
            if not keys or part["type"] != "text" or "text" in part:
                yield {key: value for key, value in part.items() if not is_media_name(key)}
            return
        if not is_media_name(part["type"]):
            raise HfpadError(f"has the part {cite(part)} in {where}. Give a file as an image, as audio or as text.")
        kind = self._checked_kind(part["type"], f"the part {cite(part)} in {where}")
        key = next((key for key in (*keys, *_SOURCE_KEYS) if _holds_media(part.get(key))), "index")
        others = part.keys() - {"type", "index", key, *MARK_KEYS, *RATE_KEYS}
        self.left_out += [f"{other} of {kind} part" for other in sorted(others) if holds_something(part[other])]
        if type(source := part.get(key)) is int or key == "index":
            yield {"type": kind, "index": source}
        else:
            yield from map(_part, self._items(kind, source, where, rate_in(part)))

    def _items(self, name: str, cell: Any, where: str, rate: Any = None) -> list[MediaItem]:
        if not _holds_media(cell):
            return []
        kind = self._checked_kind(name, f"{name}={cite(cell)} in {where}")
        values = _listed(kind, cell, is_plural=name.endswith("s"))
        if kind == "audio" and (rate := rate or self._rate):
            values = [_with_rate(value, rate) for value in values]
        try:
            return [self._reader.item(kind, value) for value in values]
        except HfpadError as error:
            raise HfpadError(f"has in {where} {error}") from None

    def _checked_kind(self, name: str, what: str) -> str:
        kind = media_kind(name)
        if name.lower().startswith("output_"):
            raise HfpadError(f"has {what}, and only text can be a target. Take it out.")
        if kind not in self._tokens:
            raise HfpadError(f"has {what}, and {self._prompts.refusals[kind]}")
        return kind

    def _fill(self, messages: list[Message], kind: str, items: list[MediaItem], where: str) -> None:
        """Put the items of one column or key in their places. The messages are changed."""
        if kind not in self._tokens:
            return
        own = [part[kind] for part in _parts_of(messages) if part["type"] == kind and kind in part]
        if not _empty_parts(messages, kind):
            if own and len(own) == len(items):  # The messages were made from this column.
                self.left_out += [where] * ([item.digest for item in own] != [item.digest for item in items])
                return
            self._tags_to_parts(messages, kind)
        places = _empty_parts(messages, kind)
        first = next((message for message in messages if message["role"] == "user"), messages[0])
        if items and not places and not own and isinstance(content := first.get("content", ""), str | _Tagged):
            first["content"] = _Tagged([*map(_part, items), *_as_parts(content)])
            return
        numbers = [place["index"] for place in places]
        numbers = numbers if set(numbers) == set(range(len(items))) else [*range(len(places))]
        if len(set(numbers)) != len(items):
            raise HfpadError(
                f"has {count(len(items), NOUNS[kind])} in {where}, and {count(len(places), 'placeholder')} for them. "
                f"Write one part {{'type': {kind!r}}} for each, or one <{kind}> in content that is a string."
            )
        for place, number in zip(places, numbers, strict=True):
            del place["index"]
            place.update(_part(items[number]))

    def _tags_to_parts(self, messages: list[Message], kind: str) -> None:
        """Only strings have tags, and no reply does: elsewhere such text is text."""
        name = f"(?:<{kind}>|{re.escape(self._tokens[kind])})"
        # LLaVA's data has a line break between a tag and its question, and so has its template.
        tag = re.compile(rf"\n{name}\Z|{name}\n?" if kind in self._prompts.ends_line else name)
        for message in messages:
            if message["role"] != "assistant" and isinstance(content := message.get("content"), str | _Tagged):
                parts = _Tagged(piece for part in _as_parts(content) for piece in _split(part, tag, kind))
                message["content"] = parts if any(part["type"] == kind for part in parts) else content


class _Tagged(list[Message]):
    """Parts that were made of a string, in which the tags of another kind still count."""


def _split(part: Message, tag: re.Pattern[str], kind: str) -> Iterator[Message]:
    if part["type"] != "text":
        yield part
        return
    for number, text in enumerate(tag.split(part["text"])):
        yield from [{"type": kind, "index": None}] if number else []
        yield from _as_parts(text)


def _part(item: MediaItem) -> Message:
    return {"type": item.kind, item.kind: replace(item)}  # Each place has its own, by which it is counted.


def _as_parts(content: Any) -> list[Message]:
    return [{"type": "text", "text": content}] * bool(content) if isinstance(content, str) else list(content)


def _parts_of(messages: Sequence[Message]) -> Iterator[Message]:
    return (part for message in messages if has_parts(message) for part in message["content"])


def _empty_parts(messages: Sequence[Message], kind: str) -> list[Message]:
    return [part for part in _parts_of(messages) if part["type"] == kind and kind not in part]


def _holds_media(cell: Any) -> bool:
    return cell is not False and holds_something(cell) and not (isinstance(cell, str) and cell.strip() == "[]")


def _with_rate(clip: Any, rate: Any) -> Any:
    """Samples that name no rate of their own, with this one. A file has its own."""
    if isinstance(clip, Mapping):
        return clip if rate_in(clip) else {**clip, "sampling_rate": rate}
    return {"array": clip, "sampling_rate": rate} if isinstance(clip, list | tuple) or hasattr(clip, "ndim") else clip


def _listed(kind: str, cell: Any, *, is_plural: bool) -> list[Any]:
    """The items of a cell, which may be a single one. Lists of numbers are arrays that a dataset has stored.

    Lists of samples that are equally long are one clip's channels under `audio`, and several clips under `audios`.
    """
    cell = from_json(cell) if isinstance(cell, str) and cell.startswith("[") else cell
    depth, first = 0, cell
    while isinstance(first, list | tuple) and first:
        depth, first = depth + 1, first[0]
    has_channels = depth == 2 and not is_plural and len({len(each or ()) for each in cell}) == 1
    is_array = isinstance(first, int | float) and (depth <= (3 if kind == "image" else 1) or has_channels)
    return [cell] if not depth or is_array else [value for value in cell if value is not None]
