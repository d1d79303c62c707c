"""Keeping the completions of a prompt together, in TRL's trainers that generate them.

Those shuffle what they generated and cut it into micro-batches, so each micro-batch has a few completions of many
prompts, and little to share. Rows are moved back here, but only among the micro-batches of one optimizer step:

    prompts of a step's rows    b a | a b    ->    a a | b b
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import transformers

from hfpad import _compat
from hfpad.errors import warn
from hfpad.training.meter import Meter, is_sharing, tokens_of
from hfpad.training.other_trainers import side_models
from hfpad.training.trl_head import skipping_prompts

_PLACE = "hfpad_place"


@contextlib.contextmanager
def sharing_prompts(trainer: transformers.Trainer, meter: Meter) -> Iterator[None]:
    """Around a `training_step`, if the Trainer generates completions and its model shares prefixes."""
    if not _compat.has_rollouts(trainer) or not is_sharing(trainer):
        yield
        return

    def prepare(stock: Callable[[Any], Any], prompts: Any) -> Any:
        with _regrouping(trainer) as regrouped:
            rollouts = regrouped(stock(prompts))
        tokens = torch.tensor(tokens_of(trainer, as_rows(rollouts)))
        if trainer.args.world_size > 1:
            tokens = trainer.accelerator.reduce(tokens.to(trainer.args.device), "sum")
        meter.add(tokens.tolist())
        return rollouts

    with contextlib.ExitStack() as stack, _compat.preparing_through(trainer, prepare):
        for model in (trainer.model, *side_models(trainer)):
            stack.enter_context(skipping_prompts(model))
        yield


def as_rows(rollouts: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """A micro-batch of prompts and completions, as the model gets it."""
    keys = {"input_ids": "ids", "attention_mask": "mask"}
    return {
        name: torch.cat([rollouts[f"prompt_{key}"], rollouts[f"completion_{key}"]], 1) for name, key in keys.items()
    }


@contextlib.contextmanager
def _regrouping(trainer: transformers.Trainer) -> Iterator[Callable[[Any], Any]]:
    """Around a Trainer's preparation of a micro-batch. Yields what gives the regrouped one in place of that."""
    generated: dict[str, Any] = {}

    def numbered(generate: Callable[..., dict[str, Any]], *args: Any) -> dict[str, Any]:
        rollouts = generate(*args)
        if reason := _why_not(trainer, rollouts):
            warn(f"The completions of a prompt stay scattered, and share less than they could, since {reason}.")
            return rollouts
        generated.update(rollouts)
        return _with_places(rollouts)

    def regrouped(current: Any) -> Any:
        if not generated:
            return current
        batches, steps = _compat.buffered_rollouts(trainer)
        now, by_step = [each is current for each in batches].index(True), defaultdict(list)
        for number, step in enumerate(steps):
            by_step[step].append(number)
        for numbers in by_step.values():
            places = torch.cat([batches[number][_PLACE] for number in numbers]).sort().values
            for number, rows in zip(numbers, places.chunk(len(numbers)), strict=True):
                batches[number] = {name: taken(values, rows) for name, values in generated.items()}
        return batches[now]

    with _compat.generating_through(trainer, numbered):
        yield regrouped


def generated_batches(trainer: transformers.Trainer, prompts: Any) -> list[tuple[dict[str, Any], list[int]]]:
    """The micro-batches that a Trainer in training mode makes of these prompts, each with its rows' places in them."""
    numbering = _compat.generating_through(trainer, lambda generate, *args: _with_places(generate(*args)))
    with numbering, _compat.overriding(trainer, **_compat.nothing_buffered()):
        _compat.prepared_inputs(trainer, prompts)
        batches, _ = _compat.buffered_rollouts(trainer)
    return [(batch, batch.pop(_PLACE).tolist()) for batch in batches]


def _with_places(rollouts: Mapping[str, Any]) -> dict[str, Any]:
    return {**rollouts, _PLACE: torch.arange(len(rollouts["prompt_ids"]))}


def taken(values: Any, rows: torch.Tensor) -> Any:
    """These rows of one of the values that were generated."""
    if isinstance(values, list):
        return [values[row] for row in rows.tolist()]
    return values[rows.to(values.device)] if torch.is_tensor(values) and values.ndim else values


def _why_not(trainer: transformers.Trainer, rollouts: Mapping[str, Any]) -> str | None:
    """Why moving a row to another micro-batch could change the step."""
    rows = len(rollouts["prompt_ids"])
    sized = (each for each in rollouts.values() if isinstance(each, list) or getattr(each, "ndim", 0) > 0)
    if "pixel_values" in rollouts or any(len(each) != rows for each in sized):
        return "they come with images"
    if trainer.args.gradient_accumulation_steps > 1 and (setting := _compat.setting_by_micro_batch(trainer)):
        return f"with {setting} the loss depends on which rows share a micro-batch"
    return None
