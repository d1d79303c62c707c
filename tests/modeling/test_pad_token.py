"""A pad token changes no answer: not one that is added to a model, and not one that also ends a text."""

import copy
import math

import peft
import pytest
import torch
import transformers

import hfpad
from hfpad import HfpadError, Padding, PadToken, Policy, PolicyTokenizer
from tests.modeling.families import END, WORDS, build, word_tokenizer
from tests.modeling.support import alone, configured, no_warning, scores_of
from tests.support import assert_close
from tests.training.jobs import arguments

NO_PAD = word_tokenizer(closes=False, pads=False)
ADD = Policy(pad_token=PadToken("add"))
TEXTS, LABELS = ["t9 t8 </s>", "t9 t8 t6 t5 t7 </s>", "t5", "</s> t6 </s> </s>"], [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("kind", "head", "settings"),
    [
        ("gpt2", "CausalLM", {}),
        ("llama", "CausalLM", {"tie_word_embeddings": False}),
        ("phi", "CausalLM", {"tie_word_embeddings": False}),  # with a bias
        ("bert", "MaskedLM", {}),  # tied, with a bias
        ("gpt2", "CausalLM", {"vocab_size": WORDS - 3}),
        ("llama", "CausalLM", {"vocab_size": WORDS + 8}),
    ],
)
def test_new_rows_take_no_more_than_their_share_of_the_probability(kind, head, settings, tmp_path):
    model, ids = build(kind, head, **settings), torch.tensor([[0, 9, 8, 7, 50, 2]])
    layer, rows = model.get_output_embeddings(), model.config.vocab_size
    with torch.no_grad():  # Every logit is far below 0, as in GPT-2.
        if layer.bias is not None:
            layer.bias -= 30
        else:
            layer.weight -= model.base_model(ids)[0][0].mean(0)
    before, state = model(ids, labels=ids).loss, torch.get_rng_state()
    with pytest.warns(hfpad.HfpadWarning, match="was grown") if rows < WORDS else no_warning():
        configured(model, ADD, tokenizer=NO_PAD).save_pretrained(tmp_path)
    assert torch.equal(torch.get_rng_state(), state)
    assert model.config.vocab_size == max(rows, WORDS + 1)
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    PolicyTokenizer.from_pretrained(tmp_path).configure(loaded)
    for each in (model, loaded):
        assert -1e-5 < each(ids, labels=ids).loss - before < math.log(model.config.vocab_size / rows) + 1e-5


@pytest.mark.parametrize("adapted", ["lm_head", "embed_tokens"])
def test_a_model_that_cannot_grow_stays_as_it_was(adapted):
    model = peft.get_peft_model(build("llama", "CausalLM"), peft.LoraConfig(target_modules=[adapted]))
    weights, config = copy.deepcopy(model.state_dict()), model.config.to_dict()
    with pytest.raises(HfpadError, match="before adding an adapter"):
        configured(model, ADD, tokenizer=NO_PAD)
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)
    assert model.config.to_dict() == config


def classifier(kind="gpt2"):
    """A classifier whose pad id is its EOS, and a twin with none, which reads the last token of a text alone."""
    model = build(kind, "SequenceClassification", **dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0))
    twin = copy.deepcopy(model)
    model.config.pad_token_id, twin.config.pad_token_id = END, None
    return model, twin


@pytest.mark.parametrize("padding", [Padding(), Padding(side="left"), Padding(multiple_of=16), Padding("free")])
@pytest.mark.parametrize("kind", ["gpt2", "llama", "opt"])
def test_a_classifier_reads_the_eos_that_ends_a_text(kind, padding):
    model, twin = classifier(kind)
    expected = alone(twin, TEXTS, NO_PAD)
    with no_warning():
        tok = configured(model, Policy(padding=padding), tokenizer=NO_PAD)
        hfpad.padding_free(model, enabled=padding.strategy == "free")
        assert_close(scores_of(hfpad.classify(model, tok, TEXTS)), expected.softmax(1))
        assert_close(hfpad.embed(model, tok, TEXTS), hfpad.embed(twin, NO_PAD, TEXTS))
        assert_close(alone(copy.deepcopy(model), TEXTS, NO_PAD), expected)
        for texts in (slice(2, 3), slice(None), slice(2, 3)):
            assert_close(model(**tok(TEXTS[texts]), return_dict=False)[0], expected[texts])


def test_it_does_so_under_an_adapter_that_is_added_later():
    model, twin = classifier("llama")
    tok = configured(model, tokenizer=NO_PAD)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS"))
    assert_close(model(**tok(TEXTS)).logits, alone(twin, TEXTS, NO_PAD))


@pytest.mark.parametrize("way", ["hfpad", "stock collator", "stock Trainer"])
def test_it_is_trained_so_and_the_checkpoint_reads_so(way, tmp_path):
    (model, twin), args = classifier(), arguments(tmp_path)
    rows = [{**NO_PAD(text), "labels": label} for text, label in zip(TEXTS, LABELS, strict=True)]
    logits = torch.cat([twin(torch.tensor([row["input_ids"]])).logits for row in rows])
    torch.nn.functional.cross_entropy(logits, torch.tensor(LABELS)).backward()
    torch.optim.SGD(twin.parameters(), args.learning_rate).step()
    expected = alone(twin, TEXTS, NO_PAD)

    tok = PolicyTokenizer(NO_PAD)
    if way == "hfpad":
        trainer = hfpad.Trainer(model, args, None, rows, processing_class=tok)
    else:
        tok.configure(model) if way == "stock Trainer" else None
        kind = transformers.Trainer if way == "stock Trainer" else hfpad.Trainer
        collator = transformers.DataCollatorWithPadding(tok.tokenizer)
        trainer = kind(model, args, collator, rows, processing_class=tok.tokenizer)
    trainer.train()
    assert_close(trainer.predict(rows).predictions, expected, 1e-3)
    trainer.save_model(tmp_path)

    for _ in range(2):  # Loading, configuring and saving it again changes nothing.
        loaded, tok = type(model).from_pretrained(tmp_path), PolicyTokenizer.from_pretrained(tmp_path)
        assert_close(alone(loaded, TEXTS, NO_PAD), expected, 1e-3)
        assert_close(scores_of(hfpad.classify(loaded, tok, TEXTS)), expected.softmax(1), 1e-3)
        with pytest.raises(ValueError, match="no padding token"):
            loaded(**tok.tokenizer(TEXTS, padding=True, return_tensors="pt"))
        tok.configure(loaded)
        loaded.save_pretrained(tmp_path)


@pytest.mark.parametrize(("policy", "texts"), [(Policy(), ["t9 t8", "t7 </s> t6"]), (ADD, TEXTS)])
def test_stock_code_batches_a_checkpoint_whose_pad_token_ended_no_text(policy, texts, tmp_path):
    model, twin = classifier()
    tok = configured(model, policy, tokenizer=NO_PAD)
    model(**tok(texts))
    model.save_pretrained(tmp_path)
    batch = tok.tokenizer(texts, padding=True, return_tensors="pt")
    assert_close(type(model).from_pretrained(tmp_path)(**batch).logits, alone(twin, texts, NO_PAD))


def test_a_config_that_must_have_a_pad_id_is_saved_with_one_that_no_token_has(tmp_path):
    model = build("modernbert-decoder", "SequenceClassification")
    expected = alone(model, TEXTS, NO_PAD)  # Its own pad id is in no text.
    assert_close(model(**configured(model, tokenizer=NO_PAD)(TEXTS)).logits, expected)
    model.save_pretrained(tmp_path)
    assert_close(alone(type(model).from_pretrained(tmp_path), TEXTS, NO_PAD), expected)
