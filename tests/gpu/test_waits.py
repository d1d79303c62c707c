"""The host never waits for the device between the first layer and the loss, and elsewhere only a fixed few times."""

import pytest
import torch
import transformers

import hfpad
from hfpad import padding_free
from tests.gpu.support import (
    DEVICE,
    FREE,
    build,
    collated,
    flat_model,
    labelled,
    needs_kernel,
    random_rows,
    trainer_for,
)
from tests.gpu.watching import waits

FEW, MANY = random_rows(9, 30, prefix=20), random_rows(9, 30, 70, 3, 50, 51, 20, 90, prefix=20)


def waits_of_step(trainer):
    """Those of a run's second step: all of them, and those from its first layer to the end of its backward pass."""
    marks = []

    class Marker(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            marks.append(("step", len(found)))

    def mark_layer(*args):
        marks.append(("layer", len(found)))

    def backward(*args, **kwargs):
        stock_backward(*args, **kwargs)
        marks.append(("backward", len(found)))

    trainer.add_callback(Marker())
    trainer.model.model.layers[0].register_forward_pre_hook(mark_layer)
    stock_backward, trainer.accelerator.backward = trainer.accelerator.backward, backward
    with waits() as found:
        trainer.train()
    [(_, start), (_, layer), (_, end), (_, stop)] = marks[-4:]
    assert [name for name, _ in marks[-4:]] == ["step", "layer", "backward", "step"]
    return found[start:stop], found[layer:end]


def test_the_counter_sees_reads_and_blocking_copies():
    values = torch.arange(4, device=DEVICE)
    with waits() as found:
        host = torch.ones(4)
        host.sum().item()
        (values * 2).sum()
        assert found == []
        for wait in (values.tolist, values.nonzero, lambda: values[values > 1], lambda: host.to(DEVICE)):
            found.clear()
            wait()
            assert found


@pytest.mark.parametrize(
    ("kind", "precision"),
    [("mistral", "float32"), ("lfm2", "float32"), pytest.param("mistral", "bfloat16", marks=needs_kernel)],
)
def test_a_forward_pass_waits_only_before_its_first_layer(kind, precision):
    def count(rows):
        model, before = flat_model(kind, precision), []
        model(**collated(rows))  # The first call on a device tries its kernel.
        model.model.layers[0].register_forward_pre_hook(lambda *args: before.append(len(found)))
        with waits() as found:
            batch = collated(rows)
            found.clear()
            model(**batch).loss.backward()
        assert found[before[0] :] == []
        return len(found)

    assert count(FEW[:1]) <= count(FEW) == count(MANY) <= 12


def test_one_long_sequence_does_not_make_a_rotary_embedding_wait_for_each_short_one():
    model = build("llama")
    model.config.max_position_embeddings = 100
    model.config.rope_parameters = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(DEVICE)
    padding_free(model)

    def count(rows):
        with waits() as found:
            model(**collated(rows))
        return len(found)

    count(MANY[-2:])  # The first long sequence changes the embedding.
    assert count(MANY[-2:]) == count(MANY)


@needs_kernel
@pytest.mark.parametrize("variant", ["flat", "padded", "weighted"])
def test_a_trainers_step_waits_no_more_often_for_more_rows_or_layers(variant, tmp_path):
    def count(rows, layers):
        rows = [
            row | ({"loss_weight": 1.0 + n} if variant == "weighted" else {}) for n, row in enumerate(labelled(rows))
        ]
        model, policy = (
            build("llama", "bfloat16", num_hidden_layers=layers),
            FREE if variant != "padded" else hfpad.Policy(),
        )
        found, in_pass = waits_of_step(trainer_for(model, rows, tmp_path, policy, args={"max_steps": 2}))
        assert in_pass == []
        return len(found)

    assert count(FEW, 1) == count(MANY, 2) <= 25
