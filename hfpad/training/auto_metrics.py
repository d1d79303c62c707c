"""`compute_metrics="auto"`: the usual metrics of a task, with each example counted once however many windows it has.

Predictions are decoded by the code that serves the model. Gold labels that were cut away count as missed.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import datasets
import numpy as np
import torch
import transformers

from hfpad.arrays.ragged import Array, Ragged
from hfpad.batches.layout import SEQ_LENGTHS
from hfpad.collating.columns import column_names
from hfpad.collating.stock_trainer import PACKED_PREDICTIONS
from hfpad.data.record import find_record
from hfpad.errors import HfpadError
from hfpad.formats import is_joined
from hfpad.inference.classifying import MULTI_LABEL
from hfpad.inference.entities import entity_runs
from hfpad.inference.metrics import class_metrics, entity_metrics, regression_metrics, squad_metrics
from hfpad.inference.predictions import (
    check_one_label_each,
    decode_answers,
    decode_entities,
    problem_type_of,
    word_labels,
)
from hfpad.inference.prepared_rows import PreparedRows, grouped, joined_error, missing_windows
from hfpad.inference.runner import check_finite
from hfpad.modeling.facts.heads import Classifier
from hfpad.modeling.facts.model_facts import find_model
from hfpad.modeling.facts.structure import has_head
from hfpad.policies import Side
from hfpad.schema import IGNORE
from hfpad.tasks.question_answering import ANSWER_TEXTS
from hfpad.tasks.row_text import LOST_LABELS, TEXT, TEXT_START
from hfpad.tasks.tag_schemes import OUTSIDE, Scheme
from hfpad.training.labels import head_to_note, label_names_of, noted, places_in

_FOR_ANSWERS = (ANSWER_TEXTS, TEXT, TEXT_START, "offset_mapping", "sequence_ids")


def check_scorable(model: torch.nn.Module, dataset: Any) -> None:
    """Refuse a model or a dataset that has no usual metric, or whose examples cannot be told apart."""
    inner, record, columns = find_model(model), find_record(dataset), column_names(dataset)
    writes_text = inner is not None and (inner.can_generate() or has_head(inner, ("ForMaskedLM", "ForCTC")))
    if writes_text or (record and (record.schema.loss == "next_tokens" or record.schema.masking)):
        raise HfpadError(
            "compute_metrics='auto' scores classes, tags, spans and extractive answers. For a model that writes text, "
            "leave it out and go by eval_loss, or pass a function."
        )
    if SEQ_LENGTHS in columns:
        raise HfpadError(PACKED_PREDICTIONS)
    if is_joined(dataset):
        raise joined_error()
    if problem := missing_windows(dataset):
        raise HfpadError(problem)
    if record and record.policy.windows and columns and "example_index" not in columns:
        raise HfpadError(
            "compute_metrics='auto' needs the column 'example_index' to put an example's windows together. Keep all "
            "the columns that prepare wrote: the Trainer gives the model only those that it takes."
        )
    if "start_positions" in columns and (missing := [name for name in _FOR_ANSWERS if name not in columns]):
        raise HfpadError(
            f"To score answers, compute_metrics='auto' needs the columns {missing}. Prepare the evaluation set with "
            "tasks.QuestionAnswering(answers=...), again if an earlier release did it, and keep its columns."
        )


def auto_metrics(
    model: torch.nn.Module, dataset: Any, prediction: transformers.EvalPrediction, side: Side | None
) -> dict[str, float]:
    """The metrics of the predictions for all of a dataset's rows, which are in its order."""
    check_scorable(model, dataset)
    outputs, gold = _joined(prediction.predictions), _joined(prediction.label_ids)
    prepared = _as_dataset(dataset, len(outputs[0]))
    if "start_positions" in prepared.column_names:
        return _of_answers(prepared, outputs, side)
    logits, labels, rows = outputs[0], gold[0], PreparedRows(prepared, (), "prepare")
    if labels.ndim == 2 and (logits.ndim == 3 or logits.dtype.kind != "f") and labels.dtype.kind != "f":
        names = _names(model, dataset, logits, labels)
        if "token_numbers" in rows:
            return _of_spans(prepared, rows, noted(logits, None, head_to_note(model, prepared)), names, side)
        return _of_tags(
            *(_by_word(rows, logits, names, side) if "scores_word" in rows else _by_token(rows, logits, labels)), names
        )
    if logits.ndim > 2 or labels.ndim > 2:
        raise HfpadError(
            f"compute_metrics='auto' knows no metric for logits of the shape {logits.shape} and labels of "
            f"{labels.shape}. Pass a function."
        )
    head = Classifier.of(model)
    return _of_classes(rows, logits, labels, head.config.problem_type if head else None)


def _joined(outputs: Any) -> list[Array]:
    """Each of the model's outputs as one array. Under `eval_do_concat_batches=False` they come as a list of batches."""
    if not isinstance(outputs, list):
        return (
            [np.asarray(part) for part in outputs[:2] if isinstance(part, np.ndarray)]
            if isinstance(outputs, tuple)
            else [np.asarray(outputs)]
        )
    parts = []
    for batches in zip(*map(_joined, outputs), strict=True):
        shape = np.max([batch.shape for batch in batches], 0)
        gaps = ([(0, 0), *((0, gap) for gap in (shape - batch.shape)[1:])] for batch in batches)
        parts.append(
            np.concatenate([np.pad(*each, constant_values=IGNORE) for each in zip(batches, gaps, strict=True)])
        )
    return parts


def _as_dataset(dataset: Any, size: int) -> datasets.Dataset:
    """The rows, with an `example_index`. A stream is read again. A row that `prepare` did not make is an example."""
    if "example_index" not in column_names(dataset):
        return datasets.Dataset.from_dict({"example_index": np.arange(size)})
    if not isinstance(dataset, datasets.Dataset):
        description = getattr(getattr(dataset, "info", None), "description", "")
        dataset = datasets.Dataset.from_list(list(dataset), info=datasets.DatasetInfo(description))
    if len(dataset) != size:
        raise HfpadError(
            f"There are predictions for {size:,} of {len(dataset):,} rows, so they cannot be scored by example. "
            "Evaluate every row: leave out dataloader_drop_last."
        )
    return dataset


def _names(model: torch.nn.Module, dataset: Any, logits: Array, labels: Array) -> list[str]:
    """The name of each of the model's classes: its own, or else the dataset's."""
    head, classes = (
        Classifier.of(model),
        logits.shape[2] if logits.ndim == 3 else int(max(logits.max(), labels.max())) + 1,
    )
    names = list(head.names if head and any(head.names) else label_names_of(dataset) or ())
    names += [None] * (classes - len(names))
    return [name or f"LABEL_{number}" for number, name in enumerate(names)]


def _model_ids(rows: PreparedRows, names: Sequence[str]) -> Array:
    """For each of the rows' label ids, the model's; and last, -1 for none. Names that it lacks are taken to line up."""
    own = rows.record and rows.record.label_names
    places = places_in(names, own) if own else range(len(names))
    return np.array([*(number if place < 0 else place for number, place in enumerate(places)), -1])


def _of_answers(prepared: datasets.Dataset, outputs: Sequence[Array], side: Side | None) -> dict[str, float]:
    if len(outputs) < 2 or outputs[0].ndim != 2:
        raise HfpadError(
            "compute_metrics='auto' needs the start and end logits. Leave out preprocess_logits_for_metrics."
        )
    rows = PreparedRows(prepared, _FOR_ANSWERS, "tasks.QuestionAnswering")
    gold = {example: json.loads(texts) for example, texts in zip(rows.source.tolist(), rows[ANSWER_TEXTS], strict=True)}
    answers = decode_answers(
        prepared, None, *outputs, handle_impossible_answer=not all(gold.values()), padding_side=side
    )
    return squad_metrics([answers[example] for example in gold], list(gold.values()))


def _of_spans(
    prepared: datasets.Dataset, rows: PreparedRows, logits: Array, names: Sequence[str], side: Side | None
) -> dict[str, float]:
    def entities(predictions: Any) -> set[tuple[int, int, int, str]]:
        decoded = decode_entities(prepared, predictions, label_names=names, padding_side=side)
        return {
            (number, each["start"], each["end"], each["entity_group"])
            for number, own in enumerate(decoded)
            for each in own
        }

    labels, model_ids = rows["labels"], _model_ids(rows, names)
    ids = labels.like(model_ids[np.maximum(labels.values, -1)])
    gold = entities([ids[row] for row in range(len(ids))])
    own_kinds = Scheme.of((rows.record and rows.record.label_names) or names).kinds.tolist()
    kinds = dict(zip(own_kinds, Scheme.of(names).kinds[model_ids[:-1]].tolist(), strict=True))
    for example, lost in zip(rows.source.tolist(), rows[LOST_LABELS], strict=True):
        gold.update((example, start, end, kinds.get(kind, kind)) for start, end, kind in json.loads(lost or "[]"))
    return entity_metrics(entities(logits), gold)


def _by_word(rows: PreparedRows, logits: Array, names: Sequence[str], side: Side | None) -> tuple[Ragged, Ragged]:
    """For each example, the predicted and the gold label of each word that has one. A word that was cut off gets -1."""
    labels: Ragged = rows["labels"]
    if logits.ndim == 3:
        check_finite(logits.reshape(len(logits), -1), rows.source)
    found, gold = word_labels(rows, logits, side), word_labels(rows, [labels[row] for row in range(len(labels))], side)
    for example, cut in zip(rows.source.tolist(), rows.get(LOST_LABELS, ()), strict=False):
        if cut and len(tags := json.loads(cut)) == (found[example] < 0).sum():
            gold[example][found[example] < 0] = tags
    is_gold = gold.values >= 0
    lengths = gold.like(is_gold).row_sums()
    return Ragged.from_lengths(found.values[is_gold], lengths), Ragged.from_lengths(
        _model_ids(rows, names)[gold.values[is_gold]], lengths
    )


def _by_token(rows: PreparedRows, logits: Array, labels: Array) -> tuple[Ragged, Ragged]:
    """For each example, the predicted and the gold label of each token that has one, window after window."""
    order = np.argsort(rows.source, kind="stable")
    is_gold, found = labels[order] != IGNORE, logits[order, : labels.shape[1]]
    found = found[is_gold]
    if found.ndim == 2:
        check_finite(found, rows.source[order][np.nonzero(is_gold)[0]])
    gold = Ragged.from_lengths(labels[order][is_gold], np.bincount(rows.source[order], is_gold.sum(1)).astype(np.int64))
    return gold.like(found.argmax(1) if found.ndim == 2 else found), gold


def _of_tags(found: Ragged, gold: Ragged, names: Sequence[str]) -> dict[str, float]:
    """Tags that mark no entities, such as parts of speech, are scored as classes."""
    scheme = Scheme.of([*names, OUTSIDE])  # The last is for -1.
    if OUTSIDE not in names and not scheme.opens.any():
        return class_metrics(found.values, gold.values)

    def entities(labels: Ragged) -> set[tuple[int, int, int, str]]:
        return {(example, *run) for example in range(len(labels)) for run in entity_runs(labels[example], scheme)}

    is_right = (found.values == gold.values) | (found.values < 0) & (scheme.kinds[gold.values] == OUTSIDE)
    return {
        **entity_metrics(entities(found), entities(gold)),
        "accuracy": float(is_right.sum() / max(len(is_right), 1)),
    }


def _of_classes(rows: PreparedRows, logits: Array, labels: Array, problem_type: str | None) -> dict[str, float]:
    """As in `classify`, a text's logits are the mean of its windows'."""
    check_one_label_each(rows, labels)
    examples = [own for own in grouped(rows.source, rows.examples) if len(own)]
    gold = labels[[own[0] for own in examples]]
    if logits.dtype.kind != "f":
        if len(examples) < len(rows):
            raise HfpadError("A text's windows are merged by their logits. Leave out preprocess_logits_for_metrics.")
        return class_metrics(logits[np.concatenate(examples)], gold)
    logits = logits.reshape(len(logits), -1).astype(np.float32)
    check_finite(logits, rows.source)
    merged = np.stack([logits[own].mean(0) for own in examples])
    problem_type = problem_type or problem_type_of(labels, merged.shape[1])
    if problem_type == "regression":
        return regression_metrics(merged, gold.reshape(merged.shape))
    if problem_type == MULTI_LABEL:
        return class_metrics(merged >= 0, gold.reshape(merged.shape) >= 0.5)
    gold = gold.argmax(1) if gold.ndim == 2 and gold.shape[1] > 1 else gold.reshape(-1)
    return class_metrics(merged.argmax(1)[gold != IGNORE], gold[gold != IGNORE].astype(np.int64))
