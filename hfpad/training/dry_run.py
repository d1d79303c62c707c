"""Running a Trainer's own training step for its losses alone: no backward pass, no optimizer, and no dropout."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import transformers

from hfpad import _compat
from hfpad._compat import overriding
from hfpad.modeling.facts.model_facts import find_model
from hfpad.modeling.model_state import random_state_kept
from hfpad.training.terms import count_rows

Step = Callable[[Callable[[torch.Tensor], Any]], None]
"""Runs a step's micro-batches, and hands what each adds to the step's loss to a function, in place of `backward`."""


@contextlib.contextmanager
def dry_step(trainer: transformers.Trainer, micro_batches: Sequence[Any], *, is_plain: bool) -> Iterator[Step]:
    """One optimizer step that is made of exactly these, as if the Trainer's arguments had asked for such steps.

    Whatever hfpad's Trainer tries before a step has been tried by the time this yields.

    Args:
        micro_batches: For a Trainer that generates, those that it has generated.
        is_plain: Keep hfpad's Trainer from skipping logits, and from first trying that on rows that it makes up.
    """
    model, args, number = trainer.model, trainer.args, len(micro_batches)
    sizes = {"gradient_accumulation_steps": number, "per_device_train_batch_size": int(count_rows(micro_batches[0]))}
    with (
        as_in_training(trainer),
        _compat.without_generating(trainer, number),
        overriding(args, **sizes),
        overriding(trainer, **({"head_at_targets": False} if is_plain else {})),
        overriding(trainer, optimizer=None, is_in_train=True, log=_ignore, **_compat.accumulating(number)),
    ):
        batches, targets = trainer.get_batch_samples(map(cloned, micro_batches), number, args.device)

        def step(take: Callable[[torch.Tensor], Any]) -> None:
            with overriding(trainer.accelerator, backward=lambda loss, **kwargs: take(loss)):
                for batch in batches:
                    with random_state_kept(args.device):
                        trainer.training_step(model, batch, targets)

        yield step


@contextlib.contextmanager
def as_in_training(trainer: transformers.Trainer) -> Iterator[None]:
    """For a model in evaluation mode: the Trainer takes it to be training, but none of its models has dropout."""
    model = trainer.model
    beside = (each for each in vars(trainer).values() if isinstance(each, torch.nn.Module))
    modes = {module: False for each in beside for module in each.modules()}
    modes |= dict.fromkeys({model, find_model(model) or model}, True)  # These put the loss together.
    with contextlib.ExitStack() as stack:
        stack.enter_context(overriding(model, train=lambda mode=True: model))
        for module, is_training in modes.items():
            stack.enter_context(overriding(module, training=is_training))
        yield


def cloned(batch: Any) -> Any:
    """A batch that a loss may pop from, or write to."""
    other = copy.copy(batch)
    other.update({name: value.clone() for name, value in batch.items() if torch.is_tensor(value)})
    return other


def _ignore(*args: Any, **kwargs: Any) -> None:
    pass
