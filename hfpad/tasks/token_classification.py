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
from hfpad.errors import HfpadError, RowError, check_choice, check_int, cite, count
from hfpad.planning.cuts import plan_word_windows
from hfpad.schema import IGNORE, Column, Schema, standard
from hfpad.tasks.base import Rows, Task
from hfpad.tasks.empty_windows import checked_share, thinned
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
from hfpad.tasks.row_text import LOST_LABELS, PER_ROW, TEXT_SCHEMA, in_first_rows, text_of_rows
from hfpad.tasks.tag_schemes import OUTSIDE


@dataclass(frozen=True)
class TokenClassification(Task):
    """The ids are those of the words joined by spaces, and a word's first piece carries its tag.

    Windows break between words, and each word is scored in the one where it has the most context. A word that makes
    no token gets the unknown token, so that none vanishes. `hfpad.decode_tags` maps predictions back to words.

    Args:
        tags: The column of tags, names or ids; or None for rows without labels.
        label_names, integers: As in `Classification`.
        all_pieces: Label a word's other pieces too, with `B-` turned into `I-`.
        keep_empty, seed: The share of the windows with only `O` to keep for training, and the seed of that choice.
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
    keep_empty: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("label_names", checked_names(self.label_names))
        check_choice("integers", self.integers, INTEGERS)
        self._set("keep_empty", checked_share(self.keep_empty))
        self._set("seed", check_int("seed", self.seed, minimum=0))

    def schema(self) -> Schema:
        bookkeeping = {"scores_word": Column("bookkeeping"), "word_count": PER_ROW, **TEXT_SCHEMA}
        bookkeeping |= {LOST_LABELS: PER_ROW} if self.tags else {}
        return super().schema().with_columns(**standard("word_ids", "offset_mapping"), **bookkeeping)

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
        texts = [" ".join(sentence) for sentence in words]
        ids, spans, word_of = _tokenize(texts, words, encoder)
        is_first = np.diff(word_of, prepend=-1) > 0
        pieces = np.arange(len(word_of)) - np.flatnonzero(is_first)[word_of]  # each token's place in its word

        policy, dropped = encoder.policy, np.zeros(len(words), np.int64)
        if policy.windows:
            room = encoder.budget(encoder.vocabulary.template(1))
            assert room is not None
            fits = pieces < room  # The end of a word that is longer than a window is cut.
            dropped = ids.like(~fits).row_sums()
            ids = Ragged.from_lengths(ids.values[fits], ids.lengths - dropped)
            spans, word_of, is_first, pieces = spans[fits], word_of[fits], is_first[fits], pieces[fits]
            plan = plan_word_windows(ids.like(is_first), room, policy.windows.stride)
        else:
            plan = encoder.plan([ids.lengths])
        encoded = encoder.encode(Tokens(ids, spans), plan=plan)

        gather = encoded.layout.gather
        is_scored = encoded.is_in_best_window(ids.positions() - pieces).values  # A word's pieces stay together.
        scores_word = is_scored & gather([is_first], False).values
        word_counts = np.array([len(sentence) for sentence in words], np.int32)
        first_words, offsets = offsets_of(word_counts), encoded.offset_mapping()
        word_ids = gather([(word_of - first_words[ids.row_numbers()]).astype(np.int32)], -1)
        made = Rows.of(
            encoded,
            word_ids=word_ids,
            scores_word=word_ids.like(scores_word),
            word_count=word_counts[plan.source],
            offset_mapping=offsets,
            **text_of_rows(texts, plan.source, offsets, word_ids.values >= 0),
        )
        costs = replace(
            made.costs, tokens_in=made.costs.tokens_in + dropped, tokens_dropped=made.costs.tokens_dropped + dropped
        )
        if tags is None:
            return replace(made, costs=costs)

        by_token = gather([np.where(is_first, tags[0][word_of], tags[1][word_of])], IGNORE).values
        labels = word_ids.like(np.where(is_scored, by_token, IGNORE).astype(np.int32))
        is_cut = np.ones(first_words[-1], bool)
        is_cut[gather([word_of], -1).values[scores_word]] = False
        cut_tags = Ragged.from_lengths(tags[0][is_cut], Ragged(is_cut, first_words).row_sums()).tolist()
        columns = {**made.columns, "labels": labels, LOST_LABELS: in_first_rows(plan.source, cut_tags)}
        return self._thinned(Rows(plan.source, columns, costs), labels, examples)

    def _thinned(self, rows: Rows, labels: Ragged, examples: Examples) -> Rows:
        if self.keep_empty == 1 or self.tags is None or not len(examples):
            return rows
        names = declared_names(self.label_names, self.tags, [examples.features.get(self.tags)]) or ()
        if OUTSIDE not in names:
            raise HfpadError(f"keep_empty needs label_names with {OUTSIDE!r}, to know which windows have no entity.")
        has_entity = labels.like(~np.isin(labels.values, (IGNORE, names.index(OUTSIDE)))).row_sums() > 0
        return thinned(rows, has_entity, self.keep_empty, self.seed)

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


def _tokenize(
    texts: Sequence[str], sentences: Sequence[Sequence[str]], encoder: Encoder
) -> tuple[Ragged, Array, Array]:
    """The ids of each sentence; and for each token its characters, and its word, numbered across all sentences."""
    tokens = encoder.tokenize(texts, spans=True)
    assert tokens.spans is not None
    # Laid end to end, each word is followed by one space. A token belongs to the word that it ends in, or before.
    word_starts = offsets_of([len(word) + 1 for words in sentences for word in words])
    first_words = offsets_of([len(words) for words in sentences])
    stops = tokens.spans[:, 1] + word_starts[first_words[tokens.ids.row_numbers()]]
    word_of = np.maximum.accumulate(np.searchsorted(word_starts, stops, "right") - 1)

    vanished = np.setdiff1d(np.arange(first_words[-1]), word_of)
    if not len(vanished):
        return tokens.ids, tokens.spans, word_of
    sentence = np.searchsorted(first_words, vanished, "right") - 1
    unknown = encoder.vocabulary.tokenizer.unk_token_id
    if unknown is None:
        raise RowError(
            np.unique(sentence), "has a word that makes no token, and there is no unknown token to stand in."
        )
    places = np.searchsorted(word_of, vanished)
    lengths = tokens.ids.lengths + np.bincount(sentence, minlength=len(sentences))
    ids = Ragged.from_lengths(np.insert(tokens.ids.values, places, unknown), lengths)
    spans = (
        np.stack([word_starts[vanished], word_starts[vanished + 1] - 1], 1) - word_starts[first_words[sentence], None]
    )
    return ids, np.insert(tokens.spans, places, spans, 0), np.insert(word_of, places, vanished)
