"""A tag for each word."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np

from hfpad.arrays.convert import flatten
from hfpad.arrays.ragged import Array, Ragged, offsets_of
from hfpad.encoding.encoder import Encoder
from hfpad.encoding.engines.base import Tokens
from hfpad.encoding.texts import is_text
from hfpad.errors import HfpadError, RowError, check_choice, cite, count
from hfpad.planning.cuts import plan_word_windows
from hfpad.schema import IGNORE, Column, Schema, standard
from hfpad.tasks.base import Rows, Task
from hfpad.tasks.examples import Examples
from hfpad.tasks.label_names import (
    INTEGERS,
    Integers,
    LabelIds,
    checked_names,
    declared_names,
    settle_integers,
    settle_names,
)


@dataclass(frozen=True)
class TokenClassification(Task):
    """The ids are those of the words joined by spaces, and a word's first piece carries its tag.

    Windows break between words, and each word is scored in the one where it has the most context. A word that makes
    no token gets the unknown token, so that none vanishes. `hfpad.decode_tags` maps predictions back to words.

    Args:
        tags: The column of tags, names or ids; or None for rows without labels.
        label_names, integers: As in `Classification`.
        all_pieces: Label a word's other pieces too, with `B-` turned into `I-`.
    """

    name = "token_classification"
    label_kind = "token_classification"
    column_fields = ("words", "tags")

    words: str = "tokens"
    _: KW_ONLY
    tags: str | None = "ner_tags"
    label_names: Sequence[str] | None = None
    all_pieces: bool = False
    integers: Integers = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("label_names", checked_names(self.label_names))
        check_choice("integers", self.integers, INTEGERS)

    def schema(self) -> Schema:
        bookkeeping = {"scores_word": Column("bookkeeping"), "word_count": Column("bookkeeping", per="row")}
        return super().schema().with_columns(**standard("word_ids"), **bookkeeping)

    def settled(self, splits: Sequence[Any]) -> TokenClassification:
        if self.tags is None:
            return self
        names = settle_names(self.label_names, self.tags, splits)
        features = [(split.features or {}).get(self.tags) for split in splits]
        if names and self.all_pieces and not declared_names(self.label_names, self.tags, features):
            names = sorted({*names, *map(_inside, names)})
        return replace(self, label_names=names, integers=self.integers or settle_integers(names, self.tags, splits))

    def remedy(self, encoder: Encoder) -> str:
        long_words = f"A word that is longer than a window loses its end. Raise max_length (now {encoder.max_length})."
        return long_words if encoder.policy.windows else encoder.remedy

    def rows(self, examples: Examples, encoder: Encoder) -> Rows:
        words = examples.parse(self.words, _checked_words)
        tags = None if self.tags is None else self._tags(examples, self.tags, words)
        ids, word_of = _tokenize(words, encoder)
        is_first = np.diff(word_of, prepend=-1) > 0
        pieces = np.arange(len(word_of)) - np.flatnonzero(is_first)[word_of]  # each token's place in its word

        policy, dropped = encoder.policy, np.zeros(len(words), np.int64)
        if policy.windows:
            room = encoder.budget(encoder.vocabulary.template(1))
            assert room is not None
            fits = pieces < room  # The end of a word that is longer than a window is cut.
            dropped = ids.like(~fits).row_sums()
            ids = Ragged.from_lengths(ids.values[fits], ids.lengths - dropped)
            word_of, is_first, pieces = word_of[fits], is_first[fits], pieces[fits]
            plan = plan_word_windows(ids.like(is_first), room, policy.windows.stride)
        else:
            plan = encoder.plan([ids.lengths])
        encoded = encoder.encode(Tokens(ids), plan=plan)

        gather = encoded.layout.gather
        is_scored = encoded.is_in_best_window(ids.positions() - pieces).values  # A word's pieces stay together.
        scores_word = is_scored & gather([is_first], False).values
        word_counts = np.array([len(sentence) for sentence in words], np.int32)
        columns: dict[str, Ragged | Array] = {
            "word_ids": gather([(word_of - offsets_of(word_counts)[ids.row_numbers()]).astype(np.int32)], -1),
            "scores_word": encoded.input_ids.like(scores_word),
            "word_count": word_counts[plan.source],
        }
        if tags is not None:
            by_token = gather([np.where(is_first, tags[0][word_of], tags[1][word_of])], IGNORE).values
            columns["labels"] = encoded.input_ids.like(np.where(is_scored, by_token, IGNORE).astype(np.int32))
        made = Rows.of(encoded, **columns)
        costs = replace(
            made.costs, tokens_in=made.costs.tokens_in + dropped, tokens_dropped=made.costs.tokens_dropped + dropped
        )
        return replace(made, costs=costs)

    def _tags(self, examples: Examples, column: str, words: Sequence[Sequence[str]]) -> tuple[Array, Array]:
        """For each word, the label of its first piece and of its others."""
        ids = LabelIds(self.label_names, self.integers, column, examples.features.get(column))
        ids.check_readable([tag for tags in examples[column] if isinstance(tags, list | tuple) for tag in tags])
        names = ids.names

        def read(tags: Any, sentence: Sequence[str]) -> list[int]:
            if not isinstance(tags, list | tuple):
                raise HfpadError(f"is {cite(tags)}, not a list of tags.")
            if len(tags) != len(sentence):
                raise HfpadError(f"has {count(len(tags), 'tag')} for {count(len(sentence), 'word')}.")
            return [IGNORE if tag == IGNORE else ids(tag) for tag in tags]

        first = flatten(examples.parse(column, read, words))
        if not self.all_pieces:
            return first, np.full_like(first, IGNORE)
        if names is None or not set(map(_inside, names)) <= set(names):
            raise HfpadError("all_pieces needs label_names, with an 'I-' tag for every 'B-' tag.")
        inside = np.array([ids(_inside(name)) for name in names])
        return first, np.where(first == IGNORE, IGNORE, inside[np.maximum(first, 0)])


def _inside(name: str) -> str:
    return f"I{name[1:]}" if name == "B" or name.startswith("B-") else name


def _checked_words(words: Any) -> Sequence[str]:
    if not isinstance(words, list | tuple) or not words or not all(map(is_text, words)):
        raise HfpadError(f"is {cite(words)}, not a list of one or more words.")
    return words


def _tokenize(sentences: Sequence[Sequence[str]], encoder: Encoder) -> tuple[Ragged, Array]:
    """The ids of each sentence, and for each token its word, numbered across all sentences."""
    tokens = encoder.tokenize([" ".join(words) for words in sentences], spans=True)
    assert tokens.spans is not None
    # Laid end to end, each word is followed by one space. A token belongs to the word that it ends in, or before.
    word_starts = offsets_of([len(word) + 1 for words in sentences for word in words])
    first_words = offsets_of([len(words) for words in sentences])
    stops = tokens.spans[:, 1] + word_starts[first_words[tokens.ids.row_numbers()]]
    word_of = np.maximum.accumulate(np.searchsorted(word_starts, stops, "right") - 1)

    vanished = np.setdiff1d(np.arange(first_words[-1]), word_of)
    if not len(vanished):
        return tokens.ids, word_of
    sentence = np.searchsorted(first_words, vanished, "right") - 1
    unknown = encoder.vocabulary.tokenizer.unk_token_id
    if unknown is None:
        raise RowError(
            np.unique(sentence), "has a word that makes no token, and there is no unknown token to stand in."
        )
    places = np.searchsorted(word_of, vanished)
    lengths = tokens.ids.lengths + np.bincount(sentence, minlength=len(sentences))
    ids = Ragged.from_lengths(np.insert(tokens.ids.values, places, unknown), lengths)
    return ids, np.insert(word_of, places, vanished)
