import json

import pytest
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st

from hfpad import Collator, HfpadError, HfpadWarning, Ledger, Padding, Policy, Truncation, Windows, tasks
from hfpad.encoding.engines.rust import RustEngine
from tests.support import LONG, data_file, every_tokenizer, expects_losses, stock, tok

TASK = tasks.QuestionAnswering(answers="answers")


def example(answer="Mumbai", context=LONG, question="Where?", start=None):
    starts = [context.index(answer) if start is None else start] if answer else []
    return {
        "question": question,
        "context": context,
        "answers": {"text": [answer] if answer else [], "answer_start": starts},
    }


def prepare(*examples, policy=None, name="distilbert", **options):
    return tok(name, policy or Policy.for_qa(12, 2)).prepare(Dataset.from_list(list(examples)), TASK, **options)


def labelled_characters(row):
    return row["offset_mapping"][row["start_positions"]][0], row["offset_mapping"][row["end_positions"]][1]


def with_answers(*texts):
    return {**example(), "answers": {"text": texts, "answer_start": [LONG.index(text) for text in texts]}}


def targets(prepared):
    return [LONG[slice(*labelled_characters(row))] for row in prepared]


def test_every_gold_answer_is_a_target_in_the_windows_that_hold_it():
    assert targets(prepare(with_answers("Mumbai", "forgets"))) == ["Mumbai", "", "forgets"]
    assert targets(prepare(with_answers("Mumbai", "rush hour", "forgets"))) == ["Mumbai", "rush hour", "", "forgets"]
    assert targets(prepare(with_answers("Mumbai local", "Mumbai", "Mumbai local"))) == ["Mumbai local", "", ""]


def test_a_second_answer_that_is_cut_away_is_counted():
    with pytest.warns(HfpadWarning, match="1 answer in no window"):
        assert targets(prepare(with_answers("forgets", "Mumbai"), policy=Policy(12))) == ["Mumbai"]


@expects_losses
@every_tokenizer
@pytest.mark.parametrize("language", ["en", "zh"])
def test_xquad_labels_equal_those_found_through_the_stock_windows(name, language):
    articles = json.loads(data_file(f"xquad.{language}.json").read_text(encoding="utf-8"))["data"]
    examples = [
        {"question": qa["question"][:12], "context": paragraph["context"], "answers": qa["answers"]}
        for article in articles
        for paragraph in article["paragraphs"]
        for qa in paragraph["qas"]
    ][::12]
    prepared = prepare(*examples, policy=Policy.for_qa(128, 32), name=name)
    columns = [[example[column] for example in examples] for column in ("question", "context")]
    options = {"return_overflowing_tokens": True, "return_offsets_mapping": True}
    windows = stock(name)(*columns, max_length=128, stride=32, truncation="only_second", **options)
    assert prepared["input_ids"][:] == windows["input_ids"]

    whole = stock(name)(columns[1], add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    for number, row in enumerate(prepared):
        answer = examples[row["example_index"]]["answers"][0]
        start, stop = answer["answer_start"], answer["answer_start"] + len(answer["text"])
        needed = [span for span in whole["offset_mapping"][row["example_index"]] if span[1] > start and span[0] < stop]
        found = [
            column
            for column, span in enumerate(windows["offset_mapping"][number])
            if row["sequence_ids"][column] == 1 and span[1] > start and span[0] < stop
        ]
        expected = (found[0], found[-1]) if found and len(found) == len(needed) else (0, 0)
        assert (row["start_positions"], row["end_positions"]) == expected


@expects_losses
@given(
    st.integers(0, 19), st.integers(1, 4), st.integers(9, 30), st.sampled_from(["right", "left", "middle", "windows"])
)
def test_an_answer_is_labelled_exactly_or_counted_as_lost(first, size, limit, cut):
    letters = "abcdefghijklmnopqrst"
    answer = " ".join(letters[first : first + size])
    policy = (
        Policy.for_qa(limit, 1) if cut == "windows" else Policy(limit, truncation=Truncation("only_second", side=cut))
    )
    prepared = prepare(example(answer, " ".join(letters)), policy=policy)
    for row in prepared:
        text = tok().decode(row["input_ids"][4:-1])
        label = tok().decode(row["input_ids"][row["start_positions"] : row["end_positions"] + 1])
        assert label == (answer if answer in text else "[CLS]")
    assert Ledger.of(prepared).answers_lost == (not any(prepared["start_positions"]))


def test_an_answer_that_fits_no_window_is_counted_and_an_unanswerable_question_is_not():
    with pytest.warns(HfpadWarning, match="1 answer in no window.*raise the stride"):
        prepared = prepare(example(LONG), example(None))
    assert set(prepared["start_positions"]) == set(prepared["end_positions"]) == {0}
    assert Ledger.of(prepared).answers_lost == 1


def test_space_around_an_answer_is_not_labelled():
    [row] = prepare(example(" Mumbai "), policy=Policy.for_qa(), name="gpt2")
    assert LONG[slice(*labelled_characters(row))] == " Mumbai"


def test_a_long_question_is_cut_and_counted():
    with pytest.warns(HfpadWarning, match="max_question_length"):
        prepared = prepare(example(question="why " * 400), policy=Policy.for_qa())
    assert prepared[0]["sequence_ids"].count(0) == 64
    assert (Ledger.of(prepared).rows_truncated, Ledger.of(prepared).tokens_dropped) == (1, 336)
    assert LONG[slice(*labelled_characters(prepared[0]))] == "Mumbai"


@expects_losses
@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (example(start=5), "'answers' has the answer 'Mumbai' with answer_start 5.*It is at 4"),
        (example("s", start=-1), "'answers' has the answer 's' with answer_start -1"),
        ({**example(), "answers": None}, "'answers' is None"),
        ({**example(), "answers": {"text": ["a"], "answer_start": []}}, "'answers' is"),
        (example(question=" "), "'question' is empty"),
        (example(None, ""), "'context' is empty"),
        (example(question="why " * 8), "leaves room for 1"),
    ],
)
def test_a_bad_example_is_named_or_skipped(bad, message):
    with pytest.raises(HfpadError, match=f"Row 1 .*{message}"):
        prepare(example(), bad)
    assert set(prepare(bad, example(), on_invalid="skip")["example_index"]) == {1}


def test_windows_over_the_question_are_refused():
    with pytest.raises(HfpadError, match="slide over the context"):
        prepare(example(), policy=Policy(windows=Windows()))


def test_a_shared_context_is_tokenized_once(monkeypatch):
    seen, tokenize = [], RustEngine.tokenize
    monkeypatch.setattr(
        RustEngine, "tokenize", lambda self, texts, **kw: seen.extend(texts) or tokenize(self, texts, **kw)
    )
    prepare(*(example(question=f"{number}?") for number in range(50)))
    assert seen.count(LONG) == 1


def test_labels_and_offsets_stay_together_under_left_padding():
    policy = Policy(32, truncation=Truncation("only_second"), windows=Windows(4), padding=Padding(side="left"))
    prepared = prepare(example(), example(context="In Mumbai"), policy=policy)
    batch = Collator(tok(policy=policy))(prepared[:])
    assert set(batch) == {"input_ids", "attention_mask", "position_ids", "start_positions", "end_positions"}
    assert batch["input_ids"][[0, 1], batch["start_positions"]].tolist() == [8955, 8955]
    assert batch.offset_mapping[[0, 1], batch["start_positions"]].tolist() == [[4, 10], [3, 9]]
