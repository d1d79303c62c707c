"""Saves in a tagger's config how its training words were labelled, for `hfpad.tag`."""

from __future__ import annotations

import unicodedata
from itertools import chain, groupby
from operator import itemgetter
from typing import Any

import torch

from hfpad.data.record import find_record
from hfpad.encoding.holder import is_hfpad_tokenizer, setup_of
from hfpad.loading.gather import is_stored
from hfpad.modeling.facts.heads import Classifier
from hfpad.modeling.facts.model_facts import find_model
from hfpad.tasks.word_rule import WordRule

_SAMPLE_TOKENS = 200_000


def save_word_rule(model: torch.nn.Module, dataset: Any, tok: Any) -> None:
    """Save the rule of a tagger's training set, if its record says which pieces have labels.

    Any other model that is to be trained keeps the rule it came with, without the words that release 0.2.0 put there.
    """
    head = Classifier.of(model)
    record = find_record(dataset) if head is not None and head.labels_tokens else None
    all_pieces = getattr(record and record.task, "all_pieces", None)
    if head is None or all_pieces is None:
        config = getattr(find_model(model), "config", None)
        if dataset is not None and (inherited := WordRule.saved_in(config)):
            inherited.without_words().save_in(config)
        return
    tokenizer = setup_of(tok, "Trainer").vocabulary.tokenizer if is_hfpad_tokenizer(tok) else tok
    can_learn = is_stored(dataset) and "word_ids" in dataset.column_names and hasattr(tokenizer, "batch_decode")
    rule = WordRule.learn(_sentences(dataset, tokenizer)) if can_learn and not all_pieces else WordRule(all_pieces)
    rule.without_words().save_in(head.config)


def _sentences(dataset: Any, tokenizer: Any) -> list[list[str]]:
    """The words of rows from all over a dataset."""
    rows = dataset.with_format(None).select_columns(["input_ids", "word_ids"])
    head = rows[:100]["input_ids"]
    step = 1 + len(rows) * sum(map(len, head)) // (max(len(head), 1) * _SAMPLE_TOKENS)
    sentences = [
        [
            tuple(map(itemgetter(1), word))
            for number, word in groupby(zip(word_ids, input_ids, strict=True), itemgetter(0))
            if number >= 0
        ]
        for word_ids, input_ids in zip(*itemgetter("word_ids", "input_ids")(rows[::step]), strict=True)
    ]
    distinct = list(set(chain.from_iterable(sentences)))
    texts = (
        unicodedata.normalize("NFC", "".join(text.split())) for text in tokenizer.batch_decode([*map(list, distinct)])
    )
    words = dict(zip(distinct, texts, strict=False))
    return [[words[ids] for ids in each if words[ids] not in ("", tokenizer.unk_token)] for each in sentences]
