"""Pieces of a text for a vector index."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from typing import Any

import numpy as np
import regex  # type: ignore[import-untyped, unused-ignore]

from hfpad.arrays.ragged import Array
from hfpad.encoding.encoder import Encoder
from hfpad.encoding.holder import setup_of
from hfpad.encoding.texts import text_columns
from hfpad.encoding.words import Words
from hfpad.errors import HfpadError, RowError, check_int, cite
from hfpad.inference.checkpoint import window_of
from hfpad.planning.breaks import Breaks
from hfpad.tokenizer import as_hfpad_tokenizer

Chunk = dict[str, Any]

_EDGE_TOKENS = 5  # at each end of a chunk, at least so many are tokenized again
_SEAM_TOKENS = 2
_GRAPHEME = regex.compile(r"\X")


def chunk(tok: Any, texts: Any, *, max_length: int | None = None, overlap: int = 0) -> Any:
    """For each text, its pieces: `{"text", "start", "end", "tokens"}`, where `text[start:end]` is the piece.

        hfpad.chunk(tok, "It rained. Then it rained some more.", max_length=9)
        # "It rained. " and "Then it rained some more."

    A piece ends at the last paragraph that fits, else at a sentence, a line or a word, and inside a word only if that
    alone is too long. The same holds for a grapheme cluster, such as a flag or a letter with its accents. `tokens` is
    a piece's length when it is tokenized by itself, special tokens included.

    Args:
        max_length: The most tokens in a piece. By default the policy's, else the window that `embed` would use.
        overlap: A piece repeats the whole words at the end of the one before that fit in so many tokens.
    """
    setup = setup_of(as_hfpad_tokenizer(tok), "chunk")
    if max_length is None:
        max_length = setup.asked.max_length or window_of(setup.vocabulary.tokenizer, setup.model_limit)
    if max_length is None:
        raise HfpadError("No limit is known for this tokenizer. Pass max_length.")
    max_length, overlap = check_int("max_length", max_length), check_int("overlap", overlap, minimum=0)
    special = setup.vocabulary.template(1).special_count
    if max_length <= special + overlap:
        raise HfpadError(
            f"max_length={max_length} leaves no room for new text beside {special} special tokens and "
            f"overlap={overlap}. The minimum is {special + overlap + 1}."
        )

    encoder = Encoder(setup)
    [column] = text_columns(texts)
    tokens = encoder.tokenize(column, spans=True)
    assert tokens.spans is not None
    spans, is_local = tokens.ids.like(tokens.spans), setup.vocabulary.engine.context_chars is not None
    cutters = [
        _Cutter(row, text, tokens.ids[row], spans[row], max_length, special, is_local)
        for row, text in enumerate(column)
    ]
    _run_together([cutter.cut(overlap) for cutter in cutters], encoder)
    return cutters[0].chunks if isinstance(texts, str) else [cutter.chunks for cutter in cutters]


def _run_together(steps: Sequence[Generator[str, Array, None]], encoder: Encoder) -> None:
    """Answer each generator's texts with their ids, with one call of the tokenizer for each round."""
    answers: Iterator[tuple[int, Any]] = ((row, None) for row in range(len(steps)))
    while True:
        asked = {}
        for row, ids in answers:
            try:
                asked[row] = steps[row].send(ids)
            except StopIteration:
                continue
        if not asked:
            return
        found = encoder.tokenize(list(asked.values())).ids
        answers = zip(asked, map(found.__getitem__, range(len(asked))), strict=True)


class _Cutter:
    """Cuts one text. The tokens of the whole text suggest where a chunk ends, and `_count` decides whether it fits.

    The methods are generators: they yield a text to get its ids, so that many cutters can share a tokenizer's call.

    Args:
        is_local: Whether the tokenizer looks only at nearby characters.
    """

    def __init__(
        self, row: int, text: str, ids: Array, spans: Array, max_length: int, special: int, is_local: bool
    ) -> None:
        self.chunks: list[Chunk] = []
        self._row, self._text, self._ids, self._is_local = row, text, ids, is_local
        self._starts, self._stops = np.maximum.accumulate(spans.T.astype(np.int64), 1).copy()
        self._room, self._special = max_length - special, special
        self._breaks = Breaks(text)

    def cut(self, overlap: int) -> Generator[str, Array, None]:
        text, start, done = self._text, 0, 0
        while done < len(text):
            found = yield from self._up_to_a_break(start, done)
            if found is None and start < done:  # The overlap gives way to a word that needs the room.
                start = done
                continue
            end, count = found or (yield from self._part_of_a_word(start))
            if not text[done:end].isspace():
                self.chunks.append(
                    {"text": text[start:end], "start": start, "end": end, "tokens": count + self._special}
                )
            start, done = self._overlap_start(start, end, overlap) if overlap else end, end

    def _up_to_a_break(self, start: int, done: int) -> Generator[str, Array, tuple[int, int] | None]:
        """The end and the tokens of the best chunk that goes beyond `done`; None if not even a word fits."""
        limit = self._reach(start, self._room)
        while limit > done:
            last = limit if limit == len(self._text) else self._breaks.best(done, limit)
            if last is None:
                break
            end = self._cluster_start(start, self._breaks.after_space(last, limit))
            if end > done and (count := (yield from self._count(start, end))) <= self._room:
                return end, count
            limit = last if end > last else last - 1
        return None

    def _part_of_a_word(self, start: int) -> Generator[str, Array, tuple[int, int]]:
        """The end and the tokens of a chunk in whose room no break was found."""
        text, limit = self._text, self._reach(start, self._room)
        if (word := self._cluster_start(start, self._breaks.text_start(start, len(text)))) > start:
            return word, 0  # The word may fit without the white space before it.
        # A word can make fewer tokens alone than after a space.
        far = self._reach(start, 2 * self._room + _EDGE_TOKENS)
        end = self._cluster_end(start, self._breaks.word_end(start, far + 1))
        if end <= far and (count := len((yield text[start:end]))) <= self._room:
            return end, count
        limit = min(max(limit, self._cluster_end(start, start + 1)), end)
        while limit > start:
            end = self._inner_break(start, limit)
            if (count := len((yield text[start:end]))) <= self._room:
                return end, count
            limit = end - 1
        raise RowError(
            [self._row], f"has {cite(text[start])}, which alone makes more tokens than a chunk holds. Raise max_length."
        )

    def _inner_break(self, start: int, limit: int) -> int:
        """The last place up to `limit` between runs of letters; else between grapheme clusters; else `limit`."""
        place = np.array([limit - start])
        run = start + int(Words(self._text[start : limit + 1]).widened(place, place)[0][0])
        return next((edge for end in (run, limit) if (edge := self._cluster_start(start, end)) > start), limit)

    def _cluster_start(self, start: int, place: int) -> int:
        """The last edge of a grapheme cluster up to `place`. Flags pair up from the left, so a word is read whole."""
        if place == len(self._text):
            return place
        first = max(start, self._text.rfind(" ", start, place))
        return place + 1 - len(_GRAPHEME.findall(self._text[first : place + 1])[-1])

    def _cluster_end(self, start: int, place: int) -> int:
        """The first edge of a grapheme cluster from `place` on."""
        edge = self._cluster_start(start, place)
        cluster = _GRAPHEME.match(self._text, edge) if edge < place else None
        return cluster.end() if cluster else place

    def _overlap_start(self, start: int, end: int, overlap: int) -> int:
        """Where the first word begins that lies within the last `overlap` tokens of a chunk, other than its first."""
        first = int(self._starts.searchsorted(end)) - overlap
        place = max(int(self._starts[first]) if first > 0 else 0, self._breaks.text_start(start, end) + 1)
        if place < end and not (self._text[place - 1].isspace() or self._text[place].isspace()):
            next_word = self._breaks.word_end(place, end)
            if next_word == end:  # The script may have no spaces.
                within = np.array([1])
                next_word = place - 1 + int(Words(self._text[place - 1 : end]).widened(within, within)[1][0])
            place = next_word
        return min(self._cluster_end(start, self._breaks.text_start(min(place, end), end)), end)

    def _reach(self, start: int, tokens: int) -> int:
        """Up to where so many of the whole text's tokens reach from `start`."""
        beyond = int(self._stops.searchsorted(start, "right")) + tokens
        return int(self._starts[beyond]) if beyond < len(self._starts) else len(self._text)

    def _count(self, start: int, end: int) -> Generator[str, Array, int]:
        """How many tokens a piece makes alone.

        Only its edges can differ from the whole text's tokens, so it is tokenized without its middle, from one space
        to another. If the ids at that seam are not the whole text's, the piece is tokenized whole.
        """
        text, ids = self._text, self._ids
        if end - start == len(text):
            return len(ids)
        first, after = self._stops.searchsorted((start, end), "right").tolist()
        if self._is_local and after - first > 4 * _EDGE_TOKENS:
            left = self._at_a_space(range(first + _EDGE_TOKENS, after - _EDGE_TOKENS))
            right = self._at_a_space(range(after - _EDGE_TOKENS, left or after, -1))
            if left and right:
                edges = yield text[start : self._stops[left - 1]] + text[self._stops[right - 1] : end]
                seam = ids[left - _SEAM_TOKENS : left].tobytes() + ids[right : right + _SEAM_TOKENS].tobytes()
                if seam in edges.astype(ids.dtype).tobytes():
                    return len(edges) + right - left
        return len((yield text[start:end]))

    def _at_a_space(self, tokens: range) -> int | None:
        """The first of these tokens that follows a single space between two words."""
        for token in tokens:
            place = int(self._stops[token - 1])
            around = self._text[place - 1 : place + 2]
            if around[1:2] == " " and len(around.split()) == 2 and self._stops[token] > place + 1:
                return token
        return None
