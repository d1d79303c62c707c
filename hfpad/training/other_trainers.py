"""Telling which Trainers under the mixin must keep their own batches and steps, and which models they hold."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import transformers

from hfpad.errors import HfpadError
from hfpad.modeling.facts.model_facts import find_model
from hfpad.modeling.padding_free.flattening import padding_free
from hfpad.training.objective import has_own_loss, is_overridden
from hfpad.training.ranks import is_sharded

_SIDE_MODELS = ("ref_model", "teacher_model", "teacher_models")


def why_left_alone(trainer: transformers.Trainer, bases: Sequence[type]) -> str | None:
    """Why a Trainer's own loader and weighting must stay, if they must. `bases` come after the mixin."""
    if _is_replaced(bases, "get_train_dataloader") and has_own_loss(trainer):
        return "makes its own batches, on which its loss may depend"
    if _is_replaced(bases, "training_step", "compute_loss"):
        return "computes its loss inside its own training_step"
    if getattr(trainer, "calculate_KL", False):  # TRL's KTO
        return "estimates its KL term from the neighbours that each row has in fixed batches, so it needs its order"
    if getattr(trainer, "generate_during_eval", False):
        return "reads its dataset through the stock loader under generate_during_eval"
    return None


def _is_replaced(bases: Sequence[type], method: str, *calls: str) -> bool:
    """Whether a class overrides a method with one that calls neither its parent's nor any of these."""
    overrides = (inspect.unwrap(vars(kind)[method]) for kind in bases if is_overridden([kind], method))
    return any({method, *calls}.isdisjoint(each.__code__.co_names) for each in overrides if hasattr(each, "__code__"))


def refuse_options(trainer: transformers.Trainer, reason: str, **options: Any) -> None:
    """Refuse any of these options that is set, for a Trainer that is left alone."""
    for name, value in options.items():
        if value is not None:
            raise HfpadError(
                f"{name} cannot be used with {type(trainer).__name__}, which {reason}. Leave it out, and set the "
                "batch size and gradient_accumulation_steps in the Trainer's arguments."
            )


def side_models(trainer: transformers.Trainer) -> Iterator[torch.nn.Module]:
    """Its reference and teacher models, unless they are sharded."""
    for name in () if is_sharded(trainer) else _SIDE_MODELS:
        held = getattr(trainer, name, None)
        for model in held.values() if isinstance(held, Mapping | torch.nn.ModuleDict) else [held]:
            if model is not None and find_model(model) is not None:
                yield model


def share_prefixes_beside(trainer: transformers.Trainer) -> None:
    """Make the reference and teacher models share prefixes too. One that cannot runs as it did."""
    for model in side_models(trainer):
        with contextlib.suppress(HfpadError), trainer.accelerator.autocast():
            padding_free(model, share_prefixes=True)
