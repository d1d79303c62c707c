"""One vector for a text of any length."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from hfpad.encoding.encoder import Encoded, Encoder
from hfpad.encoding.engines.base import Tokens
from hfpad.encoding.holder import setup_of
from hfpad.encoding.template import Template
from hfpad.encoding.texts import text_columns
from hfpad.errors import HfpadError, check_choice
from hfpad.inference.checkpoint import POOLINGS, Checkpoint, transformer_of
from hfpad.inference.checkpoint_folder import UnreachableError, forget_failures
from hfpad.inference.framing import Frame, with_prompt
from hfpad.inference.layers import TOKENS, VECTOR, run_layers
from hfpad.inference.pooling import pooled_texts
from hfpad.inference.runner import Runner, numbered_by, setup_for, whole_texts
from hfpad.modeling.facts.model_facts import unwrap
from hfpad.planning.cuts import plan_cuts
from hfpad.policies import Policy
from hfpad.tokenizer import as_hfpad_tokenizer

_OTHER_NAMES = {"last": "lasttoken", "last_token": "lasttoken"}


def embed(
    model: torch.nn.Module,
    tok: Any,
    texts: Any,
    *,
    pooling: str | None = None,
    prompt: str | None = None,
    normalize: bool = False,
    batch_size: int | None = None,
    max_tokens: int | None = None,
    progress: bool = True,
) -> torch.Tensor:
    """For each text, its tokens' last hidden states pooled into one vector, as a float32 tensor on the CPU.

    A sentence-transformers checkpoint gives that library's vector: its prompts, pooling and layers all apply.
    A token that several windows hold counts once, from the window where it has the most context.

    Args:
        model: A transformers model, or a `SentenceTransformer`.
        pooling: `"mean"`, `"cls"`, `"lasttoken"` or `"max"`. By default the checkpoint's, or else the mean.
        prompt: The name of one of the checkpoint's prompts, or a text. It begins every window.
        normalize: Scale each embedding to length 1, even if the checkpoint does not.
    """
    tok = as_hfpad_tokenizer(tok)
    tokenizer = setup_of(tok, "embed").vocabulary.tokenizer
    checkpoint, model = with_prompt(_checkpoint(model, tokenizer, pooling), prompt), transformer_of(model)
    setup = setup_for(model, tok, partial(_policy, checkpoint), with_head=False)
    runner, frame = Runner(model, setup, batch_size, max_tokens, progress), Frame.of(checkpoint, tokenizer)

    def finished(pooled: torch.Tensor) -> torch.Tensor:
        return run_layers(checkpoint.layers, {VECTOR: pooled}, VECTOR)[:, : checkpoint.dimensions]

    def work(block: list[str]) -> list[torch.Tensor]:
        groups, vectors = [], []
        for members, tokens, template in frame.tokenize(runner.encoder, block):
            with numbered_by(members):
                vectors.append(pooled_texts(runner, _encoded(runner.encoder, tokens, template), checkpoint))
            groups.append(members)
        return [finished(torch.cat(vectors)[np.argsort(np.concatenate(groups))])]

    [column] = text_columns(texts)
    if column:
        embeddings = torch.cat(list(runner.map(work, column, len)))
    else:
        states = {TOKENS: torch.zeros(0, unwrap(model).config.get_text_config().hidden_size)}
        embeddings = finished(run_layers(checkpoint.token_layers, states, TOKENS).repeat(1, len(checkpoint.pooling)))
    if normalize:
        embeddings = torch.nn.functional.normalize(embeddings)
    return embeddings[0] if isinstance(texts, str) else embeddings


def _checkpoint(model: torch.nn.Module, tokenizer: Any, pooling: str | None) -> Checkpoint:
    """The checkpoint's settings, with the call's pooling if it has one."""
    if pooling is not None:
        pooling = _OTHER_NAMES.get(str(pooling), pooling)
        check_choice("pooling", pooling, POOLINGS)
    try:
        checkpoint = Checkpoint.of(model, tokenizer, is_reranker=False)
    except UnreachableError as error:
        if pooling is None or not error.may_have_none:
            forget_failures()
            other = " If it has no sentence-transformers files, pass pooling='mean'." * error.may_have_none
            raise HfpadError(f"{error} Load the model from a folder with all its files.{other}") from None
        checkpoint = Checkpoint()
    return checkpoint if pooling is None else replace(checkpoint, pooling=(pooling,))


def _policy(checkpoint: Checkpoint, policy: Policy, model_limit: int | None) -> Policy:
    """As `whole_texts`, with the length that the model was trained on for a policy that sets none."""
    window = checkpoint.window(model_limit)
    needed = max([*(policy.padding.buckets or [0]), 2 * policy.windows.stride if policy.windows else 0])
    if policy.max_length or window is None or window < needed:
        return whole_texts(policy, model_limit)
    return replace(whole_texts(policy, window), max_length=window)


def _encoded(encoder: Encoder, tokens: Tokens, template: Template) -> Encoded:
    """Rows of texts under a template that holds their prompt, so that no window or cut leaves it out."""
    policy = encoder.policy
    try:
        budget = encoder.budget(template, policy.windows.stride if policy.windows else 0)
    except HfpadError:
        added = template.special_count - encoder.vocabulary.template(1).special_count
        raise HfpadError(
            f"A prompt of {added:,} tokens leaves too little of max_length={policy.max_length} for the text. "
            "Shorten it, or give the tokenizer a policy with longer windows or a lower stride."
        ) from None
    plan = plan_cuts([tokens.ids.lengths], budget, policy.truncation, policy.windows)
    return encoder.encode(tokens, plan=plan, template=template)
