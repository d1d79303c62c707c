"""A model's classification head: its label names, and the labels that its loss can take."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from hfpad.errors import HfpadError
from hfpad.modeling.facts.model_facts import find_model
from hfpad.modeling.facts.structure import has_head
from hfpad.schema import IGNORE


@dataclass(frozen=True)
class Classifier:
    """A head that labels sequences or tokens.

    Attributes:
        has_stock_loss: Whether its `forward` is transformers' own, so that its loss is known.
    """

    config: Any
    labels_tokens: bool
    has_stock_loss: bool

    @classmethod
    def of(cls, wrapper: torch.nn.Module) -> Classifier | None:
        model = find_model(wrapper)
        labels_tokens = has_head(model, "ForTokenClassification")
        if model is None or not (labels_tokens or has_head(model, "ForSequenceClassification")):
            return None
        return cls(model.config, labels_tokens, type(model).forward.__module__.startswith("transformers."))

    @property
    def names(self) -> list[str | None]:
        """Each class's name, or None where the config has only its default, such as `LABEL_0`."""
        names = (self.config.id2label.get(number) for number in range(self.config.num_labels))
        return [None if name in (None, f"LABEL_{number}") else str(name) for number, name in enumerate(names)]

    def set_names(self, names: Sequence[str | None]) -> None:
        self.config.id2label = {number: name or f"LABEL_{number}" for number, name in enumerate(names)}
        self.config.label2id = {name: number for number, name in self.config.id2label.items()}

    def checked(self, labels: torch.Tensor) -> torch.Tensor:
        """The labels, if this head's loss can take them. Whole floats for a head of several classes become ids."""
        classes = self.config.num_labels
        if labels.is_floating_point() and labels.ndim == 2 and not self.labels_tokens and labels.shape[1] > 1:
            if labels.shape[1] != classes:
                raise _misfit(f"vectors of {labels.shape[1]} values", classes, f"num_labels={labels.shape[1]}")
            return labels
        if classes == 1 or self.config.problem_type in ("regression", "multi_label_classification"):
            return labels
        if labels.is_floating_point():
            if (fractions := labels[labels % 1 != 0]).numel():
                raise _misfit(f"numbers such as {float(fractions[0]):g}", classes, "num_labels=1, for regression")
            labels = labels.long()
        if (outside := labels[(labels >= classes) | ((labels < 0) & (labels != IGNORE))]).numel():
            highest = int(labels.max())
            fix = f"num_labels={highest + 1}, or" if highest >= classes else "as many as there are, and"
            raise _misfit(f"ids such as {int(outside[0])}", classes, f"{fix} number the labels from 0")
        return labels


def _misfit(labels: str, classes: int, fix: str) -> HfpadError:
    return HfpadError(
        f"The labels are {labels}, which a model with num_labels={classes} cannot take. Load it with {fix}."
    )
