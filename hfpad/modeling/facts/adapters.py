"""PEFT's prompts: learned virtual tokens that the wrapper puts before every row."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch.nn import Module


def virtual_tokens(model: Module) -> int:
    """How many positions a learned prompt takes up."""
    config = _prompt_config(model)
    return 0 if config is None else config.num_virtual_tokens


def virtual_columns(model: Module) -> int:
    """How many columns a learned prompt adds to the input and the output. Prefix tuning's are in the cache instead."""
    config = _prompt_config(model)
    return 0 if config is None or config.peft_type in ("PREFIX_TUNING", "CARTRIDGE") else config.num_virtual_tokens


def _prompt_config(model: Module) -> Any | None:
    holder = next((module for module in model.modules() if "prompt_encoder" in module._modules), None)
    config = getattr(holder, "active_peft_config", None)
    return config if getattr(config, "is_prompt_learning", False) else None
