"""The demo and every recipe run, the recipes on tiny models."""

import json
import runpy
import sys

import datasets
import pytest
import transformers
from typer.testing import CliRunner

from hfpad import PolicyTokenizer
from hfpad.cli import app
from tests.support import ROOT, TEXTS, tiny


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run a recipe on a tiny model, and return its lines of JSON."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "recipes")

    def run(recipe, model, *arguments):
        for part in tiny(*model):
            part.save_pretrained("model")
        monkeypatch.setattr(sys, "argv", [recipe, *arguments, "--model", "model"])
        runpy.run_path(str(ROOT / "recipes" / recipe), run_name="__main__")
        return [json.loads(line) for line in capsys.readouterr().out.splitlines() if line.startswith('{"')]

    return run


def test_demo():
    result = CliRunner().invoke(app, ["demo"])
    rows = {line[:23].strip(): line[23:].split() for line in result.stdout.splitlines() if " ms " in line}
    assert result.exit_code == 0
    assert int(rows["cut at 48"][3]) > int(rows["windows of 48"][3]) == 0
    assert all(float(row[-1]) < 1e-4 for row in rows.values())


@pytest.mark.parametrize("source", ["file", "dataset"])
def test_classify(run, source, tmp_path):
    data = datasets.Dataset.from_dict({"text": [*TEXTS, "NA"] * 4, "label": ["007", "7"] * 10})
    if source == "file":
        data.to_csv(name := "data.csv")
    else:
        (tmp_path / (name := "reviews")).mkdir()
        data.to_parquet(f"{name}/train.parquet")
    [result] = run("classify.py", ["bert"], name, "--max-steps", "2", "--batch-size", "4")
    assert 0 <= result["accuracy"] <= 1
    assert 0 < result["padding"] < 1
    assert transformers.AutoConfig.from_pretrained("runs/classify").label2id == {"007": 0, "7": 1}
    assert PolicyTokenizer.from_pretrained("runs/classify").max_length == 128


def test_generate_gives_the_same_in_any_batch_size(run, tmp_path):
    (tmp_path / "prompts.txt").write_text("\n".join(TEXTS))
    one, three = (
        run("generate.py", ["gpt2", "ForCausalLM"], "prompts.txt", "--max-new-tokens", "4", "--batch-size", size)
        for size in "13"
    )
    assert one == three
    assert [line["prompt"] for line in one] == TEXTS
