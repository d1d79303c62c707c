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
from tests.media.tiny import TALL, WIDE, conversation, proc, tiny_model
from tests.support import ROOT, TEXTS, tiny


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run a recipe on a tiny model, and return its lines of JSON."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "recipes")

    def run(recipe, model, *arguments):
        for part in model if isinstance(model, tuple) else tiny(*model):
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
    assert 'From: "The last train down leaves the summit at a quarter past five' in result.stdout
    assert "FAULT predictions_out_of_order" in result.stdout
    assert "%|" not in result.output
    assert all(float(row[-1]) < 1e-4 for row in rows.values())


@pytest.mark.parametrize(("source", "way"), [("file", "--stock"), ("dataset", "--max-tokens=40")])
def test_classify(run, source, way, tmp_path):
    data = datasets.Dataset.from_dict({"text": ["NA", *("so " * n for n in range(1, 20))], "label": ["007", "7"] * 10})
    if source == "file":
        data.to_csv(name := "data.csv")
    else:
        (tmp_path / (name := "reviews")).mkdir()
        data.to_parquet(f"{name}/train.parquet")
    [result] = run("classify.py", ["bert"], name, way, "--max-steps", "2", "--batch-size", "4")
    assert 0 <= result["accuracy"] <= 1
    assert 0 < result["padding"] < 1
    assert transformers.AutoConfig.from_pretrained("runs/classification").label2id == {"007": 0, "7": 1}
    assert PolicyTokenizer.from_pretrained("runs/classification").max_length == 128


def test_generate_gives_the_same_in_any_batch_size(run, tmp_path):
    (tmp_path / "prompts.txt").write_text("\n".join(TEXTS))
    one, three = (
        run("generate.py", ["gpt2", "ForCausalLM"], "prompts.txt", "--max-new-tokens", "4", "--batch-size", size)
        for size in "13"
    )
    assert one == three
    assert [line["prompt"] for line in one] == TEXTS


@pytest.mark.parametrize(
    ("recipe", "model", "figure"),
    [
        ("chat.py", ["llama", "ForCausalLM"], "test_loss"),
        ("tag.py", ["bert"], "word_accuracy"),
        ("seq2seq.py", ["t5", "ForSeq2SeqLM"], "test_loss"),
    ],
)
def test_fine_tuning(run, recipe, model, figure):
    rows = [
        {
            "messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": text}],
            "tokens": text.split(),
            "ner_tags": ["B-X" if word.istitle() else "O" for word in text.split()],
            "source": "Hi",
            "target": text,
        }
        for text in TEXTS * 3
    ]
    datasets.Dataset.from_list(rows).to_json("data.jsonl")
    [result] = run(recipe, model, "data.jsonl", "--max-steps", "3", "--out", "out")
    assert 0 <= result[figure] < 100
    assert PolicyTokenizer.from_pretrained("out").policy.max_length


def test_spans_from_a_doccano_export_to_the_entities_of_a_long_text(run, tmp_path):
    texts = ["so " * before + "Ida ran" + " so" * (7 - before) for before in range(8)] * 3
    lines = [json.dumps({"text": text, "label": [[text.index("Ida"), text.index(" ran"), "PER"]]}) for text in texts]
    (tmp_path / "export.jsonl").write_text("\n".join(lines))
    (tmp_path / "new.txt").write_text("so so Ida ran so so " * 5)
    (tmp_path / "short.yaml").write_text("{max_length: 10, windows: {stride: 4}}")
    options = ["--tag", "new.txt", "--config", "short.yaml", "--max-steps", "25", "--learning-rate", "0.01"]
    scores, *entities = run("spans.py", ["bert"], "export.jsonl", *options)
    assert scores["f1"] == 1
    assert [(each["word"], each["start"]) for each in entities] == [("Ida", start) for start in range(6, 100, 20)]


def test_images_from_files_beside_the_data_to_answers_of_the_saved_model(run, tmp_path):
    (folder := tmp_path / "data").mkdir()
    for name, image in (("a", WIDE), ("b", TALL)):
        image.save(folder / f"{name}.png")
    rows = [{"messages": conversation([WIDE], "what?", name), "images": [f"{name}.png"]} for name in "ab" * 10]
    (folder / "chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "short.yaml").write_text("{max_length: 99, padding: {strategy: free}}")
    options = ["--config", "short.yaml", "--image-size", "16", "--max-steps", "30", "--learning-rate", "0.02"]
    _, *answers = run("images.py", (tiny_model("idefics3"), proc("idefics3")), "data/chats.jsonl", *options)
    assert [each["answer"] for each in answers] == [each["expected"][0]["text"] for each in answers]
    assert len(answers) == 2


def test_answer(run, tmp_path):
    qas = [{"question": "What?", "answers": [{"text": "Chai", "answer_start": 0}]}]
    (tmp_path / "squad.json").write_text(json.dumps({"data": [{"paragraphs": [{"context": TEXTS[0], "qas": qas}]}]}))
    options = ["--train", "squad.json", "--max-steps", "30", "--learning-rate", "0.01"]
    assert run("answer.py", ["bert"], "squad.json", *options) == [{"exact_match": 100, "f1": 100}]


def test_perplexity(run, tmp_path):
    (tmp_path / "text.txt").write_text(f"{TEXTS[1]}\n\n")
    [result] = run("perplexity.py", ["gpt2", "ForCausalLM"], "text.txt")
    model, tokenizer = tiny("gpt2", "ForCausalLM")
    ids = tokenizer(TEXTS[1] + "<|endoftext|>")["input_ids"]
    assert result["perplexity"] == pytest.approx(model(ids, labels=ids).loss.exp().item(), rel=1e-3)


def test_time_series_learns_to_tell_rising_from_falling(tmp_path, monkeypatch, capsys):
    rows = [
        {"frames": [[(-1) ** row * step / 10, 1.0] for step in range(3 + row % 17)], "label": row % 2}
        for row in range(100)
    ]
    datasets.Dataset.from_list(rows).to_json(path := tmp_path / "series.jsonl")
    monkeypatch.syspath_prepend(ROOT / "recipes")
    monkeypatch.setattr(sys, "argv", ["time_series.py", str(path), "--batch-size", "8"])
    runpy.run_path(str(ROOT / "recipes" / "time_series.py"), run_name="__main__")
    assert json.loads(capsys.readouterr().out) == {"accuracy": 1.0}


def test_search(tmp_path, monkeypatch, capsys):
    (tmp_path / "a.txt").write_text("\n".join(TEXTS))
    (tmp_path / "b.md").write_text(f"{TEXTS[1]}.\n" * 20 + "\nThe last train leaves at noon.\n")
    monkeypatch.setattr(sys, "argv", ["search.py", str(tmp_path), "When does the last train leave?"])
    runpy.run_path(str(ROOT / "recipes" / "search.py"), run_name="__main__")
    result = json.loads(capsys.readouterr().out)
    assert (result["answer"], result["file"], result["line"]) == ("noon", str(tmp_path / "b.md"), 22)
