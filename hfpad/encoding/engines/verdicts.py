"""Remembers between processes whether a fast engine passed its probe for a tokenizer.

A verdict is the name of an empty file in the `datasets` cache, so it cannot be half written. Where there is none, or
the cache cannot be written, the probe simply runs again.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import unicodedata
from pathlib import Path

import tokenizers

from hfpad import __version__


class Verdict:
    """The stored result of one probe. `fingerprint` identifies the tokenizer and the engine's release."""

    def __init__(self, fingerprint: str) -> None:
        from datasets import config

        key = repr((fingerprint, __version__, tokenizers.__version__, unicodedata.unidata_version))
        self._stem = Path(config.HF_DATASETS_CACHE, "hfpad-engines", hashlib.sha256(key.encode()).hexdigest())

    def read(self) -> bool | None:
        """Whether the engine passed, or None if that is not known. A failure outweighs a pass."""
        return next((passed for passed in (False, True) if os.path.isfile(self._path(passed))), None)

    def write(self, passed: bool) -> None:
        with contextlib.suppress(OSError):
            self._stem.parent.mkdir(parents=True, exist_ok=True)
            self._path(passed).touch()

    def _path(self, passed: bool) -> Path:
        return self._stem.with_suffix(".passed" if passed else ".failed")
