import itertools
import pickle

import datasets
import pyarrow as pa
import pytest
import torch
from accelerate import Accelerator

from hfpad import Collator, HfpadError, Padding, Policy, choose_buckets, make_loader, tasks
from tests.support import LONG, tiny, tok

WORDS = LONG.split()


def source(rows=60):
    texts = [" ".join(WORDS[: 1 + row * 7 % 12] * (1 + row % 3)) for row in range(rows)]
    return datasets.Dataset.from_dict(
        {"text": texts, "label": [row % 2 for row in range(rows)], "id": list(map(str, range(rows)))}
    )


def prepare(dataset):
    return tok().prepare(dataset, tasks.Classification(label="label"), keep_columns=["id"])


def ids(batches):
    return [batch.extras["id"] for batch in batches]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    prepare(source(2100)).save_to_disk(folder := tmp_path_factory.mktemp("saved"), num_shards=2)
    return folder


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data,
        lambda data: data.shuffle(0),
        lambda data: data.select(range(990, 1010)),
        lambda data: data.shuffle(0).filter(lambda row: row["length"] > 9).select([5, 3, 900, 3]),
        lambda data: datasets.concatenate_datasets([data.shuffle(1), data.select([1])]).with_format("torch"),
        lambda data: data.select(range(50)).to_list(),
        lambda data: data.select(range(50)).with_transform(dict),
    ],
)
def test_batches_equal_the_collator_on_the_same_rows(change, saved):
    dataset, seen = change(datasets.load_from_disk(saved)), []
    rows = list(dataset)
    for batch in make_loader(dataset, tok(), max_tokens=4000):
        expected = Collator(tok())([rows[row] for row in batch.indices])
        torch.testing.assert_close(dict(batch), dict(expected))
        assert batch.extras["id"] == expected.extras["id"]
        assert batch["input_ids"].numel() <= 4000
        seen += batch.indices
    assert sorted(seen) == list(range(len(dataset)))


def test_tokens_stay_on_disk_and_never_become_python_rows(tmp_path, monkeypatch):
    datasets.Dataset.from_dict({"input_ids": [[5] * 500] * 3000}).save_to_disk(tmp_path / "saved")
    dataset, before = datasets.load_from_disk(tmp_path / "saved").shuffle(0), pa.total_allocated_bytes()
    monkeypatch.delattr(datasets.Dataset, "__getitem__")
    loader = make_loader(dataset, tok(), batch_size=8)
    assert next(iter(loader))["input_ids"].shape == (8, 500)
    assert pa.total_allocated_bytes() - before < 100_000
    gatherer = loader.dataset._gatherer
    assert all(chunk.readonly for chunk in gatherer._readers["input_ids"]._bytes)
    assert len(pickle.dumps(gatherer)) < 100_000


def test_question_answering_columns_are_gathered_too():
    examples = datasets.Dataset.from_dict({"question": ["Who?"] * 2, "context": [LONG, "Me"]})
    prepared = tok(policy=Policy.for_qa(12, 2)).prepare(examples, tasks.QuestionAnswering())
    [batch] = make_loader(prepared, tok(), batch_size=9)
    assert torch.equal(batch.offset_mapping, Collator(tok())(prepared[batch.indices]).offset_mapping)


def test_buckets_are_the_only_widths():
    prepared = prepare(source())
    buckets = choose_buckets(prepared["length"], 3)
    loader = make_loader(prepared, tok(policy=Policy(padding=Padding("buckets", buckets=buckets))), max_tokens=100)
    assert {batch["input_ids"].shape[1] for batch in loader} == set(buckets)
    assert max(batch["input_ids"].numel() for batch in loader) <= 100


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_resumes_at_the_next_batch_however_far_workers_have_fetched(options):
    prepared = prepare(source())
    unbroken = make_loader(prepared, tok(), batch_size=8)
    expected = [ids(unbroken), ids(unbroken)]
    broken, resumed = (make_loader(prepared, tok(), batch_size=8, **options) for _ in range(2))
    seen = ids(itertools.islice(broken, 6))
    resumed.load_state_dict(broken.state_dict())
    assert [seen + ids(resumed), ids(resumed)] == expected
    assert expected[0] != expected[1]


def test_a_stream_is_grouped_through_a_bounded_buffer():
    numbers = itertools.count()
    endless = ({"input_ids": [5] * (1 + number % 10)} for number in numbers)
    batches = list(itertools.islice(make_loader(endless, tok(), batch_size=4, buffer_size=40, shuffle=False), 10))
    assert all(batch["attention_mask"].all() for batch in batches)
    assert next(numbers) == 40


@pytest.mark.parametrize("workers", [0, 2])
def test_ranks_share_a_stream_and_end_together(workers):
    stream = prepare(source(61).to_iterable_dataset(2))
    options = {"max_tokens": 100, "world_size": 3, "buffer_size": 20, "num_workers": workers}
    loaders = [make_loader(stream, tok(), rank=rank, **options) for rank in range(3)]
    first, second = ([[[] if b.is_filler else b.extras["id"] for b in loader] for loader in loaders] for _ in range(2))
    assert len({len(batches) for batches in first}) == 1
    assert sorted(row for batches in first for batch in batches for row in batch) == sorted(source(61)["id"])
    assert first != second


def test_a_filler_has_no_gradient():
    model, tokenizer = tiny("distilbert", "ForSequenceClassification")
    [batch] = make_loader(prepare(source(1)), tokenizer, batch_size=4, rank=1, world_size=2)
    model(**batch).loss.backward()
    assert batch.is_filler
    assert not any(parameter.grad.any() for parameter in model.parameters())


def test_accelerate_does_not_shard_it_again():
    loader = make_loader(prepare(source()), tok(), batch_size=4, rank=1, world_size=2)
    assert Accelerator().prepare(loader) is loader


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        (lambda: datasets.DatasetDict(train=prepare(source())), {}, r"prepared\['train'\]"),
        (source, {}, "Tokenize with tok.prepare"),
        (lambda: prepare(source()), {"drop_last": True}, "decides drop_last itself"),
        (lambda: prepare(source()), {"world_size": 2}, "pass rank="),
        (lambda: [{"input_ids": [5]}] * 9 + [{"input_ids": [5] * 600}], {}, "Row 9 of column 'input_ids' has 600"),
    ],
)
def test_misuse_is_explained(dataset, options, message):
    with pytest.raises(HfpadError, match=message):
        list(make_loader(dataset(), tok(), batch_size=4, **options))


@pytest.mark.parametrize("task", [tasks.Classification(label="label"), tasks.MaskedLM()], ids=["labels", "masks"])
@pytest.mark.parametrize("tokens_ahead", [1, 200, 10**6])
def test_batches_made_in_bulk_are_those_made_one_by_one(task, tokens_ahead, monkeypatch):
    monkeypatch.setattr("hfpad.loading.bulk._TOKENS_AHEAD", tokens_ahead)
    data = datasets.Dataset.from_dict({"text": ["so " * (1 + n % 4) for n in range(99)], "label": [*range(99)]})
    loader = make_loader(tok().prepare(data, task).shuffle(seed=0), tok(), batch_size=4)
    loader.set_epoch(2)
    batches = list(loader)
    loader.set_epoch(2)
    for batch, alone in zip(batches, map(loader.dataset.__getitems__, loader.batch_sampler), strict=True):
        torch.testing.assert_close((dict(batch), batch.extras), (dict(alone), alone.extras), atol=0, rtol=0)
        assert batch.indices == alone.indices
