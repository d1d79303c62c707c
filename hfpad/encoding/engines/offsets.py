"""Corrects the backend's offsets, so that every character that produced a token lies in some token's span."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from hfpad.arrays.ragged import Array, Ragged, offsets_of

_FIRST_COMBINING = 0x300
_LONGEST_COMPOSITION = 8


def cover_composed_characters(texts: Sequence[str], spans: Ragged, normalize: Callable[[str], str]) -> None:
    """Widen spans, in place, over the characters that the normalizer merged into their last one.

    NFC turns `e` and a combining accent into `é`, and the backend then reports the `e` alone: slicing the text by
    that span would lose the accent. Only characters that lie in no span are looked at, and those are rare.
    """
    for row, text in enumerate(texts):
        if text.isascii():
            continue
        stops = spans[row][:, 1]
        reached: dict[int, int] = {}  # where a span now stops -> where it stopped at first
        for place in _uncovered(text, spans[row]).tolist():
            before = text[max(place - _LONGEST_COMPOSITION, 0) : place]
            if normalize(before + text[place]).rstrip() != normalize(before).rstrip():
                reached[place + 1] = reached.pop(place, place)
        if reached:
            moved = np.arange(len(text) + 1)
            moved[list(reached.values())] = list(reached)
            stops[:] = moved[stops]


def undo_trimming_of_prefix_spaces(texts: Sequence[str], spans: Ragged, token_at: Callable[[int], str]) -> None:
    """Give back, in place, the characters that `trim_offsets` took for a space.

    `add_prefix_space` also puts a space after each added token. That space is not in the text, so trimming it from
    the span of `Ġb` in `<mask>b` takes off the `b`. `token_at` gives the token at an index of `spans.values`.
    """
    starts, stops = spans.values.T
    stops_before = np.roll(stops, 1)
    stops_before[spans.starts[spans.lengths > 0]] = 0
    codes = np.frombuffer("".join(texts).encode("utf-32-le"), np.uint32)
    in_block = starts + np.repeat(offsets_of([len(text) for text in texts])[:-1], spans.lengths)
    after_gap = np.flatnonzero(starts > stops_before)
    for index in after_gap[codes[in_block[after_gap] - 1] != ord(" ")].tolist():
        if (token := token_at(index)).startswith("Ġ"):
            starts[index] -= 1
            stops[index] -= token == "Ġ"  # The space alone has an empty span, before the character.


def recount_spans(text: str, tokens: Sequence[str], missing: Array, spans: Array) -> None:
    """Recompute a byte-level tokenizer's spans, in place, for a text with bytes that its vocabulary lacks.

    The backend leaves such a byte out, and then shifts the offsets of the rest of the word to the left.
    """
    data = np.frombuffer(text.encode(), np.uint8)
    characters = (np.cumsum(data & 0xC0 != 0x80) - 1)[~np.isin(data, missing)]
    bounds = offsets_of([len(token) for token in tokens])
    if bounds[-1] == len(characters):  # unless a normalizer changed the text too
        spans[:, 0], spans[:, 1] = characters[bounds[:-1]], characters[bounds[1:] - 1] + 1


def _uncovered(text: str, spans: Array) -> Array:
    size = len(text) + 1
    depth = np.cumsum(np.bincount(spans[:, 0], minlength=size) - np.bincount(spans[:, 1], minlength=size))
    codes = np.frombuffer(text.encode("utf-32-le"), np.uint32)
    return np.flatnonzero((depth[:-1] == 0) & (codes >= _FIRST_COMBINING))
