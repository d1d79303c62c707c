"""A file's bytes as text, whole or line by line."""

from __future__ import annotations

import codecs
import io
import json
import os
import re
import sys
from collections.abc import Iterator
from functools import partial
from itertools import islice, zip_longest
from pathlib import Path

from hfpad.errors import HfpadError, cite, warn
from hfpad.files.data_file import BLOCK_SIZE, File, Options, option

_WITH_BOM = ("utf-8-sig", "utf-16", "utf-32")
_HEAD_BYTES = 1 << 16
_MAX_DETECTED_BYTES = 1 << 27
_LEAST_CONFIDENCE = 0.05
_OTHER_SCRIPT = re.compile(b"[\x80-\xff]{4}")  # Western text has accents and quotes, but not four in a row.
_NON_ASCII = re.compile(".{0,15}[^\0-\x7f].{0,30}")  # with some text on either side
_UNDECODED = re.compile(".{0,15}\ufffd.{0,30}")


def read_text(path: str | Path, *, encoding: str | None = None) -> str:
    """A whole text file, which may be gzip, with `\\n` for every line end. A guessed encoding gives a warning."""
    file = File(Path(os.path.expanduser(path)), Options(encoding=encoding))
    text = Text(file).whole()
    for note in file.notes:
        warn(note)
    return text


class Text:
    """A file's decoded text, which can be iterated more than once.

    A byte-order mark decides the encoding, or else the user, or else JSON's own rule. Other text that is not UTF-8 goes
    to chardet. `newline` is as for `open`.
    """

    def __init__(self, file: File, newline: str | None = None, *, is_json: bool = False) -> None:
        self._file, self._newline = file, newline
        with file.open() as stream:
            head = stream.read(_HEAD_BYTES)
        marked = json.detect_encoding(head)
        given = file.options.encoding and codecs.lookup(file.options.encoding).name
        if marked in _WITH_BOM or (is_json and not given):
            self._encoding: str = marked
        elif given in ("utf-16", "utf-32"):
            self._encoding, _ = _detected(file)
            if not self._encoding.startswith(given):
                raise HfpadError(f"{file} has no byte-order mark. Pass '{given}-le' or -be as {option('encoding')}.")
        else:
            self._encoding = given or self._guess(head)

    def whole(self) -> str:
        return "".join(self.pieces(BLOCK_SIZE))

    def lines(self) -> Iterator[str]:
        """Every line. One that is too long for a record is refused before the rest of it is read."""
        limit = self._file.options.max_record_chars
        for number, line in enumerate(self.pieces(min(limit + len("\r\n"), sys.maxsize)), 1):
            if len(line) > limit and len(line.rstrip("\r\n")) > limit:
                raise self._file.options.too_long(f"{self._file}, line {number},")
            yield line.removeprefix("\ufeff")  # Files that were joined end to end each bring a byte-order mark.

    def nonblank_lines(self) -> Iterator[tuple[int, str]]:
        """Pairs of a line's number and the line."""
        return ((number, line) for number, line in enumerate(self.lines(), 1) if line.strip())

    def pieces(self, size: int) -> Iterator[str]:
        """The lines, with those longer than `size` in several pieces."""
        try:
            yield from self._decoded(self._encoding, "strict", size)
        except UnicodeError:
            # The error has no line number. The bad line is the first on which "ignore" and "replace" differ.
            pairs = zip_longest(self._decoded(self._encoding, "ignore"), self._decoded(self._encoding, "replace"))
            number, line = next((number, other) for number, (one, other) in enumerate(pairs, 1) if one != other)
            raise HfpadError(
                f"{self._file}, line {number}, is not {self._encoding}: see {_excerpt(line, _UNDECODED)}. "
                f"Mend that line, or pass the right {option('encoding')}."
            ) from None

    def _decoded(self, encoding: str, errors: str, size: int = -1) -> Iterator[str]:
        with self._file.open() as stream, io.TextIOWrapper(stream, encoding, errors, self._newline) as text:
            yield from iter(partial(text.readline, size), "")

    def _guess(self, head: bytes) -> str:
        """The encoding of a file that declares none. Any but UTF-8 gets a note, since chardet can be sure and wrong."""
        file, is_utf8 = self._file, _is_utf8(self._file)
        if is_utf8 and not re.search(b"[\0\x1b]", head):  # UTF-16 and ISO-2022 can be valid UTF-8 too.
            return "utf-8"
        (encoding, is_sure), remedy = _detected(file), f"If that is wrong, pass {option('encoding')}."
        if encoding.startswith(("utf-16", "utf-32", "iso2022")):
            start = cite(head.decode(encoding, "replace")[:40])
            file.notes.append(f"{file} has no byte-order mark, and was read as {encoding}: it begins {start}. {remedy}")
            return encoding
        if head.count(0) > len(head) / 8:
            raise HfpadError(f"{file} is full of NUL bytes, and does not look like text. {remedy}")
        if is_utf8:
            return "utf-8"
        self._refuse_partial_utf8()
        for number, line in islice(self._non_ascii_lines(encoding), 1):
            example = f"line {number} has {_excerpt(line, _NON_ASCII)}"
            if not is_sure:
                raise HfpadError(
                    f"{file} is not UTF-8, and has too little other text than ASCII to tell its encoding by: read as "
                    f"{encoding}, {example}. Pass {option('encoding')}, which for Western Windows is cp1252."
                )
            file.notes.append(f"{file} is not UTF-8, and was read as {encoding}: {example}. {remedy}")
        return encoding

    def _refuse_partial_utf8(self) -> None:
        """Any one encoding would garble a file in which a whole line, or half of the non-ASCII text, is UTF-8."""
        first_bad, has_utf8_line, bad, total = None, False, 0, 0
        for number, line in self._non_ascii_lines("utf-8"):
            if "\ufffd" in line:
                first_bad = first_bad or (number, line)
            else:
                has_utf8_line = True
            bad += line.count("\ufffd")
            total += len(line) - len(line.encode("ascii", "ignore"))
        if first_bad and (has_utf8_line or bad <= total / 2):
            raise HfpadError(
                f"{self._file}, line {first_bad[0]}, is not UTF-8, though other text in the file is: see "
                f"{_excerpt(first_bad[1], _UNDECODED)}. "
                f"Mend that line, or pass {option('encoding')} if the whole file has another encoding."
            )

    def _non_ascii_lines(self, encoding: str) -> Iterator[tuple[int, str]]:
        return (each for each in enumerate(self._decoded(encoding, "replace", BLOCK_SIZE), 1) if not each[1].isascii())


def _is_utf8(file: File) -> bool:
    """Whether all of a file is valid UTF-8. chardet could tell only with the whole file in memory."""
    with file.open() as stream, io.TextIOWrapper(stream, "utf-8") as text:
        try:
            while text.read(_HEAD_BYTES):
                pass
        except UnicodeError:
            return False
    return True


def _detected(file: File) -> tuple[str, bool]:
    """chardet's guess, and whether it can be relied on.

    Where chardet finds English, or next to nothing, it has judged by the ASCII, which every encoding spells alike.
    """
    import chardet  # not at the top, since most files do not need it

    with file.open() as stream:
        content = stream.read(_MAX_DETECTED_BYTES)
    found = chardet.detect(content, max_bytes=_MAX_DETECTED_BYTES, prefer_superset=True, compat_names=False)
    encoding = codecs.lookup(found["encoding"] or "ascii").name
    is_informed = bool(found["encoding"]) and found["language"] != "en" and found["confidence"] >= _LEAST_CONFIDENCE
    return encoding, is_informed or (encoding == "cp1252" and not _OTHER_SCRIPT.search(content))


def _excerpt(line: str, pattern: re.Pattern[str]) -> str:
    found = pattern.search(line)
    return cite((found[0] if found else line).strip())
