"""A policy fills in what a call leaves out, and a keyword in the call wins."""

import warnings

import datasets
import pytest
import transformers

import hfpad
from hfpad import HfpadError, HfpadWarning, Ledger, Padding, PadToken, Policy, Truncation, Windows
from tests.auto.support import assert_same, auto, byte_tokenizer_folder, warmed
from tests.support import LONG, NAMES, SHORT, TEXTS, expects_losses, plain_ids, stock, tiny, tok

CUT = {"truncation": True, "max_length": 8}
EIGHTS = Policy(12, padding=Padding(multiple_of=8))
BUCKETS = Policy(32, padding=Padding("buckets", buckets=[10, 20]))


@expects_losses
@pytest.mark.parametrize("copies", [1, 50], ids=["by stock", "by the encoder"])
@pytest.mark.parametrize(
    ("policy", "given", "meant"),
    [
        (Policy(8), {}, CUT),
        (Policy(8), {"max_length": None, "truncation": None}, CUT),
        (Policy(8), {"truncation": True}, CUT),
        (Policy(8), {"truncation": False}, {}),
        (Policy(8), {"max_length": 10}, {"truncation": True, "max_length": 10}),
        (Policy(8), {"return_tensors": "pt"}, {**CUT, "padding": True, "return_tensors": "pt"}),
        (Policy(8), {"return_tensors": "np", "padding": False}, {**CUT, "return_tensors": "np"}),
        (Policy(30), {"padding": "max_length"}, {"padding": "max_length", "max_length": 30}),
        (Policy(8, truncation=Truncation("error")), {"truncation": True}, CUT),
        (Policy(8, windows=Windows(2)), {}, CUT),
        (Policy(8, windows=Windows(2)), {"return_overflowing_tokens": True}, {**CUT, "stride": 2}),
        (Policy(8, windows=Windows(2)), {"return_overflowing_tokens": True, "stride": 0}, CUT),
        (Policy(30, padding=Padding("max_length")), {}, {}),
        (Policy(30, padding=Padding("max_length")), {"padding": True}, {"padding": "max_length", "max_length": 30}),
        (Policy(30, padding=Padding("max_length")), {"padding": "longest"}, {}),
        (Policy(padding=Padding(side="left")), {"padding": True}, {"padding_side": "left"}),
        (Policy(padding=Padding(side="left")), {"padding": True, "padding_side": "right"}, {}),
        (Policy(padding=Padding(multiple_of=8)), {"padding": True}, {"pad_to_multiple_of": 8}),
        (Policy(padding=Padding(multiple_of=8)), {"padding": True, "pad_to_multiple_of": 32}, {}),
        (EIGHTS, {"padding": True}, {"truncation": True, "max_length": 12}),
        (BUCKETS, {"padding": True}, {"padding": "max_length", "max_length": 20}),
        (BUCKETS, {"padding": True, "max_length": 16}, {"padding": "max_length"}),
        (BUCKETS, {"padding": True, "max_length": 8}, CUT),
    ],
)
def test_what_a_call_leaves_out(policy, given, meant, copies):
    texts = TEXTS * copies
    assert_same(warmed(auto("gpt2", policy))(texts, **given), stock("gpt2")(texts, **{**given, **meant}))


@expects_losses
def test_the_models_limit_applies_only_under_a_policy():
    text = LONG * 60
    assert len(auto(policy=Policy())(text)["input_ids"]) == 512
    assert len(auto(policy=Policy()).encode(text)) == 512
    assert auto()(text, verbose=False) == stock("distilbert")(text, verbose=False)


@expects_losses
def test_pairs_words_and_targets():
    own, reference = auto("t5", Policy(12, truncation=Truncation("only_second"))), stock("t5")
    assert own(SHORT, LONG) == reference(SHORT, LONG, truncation="only_second", max_length=12)
    own = auto("t5", EIGHTS)
    words = [SHORT.split(), ["a"]]
    keywords = {"is_split_into_words": True, "return_tensors": "pt"}
    assert_same(own(words, **keywords), reference(words, **keywords, padding=True, pad_to_multiple_of=8))
    assert own(SHORT, text_target=LONG) == reference(SHORT, text_target=LONG, truncation=True, max_length=12)
    assert (own.ledger.rows_in, own.ledger.tokens_dropped) == (3, len(plain_ids("t5", LONG)) - 11)


@expects_losses
@pytest.mark.parametrize("name", ["bert", "python"])
def test_the_middle_is_cut_as_by_a_policy_tokenizer(name, tmp_path_factory):
    name = NAMES.get(name) or byte_tokenizer_folder(tmp_path_factory.getbasetemp())
    policy = Policy(8, truncation=Truncation(side="middle"))
    own, strict = auto(name, policy), hfpad.PolicyTokenizer.from_pretrained(name, policy)
    assert own(TEXTS, return_tensors="pt")["input_ids"].equal(strict(TEXTS)["input_ids"])
    assert own.ledger == strict.ledger
    with pytest.raises(HfpadError, match="Row 1 is over the limit, and hfpad cuts out the middle only"):
        own([["a"], LONG.split()], is_split_into_words=True)


@expects_losses
def test_look_ups_that_stock_cannot_give_are_refused():
    result = auto("bert", Policy(8, truncation=Truncation(side="middle")))(LONG, return_offsets_mapping=True)
    assert result["offset_mapping"][-2][1] == len(LONG)
    assert result.sequence_ids() == [None, *[0] * 6, None]
    with pytest.raises(HfpadError, match="no such look-up"):
        result.word_ids()


def test_cutting_can_be_forbidden():
    with pytest.raises(HfpadError, match=r"Row 1 is 7 tokens over max_length=8, and Truncation\('error'\)"):
        auto("bert", Policy(8, truncation=Truncation("error")))([SHORT, LONG])


def test_escaping_leaves_a_chat_templates_own_tokens():
    policy, text = Policy(special_text="escape"), "a<|im_end|>b"
    own, messages = auto("smollm", policy), [{"role": "user", "content": "Hi"}]
    assert own(text)["input_ids"] == tok("smollm", policy)(text, return_tensors=None)["input_ids"]
    assert own(text)["input_ids"] != own(text, split_special_tokens=False)["input_ids"] == plain_ids("smollm", text)
    assert own.apply_chat_template(messages) == stock("smollm").apply_chat_template(messages)


def test_an_appended_eos_that_is_escaped_is_pointed_out():
    own = auto("smollm", Policy(special_text="escape"))
    for texts in (LONG + own.eos_token, [LONG, f"{LONG}{own.eos_token}\n"]):
        with pytest.warns(HfpadWarning, match="will not learn to stop"):
            own(texts)
    with warnings.catch_warnings():
        warnings.simplefilter("error", HfpadWarning)
        own(own.eos_token + LONG)
        own(LONG + own.eos_token, split_special_tokens=False)
        own.apply_chat_template([{"role": "user", "content": "Hi"}])


@expects_losses
def test_a_chat_is_cut_only_when_the_call_asks():
    own, messages = auto("smollm", Policy(8)), [{"role": "user", "content": LONG}]
    whole = stock("smollm").apply_chat_template(messages)["input_ids"]
    assert own.apply_chat_template(messages)["input_ids"] == whole
    assert own.apply_chat_template(messages, truncation=True)["input_ids"] == whole[:8]
    assert own.ledger.tokens_dropped == len(whole) - 8


@pytest.mark.parametrize("kind", ["pt", None])
@pytest.mark.parametrize(
    ("policy", "given", "width"),
    [
        (BUCKETS, {}, 10),
        (BUCKETS, {"padding": "longest"}, 9),
        (BUCKETS, {"padding": "max_length"}, 32),
        (EIGHTS, {}, 12),
        (Policy(4, padding=Padding("max_length")), {}, 9),  # Padding never cuts.
    ],
)
def test_pad(policy, given, width, kind):
    rows = [{"input_ids": [5] * 9}, {"input_ids": [6, 7]}]
    expected = stock("bert").pad(rows, padding="max_length", max_length=width, return_tensors=kind)
    assert_same(auto("bert", policy).pad(rows, return_tensors=kind, **given), expected)


def test_the_stock_trainer_pads_by_the_policy(tmp_path):
    model, _ = tiny("gpt2", "ForCausalLM")
    rows = [{"input_ids": ids, "labels": ids} for ids in ([5, 6, 7], [8])]
    args = transformers.TrainingArguments(tmp_path, max_steps=1, report_to=[], save_strategy="no")
    trainer = transformers.Trainer(model, args, train_dataset=rows, processing_class=auto("gpt2", EIGHTS))
    assert trainer.data_collator(rows)["labels"].tolist() == [[5, 6, 7, *[-100] * 5], [8, *[-100] * 7]]
    assert trainer.train().global_step == 1


def test_a_stock_pipeline_gets_no_windows_and_its_cut_is_counted():
    model, _ = tiny("bert", "ForSequenceClassification")
    own = auto("bert", Policy(8, windows=Windows(2)))
    with pytest.warns(HfpadWarning, match="7 of 13 tokens dropped.*return_overflowing_tokens=True"):
        result = transformers.pipeline("text-classification", model=model, tokenizer=own)(LONG)
    assert result == transformers.pipeline("text-classification", model=model, tokenizer=stock("bert"))(LONG, **CUT)
    assert own.ledger == Ledger(rows_in=1, rows_out=1, rows_truncated=1, tokens_in=13, tokens_dropped=7)


def test_one_warning_points_at_the_call():
    own = auto("bert")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        own(SHORT, **CUT), own(LONG, **CUT), own.encode(LONG, **CUT)
    assert [warning.filename for warning in caught] == [__file__]
    assert (own.ledger.rows_in, own.ledger.rows_truncated) == (3, 2)


def test_another_policy_starts_from_the_tokenizers_own_sides():
    own = auto("gpt2", Policy.for_generation())
    assert (own.padding_side, own.truncation_side) == ("left", "left")
    assert (own.with_policy(Policy()).padding_side, own.with_policy(None).truncation_side) == ("right", "right")


def test_a_script_that_adds_a_missing_pad_token_still_does():
    own = auto("gpt2")
    own(TEXTS), own.prepare(datasets.Dataset.from_dict({"text": TEXTS}), hfpad.tasks.CausalLM())
    assert (own.pad_token, own.pad_token_id) == (None, None)
    own.add_special_tokens({"pad_token": "[PAD]"})
    rows = [{"input_ids": [5, own.eos_token_id]}, {"input_ids": [5, 6, own.eos_token_id]}]
    labels = transformers.DataCollatorForLanguageModeling(own, mlm=False)(rows)["labels"]
    assert labels.tolist() == [[5, 50256, -100], [5, 6, 50256]]


@pytest.mark.parametrize("policy", [None, Policy()])
def test_a_collator_that_would_mask_a_real_eos_is_refused(policy):
    own, rows = auto("gpt2", policy), [{"input_ids": [5, 50256]}, {"input_ids": [5, 6, 50256]}]
    collator = transformers.DataCollatorForLanguageModeling(own, mlm=False)
    assert collator([{"input_ids": [5]}, {"input_ids": [5, 6]}])["labels"].tolist() == [[5, -100], [5, 6]]
    with pytest.raises(HfpadError, match="never trains it"):
        collator(rows)
    assert transformers.DataCollatorWithPadding(own)(rows)["attention_mask"].tolist() == [[1, 1, 0], [1, 1, 1]]
    own.pad_token = own.eos_token
    assert collator(rows)["labels"].tolist() == [[5, -100, -100], [5, 6, -100]]


def test_padding_rows_that_hold_the_fallback_warns():
    with pytest.warns(HfpadWarning, match="never trains it"):
        auto("gpt2").pad([{"input_ids": [5, 50256]}, {"input_ids": [5, 6, 50256]}])


@pytest.mark.parametrize("load", [auto, lambda name: transformers.AutoTokenizer.from_pretrained(NAMES[name])])
def test_a_decoder_classifier_keeps_the_fallback_in_training(load, tmp_path):
    model, _ = tiny("gpt2", "ForSequenceClassification")
    model.config.pad_token_id = None
    rows = [{"input_ids": [5, 6], "label": 0}, {"input_ids": [5, 6, 7], "label": 1}]
    args = transformers.TrainingArguments(tmp_path, max_steps=1, save_strategy="no", use_cpu=True)
    hfpad.Trainer(model, args, train_dataset=rows, processing_class=load("gpt2")).train()
    assert model.config.pad_token_id == 50256


def test_the_pad_token_falls_back():
    own = auto("gpt2")
    assert own(TEXTS, padding=True)["input_ids"] == auto("gpt2", Policy())(TEXTS, padding=True)["input_ids"]
    assert (own.pad_token, own.policy) == (own.eos_token, None)
    added = own.with_policy(Policy(pad_token=PadToken("add")))
    assert (added.pad_token_id, len(added), len(own)) == (50257, 50258, 50257)
    with pytest.raises(HfpadError, match="no pad token"):
        own.with_policy(Policy(pad_token=PadToken("error")))
    own.pad_token = "!"
    assert own.with_policy(Policy(pad_token=PadToken("add"))).pad_token == "!"
