"""Putting off the reading of a model's structure, which imports its code and takes seconds, until batches need it."""

from __future__ import annotations

import importlib.util
import math
import re
from functools import cached_property
from pathlib import Path
from typing import Any

import transformers

from hfpad.modeling.facts.model_facts import ModelFacts
from hfpad.policies import Policy


class StoredConfig:
    """The config of the model that a tokenizer is for. A pickled copy is unread, so that use changes no cache key."""

    def __init__(self, config: transformers.PreTrainedConfig) -> None:
        self._config = config

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredConfig, (self._config,)

    @cached_property
    def facts(self) -> ModelFacts:
        return ModelFacts.of(self._config)

    def facts_for_rows(self, tokenizer: Any, policy: Policy | None) -> ModelFacts:
        """Facts under which texts become the same rows as under `facts`: from the config alone, where that settles it.

        Rows depend on the model only through its limit, and on whether it takes token types. A padding side that was
        chosen, or is the left, is checked against the model at once.
        """
        config, asked = self._config.get_text_config(), policy or Policy()
        positions = getattr(config, "max_position_embeddings", None)
        # RoBERTa's family numbers positions from above its pad id, and so has room for fewer tokens.
        pad_id = None if getattr(config, "rope_parameters", None) else getattr(config, "pad_token_id", None)
        limit = max(tokenizer.model_max_length or math.inf, asked.max_length or 0)
        has_room = positions is None or limit <= positions - (pad_id + 1 if pad_id else 0)
        is_plain = asked.padding.side is None and tokenizer.padding_side == "right"
        if not (has_room and is_plain):
            return self.facts
        if "token_type_ids" not in tokenizer.model_input_names or getattr(config, "type_vocab_size", 0) > 0:
            return ModelFacts(max_length=positions)
        return self.facts if self._may_take_types else ModelFacts(max_length=positions, inputs=["input_ids"])

    @cached_property
    def _may_take_types(self) -> bool:
        """False if no `forward` in the model's source has `token_type_ids`, as DistilBERT's have not."""
        module = type(self._config).__module__
        is_stock = module.startswith("transformers.models.")
        source = importlib.util.find_spec(module.replace(".configuration_", ".modeling_")) if is_stock else None
        if source is None or source.origin is None:
            return True
        return bool(re.search(r"token_type_ids[:=,]", Path(source.origin).read_text("utf-8")))
