"""Running a real batch as training would, and some of its examples alone, to measure how far the outputs differ."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch

from hfpad.arrays.ragged import Array
from hfpad.batches.layout import BOUNDARY_KEYS
from hfpad.checking.drawing import Drawn
from hfpad.checking.findings import NotRun
from hfpad.checking.subject import Example, Subject, on_device
from hfpad.modeling.facts.model_facts import find_model
from hfpad.modeling.probes.probe import ModelProbe, answer_in
from hfpad.modeling.threads import in_this_thread
from hfpad.schema import IGNORE
from hfpad.training.dry_run import step_losses

_EXAMPLES = 4  # of each batch
_FIRST, _LAST = 8, 56  # The tokens of an example that are compared. A leak moves the first ones most.
_TARGETS = ("labels", "shift_labels", "start_positions", "end_positions", "num_items_in_batch", "logits_to_keep")
_DECODER = ("labels", "decoder_input_ids", "decoder_attention_mask")


@dataclass(frozen=True)
class Rerun:
    """An example whose outputs in its batch differ from those alone.

    Attributes:
        error: The relative error of its outputs; infinite where the batch gives NaN.
        flipped: The share of its top predictions that differ.
        is_unmasked: Whether its row has padding that no mask hides from the model.
    """

    example: Example
    error: float
    flipped: float
    is_unmasked: bool


def rerun(subject: Subject, drawn: Drawn, *, is_shared: bool) -> list[Rerun]:
    """Those that differ, of the examples that are likeliest to: among those that share a row, or among the others."""
    probe, reruns = ModelProbe(subject.model), []
    with subject.running():
        inputs, examples = _model_inputs(subject, drawn.batch), subject.by_batch[drawn]
        if not torch.equal(inputs["input_ids"].cpu(), torch.as_tensor(drawn.batch["input_ids"]).cpu()):
            examples = subject.examples_in(drawn, inputs)
        examples = [each for each in examples if (len(each.line.spans) > 1) == is_shared]
        examples.sort(key=lambda each: (is_shared and not each.span.start, len(each.ids)))
        examples = examples[: _EXAMPLES - 1] + examples[_EXAMPLES - 1 :][-1:]
        parts = [_target_span(subject, each, inputs) if subject.has_decoder else each.span for each in examples]
        columns = [_compared_columns(part) for part in parts]

        def alone(example: Example, part: slice, kept: Array) -> torch.Tensor:
            return _outputs(subject, _alone(subject, inputs, example, part), [(0, kept - part.start)])[0]

        with probe.borrowed():
            reference = probe.compare([partial(alone, *each) for each in zip(examples, parts, columns, strict=True)])
            places = [(each.place, kept) for each, kept in zip(examples, columns, strict=True)]
            for row, (example, actual) in enumerate(zip(examples, _outputs(subject, inputs, places), strict=True)):
                error = reference.difference(actual, row)
                if is_shared and actual.ndim > 1:
                    error = max(error, reference.difference(actual, row, _FIRST))
                line = example.line
                is_unmasked = line.has_visible_padding or ("attention_mask" not in inputs and not line.is_real.all())
                is_fault = error > reference.floor and _must_differ(subject, example, is_unmasked)
                if is_fault or not reference.is_rounding(error):
                    flipped = float((actual.argmax(-1) != reference.tops[row]).float().mean())
                    reruns.append(Rerun(example, error, flipped, is_unmasked))
    return reruns


def _must_differ(subject: Subject, example: Example, is_unmasked: bool) -> bool:
    """Whether the model's structure says so. Then a difference is no rounding, even if 16 bits could explain it."""
    is_left = not example.line.is_real[0]
    sees_ahead = subject.facts.is_decoder is False and not subject.is_causal
    return (is_unmasked and (is_left or sees_ahead)) or (is_left and subject.facts.objection("left") is not None)


class _Intercepted(BaseException):
    """Ends a training step at the model's door, with its arguments. A loss's own `except Exception` lets it pass."""


def _model_inputs(subject: Subject, batch: Mapping[str, Any]) -> dict[str, Any]:
    """What the model is called with in training, less what only its loss needs. A loss may add or drop inputs."""
    inner, inputs = find_model(subject.model), batch
    if subject.trainer and subject.trainer.args.world_size == 1:

        def intercept(module: torch.nn.Module, args: Any, kwargs: Any) -> NoReturn:
            names = inspect.signature((inner or module).forward).parameters
            raise _Intercepted({**dict(zip(names, args, strict=False)), **kwargs})

        with contextlib.ExitStack() as hooks:
            for module in {subject.model} if inner is None else {subject.model, inner, inner.base_model}:
                hooks.enter_context(module.register_forward_pre_hook(in_this_thread(intercept), with_kwargs=True))
            try:
                step_losses(subject.trainer, [batch], is_plain=True)
            except _Intercepted as call:
                [inputs] = call.args
    kept = {
        name: value
        for name, value in on_device(inputs, subject.model).items()
        if (torch.is_tensor(value) or name in (*BOUNDARY_KEYS, "use_cache"))
        and (name not in _TARGETS or (name == "labels" and subject.has_decoder))
    }
    # Checkpointing turns the cache off, but only in training mode. With a cache, transformers looks for no boundaries.
    will_checkpoint = subject.trainer and subject.trainer.args.gradient_checkpointing
    if subject.takes("use_cache") and (will_checkpoint or getattr(inner, "is_gradient_checkpointing", False)):
        kept["use_cache"] = False
    return kept


def _alone(subject: Subject, inputs: Mapping[str, Any], example: Example, target: slice) -> dict[str, Any]:
    """An example's own part of each input. The model numbers its positions, unless they are of a special kind."""
    shape, span, alone = inputs["input_ids"].shape, example.span, {}
    lines, place = shape[:-1].numel(), slice(example.place, example.place + 1)
    for name, value in inputs.items():
        if name in BOUNDARY_KEYS:
            continue
        if not torch.is_tensor(value) or not value.ndim:
            alone[name] = value
        elif name in _DECODER:
            alone[name] = value[place, target].contiguous()
        elif name == "attention_mask" and value.shape != shape:
            alone[name] = value[place, ..., span, span] if len(value) == lines else value[..., span, span]
        elif value.shape[: len(shape)] == shape:
            alone[name] = value.flatten(0, len(shape) - 2)[place, span][(None,) * (len(shape) - 2)].contiguous()
        elif name != "position_ids":
            alone[name] = value[place] if len(value) == lines else value
    if "position_ids" in alone and (
        "position_ids" not in example.source or bool((alone["position_ids"].diff() == 1).all())
    ):
        del alone["position_ids"]
    if "attention_mask" in alone and alone["attention_mask"].shape == alone["input_ids"].shape:
        alone["attention_mask"] = (alone["attention_mask"] != 0).long() | _masks_text(subject, example)
    if subject.has_decoder and target.start:
        alone.pop("decoder_input_ids", None)
    alone["input_ids"] = alone["input_ids"].as_subclass(torch.Tensor)
    return alone


def _masks_text(subject: Subject, example: Example) -> bool:
    """Whether the holes in an example's mask are tokens of its row in the dataset, which does not mask them."""
    ids, mask = example.source.get("input_ids"), example.source.get("attention_mask", [1])
    return ids is not None and len(ids) >= len(example.ids) and all(mask)


def _target_span(subject: Subject, example: Example, inputs: Mapping[str, Any]) -> slice:
    """Where a decoder's labels lie. Any -100 before them is padding, unless the decoder is given tokens there."""
    if example.line.target is None or not len(real := np.flatnonzero(example.line.target != IGNORE)):
        raise NotRun("The batches have no labels for the decoder.")
    given = inputs.get("decoder_input_ids")
    is_padding = given is None or bool((given[example.place, 1 : real[0] + 1] == subject.special.pad).all())
    return slice(int(real[0]) if is_padding and "labels" in inputs else 0, int(real[-1]) + 1)


def _compared_columns(span: slice) -> Array:
    columns = np.arange(span.start, span.stop)
    return np.union1d(columns[:_FIRST], columns[-_LAST:])


def _outputs(subject: Subject, inputs: dict[str, Any], places: Sequence[tuple[int, Array]]) -> list[torch.Tensor]:
    """The model's outputs in these lines and columns. Where it can be told so, it computes no other logits."""
    ids = inputs["input_ids"]
    columns = np.arange(inputs.get("labels", inputs.get("decoder_input_ids", ids)).shape[-1])
    if subject.is_causal and subject.takes("logits_to_keep") and not subject.facts.virtual_tokens:
        columns = np.unique(np.concatenate([kept for _, kept in places]))
        inputs = {**inputs, "logits_to_keep": torch.as_tensor(columns, device=ids.device)}
    outputs = answer_in(subject.model(**inputs))
    if ids.ndim == 3 or outputs.ndim == 1:  # A logit for each choice, or each row.
        outputs = outputs.reshape(-1, 1)
    if outputs.ndim < 3:
        return [outputs[place] for place, _ in places]
    added = outputs.shape[1] - len(columns)  # as by a learned prompt
    if added < 0:
        raise NotRun("The model gives fewer outputs than it has tokens.")
    return [outputs[place, added + np.searchsorted(columns, kept)] for place, kept in places]
