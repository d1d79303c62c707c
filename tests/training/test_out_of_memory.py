"""Running out of memory changes neither the weights nor the predictions."""

import re

import numpy as np
import pytest
import torch
import transformers

import hfpad
from hfpad import HfpadError, Padding, Policy
from tests.support import assert_close, short_of_memory
from tests.training.jobs import HEADS, arguments, job, weights
from tests.training.losses import Run

either_pass = pytest.mark.parametrize("where", ["forward", "backward"])


def reader_of(model):
    return model.get_encoder() if model.config.is_encoder_decoder else model


def trainer_of(task, folder, policy=None, kind=hfpad.Trainer, collator=None, **options):
    model, tokenizer, data = job(task, 23, policy)
    args = arguments(folder, learning_rate=0.05, per_device_train_batch_size=6, **options)
    return kind(model, args, collator, data, data, tokenizer)


@either_pass
@pytest.mark.parametrize(
    ("task", "padding"), [("qa", "longest"), ("seq2seq", "longest"), ("causal", "free"), ("tagging", "free")]
)
def test_the_weights_and_the_logged_losses_are_those_of_an_undisturbed_run(task, padding, where, tmp_path, caplog):
    policy = Policy(padding=Padding(padding))
    calm, disturbed = (trainer_of(task, tmp_path, policy, gradient_accumulation_steps=2) for _ in range(2))
    failures = short_of_memory(reader_of(disturbed.model), 38, where=where)
    calm.train(), disturbed.train()
    assert_close(weights(disturbed.model), weights(calm.model))
    assert_close(*([entry["loss"] for entry in each.state.log_history[:-1]] for each in (disturbed, calm)))
    assert len(re.findall(r"out of memory in training.*max_tokens=\d+", caplog.text)) == len(failures) > 0
    known = len(failures)
    disturbed.train()
    assert len(failures) == known  # The lower budget is kept.


def test_a_failure_after_other_micro_batches_of_the_step(tmp_path):
    trainer, calls = (run := Run("tagging")).trainer(tmp_path), []

    def fail_once(gradient):
        calls.append(gradient)
        if len(calls) == 3:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    trainer.model.bert.encoder.layer[0].output.dense.weight.register_hook(fail_once)
    assert_close(trainer.train().training_loss, run.expected()[0])
    assert_close(weights(trainer.model), run.expected()[1])
    assert len(calls) > 7


@pytest.mark.parametrize("task", HEADS)
def test_evaluation_gives_the_same_loss_and_predictions(task, tmp_path):
    trainer = trainer_of(task, tmp_path)
    calm = trainer.predict(trainer.eval_dataset)
    failures = short_of_memory(reader_of(trainer.model), 38)
    disturbed = trainer.predict(trainer.eval_dataset)
    assert failures
    assert_close(disturbed.metrics["test_loss"], calm.metrics["test_loss"])
    np.testing.assert_equal(disturbed.label_ids, calm.label_ids)
    ours, theirs = (each.predictions for each in (disturbed, calm))
    ours, theirs = (ours[0], theirs[0]) if isinstance(ours, tuple) else (ours, theirs)
    is_real = calm.label_ids != -100 if ours.ndim == 3 else slice(None)
    assert_close(ours[is_real], theirs[is_real])


def test_parts_keep_to_the_policys_widths(tmp_path):
    trainer, widths = trainer_of("tagging", tmp_path, Policy(padding=Padding(multiple_of=8))), set()
    short_of_memory(trainer.model, 38)
    trainer.model.classifier.register_forward_hook(lambda _, a, output: widths.add(output.shape[1]))
    trainer.train()
    assert widths == {8, 16, 24}


def test_under_a_stock_collator(tmp_path):
    collator = transformers.DataCollatorForTokenClassification(job("tagging")[1].tokenizer)
    calm, disturbed = (trainer_of("tagging", tmp_path, collator=collator) for _ in range(2))
    failures = short_of_memory(disturbed.model, 38, where="backward")
    calm.train(), disturbed.train()
    assert failures
    assert_close(weights(disturbed.model), weights(calm.model))


@pytest.mark.parametrize("stage", ["train", "evaluate"])
def test_a_row_that_cannot_fit_is_named(stage, tmp_path):
    trainer = trainer_of("tagging", tmp_path)
    lengths = [len(ids) for ids in trainer.train_dataset["input_ids"]]
    short_of_memory(trainer.model, max(lengths) - 1)
    with pytest.raises(
        HfpadError, match=rf"row \d+ runs out of memory even alone, with {max(lengths)} tokens"
    ) as error:
        getattr(trainer, stage)()
    assert lengths[int(re.search(r"row (\d+)", str(error.value))[1])] == max(lengths)
    assert isinstance(error.value, torch.OutOfMemoryError)


def test_a_training_step_of_ones_own_is_tried_again_only_if_no_gradient_would_be_lost(tmp_path):
    class Own(hfpad.Trainer):
        def training_step(self, *args, **kwargs):
            return super().training_step(*args, **kwargs)

    calm, disturbed = (trainer_of("tagging", tmp_path, kind=Own) for _ in range(2))
    short_of_memory(disturbed.model, 38, where="backward")
    calm.train(), disturbed.train()
    assert_close(weights(disturbed.model), weights(calm.model))

    def fail(model, inputs):
        if model.classifier.weight.grad is not None:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    trainer = trainer_of("tagging", tmp_path, kind=Own, gradient_accumulation_steps=2)
    trainer.model.register_forward_pre_hook(fail)
    with pytest.raises(HfpadError, match=r"own training_step.*Set max_tokens="):
        trainer.train()


def test_another_error_is_not_tried_again(tmp_path):
    trainer, calls = trainer_of("tagging", tmp_path), []
    trainer.model.register_forward_pre_hook(lambda *_: calls.append(1) or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    assert len(calls) == 1
