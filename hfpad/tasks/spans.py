"""Entities that are marked as ranges of characters in raw text."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

import datasets
import numpy as np

from hfpad.encoding.costs import joined_names
from hfpad.encoding.encoder import Encoder
from hfpad.encoding.texts import check_texts
from hfpad.errors import HfpadError, RejectedRowError, check_choice, check_int, check_type, count, warn
from hfpad.policies import Policy, Truncation, Windows
from hfpad.schema import IGNORE, Column, Schema, standard
from hfpad.tasks.base import Rows, Task
from hfpad.tasks.empty_windows import checked_share, thinned
from hfpad.tasks.examples import Examples, list_columns
from hfpad.tasks.label_names import LabelIds, checked_names, names_among
from hfpad.tasks.row_text import LOST_LABELS, PER_ROW, TEXT_SCHEMA, in_first_rows, strings, text_of_rows
from hfpad.tasks.span_formats import (
    SPAN_COLUMNS,
    VERDICT_COLUMNS,
    Annotation,
    Span,
    is_rejected,
    read_spans,
    read_text,
    with_other_controls,
)
from hfpad.tasks.span_labels import label_spans
from hfpad.tasks.span_offsets import LINE_ENDS, UNITS, LineEnds, Units, checked_spans
from hfpad.tasks.tag_schemes import OUTSIDE, Tags


@dataclass(frozen=True)
class Spans(Task):
    """Raw text with character spans. Every token is labelled `B-`, `I-` or `O`, so an entity can begin inside a word.

        tok.prepare(hfpad.read_dataset("doccano.jsonl"), tasks.Spans())

    It finds the columns of doccano, Prodigy, Label Studio and spaCy. A span is trained in a window that holds it whole.
    One that cannot be a label is counted in `Ledger.spans_lost`, and its tokens are not trained as `O`.
    `hfpad.decode_entities` maps predictions back to characters.

    Args:
        spans: The column of spans, each `{"start", "end", "label"}` or `[start, end, label]`; or None for rows without
            labels.
        label_names: The kinds of entity, such as `["LOC", "PER"]`; by default those of all splits, sorted. Or a model's
            tags in the order of their ids, with `"O"` among them, in any scheme that `hfpad.tag` reads.
        units, line_ends: What the offsets count, if not the text's characters: `"utf-16"` units or `"utf-8"` bytes;
            each line end as one (`"lf"`) or as two (`"crlf"`).
        text_key: Where the text is, if the column holds mappings, as Label Studio's `data` does.
        keep_empty, seed: The share of the windows without an entity to keep for training, and the seed of that choice.
        companions: The columns that say whether a text was accepted, and those of a Label Studio project's other
            controls. It finds them itself.
    """

    name = "spans"
    label_kind = "token_classification"
    column_fields = ("text", "spans")
    all_pieces = True

    text: str = "text"
    spans: str | None = "spans"
    _: KW_ONLY
    label_names: Sequence[str] | None = None
    units: Units = None
    line_ends: LineEnds = None
    text_key: str | None = None
    keep_empty: float = 1.0
    seed: int = 0
    companions: Sequence[str] = field(default=(), compare=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("label_names", checked_names(self.label_names))
        Tags.of(self.label_names)
        check_choice("units", self.units, list(UNITS))
        check_choice("line_ends", self.line_ends, list(LINE_ENDS))
        check_type("text_key", self.text_key, str | None, "a key's name")
        self._set("keep_empty", checked_share(self.keep_empty))
        self._set("seed", check_int("seed", self.seed, minimum=0))
        check_type("companions", self.companions, list | tuple, "a list of column names")
        for name in self.companions:
            check_type("Each of companions", name, str, "a column's name")
        self._set("companions", tuple(self.companions))

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys([*super().columns, *self.companions]))

    def schema(self) -> Schema:
        by_token = {"token_numbers": Column("bookkeeping", fill=-1), "scores_token": Column("bookkeeping")}
        lost = {LOST_LABELS: PER_ROW} if self.spans else {}
        schema = super().schema().with_columns(**standard("offset_mapping"), **by_token, **TEXT_SCHEMA, **lost)
        return replace(schema, label_names=self.label_names and Tags.of(self.label_names).names)

    def for_columns(self, holds_lists: Mapping[str, bool]) -> Spans:
        if not holds_lists:
            return self
        task, controls = self, [name for name in self._controls if name in holds_lists]
        if self.text not in holds_lists and "data" in holds_lists:  # Label Studio, and some releases of doccano
            task = replace(task, text="data", text_key=self.text_key or (None if self.text == "text" else self.text))
        if self.spans == "spans" and self.spans not in holds_lists:
            known = sorted(
                (name for name in SPAN_COLUMNS if name in holds_lists), key=lambda name: not holds_lists[name]
            )
            # JSON-MIN calls the column what the project calls its control.
            others = [name for name, is_list in holds_lists.items() if is_list and "annotation_id" in holds_lists]
            if found := known or others * (len(others) == 1):
                task, controls = replace(task, spans=found[0]), [name for name in others if name != found[0]]
        verdicts = [name for name in VERDICT_COLUMNS if name in holds_lists]
        return replace(task, companions=[*verdicts, *controls] if task.spans else ())

    def settled(self, splits: Sequence[Any]) -> Spans:
        if self.spans is not None:
            _warn_of_repeated_tasks(splits)
        if self.label_names or self.spans is None or not all(isinstance(each, datasets.Dataset) for each in splits):
            return self
        labels = {label for split in splits for label in self.for_columns(list_columns(split))._labels_in(split)}
        if OUTSIDE in labels:
            raise HfpadError(f"Some spans are labelled {OUTSIDE!r}, which stands for no entity. Remove or rename them.")
        return replace(self, label_names=names_among(self.spans, labels) or (OUTSIDE,))

    def default_policy(self, max_length: int | None, model_limit: int | None) -> Policy | None:
        limit = model_limit if max_length is None else max_length
        return Policy(limit, windows=Windows(min(limit // 4, Windows().stride))) if limit else None

    def rows(self, examples: Examples, encoder: Encoder) -> Rows:
        if rejected := [row for row, is_out in enumerate(self._rejected(examples)) if is_out]:
            raise RejectedRowError(rejected, "was rejected or passed over by its annotator, or has none.", self.spans)
        texts = examples.parse(self.text, lambda cell: read_text(cell, self.text_key))
        check_texts(texts, self.text)
        tags = Tags.of(self.label_names)
        annotations = (
            self._annotations(examples, self.spans, texts, tags) if self.spans else [Annotation()] * len(texts)
        )

        if encoder.policy.windows:  # They run left to right, as in `tag`.
            encoder = Encoder(encoder.setup.with_policy(replace(encoder.policy, truncation=Truncation())))
        made = label_spans(texts, annotations, tags, encoder)
        source, offsets = made.encoded.plan.source, made.encoded.offset_mapping()
        rows = Rows.of(
            made.encoded,
            offset_mapping=offsets,
            token_numbers=made.token_numbers,
            scores_token=made.is_read,
            **text_of_rows(texts, source, offsets, made.token_numbers.values >= 0),
        )
        if self.spans is None:
            return rows

        missed = [[each.span[:3] for each in losses if each.is_gold] for losses in made.losses]
        costs = replace(
            rows.costs,
            spans_in=made.spans_in,
            spans_lost=np.array([len(losses) for losses in made.losses], np.int64),
            lost_span_example=strings([losses[0].example if losses else "" for losses in made.losses]),
            fields_left_out=np.array([len(each.left_out) for each in annotations], np.int64),
            field_names=joined_names(set(each.left_out) for each in annotations),
        )
        columns = {**rows.columns, "labels": made.labels, LOST_LABELS: in_first_rows(source, missed)}
        has_entity = made.labels.like(~np.isin(made.labels.values, (IGNORE, tags.outside))).row_sums() > 0
        return thinned(Rows(source, columns, costs), has_entity, self.keep_empty, self.seed)

    @property
    def _controls(self) -> list[str]:
        return [name for name in self.companions if name not in VERDICT_COLUMNS]

    def _other_controls(self, examples: Examples) -> list[dict[str, Any]]:
        controls = self._controls
        return [{name: examples[name][row] for name in controls} for row in range(len(examples))]

    def _rejected(self, examples: Examples) -> Iterator[bool]:
        for cells in zip(*(examples[name] for name in self.columns), strict=True):
            row = dict(zip(self.columns, cells, strict=True))
            yield self.spans is not None and is_rejected(row, self.text, self.spans)

    def _labels_in(self, split: datasets.Dataset) -> Iterator[str]:
        assert self.spans is not None
        for block in split.with_format("arrow", columns=self.columns).iter(1000):
            examples = Examples.of(block, self.columns)
            names = _class_names(examples.features[self.spans])
            yield from names or ()
            rows = zip(examples[self.spans], self._other_controls(examples), self._rejected(examples), strict=True)
            for cell, others, is_out in rows:
                with contextlib.suppress(HfpadError):  # `rows` will name the row.
                    spans = () if is_out or names else with_other_controls(read_spans(cell), others).spans
                    yield from filter(None, (span.label for span in spans))

    def _numbered_kinds(self, tags: Tags) -> Sequence[str]:
        """What a label that is a number stands for: its place in `label_names`, unless those are numbers themselves."""
        if any(map(str.isdigit, tags.kinds)):
            return ()
        return tags.scheme.kinds.tolist() if OUTSIDE in (self.label_names or ()) else tags.kinds

    def _annotations(self, examples: Examples, column: str, texts: Sequence[str], tags: Tags) -> list[Annotation]:
        ids = LabelIds(tags.kinds or None, None, column, None)
        numbered = _class_names(examples.features.get(column)) or self._numbered_kinds(tags)
        by_number = {str(number): name for number, name in enumerate(numbered)}

        def read(cell: Any, row: tuple[str, dict[str, Any]]) -> Annotation:
            text, others = row
            annotation = with_other_controls(read_spans(cell), others)
            spans, rivals = (
                checked_spans(text, each, self.units, self.line_ends) for each in (annotation.spans, annotation.rivals)
            )
            return replace(annotation, spans=spans, rivals=rivals)

        def with_kinds(_: Any, annotation: Annotation) -> Annotation:
            return replace(annotation, spans=[with_kind(span) for span in annotation.spans])

        def with_kind(span: Span) -> Span:
            try:
                return span._replace(label=span.label and tags.kinds[ids(by_number.get(span.label, span.label))])
            except HfpadError as error:
                raise HfpadError(f"has a span whose label {error}") from None

        annotations = examples.parse(column, read, list(zip(texts, self._other_controls(examples), strict=True)))
        ids.check_readable([span.label for each in annotations for span in each.spans])
        return examples.parse(column, with_kinds, annotations)


def _warn_of_repeated_tasks(splits: Sequence[Any]) -> None:
    """JSON-MIN has a row for each annotation of a task, and does not say which is the ground truth."""
    annotations = {
        (row["id"], row["annotation_id"])
        for split in splits
        if isinstance(split, datasets.Dataset) and {"id", "annotation_id"} <= set(split.column_names)
        for row in split.with_format("arrow", columns=["id", "annotation_id"])[:].to_pylist()
        if isinstance(row["id"], int | str) and isinstance(row["annotation_id"], int | str) and row["annotation_id"]
    }
    if repeated := sum(times > 1 for times in Counter(task for task, _ in annotations).values()):
        warn(
            f"This JSON-MIN export has a row for each of several annotations of {count(repeated, 'text')}. "
            "All are used, even if they disagree or lie in different splits. To use only one, export as JSON."
        )


def _class_names(feature: Any) -> Sequence[str] | None:
    """The names of the spans' labels, if those are a `ClassLabel`."""
    while feature is not None and not isinstance(feature, datasets.ClassLabel):
        feature = feature.get("label") if isinstance(feature, Mapping) else getattr(feature, "feature", None)
    return feature and feature.names
