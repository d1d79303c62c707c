"""The probe: a few short rows, padded and alone, decide what padding does to the user's own model.

1. Three rows run alone, through the user's wrappers and head.
2. They run as one batch padded on the right, and as one padded on the left with the position ids that the model's
   structure suggests.
3. If the left differs, a row without padding shows where the model's own positions begin, and the left runs again.

That is five forward passes, and ten at most. A model that cannot run on text alone is judged by its structure.
"""

from __future__ import annotations

import logging
import math
import weakref
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Literal, TypeVar

import torch

from hfpad import limits
from hfpad.modeling.facts.backbone import backbone_of, run_backbone
from hfpad.modeling.facts.model_facts import ModelFacts, unwrap
from hfpad.modeling.facts.structure import has_head, pools
from hfpad.modeling.model_state import input_device
from hfpad.modeling.pad_token import embedding_rows, pad_id_in_config
from hfpad.modeling.probes.comparison import Comparison, Inputs, compared
from hfpad.modeling.probes.rows import ProbeTokens

T = TypeVar("T")

_STARTS = (0, 1, 2)  # Where a model's own positions may begin.
_CONCLUSIVE = 0.02  # To overrule the structure, padding may matter only this much beside the text.
_MEASURED = ("positions", "position_pad_id", "position_start", "left_difference", "right_difference", "rows_interact")
_found: weakref.WeakKeyDictionary[Any, dict[Hashable, Any]] = weakref.WeakKeyDictionary()
_log = logging.getLogger("hfpad")


def probed_facts(model: Any, tokens: ProbeTokens, *, with_head: bool = True) -> ModelFacts:
    """A model's facts, with what padding was measured to do. Only the first call for a model runs it.

    Args:
        with_head: False to learn about its hidden states alone.
    """
    facts = ModelFacts.of(model)
    with_head = with_head or backbone_of(model) is model
    if not with_head:
        bare = ModelFacts.of(unwrap(model).base_model)
        facts = replace(facts, inputs=bare.inputs, pooled_column=None, skips_pad_id=False, counted_id=None, labels=None)
    return once(model, tokens, facts, partial(_probe, with_head=with_head), ("padding", with_head)) or facts


def with_findings(facts: ModelFacts, known: ModelFacts) -> ModelFacts:
    """Facts that were only read, with what the probe found earlier if that was in a model of the same structure."""
    measured = replace(facts, **{name: getattr(known, name) for name in _MEASURED})
    return measured if measured == known and known.left_difference is not None else facts


def once(
    model: Any,
    tokens: ProbeTokens,
    facts: ModelFacts,
    probe: Callable[[Any, ProbeTokens, ModelFacts], T | None],
    question: Hashable,
) -> T | None:
    """A probe's result, kept until the model is moved, cast or changed. None if probes are off, or it cannot run."""
    while isinstance(model, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        model = model.module  # They change no answer, and DDP would wait for the other ranks.
    device = input_device(model)
    if limits.probe_tokens <= 0 or device.type == "meta":
        return None
    inner = unwrap(model)
    key = (question, tokens, facts, limits.probe_tokens, device, inner.dtype, inner.config._attn_implementation)
    found = _found.setdefault(model, {})
    if key not in found:
        tokens = tokens.within(embedding_rows(model))
        with pad_id_in_config(model, tokens.pad_id):
            result = probe(model, tokens, facts)
        if result is None:
            return None  # It may run later: once it is gathered, or under autocast.
        found[key] = result
    return found[key]


def longest_row(facts: ModelFacts) -> int:
    """How long a probe's rows may be. Two positions stay free, for another numbering or for new tokens."""
    return min(limits.probe_tokens, (facts.max_length or limits.probe_tokens + 2) - 2)


def beyond_rounding(comparison: Comparison, difference: float, is_suspected: bool) -> float | None:
    """A difference to two digits, or 0 if rounding explains it. None if it is too coarse to clear a suspicion."""
    if difference > comparison.tolerance:
        return float(f"{difference:.2g}")
    return None if is_suspected and not difference < _CONCLUSIVE * comparison.spread else 0.0


def _probe(model: Any, tokens: ProbeTokens, facts: ModelFacts, with_head: bool) -> ModelFacts | None:
    for run in _ways_to_run(model, facts, with_head):
        for rows in _rows_to_try(tokens, longest_row(facts)):
            try:
                with compared(model, [tokens.batch([row]) for row in rows], run) as comparison:
                    if comparison.is_finite:
                        return _measured(comparison, tokens, rows, facts)
            except torch.OutOfMemoryError:
                raise
            except Exception as failure:
                _log.info("The probe could not run %s on a row alone: %r", facts.name, failure)
    return None


def _rows_to_try(tokens: ProbeTokens, longest: int) -> Iterator[list[list[int]]]:
    """Three rows, and others in case the model fails on those.

    A very short row has the most padding, so it comes first. But a model that downsamples may need a longer one, and
    some heads take only pairs.
    """
    for shorter in ((longest // 6, longest // 2 - 1), (longest // 2, longest * 3 // 4)):
        for template in tokens.templates:
            rows = tokens.rows(template, (*shorter, longest))
            if len(rows[0]) < len(rows[-1]) <= longest:
                yield rows


def _ways_to_run(model: Any, facts: ModelFacts, with_head: bool) -> Iterator[Callable[[Inputs], Any]]:
    """Through the user's wrapper; and if that wants other arguments, the transformers model inside."""
    inner = unwrap(model)
    takes_targets = inner.config.is_encoder_decoder and "decoder_input_ids" in (facts.inputs or ())
    makes_own_targets = pools(inner) or has_head(inner, "ForTokenClassification")

    def run(module: Any, inputs: Inputs) -> Any:
        if has_head(inner, "ForMultipleChoice"):
            inputs = {name: values[:, None] for name, values in inputs.items()}
        elif takes_targets and not makes_own_targets:
            ids = inputs["input_ids"]
            inputs = {**inputs, "decoder_input_ids": torch.arange(3, device=ids.device).repeat(len(ids), 1)}
        return module(**inputs)

    if not with_head:
        yield partial(run_backbone, model)
        return
    yield partial(run, model)
    if inner is not model:
        yield partial(run, inner)


def _measured(comparison: Comparison, tokens: ProbeTokens, rows: list[list[int]], facts: ModelFacts) -> ModelFacts:
    def on_the_left(start: int | None) -> float:
        return max(comparison.differences(tokens.batch(rows, "left", start)))

    right = comparison.differences(tokens.batch(rows, "right"))
    suggested = start = facts.first_position(tokens.pad_id)
    left = on_the_left(start)
    if left > comparison.tolerance and facts.positions == "supplied" and facts.objection("left") is None:
        start = _own_start(comparison, tokens, rows[0], suggested)
        left = left if start == suggested else on_the_left(start)
        if left == math.inf and start is not None:  # It takes position ids, but not those of a padded row.
            start, left = None, on_the_left(None)
    if start != suggested:
        positions: Literal["relative", "supplied"] = "relative" if start is None else "supplied"
        facts = replace(facts, positions=positions, position_pad_id=None, position_start=start)

    return replace(
        facts,
        left_difference=beyond_rounding(comparison, left, facts.objection("left") is not None),
        right_difference=beyond_rounding(comparison, max(right), facts.objection("right") is not None),
        rows_interact=comparison.tolerance < right[-1] < math.inf,  # The last row has no padding.
    )


def _own_start(comparison: Comparison, tokens: ProbeTokens, row: list[int], suggested: int | None) -> int | None:
    """The first position id with which the first row gives what it gives without any, or None if there is none."""
    errors: dict[int, float] = {}
    for start in _STARTS if suggested is None or suggested in _STARTS else (suggested, 0):
        [errors[start]] = comparison.differences(tokens.batch([row], first_position=start), [0])
        if errors[start] == 0:
            break
    best = min(errors, key=errors.__getitem__)
    return best if errors[best] <= comparison.tolerance else None
