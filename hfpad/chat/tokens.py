"""The texts of rows to ids and targets, with no control token but the ones that were left whole."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from hfpad.arrays.ragged import Array
from hfpad.chat.rendering import any_of
from hfpad.chat.transcripts import Transcript
from hfpad.encoding.vocabulary import Vocabulary
from hfpad.errors import HfpadError

_CHARACTERS_AT_ONCE = 2_000_000  # The engine keeps about 100 bytes for each token of a call.


@dataclass(frozen=True, eq=False)
class ChatRow:
    """One row.

    Attributes:
        cuts: For each trained reply, the number of tokens through its stop, and the ids that follow a last turn.
    """

    ids: Array
    is_target: Array
    cuts: Sequence[tuple[int, Array]] = ()

    def __len__(self) -> int:
        return len(self.ids)

    def within(self, limit: int) -> ChatRow | None:
        """The row up to its last trained reply that fits, or None if none does."""
        if len(self) <= limit:
            return self
        for stop, trailer in reversed(self.cuts):
            if stop + len(trailer) <= limit:
                is_target = np.append(self.is_target[:stop], np.zeros(len(trailer), bool))
                return ChatRow(np.append(self.ids[:stop], trailer), is_target)
        return None


class ChatTokenizer:
    """Tokenizes many transcripts in one call to the engine."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._control = any_of(vocabulary.controls)
        self._trailers: dict[tuple[str, str], Array] = {}

    def __call__(self, transcripts: Sequence[tuple[Transcript, str]]) -> list[ChatRow | HfpadError]:
        """For each transcript and its escape character, a row, or the reason why it cannot be one."""
        groups = np.cumsum([len(transcript.text) for transcript, _ in transcripts]) // _CHARACTERS_AT_ONCE
        edges = [0, *(np.flatnonzero(np.diff(groups)) + 1).tolist(), len(transcripts)]
        return [row for start, stop in pairwise(edges) for row in self._group(transcripts[start:stop])]

    def _group(self, transcripts: Sequence[tuple[Transcript, str]]) -> list[ChatRow | HfpadError]:
        texts = [transcript.text.replace(escape, "") for transcript, escape in transcripts]
        has_spans = any(transcript.targets for transcript, _ in transcripts)
        try:
            tokens = self._vocabulary.tokenize(texts, escape=False, spans=has_spans)
            spans = [None] * len(texts) if tokens.spans is None else tokens.ids.like(tokens.spans)
            return [self._row(*given, tokens.ids[n], spans[n]) for n, given in enumerate(transcripts)]
        except HfpadError as error:
            if len(transcripts) == 1:
                return [HfpadError(getattr(error, "problem", str(error)))]
            half = len(transcripts) // 2
            return self._group(transcripts[:half]) + self._group(transcripts[half:])

    def _row(self, transcript: Transcript, escape: str, ids: Array, spans: Array | None) -> ChatRow:
        text = transcript.text
        escapes = [match.start() for match in re.finditer(escape, text)]

        def unescaped(places: Sequence[int] | Sequence[tuple[int, int]]) -> Array:
            return np.array(places, np.int64) - np.searchsorted(escapes, places)

        own = [match for match in self._control.finditer(text) if not text.startswith(escape, match.end())]
        expected = [self._vocabulary.controls[match[0]] for match in own]
        if self._is_forged(ids, expected, text.replace(escape, "")):
            bounds = unescaped([0, *(edge for match in own for edge in match.span()), len(text)])
            ids, spans = self._around_controls(text.replace(escape, ""), bounds, expected, has_spans=spans is not None)
        if spans is None or not transcript.targets:
            return ChatRow(ids, np.zeros(len(ids), bool))

        # A token is a target if it shares a character with one. RoBERTa trims a lone space to the empty span after it.
        starts, stops = np.minimum(spans[:, 0], spans[:, 1] - 1), spans[:, 1]
        low, high = unescaped(sorted(transcript.targets)).T
        following = np.searchsorted(np.maximum.accumulate(high), starts, "right")
        is_target = np.append(low, len(text))[following] < stops
        lengths = np.searchsorted(np.maximum.accumulate(starts), unescaped([r.stop for r in transcript.replies]))
        trailers = (self._trailer(reply.ending.stop, reply.ending.trailer) for reply in transcript.replies)
        return ChatRow(ids, is_target, list(zip(lengths.tolist(), trailers, strict=True)))

    def _trailer(self, stop: str, trailer: str) -> Array:
        """The ids of a trailer where it follows its stop."""
        if (stop, trailer) not in self._trailers:
            ids = self._vocabulary.tokenize([stop, stop + trailer], escape=False).ids
            self._trailers[stop, trailer] = ids[1][len(ids[0]) :]
        return self._trailers[stop, trailer]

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
        if spans is not None:
            moved = spans + bounds[::2][between.ids.row_numbers(), None]
            spans = np.insert(moved, seams, bounds[1:-1].reshape(-1, 2), 0)
        return np.insert(between.ids.values, seams, control_ids), spans
