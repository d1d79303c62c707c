"""Saves in a tagger's config how its training words were labelled, for `hfpad.tag`."""

from __future__ import annotations

import unicodedata
from collections import Counter
from itertools import groupby
from operator import itemgetter
from typing import Any

from hfpad.data.record import find_record
from hfpad.encoding.holder import is_hfpad_tokenizer, setup_of
from hfpad.loading.gather import is_stored
from hfpad.modeling.classifier import Classifier
from hfpad.tasks.word_rule import WordRule

_SAMPLE_TOKENS = 200_000


def save_word_rule(model: Any, dataset: Any, tok: Any) -> None:
    """Do nothing unless the model tags tokens, and the dataset's record says which pieces have labels."""
    head = Classifier.of(model)
    record = find_record(dataset) if head is not None and head.labels_tokens else None
    all_pieces = getattr(record and record.task, "all_pieces", None)
    if head is None or all_pieces is None:
        return
    tokenizer = setup_of(tok, "Trainer").vocabulary.tokenizer if is_hfpad_tokenizer(tok) else tok
    can_learn = is_stored(dataset) and "word_ids" in dataset.column_names and hasattr(tokenizer, "batch_decode")
    rule = WordRule.learn(_words(dataset, tokenizer)) if can_learn and not all_pieces else WordRule(all_pieces)
    rule.save_in(head.config)


def _words(dataset: Any, tokenizer: Any) -> Counter[str]:
    """The words of rows from all over a dataset, with their counts."""
    rows = dataset.with_format(None).select_columns(["input_ids", "word_ids"])
    head = rows[:100]["input_ids"]
    step = 1 + len(rows) * sum(map(len, head)) // (max(len(head), 1) * _SAMPLE_TOKENS)
    pieces = Counter(
        tuple(map(itemgetter(1), word))
        for word_ids, input_ids in zip(*itemgetter("word_ids", "input_ids")(rows[::step]), strict=True)
        for number, word in groupby(zip(word_ids, input_ids, strict=True), itemgetter(0))
        if number >= 0
    )
    words = Counter[str]()
    for text, count in zip(tokenizer.batch_decode(list(map(list, pieces))), pieces.values(), strict=False):
        words[unicodedata.normalize("NFC", "".join(text.split()))] += count
    for unknown in ("", tokenizer.unk_token):
        del words[unknown]
    return words
