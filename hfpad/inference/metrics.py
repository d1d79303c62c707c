"""SQuAD's exact match and F1."""

from __future__ import annotations

import re
import string
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from hfpad.errors import HfpadError, RowError, show

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(a|an|the)\b")


def squad_metrics(predictions: Iterable[Any], references: Iterable[Any]) -> dict[str, float]:
    """`{"exact_match", "f1"}` in percent, by the rules of SQuAD, which are made for English.

        >>> squad_metrics(["the Denver Broncos", ""], [["Broncos", "Denver Broncos"], []])
        {'exact_match': 100.0, 'f1': 100.0}

    Args:
        predictions: Strings, or the dicts that the pipeline and `decode_answers` give.
        references: For each question its right answers: a list of strings, or an `answers` value as in SQuAD.
            With none, only the empty answer is right.
    """
    predictions, references = list(predictions), list(references)
    if len(predictions) != len(references) or not predictions:
        raise HfpadError(
            f"There are {len(predictions)} predictions for {len(references)} questions. Give one for each."
        )
    exact = f1 = 0.0
    for row, (prediction, reference) in enumerate(zip(predictions, references, strict=True)):
        text = prediction.get("answer") if isinstance(prediction, Mapping) else prediction
        if not isinstance(text, str):
            raise RowError([row], f"is {show(prediction)}, not one answer.", "predictions")
        found = _words(text)
        right = [words for words in map(_words, _texts(reference, row)) if words] or [[]]
        exact += found in right
        f1 += max(_f1(found, words) for words in right)
    return {"exact_match": 100 * exact / len(predictions), "f1": 100 * f1 / len(predictions)}


def _texts(reference: Any, row: int) -> list[str]:
    if isinstance(reference, str):
        return [reference]
    if isinstance(reference, Mapping) and (key := "answers" if "answers" in reference else "text") in reference:
        return _texts(reference[key], row)
    if isinstance(reference, Mapping) or not isinstance(reference, Iterable):
        raise RowError([row], f"is {show(reference)}, not a list of answers.", "references")
    return [text for part in reference for text in _texts(part, row)]


def _words(text: str) -> list[str]:
    return _ARTICLES.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split()


def _f1(found: list[str], right: list[str]) -> float:
    if not found or not right:
        return float(found == right)
    return 2 * (Counter(found) & Counter(right)).total() / (len(found) + len(right))
