"""Loaders for the engines of `hfpad[fast]`. These give only ids, and `CheckedEngine` verifies them."""

from __future__ import annotations

import importlib.metadata
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from hfpad.arrays.convert import flatten
from hfpad.arrays.ragged import Ragged
from hfpad.encoding.engines.safe_tokenizers import Spec, is_bert_wordpiece, is_byte_level_bpe

ToIds = Callable[[Sequence[str]], Ragged]


@dataclass(frozen=True)
class FastEngine:
    """A package that tokenizes some kinds of tokenizer faster than their backend does.

    Attributes:
        version: The one release that was compared with the backend.
        supports: Whether a `tokenizer.json` is of a kind for which that comparison found no difference.
        load: Builds the engine from the text of a `tokenizer.json`.
    """

    name: str
    version: str
    supports: Callable[[Spec], bool]
    load: Callable[[str], ToIds]

    @cached_property
    def is_installed(self) -> bool:
        try:
            return importlib.metadata.version(self.name) == self.version
        except importlib.metadata.PackageNotFoundError:
            return False


def _load_fastokens(tokenizer_json: str) -> ToIds:
    import fastokens

    tokenizer = fastokens.Tokenizer.from_json_str(tokenizer_json)

    def to_ids(texts: Sequence[str]) -> Ragged:
        values, offsets = tokenizer.encode_batch_flat(list(texts))
        return Ragged(np.frombuffer(values, "<u4").astype(np.int32), np.frombuffer(offsets, "<u8").astype(np.int64))

    return to_ids


def _load_tokie(tokenizer_json: str) -> ToIds:
    import tokie

    with tempfile.TemporaryDirectory() as folder:  # It reads only files.
        path = Path(folder, "tokenizer.json")
        path.write_text(tokenizer_json, encoding="utf-8")
        tokenizer = tokie.Tokenizer.from_json(str(path))

    def to_ids(texts: Sequence[str]) -> Ragged:
        rows = [encoding.ids for encoding in tokenizer.encode_batch(list(texts), add_special_tokens=False)]
        return Ragged.from_lengths(flatten(rows).astype(np.int32), [len(row) for row in rows])

    return to_ids


FAST_ENGINES = {
    engine.name: engine
    for engine in (
        FastEngine("fastokens", "0.3.5", is_byte_level_bpe, _load_fastokens),
        FastEngine("tokie", "0.1.4", is_bert_wordpiece, _load_tokie),
    )
}
