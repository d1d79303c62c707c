"""JSON from annotation tools, in the shapes that a table cannot hold as they are.

Arrow has one type for all of a list, so the offsets in `[0, 3, "PER"]` would become text. Such a span becomes
`{"start": 0, "end": 3, "label": "PER"}`, and spaCy's pair of a text and its annotations becomes one record.
"""

from __future__ import annotations

from typing import Any

_SPACY_KEYS = ("spans", "annotations", "annotation")  # for its dict of annotations, and its groups of spans


def as_record(value: Any) -> dict[str, Any] | None:
    """A value of a file as a row; None if it is none."""
    match value:
        case [str() as text, dict() as annotations] if "text" not in annotations:
            return _with_named_spans({"text": text, **annotations})
        case [str() as text, list() as spans] if all(map(_is_triple, spans)):
            return _with_named_spans({"text": text, "entities": spans})
        case dict():
            return _with_named_spans(value)
    return None


def is_annotated_text(document: Any) -> bool:
    """Whether a whole file is one text with its spans, which is not to be taken for a wrapper around records."""
    match document:
        case [str(), dict()] | {"data": dict(), "annotations": list()}:
            return True
        case [str(), list()]:
            return as_record(document) is not None
        case {"text": str()}:
            return any(isinstance(document.get(key), list) for key in ("spans", "entities", "label", "labels"))
    return False


def spacy_examples(document: Any) -> list[Any] | None:
    """The pairs in `{"classes": [...], "annotations": [...]}`, as tools for spaCy save them. A blank line is null."""
    match document:
        case {"annotations": list() as pairs} if any(isinstance(pair, list) and as_record(pair) for pair in pairs):
            return [pair for pair in pairs if pair is not None]
    return None


def _with_named_spans(record: dict[str, Any]) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for key, value in record.items():
        if type(value) is list and value and all(map(_is_triple, value)):
            named[key] = [{"start": start, "end": end, "label": label} for start, end, label in value]
        elif type(value) is dict and key in _SPACY_KEYS:
            named[key] = _with_named_spans(value)
    return record | named if named else record


def _is_triple(value: Any) -> bool:
    return type(value) is list and tuple(map(type, value)) == (int, int, str)
