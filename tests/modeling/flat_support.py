"""What the tests of `padding_free` share: examples, and what a model makes of each alone."""

import contextlib

import numpy as np
import torch
import transformers

from hfpad import _compat
from hfpad.modeling.padding_free import varlen
from tests.support import assert_close

_TRUNK = list(range(10, 34))
TREE = [  # Nested branches, equal rows, a row that ends inside another, and one that shares nothing.
    {"input_ids": ids}
    for ids in (
        [*_TRUNK[:15], 70, 71, 72, 73],
        _TRUNK,
        [90, 91, 92],
        _TRUNK[:9],
        [*_TRUNK[:15], 70, 71, 80],
        _TRUNK,
        [*_TRUNK[:6], *range(50, 66)],
    )
]


def examples(lengths=(13, 1, 40, 7, 13, 2), vocabulary=1000):
    rng = np.random.default_rng(0)
    return [{"input_ids": rng.integers(5, vocabulary, length).tolist()} for length in lengths]


def flat(rows):
    """A flat batch, made by stock code."""
    return dict(transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)(rows))


def padded(rows, side="right"):
    """A padded batch, in which no row's first token is a target."""

    def pad(rows, value):
        tensors = [torch.tensor(row) for row in rows]
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=value, padding_side=side)

    ids = [row["input_ids"] for row in rows]
    labels = [[-100, *row.get("labels", row["input_ids"])[1:]] for row in rows]
    mask = [[1] * len(row) for row in ids]
    return {"input_ids": pad(ids, 1), "attention_mask": pad(mask, 0), "labels": pad(labels, -100)}


def alone(model, rows):
    return [model(torch.tensor([row["input_ids"]], device=model.device)) for row in rows]


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters() if parameter.grad is not None])


def causal_reference(model, rows):
    """The logits of the examples alone, their mean loss over all targets, and its gradient."""
    logits = [output.logits[0] for output in alone(model, rows)]
    targets = [token for row in rows for token in row.get("labels", row["input_ids"])[1:]]
    targets = torch.tensor(targets, device=model.device)
    loss = torch.nn.functional.cross_entropy(torch.cat([each[:-1] for each in logits]).float(), targets)
    return torch.cat(logits), loss, gradients(model, loss)


def assert_flat_equals(reference, model, batch, tolerance=1e-4):
    """The batch may also be a padded one, which the model flattens."""
    output = model(**batch)
    logits = output.logits[batch["attention_mask"] == 1] if "attention_mask" in batch else output.logits[0]
    for actual, expected in zip((logits, output.loss, gradients(model, output.loss)), reference, strict=True):
        assert_close(actual, expected, tolerance)


@contextlib.contextmanager
def embedded_shapes(model):
    """The shape of each batch that is embedded."""
    shapes = []
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, args: shapes.append(tuple(args[0].shape))):
        yield shapes


def distinct_tokens(rows):
    return len({tuple(row["input_ids"][: stop + 1]) for row in rows for stop in range(len(row["input_ids"]))})


def attend_apart(query, key, value, query_bounds, key_bounds, scale):
    """Causal attention over `(tokens, heads, size)`, in which a sequence's queries are its last tokens."""
    outputs, sizes = [], [bounds.diff().tolist() for bounds in (query_bounds, key_bounds, key_bounds)]
    for parts in zip(*map(torch.Tensor.split, (query, key, value), sizes), strict=True):
        mask = torch.ones(len(parts[0]), len(parts[1]), dtype=torch.bool).tril(len(parts[1]) - len(parts[0]))
        heads = (part.transpose(0, 1) for part in parts)
        outputs.append(torch.nn.functional.scaled_dot_product_attention(*heads, mask, scale=scale, enable_gqa=True))
    return torch.cat(outputs, 1).transpose(0, 1)


def use_kernel(monkeypatch, kernel):
    """Have a function take the place of the GPU's variable-length kernel, in any precision."""
    monkeypatch.setattr(_compat, "varlen_attention", kernel)
    monkeypatch.setattr(varlen, "_is_built_for", lambda device: True)
    monkeypatch.setattr(varlen, "_DTYPES", (*varlen._DTYPES, torch.float32))
