"""Images and clips as rows hold them, and what the other rooms ask of a processor. `hfpad.media` gives the answers."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hfpad.arrays.ragged import Array, Ragged
from hfpad.arrays.stored import list_lengths
from hfpad.batches.layout import BatchLayout
from hfpad.schema import Column

ITEM_TYPE = pa.struct(
    [
        ("kind", pa.string()),
        ("size", pa.list_(pa.int64())),
        ("digest", pa.string()),
        ("path", pa.string()),
        ("stamp", pa.string()),
        ("content", pa.large_binary()),
    ]
)

RATE_KEYS = ("sampling_rate", "sample_rate", "samplerate", "sr")
"""The names under which a row, a part or a record may give the rate of its samples."""

REPLY_APART = (
    "This processor wants a reply apart from its prompt, and its model reads a whole prompt at once. In a rendered "
    "conversation it would see each token before it predicts it. Train it with the processor's own labels."
)


@dataclass(frozen=True)
class MediaItem:
    """An image or a clip, as its file. Pixels and features are made only for a batch.

    Attributes:
        kind: `"image"` or `"audio"`.
        size: An image's width and height once it is upright, or a clip's samples at the processor's rate.
        digest: Of the file's content.
        path, stamp: Where the file is, and its size and time when it was read.
        content: The file itself, if it is not on disk.
    """

    kind: str
    size: tuple[int, ...]
    digest: str
    path: str | None = None
    stamp: str | None = None
    content: bytes | None = field(default=None, repr=False, compare=False)

    @classmethod
    def from_cell(cls, stored: Mapping[str, Any]) -> MediaItem:
        """An entry of a row's `media_items`, in any format of `datasets`."""
        digest, content = str(stored["digest"]), stored.get("content")
        path, stamp = (None if stored.get(key) is None else str(stored[key]) for key in ("path", "stamp"))
        return cls(
            str(stored["kind"]), tuple(map(int, stored["size"])), digest, path, stamp, content and bytes(content)
        )


def digests_in(cell: Any) -> tuple[str, ...]:
    """Those of the items in a row's `media_items`."""
    return tuple(str(item["digest"]) for item in (() if cell is None else cell))


def first_digests(column: pa.ChunkedArray, order: Array | None) -> list[str | None]:
    """For each row of a `media_items` column, or each in `order`, the digest of its first item if it has one."""
    if not (counts := list_lengths(column)).any():
        return [None] * len(counts if order is None else order)
    digests = pc.struct_field(pc.list_flatten(column), "digest").to_pylist()
    firsts = [digests[stop - count] if count else None for stop, count in zip(counts.cumsum(), counts, strict=True)]
    return firsts if order is None else [firsts[row] for row in order]


def has_repeats(firsts: Sequence[str | None]) -> bool:
    """Whether some rows begin with the same item."""
    given = [digest for digest in firsts if digest]
    return len(set(given)) < len(given)


def joined_by_media(examples: Array, firsts: Sequence[str | None]) -> Array:
    """For each row a number from 0: that of its first item's digest, or if it has none, that of its example."""
    numbers: dict[Any, int] = {}
    keys = (digest or example for digest, example in zip(firsts, examples.tolist(), strict=True))
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int64)


def items_column(rows: Iterable[Sequence[MediaItem]]) -> pa.Array:
    """The `media_items` of some rows."""
    return pa.array([[vars(item) for item in items] for items in rows], pa.list_(ITEM_TYPE))


@dataclass(frozen=True, eq=False)
class Expansion:
    """A rendered conversation after the processor has written out its placeholders.

        before   User:<image>Why?            pieces (0, 5, 0), (12, 16, 15)
        after    User:<img><p><p>Why?

    Attributes:
        pieces: Each stretch of the old text between placeholders: its start, its stop, and its start in the new text.
        before, after: The ids that the processor puts around those of the text, such as a BOS.
    """

    text: str
    pieces: Sequence[tuple[int, int, int]]
    before: Sequence[int] = ()
    after: Sequence[int] = ()


@dataclass(frozen=True, eq=False)
class MediaInputs:
    """The keys that a processor adds to a batch.

    Attributes:
        columns: What each key runs over.
        sizes: For a key whose entries lie end to end on axis 0, how many each sequence has.
        is_padded: Whether some sequence's pixels or features had to be padded to those of another.
    """

    values: Mapping[str, Any]
    columns: Mapping[str, Column]
    sizes: Mapping[str, Array]
    is_padded: bool = False


class Processing(Protocol):
    """A transformers processor, with all that has been learned about it."""

    @property
    def fingerprint(self) -> str:
        """Changes whenever the rows made with it could."""

    @property
    def placeholders(self) -> Mapping[str, str]:
        """For each kind of media that it takes, the token that the chat template writes."""

    @property
    def reserved(self) -> Collection[str]:
        """The tokens that stand for media or around them. No message's text may spell one."""

    @property
    def makes_labels(self) -> bool:
        """Whether it marks the targets itself, in a text that it wants apart. See `REPLY_APART`."""

    @property
    def takes_mixed_batches(self) -> bool:
        """Whether rows with media and rows without can be in one batch."""

    def findings(self, model: Any, side: str) -> dict[str, Any]:
        """Try a model, for the fields of `ModelFacts` that say what a batch does to its answers about media."""

    def sample_inputs(self) -> Sequence[Mapping[str, Any]]:
        """For each kind of media, a model's inputs for a question about one item."""

    def place(self, messages: Sequence[Any], cells: Mapping[str, Any]) -> tuple[list[Any], list[str]]:
        """The messages with a `MediaItem` in each media part, and the names of what was left out.

        Args:
            cells: The row's cell in each column of media.
        """

    def expand(self, text: str, items: Sequence[MediaItem], marker: str) -> Expansion:
        """What the processor makes of a text with these items. `marker` is a character that the text lacks."""

    def learn_merging(self) -> None:
        """Find out now how to make batches, so that no worker process has to."""

    def inputs(self, ids: Ragged, items: Sequence[Sequence[MediaItem]], layout: BatchLayout) -> MediaInputs:
        """The processor's keys for sequences with these ids and items, which lie in a batch as `layout` says."""

    def is_current(self, stored: pa.ChunkedArray) -> bool:
        """Whether the files of a `media_items` column are as they were when it was made."""
