"""`hfpad answer`: questions about text files."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

import typer

from hfpad.cli.console import importing
from hfpad.errors import HfpadError, visible, warn
from hfpad.files.folders import text_files
from hfpad.files.plain_text import read_text

_FILE_NAME = re.compile(r"[!-~]+\.[a-z]{2,8}|[!-~]+/")


def run_answer(
    first: Path,
    others: Sequence[str],
    model: str,
    *,
    top_k: int,
    may_decline: bool,
    encoding: str | None,
    as_json: bool,
) -> None:
    """`others` are more paths, for as long as they exist, and then the questions."""
    more = list(takewhile(os.path.exists, others))
    paths, questions = [first.expanduser(), *map(Path, more)], others[len(more) :]
    if not questions:
        raise HfpadError("There is no question. Put it after the files, in quotes.")
    if _FILE_NAME.fullmatch(questions[0]):
        raise HfpadError(f"There is no file {questions[0]}. If that is a question, end it with a question mark.")
    files = list(_files(paths))
    texts = [read_text(file, encoding=encoding) for file in files]
    if not any(map(str.strip, texts)):
        raise HfpadError(f"{first} is empty." if len(files) == 1 else "All these files are empty.")
    if not all(map(str.strip, questions)):
        raise HfpadError("A question is empty.")
    with importing():  # This takes seconds, so all else is checked first.
        from hfpad.inference.qa_pipeline import pipeline

        answer = pipeline(model=model)
    samples = ({"question": question, "documents": texts} for question in questions)
    results = answer(samples, top_k=top_k, handle_impossible_answer=may_decline)
    for question, result in zip(questions, results, strict=True):
        found = result if isinstance(result, list) else [result]
        answers = [_located(each, texts, files if more or paths[0].is_dir() else None) for each in found]
        if as_json:
            typer.echo(json.dumps({"question": question, "answers": answers}))
            continue
        typer.echo(visible(question))
        for each in answers:
            place = f"line {each['line']}, " if each["answer"] else ""
            file = f"{visible(each['file'])}, " if each.get("file") else ""
            typer.echo(f"  {visible(each['answer']) or 'No answer'}  ({file}{place}score {each['score']:.2f})")


def _files(paths: Sequence[Path]) -> Iterator[Path]:
    """Each file once, however often it is named."""
    seen = set()
    for path in paths:
        files, notes = text_files(path) if path.is_dir() else ([path], [])
        for note in notes:
            warn(note)
        for file in files:
            if (real := os.path.realpath(file)) not in seen:
                seen.add(real)
                yield file


def _located(answer: dict[str, Any], texts: Sequence[str], files: Sequence[Path] | None) -> dict[str, Any]:
    """An answer with its line, and with its file if `files` are given."""
    number = answer.pop("document")
    line = None if number is None else texts[number].count("\n", 0, answer["start"]) + 1
    file = {} if files is None else {"file": None if number is None else str(files[number])}
    return {**answer, "line": line, **file}
