import pytest
from datasets import ClassLabel, Dataset, DatasetDict, List

from hfpad import HfpadError, Policy, Record, Windows, tasks
from tests.support import LONG, SHORT, expects_losses, tok

TASK = tasks.Classification(label="y")


def of(labels, feature=None):
    dataset = Dataset.from_dict({"text": [SHORT] * len(labels), "y": labels})
    return dataset.cast_column("y", feature) if feature else dataset


def test_string_labels_get_the_same_ids_in_every_split():
    prepared = tok().prepare(DatasetDict(train=of(["c", "a"]), test=of(["c", "b"])), TASK)
    assert (prepared["train"]["labels"][:], prepared["test"]["labels"][:]) == ([2, 0], [2, 1])
    assert prepared["test"].features["labels"].names == ["a", "b", "c"]
    assert tok().prepare(of(["c"]), Record.of(prepared).task)["labels"][:] == [2]


@pytest.mark.parametrize(
    ("dataset", "names", "expected"),
    [
        (of([3, 0]), None, [3, 0]),
        (of([True, False]), None, [1, 0]),
        (of([1.0, 0.5]), None, [1.0, 0.5]),
        (of([1.0, 0.0]), ["no", "yes"], [1, 0]),
        (of(["a", "b"]), ["b", "a"], [1, 0]),
        (of([1, 0], ClassLabel(names=["z", "y"])), None, [1, 0]),
        (of([["c", "a"], [], ["b"]]), None, [[1.0, 0.0, 1.0], [0.0, 0.0, 0.0], [0.0, 1.0, 0.0]]),
        (of([[2, 0], [1]]), None, [[1.0, 0.0, 1.0], [0.0, 1.0, 0.0]]),
        (of([[1], [0]]), None, [[0.0, 1.0], [1.0, 0.0]]),
        (of([[0, 1]], List(ClassLabel(names=["a", "b", "c"]))), None, [[1.0, 1.0, 0.0]]),
        (of([[0, 1], [1, 1]]), None, [[0.0, 1.0], [1.0, 1.0]]),
        (of([[0, 1, 0]]), ["a", "b", "c"], [[0.0, 1.0, 0.0]]),
        (of([[0.25, 0.75]]), None, [[0.25, 0.75]]),
    ],
)
def test_the_columns_type_decides_the_labels(dataset, names, expected):
    labels = tok().prepare(dataset, tasks.Classification(label="y", label_names=names))["labels"][:]
    assert repr(labels) == repr(expected)


@expects_losses
@pytest.mark.parametrize(
    ("labels", "names", "message"),
    [
        (["a", None], None, "is None"),
        (["a", ""], None, "is ''"),
        (["good", "god"], ["good"], "Did you mean 'good'"),
        ([0, 2], ["a", "b"], "from 0 to 1"),
        ([0, -1], None, "from 0 up"),
        ([0.5, float("nan")], None, "not a finite number"),
        ([[0.5, 0.5], [1.0]], None, "has 1 values"),
        ([["a"], None], None, "is None"),
        ([[0], [1, 1]], ["a", "b"], "repeats an id"),
    ],
)
def test_a_bad_label_is_named_or_skipped(labels, names, message):
    task = tasks.Classification(label="y", label_names=names)
    with pytest.raises(HfpadError, match=f"Row 1 of column 'y'.*{message}"):
        tok().prepare(of(labels), task)
    assert len(tok().prepare(of(labels), task, on_invalid="skip")) == 1


def test_strings_in_a_stream_or_a_mapper_need_names_and_are_never_skipped_for_it():
    stream = of(["b", "a"]).to_iterable_dataset()
    with pytest.raises(HfpadError, match="Pass label_names"):
        list(tok().prepare(stream, TASK, on_invalid="skip"))
    with pytest.raises(HfpadError, match="Pass label_names"):
        of(["b"]).map(tok().mapper(TASK), batched=True, with_indices=True)
    named = tasks.Classification(label="y", label_names=["a", "b"])
    assert [row["labels"] for row in tok().prepare(stream, named)] == [1, 0]


@pytest.mark.parametrize("labels", [[[0.0, 1.0]], [[0, 1, 1]], [0.5], [2]])
def test_a_stream_gets_the_labels_that_a_dataset_gets(labels):
    assert list(tok().prepare(of(labels).to_iterable_dataset(), TASK)) == tok().prepare(of(labels), TASK).to_list()


def test_splits_whose_class_labels_disagree_are_refused():
    splits = DatasetDict(a=of([0], ClassLabel(names=["x", "y"])), b=of([0], ClassLabel(names=["y", "x"])))
    with pytest.raises(HfpadError, match="two meanings"):
        tok().prepare(splits, TASK)


def test_a_split_with_hidden_labels_gets_none():
    feature = ClassLabel(names=["x", "y"])
    prepared = tok().prepare(DatasetDict(train=of([1], feature), test=of([-1, -1], feature)), TASK)
    assert ("labels" in prepared["train"].column_names, "labels" in prepared["test"].column_names) == (True, False)


def test_every_window_gets_its_texts_label():
    dataset = Dataset.from_dict({"text": [LONG, SHORT], "y": [4, 7]})
    assert tok(policy=Policy(8, windows=Windows(2))).prepare(dataset, TASK)["labels"][:] == [4, 4, 4, 7]


@pytest.mark.parametrize(("train", "test"), [([0, 1], ["0", "1"]), ([0.5], [1]), (["a"], [["a"]])])
def test_splits_whose_label_types_differ_are_refused(train, test):
    with pytest.raises(HfpadError, match="would not mean the same"):
        tok().prepare(DatasetDict(train=of(train), test=of(test)), TASK)


def test_labels_that_could_be_misread_are_pointed_out():
    with pytest.raises(HfpadError, match="must be a list"):
        tasks.Classification(label="y", label_names={"yes": 1, "no": 0})
    with pytest.raises(HfpadError, match="multi-hot pairs"):
        tok().prepare(of([[0, 1], [1, 0]]), tasks.Classification(label="y", label_names=["a", "b"]))
    with pytest.raises(HfpadError, match="not a label"):
        tok().prepare(of([{"a": 1}]), TASK)
    with pytest.raises(HfpadError, match="If they are classes"):
        tok().prepare(of([0.0, None, 2.0]), TASK, on_invalid="skip")


STARS = ["1", "2", "3", "4", "5"]


@pytest.mark.parametrize(
    ("dataset", "integers", "expected"),
    [
        (of([1, 2, 3, 4]), None, [0, 1, 2, 3]),
        (of(["1", "2", "3", "4"]), None, [0, 1, 2, 3]),
        (of([1.0, 5.0]), None, [0, 4]),
        (of([1, 5]).to_iterable_dataset(), None, [0, 4]),
        (of([[1, 5]]), None, [[1.0, 0.0, 0.0, 0.0, 1.0]]),
        (of([0, 4]), None, [0, 4]),
        (of([1, 4]), "ids", [1, 4]),
        (of([1, 4], ClassLabel(names=STARS)), None, [1, 4]),
    ],
)
def test_integers_are_the_names_that_they_spell(dataset, integers, expected):
    task = tasks.Classification(label="y", label_names=STARS, integers=integers)
    assert [row["labels"] for row in tok().prepare(dataset, task)] == expected


def test_integers_are_read_one_way_throughout():
    task = tasks.Classification(label="y", label_names=STARS)
    assert tok().prepare(of([1, 2]), Record.of(tok().prepare(of([0, 4]), task)).task)["labels"][:] == [1, 2]
    with pytest.raises(HfpadError, match="integers='ids'"):
        list(tok().prepare(of([1, 0]).to_iterable_dataset(), task, on_invalid="skip"))


def test_labels_that_look_alike_are_merged_or_refused():
    assert tok().prepare(of(["caf\u00e9", "cafe\u0301", "caf\u00e9 ", "tea"]), TASK)["labels"][:] == [0, 0, 0, 1]
    for pair in (["Joy", "joy"], ["joy", "\uff4a\uff4f\uff59"]):
        with pytest.raises(HfpadError, match="differ only in case or spelling"):
            tok().prepare(of(pair), TASK)


def test_only_the_first_wrong_label_gets_a_suggestion(monkeypatch):
    calls = []
    monkeypatch.setattr("difflib.get_close_matches", lambda *args, **kwargs: calls.append(args) or [])
    with pytest.raises(HfpadError, match="Row 0"):
        tok().prepare(of([f"x{n}" for n in range(50)]), tasks.Classification(label="y", label_names=["a", "b"]))
    assert len(calls) == 1


def test_a_stray_id_among_multi_label_rows_is_named():
    with pytest.raises(HfpadError, match="Row 2 of column 'y' is 200000"):
        tok().prepare(of([[0, 2], [1], [200_000]]), TASK)
