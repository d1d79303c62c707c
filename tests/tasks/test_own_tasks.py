"""A task of the user's own works from end to end, and its rows never come from a stale cache."""

import importlib
import json
from dataclasses import dataclass, replace

import datasets
import pytest
import torch

import hfpad
from hfpad import HfpadError, Padding, Policy, Record, make_loader, pack, tasks
from tests.support import TEXTS, assert_close, tiny, tok
from tests.training.jobs import arguments

DATA = datasets.Dataset.from_dict({"text": TEXTS, "y": [0, 1, 1, 0]})


@dataclass(frozen=True)
class Decaying(tasks.CausalLM):
    """All that it takes to add a task with a per-token column."""

    name = "decaying"
    decay: float = 0.5

    def schema(self):
        return super().schema().with_columns(weights=tasks.Column("input", fill=-1.0, required=True))

    def rows(self, examples, encoder):
        rows = super().rows(examples, encoder)
        weights = rows.input_ids.like(self.decay ** rows.input_ids.positions())
        return replace(rows, columns={**rows.columns, "weights": weights})


@dataclass(frozen=True)
class Bare(tasks.Task):
    """It declares only what 0.1.0 asked for."""

    name, label_kind, column_fields = "bare", "classification", ("text",)
    text: str = "text"
    note: object = None

    def rows(self, examples, encoder):
        encoded = encoder.encode(encoder.tokenize(examples.texts(self.text)))
        return tasks.Rows.of(encoded, labels=encoded.input_ids.lengths % 2)


@pytest.mark.filterwarnings("ignore:Packed rows are taken apart")
@pytest.mark.parametrize("padding", [Padding(side="left"), Padding("free")])
@pytest.mark.parametrize("packed", [False, True])
def test_its_column_goes_along_with_the_tokens(padding, packed, tmp_path):
    tokenizer = tok("gpt2", Policy(padding=padding))
    prepared = tokenizer.prepare(DATA, Decaying())
    (pack(prepared, 64) if packed else prepared).save_to_disk(tmp_path / "saved")
    loaded = datasets.load_from_disk(tmp_path / "saved")
    [batch] = make_loader(loaded, tokenizer, batch_size=4)
    is_real = batch.get("attention_mask", torch.ones_like(batch["input_ids"])).bool()
    assert_close(batch["weights"], torch.where(is_real, 0.5 ** batch["position_ids"], -1.0))
    assert Record.of(loaded).task == Decaying()
    with pytest.raises(HfpadError, match="schema has the column 'weights'"):
        list(make_loader(loaded.remove_columns("weights"), tokenizer, batch_size=4))


def test_its_column_reaches_the_loss_and_it_has_a_report(tmp_path):
    seen = []

    class Weighted(hfpad.Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            seen.append(inputs.pop("weights").shape == inputs["input_ids"].shape)
            return super().compute_loss(model, inputs, **kwargs)

    model, tokenizer = tiny("gpt2", "ForCausalLM")
    Weighted(
        model, arguments(tmp_path), train_dataset=tokenizer.prepare(DATA, Decaying()), processing_class=tokenizer
    ).train()
    assert seen == [True]
    assert (
        hfpad.length_report(DATA, tokenizer, Decaying()).targets
        == hfpad.length_report(DATA, tokenizer, tasks.CausalLM()).targets
    )


@pytest.mark.parametrize("note", [None, {1, 2}], ids=["plain fields", "fields that JSON cannot hold"])
def test_a_task_with_no_schema_of_its_own(note):
    prepared = tok().prepare(DATA, Bare(note=note))
    [batch] = make_loader(prepared, tok(), batch_size=4)
    assert torch.equal(batch["labels"], batch["attention_mask"].sum(1) % 2)
    assert (Record.of(prepared).task == Bare(note=note)) == (note is None)


def test_rows_load_where_their_class_is_not_defined():
    prepared = tok("gpt2").prepare(DATA, Decaying())
    prepared.info.description = prepared.info.description.replace(__name__, "elsewhere")
    assert "weights" in next(iter(make_loader(prepared, tok("gpt2"), batch_size=4)))
    with pytest.raises(HfpadError, match="Pass the task itself"):
        tok("gpt2").prepare(DATA, Record.of(prepared).task)


@pytest.mark.parametrize(
    "task",
    [
        tasks.Completion("text", completion="text"),
        tasks.Seq2Seq("text", target="text"),
        tasks.MaskedLM(probability=0.5),
    ],
)
def test_a_record_without_a_schema_gets_its_tasks(task):
    prepared = tok("roberta").prepare(DATA, task)
    expected, stored = Record.of(prepared), json.loads(prepared.info.description.removeprefix("hfpad record: "))
    del stored["schema"]
    prepared.info.description = f"hfpad record: {json.dumps(stored)}"
    assert Record.of(prepared) == expected
    assert expected.schema == task.schema()


MODULE = """
from hfpad import tasks
WORD = "one"
def helper(): return WORD
def pieces(row): return [(row["text"] + helper(), True)]
class Own(tasks.CausalLM):
    def rows(self, examples, encoder): return tasks.Custom(pieces, reads="text").rows(examples, encoder)
"""


@pytest.mark.parametrize("route", ["custom", "subclass", "mapper"])
def test_a_change_to_a_global_or_a_helper_gives_new_rows(route, tmp_path, monkeypatch):
    (tmp_path / f"users_{route}.py").write_text(MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module(f"users_{route}")
    DATA.save_to_disk(tmp_path / "source")
    source, tokenizer = datasets.load_from_disk(tmp_path / "source"), tok("gpt2")

    def run():
        task = module.Own() if route == "subclass" else tasks.Custom(module.pieces, reads="text")
        if route == "mapper":
            return source.map(tokenizer.mapper(task), batched=True, with_indices=True)
        return tokenizer.prepare(source, task)

    runs = [run(), run()]
    module.WORD = "two"
    runs.append(run())
    module.helper = lambda: "three"
    runs.append(run())
    endings = [tokenizer.decode(each[2]["input_ids"][:-1]) for each in runs]
    assert endings == ["Yesone", "Yesone", "Yestwo", "Yesthree"]
    assert (runs[0].cache_files == runs[1].cache_files) == (route == "custom")
