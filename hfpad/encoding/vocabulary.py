"""A tokenizer with its engine and its templates: everything that does not depend on a policy's lengths."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import count
from json.encoder import encode_basestring_ascii
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hfpad import _compat
from hfpad.arrays.ragged import Array
from hfpad.encoding.engines.base import BackendError, Engine, Tokens
from hfpad.encoding.engines.checked import CheckedEngine
from hfpad.encoding.engines.copies import added_tokens_of, copy_tokenizer
from hfpad.encoding.engines.fast import FAST_ENGINES
from hfpad.encoding.engines.long_texts import tokenize_in_pieces
from hfpad.encoding.engines.python import PythonEngine
from hfpad.encoding.engines.rust import RustEngine, ids_by_piece
from hfpad.encoding.media_items import Processing
from hfpad.encoding.template import Template
from hfpad.encoding.texts import check_sizes
from hfpad.errors import HfpadError, RowError, check_choice, cite
from hfpad.policies import PadToken

_NEW_PAD_TOKEN = "<|pad|>"
_WORD_MARKS = ("##", ("Ġ", "Ċ", "ĉ"), "▁")  # WordPiece's continuation; the white space of bytes and of SentencePiece
_NO_LIMIT = 10**9  # transformers writes "no limit" as 1e30


class Vocabulary:
    """Owns a transformers tokenizer, and gives it a pad token if it has none.

    Args:
        source: The tokenizer. It is not copied, and must not be changed afterwards.
        engine: `"auto"`, or the name of an engine. By default the tokenizer's own backend.

    Attributes:
        processing: The processor that the tokenizer is a part of, if it is.
    """

    processing: Processing | None = None

    def __init__(self, source: Any, pad_token: PadToken, engine: str | None = None) -> None:
        self._source = source
        self._fallback = pad_token
        self.tokenizer = source
        if source.pad_token is None:
            self.tokenizer = copy_tokenizer(source)
            give_pad_token(self.tokenizer, pad_token)
        self.engine = _engine(self.tokenizer, engine)
        self._added_count = len(added_tokens_of(self.tokenizer))
        self._templates: dict[int, Template | HfpadError] = {texts: self._learn(texts) for texts in (1, 2)}

    def __getstate__(self) -> dict[str, Any]:
        # What is cached is cheap to make again, and a pickled tokenizer can forget that it was in target mode.
        cached = {name for name, member in vars(Vocabulary).items() if isinstance(member, cached_property)}
        return {name: value for name, value in vars(self).items() if name not in cached}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_added_count": len(added_tokens_of(state["tokenizer"])), **state})  # 0.2.0 pickled none.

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
        """This vocabulary with another fallback for the pad token."""
        is_same = pad_token == self._fallback or self.tokenizer is self._source
        choice = self.engine.choice if isinstance(self.engine, CheckedEngine) else None
        other = self if is_same else Vocabulary(self._source, pad_token, choice)
        other.processing = self.processing
        return other

    @cached_property
    def for_targets(self) -> Vocabulary:
        """This vocabulary as `text_target` uses it: with another language's code, or another SentencePiece model."""
        if not _compat.has_target_mode(self.tokenizer):
            return self
        _compat.switch_to_targets(tokenizer := copy_tokenizer(self.tokenizer))
        return Vocabulary(tokenizer, self._fallback)

    @property
    def fingerprint(self) -> str:
        """Changes whenever the rows made with this vocabulary could, and is the same in every process."""
        tokenizer = self.tokenizer
        own = repr((self.engine.fingerprint, self._templates, tokenizer.special_tokens_map, tokenizer.chat_template))
        return own + self.processing.fingerprint if self.processing else own

    @property
    def max_length(self) -> int | None:
        """The limit that the tokenizer declares."""
        declared = self.tokenizer.model_max_length
        return int(declared) if declared and 0 < declared < _NO_LIMIT else None

    @cached_property
    def identity(self) -> dict[str, str]:
        """The tokenizer's name, and a digest of what each id means. No row holds a pad token that hfpad added."""
        ids = ids_by_piece(self.tokenizer)
        if ids.get(_NEW_PAD_TOKEN) == max(ids.values()):  # After saving and loading, only its id shows this.
            del ids[_NEW_PAD_TOKEN]
        return {"name": self.tokenizer.name_or_path, "vocabulary": _digest(ids)}

    @cached_property
    def controls(self) -> dict[str, int]:
        """The text and id of each control token."""
        tokenizer = self.tokenizer
        # In mistral-common's tokenizer this is a method that raises, and all control tokens are special ones.
        tokens = {} if callable(tokenizer.added_tokens_decoder) else tokenizer.added_tokens_decoder
        added = {token.content: number for number, token in tokens.items() if token.special}
        return {**dict(zip(tokenizer.all_special_tokens, tokenizer.all_special_ids, strict=True)), **added}

    @cached_property
    def is_control(self) -> Array:
        """For each id, whether it is a control token, or a gap in the vocabulary."""
        ids = list(self.tokenizer.get_vocab().values())
        flags = np.ones(max(ids) + 1, bool)
        flags[ids] = False
        flags[list(self.controls.values())] = True
        return flags

    @cached_property
    def continues_word(self) -> Array:
        """For each id, whether its piece joins the one before it, going by the most common word marker."""
        pieces = self.tokenizer.get_vocab()
        marked = {mark: [n for piece, n in pieces.items() if piece.startswith(mark)] for mark in _WORD_MARKS}
        mark = max(marked, key=lambda mark: len(marked[mark]))
        if not marked[mark]:
            raise HfpadError("This tokenizer's pieces do not show where words begin. Leave out whole_word.")
        flags = np.full(len(self.is_control), mark != "##")
        flags[marked[mark]] = mark == "##"
        return flags

    @property
    def mask_id(self) -> int:
        if self.tokenizer.mask_token_id is None:
            raise HfpadError("This tokenizer has no mask token. Add one with add_special_tokens before you wrap it.")
        return self.tokenizer.mask_token_id

    def expect(self, characters: int) -> None:
        """Say that a job of about this size is starting, so that the engine can be chosen before its first row."""
        if isinstance(self.engine, CheckedEngine):
            self.engine.expect(characters)

    def tokenize(self, texts: Sequence[str], *, escape: bool, spans: bool = False, words: bool = False) -> Tokens:
        """Tokenize valid texts, each distinct one once."""
        check_sizes(texts)
        if len(added_tokens_of(self.tokenizer)) != self._added_count:
            raise HfpadError(
                "Tokens were added to tok.tokenizer, and a PolicyTokenizer never changes. Add them to the stock "
                "tokenizer before you wrap it, or use hfpad.AutoTokenizer."
            )
        distinct = dict(zip(dict.fromkeys(texts), count()))
        tokenize = partial(tokenize_in_pieces, self.engine, escape=escape, spans=spans, words=words)
        try:
            tokens = tokenize(list(distinct))
        except BackendError as error:
            raise _blame(error, texts, tokenize) from error
        if len(distinct) < len(texts):
            tokens = tokens.take(np.array([distinct[text] for text in texts]))
        if escape:
            self._check_escaped(tokens)
        return tokens

    def _check_escaped(self, tokens: Tokens) -> None:
        forbidden = [number for number in self.controls.values() if number != self.tokenizer.unk_token_id]
        leaked = np.isin(tokens.ids.values, forbidden)
        if leaked.any():
            token = self.tokenizer.convert_ids_to_tokens(int(tokens.ids.values[leaked][0]))
            problem = f"holds {cite(token)}, which this tokenizer can only read as a control token. Take it out."
            raise RowError(np.unique(tokens.ids.row_numbers()[leaked]), problem)


def _digest(ids: dict[str, int]) -> str:
    """The SHA-256 of `json.dumps(sorted(ids.items()))`, which stored records hold, in half the time."""
    entries = np.array([f"[{encode_basestring_ascii(piece)}, {number}]" for piece, number in ids.items()], object)
    order = pc.sort_indices(pa.array(list(ids))).to_numpy()
    return hashlib.sha256(f"[{', '.join(entries[order].tolist())}]".encode()).hexdigest()


def _blame(error: Exception, texts: Sequence[str], tokenize: Callable[[list[str]], Tokens]) -> HfpadError:
    """An error that names the texts on which the backend fails when it gets them alone."""
    failures = {}
    for text in dict.fromkeys(texts):
        try:
            tokenize([text])
        except BackendError as failure:
            failures[text] = str(failure)
    if not failures:
        return HfpadError(f"The tokenizers library failed on a batch, but on none of its texts alone: {error}")
    text, reason = next(iter(failures.items()))
    rows = [row for row, text in enumerate(texts) if text in failures]
    return RowError(rows, f"holds {cite(text)}, on which the tokenizers library fails ({reason}). Change that text.")


def _engine(tokenizer: Any, choice: str | None) -> Engine:
    own = RustEngine(tokenizer) if hasattr(tokenizer, "backend_tokenizer") else PythonEngine(tokenizer)
    if choice is None or choice == own.name:
        return own
    check_choice("engine", choice, ("auto", own.name, *(FAST_ENGINES if isinstance(own, RustEngine) else ())))
    return CheckedEngine(own, choice) if isinstance(own, RustEngine) else own


def give_pad_token(tokenizer: Any, policy: PadToken) -> None:
    """Set a tokenizer's pad token to the policy's fallback."""
    stand_ins = {"eos": tokenizer.eos_token, "unk": tokenizer.unk_token, "add": _NEW_PAD_TOKEN}
    token = stand_ins.get(policy.fallback)
    if token is None:
        also = "" if policy.fallback == "error" else f" and no {policy.fallback} token"
        options = " or ".join(f"PadToken({name!r})" for name, token in stand_ins.items() if token is not None)
        raise HfpadError(f"This tokenizer has no pad token{also}. Use {options}.")
    if policy.fallback == "add":
        tokenizer.add_special_tokens({"pad_token": token})
    else:
        tokenizer.pad_token = token
