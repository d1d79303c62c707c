"""Which encoding a text file has."""

from __future__ import annotations

import codecs
import io
import re
from functools import partial

import charset_normalizer

from hfpad.errors import HfpadError, show
from hfpad.files.files import File
from hfpad.files.options import option

_MARKS = {  # UTF-32's mark begins with UTF-16's, and so comes first.
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf-8-sig": (codecs.BOM_UTF8,),
}
_WIDE = ["utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be"]
# What Windows and Excel save around the world. Among all encodings, a short text fits too many.
_LEGACY = [*(f"cp{page}" for page in (*range(1250, 1258), 874, 932, 949, 950)), "gb18030", "mac_roman"]
_SAMPLE_SIZE = 1 << 16
_BAD_BYTE = re.compile("[\udc80-\udcff]")  # as `surrogateescape` decodes it
_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"


def encoding_of(file: File) -> str:
    """What a byte-order mark says, or else the user, or else UTF-8 if every byte agrees, or else the best guess."""
    head = file.head(_SAMPLE_SIZE)
    for encoding, marks in _MARKS.items():
        if head.startswith(marks):
            return encoding
    given = file.options.encoding
    if given is not None and codecs.lookup(given).name not in ("utf-16", "utf-32"):  # which leave the byte order open
        return given
    is_wide = given is not None or head.count(0) > len(head) / 8 or b"\n\0" in head
    if is_wide and (match := charset_normalizer.from_bytes(head, cp_isolation=_WIDE).best()):
        file.notes.append(
            f"{file} has no byte-order mark, and was read as {match.encoding}: it begins {show(str(match)[:40])}. "
            f"If that is wrong, pass {option('encoding')}."
        )
        return match.encoding
    if head.count(0) > len(head) / 8:
        raise HfpadError(
            f"{file} is full of NUL bytes, and does not look like text. If it is, pass {option('encoding')}."
        )
    lines = _lines_not_in_utf8(file)
    return _guess(file, lines) if lines else "utf-8"


def _lines_not_in_utf8(file: File) -> dict[int, bytes]:
    """A sample of them, by number. A file that is UTF-8 in part is refused, as any one encoding would garble it."""
    sample: dict[int, bytes] = {}
    number, room, good, bad, is_partly_utf8 = 1, _SAMPLE_SIZE, 0, 0, False
    with file.open() as stream, io.TextIOWrapper(stream, "utf-8", "surrogateescape") as lines:
        for line in iter(partial(lines.readline, _SAMPLE_SIZE), ""):  # A long line comes in pieces.
            if not line.isascii():
                if not (found := _BAD_BYTE.search(line)):
                    is_partly_utf8 = True
                elif room > 0:
                    part = line[max(found.start() - 200, 0) :]
                    sample.setdefault(number, part.encode("utf-8", "surrogateescape"))
                    room -= len(part)
                    bad += len(_BAD_BYTE.findall(part))
                    good += sum(not character.isascii() for character in _BAD_BYTE.sub("", part))
            number += line.endswith("\n")
    if sample and (is_partly_utf8 or good >= bad):
        raise HfpadError(
            f"{file}, line {min(sample)}, is not UTF-8, though other text in the file is: see "
            f"{show(_excerpt(sample[min(sample)].decode('utf-8', 'replace'), _REPLACEMENT))}. "
            f"Mend that line, or pass {option('encoding')} if the whole file has another encoding."
        )
    return sample


def _guess(file: File, lines: dict[int, bytes]) -> str:
    number, sample = min(lines), b"".join(lines.values())
    best = charset_normalizer.from_bytes(sample, cp_isolation=_LEGACY).best()
    # A few accents or curly quotes fit many encodings alike, so another must clearly beat the most common.
    western = charset_normalizer.from_bytes(sample, cp_isolation=["cp1252"], threshold=0.5).best()
    if western and not (best and best.coherence > western.coherence + 0.1):
        best = western
    if not best:
        raise HfpadError(
            f"{file}, line {number}, is not UTF-8, and its encoding is unclear. Pass {option('encoding')}."
        )
    excerpt = _excerpt(lines[number].decode(best.encoding, "replace"), "[^\0-\x7f]")
    file.notes.append(
        f"{file} is not UTF-8, and was read as {best.encoding}: line {number} has {show(excerpt)}. "
        f"If that is wrong, pass {option('encoding')}."
    )
    return best.encoding


def _excerpt(line: str, pattern: str) -> str:
    found = re.search(pattern, line)
    return line[max(found.start() - 15, 0) if found else 0 :][:45].strip()
