"""How a tagger's training data was split into words, so that raw text can be split alike."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from hfpad.encoding.words import Words, is_hangul, is_unspaced
from hfpad.errors import HfpadError, show

CONFIG_KEY = "hfpad_words"

_MOST_KEPT, _LONGEST_KEPT = 200, 6
_INNER_MARK = re.compile(r"(?<=[^\W\d_])([^\w\s]|_)(?=[^\W\d_])")
_LONGEST_MEAN_WORD = 5  # in a script without spaces, runs of more letters than this are phrases


@dataclass(frozen=True)
class WordRule:
    """The defaults are for English, and for a model whose training data is not known.

    Attributes:
        all_pieces: Whether every piece of a word was labelled, or only its first.
        joiners: The marks that join letters into one word, as in "anne-marie".
        kept_whole: Short words that hold other marks, in lower case: "st.", "'s".
        joins_syllables: Whether words have several characters of Hangul, or of a script without spaces.
    """

    all_pieces: bool = False
    joiners: str = "-'"
    kept_whole: Sequence[str] = ("'s", "co.", "corp.", "inc.", "jr.", "ltd.", "mt.", "sr.", "st.", "u.k.", "u.s.")
    joins_syllables: bool = True

    @classmethod
    def learn(cls, words: Mapping[str, int]) -> WordRule:
        """The rule that fits the words of a training set, given with their counts."""
        counts, inner = Counter[str](), Counter[str]()
        for word, count in words.items():
            counts[_folded(word)] += count
            inner.update(dict.fromkeys(_INNER_MARK.findall(_folded(word)), count))
        joiners = "".join(sorted(mark for mark in inner if inner[mark] >= counts[mark]))
        rule = cls(False, joiners, (), any(sum(map(_is_syllable, word)) > 1 for word in counts))
        short = (word for word, _ in counts.most_common() if len(word) <= _LONGEST_KEPT and not word.isalnum())
        split = [word for word in short if not any(map(str.isdigit, word)) and len(rule.split(word)) > 1]
        return replace(rule, kept_whole=sorted(split[:_MOST_KEPT]))

    @classmethod
    def saved_in(cls, config: Any) -> WordRule | None:
        saved = getattr(config, CONFIG_KEY, None)
        try:
            return None if saved is None else cls(**saved)
        except TypeError:
            raise HfpadError(f"config.{CONFIG_KEY} cannot be {show(saved)}. Upgrade hfpad, or delete it.") from None

    def save_in(self, config: Any) -> None:
        setattr(config, CONFIG_KEY, {"all_pieces": True} if self.all_pieces else asdict(self))

    def split(self, text: str) -> list[tuple[int, int]]:
        """The start and stop of each word: `"St. Louis, o'clock"` has `St.`, `Louis`, `,` and `o'clock`."""
        joins_unspaced = self.joins_syllables and has_spaced_words(text)
        return list(self._joined(text, Words(text).spans(), joins_unspaced))

    def _joined(self, text: str, parts: list[tuple[int, int]], joins_unspaced: bool) -> Iterator[tuple[int, int]]:
        kept, first = set(self.kept_whole), 0

        def touches(number: int) -> bool:
            return number < len(parts) and parts[number - 1][1] == parts[number][0]

        def spelt(first: int, last: int) -> str:
            return _folded(text[parts[first][0] : parts[last][1]])

        def is_letter(number: int) -> bool:
            letter = text[parts[number][0]]
            if not _is_syllable(letter):
                return letter.isalnum()
            return self.joins_syllables if is_hangul(letter) else joins_unspaced

        def joins(mark: int) -> bool:
            if not (touches(mark + 1) and is_letter(mark + 1)) or spelt(mark, mark + 1) in kept:
                return False
            is_number = text[parts[mark][0] - 1].isdigit() and text[parts[mark][1]].isdigit()
            return spelt(mark, mark) in self.joiners + ".,:" * is_number

        while first < len(parts):
            last = first
            while is_letter(last) and touches(last + 1) and (is_letter(last + 1) or joins(last + 1)):
                last += 1 if is_letter(last + 1) else 2
            further = last + 1
            while touches(further) and parts[further][1] - parts[first][0] <= _LONGEST_KEPT:
                last, further = further if spelt(first, further) in kept else last, further + 1
            yield parts[first][0], parts[last][1]
            first = last + 1


def has_spaced_words(text: str) -> bool:
    """False for Chinese, Japanese or Thai as people write it, where nothing shows where a word ends."""
    runs = [size for part in text.split() if (size := sum(map(is_unspaced, part)))]
    return not runs or (len(runs) > 1 and sum(runs) <= _LONGEST_MEAN_WORD * len(runs))


def _is_syllable(character: str) -> bool:
    return is_unspaced(character) or is_hangul(character)


def _folded(word: str) -> str:
    return word.lower().replace("’", "'")
