"""The span decoder, on logits made by hand, and the SQuAD metrics."""

import math
from functools import cache

import datasets
import numpy as np
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

import hfpad
from hfpad import Collator, HfpadError, Padding, Policy, Truncation, Windows, decode_answers, pad_sequences, tasks
from tests.support import LONG, TEXTS, data_file, either_side, tiny, tok


def prepare(contexts, name="bert", policy=None):
    examples = datasets.Dataset.from_dict({"question": ["Who?"] * len(contexts), "context": contexts})
    return tok(name, policy or Policy.for_qa(12, 3)).prepare(examples, tasks.QuestionAnswering()), examples


def peaks(prepared, column):
    """Logits that point at the labelled token, in the windows that hold the answer."""
    rows = [
        (np.arange(row["length"]) == row[column]) * 30.0 * (row[column] > 0)
        for row in prepared.select_columns(["length", column])
    ]
    return pad_sequences(rows, -100)


@pytest.mark.parametrize("tokens", [15, 16, 30, 150])
def test_a_long_answer_is_decoded_by_default(tokens):
    context, answer = "so " * 200 + "cat " * tokens + "so " * 200, ("cat " * tokens).strip()
    rows = [{"question": "Who?", "context": context, "answers": {"text": [answer], "answer_start": [600]}}]
    task = tasks.QuestionAnswering(answers="answers")
    prepared = tok("bert", Policy.for_qa()).prepare(datasets.Dataset.from_list(rows), task)
    logits = peaks(prepared, "start_positions"), peaks(prepared, "end_positions")
    assert decode_answers(prepared, rows, *logits)[0]["answer"] == answer
    assert len(decode_answers(prepared, rows, *logits, max_answer_len=10)[0]["answer"].split()) <= 10


@given(st.integers(0, 2**32), st.integers(1, 20), st.integers(1, 9), st.booleans())
def test_equals_the_obvious_search(seed, size, longest, may_decline):
    prepared, examples = prepare([" ".join("abcdefghijklmnopqrst"[:size])])
    starts, ends = np.random.default_rng(seed).normal(size=(2, len(prepared), 12))
    best = {}
    for row, start, end in zip(prepared, starts, ends, strict=True):
        context = [column for column, sequence in enumerate(row["sequence_ids"]) if sequence == 1]
        for first in context:
            for last in context:
                if 0 <= last - first < longest:
                    span = row["offset_mapping"][first][0], row["offset_mapping"][last][1]
                    margin = min(first - context[0], context[-1] - last)
                    best[span] = max(best.get(span, (-1,)), (margin, start[first] + end[last]))
    best = {span: logit for span, (_, logit) in best.items()}
    best[0, 0] = min(starts[:, 0] + ends[:, 0])
    total = sum(map(math.exp, best.values()))
    expected = {span: math.exp(score) / total for span, score in best.items() if may_decline or span != (0, 0)}

    options = {"top_k": 999, "max_answer_len": longest, "handle_impossible_answer": may_decline}
    [answers] = decode_answers(prepared, examples, starts, ends, **options)
    assert [(answer["start"], answer["end"]) for answer in answers] == sorted(expected, key=expected.get, reverse=True)
    assert {(answer["start"], answer["end"]): answer["score"] for answer in answers} == pytest.approx(expected)


@pytest.mark.parametrize("name", ["modernbert", "smollm", "roberta", "xlmr", "bert"])
@pytest.mark.filterwarnings("ignore:.* unknown tokens:hfpad.errors.HfpadWarning")  # BERT lacks some Chinese.
def test_gold_spans_go_to_tokens_and_back(name):
    examples = hfpad.read_squad(data_file("xquad.en.json")).select(range(0, 1190, 3))
    prepared = tok(name, Policy.for_qa()).prepare(examples, tasks.QuestionAnswering(answers="answers"))
    logits = [peaks(prepared, column) for column in ("start_positions", "end_positions")]
    found = decode_answers(prepared, examples, *logits, max_answer_len=64, align_to_words=False)

    checked, whole = 0, tok(name, Policy(windows=Windows(0)))
    spans_in = cache(lambda context: whole(context).offset_mapping.reshape(-1, 2).tolist())
    for example, answer in zip(examples, found, strict=True):
        context, [gold], [start] = example["context"], *example["answers"].values()
        edges = {edge for a, b in spans_in(context) for edge in (b - len(context[a:b].lstrip()), b)}
        assert gold in answer["answer"]
        if {start, start + len(gold)} <= edges:
            checked += 1
            assert (answer["start"], answer["answer"]) == (start, gold)
    assert checked > 350


@pytest.mark.parametrize(
    ("name", "context", "piece", "aligned"),
    [
        ("xlmr", "他们昨天去了北京参加会议。", "北京", "北京"),
        ("xlmr", "私は昨日東京に行きました。", "東京", "東京"),
        ("xlmr", "They met in Paris, twice.", "Paris", "Paris"),
        ("bert", "It needs tokenization, badly.", "token", "tokenization"),
        ("modernbert", "Im cafe\u0301haus, oben.", "haus", "cafe\u0301haus"),
    ],
)
def test_alignment_widens_to_the_word_and_no_further(name, context, piece, aligned):
    answers = {"text": [piece], "answer_start": [context.index(piece)]}
    examples = datasets.Dataset.from_list([{"question": "?", "context": context, "answers": answers}])
    prepared = tok(name, Policy.for_qa()).prepare(examples, tasks.QuestionAnswering(answers="answers"))
    logits = [peaks(prepared, column) for column in ("start_positions", "end_positions")]
    assert decode_answers(prepared, examples, *logits)[0]["answer"] == aligned
    assert decode_answers(prepared, examples, *logits, align_to_words=False)[0]["answer"] == piece


@either_side
def test_gives_the_pipelines_answers_from_trainer_predict(side, tmp_path):
    policy = Policy(16, truncation=Truncation("only_second"), windows=Windows(4), padding=Padding(side=side))
    model, tokenizer = tiny("bert", "ForQuestionAnswering", policy)
    prepared, examples = prepare([*TEXTS, LONG * 3], policy=policy)
    arguments = transformers.TrainingArguments(tmp_path, per_device_eval_batch_size=2, report_to="none")
    logits = transformers.Trainer(model, arguments, data_collator=Collator(tokenizer)).predict(prepared).predictions
    expected = hfpad.pipeline(model=model, tokenizer=tokenizer)(examples)
    assert decode_answers(prepared, examples, *logits) == [
        {**answer, "score": pytest.approx(answer["score"], rel=1e-3)} for answer in expected
    ]


def test_a_skipped_example_and_a_context_without_tokens_get_the_empty_answer():
    examples = datasets.Dataset.from_dict({"question": ["Who?"] * 3, "context": [None, "\u200b", "Me"]})
    with pytest.warns(hfpad.HfpadWarning, match="1 row skipped"):
        prepared = tok().prepare(examples, tasks.QuestionAnswering(), on_invalid="skip")
    answers = decode_answers(prepared, examples, *np.zeros((2, 2, 8)))
    assert [(answer["answer"], answer["score"]) for answer in answers] == [("", 0), ("", 1), ("Me", 0.5)]


def test_logits_or_examples_that_do_not_belong_are_refused():
    prepared, examples = prepare(["Me", "You and me"])
    logits = pad_sequences([np.zeros(length) for length in prepared["length"]], -100)
    for arguments, message in [
        ((examples, logits[::-1], logits[::-1]), "not in the order"),
        ((examples, logits[:1], logits[:1]), "1 rows of logits for 2"),
        ((examples, logits * np.nan, logits), "NaN"),
        ((examples.select([1, 0]), logits, logits), "not the examples"),
        ((examples.select([0]), logits, logits), "not the examples"),
    ]:
        with pytest.raises(HfpadError, match=message):
            decode_answers(prepared, *arguments)


@pytest.mark.parametrize(
    ("prediction", "answers", "exact", "f1"),
    [
        ("The  Broncos!", ["Denver", "broncos"], 100, 100),
        ("Denver Broncos", ["Broncos", "the Denver team today"], 0, 200 / 3),
        ("go go go", ["go on"], 0, 40),
        ("x-ray", ["xray"], 100, 100),
        ("theory", ["ory"], 0, 0),
        ("", [], 100, 100),
        ("something", [], 0, 0),
        ("", ["something"], 0, 0),
    ],
)
def test_metrics(prediction, answers, exact, f1):
    for reference in (answers, {"text": answers}, [{"text": text} for text in answers]):
        scores = hfpad.squad_metrics([{"answer": prediction}], [reference])
        assert scores == pytest.approx({"exact_match": exact, "f1": f1})
    with pytest.raises(HfpadError, match="1 predictions for 2"):
        hfpad.squad_metrics([prediction], [answers] * 2)


GOLD = [{"id": 1, "answers": {"text": ["Porto"]}}, {"id": 2, "answers": {"text": ["1908"]}}]


@pytest.mark.parametrize("references", [{"1": ["Porto"], "2": "1908"}, GOLD, datasets.Dataset.from_list(GOLD)])
@pytest.mark.parametrize(
    "predictions",
    [{"2": "1908", "1": "Lisbon"}, [{"id": 2, "prediction_text": "1908"}, {"id": 1, "answer": "Lisbon"}]],
)
def test_metrics_match_by_id(predictions, references):
    assert hfpad.squad_metrics(predictions, references) == {"exact_match": 50, "f1": 50}


@pytest.mark.parametrize(
    ("predictions", "references", "message"),
    [
        ({"1": "Porto", "3": "1908"}, GOLD, "Row 1 .* has the id '3'"),
        ([{"id": 1, "answer": "Porto"}] * 2, GOLD, "Row 1 .* has the id '1'"),
        ({"1": "Porto", "2": "1908"}, ["1", "2"], "Only one of"),
        ({"Porto", "1908"}, GOLD, "predictions must be"),
    ],
)
def test_metrics_refuse_what_cannot_be_matched(predictions, references, message):
    with pytest.raises(HfpadError, match=message):
        hfpad.squad_metrics(predictions, references)


def test_one_answer_is_not_scored_letter_by_letter():
    assert hfpad.squad_metrics("1908", "1909")["exact_match"] == 0
