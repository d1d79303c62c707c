"""Fitting a setup and a real model to each other.

The code that runs a model is imported only once there is one: it takes seconds to load, and tokenizing needs none.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TypeAlias

import torch
import transformers

from hfpad.encoding.setup import Setup
from hfpad.encoding.vocabulary import Vocabulary
from hfpad.errors import HfpadError
from hfpad.modeling.facts.model_facts import ModelFacts, unwrap
from hfpad.modeling.facts.structure import reads_last_token
from hfpad.modeling.probes.rows import TEXT, ProbeTokens
from hfpad.policies import Policy

Model: TypeAlias = "torch.nn.Module | transformers.PreTrainedConfig | ModelFacts"
"""A model, or what is known of one without its weights."""


def configured(setup: Setup, model: torch.nn.Module, *, probe: bool = True) -> Setup:
    """A setup that knows this model, which gets the setup's pad token. A model that is refused stays as it was."""
    from hfpad.modeling.last_token import read_last_token
    from hfpad.modeling.pad_token import set_pad_token
    from hfpad.modeling.probes.padded_rows import probed_facts, with_findings

    if isinstance(model, transformers.PreTrainedConfig):
        raise HfpadError("configure takes a model. To describe one by its config, pass model=config instead.")
    if probe:
        facts = probed_facts(model, probe_tokens(setup.vocabulary))
    else:
        facts = with_findings(ModelFacts.of(model), setup.facts)
    setup = setup.with_facts(as_run(facts, model))
    set_pad_token(model, setup.pad_id, is_added=setup.policy.pad_token.fallback == "add")
    read_last_token(model, setup.vocabulary.tokenizer)
    return setup.with_facts(replace(setup.facts, skips_pad_id=False)) if reads_last_token(unwrap(model)) else setup


def described(vocabulary: Vocabulary, policy: Policy, model: Model) -> Setup:
    """A new setup for stored facts; for a config, which is read; or for a model, which is tried but not changed."""
    if isinstance(model, ModelFacts):
        facts = model
    elif isinstance(model, transformers.PreTrainedConfig):
        facts = ModelFacts.of(model)
    else:
        from hfpad.modeling.probes.padded_rows import probed_facts

        facts = as_run(probed_facts(model, probe_tokens(vocabulary)), model)
    return Setup.resolve(vocabulary, policy, facts).announced()


def as_run(facts: ModelFacts, model: torch.nn.Module) -> ModelFacts:
    """Padding that a model skips, after `padding_free`, crosses no threshold."""
    from hfpad.modeling.padding_free.flattening import flat_forward_of

    forward = flat_forward_of(model)
    return replace(facts, threshold=None) if forward and not (forward.keeps_padding or facts.virtual_tokens) else facts


def probe_tokens(vocabulary: Vocabulary) -> ProbeTokens:
    templates = []
    for texts in (1, 2):
        try:
            slots = vocabulary.template(texts).slots
        except HfpadError:  # It takes no pairs.
            continue
        templates.append(tuple(slot.token_id if slot.text is None else TEXT for slot in slots))
    return ProbeTokens(tuple(templates), vocabulary.tokenizer.pad_token_id, vocabulary.tokenizer.vocab_size)
