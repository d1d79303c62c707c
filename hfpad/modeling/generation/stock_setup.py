"""What `model.generate` prepares before its first pass. hfpad's own loop runs on that."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from hfpad.modeling.facts.model_facts import unwrap

_MODEL_INPUTS = {"attention_mask", "position_ids", "use_cache", "logits_to_keep"}


@dataclass(frozen=True, eq=False)
class StockSetup:
    """For one prompt: the resolved generation config, and all that transformers builds from it.

    Attributes:
        model_inputs: What each pass would get beside the ids, with an empty cache.
    """

    prompt_length: int
    config: transformers.GenerationConfig
    processors: transformers.LogitsProcessorList
    criteria: transformers.StoppingCriteriaList
    model_inputs: Mapping[str, Any]

    @classmethod
    def of(cls, model: Any, prompt: torch.Tensor, arguments: Mapping[str, Any]) -> StockSetup:
        """Call `generate` with a decoding method that only hands back its arguments. The model does not run."""

        def capture(
            model: Any,
            input_ids: Any,
            logits_processor: Any,
            stopping_criteria: Any,
            generation_config: Any,
            **inputs: Any,
        ) -> StockSetup:
            return cls(len(prompt), generation_config, logits_processor, stopping_criteria, inputs)

        # Stop strings need a tokenizer, which such a method is not given. `max_new_tokens` overrules `max_length`.
        arguments = {**arguments, "stop_strings": None, "max_length": None, "custom_generate": capture}
        return model.generate(input_ids=prompt[None], attention_mask=torch.ones_like(prompt)[None], **arguments)

    @property
    def cache_name(self) -> str | None:
        """The model's keyword for its cache."""
        return next((name for name, value in self.model_inputs.items() if isinstance(value, transformers.Cache)), None)

    def obstacle(self, model: torch.nn.Module, longest: int) -> str | None:
        """What hfpad's loop lacks to do as `generate` would for sequences of up to `longest` tokens, if anything."""
        if (mode := self.config.get_generation_mode()) not in ("greedy_search", "sample"):
            return f"it runs {mode.value.replace('_', ' ')}"
        cache: Any = self.model_inputs.get(self.cache_name or "")
        if type(cache) is not transformers.DynamicCache or not self.model_inputs["use_cache"]:
            return "it has no cache of keys and values"
        kinds = {type(layer) for layer in cache.layers if not holds_nothing(layer)}
        if not kinds or kinds - {DynamicLayer, DynamicSlidingWindowLayer}:
            return "its cache holds more than keys and values"
        window = min(getattr(layer, "sliding_window", None) or longest for layer in cache.layers)
        if longest > window and not _masks_windows(model):  # Stock prefill sees all, and only its steps slide.
            return f"past {window} tokens, its cache has a window that its masks lack"
        given = {name for name, value in self.model_inputs.items() if not _is_empty(value)}
        if others := given - {*_MODEL_INPUTS, self.cache_name}:
            return f"it takes {min(others)}"
        return None


def has_own_generate(model: torch.nn.Module) -> bool:
    """Whether it or its wrapper has another `generate` than transformers'. PEFT's only passes the call on."""
    functions = {getattr(getattr(each, "generate", None), "__func__", None) for each in (model, unwrap(model))}
    others = functions - {transformers.GenerationMixin.generate}
    return any(getattr(inspect.getmodule(function), "__package__", None) != "peft" for function in others)


def holds_nothing(layer: object) -> bool:
    """Whether a layer of an empty cache is only a placeholder, as for attention that reads another layer's keys."""
    return getattr(layer, "is_initialized", False)


def _masks_windows(model: torch.nn.Module) -> bool:
    """Whether its code makes masks for a window. Llama's does not, though a stray `sliding_window` cuts its cache."""
    files = {inspect.getmodule(kind) for each in {*map(type, model.modules())} for kind in each.__mro__}
    makers = ("create_sliding_window_causal_mask", "create_chunked_causal_mask")
    return any(hasattr(file, maker) for file in files for maker in makers)


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, Mapping) and not value)  # such as the features of no images
