"""The stock Trainer's arguments keep their meaning, and a token budget fits in among them."""

import logging

import datasets
import pytest
import torch
import transformers

import hfpad
from hfpad import HfpadError, HfpadWarning
from tests.support import stock, tiny
from tests.training.jobs import arguments, job


def trainer_for(folder, rows=200, max_tokens=None, **options):
    model, tokenizer, data = job("classification", rows)
    args = arguments(folder, learning_rate=0.01, **options)
    return hfpad.Trainer(model, args, None, data, data, tokenizer, max_tokens=max_tokens)


def test_a_collator_that_the_user_or_a_subclass_chose_stays(tmp_path):
    class Rounding(transformers.Trainer):
        def __init__(self, model, multiple, args, *, tokenizer):
            collator = transformers.DataCollatorWithPadding(tokenizer, pad_to_multiple_of=multiple)
            super().__init__(model, args, collator, data, processing_class=tokenizer)

    class Mine(hfpad.TrainerMixin, Rounding): ...

    model, tokenizer, data = job("classification", 40)
    loader = Mine(model, 16, arguments(tmp_path), tokenizer=stock("bert"), max_tokens=64).get_train_dataloader()
    assert {batch["input_ids"].shape[1] for batch in loader} == {16, 32}
    assert max(batch["input_ids"].numel() for batch in loader) == 64
    for collator, processor in [
        (transformers.DataCollatorWithPadding(stock("bert")), stock("bert")),
        (transformers.default_data_collator, tokenizer),
    ]:
        assert hfpad.Trainer(model, arguments(tmp_path), collator, processing_class=processor).data_collator is collator


def test_a_state_from_before_a_collators_rounding_was_counted_resumes(tmp_path):
    model, _, data = job("classification", 40)
    collator = transformers.DataCollatorWithPadding(stock("bert"), pad_to_multiple_of=16)
    loader = hfpad.Trainer(model, arguments(tmp_path), collator, data, max_tokens=64).get_train_dataloader()
    saved = hfpad.LengthBatchSampler(map(len, data["input_ids"]), max_tokens=64, seed=42)
    loader.load_state_dict(saved.state_dict())
    assert [batch.indices for batch in loader] == list(saved)


@pytest.mark.parametrize(("max_tokens", "logged"), [("auto", False), (200, False), (4096, True), (19, True)])
def test_a_budget_that_changes_the_steps_fourfold_is_logged(max_tokens, logged, tmp_path, caplog):
    trainer = trainer_for(tmp_path, max_tokens=max_tokens)
    with caplog.at_level(logging.WARNING, "hfpad"):
        steps = len(trainer.get_train_dataloader())
    assert (f"makes {steps} optimizer step" in caplog.text and "size of 8 makes 25" in caplog.text) == logged
    assert max_tokens != "auto" or steps in (24, 25)


def test_auto_follows_the_batch_size_of_training_and_of_evaluation(tmp_path):
    trainer = trainer_for(tmp_path, 200, "auto", per_device_train_batch_size=20, per_device_eval_batch_size=50)
    assert (trainer.train().global_step, len(trainer.get_eval_dataloader())) == (10, 4)
    with pytest.raises(HfpadError, match="a whole number or 'auto', not 'Auto'"):
        trainer_for(tmp_path, 2, "Auto")


@pytest.mark.parametrize("max_tokens", [4096, "auto"])
def test_auto_find_batch_size_lowers_the_budget(max_tokens, tmp_path):
    trainer, rows = trainer_for(tmp_path, 30, max_tokens, auto_find_batch_size=True, eval_strategy="epoch"), []

    def has_little_memory(model, args, inputs):
        if inputs["input_ids"].numel() > (60 if model.training else 120):
            raise RuntimeError("CUDA out of memory.")
        rows.append(len(inputs["input_ids"]) * model.training)

    trainer.model.register_forward_pre_hook(has_little_memory, with_kwargs=True)
    assert trainer.train().global_step < 20
    assert sum(rows) == 30


def test_auto_find_batch_size_says_when_it_has_no_room(tmp_path):
    trainer = trainer_for(tmp_path, 4, 100, auto_find_batch_size=True, per_device_train_batch_size=1)
    with pytest.warns(HfpadWarning, match="which is 1"):
        trainer.get_train_dataloader()


def test_a_format_hides_columns_and_sets_dtypes(tmp_path):
    model, tokenizer, data = job("classification")
    data = data.map(lambda row: {"token_type_ids": [1] * len(row["input_ids"]), "weight": 0.5})
    shown = data.with_format("torch", columns=["input_ids", "labels"])
    trainer = hfpad.Trainer(model, arguments(tmp_path), None, shown, processing_class=tokenizer)
    for loader in (trainer.get_train_dataloader(), hfpad.make_loader(shown, tokenizer, batch_size=4)):
        batch = next(iter(loader))
        assert {*batch, *batch.extras} == {"input_ids", "attention_mask", "labels"}
    typed = data.with_format("torch", columns=["weight"], output_all_columns=True, dtype=torch.float16)
    batch = next(iter(hfpad.make_loader(typed, tokenizer, batch_size=4)))
    assert (batch["token_type_ids"].max(), batch.extras["weight"].dtype) == (1, torch.float16)


@pytest.mark.parametrize("non_blocking", [False, True])
def test_non_blocking(non_blocking, tmp_path, monkeypatch):
    trainer = trainer_for(tmp_path, 4, accelerator_config={"non_blocking": non_blocking})
    moves, move = [], torch.Tensor.to
    monkeypatch.setattr(torch.Tensor, "to", lambda *a, **k: moves.append(k.get("non_blocking")) or move(*a, **k))
    for run in (trainer.train, trainer.evaluate):
        moves.clear()
        run()
        assert moves.count(True) == 3 * non_blocking


@pytest.mark.skipif(not hasattr(transformers.TrainingArguments, "dataloader_in_order"), reason="a later argument")
def test_batches_out_of_order_are_for_training_and_have_no_state(tmp_path):
    trainer = trainer_for(tmp_path, 4, dataloader_in_order=False, dataloader_num_workers=1)
    assert (trainer.get_train_dataloader().in_order, trainer.get_eval_dataloader().in_order) == (False, True)
    with pytest.raises(HfpadError, match="in_order=False"):
        trainer.get_train_dataloader().state_dict()
    saving = trainer_for(tmp_path, 4, dataloader_in_order=False, dataloader_num_workers=1, save_strategy="steps")
    with pytest.warns(HfpadWarning, match="is ignored"):
        assert saving.get_train_dataloader().in_order


def test_the_models_eos_is_aligned_as_by_the_stock_trainer(tmp_path):
    rows, saved = datasets.Dataset.from_dict({"input_ids": [[5, 6]], "labels": [[5, 6]]}), []
    for kind in (hfpad.Trainer, transformers.Trainer):
        model, tokenizer = tiny("llama", "ForCausalLM", eos_token_id=7, bos_token_id=8)
        tokenizer = tokenizer if kind is hfpad.Trainer else stock("smollm")
        kind(model, arguments(tmp_path), None, rows, processing_class=tokenizer).train()
        saved.append([(each.eos_token_id, each.bos_token_id) for each in (model.config, model.generation_config)])
    assert saved[0] == saved[1]
    assert saved[0][0][0] == stock("smollm").eos_token_id
