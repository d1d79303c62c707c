"""Models and rows that need no download, and what the models make of each row alone."""

import contextlib
import copy
import os
from functools import cache
from typing import NamedTuple

import datasets
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers

import hfpad
from tests.modeling.families import END, START, WORDS, word_tokenizer

DEVICE = torch.device(os.environ.get("HFPAD_TEST_DEVICE") or ("cuda" if torch.cuda.is_available() else "cpu"))
LAYERS, WINDOW = 2, 24
FLOOR = 1e-4 if DEVICE.type == "cpu" else 3e-3  # the error of float32. A GPU convolves it in TF32.
FREE = hfpad.Policy(padding=hfpad.Padding("free"))

needs_gpu = pytest.mark.skipif(DEVICE.type == "cpu", reason="it means nothing on a CPU")
needs_kernel = pytest.mark.skipif(
    DEVICE.type == "cuda" and torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 0),
    reason="FlashAttention needs compute capability 8.0",
)
either_dtype = pytest.mark.parametrize("precision", ["float32", pytest.param("bfloat16", marks=needs_kernel)])

_SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "max_position_embeddings": 1024}
_GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
_BY_KIND = {
    "llama": _GROUPED,
    "mistral": {**_GROUPED, "sliding_window": WINDOW},
    "mixtral": {**_GROUPED, "num_local_experts": 2, "num_experts_per_tok": 2, "experts_implementation": "eager"},
    "lfm2": {"num_key_value_heads": 2, "layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
    "gpt2": {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0},
    "bert": {"attention_probs_dropout_prob": 0.0, "hidden_dropout_prob": 0.0},
    "modernbert": {"local_attention": WINDOW, "global_attn_every_n_layers": 2, "cls_token_id": 0, "sep_token_id": 2},
}


def tokenizer(policy=None):
    return hfpad.PolicyTokenizer(word_tokenizer(), policy)


@cache
def _original(kind, **settings):
    ids = {
        "vocab_size": WORDS,
        "pad_token_id": word_tokenizer().pad_token_id,
        "bos_token_id": START,
        "eos_token_id": END,
    }
    settings = {**_SIZES, **ids, "num_hidden_layers": LAYERS, "initializer_range": 0.1, **_BY_KIND[kind], **settings}
    if kind == "lfm2":
        settings["layer_types"] = settings["layer_types"] * (settings["num_hidden_layers"] // 2)
    auto = transformers.AutoModelForMaskedLM if "bert" in kind else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    model = auto.from_config(transformers.AutoConfig.for_model(kind, **settings)).eval()
    for weight in model.parameters():  # so that a model in bfloat16 has the very same weights
        weight.data = weight.data.bfloat16().float()
    return model.to(DEVICE)


def build(kind, precision="float32", **settings):
    """A random language model on the device. Under a precision such as "autocast bfloat16" it stays in float32."""
    model = copy.deepcopy(_original(kind, **settings))
    for weight in model.parameters() if precision == "bfloat16" else ():  # As in `from_pretrained`, buffers stay.
        weight.data = weight.data.bfloat16()
    return model


@cache
def _tried(kind, precision):
    return hfpad.padding_free(build(kind, precision), share_prefixes=True)


def flat_model(kind, precision="float32"):
    """A model that went through `padding_free`, and shares prefixes if it can."""
    return copy.deepcopy(_tried(kind, precision))


def autocast(precision):
    is_on, dtype = precision.startswith("autocast"), getattr(torch, precision.split()[-1])
    return torch.autocast(DEVICE.type, dtype) if is_on else contextlib.nullcontext()


def random_rows(*lengths, prefix=0):
    """Rows of ids, as tuples. They begin with the same `prefix` tokens."""
    rng = np.random.default_rng(0)
    start = rng.integers(5, WORDS, prefix).tolist()
    return tuple((*start, *rng.integers(5, WORDS, length).tolist()) for length in lengths)


ROWS = random_rows(13, 2, 140, 7, 13, 40)  # Kernels work in tiles of up to 128 tokens.
_TRUNK = ROWS[2]
TREE = ((*_TRUNK[:90], 7, 8, 9), _TRUNK, ROWS[0], _TRUNK[:50], (*_TRUNK[:90], 7, 11), (*_TRUNK[:130], 5), _TRUNK)


def labelled(rows):
    """Rows whose first third is a prompt."""
    return [{"input_ids": list(ids), "labels": [-100] * (n := len(ids) // 3 + 1) + list(ids[n:])} for ids in rows]


def collated(rows, policy=FREE, task="causal_lm"):
    return hfpad.Collator(tokenizer(policy), task=task)(labelled(rows)).to(DEVICE)


class Result(NamedTuple):
    """The logits of the real tokens, which a Trainer does not give; the mean loss over all targets; its gradient."""

    logits: torch.Tensor | None
    loss: torch.Tensor
    gradient: torch.Tensor


def gradient_of(model):
    return torch.cat([each.grad.flatten().float() for each in model.parameters() if each.grad is not None])


def run(model, batch, precision="float32", **options):
    """One forward and backward pass."""
    model.zero_grad()
    with autocast(precision):
        output = model(**batch, **options)
    output.loss.backward()
    logits = output.logits[batch["attention_mask"] == 1] if "attention_mask" in batch else output.logits[0]
    return Result(logits.detach(), output.loss.detach(), gradient_of(model))


@cache
def alone(kind, rows, precision="float32", **settings):
    """What stock code makes of each row by itself."""
    model, shift = build(kind, precision, **settings), int("bert" not in kind)
    with autocast(precision):
        logits = [model(torch.tensor([ids], device=DEVICE)).logits[0].float() for ids in rows]
    targets = torch.tensor([label for row in labelled(rows) for label in row["labels"][shift:]], device=DEVICE)
    loss = F.cross_entropy(torch.cat([each[: len(each) - shift] for each in logits]), targets)
    loss.backward()
    return Result(torch.cat(logits).detach(), loss.detach(), gradient_of(model))


def distance(actual, expected):
    """The size of the error, over that of the values."""
    actual, expected = (torch.as_tensor(each).detach().cpu().double() for each in (actual, expected))
    assert actual.shape == expected.shape
    return float((actual - expected).norm() / expected.norm())


def assert_rounding(actual, exact, rounded, floor=FLOOR):
    """An answer is no more than three times as far from the `exact` one, in float32, as stock's in its precision."""
    assert distance(actual, exact) <= 3 * distance(rounded, exact) + floor


def assert_as_alone(result, kind, rows, precision="float32", **settings):
    exact, rounded = alone(kind, rows, "float32", **settings), alone(kind, rows, precision, **settings)
    if result.logits is not None:
        assert_rounding(result.logits, exact.logits, rounded.logits)
    assert_rounding(result.gradient, exact.gradient, rounded.gradient)
    # One number may come out right by luck, and a model may round its own to 16 bits.
    assert_rounding(result.loss, exact.loss, rounded.loss, FLOOR if precision == "float32" else 1e-2)


class _Gradient(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        self.value = gradient_of(model)


def trainer_for(model, rows, folder, policy=FREE, precision="float32", *, kind=hfpad.Trainer, args=None, **options):
    """A Trainer that takes one step over all these rows, and leaves the weights as they are."""
    args = {
        "per_device_train_batch_size": len(rows),
        "per_device_eval_batch_size": len(rows),
        "max_steps": 1,
        **(args or {}),
    }
    args |= {"bf16": precision == "autocast bfloat16", "fp16": precision == "autocast float16"}
    args |= {"learning_rate": 0.0, "optim": "sgd", "max_grad_norm": 1e9, "use_cpu": DEVICE.type == "cpu"}
    args = transformers.TrainingArguments(folder, report_to=[], save_strategy="no", disable_tqdm=True, **args)
    args._n_gpu = min(args.n_gpu, 1)  # and no DataParallel
    dataset = datasets.Dataset.from_list(list(rows) if isinstance(rows[0], dict) else labelled(rows))
    sets = {"train_dataset": dataset, "eval_dataset": dataset}
    return kind(model, args, **{**sets, "processing_class": tokenizer(policy), **options})


def trained(trainer):
    trainer.add_callback(gradient := _Gradient())
    loss = trainer.train().training_loss
    return Result(None, torch.tensor(loss), gradient.value)
