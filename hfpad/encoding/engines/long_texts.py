"""Tokenizes large inputs in pieces, so that memory is proportional to the output.

The backend holds over a hundred bytes for each character that it is working on. So it gets batches of bounded size,
and a long text is split between words. Each piece overlaps the one before, and the tokens of the overlap are dropped.
Whatever a tokenizer does at the start of a text, such as adding a space, then affects only dropped tokens.

    piece 0   The Mumbai local at
    piece 1              local at| rush hour is        | is the split point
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

PIECE_CHARS = 16_384
"""The approximate length of a piece."""

BATCH_CHARS = 1_000_000
"""An engine gets about this many characters at once."""

_SPLIT_PATTERNS = (re.compile(r"(?<=\w) "), re.compile(r"(?<=\S)[ \n]"), re.compile(r"(?<=\w)[,.;:，。、]"))
_TRIES_PER_PATTERN = 3

Tokenize = Callable[..., Tokens]


@dataclass(frozen=True)
class _Piece:
    """Characters `start` up to `stop` of a text. The first `overlap` tokens belong to the piece before."""

    row: int
    start: int
    stop: int
    overlap: int = 0


def tokenize_in_pieces(engine: Engine, texts: Sequence[str], *, escape: bool, spans: bool, words: bool) -> Tokens:
    """The result of `engine.tokenize`, computed in pieces."""
    tokenize = partial(engine.tokenize, escape=escape)
    sizes = list(map(len, texts))
    context_chars = engine.context_chars if max(sizes, default=0) > 2 * PIECE_CHARS else None
    if context_chars is None and sum(sizes) <= BATCH_CHARS:
        return tokenize(texts, spans=spans, words=words)

    pieces = [piece for row, text in enumerate(texts) for piece in _split(row, text, context_chars, tokenize)]
    groups = ([texts[piece.row][piece.start : piece.stop] for piece in group] for group in _batches(pieces))
    tokens = Tokens.joined([tokenize(group, spans=spans, words=words) for group in groups])
    return tokens if len(pieces) == len(texts) else _stitch(tokens, pieces)


def _split(row: int, text: str, context: int | None, tokenize: Tokenize) -> Iterator[_Piece]:
    """Split a text into pieces. Where no safe split point is found, the piece grows longer."""
    start = overlap = 0
    if context is not None:
        for near in range(max(PIECE_CHARS, context), len(text) - PIECE_CHARS, PIECE_CHARS):
            for at in _candidate_splits(text, near):
                if count := _tokens_before_split(text[at - context : at], text[at : at + context], tokenize):
                    yield _Piece(row, start, at, overlap)
                    start, overlap = at - context, count
                    break
    yield _Piece(row, start, len(text), overlap)


def _candidate_splits(text: str, near: int) -> Iterator[int]:
    for pattern in _SPLIT_PATTERNS:
        matches = pattern.finditer(text, near, near + PIECE_CHARS // 2)
        yield from (match.start() for match in islice(matches, _TRIES_PER_PATTERN))


def _tokens_before_split(before: str, after: str, tokenize: Tokenize) -> int:
    """The number of tokens in `before`, or 0 if splitting is unsafe: `after` changes them or continues their word."""
    tokens = tokenize([before, before + after], spans=True, words=True)
    assert tokens.spans is not None
    assert tokens.words is not None
    both = tokens.ids.like(np.column_stack([tokens.ids.values, tokens.spans, tokens.words]))
    alone, followed = both[0], both[1]
    count = len(alone)
    is_unchanged = 0 < count < len(followed) and np.array_equal(alone, followed[:count])
    return count if is_unchanged and followed[count, -1] != alone[-1, -1] else 0


def _batches(pieces: Sequence[_Piece]) -> Iterator[Sequence[_Piece]]:
    first = size = 0
    for number, piece in enumerate(pieces, 1):
        size += piece.stop - piece.start
        if size >= BATCH_CHARS or number == len(pieces):
            yield pieces[first:number]
            first, size = number, 0


def _stitch(tokens: Tokens, pieces: Sequence[_Piece]) -> Tokens:
    """Join the tokens of pieces into those of whole texts. This overwrites the offsets and word ids in `tokens`."""
    is_kept = np.ones(len(tokens.ids.values), bool)
    for piece, first, stop in zip(pieces, tokens.ids.starts, tokens.ids.offsets[1:], strict=True):
        if piece.overlap:
            is_kept[first : first + piece.overlap] = False
            if tokens.spans is not None:
                tokens.spans[first:stop] += piece.start
            if tokens.words is not None:  # The overlap ends with the same word as the piece before.
                tokens.words[first:stop] += tokens.words[first - 1] - tokens.words[first + piece.overlap - 1]
    overlaps = np.array([piece.overlap for piece in pieces])
    offsets = offsets_of(tokens.ids.lengths - overlaps)[np.append(overlaps == 0, True)]
    spans, words = (None if values is None else values.compress(is_kept, 0) for values in (tokens.spans, tokens.words))
    return Tokens(Ragged(tokens.ids.values[is_kept], offsets), spans, words)
