"""A cross-encoder over documents of any length."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from hfpad.arrays.ragged import Array
from hfpad.encoding.encoder import Encoded, Encoder
from hfpad.encoding.engines.base import Tokens
from hfpad.encoding.holder import setup_of
from hfpad.encoding.texts import as_list, check_texts, is_text
from hfpad.errors import HfpadError, check_int, cite, warn
from hfpad.inference.checkpoint import Checkpoint, transformer_of
from hfpad.inference.checkpoint_folder import UnreachableError, forget_failures
from hfpad.inference.classifying import sequence_logits
from hfpad.inference.framing import CANNOT_ESCAPE, Frame, cannot_escape, has_pair_template, with_prompt
from hfpad.inference.layers import SCORES, VECTOR, Function, activation, run_layers
from hfpad.inference.log_probs import LogProbs
from hfpad.inference.pooling import pooled_rows
from hfpad.inference.runner import Runner, check_finite, numbered_by, setup_for
from hfpad.modeling.facts.model_facts import unwrap
from hfpad.modeling.facts.structure import has_head
from hfpad.planning.cuts import plan_cuts
from hfpad.policies import Policy, Truncation, Windows
from hfpad.tasks.base import Rows
from hfpad.tokenizer import as_hfpad_tokenizer

Groups = Iterator[tuple[Array, Encoded]]
"""The numbers of some documents, and their rows."""

_DOCUMENT_SLIDES = Truncation("only_second")


def rerank(
    model: torch.nn.Module,
    tok: Any,
    query: str,
    documents: Any,
    *,
    top_k: int | None = None,
    prompt: str | None = None,
    batch_size: int | None = None,
    max_tokens: int | None = None,
    progress: bool = True,
) -> list[dict[str, Any]]:
    """The documents by their relevance to a query, best first: `{"index", "score", "logit", "start", "end"}`.

    The query stays whole, and a window slides over a document that does not fit beside it. `logit` is that of the
    document's best window, `score` its sigmoid, and `documents[index][start:end]` its text.

    Args:
        model: A `CrossEncoder`, or the transformers model of one. It has one logit; or two, of which the second means
            relevant. Its checkpoint's chat template and layers apply.
        top_k: How many results to give. By default all.
        prompt: The name of one of the checkpoint's prompts, or a text. By default the checkpoint's default.
    """
    if not is_text(query) or not query.strip():
        raise HfpadError(f"query must be one string with some text, not {cite(query)}.")
    top_k = None if top_k is None else check_int("top_k", top_k)
    documents = as_list(documents, "documents")
    check_texts(documents, "documents")
    tok = as_hfpad_tokenizer(tok)
    tokenizer = setup_of(tok, "rerank").vocabulary.tokenizer
    checkpoint, model = with_prompt(_checkpoint(model, tokenizer), prompt), transformer_of(model)
    setup = setup_for(model, tok, partial(_policy, checkpoint), with_head=checkpoint.task != "feature-extraction")
    runner, to_score = (
        Runner(model, setup, batch_size, max_tokens, progress),
        _activation(checkpoint, unwrap(model).config),
    )
    encode = partial(_chats if checkpoint.chat else _pairs, runner.encoder, checkpoint, query)

    with LogProbs(runner, batch_size, max_tokens) as log_probs:

        def work(block: list[str]) -> list[dict[str, Any]]:
            found = {}
            for members, encoded in encode(block):
                with numbered_by(members):
                    logits = _relevance(runner, log_probs, Rows.of(encoded), checkpoint)
                for number, (logit, start, end) in zip(members, _best_windows(encoded, logits), strict=True):
                    start, end, _ = slice(start, end).indices(len(block[number]))
                    found[number] = {"score": float(to_score(logit)), "logit": float(logit), "start": start, "end": end}
            return [found[number] for number in range(len(block))]

        results = [{"index": index, **result} for index, result in enumerate(runner.map(work, documents, len))]
    return sorted(results, key=lambda result: -result["logit"])[:top_k]


def _checkpoint(model: torch.nn.Module, tokenizer: Any) -> Checkpoint:
    """The checkpoint's settings; or for a plain transformers model, those that `CrossEncoder` would give it."""
    inner = unwrap(transformer_of(model))
    is_classifier, is_generator = has_head(inner, "ForSequenceClassification"), inner.can_generate()
    try:
        checkpoint = Checkpoint.of(model, tokenizer, is_reranker=True)
    except UnreachableError as error:
        # Without a chat template, a classifier is whole in itself, but for a prompt.
        if tokenizer.chat_template or not is_classifier or not error.may_have_none:
            forget_failures()
            raise HfpadError(f"{error} Load the model from a folder with all its files.") from None
        warn(f"{error} If the checkpoint has a default prompt, that is left out: pass it as prompt=.")
        checkpoint = Checkpoint()
    if checkpoint.task is None and has_pair_template(tokenizer):
        checkpoint = Checkpoint(chat="auto")
        answers = tuple(tokenizer.convert_tokens_to_ids(["yes", "no"]))
        if is_generator and not {None, tokenizer.unk_token_id} & {*answers}:
            return replace(checkpoint, answer_ids=answers)
    if checkpoint.answer_ids and not is_generator:
        raise HfpadError(
            "This reranker is a language model that answers with a token. Load it with AutoModelForCausalLM."
        )
    return checkpoint


def _activation(checkpoint: Checkpoint, config: Any) -> Function:
    """From a logit to a score: the sigmoid, unless the checkpoint names another function. The identity is none."""
    older = (getattr(config, "sentence_transformers", None) or {}).get("activation_fn")
    name = checkpoint.activation or older or getattr(config, "sbert_ce_default_activation_function", None)
    function = activation(name or torch.sigmoid)
    return torch.sigmoid if isinstance(function, torch.nn.Identity | torch.nn.Softmax) else function


def _policy(checkpoint: Checkpoint, policy: Policy, model_limit: int | None) -> Policy:
    return replace(policy, max_length=policy.max_length or checkpoint.window(model_limit), truncation=_DOCUMENT_SLIDES)


def _pairs(encoder: Encoder, checkpoint: Checkpoint, query: str, documents: list[str]) -> Groups:
    """The query beside each window, as a pair of texts."""
    queries = encoder.tokenize([checkpoint.cased(checkpoint.default_prompt + query)] * len(documents))
    texts = encoder.tokenize([*map(checkpoint.cased, documents)], spans=True)
    budget = encoder.budget(encoder.vocabulary.template(2))
    windows = _windows(encoder, budget, int(queries.ids.lengths[0]), texts)
    plan = plan_cuts([queries.ids.lengths, texts.ids.lengths], budget, _DOCUMENT_SLIDES, windows)
    yield np.arange(len(documents)), encoder.encode(queries, texts, plan=plan)


def _chats(encoder: Encoder, checkpoint: Checkpoint, query: str, documents: list[str]) -> Groups:
    """The query and each window in the chat template."""
    if cannot_escape(query, encoder):
        raise HfpadError(f"The query {CANNOT_ESCAPE}")
    frame = Frame.of(checkpoint, encoder.vocabulary.tokenizer, query)
    for members, texts, template in frame.tokenize(encoder, documents, spans=True):
        windows = _windows(encoder, encoder.max_length, template.special_count, texts)
        with numbered_by(members):
            plan = plan_cuts([texts.ids.lengths], encoder.budget(template), Truncation(), windows)
            encoded = encoder.encode(texts, plan=plan, template=template)
        yield members, encoded


def _windows(encoder: Encoder, budget: int | None, query_length: int, documents: Tokens) -> Windows | None:
    """If a document needs any: the policy's, or else some that overlap by a quarter of the room beside the query."""
    if budget is None or query_length + documents.ids.lengths.max() <= budget:
        return None
    windows = encoder.policy.windows or Windows(min(max(budget - query_length, 0) // 4, Windows().stride))
    if query_length + windows.stride >= budget:
        overlap = f" with stride={windows.stride}. Lower that, or shorten" if windows.stride else ". Shorten"
        raise HfpadError(
            f"The query has {query_length:,} tokens, which leaves no room in max_length={encoder.max_length} for "
            f"windows over a document{overlap} the query."
        )
    return windows


def _relevance(runner: Runner, log_probs: LogProbs, rows: Rows, checkpoint: Checkpoint) -> torch.Tensor:
    """For each window, the log-odds that it is relevant."""
    if checkpoint.answer_ids:
        answers = log_probs.next_logits(rows, checkpoint.answer_ids)
        features = {SCORES: answers[:, :1] - answers[:, 1:].sum(1, keepdim=True)}
    elif checkpoint.task == "feature-extraction":
        features = {VECTOR: pooled_rows(runner, rows, checkpoint)}
    else:
        features = {SCORES: sequence_logits(runner, rows)}
    logits = run_layers(checkpoint.layers, features, SCORES).double()
    if logits.shape[1] > 2:
        raise HfpadError(f"This model has {logits.shape[1]} labels, and a reranker has one or two. Use classify.")
    check_finite(logits.numpy(), rows.source, "documents")
    return (logits if logits.shape[1] == 1 else logits.diff())[:, 0]


def _best_windows(encoded: Encoded, logits: torch.Tensor) -> Iterator[tuple[torch.Tensor, int, int | None]]:
    """For each document, its highest logit, and where that window starts and ends; None for the document's end."""
    source, documents, windows = encoded.plan.source, encoded.tokens[-1], encoded.plan.spans[-1]
    assert documents.spans is not None
    spans = documents.ids.like(documents.spans.clip(0))
    for number, rows in enumerate(np.split(np.arange(len(source)), np.flatnonzero(np.diff(source)) + 1)):
        best = rows[int(logits[rows].argmax())]
        start = 0 if best == rows[0] else int(spans[number][windows.starts[best, 0], 0])
        yield logits[best], start, None if best == rows[-1] else int(spans[number][windows.stops[best, 0] - 1, 1])
