"""A script in the stock style trains alike with hfpad's tokenizer and Trainer in place of the stock ones."""

import datasets
import pytest
import torch
import transformers

import hfpad
from tests.support import LONG, NAMES, TEXTS, assert_close, skip_if_old, stock, tiny
from tests.training.jobs import arguments, weights

COLLATORS = {
    "the default": lambda tok: None,
    "with padding": lambda tok: transformers.DataCollatorWithPadding(tok, pad_to_multiple_of=4),
    "language modelling": lambda tok: transformers.DataCollatorForLanguageModeling(tok, mlm=False),
}


@pytest.fixture(scope="module")
def auto():
    return hfpad.AutoTokenizer.from_pretrained(NAMES["bert"])


def trainer_for(kind, tok, collator, folder, options, **extra):
    is_classifier = collator != "language modelling"
    # Not BERT's own LM head: for it, the stock Trainer counts each row's first token as a target.
    model, _ = tiny("bert", "ForSequenceClassification") if is_classifier else tiny("llama", "ForCausalLM")
    data = datasets.Dataset.from_dict({"text": TEXTS * 2, **({"label": [0, 1, 1, 0] * 2} if is_classifier else {})})
    rows = data.map(lambda block: tok(block["text"], truncation=True), batched=True, new_fingerprint="tokenized")
    args = arguments(folder, learning_rate=0.1, num_train_epochs=2, **options)
    return kind(model, args, COLLATORS[collator](tok), rows, rows, tok, **extra)


def outcome(trainer):
    loss = trainer.train().training_loss
    return torch.cat([torch.tensor([loss, trainer.evaluate()["eval_loss"]]), weights(trainer.model)])


@pytest.mark.parametrize("collator", COLLATORS)
def test_rows_from_a_plain_map(collator, auto, tmp_path):
    skip_if_old(collator == "language modelling", "the Trainer counts each row's first label as a target")
    expected = outcome(trainer_for(transformers.Trainer, stock("bert"), collator, tmp_path, {}))
    for options, extra in [({}, {}), ({"gradient_accumulation_steps": 99}, {"max_tokens": 32})]:
        assert_close(outcome(trainer_for(hfpad.Trainer, auto, collator, tmp_path, options, **extra)), expected)


def test_the_budget_holds_where_a_stock_collator_pads_by_the_policy(auto, tmp_path):
    tok = auto.with_policy(hfpad.Policy(padding=hfpad.Padding(multiple_of=16)))
    trainer = trainer_for(hfpad.Trainer, tok, "language modelling", tmp_path, {}, max_tokens=40)
    assert {batch["input_ids"].shape for batch in trainer.get_train_dataloader()} == {(2, 16)}


@pytest.mark.filterwarnings("ignore:4 rows in, 4 out; 2 rows cut")
@pytest.mark.parametrize("policy", [None, hfpad.Policy(8)])
def test_a_checkpoint_holds_the_policy_and_the_label_names_and_resumes(policy, auto, tmp_path):
    def trainer_with(tok):
        data = datasets.Dataset.from_dict({"text": TEXTS, "label": ["pos", "neg"] * 2})
        rows = tok.prepare(data, hfpad.tasks.Classification(label="label"))
        args = arguments(tmp_path, per_device_train_batch_size=2, save_strategy="steps", save_steps=1)
        return hfpad.Trainer(tiny("bert", "ForSequenceClassification")[0], args, None, rows, processing_class=tok)

    unbroken, checkpoint = trainer_with(auto.with_policy(policy)), str(tmp_path / "checkpoint-1")
    unbroken.train()
    assert transformers.AutoConfig.from_pretrained(checkpoint).id2label == {0: "neg", 1: "pos"}
    resumed = trainer_with(hfpad.AutoTokenizer.from_pretrained(checkpoint))
    assert resumed.processing_class.policy == policy
    resumed.train(checkpoint)
    assert_close(weights(resumed.model), weights(unbroken.model))


def test_a_row_over_a_limit_that_no_policy_set_gets_advice_that_works():
    tok = hfpad.AutoTokenizer.from_pretrained(NAMES["t5"])
    with pytest.warns(hfpad.HfpadWarning, match="1 row cut"):
        rows = [tok(" ".join([LONG] * 50), truncation=True, max_length=600)]
    with pytest.raises(hfpad.HfpadError, match=r"over max_length=512.*allow longer ones with Policy\(max_length"):
        hfpad.Collator(tok)(rows)
    assert hfpad.Collator(tok.with_policy(hfpad.Policy(max_length=600)))(rows)["input_ids"].shape == (1, 600)
