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
from hfpad.encoding.texts import as_list, check_texts, is_text
from hfpad.errors import HfpadError, RowError, check_int, show
from hfpad.inference.checkpoint import Checkpoint
from hfpad.inference.classification import sequence_logits
from hfpad.inference.runner import Runner, setup_for
from hfpad.modeling.facts import unwrap
from hfpad.planning.cuts import plan_cuts
from hfpad.policies import Policy, Truncation, Windows
from hfpad.tasks.base import Rows

_DOCUMENT_SLIDES = Truncation("only_second")


def rerank(
    model: Any,
    tok: Any,
    query: str,
    documents: Any,
    *,
    top_k: int | None = None,
    batch_size: int | None = None,
    max_tokens: int | None = None,
    progress: bool = True,
) -> list[dict[str, Any]]:
    """The documents by their relevance to a query, best first: `{"index", "score", "logit", "start", "end"}`.

    The query stays whole, and a window slides over a document that does not fit beside it. `logit` is that of the
    document's best window, `score` its sigmoid, and `documents[index][start:end]` its text.

    Args:
        model: A cross-encoder with one logit; or with two, of which the second means relevant.
        top_k: How many results to give. By default all.
    """
    if not is_text(query) or not query.strip():
        raise HfpadError(f"query must be one string with some text, not {show(query)}.")
    top_k = None if top_k is None else check_int("top_k", top_k)
    documents = as_list(documents, "documents")
    check_texts(documents, "documents")
    checkpoint = Checkpoint.of(unwrap(model).config)
    checkpoint.warn_of_other_modules()
    runner = Runner(model, setup_for(model, tok, partial(_policy, checkpoint)), batch_size, max_tokens, progress)

    def work(block: list[str]) -> Iterator[dict[str, Any]]:
        encoded = _pairs(runner.encoder, checkpoint.default_prompt + query, block)
        source, spans = encoded.plan.source, encoded.tokens[1].spans
        assert spans is not None
        logits = _relevance(sequence_logits(runner, Rows.of(encoded)), source)
        tokens, windows = encoded.tokens[1].ids.like(spans), encoded.plan.spans[1]
        for number, rows in enumerate(np.split(np.arange(len(source)), np.flatnonzero(np.diff(source)) + 1)):
            best = rows[int(logits[rows].argmax())]
            yield {
                "score": float(logits[best].sigmoid()),
                "logit": float(logits[best]),
                "start": 0 if best == rows[0] else int(tokens[number][windows.starts[best, 0], 0]),
                "end": len(block[number]) if best == rows[-1] else int(tokens[number][windows.stops[best, 0] - 1, 1]),
            }

    results = [{"index": index, **result} for index, result in enumerate(runner.map(work, documents, len))]
    return sorted(results, key=lambda result: -result["logit"])[:top_k]


def _policy(checkpoint: Checkpoint, policy: Policy, model_limit: int | None) -> Policy:
    return replace(policy, max_length=policy.max_length or checkpoint.window(model_limit), truncation=_DOCUMENT_SLIDES)


def _pairs(encoder: Encoder, query: str, documents: list[str]) -> Encoded:
    """The query beside each window. Unless the policy has windows, they overlap by a quarter of a document's room."""
    queries, texts = encoder.tokenize([query] * len(documents)), encoder.tokenize(documents, spans=True)
    budget, windows = encoder.budget(encoder.vocabulary.template(2)), None
    if budget is not None:
        length = int(queries.ids.lengths[0])
        windows = encoder.policy.windows or Windows(min(max(budget - length, 0) // 4, Windows().stride))
        if length + windows.stride >= budget and length + texts.ids.lengths.max() > budget:
            overlap = f" with stride={windows.stride}. Lower that, or shorten" if windows.stride else ". Shorten"
            raise HfpadError(
                f"The query has {length:,} tokens, which leaves no room in max_length={encoder.max_length} for "
                f"windows over a document{overlap} the query."
            )
    plan = plan_cuts([queries.ids.lengths, texts.ids.lengths], budget, _DOCUMENT_SLIDES, windows)
    return encoder.encode(queries, texts, plan=plan)


def _relevance(logits: torch.Tensor, source: Array) -> torch.Tensor:
    """For each window, the log-odds that it is relevant."""
    if logits.shape[1] > 2:
        raise HfpadError(f"This model has {logits.shape[1]} labels, and a reranker has one or two. Use classify.")
    if (broken := ~logits.isfinite().all(1).numpy()).any():
        raise RowError(np.unique(source[broken]), "has logits that are NaN or infinite. Check the model.", "documents")
    return logits[:, 0].double() if logits.shape[1] == 1 else logits.double().diff()[:, 0]
