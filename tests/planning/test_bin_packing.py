"""The search for exact fills stays small where there is no exact fill, and where rows are huge."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hfpad import plan_packs

_draw = np.random.default_rng(0)
MULTIPLES = _draw.integers(1, 1000, 200_000) * 128


@pytest.mark.parametrize(
    ("lengths", "max_length", "megabytes"),
    [
        (MULTIPLES, 1_000_000, 40),
        (np.append(MULTIPLES, 77), 1_000_000, 120),
        (_draw.integers(10**6, 10**7, 2000), 20_000_000, 120),
        (_draw.integers(10**11, 10**12, 2000), 2 * 10**12, 10),
    ],
    ids=["multiples of 128", "all but one", "long rows", "rows too long to search"],
)
def test_memory_is_bounded(lengths, max_length, megabytes):
    tracemalloc.start()
    try:
        plan = plan_packs(lengths, max_length)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < megabytes * 1e6
    totals = np.bincount(plan, lengths)
    assert 0.98 * max_length < totals.mean() <= totals.max() <= max_length


@given(st.lists(st.integers(1, 30), max_size=100), st.integers(2, 200), st.sampled_from([2, 3, 30]))
def test_a_common_factor_does_not_change_the_plan(lengths, factor, cap):
    scaled = plan_packs([length * factor for length in lengths], 30 * factor, max_sequences=cap)
    assert scaled.tolist() == plan_packs(lengths, 30, max_sequences=cap).tolist()
