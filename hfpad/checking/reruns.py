"""Running a real batch as training would, and some of its examples alone, to measure how far the outputs differ."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from hfpad.arrays.ragged import Array
from hfpad.batches.layout import BOUNDARY_KEYS
from hfpad.checking.drawing import Drawn, collated, media_in
from hfpad.checking.findings import NotRun
from hfpad.checking.passes import Call
from hfpad.checking.subject import Example, Subject
from hfpad.modeling.facts.model_facts import find_model
from hfpad.modeling.model_state import input_device, random_state_kept
from hfpad.modeling.probes.probe import ModelProbe, answer_in
from hfpad.schema import IGNORE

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
    with subject.passes.running():
        inputs = model_inputs(subject, drawn)
        examples = [each for each in subject.at_model(drawn) if (len(each.line.spans) > 1) == is_shared]
        if not examples:
            return []
        examples.sort(key=lambda each: (is_shared and not each.span.start, len(each.ids)))
        examples = examples[: _EXAMPLES - 1] + examples[_EXAMPLES - 1 :][-1:]
        parts = [_target_span(subject, each, inputs) if subject.has_decoder else each.span for each in examples]
        columns = [_compared_columns(part) for part in parts]

        def alone(example: Example, part: slice, kept: Array) -> torch.Tensor:
            return outputs_at(subject, _alone(subject, inputs, example, part), [(0, kept - part.start)])[0]

        with probe.borrowed():
            reference = probe.compare([partial(alone, *each) for each in zip(examples, parts, columns, strict=True)])
            places = [(each.place, kept) for each, kept in zip(examples, columns, strict=True)]
            for row, (example, actual) in enumerate(zip(examples, outputs_at(subject, inputs, places), strict=True)):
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


def model_inputs(subject: Subject, drawn: Drawn) -> dict[str, Any]:
    """What the model is called with in training, less what only its loss needs."""
    return _for_outputs(subject, subject.call_for(drawn))


def inputs_of_rows(subject: Subject, rows: Sequence[Any]) -> dict[str, Any]:
    """`model_inputs` of a new batch of these rows. A collator that draws from the usual generators draws the same."""
    with random_state_kept(input_device(subject.model)):
        return _for_outputs(subject, subject.passes.call_for(collated(subject.loader, list(rows), [])))


def _for_outputs(subject: Subject, call: Call) -> dict[str, Any]:
    inner = find_model(subject.model)
    kept = {
        name: value
        for name, value in call.inputs.items()
        if (torch.is_tensor(value) or name in (*BOUNDARY_KEYS, "use_cache") or call.is_one_dict or _is_media(value))
        and (name not in _TARGETS or (name == "labels" and (subject.has_decoder or subject.needs_labels)))
    }
    # Checkpointing turns the cache off, but only in training mode. With a cache, transformers looks for no boundaries.
    will_checkpoint = subject.trainer and subject.trainer.args.gradient_checkpointing
    if (
        subject.takes("use_cache")
        and not call.is_one_dict
        and (will_checkpoint or getattr(inner, "is_gradient_checkpointing", False))
    ):
        kept["use_cache"] = False
    return kept


def _is_media(value: Any) -> bool:
    """Some processors give a list, with a tensor or a size for each image."""
    return isinstance(value, list) and bool(value)


def _alone(subject: Subject, inputs: Mapping[str, Any], example: Example, target: slice) -> dict[str, Any]:
    """An example's own part of each input. The model numbers its positions, unless they are of a special kind."""
    shape, span, alone = inputs["input_ids"].shape, example.span, {}
    lines, place = shape[:-1].numel(), slice(example.place, example.place + 1)
    for name, value in inputs.items():
        if name in BOUNDARY_KEYS:
            continue
        if not torch.is_tensor(value) or not value.ndim:
            alone[name] = value
        elif name in _DECODER and (subject.has_decoder or name != "labels"):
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
    return _with_own_media(subject, inputs, example, alone) if media_in(inputs) else alone


def _with_own_media(
    subject: Subject, inputs: Mapping[str, Any], example: Example, alone: dict[str, Any]
) -> dict[str, Any]:
    """Only the processor knows which pixels are a row's, so they are taken from a batch of that row alone."""
    drawn, shape, media = example.drawn, inputs["input_ids"].shape, media_in(inputs)
    is_a_row = example.row is not None and len(drawn.given) == len(subject.at_model(drawn))
    if is_a_row and _are_equal(media, media_in(inputs_of_rows(subject, drawn.given))):
        own = inputs_of_rows(subject, [drawn.given[example.row or 0]])
        beside = {name for name, value in inputs.items() if torch.is_tensor(value) and value.shape[:2] != shape}
        beside = {*media, *beside, *filter(lambda name: _is_media(inputs[name]), inputs)}
        beside -= {"position_ids", "attention_mask", *_DECODER, *BOUNDARY_KEYS}
        return {
            name: own[name] if name in beside else alone[name] for name in alone if name in own or name not in beside
        }
    if any(len(each) != shape[0] for each in media.values()):
        raise NotRun("It is not known which of a batch's images are whose, so no example can run alone.")
    return alone


def _are_equal(first: Mapping[str, torch.Tensor], second: Mapping[str, torch.Tensor]) -> bool:
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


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


def outputs_at(subject: Subject, inputs: dict[str, Any], places: Sequence[tuple[int, Array]]) -> list[torch.Tensor]:
    """The model's outputs in these lines and columns. Where it can be told so, it computes no other logits."""
    ids = inputs["input_ids"]
    decoded = inputs.get("decoder_input_ids", ids)
    columns = np.arange((inputs.get("labels", decoded) if subject.has_decoder else decoded).shape[-1])
    if (
        subject.is_causal
        and subject.takes("logits_to_keep")
        and not (subject.facts.virtual_tokens or "labels" in inputs)
    ):
        columns = np.unique(np.concatenate([kept for _, kept in places]))
        inputs = {**inputs, "logits_to_keep": torch.as_tensor(columns, device=ids.device)}
    if subject.call_for(subject.telling_batch).is_one_dict:
        features = subject.model(dict(inputs))
        outputs = features["sentence_embedding"] if "sentence_embedding" in features else features["scores"]
    else:
        outputs = answer_in(subject.model(**inputs))
    if ids.ndim == 3 or outputs.ndim == 1:  # A logit for each choice, or each row.
        outputs = outputs.reshape(-1, 1)
    if outputs.ndim < 3:
        return [outputs[place] for place, _ in places]
    added = outputs.shape[1] - len(columns)  # as by a learned prompt
    if added < 0:
        raise NotRun("The model gives fewer outputs than it has tokens.")
    return [outputs[place, added + np.searchsorted(columns, kept)] for place, kept in places]
