"""One question over several documents: the pipeline's `documents=`, and `rerank`."""

from functools import cache

import numpy as np
import pytest
import torch
import transformers

import hfpad
from hfpad import HfpadError, HfpadWarning, Policy, Truncation, Windows
from tests.inference.test_pipeline import CONTEXT, HOW_LONG, WHEN, random_reader, reader
from tests.support import LONG, SHORT, TEXTS, assert_close, stock, tiny

SMALL_WINDOWS = {"max_seq_len": 16, "doc_stride": 3}


def test_a_document_without_the_answer_gets_no_score():
    assert reader()(question=WHEN, context="Bananas")["score"] > 0.5
    answer = reader()(question=WHEN, documents=["Bananas", CONTEXT, SHORT])
    assert answer == {"score": pytest.approx(1, abs=0.05), "start": 28, "end": 32, "answer": "1908", "document": 1}


def test_scores_are_one_softmax_over_the_spans_of_all_documents():
    qa, documents, logits, no_answers = random_reader(), ["a b c", "d e"], {}, []
    for number, document in enumerate(documents):
        output = qa.model(**stock("bert")("x", document, return_tensors="pt"))
        pairs = (output.start_logits.T + output.end_logits).detach()
        no_answers.append(pairs[0, 0])
        for first, last in zip(*np.triu_indices(len(document.split())), strict=True):
            logits[number, document[2 * first : 2 * last + 1]] = pairs[3 + first, 3 + last]
    logits[None, ""] = min(no_answers)
    expected = dict(zip(logits, torch.stack(list(logits.values())).softmax(0).tolist(), strict=True))
    answers = qa(question="x", documents=documents, top_k=99, handle_impossible_answer=True)
    assert [(each["document"], each["answer"]) for each in answers] == sorted(expected, key=expected.get, reverse=True)
    assert_close([each["score"] for each in answers], sorted(expected.values(), reverse=True))


def test_answers_depend_on_neither_the_order_nor_the_batch():
    qa, options = random_reader(), {"question": "Who?", "top_k": 6, **SMALL_WINDOWS}
    forwards, backwards = qa(documents=TEXTS, **options), qa(documents=TEXTS[::-1], batch_size=1, **options)
    for one, other in zip(forwards, backwards, strict=True):
        assert one == {**other, "document": 3 - other["document"], "score": pytest.approx(other["score"], rel=1e-3)}
        assert TEXTS[one["document"]][one["start"] : one["end"]] == one["answer"]
    assert qa(documents=[LONG], **options) == [{**each, "document": 0} for each in qa(context=LONG, **options)]


def test_each_question_takes_its_own_documents():
    qa, sets = random_reader(), [TEXTS[:2], np.array(TEXTS[1:])]
    samples = [{"question": text, "documents": own} for text, own in zip([WHEN, HOW_LONG], sets, strict=True)]
    alone = [{**each, "score": pytest.approx(each["score"], rel=1e-3)} for each in map(qa, samples)]
    assert qa(question=[WHEN, HOW_LONG], documents=sets) == qa(samples) == alone
    assert list(qa(iter(samples))) == alone
    assert qa(question=[WHEN, WHEN], documents=sets[0]) == [alone[0]] * 2


def test_blank_documents_are_skipped_and_counted():
    qa = random_reader()
    with pytest.warns(HfpadWarning, match="3 blank documents of 4 skipped") as caught:
        found, blank, none = qa(question=[WHEN] * 3, documents=[["", " \n", LONG], [""], []])
    assert len(caught) == 1
    assert found == {**qa(question=WHEN, context=LONG), "document": 2}
    assert blank == none == {"score": 0, "start": 0, "end": 0, "answer": "", "document": None}


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"question": WHEN, "documents": [LONG], "context": LONG}, "takes the place of context="),
        ({"documents": [LONG]}, "goes with question="),
        ({"question": [WHEN] * 3, "documents": [[LONG]] * 2}, "3 questions and 2 lists"),
        ({"question": [WHEN] * 2, "documents": [[LONG], [LONG, SHORT, None]]}, "Row 1 .* number 2, that is None"),
        ({"question": [WHEN, " "], "documents": TEXTS}, "Row 1 of column 'question' is empty.$"),
        ({"question": ["Who?", LONG], "documents": TEXTS, **SMALL_WINDOWS}, "Row 1 has a first text .* text.$"),
    ],
)
def test_bad_documents_are_explained(kwargs, message):
    with pytest.raises(HfpadError, match=message):
        random_reader()(**kwargs)


@cache
def cross_encoder():
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    return model, hfpad.PolicyTokenizer.from_pretrained(name)


def test_rerank_gives_the_logits_of_sentence_transformers():
    peer = pytest.importorskip("sentence_transformers").CrossEncoder(cross_encoder()[0].name_or_path, device="cpu")
    documents = [*TEXTS, f" {CONTEXT}\n", ""]
    logits = peer.predict([(WHEN, text) for text in documents], activation_fn=torch.nn.Identity())
    results = hfpad.rerank(*cross_encoder(), WHEN, documents)
    assert [result["index"] for result in results] == np.argsort(-logits).tolist()
    for result in results:
        logit = torch.tensor(logits[result["index"]])
        assert_close([result["logit"], result["score"]], [logit, logit.sigmoid()])
        assert (result["start"], result["end"]) == (0, len(documents[result["index"]]))


def test_rerank_finds_an_answer_that_a_cut_would_lose():
    (model, tokenizer), article = cross_encoder(), f"{LONG}. " * 8 + CONTEXT
    [best] = hfpad.rerank(model, tokenizer.with_policy(Policy(48)), WHEN, [SHORT, article], top_k=1)
    assert (best["index"], best["end"]) == (1, len(article))
    assert best["start"] > 0
    assert best["score"] > 0.5


@pytest.mark.parametrize("labels", [1, 2])
def test_rerank_takes_each_documents_best_window(labels):
    model, tokenizer = tiny("bert", "ForSequenceClassification", Policy(9, windows=Windows(1)), num_labels=labels)

    def relevance(window):
        logits = model(**stock("bert")("x y", window, return_tensors="pt")).logits[0].tolist()
        return logits[0] if labels == 1 else logits[1] - logits[0]

    windows = {"a b c d e f g h i": ["a b c d", "d e f g", "g h i"], "j k": ["j k"], "l m n o p": ["l m n o", "o p"]}
    expected = sorted((max(own, key=relevance) for own in windows.values()), key=relevance, reverse=True)
    for documents, batch_size in [(list(windows), None), (list(windows)[::-1], 1)]:
        results = hfpad.rerank(model, tokenizer, "x y", documents, batch_size=batch_size)
        assert [documents[each["index"]][each["start"] : each["end"]] for each in results] == expected
        assert_close([each["logit"] for each in results], list(map(relevance, expected)))
    assert hfpad.rerank(model, tokenizer, "x y", []) == []


def test_a_long_query_stays_whole():
    model, tokenizer = tiny("bert", "ForSequenceClassification", num_labels=1, max_position_embeddings=20)
    rows, query = [], stock("bert")(LONG)["input_ids"]
    hfpad.rerank(model, tokenizer, LONG, [SHORT])
    model.register_forward_pre_hook(lambda _, a, kwargs: rows.extend(kwargs["input_ids"].tolist()), with_kwargs=True)
    hfpad.rerank(model, tokenizer, LONG, [LONG])
    assert [row[: len(query)] for row in rows] == [query] * 4


@pytest.mark.parametrize(
    ("labels", "arguments", "message"),
    [
        (1, ([WHEN], TEXTS), "query must be one string"),
        (1, (WHEN, [LONG, None]), "Row 1 of column 'documents' is None"),
        (1, ("why " * 600, TEXTS), "The query has 600 tokens.*Shorten the query"),
        (3, (WHEN, TEXTS), "has 3 labels"),
    ],
)
def test_misuse_of_rerank_is_explained(labels, arguments, message):
    with pytest.raises(HfpadError, match=message):
        hfpad.rerank(*tiny("bert", "ForSequenceClassification", num_labels=labels), *arguments)


@pytest.mark.parametrize(
    "call",
    [
        lambda model, tokenizer: tokenizer(SHORT, LONG * 2),
        lambda model, tokenizer: hfpad.classify(model, tokenizer, [SHORT], text_pair=[LONG * 2]),
        lambda model, tokenizer: tokenizer.mapper(hfpad.tasks.Classification("a", text_pair="b", label=None))(
            {"a": [SHORT], "b": [LONG * 2]}, [0]
        ),
    ],
)
def test_the_advice_for_a_cut_pair_works(call, recwarn):
    model, tokenizer = tiny("bert", "ForSequenceClassification", max_position_embeddings=20)
    call(model, tokenizer)
    advice = str(recwarn.pop(HfpadWarning).message)
    assert "truncation=Truncation('only_second'), windows=Windows(5)" in advice
    assert "raise max_length" not in advice
    recwarn.clear()
    call(model, tokenizer.with_policy(Policy(truncation=Truncation("only_second"), windows=Windows(5))))
    assert not recwarn.list
