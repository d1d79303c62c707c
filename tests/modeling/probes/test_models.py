"""Batching never changes a model's answer, or hfpad refuses."""

import pytest
import torch
import transformers

from hfpad import HfpadError, Padding, PadToken, Policy, PolicyTokenizer
from tests.modeling.support import no_warning
from tests.support import NAMES, TEXTS, assert_close, either_side, expects_losses, stock, tiny, tok

LEFT = Policy(padding=Padding(side="left"))


def alone(tokenizer, text):
    return torch.tensor([tokenizer.tokenizer(text)["input_ids"]])


@either_side
@pytest.mark.parametrize(
    "kind", ["bert", "distilbert", "roberta", "mpnet", "modernbert", "gpt2", "llama", "opt", "bloom", "xlnet"]
)
def test_hidden_states_equal_each_text_alone(kind, side):
    model, tokenizer = tiny(kind, policy=Policy(32, padding=Padding(side=side, multiple_of=8)))
    batch = tokenizer(TEXTS)
    assert list(batch) == tokenizer.model_input_names
    for text, states, mask in zip(TEXTS, model(**batch)[0], batch["attention_mask"].bool(), strict=True):
        assert_close(states[mask], model(alone(tokenizer, text))[0][0])


def test_distilgpt2_left_padded_gives_the_logits_of_the_text_alone():
    model = transformers.AutoModelForCausalLM.from_pretrained(NAMES["gpt2"])
    tokenizer = tok("gpt2", Policy.for_generation())
    for text, logits in zip(TEXTS, model(**tokenizer(TEXTS)).logits, strict=True):
        expected = model(alone(tokenizer, text)).logits[0]
        assert_close(logits[-len(expected) :], expected, 1e-3)


@pytest.mark.parametrize(("kind", "head"), [("gpt2", "ForCausalLM"), ("llama", "ForCausalLM"), ("t5", "ForSeq2SeqLM")])
def test_batched_greedy_generation_equals_one_at_a_time(kind, head):
    model, tokenizer = tiny(kind, head, Policy.for_generation())
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}
    batched = model.generate(**tokenizer(TEXTS), **options)[:, -6:]
    assert batched.tolist() == [model.generate(alone(tokenizer, text), **options)[0, -6:].tolist() for text in TEXTS]


@either_side
@pytest.mark.parametrize(
    ("kind", "overrides"), [("gpt2", {}), ("llama", {}), ("modernbert", {"classifier_pooling": "mean"})]
)
def test_classifiers_that_find_the_real_tokens_take_either_side(kind, overrides, side):
    model, tokenizer = tiny(kind, "ForSequenceClassification", Policy(padding=Padding(side=side)), **overrides)
    assert_close(model(**tokenizer(TEXTS)).logits, torch.cat([model(alone(tokenizer, text)).logits for text in TEXTS]))


@pytest.mark.parametrize(
    ("kind", "head", "side", "reason"),
    [
        ("bert", "ForSequenceClassification", "left", "first column"),
        ("roberta", "ForMultipleChoice", "left", "first column"),
        ("modernbert", "ForSequenceClassification", "left", "first column"),
        ("xlnet", "ForSequenceClassification", "right", "last column"),
        ("bart", "ForSeq2SeqLM", "left", "takes no position ids"),
    ],
)
def test_refuses_a_side_that_would_change_the_answer(kind, head, side, reason):
    with pytest.raises(HfpadError, match=reason):
        tiny(kind, head, Policy(padding=Padding(side=side)))


def test_refuses_by_config_and_through_a_wrapper():
    with pytest.raises(HfpadError, match="takes no position ids"):
        PolicyTokenizer(stock("roberta"), LEFT, model=transformers.BartConfig())
    model, _ = tiny("bert", "ForSequenceClassification")
    with pytest.raises(HfpadError, match="first column"):
        tok("bert", LEFT).configure(torch.nn.Sequential(model))


@pytest.mark.parametrize(("name", "has_positions"), [("gpt2", True), ("roberta", False), ("t5", False)])
def test_position_ids_are_there_only_where_needed_even_with_no_model_given(name, has_positions):
    assert ("position_ids" in PolicyTokenizer(stock(name), LEFT)(TEXTS)) == has_positions
    assert "position_ids" not in tok(name)(TEXTS)


def test_roberta_with_another_pad_id_is_given_its_own_numbering():
    model, _ = tiny("roberta")
    tokenizer = PolicyTokenizer(stock("bert"), LEFT, model=model)
    expected = model(alone(tokenizer, TEXTS[0]))[0][0]
    assert_close(model(**tokenizer(TEXTS))[0][0, -len(expected) :], expected)


@expects_losses
def test_the_limit_is_what_the_position_table_really_holds():
    model, tokenizer = tiny("roberta", max_position_embeddings=20)
    assert model(**tokenizer("word " * 50))[0].shape[1] == tokenizer.max_length == 18


def test_type_ids_go_only_to_models_that_take_them():
    assert "token_type_ids" in tok("bert")(TEXTS)
    assert "token_type_ids" not in tok("distilbert")(TEXTS)


def test_reading_a_config_leaves_it_and_the_random_state_alone():
    config, state = transformers.BertConfig(), torch.get_rng_state()
    PolicyTokenizer(stock("bert"), model=config)
    assert torch.equal(state, torch.get_rng_state())
    assert vars(config) == vars(transformers.BertConfig())


def test_an_added_pad_token_leaves_distilgpt2_its_loss_and_is_never_generated():
    model = transformers.AutoModelForCausalLM.from_pretrained(NAMES["gpt2"])
    options = {"max_new_tokens": 5, "do_sample": False}
    tokenizer = tok("gpt2", Policy(padding=Padding(side="left"), pad_token=PadToken("add")))
    ids = alone(tokenizer, TEXTS[0])
    before, loss = model.generate(ids, **options)[0, -5:], model(ids, labels=ids).loss
    with no_warning():
        tokenizer.configure(model)
    assert model.config.pad_token_id == model.generation_config.pad_token_id == len(model.lm_head.weight) - 1 == 50257
    assert_close(model(ids, labels=ids).loss, loss, 1e-5)
    assert torch.equal(model.generate(**tokenizer(TEXTS), **options)[0, -5:], before)
