"""A script in the stock style trains alike with hfpad's tokenizer and Trainer in place of the stock ones."""

import datasets
import pytest
import torch
import transformers

import hfpad
from tests.support import NAMES, TEXTS, assert_close, stock, tiny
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
    expected = outcome(trainer_for(transformers.Trainer, stock("bert"), collator, tmp_path, {}))
    for options, extra in [({}, {}), ({"gradient_accumulation_steps": 99}, {"max_tokens": 32})]:
        assert_close(outcome(trainer_for(hfpad.Trainer, auto, collator, tmp_path, options, **extra)), expected)


def test_the_budget_holds_where_a_stock_collator_pads_by_the_policy(auto, tmp_path):
    tok = auto.with_policy(hfpad.Policy(padding=hfpad.Padding(multiple_of=16)))
    trainer = trainer_for(hfpad.Trainer, tok, "language modelling", tmp_path, {}, max_tokens=40)
    assert {batch["input_ids"].shape for batch in trainer.get_train_dataloader()} == {(2, 16)}
