"""Telling a model which tokens end a reply."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from hfpad.chat.chat_template import ChatTemplate
from hfpad.errors import HfpadError
from hfpad.modeling.facts.model_facts import find_model


def stop_ids(tokenizer: Any, options: Mapping[str, Any] | None = None) -> list[int]:
    """The tokens that end a reply under a stock tokenizer's chat template. Empty if it has no template that works."""
    try:
        stops = ChatTemplate(tokenizer, tokenizer.all_special_tokens, options).delimiters.stops
    except HfpadError:
        return []
    return [tokenizer.convert_tokens_to_ids(stop) for stop in stops]


def with_stop_ids(eos_token_id: Any, stops: Sequence[int]) -> Any:
    """A generation config's `eos_token_id`, which may be None, an id or a list, with more ids."""
    known = [eos_token_id] if isinstance(eos_token_id, int) else list(eos_token_id or ())
    new = [number for number in stops if number not in known]
    return [*known, *new] if new else eos_token_id


def add_stop_tokens(model: torch.nn.Module, tokenizer: Any) -> None:
    """Make `generate` stop where a reply ends, also once the model has been saved and loaded."""
    if (generation := getattr(find_model(model), "generation_config", None)) is not None:
        generation.eos_token_id = with_stop_ids(generation.eos_token_id, stop_ids(tokenizer))
