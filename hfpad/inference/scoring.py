"""Log-probabilities of texts, and of continuations after their contexts."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import numpy as np
import torch

from hfpad.arrays.ragged import Array, Ragged
from hfpad.encoding.encoder import Encoder
from hfpad.encoding.texts import as_list, check_texts
from hfpad.errors import HfpadError, RowError, cite
from hfpad.inference.chat_choices import ChatContexts
from hfpad.inference.choice_tokens import least_by_owner, tokenize_choices
from hfpad.inference.id_prompts import holds_numbers
from hfpad.inference.log_probs import LogProbs
from hfpad.inference.runner import Runner, numbered_by, setup_for, whole_texts
from hfpad.modeling.facts.model_facts import ModelFacts
from hfpad.modeling.probes.causality import looks_ahead
from hfpad.planning.cuts import plan_cuts
from hfpad.policies import Truncation, Windows
from hfpad.schema import IGNORE, Schema
from hfpad.tasks.base import LABEL_KINDS, Rows
from hfpad.tasks.causal_lm import encode_targets, without_bos
from hfpad.tasks.generation_prompts import template_arguments

Score = dict[str, Any]


def score(
    model: torch.nn.Module,
    tok: Any,
    texts: Any,
    continuations: Any = None,
    *,
    batch_size: int | None = None,
    max_tokens: int | None = None,
    progress: bool = True,
    tools: Any = None,
    template_kwargs: Mapping[str, Any] | None = None,
) -> Any:
    """For each text or continuation, `{"logprob", "tokens", "is_greedy"}` under a causal language model.

        score(model, tok, ["A whole text.", "Another."])        # one result a text
        score(model, tok, "2 + 2 =", [" 4", " 5"])              # one a continuation
        score(model, tok, questions, [choices, other_choices])  # a list for each question
        score(model, tok, chats, [replies, other_replies])      # each as the start of the assistant's next turn

    `logprob` is the sum over so many `tokens`, and `is_greedy` says whether each of them was the model's first choice.
    No EOS is added. A text's first token is scored only if the tokenizer puts BOS before it. Long texts are read
    through windows, and a prefix that several have in common is computed once.

    Args:
        continuations: For each text, a string or a list of strings. Each is tokenized together with its text. Those of
            one text are scored from one place on, so their odds are those of the whole texts. Where the two are too
            long, the text loses its start, and a conversation its oldest turns.
        max_tokens: The most that a batch may hold. A shared token counts once.
        tools, template_kwargs: For the chat template, as in `generate`.
    """
    facts = ModelFacts.of(model)
    if LABEL_KINDS.get(facts.labels or "", Schema()).loss != "next_tokens":
        raise HfpadError(f"{facts.name} is not a causal language model. Load one with AutoModelForCausalLM.")
    if not facts.is_decoder and looks_ahead(model):
        raise HfpadError(
            f"This {facts.name} sees the tokens that it is to predict, so its scores would mean nothing. Use a model "
            "that was trained as a causal one; in BERT's family, load it with is_decoder=True."
        )
    runner = Runner(model, setup_for(model, tok, whole_texts), batch_size, max_tokens, progress)
    contexts = as_list(texts, "texts")
    is_one_chat = bool(contexts) and isinstance(contexts[0], Mapping)
    contexts, is_one = [contexts] if is_one_chat else contexts, is_one_chat or isinstance(texts, str)
    is_chat = bool(contexts) and isinstance(contexts[0], list | tuple) and not holds_numbers(contexts)
    tools, template_kwargs = template_arguments(tools, template_kwargs, len(contexts), is_chat=is_chat)
    if not is_chat:
        check_texts(contexts, "texts")
    elif continuations is None:
        raise HfpadError("score takes a conversation as a context. Give the replies to score as continuations.")
    given = None if continuations is None else _for_each_text(continuations, len(contexts), is_one)

    with LogProbs(runner, batch_size, max_tokens) as log_probs:

        def score_texts(block: list[str]) -> Iterator[Score]:
            return _summed(_text_rows(block, runner.encoder), log_probs)

        def score_choices(block: list[tuple[Any, Any, Any]]) -> list[Any]:
            own_contexts, own_given, own_tools = zip(*block, strict=True)
            choices = [[each] if isinstance(each, str) else each for each in own_given]
            owners = np.repeat(np.arange(len(block)), list(map(len, choices)))
            scores: Iterator[Score] = iter(())
            if len(owners):
                flat, encoder = [*chain(*choices)], runner.encoder
                chats = ChatContexts(own_contexts, own_tools, template_kwargs, encoder) if is_chat else None
                with numbered_by(owners):
                    if chats:
                        rows = chats.rows(flat, owners)
                    else:
                        rows = _choice_rows([own_contexts[row] for row in owners], flat, owners, encoder)
                    scores = iter(list(_summed(rows, log_probs)))
            return [next(scores) if isinstance(each, str) else list(islice(scores, len(each))) for each in own_given]

        if given is None:
            results = list(runner.map(score_texts, contexts, len))
        else:
            remedy = f"A text and its continuation may have {runner.setup.max_length} tokens. Shorten the texts."
            results = list(runner.map(score_choices, [*zip(contexts, given, tools, strict=True)], _characters, remedy))
    return results[0] if is_one else results


def _for_each_text(continuations: Any, count: int, is_one: bool) -> list[str | list[str]]:
    given = (
        [continuations] * count if is_one or isinstance(continuations, str) else as_list(continuations, "continuations")
    )
    if len(given) != count:
        raise HfpadError(
            f"texts has {count:,} rows and continuations has {len(given):,}. Give each text a string or a list."
        )
    checked: list[str | list[str]] = []
    for row, each in enumerate(given):
        try:
            check_texts(choices := as_list(each, "continuations"), "continuations")
        except HfpadError as error:
            problem = error.problem if isinstance(error, RowError) else f"is {cite(each)}, not a string or a list."
            raise RowError([row], problem, "continuations") from None
        if "" in choices:
            raise RowError([row], "is empty, so there is nothing to score. Leave it out.", "continuations")
        checked.append(each if isinstance(each, str) else choices)
    return checked


def _characters(request: tuple[Any, Any, Any]) -> int:
    size, each = len(str(request[0])), request[1]
    return sum(size + len(choice) for choice in ([each] if isinstance(each, str) else each))


def _text_rows(texts: list[str], encoder: Encoder) -> Rows:
    ids = without_bos(encoder.tokenize(texts), encoder).ids
    encoded, labels = encode_targets(ids, np.ones(len(ids.values), bool), encoder)
    return Rows.of(encoded, labels=labels)


def _choice_rows(texts: list[str], choices: list[str], owners: Array, encoder: Encoder) -> Rows:
    """A row for each choice. Those of one owner get the same context, which loses its start to make room for them.

    A choice is never cut: if it is too long, it runs on in windows.
    """
    whole, context = tokenize_choices(texts, choices, owners, encoder)
    template, policy = encoder.vocabulary.template(1).opening(), encoder.policy
    if not template.special_count and (rows := np.flatnonzero(context == 0)).size:
        problem = "leaves no token before its continuation, to predict it from. Begin it with the BOS or EOS token."
        raise RowError(rows, problem, "texts")

    total, room = whole.lengths, encoder.budget(template)
    kept, scored = context, total - context
    if room is not None:
        plan_cuts([total], room, policy.truncation)  # which raises if the policy forbids cutting
        windows = policy.windows or Windows(room // 4)
        least = np.where(scored < room, 1, max(windows.stride, 1))
        kept = least_by_owner(np.minimum(context, np.maximum(room - scored, least)), owners)
        encoder = Encoder(encoder.setup.with_policy(replace(policy, truncation=Truncation(), windows=windows)))
    ids = whole.slice(context - kept, kept + scored)
    encoded, labels = encode_targets(ids, ids.positions() >= kept[ids.row_numbers()], encoder)
    rows_made = Rows.of(encoded, labels=labels)
    return replace(rows_made, costs=replace(rows_made.costs, tokens_in=total, tokens_dropped=total - ids.lengths))


def _summed(rows: Rows, log_probs: LogProbs) -> Iterator[Score]:
    """The score of each example, over its windows."""
    labels = rows.columns["labels"]
    assert isinstance(labels, Ragged)
    is_target = (labels.values != IGNORE) & (labels.positions() > 0)
    values, is_best = log_probs(rows, labels.like(is_target))
    examples = rows.source[labels.row_numbers()[is_target]]

    def sums(terms: Array | None) -> list[Any]:
        return np.bincount(examples, terms, minlength=rows.source[-1] + 1).tolist()

    for logprob, tokens, misses in zip(sums(values), sums(None), sums(~is_best), strict=True):
        yield {"logprob": float(logprob), "tokens": tokens, "is_greedy": not misses}
