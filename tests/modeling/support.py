"""What the tests of the probe share."""

import contextlib
import warnings

import torch

from hfpad import HfpadWarning, Padding, Policy, PolicyTokenizer
from tests.modeling.families import word_tokenizer


def configured(model, policy=None, *, side=None, tokenizer=None):
    tok = PolicyTokenizer(tokenizer or word_tokenizer(), policy or Policy(padding=Padding(side=side)))
    tok.configure(model)
    return tok


@torch.no_grad()
def alone(model, texts, tokenizer=None):
    """The logits of each text by itself, in stock code."""
    return torch.cat([model(**(tokenizer or word_tokenizer())([text], return_tensors="pt")).logits for text in texts])


def scores_of(results):
    return [list(result["scores"].values()) for result in results]


@contextlib.contextmanager
def no_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error", HfpadWarning)
        yield


@contextlib.contextmanager
def forward_passes(model):
    """The shape of each batch that reaches the model's embedding."""
    shapes = []
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, args: shapes.append(tuple(args[0].shape))):
        yield shapes
