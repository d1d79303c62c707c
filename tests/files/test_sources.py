"""Folders, globs and hub names; the cache; which column is meant; and the real files."""

import csv
import errno
import json
import os
import re
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import datasets
import pytest

from hfpad import HfpadError, Policy, read_dataset, read_squad
from hfpad.files import cache
from hfpad.files.column_names import find_column, text_column
from tests.files.support import in_a_scratch_folder, read, refusal, save  # noqa: F401
from tests.support import data_file


def texts(source, **options):
    return [row["text"] for row in read(source, **options)[0]]


def cache_folders():
    return [path for path in (datasets.config.HF_DATASETS_CACHE / "hfpad").iterdir() if path.is_dir()]


def test_a_folder_and_a_glob_are_read_in_natural_order():
    save("data/part-10.jsonl", '{"LABEL": "z", "Text": "c"}')
    save("data/part-2.csv", "label,text\ny,b\n")
    save("data/part-1.csv", "text,label\na,x\n")
    for other in ("README.txt", ".hidden.csv", "~$part-1.xlsx", "plot.png"):
        save(f"data/{other}", "not data")
    rows, warning = read("data")
    assert rows == [{"text": text, "label": label} for text, label in ("ax", "by", "cz")]
    assert warning == "In data, 1 file of no known type went unread: 'plot.png'."
    assert texts("data/part-*.csv") == ["a", "b"]


def test_files_must_agree():
    save("a.jsonl", '{"n": 1}')
    save("b.jsonl", '{"n": 0.5}')
    assert read("*.jsonl") == ([{"n": 1}, {"n": 0.5}], "")
    save("b.jsonl", '{"n": "one"}')
    assert re.search(r"Column 'n' is .*string.* in b.jsonl, and .*int64.* in a.jsonl", refusal("*.jsonl"))
    save("b.jsonl", '{"m": 1}')
    assert "b.jsonl has the columns ['m'], and a.jsonl has ['n']" in refusal("*.jsonl")


def test_a_nested_key_may_be_in_one_file_only():
    save("a.jsonl", '{"turns": [{"call": null}, {"call": null}]}')
    save("b.jsonl", '{"turns": [{"name": "x"}]}')
    empty = {"call": None, "name": None}
    assert read("*.jsonl") == ([{"turns": [empty, empty]}, {"turns": [empty | {"name": "x"}]}], "")


def test_splits_are_known_by_name():
    for name in ("reviews_train.txt", "dev/0.txt", "Test.txt"):
        save(f"data/{name}", name)
    assert "2 files outside split 'train' went unread" in read("data")[1]
    assert texts("data") == ["reviews_train.txt"]
    assert texts("data", split="validation") == ["dev/0.txt"]
    assert "Did you mean 'test'?" in refusal("data", split="tests")
    assert "has no split 'test'" in refusal("data/reviews_train.txt", split="test")


@pytest.mark.parametrize("name", ["eval.txt", "eng.testa.txt", "holdout/0.txt"])
def test_held_out_files_are_not_read_with_the_training_data(name):
    save("data/train.txt", "seen"), save(f"data/{name}", "unseen")
    rows, warning = read("data")
    assert rows == [{"text": "seen"}]
    assert "1 file outside split 'train' went unread" in warning


def test_saved_datasets():
    splits = datasets.DatasetDict({name: datasets.Dataset.from_dict({"text": [name]}) for name in ("train", "test")})
    splits.save_to_disk("saved")
    assert texts("saved") == ["train"]
    assert texts("saved", split="test") == texts("saved/test") == ["test"]


def test_only_a_hub_name_goes_to_the_hub(monkeypatch):
    def load_dataset(name, config, split):
        if name != "owner/name":
            raise ConnectionError("no such dataset")
        data = datasets.Dataset.from_dict({"text": [f"{config} {split}"]})
        return data if split else datasets.DatasetDict(only=data)

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert texts("owner/name") == ["None None"]
    assert texts("owner/name:main", split="test") == ["main test"]
    assert "as a hub dataset: no such dataset" in refusal("owner/other")
    save("data/a.txt", "a")
    for source in ("owner/name.csv", "data/name", "text"):
        assert refusal(source).startswith(f"There is no file or folder {source}.")


def test_other_sources_are_refused():
    assert "must be a file" in refusal(None)
    assert "No data file" in refusal("*.csv")
    assert "The extensions are .csv" in refusal(save("a.pdf", "%PDF"))
    assert refusal(save("\x1b[2J.csv", "")).isprintable()


def test_the_cache_is_hit_until_the_content_changes(monkeypatch):
    first, status = read_dataset(save("a.txt", "one")), os.stat("a.txt")
    with monkeypatch.context() as patch:
        patch.delattr(cache, "read_files")
        assert read_dataset("a.txt").cache_files == first.cache_files != []
    os.utime(save("a.txt", "two"), ns=(status.st_atime_ns, status.st_mtime_ns))
    assert texts("a.txt") == ["two"]
    assert read_dataset("a.txt")._fingerprint != first._fingerprint


def test_a_file_that_changes_while_it_is_read_is_not_cached(monkeypatch):
    read_files = cache.read_files
    monkeypatch.setattr(cache, "read_files", lambda files: save("a.txt", "two") and read_files(files))
    assert "changed while it was read" in refusal(save("a.txt", "one"))
    assert cache_folders() == []


def test_readers_at_once_share_one_copy():
    with ThreadPoolExecutor(4) as pool:
        copies = list(pool.map(read_dataset, [save("a.txt", "one\n" * 5000)] * 4))
    assert [len(copy) for copy in copies] == [5000] * 4
    assert len(cache_folders()) == 1


@pytest.mark.parametrize("name", ["notes.json", "rows.arrow"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-9])])
def test_a_damaged_cache_is_made_again(name, damage):
    before = read(save("a.csv", "text,label\na,b\ntext,label\nc,d\n"))
    assert "repeats the header" in before[1]
    [folder] = cache_folders()
    whole = (folder / name).read_bytes()
    damage(folder / name)
    assert read("a.csv") == before
    assert (folder / name).read_bytes() == whole


def test_nothing_is_written_beside_the_source():
    source = Path(save("data/a.txt", "one"))
    source.parent.chmod(0o555)
    try:
        assert read_dataset(source).map(lambda row: {"text": row["text"] * 2})["text"] == ["oneone"]
    finally:
        source.parent.chmod(0o755)
    assert list(source.parent.iterdir()) == [source]


def test_a_policy_file_is_the_old_or_the_new(monkeypatch):
    Policy(8).save("policy.yaml")
    monkeypatch.setattr(os, "fsync", mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left on device")))
    with pytest.raises(HfpadError, match=r"Cannot write policy\.yaml: No space"):
        Policy(9).save("policy.yaml")
    assert Policy.from_file("policy.yaml") == Policy(8)


def test_a_cache_that_cannot_be_written(monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", Path(save("a.txt", "one")))
    assert "Set HF_DATASETS_CACHE" in refusal("a.txt")


@pytest.mark.filterwarnings("ignore:.*was taken as the header")
@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.jsonl", "a.txt"])
def test_memory_holds_a_block_and_not_the_file(name, monkeypatch):
    for module in ("data_file", "cache"):
        monkeypatch.setattr(f"hfpad.files.{module}.BLOCK_SIZE", 1 << 16)
    line = json.dumps("word " * 100) + "\n"
    save(name, line * 10_000)
    tracemalloc.start()
    try:
        data = read_dataset(name)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert isinstance(data.data, datasets.table.MemoryMappedTable)
    assert peak < data.data.nbytes / 3


def test_find_column():
    data = datasets.Dataset.from_dict({name: [1] for name in ("Review Text", "id", "ID")})
    assert [find_column(data, name) for name in (" review text", "ID")] == ["Review Text", "ID"]
    with pytest.raises(HfpadError, match="could mean 'id' or 'ID'"):
        find_column(data, "Id")
    with pytest.raises(HfpadError, match=r"no column 'body'\. Choose from 'Review Text'"):
        find_column(data, "body")


def test_text_column():
    others = {"id": list("abcd"), "mood": ["good", "bad"] * 2, "when": ["2024-01-31 10:00"] * 4, "n": [1, 2, 3, 4]}
    english, chinese = [f"My card is {word}" for word in ("lost", "late", "bent", "new")], ["我的卡还没有到这里"] * 4

    def choose(**columns):
        return text_column(datasets.Dataset.from_dict(others | columns))

    assert choose(body=english) == choose(body=chinese) == "body"
    assert choose(body=english, Text=english) == "Text"
    with pytest.raises(HfpadError, match=r"'a' and 'b' could each be it.*Choose from 'id', 'mood'"):
        choose(a=english, b=english)
    with pytest.raises(HfpadError, match="none holds running text"):
        choose()


@pytest.mark.parametrize(
    "name", ["banking77_test.csv", "gsm8k_train_3000.jsonl", "peps.jsonl", "sgd_chat.jsonl", "uner_ewt_dev.jsonl"]
)
def test_real_files(name):
    path = data_file(name)
    with path.open(encoding="utf-8") as lines:
        assert read(path) == (list(csv.DictReader(lines) if path.suffix == ".csv" else map(json.loads, lines)), "")


def test_a_real_squad_file():
    rows, warning = read(path := data_file("xquad.zh.json"))
    assert (len(rows), rows, warning) == (1190, read_squad(path).to_list(), "")
