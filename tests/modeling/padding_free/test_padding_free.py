"""A model without padding gives each example what it gives alone, or is refused."""

import copy
import pickle
import sys
from itertools import product

import peft
import pytest
import torch
import transformers

from hfpad import Collator, HfpadError, Padding, Policy, padding_free
from hfpad.modeling.padding_free import flat_probe
from tests.modeling.flat_support import alone, assert_flat_equals, causal_reference, examples, gradients
from tests.support import TEXTS, assert_close, tiny

FREE = Policy(padding=Padding("free"))
DECODERS = ["llama", "gpt2", "mistral", "opt"]
ENCODERS = ["bert", "distilbert", "roberta", "modernbert"]
either_attention = pytest.mark.parametrize("base", ["sdpa", "eager"])


@pytest.mark.parametrize(("kind", "base"), [*product(DECODERS, ["sdpa", "eager"]), ("gemma2", "eager")])
def test_a_decoders_logits_loss_and_gradients(kind, base):
    model, tokenizer = tiny(kind, "ForCausalLM", FREE, attn_implementation=base)
    reference, batch = causal_reference(model, examples()), Collator(tokenizer, task="causal_lm")(examples())
    assert batch["input_ids"].shape == (1, 76)
    assert_flat_equals(reference, padding_free(model), batch)


@either_attention
@pytest.mark.parametrize("kind", ENCODERS)
def test_an_encoders_logits_loss_and_gradients(kind, base):
    model, tokenizer = tiny(kind, "ForSequenceClassification", FREE, attn_implementation=base)
    rows = [{**row, "labels": number % 2} for number, row in enumerate(examples())]
    logits = torch.cat([output.logits for output in alone(model, rows)])
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor([row["labels"] for row in rows]))
    expected = gradients(model, loss)

    padding_free(model)
    shapes = []
    model.get_input_embeddings().register_forward_hook(lambda _, args, output: shapes.append(output.shape[:2]))
    output = model(**Collator(tokenizer)(rows))
    assert shapes == [(1, 76)]
    assert_close(output.logits, logits)
    assert_close(output.loss, loss)
    assert_close(gradients(model, output.loss), expected)


@pytest.mark.parametrize(
    ("kind", "head", "side"),
    [
        ("bert", "", "left"),
        ("roberta", "", "left"),
        ("roberta", "ForTokenClassification", "right"),
        ("distilbert", "ForQuestionAnswering", "right"),
        ("modernbert", "ForMaskedLM", "right"),
        ("llama", "ForTokenClassification", "left"),
    ],
)
def test_every_head_takes_padded_batches(kind, head, side):
    model, tokenizer = tiny(kind, head, Policy(padding=Padding("free", side=side)))
    expected = [model(**tokenizer(text, "Why?"))[0][0] for text in TEXTS]
    batch = tokenizer(TEXTS, ["Why?"] * len(TEXTS))
    assert_close(padding_free(model)(**batch)[0][batch["attention_mask"] == 1], torch.cat(expected))


def test_multiple_choice():
    model, tokenizer = tiny("bert", "ForMultipleChoice", FREE)
    batch = Collator(tokenizer)([{"input_ids": [[5, 6, 7], [8]]}, {"input_ids": [[9], [5, 6]]}])
    assert_close(model(**batch).logits, padding_free(model)(**batch).logits)


@pytest.mark.parametrize("kind", [*ENCODERS, "llama", "mistral"])
@pytest.mark.parametrize("with_mask", [False, True])
def test_position_ids_that_restart_are_enough(kind, with_mask):
    model, _ = tiny(kind)
    rows = examples()
    expected = torch.cat([output[0] for output in alone(model, rows)], 1)
    batch = transformers.DataCollatorWithFlattening()(rows)
    batch = {name: batch[name] for name in ("input_ids", "position_ids")}
    mask = {"attention_mask": torch.ones_like(batch["input_ids"])} if with_mask else {}
    assert_close(padding_free(model)(**batch, **mask)[0], expected)


def test_a_window_longer_than_the_probe():
    model, tokenizer = tiny("mistral", "", FREE, sliding_window=100)
    rows = examples([150, 30, 120])
    expected = torch.cat([output[0] for output in alone(model, rows)], 1)
    assert_close(padding_free(model)(**Collator(tokenizer)(rows))[0], expected)


@pytest.mark.parametrize("kind", ["mamba", "bloom", "t5", "mpnet", "esm"])
def test_a_model_that_would_leak_is_refused_and_restored(kind):
    head = {"t5": "ForSeq2SeqLM", "mpnet": "", "esm": ""}.get(kind, "ForCausalLM")
    model, _ = tiny(kind, head, initializer_range=0.02)
    before = model.config._attn_implementation
    with pytest.raises(HfpadError, match="length grouping"):
        padding_free(model.train())
    assert model.training
    assert model.config._attn_implementation == before
    assert not any("forward" in vars(module) for module in model.modules())


def test_a_model_that_counts_special_tokens_over_the_row_is_caught(monkeypatch):
    monkeypatch.setattr(sys.modules[padding_free.__module__], "_UNSEEN", {})
    with pytest.raises(HfpadError, match="outputs differ"):
        padding_free(tiny("esm")[0])


def test_a_mixture_of_experts_with_its_auxiliary_loss():
    model, tokenizer = tiny("mixtral", "ForCausalLM", FREE)
    expected = torch.cat([output.logits for output in alone(model, examples())], 1)
    assert_close(padding_free(model)(**Collator(tokenizer)(examples())).logits, expected)


def test_an_argument_at_its_default_is_no_obstacle():
    model, tokenizer = tiny("llama", policy=FREE)
    expected, forward = torch.cat([output[0] for output in alone(model, examples())], 1), model.forward
    model.forward = lambda input_ids, position_ids=None, use_cache=None, keep=0, **more: forward(
        input_ids, position_ids=position_ids, use_cache=use_cache, **more
    )
    batch = Collator(tokenizer)(examples())
    assert_close(padding_free(model)(**batch, keep=0)[0], expected)
    with pytest.raises(HfpadError, match="with keep"):
        model(**batch, keep=1)


def test_a_leak_through_weights_of_zero_is_caught(monkeypatch):
    monkeypatch.setattr(flat_probe, "find_mixers", lambda backbone: [])
    model, _ = tiny("lfm2", "ForCausalLM")
    torch.nn.init.zeros_(model.model.layers[0].conv.conv.weight)
    with pytest.raises(HfpadError, match="mixes neighbouring tokens"):
        padding_free(model)


@pytest.mark.parametrize("kind", ["llama", "modernbert"])
def test_the_check_passes_in_bfloat16_and_leaves_the_random_state(kind):
    model = tiny(kind, attention_dropout=0.5)[0].bfloat16().train()
    state = torch.get_rng_state()
    assert padding_free(model) is model
    assert torch.equal(torch.get_rng_state(), state)
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize("carry", [lambda batch: batch, lambda batch: batch.to("cpu"), copy.deepcopy, pickle.dumps])
def test_a_flat_batch_never_reaches_an_unchecked_model(carry):
    model, tokenizer = tiny("gpt2", "ForCausalLM", FREE)
    batch = carry(Collator(tokenizer)(examples()))
    batch = pickle.loads(batch) if isinstance(batch, bytes) else batch
    for unchecked in (model, padding_free(padding_free(copy.deepcopy(model)), enabled=False)):
        with pytest.raises(HfpadError, match=r"hfpad\.padding_free\(model\)"):
            unchecked(**batch)


def test_a_pooling_head_refuses_a_flat_batch():
    model, _ = tiny("llama", "ForSequenceClassification")
    batch = Collator(tiny("llama", "ForCausalLM", FREE)[1])(examples())
    with pytest.raises(HfpadError, match="one answer a row"):
        padding_free(model)(**batch)


@either_attention
def test_it_still_generates_and_takes_padded_batches(base):
    policy = Policy(padding=Padding("free", side="left"))
    model, tokenizer = tiny("mistral", "ForCausalLM", policy, attn_implementation=base)
    batch = tokenizer(TEXTS)
    logits, generated = model(**batch).logits, model.generate(**batch, max_new_tokens=5)
    padding_free(model)
    assert torch.equal(model(**batch).logits, logits)
    assert torch.equal(model.generate(**batch, max_new_tokens=5), generated)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_gradient_checkpointing_with_two_batches_in_flight(is_reentrant):
    model, tokenizer = tiny("mistral", "ForCausalLM", FREE)
    reference, collate = causal_reference(model, examples()), Collator(tokenizer, task="causal_lm")
    padding_free(model).train().gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    loss, _ = model(**collate(examples())).loss, model(**collate(examples([30, 46])))
    assert_close(gradients(model, loss), reference[2])


@pytest.mark.parametrize("is_wrapped_first", [False, True])
def test_peft(is_wrapped_first):
    def wrapped(model):
        torch.manual_seed(1)
        return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))

    model, tokenizer = tiny("llama", "ForCausalLM", FREE)
    reference = causal_reference(wrapped(copy.deepcopy(model)), examples())
    model = padding_free(wrapped(model)) if is_wrapped_first else wrapped(padding_free(model))
    assert_flat_equals(reference, model, Collator(tokenizer, task="causal_lm")(examples()))


def test_a_checkpoint_knows_nothing_of_hfpad(tmp_path):
    model, tokenizer = tiny("bert", policy=FREE)
    expected = model(**tokenizer(TEXTS)).pooler_output
    padding_free(model).save_pretrained(tmp_path)
    assert "hfpad" not in (tmp_path / "config.json").read_text()
    assert_close(transformers.AutoModel.from_pretrained(tmp_path)(**tokenizer(TEXTS)).pooler_output, expected)


def test_a_copy_is_a_model_of_its_own():
    model, tokenizer = tiny("bert", policy=FREE)
    expected = model(**tokenizer(TEXTS)).pooler_output
    other = copy.deepcopy(padding_free(model))
    torch.nn.init.zeros_(model.pooler.dense.weight)
    assert_close(other(**tokenizer(TEXTS)).pooler_output, expected)


def test_undoing():
    model, tokenizer = tiny("bert", policy=FREE, attn_implementation="eager")
    expected = model(**tokenizer(TEXTS))[0]
    padding_free(padding_free(padding_free(model)), enabled=False)
    assert model.config._attn_implementation == "eager"
    assert torch.equal(model(**tokenizer(TEXTS))[0], expected)
