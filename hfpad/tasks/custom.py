"""A task of the user's own, from a function that splits a row into labelled pieces of text."""

from __future__ import annotations

import hashlib
import numbers
import uuid
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal

import numpy as np

from hfpad.arrays.ragged import offsets_of
from hfpad.encoding.encoder import Encoder
from hfpad.encoding.texts import is_text
from hfpad.errors import HfpadError, check_choice, check_type, cite
from hfpad.policies import Truncation
from hfpad.schema import IGNORE, TOKEN_WEIGHT, Schema, is_weight
from hfpad.tasks.alignment import touched_ranges
from hfpad.tasks.base import Rows, Task, has_fractions
from hfpad.tasks.causal_lm import causal_rows, with_own_labels
from hfpad.tasks.examples import Examples

Pieces = Iterable[tuple[str, bool | int | None] | tuple[str, bool | int | None, float]]


@dataclass(frozen=True)
class Custom(Task):
    """Say what to learn in characters, and hfpad does the tokens, the cuts, the windows and the ledger.

        def answer_only(row):
            return [(f"Q: {row['question']}\\nA:", False), (f" {row['answer']}", True)]

        tasks.Custom(answer_only, reads=["question", "answer"])

    Args:
        pieces: From a row to `(text, label)` pairs. The texts are joined as they are and tokenized as one. It may
            raise `HfpadError` to call the row invalid. A third item is the piece's weight in the loss.
        reads: The columns that it needs.
        kind: With `"causal_lm"`, a label says whether the piece is trained on; the row ends in EOS, which is trained
            if the last piece is. With `"token_classification"`, it is the id for the piece's tokens, or None.
        weighted: Whether the rows have `token_weight`, which weights of pieces need. `prepare` finds that out.
    """

    name = "custom"
    column_fields = ()

    pieces: Callable[[dict[str, Any]], Pieces] | str  # a name, when read from a record
    _: KW_ONLY
    reads: Sequence[str]
    kind: Literal["causal_lm", "token_classification"] = "causal_lm"
    weighted: bool = False

    def __post_init__(self) -> None:
        check_choice("kind", self.kind, ("causal_lm", "token_classification"))
        check_type("Custom.weighted", self.weighted, bool, "True or False")
        reads = (self.reads,) if isinstance(self.reads, str) else self.reads
        if not isinstance(reads, Sequence) or not reads or not all(isinstance(name, str) for name in reads):
            raise HfpadError(f"reads must be a list of column names, not {cite(self.reads)}.")
        self._set("reads", tuple(dict.fromkeys(reads)))
        self._set("label_kind", self.kind)

    @property
    def columns(self) -> list[str]:
        return list(self.reads)

    def to_dict(self) -> dict[str, Any]:
        name = self.pieces if isinstance(self.pieces, str) else getattr(self.pieces, "__name__", "function")
        return {**super().to_dict(), "pieces": name}

    def schema(self) -> Schema:
        schema = super().schema()
        return replace(with_own_labels(schema), has_prompts=True) if schema.copies_ids else schema

    def code_key(self, split: Any = None) -> str:
        """A digest of what the function makes of a split on disk. Its code would miss its globals and helpers."""
        if type(self) is not Custom or not callable(self.pieces) or not getattr(split, "cache_files", None):
            return uuid.uuid4().hex
        digest = hashlib.sha256()
        for block in split.with_format("arrow", columns=self.columns).iter(1000):
            examples = Examples.of(block, self.columns)
            for values in zip(*(examples[name] for name in self.reads), strict=True):
                try:
                    digest.update(ascii(self._read(*values)).encode())
                except HfpadError:
                    digest.update(b"invalid")
        return digest.hexdigest()

    def finds_weights(self, examples: Examples) -> bool:
        return has_fractions([weight for pieces in self._parsed(examples) for _, _, weight in pieces])

    def rows(self, examples: Examples, encoder: Encoder) -> Rows:
        texts, ranges, labels, weights = [], [], [], []
        for pieces in self._parsed(examples):
            bounds = offsets_of([len(text) for text, _, _ in pieces]).tolist()
            labelled = [number for number, (text, _, weight) in enumerate(pieces) if text and weight]
            texts.append("".join(text for text, _, _ in pieces))
            ranges.append([(bounds[number], bounds[number + 1]) for number in labelled])
            labels += [pieces[number][1] for number in labelled]
            weights += [pieces[number][2] for number in labelled]
        tokens = encoder.tokenize(texts, spans=True)
        touched, weighted = touched_ranges(texts, tokens, ranges), self.weighted or has_fractions(weights)
        by_token, weight_of = (
            np.array([*labels, IGNORE], np.int32)[touched],
            np.array([*weights, 0], np.float32)[touched],
        )
        if self.kind == "causal_lm":
            return causal_rows(tokens.ids, weight_of, encoder, weighted=weighted)

        if encoder.policy.windows:  # They run left to right.
            encoder = Encoder(encoder.setup.with_policy(replace(encoder.policy, truncation=Truncation())))
        encoded = encoder.encode(tokens)
        targets = encoded.layout.gather([by_token], IGNORE)
        targets.values[~encoded.is_in_best_window().values] = IGNORE
        more = {TOKEN_WEIGHT: encoded.layout.gather([weight_of], 0)} if weighted else {}
        return Rows.of(encoded, labels=targets, **more)

    def _parsed(self, examples: Examples) -> list[list[tuple[str, int, float]]]:
        if not callable(self.pieces):
            raise HfpadError(f"Custom needs a function, not {cite(self.pieces)}. A record keeps only its name.")
        return examples.parse(self.reads[0], self._read, *(examples[name] for name in self.reads[1:]))

    def _read(self, *values: Any) -> list[tuple[str, int, float]]:
        assert callable(self.pieces)
        made = self.pieces(dict(zip(self.reads, values, strict=True)))
        return [self._piece(piece) for piece in (made if isinstance(made, Iterable) else [made])]

    def _piece(self, piece: Any) -> tuple[str, int, float]:
        """A piece's text, label and weight, which is 0 if it is not trained."""
        is_piece = isinstance(piece, tuple | list) and len(piece) in (2, 3)
        if not is_piece or not is_text(piece[0]) or not isinstance(piece[1], numbers.Integral | np.bool_ | None):
            raise HfpadError(f"gave the piece {cite(piece)}, not a (text, label) pair, or (text, label, weight).")
        text, label, weight = piece[0], piece[1], piece[2] if len(piece) == 3 else None
        if weight is not None and not is_weight(weight):
            raise HfpadError(f"gave the weight {cite(weight)}, not a finite number of at least 0.")
        if label is None or label == IGNORE or (self.kind == "causal_lm" and not label):
            return text, IGNORE, 0
        return text, int(label), 1 if weight is None else float(weight)
