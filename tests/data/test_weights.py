"""`loss_weight`, from raw examples to rows."""

from dataclasses import dataclass

import datasets
import numpy as np
import pytest

from hfpad import HfpadError, Ledger, Policy, Record, Truncation, Windows, make_loader, pack, tasks
from hfpad.files.sources import read_dataset
from tests.support import LONG, SHORT, expects_losses, tok

pytestmark = [expects_losses, pytest.mark.filterwarnings("ignore:Packed rows are taken apart and padded")]

TEXTS = [SHORT, LONG, "Yes"]
ANSWERS = [{"text": [text[:3]], "answer_start": [0]} for text in TEXTS]
JOBS = {
    "classification": ("bert", tasks.Classification(label="label"), {"text": TEXTS, "label": [0, 1, 0]}),
    "tagging": (
        "bert",
        tasks.TokenClassification(),
        {"tokens": [["a"], ["b"] * 20, ["c"]], "ner_tags": [[0], [1] * 20, [0]]},
    ),
    "qa": ("bert", tasks.QuestionAnswering(), {"question": ["?"] * 3, "context": TEXTS, "answers": ANSWERS}),
    "choices": (
        "bert",
        tasks.MultipleChoice(label="label"),
        {"context": TEXTS, "choices": [["a", "b"]] * 3, "label": [0] * 3},
    ),
    "masked": ("bert", tasks.MaskedLM(), {"text": TEXTS}),
    "seq2seq": ("t5", tasks.Seq2Seq(), {"source": TEXTS, "target": TEXTS}),
    "causal": ("gpt2", tasks.CausalLM(), {"text": TEXTS}),
    "completion": ("gpt2", tasks.Completion(), {"prompt": TEXTS, "completion": [" No"] * 3}),
    "custom": ("gpt2", tasks.Custom(lambda row: [("So ", 0), (row["text"], 1)], reads=["text"]), {"text": TEXTS}),
}


def as_untyped_stream(data):
    return datasets.IterableDataset.from_generator(lambda rows: iter(rows), gen_kwargs={"rows": tuple(data)})


SOURCES = {"dataset": lambda data: data, "stream": datasets.Dataset.to_iterable_dataset, "untyped": as_untyped_stream}
every_source = pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)


@every_source
@pytest.mark.parametrize("job", JOBS)
def test_every_row_of_an_example_has_its_number(job, source):
    name, task, columns = JOBS[job]
    truncation = Truncation("only_second") if job == "qa" else Truncation()
    tokenizer = tok(name, Policy(10, truncation=truncation, windows=Windows(1) if task.takes_windows else None))
    prepared = tokenizer.prepare(source(datasets.Dataset.from_dict({**columns, "loss_weight": [2, 0.5, None]})), task)
    batches = list(make_loader(prepared, tokenizer, batch_size=2))
    for batch in batches:
        assert batch["loss_weight"].tolist() == [[2, 0.5, 1][example] for example in batch.extras["example_index"]]
    assert sum(len(batch["loss_weight"]) for batch in batches) > 2 + task.takes_windows


@every_source
@pytest.mark.parametrize("as_text", [False, True])
def test_a_words_weight_follows_its_label_through_windows(source, as_text):
    words = LONG.split()
    cells = [list(range(len(words))), None]
    columns = {
        "tokens": [words, ["Chai"]],
        "ner_tags": [cells[0], [1]],
        "loss_weight": [str(cells[0]), ""] if as_text else cells,
    }
    tokenizer = tok("bert", Policy(7, windows=Windows(2)))
    prepared = tokenizer.prepare(source(datasets.Dataset.from_dict(columns)), tasks.TokenClassification())
    for rows in (prepared, pack(prepared, 16)):
        [batch] = make_loader(rows, tokenizer, batch_size=99)
        has_label = batch["labels"] != -100
        assert has_label.sum() == len(words) + 1
        assert batch["loss_weight"][has_label].tolist() == batch["labels"][has_label].tolist()


@every_source
def test_each_class_of_multi_label_data_has_its_weight(source):
    data = datasets.Dataset.from_dict(
        {"text": [LONG, "No"], "label": [["a"], ["b", "c"]], "loss_weight": [[1, 2, 3], None]}
    )
    tokenizer = tok("bert", Policy(8, windows=Windows(0)))
    prepared = tokenizer.prepare(source(data), tasks.Classification(label="label", label_names=list("abc")))
    for rows in (prepared, pack(prepared, 16)):
        [batch] = make_loader(rows, tokenizer, batch_size=99)
        assert batch["loss_weight"].tolist() == [[1, 2, 3] if labels[0] else [1, 1, 1] for labels in batch["labels"]]


@pytest.mark.parametrize(
    ("job", "cells", "problem"),
    [
        ("causal", [1, -1, 1], "has the weight -1"),
        ("causal", [1, np.nan, 1], "has the weight nan"),
        ("classification", ["1", "heavy", "1"], "is 'heavy'"),
        ("seq2seq", [None, [1, 2], None], "only a tagger's words"),
        ("tagging", [[1], [1, 2], [1]], "has 2 weights for 20 words"),
    ],
)
def test_a_bad_weight_names_its_row_and_can_be_skipped(job, cells, problem):
    name, task, columns = JOBS[job]
    data = datasets.Dataset.from_dict({**columns, "loss_weight": cells})
    with pytest.raises(HfpadError, match=f"Row 1 of column 'loss_weight' .*{problem}"):
        tok(name).prepare(data, task)
    assert tok(name).prepare(data, task, on_invalid="skip")["example_index"][:] == [0, 2]


def test_pack_names_the_row_of_a_bad_weight():
    rows = datasets.Dataset.from_dict({"input_ids": [[1, 2]] * 3, "loss_weight": [[1, 1], [1, 1], [1]]})
    for given in (
        rows,
        rows.to_iterable_dataset(),
        as_untyped_stream([{**rows[0], "loss_weight": 2}, rows[1], rows[2]]),
    ):
        with pytest.raises(HfpadError, match="Row 2 of column 'loss_weight' has 1 weights for 2 tokens"):
            list(pack(given, 4))


def test_weights_from_a_csv_file_are_stored_and_not_left_out(tmp_path):
    (tmp_path / "data.csv").write_text("text,loss_weight\nChai,0.5\nTea,\nCoffee,2\n")
    for kept in ([], ["loss_weight"]):
        prepared = tok("gpt2").prepare(read_dataset(tmp_path / "data.csv"), tasks.CausalLM(), keep_columns=kept)
        assert Ledger.of(prepared).columns_left_out == ()
    prepared.save_to_disk(tmp_path / "rows")
    assert datasets.load_from_disk(tmp_path / "rows")["loss_weight"][:] == [0.5, 1, 2]


@dataclass(frozen=True)
class Decaying(tasks.CausalLM):
    rate: float = 0.5

    def rows(self, examples, encoder):
        rows = super().rows(examples, encoder)
        return rows.with_columns(loss_weight=rows.input_ids.like(self.rate ** rows.input_ids.positions()))


def test_a_tasks_own_weights_are_checked_and_multiplied_by_the_examples():
    data = datasets.Dataset.from_dict({"text": ["Yes sir", "No"], "loss_weight": [4, 1]})
    [batch] = make_loader(tok("gpt2").prepare(data, Decaying()), tok("gpt2"), batch_size=2, shuffle=False)
    assert batch["loss_weight"].tolist() == [[4, 2, 1], [1, 0.5, 0]]
    with pytest.raises(HfpadError, match=r"Row 0 .* the weight -1"):
        tok("gpt2").prepare(data, Decaying(rate=-1.0))


@every_source
@pytest.mark.parametrize("kind", ["causal_lm", "token_classification"])
def test_the_pieces_of_a_custom_task_have_weights(kind, source):
    def pieces(row):
        return [("Q: a b c", None), (" one two three", 1, row["loss_weight"]), (" four five", 1)]

    tokenizer = tok("gpt2", Policy(4, windows=Windows(1)))
    data = source(datasets.Dataset.from_dict({"loss_weight": [0.25]}))
    prepared = tokenizer.prepare(data, tasks.Custom(pieces, reads=["loss_weight"], kind=kind))
    [batch] = make_loader(prepared, tokenizer, batch_size=99)
    is_target = batch["labels"] != -100
    found = dict(
        zip(map(tokenizer.decode, batch["input_ids"][is_target]), batch["loss_weight"][is_target].tolist(), strict=True)
    )
    found.pop("<|endoftext|>", None)
    assert found == {" one": 0.25, " two": 0.25, " three": 0.25, " four": 1, " five": 1}
    assert Record.of(prepared).task.weighted
