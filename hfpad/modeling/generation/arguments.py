"""The arguments of `model.generate`, and which of them would make a prompt's result depend on its batch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import transformers

from hfpad.errors import HfpadError
from hfpad.modeling.facts.batch_parts import Sharing

# transformers runs these for one prompt only, or they act on a batch as a whole.
_ONE_AT_A_TIME = (
    *("prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp", "token_healing", "max_time"),
    *("penalty_alpha", "dola_layers"),
)
# Any other argument that is no setting of the generation config was written for one prompt: a streamer, an assistant,
# a negative prompt, a cache, or a callback that may look at row 0 alone.
_FOR_ANY_BATCH = ("generation_config", "logits_processor", "tokenizer", "synced_gpus", "logits_to_keep")
# These read the ids or the width of the whole row, with no regard for the mask.
_READ_THE_SOURCE = ("encoder_no_repeat_ngram_size",)
_READ_THE_PROMPT = ("no_repeat_ngram_size", "min_length", "watermarking_config")
_EXTRA_OUTPUTS = (
    "return_dict_in_generate",
    "output_scores",
    "output_logits",
    "output_attentions",
    "output_hidden_states",
)


class GenerationOptions:
    """Looks an option up in a call's arguments, then in its `generation_config`, then in the model's."""

    def __init__(self, model: transformers.PreTrainedModel, arguments: Mapping[str, Any]) -> None:
        self.arguments = dict(arguments)
        self.is_decoder = not model.config.is_encoder_decoder
        self._configs = (arguments.get("generation_config"), model.generation_config)

    def __getitem__(self, name: str) -> Any:
        if name in self.arguments:
            return self.arguments[name]
        values = (getattr(config, name, None) for config in self._configs)
        return next((value for value in values if value is not None), None)

    def refuse_extra_outputs(self) -> None:
        for name in _EXTRA_OUTPUTS:
            if self.arguments.get(name, getattr(self._configs[0], name, None)):
                raise HfpadError(
                    f"hfpad.generate returns only the text of each continuation, so {name}=True would have no effect. "
                    "For more, call model.generate(**tok(prompts)) under Policy.for_generation()."
                )

    def is_changed(self, name: str) -> bool:
        """Whether a factor such as `repetition_penalty` does anything."""
        return self[name] not in (None, 1)

    def sharing(self, shortest: int) -> Sharing:
        """Which prompts may share a batch whose shortest has this length."""
        given = {name for name, value in self.arguments.items() if value is not None}
        foreign = given - {*_FOR_ANY_BATCH, *vars(self._configs[1])}
        if foreign or any(self[name] for name in _ONE_AT_A_TIME) or self.is_changed("guidance_scale"):
            return "none"
        sees_padding = any(self[name] for name in _READ_THE_SOURCE) or self.is_changed("encoder_repetition_penalty")
        if self.is_decoder:
            counts_columns = self["max_length"] and not self["max_new_tokens"]
            sees_padding |= bool(counts_columns or any(self[name] for name in _READ_THE_PROMPT))
            sees_padding |= shortest < self._tokens_looked_back()
        return "equal_lengths" if sees_padding else "any"

    def _tokens_looked_back(self) -> int:
        """How many earlier tokens the options match against. Padding would make a shorter prompt look long enough."""
        bias = self["sequence_bias"] or ()
        biased = bias if isinstance(bias, Mapping) else [sequence for sequence, _ in bias]
        forced = 0 if self["forced_bos_token_id"] is None else 2  # It follows a prompt of one token.
        return max(forced, *map(len, [(), *biased, *(self["bad_words_ids"] or ())]))
