"""Label strings as they come out of a CSV file."""

import ast
import re
import warnings

import datasets
import pytest

from hfpad import HfpadError, HfpadWarning, tasks
from tests.support import tok


def of(labels):
    return datasets.Dataset.from_dict({"text": ["Chai"] * len(labels), "label": labels})


def prepared(data, on_invalid="error", **options):
    return tok().prepare(data, tasks.Classification("text", label="label", **options), on_invalid=on_invalid)


@pytest.mark.parametrize(
    "labels",
    [
        ["a;b", "a", "b;c"],
        ["a; b", "a", "b; c;"],
        ["a|b", "a", "b|c"],
        ["a,b", "a", "b,c"],
        ["['a', 'b']", "['a']", "['b', 'c']"],
    ],
)
def test_several_labels_in_a_cell_are_refused_with_advice_that_works(labels):
    with pytest.raises(HfpadError, match="several labels in one string") as caught:
        prepared(of(labels))
    advice = re.search(r"dataset\.map\(.*\)", str(caught.value))[0]
    data = eval(advice, {"dataset": of(labels), "ast": ast})
    assert list(prepared(data)["labels"]) == [[1, 1, 0], [1, 0, 0], [0, 1, 1]]
    assert list(prepared(of(labels), label_names=labels)["labels"]) == [0, 1, 2]


def test_rows_with_several_given_labels_are_never_skipped():
    with pytest.raises(HfpadError, match="'a;b', which looks like several labels"):
        prepared(of(["a", "a;b"]), "skip", label_names=["a", "b"])


@pytest.mark.parametrize(
    "labels",
    [
        ["Sci/Tech", "Sports", "World"],
        ["no", "yes", "yes/no"],
        ["Arts, Crafts", "Food, Drink", "Sports"],
        ["Billing", "Billing; late", "Billing; wrong"],
        ["Billing", "Billing|Refund", "Cards|Lost", "Cards|Refund"],
        ["New York, New York", "Portland, Maine", "Portland, Oregon"],
        ["[0, 10]", "[10, 20]", "[20, 30]"],
        ["1", "2", "3"],
    ],
)
def test_ordinary_names_stay_one_class(labels):
    with warnings.catch_warnings():
        warnings.simplefilter("error", HfpadWarning)
        assert list(prepared(of(labels))["labels"]) == list(range(len(labels)))


@pytest.mark.parametrize("names", [None, ["caf\u00e9", "tea"]])
def test_labels_that_look_the_same_are_one_class(names):
    rows = prepared(of(["caf\u00e9", "cafe\u0301", " caf\u00e9\xa0", "tea", "tea "]), label_names=names)
    assert list(rows["labels"]) == [0, 0, 0, 1, 1]
    assert rows.features["labels"].names == ["caf\u00e9", "tea"]


@pytest.mark.parametrize("pair", [["Joy", "joy"], ["joy", "\uff4a\uff4f\uff59"], ["1", "1.0"], ["joy", "joy."]])
def test_labels_that_may_mean_the_same_are_refused_until_named(pair):
    with pytest.raises(HfpadError, match=re.escape(repr(pair))):
        prepared(of([*pair, "woe"]))
    assert list(prepared(of(pair), label_names=pair)["labels"]) == [0, 1]


@pytest.mark.parametrize(("labels", "message"), [(["A", "a"], "only in case"), (["0.5", "3"], "For regression")])
def test_what_may_well_be_classes_gets_a_warning(labels, message):
    with pytest.warns(HfpadWarning, match=message):
        assert list(prepared(of(labels))["labels"]) == [0, 1]


def test_class_ids_that_a_csv_file_has_as_text_keep_their_numbers():
    data = datasets.Dataset.from_dict({"text": ["Chai"] * 12, "label": [str(number) for number in range(12)]})
    assert tok().prepare(data, tasks.Classification(label="label"))["labels"][:] == list(range(12))
