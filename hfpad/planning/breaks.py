"""Where to cut a text that people will read: at a paragraph, else a sentence, else a line, else a word."""

from __future__ import annotations

import re
from bisect import bisect_right

_CLOSERS = "\"'’”»)\\]）」』*_"
_PARAGRAPH = re.compile(r"\n[^\S\n]*\n\s*|\u2029\s*")
_STOP = re.compile(rf"[.!?…।॥؟۔።։。！？](?:(?<=[。！？])[。！？{_CLOSERS}]*|[{_CLOSERS}]*(?=\s))")
_ABBREVIATION = re.compile(r"\b(?:\w|[A-Z][a-z]|Mrs|Prof)\.$")
_SPACE = re.compile(r"\s*")
_LAST_LINE_END = re.compile(r".*\S(?=[^\S\n]*\n)", re.DOTALL)
_LAST_WORD_END = re.compile(r".*\S(?=\s)", re.DOTALL)
_WORD = re.compile(r"\s*\S*")


class Breaks:
    """The breaks of one text. A break is the place after a paragraph's, sentence's, line's or word's last character."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._paragraphs = [self._before_space(match.start()) for match in _PARAGRAPH.finditer(text)]
        self._stops = [match.end() for match in _STOP.finditer(text)]

    def best(self, after: int, limit: int) -> int | None:
        """The last break of the strongest kind with `after < place <= limit`. None inside one long word."""
        if paragraphs := _between(self._paragraphs, after, limit):
            return paragraphs[-1]
        if stops := _between(self._stops, after, limit):
            return next(filter(self._ends_sentence, reversed(stops)), stops[-1])
        for pattern in (_LAST_LINE_END, _LAST_WORD_END):
            if match := pattern.match(self._text, after, limit + 1):
                return match.end()
        return None

    def after_space(self, place: int, limit: int) -> int:
        """Where the white space at a break ends, or `limit` if that is sooner. An indent stays with its line."""
        stop = _end(_SPACE, self._text, place, limit + 1)
        newline = self._text.rfind("\n", place, stop)
        return min(stop if newline < 0 or stop == len(self._text) else newline + 1, limit)

    def text_start(self, place: int, limit: int) -> int:
        """The first place from this one on that is no white space, or `limit` if that is sooner."""
        return _end(_SPACE, self._text, place, limit)

    def word_end(self, place: int, limit: int) -> int:
        """Where the word at or after a place ends, or `limit` if that is sooner."""
        return _end(_WORD, self._text, place, limit)

    def _before_space(self, place: int) -> int:
        while place and self._text[place - 1].isspace():
            place -= 1
        return place

    def _ends_sentence(self, place: int) -> bool:
        """False for the stop of "Dr. Who", and for one before a word in lower case."""
        following = self.text_start(place, place + 80)
        is_abbreviation = _ABBREVIATION.search(self._text, max(place - 5, 0), place)
        return not is_abbreviation and not self._text[following : following + 1].islower()


def _between(places: list[int], after: int, limit: int) -> list[int]:
    return places[bisect_right(places, after) : bisect_right(places, limit)]


def _end(pattern: re.Pattern[str], text: str, place: int, limit: int) -> int:
    match = pattern.match(text, place, limit)
    return match.end() if match else place
