"""A loss of the user's gives the gradient of the whole step, however that is split."""

import operator

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import hfpad
from hfpad import HfpadError, HfpadWarning, Padding, Policy
from tests.support import assert_close, short_of_memory
from tests.training.jobs import arguments, job, weights
from tests.training.losses import CLASSES, FORMULAS, Run, own_trainer

PADDINGS = [Padding(), Padding("free"), Padding(multiple_of=8), Padding("max_length")]


@pytest.mark.parametrize("formula", FORMULAS)
def test_what_a_loss_is_a_mean_over_is_found(formula, tmp_path):
    Run("causal", formula).check(tmp_path)


@st.composite
def runs(draw):
    task = draw(st.sampled_from(["causal", "tagging", "classification"]))
    formula = draw(st.none() | st.sampled_from(list(FORMULAS)))
    kinds = {
        "causal": ["", "row", "label"],
        "tagging": ["row", "label+class"],
        "classification": ["class", "row+class"],
    }
    rows, weighting = draw(st.integers(5, 12)), "" if formula else draw(st.sampled_from(kinds[task]))
    options = {
        "max_tokens": draw(st.none() | st.integers(40, 120)),
        "global_batch_size": draw(st.sampled_from([None, rows])),
    }
    memory = draw(st.none() | st.tuples(st.sampled_from(["forward", "backward"]), st.integers(80, 120)))
    return Run(
        task, formula, weighting, draw(st.sampled_from(PADDINGS)), rows, draw(st.integers(1, 12)), options, memory
    )


@settings(max_examples=max(settings.default.max_examples // 10, 30))
@given(run=runs())
def test_any_loss_and_any_split(run, tmp_path):
    run.check(tmp_path)


def test_the_loss_gets_padded_rows_within_the_budget_while_the_backbone_runs_flat(tmp_path):
    run = Run("causal", "rows times weights", padding=Padding("free"), options={"max_tokens": 60})
    trainer, logits, states = run.trainer(tmp_path), [], []
    trainer.model.lm_head.register_forward_hook(lambda _, a, output: logits.append(output.shape[:2]))
    trainer.model.transformer.h[0].register_forward_hook(lambda _, a, output: states.append(a[0].shape[:2]))
    trainer.add_callback(
        type(
            "Clear",
            (transformers.TrainerCallback,),
            {"on_step_begin": lambda *a, **k: logits.clear() or states.clear()},
        )
    )
    trainer.train()
    assert max(rows for rows, _ in logits) > 1
    assert max(rows * width for rows, width in logits) <= 60
    assert sum(rows * width for rows, width in states) == sum(map(len, trainer.train_dataset["input_ids"]))
    assert_close(weights(trainer.model), run.expected()[1])


def test_packed_rows_come_apart_for_a_loss_over_rows(tmp_path):
    model, tokenizer, data = (run := Run("causal", "rows", padding=Padding("free"))).parts()
    args, kind = (
        arguments(tmp_path, gradient_accumulation_steps=99, per_device_train_batch_size=1),
        own_trainer("causal", "rows"),
    )
    kind(model, args, None, hfpad.pack(data, 40), None, tokenizer, pad_values={"scale": 0}).train()
    assert_close(weights(model), run.expected()[1])


@pytest.mark.parametrize("way", ["cross_entropy", "look-up", "compute_loss_func"])
@pytest.mark.parametrize("task", ["classification", "tagging"])
def test_class_weights_of_ones_own(task, way, tmp_path):
    def loss_of(output, labels, num_items_in_batch=None):
        logits, labels = output.logits.view(-1, 2), labels.flatten()
        if way != "look-up":
            return torch.nn.CrossEntropyLoss(weight=CLASSES)(logits, labels)
        each = CLASSES[labels[labels != -100]]
        return F.cross_entropy(logits, labels, reduction="none")[labels != -100] @ each / each.sum()

    class Own(hfpad.Trainer):
        def compute_loss(self, model, inputs, **_):
            labels = inputs.pop("labels")
            return loss_of(model(**inputs), labels)

    model, tokenizer, data = job(task)
    args = arguments(tmp_path, gradient_accumulation_steps=99, per_device_train_batch_size=3)
    kind, options = (hfpad.Trainer, {way: loss_of}) if way == "compute_loss_func" else (Own, {})
    kind(model, args, None, data, processing_class=tokenizer, **options).train()
    assert_close(weights(model), Run(task, None, "class").expected()[1])


@pytest.mark.parametrize("checks_for_none", [True, False])
def test_a_loss_that_divides_by_num_items_in_batch(checks_for_none, tmp_path):
    class Own(hfpad.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels = inputs.pop("labels")
            total = F.cross_entropy(model(**inputs).logits.transpose(1, 2), labels, reduction="sum")
            return total / (
                (labels != -100).sum() if checks_for_none and num_items_in_batch is None else num_items_in_batch
            )

    model, tokenizer, data = job("tagging")
    args = arguments(tmp_path, gradient_accumulation_steps=99, per_device_train_batch_size=3)
    Own(model, args, None, data, processing_class=tokenizer).train()
    assert_close(weights(model), Run("tagging").expected()[1])


def test_a_loss_inside_a_model_of_ones_own(tmp_path):
    class RowMean(torch.nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, input_ids, attention_mask, labels):
            logits = self.inner(input_ids, attention_mask).logits
            losses = F.cross_entropy(logits.transpose(1, 2), labels, reduction="none")
            return {"loss": FORMULAS["rows"](losses, labels, None)}

    model, tokenizer, data = job("tagging")
    args = arguments(tmp_path, gradient_accumulation_steps=99, per_device_train_batch_size=3)
    hfpad.Trainer(RowMean(model), args, None, data, processing_class=tokenizer).train()
    assert_close(weights(model), Run("tagging", "rows").expected()[1])


def test_a_stream_is_tried_on_its_first_rows_and_loses_none(tmp_path):
    model, tokenizer, data = (run := Run("tagging", "rows")).parts()

    class Once(torch.utils.data.IterableDataset):
        rows = iter(data)

        def __iter__(self):
            return self.rows

    args = arguments(tmp_path, gradient_accumulation_steps=99, per_device_train_batch_size=3, max_steps=1)
    own_trainer("tagging", "rows")(model, args, None, Once(), None, tokenizer, pad_values={"scale": 0}).train()
    assert_close(weights(model), run.expected()[1])


class Counting(hfpad.Trainer):
    def compute_loss(self, model, inputs, **_):
        self.calls = getattr(self, "calls", 0) + 1
        self.log({"noise": torch.rand(1).item()})
        return model(**inputs).loss


def test_the_trial_leaves_no_trace(tmp_path):
    """With dropout, so that a draw from the generator would show."""
    results = []
    for unit in (None, "token"):
        model, tokenizer, data = job("tagging", hidden_dropout_prob=0.3)
        args = arguments(tmp_path, gradient_accumulation_steps=2, per_device_train_batch_size=3)
        (trainer := Counting(model, args, None, data, processing_class=tokenizer, loss_unit=unit)).train()
        results.append((weights(model), trainer.calls, [entry.get("noise") for entry in trainer.state.log_history]))
    assert torch.equal(results[0][0], results[1][0])
    assert results[0][1:] == results[1][1:]
    assert results[0][1] == 4


def test_the_trial_puts_back_the_modules_and_arrays_that_a_loss_updates(tmp_path):
    class Stateful(hfpad.Trainer):
        def compute_loss(self, model, inputs, **_):
            for mean, weight in zip(self.teacher.parameters(), model.parameters(), strict=True):
                mean.data.mul_(0.5).add_(weight.data)
            self.teacher.classifier.bias.data = self.teacher.classifier.bias.data + 1
            self.queue.running_mean += 1
            self.counts += 1
            model.calls = getattr(model, "calls", 0) + 1
            return model(**inputs).loss

    states = []
    for unit in (None, "token"):
        model, tokenizer, data = job("tagging")
        trainer = Stateful(model, arguments(tmp_path), None, data, processing_class=tokenizer, loss_unit=unit)
        trainer.teacher, trainer.queue, trainer.counts = job("tagging")[0], torch.nn.BatchNorm1d(1), np.zeros(1)
        trainer.train()
        assert (trainer.queue.running_mean.item(), trainer.counts.item(), model.calls) == (2, 2, 2)
        states.append(weights(trainer.teacher))
    assert torch.equal(*states)


def classifying(formula, folder, column=None, values=None, **overrides):
    """A Trainer whose loss is `formula(trainer, model, inputs, each row's loss, the column)`, for one step in parts."""

    class Own(hfpad.Trainer):
        def compute_loss(self, model, inputs, **_):
            labels, extra = inputs.pop("labels"), inputs.pop(column, None)
            return formula(
                self, model, inputs, F.cross_entropy(model(**inputs).logits, labels, reduction="none"), extra
            )

    model, tokenizer, data = job("classification", 40, **overrides)
    args = arguments(folder, gradient_accumulation_steps=20, per_device_train_batch_size=2, remove_unused_columns=False)
    return Own(model, args, None, data.add_column(column, values) if column else data, processing_class=tokenizer)


def after_weighting(values):
    model, _, data = job("classification", 40)
    losses = [model(torch.tensor([row["input_ids"]]), labels=torch.tensor([row["labels"]])).loss for row in data]
    loss = sum(each * weight for each, weight in zip(losses, values, strict=True)) / sum(values)
    return weights(model) - torch.cat([each.flatten() for each in torch.autograd.grad(loss, model.parameters())])


@pytest.mark.parametrize("column", ["w", "loss_weight"])
@pytest.mark.parametrize(
    "values", [[1] * 29 + [9] + [1] * 10, [1.0] * 7 + [9.0] + [1.0] * 32, [0.0, 0.0, 0.0, 2.0, 0.0, 0.0, 0.0, 1.0] * 5]
)
def test_weights_that_are_nearly_all_equal_or_zero(column, values, tmp_path):
    trainer = classifying(lambda t, m, i, losses, w: (losses * w).sum() / w.sum(), tmp_path, column, values)
    trainer.train()
    assert_close(weights(trainer.model), after_weighting(values))


@pytest.mark.parametrize("name", ["args.gradient_accumulation_steps", "current_gradient_accumulation_steps"])
def test_a_loss_that_divides_by_the_accumulation_itself(name, tmp_path):
    trainer = classifying(lambda trainer, m, i, losses, _: losses.mean() / operator.attrgetter(name)(trainer), tmp_path)
    trainer.train()
    assert_close(weights(trainer.model), after_weighting([1] * 40))


def second_task(trainer, model, inputs, losses, others):
    return losses.mean() + losses[others != -100].square().sum() / (others != -100).sum().clamp(min=1)


def hardest(trainer, model, inputs, losses, _):
    return losses.topk(min(4, len(losses))).values.mean()


def r_drop(trainer, model, inputs, losses, _):
    first, second = (model(**inputs).logits for _ in range(2))
    return losses.mean() + (first - second).square().sum()


@pytest.mark.parametrize(
    ("formula", "values"),
    [
        (second_task, [-100] * 38 + [1, 1]),
        (second_task, [1] * 38 + [-100] * 2),
        (hardest, [0] * 40),
        (r_drop, [0] * 40),
    ],
)
def test_a_dependence_on_the_split_that_three_rows_need_not_show(formula, values, tmp_path):
    with pytest.warns(HfpadWarning, match="depends on the batch size"):
        classifying(formula, tmp_path, "others", values, hidden_dropout_prob=0.1).train()


def test_loss_unit_says_it_outright(tmp_path):
    Run("tagging", "rows", options={"loss_unit": "row"}).check(tmp_path)
    with pytest.raises(AssertionError):
        Run("tagging", "rows", options={"loss_unit": "token"}).check(tmp_path)
    with pytest.raises(HfpadError, match="This Trainer has none"):
        Run("tagging", options={"loss_unit": "row"}).check(tmp_path)
    with pytest.raises(HfpadError, match="loss_unit"):
        Run("tagging", options={"loss_unit": "rows"}).trainer(tmp_path)


class InBatch(transformers.Trainer):
    """Each row is told from the others of its batch."""

    def compute_loss(self, model, inputs, **_):
        self.sizes = [*getattr(self, "sizes", []), len(inputs["input_ids"])]
        states = model.base_model(inputs["input_ids"], inputs["attention_mask"]).last_hidden_state
        return F.cross_entropy(states[:, 0] @ states[:, 1].T / 4, torch.arange(len(states)))


class MixedInBatch(hfpad.TrainerMixin, InBatch): ...


def test_in_batch_negatives_are_accumulated_as_in_stock_and_the_user_is_told(tmp_path):
    options = {
        "gradient_accumulation_steps": 3,
        "per_device_train_batch_size": 4,
        "train_sampling_strategy": "sequential",
    }
    (ours, tokenizer, data), (theirs, *_) = job("classification"), job("classification")
    with pytest.warns(HfpadWarning, match="accumulation and more ranks do not make a larger batch"):
        MixedInBatch(ours, arguments(tmp_path, **options), None, data, processing_class=tokenizer).train()
    stock = InBatch(theirs, arguments(tmp_path, **options), None, data, processing_class=tokenizer.tokenizer)
    stock.model_accepts_loss_kwargs = False
    stock.train()
    assert_close(weights(ours), weights(theirs))


@pytest.mark.parametrize(("size", "remedy"), [(None, "Set max_tokens="), (11, "Lower global_batch_size")])
def test_in_batch_negatives_are_never_split(size, remedy, tmp_path):
    model, tokenizer, data = job("classification", policy=Policy(padding=Padding("free")))
    args = arguments(tmp_path, per_device_train_batch_size=2 if size else 11)
    (trainer := MixedInBatch(model, args, None, data, processing_class=tokenizer, global_batch_size=size)).train()
    assert trainer.sizes == [11]
    short_of_memory(model, 60)
    with pytest.raises(HfpadError, match=f"may depend on the split. {remedy}"):
        trainer.train()


def test_a_loss_that_cannot_be_tried_is_said_to_be_so(tmp_path):
    class Own(hfpad.Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs).loss * self.factor

    class Setter(transformers.TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            trainer.factor = 1

    model, tokenizer, data = job("tagging")
    args = arguments(tmp_path, gradient_accumulation_steps=99, per_device_train_batch_size=3)
    trainer = Own(model, args, None, data, processing_class=tokenizer, callbacks=[Setter()])
    with pytest.warns(HfpadWarning, match="could not try.*factor.*loss_unit"):
        trainer.train()
    assert_close(weights(model), Run("tagging").expected()[1])


class Replicas(torch.nn.Module):
    """Stands in for `DataParallel`, which needs GPUs: it scatters rows, and gathers a loss for each device."""

    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, **inputs):
        chunks = {name: value.chunk(2) if torch.is_tensor(value) else [value] * 2 for name, value in inputs.items()}
        count = len(chunks["input_ids"])
        outputs = [self.module(**{name: each[n] for name, each in chunks.items()}) for n in range(count)]
        joined = {
            key: torch.cat([torch.atleast_1d(each[key]) for each in outputs])
            for key in ("loss", "logits")
            if key in outputs[0]
        }
        return type(outputs[0])(**joined)


def summed(output, labels, num_items_in_batch):
    return F.cross_entropy(output.logits.transpose(1, 2), labels, reduction="sum") / num_items_in_batch


@pytest.mark.parametrize(
    "run",
    [
        Run("causal", padding=Padding("free")),
        Run("tagging", None, "row+class"),
        Run("tagging", "rows"),
        Run("tagging", options={"compute_loss_func": summed}),
    ],
    ids=["flat", "weights", "own", "func"],
)
def test_data_parallel_is_exact(run, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.TrainingArguments, "n_gpu", 2)
    monkeypatch.setattr(torch.nn, "DataParallel", Replicas)
    run.check(tmp_path)
