"""Whether hfpad's loop can take the place of `model.generate`: by the model's structure, and by trying it."""

from __future__ import annotations

import logging
import math
from functools import partial

import numpy as np
import torch
import transformers

from hfpad import _compat
from hfpad.arrays.ragged import Ragged
from hfpad.modeling.facts.model_facts import ModelFacts, unwrap
from hfpad.modeling.facts.structure import has_activated_lora
from hfpad.modeling.generation.stock_setup import StockSetup, has_own_generate
from hfpad.modeling.generation.token_cache import CachedModel
from hfpad.modeling.probes.padded_prompts import TWO_GREEDY_STEPS, forced_token, logits_of_two_steps
from hfpad.modeling.probes.padded_rows import longest_row
from hfpad.modeling.probes.probe import BatchFails, CouldNotTry, ModelProbe
from hfpad.modeling.probes.rows import ProbeTokens
from hfpad.planning.schedule import Capacity, Schedule

_SHORTEST_TRIAL = 8


def obstacle_in_structure(model: torch.nn.Module, facts: ModelFacts) -> str | None:
    """Why a model must generate through its own code, if that shows without running it."""
    inner = unwrap(model)
    if inner.config.is_encoder_decoder:
        return "it is an encoder-decoder"
    if facts.virtual_tokens or has_activated_lora(model):
        return "its adapter acts on a prompt as a whole"
    if "attention_mask" not in (facts.inputs or ()) or facts.objection("left"):
        return "it cannot be told where a row begins"
    if has_own_generate(model):
        return "it has a generate of its own"
    if any(map(_compat.has_compiled_call, inner.modules())):  # Each shape of pass would be compiled, if any could be.
        return "it is compiled"
    if torch.distributed.is_available() and torch.distributed.is_initialized() and _is_sharded(model):
        return "all ranks must run it in step"
    return None


def _is_sharded(model: torch.nn.Module) -> bool:
    stock = transformers.integrations
    return stock.is_deepspeed_zero3_enabled() or any(map(stock.is_fsdp_managed_module, model.modules()))


def obstacle_in_trial(model: torch.nn.Module, tokens: ProbeTokens, facts: ModelFacts) -> str | None:
    """What is wrong with hfpad's loop on this model, if anything. The first call runs ten short passes."""
    probe, longest = ModelProbe(model, tokens), longest_row(facts)
    if facts.threshold:
        longest = min(longest, facts.threshold.tokens - 2)
    if longest < _SHORTEST_TRIAL or probe.device.type == "meta":
        return "it cannot be tried"
    try:
        return probe.once(("decoding", facts, longest), partial(_try_decoding, probe, longest))
    except CouldNotTry:  # The trial of padding, which comes next, warns of that.
        logging.getLogger("hfpad").info("The trial of decoding failed.", exc_info=True)
        return "it cannot be tried"


def _try_decoding(probe: ModelProbe, longest: int) -> str | None:
    """The trunk is computed first. Then a branch of it shares a pass with a stranger, which is padded on the left."""
    trunk, other = (row.tolist() for row in probe.rows(longest, longest // 3))
    prompts = [trunk, trunk[: longest // 2] + other, other[:0:-1]]

    def alone(prompt: list[int]) -> torch.Tensor:
        inputs = {name: values.to(probe.device) for name, values in probe.tokens.batch([prompt]).items()}
        return logits_of_two_steps(probe, {"use_cache": True, "cache_implementation": None}, inputs)[0]

    with probe.trial():
        reference = probe.compare([partial(alone, prompt) for prompt in prompts])
        try:
            difference = reference.worst(probe.attempt(partial(_together, probe, prompts), reference))
        except BatchFails as failure:
            return f"it fails on a shared cache ({failure})"
        return None if reference.is_rounding(difference) else "its logits differ on a shared cache"


def _together(probe: ModelProbe, prompts: list[list[int]]) -> list[torch.Tensor]:
    """For each prompt, the logits of two steps of hfpad's loop."""
    arguments = {**TWO_GREEDY_STEPS, "use_cache": True, "cache_implementation": None}
    setup = StockSetup.of(probe.model, torch.tensor(prompts[0], device=probe.device), arguments)
    run = CachedModel(unwrap(probe.model), setup, probe.device)
    rows = Ragged.from_lengths(np.concatenate(prompts), [*map(len, prompts)])
    schedule = Schedule(rows, np.full(len(rows), 2), Capacity(len(rows), math.inf, math.inf, len(rows.values)))
    *_, first = map(run, schedule.passes())
    schedule.advance([forced_token(probe)] * len(rows))
    [second] = map(run, schedule.passes())
    return list(torch.stack([first, second], 1)[np.argsort(schedule.running)])
