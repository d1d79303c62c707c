"""Generating for many prompts at once, as if for each alone."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from hfpad.chat.stopping import with_stop_ids
from hfpad.encoding.texts import as_list
from hfpad.errors import HfpadError, check_int
from hfpad.inference.runner import Runner, setup_for
from hfpad.modeling.facts import unwrap
from hfpad.policies import Policy
from hfpad.tasks.prompts import prompt_rows

DEFAULT_NEW_TOKENS = 128


def generate(
    model: Any,
    tok: Any,
    prompts: Any,
    *,
    batch_size: int | None = None,
    max_tokens: int | None = None,
    progress: bool = True,
    tools: Any = None,
    template_kwargs: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> Any:
    """For each prompt, its continuation alone; a list of them if `num_return_sequences` is over 1.

    For a decoder, prompts are padded and cut on the left, with room kept for `max_new_tokens`. A prompt may be a
    conversation: its oldest turns go first, and the system turn and the assistant's header stay.

    Args:
        max_tokens: The most that a batch may hold, new tokens included.
        tools, template_kwargs: For the chat template of every conversation.
        **kwargs: For `model.generate`.
    """
    inner = unwrap(model)
    if not inner.can_generate():
        raise HfpadError(
            f"{type(inner).__name__} cannot generate. Load it with AutoModelForCausalLM or ...ForSeq2SeqLM."
        )
    is_decoder = not inner.config.is_encoder_decoder
    configs = (kwargs.get("generation_config"), inner.generation_config)

    def setting(name: str) -> Any:
        values = (kwargs.get(name), *(getattr(config, name, None) for config in configs))
        return next((value for value in values if value is not None), None)

    if is_decoder and (total := {"max_length", "min_length"} & kwargs.keys()):
        name = min(total)
        raise HfpadError(f"{name} counts the padding, so it would depend on the batch. Use {name[:3]}_new_tokens.")
    own_length = None if is_decoder else setting("max_length")
    new_tokens = setting("max_new_tokens")
    if new_tokens is None and own_length is None:
        new_tokens = kwargs["max_new_tokens"] = DEFAULT_NEW_TOKENS
    new_tokens = check_int("max_new_tokens", own_length if new_tokens is None else new_tokens)
    setup = setup_for(model, tok, partial(_for_decoder, new_tokens=new_tokens) if is_decoder else _for_encoder)
    runner = Runner(model, setup, batch_size, max_tokens, progress)

    # These settings look at the ids of the whole row, with no regard for the mask.
    watching = ("encoder_no_repeat_ngram_size", *(("no_repeat_ngram_size", "min_length") if is_decoder else ()))
    sees_padding = any(map(setting, watching)) or setting("encoder_repetition_penalty") not in (None, 1)
    penalises_padding = is_decoder and setting("repetition_penalty") not in (None, 1)
    copies = setting("num_return_sequences") or 1
    options = {"pad_token_id": setup.pad_id, **kwargs, "return_dict_in_generate": False}

    def work(block: list[Any]) -> list[Any]:
        rows = prompt_rows(block, runner.encoder, is_decoder=is_decoder, tools=tools, template_kwargs=template_kwargs)
        results: list[Any] = [None] * len(block)
        for chosen, cells, inputs in runner.batches(rows, new_tokens=new_tokens, unpadded=sees_padding):
            if penalises_padding:  # Pad with a token that is in the prompt anyway.
                ids = inputs["input_ids"]
                inputs["input_ids"] = ids.where(inputs["attention_mask"].bool(), ids[:, -1:])
            output = model.generate(**inputs, **options)[:, cells.shape[1] if is_decoder else 1 :]
            for row, sequences in zip(chosen, output.reshape(len(chosen), copies, -1).tolist(), strict=True):
                prompt = rows.input_ids[row].tolist() if is_decoder else []
                texts = [_continuation(setup.vocabulary.tokenizer, prompt, sequence) for sequence in sequences]
                results[row] = texts if copies > 1 else texts[0]
        return results

    remedy = f"Prompts may have {setup.max_length} tokens. Shorten them, raise max_length, or lower max_new_tokens."
    listed = as_list(prompts, "prompts")
    is_one_chat = bool(listed) and isinstance(listed[0], Mapping)
    if listed and isinstance(listed[0], Mapping | list | tuple) and "eos_token_id" not in kwargs:
        options["eos_token_id"] = with_stop_ids(setting("eos_token_id"), setup.vocabulary.tokenizer)
    results = list(runner.map(work, [listed] if is_one_chat else listed, lambda prompt: len(str(prompt)), remedy))
    return results[0] if is_one_chat or isinstance(prompts, str) else results


def _for_encoder(policy: Policy, model_limit: int | None) -> Policy:
    return replace(policy, padding=replace(policy.padding, side="right"), windows=None)


def _for_decoder(policy: Policy, model_limit: int | None, new_tokens: int) -> Policy:
    limit = policy.max_length
    # A policy that goes past the limit of a model without a position table is taken at its word.
    if model_limit is not None and (limit or 0) <= model_limit:
        if new_tokens >= model_limit:
            raise HfpadError(
                f"max_new_tokens={new_tokens} leaves no room in the model's {model_limit} positions. Lower it."
            )
        limit = min(limit or model_limit, model_limit - new_tokens)
    padding = replace(policy.padding, side="left")
    if padding.buckets and limit:
        padding = replace(padding, buckets=[min(width, limit) for width in padding.buckets], multiple_of=None)
    truncation = policy.truncation if policy.truncation.side == "middle" else replace(policy.truncation, side="left")
    return replace(policy, max_length=limit, padding=padding, truncation=truncation, windows=None)


def _continuation(tok: Any, prompt: list[int], new: list[int]) -> str:
    """Decode new tokens in their context: on their own, SentencePiece would drop the space that they start with."""
    before, whole = (tok.decode(ids, skip_special_tokens=True) for ids in (prompt[-8:], prompt[-8:] + new))
    return whole[len(before) :] if whole.startswith(before) else tok.decode(new, skip_special_tokens=True)
