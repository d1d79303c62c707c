"""Tokenizes each distinct word once, for tokenizers whose words do not affect one another.

A Unigram model searches for the best segmentation of every word that it meets, and most words of a corpus are repeats.
So texts are split at white space, the backend tokenizes the words that are new, and the ids of the words are joined.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import chain, pairwise

import numpy as np

from hfpad.arrays.ragged import Ragged
from hfpad.encoding.engines.unsafe_text import is_stable, unsafe_rows

MAX_BYTES = 2_000_000
"""The cache is emptied when its words add up to this many bytes. It then holds some tens of megabytes."""

_LAST_SPACE = 0x3000
_ID_BYTES = np.dtype(np.int32).itemsize
_GRAPHEME_CHARS = 6  # SentencePiece's normalizer rewrites a grapheme as a whole only if it has fewer bytes than this.


class WordCache:
    """A faster `encode` for a tokenizer that passes `has_independent_words` and `keeps_white_space`.

    Threads can share it.

    Args:
        encode: The backend, from texts to ids.
        normalize: The backend's normalizer.
    """

    def __init__(self, encode: Callable[[Sequence[str]], Ragged], normalize: Callable[[str], str]) -> None:
        self._encode = encode
        self._normalize = normalize
        self._ids: dict[bytes, bytes] = {}
        self._size = 0

    def encode(self, texts: Sequence[str]) -> Ragged:
        # An unsafe text stays whole. It may hold a character that forms one grapheme with the space after it.
        flagged = zip(map(str.encode, texts), unsafe_rows(texts, b"").tolist(), strict=True)
        rows = [[data] if is_unsafe else data.split() for data, is_unsafe in flagged]
        known = self._ids
        new = list(set(chain.from_iterable(rows)).difference(known))
        words = [word.decode() for word in new]
        if any(map(self._depends_on_space, words)):
            return self._encode(texts)

        ids = self._encode(words)
        values, bounds = ids.values.tobytes(), (ids.offsets * _ID_BYTES).tolist()
        known.update(zip(new, (values[start:stop] for start, stop in pairwise(bounds)), strict=True))
        self._size += sum(map(len, new))
        if self._size > MAX_BYTES:
            self._ids, self._size = {}, 0  # A new dict, since another thread may be reading the old one.

        joined = [b"".join(map(known.__getitem__, row)) for row in rows]
        lengths = [len(row) // _ID_BYTES for row in joined]
        return Ragged.from_lengths(np.frombuffer(bytearray().join(joined), np.int32), lengths)

    def _depends_on_space(self, word: str) -> bool:
        """An accent that starts a word forms one grapheme with the space before it, and may be normalized with it."""
        start = word[:_GRAPHEME_CHARS]
        return not word[:1].isascii() and self._normalize(f" {start}") != f" {self._normalize(start)}"


def keeps_white_space(normalize: Callable[[str], str]) -> bool:
    """Whether a normalizer turns all white space into white space, so that it still separates words."""
    spaces = filter(is_stable, filter(str.isspace, map(chr, range(_LAST_SPACE + 1))))
    return all(normalize(space).isspace() for space in spaces)
