"""Labels as a contract: in every dataset that a Trainer sees, a name has the id that the model gives it."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import datasets
import torch

from hfpad.arrays.convert import flatten
from hfpad.arrays.ragged import Array
from hfpad.batches.layout import SEQ_LENGTHS
from hfpad.collating.columns import column_names
from hfpad.data.foreign_rows import label_column
from hfpad.data.record import find_record
from hfpad.errors import HfpadError, cite, count, warn
from hfpad.inference.classifying import MULTI_LABEL
from hfpad.inference.prepared_rows import Head, NamedPredictions
from hfpad.loading.gather import is_stored
from hfpad.loading.indexed import Collate
from hfpad.modeling.facts.heads import Classifier
from hfpad.policies import Side
from hfpad.schema import IGNORE
from hfpad.tasks.label_names import distinct_values
from hfpad.tasks.word_rule import WordRule

_log_once = cache(logging.getLogger("hfpad").warning)


class LabelContract:
    """The classes of one model. The training set names those that the model does not.

    Args:
        has_own_loss: Whether the loss is the user's, which may take labels that do not fit the model's head.
    """

    def __init__(self, model: torch.nn.Module, *, has_own_loss: bool) -> None:
        self._head = Classifier.of(model)
        self._is_strict = self._head is not None and self._head.has_stock_loss and not has_own_loss
        self.names: list[str | None] = [] if self._head is None else self._head.names

    def relabel(self, dataset: Any, collate: Collate, *, is_training: bool = False) -> Collate:
        """Check a dataset's labels, and return a collator that gives them as the model needs them."""
        names = label_names_of(dataset)
        if self._head is None and not names:
            return collate
        labels, ids = _distinct_labels(dataset), None
        if names and (is_training or self.names):
            known = labels.tolist() if labels is not None and labels.ndim == 1 else None
            used = set(range(len(names))).intersection(known or range(len(names)))
            ids = self._line_up(names, used, is_training)
            if any(ids[number] != number for number in used):
                self._check_may_move(dataset, names)
            elif known or len(names) >= len(self.names):
                ids = None  # They are the model's, and multi-hot vectors are as long as it needs.
        relabelled = Relabelled(collate, ids, len(self.names), self._head if self._is_strict else None)
        if labels is not None and ids is None:
            return collate if relabelled.convert(labels) is labels else relabelled
        return relabelled if ids or self._is_strict else collate

    def _line_up(self, names: Sequence[str], used: set[int], is_training: bool) -> list[int]:
        """For each name, the model's id; -1 for one that it lacks, and that no row uses.

        1. A name that the model has keeps the model's id.
        2. The others take the classes that have no name yet.
        3. If there are too few of those, but the dataset has as many classes as the model, it is taken to call them
           something else, and in training the model takes its names, with a warning. Anything else is refused.
        """
        ids = places_in(self.names, names)
        if min(ids) < 0 and is_training and len(names) != len(self.names) and not self._is_strict:
            self._head, self.names = None, [None] * len(names)  # The model's outputs are not these classes.
            ids = [-1] * len(names)
        if min(ids) < 0 and list(names) == list(map(str, range(len(names)))):  # These are ids, not names.
            if max(used, default=0) >= len(self.names):
                raise self._mismatch(names)
            return list(range(len(names)))

        are_some_ids = all(name.isdecimal() and int(name) < len(self.names) for name in names)
        if are_some_ids and not any(self.names):  # A CSV file has ids as text, and a split need not have them all.
            return list(map(int, names))

        needed = range(len(names)) if is_training and len(names) <= len(self.names) else sorted(used)
        missing = [number for number in needed if ids[number] < 0]
        free = [place for place, name in enumerate(self.names) if name is None]
        may_name = is_training or max(ids) >= 0
        if len(missing) > len(free):
            if len(names) != len(self.names) or (not is_training and max(ids) >= 0):
                raise self._mismatch(names)
            both = f"The dataset's labels are {cite(names)}, and the model's {cite(self.names)}."
            if not is_training:
                if (spelt_out := _places_by_prefix(self.names, names)) is None:
                    raise HfpadError(f"{both} Say which is which: put the dataset's names in model.config.id2label.")
                return spelt_out
            warn(f"{both} The model takes the dataset's names.")
            free = [place for place in range(len(self.names)) if place not in ids]
        for number in sorted(missing, key=lambda number: number not in free):  # Where it can, a name keeps its id.
            ids[number] = free.pop(free.index(number) if number in free else 0)
            if may_name:
                self.names[ids[number]] = names[number]
        if self._head is not None and missing and may_name:
            self._head.set_names(self.names)
        return ids

    def _check_may_move(self, dataset: Any, names: Sequence[str]) -> None:
        """Refuse ids that are not hfpad's. A script may have mapped its own, and left the `ClassLabel` stale."""
        if find_record(dataset) is None and "example_index" not in dataset.features:
            column = label_column(dataset.features)
            raise HfpadError(
                f"The dataset's ClassLabel lists {cite(names)}, and the model {cite(self.names)}. If the ids are the "
                f"dataset's, call dataset.align_labels_with_mapping(model.config.label2id, {column!r}). If they are "
                "the model's already, cast the column to plain integers."
            )
        _log_once(f"hfpad: labels and predictions have the model's ids, {cite(self.names)}")

    def _mismatch(self, names: Sequence[str]) -> HfpadError:
        own = cite(self.names) if any(self.names) else f"num_labels={len(self.names)}"
        return HfpadError(
            f"A dataset has {count(len(names), 'label')}, {cite(names)}, which do not fit the model's {own}. "
            "Prepare all splits in one call, and load the model with num_labels=len(Record.of(prepared).label_names), "
            "and with ignore_mismatched_sizes=True if it has another head."
        )


@dataclass(frozen=True)
class Relabelled:
    """A collator whose labels are checked against a head, and turned into the model's ids.

    Attributes:
        ids: For each of the dataset's ids, the model's; None if they are the same.
        head: None if the labels need not fit it.
    """

    collate: Collate
    ids: Sequence[int] | None
    classes: int
    head: Classifier | None

    def __call__(self, rows: Any) -> Any:
        batch: Any = self.collate(rows)
        if torch.is_tensor(batch.get("labels")):
            batch["labels"] = self.convert(batch["labels"])
        return batch

    def convert(self, labels: torch.Tensor) -> torch.Tensor:
        if self.ids is not None:
            ids = torch.tensor(self.ids)
            if labels.is_floating_point():  # multi-hot vectors
                labels = labels.new_zeros(len(labels), self.classes).index_copy(1, ids, labels)
            else:
                labels = torch.where(labels == IGNORE, IGNORE, ids[labels.clamp(min=0)])
        return labels if self.head is None else self.head.checked(labels)


def head_to_note(model: torch.nn.Module, dataset: Any) -> Head | None:
    """What `decode_labels` and `decode_entities` must know of a classifier, if the prepared rows do not say it."""
    classifier = Classifier.of(model)
    if classifier is None or "example_index" not in column_names(dataset):
        return None
    head = Head(classifier.names, classifier.config.problem_type)
    if "token_numbers" in column_names(dataset) and any(head.names):  # It may not have learned from spans.
        words = WordRule.saved_in(classifier.config)
        if words is None or not words.is_of_spans:
            return replace(head, words=words if words and words.all_pieces else None)
    has_other_names = any(head.names) and head.names != list(label_names_of(dataset) or ())
    return head if has_other_names or head.problem_type in (MULTI_LABEL, "regression") else None


def noted(
    values: Array, label_names: Sequence[str | None] | None, head: Head | None, side: Side | None = None
) -> Array:
    """Predictions that carry what is known of the model that made them, if anything is."""
    if label_names is None and head is None and side is None:
        return values
    named = values.view(NamedPredictions)
    named.label_names, named.head, named.side = label_names, head or Head(), side
    return named


def places_in(own: Sequence[str | None], names: Sequence[str]) -> list[int]:
    """Each name's place among the model's, or -1. Case does not count, unless it tells two names apart."""
    named = [name for name in own if name is not None]
    fold = str.casefold if all(len({n.casefold() for n in each}) == len(each) for each in (named, names)) else str
    places = {fold(name): place for place, name in enumerate(own) if name is not None}
    return [places.get(fold(name), -1) for name in names]


def _places_by_prefix(own: Sequence[str | None], names: Sequence[str]) -> list[int] | None:
    """Each name's place, if the names pair off as short and long forms: "neg" and "NEGATIVE"."""
    found = [
        place
        for name in names
        for place, other in enumerate(own)
        if other and any(a.casefold().startswith(b.casefold()) for a, b in ((name, other), (other, name)))
    ]
    return found if len(names) == len(found) == len(set(found)) else None


def label_names_of(dataset: Any) -> Sequence[str] | None:
    """A dataset's label names: its record's, or else those of its `ClassLabel`. None if it has no labels."""
    features = getattr(dataset, "features", None)
    feature: Any = features and features.get(label_column(features))
    if features and feature is None:
        return None
    while hasattr(feature, "feature"):
        feature = feature.feature
    record = find_record(dataset)
    return (record and record.label_names) or (feature.names if isinstance(feature, datasets.ClassLabel) else None)


def _distinct_labels(dataset: Any) -> torch.Tensor | None:
    """The distinct labels of a stored dataset, or one vector as a batch if its labels are vectors of floats."""
    column = label_column(dataset.column_names) if is_stored(dataset) and len(dataset) else None
    if column is None:
        return None
    first = flatten([[dataset.with_format(None)[0][column]]])
    if first.dtype.kind not in "biuf":
        return None
    packed = SEQ_LENGTHS in dataset.column_names
    if first.dtype.kind == "f" and first.ndim > 1 + packed:
        return torch.from_numpy(first.reshape(-1, first.shape[-1])[:1])
    return torch.tensor(sorted(distinct_values(column, [dataset])))
