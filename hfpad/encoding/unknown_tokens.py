"""Text that a vocabulary cannot spell, and so turns into its unknown token."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

import numpy as np

from hfpad.arrays.ragged import Array, Ragged
from hfpad.encoding.vocabulary import Vocabulary
from hfpad.errors import RowError

RARE_LETTERS = "\U00013000 \U00012000 \U00010450 \ua66e"  # of four scripts that no vocabulary of characters covers
_EXAMPLE_CHARS = 20


def count_unknown(vocabulary: Vocabulary, ids: Ragged) -> Array:
    """For each row, how many of its tokens stand for text that the vocabulary cannot spell."""
    unknown_id = vocabulary.tokenizer.unk_token_id if vocabulary.tokenizer.unk_token else None
    is_unknown = ids.values == unknown_id
    # A vocabulary of bytes spells everything. Its "unknown" token has another job, such as ending a text.
    if is_unknown.any():
        with contextlib.suppress(RowError):  # A backend that has no unknown token of its own fails on such text.
            if unknown_id in vocabulary.tokenize([RARE_LETTERS], escape=False).ids.values:
                return ids.like(is_unknown).row_sums()
    return np.zeros(len(ids), np.int64)


def first_unknown(vocabulary: Vocabulary, texts: Iterable[str]) -> str:
    """The first characters in these texts that become the unknown token. Empty if the tokenizer has no offsets."""
    for text in texts if vocabulary.engine.has_offsets else ():
        tokens = vocabulary.tokenize([text], escape=False, spans=True)
        assert tokens.spans is not None
        for start, stop in tokens.spans[tokens.ids.values == vocabulary.tokenizer.unk_token_id][:1]:
            return text[start:stop].strip()[:_EXAMPLE_CHARS]
    return ""
