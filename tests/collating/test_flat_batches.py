"""Flat batches and packed rows, through the collator, the loader and both Trainers."""

import datasets
import pytest
import torch
import transformers

import hfpad
from hfpad import Collator, HfpadError, HfpadWarning, Padding, Policy, make_loader, pack, padding_free, tasks
from tests.modeling.families import build, word_tokenizer
from tests.support import TEXTS, assert_close, tiny, tok
from tests.training.jobs import arguments, job, weights

FREE = Policy(padding=Padding("free"))
LEFT = Policy(padding=Padding(side="left"))
ROWS = [{"input_ids": [5, 6, 7], "labels": [5, -100, 7]}, {"input_ids": [8, 9], "labels": [8, 9]}]


def listed(batch):
    return {name: value.tolist() if torch.is_tensor(value) else value for name, value in batch.items()}


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_flat_batch(side):
    rows = [{**row, "weights": [0.5] * len(row["labels"]), "id": number} for number, row in enumerate(ROWS)]
    batch = Collator(tok("gpt2", Policy(4, padding=Padding("free", side=side))), pad_values={"weights": 0})(rows)
    assert listed(batch) == {
        "input_ids": [[5, 6, 7, 8, 9]],
        "position_ids": [[0, 1, 2, 0, 1]],
        "labels": [[-100, -100, 7, -100, 9]],
        "weights": [[0.5] * 5],
        **{f"cu_seq_lens_{side}": [0, 3, 5] for side in "qk"},
        **{f"max_length_{side}": 3 for side in "qk"},
    }
    assert batch["cu_seq_lens_q"].dtype == torch.int32
    assert batch.extras["id"].tolist() == [0, 1]


def test_padding_that_rows_came_with_is_taken_off():
    rows = [
        {"input_ids": [0, 5, 6], "attention_mask": [0, 1, 1]},
        {"input_ids": [7, 0, 0], "attention_mask": [1, 0, 0]},
    ]
    batch = Collator(tok("gpt2", FREE), task="causal_lm")(rows)
    assert (batch["input_ids"].tolist(), batch["labels"].tolist()) == ([[5, 6, 7]], [[-100, 6, -100]])


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("bert", ROWS),
        ("gpt2", [{**row, "labels": 1} for row in ROWS]),
        ("gpt2", [{**row, "labels": [0] * len(row["labels"])} for row in ROWS]),
        ("gpt2", [{"input_ids": [5, 6, 7], "attention_mask": [1, 0, 1]}, {"input_ids": [8], "attention_mask": [1]}]),
    ],
    ids=["an encoder", "classes", "tags", "a hole in the mask"],
)
def test_other_rows_are_padded(name, rows):
    assert Collator(tok(name, FREE))(rows)["input_ids"].shape == (2, 3)


@pytest.mark.parametrize("removed", [[], ["seq_lengths", "length"], ["position_ids"]])
def test_a_packed_row_gives_the_batch_of_its_sequences(removed):
    packed = pack(datasets.Dataset.from_list(ROWS), 5, concatenate=True, shuffle=False).remove_columns(removed)
    flat, padded = (Collator(tok("gpt2", each), task="causal_lm") for each in (FREE, LEFT))
    assert listed(flat(packed.to_list())) == listed(flat(packed[:])) == listed(flat(ROWS))
    with pytest.warns(HfpadWarning, match="saves nothing"):
        assert listed(padded(packed.to_list())) == listed(padded(packed[:])) == listed(padded(ROWS))


def test_roberta_does_not_get_the_stored_positions():
    packed = pack(datasets.Dataset.from_list(ROWS), 3).remove_columns("seq_lengths")
    assert "position_ids" not in Collator(tok("roberta"))(packed[:])


def test_seq_lengths_must_describe_the_row():
    with pytest.raises(HfpadError, match=r"Row 1 of column 'seq_lengths' is \[2, 2\], which does not describe 3"):
        Collator(tok("gpt2", FREE))(
            [{"input_ids": [5], "seq_lengths": [1]}, {"input_ids": [5] * 3, "seq_lengths": [2, 2]}]
        )


def test_packed_sequences_draw_masks_of_their_own():
    data = datasets.Dataset.from_dict({"text": [TEXTS[1] * 4] * 2})
    tokenizer = tok("bert", FREE)
    [batch] = make_loader(pack(tokenizer.prepare(data, tasks.MaskedLM()), 512), tokenizer, batch_size=1)
    assert not torch.equal(*batch["labels"])


def step(folder, task, policy=None, packed=False, trainer=hfpad.Trainer, **options):
    """The result of one optimizer step over all rows."""
    model, tokenizer, data = job(task, policy=policy)
    data = pack(data, 24) if packed else data
    args = arguments(folder, gradient_accumulation_steps=99, per_device_train_batch_size=99)
    if trainer is transformers.Trainer:
        options["data_collator"] = Collator(tokenizer)
        model = padding_free(model) if policy else model
    else:
        options["processing_class"] = tokenizer
    trainer = trainer(model, args, train_dataset=data, **options)
    loss = trainer.evaluate(data)["eval_loss"]
    return loss, trainer.train().metrics, weights(model)


@pytest.mark.parametrize("task", ["causal", "classification", "multi_label", "tagging", "qa", "decoder_classification"])
def test_the_trainer_takes_the_step_of_one_padded_batch(task, tmp_path):
    expected_loss, expected_metrics, expected = step(tmp_path, task)
    for packed in (False, True):
        loss, metrics, stepped = step(tmp_path, task, FREE, packed, max_tokens=40)
        assert (loss, metrics["train_loss"]) == pytest.approx((expected_loss, expected_metrics["train_loss"]), rel=1e-4)
        assert_close(stepped, expected)
        assert metrics["padding_share"] == 0 < expected_metrics["padding_share"]


@pytest.mark.filterwarnings("ignore:Packed rows are taken apart and padded")
@pytest.mark.parametrize("policy", [FREE, None])
def test_boundaries_survive_the_stock_trainer(policy, tmp_path):
    packed, unpacked = (step(tmp_path, "causal", policy, packed, transformers.Trainer) for packed in (True, False))
    assert_close(packed[2], unpacked[2])


def test_the_stock_trainer_cannot_train_an_unchecked_model_on_flat_batches(tmp_path):
    model, tokenizer, data = job("causal", policy=FREE)
    with pytest.raises(HfpadError, match="not checked"):
        transformers.Trainer(model, arguments(tmp_path), Collator(tokenizer), data).train()


def test_predictions_stay_one_to_a_row(tmp_path):
    model, tokenizer, data = job("causal", 4, FREE)
    trainer = hfpad.Trainer(model, arguments(tmp_path), processing_class=tokenizer, max_tokens=40)
    for row, logits in zip(data, trainer.predict(data).predictions, strict=True):
        assert_close(logits[: len(row["input_ids"])], model(torch.tensor([row["input_ids"]])).logits[0])
    for packed in (pack(data, 24), pack(data.to_iterable_dataset(), 24)):
        with pytest.raises(HfpadError, match="these rows are packed"):
            trainer.predict(packed)


def test_the_trainer_refuses_a_model_that_would_leak(tmp_path):
    model, tokenizer = build("rwkv", "CausalLM"), hfpad.PolicyTokenizer(word_tokenizer(), FREE)
    with pytest.raises(HfpadError, match="length grouping"):
        hfpad.Trainer(model, arguments(tmp_path), processing_class=tokenizer)


def test_workers_keep_the_guard():
    model, tokenizer, data = job("causal", policy=FREE)
    batch = next(iter(make_loader(data, tokenizer, max_tokens=40, num_workers=1)))
    with pytest.raises(HfpadError, match="not checked"):
        model(**batch)
    assert padding_free(model)(**batch).loss.isfinite()


def test_a_dataset_refuses_another_tokenizer(tmp_path):
    prepared = tok("gpt2").prepare(datasets.Dataset.from_dict({"text": TEXTS}), tasks.CausalLM())
    model, other = tiny("llama", "ForCausalLM")
    with pytest.raises(HfpadError, match="prepared with 'distilbert/distilgpt2'"):
        make_loader(prepared, other, batch_size=2, task="causal_lm")
    with pytest.raises(HfpadError, match="prepared with"):
        hfpad.Trainer(model, arguments(tmp_path), train_dataset=prepared, processing_class=other).train()
