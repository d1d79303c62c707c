"""Hybrids without padding: convolutions, state spaces and linear attention see one sequence at a time."""

import copy
import functools
import sys

import peft
import pytest
import torch
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

import hfpad
from hfpad import HfpadError, Padding, Policy, PolicyTokenizer, padding_free
from tests.modeling.families import WORDS, build, word_tokenizer
from tests.modeling.flat_support import alone, assert_flat_equals, causal_reference, examples, flat, gradients, padded
from tests.support import assert_close, skip_if_old
from tests.training.jobs import arguments, weights

HYBRIDS = ["qwen3_5_text", "qwen3_next", "lfm2", "granitemoehybrid", "falcon_h1", "nemotron_h", "jamba", "minimax"]
ROWS = examples((13, 1, 20, 7, 13, 2), WORDS)


@pytest.mark.parametrize("kind", [*HYBRIDS, "recurrent_gemma"])
def test_logits_loss_and_gradients_under_gradient_checkpointing(kind):
    skip_if_old(kind == "nemotron_h", "it has no gradient checkpointing")
    skip_if_old(kind == "recurrent_gemma", "its attention cannot be replaced, so it is refused")
    model = build(kind, "CausalLM", use_cache=False)
    reference = causal_reference(model, ROWS)
    padding_free(model).train().gradient_checkpointing_enable()
    assert_flat_equals(reference, model, flat(ROWS))


@pytest.mark.parametrize("way", ["reentrant", "torch's wrapper, as under FSDP"])
def test_any_checkpointing_with_two_batches_in_flight(way):
    model = build("lfm2", "CausalLM")
    reference = causal_reference(model, ROWS)
    padding_free(model).train()
    if way == "reentrant":
        model.gradient_checkpointing_enable({"use_reentrant": True})
    else:
        apply_activation_checkpointing(model, check_fn=lambda module: module in list(model.model.layers))
    loss, _ = model(**flat(ROWS)).loss, model(**flat(examples([30, 26], WORDS)))
    assert_close(gradients(model, loss), reference[2])


def test_a_classifier_takes_padded_batches():
    model = build("jamba", "SequenceClassification")
    expected = torch.cat([output.logits for output in alone(model, ROWS)])
    assert_close(padding_free(model)(**{**padded(ROWS, "left"), "labels": None}).logits, expected)


def test_it_still_generates_and_can_be_undone():
    model, batch = build("lfm2", "CausalLM"), padded(ROWS, "left")
    del batch["labels"]
    expected = model.generate(**batch, max_new_tokens=3)
    assert torch.equal(padding_free(model).generate(**batch, max_new_tokens=3), expected)
    padding_free(model, enabled=False)
    assert not any("forward" in vars(module) for module in model.modules())


def test_lora_in_a_mixer():
    config = peft.LoraConfig(target_modules=["in_proj", "q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(build("lfm2", "CausalLM"), config)
    assert_flat_equals(causal_reference(model, ROWS), copy.deepcopy(padding_free(model)), flat(ROWS))


@pytest.mark.parametrize("flaw", [None, "ignores the boundaries", "in training only", "in the backward pass only"])
def test_boundaries_go_to_a_mixers_kernel_if_it_honours_them(flaw, monkeypatch):
    """With a stand-in for `causal_conv1d`, which needs a GPU."""
    skip_if_old(True, "the kernel is never called on a CPU")
    model, widths = build("lfm2", "CausalLM"), []
    reference, file = causal_reference(model, ROWS), sys.modules[type(model).__module__]
    convolve = file.causal_conv1d_fn

    def kernel(states, *args, seq_idx=None, **_):
        widths.append(states.shape[-1])
        whole = convolve(states, *args)
        is_training = model.model.layers[0].conv.training
        if seq_idx is None or flaw == "ignores the boundaries" or (flaw == "in training only" and is_training):
            return whole
        apart = torch.cat([convolve(part, *args) for part in states.split(seq_idx[0].bincount().tolist(), -1)], -1)
        return whole + (apart - whole).detach() if flaw else apart

    monkeypatch.setattr(file, "causal_conv1d_fn", kernel)
    padding_free(model).train()
    widths.clear()
    assert_flat_equals(reference, model, flat(ROWS))
    assert max(widths) == (20 if flaw else 56)


@pytest.mark.parametrize("way", ["a new forward", "a wrapper around hfpad's"])
def test_a_mixer_that_was_replaced_afterwards_still_keeps_sequences_apart(way):
    model = build("lfm2", "CausalLM")
    reference, mixer = causal_reference(model, ROWS), padding_free(model).model.layers[0].conv
    mixer.forward = type(mixer).forward.__get__(mixer) if way == "a new forward" else functools.partial(mixer.forward)
    assert_flat_equals(reference, model, flat(ROWS))
    assert_flat_equals(reference, copy.deepcopy(model), flat(ROWS))


def test_a_loaded_hybrid_trains_though_each_change_of_mode_sets_its_kernels_anew(tmp_path):
    built = build("qwen3_5_text", "CausalLM")
    built.save_pretrained(tmp_path)
    reference = causal_reference(built, ROWS)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).train()
    mode = getattr(model, "kernels_mode", None)
    assert getattr(padding_free(model), "kernels_mode", None) == mode
    for is_training in (False, True):
        assert_flat_equals(reference, model.train(is_training), flat(ROWS))

    tok = PolicyTokenizer(word_tokenizer(), Policy(padding=Padding("free")))
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    args = arguments(tmp_path, per_device_train_batch_size=len(ROWS))
    hfpad.Trainer(model, args, train_dataset=ROWS, processing_class=tok, task="causal_lm").train()
    assert_close((weights(built) - weights(model)) / args.learning_rate, reference[2])


def test_zero_3_is_refused_where_ranks_would_make_unequal_numbers_of_calls(monkeypatch):
    hybrid, plain = build("lfm2", "CausalLM"), build("llama", "CausalLM")
    monkeypatch.setattr(transformers.integrations, "is_deepspeed_zero3_enabled", lambda: True)
    padding_free(plain)
    with pytest.raises(HfpadError, match="ZeRO-3"):
        padding_free(hybrid)
