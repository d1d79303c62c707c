"""The rows of one example stay in one flat batch, so that they can share their prefix."""

import collections

import datasets
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hfpad import LengthBatchSampler, Padding, Policy, Windows, make_loader, tasks
from hfpad.planning.batches import Budget, FlatPlanner
from tests.support import tok

FREE = Policy(64, padding=Padding("free"))


@given(
    st.lists(st.tuples(st.integers(0, 7), st.integers(1, 10)), max_size=30),
    st.integers(10, 40),
    st.none() | st.integers(1, 5),
    st.integers(1, 3),
)
def test_a_group_is_split_only_if_it_is_over_the_budget(rows, max_tokens, batch_size, ranks):
    groups, lengths = np.array(rows, np.int64).reshape(-1, 2).T
    budget = Budget(batch_size, max_tokens, padding=FREE.padding)
    planner = FlatPlanner(lengths, budget, ranks, shuffle=True, groups=groups)

    def fits(chosen):
        return lengths[chosen].sum() <= max_tokens and len(chosen) <= (batch_size or len(chosen))

    for seed in range(3):
        planned, schedule = planner.plan(np.random.default_rng(seed))
        batches = [planned[number] for number in schedule.ravel()]
        assert len(schedule) == planner.steps
        assert sorted(row for batch in batches for row in batch) == list(range(len(rows)))
        assert all(map(fits, batches))
        homes = collections.Counter(group for batch in batches for group in set(groups[batch]))
        assert all(count == 1 for group, count in homes.items() if fits(np.flatnonzero(groups == group)))


def pairs(count=30):
    """Each example is two rows that begin with the same five tokens."""
    rows = [
        {"input_ids": [10 + number] * 5 + [100 + side] * (1 + number % 4), "example_index": number}
        for number in range(count)
        for side in (0, 1)
    ]
    return datasets.Dataset.from_list(rows)


def loader(data, policy=FREE, **options):
    return make_loader(data, tok("gpt2", policy), **{"max_tokens": 40, "task": tasks.CausalLM(), **options})


def first_tokens(batch):
    return batch["input_ids"][0, batch["cu_seq_lens_q"][:-1]].tolist()


@pytest.mark.filterwarnings("ignore:This stream holds prepared rows")
@pytest.mark.parametrize(
    "change", [lambda data: data, lambda data: data.shuffle(0), datasets.Dataset.to_iterable_dataset]
)
def test_pairs_stay_together(change):
    batches = [collections.Counter(first_tokens(batch)) for batch in loader(change(pairs()))]
    assert sum(map(len, batches)) == 30
    assert {count for batch in batches for count in batch.values()} == {2}


def plain(data, policy=FREE, **options):
    return LengthBatchSampler(list(map(len, data["input_ids"])), policy=policy, **{"max_tokens": 40, **options})


@pytest.mark.parametrize(
    ("data", "policy", "options"),
    [
        (pairs(), FREE, {"max_tokens": None, "batch_size": 3}),
        (pairs(), Policy(), {}),
        (pairs(), Policy(64, padding=Padding("free"), windows=Windows(2)), {}),
        (datasets.concatenate_datasets([pairs().select(range(0, 60, 2)).flatten_indices()] * 2), FREE, {}),
    ],
    ids=["a batch size", "padding", "windows", "concatenated sets"],
)
def test_other_plans_stay_as_they_were(data, policy, options):
    assert [batch.indices for batch in loader(data, policy, **options)] == list(plain(data, policy, **options))


def test_a_state_resumes_with_the_plan_that_it_was_saved_under():
    for saved in (plain(pairs()), loader(pairs()).batch_sampler):
        batches = iter(saved)
        next(batches)
        resumed = loader(pairs())
        resumed.load_state_dict(saved.state_dict())
        assert [batch.indices for batch in resumed] == list(batches)


def test_auto_still_gives_about_as_many_steps():
    assert len(loader(pairs(300), max_tokens="auto", batch_size=6)) == pytest.approx(100, abs=5)
