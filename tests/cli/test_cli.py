"""The command line, as a user meets it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import datasets
import pytest
from typer.testing import CliRunner

import hfpad
from hfpad import Ledger, Packing, Policy, Record, tasks
from hfpad.cli import app
from tests.support import LONG, NAMES, ROOT, SHORT, data_file, stock, tok
from tests.tasks.test_spans import EXPORTS, SPANS, decoded, saved

BERT = ["--tokenizer", NAMES["distilbert"]]
CONFIG = f"""
tokenizer: {NAMES["gpt2"]}
policy: {{max_length: 8}}
task: {{name: causal_lm, text: Review}}
packing: {{max_length: 16}}
"""


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(hfpad.limits, "text_chars", hfpad.limits.text_chars)
    Path("data.csv").write_text(f"Id;Review;Stars\n1;{SHORT};10\n2;{LONG};2\n")
    Path("job.yaml").write_text(CONFIG)


def run(*arguments, code=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


@pytest.mark.parametrize("arguments", [["--version"], ["--help"], ["prepare", "--help"]])
def test_help_and_version_import_nothing_heavy(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "hfpad", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, check=True)
    assert ("Usage" if "--help" in arguments else hfpad.__version__) in result.stdout
    assert not {"torch", "transformers", "datasets"} & {line.split()[-1] for line in result.stderr.splitlines()}


def test_inspect_says_which_column_and_keeps_json_clean():
    result = run("inspect", "data.csv", *BERT, "--json", "--html", "pages/report.html")
    assert [json.loads(result.stdout)[key] for key in ("rows", "tokens")] == [2, 21]
    assert "using 'review'" in result.stderr
    assert "2 rows and 21 tokens" in Path("pages/report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("file", "flags", "task", "rows"),
    [
        ("banking77_test.csv", [], "classification", 3080),
        ("peps.jsonl", [], "classification", 194),
        ("gsm8k_train_3000.jsonl", ["--text", "Question", "--pair", "answer"], "classification", 3000),
        ("sgd_chat.jsonl", [], "chat", 600),
        ("uner_ewt_dev.jsonl", [], "token_classification", 2001),
        ("xquad.de.json", [], "question_answering", 1190),
    ],
)
def test_real_files(file, flags, task, rows):
    report = json.loads(run("inspect", data_file(file), "--tokenizer", NAMES["smollm"], "--json", *flags).stdout)
    assert (report["task"]["name"], report["rows"], report["loss"]["ledger"]["rows_skipped"]) == (task, rows, 0)


def test_fail_if_dropped():
    run("inspect", "data.csv", *BERT, "--fail-if-dropped", 0)
    run("inspect", "data.csv", *BERT, "--max-length", 8, "--fail-if-dropped", 0.42)
    result = run("inspect", "data.csv", *BERT, "--max-length", 8, "--fail-if-dropped", 0.41, code=3)
    assert "7 of 17 tokens dropped" in result.stdout
    assert "more than --fail-if-dropped 0.41" in result.stderr


def test_what_a_configs_packing_cuts_counts_as_dropped():
    Path("job.yaml").write_text("packing: {max_length: 8, too_long: cut}")
    flags = ["--config", "job.yaml", "--save-config", "best.yaml", "--fail-if-dropped", 0]
    assert "1 cut, 7 tokens dropped" in run("inspect", "data.csv", *BERT, *flags, code=3).stdout
    run("inspect", "data.csv", "--config", "best.yaml", "--fail-if-dropped", 0)


def test_label_ids_are_announced_and_can_be_kept_for_other_files():
    Path("train.csv").write_text(f"text,topic\n{SHORT},x\n{LONG},y\n")
    Path("test.jsonl").write_text('{"text": "Yes", "topic": "y"}\n{"text": null, "topic": "x"}')
    assert "leaving out ['topic']" in run("inspect", "train.csv", *BERT).stderr
    assert "('x', 'y')" in run("prepare", "train.csv", *BERT, "--label", "Topic", "--out", "train").stderr
    run("inspect", "train.csv", *BERT, "--label", "topic", "--save-config", "best.yaml")
    command = ["prepare", "test.jsonl", "--config", "best.yaml", "--out", "test"]
    assert "--skip-invalid" in run(*command, code=1).stderr
    run(*command, "--skip-invalid")
    assert datasets.load_from_disk("test")["labels"][:] == [1]


def test_files_that_would_be_misread():
    Path("data.csv").write_text("where is my card,card\nI lost my pin,pin\nhello there friend,other")
    assert "looks like data" in run("inspect", "data.csv", *BERT).stderr
    Path("data.csv").write_text("tokens\n\"['a', 'b']\"")
    assert "lists written as text" in run("inspect", "data.csv", *BERT, code=1).stderr


def test_the_shipped_config():
    run("prepare", "data.csv", "--config", ROOT / "configs/pretraining.yaml", "--out", "out")
    assert Packing.of(datasets.load_from_disk("out")).sequences == 2


def test_the_recommended_config_is_a_policy_and_runs():
    run("inspect", "data.csv", *BERT, "--config", ROOT / "configs/classification.yaml", "--save-config", "best.yaml")
    assert (Policy.from_file("best.yaml").max_length, Policy.from_file("best.yaml").special_text) == (16, "escape")
    said = run("prepare", "data.csv", "--config", "best.yaml", "--out", "out").stdout
    assert "no token lost; columns left out: id, stars" in said
    assert datasets.load_from_disk("out")["input_ids"][:] == stock("distilbert")([SHORT, LONG])["input_ids"]


def test_prepare_writes_a_dataset_with_its_record():
    result = run("prepare", "data.csv", "--config", "job.yaml", "--out", "deep/out")
    saved = datasets.load_from_disk("deep/out")
    record = Record.of(saved)
    assert (record.policy.max_length, record.task) == (8, tasks.CausalLM("review"))
    assert result.stdout.splitlines() == [str(Ledger.of(saved)), str(Packing.of(saved))]
    assert "warning: 2 rows in, 2 out; 1 row cut" in result.stderr
    assert sorted(saved["seq_lengths"][0]) == [5, 8]
    assert [path.name for path in Path("deep").iterdir()] == ["out"]
    with pytest.raises(hfpad.HfpadError, match="prepared with"):
        hfpad.make_loader(saved, tok("smollm"), batch_size=1)


@pytest.mark.parametrize(
    ("cells", "labels"), [(["10", "2"], [10, 2]), (["0.5", "2"], [0.5, 2.0]), (["007", "7"], [0, 1])]
)
def test_labels_in_a_table(cells, labels):
    Path("data.csv").write_text("text,label\n" + "".join(f"{SHORT},{cell}\n" for cell in cells))
    Path("job.yaml").write_text("max_length: 8\ntask: {name: classification, label: label}")
    run("prepare", "data.csv", *BERT, "--config", "job.yaml", "--out", "out")
    assert datasets.load_from_disk("out")["labels"][:] == labels


def test_prepare_replaces_only_its_own_and_only_when_asked():
    command = ["prepare", "data.csv", "--config", "job.yaml", "--out"]
    Path("out").mkdir()
    run(*command, "out")
    assert "--overwrite" in run(*command, "out", "--max-length", 4, code=1).stderr
    run(*command, "out", "--max-length", 5, "--overwrite")
    assert Record.of(datasets.load_from_disk("out")).policy.max_length == 5
    for other in (".", "data.csv"):
        assert "not replaced" in run(*command, other, "--overwrite", code=1).stderr


@pytest.mark.parametrize(
    "others", [["d.csv", "notes.txt"], [".hidden"], ["runs/log"], ["train-00000-of-00001.parquet"]]
)
def test_overwrite_never_deletes_a_users_files(others):
    run("prepare", "data.csv", "--config", "job.yaml", "--out", "out")
    for name in others:
        Path("out", name).parent.mkdir(exist_ok=True)
        Path("out", name).write_text(Path("data.csv").read_text())
    before = sorted(Path("out").rglob("*"))
    source = "out/d.csv" if "d.csv" in others else "data.csv"
    message = run("prepare", source, "--config", "job.yaml", "--out", "out", "--overwrite", code=1).stderr
    assert all(repr(name.split("/")[0]) in message for name in others)
    assert sorted(Path("out").rglob("*")) == before


def test_a_full_disk_leaves_what_was_there(monkeypatch):
    def fsync(descriptor):
        raise OSError(28, "No space left on device")

    run("prepare", "data.csv", "--config", "job.yaml", "--out", "kept/out")
    monkeypatch.setattr(os, "fsync", fsync)
    result = run("prepare", "data.csv", *BERT, "--out", "kept/out", "--overwrite", code=1)
    assert "No space left" in result.stderr
    assert Record.of(datasets.load_from_disk("kept/out")).task.name == "causal_lm"
    assert [path.name for path in Path("kept").iterdir()] == ["out"]


def test_a_kill_leaves_no_folder_and_the_next_run_tidies_up():
    script = (
        "import os, pathlib, hfpad.storage\n"
        "with hfpad.storage.drafted(pathlib.Path('kept/out').resolve()) as draft:\n"
        "    (draft / 'half').touch(); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script], env={**os.environ, "PYTHONPATH": str(ROOT)}).returncode == -9
    assert [path.suffix for path in Path("kept").iterdir()] == [".incomplete"]
    run("prepare", "data.csv", "--config", "job.yaml", "--out", "kept/out")
    assert [path.name for path in Path("kept").iterdir()] == ["out"]


@pytest.mark.parametrize(
    ("arguments", "config", "message"),
    [
        (["missing.csv", *BERT], None, "There is no file"),
        (["data.csv"], None, "--tokenizer NAME"),
        (["data.csv", "--tokenizer", "."], None, "Cannot load the tokenizer '.'"),
        (["data.csv", *BERT, "--text", "\x1b[2Jreviw"], None, "Choose from 'id', 'review', 'stars'"),
        (["data.csv", *BERT, "--fail-if-dropped", 5], None, "a fraction from 0 to 1"),
        (["data.csv", *BERT, "--save-config", "job.yaml"], None, "--overwrite"),
        (["data.csv", *BERT, "--html", "data.csv"], None, "is no page"),
        (["data.csv", *BERT, "--limit", "text_chars=5"], None, "text_chars"),
        (["data.csv", *BERT, "--limit", "text=5"], None, "There is no limit 'text'"),
        (["data.csv"], "tokeniser: x", "Did you mean 'tokenizer'"),
        (["data.csv"], "task: causal-lm", "Did you mean 'causal_lm'"),
        (["data.csv"], "packing: {seed: 1}", "packing needs a max_length"),
        (["data.csv"], "windows:\nstride: 3", "line 1 sets 'windows' to nothing"),
        (["data.csv"], "a: 1\n b: 2", "line 2"),
        (["data.csv"], "a: &a [1]\nb: [*a, *a]", "line 2 refers to an anchor"),
        (["data.csv"], "a: " + "[" * 5000, "config_depth"),
        pytest.param(["data.csv"], "#" * 1_000_001, "config_bytes", id="huge"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_an_error_is_one_line(arguments, config, message):
    if config is not None:
        Path("job.yaml").write_text(config)
    result = run("inspect", *arguments, *([] if config is None else ["--config", "job.yaml"]), code=1)
    last = result.stderr.splitlines()[-1]
    assert last.startswith("hfpad: error: ")
    assert message in last
    assert result.stdout == ""
    assert "\x1b" not in result.stderr


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_in_each_of_yamls_encodings(encoding):
    Path("job.yaml").write_text('# café\r\nformat_version: "1"\r\nmax_length: 9\r\n', encoding=encoding)
    assert Policy.from_file("job.yaml") == Policy(9)


def test_answer_from_several_files_or_a_folder():
    Path("notes/deep").mkdir(parents=True)
    for name, text in {"README.md": "Bananas", "blank.txt": "", "deep/a.rst": "Hi.\nThe train leaves at noon."}.items():
        Path("notes", name).write_text(text)
    Path("notes/logo.png").write_bytes(b"\x89PNG")
    question = "When does the train leave?"
    result = run("answer", "notes", question)
    assert result.stdout.splitlines()[1].startswith("  noon  (notes/deep/a.rst, line 2, score ")
    assert "1 file of another type went unread: 'logo.png'" in result.stderr
    assert "1 blank document of 3" in result.stderr
    [answer] = json.loads(run("answer", "notes/README.md", "notes/deep", question, "--json").stdout)["answers"]
    assert (answer["answer"], answer["file"], answer["line"]) == ("noon", "notes/deep/a.rst", 2)
    assert "There is no file typo.txt" in run("answer", "notes", "typo.txt", question, code=1).stderr


def test_answer():
    Path("guide.txt").write_text("The café is shut.\r\nThe last train leaves at noon.\r\n", encoding="utf-16")
    lines = run("answer", "guide.txt", "When does the last train leave?", "[b]What is shut?").stdout.splitlines()
    assert lines[1].startswith("  noon  (line 2, score ")
    assert lines[2] == "[b]What is shut?"
    [answer] = json.loads(run("answer", "guide.txt", "When does the last train leave?", "--json").stdout)["answers"]
    assert (answer["answer"], answer["start"], answer["line"]) == ("noon", 43, 2)


@pytest.mark.parametrize("name", EXPORTS)
def test_an_annotation_tools_export_is_known_by_its_columns(name):
    saved(Path(), name, EXPORTS[name])
    assert "spans lost" in run("inspect", name, *BERT, "--save-config", "spans.yaml").stdout
    run("prepare", name, "--config", "spans.yaml", "--out", "prepared")
    assert decoded(datasets.load_from_disk("prepared")) == [SPANS, []]
