"""What the tests of the probe share."""

import contextlib
import logging
import warnings
from unittest import mock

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


def generated_alone(model, prompt, **options):
    """The ids that stock code generates after a list of ids, and their log-probabilities."""
    ids = torch.tensor([prompt])
    options = {**options, "tokenizer": word_tokenizer(), "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)
    new = output.sequences[0, 1 if model.config.is_encoder_decoder else len(prompt) :].tolist()
    return {
        "ids": new,
        "logprobs": [float(step[0].log_softmax(-1)[n]) for step, n in zip(output.logits, new, strict=False)],
    }


@contextlib.contextmanager
def stock_loop_reasons():
    """Why `hfpad.generate` went through `model.generate`, each time that it did."""
    reasons = []

    def hear(message, *args, **_):
        if "through model.generate" in message:
            reasons.append(args[-1])

    with mock.patch.object(logging.getLogger("hfpad"), "info", hear):
        yield reasons
