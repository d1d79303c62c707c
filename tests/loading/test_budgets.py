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
