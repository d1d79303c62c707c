"""The arguments of `model.generate`, and which of them would make a prompt's result depend on its batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
import transformers

from hfpad.errors import HfpadError, cite, count
from hfpad.modeling.facts.batch_parts import Sharing
from hfpad.modeling.facts.model_facts import ModelFacts, unwrap
from hfpad.modeling.generation.outputs import FinishReason

# transformers runs these for one prompt only, or they act on a batch as a whole.
_ONE_AT_A_TIME = (
    *("prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp", "token_healing", "max_time"),
    *("penalty_alpha", "dola_layers"),
)
# Any other argument that is no setting of the generation config was written for one prompt: a streamer, an assistant,
# a negative prompt, a cache, or a callback that may look at row 0 alone.
_FOR_ANY_BATCH = ("generation_config", "logits_processor", "tokenizer", "synced_gpus", "logits_to_keep")
# These have an entry for each prompt, or one for all.
_PER_PROMPT = (
    *("adapter_names", "negative_prompt_ids", "negative_prompt_attention_mask"),
    *("decoder_input_ids", "decoder_attention_mask", "decoder_start_token_id"),
)
# These read the ids or the width of the whole row, with no regard for the mask.
_READ_THE_SOURCE = ("encoder_no_repeat_ngram_size",)
_READ_THE_PROMPT = ("no_repeat_ngram_size", "min_length", "watermarking_config")
# These keep state from step to step, or ask for another way to run the model.
_FOR_STOCK_LOOP = ("watermarking_config", "synced_gpus", "prefill_chunk_size", "compile_config", "logits_to_keep")
BLIND_TO_IDS = (
    *(transformers.TemperatureLogitsWarper, transformers.TopKLogitsWarper, transformers.TopPLogitsWarper),
    *(transformers.MinPLogitsWarper, transformers.TypicalLogitsWarper, transformers.TopHLogitsWarper),
    *(transformers.EpsilonLogitsWarper, transformers.EtaLogitsWarper, transformers.LogitNormalization),
    *(transformers.InfNanRemoveLogitsProcessor, transformers.SuppressTokensLogitsProcessor),
)
"""The logits processors that keep no state, and do the same to each row's scores whatever its ids."""
_STOCK_MAX_LENGTH = 20
_EXTRA_OUTPUTS = (
    "return_dict_in_generate",
    "output_scores",
    "output_logits",
    "output_attentions",
    "output_hidden_states",
)


class GenerationOptions:
    """Looks an option up in a call's arguments, then in its `generation_config`, then in the model's.

    Args:
        tokenizer: For stop strings, unless the arguments have one.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        arguments: Mapping[str, Any],
        tokenizer: transformers.PreTrainedTokenizerBase,
    ) -> None:
        self.arguments = dict(arguments)
        self.tokenizer = arguments.get("tokenizer") or tokenizer
        self.is_decoder = not unwrap(model).config.is_encoder_decoder
        self._configs = (arguments.get("generation_config"), _saved_config(model))

    def __getitem__(self, name: str) -> Any:
        if name in self.arguments:
            return self.arguments[name]
        values = (getattr(config, name, None) for config in self._configs)
        return next((value for value in values if value is not None), None)

    @property
    def samples(self) -> int:
        """How many sequences each prompt gives."""
        return self["num_return_sequences"] or 1

    @property
    def new_tokens(self) -> int:
        """The most that a sequence may get. An encoder-decoder's `max_length` counts its start token."""
        return self["max_new_tokens"] or (self["max_length"] or _STOCK_MAX_LENGTH) - 1

    @property
    def eos_ids(self) -> torch.Tensor:
        return torch.as_tensor([] if self["eos_token_id"] is None else self["eos_token_id"])

    @cached_property
    def stop_strings(self) -> transformers.StopStringCriteria | None:
        if not (strings := self["stop_strings"]):
            return None
        try:
            return transformers.StopStringCriteria(self.tokenizer, strings)
        except (ValueError, TypeError, AttributeError) as error:
            problem = "must be a string or a list of strings that this tokenizer can spell"
            raise HfpadError(f"stop_strings {problem}, not {cite(strings)}.") from error

    def finish_reason(self, length: int, *, is_stop: bool) -> FinishReason | None:
        """Why a sequence ends with so many new tokens, if it does. An EOS that the limit forces is the limit's."""
        if length >= self.new_tokens and (not is_stop or self["forced_eos_token_id"] is not None):
            return "length"
        return "stop" if is_stop else None

    def refuse_extra_outputs(self) -> None:
        for name in _EXTRA_OUTPUTS:
            if self.arguments.get(name, getattr(self._configs[0], name, None)):
                raise HfpadError(
                    f"hfpad.generate returns only the text of each continuation, so {name}=True would have no effect. "
                    "For ids and log-probabilities, pass details=True. For more, call model.generate(**tok(prompts)) "
                    "under Policy.for_generation()."
                )

    def check_entries(self, prompts: int) -> None:
        for name, entries in self._per_prompt.items():
            if len(entries) not in (1, prompts):
                problem = f"{name} has {len(entries):,} entries for {count(prompts, 'prompt')}"
                raise HfpadError(f"{problem}. Give one for each prompt, or one for all.")

    def for_prompts(self, numbers: Sequence[int], samples: int) -> dict[str, Any]:
        """The arguments that depend on the prompt, for a batch of the prompts with these numbers."""
        found: dict[str, Any] = {}
        for name, entries in self._per_prompt.items():
            rows = list(numbers) if len(entries) > 1 else [0] * len(numbers)
            found[name] = entries[rows] if torch.is_tensor(entries) else [entries[row] for row in rows]
        if "adapter_names" in found and not self.is_changed("num_beams"):  # PEFT repeats them only for beams.
            found["adapter_names"] = [name for name in found["adapter_names"] for _ in range(samples)]
        if allowed := self["prefix_allowed_tokens_fn"]:
            found["prefix_allowed_tokens_fn"] = lambda row, ids: allowed(numbers[row], ids)
        return found

    @property
    def _per_prompt(self) -> dict[str, Any]:
        given = {name: self.arguments.get(name) for name in _PER_PROMPT}
        return {name: each for name, each in given.items() if _has_entries(each)}

    def is_changed(self, name: str) -> bool:
        """Whether a factor such as `repetition_penalty` does anything."""
        return self[name] not in (None, 1)

    def for_one_prompt(self) -> str | None:
        """An option under which prompts must run one at a time, if one is set."""
        given = {name for name, value in self.arguments.items() if value is not None}
        foreign = sorted(given - {*_FOR_ANY_BATCH, *vars(self._configs[1])})
        guidance = ["guidance_scale"] if self.is_changed("guidance_scale") else []
        return next(iter([*foreign, *filter(self.__getitem__, _ONE_AT_A_TIME), *guidance]), None)

    def needing_stock_loop(self) -> str | None:
        """An option that only the loop of `model.generate` can honour, if one is set.

        A logits processor of the user's is one: it may count steps, or keep something for each row of its batch.
        """
        if self["cache_implementation"] not in (None, "dynamic", "hybrid"):  # The last is an old name for the default.
            return "cache_implementation"
        if any(type(processor) not in BLIND_TO_IDS for processor in self["logits_processor"] or ()):
            return "logits_processor"
        return self.for_one_prompt() or next(filter(self.__getitem__, _FOR_STOCK_LOOP), None)

    def steps_are_plain(self) -> bool:
        """Whether each step is one uncompiled pass that gives each row one token, with no rows swapped."""
        others = ("assistant_model", "custom_generate", "cache_implementation", *set(_ONE_AT_A_TIME) - {"max_time"})
        return not (any(map(self.__getitem__, others)) or any(map(self.is_changed, ("num_beams", "guidance_scale"))))

    def sharing(self, shortest: int) -> Sharing:
        """Which prompts may share a batch whose shortest has this length."""
        if self.for_one_prompt():
            return "none"
        sees_padding = any(self[name] for name in _READ_THE_SOURCE) or self.is_changed("encoder_repetition_penalty")
        if self.is_decoder:
            counts_columns = self["max_length"] and not self["max_new_tokens"]
            sees_padding |= bool(counts_columns or any(self[name] for name in _READ_THE_PROMPT))
            processors = filter(is_stock, self["logits_processor"] or ())  # Any other is shown no padding.
            sees_padding |= any(type(processor) not in BLIND_TO_IDS for processor in processors)
            sees_padding |= shortest < self.tokens_looked_back()
        return "equal_lengths" if sees_padding else "any"

    def tokens_looked_back(self) -> int:
        """How many earlier tokens the options match against. Padding would make a shorter prompt look long enough."""
        bias = self["sequence_bias"] or ()
        biased = bias if isinstance(bias, Mapping) else [sequence for sequence, _ in bias]
        forced = 0 if self["forced_bos_token_id"] is None else 2  # It follows a prompt of one token.
        return max(forced, *map(len, [(), *biased, *(self["bad_words_ids"] or ())]))


def is_stock(processor: object) -> bool:
    """Whether a logits processor is one of transformers' own."""
    return type(processor).__module__ == transformers.LogitsProcessor.__module__


def _has_entries(value: object) -> bool:
    return value.ndim > 0 if isinstance(value, torch.Tensor) else isinstance(value, list | tuple)


def _saved_config(model: torch.nn.Module) -> transformers.GenerationConfig:
    """One that is set on a decoder's PEFT wrapper reaches the model inside only when `generate` runs."""
    inner, own = unwrap(model), vars(model).get("generation_config")
    if own is None or model is inner or inner.config.is_encoder_decoder or ModelFacts.of(model).virtual_tokens:
        return inner.generation_config
    return own
