"""What padding does to the user's own model, from a few short rows that run padded and alone.

1. Three rows run alone, through the user's wrappers and head.
2. They run as one batch padded on the right, and as one padded on the left with the position ids that the model's
   structure suggests.
3. If the left differs, a row without padding shows where the model's own positions begin, and the left runs again.

That is five forward passes, and in 16 bits usually a sixth for the noise. A model that cannot be tried is judged by its
structure, with a warning.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, TypeVar

import torch

from hfpad import limits
from hfpad.errors import warn
from hfpad.modeling.facts.backbone import backbone_of, run_backbone
from hfpad.modeling.facts.model_facts import ModelFacts, unwrap
from hfpad.modeling.facts.structure import has_head, pools
from hfpad.modeling.pad_token import pad_id_in_config
from hfpad.modeling.probes.probe import BatchFails, CouldNotTry, ModelProbe, answer_in
from hfpad.modeling.probes.rows import ProbeTokens

T = TypeVar("T")
Inputs = Mapping[str, torch.Tensor]

_STARTS = (0, 1, 2)  # Where a model's own positions may begin.
_CONCLUSIVE = 0.02  # To overrule the structure, padding may matter only this much beside the text.
_MEASURED = ("positions", "position_pad_id", "position_start", "left_difference", "right_difference", "rows_interact")
_log = logging.getLogger("hfpad")


def probed_facts(model: torch.nn.Module, tokens: ProbeTokens, *, with_head: bool = True) -> ModelFacts:
    """A model's facts, with what padding was measured to do. Only the first call for a model runs it.

    Args:
        with_head: False to learn about its hidden states alone.
    """
    facts = ModelFacts.of(model)
    with_head = with_head or backbone_of(model) is model
    if not with_head:
        bare = ModelFacts.of(unwrap(model).base_model)
        facts = replace(facts, inputs=bare.inputs, pooled_column=None, skips_pad_id=False, counted_id=None, labels=None)
    probe = ModelProbe(model, tokens)
    return asked(probe, ("padding", facts, with_head), partial(_try_padding, probe, facts, with_head), facts)


def with_findings(facts: ModelFacts, known: ModelFacts) -> ModelFacts:
    """Facts that were only read, with what the probe found earlier if that was in a model of the same structure."""
    measured = replace(facts, **{name: getattr(known, name) for name in _MEASURED})
    return measured if measured == known and known.left_difference is not None else facts


def asked(probe: ModelProbe, question: Hashable, ask: Callable[[], T], otherwise: T) -> T:
    """The answer to a question about padding, or `otherwise` if the model cannot be tried, or is not to be."""
    try:
        if limits.probe_tokens > 0 and probe.device.type != "meta":
            return probe.once((question, limits.probe_tokens), ask)
    except CouldNotTry as failure:  # It may run later: once it is gathered, or under autocast.
        _log.info("%s", failure, exc_info=True)
        if unwrap(probe.model).main_input_name == "input_ids":  # A model of speech or images is expected to fail.
            warn(f"{failure} So it is not known whether padding changes its answers.")
    return otherwise


def longest_row(facts: ModelFacts) -> int:
    """How long a probe's rows may be. Two positions stay free, for another numbering or for new tokens."""
    return min(limits.probe_tokens, (facts.max_length or limits.probe_tokens + 2) - 2)


class PaddingTrial:
    """Some rows alone, to compare padded batches of them with. Use it inside `probe.trial()`.

    Args:
        run: From inputs to the model's output.
    """

    def __init__(self, probe: ModelProbe, rows: Sequence[list[int]], run: Callable[[Inputs], Any]) -> None:
        self._probe, self._rows, self._run = probe, rows, run
        self.alone = probe.compare([lambda row=row: self._answers([row])[0] for row in rows])
        # An answer for each token may follow some columns that the model added, as for a learned prompt.
        added = {len(answer) - len(row) for answer, row in zip(self.alone.expected, rows, strict=True)}
        self._added_columns = added.pop() if len(added) == 1 and min(added) >= 0 else None

    def differences(self, side: str, first_position: int | None = None, count: int | None = None) -> list[float]:
        """How far each of the first `count` rows differs in a batch of them. Infinite if the model cannot take that."""
        rows = self._rows[:count]

        def measure() -> list[float]:
            answers, differences = self._answers(rows, side, first_position), []
            for row, (answer, mask) in enumerate(zip(answers, masks, strict=True)):
                if self._added_columns is not None:
                    is_real = torch.cat([mask.new_ones(self._added_columns), mask]).bool()
                    answer = answer[: len(is_real)][is_real.to(answer.device)]
                # A model that pools neighbouring tokens has fewer answers than tokens.
                differences.append(self.alone.difference(answer, row, len(self.alone.expected[row])))
            return differences

        masks = self._probe.tokens.batch(rows, side)["attention_mask"]
        try:
            return self._probe.attempt(measure, self.alone)
        except BatchFails:
            return [math.inf] * len(rows)

    def beyond_rounding(self, difference: float, is_suspected: bool) -> float | None:
        """A difference to two digits, or 0 if rounding explains it. None if it is too coarse to clear a suspicion."""
        if not self.alone.is_rounding(difference):
            return float(f"{difference:.2g}")
        return None if is_suspected and not difference < _CONCLUSIVE * self.alone.spread else 0.0

    def _answers(self, rows: Sequence[list[int]], side: str = "right", first: int | None = None) -> torch.Tensor:
        batch = self._probe.tokens.batch(rows, side, first)
        with pad_id_in_config(self._probe.model, self._probe.tokens.pad_id):
            answers = answer_in(self._run({name: values.to(self._probe.device) for name, values in batch.items()}))
        return answers if answers.ndim > 1 else answers[:, None]


def _try_padding(probe: ModelProbe, facts: ModelFacts, with_head: bool) -> ModelFacts:
    failures = []
    for run in _ways_to_run(probe.model, facts, with_head):
        for rows in _rows_to_try(probe.tokens, longest_row(facts)):
            try:
                with probe.trial():
                    return _measured(PaddingTrial(probe, rows, run), facts, probe.tokens.pad_id)
            except CouldNotTry as failure:
                _log.info("%s", failure)
                failures.append(failure)
    if failures:
        raise failures[0]
    return facts  # Its positions are too few for rows of two lengths.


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


def _ways_to_run(model: torch.nn.Module, facts: ModelFacts, with_head: bool) -> Iterator[Callable[[Inputs], Any]]:
    """Through the user's wrapper; and if that wants other arguments, the transformers model inside."""
    inner = unwrap(model)
    takes_targets = inner.config.is_encoder_decoder and "decoder_input_ids" in (facts.inputs or ())
    makes_own_targets = pools(inner) or has_head(inner, "ForTokenClassification")

    def run(module: torch.nn.Module, inputs: Inputs) -> Any:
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


def _measured(trial: PaddingTrial, facts: ModelFacts, pad_id: int) -> ModelFacts:
    suggested = start = facts.first_position(pad_id)
    right, left = trial.differences("right"), max(trial.differences("left", start))
    if not trial.alone.is_rounding(left) and facts.positions == "supplied" and facts.objection("left") is None:
        start = _own_start(trial, suggested)
        left = left if start == suggested else max(trial.differences("left", start))
        if left == math.inf and start is not None:  # It takes position ids, but not those of a padded row.
            start, left = None, max(trial.differences("left"))
    if start != suggested:
        positions: Literal["relative", "supplied"] = "relative" if start is None else "supplied"
        facts = replace(facts, positions=positions, position_pad_id=None, position_start=start)

    return replace(
        facts,
        left_difference=trial.beyond_rounding(left, facts.objection("left") is not None),
        right_difference=trial.beyond_rounding(max(right), facts.objection("right") is not None),
        rows_interact=right[-1] < math.inf and not trial.alone.is_rounding(right[-1]),  # That row has no padding.
    )


def _own_start(trial: PaddingTrial, suggested: int | None) -> int | None:
    """The first position id with which the first row gives what it gives without any, or None if there is none."""
    errors: dict[int, float] = {}
    for start in _STARTS if suggested is None or suggested in _STARTS else (suggested, 0):
        [errors[start]] = trial.differences("right", start, count=1)
        if errors[start] == 0:
            break
    best = min(errors, key=errors.__getitem__)
    return best if trial.alone.is_rounding(errors[best]) else None
