import numpy as np
import pytest
import torch

from hfpad import HfpadError
from hfpad.batches.layout import BatchLayout, layout_of

ROW = [[5] * 5]
TWO = [[5] * 4] * 2
READINGS = {  # the batch; then each sequence's length and row
    "no mask": ({"input_ids": TWO}, [4, 4], [0, 1]),
    "right": ({"input_ids": TWO, "attention_mask": [[1, 1, 0, 0], [1] * 4]}, [2, 4], [0, 1]),
    "left, with positions": (
        {"input_ids": TWO, "attention_mask": [[0, 0, 1, 1], [1] * 4], "position_ids": [[0, 0, 0, 1], [0, 1, 2, 3]]},
        [2, 4],
        [0, 1],
    ),
    "a hole and an empty row": ({"input_ids": TWO, "attention_mask": [[0] * 4, [1, 0, 1, 1]]}, [0, 3], [0, 1]),
    "bounds": ({"input_ids": ROW, "cu_seq_lens_q": [0, 3, 3, 5]}, [3, 2], [0, 0]),
    "bounds before positions": (
        {"input_ids": ROW, "cu_seq_lens_q": [0, 1, 5], "position_ids": [[0, 1, 0, 1, 2]]},
        [1, 4],
        [0, 0],
    ),
    "bounds over padding": (
        {"input_ids": TWO, "attention_mask": [[1, 1, 1, 0], [1] * 4], "cu_seq_lens_q": [0, 2, 4, 5, 8]},
        [2, 1, 1, 3],
        [0, 0, 1, 1],
    ),
    "seq_idx": ({"input_ids": ROW, "seq_idx": [[0, 0, 1, 2, 2]]}, [2, 1, 2], [0, 0, 0]),
    "seq_lengths": (
        {"input_ids": TWO, "attention_mask": [[0, 1, 1, 1], [1] * 4], "seq_lengths": [[1, 2], [4, 0]]},
        [1, 2, 4],
        [0, 0, 1],
    ),
    "a numbered mask": ({"input_ids": TWO, "attention_mask": [[0] * 4, [1, 2, 2, 0]]}, [0, 1, 2], [0, 1, 1]),
    "positions": ({"input_ids": ROW, "position_ids": [[0, 1, 0, 0, 1]]}, [2, 1, 2], [0, 0, 0]),
    "positions from 2": ({"input_ids": ROW, "position_ids": [[2, 3, 2, 3, 4]]}, [2, 3], [0, 0]),
    "positions after a tail": ({"input_ids": ROW, "position_ids": [[2, 3, 0, 1, 2]]}, [2, 3], [0, 0]),
    "positions with a gap": ({"input_ids": ROW, "position_ids": [[0, 1, 7, 8, 9]]}, [5], [0]),
    "positions for all rows": ({"input_ids": TWO, "position_ids": [[0, 1, 2, 0]]}, [3, 1, 3, 1], [0, 0, 1, 1]),
    "positions on two axes": (
        {"input_ids": ROW, "position_ids": [[[0, 0, 0, 0, 1]], [[0, 1, 2, 0, 1]]]},
        [3, 2],
        [0, 0],
    ),
    "one row": ({"input_ids": ROW[0], "seq_lengths": [4, 1]}, [4, 1], [0, 0]),
    "embeddings": ({"inputs_embeds": np.zeros((1, 3, 7)), "position_ids": [[0, 1, 0]]}, [2, 1], [0, 0]),
    "frames": ({"input_values": np.zeros((2, 3, 7)), "attention_mask": [[1, 0, 0], [1] * 3]}, [1, 3], [0, 1]),
    "no tokens": ({"pixel_values": np.zeros((2, 3, 7))}, [0, 0], [0, 1]),
}


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
@pytest.mark.parametrize("name", READINGS)
def test_sequences_are_found_however_a_batch_declares_them(name, kind):
    batch, lengths, rows = READINGS[name]
    layout = layout_of({"past_key_values": None, **{key: kind(values) for key, values in batch.items()}})
    assert (layout.lengths.tolist(), layout.rows.tolist()) == (lengths, rows)
    assert layout.is_flat == layout.is_packed == (len(set(rows)) < len(rows))
    assert layout.has_holes == ("hole" in name)


def test_the_choices_of_an_example_are_its_sequences():
    layout = layout_of({"input_ids": np.ones((2, 2, 3)), "attention_mask": np.tri(4, 3).reshape(2, 2, 3)})
    assert (layout.lengths.tolist(), layout.examples.tolist(), layout.choices) == ([1, 2, 3, 3], [0, 0, 1, 1], 2)


@pytest.mark.parametrize("shape", [(1, 1, 5, 5), (1, 9)])
def test_a_mask_that_is_not_one_value_a_token_is_not_read(shape):
    layout = layout_of({"input_ids": ROW, "attention_mask": np.zeros(shape)})
    assert layout.has_own_mask
    assert layout.is_real.all()


@pytest.mark.parametrize("bounds", [[0, 4], [1, 5], [0, 4, 3, 5], [5]])
def test_bounds_of_another_batch_are_refused(bounds):
    with pytest.raises(HfpadError, match="does not describe this batch of 5 tokens"):
        layout_of({"input_ids": ROW, "cu_seq_lens_q": bounds})


@pytest.mark.parametrize(
    "layout", [BatchLayout.flat([3]), BatchLayout.flat([3, 1]), BatchLayout.padded([3, 0, 1], side="left")]
)
def test_a_layout_is_read_back_from_its_model_inputs(layout):
    read = layout_of({"input_ids": np.ones(layout.is_real.shape), **layout.model_inputs()})
    np.testing.assert_equal(vars(read), vars(layout))


def test_a_layout_says_which_tokens_are_borrowed():
    layout = BatchLayout.padded([3, 4], side="left")
    assert layout.tree.shared.tolist() == [0, 0]
    assert layout.sharing_prefixes(np.array([[0, 1, 2, 3], [1, 2, 4, 5]])).tree.shared.tolist() == [0, 2]
