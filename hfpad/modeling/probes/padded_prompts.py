"""Padding in generation, where the model's own code carries the mask and the positions from step to step."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import transformers

from hfpad.modeling.facts.batch_parts import Sharing
from hfpad.modeling.facts.model_facts import ModelFacts, unwrap
from hfpad.modeling.probes.padded_rows import Inputs, PaddingTrial, asked, longest_row
from hfpad.modeling.probes.probe import ModelProbe
from hfpad.modeling.probes.rows import TEXT, ProbeTokens

TWO_GREEDY_STEPS = {  # Whatever the model's generation config says: the prompt, and one step on the cache.
    "max_new_tokens": 2,
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "disable_compile": True,
    **dict.fromkeys(("stop_strings", "prompt_lookup_num_tokens", "guidance_scale", "min_new_tokens", "max_time")),
}


def sharing_in_generation(
    model: torch.nn.Module, tokens: ProbeTokens, facts: ModelFacts, use_cache: bool | None
) -> Sharing:
    """Which prompts a model continues in one batch as it does alone. The first call runs six short passes.

    A decoder's prompts are padded on the left and an encoder's on the right, with no position ids.
    """
    side = "right" if unwrap(model).config.is_encoder_decoder else "left"
    options = {} if use_cache is None else {"use_cache": use_cache}
    probe, longest = ModelProbe(model, tokens), longest_row(facts)
    rows = probe.tokens.rows(probe.tokens.templates[0], (longest // 4 + 1, longest))
    if not len(rows[0]) < len(rows[1]) <= longest or probe.device.type == "meta":  # Probes are off, or it has no room.
        return "any" if facts.is_exact(side) else "equal_lengths"
    ask = partial(_try_generation, probe, rows, side, facts.objection(side) is not None, options)
    return asked(probe, ("generation", facts, use_cache), ask, "equal_lengths")


def forced_token(probe: ModelProbe) -> int:
    """The first new token of every row of a trial. A near tie must not send a row another way than it went alone."""
    return probe.tokens.rows([TEXT], [1])[0][0]


def logits_of_two_steps(probe: ModelProbe, options: Mapping[str, Any], inputs: Inputs) -> torch.Tensor:
    """What `model.generate` computes for a batch, as `(rows, 2, vocabulary)`."""
    model: Any = probe.model

    def force(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        forced = torch.zeros_like(scores)
        forced[:, forced_token(probe)] = 1
        return forced

    output = model.generate(
        **{**inputs, **TWO_GREEDY_STEPS, **options},
        logits_processor=transformers.LogitsProcessorList([force]),
        pad_token_id=probe.tokens.pad_id,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.stack(output.logits, 1)


def _try_generation(
    probe: ModelProbe, rows: list[list[int]], side: str, is_suspected: bool, options: dict[str, Any]
) -> Sharing:
    with probe.trial():
        trial = PaddingTrial(probe, rows, partial(logits_of_two_steps, probe, options))
        padded, unpadded = trial.differences(side)
        if not trial.alone.is_rounding(unpadded):
            return "none"
        return "any" if trial.beyond_rounding(padded, is_suspected) == 0 else "equal_lengths"
