"""The question-answering pipeline: the removed one's calls, and right answers in long documents."""

import itertools
import json
from functools import cache

import datasets
import pytest
import torch
import transformers

import hfpad
from hfpad import HfpadError, HfpadWarning, Padding, Policy
from hfpad.cli.demo import sample_texts
from hfpad.inference import runner
from tests.support import LONG, NAMES, SHORT, data_file, either_side, stock, tiny, tok

CONTEXT = "The mountain line opened in 1908. It is forty-two kilometres long."
WHEN, HOW_LONG = "When did the line open?", "How long is the line?"
SAMPLES = [{"question": WHEN, "context": CONTEXT}, {"question": HOW_LONG, "context": CONTEXT, "id": 7}]
RIGHT = ["1908", "forty-two kilometres"]
DOCUMENT = " ".join(sample_texts())


@cache
def reader(name=None):
    return hfpad.pipeline("question-answering", model=name, progress=False)


@cache
def random_reader(name="bert", side="right"):
    model, _ = tiny("bert", "ForQuestionAnswering", vocab_size=len(stock(name)))
    return hfpad.pipeline(model=model, tokenizer=tok(name, Policy(padding=Padding(side=side))), progress=False)


def texts(answers):
    return [answer["answer"] for answer in answers]


class Indexed(torch.utils.data.Dataset):
    __len__ = SAMPLES.__len__
    __getitem__ = SAMPLES.__getitem__


def test_one_question_gives_one_dict():
    qa = reader()
    answer = qa(question=WHEN, context=CONTEXT)
    assert answer == {"score": pytest.approx(1, abs=0.05), "start": 28, "end": 32, "answer": "1908"}
    assert [type(value) for value in answer.values()] == [float, int, int, str]
    for args in [(WHEN, CONTEXT), (SAMPLES[0],), (SAMPLES[:1],)]:
        assert qa(*args) == answer
    assert qa(question=[WHEN], context=[CONTEXT], padding="max_length") == answer


@pytest.mark.parametrize(
    "call",
    [
        lambda qa: qa(question=[WHEN, HOW_LONG], context=CONTEXT),
        lambda qa: qa(question=[WHEN, HOW_LONG], context=[CONTEXT] * 2, batch_size=1),
        lambda qa: qa(SAMPLES),
        lambda qa: qa(*SAMPLES),
        lambda qa: qa(datasets.Dataset.from_list(SAMPLES)),
        lambda qa: qa(Indexed()),
        lambda qa: list(qa(sample for sample in SAMPLES)),
        lambda qa: list(qa(datasets.Dataset.from_list(SAMPLES).to_iterable_dataset())),
    ],
)
def test_several_questions_give_a_list(call):
    assert texts(call(reader())) == RIGHT


def test_top_k_gives_distinct_spans_best_first():
    [first, second] = reader()(SAMPLES, top_k=3)
    assert [first[0]["answer"], second[0]["answer"]] == RIGHT
    assert len({(answer["start"], answer["end"]) for answer in first}) == 3
    assert first[0] == reader()(SAMPLES)[0]
    assert first[0]["score"] > first[1]["score"] > first[2]["score"]


def test_transformers_own_pipeline_works_once_registered_and_saves_a_plain_checkpoint(tmp_path):
    hfpad.register_pipelines()
    model, tokenizer = tiny("bert", "ForQuestionAnswering")
    qa = transformers.pipeline("question-answering", model=model, tokenizer=tokenizer.tokenizer, device="cpu", top_k=2)
    qa.save_pretrained(tmp_path)
    assert not list(tmp_path.glob("*.py"))
    assert transformers.pipeline("question-answering", model=str(tmp_path))(SAMPLES, top_k=2) == qa(SAMPLES)


def test_an_answer_deep_in_a_document_has_a_probability_that_overlap_does_not_inflate():
    answers = reader()(
        question="When does the last train leave the summit?", context=DOCUMENT, doc_stride=256, top_k=50
    )
    assert "quarter past five" in answers[0]["answer"]
    assert 0.5 < sum(answer["score"] for answer in answers) <= 1


@pytest.mark.parametrize("context", [CONTEXT, DOCUMENT], ids=["short", "long"])
def test_a_squad2_model_declines_when_asked_to(context):
    qa = reader("deepset/roberta-base-squad2")
    questions = ["Who won the chess championship?", "When was the mountain line opened?"]
    declined, answered = qa(question=questions, context=context, handle_impossible_answer=True)
    assert (declined["answer"], declined["start"], declined["end"], answered["answer"]) == ("", 0, 0, "1908")
    assert qa(question=questions[0], context=CONTEXT)["answer"]


@either_side
@pytest.mark.parametrize("name", ["bert", "modernbert", "xlmr"])
@pytest.mark.parametrize("language", ["en", "de", "zh"])
@pytest.mark.filterwarnings("ignore:.*1,163 unknown tokens:hfpad.errors.HfpadWarning")  # BERT on Chinese
def test_the_answer_is_always_its_slice_and_does_not_depend_on_the_batch(name, language, side):
    examples = hfpad.read_squad(data_file(f"xquad.{language}.json")).to_list()[::150]
    qa, options = random_reader(name, side), {"max_seq_len": 128, "doc_stride": 32, "top_k": 3}
    together = qa(examples, **options)
    alone = qa(examples[::-1], batch_size=1, **options)[::-1]
    for example, answers, others in zip(examples, together, alone, strict=True):
        for answer, other in zip(answers, others, strict=True):
            assert example["context"][answer["start"] : answer["end"]] == answer["answer"] == answer["answer"].strip()
            assert answer == {**other, "score": pytest.approx(other["score"], rel=1e-3)}


def test_a_stream_is_read_a_block_at_a_time(monkeypatch):
    monkeypatch.setattr(runner, "BLOCK_ROWS", 4)
    numbers = itertools.count()
    endless = ({"question": "Which?", "context": f"w{number}"} for number in numbers)
    assert texts(itertools.islice(random_reader()(endless), 6)) == [f"w{number}" for number in range(6)]
    assert next(numbers) == 8
    with pytest.raises(HfpadError, match="Row 5 of column 'context' is empty"):
        random_reader()(question="Which?", context=[SHORT] * 5 + [""])


def test_a_long_question_is_cut_and_reported():
    with pytest.warns(HfpadWarning, match="390 of 413 tokens dropped.*max_question_len"):
        assert random_reader()(question="why " * 400, context=LONG, max_question_len=10)["answer"] in LONG


def test_the_model_is_handed_back_as_it_was():
    qa = random_reader()
    qa.model.train()
    assert qa(SAMPLES) == qa(SAMPLES)
    assert qa.model.training
    assert torch.is_grad_enabled()


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((), {"question": "", "context": LONG}, "column 'question' is empty"),
        ((), {"question": WHEN, "context": None}, "context must be a string"),
        ((), {"question": [WHEN, None], "context": LONG}, "Row 1 of column 'question' is None"),
        ((), {"question": [WHEN] * 2, "context": [LONG] * 3}, "2 questions and 3 contexts"),
        ((), {"question": WHEN}, "Pass question= and context="),
        ((WHEN,), {}, "Pass question= and context="),
        (([{"question": WHEN}],), {}, "Row 0 .* not a dict with"),
        ((SAMPLES,), {"top_k": 0}, "top_k must be"),
        ((SAMPLES,), {"max_seq_len": 32, "doc_stride": 64}, "Lower the stride"),
        ((SAMPLES,), {"max_seq_len": 1024}, "more than the 512 positions"),
    ],
)
def test_bad_input_is_explained(args, kwargs, message):
    with pytest.raises(HfpadError, match=message):
        random_reader()(*args, **kwargs)


def test_no_questions_an_unknown_option_and_another_task():
    assert random_reader()([]) == []
    with pytest.raises(HfpadError, match="Did you mean 'top_k'"):
        random_reader()(SAMPLES, topk=2)
    with pytest.raises(HfpadError, match=r"use transformers\.pipeline"):
        hfpad.pipeline("summarization", NAMES["t5"])


def test_read_squad(tmp_path):
    qas = [
        {"id": "a", "question": "Wo?", "answers": [{"text": "Köln", "answer_start": 3}]},
        {"id": 2, "question": "Wer?", "answers": [], "is_impossible": True, "plausible_answers": []},
    ]
    content = json.dumps(
        {"data": [{"title": "T", "paragraphs": [{"context": "In Köln", "qas": qas}]}]}, ensure_ascii=False
    )
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        (tmp_path / "s.json").write_text(content, encoding=encoding)
        given = encoding if encoding == "cp1252" else None  # JSON's own encodings need no naming.
        assert hfpad.read_squad(tmp_path / "s.json", encoding=given).to_dict() == {
            "id": ["a", "2"],
            "title": ["T", "T"],
            "context": ["In Köln"] * 2,
            "question": ["Wo?", "Wer?"],
            "answers": [{"text": ["Köln"], "answer_start": [3]}, {"text": [], "answer_start": []}],
        }
    for damaged, message in [
        (content[:-5].encode(), "as JSON"),
        (b"[]", "needs 'data'"),
        (content.replace('"question": "Wer?"', '"q": 1').encode(), r"paragraphs\[0\].qas\[1\] needs 'question'"),
    ]:
        (tmp_path / "s.json").write_bytes(damaged)
        with pytest.raises(HfpadError, match=message):
            hfpad.read_squad(tmp_path / "s.json")


def test_each_key_of_a_question_is_read_or_refused_or_named(recwarn):
    qa = random_reader()
    expected = qa(SAMPLES[0])
    assert qa({**SAMPLES[0], "id": 1, "title": "Line", "answers": [], "documents": None}) == expected
    assert qa({"question": WHEN, "context": None, "documents": [CONTEXT]}) == {**expected, "document": 0}
    assert not [each for each in recwarn if each.category is HfpadWarning]
    with pytest.warns(HfpadWarning, match=r"left out: \['history', 'source'\]"):
        assert qa([{**SAMPLES[0], "source": "web"}, {**SAMPLES[0], "history": []}])[0]["answer"] == expected["answer"]
    with pytest.raises(HfpadError, match="Row 1 of column 'top_k' is an option of the call"):
        qa([SAMPLES[0], {**SAMPLES[0], "top_k": 2}])
    with pytest.raises(HfpadError, match="Row 0 has both 'context' and 'documents'"):
        qa({**SAMPLES[0], "documents": [CONTEXT]})
