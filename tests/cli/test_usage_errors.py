"""A mistake in a command is reported before the seconds that importing torch takes."""

import json
import os
import subprocess
import sys

from tests.support import ROOT

FILES = {"data.csv": "text,label\nGood,pos\n", "blank.txt": " ", "text.txt": "Noon.", "job.yaml": "tokeniser: x"}
JOB_MISTAKES = {
    "": "Missing argument",
    "data.csv --colour": "No such option",
    "data.csv": "--tokenizer NAME",
    "missing.csv --tokenizer x": "There is no file",
    "data.csv --config missing.yaml": "missing.yaml",
    "data.csv --config job.yaml": "Did you mean 'tokenizer'",
    "data.csv --tokenizer x --task causal-lm": "Did you mean 'causal_lm'",
    "data.csv --tokenizer x --task causal_lm --label label": "takes no --label",
    "data.csv --tokenizer x --text txt": "Did you mean 'text'",
    "data.csv --tokenizer x --max-length 0": "max_length",
    "data.csv --tokenizer x --format cvs": "Did you mean 'csv'",
    "data.csv --tokenizer x --encoding utf-9": "utf-9",
    "data.csv --tokenizer x --limit text=5": "There is no limit",
}
MISTAKES = {
    **{
        f"{command} {rest}": said for command in ("inspect", "prepare --out new") for rest, said in JOB_MISTAKES.items()
    },
    "inspect data.csv --tokenizer x --batch-size 0": "--batch-size",
    "inspect data.csv --tokenizer x --fail-if-dropped 5": "a fraction",
    "inspect data.csv --tokenizer x --save-config job.yaml": "--overwrite",
    "inspect data.csv --tokenizer x --html data.csv": "is no page",
    "prepare data.csv --tokenizer x": "--out",
    "prepare data.csv --tokenizer x --out .": "is not replaced",
    "answer text.txt": "Missing argument",
    "answer missing.txt When?": "missing.txt",
    "answer blank.txt When?": "is empty",
    "answer text.txt ''": "A question is empty",
}
SCRIPT = """
import json, shlex, sys
from typer.testing import CliRunner
from hfpad.cli import app

for command in sys.argv[1:]:
    result = CliRunner().invoke(app, shlex.split(command), catch_exceptions=False)
    print(json.dumps([result.exit_code, result.stderr, "torch" in sys.modules]))
"""


def test_they_come_before_torch_is_imported(tmp_path):
    for name, content in FILES.items():
        (tmp_path / name).write_text(content)
    options = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(ROOT), "TERM": "dumb"}}
    lines = subprocess.check_output([sys.executable, "-c", SCRIPT, *MISTAKES], **options).splitlines()
    for (command, expected), (code, said, has_torch) in zip(MISTAKES.items(), map(json.loads, lines), strict=True):
        assert code in (1, 2), command
        assert expected in said, command
        assert not has_torch, command
