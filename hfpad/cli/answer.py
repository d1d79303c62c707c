"""`hfpad answer`: questions about a text file."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path

import typer

from hfpad.cli.console import importing
from hfpad.errors import HfpadError, visible
from hfpad.files.plain_text import read_text


def run_answer(
    file: Path,
    questions: Sequence[str],
    model: str,
    *,
    top_k: int,
    may_decline: bool,
    encoding: str | None,
    as_json: bool,
) -> None:
    text = read_text(file, encoding=encoding)
    if not text.strip():
        raise HfpadError(f"{file} is empty.")
    if not all(map(str.strip, questions)):
        raise HfpadError("A question is empty.")
    with importing():  # This takes seconds, so all else is checked first.
        from hfpad.inference.qa_pipeline import pipeline

        answer = pipeline(model=model)
    samples = ({"question": question, "context": text} for question in questions)
    results = answer(samples, top_k=top_k, handle_impossible_answer=may_decline)
    for question, result in zip(questions, results, strict=True):
        found = result if isinstance(result, list) else [result]
        answers = [
            {**each, "line": text.count("\n", 0, each["start"]) + 1 if each["answer"] else None} for each in found
        ]
        if as_json:
            typer.echo(json.dumps({"question": question, "answers": answers}))
            continue
        typer.echo(visible(question))
        for each in answers:
            place = f"line {each['line']}, " if each["answer"] else ""
            typer.echo(f"  {visible(each['answer']) or 'No answer'}  ({place}score {each['score']:.2f})")
