"""The part of the work that a policy's lengths do not change: a tokenizer, its engine and its templates."""

from __future__ import annotations

import copy
import hashlib
import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from hfpad.encoding.engine import Engine, Tokens
from hfpad.encoding.python_engine import PythonEngine
from hfpad.encoding.rust_engine import RustEngine
from hfpad.encoding.template import Template
from hfpad.errors import HfpadError, RowError, show
from hfpad.policies import PadToken

_NEW_PAD_TOKEN = "<|pad|>"
_NO_LIMIT = 10**9  # transformers writes "no limit" as 1e30


class Vocabulary:
    """A transformers tokenizer that nobody else changes, with a pad token.

    Args:
        source: The tokenizer, which becomes this object's own.
    """

    def __init__(self, source: Any, pad_token: PadToken) -> None:
        self._source = source
        self._fallback = pad_token
        self.tokenizer = source if source.pad_token is not None else _with_pad_token(source, pad_token)
        is_fast = hasattr(self.tokenizer, "backend_tokenizer")
        self.engine: Engine = RustEngine(self.tokenizer) if is_fast else PythonEngine(self.tokenizer)
        self._templates: dict[int, Template | HfpadError] = {texts: self._learn(texts) for texts in (1, 2)}

    def _learn(self, texts: int) -> Template | HfpadError:
        try:
            return Template.learn(self.tokenizer, texts)
        except HfpadError as error:
            return error  # A tokenizer that cannot take pairs still takes single texts.

    def template(self, texts: int) -> Template:
        """The template for one text or for a pair."""
        template = self._templates[texts]
        if isinstance(template, HfpadError):
            raise HfpadError(*template.args)
        return template

    def with_pad_token(self, pad_token: PadToken) -> Vocabulary:
        """This vocabulary under another fallback."""
        is_same = pad_token == self._fallback or self.tokenizer is self._source
        return self if is_same else Vocabulary(self._source, pad_token)

    @property
    def max_length(self) -> int | None:
        """The limit that the tokenizer declares."""
        declared = self.tokenizer.model_max_length
        return int(declared) if declared and 0 < declared < _NO_LIMIT else None

    @cached_property
    def identity(self) -> dict[str, str]:
        """The tokenizer's name, and a digest of what each id means."""
        pieces = json.dumps(sorted(self.tokenizer.get_vocab().items()))
        return {"name": self.tokenizer.name_or_path, "vocabulary": hashlib.sha256(pieces.encode()).hexdigest()}

    @cached_property
    def controls(self) -> dict[str, int]:
        """The text and id of each control token."""
        tokenizer = self.tokenizer
        added = {token.content: number for number, token in tokenizer.added_tokens_decoder.items() if token.special}
        return {**dict(zip(tokenizer.all_special_tokens, tokenizer.all_special_ids, strict=True)), **added}

    def tokenize(self, texts: Sequence[str], *, escape: bool, spans: bool = False, words: bool = False) -> Tokens:
        """Tokenize valid texts, each distinct one once."""
        distinct: dict[str, int] = {}
        rows = [distinct.setdefault(text, len(distinct)) for text in texts]
        tokens = self.engine.tokenize(list(distinct), escape=escape, spans=spans, words=words)
        if len(distinct) < len(rows):
            tokens = tokens.take(np.array(rows))
        if escape:
            self._check_escaped(tokens)
        return tokens

    def _check_escaped(self, tokens: Tokens) -> None:
        forbidden = [number for number in self.controls.values() if number != self.tokenizer.unk_token_id]
        leaked = np.isin(tokens.ids.values, forbidden)
        if leaked.any():
            token = self.tokenizer.convert_ids_to_tokens(int(tokens.ids.values[leaked][0]))
            problem = f"holds {show(token)}, which this tokenizer can only read as a control token. Take it out."
            raise RowError(np.unique(tokens.ids.row_numbers()[leaked]), problem)


def _with_pad_token(source: Any, policy: PadToken) -> Any:
    stand_ins = {"eos": source.eos_token, "unk": source.unk_token, "add": _NEW_PAD_TOKEN}
    token = stand_ins.get(policy.fallback)
    if token is None:
        also = "" if policy.fallback == "error" else f" and no {policy.fallback} token"
        options = " or ".join(f"PadToken({name!r})" for name, token in stand_ins.items() if token is not None)
        raise HfpadError(f"This tokenizer has no pad token{also}. Use {options}.")
    tokenizer = copy.deepcopy(source)
    if policy.fallback == "add":
        tokenizer.add_special_tokens({"pad_token": token})
    else:
        tokenizer.pad_token = token
    return tokenizer
