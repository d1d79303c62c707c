"""One vector for a text of any length."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from hfpad.arrays.ragged import Array, Ragged
from hfpad.encoding.encoder import Encoded, Encoder
from hfpad.encoding.engines.base import Tokens
from hfpad.encoding.template import Slot, Template
from hfpad.encoding.texts import is_text, text_columns
from hfpad.errors import HfpadError, check_choice, show, suggest, warn
from hfpad.inference.checkpoint import POOLINGS, Checkpoint
from hfpad.inference.pooling import pooled_states
from hfpad.inference.runner import Runner, numbered_by, setup_for, whole_texts
from hfpad.modeling.facts import unwrap
from hfpad.planning.cuts import plan_cuts
from hfpad.policies import Policy

_OTHER_NAMES = {"last": "lasttoken", "last_token": "lasttoken"}
_NAME = re.compile(r"[\w.-]*\w", re.ASCII)


def embed(
    model: Any,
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

    The checkpoint's sentence-transformers files, if it has them, give the pooling, the window and the named prompts.
    A token that several windows hold counts once, from the window where it has the most context.

    Args:
        pooling: `"mean"`, `"cls"`, `"lasttoken"` or `"max"`. By default the checkpoint's, or else the mean.
        prompt: The name of one of the checkpoint's prompts, or a text. It begins every window.
        normalize: Scale each embedding to length 1.
    """
    config = unwrap(model).config
    checkpoint = _with_choices(Checkpoint.of(config), pooling, prompt)
    setup = setup_for(model, tok, partial(_policy, checkpoint), with_head=False)
    runner, prefix = Runner(model, setup, batch_size, max_tokens, progress), checkpoint.default_prompt
    cased = str.lower if checkpoint.lowercases else str
    prompt_ids = runner.encoder.tokenize([cased(prefix)]).ids.values
    unpooled = 0 if checkpoint.pools_prompt or not prefix else _opening(runner.encoder) + len(prompt_ids)

    def work(block: list[str]) -> list[torch.Tensor]:
        ids = runner.encoder.tokenize([cased(prefix + text) for text in block]).ids
        # The prompt's last token may merge with the text, as its closing space does in a byte-level vocabulary.
        shared = _common_prefixes(ids, prompt_ids)
        groups = [np.flatnonzero(shared == size) for size in np.unique(shared)]
        vectors = []
        for members in groups:
            with numbered_by(members):
                encoded = _after_prompt(runner.encoder, ids.take(members), prompt_ids[: shared[members[0]]])
                vectors.append(pooled_states(runner, encoded, checkpoint.pooling, unpooled))
        return [torch.from_numpy(np.concatenate(vectors)[np.argsort(np.concatenate(groups))]).float()]

    [column] = text_columns(texts)
    none = torch.zeros(0, config.get_text_config().hidden_size * len(checkpoint.pooling))
    embeddings = torch.cat(list(runner.map(work, column, len)) or [none])[:, : checkpoint.dimensions].contiguous()
    if normalize:
        embeddings = torch.nn.functional.normalize(embeddings)
    return embeddings[0] if isinstance(texts, str) else embeddings


def _with_choices(checkpoint: Checkpoint, pooling: str | None, prompt: str | None) -> Checkpoint:
    """The checkpoint's settings, overruled by the call's."""
    checkpoint.warn_of_other_modules()
    if pooling is not None:
        pooling = _OTHER_NAMES.get(str(pooling), pooling)
        check_choice("pooling", pooling, POOLINGS)
        checkpoint = replace(checkpoint, pooling=(pooling,))
    elif checkpoint.unread:
        warn(
            f"The checkpoint's {checkpoint.unread[0]} could not be fetched, if it has one, so it may pool otherwise "
            f"than by {checkpoint.pooling[0]!r}. Pass pooling=, or load the model from a folder with all its files."
        )
    if prompt is None:
        return checkpoint
    if not is_text(prompt):
        raise HfpadError(f"prompt must be a text or the name of one, not {show(prompt)}.")
    if prompt not in checkpoint.prompts and _NAME.fullmatch(prompt):
        known = suggest(prompt, checkpoint.prompts) if checkpoint.prompts else "It has none."
        raise HfpadError(
            f"The checkpoint has no prompt named {show(prompt)}. {known} "
            f"A text of your own needs its separator, as in {show(prompt + ': ')}."
        )
    return replace(checkpoint, default_prompt=checkpoint.prompts.get(prompt, prompt))


def _policy(checkpoint: Checkpoint, policy: Policy, model_limit: int | None) -> Policy:
    """As `whole_texts`, with the length that the model was trained on for a policy that sets none."""
    window = checkpoint.window(model_limit)
    needed = max([*(policy.padding.buckets or [0]), 2 * policy.windows.stride if policy.windows else 0])
    if policy.max_length or window is None or window < needed:
        return whole_texts(policy, model_limit)
    return replace(whole_texts(policy, window), max_length=window)


def _opening(encoder: Encoder) -> int:
    """How many special tokens come before a text."""
    return encoder.vocabulary.template(1).opening().special_count


def _common_prefixes(ids: Ragged, prefix: Array) -> Array:
    """For each row, how many of its first ids are those of `prefix`."""
    heads = ids.slice(0, np.minimum(ids.lengths, len(prefix)))
    return np.cumprod(heads.padded(np.arange(len(prefix)) < heads.lengths[:, None], -1) == prefix, 1).sum(1)


def _after_prompt(encoder: Encoder, ids: Ragged, prompt: Array) -> Encoded:
    """Rows of texts that begin with a prompt. It joins the special tokens, so that no window or cut leaves it out."""
    slots, place, policy = encoder.vocabulary.template(1).slots, _opening(encoder), encoder.policy
    added = (Slot(slots[place].type_id, token) for token in prompt.tolist())
    template = Template((*slots[:place], *added, *slots[place:]))
    try:
        budget = encoder.budget(template, policy.windows.stride if policy.windows else 0)
    except HfpadError:
        raise HfpadError(
            f"A prompt of {len(prompt):,} tokens leaves too little of max_length={policy.max_length} for the text. "
            "Shorten it, or give the tokenizer a policy with longer windows or a lower stride."
        ) from None
    texts = ids.slice(len(prompt), ids.lengths - len(prompt))
    plan = plan_cuts([texts.lengths], budget, policy.truncation, policy.windows)
    return encoder.encode(Tokens(texts), plan=plan, template=template)
