import json
import subprocess
import sys
import warnings

import datasets
import pytest
from datasets import ClassLabel, Dataset, DatasetDict, IterableDataset

from hfpad import HfpadError, HfpadWarning, Ledger, Policy, Record, Truncation, Windows, tasks
from tests.support import LONG, ROOT, SHORT, TEXTS, expects_losses, stock, tok

TASK = tasks.Classification()
WINDOWS = Policy(8, windows=Windows(2))


def of(texts, **columns):
    return Dataset.from_dict({"text": texts, **columns})


def mapped(dataset, mapper, **options):
    return dataset.map(mapper, batched=True, with_indices=True, remove_columns=dataset.column_names, **options)


def test_rows_are_unpadded_and_equal_the_stock_ids():
    prepared = tok("bert").prepare(of(TEXTS, other=TEXTS[::-1]), tasks.Classification(text_pair="other"))
    expected = stock("bert")(TEXTS, TEXTS[::-1])
    assert prepared.to_dict() == {
        "input_ids": expected["input_ids"],
        "token_type_ids": expected["token_type_ids"],
        "length": [len(ids) for ids in expected["input_ids"]],
        "example_index": [0, 1, 2, 3],
    }
    assert prepared.format["type"] is None


@expects_losses
def test_every_route_gives_the_same_rows_and_source_numbers():
    dataset, tokenizer = of([LONG, None, SHORT] * 700, id=list(range(2100))), tok(policy=WINDOWS)
    options = {"on_invalid": "skip", "keep_columns": ["id"]}
    prepared = tokenizer.prepare(dataset, TASK, **options)
    expected = prepared.to_list()
    assert prepared["example_index"][:] == [row + i for row in range(0, 2100, 3) for i in (0, 0, 0, 2)]
    assert prepared["id"][:] == prepared["example_index"][:]

    in_parallel = tokenizer.prepare(dataset, TASK, num_proc=2, **options)
    assert (in_parallel.to_list(), Ledger.of(in_parallel)) == (expected, Ledger.of(prepared))
    for stream in (dataset.to_iterable_dataset(3), IterableDataset.from_generator(dataset.to_list)):
        assert list(tokenizer.prepare(stream, TASK, **options)) == expected
    for source in (dataset, dataset.with_format("numpy"), dataset.with_format("arrow")):
        mapper = tokenizer.mapper(TASK, **options)
        assert mapped(source, mapper, batch_size=64).to_list() == expected
        assert mapper.ledger == Ledger.of(prepared)
    assert mapped(dataset, tokenizer.mapper(TASK, **options), num_proc=2).to_list() == expected


def test_one_warning_gives_the_totals_of_all_splits():
    splits = DatasetDict(train=of([LONG] * 2500), test=of([LONG, None, SHORT]))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        prepared = tok(policy=Policy(8)).prepare(splits, TASK, on_invalid="skip")
    [message] = [str(warning.message) for warning in caught if warning.category is HfpadWarning]
    assert "2,501 rows cut, 17,507 of 32,517 tokens dropped (53.8%); 1 row skipped" in message
    assert "raise max_length (now 8)" in message
    assert Ledger.of(prepared["test"]) == Ledger(3, 2, 1, 1, 17, 7)
    assert Ledger.of(prepared) == Record.of(prepared).ledger == Ledger(2503, 2502, 2501, 1, 32517, 17507)


def test_a_mapper_warns_once_and_a_lossless_run_not_at_all():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        tok(policy=WINDOWS).prepare(of([LONG] * 9), TASK)
        mapped(of([LONG] * 9), tok(policy=Policy(8)).mapper(TASK), batch_size=2)
    assert [warning.category for warning in caught].count(HfpadWarning) == 1


@pytest.mark.parametrize("num_proc", [None, 2])
def test_an_error_names_the_source_row_and_split(num_proc):
    splits = DatasetDict(dev=of([SHORT] * 1500 + [None]))
    with pytest.raises(HfpadError, match=r"Row 1500 of column 'text' is None.*on_invalid='skip'.*split is 'dev'"):
        tok().prepare(splits, TASK, num_proc=num_proc)


@expects_losses
@pytest.mark.parametrize("bad", [None, float("nan"), 42, "a\ud800"])
def test_a_bad_text_is_named_or_skipped_and_counted(bad):
    block = {"text": [SHORT, bad, LONG]}
    with pytest.raises(HfpadError, match="Row 11 of column 'text'"):
        tok().mapper(TASK)(block, [10, 11, 12])
    mapper = tok().mapper(TASK, on_invalid="skip")
    assert mapper(block, [10, 11, 12])["example_index"] == [10, 12]
    assert mapper.ledger.rows_skipped == 1


def test_rows_that_fail_at_different_stages_are_all_skipped():
    dataset = of([None, "", LONG, SHORT, SHORT], label=["a", "a", "a", None, "b"])
    tokenizer = tok("gpt2", Policy(8, truncation=Truncation("error")))
    with pytest.warns(HfpadWarning, match=r"4 rows skipped.*\(rows 0, 1, 2, 3\)"):
        prepared = tokenizer.prepare(dataset, tasks.Classification(label="label"), on_invalid="skip")
    assert (prepared["example_index"][:], prepared["labels"][:]) == ([4], [1])


@expects_losses
@pytest.mark.parametrize(("texts", "rows_out"), [([], 0), ([None] * 3, 0), ([None] * 1000 + [SHORT], 1)])
def test_no_rows_in_a_block_or_at_all(texts, rows_out):
    prepared = tok().prepare(of(texts), TASK, on_invalid="skip")
    assert (len(prepared), prepared.column_names) == (rows_out, ["input_ids", "length", "example_index"])
    assert Ledger.of(prepared).rows_skipped == len(texts) - rows_out


@expects_losses
def test_the_record_survives_filtering_and_saving(tmp_path):
    source = of(TEXTS, label=list("baba"))
    source.info.description = "Reviews"
    prepared = tok(policy=Policy(8)).prepare(source, tasks.Classification(label="label"))
    prepared.filter(lambda row: row["length"] < 8).shuffle().save_to_disk(tmp_path / "saved")
    loaded = datasets.load_from_disk(tmp_path / "saved")
    record = Record.of(loaded)
    assert record == Record.of(prepared)
    assert (record.label_names, record.policy.max_length, record.ledger.rows_in) == (("a", "b"), 8, 4)
    assert loaded.info.description.startswith("Reviews\n")
    assert source.info.description == "Reviews"


def test_a_run_counts_once_however_it_is_split():
    assert Ledger.of(tok().prepare(of(TEXTS), TASK).train_test_split(0.5)).rows_in == 4
    assert Ledger.of(tok().prepare(DatasetDict(a=of(TEXTS), b=of(TEXTS)), TASK)).rows_in == 8


def test_where_there_is_no_ledger_it_says_so():
    prepared = [tok().prepare(of(texts), TASK) for texts in (TEXTS, TEXTS[::-1])]
    stream = tok().prepare(of(TEXTS).to_iterable_dataset(), TASK)
    for dataset in (of(TEXTS), stream, mapped(of(TEXTS), tok().mapper(TASK)), [1]):
        with pytest.raises(HfpadError, match="has no ledger"):
            Ledger.of(dataset)
    with pytest.raises(HfpadError, match="joins several"):
        Ledger.of(datasets.concatenate_datasets(prepared))
    assert Record.of(stream).task == TASK


@expects_losses
def test_the_cache_hits_in_a_new_process_with_the_right_ledger(tmp_path):
    of([LONG, None, SHORT]).save_to_disk(tmp_path / "source")
    first = tok(policy=Policy(8)).prepare(datasets.load_from_disk(tmp_path / "source"), TASK, on_invalid="skip")
    script = f"""
import dataclasses, json, datasets, hfpad, hfpad.data.prepare
from tests.support import tok
hfpad.data.prepare._map_with_costs = lambda *args, **kwargs: 1 / 0
source = datasets.load_from_disk({str(tmp_path / "source")!r})
prepared = tok(policy=hfpad.Policy(8)).prepare(source, hfpad.tasks.Classification(), on_invalid="skip")
print(json.dumps(dataclasses.asdict(hfpad.Ledger.of(prepared))))
"""
    second = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=ROOT, check=True)
    assert Ledger(**json.loads(second.stdout)) == Ledger.of(first) == Ledger(3, 2, 1, 1, 17, 7)
    assert "7 of 17 tokens dropped" in second.stderr


@expects_losses
def test_the_cache_misses_when_anything_that_matters_changes(tmp_path):
    of([LONG + " [SEP]"], other=[SHORT]).save_to_disk(tmp_path / "source")
    source = datasets.load_from_disk(tmp_path / "source")
    policies = [
        Policy(),
        Policy(8),
        WINDOWS,
        Policy(8, truncation=Truncation(side="left")),
        Policy(special_text="escape"),
    ]
    runs = [(tok(policy=policy), TASK) for policy in policies]
    runs += [(tok("gpt2"), TASK), (tok("bert"), TASK), (tok(), tasks.Classification("other"))]
    assert len({str(tokenizer.prepare(source, task).to_dict()) for tokenizer, task in runs}) == len(runs)


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda t: t.prepare(of(TEXTS), tasks.Classification("txt")), "no column 'txt'. Did you mean 'text'"),
        (lambda t: list(t.prepare(IterableDataset.from_generator(lambda: [{"a": 1}]), TASK)), "no column 'text'"),
        (lambda t: t.prepare(TEXTS, TASK), "Dataset.from_dict"),
        (lambda t: t.prepare(of(TEXTS), "classification"), "must be a task"),
        (lambda t: t.prepare(of(TEXTS), TASK, on_invalid="ignore"), "'error', 'skip'"),
        (lambda t: t.prepare(of(TEXTS).with_transform(dict), TASK), "transform"),
        (lambda t: t.prepare(of([SHORT], length=[1]), TASK, keep_columns=["length"]), "writes itself"),
        (lambda t: of(TEXTS).map(t.mapper(TASK), batched=True), "with_indices=True"),
        (lambda t: of(TEXTS).map(t.mapper(TASK), with_indices=True), "batched=True"),
        (lambda t: tasks.Classification(["a", "b"]), "must name a column"),
        (lambda t: tasks.Classification(labels="y"), "Did you mean 'label'"),
    ],
)
def test_misuse_is_explained(run, message):
    with pytest.raises(HfpadError, match=message):
        run(tok())


def test_kept_columns_keep_their_features():
    dataset = of([LONG], topic=[1]).cast_column("topic", ClassLabel(names=["a", "b"]))
    assert tok(policy=WINDOWS).prepare(dataset, TASK, keep_columns=["topic"]).features["topic"].names == ["a", "b"]
