"""Prepared rows that were joined, split or renamed afterwards give the right result, or are refused."""

from functools import partial
from itertools import islice

import datasets
import numpy as np
import pytest
from datasets import Dataset, concatenate_datasets

import hfpad
from hfpad import HfpadError, Ledger, Packing, Policy, Record, Windows, make_loader, pack, tasks
from tests.support import LONG, TEXTS, expects_losses, tiny, tok
from tests.training.jobs import arguments

DATA = Dataset.from_dict({"text": TEXTS})


def without_record(rows):
    return Dataset.from_dict(rows.to_dict())


@pytest.mark.parametrize("form", [lambda rows: rows, without_record], ids=["with records", "without"])
@pytest.mark.parametrize("other", ["a b", "c d e"])
def test_decoders_refuse_joined_rows(form, other):
    sources = [
        Dataset.from_dict({"tokens": [text.split()], "context": [text], "question": ["Who?"]})
        for text in ("a b", other)
    ]
    tagged, asked = (
        form(concatenate_datasets([tok().prepare(source, task) for source in sources]))
        for task in (tasks.TokenClassification(tags=None), tasks.QuestionAnswering())
    )
    with pytest.raises(HfpadError, match="join several prepared datasets"):
        hfpad.decode_tags(tagged, np.zeros((2, 9, 2)))
    with pytest.raises(HfpadError, match="join several prepared datasets"):
        hfpad.decode_answers(asked, concatenate_datasets(sources), *np.zeros((2, 2, 9)))


def test_decode_answers_takes_all_of_barts_outputs(tmp_path):
    model, tokenizer = tiny("bart", "ForQuestionAnswering", Policy.for_qa(16, 2))
    examples = Dataset.from_dict({"question": ["Who?"] * 2, "context": [LONG, "Me"]})
    prepared = tokenizer.prepare(examples, tasks.QuestionAnswering())
    predictions = hfpad.Trainer(model, arguments(tmp_path), processing_class=tokenizer).predict(prepared).predictions
    assert len(predictions) > 2
    assert hfpad.decode_answers(prepared, examples, *predictions) == hfpad.decode_answers(
        prepared, examples, *predictions[:2]
    )


def test_counts_are_right_or_refused():
    prepared = tok("gpt2").prepare(DATA, tasks.CausalLM())
    packed = pack(prepared, 16)
    for count, rows in [(Ledger.of, prepared), (Ledger.of, packed), (Packing.of, packed)]:
        with pytest.raises(HfpadError, match=r"joins several|no such counts"):
            count(concatenate_datasets([rows, rows]))
        splits = rows.train_test_split(0.5, seed=0)
        assert count(splits) == count(concatenate_datasets(list(splits.values()))) == count(rows)
        assert count(rows.select([0] * 9)) == count(rows)
    assert Record.of(concatenate_datasets([prepared, prepared])).ledger is None
    assert (
        Packing.of(pack(datasets.DatasetDict(a=without_record(prepared), b=without_record(prepared)), 16)).sequences
        == 8
    )


@pytest.mark.parametrize(
    ("policy", "task"),
    [(Policy(), tasks.Completion("text", completion="text")), (Policy(4, windows=Windows(2)), tasks.CausalLM())],
    ids=["a prompt", "the overlap of windows"],
)
def test_context_is_never_trained_for_want_of_labels(policy, task):
    renamed = tok("gpt2", policy).prepare(DATA, task).rename_column("labels", "target")
    for use in (lambda: list(make_loader(renamed, tok("gpt2"), batch_size=2)), lambda: pack(renamed, 64)):
        with pytest.raises(HfpadError, match="schema has the column 'labels'"):
            use()


@pytest.mark.filterwarnings("ignore:Packed rows are taken apart")
def test_a_label_vector_that_is_as_long_as_its_row_stays_whole():
    rows = Dataset.from_dict({"text": ["a", "b"], "y": [["x"], ["y", "z"]]})
    prepared = tok().prepare(rows, tasks.Classification(label="y"))
    assert prepared["length"][:] == [3, 3]
    packed = pack(prepared, 8, shuffle=False)
    assert packed["labels"][0] == prepared["labels"][:]
    assert next(iter(make_loader(packed, tok(), batch_size=1)))["labels"].tolist() == prepared["labels"][:]


@pytest.mark.parametrize(
    "use",
    [
        lambda data: tok().prepare(data, tasks.Classification()),
        lambda data: hfpad.length_report(data, tok(), tasks.Classification()),
        lambda data: list(tok().prepare(data.to_iterable_dataset(), tasks.Classification())),
    ],
)
def test_blocks_are_bounded_by_size_as_well_as_by_rows(use, monkeypatch):
    sizes, rows = [], tasks.Classification.rows
    monkeypatch.setattr("hfpad.data.mapper.BLOCK_BYTES", 1000)
    monkeypatch.setattr("hfpad.data.prepare.STREAM_BLOCK_CHARS", 1000)
    monkeypatch.setattr(
        tasks.Classification, "rows", lambda *args: sizes.append(len("".join(args[1]["text"]))) or rows(*args)
    )
    use(Dataset.from_dict({"text": ["a"] * 50 + [LONG * 3] * 50}).shuffle(seed=0))
    assert 500 < max(sizes) <= 1000 + len(LONG * 3)


@expects_losses
def test_a_stream_in_small_blocks_gives_the_datasets_rows(monkeypatch):
    monkeypatch.setattr("hfpad.data.prepare.STREAM_BLOCK_CHARS", 300)
    data = Dataset.from_dict({"text": ["a", LONG, None] * 100, "id": range(300)})
    windowed, options = tok(policy=Policy(8, windows=Windows(2))), {"on_invalid": "skip", "keep_columns": ["id"]}
    expected = windowed.prepare(data, tasks.Classification(), **options).to_list()
    stream = windowed.prepare(data.to_iterable_dataset(), tasks.Classification(), **options)
    first = list(islice(stream, 101))
    state = stream.state_dict()
    assert list(stream) == expected
    stream.load_state_dict(state)
    assert first + list(stream) == expected


def test_the_rows_of_a_large_dataset_in_memory_go_to_a_file(monkeypatch):
    data = Dataset.from_dict({"text": [LONG] * 3})
    small = tok().prepare(data, tasks.Classification())
    monkeypatch.setattr("hfpad.data.prepare.IN_MEMORY_BYTES", len(LONG))
    large = tok().prepare(data, tasks.Classification())
    assert (len(small.cache_files), len(large.cache_files)) == (0, 1)
    assert large.to_list() == small.to_list()


@pytest.mark.parametrize(
    "join", [concatenate_datasets, partial(datasets.interleave_datasets, stopping_strategy="all_exhausted")]
)
@pytest.mark.parametrize("keeps_record", [False, True])
def test_joined_streams_are_not_decoded_as_one(join, keeps_record):
    """Each numbers its examples from 0."""
    qa = [{"question": "Who?", "context": "Ida ran"}, {"question": "Where?", "context": " in Porto"}]
    words = [{"tokens": ["Ida", "ran"]}, {"tokens": ["in", "Porto"]}]

    def joined(examples, task, policy):
        streams = [datasets.Dataset.from_list([example]).to_iterable_dataset() for example in examples]
        stream = join([tok("bert", policy).prepare(stream, task) for stream in streams])
        return datasets.Dataset.from_list(list(islice(stream, 2)), info=stream.info if keeps_record else None)

    logits = np.zeros((2, 8), np.float32)
    with pytest.raises(HfpadError, match="join the sources first"):
        hfpad.decode_answers(joined(qa, tasks.QuestionAnswering(), Policy.for_qa()), qa, logits, logits)
    with pytest.raises(HfpadError, match="join the sources first"):
        hfpad.decode_tags(joined(words, tasks.TokenClassification(tags=None), Policy()), logits.astype(int))
