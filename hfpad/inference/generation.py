"""Generating for many prompts at once, as if for each alone."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from transformers import PreTrainedModel

from hfpad.chat.stopping import stop_ids, with_stop_ids
from hfpad.encoding.configuring import probe_tokens
from hfpad.encoding.holder import setup_of
from hfpad.encoding.setup import Setup, model_limit
from hfpad.encoding.texts import as_list
from hfpad.errors import HfpadError, check_int
from hfpad.inference.runner import Runner
from hfpad.modeling.facts.model_facts import ModelFacts, unwrap
from hfpad.modeling.generation.arguments import GenerationOptions
from hfpad.modeling.generation.continuations import Continuations
from hfpad.policies import Policy
from hfpad.tasks.generation_prompts import prompt_rows, template_arguments
from hfpad.tokenizer import as_hfpad_tokenizer

DEFAULT_NEW_TOKENS = 128
_CONTEXT_TOKENS = 16
_FROM_THE_PROMPT = {"inputs", "input_ids", "inputs_embeds", "attention_mask", "position_ids", "token_type_ids"}


def generate(
    model: torch.nn.Module,
    tok: Any,
    prompts: Any,
    *,
    batch_size: int | None = None,
    max_tokens: int | None = None,
    progress: bool = True,
    tools: Any = None,
    template_kwargs: Mapping[str, Any] | None = None,
    skip_special_tokens: bool = True,
    **kwargs: Any,
) -> Any:
    """For each prompt, its continuation alone; a list of them if `num_return_sequences` is over 1.

    For a decoder, prompts are padded and cut on the left, with room kept for `max_new_tokens`. A prompt may be a
    conversation: its oldest turns go first, and the system turn and the assistant's header stay.

    Args:
        max_tokens: The most that a batch may hold, new tokens included.
        tools, template_kwargs: For the chat template of every conversation.
        skip_special_tokens: Leave special tokens, and the token that ends a reply, out of the text. Some templates mark
            reasoning and tool calls with them.
        **kwargs: For `model.generate`. Under one that would see the padding or the other prompts, a prompt shares a
            batch only with those of its own length, or with none.
    """
    inner = unwrap(model)
    if not inner.can_generate():
        raise HfpadError(
            f"{type(inner).__name__} cannot generate. Load it with AutoModelForCausalLM or ...ForSeq2SeqLM."
        )
    options = _options(inner, kwargs)
    new_tokens = check_int("max_new_tokens", options["max_new_tokens"] or options["max_length"])
    own, facts = setup_of(as_hfpad_tokenizer(tok), "Inference"), ModelFacts.of(model)
    listed, tokenizer, is_decoder = as_list(prompts, "prompts"), own.vocabulary.tokenizer, options.is_decoder
    is_one_chat = bool(listed) and isinstance(listed[0], Mapping)
    is_chat = bool(listed) and isinstance(listed[0], Mapping | list | tuple)
    listed = [listed] if is_one_chat else listed
    tools, template_kwargs = template_arguments(tools, template_kwargs, len(listed), is_chat=is_chat)
    stops = stop_ids(tokenizer, template_kwargs) if is_chat else []
    if stops and "eos_token_id" not in kwargs:
        options.arguments["eos_token_id"] = with_stop_ids(options["eos_token_id"], stops)
    if is_decoder:
        policy = _for_decoder(own.asked, model_limit(own.vocabulary, facts), new_tokens)
    else:
        policy = replace(own.asked, padding=replace(own.asked.padding, side="right"), windows=None)
    setup = Setup.resolve(own.vocabulary, policy, facts, is_watched=False)
    runner = Runner(model, setup, batch_size, max_tokens, progress)
    continuations = Continuations(model, tokenizer, probe_tokens(own.vocabulary), options)

    def work(block: list[Any]) -> list[Any]:
        block, own = map(list, zip(*block, strict=True))
        rows = prompt_rows(block, runner.encoder, is_decoder=is_decoder, tools=own, template_kwargs=template_kwargs)
        results: list[Any] = [None] * len(block)
        for chosen, inputs in runner.padded_batches(rows, new_tokens=new_tokens):
            for row, sequences in zip(chosen, continuations(inputs), strict=True):
                prompt = rows.input_ids[row].tolist() if is_decoder else []
                texts = [
                    _decoded(tokenizer, prompt, sequence, stops, bool(skip_special_tokens)) for sequence in sequences
                ]
                results[row] = texts if len(texts) > 1 else texts[0]
        return results

    remedy = f"Prompts may have {setup.max_length} tokens. Shorten them, raise max_length, or lower max_new_tokens."
    results = list(runner.map(work, [*zip(listed, tools, strict=True)], lambda each: len(str(each[0])), remedy))
    return results[0] if is_one_chat or isinstance(prompts, str) else results


def _options(model: PreTrainedModel, kwargs: dict[str, Any]) -> GenerationOptions:
    """The call's options, checked, and with a limit on the new tokens."""
    options = GenerationOptions(model, kwargs)
    options.refuse_extra_outputs()
    if inputs := kwargs.keys() & _FROM_THE_PROMPT:
        raise HfpadError(f"hfpad.generate makes {min(inputs)} from the prompts. To give your own, call model.generate.")
    if options.is_decoder and (total := {"max_length", "min_length"} & kwargs.keys()):
        name = min(total)
        raise HfpadError(f"{name} counts the padding, so it would depend on the batch. Use {name[:3]}_new_tokens.")
    if options["max_new_tokens"] is not None:
        check_int("max_new_tokens", options["max_new_tokens"])
    elif options.is_decoder or options["max_length"] is None:
        return GenerationOptions(model, {**kwargs, "max_new_tokens": DEFAULT_NEW_TOKENS})
    return options


def _for_decoder(policy: Policy, positions: int | None, new_tokens: int) -> Policy:
    limit = policy.max_length
    # A policy that goes past the limit of a model without a position table is taken at its word.
    if positions is not None and (limit or 0) <= positions:
        if new_tokens >= positions:
            raise HfpadError(
                f"max_new_tokens={new_tokens} leaves no room in the model's {positions} positions. Lower it."
            )
        limit = min(limit or positions, positions - new_tokens)
    padding = replace(policy.padding, side="left")
    if padding.buckets and limit:
        padding = replace(padding, buckets=[min(width, limit) for width in padding.buckets], multiple_of=None)
    truncation = policy.truncation if policy.truncation.side == "middle" else replace(policy.truncation, side="left")
    return replace(policy, max_length=limit, padding=padding, truncation=truncation, windows=None)


def _decoded(tok: Any, prompt: list[int], new: list[int], stops: list[int], skip: bool) -> str:
    """Decode new tokens in their context: on their own, SentencePiece would drop the space that they start with."""
    if skip and new and new[-1] in stops:  # It need not be a special token.
        new = new[:-1]
    context = _last_characters(tok, prompt, skip)
    before, whole = (tok.decode(ids, skip_special_tokens=skip) for ids in (context, context + new))
    return whole[len(before) :] if whole.startswith(before) else tok.decode(new, skip_special_tokens=skip)


def _last_characters(tok: Any, prompt: list[int], skip: bool) -> list[int]:
    """The fewest of a prompt's last ids that decode to whole characters.

    A byte-fallback decoder gives up on a whole run of bytes if it begins inside a character, as a cut prompt may too.
    """
    for size in range(1, _CONTEXT_TOKENS):
        text = tok.decode(prompt[-size:], skip_special_tokens=skip)
        if text.strip() and "\N{REPLACEMENT CHARACTER}" not in text:
            return prompt[-size:]
    return prompt
