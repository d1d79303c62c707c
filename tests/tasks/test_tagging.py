"""TokenClassification, and decode_tags."""

import json
from itertools import groupby

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hfpad
from hfpad import HfpadError, Ledger, Padding, Policy, Record, Windows, decode_tags, tasks
from tests.support import data_file, either_side, expects_losses, stock, tiny, tok
from tests.training.jobs import arguments

encoders = pytest.mark.parametrize("name", ["bert", "roberta", "xlmr", "modernbert"])


def prepare(tokenizer, words, tags, on_invalid="error", **options):
    dataset = datasets.Dataset.from_dict({"tokens": words, "ner_tags": tags})
    return tokenizer.prepare(dataset, tasks.TokenClassification(**options), on_invalid=on_invalid)


def scored(prepared):
    return [label for labels in prepared["labels"] for label in labels if label != -100]


@expects_losses
@encoders
def test_real_documents_go_to_tokens_and_back(name):
    sentences = map(json.loads, data_file("uner_ewt_test.jsonl").read_text("utf-8").splitlines())
    documents = [list(group) for _, group in groupby(sentences, lambda sentence: sentence["doc_id"])]
    words, tags = ([[x for s in document for x in s[key]] for document in documents] for key in ("tokens", "ner_tags"))
    windows = prepare(tok(name, Policy(64, windows=Windows(16))), words, tags)
    assert decode_tags(windows, windows["labels"]) == tags
    assert len(scored(windows)) == sum(map(len, words))
    whole = prepare(tok(name), words[:60], tags[:60])
    assert whole["input_ids"][:] == stock(name)([" ".join(each) for each in words[:60]], truncation=True)["input_ids"]


@expects_losses
@encoders
@given(
    st.lists(
        st.sampled_from(["a", "tokenization", "", " ", "\u200b", "New York", "😀", "中文", ",", "x" * 30 + "q1z9" * 9]),
        min_size=1,
        max_size=25,
    ),
    st.integers(0, 5),
    st.integers(5, 12),
)
def test_each_word_is_scored_in_exactly_one_window_and_windows_break_between_words(name, words, stride, step):
    tags = list(range(len(words)))
    prepared = prepare(tok(name, Policy(stride + step, windows=Windows(stride))), [["a"], words], [[99], tags])
    assert scored(prepared) == [99, *tags]
    assert decode_tags(prepared, prepared["labels"]) == [[99], tags]
    assert max(prepared["length"]) <= stride + step
    pieces = {}
    for row in prepared.select(range(1, len(prepared))):
        assert all(label in (-100, word) for label, word in zip(row["labels"], row["word_ids"], strict=True))
        for word in set(row["word_ids"]) - {-1}:
            assert pieces.setdefault(word, row["word_ids"].count(word)) == row["word_ids"].count(word)
    ledger = Ledger.of(prepared)
    assert ledger.tokens_in - ledger.tokens_dropped == sum(pieces.values()) + prepared[0]["word_ids"].count(0)


def test_all_pieces_turns_b_into_i():
    prepared = prepare(tok(), [["tokenization", "tokenization"]], [["B-X", "O"]], all_pieces=True)
    names = Record.of(prepared).label_names
    assert [names[label] for label in scored(prepared)] == ["B-X", "I-X", "O", "O"]
    assert decode_tags(prepared, prepared["labels"]) == [["B-X", "O"]]
    with pytest.raises(HfpadError, match="all_pieces needs label_names"):
        prepare(tok(), [["a"]], [[0]], all_pieces=True)


@expects_losses
def test_words_that_were_cut_and_rows_that_were_skipped_keep_their_places():
    prepared = prepare(tok(policy=Policy(4)), [list("abc"), ["a"]], [[0, 1, 0], []], "skip")
    assert decode_tags(prepared, prepared["labels"]) == [[0, 1, None], []]


@either_side
def test_predictions_map_back_to_words(side, tmp_path):
    model, tokenizer = tiny("bert", "ForTokenClassification", Policy(padding=Padding(side=side)), num_labels=9)
    words = [["Thiruvananthapuram", "is", "far"], ["Yes"], ["So", "is", "tokenization", "for", "now"]]
    prepared = tokenizer.prepare(datasets.Dataset.from_dict({"tokens": words}), tasks.TokenClassification(tags=None))
    trainer = hfpad.Trainer(model, arguments(tmp_path), processing_class=tokenizer, max_tokens=18)
    expected = []
    for sentence in words:
        alone = stock("bert")(sentence, is_split_into_words=True, return_tensors="pt")
        best = model(**alone).logits[0].argmax(1).tolist()
        expected.append([best[alone.word_ids().index(word)] for word in range(len(sentence))])
    assert decode_tags(prepared, trainer.predict(prepared).predictions) == expected


@pytest.mark.parametrize(
    ("words", "tags", "message"),
    [
        (["a", "b"], ["O"], "'ner_tags' has 1 tag for 2 words"),
        (["a", None], ["O", "O"], "'tokens' is"),
        ([], [], "'tokens' is"),
        (["a"], [None], "'ner_tags' is None"),
        (["a"], None, "'ner_tags' is None"),
    ],
)
def test_a_bad_row_is_named(words, tags, message):
    with pytest.raises(HfpadError, match=f"Row 1 of column {message}"):
        prepare(tok(), [["a"], words], [["O"], tags])
