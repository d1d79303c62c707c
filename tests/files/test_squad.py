"""What a SQuAD file holds beyond SQuAD's keys is named, or refused if it hides an answer."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hfpad import HfpadWarning, read_squad
from tests.files.support import in_a_scratch_folder, read, refusal, save  # noqa: F401

ANSWERS = {"text": ["Köln"], "answer_start": [3]}


def levels():
    """A file's content, and the one object at each level below it."""
    answer = {"text": "Köln", "answer_start": 3}
    question = {"id": "a", "question": "Wo?", "answers": [answer], "is_impossible": False, "plausible_answers": []}
    paragraph = {"context": "In Köln", "qas": [question]}
    article = {"title": "T", "paragraphs": [paragraph]}
    return {"version": "v2.0", "data": [article]}, article, paragraph, question, answer


def saved(content, encoding="utf-8"):
    return save("a.json", json.dumps(content, ensure_ascii=False).encode(encoding))


@given(st.integers(0, 4), st.text("xyz_", min_size=1, max_size=4))
def test_an_unknown_key_is_named(level, key):
    parts = levels()
    parts[level][key] = 1
    [row], warning = read(saved(parts[0]))
    assert row["answers"] == ANSWERS
    assert f"left out: [{key!r}]" in warning
    with pytest.warns(HfpadWarning, match=f"left out: ..{key}"):
        read_squad("a.json")


def test_squads_own_keys_need_no_warning():
    assert read(saved(levels()[0]))[1] == ""
    assert read_squad(saved(levels()[0], "cp1252"), encoding="cp1252")[0]["answers"] == ANSWERS


@pytest.mark.parametrize("key", ["answer", "Answers", "gold_answers", "answer_text"])
def test_answers_under_another_key_do_not_become_no_answer(key):
    content, _, _, question, _ = levels()
    question[key] = question.pop("answers")
    assert f"qas[0] has {key!r} and no 'answers'" in refusal(saved(content))


@pytest.mark.parametrize("flag", [True, 1, "true", "True"])
def test_any_spelling_of_impossible(flag):
    content, _, _, question, _ = levels()
    question["is_impossible"] = flag
    assert read(saved(content))[0][0]["answers"] == {"text": [], "answer_start": []}
