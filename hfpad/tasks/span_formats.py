"""Character spans as annotation tools export them, read into one form.

doccano         "label": [[0, 3, "PER"]]
                "entities": [{"start_offset": 0, "end_offset": 3, "label": "PER"}]
Prodigy         "spans": [{"start": 0, "end": 3, "label": "PER"}], "answer": "accept"
Label Studio    "annotations": [{"result": [{"value": {"start": 0, "end": 3, "text": "Ida", "labels": ["PER"]}}]}]
its JSON-MIN    "label": [{"start": 0, "end": 3, "text": "Ida", "labels": ["PER"]}]
spaCy           {"entities": [(0, 3, "PER")]}
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from hfpad.errors import HfpadError, cite, suggest

SPAN_COLUMNS = ("spans", "entities", "annotations", "completions", "label", "labels", "ner")
"""What the tools call the column of spans. Of several, the first is meant."""
VERDICT_COLUMNS = ("answer", "annotation_id")
"""The columns that can say that a text is not to be trained on."""

_SHAPES = 'A span is {"start": 0, "end": 3, "label": "PER"} or [0, 3, "PER"], and a row has a list of them.'


class Span(NamedTuple):
    """Characters `start` up to `end`, with a label unless the annotator gave none, and the text if it was quoted."""

    start: int
    end: int
    label: str | None
    quote: str | None = None


@dataclass(frozen=True)
class Annotation:
    """What was marked in one text.

    Attributes:
        rivals: The spans of the text's other annotators.
        left_out: The kinds of its parts that are no spans, such as relations.
    """

    spans: Sequence[Span] = ()
    rivals: Sequence[Span] = ()
    left_out: Sequence[str] = ()


def read_text(cell: Any, key: str | None) -> Any:
    """A text. Label Studio keeps it in a mapping: under `key`, or else under "text", or as the only string there."""
    if not isinstance(cell, Mapping):
        return cell
    keys = [name for name, value in cell.items() if isinstance(value, str)]
    key = key or (keys[0] if len(keys) == 1 else "text")
    if key not in keys:
        raise HfpadError(f"has no text under {cite(key)}. Name the key with text_key=. {suggest(key, keys)}")
    return cell[key]


def is_rejected(row: Mapping[str, Any], text: str, spans: str) -> bool:
    """Whether a row was rejected, passed over or never seen. It must not be trained as a text without entities."""
    if isinstance(row[text], Mapping) and spans in ("annotations", "completions"):
        return not _finished(row[spans] or ())
    return row.get("answer") in ("reject", "ignore") or row.get("annotation_id", True) in (None, "")


def read_spans(cell: Any) -> Annotation:
    """A row's spans. Prodigy and JSON-MIN leave the key out where there are none."""
    if isinstance(cell, str):  # as in a CSV file
        try:
            cell = json.loads(cell) if cell.strip() else None
        except (ValueError, RecursionError):
            raise HfpadError(f"is {cite(cell)}, not a list of spans. {_SHAPES}") from None
    if isinstance(cell, Mapping):
        cell = _listed(_filled(cell))
    if not isinstance(cell, list | tuple | None):
        raise HfpadError(f"is {cite(cell)}, not a list of spans. {_SHAPES}")
    if cell and all(isinstance(each, Mapping) and "result" in each for each in cell):
        return _of_annotators(_finished(cell))
    return _of_regions(cell or ())


def with_other_controls(annotation: Annotation, cells: Mapping[str, Any]) -> Annotation:
    """Add a JSON-MIN row's other lists. Each control of the project has a column, and several may mark spans."""
    spans, left_out = list(annotation.spans), list(annotation.left_out)
    for name, cell in cells.items():
        if not isinstance(cell, list) or not cell:
            continue
        if all(isinstance(each, Mapping) and {"start", "labels"} <= _filled(each).keys() for each in cell):
            spans += read_spans(cell).spans
        else:
            left_out.append(name)
    return Annotation(spans, annotation.rivals, left_out)


def _filled(mapping: Mapping[str, Any]) -> dict[str, Any]:
    """Arrow gives each mapping the keys of all the others, with None."""
    return {key: value for key, value in mapping.items() if value is not None}


def _listed(cell: dict[str, Any]) -> Any:
    """The list in spaCy's dict or in its one group of spans; or that which `datasets` stores as a dict of lists."""
    for key in ("entities", "spans"):
        if key in cell:
            return _listed(_filled(cell[key])) if isinstance(cell[key], Mapping) else cell[key]
    if len(cell) < 2:
        return next(iter(cell.values()), None)
    if all(isinstance(values, list) for values in cell.values()) and len(set(map(len, cell.values()))) == 1:
        return [dict(zip(cell, values, strict=True)) for values in zip(*cell.values(), strict=True)]
    return cell


def _finished(annotations: Sequence[Any]) -> list[Any]:
    return [each for each in annotations if not (isinstance(each, Mapping) and each.get("was_cancelled"))]


def _of_annotators(annotations: Sequence[Mapping[str, Any]]) -> Annotation:
    """Of a Label Studio task's annotations, the ground truth; or else the one that was changed last."""
    ranked = sorted(annotations, key=lambda each: (bool(each.get("ground_truth")), str(each.get("updated_at") or "")))
    *others, best = [_of_regions(each["result"] or ()) for each in ranked] or [Annotation()]
    return Annotation(best.spans, [span for other in others for span in other.spans], best.left_out)


def _of_regions(regions: Sequence[Any]) -> Annotation:
    spans, left_out = [], []
    for region in regions:
        if isinstance(region, Mapping) and region.get("from_id") is not None:
            left_out.append("relation")
        elif isinstance(region, Mapping) and region.get("from_name") is not None and _is_remark(region):
            left_out.append(str(region.get("type")))
        else:
            spans += _spans(region)
    return Annotation(spans, left_out=left_out)


def _is_remark(result: Mapping[str, Any]) -> bool:
    """Whether a Label Studio result is a choice, a rating or a note, on the whole text or on a span."""
    kind = str(result.get("type") or "labels")
    return not kind.endswith("labels") and not (kind == "taxonomy" and "start" in _filled(result.get("value") or {}))


def _spans(region: Any) -> list[Span]:
    """A span for each label of a region."""
    fields: dict[str, Any] = {}
    if isinstance(region, Mapping):
        fields = _filled(region["value"] if isinstance(region.get("value"), Mapping) else region)
    elif isinstance(region, list | tuple) and len(region) == 3:
        fields = dict(zip(("start", "end", "label"), region, strict=True))

    def first(*keys: str) -> Any:
        return next((fields[key] for key in keys if key in fields), None)

    start, end = _whole(first("start", "start_offset")), _whole(first("end", "end_offset"))
    if paths := fields.get("taxonomy"):
        fields["labels"] = [path[-1] for path in paths]
    given = first("label", "labels", "entity_group")
    labels = given if isinstance(given, list | tuple) else [given]
    if start is None or end is None or not all(isinstance(label, str | int) and str(label).strip() for label in labels):
        raise HfpadError(f"has {cite(fields or region)}, which is no span. {_SHAPES}")
    if fields.get("answer") in ("reject", "ignore"):  # Prodigy's verdict on a model's suggestion
        return []
    quote = quote if isinstance(quote := first("text", "word"), str) else None
    return [Span(start, end, str(label), quote) for label in labels] or [Span(start, end, None, quote)]


def _whole(offset: Any) -> int | None:
    """Readers that need one type for a list turn `[0, 3, "PER"]` into strings, and pandas makes floats."""
    if type(offset) is int:
        return offset
    match = re.fullmatch(r"(-?\d{1,12})(\.0)?", str(offset))
    return int(match[1]) if match else None
