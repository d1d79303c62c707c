"""Under `global_batch_size`, a step is the same examples however it is run."""

import datasets
import pytest

import hfpad
from hfpad import HfpadError, Padding, Policy
from tests.support import assert_close
from tests.training.jobs import arguments, job, weights
from tests.training.steps_on_ranks import global_run


def trained(folder, padding="longest", max_tokens=None, **options):
    model, tokenizer, data = job("causal", 23, Policy(padding=Padding(padding)))
    args, shapes = arguments(folder, learning_rate=0.05, num_train_epochs=2, **options), []
    trainer = hfpad.Trainer(
        model, args, None, data, None, tokenizer, max_tokens=max_tokens, global_batch_size=6, head_at_targets=False
    )
    model.register_forward_pre_hook(
        lambda module, _, given: shapes.append(given["input_ids"].shape) if module.training else None, with_kwargs=True
    )
    trainer.train()
    assert (trainer.state.global_step, args.gradient_accumulation_steps) == (
        8,
        options.get("gradient_accumulation_steps", 1),
    )
    return trainer, shapes


@pytest.mark.parametrize(
    "options",
    [
        {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 5},
        {"per_device_train_batch_size": 4, "train_sampling_strategy": "group_by_length"},
        {"max_tokens": 40},
        {"max_tokens": 25, "padding": "free"},
    ],
)
def test_the_run_is_the_same_whatever_the_budget(options, tmp_path):
    (whole, _), (split, shapes) = trained(tmp_path, per_device_train_batch_size=6), trained(tmp_path, **options)
    assert_close(weights(split.model), weights(whole.model))
    assert max(rows for rows, _ in shapes) <= options.get("per_device_train_batch_size", 6)
    assert max(rows * width for rows, width in shapes) <= options.get("max_tokens", 99)
    real, cells = 2 * sum(map(len, split.train_dataset["input_ids"])), sum(rows * width for rows, width in shapes)
    assert_close(split.state.log_history[-1]["padding_share"], 1 - real / cells, 1e-3)


@pytest.mark.parametrize("is_stream", [False, True])
def test_an_examples_windows_are_in_one_step(is_stream, tmp_path):
    model, tokenizer, _ = job("classification", policy=Policy(8, windows=hfpad.Windows(stride=1)))
    texts = datasets.Dataset.from_dict({"text": ["t7 " * (1 + 3 * row) for row in range(7)], "label": [0, 1] * 3 + [0]})
    rows = tokenizer.prepare(texts.to_iterable_dataset() if is_stream else texts, hfpad.tasks.Classification())
    trainer = hfpad.Trainer(model, arguments(tmp_path, max_steps=3), None, rows, None, tokenizer, global_batch_size=3)
    owners = [row["example_index"] for row in rows]
    steps = [{owners[index] for index in batch.indices} for batch in trainer.get_train_dataloader()]
    assert len(owners) > 7
    assert [len(step) for step in steps] == [3, 3, 1]


def test_resuming_with_another_size_is_refused(tmp_path):
    global_run(tmp_path, "dataset", 2).train()
    for size in (4, None):
        trainer = global_run(tmp_path, "dataset", 2)
        trainer.global_batch_size = size
        with pytest.raises(HfpadError, match="global_batch_size=5"):
            trainer.train(str(tmp_path / "checkpoint-4"))
