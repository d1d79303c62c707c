"""The texts of rows to ids and targets, with no control token but the ones that were left whole."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from hfpad.arrays.ragged import Array
from hfpad.chat.rendering import Conversation, any_of
from hfpad.chat.row_texts import RowText
from hfpad.encoding.media_items import MediaItem
from hfpad.encoding.vocabulary import Vocabulary
from hfpad.errors import HfpadError

_NO_TOKEN = -1
_CHARACTERS_AT_ONCE = 2_000_000  # The engine keeps about 100 bytes for each token of a call.


@dataclass(frozen=True, eq=False)
class ChatRow:
    """One row.

    Attributes:
        weights: For each token, its weight in the loss, which is 0 if it is no target.
        cuts: For each trained reply, the number of tokens through its stop, and the ids that follow a last turn.
        media: The images and clips whose tokens it holds.
    """

    ids: Array
    weights: Array
    cuts: Sequence[tuple[int, Array]] = ()
    media: Sequence[MediaItem] = ()

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def is_target(self) -> Array:
        return self.weights > 0

    def within(self, limit: int) -> ChatRow | None:
        """The row up to its last trained reply that fits, or None if none does."""
        if len(self) <= limit:
            return self
        for stop, suffix in reversed(self.cuts):
            if stop + len(suffix) <= limit:
                return ChatRow(np.append(self.ids[:stop], suffix), np.pad(self.weights[:stop], (0, len(suffix))))
        return None


class ChatTokenizer:
    """Tokenizes the texts of many rows in one call to the engine."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._control = any_of(vocabulary.controls)
        self._suffixes: dict[tuple[str, str], Array] = {}

    def __call__(self, rows: Sequence[tuple[RowText, Conversation]]) -> list[ChatRow | HfpadError]:
        """For each row's text and its conversation, a row, or the reason why it cannot be one."""
        row_texts = [(row_text, chat.escape) for row_text, chat in rows]
        groups = np.cumsum([len(row_text.text) for row_text, _ in row_texts]) // _CHARACTERS_AT_ONCE
        edges = [0, *(np.flatnonzero(np.diff(groups)) + 1).tolist(), len(row_texts)]
        return [row for start, stop in pairwise(edges) for row in self._group(row_texts[start:stop])]

    def _group(self, row_texts: Sequence[tuple[RowText, str]]) -> list[ChatRow | HfpadError]:
        texts = [row_text.text.replace(escape, "") for row_text, escape in row_texts]
        has_spans = any(row_text.targets for row_text, _ in row_texts)
        try:
            tokens = self._vocabulary.tokenize(texts, escape=False, spans=has_spans)
            spans = [None] * len(texts) if tokens.spans is None else tokens.ids.like(tokens.spans)
            return [self._row(*given, tokens.ids[n], spans[n]) for n, given in enumerate(row_texts)]
        except HfpadError as error:
            if len(row_texts) == 1:
                return [HfpadError(getattr(error, "problem", str(error)))]
            half = len(row_texts) // 2
            return self._group(row_texts[:half]) + self._group(row_texts[half:])

    def _row(self, row_text: RowText, escape: str, ids: Array, spans: Array | None) -> ChatRow:
        text = row_text.text
        escapes = [match.start() for match in re.finditer(escape, text)]

        def unescaped(places: Sequence[int] | Sequence[tuple[int, int]]) -> Array:
            return np.array(places, np.int64) - np.searchsorted(escapes, places)

        own = [match for match in self._control.finditer(text) if not text.startswith(escape, match.end())]
        expected = [self._vocabulary.controls[match[0]] for match in own]
        plain = text.replace(escape, "")
        # No setting splits an added token that is not special, so the text is broken at its escape.
        breaks = [at for n, at in enumerate(escapes) if self._ordinary_token.match(plain, at - n - 1)]
        if breaks or self._is_forged(ids, expected, plain):
            seams = [(*match.span(), number) for match, number in zip(own, expected, strict=True)]
            seams = sorted([*seams, *((at, at, _NO_TOKEN) for at in breaks)])
            bounds = unescaped([0, *(edge for seam in seams for edge in seam[:2]), len(text)])
            ids, spans = self._around_controls(plain, bounds, [seam[2] for seam in seams], has_spans=spans is not None)
        if spans is None or not row_text.targets:
            return ChatRow(ids, np.zeros(len(ids), np.float32))

        # A token is a target if it shares a character with one. RoBERTa trims a lone space to the empty span after it.
        starts, stops = np.minimum(spans[:, 0], spans[:, 1] - 1), spans[:, 1]
        targets = sorted(row_text.targets)
        low, high = unescaped([target[:2] for target in targets]).T
        following = np.searchsorted(np.maximum.accumulate(high), starts, "right")
        is_target = np.append(low, len(text))[following] < stops
        weights = np.array([*(target[2] for target in targets), 0], np.float32)[following] * is_target
        lengths = np.searchsorted(np.maximum.accumulate(starts), unescaped([r.stop for r in row_text.replies]))
        suffixes = (self._suffix(reply.ending.stop, reply.ending.suffix) for reply in row_text.replies)
        return ChatRow(ids, weights, list(zip(lengths.tolist(), suffixes, strict=True)))

    @cached_property
    def _ordinary_token(self) -> re.Pattern[str]:
        """Matches the added tokens that are not special."""
        return any_of(self._vocabulary.tokenizer.get_added_vocab().keys() - self._vocabulary.controls.keys())

    def _suffix(self, stop: str, suffix: str) -> Array:
        """The ids of a suffix where it follows its stop."""
        if (stop, suffix) not in self._suffixes:
            ids = self._vocabulary.tokenize([stop, stop + suffix], escape=False).ids
            self._suffixes[stop, suffix] = ids[1][len(ids[0]) :]
        return self._suffixes[stop, suffix]

    def _is_forged(self, ids: Array, expected: list[int], text: str) -> bool:
        """Whether the control tokens are other than those left whole, also after the tokenizer's normalizer."""
        found, tokenizer = ids[self._vocabulary.is_control[ids]], self._vocabulary.tokenizer
        if found.tolist() == expected:
            return False
        if tokenizer.unk_token is None or tokenizer.unk_token in text:
            return True
        return bool(found[found != tokenizer.unk_token_id].tolist() != expected)  # An unknown character forges nothing.

    def _around_controls(
        self, text: str, bounds: Array, control_ids: list[int], *, has_spans: bool
    ) -> tuple[Array, Array | None]:
        """Tokenize what lies between the template's control tokens as plain text."""
        texts = [text[start:stop] for start, stop in pairwise(bounds)][::2]
        between = self._vocabulary.tokenize(texts, escape=True, spans=has_spans)
        seams, spans = between.ids.offsets[1:-1], between.spans
        ids = np.insert(between.ids.values, seams, control_ids)
        if spans is not None:
            moved = spans + bounds[::2][between.ids.row_numbers(), None]
            spans = np.insert(moved, seams, bounds[1:-1].reshape(-1, 2), 0)[ids != _NO_TOKEN]
        return ids[ids != _NO_TOKEN], spans
