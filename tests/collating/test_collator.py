import datasets
import numpy as np
import pyarrow as pa
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from hfpad import Collator, HfpadError, HfpadWarning, Padding, Policy, PolicyTokenizer, tasks
from tests.support import TEXTS, assert_close, either_side, stock, tiny, tok

LEFT = Policy(padding=Padding(side="left"))
IDS = [[5, 6, 7], [8, 9]]


def rows(ids=IDS, **columns):
    return [{"input_ids": row, **{name: cells[i] for name, cells in columns.items()}} for i, row in enumerate(ids)]


def collate(given, name="distilbert", policy=None, **options):
    return Collator(tok(name, policy), **options)(given)


@either_side
@given(
    st.lists(st.lists(st.integers(0, 999), min_size=1, max_size=9), min_size=1, max_size=5),
    st.sampled_from([None, 4]),
    st.sampled_from(["rows", "numpy", "torch", "columns", "arrow"]),
)
def test_equals_the_stock_collator_for_any_container(side, ids, multiple, container):
    given = rows(
        ids, token_type_ids=[[n % 2 for n in row] for row in ids], labels=[[n % 3 for n in row] for row in ids]
    )
    reference = stock("bert")
    reference.padding_side = side
    try:
        expected = transformers.DataCollatorForTokenClassification(reference, pad_to_multiple_of=multiple)(given)
    finally:
        reference.padding_side = "right"
    given = {
        "rows": given,
        "numpy": [{name: np.int32(cell) for name, cell in row.items()} for row in given],
        "torch": [{name: torch.tensor(cell) for name, cell in row.items()} for row in given],
        "columns": pa.Table.from_pylist(given).to_pydict(),
        "arrow": pa.Table.from_pylist(given[:1] + given).slice(1),
    }[container]
    policy = Policy(padding=Padding(side=side, multiple_of=multiple))
    batch = collate(given, "bert", policy, task="token_classification")
    torch.testing.assert_close({name: batch[name] for name in expected}, dict(expected))


def test_eos_is_trained_when_it_is_also_the_pad_token():
    batch = collate(rows([[5, 6, 50256], [7]]), "gpt2", task="causal_lm")
    assert batch["labels"].tolist() == [[5, 6, 50256], [7, -100, -100]]
    assert batch["attention_mask"].tolist() == [[1, 1, 1], [1, 0, 0]]


def test_supplied_causal_labels_are_kept():
    batch = collate(rows(labels=[[-100, -100, 7], [8, 9]]), "gpt2", task="causal_lm")
    assert batch["labels"].tolist() == [[-100, -100, 7], [8, 9, -100]]


@pytest.mark.parametrize(("given", "task"), [(rows(), "causal_lm"), (rows(labels=IDS), None)])
def test_under_left_padding_no_token_is_predicted_from_padding(given, task):
    assert collate(given, "gpt2", LEFT, task=task)["labels"].tolist() == [[5, 6, 7], [-100, -100, 9]]


@either_side
def test_the_causal_loss_is_that_of_the_rows_alone(side):
    model, tokenizer = tiny("gpt2", "ForCausalLM", Policy(padding=Padding(side=side)))
    losses = [model(torch.tensor([ids]), labels=torch.tensor([ids])).loss for ids in IDS]
    assert_close(model(**Collator(tokenizer)(rows(labels=IDS))).loss, (2 * losses[0] + losses[1]) / 3)


def test_asks_for_the_task_only_where_it_matters():
    tags = rows(labels=[[0, 1, 0], [1, 1]])
    assert collate(tags)["labels"].tolist() == [[0, 1, 0], [1, 1, -100]]
    with pytest.raises(HfpadError, match="task='token_classification'"):
        collate(tags, policy=LEFT)
    _, tagger = tiny("bert", "ForTokenClassification", LEFT)
    assert Collator(tagger)(tags)["labels"].tolist() == [[0, 1, 0], [-100, 1, 1]]

    vectors, rounded = rows([[5, 6], [7, 8]], labels=[[1.0, 0.0], [0.0, 1.0]]), Policy(padding=Padding(multiple_of=8))
    with pytest.raises(HfpadError, match="task='classification'"):
        collate(vectors, policy=rounded)
    assert collate(vectors, policy=rounded, task=tasks.Classification())["labels"].shape == (2, 2)
    assert collate(rows(labels=[[1.0, 0.0], [0.0, 1.0]]))["labels"].shape == (2, 2)


@pytest.mark.parametrize(("name", "task"), [("t5", None), ("gpt2", "seq2seq")])
def test_seq2seq_labels_get_their_own_width_on_the_right(name, task):
    targets = [[1], [2, 3, 4, 5]]
    batch = collate(rows(labels=targets, decoder_input_ids=targets), name, LEFT, task=task)
    assert batch["labels"].tolist() == [[1, -100, -100, -100], [2, 3, 4, 5]]
    assert batch["decoder_input_ids"][0].tolist() == [1] + [tok(name).pad_token_id] * 3


def test_position_labels_move_with_their_row():
    batch = collate(rows(start_positions=[1, 0], end_positions=[2, 1]), policy=LEFT)
    assert (batch["start_positions"].tolist(), batch["end_positions"].tolist()) == ([1, 1], [2, 2])


def test_floats_are_kept():
    assert_close(collate(rows(labels=[[0.9, 0.2, 1.7], [1, 2]]))["labels"], [[0.9, 0.2, 1.7], [1, 2, -100]])
    assert_close(collate(rows(label=[1, 0.7]))["labels"], [1, 0.7])
    assert_close(collate(rows(labels=[[1, 2, 3], [0.5, 2]]))["labels"], [[1, 2, 3], [0.5, 2, -100]])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.int8, torch.bool])
def test_dtypes_are_kept(dtype):
    weights = [torch.ones(len(ids), dtype=dtype) for ids in IDS]
    assert collate(rows(weights=weights), pad_values={"weights": 0})["weights"].dtype == dtype


def test_narrow_labels_are_widened_before_padding():
    labels = collate(rows(labels=[np.uint8(ids) for ids in IDS]))["labels"]
    assert (labels.tolist(), labels.dtype) == ([[5, 6, 7], [8, 9, -100]], torch.int64)


def test_other_columns_stay_out_of_the_inputs_unless_named():
    given = rows(weights=[[0.5, 1, 1], [2, 2]], id=["a", "b"], length=[3, 2], tags=[[1], []], note=[None, {"a": 1}])
    batch = collate(given, pad_values={"weights": -1})
    assert set(batch) == {"input_ids", "attention_mask", "weights"}
    assert batch["weights"].tolist() == [[0.5, 1, 1], [2, 2, -1]]
    assert batch.extras.pop("length").tolist() == [3, 2]
    assert batch.extras == {"id": ["a", "b"], "tags": [[1], []], "note": [None, {"a": 1}]}
    assert collate(given).extras["weights"].tolist() == [[0.5, 1, 1], [2, 2, 0]]


def test_a_column_that_the_model_takes_reaches_it():
    class Weighted(transformers.BertModel):
        def forward(self, input_ids, attention_mask, weight=None): ...

    model = Weighted(tiny("bert")[0].config)
    with pytest.warns(HfpadWarning, match="could not try Weighted"):  # Its `forward` gives nothing.
        tokenizer = PolicyTokenizer(stock("bert"), model=model)
    batch = Collator(tokenizer)(rows(weight=[0.5, 2], token_type_ids=IDS))
    assert set(batch) == {"input_ids", "attention_mask", "weight"}


@either_side
def test_padding_that_the_rows_already_have_is_taken_off(side):
    policy = Policy(padding=Padding(side=side))
    padded = rows(
        [[0, 5, 6, 7], [8, 9, 0, 0]],
        attention_mask=[[0, 1, 1, 1], [1, 1, 0, 0]],
        labels=[[0, 5, 6, 7], [8, 9, 0, 0]],
        start_positions=[2, 1],
    )
    expected = collate(rows(labels=IDS, start_positions=[1, 1]), "gpt2", policy)
    torch.testing.assert_close(dict(collate(padded, "gpt2", policy)), dict(expected))


def test_a_pad_value_for_no_column_is_pointed_out():
    with pytest.raises(HfpadError, match=r"pad_values names 'wieghts'.*mean 'weights'"):
        collate(rows(weights=IDS), pad_values={"wieghts": 0})
    with pytest.warns(HfpadWarning, match="pad_values names 'weights'"):
        collate(rows(), pad_values={"weights": 0})


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([{"input_ids": [5]}, {"input_ids": [5], "labels": 1}], "Row 0 of column 'labels' is missing"),
        (rows(labels=[1, None]), "Row 1 of column 'labels' is missing"),
        (rows(labels=[[1, 2], [1, 2]]), "Row 0 of column 'labels' has 2 values for 3 tokens"),
        (rows(labels=[1, [1, 2]]), r"Row 1 of column 'labels' is \[1, 2\]"),
        (rows(labels=["yes", "no"]), "Row 0 of column 'labels' is 'yes'"),
        (rows(attention_mask=[[1, 1, 1], [1]]), "Row 1 of column 'attention_mask' has 1 values"),
        (rows(start_positions=[0, 2]), "Row 1 of column 'start_positions' points at token 2 of 2"),
        (rows([[5], [5] * 513]), "Row 1 of column 'input_ids' has 513 tokens"),
        (rows([[5], []]), "Row 1 of column 'input_ids' is empty"),
        (rows([[5], [5.5]]), "Row 1 of column 'input_ids' holds numbers that are not whole"),
        (rows([[5], [5, None]]), "Row 1 of column 'input_ids'"),
        ([{"text": "hi"}], "no input_ids"),
        (["hi"], "Row 0 is 'hi'"),
        ({"input_ids": [5, 6]}, r"pass \[row\]"),
        ({"input_ids": IDS, "labels": [1]}, "a value for every row"),
    ],
)
def test_bad_rows_are_named(given, message):
    with pytest.raises(HfpadError, match=message):
        collate(given)


def test_no_rows_give_an_empty_batch():
    assert collate([])["input_ids"].shape == (0, 0)


@pytest.mark.parametrize("kind", ["pt", "np", None])
def test_works_inside_map(kind):
    dataset = datasets.Dataset.from_list(rows(labels=[1, 0], id=["a", "b"]))
    padded = dataset.map(Collator(tok(), return_tensors=kind), batched=True)
    assert padded[1] == {"input_ids": [8, 9, 0], "attention_mask": [1, 1, 0], "labels": 0, "id": "b"}


@pytest.mark.parametrize("labels", [["x", "y"] * 8, [0.5, 1.5] * 8, [["x"], ["x", "y"]] * 8])
def test_trains_in_the_stock_trainer_with_length_grouping(labels, tmp_path):
    model, tokenizer = tiny("bert", "ForSequenceClassification", num_labels=1 if labels[0] == 0.5 else 2)
    dataset = datasets.Dataset.from_dict({"text": TEXTS * 4, "label": labels})
    prepared = tokenizer.prepare(dataset, tasks.Classification(label="label"))
    arguments = transformers.TrainingArguments(
        tmp_path, train_sampling_strategy="group_by_length", max_steps=20, learning_rate=0.01, report_to="none"
    )
    trainer = transformers.Trainer(model, arguments, data_collator=Collator(tokenizer), train_dataset=prepared)
    before = trainer.evaluate(prepared)["eval_loss"]
    trainer.train()
    assert trainer.evaluate(prepared)["eval_loss"] < before / 2
    assert PolicyTokenizer.from_pretrained(tmp_path / "checkpoint-20").policy == tokenizer.policy
