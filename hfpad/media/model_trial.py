"""What batching does to a model's images and clips, from one example that runs alone and as a batch would hold it."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from hfpad import limits
from hfpad.errors import warn
from hfpad.media.merging import OWN_KEYS, Inputs, Rule
from hfpad.media.processing import LearnedProcessor
from hfpad.media.samples import sample
from hfpad.modeling.facts.model_facts import unwrap
from hfpad.modeling.probes.probe import BatchFails, CouldNotTry, ModelProbe, answer_in

_SHIFT = 7  # columns of padding on the left


def media_findings(learned: LearnedProcessor, model: torch.nn.Module, side: str) -> dict[str, float | None]:
    """The fields of `ModelFacts` that are about media. A model is run only for what this processor's batches can do."""
    probe, findings = ModelProbe(model), {}
    if limits.probe_tokens <= 0 or probe.device.type == "meta" or unwrap(model).config.is_encoder_decoder:
        return findings
    for kind in learned.placeholders:
        try:
            found = probe.once((kind, side, learned.fingerprint), partial(_try, probe, learned, kind, side))
        except CouldNotTry as failure:
            logging.getLogger("hfpad").info("%s", failure, exc_info=True)
            warn(f"{failure} So it is not known whether padding changes what it makes of {kind}.")
        else:
            findings |= {name: max(value, findings.get(name) or 0) for name, value in found.items()}
    return findings


def _try(probe: ModelProbe, learned: LearnedProcessor, kind: str, side: str) -> dict[str, float]:
    merging = learned.maker.merging(kind)
    if not merging.pads and side == "right":
        return {}
    with probe.trial():
        alone = learned.maker.questions([[(kind, sample(learned.processor, kind, 0))]])
        length = alone["input_ids"].shape[1]
        reference = probe.compare([partial(_answer, probe, alone, length)])

        def difference(inputs: Inputs) -> float:
            try:
                error = reference.worst([probe.attempt(partial(_answer, probe, inputs, length), reference)])
            except BatchFails:
                return math.inf
            return 0.0 if reference.is_rounding(error) else float(f"{error:.2g}")

        findings = {}
        if merging.pads:
            findings["media_padding_difference"] = difference(_padded(alone, merging.rules, merging.shapes))
        if side == "left":
            pad_id = learned.processor.tokenizer.pad_token_id
            findings["media_left_difference"] = difference(_shifted(alone, merging.rules, pad_id))
        return findings


def _answer(probe: ModelProbe, inputs: Inputs, length: int) -> torch.Tensor:
    """The model's answer at the last `length` tokens of one row."""
    dtype = unwrap(probe.model).dtype

    def placed(value: Any) -> Any:
        return value.to(probe.device, dtype if value.is_floating_point() else None) if torch.is_tensor(value) else value

    return answer_in(probe.model(**{name: placed(value) for name, value in inputs.items() if name != "labels"}))[0][
        -length:
    ]


def _padded(alone: Inputs, rules: Mapping[str, Rule], shapes: Mapping[str, tuple[int, ...]]) -> Inputs:
    """One example's keys, padded as they were in the processor's batch."""
    inputs = dict(alone)
    for name, rule in rules.items():
        if rule.fill is not None and name in shapes and torch.is_tensor(value := alone.get(name)):
            kept = (0, 1) if rule.is_per_token else (rule.axis,)
            extra = [0 if axis in kept else max(shapes[name][axis] - size, 0) for axis, size in enumerate(value.shape)]
            inputs[name] = torch.nn.functional.pad(
                value, [n for each in extra[::-1] for n in (0, each)], value=rule.fill
            )
    return inputs


def _shifted(alone: Inputs, rules: Mapping[str, Rule], pad_id: int) -> Inputs:
    """One example, padded on the left."""
    fills = {name: rule.fill or 0 for name, rule in rules.items() if rule.is_per_token and name not in OWN_KEYS}
    inputs = dict(alone)
    for name, fill in {**fills, "input_ids": pad_id, "attention_mask": 0}.items():
        inputs[name] = torch.nn.functional.pad(alone[name], [0, 0] * (alone[name].ndim - 2) + [_SHIFT, 0], value=fill)
    return inputs
