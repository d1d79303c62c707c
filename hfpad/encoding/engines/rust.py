"""The engine for fast tokenizers, which runs the `tokenizers` library."""

from __future__ import annotations

import hashlib
import json
import random
from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import tokenizers
import transformers

from hfpad.arrays.convert import flatten
from hfpad.arrays.ragged import Array, Ragged
from hfpad.encoding.engines import safe_tokenizers
from hfpad.encoding.engines.backends import Backends, ids_of, run
from hfpad.encoding.engines.base import Tokens
from hfpad.encoding.engines.offsets import cover_composed_characters, recount_spans, undo_trimming_of_prefix_spaces

_MODEL_KEY = ',"model":'


class RustEngine:
    name = "tokenizers"
    has_offsets = True
    ties_to_first = False

    def __init__(self, tokenizer: Any) -> None:
        backend = tokenizer.backend_tokenizer
        backend.no_truncation()
        backend.no_padding()
        self._json: str = backend.to_str()
        vars(self)["_model"] = backend.model  # Only an unpickled engine has to load it.
        self._controls = sorted(tokenizer.all_special_tokens)
        self.splits_special_tokens = bool(tokenizer.split_special_tokens)

    def __getstate__(self) -> dict[str, Any]:
        # A pickled backend forgets `encode_special_tokens`, so each process builds its own.
        return {name: vars(self)[name] for name in ("_json", "_controls", "splits_special_tokens")}

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(f"{self._json}{self._controls}{self.splits_special_tokens}".encode()).hexdigest()

    @cached_property
    def config(self) -> safe_tokenizers.Spec:
        """The `tokenizer.json` without its vocabulary and merges, which take long to parse."""
        stop = self._json.index(',"vocab":', self._model_start)
        return json.loads(self._json[:stop] + "}}")

    def json_for_ids(self) -> str:
        """The `tokenizer.json` without the post-processor and the decoder, which a fast engine may not know."""
        stages = {**self.config, "post_processor": None, "decoder": None}
        del stages["model"]
        return json.dumps(stages)[:-1] + _MODEL_KEY + self._json[self._model_start :]

    @property
    def _model_start(self) -> int:
        # `tokenizers` writes the model last, with its settings before its vocabulary. Quotes in strings are escaped.
        return self._json.index(_MODEL_KEY + '{"type":') + len(_MODEL_KEY)

    @cached_property
    def context_chars(self) -> int | None:
        return safe_tokenizers.context_chars(self.config)

    @cached_property
    def control_ids(self) -> list[int]:
        """The ids of the control tokens, which escaped text never produces."""
        added = self.config["added_tokens"]
        return [token["id"] for token in added if token["special"] or token["content"] in self._controls]

    def random_words(self, count: int) -> list[str]:
        """The text of some pieces of the vocabulary, the same ones every time."""
        backend = self._parsing.with_offsets
        ids = random.Random(0).choices(range(backend.get_vocab_size(with_added_tokens=False)), k=count)
        return [backend.decode([number]) for number in ids]

    def tokenize(self, texts: Sequence[str], *, escape: bool, spans: bool = False, words: bool = False) -> Tokens:
        backends = self._escaping if escape else self._parsing
        if not (spans or words):
            return Tokens(backends.to_ids(texts))
        backend = backends.with_offsets
        encodings = run(backend.encode_batch, texts)
        ids = ids_of(encodings)
        numbers = flatten([encoding.word_ids for encoding in encodings]).astype(np.int32) if words else None
        return Tokens(ids, self._spans(backend, texts, encodings, ids) if spans else None, numbers)

    def _spans(self, backend: Any, texts: Sequence[str], encodings: Sequence[Any], ids: Ragged) -> Array:
        bounds = chain.from_iterable(chain.from_iterable(encoding.offsets for encoding in encodings))
        spans = ids.like(np.fromiter(bounds, np.int32, 2 * len(ids.values)).reshape(-1, 2))
        if "trim_offsets=True" in repr(backend.post_processor):
            undo_trimming_of_prefix_spaces(texts, spans, lambda index: backend.id_to_token(ids.values[index]))
        if missing := self.missing_bytes:
            for row, text in enumerate(texts):
                if len((data := text.encode()).translate(None, missing)) < len(data):
                    recount_spans(text, encodings[row].tokens, np.frombuffer(missing, np.uint8), spans[row])
        if backend.normalizer is not None:
            cover_composed_characters(texts, spans, backend.normalizer.normalize_str)
        return spans.values

    @cached_property
    def missing_bytes(self) -> bytes:
        """The bytes for which a byte-level vocabulary has no token, not even an unknown one."""
        model = self._model
        if '"ByteLevel"' not in json.dumps(self.config["pre_tokenizer"]) or getattr(model, "unk_token", "") is not None:
            return b""
        # The alphabet spells a printable byte as itself, and the others, in order, from U+0100 up.
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        order = sorted(range(256), key=lambda byte: chr(byte) not in alphabet)
        return bytes(byte for byte, letter in zip(order, alphabet, strict=True) if model.token_to_id(letter) is None)

    @cached_property
    def _model(self) -> Any:
        return tokenizers.Tokenizer.from_str(self._json).model

    @cached_property
    def _parsing(self) -> Backends:
        return Backends(self.config, self._model, self.splits_special_tokens)

    @cached_property
    def _escaping(self) -> Backends:
        special = (token["content"] for token in self.config["added_tokens"] if token["special"])
        return self._parsing.escaping({*self._controls, *special}, self._json)


def ids_by_piece(tokenizer: Any) -> dict[str, int]:
    """`tokenizer.get_vocab()`, as a new dict. It is far quicker to read in id order, unless the ids have gaps."""
    if type(tokenizer).get_vocab is not transformers.PreTrainedTokenizerFast.get_vocab:
        return dict(tokenizer.get_vocab())
    backend = tokenizer.backend_tokenizer
    numbers = range(backend.get_vocab_size(with_added_tokens=False))
    ids = dict(zip(map(backend.model.id_to_token, numbers), numbers, strict=True))
    if None in ids:
        return dict(tokenizer.get_vocab())
    ids.update((token.content, number) for number, token in backend.get_added_tokens_decoder().items())
    return ids
