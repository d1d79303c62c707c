"""Generating for many prompts at once, as if for each alone."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from hfpad.arrays.ragged import Ragged
from hfpad.chat.stopping import stop_ids, with_stop_ids
from hfpad.encoding.configuring import probe_tokens
from hfpad.encoding.holder import setup_of
from hfpad.encoding.setup import Setup, model_limit
from hfpad.encoding.texts import as_list
from hfpad.errors import HfpadError, check_int, count, warn
from hfpad.inference.id_prompts import holds_numbers, id_rows, refuse_padding, without_arrays
from hfpad.inference.media_prompts import MediaPrompts, media_cells, with_policy_processor
from hfpad.inference.runner import ACCELERATOR_TOKENS, BLOCK_CHARACTERS, CPU_TOKENS, Runner, numbered_by
from hfpad.modeling.facts.backbone import module_under_head
from hfpad.modeling.facts.model_facts import ModelFacts, unwrap
from hfpad.modeling.generation.arguments import GenerationOptions
from hfpad.modeling.generation.continuations import Continuations
from hfpad.modeling.generation.decoder import Decoder
from hfpad.modeling.generation.outputs import Output
from hfpad.modeling.model_state import input_device
from hfpad.modeling.padding_free.towers import items_once
from hfpad.planning.batches import Budget
from hfpad.planning.prefix_trees import MOST_COPIES
from hfpad.planning.schedule import Capacity
from hfpad.policies import Policy
from hfpad.tasks.base import Rows
from hfpad.tasks.generation_prompts import prompt_rows, template_arguments
from hfpad.tokenizer import as_hfpad_tokenizer

DEFAULT_NEW_TOKENS = 128
_DEFAULT_ROWS = 512  # Each has logits over the whole vocabulary, however few tokens are its own.
_ACCELERATOR_IDLE_TOKENS = 256  # A pass over so few waits for its weights and its launches, not for arithmetic.
_SAMPLES_IN_A_BLOCK = 8  # Planning holds each sample's ids, so more samples of a prompt make blocks smaller.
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
    images: Any = None,
    audios: Any = None,
    skip_special_tokens: bool = True,
    details: bool = False,
    **kwargs: Any,
) -> Any:
    """For each prompt, its continuation alone; a list of them if `num_return_sequences` is over 1.

    A prefix that prompts have in common is computed once, and a finished row gives its room to a waiting one. For a
    decoder, prompts are cut on the left, with room kept for `max_new_tokens`.

    Args:
        prompts: Texts, conversations or lists of token ids; or one of those. A conversation that is too long loses its
            oldest turns first, and keeps the system turn and the assistant's header.
        max_tokens: The most that the cache may hold, new tokens included. A shared token counts once.
        tools: For the chat template: one list for all conversations, or for each a list or None.
        template_kwargs: For the chat template of every conversation.
        images, audios: With a `PolicyProcessor`, for each conversation those that its messages do not hold themselves.
        skip_special_tokens: Leave special tokens, and the token that ends a reply, out of the text. Some templates mark
            reasoning and tool calls with them.
        details: Give `{"text", "ids", "logprobs", "finish_reason"}` for each continuation. The log-probabilities are
            the model's own, before temperature or penalties, and the reason is `"stop"` or `"length"`. Without it, one
            warning counts the continuations that reached `max_new_tokens`.
        **kwargs: As for `model.generate`, and with the meaning that they have there for one prompt. Each prompt
            gets its own copy of logits processors, stopping criteria and a cache. `prefix_allowed_tokens_fn` is told
            the prompt's index, and `adapter_names` and the like may have an entry for each prompt.
    """
    inner = unwrap(model)
    if not inner.can_generate():
        raise HfpadError(
            f"{type(inner).__name__} cannot generate. Load it with AutoModelForCausalLM or ...ForSeq2SeqLM."
        )
    own, facts = setup_of(as_hfpad_tokenizer(with_policy_processor(tok)), "Inference"), ModelFacts.of(model)
    tokenizer = own.vocabulary.tokenizer
    options = _options(model, kwargs, tokenizer)
    new_tokens = check_int("max_new_tokens", options["max_new_tokens"] or options["max_length"])
    listed, is_one = _listed(prompts)
    options.check_entries(len(listed))
    are_lists = bool(listed) and isinstance(listed[0], list | tuple)
    are_ids = are_lists and holds_numbers(listed)
    is_chat = are_lists and not are_ids
    tools, template_kwargs = template_arguments(tools, template_kwargs, len(listed), is_chat=is_chat)
    media = media_cells({"images": images, "audios": audios}, len(listed), own, is_one=is_one, is_chat=is_chat)
    if are_ids:
        refuse_padding(listed, own.pad_id)
    stops = stop_ids(tokenizer, template_kwargs) if is_chat else []
    if stops and "eos_token_id" not in kwargs:
        options.arguments["eos_token_id"] = with_stop_ids(options["eos_token_id"], stops)
    if is_decoder := options.is_decoder:
        policy = _for_decoder(own.asked, model_limit(own.vocabulary, facts), new_tokens)
    else:
        policy = replace(own.asked, padding=replace(own.asked.padding, side="right"), windows=None)
    setup = Setup.resolve(own.vocabulary, policy, facts, is_watched=False)
    runner = Runner(model, setup, batch_size, max_tokens, progress)
    outputs_of = _Generator(runner, options, len(listed), batch_size, max_tokens, with_logprobs=bool(details))
    reasons: list[str | None] = []

    def result(prompt: list[int], output: Output) -> Any:
        reasons.append(output.finish_reason)
        text = _decoded(tokenizer, prompt, output.ids, stops, bool(skip_special_tokens))
        return {"text": text, **vars(output)} if details else text

    def work(block: list[tuple[Any, Any, Any]]) -> list[Any]:
        (given, own_tools, cells), encoder = map(list, zip(*block, strict=True)), runner.encoder
        if are_ids:
            rows = id_rows(given, encoder)
        else:
            rows = prompt_rows(
                given, encoder, is_decoder=is_decoder, tools=own_tools, template_kwargs=template_kwargs, media=cells
            )
        contexts = rows.input_ids.tolist() if is_decoder else [[]] * len(block)
        results = [[result(ids, each) for each in own] for ids, own in zip(contexts, outputs_of(rows), strict=True)]
        return [each if len(each) > 1 else each[0] for each in results]

    remedy = f"Prompts may have {setup.max_length} tokens. Shorten them, raise max_length, or lower max_new_tokens."
    results = list(
        runner.map(work, [*zip(listed, tools, media, strict=True)], partial(_size_in_block, options), remedy)
    )
    if not details and (cut := reasons.count("length")):
        clock = f" or max_time={options['max_time']}" if options["max_time"] else ""
        warn(
            f"{cut:,} of {count(len(reasons), 'output')} reached max_new_tokens={options.new_tokens}{clock}, and may "
            "be unfinished. Raise it, or pass details=True, which gives each output's finish_reason."
        )
    return results[0] if is_one else results


class _Generator:
    """Gives each block of one call to hfpad's own loop, or where that cannot serve, to `model.generate`."""

    def __init__(
        self,
        runner: Runner,
        options: GenerationOptions,
        prompts: int,
        batch_size: int | None,
        max_tokens: int | None,
        *,
        with_logprobs: bool,
    ) -> None:
        self._runner, self._new_tokens = runner, options["max_new_tokens"] or options["max_length"]
        self._batch_size, self._max_tokens = batch_size, max_tokens
        tokens = probe_tokens(runner.setup.vocabulary)
        self._decoder = Decoder(runner.model, tokens, options, with_logprobs=with_logprobs)
        self._continuations = Continuations(
            runner.model, tokens, options, with_logprobs=with_logprobs, is_one_sequence=prompts * options.samples == 1
        )
        self._prompts_seen, self._generated = 0, 0

    def __call__(self, rows: Rows) -> list[list[Output]]:
        """The samples of each prompt."""
        prompts, media = rows.input_ids, MediaPrompts.of(self._runner.model, self._runner.setup, rows)
        first, self._prompts_seen = self._prompts_seen, self._prompts_seen + len(prompts)
        obstacle = "it takes token types" if "token_type_ids" in rows.columns else None
        obstacle = "the prompts have images or audio" if media else obstacle or self._decoder.obstacle(prompts)
        if obstacle is None:
            self._runner.account(rows)
            return self._decoder(prompts, self._capacity(prompts), self._report, self._continuations.one_sample)
        logging.getLogger("hfpad").info("%s runs through model.generate: %s.", self._runner.setup.facts.name, obstacle)
        found: dict[int, list[Output]] = {}
        for chosen, inputs in self._runner.padded_batches(rows, new_tokens=self._new_tokens):
            with numbered_by(chosen), items_once(module_under_head(self._runner.model)) if media else nullcontext():
                outputs = self._continuations(
                    inputs, media.for_batch(chosen) if media else None, (first + chosen).tolist()
                )
            found.update(zip(chosen.tolist(), outputs, strict=True))
        return [found[row] for row in range(len(found))]

    def _capacity(self, prompts: Ragged) -> Capacity:
        if self._max_tokens is not None:
            Budget(max_tokens=self._max_tokens, extra_width=self._new_tokens).check(prompts.lengths)
        usual = max(ACCELERATOR_TOKENS, int(prompts.lengths.max()) + self._new_tokens)
        tokens = self._max_tokens or (math.inf if self._batch_size else usual)
        is_cpu = input_device(self._runner.model).type == "cpu"
        prefill_tokens, idle_tokens = (CPU_TOKENS, 0) if is_cpu else (ACCELERATOR_TOKENS, _ACCELERATOR_IDLE_TOKENS)
        return Capacity(self._batch_size or _DEFAULT_ROWS, tokens, MOST_COPIES * tokens, prefill_tokens, idle_tokens)

    def _report(self, prompts: int, tokens: int) -> None:
        self._generated += tokens
        self._runner.advance(prompts, count(self._generated, "new token"))


def _size_in_block(options: GenerationOptions, request: tuple[Any, Any, Any]) -> int:
    if options["streamer"] is not None:  # A block is sorted by length, and a stream must come in the prompts' order.
        return BLOCK_CHARACTERS
    return math.ceil(options.samples / _SAMPLES_IN_A_BLOCK) * len(str(request[0]))


def _listed(prompts: Any) -> tuple[list[Any], bool]:
    """The prompts as a list, with arrays as lists; and whether only one was given, and not in a list."""
    listed = [*map(without_arrays, as_list(prompts, "prompts"))]
    if listed and isinstance(listed[0], Mapping | Integral):
        return [listed], True
    return listed, isinstance(prompts, str)


def _options(model: torch.nn.Module, kwargs: dict[str, Any], tokenizer: PreTrainedTokenizerBase) -> GenerationOptions:
    """The call's options, checked, and with a limit on the new tokens."""
    options = GenerationOptions(model, kwargs, tokenizer)
    options.refuse_extra_outputs()
    if inputs := kwargs.keys() & _FROM_THE_PROMPT:
        raise HfpadError(f"hfpad.generate makes {min(inputs)} from the prompts. To give your own, call model.generate.")
    if named := kwargs.keys() & {"image", "audio"}:
        raise HfpadError(f"hfpad.generate takes no {min(named)}. Pass {min(named)}s, with an entry for each prompt.")
    if options.is_decoder and (total := [name for name in ("max_length", "min_length") if kwargs.get(name)]):
        name = min(total)
        raise HfpadError(f"{name} counts the padding, so it would depend on the batch. Use {name[:3]}_new_tokens.")
    for name in ("max_new_tokens", "num_return_sequences"):
        if options[name] is not None:
            check_int(name, options[name])
    if options["max_new_tokens"] is None and (options.is_decoder or options["max_length"] is None):
        options.arguments["max_new_tokens"] = DEFAULT_NEW_TOKENS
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
