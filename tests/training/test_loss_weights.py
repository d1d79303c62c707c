"""`loss_weight` and `class_weights`: the loss is `sum(w * l) / sum(w)` over the step's targets."""

import dataclasses

import datasets
import pytest
import torch
import torch.nn.functional as F
import transformers
from sklearn.utils.class_weight import compute_class_weight

import hfpad
from hfpad import HfpadError, Padding, Policy, tasks
from tests.support import assert_close
from tests.training.jobs import arguments, job, small, weights
from tests.training.losses import CLASSES, Run

ONE_STEP = {"gradient_accumulation_steps": 99, "per_device_train_batch_size": 3}


def stepped(model, loss):
    gradients = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
    return weights(model) - torch.cat([gradient.flatten() for gradient in gradients])


def alone(model, row):
    return model(**{name: torch.tensor([value]) for name, value in row.items() if name != "loss_weight"})


@pytest.mark.parametrize(
    "run",
    [
        Run("causal", None, "row", Padding("free"), options={"max_tokens": 40, "share_prefixes": True}),
        Run("causal", None, "label", Padding(side="left")),
        Run("causal", None, "label", Padding("free"), options={"head_at_targets": False}),
        Run("masked", None, "label"),
        Run("seq2seq", None, "label"),
        Run("seq2seq", None, "row"),
        Run("tagging", None, "label+class", Padding("free")),
        Run("decoder_classification", None, "row+class"),
    ],
    ids=lambda run: f"{run.task}-{run.weighting}",
)
def test_weights_give_the_weighted_mean(run, tmp_path):
    run.check(tmp_path)


@pytest.mark.parametrize("task", ["qa", "multi_label"])
def test_a_rows_weight_under_other_heads(task, tmp_path):
    model, tokenizer, data = job(task)
    data = data.add_column("loss_weight", [0.01 * (1 + row % 3) for row in range(len(data))])
    loss = sum(alone(model, row).loss * row["loss_weight"] for row in data) / sum(data["loss_weight"])
    expected = stepped(model, loss)
    hfpad.Trainer(model, arguments(tmp_path, **ONE_STEP), None, data, processing_class=tokenizer).train()
    assert_close(weights(model), expected)


def test_weights_survive_packing(tmp_path):
    model, tokenizer, data = (run := Run("causal", None, "label", Padding("free"))).parts()
    packed = hfpad.pack(data, 40)
    assert len(packed) < len(data)
    hfpad.Trainer(model, arguments(tmp_path, **ONE_STEP), None, packed, processing_class=tokenizer).train()
    assert_close(weights(model), run.expected()[1])


def test_the_weights_of_a_task_that_calls_them_weights(tmp_path):
    @dataclasses.dataclass(frozen=True)
    class Decaying(tasks.CausalLM):
        name = "decaying"

        def schema(self):
            return super().schema().with_columns(weights=tasks.Column("input", per="token", fill=0.0))

        def rows(self, examples, encoder):
            rows = super().rows(examples, encoder)
            decay = rows.input_ids.like(0.5 ** rows.input_ids.positions())
            return dataclasses.replace(rows, columns={**rows.columns, "weights": decay})

    model, tokenizer = small("gpt2", "ForCausalLM", Policy())
    data = tokenizer.prepare(datasets.Dataset.from_dict({"text": ["t7 t8 t9 t10 t11", "t9 t6"]}), Decaying())
    total = count = 0
    for ids in map(torch.tensor, data["input_ids"]):
        each = 0.5 ** torch.arange(1.0, len(ids))
        total, count = (
            total + F.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none") @ each,
            count + each.sum(),
        )
    expected = stepped(model, total / count)
    hfpad.Trainer(model, arguments(tmp_path), None, data, processing_class=tokenizer).train()
    assert_close(weights(model), expected)


@pytest.mark.parametrize("options", [{}, {"dataloader_drop_last": True}], ids=["hfpad's loader", "stock loader"])
def test_a_rows_weight_under_a_stock_collator(options, tmp_path):
    model, tokenizer, data = (run := Run("tagging", None, "row", rows=12)).parts()
    collator = transformers.DataCollatorForTokenClassification(tokenizer.tokenizer)
    hfpad.Trainer(model, arguments(tmp_path, **ONE_STEP, **options), collator, data).train()
    assert_close(weights(model), run.expected()[1])
    with pytest.raises(HfpadError, match="a weight for each label"):
        hfpad.Trainer(model, arguments(tmp_path), collator, Run("tagging", None, "label").parts()[2]).train()


@pytest.mark.parametrize("smoothing", [0, 0.2])
@pytest.mark.parametrize("given", [[1, 5], {"SPAM": 5}, {1: 5.0}, CLASSES, "balanced"])
def test_class_weights_are_those_of_cross_entropy_on_the_whole_step(given, smoothing, tmp_path):
    model, tokenizer, data = job("classification")
    model.config.id2label, labels = {0: "ham", 1: "spam"}, torch.tensor(data["labels"][:])
    balanced = compute_class_weight("balanced", classes=labels.unique().numpy(), y=labels.numpy())
    weight = torch.tensor(balanced).float() if isinstance(given, str) else CLASSES
    logits = torch.cat([alone(model, row).logits for row in data])
    expected = stepped(model, F.cross_entropy(logits, labels, weight, label_smoothing=smoothing))
    args = arguments(tmp_path, label_smoothing_factor=smoothing, **ONE_STEP)
    hfpad.Trainer(model, args, None, data, processing_class=tokenizer, class_weights=given).train()
    assert_close(weights(model), expected)


@pytest.mark.parametrize(
    ("task", "given", "message"),
    [
        ("classification", [1, 2, 3], "3 weights, and the model 2 classes"),
        ("classification", [1, -2], "at least 0"),
        ("classification", {"eggs": 2}, "no class of the model"),
        ("classification", "even", "'balanced'"),
        ("causal", [1, 2], "loss_weight column"),
    ],
)
def test_class_weights_that_do_not_fit_are_refused(task, given, message, tmp_path):
    model, tokenizer, data = job(task)
    with pytest.raises(HfpadError, match=message):
        hfpad.Trainer(model, arguments(tmp_path), None, data, processing_class=tokenizer, class_weights=given)


class Doubled(hfpad.Trainer):
    def compute_loss(self, *args, **kwargs):
        return 2 * super().compute_loss(*args, **kwargs)


class Deaf(hfpad.Trainer):
    def compute_loss(self, model, inputs, **_):
        return model(**inputs).loss


@pytest.mark.parametrize("weighting", ["row", "class"])
def test_a_loss_of_ones_own_applies_the_weights_or_is_refused(weighting, tmp_path):
    model, tokenizer, data = (run := Run("tagging", None, weighting)).parts()
    args = arguments(tmp_path, learning_rate=0.5, **ONE_STEP)
    options = {"processing_class": tokenizer, "class_weights": CLASSES if weighting == "class" else None}
    with pytest.raises(HfpadError, match=r"loss of Deaf ignores.*weight"):
        Deaf(model, args, None, data, **options).train()
    with pytest.raises(HfpadError, match="to a compute_loss_func"):
        hfpad.Trainer(model, args, None, data, compute_loss_func=lambda *a, **k: 0, **options).train()
    Doubled(model, args, None, data, **options).train()
    assert_close(weights(model), run.expected()[1])
