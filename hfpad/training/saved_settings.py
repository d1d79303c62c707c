"""Saves with a model how its training texts were cut and labelled, for `tag`, `classify` and the pipeline.

Only settings are saved, and never a word of the training set.
"""

from __future__ import annotations

import unicodedata
from collections import Counter
from dataclasses import replace
from itertools import chain, groupby, islice, pairwise
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hfpad.collating.columns import column_names
from hfpad.data.record import Record, find_record
from hfpad.encoding.holder import is_hfpad_tokenizer, setup_of
from hfpad.formats import read_yaml, write_yaml
from hfpad.inference.trained_policy import ADAPTER_KEY, CONFIG_KEYS, Trained, chooses_cuts
from hfpad.loading.gather import is_stored
from hfpad.modeling.facts.heads import Classifier
from hfpad.modeling.facts.model_facts import find_model
from hfpad.modeling.facts.structure import has_head
from hfpad.schema import IGNORE
from hfpad.tasks.word_rule import CONFIG_KEY, WordRule
from hfpad.tokenizer_base import SAVED_FILE

_SAMPLE_TOKENS, _SAMPLE_ROWS = 200_000, 200


def save_settings(model: torch.nn.Module, dataset: Any, tok: Any) -> None:
    """Put a training set's policy, and a tagger's way of labelling, in the model's config."""
    inner, head = find_model(model), Classifier.of(model)
    if inner is None or dataset is None:
        return
    is_served = head is not None or has_head(inner, "ForQuestionAnswering")
    record = find_record(dataset) if is_served else None
    policy = record.policy if record else None
    if record is None and is_hfpad_tokenizer(tok) and is_served:
        policy = asked if chooses_cuts(asked := setup_of(tok, "Trainer").asked) else None
    Trained(policy, getattr(record and record.task, "max_question_length", None)).save_policy_in(inner.config)

    tokenizer = setup_of(tok, "Trainer").vocabulary.tokenizer if is_hfpad_tokenizer(tok) else tok
    inherited = WordRule.saved_in(inner.config)
    is_tagger = head is not None and head.labels_tokens
    if rule := _word_rule(dataset, record, tokenizer, inherited) if is_tagger else inherited:
        rule.without_words().save_in(inner.config)  # Release 0.2.0 put words there.
    else:
        vars(inner.config).pop(CONFIG_KEY, None)


def save_beside_adapter(model: torch.nn.Module, folder: str | Path) -> None:
    """An adapter's checkpoint has no model config, so write those settings and the labels into its `hfpad.yaml`."""
    config, path = getattr(find_model(model), "config", None), Path(folder, SAVED_FILE)
    saved = {key: getattr(config, key) for key in CONFIG_KEYS if hasattr(config, key)}
    if head := Classifier.of(model):
        names = [name or f"LABEL_{number}" for number, name in enumerate(head.names)]
        saved |= {"label_names": names, "problem_type": head.config.problem_type}
    if saved and Path(folder, "adapter_config.json").is_file():
        write_yaml(path, {**(read_yaml(path) if path.is_file() else {}), ADAPTER_KEY: saved})


def _word_rule(dataset: Any, record: Record | None, tokenizer: Any, inherited: WordRule | None) -> WordRule | None:
    """How a tagger's training set is labelled: as its task says, or else as its rows show."""
    can_decode = hasattr(tokenizer, "batch_decode")
    if record and (all_pieces := getattr(record.task, "all_pieces", None)) is not None:
        can_learn = is_stored(dataset) and "word_ids" in dataset.column_names and can_decode and not all_pieces
        rule = WordRule.learn(_sentences(dataset, tokenizer)) if can_learn else WordRule(all_pieces)
        return replace(rule, task=record.task.name)
    all_pieces = _labels_all_pieces(dataset, tokenizer) if can_decode else None
    if all_pieces or (all_pieces is None and record):  # `tasks.Custom` labels all the tokens of a piece of text.
        return WordRule(all_pieces=True)
    is_outdated = inherited is not None and inherited.all_pieces and all_pieces is False
    return None if inherited is None or is_outdated else replace(inherited, task=None)


def _labels_all_pieces(dataset: Any, tokenizer: Any) -> bool | None:
    """Whether a piece that goes on with a labelled word mostly has a label too. None if no such piece is found."""
    if not {"input_ids", "labels"} <= set(
        column_names(dataset) if is_stored(dataset) or isinstance(dataset, list) else ()
    ):
        return None
    if is_stored(dataset):
        dataset = dataset.with_format(None).select_columns(["input_ids", "labels"])
    pairs = Counter[tuple[int, int, bool]]()
    for row in map(dataset.__getitem__, range(0, len(dataset), len(dataset) // _SAMPLE_ROWS + 1)):
        if np.ndim(row["labels"]) == 1:
            tokens = pairwise(islice(zip(map(int, row["input_ids"]), map(int, row["labels"]), strict=False), 512))
            pairs.update((one, other, label != IGNORE) for (one, before), (other, label) in tokens if before != IGNORE)
    if not pairs:
        return None
    firsts, both = (tokenizer.batch_decode([list(pair[:size]) for pair in pairs]) for size in (1, 2))
    votes = Counter[bool]()
    for (pair, count), first, text in zip(pairs.items(), firsts, both, strict=True):
        junction = text[len(first) - 1 : len(first) + 1]
        if len(junction) == 2 and text.startswith(first) and junction.isalnum():
            votes[pair[2]] += count
    return votes[True] > votes[False] if votes else None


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
