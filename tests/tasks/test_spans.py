"""Character spans become labels, and decode to the same spans."""

import json
import unicodedata
from functools import cache
from itertools import groupby

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st
from seqeval.metrics.sequence_labeling import get_entities

import hfpad
from hfpad import HfpadError, HfpadWarning, Ledger, Policy, Record, Truncation, Windows, tasks
from tests.support import data_file, expects_losses, stock, tok

three_kinds_of_tokenizer = pytest.mark.parametrize("name", ["bert", "roberta", "xlmr"])

TEXT = "Ida ran to New York"
SPANS = [(0, 3, "PER"), (11, 19, "LOC")]


def dataset(*examples):
    keys = ("start", "end", "label")
    spans = [[dict(zip((*keys, "text"), span, strict=False)) for span in spans] for _, spans in examples]
    return datasets.Dataset.from_dict({"text": [text for text, _ in examples], "spans": spans})


def prepare(text, spans, name="bert", policy=None, **options):
    return tok(name, policy).prepare(dataset((text, spans)), tasks.Spans(**options))


def decoded(prepared):
    entities = hfpad.decode_entities(prepared, prepared["labels"])
    return [[(each["start"], each["end"], each["entity_group"]) for each in own] for own in entities]


def tags_of(prepared, row=0):
    names = Record.of(prepared).label_names
    return " ".join("." if label < 0 else names[label] for label in prepared[row]["labels"])


def test_every_token_of_the_stock_tokenizer_gets_a_tag():
    prepared = prepare("Chaiwala ran to New York", [(0, 8, "PER"), (16, 24, "LOC")])
    assert prepared[0]["input_ids"] == stock("bert")("Chaiwala ran to New York")["input_ids"]
    assert Record.of(prepared).label_names == ("O", "B-LOC", "I-LOC", "B-PER", "I-PER")
    assert tags_of(prepared) == ". B-PER I-PER I-PER O O B-LOC I-LOC ."
    assert str(Ledger.of(prepared)) == "1 row in, 1 out; nothing lost"


@cache
def uner_documents():
    lines = map(json.loads, data_file("uner_ewt_test.jsonl").read_text(encoding="utf-8").splitlines())
    documents = []
    for _, sentences in groupby(lines, lambda line: line["doc_id"]):
        text, spans = "", []
        for sentence in sentences:
            words = sentence["tokens"]
            for kind, first, last in get_entities(sentence["ner_tags"]):
                end = len(text + " ".join(words[: last + 1]))
                spans.append((end - len(" ".join(words[first : last + 1])), end, kind))
            text += " ".join(words) + "\n"
        documents.append((text, spans))
    return documents


@expects_losses
@three_kinds_of_tokenizer
@pytest.mark.parametrize("stride", [0, 16])
def test_the_uner_documents_come_back_exactly(name, stride):
    documents = uner_documents()
    prepared = tok(name, Policy(48, windows=Windows(stride))).prepare(dataset(*documents), tasks.Spans())
    assert (Ledger.of(prepared).spans_in, Ledger.of(prepared).spans_lost) == (1088, 0)
    assert max(prepared["length"]) == 48
    assert decoded(prepared) == [spans for _, spans in documents]


WORDS = ["Ida", "tokenization", "1,024", "don't", "naïve", "cafe\u0301", "한국", "中文", "ไทย", "😀", "(", ".", "[SEP]"]
phrases = st.tuples(
    st.lists(st.sampled_from(WORDS), min_size=1, max_size=3).map(" ".join),
    st.sampled_from([None, "A", "B"]),
    st.sampled_from([" ", " ", "  ", "\n", "\r\n", " \t"]),
)


@expects_losses
@given(st.sampled_from(["bert", "roberta", "xlmr"]), st.lists(phrases, min_size=1, max_size=25), st.integers(0, 20))
def test_any_spans_come_back_exactly_and_each_token_is_trained_once(name, parts, stride):
    text, spans = "", []
    for phrase, kind, space in parts:
        spans += [(len(text), len(text + phrase), kind)] if kind else []
        text += phrase + space
    prepared = prepare(text, spans, name, Policy(28, windows=Windows(stride)), label_names=["A", "B"])
    assert decoded(prepared) == [spans]
    rows = prepared[:]
    trained = [
        number
        for numbers, labels in zip(rows["token_numbers"], rows["labels"], strict=True)
        for number, label in zip(numbers, labels, strict=True)
        if label >= 0
    ]
    assert sorted(trained) == list(range(len(stock(name).tokenize(text))))


@expects_losses
@given(
    st.sampled_from(["bert", "roberta", "xlmr"]),
    st.sets(st.tuples(st.integers(0, 40), st.integers(1, 12)), max_size=6),
    st.sampled_from(
        [Policy(), Policy(8), Policy(8, truncation=Truncation(side="middle")), Policy(6, windows=Windows(1))]
    ),
)
def test_any_span_is_a_label_or_is_counted(name, places, policy):
    text = "北京大学的Chaiwala在上海。ไทยでは東京タワーが好きです，naïve한국어와😀tokenization-42"
    spans = {(start, start + size, "A") for start, size in places}
    prepared = prepare(text, sorted(spans), name, policy, label_names=["A"], units="characters")
    [found] = decoded(prepared)
    assert set(found) <= spans
    assert len(found) + Ledger.of(prepared).spans_lost == len(spans)


def test_a_span_that_every_window_cuts_gets_a_window_of_its_own():
    prepared = prepare("we ran to New York at noon", [(10, 18, "LOC")], policy=Policy(6, windows=Windows(0)))
    assert [tags_of(prepared, row) for row in range(3)] == [". O O O . .", ". . O O .", ". . B-LOC I-LOC . ."]
    assert not any(prepared[2]["scores_token"])  # It was placed by the gold span, so no prediction is read from it.


@pytest.mark.parametrize(
    ("name", "text", "spans"),
    [
        ("bert", "北京上海的大学", [(0, 2, "LOC"), (2, 4, "LOC")]),
        ("xlmr", "私は東京に住んでいます", [(2, 4, "LOC")]),
        ("xlmr", "서울에서 만나요", [(0, 2, "LOC")]),
        ("roberta", "東京に行く", [(0, 2, "LOC")]),
        ("roberta", "follow #visitLondon now", [(13, 19, "LOC")]),
    ],
)
def test_scripts_without_spaces_and_names_inside_words(name, text, spans):
    assert decoded(prepare(text, spans, name)) == [spans]


@pytest.mark.parametrize(
    ("spans", "policy", "example", "tags"),
    [
        ([(11, 19, "LOC"), (15, 19, "PER")], None, "'York' .'PER'., which overlaps", ". O O O B-LOC I-LOC ."),
        ([(0, 7, "PER"), (4, 10, "LOC")], None, "'ran to' .'LOC'., which overlaps", ". B-PER I-PER . O O ."),
        ([(0, 2, "PER")], None, "'Id' .'PER'., which begins or ends inside a token", ". . O O O O ."),
        ([(11, 19, "LOC")], Policy(6), "'New York' .'LOC'., which is cut away", ". O O O . ."),
        ([(3, 4, "PER")], None, "has no token", ". O O O O O ."),
    ],
)
def test_a_span_that_cannot_be_a_label_is_counted_and_not_trained_as_outside(spans, policy, example, tags):
    with pytest.warns(HfpadWarning, match=example):
        prepared = prepare(TEXT, spans, policy=policy)
    assert (Ledger.of(prepared).spans_lost, tags_of(prepared)) == (1, tags)


def test_texts_without_any_span_are_all_outside():
    assert (tags_of(prepare("No", [])), decoded(prepare("No", []))) == (". O .", [[]])


def test_repeats_and_selected_spaces_lose_nothing():
    assert decoded(prepare(TEXT, [(0, 4, "PER"), (0, 3, "PER"), (10, 19, "LOC")])) == [SPANS]


@pytest.mark.parametrize(
    ("names", "tags"),
    [
        (["PER", "LOC"], ". B-PER O O B-LOC I-LOC ."),
        (["O", "S-PER", "B-LOC", "I-LOC", "E-LOC"], ". S-PER O O B-LOC E-LOC ."),
        (["U-PER", "B-LOC", "L-LOC", "I-LOC", "O"], ". U-PER O O B-LOC L-LOC ."),
        (["O", "PER", "LOC"], ". PER O O LOC LOC ."),
    ],
)
def test_label_names_are_kinds_or_a_models_tags(names, tags):
    prepared = prepare(TEXT, SPANS, label_names=names)
    assert (tags_of(prepared), decoded(prepared)) == (tags, [SPANS])


@pytest.mark.parametrize(
    ("labels", "names", "kinds"),
    [
        ([1, 0], ["LOC", "PER"], ["PER", "LOC"]),
        ([1, 2], ["O", "PER", "LOC"], ["PER", "LOC"]),
        ([2, 3], ["2", "3", "4"], ["2", "3"]),
        ([7, 1], None, ["7", "1"]),
    ],
)
def test_labels_that_are_numbers(labels, names, kinds):
    spans = [(*span[:2], label) for span, label in zip(SPANS, labels, strict=True)]
    assert [span[2] for span in decoded(prepare(TEXT, spans, label_names=names))[0]] == kinds


def label_studio(*spans, **more):
    values = [{"start": start, "end": end, "text": TEXT[start:end], "labels": [kind]} for start, end, kind in spans]
    result = [{"id": "a", "from_name": "label", "to_name": "text", "type": "labels", "value": each} for each in values]
    return {"id": 1, "result": result, "was_cancelled": False, "ground_truth": False, **more}


def named(*keys):
    return [dict(zip(keys, span, strict=True)) for span in SPANS]


EXPORTS = {  # Each has the text with its spans, and then one with none.
    "doccano.jsonl": [
        {"id": 1, "text": TEXT, "label": SPANS, "Comments": []},
        {"id": 2, "text": "No", "label": [], "Comments": []},
    ],
    "doccano_old.jsonl": [{"id": 1, "data": TEXT, "label": SPANS}, {"id": 2, "data": "No", "label": []}],
    "doccano_relations.jsonl": [
        {"text": TEXT, "entities": named("start_offset", "end_offset", "label"), "relations": []},
        {"text": "No", "entities": [], "relations": []},
    ],
    "prodigy.jsonl": [
        {"text": TEXT, "spans": named("start", "end", "label"), "tokens": [{"text": "Ida"}], "answer": "accept"},
        {"text": "No", "answer": "accept", "_view_id": "ner_manual"},
    ],
    "label_studio.json": [
        {"id": 1, "data": {"text": TEXT}, "annotations": [label_studio(*SPANS)], "predictions": [], "meta": {}},
        {"id": 2, "data": {"text": "No"}, "annotations": [label_studio()], "predictions": [], "meta": {}},
    ],
    "label_studio_min.json": [
        {"text": TEXT, "marks": [each["value"] for each in label_studio(*SPANS)["result"]], "annotation_id": 1},
        {"text": "No", "annotation_id": 2},
    ],
    "label_studio_min_two_controls.json": [
        {
            "text": TEXT,
            "label": [label_studio(SPANS[0])["result"][0]["value"]],
            "places": [label_studio(SPANS[1])["result"][0]["value"]],
            "annotation_id": 1,
        },
        {"text": "No", "annotation_id": 2},
    ],
    "spacy_3.json": [(TEXT, SPANS), ("No", [])],
    "spacy_3.jsonl": [(TEXT, SPANS), ("No", [])],
    "spacy.json": [(TEXT, {"entities": SPANS}), ("No", {"entities": []})],
}


def saved(folder, name, records):
    text = json.dumps(records, indent=1) if name.endswith(".json") else "\n".join(map(json.dumps, records))
    (folder / name).write_text(text)
    return folder / name


@pytest.mark.parametrize("name", EXPORTS)
def test_exports_as_they_are_saved(name, tmp_path):
    for source in (saved(tmp_path, name, EXPORTS[name]), EXPORTS[name]):
        assert decoded(tok().prepare(hfpad.read_dataset(source), tasks.Spans())) == [SPANS, []]


@pytest.mark.parametrize("name", ["doccano.jsonl", "prodigy.jsonl", "label_studio.json"])
def test_exports_that_datasets_loaded(name, tmp_path):
    if name == "doccano.jsonl" and not hasattr(datasets, "Json"):
        pytest.skip("this release of datasets cannot load a list of numbers and text")
    data = datasets.Dataset.from_json(str(saved(tmp_path, name, EXPORTS[name])), cache_dir=tmp_path)
    assert decoded(tok().prepare(data, tasks.Spans())) == [SPANS, []]


@pytest.mark.parametrize(
    "records",
    [
        [EXPORTS["prodigy.jsonl"][0], {"text": "Bo", "answer": "reject"}],
        [EXPORTS["label_studio.json"][0], {"data": {"text": "Bo"}, "annotations": [label_studio(was_cancelled=True)]}],
        [EXPORTS["label_studio.json"][0], {"data": {"text": "Bo"}, "annotations": []}],
    ],
)
def test_a_text_that_was_not_accepted_is_not_trained_as_having_no_entity(records):
    with pytest.warns(HfpadWarning, match="rejected"):
        prepared = tok().prepare(hfpad.read_dataset(records), tasks.Spans())
    assert (prepared["example_index"], Ledger.of(prepared).rows_skipped) == ([0], 1)


def test_json_min_says_what_is_no_span_and_which_texts_are_there_twice():
    [first, _] = EXPORTS["label_studio_min_two_controls.json"]
    with pytest.warns(HfpadWarning, match="1 field left out .notes"):
        assert decoded(tok().prepare(hfpad.read_dataset([first | {"notes": ["a", "b"]}]), tasks.Spans())) == [SPANS]
    assert decoded(tok().prepare(hfpad.read_dataset([first]), tasks.Spans(spans="places"))) == [SPANS[1:]]
    with pytest.warns(HfpadWarning, match="several annotations of 1 text"):
        tok().prepare(hfpad.read_dataset([first | {"id": 7, "annotation_id": n} for n in (1, 2)]), tasks.Spans())


def test_of_several_annotators_the_ground_truth_is_trained_and_the_rest_counted():
    truth, other = label_studio(*SPANS, ground_truth=True), label_studio(SPANS[0], (4, 7, "PER"))
    truth["result"].append({"from_id": "a", "to_id": "b", "type": "relation"})
    with pytest.warns(HfpadWarning, match="'ran' .* another annotator's; 1 field left out .relation"):
        prepared = tok().prepare(
            hfpad.read_dataset([{"data": {"body": TEXT}, "annotations": [truth, other]}]), tasks.Spans()
        )
    assert decoded(prepared) == [SPANS]


@pytest.mark.parametrize("is_quoted", [True, False])
@pytest.mark.parametrize(
    ("before", "start", "cause", "option"),
    [
        ("😀 Hi ", 6, "UTF-16", {"units": "utf-16"}),
        ("Café ", 6, "UTF-8", {"units": "utf-8"}),
        ("Hi\r\nthere\r\n", 9, "line ends as one", {"line_ends": "lf"}),
        ("Hi\nthere\n", 11, "line ends as two", {"line_ends": "crlf"}),
    ],
)
def test_offsets_that_count_otherwise_are_refused_with_the_option_that_reads_them(
    before, start, cause, option, is_quoted
):
    text, span = f"{before}Mumbai sleeps", (start, start + 6, "LOC", "Mumbai")[: 3 + is_quoted]
    [(key, value)] = option.items()
    with pytest.raises(HfpadError, match=f"Row 0.*'spans'.*{cause}.*{key}='{value}'"):
        prepare(text, [span], "roberta")
    assert decoded(prepare(text, [span], "roberta", **option)) == [[(len(before), len(before) + 6, "LOC")]]


@pytest.mark.parametrize(
    ("text", "span", "message"),
    [
        (TEXT, (0, 2, "PER", "Ida"), "inclusive"),
        (TEXT, (2, 5, "PER", "Ida"), "It is at 0"),
        (TEXT, (0, 3, "PER", "Bob"), "nowhere in the text"),
        (unicodedata.normalize("NFD", "안녕 Ida ran"), (3, 6, "PER", "Ida"), "NFC"),
        (TEXT, (11, 99, "LOC"), "has 19 characters"),
        (TEXT, (3, 0, "PER"), "start <= end"),
        (TEXT, (0, None, "PER"), "is no span"),
        (TEXT, (0, 3, "ORG"), "ORG"),
    ],
)
def test_a_wrong_span_is_named_with_its_cause_or_skipped(text, span, message):
    data, task = dataset((TEXT, [(0, 3, "PER", "Ida")]), (text, [span])), tasks.Spans(label_names=["LOC", "PER"])
    with pytest.raises(HfpadError, match=f"Row 1.*{message}"):
        tok().prepare(data, task)
    with pytest.warns(HfpadWarning, match="skipped"):
        assert decoded(tok().prepare(data, task, on_invalid="skip"))[1] == []


def test_a_stream_needs_label_names_and_gives_the_same_rows():
    data, windows = dataset((TEXT, SPANS), ("No", [])), tok("bert", Policy(5, windows=Windows(1)))
    stream = windows.prepare(data.to_iterable_dataset(), tasks.Spans(label_names=["LOC", "PER"]))
    assert list(stream) == windows.prepare(data, tasks.Spans()).to_list()
    with pytest.raises(HfpadError, match="label_names"):
        list(windows.prepare(data.to_iterable_dataset(), tasks.Spans()))


def test_splits_share_their_labels_and_rows_survive_a_disk(tmp_path):
    splits = datasets.DatasetDict(train=dataset((TEXT, SPANS[:1])), test=dataset((TEXT, SPANS[1:])))
    tok().prepare(splits, tasks.Spans()).save_to_disk(tmp_path)
    train, test = datasets.load_from_disk(tmp_path).values()
    assert Record.of(train).task == Record.of(test).task == tasks.Spans(label_names=["LOC", "PER"])
    assert decoded(test) == [SPANS[1:]]
