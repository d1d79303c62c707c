"""The prefix tree, against a trie that is built token by token."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from hfpad.arrays.ragged import Ragged
from hfpad.planning.prefix_trees import count_computed, plan_prefixes

batches = st.lists(st.lists(st.sampled_from([0, 1, 256, 2**40]), max_size=7), max_size=9)


def ragged(rows):
    return Ragged.from_lengths(np.array([token for row in rows for token in row], np.int64), list(map(len, rows)))


def prefixes(rows):
    """For each token, its row up to and with it."""
    return [tuple(row[: stop + 1]) for row in rows for stop in range(len(row))]


@given(batches, st.sampled_from([None, 1, 64]))
def test_each_token_stands_for_one_with_the_same_past(rows, hidden_size):
    tree, pasts = plan_prefixes(ragged(rows), hidden_size), prefixes(rows)
    assert [pasts[token] for token in tree.computed[tree.sources.values]] == pasts
    assert tree.sources.values[tree.computed].tolist() == list(range(count_computed(ragged(rows), hidden_size)))


@given(batches)
def test_each_distinct_token_is_computed_once(rows):
    assert count_computed(ragged(rows)) == len(set(prefixes(rows)))


def test_a_worked_example():
    tree = plan_prefixes(ragged([[1, 2, 3, 4], [1, 2, 5], [1, 2, 5, 6]]))
    assert tree.shared.tolist() == [0, 2, 3]
    assert tree.sources.tolist() == [[0, 1, 2, 3], [0, 1, 4], [0, 1, 4, 5]]


def test_a_prefix_is_shared_only_where_that_saves_time():
    def saved(shared, lengths, hidden_size):
        rows = [[0] * shared + [number + 1] * (length - shared) for number, length in enumerate(lengths)]
        return sum(lengths) - count_computed(ragged(rows), hidden_size)

    assert saved(1, [100] * 8, 576) == 0  # BOS alone
    assert saved(30, [100] * 8, 576) == 7 * 30
    assert saved(400, [4000] * 8, 576) == 0  # The mask would cost more.
    assert saved(400, [4000] * 8, 8192) == 7 * 400
