"""The Trainer's `class_weights`, from what the user gives to a weight for each of the model's classes."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from hfpad.arrays.convert import to_numpy
from hfpad.data.foreign_rows import label_column
from hfpad.errors import HfpadError, check_list, cite, count, suggest
from hfpad.loading.gather import is_stored
from hfpad.modeling.facts.heads import Classifier
from hfpad.schema import IGNORE

ClassWeights = Sequence[float] | Mapping[str, float] | Mapping[int, float] | str | torch.Tensor | None


def weights_by_class(
    given: ClassWeights, model: torch.nn.Module, dataset: Any, ids: Sequence[int] | None
) -> torch.Tensor | None:
    """One weight for each class, in the order of the model's ids.

    Args:
        ids: For each of the training set's label ids, the model's; None if they are the same.
    """
    if given is None:
        return None
    head = Classifier.of(model)
    if head is None or head.config.num_labels == 1 or head.config.problem_type == "regression":
        raise HfpadError(
            "class_weights needs a model that classifies sequences or tokens into several classes. "
            "To weight another loss, give the rows a loss_weight column."
        )
    classes = head.config.num_labels
    if isinstance(given, str):
        if given != "balanced":
            raise HfpadError(f"class_weights must be a list, a dict by label name or 'balanced', not {cite(given)}.")
        return _balanced(dataset, classes, ids)
    if isinstance(given, Mapping):
        weights = _by_name(given, [head.config.id2label[number] for number in range(classes)])
    else:
        weights = check_list("class_weights", given.tolist() if torch.is_tensor(given) else given, "numbers")
    if len(weights) != classes:
        raise HfpadError(f"class_weights has {count(len(weights), 'weight')}, and the model {classes} classes.")
    if not all(isinstance(each, numbers.Real) and 0 <= float(each) < math.inf for each in weights) or not any(weights):
        raise HfpadError(f"class_weights must be finite numbers of at least 0, and not all 0, but is {cite(given)}.")
    return torch.tensor(weights, dtype=torch.float32)


def _by_name(given: Mapping[Any, float], names: Sequence[str]) -> list[float]:
    """Classes go by their names or their ids. One that is not listed has the weight 1."""
    places: dict[Any, int] = {str(name).casefold(): place for place, name in enumerate(names)}
    places |= {key: place for place, name in enumerate(names) for key in (place, name)}
    weights = [1.0] * len(names)
    for name, weight in given.items():
        if (place := places.get(name, places.get(str(name).casefold()))) is None:
            raise HfpadError(
                f"class_weights names {cite(name)}, which is no class of the model. {suggest(name, names)}"
            )
        weights[place] = weight
    return weights


def _balanced(dataset: Any, classes: int, ids: Sequence[int] | None) -> torch.Tensor:
    """Weights under which each class of the training set counts as much, as in scikit-learn. Others get 1."""
    if not hasattr(dataset, "__len__") or isinstance(dataset, torch.utils.data.IterableDataset) or not len(dataset):
        raise HfpadError(
            "class_weights='balanced' counts the labels of a train_dataset, not of a stream. Give numbers."
        )
    column = label_column(dataset[0])
    if column is None:
        raise HfpadError(f"class_weights='balanced' needs labels, and the rows have only {cite(list(dataset[0]))}.")
    if is_stored(dataset):
        cells = dataset.with_format(None)[column][:]
    else:
        cells = [dataset[number][column] for number in range(len(dataset))]
    labels = np.concatenate([np.ravel(to_numpy(cell)) for cell in cells])
    if labels.dtype.kind == "f" and len(labels) > len(cells):
        raise HfpadError("class_weights='balanced' is for one class a label, and these are multi-hot. Give numbers.")
    labels = labels[labels != IGNORE].astype(np.int64)
    counts = np.bincount(labels if ids is None else np.take(ids, labels), minlength=classes)
    return torch.tensor(np.where(counts, len(labels) / np.count_nonzero(counts) / counts.clip(1), 1)).float()
