"""A Trainer's results do not depend on batching."""

import os
import re
import subprocess
import sys

import datasets
import numpy as np
import peft
import pytest
import torch
import transformers

import hfpad
from hfpad import HfpadError, Padding, Policy
from tests.media.on_ranks import MEDIA_JOBS, run_media
from tests.modeling.families import END, START, WORDS
from tests.support import ROOT, TEXTS, assert_close, either_side, tiny
from tests.training.documents import all_scores
from tests.training.jobs import HEADS, arguments, job, resumable, run_shared, weights
from tests.training.steps_on_ranks import RANK_JOBS, global_run
from tests.training.test_trl import run_uneven_pairs

GROUPED = {"train_sampling_strategy": "group_by_length"}


def alone(row):
    return {name: torch.tensor([value]) for name, value in row.items()}


def mean_loss(task, model, data):
    """The obvious way: each row alone, weighted by its targets."""
    total = count = 0
    for row in data:
        labels = row.get("labels")
        is_per_token = task in ("tagging", "masked", "causal", "seq2seq")
        targets = sum(label != -100 for label in labels[task == "causal" :]) if is_per_token else 1
        if targets:
            total, count = total + model(**alone(row)).loss * targets, count + targets
    return total / count


def expected_step(task, model, data):
    loss = mean_loss(task, model, data)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    gradients = torch.autograd.grad(loss, trained, materialize_grads=True)
    return loss.item(), weights(model) - torch.cat([gradient.flatten() for gradient in gradients])


def check_step(task, model, tokenizer, data, folder, options, kind=hfpad.Trainer, **extra):
    loss, after = expected_step(task, model, data)
    args = arguments(folder, gradient_accumulation_steps=99, **options)
    trainer = kind(model, args, train_dataset=data, processing_class=tokenizer, **extra)
    assert_close(trainer.evaluate(data)["eval_loss"], loss)
    assert_close(trainer.train().training_loss, loss)
    assert_close(weights(model), after)


@pytest.mark.parametrize("task", HEADS)
@pytest.mark.parametrize(
    ("options", "max_tokens"),
    [
        ({"per_device_train_batch_size": 11}, None),
        ({"per_device_train_batch_size": 1, "per_device_eval_batch_size": 1}, None),
        ({"per_device_train_batch_size": 4, "per_device_eval_batch_size": 3, **GROUPED}, None),
        ({}, 40),
    ],
)
def test_loss_and_gradient_are_those_of_the_rows_alone(task, options, max_tokens, tmp_path):
    check_step(task, *job(task), tmp_path, options, max_tokens=max_tokens)


@either_side
@pytest.mark.parametrize("task", ["qa", "tagging", "causal", "seq2seq"])
def test_padding_changes_nothing(task, side, tmp_path):
    check_step(task, *job(task, policy=Policy(40, padding=Padding("max_length", side=side))), tmp_path, {})


def test_peft(tmp_path):
    model, tokenizer, data = job("causal")
    config = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True, init_lora_weights=False)
    check_step("causal", peft.get_peft_model(model, config), tokenizer, data, tmp_path, {}, max_tokens=40)


def test_losses_and_collators_of_the_users_own(tmp_path):
    class Own(hfpad.TrainerMixin, transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            output = model(**inputs)
            return (output.loss, output) if return_outputs else output.loss

    def summed(output, labels, num_items_in_batch):
        loss = torch.nn.functional.cross_entropy(output.logits.flatten(0, 1), labels.flatten(), reduction="sum")
        return loss / num_items_in_batch

    collator = transformers.DataCollatorForTokenClassification(job("tagging")[1].tokenizer)
    options = {"per_device_train_batch_size": 1, "per_device_eval_batch_size": 3}
    for extra in ({"kind": Own}, {"compute_loss_func": summed}, {"data_collator": collator, "max_tokens": 40}):
        check_step("tagging", *job("tagging"), tmp_path, options, **extra)


@pytest.mark.parametrize("calls_super", [True, False])
def test_a_prediction_step_of_the_users_own_gets_the_exact_loss_and_the_order(calls_super, tmp_path):
    class Own(hfpad.Trainer):
        def prediction_step(self, model, inputs, *args, **kwargs):
            if calls_super:
                loss, logits, labels = super().prediction_step(model, dict(inputs), *args, **kwargs)
                return 2 * loss, logits, labels
            labels = inputs.pop("labels")
            logits = model(**inputs).logits.detach()
            return 2 * torch.nn.functional.cross_entropy(logits.transpose(1, 2), labels), logits, labels

    model, tokenizer, data = job("tagging")
    output = Own(model, arguments(tmp_path), processing_class=tokenizer, max_tokens=40).predict(data)
    assert_close(output.metrics["test_loss"], 2 * mean_loss("tagging", model, data).item())
    assert [row[: len(own)].tolist() for row, own in zip(output.label_ids, data["labels"], strict=True)] == data[
        "labels"
    ]


def test_takes_a_plain_tokenizer_and_a_model_init(tmp_path):
    _, tokenizer, data = job("causal")
    loss = mean_loss("causal", job("causal")[0], data)
    trainer = hfpad.Trainer(
        args=arguments(tmp_path, gradient_accumulation_steps=99),
        model_init=lambda: job("causal")[0],
        train_dataset=data,
        processing_class=tokenizer.tokenizer,
    )
    assert_close(trainer.train().training_loss, loss.item())


@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize("options", [GROUPED, {**GROUPED, "eval_accumulation_steps": 2}, {}])
def test_predict_and_compute_metrics_keep_the_datasets_order(options, is_stream, tmp_path):
    model, tokenizer, data = job("classification", 64)
    seen = []
    args = arguments(tmp_path, include_for_metrics=["inputs", "loss"], **options)
    trainer = hfpad.Trainer(model, args, processing_class=tokenizer, compute_metrics=lambda p: seen.append(p) or {})
    result = trainer.predict(data.to_iterable_dataset() if is_stream else data)
    expected = torch.cat([model(**alone(row)).logits for row in data]).detach()
    for output in (result, *seen):
        assert_close(output.predictions, expected)
        assert output.label_ids.tolist() == data["labels"][:]
    assert seen[0].inputs[:, 0].tolist() == [ids[0] for ids in data["input_ids"]]
    assert_close(seen[0].losses.mean().item(), result.metrics["test_loss"])


def test_metrics_a_batch_at_a_time_and_unjoined_batches(tmp_path):
    model, tokenizer, data = job("classification", 20)
    calls = []

    def metrics(prediction, compute_result):
        calls.append((len(prediction.predictions), compute_result))
        return {"calls": len(calls)}

    args = arguments(tmp_path, batch_eval_metrics=True, **GROUPED)
    assert (
        hfpad.Trainer(model, args, processing_class=tokenizer, compute_metrics=metrics).evaluate(data)["eval_calls"]
        == 3
    )
    assert calls == [(8, False), (8, False), (4, True)]
    args = arguments(tmp_path, eval_do_concat_batches=False, **GROUPED)
    labels = hfpad.Trainer(model, args, processing_class=tokenizer).predict(data).label_ids
    assert np.concatenate(labels).tolist() == data["labels"][:]


def test_no_span_logit_points_at_padding(tmp_path):
    model, tokenizer, data = job("qa")
    starts, _ = hfpad.Trainer(model, arguments(tmp_path), processing_class=tokenizer).predict(data).predictions
    assert (starts != -100).sum(1).tolist() == [len(ids) for ids in data["input_ids"]]


def test_seq2seq_generates_in_order(tmp_path):
    model, tokenizer, data = job("seq2seq")
    args = arguments(tmp_path, transformers.Seq2SeqTrainingArguments, predict_with_generate=True)
    result = hfpad.Seq2SeqTrainer(model, args, processing_class=tokenizer, max_tokens=40).predict(data, max_length=5)
    expected = [model.generate(alone(row)["input_ids"], max_length=5)[0].tolist() for row in data]
    assert [row[: len(ids)].tolist() for row, ids in zip(result.predictions, expected, strict=True)] == expected
    assert_close(result.metrics["test_loss"], mean_loss("seq2seq", model, data).item())


@pytest.mark.parametrize("max_tokens", [None, 50])
def test_every_row_is_trained_in_every_epoch_and_the_padding_is_logged(max_tokens, tmp_path):
    model, tokenizer, data = job("classification", 40)
    batches = []
    model.register_forward_pre_hook(lambda _, a, kwargs: batches.append(kwargs["attention_mask"]), with_kwargs=True)
    args = arguments(tmp_path, num_train_epochs=3, learning_rate=0.01, gradient_accumulation_steps=2)
    trainer = hfpad.Trainer(model, args, train_dataset=data, processing_class=tokenizer, max_tokens=max_tokens)
    metrics = trainer.train().metrics
    lengths = [length for mask in batches for length in mask.sum(1).tolist()]
    assert sorted(lengths) == sorted([len(ids) for ids in data["input_ids"]] * 3)
    assert lengths[:40] != lengths[40:80]
    assert_close(metrics["padding_share"], 1 - sum(lengths) / sum(mask.numel() for mask in batches))
    first = trainer.state.log_history[0]
    assert_close(
        first["padding_share"], 1 - sum(m.sum() for m in batches[:2]).item() / sum(m.numel() for m in batches[:2])
    )
    assert first["real_tokens_per_second"] > 0


def test_refuses_left_padding_for_a_classifier(tmp_path):
    model, tokenizer, _ = job("classification")
    left = hfpad.PolicyTokenizer(tokenizer.tokenizer, Policy(padding=Padding(side="left")))
    with pytest.raises(HfpadError, match="first column"):
        hfpad.Trainer(model, arguments(tmp_path), processing_class=left)


@pytest.fixture(scope="module")
def elsewhere(tmp_path_factory):
    """The folder of the jobs that need processes of their own, and the exit codes of those."""
    folder, loopback = tmp_path_factory.mktemp("jobs"), "lo0" if sys.platform == "darwin" else "lo"
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "0"}
    subprocess.run([sys.executable, "-m", "tests.training.jobs", folder], cwd=ROOT, env=environment, check=True)
    return folder, torch.load(folder / "exit_codes.pt")


@pytest.mark.parametrize("number", range(len(MEDIA_JOBS)))
def test_two_ranks_of_which_one_has_only_text_train_as_one_process(elsewhere, tmp_path, number):
    expected = run_media(tmp_path, *MEDIA_JOBS[number], ranks=1)
    for rank in range(2):
        assert_close(torch.load(elsewhere[0] / f"media{rank}.pt")[number], expected)


def test_a_killed_run_resumes_to_the_weights_of_an_unbroken_one(elsewhere):
    tmp_path, exit_codes = elsewhere
    unbroken = resumable(tmp_path / "unbroken")
    unbroken.train()
    assert exit_codes[0] == -9
    epoch = unbroken.state.max_steps // 3
    assert 7 % epoch  # The last checkpoint is in the middle of an epoch.
    for folder, checkpoint in [("killed", True), ("other", str(tmp_path / "unbroken" / f"checkpoint-{epoch}"))]:
        resumed = resumable(tmp_path / folder)
        resumed.train(checkpoint)
        assert_close(weights(resumed.model), weights(unbroken.model), 1e-6)

    last = tmp_path / "killed" / "checkpoint-7"
    assert transformers.AutoTokenizer.from_pretrained(last)("t7 t9")["input_ids"] == [START, 7, 9, END]
    assert transformers.AutoModel.from_pretrained(last).config.vocab_size == WORDS
    with pytest.raises(HfpadError, match=r"seed=42, not 1.*ignore_data_skip"):
        resumable(tmp_path / "other", data_seed=1).train(str(last))


def test_two_processes_give_the_step_and_the_predictions_of_one(elsewhere, tmp_path):
    folder, exit_codes = elsewhere
    assert exit_codes[1:] == [0, 0]
    expected, expected_pairs = run_shared(tmp_path), run_uneven_pairs(tmp_path)
    for rank in range(2):
        results, others, pairs = torch.load(folder / f"rank{rank}.pt", weights_only=False)
        assert others == {"refused": [False, False, True, True], "split": 2}
        for two, one in zip(pairs, expected_pairs, strict=True):
            assert_close(two, one)
        for (two, loss, after), (one, expected_loss, expected_after) in zip(results, expected, strict=True):
            assert_close(after, expected_after)
            assert_close([loss, two.metrics["test_loss"]], [expected_loss, one.metrics["test_loss"]])
            np.testing.assert_equal(two.label_ids, one.label_ids)
            if one.predictions is not None:
                ours, theirs = (
                    np.array(p[0] if isinstance(p, tuple) else p) for p in (two.predictions, one.predictions)
                )
                is_real = one.label_ids != -100 if theirs.ndim == 3 else slice(None)
                assert_close(ours[is_real], theirs[is_real])


def test_two_processes_give_the_metrics_by_example_of_one(elsewhere, tmp_path):
    expected = [pytest.approx(scores, rel=1e-4) for scores in all_scores(tmp_path)]
    assert [torch.load(elsewhere[0] / f"scores{rank}.pt") for rank in range(2)] == [expected] * 2


@pytest.mark.parametrize("name", RANK_JOBS)
def test_on_two_ranks_a_step_is_that_of_the_examples_alone(name, elsewhere):
    loss, after = RANK_JOBS[name].expected()
    for rank in range(2):
        result = torch.load(elsewhere[0] / f"steps{rank}.pt")[name]
        assert_close(result["weights"], after)
        assert_close([result["loss"], result["eval_loss"]], [loss, loss])
        assert bool(result["failures"]) == (rank in RANK_JOBS[name].failing_ranks)


def test_where_ranks_cannot_try_again_none_waits_and_the_error_names_a_budget(elsewhere):
    for rank in range(2):
        results = torch.load(elsewhere[0] / f"steps{rank}.pt")
        assert "runs out of memory even alone" in results["too long"]
        assert re.search(r"loss may wait for other ranks\. Set max_tokens=\d+\.", results["lockstep"])


@pytest.mark.parametrize("kind", ["dataset", "stream"])
def test_a_run_saved_on_two_ranks_resumes_on_one(kind, elsewhere, tmp_path):
    unbroken, resumed = global_run(tmp_path, kind, batch_size=4), global_run(tmp_path, kind, batch_size=1)
    unbroken.train()
    resumed.train(str(elsewhere[0] / kind / "checkpoint-4"))
    assert_close(weights(resumed.model), weights(unbroken.model))
    assert_close(torch.load(elsewhere[0] / "steps0.pt")[kind], weights(unbroken.model))


@pytest.mark.parametrize("name", ["_train_batch_size", "gather_function"])
def test_a_private_name_that_is_gone_is_an_error(name, tmp_path):
    class Renamed(transformers.Trainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            delattr(self, name)

    class Mine(hfpad.TrainerMixin, Renamed): ...

    with pytest.raises(HfpadError, match=f"has no {name}"):
        Mine(job("tagging")[0], arguments(tmp_path))


def test_the_stock_loader_gets_the_datasets_task(tmp_path):
    model, tokenizer = tiny("bert", "ForMaskedLM")
    rows = tokenizer.prepare(datasets.Dataset.from_dict({"text": TEXTS}), hfpad.tasks.MaskedLM(probability=0.9))
    args = arguments(tmp_path, dataloader_drop_last=True, per_device_train_batch_size=2)
    assert hfpad.Trainer(model, args, train_dataset=rows, processing_class=tokenizer).train().training_loss > 0
