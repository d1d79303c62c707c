"""From ranges of characters to the tokens that they touch."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hfpad.arrays.ragged import Array, offsets_of
from hfpad.encoding.engines.base import Tokens


def touched_ranges(texts: Sequence[str], tokens: Tokens, ranges: Sequence[Sequence[tuple[int, int]]]) -> Array:
    """For each token, the first range that it shares a character with, or -1. Ranges are numbered across all texts.

    A token that straddles the edge of a range belongs to it: leaving it out would leave characters untrained.

    Args:
        tokens: With spans.
        ranges: For each text, ascending `(start, stop)` pairs that are not empty and do not overlap.
    """
    assert tokens.spans is not None
    bases = offsets_of([len(text) + 1 for text in texts])
    bounds = np.array([pair for pairs in ranges for pair in pairs], np.int64).reshape(-1, 2)
    bounds += np.repeat(bases[:-1], [len(pairs) for pairs in ranges])[:, None]
    starts, stops = (tokens.spans + bases[tokens.ids.row_numbers(), None]).T
    starts = np.minimum(starts, stops - 1)  # RoBERTa trims a token that is one space to the empty span after it.
    found = np.searchsorted(bounds[:, 1], starts, "right")
    return np.where(np.append(bounds[:, 0], bases[-1])[found] < stops, found, -1)
