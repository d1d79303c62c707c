"""Entities in a text of any length."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from hfpad.arrays.ragged import Array, Ragged, offsets_of
from hfpad.encoding.encoder import Encoded, Encoder
from hfpad.encoding.holder import setup_of
from hfpad.encoding.texts import text_columns
from hfpad.encoding.words import Words, is_unspaced
from hfpad.errors import HfpadError, RowError, cite
from hfpad.inference.runner import Runner, check_finite, require_output, setup_for, whole_texts
from hfpad.inference.tag_schemes import OUTSIDE, Scheme
from hfpad.modeling.facts.model_facts import unwrap
from hfpad.planning.cuts import plan_short_windows
from hfpad.policies import Policy
from hfpad.tasks.base import Rows
from hfpad.tasks.word_rule import WordRule, hides_its_words
from hfpad.tokenizer import as_hfpad_tokenizer

# Taggers learn from sentences, and do worse far into a long window. Chosen on UNER's development set.
WINDOW, OVERLAP = 128, 64


def tag(
    model: torch.nn.Module,
    tok: Any,
    texts: Any,
    *,
    all_pieces: bool | None = None,
    batch_size: int | None = None,
    max_tokens: int | None = None,
    progress: bool = True,
) -> Any:
    """For each text, its entities: `{"entity_group", "score", "word", "start", "end"}`.

    A word is decided in the window where it has the most context. Entities are put together afterwards, so one that
    crosses the edge of a window stays whole. Its score is the mean over the pieces that were read.

    Args:
        all_pieces: Whether training labelled every piece of a word, or only the first. By default as hfpad's Trainer
            saved it in the model's config; for other models, the first piece of each run of letters is read.
    """
    config = unwrap(model).config
    rule = _word_rule(config, all_pieces)
    scheme = Scheme.of([str(config.id2label[number]) for number in range(len(config.id2label))])
    runner = Runner(model, setup_for(model, tok, _contiguous), batch_size, max_tokens, progress)
    has_own_windows = setup_of(as_hfpad_tokenizer(tok), "tag").asked.windows is not None

    def best_label(output: Any) -> torch.Tensor:
        logits = require_output(output, "logits", "AutoModelForTokenClassification")
        if logits.shape[2:] != scheme.kinds.shape:
            raise HfpadError("This model does not tag tokens. Load it with AutoModelForTokenClassification.")
        return torch.stack([logits.argmax(-1).float(), logits.float().softmax(-1).amax(-1)], -1)

    def work(block: list[str]) -> Iterator[list[dict[str, Any]]]:
        readings = [_Reading(text, rule) for text in block]
        encoded = _encode(runner.encoder, [reading.shown for reading in readings], has_own_windows)
        is_read = encoded.is_in_best_window().values & (encoded.layout.sequence_ids().values == 0)
        predictions, characters = (
            Ragged.from_lengths(column.values[is_read], encoded.plan.kept)
            for column in (runner.per_token(Rows.of(encoded), best_label), encoded.offset_mapping())
        )
        check_finite(predictions.values, predictions.row_numbers())
        for number, reading in enumerate(readings):
            yield reading.entities(characters[number], predictions[number], scheme)

    [column] = text_columns(texts)
    needs_spaces = rule and not rule.all_pieces and rule.joins_syllables
    if needs_spaces and (rows := [row for row, text in enumerate(column) if hides_its_words(text)]):
        problem = (
            f"is {cite(column[rows[0]])}, with no spaces to show where its words begin, and the model learned only the "
            "first piece of each word. Put spaces between the words, or train with all_pieces=True."
        )
        raise RowError(rows, problem, "texts")
    results = list(runner.map(work, column, len))
    return results[0] if isinstance(texts, str) else results


def _word_rule(config: Any, all_pieces: bool | None) -> WordRule | None:
    if not isinstance(all_pieces, bool | None):
        raise HfpadError(f"all_pieces must be True, False or None, not {cite(all_pieces)}.")
    saved = WordRule.saved_in(config)
    return saved if all_pieces is None else replace(saved or WordRule(), all_pieces=all_pieces)


def _contiguous(policy: Policy, model_limit: int | None) -> Policy:
    if policy.truncation.side == "middle":
        raise HfpadError("Cutting out the middle would join entities that lie apart. Use windows to tag a long text.")
    return whole_texts(policy, model_limit)


def _encode(encoder: Encoder, texts: list[str], has_own_windows: bool) -> Encoded:
    tokens, template = encoder.tokenize(texts, spans=True), encoder.vocabulary.template(1)
    budget, room = encoder.budget(template), WINDOW - template.special_count
    if has_own_windows or not encoder.policy.windows or budget is None or budget <= room:
        return encoder.encode(tokens)
    return encoder.encode(tokens, plan=plan_short_windows(tokens.ids.lengths, budget, room, OVERLAP))


class _Reading:
    """One text: what the model is shown, and which of its tokens speak for which characters.

    A model that learned only first pieces is shown the words with a space between them, as in training.
    """

    def __init__(self, text: str, rule: WordRule | None) -> None:
        self._text = text
        self._all_pieces = rule is not None and rule.all_pieces
        self._words = None if rule is None or rule.all_pieces else np.array(rule.split(text), np.int64).reshape(-1, 2)
        self.shown = text if self._words is None else " ".join(text[start:stop] for start, stop in self._words.tolist())

    def entities(self, spans: Array, predictions: Array, scheme: Scheme) -> list[dict[str, Any]]:
        """Put entities together from each token's characters in `shown`, and its label and score."""
        tokens, starts, stops = self._reach(spans)
        if not len(tokens):
            return []
        firsts = np.flatnonzero(np.append(True, starts[1:] >= np.maximum.accumulate(stops)[:-1]))
        starts, stops = starts[firsts], np.maximum.reduceat(stops, firsts)
        labels, scores = predictions[tokens[firsts], 0].astype(np.int64), predictions[tokens[firsts], 1]

        is_same_word = starts[1:] == stops[:-1]
        is_same_word[is_same_word] = [self._is_inside_word(place) for place in starts[1:][is_same_word].tolist()]
        bounds = np.flatnonzero(np.concatenate([[True], ~scheme.continues(labels, is_same_word), [True]]))
        return [
            {
                "entity_group": str(scheme.kinds[labels[first]]),
                "score": float(scores[first:after].mean()),
                "word": self._text[starts[first] : stops[after - 1]],
                "start": int(starts[first]),
                "end": int(stops[after - 1]),
            }
            for first, after in pairwise(bounds)
            if scheme.kinds[labels[first]] != OUTSIDE
        ]

    def _reach(self, spans: Array) -> tuple[Array, Array, Array]:
        """The tokens that may be read, and the characters that each would label. The first to reach them does."""
        if self._words is not None:
            word_starts = offsets_of(self._words[:, 1] - self._words[:, 0] + 1)
            # As in training, a token belongs to the word that it ends in, or before.
            starts, stops = self._words[np.searchsorted(word_starts, spans[:, 1], "right") - 1].T
            return np.arange(len(spans)), starts, stops
        words = Words(self._text)
        starts, stops = words.trimmed(spans[:, 0], spans[:, 1])
        tokens = np.flatnonzero(starts < stops)
        starts, stops = starts[tokens], stops[tokens]
        return (tokens, starts, stops) if self._all_pieces else (tokens, *words.widened(starts, stops))

    def _is_inside_word(self, place: int) -> bool:
        """Whether two pieces that meet here, and are both read, are of one word."""
        pair = self._text[place - 1 : place + 1]
        return not any(map(is_unspaced, pair)) and (self._all_pieces or (self._words is None and pair.isalnum()))
