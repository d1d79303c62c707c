"""`loss_weight`, from rows to a batch."""

from decimal import Decimal

import datasets
import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from hfpad import Collator, HfpadError, Padding, Policy, make_loader, pack
from hfpad.batches.layout import layout_of
from tests.support import either_side, tiny, tok
from tests.training.jobs import arguments

pytestmark = pytest.mark.filterwarnings("ignore:Packed rows are taken apart and padded")

PADDINGS = [Padding(side="right"), Padding(side="left"), Padding(multiple_of=4), Padding("free")]
weight = st.sampled_from([0, 0.25, 1, 3.5])


@st.composite
def weighted_rows(draw):
    """Rows whose ids are all distinct, so that a token shows whose it is."""
    kinds = draw(
        st.sampled_from([["number"], ["list"], ["number", "null"], ["list", "null"], ["number", "list", "null"]])
    )
    rows = []
    for number, length in enumerate(draw(st.lists(st.integers(1, 6), min_size=1, max_size=6))):
        cells = {"number": weight, "list": st.lists(weight, min_size=length, max_size=length), "null": st.none()}
        ids = list(range(10 * number, 10 * number + length))
        rows.append({"input_ids": ids, "labels": ids, "loss_weight": draw(cells[draw(st.sampled_from(kinds))])})
    return rows


def weights_of_rows(rows):
    weights = {}
    for row in rows:
        cell = np.broadcast_to(1 if row["loss_weight"] is None else row["loss_weight"], len(row["input_ids"]))
        weights |= dict(zip(row["input_ids"], cell.tolist(), strict=True))
    return weights


def weights_of_batch(batch):
    layout, weights = layout_of(batch), batch["loss_weight"]
    assert weights.dtype == torch.float32
    if weights.ndim == 1:
        weights = weights.numpy().repeat(layout.lengths)
    else:
        assert weights.shape == batch["labels"].shape
        assert not weights.numpy()[~layout.is_real].any()
        weights = weights.numpy()[layout.is_real]
    return dict(zip(batch["input_ids"].numpy()[layout.is_real].tolist(), weights.tolist(), strict=True))


@given(weighted_rows(), st.sampled_from(PADDINGS))
def test_each_token_has_its_weight_in_a_batch_and_in_its_parts(rows, padding):
    batch = Collator(tok("gpt2", Policy(padding=padding)), task="causal_lm")(rows)
    assert weights_of_batch(batch) == weights_of_rows(rows)
    assert batch["loss_weight"].ndim == 1 + any(isinstance(row["loss_weight"], list) for row in rows)
    parts = layout_of(batch).split(batch, [[number] for number in range(len(rows))])
    assert [weights_of_batch(part) for part in parts] == [weights_of_rows([row]) for row in rows]


@given(weighted_rows(), st.sampled_from(PADDINGS), st.sampled_from(["rows", "packs", "pieces"]), st.booleans())
def test_each_token_has_its_weight_after_packing_and_loading(rows, padding, kind, is_stream):
    if {list} < {type(row["loss_weight"]) for row in rows} - {type(None)}:
        rows = [row for row in rows if isinstance(row["loss_weight"], list)]  # Arrow has one type for a column.
    stored = datasets.Dataset.from_list(rows)
    stored = stored.to_iterable_dataset() if is_stream else stored
    if kind != "rows":
        stored = pack(stored, 8) if kind == "packs" else pack(stored, 4, too_long="split")
    found = {}
    for batch in make_loader(stored, tok("gpt2", Policy(padding=padding)), batch_size=2, task="causal_lm"):
        found |= weights_of_batch(batch)
    assert found == weights_of_rows(rows)


def test_rows_without_weights_give_no_key():
    assert "loss_weight" not in Collator(tok("gpt2"), task="causal_lm")([{"input_ids": [1, 2]}])


def test_numbers_load_in_bulk():
    rows = datasets.Dataset.from_dict({"input_ids": [[n, n] for n in range(20)], "loss_weight": range(20)})
    for batch in make_loader(rows, tok("gpt2"), batch_size=3):
        assert batch["loss_weight"].tolist() == batch["input_ids"][:, 0].tolist()
        assert (batch["loss_weight"].dtype, batch.schema.columns["loss_weight"].per) == (torch.float32, "row")


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("0.5", [0.5, 0.5]),
        (" ", [1, 1]),
        ("[0.5, null]", [0.5, 1]),
        (True, [1, 1]),
        (Decimal("0.25"), [0.25, 0.25]),
        (torch.tensor([2, 3], dtype=torch.bfloat16), [2, 3]),
        (np.float64(2), [2, 2]),
    ],
)
def test_cells_of_other_types(cell, expected):
    rows = [{"input_ids": [1, 2], "loss_weight": cell}, {"input_ids": [3, 4], "loss_weight": [1, 1]}]
    assert Collator(tok("gpt2"), task="causal_lm")(rows)["loss_weight"].tolist() == [expected, [1, 1]]


@pytest.mark.parametrize(
    "cell",
    [-1, np.nan, np.inf, 1e39, 10**400, "high", "nan", {}, [1], [1, -2], [1, "x"], [[1, 1]]],
    ids=lambda cell: str(cell)[:9],
)
@pytest.mark.parametrize("other", [1.0, [1.0, 1.0], None])
def test_a_bad_weight_is_an_error_that_names_the_row(cell, other):
    rows = [{"input_ids": [1, 2], "loss_weight": other}, {"input_ids": [3, 4], "loss_weight": cell}]
    with pytest.raises(HfpadError, match="Row 1 of column 'loss_weight'"):
        Collator(tok("gpt2"), task="causal_lm")(rows)


def test_weights_added_to_packed_rows():
    collate = Collator(tok("gpt2", Policy(padding=Padding("free"))), task="causal_lm")
    row = {"input_ids": [1, 2, 3, 4, 5, 6], "seq_lengths": [3, 3]}
    assert collate([{**row, "loss_weight": 2}])["loss_weight"].tolist() == [2, 2]
    rows = [{**row, "loss_weight": cell} for cell in (2, None, [3, None])]
    assert collate(rows)["loss_weight"].tolist() == [2, 2, 1, 1, 3, 1]
    with pytest.raises(HfpadError, match=r"Row 0 .* 3 weights for 2 packed sequences"):
        collate([{**row, "loss_weight": [1, 2, 3]}])
    with pytest.raises(HfpadError, match=r"Row 1 .* the weight -1"):
        collate([{**row, "loss_weight": [1, 2]}, {**row, "loss_weight": [1, -1]}])


def test_a_padded_row_of_several_sequences_has_a_number_for_each():
    rows = [
        {"input_ids": [1, 2, 3], "attention_mask": [1, 1, 2], "loss_weight": 2},
        {"input_ids": [4], "attention_mask": [1], "loss_weight": 3},
    ]
    assert Collator(tok("gpt2"), task="causal_lm")(rows)["loss_weight"].tolist() == [2, 2, 3]


@either_side
def test_weights_have_the_shape_of_each_kind_of_labels(side):
    def collated(name, task, **columns):
        batch = Collator(tok(name, Policy(padding=Padding(side=side))), task=task)(columns)
        assert batch["loss_weight"].shape in (batch["labels"].shape, (2,))
        [part] = layout_of(batch).split(batch, [[1]])
        assert part["loss_weight"].shape in (part["labels"].shape, (1,))
        return batch["loss_weight"].tolist()

    ids, padded = [[5, 6], [7]], [[2, 3], [4, 0] if side == "right" else [0, 4]]
    assert collated("t5", "seq2seq", input_ids=ids, labels=[[1, 2, 3], [4]], loss_weight=[2, [3]]) == [
        [2] * 3,
        [3, 0, 0],
    ]
    assert collated("bert", "masked_lm", input_ids=ids, loss_weight=[[2, 3], [4]]) == padded
    assert collated("bert", "classification", input_ids=ids, label=[0, 1], loss_weight=[2, 3]) == [2, 3]
    several = {"input_ids": ids, "labels": [[0.0, 1, 1], [1.0, 0, 0]], "loss_weight": [[1, 2, 3], None]}
    assert collated("bert", "classification", **several) == [[1, 2, 3], [1, 1, 1]]
    assert collated("bert", None, input_ids=[ids, ids], label=[0, 1], loss_weight=[2, 3]) == [2, 3]
    vectors = {"input_ids": ids, "labels": [[[0.0, 1], [1, 0]], [[1.0, 1]]], "loss_weight": [[2, 3], 4]}
    assert collated("bert", "token_classification", **vectors) == [[[w, w] for w in row] for row in padded]
    with pytest.raises(HfpadError, match=r"Row 1 .* has one label"):
        collated("bert", None, input_ids=[ids, ids], label=[0, 1], loss_weight=[2, [3, 4]])


def test_weights_lose_the_padding_that_a_row_came_with():
    row = {"input_ids": [0, 5, 6], "attention_mask": [0, 1, 1], "labels": [-100, 5, 6], "loss_weight": [9, 2, 3]}
    assert Collator(tok("gpt2"), task="causal_lm")([row])["loss_weight"].tolist() == [[2, 3]]


def test_frames_have_weights():
    rows = [{"audio": [0.1, 0.2], "labels": [1, 2, 3], "loss_weight": [1, 2, 3]}, {"audio": [0.3], "labels": [4, 5]}]
    assert Collator(Policy())(rows)["loss_weight"].tolist() == [[1, 2, 3], [1, 1, 0]]


class OwnLoss(transformers.Trainer):
    def compute_loss(self, model, inputs, **kwargs):
        self.seen = inputs.pop("loss_weight")
        return super().compute_loss(model, inputs, **kwargs)


@pytest.mark.parametrize("removes", [True, False])
@pytest.mark.parametrize("is_stream", [True, False])
def test_the_stock_trainer_does_not_ignore_weights(removes, is_stream, tmp_path):
    model, tokenizer = tiny("gpt2", "ForCausalLM")
    rows = datasets.Dataset.from_dict({"input_ids": [[1, 2, 3]], "loss_weight": [0.5]})
    rows = rows.to_iterable_dataset() if is_stream else rows
    given = (
        model,
        arguments(tmp_path, remove_unused_columns=removes, max_steps=1),
        Collator(tokenizer, task="causal_lm"),
    )
    stock, own = transformers.Trainer(*given, rows, rows), OwnLoss(*given, rows)
    for run in (stock.train, stock.evaluate):
        with pytest.raises(HfpadError, match=r"would ignore\. Use hfpad\.Trainer"):
            run()
    assert len(stock.predict(rows).predictions) == 1
    if removes:
        with pytest.raises(HfpadError, match="remove_unused_columns=False"):
            own.train()
    else:
        own.train()
        assert own.seen.tolist() == [0.5]
