"""The sampler's promises, over lengths, budgets and ranks."""

import itertools
import json

import datasets
import numpy as np
import pytest
import torch
from accelerate.data_loader import BatchSamplerShard
from hypothesis import given, settings
from hypothesis import strategies as st

from hfpad import HfpadError, LengthBatchSampler, Padding, Policy, choose_buckets

LENGTHS = np.random.default_rng(0).lognormal(3.5, 0.7, 3000).astype(int) + 1
ROUNDINGS = {
    Policy(): lambda longest: longest,
    Policy(60, padding=Padding(multiple_of=8)): lambda longest: min(-(-longest // 8) * 8, 60),
    Policy(60, padding=Padding("buckets", buckets=[10, 30])): lambda n: next(w for w in (10, 30, 60) if w >= n),
    Policy(60, padding=Padding("max_length")): lambda longest: 60,
}


@st.composite
def cases(draw):
    sizes = draw(st.sampled_from([("batch_size",), ("max_tokens",), ("batch_size", "max_tokens")]))
    limits = {"batch_size": st.integers(1, 12), "max_tokens": st.integers(96, 600)}
    return draw(st.lists(st.integers(1, 60), max_size=draw(st.sampled_from([6, 120])))), {
        **{name: draw(limits[name]) for name in sizes},
        "quadratic_length": draw(st.sampled_from([None, 100])),
        "policy": draw(st.sampled_from(list(ROUNDINGS))),
        "shuffle": draw(st.booleans()),
        "seed": draw(st.integers(0, 9)),
        "world_size": draw(st.integers(1, 8)),
    }


def cost(batch, lengths, options):
    width = ROUNDINGS[options["policy"]](max(lengths[row] for row in batch)) if batch else 0
    return len(batch) * (width + (-(-width * width // 100) if options["quadratic_length"] else 0))


def fits(batch, lengths, options):
    return len(batch) <= options.get("batch_size", 999) and cost(batch, lengths, options) <= options.get(
        "max_tokens", 1e9
    )


@settings(max_examples=400)
@given(cases())
def test_promises(case):
    lengths, options = case
    world = options["world_size"]
    ranks = [LengthBatchSampler(lengths, rank=rank, **options) for rank in range(world)]

    fewest = []
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        if fewest and fits([*fewest[-1], row], lengths, options):
            fewest[-1].append(row)
        else:
            fewest.append([row])
    steps = -(-len(fewest) // world)

    for _ in range(2):
        dealt = [list(sampler) for sampler in ranks]
        assert {len(batches) for batches in dealt} == {len(sampler) for sampler in ranks} == {steps}
        batches = [batch for batches in dealt for batch in batches]
        assert sorted(itertools.chain(*batches)) == list(range(len(lengths)))
        assert all(fits(batch, lengths, options) for batch in batches)
        assert batches.count([]) == max(steps * world - len(lengths), 0)

        # No batch of one step lies, in cost, between two of another, and the dearest is first.
        costs = [sorted(cost(batch, lengths, options) for batch in step) for step in zip(*dealt, strict=True)]
        assert list(itertools.chain(*sorted(costs))) == sorted(itertools.chain(*costs))
        assert not steps or cost(dealt[0][0], lengths, options) == max(map(max, costs))


@given(cases(), st.integers(0, 200))
def test_resumes_at_the_very_next_batch(case, stop):
    lengths, options = case
    unbroken, broken, resumed = (LengthBatchSampler(lengths, **options) for _ in range(3))
    expected = [list(unbroken) for _ in range(3)]
    list(broken)
    seen = list(itertools.islice(broken, stop % (len(broken) + 1)))
    resumed.load_state_dict(json.loads(json.dumps(broken.state_dict())))
    resumed.set_epoch(1)
    assert [seen + list(resumed), list(resumed)] == expected[1:]


@pytest.mark.parametrize("lengths", [LENGTHS, range(1, 400)], ids=["ties", "distinct"])
@pytest.mark.parametrize("budget", [{"batch_size": 16}, {"max_tokens": 2000}])
def test_membership_and_order_change_with_the_epoch_and_follow_the_seed(lengths, budget):
    sampler = LengthBatchSampler(lengths, **budget)
    first, second = list(sampler), list(sampler)
    assert len(set(map(frozenset, first)) & set(map(frozenset, second))) < len(first) / 2
    widths = [[max(lengths[row] for row in batch) for batch in epoch] for epoch in (first, second)]
    assert abs(np.corrcoef(widths)[0, 1]) < 0.7
    sampler.set_epoch(0)
    assert list(sampler) == first == list(LengthBatchSampler(lengths, **budget))
    assert first != list(LengthBatchSampler(lengths, seed=1, **budget))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lengths": LENGTHS[::-1]}, "other data"),
        ({"lengths": LENGTHS[1:]}, "rows=3000, not 2999"),
        ({"world_size": 2}, "world_size=1, not 2"),
        ({"batch_size": 9}, "batch_size=8, not 9"),
        ({"seed": 1}, "seed=0, not 1"),
    ],
)
def test_a_state_refuses_another_run(change, message):
    state = LengthBatchSampler(LENGTHS, batch_size=8).state_dict()
    with pytest.raises(HfpadError, match=message):
        LengthBatchSampler(**{"lengths": LENGTHS, "batch_size": 8, **change}).load_state_dict(state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_tokens": 20}, "Row 1 counts for 30 tokens.*Raise max_tokens to 50.*row 3"),
        ({"max_tokens": 55, "policy": Policy(padding=Padding(multiple_of=8))}, "Row 3 counts for 56"),
        ({}, "set batch_size, max_tokens, or both"),
        ({"batch_size": 0}, "at least 1"),
        ({"batch_size": 2, "rank": 2, "world_size": 2}, "Ranks count from 0"),
    ],
)
def test_bad_settings_are_explained(options, message):
    with pytest.raises(HfpadError, match=message):
        LengthBatchSampler([5, 30, 8, 50], **options)


def test_lengths_come_in_any_container():
    column = datasets.Dataset.from_dict({"length": [9, 5, 30, 8]}).select([3, 2, 1])["length"]
    for lengths in (column, torch.tensor([8, 30, 5]), iter([8, 30, 5])):
        assert list(LengthBatchSampler(lengths, batch_size=2, shuffle=False)) == [[1, 0], [2]]


def test_is_never_sharded_twice():
    with pytest.raises(HfpadError, match="sharding it again"):
        BatchSamplerShard(LengthBatchSampler(LENGTHS, batch_size=8, world_size=2), 2, 0, even_batches=False)


@settings(max_examples=300)
@given(st.lists(st.integers(1, 40), min_size=1, max_size=16), st.integers(1, 5), st.sampled_from([1, 4]))
def test_buckets_are_the_best_of_all_choices(lengths, count, multiple):
    def cells(widths):
        return sum(min(width for width in widths if width >= length) for length in lengths)

    *others, widest = sorted({-(-length // multiple) * multiple for length in lengths})
    choices = itertools.combinations(others, min(count - 1, len(others)))
    chosen = choose_buckets(lengths, count, multiple_of=multiple)
    assert len(chosen) <= count
    assert cells(chosen) == min(cells([*widths, widest]) for widths in choices)
    assert Padding("buckets", buckets=chosen, multiple_of=multiple).buckets == chosen
