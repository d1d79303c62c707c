"""What a model's head makes of labels: a classifier's, a CTC head's, and a decoder's, which shifts them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from hfpad.errors import HfpadError
from hfpad.modeling.facts.model_facts import find_model
from hfpad.modeling.facts.structure import has_head
from hfpad.schema import IGNORE, Column, Schema

CTC_LABELS = Schema({"labels": Column("target", per="target_token", fill=IGNORE)}, loss="rows")


def ctc_reduction(wrapper: torch.nn.Module) -> str | None:
    """Whether a model's CTC loss is the `"mean"` or the `"sum"` over its rows. None if it has another head."""
    model = find_model(wrapper)
    if model is None or not has_head(model, "ForCTC"):
        return None
    return getattr(model.config, "ctc_loss_reduction", "mean")


def end_in_blanks(logits: Any, blank: int | None) -> None:
    """Make the blank win, in place, in the frames that are all -100. An argmax would take class 0 there."""
    if blank and getattr(logits, "ndim", 0) == 3 and blank < logits.shape[-1]:
        logits[..., blank][(logits == IGNORE).all(-1)] = IGNORE + 1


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


def without_start_token(labels: torch.Tensor, start: int) -> torch.Tensor:
    """Labels less a leading start token, which the shift would double. One that stands alone is the end token too.

    >>> without_start_token(torch.tensor([[1, 5, 2], [6, 2, -100]]), start=1).tolist()
    [[5, 2], [6, 2]]
    """
    if labels.shape[1] < 2 or not (begins := (labels[:, 0] == start) & (labels[:, 1] != IGNORE)).any():
        return labels
    moved = torch.where(begins[:, None], torch.nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORE), labels)
    return moved[:, :-1] if (moved[:, -1] == IGNORE).all() else moved


def decoder_inputs_for(model: torch.nn.Module, labels: torch.Tensor) -> torch.Tensor | None:
    """The labels shifted one step to the right, as the model would shift them. None if it needs no such inputs."""
    inner = find_model(model)
    if inner is None:
        return None
    if hasattr(inner, "prepare_decoder_input_ids_from_labels"):
        return inner.prepare_decoder_input_ids_from_labels(labels)
    start = getattr(inner.config, "decoder_start_token_id", None)
    if start is None or not (inner.config.is_encoder_decoder and inner.can_generate()):
        return None
    # M2M100 and Blenderbot shift only inside `forward`.
    shifted = torch.nn.functional.pad(labels[:, :-1], (1, 0), value=start)
    return shifted.masked_fill(shifted == IGNORE, inner.config.pad_token_id)
