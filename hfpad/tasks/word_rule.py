"""How a tagger's training data was split into words, so that raw text can be split alike."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import chain
from typing import Any

from hfpad.encoding.words import Words, is_hangul, is_unspaced
from hfpad.errors import HfpadError, cite

CONFIG_KEY = "hfpad_words"

_LONGEST_KEPT = 6
_INNER_MARK = re.compile(r"(?<=[^\W\d_])([^\w\s]|_)(?=[^\W\d_])")
_LETTERS = re.compile(r"[^\W\d_]+")
_ABBREVIATION = re.compile(
    r"[B-DF-HJ-NP-TV-XZ]?[b-df-hj-np-tv-xz]+"  # no vowel, and not in capitals: "Mr" and "bzw", but not "BBC"
    r"|(?i:co|corp|inc|bros|dept|univ|assn|ave|prof|gov|sen|rep|rev|gen|col|capt|esq|etc|ext|vol|feb|apr|aug|sept|oct|nov|dec)"
)
_BEFORE_PUNCTUATION = re.compile(r"[1-9][.,;:!?)]")  # the shape of any word at the end of a clause
_LONGEST_MEAN_WORD = 5  # in a script without spaces, runs of more letters than this are phrases


@dataclass(frozen=True)
class WordRule:
    """The defaults are for English, and for a model whose training data is not known.

    A rule is saved with the model, so one that is learned holds no word of the training data.

    Attributes:
        all_pieces: Whether every piece of a word was labelled, or only its first.
        joiners: The marks that join letters into one word, as in "anne-marie".
        kept_whole: Short words that hold other marks, in lower case: "st.", "'s". Only release 0.2.0 learned them.
        kept_shapes: The shapes of such words; see `_shape`.
        joins_syllables: Whether words have several characters of Hangul, or of a script without spaces.
        task: The name of the task that made the labels. Releases up to 0.2.0 did not save it.
    """

    all_pieces: bool = False
    joiners: str = "-'"
    kept_whole: Sequence[str] = ("'s", "co.", "corp.", "inc.", "jr.", "ltd.", "mt.", "sr.", "st.", "u.k.", "u.s.")
    kept_shapes: Sequence[str] = ()
    joins_syllables: bool = True
    task: str | None = None

    @classmethod
    def learn(cls, sentences: Sequence[Sequence[str]]) -> WordRule:
        """The rule that fits a training set. A shape is kept if it is more often one word than several in a row."""
        words, counts, inner = Counter(chain.from_iterable(sentences)), Counter[str](), Counter[str]()
        for word, count in words.items():
            counts[_folded(word)] += count
            inner.update(dict.fromkeys(_INNER_MARK.findall(_folded(word)), count))
        joiners = "".join(sorted(mark for mark in inner if inner[mark] >= counts[mark]))
        rule = cls(False, joiners, (), (), any(sum(map(_is_syllable, word)) > 1 for word in counts))
        votes = Counter[str]()
        for word, count in words.items():
            if (shape := _shape(word)) and len(rule.split(word)) > 1:
                votes[shape] += count
        for run, count in Counter(chain.from_iterable(map(_short_runs, sentences))).items():
            votes[_shape(run)] -= count
        return replace(rule, kept_shapes=sorted(+votes))

    @property
    def is_of_spans(self) -> bool:
        """Whether a `B-` tag opens an entity even inside a word."""
        return self.all_pieces and self.task == "spans"

    @property
    def breaks_at_words(self) -> bool:
        """Whether the windows of training began and ended between words."""
        return self.task == "token_classification"

    def without_words(self) -> WordRule:
        """The nearest rule that has only shapes."""
        shapes = {shape for shape in map(_shape, self.kept_whole) if shape and not _BEFORE_PUNCTUATION.fullmatch(shape)}
        return replace(self, kept_whole=(), kept_shapes=sorted({*self.kept_shapes, *shapes}))

    @classmethod
    def saved_in(cls, config: Any) -> WordRule | None:
        return cls.of(getattr(config, CONFIG_KEY, None))

    @classmethod
    def of(cls, saved: Any) -> WordRule | None:
        try:
            return None if saved is None else cls(**saved)
        except TypeError:
            raise HfpadError(f"config.{CONFIG_KEY} cannot be {cite(saved)}. Upgrade hfpad, or delete it.") from None

    def save_in(self, config: Any) -> None:
        saved = {"all_pieces": True, "task": self.task} if self.all_pieces else asdict(self)
        setattr(config, CONFIG_KEY, {name: value for name, value in saved.items() if value is not None})

    def split(self, text: str) -> list[tuple[int, int]]:
        """The start and stop of each word: `"St. Louis, o'clock"` has `St.`, `Louis`, `,` and `o'clock`."""
        return list(self._joined(text, Words(text).spans()))

    def _joined(self, text: str, parts: list[tuple[int, int]]) -> Iterator[tuple[int, int]]:
        words, shapes, first = set(self.kept_whole), set(self.kept_shapes), 0

        def touches(number: int) -> bool:
            return number < len(parts) and parts[number - 1][1] == parts[number][0]

        def spelt(first: int, last: int) -> str:
            return text[parts[first][0] : parts[last][1]]

        def is_kept(first: int, last: int) -> bool:
            return _folded(spelt(first, last)) in words or _shape(spelt(first, last)) in shapes

        def is_letter(number: int) -> bool:
            letter = text[parts[number][0]]
            return self.joins_syllables if _is_syllable(letter) else letter.isalnum()

        def joins(mark: int) -> bool:
            if not (touches(mark + 1) and is_letter(mark + 1)) or is_kept(mark, mark + 1):
                return False
            is_number = text[parts[mark][0] - 1].isdigit() and text[parts[mark][1]].isdigit()
            return _folded(spelt(mark, mark)) in self.joiners + ".,:" * is_number

        while first < len(parts):
            last = first
            while is_letter(last) and touches(last + 1) and (is_letter(last + 1) or joins(last + 1)):
                last += 1 if is_letter(last + 1) else 2
            further = last + 1
            while touches(further) and parts[further][1] - parts[first][0] <= _LONGEST_KEPT:
                last, further = further if is_kept(first, further) else last, further + 1
            yield parts[first][0], parts[last][1]
            first = last + 1


OF_SPANS = WordRule(all_pieces=True, task="spans")


def hides_its_words(text: str) -> bool:
    """True for Chinese, Japanese or Thai as people write it. A name in such a script, amid other words, is one word."""
    runs = [size for part in text.split() if (size := sum(map(is_unspaced, part)))]
    is_all_one_run = len(runs) == 1 and runs[0] > 1 and 2 * runs[0] > sum(map(str.isalpha, text))
    return is_all_one_run or sum(runs) > _LONGEST_MEAN_WORD * len(runs)


def _shape(word: str) -> str:
    """A short word's marks, with a number for each run of letters: its length, or 0 for an abbreviation.

    "c++" -> "1++", "e.g." -> "1.1.", "Mrs." -> "0.". One mark that is repeated, as in "...", is "repeated".
    Other words have the shape "".
    """
    if len(word) > _LONGEST_KEPT or word.isalnum() or any(map(str.isdigit, word)):
        return ""
    if not _LETTERS.search(word):
        return "repeated" if len(word) > len(set(word)) == 1 and word[0] in ".-!?*=_" else ""
    return _folded(_LETTERS.sub(lambda run: str(_size(run[0])), word))


def _size(letters: str) -> int:
    return 0 if len(letters) > 1 and _ABBREVIATION.fullmatch(letters) else len(letters)


def _short_runs(words: Sequence[str]) -> Iterator[str]:
    """Each run of several words that could be taken for one short word, if it were written without spaces."""
    for first, run in enumerate(words):
        for word in words[first + 1 : first + _LONGEST_KEPT]:
            if len(run + word) > _LONGEST_KEPT or (run[-1] + word[0]).isalnum():
                break
            run += word
            yield run


def _is_syllable(character: str) -> bool:
    return is_unspaced(character) or is_hangul(character)


def _folded(word: str) -> str:
    return word.lower().replace("’", "'")
