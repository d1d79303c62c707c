"""Where words begin and end, read from the text itself.

A tokenizer's word ids will not do: for SentencePiece a word runs from space to space, which takes in the comma after
it, and in Chinese or Japanese the whole sentence.
"""

from __future__ import annotations

import unicodedata
from functools import cache

import numpy as np

from hfpad.arrays.ragged import Array

_SPACE, _LETTER, _MARK, _UNSPACED, _HANGUL, _OTHER = range(6)
_UNSPACED_SCRIPTS = ("CJK", "IDEOGRAPHIC", "HIRAGANA", "KATAKANA", "THAI", "LAO ", "KHMER", "MYANMAR", "TIBETAN")


class Words:
    """The words of a text. One is a run of letters and digits; any other character stands alone.

    So does each character of a script that is written without spaces, and each syllable of Hangul, where a particle
    follows its noun with no space. A combining mark goes with what it follows.
    """

    def __init__(self, text: str) -> None:
        codes, which = np.unique(np.frombuffer(text.encode("utf-32-le"), np.uint32), return_inverse=True)
        kinds = np.array([_kind(chr(code)) for code in codes.tolist()], np.int8)[which]
        places = np.arange(len(text) + 1)
        is_mark = kinds == _MARK
        bases = kinds[_last(~is_mark)] if len(text) else kinds

        # Everything below is indexed by the place before a character.
        is_edge = np.ones(len(places), bool)
        is_edge[1:-1] = ~(is_mark[1:] | (kinds[1:] == _LETTER) & (bases[:-1] == _LETTER))
        self._word_start, self._word_stop = _last(is_edge), _next(is_edge)
        self._text_start = _next(np.append(kinds != _SPACE, True))
        self._text_stop = _last(np.append(True, kinds != _SPACE))

    def spans(self) -> list[tuple[int, int]]:
        """The start and stop of each word."""
        places = np.arange(len(self._word_start) - 1)
        starts = np.flatnonzero((self._word_start[:-1] == places) & (self._text_start[:-1] == places))
        return list(zip(starts.tolist(), self._word_stop[starts + 1].tolist(), strict=True))

    def trimmed(self, starts: Array, stops: Array) -> tuple[Array, Array]:
        """Spans without the white space at their ends. One of nothing else ends up with `stop <= start`."""
        return self._text_start[starts], self._text_stop[stops]

    def widened(self, starts: Array, stops: Array) -> tuple[Array, Array]:
        """Spans that begin and end at the edges of words."""
        return self._word_start[starts], self._word_stop[stops]


def is_unspaced(character: str) -> bool:
    """Whether it is a letter of a script that is written without spaces."""
    return _kind(character) == _UNSPACED


def is_hangul(character: str) -> bool:
    return _kind(character) == _HANGUL


def _last(flags: Array) -> Array:
    """For each place, the nearest flagged one at or before it."""
    return np.maximum.accumulate(np.where(flags, np.arange(len(flags)), 0))


def _next(flags: Array) -> Array:
    return len(flags) - 1 - _last(flags[::-1])[::-1]


@cache
def _kind(character: str) -> int:
    if character.isspace():
        return _SPACE
    name = unicodedata.name(character, "").removeprefix("HALFWIDTH ")
    # A syllable of Hangul that is decomposed goes on with a vowel and a final consonant.
    if unicodedata.category(character).startswith("M") or name.startswith(("HANGUL JUNGSEONG", "HANGUL JONGSEONG")):
        return _MARK
    if not character.isalnum():
        return _OTHER
    return _HANGUL if name.startswith("HANGUL") else _UNSPACED if name.startswith(_UNSPACED_SCRIPTS) else _LETTER
