"""Telling a model which tokens end a reply."""

from __future__ import annotations

from typing import Any

from hfpad.chat.chat_template import ChatTemplate
from hfpad.errors import HfpadError
from hfpad.modeling.facts import unwrap


def with_stop_ids(eos_token_id: Any, tokenizer: Any) -> Any:
    """A generation config's `eos_token_id` with the tokens that end a reply, if there is a chat template that works."""
    try:
        stops = ChatTemplate(tokenizer, tokenizer.all_special_tokens).stop_ids
    except HfpadError:
        return eos_token_id
    known = [eos_token_id] if isinstance(eos_token_id, int) else list(eos_token_id or ())
    new = [number for number in stops if number not in known]
    return [*known, *new] if new else eos_token_id


def add_stop_tokens(model: Any, tokenizer: Any) -> None:
    """Make `generate` stop where a reply ends, also once the model has been saved and loaded."""
    if (generation := getattr(unwrap(model), "generation_config", None)) is not None:
        generation.eos_token_id = with_stop_ids(generation.eos_token_id, tokenizer)
