"""What batching does to a model's answers about images and clips.

1. One example runs alone.
2. It runs again behind another, padded on the right, and with its item padded as in the processor's own batch.
3. If that differs, it runs behind a copy of itself, to see whether only the padding of items is at fault.
4. Under a policy that pads on the left, it runs alone with such padding.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from hfpad import limits
from hfpad.batches.layout import BatchLayout
from hfpad.errors import warn
from hfpad.media.batch_inputs import InputMaker, merged
from hfpad.media.merging import Inputs, Merging, without_labels
from hfpad.media.samples import sample
from hfpad.modeling.facts.model_facts import unwrap
from hfpad.modeling.model_state import on_device_of
from hfpad.modeling.probes.probe import BatchFails, CouldNotTry, ModelProbe, answer_in

_EXTRA_COLUMNS = 7


def media_findings(maker: InputMaker, fingerprint: str, model: torch.nn.Module, side: str) -> dict[str, Any]:
    """The fields of `ModelFacts` that are about media, for the kind that minds batching the most."""
    probe, findings = ModelProbe(model), []
    if limits.probe_tokens <= 0 or probe.device.type == "meta" or unwrap(model).config.is_encoder_decoder:
        return {}
    for kind in maker.kinds:
        try:
            findings.append(probe.once((kind, side, fingerprint), partial(_try, probe, maker, kind, side)))
        except CouldNotTry as failure:
            logging.getLogger("hfpad").info("%s", failure, exc_info=True)
            warn(f"{failure} So it is not known whether a batch changes what it makes of {kind}.")
    return max(
        findings, key=lambda each: (each["media_right_difference"], each["media_left_difference"] or 0), default={}
    )


def _try(probe: ModelProbe, maker: InputMaker, kind: str, side: str) -> dict[str, Any]:
    pad_id = maker.processor.tokenizer.pad_token_id
    with probe.trial():
        own, other = ([(kind, sample(maker.processor, kind, number))] for number in (0, 1))
        alone = maker.questions([own])
        reference = probe.compare([partial(_answer, probe, alone)])

        def difference(examples: Sequence[Any], side: str, *, pads_items: bool = False) -> float:
            singles = [alone if media is own else maker.questions([media]) for media in examples]
            rows = [inputs["input_ids"][0] for inputs in singles]
            layout = BatchLayout.padded([*map(len, rows)], width=max(map(len, rows)) + _EXTRA_COLUMNS, side=side)
            ids = np.full(layout.is_real.shape, pad_id)
            ids[layout.is_real] = np.concatenate(rows)
            keys = merged(singles, maker.rules([kind]), layout, partial(maker.questions, examples)).values
            keys = _padded(keys, maker.merging(kind)) if pads_items else keys
            batch = {
                "input_ids": torch.from_numpy(ids),
                "attention_mask": torch.from_numpy(layout.is_real).long(),
                **keys,
            }
            try:
                error = reference.worst([probe.attempt(partial(_answer, probe, batch), reference)])
            except BatchFails:
                return math.inf
            return 0.0 if reference.is_rounding(error) else float(f"{error:.2g}")

        right = difference([other, own], "right", pads_items=True)
        return {
            "media_right_difference": right,
            "minds_media_padding": bool(right) and not difference([own, own], "right"),
            "media_left_difference": difference([own], "left") if side == "left" else None,
        }


def _answer(probe: ModelProbe, inputs: Inputs) -> torch.Tensor:
    """The model's answer for the last row of a batch, at its real tokens."""
    answer = answer_in(probe.model(**on_device_of(probe.model, without_labels(inputs))))[-1]
    is_real = inputs["attention_mask"][-1].bool()
    return answer[-len(is_real) :][is_real.to(answer.device)] if answer.ndim > 1 else answer


def _padded(keys: Mapping[str, Any], merging: Merging) -> Inputs:
    """The keys with their items padded to the largest that the processor was tried on."""
    padded = dict(keys)
    for name, rule in merging.rules.items():
        if rule.fill is not None and name in merging.shapes and torch.is_tensor(value := keys.get(name)):
            kept, largest = (0, 1) if rule.is_per_token else (rule.axis,), merging.shapes[name]
            extra = [0 if axis in kept else max(largest[axis] - size, 0) for axis, size in enumerate(value.shape)]
            padded[name] = torch.nn.functional.pad(
                value, [n for each in extra[::-1] for n in (0, each)], value=rule.fill
            )
    return padded
