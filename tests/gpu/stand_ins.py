"""Slow and obvious attention, behind the real signatures of kernels that cannot run everywhere."""

import contextlib
from itertools import pairwise
from unittest import mock

import torch
from transformers import modeling_flash_attention_utils as flash_utils

from hfpad.modeling.padding_free import varlen


def _weights(query, key, query_bounds, key_bounds, is_causal, scale, left, right):
    """The softmax as `(heads, queries, keys)`. As in FlashAttention, a sequence's queries are its last tokens."""
    is_seen = torch.zeros(len(query), len(key), dtype=torch.bool, device=query.device)
    for rows, columns in zip(pairwise(query_bounds.tolist()), pairwise(key_bounds.tolist()), strict=True):
        block = is_seen[slice(*rows), slice(*columns)].fill_(True)
        borrowed = block.shape[1] - block.shape[0]
        if is_causal or right >= 0:
            block.tril_(borrowed + (0 if is_causal else right))
        if left >= 0:
            block.triu_(borrowed - left)
    scores = _by_head(query, query) @ _by_head(key, query).mT * (scale or query.shape[-1] ** -0.5)
    return scores.masked_fill(~is_seen, -torch.inf).softmax(-1)


def _by_head(states, query):
    return states.float().repeat_interleave(query.shape[1] // states.shape[1], 1).transpose(0, 1)


def _kept(shape, dropout, seed):
    return (torch.rand(shape, generator=torch.Generator().manual_seed(int(seed))) >= dropout) / (1 - dropout)


def _forward(query, key, value, bounds_q, bounds_k, max_q, max_k, dropout, is_causal, _, *, scale=None, **window):
    assert query.dtype == key.dtype == value.dtype
    assert query.dtype in (torch.float16, torch.bfloat16)
    assert query.shape[-1] % 8 == query.shape[1] % key.shape[1] == 0
    for states, bounds, most in ((query, bounds_q, max_q), (key, bounds_k, max_k), (value, bounds_k, max_k)):
        assert (states.stride(-1), bounds.dtype, bounds[0], bounds[-1]) == (1, torch.int32, 0, len(states))
        assert bounds.diff().max() <= most
    seed = torch.randint(2**31, ()) if dropout else torch.tensor(0)
    with torch.autocast("cpu", enabled=False):
        weights = _weights(query, key, bounds_q, bounds_k, is_causal, scale, *_sides(window))
        weights = weights * _kept(weights.shape, dropout, seed) if dropout else weights
        output = (weights @ _by_head(value, query)).transpose(0, 1).to(query.dtype).contiguous()
    return output, torch.empty(0), seed, torch.empty(0), torch.empty(0)


def _backward(of_output, query, key, value, _, __, bounds_q, bounds_k, *rest, scale=None, **window):
    _, _, dropout, is_causal, seed, _ = rest
    with torch.autocast("cpu", enabled=False):
        weights = _weights(query, key, bounds_q, bounds_k, is_causal, scale, *_sides(window))
        kept, of_output = _kept(weights.shape, dropout, seed) if dropout else 1, _by_head(of_output, query)
        of_weights = of_output @ _by_head(value, query).mT * kept
        of_scores = weights * (of_weights - (weights * of_weights).sum(-1, keepdim=True))
        of_scores *= scale or query.shape[-1] ** -0.5
        by_head = (
            of_scores @ _by_head(key, query),
            of_scores.mT @ _by_head(query, query),
            (weights * kept).mT @ of_output,
        )
    return tuple(
        gradient.transpose(0, 1).unflatten(1, (states.shape[1], -1)).sum(2).to(states.dtype)
        for gradient, states in zip(by_head, (query, key, value), strict=True)
    )


def _sides(window):
    return window.get("window_size_left", -1), window.get("window_size_right", -1)


@contextlib.contextmanager
def kernel_on_cpu():
    """Give torch's FlashAttention operators a CPU kernel. Their schemas and their derivative stay torch's own."""
    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        mock.patch.object(varlen, "_is_built_for", return_value=True),
    ):
        library.impl("_flash_attention_forward", _forward, "CPU")
        library.impl("_flash_attention_backward", _backward, "CPU")
        varlen.slides_rightly.cache_clear()
        yield


def flash_attn_varlen_func(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    deterministic=False,
):
    assert not dropout_p
    assert (cu_seqlens_q[-1], cu_seqlens_k[-1], len(v)) == (len(q), len(k), len(k))
    assert cu_seqlens_q.diff().max() <= max_seqlen_q
    assert cu_seqlens_k.diff().max() <= max_seqlen_k
    weights = _weights(q, k, cu_seqlens_q, cu_seqlens_k, causal, softmax_scale, *window_size)
    return (weights @ _by_head(v, q)).transpose(0, 1).to(q.dtype).contiguous()


def flash_attn_func(q, k, v, **options):
    bounds = [torch.arange(len(each) + 1) * each.shape[1] for each in (q, k)]
    rows = (each.flatten(0, 1) for each in (q, k, v))
    return flash_attn_varlen_func(*rows, *bounds, q.shape[1], k.shape[1], **options).view(q.shape)


@contextlib.contextmanager
def flash_attn_installed():
    """Stand in for the package `flash-attn`. All of transformers' own code around its functions runs."""
    functions = flash_attn_func, flash_attn_varlen_func, None, flash_utils._pad_input, flash_utils._unpad_input
    with mock.patch.dict(vars(flash_utils), _lazy_imports=lambda *_, **__: functions, _loaded_implementation=None):
        yield
