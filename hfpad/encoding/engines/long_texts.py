"""Tokenizing a little at a time, so that memory follows the output.

The backend holds over a hundred bytes for each character that it is working on. So texts go to it in groups, and a long
text in pieces. Each piece starts with a lead-in, whose tokens are dropped again: what a tokenizer does at the start of
a text, such as adding a space, then falls on the lead-in.

    piece 0   The Mumbai local at
    piece 1              local at| rush hour is        | is the seam
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np

from hfpad.arrays.ragged import Ragged, offsets_of
from hfpad.encoding.engines.base import Engine, Tokens

PIECE = 16_384
"""Seams are about this many characters apart."""

GROUP = 1_000_000
"""An engine gets about this many characters at once."""

_LIKELY_SEAMS = (re.compile(r"(?<=\w) "), re.compile(r"(?<=\S)[ \n]"), re.compile(r"(?<=\w)[,.;:，。、]"))
_TRIES = 3

Tokenize = Callable[..., Tokens]


@dataclass(frozen=True)
class _Piece:
    """Characters `start` up to `stop` of a text. The first `lead_in` tokens belong to the piece before."""

    row: int
    start: int
    stop: int
    lead_in: int = 0


def tokenize_in_pieces(engine: Engine, texts: Sequence[str], *, escape: bool, spans: bool, words: bool) -> Tokens:
    """What `engine.tokenize` gives."""
    tokenize = partial(engine.tokenize, escape=escape)
    sizes = list(map(len, texts))
    reach = engine.reach if max(sizes, default=0) > 2 * PIECE else None
    if reach is None and sum(sizes) <= GROUP:
        return tokenize(texts, spans=spans, words=words)

    pieces = [piece for row, text in enumerate(texts) for piece in _cut(row, text, reach, tokenize)]
    groups = ([texts[piece.row][piece.start : piece.stop] for piece in group] for group in _grouped(pieces))
    tokens = Tokens.joined([tokenize(group, spans=spans, words=words) for group in groups])
    return tokens if len(pieces) == len(texts) else _sewn(tokens, pieces)


def _cut(row: int, text: str, reach: int | None, tokenize: Tokenize) -> Iterator[_Piece]:
    """The pieces of a text. Where no seam checks out, the piece goes on."""
    start = lead_in = 0
    if reach is not None:
        for near in range(max(PIECE, reach), len(text) - PIECE, PIECE):
            for seam in _likely_seams(text, near):
                if count := _tokens_before(text[seam - reach : seam], text[seam : seam + reach], tokenize):
                    yield _Piece(row, start, seam, lead_in)
                    start, lead_in = seam - reach, count
                    break
    yield _Piece(row, start, len(text), lead_in)


def _likely_seams(text: str, near: int) -> Iterator[int]:
    for pattern in _LIKELY_SEAMS:
        yield from (match.start() for match in islice(pattern.finditer(text, near, near + PIECE // 2), _TRIES))


def _tokens_before(before: str, after: str, tokenize: Tokenize) -> int:
    """How many tokens precede a seam, or 0 if it is none: if what follows changes them, or goes on with their word."""
    tokens = tokenize([before, before + after], spans=True, words=True)
    assert tokens.spans is not None
    assert tokens.words is not None
    both = tokens.ids.like(np.column_stack([tokens.ids.values, tokens.spans, tokens.words]))
    alone, followed = both[0], both[1]
    count = len(alone)
    is_unchanged = 0 < count < len(followed) and np.array_equal(alone, followed[:count])
    return count if is_unchanged and followed[count, -1] != alone[-1, -1] else 0


def _grouped(pieces: Sequence[_Piece]) -> Iterator[Sequence[_Piece]]:
    first = size = 0
    for number, piece in enumerate(pieces, 1):
        size += piece.stop - piece.start
        if size >= GROUP or number == len(pieces):
            yield pieces[first:number]
            first, size = number, 0


def _sewn(tokens: Tokens, pieces: Sequence[_Piece]) -> Tokens:
    """The tokens of whole texts, from those of their pieces, which are used up."""
    is_kept = np.ones(len(tokens.ids.values), bool)
    for piece, first, stop in zip(pieces, tokens.ids.starts, tokens.ids.offsets[1:], strict=True):
        if piece.lead_in:
            is_kept[first : first + piece.lead_in] = False
            if tokens.spans is not None:
                tokens.spans[first:stop] += piece.start
            if tokens.words is not None:  # The lead-in ends with the same word as the piece before.
                tokens.words[first:stop] += tokens.words[first - 1] - tokens.words[first + piece.lead_in - 1]
    lead_ins = np.array([piece.lead_in for piece in pieces])
    offsets = offsets_of(tokens.ids.lengths - lead_ins)[np.append(lead_ins == 0, True)]
    spans, words = (None if values is None else values.compress(is_kept, 0) for values in (tokens.spans, tokens.words))
    return Tokens(Ragged(tokens.ids.values[is_kept], offsets), spans, words)
