"""Metrics of results by example: SQuAD's, and those of classes, entities and numbers."""

from __future__ import annotations

import re
import string
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Set
from typing import Any

import numpy as np

from hfpad.arrays.ragged import Array
from hfpad.encoding.texts import as_list
from hfpad.errors import HfpadError, RowError, cite

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(a|an|the)\b")


def class_metrics(found: Array, gold: Array) -> dict[str, float]:
    """Accuracy, and F1 as scikit-learn averages it: `f1` is "macro", beside `f1_micro` and `f1_weighted`.

    Args:
        found, gold: A class id for each example, of which only the classes that occur count; or a row of booleans.
    """
    if gold.ndim == 1:
        classes, (found_at, gold_at) = _renumbered(found, gold)
        is_right = found == gold
        right, claimed, there = (np.bincount(at, minlength=classes) for at in (gold_at[is_right], found_at, gold_at))
    else:
        found, gold = found.astype(bool), gold.astype(bool)
        is_right, right, claimed, there = (found == gold).all(1), (found & gold).sum(0), found.sum(0), gold.sum(0)
    each = 2 * right / np.maximum(claimed + there, 1)
    return {
        "accuracy": _share(is_right.sum(), len(is_right)),
        "f1": _share(each.sum(), len(each)),
        "f1_micro": _share(2 * right.sum(), claimed.sum() + there.sum()),
        "f1_weighted": _share(each @ there, there.sum()),
    }


def _renumbered(found: Array, gold: Array) -> tuple[int, Array]:
    classes, places = np.unique(np.concatenate([found, gold]), return_inverse=True)
    return len(classes), places.reshape(2, -1)


def entity_metrics(found: Set[Hashable], gold: Set[Hashable]) -> dict[str, float]:
    """Precision, recall and F1 over all entities, as in CoNLL."""
    right, there = len(found & gold), len(gold)
    return {
        "precision": _share(right, len(found)),
        "recall": _share(right, there),
        "f1": _share(2 * right, len(found) + there),
    }


def regression_metrics(found: Array, gold: Array) -> dict[str, float]:
    """The mean squared and absolute errors, and Pearson's correlation, which is 0 if either side is constant."""
    errors, (x, y) = found.astype(np.float64) - gold, (each - each.mean(0, np.float64) for each in (found, gold))
    return {
        "mse": float(np.mean(errors**2)),
        "mae": float(np.mean(np.abs(errors))),
        "pearson": _share((x * y).sum(), np.sqrt((x * x).sum() * (y * y).sum())),
    }


def _share(part: float, whole: float) -> float:
    return float(part / whole) if whole else 0.0


def squad_metrics(predictions: Iterable[Any], references: Iterable[Any]) -> dict[str, float]:
    """`{"exact_match", "f1"}` in percent, by the rules of SQuAD, which are made for English.

        >>> squad_metrics(["the Denver Broncos", ""], [["Broncos", "Denver Broncos"], []])
        {'exact_match': 100.0, 'f1': 100.0}

    Args:
        predictions: Strings, or dicts with `answer`, as the pipeline gives, or with `prediction_text`.
        references: For each question its right answers: a list of strings, or an `answers` value as in SQuAD.
            With none, only the empty answer is right.

    The two are matched by id if each is a dict keyed by id or a list of dicts with an `id`, and otherwise by position.
    """
    predictions, references = _matched(predictions, references)
    exact = f1 = 0.0
    for row, (prediction, reference) in enumerate(zip(predictions, references, strict=True)):
        text = (
            prediction.get("answer", prediction.get("prediction_text"))
            if isinstance(prediction, Mapping)
            else prediction
        )
        if not isinstance(text, str):
            raise RowError([row], f"is {cite(prediction)}, not one answer.", "predictions")
        found = _words(text)
        right = [words for words in map(_words, _texts(reference, row)) if words] or [[]]
        exact += found in right
        f1 += max(_f1(found, words) for words in right)
    return {"exact_match": 100 * exact / len(predictions), "f1": 100 * f1 / len(predictions)}


def _matched(predictions: Any, references: Any) -> tuple[list[Any], list[Any]]:
    """Both as lists, in the order of the predictions."""
    (given_ids, given), (right_ids, right) = _with_ids(predictions, "predictions"), _with_ids(references, "references")
    if len(given) != len(right) or not given:
        raise HfpadError(f"There are {len(given)} predictions for {len(right)} questions. Give one for each.")
    if given_ids is None or right_ids is None:
        if isinstance(predictions, Mapping) or isinstance(references, Mapping):
            raise HfpadError("Only one of predictions and references has ids. Give two dicts by id, or two lists.")
    elif given_ids != right_ids:
        by_id = dict(zip(right_ids, right, strict=True))
        for row, name in enumerate(given_ids):
            if name not in by_id:
                problem = f"has the id {cite(name)}, for which no reference is left. Give one prediction for each id."
                raise RowError([row], problem, "predictions")
            right[row] = by_id.pop(name)
    return given, right


def _with_ids(values: Any, name: str) -> tuple[list[str] | None, list[Any]]:
    """The ids, if every value has one, and the values. Ids are compared as text, since JSON's keys are."""
    if isinstance(values, Mapping):
        return list(map(str, values)), list(values.values())
    values = list(values) if hasattr(values, "features") else as_list(values, name)  # A dataset's rows will do.
    has_ids = all(isinstance(value, Mapping) and "id" in value for value in values)
    return [str(value["id"]) for value in values] if has_ids else None, values


def _texts(reference: Any, row: int) -> list[str]:
    if isinstance(reference, str):
        return [reference]
    if isinstance(reference, Mapping) and (key := "answers" if "answers" in reference else "text") in reference:
        return _texts(reference[key], row)
    if isinstance(reference, Mapping) or not isinstance(reference, Iterable):
        raise RowError([row], f"is {cite(reference)}, not a list of answers.", "references")
    return [text for part in reference for text in _texts(part, row)]


def _words(text: str) -> list[str]:
    return _ARTICLES.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split()


def _f1(found: list[str], right: list[str]) -> float:
    if not found or not right:
        return float(found == right)
    return 2 * (Counter(found) & Counter(right)).total() / (len(found) + len(right))
