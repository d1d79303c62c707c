"""`plan_packs` and `pack`: every token once, no row over, never worse than best-fit decreasing."""

import json
from collections import Counter
from itertools import accumulate, pairwise

import datasets
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hfpad
from hfpad import HfpadError, HfpadWarning, Ledger, Packing, Policy, Record, pack, plan_packs, tasks
from tests.support import TEXTS, data_file, tok

lengths_and_limit = st.integers(1, 60).flatmap(
    lambda limit: st.tuples(st.lists(st.integers(1, limit), max_size=120), st.just(limit))
)


def best_fit_decreasing(lengths, limit, cap):
    rows = []
    for length in sorted(lengths, reverse=True):
        fitting = [row for row in rows if sum(row) + length <= limit and len(row) < cap]
        if fitting:
            max(fitting, key=sum).append(length)
        else:
            rows.append([length])
    return len(rows)


@given(lengths_and_limit)
def test_a_plan_is_valid_and_no_worse_than_best_fit(case):
    lengths, limit = case
    plan = plan_packs(lengths, limit)
    assert len(plan) == len(lengths)
    assert all(0 < total <= limit for total in np.bincount(plan, lengths))
    assert len(set(plan)) <= best_fit_decreasing(lengths, limit, limit)


@given(lengths_and_limit, st.integers(1, 4))
def test_a_cap_on_sequences_holds(case, cap):
    lengths, limit = case
    plan = plan_packs(lengths, limit, max_sequences=cap)
    assert all(0 < total <= limit for total in np.bincount(plan, lengths))
    assert all(count <= cap for count in np.bincount(plan))


def test_the_squad_histogram_takes_fewer_rows_than_best_fit():
    histograms = json.loads(data_file("length_histograms.json").read_text())
    counts = histograms["histograms"]["squad_1_1"]["counts"]
    assert plan_packs(np.repeat(np.arange(1, 385), counts), 384).max() + 1 < 40_631


@pytest.mark.parametrize(("lengths", "message"), [([3, 9], "Row 1 has 9 tokens"), ([3, 0], "Row 1 is empty")])
def test_what_cannot_be_planned(lengths, message):
    with pytest.raises(HfpadError, match=message):
        plan_packs(lengths, 8)


def numbered(lengths):
    """Rows whose tokens are all different, with columns of every kind."""
    rows = [list(range(start, stop)) for start, stop in pairwise(accumulate(lengths, initial=0))]
    return datasets.Dataset.from_dict(
        {
            "input_ids": rows,
            "labels": [[-token for token in row] for row in rows],
            "words": [[f"w{token}" for token in row] for row in rows],
            "offsets": [[[token, token + 1] for token in row] for row in rows],
            "id": [f"row {row[0]}" for row in rows],
            "first": [row[0] for row in rows],
        }
    )


def pieces_of(packed):
    """Check that each column went with its ids, and return those."""
    pieces = []
    for row in packed:
        ids, bounds = row["input_ids"], list(accumulate(row["seq_lengths"], initial=0))
        assert row["length"] == len(ids) == bounds[-1]
        assert row["position_ids"] == [place for length in row["seq_lengths"] for place in range(length)]
        assert row["labels"] == [-token for token in ids]
        assert row["words"] == [f"w{token}" for token in ids]
        assert row["offsets"] == [[token, token + 1] for token in ids]
        assert row["id"] == [f"row {first}" for first in row["first"]]
        pieces += [(first, ids[a:b]) for first, (a, b) in zip(row["first"], pairwise(bounds), strict=True)]
    return sorted(pieces)


@given(
    st.lists(st.integers(1, 30), min_size=1, max_size=30),
    st.integers(1, 20),
    st.sampled_from([{"too_long": "split"}, {"too_long": "split", "max_sequences": 2}, {"concatenate": True}]),
    st.booleans(),
)
def test_every_token_is_packed_once(lengths, limit, options, is_stream):
    data = numbered(lengths).shuffle(seed=0)
    packed = pack(data.to_iterable_dataset() if is_stream else data, limit, buffer_size=7, **options)
    joined = {}
    for first, ids in pieces_of(packed):
        joined.setdefault(first, []).extend(ids)
    assert sorted(joined.values()) == sorted(data["input_ids"])
    assert all(row["length"] <= limit and len(row["id"]) <= options.get("max_sequences", limit) for row in packed)
    if "concatenate" in options and not is_stream:
        assert len(packed) == -(-sum(lengths) // limit)


def test_rows_of_7_and_2_into_4():
    data = numbered([7, 2])
    with pytest.raises(HfpadError, match=r"Row 0 has 7 tokens.*too_long='split'"):
        pack(data, 4)
    assert Packing.of(pack(data, 4, too_long="split")) == Packing(4, sequences=2, rows=3, tokens=9, sequences_split=1)
    with pytest.warns(HfpadWarning, match="1 row cut, 3 tokens dropped"):
        cut = pack(data, 4, too_long="cut")
    assert pieces_of(cut) == [(0, [0, 1, 2, 3]), (7, [7, 8])]
    assert (Packing.of(cut).sequences_cut, Packing.of(cut).tokens_dropped) == (1, 3)
    with pytest.warns(HfpadWarning, match="3 of 9 tokens dropped"):
        list(pack(data.to_iterable_dataset(), 4, too_long="cut"))


def test_the_seed_decides_order_and_company():
    data = numbered([2] * 40)
    one, again, other = (pack(data, 4, seed=seed)["first"][:] for seed in (1, 1, 2))
    assert one == again
    assert sorted(map(sorted, one)) != sorted(map(sorted, other))
    assert pack(data, 6, concatenate=True, shuffle=False)["input_ids"][0] == [0, 1, 2, 3, 4, 5]


def test_the_report():
    report = Packing.of(pack(numbered([5, 3, 4, 3]), 8))
    assert (report.fill, report.steps(2)) == (15 / 16, (2, 1))
    assert (
        str(report) == "4 sequences in 2 rows of 8, 93.8% full; at the same batch size, 0.5 times the optimizer steps"
    )
    with pytest.raises(HfpadError, match="no such counts"):
        Packing.of(numbered([1]))


def test_the_record_survives_and_counts_the_cut(tmp_path):
    texts = datasets.Dataset.from_dict({"text": TEXTS})
    prepared = tok("gpt2").prepare(datasets.DatasetDict(train=texts, test=texts), tasks.CausalLM())
    with pytest.warns(HfpadWarning, match="4 rows cut"):
        pack(prepared, 8, too_long="cut").save_to_disk(tmp_path)
    packed = datasets.load_from_disk(tmp_path)
    dropped = 2 * sum(max(length - 8, 0) for length in prepared["train"]["length"])
    assert Record.of(packed).task == tasks.CausalLM()
    assert Ledger.of(packed).tokens_dropped == Packing.of(packed).tokens_dropped == dropped > 0
    assert Ledger.of(prepared).tokens_dropped == 0


def test_what_is_on_disk_is_packed_on_disk_in_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr("hfpad.packing.tables._BLOCK_TOKENS", 50)
    monkeypatch.setattr("hfpad.arrays.stored._PAGE", 100)
    data = numbered(np.random.default_rng(0).integers(1, 20, 200).tolist())
    data.save_to_disk(tmp_path / "data", num_shards=5)
    stored = datasets.load_from_disk(tmp_path / "data").select(range(199, 3, -2))
    packed = pack(stored, 32)
    assert packed.cache_files == pack(stored, 32).cache_files != []
    assert packed.to_list() == pack(data.select(range(199, 3, -2)), 32).to_list()
    assert [ids for _, ids in pieces_of(packed)] == sorted(stored["input_ids"])


def test_labels_of_whole_sequences_become_lists():
    data = datasets.Dataset.from_dict({"text": TEXTS, "label": ["a", "b", "b", "c"]})
    packed = pack(tok(policy=Policy(32)).prepare(data, tasks.Classification(label="label")), 32)
    pairs = {pair for row in packed for pair in zip(row["example_index"], row["labels"], strict=True)}
    assert pairs == {(0, 0), (1, 1), (2, 1), (3, 2)}
    assert packed.features["labels"].feature.names == ["a", "b", "c"]


def test_a_streams_columns_keep_the_shape_of_its_first_buffer():
    rows = {"input_ids": [[5, 6], [7, 8, 9], [5, 6, 7], [8, 9, 9]], "labels": [[1.0, 0.0, 0.0]] * 4}
    stream = datasets.Dataset.from_dict(rows).to_iterable_dataset()
    assert [row["labels"] for row in pack(stream, 8, buffer_size=2)] == [[[1, 0, 0]] * 2] * 2
    stream = datasets.Dataset.from_dict({"input_ids": [[5], [6, 7]], "tags": [[1], [1]]}).to_iterable_dataset()
    with pytest.raises(HfpadError, match="'tags' had a value for each token until row 1"):
        list(pack(stream, 8, buffer_size=1))


@pytest.mark.parametrize("options", [{"too_long": "split"}, {"concatenate": True}])
@pytest.mark.parametrize("is_stream", [False, True])
def test_a_reply_is_not_split_from_its_prompt(is_stream, options):
    data = datasets.Dataset.from_dict({"prompt": [TEXTS[1]], "completion": [" yes"]})
    rows = tok("gpt2").prepare(data.to_iterable_dataset() if is_stream else data, tasks.Completion())
    with pytest.raises(HfpadError, match="reply without its prompt"):
        list(pack(rows, 5, **options))
    assert len(list(pack(rows, 50, **options))) == 1


def test_no_rows():
    packed = pack(numbered([2]).select([]), 8)
    assert (len(packed), Packing.of(packed).rows) == (0, 0)


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"text": ["a"]}, {}, "no input_ids"),
        ({"input_ids": [[[1], [2]]]}, {}, "one flat list"),
        ({"input_ids": [[1], None]}, {}, "Row 1 is empty"),
        ({"input_ids": [[1]], "seq_lengths": [[1]]}, {}, "packed already"),
        ({"input_ids": [[1, 0]], "attention_mask": [[1, 0]]}, {}, "padded"),
        ({"input_ids": [[1], [1, 2]], "labels": [[1], [1]]}, {}, "Row 1 of column 'labels' has 1 values for 2"),
        ({"input_ids": [[1] * 9], "start_positions": [8]}, {"too_long": "cut"}, "belongs to whole sequences"),
        ({"input_ids": [[1] * 9], "labels": [0]}, {"too_long": "split"}, "belongs to whole sequences"),
        ({"input_ids": [[1]]}, {"too_long": "truncate"}, "Choose from"),
        ({"input_ids": [[1]]}, {"concatenate": True, "max_sequences": 2}, "Leave out max_sequences"),
    ],
)
def test_what_cannot_be_packed(columns, options, message):
    with pytest.raises(HfpadError, match=message):
        pack(datasets.Dataset.from_dict(columns), 8, **options)


@given(st.lists(st.integers(1, 30), max_size=60), st.integers(30, 90), st.integers(1, 8), st.booleans())
def test_a_free_budget_counts_real_tokens(lengths, budget, ranks, shuffle):
    options = {"max_tokens": budget, "policy": Policy(padding=hfpad.Padding("free")), "shuffle": shuffle}
    samplers = [hfpad.LengthBatchSampler(lengths, rank=rank, world_size=ranks, **options) for rank in range(ranks)]
    for _ in range(3):
        epochs = [list(sampler) for sampler in samplers]
        assert {len(batches) for batches in epochs} == {len(samplers[0])}
        batches = [batch for own in epochs for batch in own]
        assert Counter(row for batch in batches for row in batch) == Counter(range(len(lengths)))
        assert all(sum(lengths[row] for row in batch) <= budget for batch in batches)
