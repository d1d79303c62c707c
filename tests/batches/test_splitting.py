"""Splitting a batch by example, against collating the examples apart and against a model's outputs."""

import copy
import dataclasses
import pickle
from functools import cache

import datasets
import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from hfpad import Collator, HfpadError, Padding, Policy, PolicyTokenizer, Windows, pack, padding_free, tasks
from hfpad.batches.batch import Batch
from hfpad.batches.layout import layout_of
from tests.modeling.families import build, word_tokenizer
from tests.support import assert_close

AXES = ("token", "target_token", "choice", "frame", "media_item", "row")


@cache
def tokenizer(strategy="longest", side="right"):
    return PolicyTokenizer(word_tokenizer(), Policy(padding=Padding(strategy, side=side)))


def ids(length, number=0):
    return [10 + 7 * number + place for place in range(length)]


def listed(batch):
    return {name: getattr(values, "tolist", lambda values=values: values)() for name, values in batch.items()}


def trained(batch):
    """As lists. No causal model is trained on a label in the first column."""
    lists = listed(batch)
    is_causal = np.shape(lists["labels"]) == np.shape(lists["input_ids"])
    return lists | {"labels": [row[1:] for row in lists["labels"]]} if is_causal else lists


KINDS = {  # the collator's task, and a row from its number and two lengths
    "causal": ("causal_lm", lambda n, a, b: {"input_ids": ids(a, n)}),
    "tags": ("token_classification", lambda n, a, b: {"input_ids": ids(a, n), "labels": [b] * a}),
    "vectors": ("classification", lambda n, a, b: {"input_ids": ids(a, n), "labels": [0.0, n / 2, b / 2]}),
    "answers": (None, lambda n, a, b: {"input_ids": ids(a, n), "start_positions": b % a, "end_positions": a - 1}),
    "targets": ("seq2seq", lambda n, a, b: {"input_ids": ids(a, n), "labels": ids(b), "decoder_input_ids": ids(b, 1)}),
    "choices": (None, lambda n, a, b: {"input_ids": [ids(a, n), ids(b, n)], "labels": n % 2}),
    "frames": (None, lambda n, a, b: {"input_values": [[n, 0.0]] * a, "labels": ids(a + b)}),
}


@st.composite
def lengths_and_groups(draw):
    lengths = draw(st.lists(st.tuples(st.integers(1, 5), st.integers(1, 5)), min_size=1, max_size=5))
    order, owners = draw(st.permutations(range(len(lengths)))), [draw(st.integers(0, 2)) for _ in lengths]
    return lengths, [[each for each in order if owners[each] == owner] for owner in set(owners)]


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=30)
@given(lengths_and_groups(), st.sampled_from(["left", "right", "free"]), st.sampled_from(["pt", "np", None]))
def test_a_part_is_the_batch_of_its_examples(kind, drawn, how, tensors):
    (lengths, groups), (task, make) = drawn, KINDS[kind]
    tok = tokenizer("free") if how == "free" else tokenizer(side=how)
    collate = Collator(Policy() if kind == "frames" else tok, task=task, return_tensors=tensors)
    rows = [make(number, *each) for number, each in enumerate(lengths)]
    batch = collate(rows)
    assert layout_of(batch) is batch.made_layout
    for group, part in zip(groups, layout_of(batch).split(batch, groups), strict=True):
        alone = collate([rows[number] for number in group])
        assert trained(part) == trained(alone) if kind == "causal" else listed(part) == listed(alone)
        assert all(type(part[name]) is type(alone[name]) for name in alone)


@dataclasses.dataclass(frozen=True)
class WithColumn(tasks.CausalLM):
    name = "with_column"
    axis: str = "token"

    def schema(self):
        return super().schema().with_columns(new=tasks.Column("input", per=self.axis))


def rows_with_column(axis, sizes=(2, 3, 1)):
    """Its values end in zeros, which only the layout can tell from padding."""
    rows = [{"input_ids": ids(length, number)} for number, length in enumerate((3, 1, 2))]
    for number, (row, size) in enumerate(zip(rows, sizes, strict=True)):
        size = {"token": len(row["input_ids"]), "choice": 2, "row": 2}.get(axis, size)
        row["new"] = [[number + 1.0, 0.5], *[[0.0, 0.0]] * size][:size]
        if axis == "choice":
            row |= {"input_ids": [row["input_ids"], [9]], "labels": 1}
    return rows


@pytest.mark.parametrize("strategy", ["longest", "free"])
@pytest.mark.parametrize("axis", AXES)
def test_a_new_column_on_any_axis_is_collated_split_and_joined(axis, strategy):
    collate, rows = Collator(tokenizer(strategy, "left"), task=WithColumn(axis=axis)), rows_with_column(axis)
    batch, groups = collate(rows), [[2, 0], [1]]
    layout = layout_of(batch)
    leading = {"token": layout.is_real.shape, "media_item": (6,), "choice": (3, 2), "row": (3, 2)}.get(axis, (3, 3))
    assert batch["new"].shape == (*leading, 2)
    assert batch["new"][batch["new"] > 0].tolist() == [1, 0.5, 2, 0.5, 3, 0.5]
    parts = layout.split(batch, groups)
    assert [trained(part) for part in parts] == [trained(collate([rows[each] for each in group])) for group in groups]
    assert torch.equal(layout.join([part["new"] for part in parts], groups, per=axis, column="new"), batch["new"])


@pytest.mark.parametrize("sizes", [(2, 3, 1), (2, 2, 2), (3, 1, 2), (0, 2, 0)])
@pytest.mark.parametrize("axis", ["token", "frame", "media_item", "row"])
def test_a_new_column_survives_packing(axis, sizes):
    collate, rows = Collator(tokenizer("free"), task=WithColumn(axis=axis)), rows_with_column(axis, sizes)
    prepared = tokenizer().prepare(datasets.Dataset.from_dict({"text": ["t10"] * 3}), collate.task)
    prepared = prepared.map(lambda _, number: rows[number], with_indices=True, remove_columns=prepared.column_names)
    batch = collate(pack(prepared, 6, concatenate=True, shuffle=False)[:])
    assert listed(batch) == listed(collate(rows))
    assert listed(layout_of(batch).split(batch, [[1]])[0]) == listed(collate(rows[1:2]))
    if axis in ("frame", "media_item"):
        with pytest.raises(HfpadError, match=r"'new' .* would not fit a piece"):
            pack(prepared, 2, too_long="split")


def test_a_column_of_choices_needs_a_value_for_each():
    rows = [{**row, "new": [1, 2, 3]} for row in rows_with_column("choice")]
    with pytest.raises(HfpadError, match="'new' needs a value for each of its 2 choices"):
        Collator(tokenizer(), task=WithColumn(axis="choice"))(rows)


@pytest.mark.parametrize("how", ["left", "right", "free"])
def test_parts_give_the_outputs_loss_and_gradients_of_the_whole(how):
    model, tok = build("llama", "CausalLM"), tokenizer("free") if how == "free" else tokenizer(side=how)
    model = padding_free(model) if how == "free" else model
    batch = Collator(tok, task="causal_lm")([{"input_ids": ids(length, length)} for length in (5, 2, 9, 3)])
    layout, groups, weight = layout_of(batch), [[3, 1], [2], [0]], model.lm_head.weight
    whole = model(**batch, num_items_in_batch=1)
    outputs = [model(**part, num_items_in_batch=1) for part in layout.split(batch, groups)]
    logits = [each[layout.is_real] for each in (layout.join([each.logits for each in outputs], groups), whole.logits)]
    assert_close(*logits)
    assert_close(sum(each.loss for each in outputs), whole.loss)
    assert_close(*(torch.autograd.grad(each.square().mean(), weight)[0] for each in logits))


PACKED = {
    "position_ids": ([[0, 1, 0, 1], [0, 1, 2, 0]], [[0, 1, 0, 1, 2]]),
    "seq_idx": ([[0, 0, 1, 1], [1, 1, 1, 2]], [[0, 0, 1, 1, 1]]),
    "attention_mask": ([[1, 1, 2, 2], [2, 2, 2, 3]], [[1, 1, 2, 2, 2]]),
    "seq_lengths": ([[2, 2], [3, 1]], [[2, 3]]),
}


@pytest.mark.parametrize("key", PACKED)
def test_packed_rows_of_another_collator_are_split_by_sequence(key):
    tokens = torch.arange(8).reshape(2, 4)
    batch = {"input_ids": tokens, "labels": tokens.clone(), key: torch.tensor(PACKED[key][0]), "use_cache": False}
    [part] = layout_of(batch).split(batch, [[1, 2]])
    labels = [[2, 3, -100, 5, 6]]  # 4 began a row, so it was no target.
    assert listed(part) == {"input_ids": [[2, 3, 4, 5, 6]], "labels": labels, key: PACKED[key][1], "use_cache": False}
    assert torch.equal(batch["labels"], tokens)


def test_a_boundary_that_positions_would_hide_is_declared():
    batch = {"input_ids": torch.ones(1, 4), "position_ids": torch.tensor([[2, 3, 0, 1]])}
    assert layout_of(layout_of(batch).split(batch, [[1, 0]])[0]).lengths.tolist() == [2, 2]


@pytest.mark.parametrize("labels", [[[5, 6, 7], [5, 6, 7]], [[0.0, 1.0, 1.0]] * 2])
def test_undeclared_labels_that_have_the_shape_of_the_ids_by_chance_stay_whole(labels):
    pad = transformers.DataCollatorWithPadding(word_tokenizer())
    batch = {**pad([{"input_ids": [8]}, {"input_ids": [8, 9, 9]}]), "labels": torch.tensor(labels)}
    [part] = layout_of(batch).split(batch, [[0]])
    assert (part["input_ids"].tolist(), part["labels"].tolist()) == ([[8]], labels[:1])


def test_positions_for_all_rows_and_on_several_axes_are_split():
    mask, positions = torch.tensor([[0, 1, 1], [1, 1, 1]]), torch.arange(3).expand(4, 1, 3)
    batch = {"inputs_embeds": torch.zeros(2, 3, 8), "attention_mask": mask, "position_ids": positions}
    first, second = layout_of(batch).split(batch, [[0], [1]])
    assert (first["position_ids"].tolist(), second["position_ids"].shape) == ([[[1, 2]]] * 4, (4, 1, 3))


def test_a_mask_over_a_later_axis_is_not_cut():
    batch = {"input_features": torch.zeros(2, 8, 3), "attention_mask": torch.tensor([[1, 0, 0], [1, 1, 1]])}
    assert layout_of(batch).split(batch, [[0]])[0]["attention_mask"].tolist() == [[1, 0, 0]]


@pytest.mark.parametrize(
    ("more", "groups", "message"),
    [
        ({"pixel_values": torch.zeros(5, 3)}, [[0]], "whose the 5 values of 'pixel_values' are"),
        ({"attention_mask": torch.zeros(2, 1, 3, 3)}, [[0]], "not one value for each token"),
        ({}, [[2]], "examples 0 to 1"),
        ({}, [[-1]], "examples 0 to 1"),
        ({}, [[]], "examples 0 to 1"),
    ],
)
def test_what_cannot_be_split_is_refused(more, groups, message):
    batch = {"input_ids": torch.ones(2, 3), **more}
    with pytest.raises(HfpadError, match=message):
        layout_of(batch).split(batch, groups)


def test_the_windows_of_a_text_are_one_example():
    batch = tokenizer().with_policy(Policy(6, windows=Windows(stride=0)))(["t10 " * 7, "t11"])
    layout = layout_of(batch)
    assert layout.examples.tolist() == batch.overflow_to_sample_mapping.tolist() == [0, 0, 1]
    assert [len(part["input_ids"]) for part in layout.split(batch, [[0], [1]])] == [2, 1]


def test_a_layout_is_never_stale():
    batch = Collator(tokenizer())([{"input_ids": ids(3)}, {"input_ids": ids(2)}])
    for same in (pickle.loads(pickle.dumps(batch)), copy.copy(batch).to("cpu"), Batch(batch), dict(batch)):
        np.testing.assert_equal(vars(layout_of(same)), vars(batch.made_layout))
    batch["attention_mask"].numpy()[0, 2] = 0
    assert layout_of(batch).lengths.tolist() == [2, 2]
    batch["position_ids"] = torch.tensor([[0, 0, 0], [0, 1, 0]])
    assert layout_of(batch).lengths.tolist() == [1, 1, 2]


def test_labels_that_were_lengthened_since_are_not_cut():
    batch = Collator(tokenizer(), task="seq2seq")([{"input_ids": [5], "labels": ids(size)} for size in (1, 3)])
    batch["labels"][0, 1] = 7
    assert layout_of(batch).split(batch, [[0]])[0]["labels"].tolist() == [[10, 7]]


@pytest.mark.parametrize(
    "marks",
    [
        {"position_ids": [2, 3, 2, 3]},
        {"attention_mask": [1, 1, 2, 2]},
        {"position_ids": [0, 1, 0, 1, 0], "attention_mask": [1, 1, 1, 1, 0]},
    ],
)
def test_the_collator_does_not_join_the_sequences_of_a_row_that_it_cannot_take_apart(marks):
    row = {"input_ids": ids(len(next(iter(marks.values())))), **marks}
    assert layout_of(Collator(tokenizer("free"), task="causal_lm")([row])).lengths.tolist() == [2, 2]
