"""What the experiments of `check` say, against real training and real losses. `twins.py` has their setups."""

import re

import datasets
import numpy as np
import pytest
import torch
import transformers

import hfpad
from hfpad import HfpadError, HfpadWarning
from hfpad._compat import overriding
from hfpad.checking.chat_turns import TurnFinder
from hfpad.checking.passes import Passes
from hfpad.modeling.padding_free.flattening import shares_prefixes
from tests.checking import setups, twins
from tests.checking.setups import Parts, checked, cross_entropy, own_loss
from tests.checking.test_check import evidence, kinds
from tests.support import IS_LOWEST, stock

pytestmark = pytest.mark.filterwarnings("ignore:hfpad.check (found|could)")
PARTS = Parts()


def test_hfpads_trainer_refuses_a_model_that_sees_its_targets():
    with pytest.raises(HfpadError, match=r"BertLMHeadModel sees the tokens that it is to predict.*is_decoder=True"):
        twins.bert_on_next_tokens(PARTS, hfpad.Trainer)
    assert hfpad.check(twins.bert_on_next_tokens(PARTS, hfpad.Trainer, is_decoder=True)).ok
    if not IS_LOWEST:
        with pytest.raises(HfpadError, match="is_causal=True"):
            setups.language_model(PARTS, "llama", model=PARTS.model("llama", is_causal=False), kind=hfpad.Trainer)
    twins.bert_on_next_tokens(PARTS, own_loss(cross_entropy, hfpad.Trainer))  # It may want both directions.


@pytest.mark.parametrize(
    ("setup", "cause"),
    [
        (twins.decoder_fed_its_labels, "decoder_input_ids are the labels"),
        (twins.bert_without_is_decoder, "is_decoder=False"),
        (twins.block_mask_that_is_not_causal, "that mask is not causal"),
        (twins.own_loss_that_does_not_shift, "that position's own token"),
        (twins.masked_lm_that_masks_nothing, r"(\d+) of \1 targets are not masked"),
    ],
)
def test_a_leak_is_given_its_cause(setup, cause):
    assert re.search(cause, evidence(checked(setup(PARTS)), "model_sees_its_targets"))


def test_the_targets_that_are_read_from_a_loss_are_those_it_trains():
    def loss(logits, labels, *_):
        return cross_entropy(logits[0, 1:3], labels[0, 3:5]) - cross_entropy(logits[1, :1], labels[1, 4:5]) / 10

    trainer = setups.language_model(PARTS, "gpt2", kind=own_loss(loss))
    ids = torch.arange(10, 20).view(2, 5)
    trainer.model.eval()
    trained = Passes(trainer.model, trainer).trained_logits({"input_ids": ids, "labels": ids}, ids.shape)
    assert trained.tolist() == [[-100, 13, 14, -100, -100], [19, -100, -100, -100, -100]]


def test_the_gradients_difference_is_that_of_real_training():
    trainer = twins.class_weights_under_accumulation(PARTS)
    # Two rows of weight 1 and two of weight 5 should count 1/6 and 5/6, and count a half each.
    assert "count 3.00 and 0.60 times" in evidence(hfpad.check(trainer), "loss_depends_on_accumulation")

    for base, is_same in [(transformers.Trainer, False), (hfpad.Trainer, True)]:
        norms = []
        for rows, steps in [(8, 1), (4, 2)]:
            sizes = {"per_device_train_batch_size": rows, "gradient_accumulation_steps": steps, "max_steps": 1}
            trainer = twins.with_class_weights(
                PARTS, base, logging_steps=1, train_sampling_strategy="sequential", **sizes
            )
            trainer.train_dataset = trainer.train_dataset.select([0, 2, 4, 6, 1, 3, 5, 7])
            for module in trainer.model.modules():
                module.p = 0  # dropout
            trainer.train()
            norms.append(trainer.state.log_history[0]["grad_norm"])
        assert (norms[0] == pytest.approx(norms[1], rel=1e-4)) == is_same


def test_a_check_that_applies_and_cannot_run_is_not_ok():
    trainer = setups.classifier(PARTS)
    with overriding(trainer, is_fsdp_enabled=True), pytest.warns(HfpadWarning, match="not look for padding_changes"):
        result = hfpad.check(trainer)
    assert (result.ok, result.faults) == (False, [])
    assert result.not_run == {
        "padding_changes_output": "The model is sharded. Run the check once without FSDP or DeepSpeed."
    }
    assert "double_bos" in result.passed
    assert result.not_applicable["model_sees_its_targets"] == "The model predicts no tokens."


@pytest.mark.parametrize(
    ("setup", "looked_for"),
    [
        (twins.orpo, {"pair_is_identical", "no_targets", "stop_token_not_trained", "padding_is_trained"}),
        (twins.grpo_as_it_comes, {"no_targets", "loss_depends_on_accumulation"}),
    ],
)
def test_trainers_with_batches_of_their_own_are_checked(setup, looked_for):
    result = checked(setup(PARTS))
    assert {"model_sees_its_targets", "padding_changes_output", *looked_for} <= set(result.passed)
    assert "predictions_out_of_order" in result.not_applicable


def test_a_trainer_that_generates_elsewhere_is_not_ok():
    trainer = twins.grpo_as_it_comes(PARTS)
    trainer.use_vllm = True
    result = hfpad.check(trainer)
    assert not result.ok
    assert "use_vllm=False" in result.problem


def test_prefixes_are_shared_only_where_they_can_be():
    same, different = (checked(twins.with_images(PARTS, kinds=number)) for number in (1, 8))
    assert "shared_prefixes" in kinds(same.notes)
    assert "shared_prefixes" in different.passed

    rows = [{"input_ids": [*range(10, 30), 30 + row, 2]} for row in range(4)]
    for family, is_noted in [("llama", True), ("lfm2", False), ("mamba", False)]:
        model = PARTS.tiny(family, "ForCausalLM", vocab_size=64)
        result = hfpad.check(model, dataset=rows)
        assert ("shared_prefixes" in kinds(result.notes)) == is_noted
        assert shares_prefixes(sharing(model)) == is_noted


def sharing(model):
    try:
        return hfpad.padding_free(model, share_prefixes=True)
    except HfpadError:
        return model


@pytest.mark.parametrize("name", ["smollm", "t5"])
def test_replies_are_found_in_the_tokens(name):
    """By the template; and with a tokenizer that has none and spells spaces otherwise, by the row's messages."""
    texts = ["Is it far?", "Not very, no.", "And the café?", "Next door, café and all."]
    chat = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, texts, strict=True)]
    tokenizer = stock(name)
    text = tokenizer.apply_chat_template(chat, tokenize=False) if name == "smollm" else " Next: ".join(texts)
    ids = np.array(tokenizer(text)["input_ids"])
    turns = TurnFinder(tokenizer).exchanges(ids, {"messages": chat} if name == "t5" else {})
    assert [tokenizer.decode(ids[turn.reply], skip_special_tokens=True).strip() for turn in turns] == texts[1::2]
    assert [tokenizer.decode(ids[turn.prompt]).strip() for turn in turns] == texts[::2]


def test_a_few_pairs_that_the_dataset_has_twice_are_no_fault():
    rows = {"prompt": ["Why?"] * 12, "chosen": [f" Since {number}" for number in range(12)], "rejected": [" No"] * 12}
    rows["chosen"][3] = " No"
    assert "pair_is_identical" in checked(twins.other_trainer(PARTS, "DPO", rows)).passed


def test_choices_that_are_cut_to_the_same_tokens():
    tokenizer = PARTS.tokenizer("bert")
    rows = [
        {**tokenizer([f"{text} yes", f"{text} no"], truncation=True, max_length=12, padding="max_length"), "labels": 0}
        for text in setups.QUESTIONS
    ]
    cut = sum(row["input_ids"][0] == row["input_ids"][1] for row in rows)
    result = checked(PARTS.trainer(PARTS.model("bert", "ForMultipleChoice"), datasets.Dataset.from_list(rows)))
    assert evidence(result, "pair_is_identical").startswith(f"In {cut} of 8 rows")
