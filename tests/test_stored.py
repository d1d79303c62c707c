"""What earlier releases stored still opens. Never regenerate these files: add a folder for a new format version."""

import shutil

import datasets

from hfpad import Ledger, Policy, PolicyTokenizer, Record, tasks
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
