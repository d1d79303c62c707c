"""A stream gives each row once over all ranks, resumes with its next batch, and says what it cannot verify."""

import warnings

import datasets
import numpy as np
import pytest
from datasets.distributed import split_dataset_by_node

import hfpad
from hfpad import HfpadError, HfpadWarning, make_loader, tasks
from tests.support import TEXTS, tiny, tok
from tests.training.jobs import arguments, job

ROWS = datasets.Dataset.from_dict({"input_ids": [[5] * (1 + row % 7) for row in range(400)], "id": range(400)})
DATA = datasets.Dataset.from_dict({"text": TEXTS})


def ids_on(rank, stream):
    loader = make_loader(stream, tok(), batch_size=8, rank=rank, world_size=2, buffer_size=64)
    return [row for batch in loader for row in batch.extras["id"].tolist()]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda stream: stream.shuffle(buffer_size=100), "without a seed"),
        (lambda stream: stream.shuffle(buffer_size=100).map(dict).filter(bool), "without a seed"),
        (lambda stream: split_dataset_by_node(stream, 0, 2).map(dict), "split_dataset_by_node"),
    ],
)
def test_a_stream_that_differs_between_ranks_is_refused(change, message):
    stream = change(ROWS.to_iterable_dataset(4))
    with pytest.raises(HfpadError, match=message):
        ids_on(0, stream)
    assert next(iter(make_loader(stream, tok(), batch_size=8)))


def test_interleaving_without_a_seed_is_refused_or_where_numpy_forgets_the_seed_doubted():
    stream = datasets.interleave_datasets([ROWS.to_iterable_dataset(4)] * 2, [0.5, 0.5])
    doubted, refused = (
        pytest.warns(HfpadWarning, match="cannot tell"),
        pytest.raises(HfpadError, match="without a seed"),
    )
    with doubted if np.__version__.startswith("1.") else refused:
        ids_on(0, stream)


def test_a_seeded_shuffle_gives_each_row_once():
    shares = [ids_on(rank, ROWS.to_iterable_dataset(4).shuffle(seed=1, buffer_size=100)) for rank in range(2)]
    assert sorted(shares[0] + shares[1]) == list(range(400))


@pytest.mark.parametrize(("micro_batches", "saves"), [(1, [2, 3, 4]), (2, [3, 4])])
def test_a_resumed_stream_goes_on_with_the_very_next_batch(micro_batches, saves, tmp_path):
    def run(checkpoint):
        model, tokenizer, data = job("classification", 12)
        steps = []
        options = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": micro_batches}
        args = arguments(
            tmp_path,
            max_steps=7,
            save_strategy="no" if checkpoint else "steps",
            save_steps=1,
            learning_rate=0.01,
            **options,
        )
        stream = data.to_iterable_dataset(3).shuffle(seed=0, buffer_size=5)
        trainer = hfpad.Trainer(model, args, train_dataset=stream, processing_class=tokenizer)

        def note(module, args, kwargs):
            if module.training:
                steps.append((trainer.state.global_step, kwargs["input_ids"].tolist()))

        model.register_forward_pre_hook(note, with_kwargs=True)
        trainer.train(checkpoint)
        return steps

    unbroken = run(None)
    for saved_at in saves:
        assert run(str(tmp_path / f"checkpoint-{saved_at}")) == [each for each in unbroken if each[0] >= saved_at]


def test_a_stream_that_lost_its_record_says_so_once():
    streams = [tok(name).prepare(DATA, tasks.Classification()).to_iterable_dataset() for name in ("distilbert", "gpt2")]
    with pytest.warns(HfpadWarning, match="cannot be verified") as caught:
        list(make_loader(datasets.interleave_datasets(streams), tok(), batch_size=2))
    assert len(caught) == 1
    with warnings.catch_warnings():
        warnings.simplefilter("error", HfpadWarning)
        list(make_loader(tok().prepare(DATA.to_iterable_dataset(), tasks.Classification()), tok(), batch_size=2))


@pytest.mark.filterwarnings("ignore:This stream holds prepared rows")
@pytest.mark.parametrize("route", ["stream", "parquet"])
def test_masked_rows_that_lost_their_record_ask_for_the_task(route, tmp_path):
    model, tokenizer = tiny("bert", "ForMaskedLM")
    rows = tokenizer.prepare(DATA, tasks.MaskedLM())
    rows.to_parquet(tmp_path / "rows.parquet")
    rows = (
        rows.to_iterable_dataset()
        if route == "stream"
        else datasets.Dataset.from_parquet(str(tmp_path / "rows.parquet"))
    )
    options = {"args": arguments(tmp_path, max_steps=1), "train_dataset": rows, "processing_class": tokenizer}
    with pytest.raises(HfpadError, match="pass task="):
        hfpad.Trainer(model, **options).train()
    assert hfpad.Trainer(model, **options, task=tasks.MaskedLM(probability=0.9)).train().training_loss > 0
