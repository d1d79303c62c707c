"""Which texts only the backend may tokenize.

Each engine has the Unicode tables of its own year, so they disagree on whether a recent character is a letter, or a
character at all. The fast ones get only characters whose meaning was settled before any of those tables was made.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from hfpad.arrays.ragged import Array

MAX_BYTES = 60_000
"""The longest text that a fast engine gets, in UTF-8. From 64 KiB, `tokie` splits a text, even inside a character."""

_PLAIN = bytes([*b"\t\n\r", *range(0x20, 0x7F)])
_JOINERS = range(0x200B, 0x200E)
_EMOJI = (range(0x1F300, 0x1F650), range(0x1F680, 0x1F6C6), range(0x1F900, 0x1FA00))
_LONG_S = "ſ"  # Only the backend takes it for the s of a contraction.


def is_settled(character: str) -> bool:
    """Whether a character is common white space, an emoji, or printable and of the same category since Unicode 3.2."""
    code, category = ord(character), unicodedata.ucd_3_2_0.category(character)
    if character in "\t\n\r" or any(code in block for block in (_JOINERS, *_EMOJI)):
        return True
    is_printable = code <= 0xFFFF and not category.startswith("C")
    return is_printable and category == unicodedata.category(character) and character != _LONG_S


def in_doubt(texts: Sequence[str], lacking: bytes) -> Array:
    """For each text, whether it is too long, or holds an unsettled character or a byte that is `lacking`."""
    encoded = [text.encode() for text in texts]
    flags = np.fromiter(map(len, encoded), np.int64, len(texts)) > MAX_BYTES
    plain, lacks = _PLAIN.translate(None, lacking), set(lacking)
    others = set(b"".join(encoded).translate(None, plain).decode())
    if doubted := "".join(other for other in others if not is_settled(other) or lacks.intersection(other.encode())):
        search = re.compile(f"[{re.escape(doubted)}]").search
        flags |= [search(text) is not None for text in texts]
    return flags
