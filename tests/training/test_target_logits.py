"""When a Trainer runs the head at targets only, and when it leaves the logits whole."""

import logging

import peft
import pytest
import torch
import transformers

import hfpad
from hfpad import Padding, Policy
from hfpad.modeling.head import output_layer
from hfpad.modeling.head.output_layer import Head
from tests.modeling.families import WORDS
from tests.support import assert_close
from tests.training.jobs import arguments, job, weights
from tests.training.test_trainer import check_step


@pytest.fixture
def calls(monkeypatch):
    """The batches whose loss was taken at the targets, without the probe's."""
    seen, loss = [], Head.loss

    def noted(self, hidden, targets):
        if hidden.shape[:2] != (2, 10):
            seen.append(targets)
        return loss(self, hidden, targets)

    monkeypatch.setattr(Head, "loss", noted)
    monkeypatch.setattr(output_layer, "CHUNK_LOGITS", 1)
    return seen


def trainer_for(folder, kind=hfpad.Trainer, options=None, change=lambda model: model, **extra):
    model, tok, data = job("masked")
    return kind(change(model), arguments(folder, **options or {}), train_dataset=data, processing_class=tok, **extra)


@pytest.mark.parametrize("padding", ["longest", "free"])
@pytest.mark.parametrize("task", ["causal", "masked"])
def test_it_is_on_under_any_padding(task, padding, calls, tmp_path):
    model, tok, data = job(task, policy=Policy(padding=Padding(padding)))
    check_step(task, model, tok, data, tmp_path, {})
    assert len(calls) == 4  # two batches, in evaluation and in training
    assert model(torch.tensor([[5, 6]]), labels=torch.tensor([[5, 6]])).logits.shape[:2] == (1, 2)


def test_with_an_adapter_and_checkpointing(calls, tmp_path):
    model, tok, data = job("causal")
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True, init_lora_weights=False)
    check_step("causal", peft.get_peft_model(model, adapter), tok, data, tmp_path, {"gradient_checkpointing": True})
    assert len(calls) == 4


def test_mixed_precision(calls, tmp_path):
    steps = []
    for is_on in (True, False):
        trainer = trainer_for(tmp_path, options={"bf16": True, "max_steps": 1}, head_at_targets=is_on)
        before = weights(trainer.model)
        trainer.train()
        steps.append(weights(trainer.model) - before)
    assert len(calls) == 1
    assert (steps[0] - steps[1]).norm() < 0.02 * steps[1].norm()


def test_a_compiled_model_is_not_compiled_again_at_each_step(calls, tmp_path):
    graphs, counts = [], []

    class Count(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            counts.append(len(graphs))

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    def train(is_compiled):
        model, tok, data = job("masked", rows=2, num_hidden_layers=0)
        args = arguments(tmp_path, num_train_epochs=3)
        trainer = hfpad.Trainer(model, args, None, data, processing_class=tok, head_at_targets=is_compiled)
        if is_compiled:
            model.compile(backend=backend)
            trainer.add_callback(Count)
        trainer.train()
        return weights(model)

    torch.compiler.reset()
    assert_close(train(True), train(False))
    assert len(calls) == 3
    assert counts[0] == counts[2] > 0


def test_a_metric_gets_its_logits(calls, tmp_path):
    trainer = trainer_for(tmp_path, compute_metrics=lambda found: {"classes": found.predictions.shape[-1]})
    assert trainer.evaluate(trainer.train_dataset)["eval_classes"] == WORDS
    assert not calls
    trainer.train()
    assert len(calls) == 2


class OwnLoss(hfpad.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).logits.square().mean()


class OwnStep(transformers.Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        assert model(**inputs).logits.ndim == 3
        return super().training_step(model, inputs, num_items_in_batch)


class Holder(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, labels):
        output = self.model(input_ids=input_ids, attention_mask=attention_mask, labels=labels)
        return {"loss": output.loss + output.logits.mean()}


def hooked(part):
    def change(model):
        part(model).register_forward_hook(lambda module, args, output: None)
        return model

    return change


@pytest.mark.parametrize(
    ("extra", "reason"),
    [
        ({"head_at_targets": False}, ""),
        ({"kind": OwnLoss}, "a loss of its own"),
        ({"kind": type("Mine", (hfpad.TrainerMixin, OwnStep), {})}, "steps of its own"),
        ({"compute_loss_func": lambda output, labels, num_items_in_batch: output.logits.mean()}, "a loss of its own"),
        ({"options": {"label_smoothing_factor": 0.1}}, "smoothed"),
        ({"change": Holder}, "a module or a hook"),
        ({"change": hooked(lambda model: model)}, "a module or a hook"),
        ({"change": hooked(lambda model: model.get_output_embeddings())}, "has hooks"),
    ],
)
def test_it_steps_aside_and_says_why(extra, reason, calls, caplog, tmp_path):
    with caplog.at_level(logging.INFO, "hfpad"):
        trainer_for(tmp_path, **extra).train()
    assert not calls
    assert [reason in line for line in caplog.messages if "logits" in line] == [True] * bool(reason)


def test_a_loss_that_is_set_on_the_instance_gets_its_logits(calls, tmp_path):
    trainer = trainer_for(tmp_path)
    trainer.compute_loss = lambda model, inputs, **options: model(**inputs).logits.square().mean()
    trainer.train()
    assert not calls


def test_logs_give_the_share_of_tokens_that_were_computed(tmp_path):
    model, tok, _ = job("causal", policy=Policy(padding=Padding("free")))
    rows = [{"input_ids": [*range(5, 15), number, number]} for number in range(20, 24)]
    trainer = hfpad.Trainer(model, arguments(tmp_path), train_dataset=rows, processing_class=tok, task="causal_lm")
    trainer.train()
    assert [entry["computed_share"] for entry in trainer.state.log_history] == [(10 + 4 * 2) / (4 * 12)] * 2
