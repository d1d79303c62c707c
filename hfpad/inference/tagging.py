"""Entities in a text of any length."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from hfpad.arrays.ragged import Array, Ragged
from hfpad.encoding.encoder import Encoded, Encoder
from hfpad.encoding.holder import setup_of
from hfpad.encoding.texts import text_columns
from hfpad.errors import HfpadError, RowError, cite
from hfpad.inference.entities import Entity, Reading, choose_windows
from hfpad.inference.prepared_rows import grouped
from hfpad.inference.runner import Runner, check_finite, require_output, setup_for, whole_texts
from hfpad.inference.trained_policy import Trained, chooses_cuts
from hfpad.modeling.facts.model_facts import unwrap
from hfpad.planning.cuts import plan_short_windows, plan_word_windows
from hfpad.policies import Policy, Truncation, Windows
from hfpad.tasks.base import Rows
from hfpad.tasks.tag_schemes import Scheme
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
    crosses the edge of a window stays whole. Its score is the mean over the pieces that were read. The windows are
    those of the tokenizer's policy, or else those that the model was trained under.

    Args:
        all_pieces: Whether training labelled every piece of a word, or only the first. By default as hfpad's Trainer
            saved it in the model's config; for other models, the first piece of each run of letters is read.
    """
    config = unwrap(model).config
    trained = Trained.of(config, tok).without_mere_cut()
    rule = _word_rule(trained.words, all_pieces)
    names, _ = trained.head_of(config)
    scheme = Scheme.of(list(map(str, names)))
    runner = Runner(model, setup_for(model, tok, partial(_policy, trained)), batch_size, max_tokens, progress)
    asked = setup_of(as_hfpad_tokenizer(tok), "tag").asked
    has_own_windows = trained.filled(asked, runner.setup.model_limit).windows is not None
    breaks_at_words = has_own_windows and rule is not None and rule.breaks_at_words

    def best_label(output: Any) -> torch.Tensor:
        logits = require_output(output, "logits", "AutoModelForTokenClassification")
        if logits.shape[2:] != scheme.kinds.shape:
            raise HfpadError("This model does not tag tokens. Load it with AutoModelForTokenClassification.")
        return torch.stack([logits.argmax(-1).float(), logits.float().softmax(-1).amax(-1)], -1)

    def work(block: list[str]) -> Iterator[list[Entity]]:
        readings = [Reading(text, rule) for text in block]
        if breaks_at_words:
            encoded, is_read = _in_word_windows(runner.encoder, readings)
        else:
            encoded = _encode(runner.encoder, [reading.shown for reading in readings], has_own_windows)
            is_read = encoded.is_in_best_window().values
        ids = encoded.tokens[0].ids
        keys = encoded.layout.gather([np.arange(len(ids.values))], -1)
        is_text = keys.values >= 0
        rows, predictions = keys.row_numbers()[is_text], runner.per_token(Rows.of(encoded), best_label).values[is_text]
        check_finite(predictions, encoded.plan.source[rows])
        labels, spans = predictions[:, 0].astype(np.int64), encoded.offset_mapping().values[is_text]
        whole = scheme if rule is not None and rule.is_of_spans else None
        chosen = choose_windows(rows, keys.values[is_text], is_read[is_text], labels, whole)
        for reading, places in zip(readings, grouped(encoded.plan.source[rows[chosen]], len(block)), strict=True):
            own = chosen[places]
            yield reading.entities(spans[own], labels[own], predictions[own, 1], scheme)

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


def _word_rule(saved: WordRule | None, all_pieces: bool | None) -> WordRule | None:
    if not isinstance(all_pieces, bool | None):
        raise HfpadError(f"all_pieces must be True, False or None, not {cite(all_pieces)}.")
    return saved if all_pieces is None else replace(saved or WordRule(), all_pieces=all_pieces)


def _policy(trained: Trained, asked: Policy, model_limit: int | None) -> Policy:
    policy = trained.filled(asked, model_limit)
    if chooses_cuts(policy) and not chooses_cuts(asked):  # Where training cut a text, windows of that length read on.
        windows = policy.windows or Windows((policy.max_length or model_limit or 0) // 4)
        return replace(policy, truncation=Truncation(), windows=windows if policy.max_length or model_limit else None)
    if policy.truncation.side == "middle":
        raise HfpadError("Cutting out the middle would join entities that lie apart. Use windows to tag a long text.")
    return whole_texts(policy, model_limit)


def _encode(encoder: Encoder, texts: list[str], has_own_windows: bool) -> Encoded:
    tokens, template = encoder.tokenize(texts, spans=True), encoder.vocabulary.template(1)
    budget, room = encoder.budget(template), WINDOW - template.special_count
    if has_own_windows or not encoder.policy.windows or budget is None or budget <= room:
        return encoder.encode(tokens)
    return encoder.encode(tokens, plan=plan_short_windows(tokens.ids.lengths, budget, room, OVERLAP))


def _in_word_windows(encoder: Encoder, readings: Sequence[Reading]) -> tuple[Encoded, Array]:
    """The windows of `tasks.TokenClassification`, and for each of their tokens whether it is read there."""
    tokens = encoder.tokenize([reading.shown for reading in readings], spans=True)
    ids, room, windows = tokens.ids, encoder.budget(encoder.vocabulary.template(1)), encoder.policy.windows
    assert tokens.spans is not None
    assert room is not None
    assert windows is not None
    spans = ids.like(tokens.spans)
    words = [np.maximum.accumulate(reading.word_numbers(spans[number])) for number, reading in enumerate(readings)]
    is_first = np.concatenate([np.diff(each, prepend=-2) > 0 for each in words])
    pieces = np.arange(len(is_first)) - np.flatnonzero(is_first)[np.cumsum(is_first) - 1]  # the place in its word
    pieces %= room  # A word that is longer than a window counts as several.
    encoded = encoder.encode(tokens, plan=plan_word_windows(Ragged(pieces == 0, ids.offsets), room, windows.stride))
    return encoded, encoded.is_in_best_window(ids.positions() - pieces).values
