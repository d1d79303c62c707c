"""What earlier releases stored still opens. Never regenerate these files: add a folder for a new release."""

import json
import shutil

import datasets
import pytest
import transformers

import hfpad
from hfpad import Ledger, LengthBatchSampler, Packing, Padding, Policy, PolicyTokenizer, Record, tasks
from hfpad.cli.config import Config
from tests.stored import make
from tests.support import ROOT, assert_close, skip_if_old, stock
from tests.test_policies import FULL

V1 = ROOT / "tests" / "stored" / "v1"
every_release = pytest.mark.parametrize("folder", [V1.with_name("0.1.0"), V1.with_name("0.2.0")], ids=lambda f: f.name)


def test_policy():
    assert Policy.from_file(V1 / "policy.yaml") == FULL


def test_saved_tokenizer(tmp_path):
    stock("distilbert").save_pretrained(tmp_path)
    shutil.copy(V1 / "hfpad.yaml", tmp_path)
    loaded = PolicyTokenizer.from_pretrained(tmp_path)
    assert (loaded.policy, loaded.model_input_names) == (Policy(8), ["input_ids", "attention_mask"])


def test_prepared_dataset():
    prepared = datasets.load_from_disk(V1 / "prepared")
    assert Record.of(prepared).task == tasks.Classification(label="label", label_names=["a", "b"])
    assert Ledger.of(prepared) == Ledger(2, 2, 1, 0, 17, 7)
    assert prepared["labels"][:] == [1, 0]


def test_packed_dataset():
    packed = datasets.load_from_disk(V1 / "packed")
    assert Packing.of(packed) == Packing(16, sequences=2, rows=1, tokens=14)
    assert sorted(packed["seq_lengths"][0]) == [6, 8]


def test_config():
    config = Config.from_file(V1 / "config.yaml")
    assert (config.policy, config.task, config.packing.too_long) == (Policy(8), tasks.CausalLM("body"), "split")


@pytest.mark.parametrize("strategy", ["longest", "free"])
def test_sampler_state(strategy):
    stored = json.loads((V1 / "samplers.json").read_bytes())[strategy]
    sampler = LengthBatchSampler(range(1, 21), max_tokens=40, policy=Policy(padding=Padding(strategy)), seed=3)
    sampler.load_state_dict(stored["state"])
    assert list(sampler) == stored["rest of the epoch"]


def results_in(folder):
    return json.loads((folder / "results.json").read_bytes())


@every_release
@pytest.mark.parametrize("name", make.SOURCES)
def test_a_releases_dataset_has_its_rows_and_record_and_loads(folder, name):
    rows, results = datasets.load_from_disk(folder / name), results_in(folder)
    assert rows.to_dict() == results["rows"][name]
    assert Ledger.of(rows) == Ledger(**results["ledgers"][name])
    task = Record.of(rows).task
    assert (type(task), task.columns) == (type(make.SOURCES[name][0]), make.SOURCES[name][0].columns)
    batches = list(hfpad.make_loader(rows, make.tokenizer(), batch_size=1, shuffle=False))
    assert sorted(batch["input_ids"][0].tolist() for batch in batches) == sorted(rows["input_ids"])


@every_release
def test_a_releases_packed_dataset_gives_every_sequence(folder):
    packed, tok = datasets.load_from_disk(folder / "packed"), make.tokenizer()
    with pytest.warns(hfpad.HfpadWarning, match="taken apart"):
        batch = hfpad.Collator(tok)(packed.to_list())
    sequences = [ids[ids != tok.tokenizer.pad_token_id].tolist() for ids in batch["input_ids"]]
    assert sorted(sequences) == sorted(results_in(folder)["rows"]["causal_lm"]["input_ids"])
    assert Packing.of(packed).sequences == len(sequences)


@every_release
@pytest.mark.parametrize(("name", "head"), [("classification", "Sequence"), ("tagging", "Token")])
def test_a_releases_checkpoint_resumes_to_the_weights_of_its_own_run(folder, name, head, tmp_path):
    skip_if_old(True, "under NumPy 1, the Trainer cannot read a random state that NumPy 2 saved")
    checkpoint = str(folder / f"{name}-checkpoint")
    model = getattr(transformers, f"AutoModelFor{head}Classification").from_pretrained(checkpoint)
    tok, rows = PolicyTokenizer.from_pretrained(checkpoint), datasets.load_from_disk(folder / name)
    assert tok.policy == Policy(10)
    make.trainer(model, tok, rows, str(tmp_path)).train(resume_from_checkpoint=checkpoint)
    assert_close(model.classifier.bias.detach(), results_in(folder)["biases"][name], 1e-5)


def test_a_tagger_of_the_last_release_tags_as_it_did():
    folder = V1.with_name("0.2.0")
    assert make.entities(folder / "tagging-checkpoint") == results_in(folder)["entities"]
