"""A schedule, run on a made-up model whose "keys" for a token are the whole row up to it."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from hfpad.arrays.ragged import Ragged
from hfpad.planning.prefix_trees import plan_prefixes
from hfpad.planning.schedule import NO_SLOT, Capacity, Schedule
from tests.planning.trees import prompt_trees


def ragged(rows):
    return Ragged.from_lengths(np.concatenate(rows), [*map(len, rows)])


def run(rows, counts, growth, capacity):
    """Give each row so many tokens. Returns the passes, having checked what each reads."""
    schedule, cache, passes = Schedule(ragged(rows), np.full(len(rows), growth), capacity), {}, []
    texts = [list(row) for row in rows]
    while schedule:
        for batch in schedule.passes():
            lines = [ids[real].tolist() for ids, real in zip(batch.ids, batch.is_real, strict=True)]
            for line, writes in zip(lines, batch.writes, strict=True):
                cache |= {slot: line[: len(line) - back] for back, slot in enumerate(writes[::-1]) if slot != NO_SLOT}
            for line, reads, real in zip(lines, batch.reads, batch.is_real, strict=True):
                assert [cache[slot] for slot in reads[real]] == [line[: end + 1] for end in range(len(line))]
                assert {*reads} == {*reads[real]}
            assert batch.reads.max() < batch.slots
            passes.append(batch)
        assert lines == [texts[row] for row in schedule.running]
        for row in schedule.running:
            texts[row].append(1000 + row)
        schedule.advance([None if len(texts[n]) == len(rows[n]) + counts[n] else 1000 + n for n in schedule.running])
    assert [len(text) - len(row) for text, row in zip(texts, rows, strict=True)] == counts
    return passes


@settings(max_examples=150)
@given(
    prompt_trees(most_rows=14, longest_piece=40), st.integers(1, 9), st.integers(0, 200), st.integers(1, 9), st.data()
)
def test_each_pass_reads_its_own_rows_within_the_capacity_and_little_is_computed_twice(rows, growth, room, most, data):
    counts = [data.draw(st.integers(1, growth)) for _ in rows]
    tokens = max(map(len, rows)) + growth + room
    passes = run(rows, counts, growth, Capacity(most, tokens, 3 * tokens, 64))
    assert all(len(each.ids) <= most and each.slots <= tokens + 1 and each.reads.size <= 3 * tokens for each in passes)
    assert all(len(each.ids) == 1 or each.writes.size <= 64 for each in passes)
    distinct = len({tuple(row[: end + 1]) for row in rows for end in range(len(row))})
    assert sum(each.writes.size for each in passes) <= 1.35 * (distinct + sum(counts))


def test_a_waiting_row_takes_the_room_of_a_finished_one():
    rows = [[number] for number in range(12)]
    passes = run(rows, [20, *[2] * 11], 20, Capacity(4, 1000, 1000, 1000))
    assert len(passes) == 20


def test_short_rows_do_not_run_beside_a_very_long_one():
    rows = [[5, number, 7] for number in range(40)] + [[5] + [9] * 3000]
    passes = run(rows, [2] * len(rows), 2, Capacity(100, 10**6, 10**6, 1000))
    assert max(each.reads.size for each in passes) < 10_000


def test_rows_go_longest_first_but_stay_with_those_that_begin_alike():
    rows = [[1, 2, 3], [1] + [4] * 20, [1] + [5] * 9, [1] + [4] * 6, [1] + [6] * 12]
    assert plan_prefixes(ragged(rows)).longest_first().tolist() == [3, 1, 4, 2, 0]


def test_a_long_prompt_that_shares_only_its_bos_needs_no_mask():
    passes = run([[0] + [5] * 300, [0] + [6] * 200], [1, 1], 1, Capacity(2, 1000, 1000, 1000))
    assert [(each.writes.shape, each.reads.shape) for each in passes[:2]] == [((1, 300),) * 2, ((1, 200),) * 2]


def test_a_device_with_idle_room_takes_short_prompts_in_one_pass():
    rows = [[size] * size for size in (2, 5, 11, 23)]
    counts = [len(run(rows, [1] * 4, 1, Capacity(4, 1000, 1000, 1000, idle))) for idle in (0, 256)]
    assert counts == [5, 2]
