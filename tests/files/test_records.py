"""JSON, JSON Lines, SQuAD and Parquet keep their values, and a record has limits."""

import json
import re

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hfpad import read_dataset, read_squad
from tests.files.support import in_a_scratch_folder, read, refusal, save  # noqa: F401

ROWS = [{"text": "2024-01-31", "label": 1}, {"text": "Köln\u2028NA", "label": None}]


def lines(*records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def nested(depth, kind="{}"):
    opening = '{"a":' if kind == "{}" else "["
    return '{"a":' + opening * (depth - 1) + "1" + kind[1] * (depth - 1) + "}\n"


SAME = {
    "lines.jsonl": lines(*ROWS),
    "lines.json": lines(*ROWS),
    "blanks.ndjson": ("\n" + lines(*ROWS)).replace("\n", "\r\n\r\n").encode("utf-16"),
    "joined.jsonl": "".join("\ufeff" + lines(row) for row in ROWS),
    "list.json": json.dumps(ROWS),
    "list.jsonl": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"data": ROWS}),
    "columns.json": json.dumps({key: [row[key] for row in ROWS] for key in ROWS[0]}),
    "pandas.json": json.dumps({key: {n: row[key] for n, row in enumerate(ROWS)} for key in ROWS[0]}),
    "nan.jsonl": lines(*ROWS).replace("null", "NaN"),
    "missing.jsonl": lines(ROWS[0], {"text": ROWS[1]["text"]}),
}


@pytest.mark.parametrize("name", SAME)
def test_saved_forms_give_the_clean_rows(name):
    assert read(save(name, SAME[name])) == (ROWS, "")


def test_a_key_or_a_type_may_first_appear_on_the_last_line(monkeypatch):
    monkeypatch.setattr("hfpad.files.data_file.BLOCK_ROWS", 2)
    last = {"score": 0.5, "tags": ["a"], "meta": {"b": True}, "late": "c"}
    rows, _ = read(save("a.jsonl", lines(*[{"score": 1, "tags": [], "meta": {}}] * 4, last)))
    assert rows == [*[{"score": 1, "tags": [], "meta": {"b": None}, "late": None}] * 4, last]


@pytest.mark.parametrize(
    ("content", "rows", "note"),
    [
        (lines({"id": 7}, {"id": "007"}), [{"id": "7"}, {"id": "007"}], "line 2, has text in 'id', where line 1"),
        (lines([{"id": 2**64}]), [{"id": str(2**64)}], "beyond 64 bits"),
        (lines({"rows": ROWS, "by": "me"}), ROWS, "and not ['by']"),
        (lines({"x": ROWS[0], "y": ROWS[1]}), ROWS, "without the keys"),
        (lines(ROWS[0]), ROWS[:1], "a single row"),
    ],
)
def test_a_guess_is_told(content, rows, note):
    found, warning = read(save("a.json", content))
    assert found == rows
    assert note in warning


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"a": 1}\n\n{"a": "cut', r"line 3, cannot be read as JSON.*cut"),
        ("a.json", '[\n{"a": 1},\n]', r"line [23], cannot be read as JSON"),
        ("a.jsonl", '{"a": 1}\n{"a": 1, "a": 2}', r"line 2.*the key 'a' twice"),
        (
            "a.jsonl",
            lines({"a": [{"b": "x"}]}, {"a": [{"b": ["x"]}]}),
            r"line 2, has a list in 'a\[\].b', where line 1",
        ),
        ("a.jsonl", '{"a": "x"}\n{"a": "\\ud83d"}', r"line 2, .*lone surrogate"),
        ("a.jsonl", '{"a": "x"}\n{"\\ud83d": "x"}', r"line 2, has the key"),
        ("a.jsonl", lines({"a": 1}, 2), r"line 2, is 2. Make it an object"),
        ("a.jsonl", lines(*({"a": {key: 1}} for key in range(1001))), r"line 1001, .*more than 1,000 different keys"),
        ("a.json", lines({"train": ROWS, "test": ROWS}), r"several lists of records"),
        ("a.json", lines({"columns": ["a"], "index": [0], "data": [["b"]]}), r"orient='records'"),
        ("a.json", "[]", r"has no rows"),
        ("a.jsonl", nested(1) + nested(100_000), r"line 2.*hundreds of levels deep"),
        ("a.parquet", b"PAR1\x15 cut short", r"as Parquet"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_refusals_name_the_cause(name, content, message):
    assert re.search(message, refusal(save(name, content)))


@pytest.mark.parametrize("kind", ["{}", "[]"])
def test_the_limit_on_nesting(kind):
    assert read(save("a.jsonl", nested(32, kind)))[0] == [json.loads(nested(32, kind))]
    assert re.search(r"1, is nested too deeply.*max_depth=", refusal(save("a.jsonl", nested(33, kind))))
    assert read(save("a.jsonl", nested(60, kind)), max_depth=60)[0] == [json.loads(nested(60, kind))]
    assert "at most 60" in refusal("a.jsonl", max_depth=61)


@pytest.mark.parametrize(
    ("name", "content", "place"),
    [
        ("a.jsonl", '{"a":"b"}\n{"a":"bcdefg"}\n', "line 2"),
        ("a.json", '{"a":"b"}\n{"a":"bcdefg"}', "line 2"),
        ("a.json", '[{"a":"b"}, {"a":"bcdefg"}]', "record 2"),
    ],
)
def test_the_limit_on_size_is_for_one_record(name, content, place):
    assert read(save(name, content), max_record_chars=14)[0] == [{"a": "b"}, {"a": "bcdefg"}]
    assert re.search(f"{place}, is longer than 13 .*max_record_chars=", refusal(name, max_record_chars=13))


TEXT = st.text(st.characters(exclude_categories=["Cs"]))
MESSAGES = st.lists(st.fixed_dictionaries({"role": TEXT, "content": st.none() | TEXT}), max_size=2)
RECORD = st.fixed_dictionaries({"text": TEXT, "n": st.none() | st.integers(-(2**63), 2**63 - 1), "messages": MESSAGES})


@given(st.lists(RECORD, min_size=1, max_size=4), st.booleans())
def test_any_records_survive(records, as_lines):
    source = save("a.jsonl", lines(*records)) if as_lines else save("a.json", json.dumps(records, indent=1))
    assert read(source) == (records, "")


@pytest.mark.parametrize("start", [3, 3.0, "3"])
def test_squad_is_known_by_its_content(start):
    qas = [{"id": "q", "question": "Wo?", "answers": [{"text": "Köln", "answer_start": start}]}]
    save("a.json", lines({"version": "1.1", "data": [{"paragraphs": [{"context": "In Köln", "qas": qas}]}]}))
    rows, warning = read("a.json")
    assert (rows, warning) == (read_squad("a.json").to_list(), "")
    assert rows[0]["answers"] == {"text": ["Köln"], "answer_start": [3]}


def test_a_context_with_many_questions_is_never_copied_for_all_at_once(monkeypatch):
    qas = [{"question": f"Wo {number}?"} for number in range(6)]
    save("a.json", lines({"data": [{"paragraphs": [{"context": "In Köln. " * 10, "qas": qas}]}]}))
    in_memory = read_squad("a.json")
    monkeypatch.setattr("hfpad.files.squad.IN_MEMORY_CHARS", 500)
    monkeypatch.setattr("hfpad.files.data_file.BLOCK_SIZE", 180)
    for stored in (read_squad("a.json"), read_dataset("a.json")):
        assert (stored.to_list(), stored.features) == (in_memory.to_list(), in_memory.features)
        assert (len(in_memory.cache_files), len(stored.cache_files), stored.data["context"].num_chunks) == (0, 1, 3)


def test_parquet_keeps_its_features():
    data = datasets.Dataset.from_list(ROWS).cast_column("label", datasets.ClassLabel(names=["no", "yes"]))
    data.to_parquet("a.parquet")
    assert read("a.parquet") == (ROWS, "")
    assert read_dataset("a.parquet").features == data.features


def test_one_tagged_sentence_is_one_row():
    record = {"tokens": ["Maria", "sang"], "ner_tags": ["B-PER", "O"]}
    assert read(save("a.json", lines(record)))[0] == [record]
    assert read(save("a.json", lines({key: [value] * 2 for key, value in record.items()}))) == ([record] * 2, "")
    assert "If it is one record" in read(save("a.json", lines({"forms": ["Maria", "sang"], "tags": [1, 0]})))[1]
    assert len(read(save("a.json", lines({"text": ["a b", "c"], "tokens": [2, 1]})))[0]) == 2
