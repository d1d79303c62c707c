"""Real tokenizers, tiny models and real data for the tests."""

import os
from functools import cache
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import strategies as st

from hfpad import Policy, PolicyTokenizer

ROOT = Path(__file__).parent.parent
NAMES = {
    "distilbert": "distilbert/distilbert-base-uncased",
    "bert": "google-bert/bert-base-uncased",
    "gpt2": "distilbert/distilgpt2",
    "roberta": "FacebookAI/roberta-base",
    "xlmr": "FacebookAI/xlm-roberta-base",
    "t5": "google-t5/t5-small",
    "modernbert": "answerdotai/ModernBERT-base",
    "smollm": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
every_tokenizer = pytest.mark.parametrize("name", NAMES)
either_side = pytest.mark.parametrize("side", ["right", "left"])
expects_losses = pytest.mark.filterwarnings(r"ignore:[\d,]+ rows? in, [\d,]+ out;:hfpad.errors.HfpadWarning")
"""For a test that cuts or skips on purpose, or has text that a vocabulary cannot spell."""

SHORT = "Chai is life"
LONG = "The Mumbai local at rush hour is an experience nobody ever forgets"
TEXTS = [SHORT, LONG, "Yes", "It rained, and then it rained some more."]

PIECES = [
    *LONG.split(),
    *["tokenization", "1,024", "don't", "naïve", "e\u0301", "ﬁ", "İ", "ｶﾞ", "한국", "\u1112\u1161\u11ab", "中文", "ไทย"],
    *["😀", "👩\u200d🔬", " ", " ", " ", " ", "  ", "\n", "\t", "\u200b", "\x01", "\x7f", ".", "?"],
    *["[SEP]", "</s>", "<pad>", "<mask>", "<|endoftext|>", "<|im_end|>"],
]
any_text = st.one_of(st.lists(st.sampled_from(PIECES), max_size=40).map("".join), st.text(max_size=30))
texts = any_text.map(lambda text: text + "a")  # never without a token


@cache
def stock(name):
    """The transformers tokenizer, as the reference. Its pad token is EOS if it has none."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAMES[name])
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


@cache
def _loaded(name):
    return PolicyTokenizer.from_pretrained(NAMES[name])


def tok(name="distilbert", policy=None):
    """A fresh PolicyTokenizer that shares the loaded vocabulary."""
    return _loaded(name).with_policy(policy or Policy())


def plain_ids(name, text):
    return stock(name)(text, add_special_tokens=False, verbose=False)["input_ids"]


def data_file(name):
    path = Path(os.environ.get("HFPAD_DATA", ROOT.parent / "shared" / "data")) / name
    if not path.is_file():
        pytest.skip(f"{name} is not in HFPAD_DATA")
    return path


_ENCODER = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
_BERT = {**_ENCODER, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
_BART = {f"{part}_{key}": n for part in ("encoder", "decoder") for key, n in [("layers", 1), ("attention_heads", 2)]}
_TINY = {  # model type: its tokenizer, and its config
    "bert": ("bert", _BERT),
    "distilbert": ("distilbert", {"dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 32}),
    "roberta": ("roberta", {**_BERT, "max_position_embeddings": 514}),
    "mpnet": ("roberta", {**_BERT, "max_position_embeddings": 514}),
    "modernbert": ("modernbert", {**_ENCODER, "local_attention": 8, "pad_token_id": 50283}),
    "gpt2": ("gpt2", {"n_embd": 16, "n_layer": 2, "n_head": 2, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}),
    "llama": ("smollm", _ENCODER),
    "mistral": ("smollm", {**_ENCODER, "num_key_value_heads": 1, "sliding_window": 5}),
    "gemma2": ("smollm", {**_ENCODER, "num_key_value_heads": 1, "head_dim": 8, "sliding_window": 5}),
    "mixtral": ("smollm", {**_ENCODER, "num_key_value_heads": 1, "num_local_experts": 3, "output_router_logits": True}),
    "esm": ("bert", {**_ENCODER, "token_dropout": True, "mask_token_id": 103, "pad_token_id": 0}),
    "mamba": ("smollm", {"hidden_size": 16, "num_hidden_layers": 2, "state_size": 4}),
    "lfm2": ("smollm", {**_ENCODER, "num_key_value_heads": 2, "layer_types": ["conv", "full_attention"]}),
    "opt": ("roberta", {**_ENCODER, "ffn_dim": 32, "word_embed_proj_dim": 16}),
    "bloom": ("gpt2", {"hidden_size": 16, "n_layer": 2, "n_head": 2}),
    "xlnet": ("t5", {"d_model": 16, "n_layer": 2, "n_head": 2, "d_inner": 32}),
    "t5": (
        "t5",
        {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "decoder_start_token_id": 0, "dropout_rate": 0},
    ),
    "bart": ("roberta", {**_BART, "d_model": 16, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "dropout": 0}),
}


def tiny(kind, head="", policy=None, **overrides):
    """A random model, such as `tiny("gpt2", "ForCausalLM")`, and a tokenizer configured with it.

    The weights are large, so that a wrong position or a leak shows.
    """
    name, settings = _TINY[kind]
    settings = {"vocab_size": len(stock(name)), "initializer_range": 0.3, **settings, **overrides}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **settings)
    model = getattr(transformers, f"AutoModel{head}").from_config(config).eval()
    tokenizer = tok(name, policy)
    tokenizer.configure(model)
    return model, tokenizer


IS_LOWEST = transformers.__version__.startswith("5.6.")  # the release that `make test-lowest` installs


def skip_if_old(applies, reason):
    """For `make test-lowest`: skip a case that the lowest release of transformers itself lacks or gets wrong."""
    if applies and IS_LOWEST:
        pytest.skip(f"in transformers 5.6, {reason}")


def assert_close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(torch.as_tensor(actual), torch.as_tensor(expected), atol=tolerance, rtol=tolerance)


def short_of_memory(model, most, *, where="forward"):
    """Make a model run out of memory on more than so many cells. Returns the list of the sizes that failed.

    In the backward pass it fails at the embedding, when all other weights already have their gradients.
    """
    failures = []

    def fail(cells):
        if cells > most:
            failures.append(cells)
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    def watch(module, inputs, output):
        if where == "forward":
            fail(inputs[0].numel())
        elif output.requires_grad:
            output.register_hook(lambda gradient: fail(inputs[0].numel()))

    model.get_input_embeddings().register_forward_hook(watch)
    return failures
