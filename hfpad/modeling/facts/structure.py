"""What a model's class, config and adapters say of its inputs and its head. Nothing is run."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING, Any, Literal

from hfpad import _compat

if TYPE_CHECKING:
    from torch.nn import Module
    from transformers import PreTrainedConfig, PreTrainedModel

READS_LAST_TOKEN = "_hfpad_reads_last_token"
SPEECH_INPUTS = ("input_values", "input_features")
PADDED_FRAMES = "This model's answers change when its frames are padded."

_POOLING_HEADS = ("ForSequenceClassification", "ForMultipleChoice", "ForNextSentencePrediction")
_LABELS_BY_HEAD = {
    "ForSequenceClassification": "classification",
    "ForTokenClassification": "token_classification",
    "ForMaskedLM": "token_classification",
}


def forward_parameters(module: Module) -> set[str]:
    parameters = inspect.signature(module.forward).parameters.values()
    return {p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def normalizes_over_time(model: Module) -> bool:
    """Whether it is, or holds, a speech model with a group norm, which takes its statistics over all frames."""
    import torch

    speech = (part for part in model.modules() if getattr(part, "main_input_name", None) in SPEECH_INPUTS)
    return any(isinstance(layer, torch.nn.GroupNorm) for part in speech for layer in part.modules())


def has_head(model: Module | None, suffixes: str | tuple[str, ...]) -> bool:
    """Whether a model's class, or one that it inherits from, is named like `ForMultipleChoice`."""
    return any(kind.__name__.endswith(suffixes) for kind in type(model).__mro__)


def labels_of(model: PreTrainedModel) -> str | None:
    generative = ("seq2seq" if model.config.is_encoder_decoder else "causal_lm") if model.can_generate() else None
    return next((task for head, task in _LABELS_BY_HEAD.items() if has_head(model, head)), generative)


def is_decoder(config: PreTrainedConfig) -> bool:
    from transformers.models.auto import modeling_auto

    return (
        config.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        and config.model_type not in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
        and not config.is_encoder_decoder
    )


def pools(model: PreTrainedModel) -> bool:
    """Whether a model's head gives one answer for a whole row."""
    return has_head(model, (*_POOLING_HEADS, "ForQuestionAnswering"))


def pooled_column(model: PreTrainedModel) -> Literal["first", "last"] | None:
    config = model.config
    if not has_head(model, _POOLING_HEADS) or config.is_encoder_decoder:
        return None
    if getattr(config, "summary_type", None) == "last":
        return "last"
    is_masked_mean = getattr(config, "classifier_pooling", None) in ("mean", "late")
    return None if is_masked_mean or skips_pad_id(model) else "first"


def skips_pad_id(model: PreTrainedModel) -> bool:
    """A decoder's classifier, whose output layer transformers calls `score`."""
    return has_head(model, _POOLING_HEADS) and (is_decoder(model.config) or hasattr(model, "score"))


def reads_last_token(model: PreTrainedModel) -> bool:
    """Whether `last_token.py` has made such a head go by the mask."""
    return READS_LAST_TOKEN in vars(model)


def counted_id(model: PreTrainedModel) -> int | None:
    """BART's classifier reads the last EOS. Longformer's QA head finds the question by the separators."""
    config, number = model.config, None
    if config.is_encoder_decoder:
        if has_head(model, "ForSequenceClassification") and hasattr(model, "classification_head"):
            number = getattr(config, "eos_token_id", None)
    elif "global_attention_mask" in forward_parameters(model):
        finds_question = has_head(model, ("ForQuestionAnswering", "ForMultipleChoice"))
        number = getattr(config, "sep_token_id", None) if finds_question else None
    return number if isinstance(number, int) else None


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


def has_activated_lora(model: Module) -> bool:
    """Whether it has a LoRA that acts only from some tokens on, which PEFT looks for in each row of ids."""
    configs = (config for module in model.modules() for config in vars(module).get("peft_config", {}).values())
    return any(getattr(config, "alora_invocation_tokens", None) for config in configs)


def _prompt_config(model: Module) -> Any | None:
    holder = next((module for module in model.modules() if "prompt_encoder" in _compat.submodules(module)), None)
    config = getattr(holder, "active_peft_config", None)
    return config if getattr(config, "is_prompt_learning", False) else None
