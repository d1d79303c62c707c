from functools import cache

import numpy as np
import torch
import transformers

import hfpad
from tests import support


@cache
def _loaded(name):
    return hfpad.AutoTokenizer.from_pretrained(support.NAMES.get(name, name))


def auto(name="distilbert", policy=None):
    """A fresh hfpad.AutoTokenizer."""
    return _loaded(name).with_policy(policy)


def warmed(tok):
    """The tokenizer after it has made its vocabulary, as it does once it has seen enough text."""
    tok.mapper(hfpad.tasks.CausalLM())
    return tok


@cache
def byte_tokenizer_folder(root):
    transformers.ByT5Tokenizer().save_pretrained(root / "bytes")
    return str(root / "bytes")


def assert_same(actual, expected):
    """The same keys in the same order, and values that are equal in type too."""
    assert isinstance(actual, transformers.BatchEncoding)
    assert list(actual) == list(expected)
    for name, value in expected.items():
        assert type(actual[name]) is type(value), name
        if isinstance(value, np.ndarray | torch.Tensor):
            assert (actual[name].dtype, actual[name].shape) == (value.dtype, value.shape), name
        assert repr(_lists(actual[name])) == repr(_lists(value)), name


def _lists(value):
    if isinstance(value, np.ndarray) and value.dtype == object:
        return [row.tolist() for row in value]
    return value.tolist() if hasattr(value, "tolist") else value
