"""What earlier releases stored still opens. Never regenerate these files: add a folder for a new format version."""

import json
import shutil

import datasets
import pytest

from hfpad import Ledger, LengthBatchSampler, Packing, Padding, Policy, PolicyTokenizer, Record, tasks
from hfpad.cli.config import Config
from tests.support import ROOT, stock
from tests.test_policies import FULL

V1 = ROOT / "tests" / "stored" / "v1"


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
