"""A token budget counts every length that a row has."""

import datasets
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

import hfpad
from hfpad import HfpadError, LengthBatchSampler, Padding, Policy, make_loader, tasks
from tests.support import stock, tiny, tok
from tests.training.jobs import arguments


def pairs(lengths):
    return datasets.Dataset.from_list([{"input_ids": [5] * ours, "labels": [6] * theirs} for ours, theirs in lengths])


@given(
    st.lists(st.tuples(st.integers(1, 30), st.integers(1, 30)), min_size=1, max_size=30),
    st.sampled_from([Padding(), Padding(multiple_of=8), Padding("buckets", buckets=(4, 32))]),
    st.sampled_from([None, Policy(40, padding=Padding("max_length"))]),
    st.sampled_from([lambda rows: rows, datasets.Dataset.to_list, datasets.Dataset.to_iterable_dataset]),
)
def test_it_holds_for_sources_and_for_targets(lengths, padding, target_policy, form):
    task = tasks.Seq2Seq(target_policy=target_policy)
    batches = list(make_loader(form(pairs(lengths)), tok("t5", Policy(padding=padding)), max_tokens=90, task=task))
    assert max(batch[name].numel() for batch in batches for name in ("input_ids", "labels")) <= 90
    assert sorted(row for batch in batches for row in batch.indices) == list(range(len(lengths)))


def test_a_target_that_is_over_it_alone_is_refused():
    data = datasets.Dataset.from_dict({"source": ["Hi"] * 40, "target": ["so " * 400] * 40})
    with pytest.raises(HfpadError, match="Row 0 counts for 401 tokens, over max_tokens=64"):
        list(make_loader(tok("t5").prepare(data, tasks.Seq2Seq()), tok("t5"), max_tokens=64))


def test_it_holds_with_a_stock_collator(tmp_path):
    model, tokenizer = tiny("t5", "ForSeq2SeqLM")
    collator, rows = transformers.DataCollatorForSeq2Seq(stock("t5")), pairs([(2, 20)] * 9)
    trainer = hfpad.Trainer(model, arguments(tmp_path), collator, rows, processing_class=tokenizer, max_tokens=64)
    assert [tuple(batch["labels"].shape) for batch in trainer.get_train_dataloader()] == [(3, 20)] * 3


LENGTHS = [(1 + row % 9, 1 + row * 7 % 50) for row in range(40)]


def test_plans_under_a_batch_size_follow_the_sources():
    loader = make_loader(pairs(LENGTHS), tok("t5"), batch_size=4)
    assert [batch.indices for batch in loader] == list(LengthBatchSampler([n for n, _ in LENGTHS], batch_size=4))


@pytest.mark.parametrize("max_tokens", [20, 60], ids=["some targets are over it", "all fit"])
def test_a_state_resumes_with_the_plan_that_it_was_saved_under(max_tokens):
    by_sources = LengthBatchSampler([n for n, _ in LENGTHS], max_tokens=max_tokens, policy=Policy(512))
    batches = iter(by_sources)
    next(batches)
    loader = make_loader(pairs(LENGTHS), tok("t5"), max_tokens=max_tokens)
    loader.load_state_dict(by_sources.state_dict())
    assert [batch.indices for batch in loader] == list(batches)
    assert loader.state_dict() == by_sources.state_dict()


@given(st.lists(st.integers(1, 90), min_size=1, max_size=80), st.integers(1, 20), st.sampled_from([None, 8]))
def test_auto_is_the_least_budget_that_makes_no_more_batches_than_the_batch_size(lengths, batch_size, multiple):
    rows, policy = [{"input_ids": [5] * length} for length in lengths], Policy(padding=Padding(multiple_of=multiple))
    loader = make_loader(rows, tok("gpt2", policy), batch_size=batch_size, max_tokens="auto")
    budget, wanted = loader.state_dict()["max_tokens"], -(-len(lengths) // batch_size)
    assert len(loader) <= wanted
    is_least = budget == max(batch["input_ids"].shape[1] for batch in loader)
    assert is_least or len(LengthBatchSampler(lengths, max_tokens=budget - 1, policy=policy)) > wanted


@pytest.mark.parametrize("batch_size", [4, 32])
def test_auto_without_padding_and_on_a_stream(batch_size):
    rows = datasets.Dataset.from_dict({"input_ids": [[5] * (1 + row * row % 61) for row in range(640)]})
    options = {"batch_size": batch_size, "max_tokens": "auto"}
    flat = make_loader(rows, tok("gpt2", Policy(padding=Padding("free"))), **options)
    stream = make_loader(rows.to_iterable_dataset(), tok("gpt2"), buffer_size=320, **options)
    for loader in (flat, stream):
        assert sum(1 for _ in loader) == pytest.approx(640 / batch_size, rel=0.1)
    with pytest.raises(HfpadError, match="Pass batch_size= too"):
        make_loader(rows, tok("gpt2"), max_tokens="auto")
