"""Padded, flat and shared-prefix passes give what each row gives alone, on the kernel that is meant for them."""

import pytest
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

import hfpad
from hfpad import _compat, padding_free
from hfpad.modeling.cudnn import without_cudnn
from hfpad.modeling.padding_free import attention, varlen
from tests.gpu.support import (
    DEVICE,
    LAYERS,
    ROWS,
    TREE,
    WINDOW,
    alone,
    assert_as_alone,
    build,
    collated,
    distance,
    either_dtype,
    flat_model,
    labelled,
    needs_kernel,
    run,
)
from tests.gpu.watching import VARLEN, Kernels
from tests.modeling.families import word_tokenizer
from tests.modeling.flat_support import distinct_tokens

PADDED = hfpad.Policy()


def watched(model, batch, precision="float32", **options):
    with Kernels() as kernels:
        return run(model, batch, precision, **options), kernels


def windows_of(kernels):
    assert set(kernels.names) == {VARLEN}
    return [(call.options["window_size_left"], call.options["window_size_right"]) for call in kernels.calls]


@either_dtype
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_padded_batch(side, precision):
    tok = hfpad.PolicyTokenizer(word_tokenizer(), hfpad.Policy(padding=hfpad.Padding(side=side)))
    tok.configure(model := build("gpt2", precision))
    batch = hfpad.Collator(tok, task="causal_lm")(labelled(ROWS)).to(DEVICE)
    assert_as_alone(run(model, batch), "gpt2", ROWS, precision)


@either_dtype
@pytest.mark.parametrize("rows", [ROWS, TREE], ids=["flat", "shared"])
@pytest.mark.parametrize(("kind", "window"), [("llama", (-1, 0)), ("mistral", (WINDOW - 1, 0))])
def test_a_decoder(kind, window, rows, precision):
    result, kernels = watched(flat_model(kind, precision), collated(rows))
    assert_as_alone(result, kind, rows, precision)
    assert not kernels.plans
    if precision == "float32":
        assert VARLEN not in kernels.names
        return
    assert windows_of(kernels) == [window] * LAYERS
    query, key = kernels.calls[0].arguments[:2]
    assert len(query) == (distinct_tokens(labelled(rows)) if rows is TREE else sum(map(len, rows)))
    assert key.shape[1] == 2  # Grouped keys are not repeated.


@either_dtype
@pytest.mark.parametrize(("kind", "window"), [("bert", (-1, -1)), ("modernbert", (WINDOW // 2, WINDOW // 2))])
def test_an_encoder(kind, window, precision):
    result, kernels = watched(padding_free(build(kind, precision)), collated(ROWS, PADDED, None))
    assert_as_alone(result, kind, ROWS, precision)
    assert not kernels.plans
    assert VARLEN not in kernels.names if precision == "float32" else windows_of(kernels) == [(-1, -1), window]


@either_dtype
def test_a_hybrid(precision):
    result, kernels = watched(flat_model("lfm2", precision), collated(ROWS))
    assert_as_alone(result, "lfm2", ROWS, precision)
    assert kernels.names.count(VARLEN) == (precision == "bfloat16")


@needs_kernel
def test_these_comparisons_would_notice_a_leak_in_bfloat16():
    batch = collated(ROWS)
    one_sequence = {
        "input_ids": batch["input_ids"] + 0,
        "labels": batch["labels"],
        "position_ids": batch["position_ids"],
    }
    leaking = run(build("llama", "bfloat16"), one_sequence | {"attention_mask": torch.ones_like(batch["labels"])})
    exact, rounded = alone("llama", ROWS), alone("llama", ROWS, "bfloat16")
    assert distance(leaking.logits, exact.logits) > 10 * distance(rounded.logits, exact.logits)
    assert distance(leaking.gradient, exact.gradient) > 10 * distance(rounded.gradient, exact.gradient)


@needs_kernel
@pytest.mark.parametrize("precision", ["autocast bfloat16", "autocast float16"])
def test_autocast_reaches_the_kernel(precision):
    result, kernels = watched(flat_model("llama"), collated(TREE), precision)
    assert_as_alone(result, "llama", TREE, precision)
    assert kernels.names == [VARLEN] * LAYERS


@needs_kernel
def test_switches_that_attention_ignores_do_not_cost_the_kernel():
    model = padding_free(build("mixtral", "bfloat16", router_aux_loss_coef=0.0))
    result, kernels = watched(model, collated(ROWS), output_router_logits=True, output_hidden_states=True)
    assert_as_alone(result, "mixtral", ROWS, "bfloat16", router_aux_loss_coef=0.0)
    assert kernels.names == [VARLEN] * LAYERS


@needs_kernel
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_dropout_is_the_kernels_own_and_checkpointing_repeats_it(is_reentrant):
    model, batch = flat_model("llama", "bfloat16").train(), collated(ROWS)
    for layer in model.model.layers:
        layer.self_attn.attention_dropout = 0.5
    torch.manual_seed(0)
    plain, kernels = watched(model, batch)
    assert [(call.name, call.arguments[7]) for call in kernels.calls] == [(VARLEN, 0.5)] * LAYERS
    assert distance(plain.logits, alone("llama", ROWS).logits) > 0.1
    model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    torch.manual_seed(0)
    again, kernels = watched(model, batch)
    assert kernels.names == [VARLEN] * 2 * LAYERS
    assert distance(again.gradient, plain.gradient) < 0.02


@needs_kernel
def test_a_kernel_that_ignores_windows_is_not_given_one(monkeypatch):
    kernel = _compat.varlen_attention
    monkeypatch.setattr(
        _compat, "varlen_attention", lambda *args, window, **rest: kernel(*args, window=(-1, 0), **rest)
    )
    monkeypatch.setattr(attention, "slides_rightly", varlen.slides_rightly.__wrapped__)
    result, kernels = watched(flat_model("mistral", "bfloat16"), collated(ROWS))
    assert_as_alone(result, "mistral", ROWS, "bfloat16")
    assert all(len(call.arguments[0]) < 8 for call in kernels.calls if call.name == VARLEN)


@needs_kernel
def test_attention_in_chunks_is_not_taken_for_a_window(monkeypatch):
    chunked = transformers.masking_utils.create_chunked_causal_mask
    monkeypatch.setattr(transformers.models.mistral.modeling_mistral, "create_sliding_window_causal_mask", chunked)
    result, kernels = watched(padding_free(build("mistral", "bfloat16", attention_chunk_size=WINDOW)), collated(ROWS))
    assert_as_alone(result, "mistral", ROWS, "bfloat16", attention_chunk_size=WINDOW)
    assert VARLEN not in kernels.names


@needs_kernel
def test_a_users_choice_of_kernels_holds():
    model = flat_model("llama", "bfloat16")
    with sdpa_kernel(SDPBackend.MATH):
        result, kernels = watched(model, collated(ROWS))
    assert_as_alone(result, "llama", ROWS, "bfloat16")
    assert kernels.names == []
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION), without_cudnn():
        assert torch.backends.cuda.cudnn_sdp_enabled()
