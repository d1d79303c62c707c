"""Finds the texts on which a fast engine may differ from the backend.

Each engine is built with another version of Unicode, so they disagree on whether a recent character is a letter, or a
character at all. The fast ones get only characters whose category is the same in all of those versions.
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


def is_stable(character: str) -> bool:
    """Whether a character is common white space, an emoji, or printable and of the same category since Unicode 3.2."""
    code, category = ord(character), unicodedata.ucd_3_2_0.category(character)
    if character in "\t\n\r" or any(code in block for block in (_JOINERS, *_EMOJI)):
        return True
    is_printable = code <= 0xFFFF and not category.startswith("C")
    return is_printable and category == unicodedata.category(character) and character != _LONG_S


def unsafe_rows(texts: Sequence[str], missing: bytes) -> Array:
    """For each text, whether it is too long, or holds an unstable character or a byte `missing` from the vocabulary."""
    encoded = [text.encode() for text in texts]
    flags = np.fromiter(map(len, encoded), np.int64, len(texts)) > MAX_BYTES
    plain, lacks = _PLAIN.translate(None, missing), set(missing)
    others = set(b"".join(encoded).translate(None, plain).decode())
    if unsafe := "".join(other for other in others if not is_stable(other) or lacks.intersection(other.encode())):
        search = re.compile(f"[{re.escape(unsafe)}]").search
        flags |= [search(text) is not None for text in texts]
    return flags
