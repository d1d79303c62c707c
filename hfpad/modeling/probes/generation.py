"""The probe for generation, where the model's own code carries the mask and the positions from step to step."""

from __future__ import annotations

import logging
from functools import partial
from typing import Any

import torch
import transformers

from hfpad.modeling.facts.batch_parts import Sharing
from hfpad.modeling.facts.model_facts import ModelFacts, unwrap
from hfpad.modeling.probes.comparison import Inputs, compared
from hfpad.modeling.probes.padding import beyond_rounding, longest_row, once
from hfpad.modeling.probes.rows import TEXT, ProbeTokens

_PLAIN = {  # Two greedy steps, whatever the model's generation config says: the prompt, and one step on the cache.
    "max_new_tokens": 2,
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "output_logits": True,
    "return_dict_in_generate": True,
    "disable_compile": True,
    **dict.fromkeys(("stop_strings", "prompt_lookup_num_tokens", "guidance_scale", "min_new_tokens", "max_time")),
}
_log = logging.getLogger("hfpad")


def sharing_in_generation(model: Any, tokens: ProbeTokens, facts: ModelFacts, use_cache: bool | None) -> Sharing:
    """Which prompts a model continues in one batch as it does alone. The first call runs six short passes.

    A decoder's prompts are padded on the left and an encoder's on the right, with no position ids.
    """
    side = "right" if unwrap(model).config.is_encoder_decoder else "left"
    options = {} if use_cache is None else {"use_cache": use_cache}
    found = once(model, tokens, facts, partial(_probe, side=side, options=options), ("generation", use_cache))
    return found or ("any" if facts.is_exact(side) else "equal_lengths")


def _probe(model: Any, tokens: ProbeTokens, facts: ModelFacts, side: str, options: dict[str, Any]) -> Sharing | None:
    longest = longest_row(facts)
    rows = tokens.rows(tokens.templates[0], (longest // 4 + 1, longest))
    if not len(rows[0]) < len(rows[1]) <= longest:
        return None
    [[next_token]] = tokens.rows([TEXT], [1])

    def force(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """A near tie must not send a row another way than it went alone."""
        forced = torch.zeros_like(scores)
        forced[:, next_token] = 1
        return forced

    def logits(inputs: Inputs) -> torch.Tensor:
        forcing = transformers.LogitsProcessorList([force])
        output = model.generate(**inputs, **_PLAIN, **options, logits_processor=forcing, pad_token_id=tokens.pad_id)
        return torch.stack(output.logits, 1)

    try:
        with compared(model, [tokens.batch([row]) for row in rows], logits) as comparison:
            padded, unpadded = comparison.differences(tokens.batch(rows, side))
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:
        _log.info("The probe could not generate with %s on a row alone: %r", facts.name, failure)
        return "equal_lengths"
    if unpadded > comparison.tolerance:
        return "none"
    return "any" if beyond_rounding(comparison, padded, facts.objection(side) is not None) == 0 else "equal_lengths"
