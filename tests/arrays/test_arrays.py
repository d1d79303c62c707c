import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hfpad import HfpadError, masks, pad_sequences, padding_waste
from tests.support import assert_close, either_side

ROWS = [[5, 12, 8], [3, 7, 2, 9, 1], [6]]


def test_pads_on_either_side():
    assert pad_sequences(ROWS).tolist() == [[5, 12, 8, 0, 0], [3, 7, 2, 9, 1], [6, 0, 0, 0, 0]]
    assert pad_sequences(ROWS, side="left").tolist() == [[0, 0, 5, 12, 8], [3, 7, 2, 9, 1], [0, 0, 0, 0, 6]]


def test_cuts_either_end_or_names_the_row():
    row = [[1, 2, 3, 4, 5, 6, 7]]
    assert pad_sequences(row, max_len=4).tolist() == [[1, 2, 3, 4]]
    assert pad_sequences(row, max_len=4, truncate="left").tolist() == [[4, 5, 6, 7]]
    with pytest.raises(HfpadError, match="Row 0 has 7 values"):
        pad_sequences(row, max_len=4, truncate="error")


@given(
    st.lists(st.lists(st.integers(-(2**63), 2**63 - 1), max_size=8), min_size=1, max_size=5),
    st.integers(0, 10),
    st.sampled_from(["right", "left", "both"]),
    st.sampled_from(["right", "left"]),
    st.sampled_from([list, tuple, lambda row: np.array(row, np.int64), torch.LongTensor]),
)
def test_equals_the_obvious_loop(rows, width, side, truncate, container):
    expected = []
    for row in rows:
        kept = row[:width] if truncate == "right" else row[::-1][:width][::-1]
        gap = width - len(kept)
        before = {"right": 0, "left": gap, "both": gap // 2}[side]
        expected.append([-1] * before + kept + [-1] * (gap - before))
    assert pad_sequences(map(container, rows), -1, width, side=side, truncate=truncate).tolist() == expected


def test_no_rows_give_an_empty_integer_array():
    padded = pad_sequences([])
    assert (padded.shape, padded.dtype.kind) == ((0, 0), "i")


def test_strings_are_padded_and_never_shortened():
    assert pad_sequences([["forest", "fire", "near"]], "<PAD>", 5).tolist() == [
        ["forest", "fire", "near", "<PAD>", "<PAD>"]
    ]
    assert pad_sequences([["a"], []], "<PAD>").tolist() == [["a"], ["<PAD>"]]


def test_tensors_equal_torchs_own_and_keep_their_gradient():
    rows = [torch.randn(4, requires_grad=True), torch.randn(3)]
    padded = pad_sequences(rows, batch_first=False)
    assert padded.shape == (4, 2)
    assert torch.equal(padded, torch.nn.utils.rnn.pad_sequence(rows))
    padded.sum().backward()
    assert rows[0].grad.tolist() == [1] * 4


def test_the_mask_comes_from_lengths():
    _, mask = pad_sequences([[0] * 3, [0] * 9, [1] * 9], max_len=11, return_mask=True)
    assert mask.dtype == bool
    assert mask.sum(1).tolist() == [3, 9, 9]


def test_feature_vectors():
    assert pad_sequences([[[1, 2]], [], [[3, 4], [5, 6]]]).tolist() == [
        [[1, 2], [0, 0]],
        [[0, 0], [0, 0]],
        [[3, 4], [5, 6]],
    ]


@pytest.mark.parametrize(
    ("rows", "pad", "expected", "dtype"),
    [
        ([[1], [2, 0.5]], 0, [[1, 0], [2, 0.5]], np.float64),
        ([[1], [2, 3]], 0.5, [[1, 0.5], [2, 3]], np.float64),
        ([np.uint8([1]), np.uint8([2, 3])], -100, [[1, -100], [2, 3]], np.int64),
        ([np.float16([1]), []], 0, [[1], [0]], np.float16),
        ([[True], []], 0, [[True], [False]], bool),
        ([torch.ByteTensor([1]), torch.ByteTensor([])], -100, [[1], [-100]], torch.int64),
        ([torch.ones(1, dtype=torch.bfloat16), []], 0, [[1], [0]], torch.bfloat16),
    ],
)
def test_no_value_is_rounded_or_wrapped(rows, pad, expected, dtype):
    padded = pad_sequences(rows, pad)
    assert (padded.tolist(), padded.dtype) == (expected, dtype)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"seqs": [1, 2]}, "Row 0 is 1, not a sequence"),
        ({"seqs": [[1], None]}, "Row 1 is None"),
        ({"seqs": ["abc"]}, "Row 0 is 'abc'"),
        ({"seqs": [["a"]]}, "set pad_value"),
        ({"seqs": [[[1]], [[1, 2]]]}, "Row 1 holds values of shape"),
        ({"seqs": ROWS, "side": "lefft"}, "Did you mean 'left'"),
        ({"seqs": ROWS, "max_len": -1}, "max_len must be"),
    ],
)
def test_bad_input_is_explained(arguments, message):
    with pytest.raises(HfpadError, match=message):
        pad_sequences(**arguments)


def test_padding_waste():
    assert padding_waste([6, 15], 16) == 11 / 32
    assert padding_waste(torch.tensor([1, 3])) == 1 / 3
    assert padding_waste([9, 2], 4) == 2 / 8
    assert padding_waste([]) == 0
    for lengths in ([-1], [1.5], [[1, 2]], 3):
        with pytest.raises(HfpadError, match="lengths must be"):
            padding_waste(lengths)


def padded_states(side):
    torch.manual_seed(0)
    rows = [torch.randn(length, 4) for length in (3, 1, 5)]
    return rows, *pad_sequences(rows, float("nan"), side=side, return_mask=True)


@either_side
def test_pooling_and_nesting_equal_each_row_alone(side):
    rows, hidden, mask = padded_states(side)
    assert_close(masks.mean_pool(hidden, mask.long()), torch.stack([row.mean(0) for row in rows]))
    assert_close(masks.last_token_pool(hidden, mask), torch.stack([row[-1] for row in rows]))
    assert [row.tolist() for row in masks.to_nested(hidden, mask).unbind()] == [row.tolist() for row in rows]


@either_side
@pytest.mark.parametrize("causal", [False, True])
def test_attention_under_the_additive_mask_equals_each_row_alone(side, causal):
    rows, hidden, mask = padded_states(side)
    attend = torch.nn.functional.scaled_dot_product_attention
    states = hidden.nan_to_num()[:, None]
    batched = attend(states, states, states, masks.additive_mask(mask, torch.float32, causal=causal))[:, 0]
    assert_close(batched[mask], torch.cat([attend(row, row, row, is_causal=causal) for row in rows]))


@pytest.mark.parametrize("causal", [False, True])
def test_a_row_of_padding_gives_no_nan_in_half_precision(causal):
    mask = torch.tensor([[0, 0, 0], [0, 1, 1]])
    scores = torch.full((2, 1, 3, 3), -100.0, dtype=torch.float16)
    assert (scores + masks.additive_mask(mask, torch.float16, causal=causal)).softmax(-1).isfinite().all()
    assert masks.mean_pool(torch.ones(2, 3, 1), mask).tolist() == [[0], [1]]
    assert masks.last_token_pool(torch.ones(2, 3, 1), mask).tolist() == [[0], [1]]


def test_mean_pooling_does_not_overflow_in_half_precision():
    assert masks.mean_pool(torch.full((1, 512, 1), 1000.0).half(), torch.ones(1, 512)).item() == 1000


def test_position_ids_and_key_padding_mask():
    mask = [[0, 1, 1], [1, 1, 0]]
    assert masks.position_ids(mask).tolist() == [[0, 0, 1], [0, 1, 0]]
    assert masks.key_padding_mask(mask).tolist() == [[True, False, False], [False, False, True]]
    with pytest.raises(HfpadError, match="does not fit"):
        masks.mean_pool(torch.ones(2, 4, 1), mask)
