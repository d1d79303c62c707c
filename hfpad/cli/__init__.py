"""The command line. Commands import their work when they run, so that `--help` answers at once.

Arguments, configs, files and columns are all checked before torch is imported.
"""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from hfpad import __version__
from hfpad.cli import options
from hfpad.cli.console import importing, reporting
from hfpad.errors import HfpadError

_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_READER = "distilbert/distilbert-base-cased-distilled-squad"

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"hfpad {__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[bool, typer.Option("--version", help="Show the version.", callback=_print_version)] = False,
) -> None:
    """Padding, truncation and window policies for HuggingFace models."""


@app.command("inspect")
def inspect_file(
    context: typer.Context,
    source: options.Source,
    tokenizer: options.Tokenizer = None,
    config: options.Config = None,
    max_length: options.MaxLength = None,
    task: options.Task = None,
    text: options.Text = None,
    pair: options.Pair = None,
    label: options.Label = None,
    batch_size: Annotated[int, typer.Option(min=1, help="Rows a batch.")] = 32,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="By default, as many as those rows hold.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead.")] = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write a page with plots.")] = None,
    save_config: Annotated[Path | None, typer.Option(metavar="YAML", help="Write the recommended config.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace that config if it exists.")] = False,
    fail_if_dropped: Annotated[
        float | None, typer.Option(metavar="FRACTION", help="Exit with 3 if the policy loses a larger share.")
    ] = None,
    format: options.Format = None,
    split: options.Split = None,
    encoding: options.Encoding = None,
    delimiter: options.Delimiter = None,
    header_line: options.HeaderLine = None,
    sheet: options.Sheet = None,
    max_record_chars: options.MaxRecordChars = None,
    max_depth: options.MaxDepth = None,
    limits: options.Limits = None,
) -> None:
    """Show a file's lengths, what each limit would lose, and what each way of batching would waste."""
    with reporting(limits):
        if fail_if_dropped is not None and not 0 <= fail_if_dropped <= 1:
            raise HfpadError(f"--fail-if-dropped is a fraction from 0 to 1, such as 0.01, not {fail_if_dropped:g}.")
        if save_config is not None and save_config.exists() and not overwrite:
            raise HfpadError(f"{save_config} exists. To replace it, pass --overwrite.")
        if html is not None and html.exists() and html.suffix.lower() not in (".html", ".htm"):
            raise HfpadError(f"{html} exists, and is no page, so it is not replaced. Name a file that ends in .html.")
        with importing():
            from hfpad.cli.job import Job

        job = Job.of(context.params)
        from hfpad.cli.inspect import check, run_inspect

        report = run_inspect(job, batch_size, max_tokens, as_json=as_json, html=html, save_config=save_config)
        if fail_if_dropped is not None:
            check(report, fail_if_dropped)


@app.command("prepare", cls=options.RayCommand)
def prepare_file(
    context: typer.Context,
    source: options.Source,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to make.", show_default=False)],
    config: options.Config = None,
    tokenizer: options.Tokenizer = None,
    max_length: options.MaxLength = None,
    task: options.Task = None,
    text: options.Text = None,
    pair: options.Pair = None,
    label: options.Label = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier result.")] = False,
    skip_invalid: Annotated[bool, typer.Option("--skip-invalid", help="Leave out bad rows, and count them.")] = False,
    num_proc: Annotated[int | None, typer.Option(min=1, help="How many processes to use.")] = None,
    ray: Annotated[
        str | None,
        typer.Option(metavar="[ADDRESS]", help="Work on Ray, by default a new local one, and write Parquet."),
    ] = None,
    format: options.Format = None,
    split: options.Split = None,
    encoding: options.Encoding = None,
    delimiter: options.Delimiter = None,
    header_line: options.HeaderLine = None,
    sheet: options.Sheet = None,
    max_record_chars: options.MaxRecordChars = None,
    max_depth: options.MaxDepth = None,
    limits: options.Limits = None,
) -> None:
    """Tokenize, label and pack a file into a folder that plain `datasets` opens."""
    with reporting(limits):
        with importing():
            from hfpad.cli.job import Job
            from hfpad.cli.prepare_command import check_out, check_ray, run_prepare

        check_out(out, overwrite)
        if ray is not None:
            check_ray()
        run_prepare(Job.of(context.params), out, overwrite=overwrite, num_proc=num_proc, ray_address=ray)


@app.command("answer")
def answer_questions(
    file: Annotated[Path, typer.Argument(metavar="PATH...", help="Text files of any length, or folders of them.")],
    questions: Annotated[list[str], typer.Argument(metavar="QUESTION...", help="Each in quotes.")],
    model: Annotated[str, typer.Option(help="A question-answering model's name or folder.")] = _READER,
    top_k: Annotated[int, typer.Option(min=1, help="How many answers to give.")] = 1,
    may_decline: Annotated[bool, typer.Option("--may-decline", help="Let a SQuAD 2 model give no answer.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each question.")] = False,
    encoding: options.Encoding = None,
    limits: options.Limits = None,
) -> None:
    """Answer questions about text files."""
    with reporting(limits):
        from hfpad.cli.answer import run_answer

        run_answer(file, questions, model, top_k=top_k, may_decline=may_decline, encoding=encoding, as_json=as_json)


@app.command()
def demo(
    model: Annotated[str, typer.Option(help="An encoder's name or folder.")] = _ENCODER,
    qa_model: Annotated[str, typer.Option(help="A question-answering model's name or folder.")] = _READER,
) -> None:
    """Run real models on a small sample: what policies waste and lose, an answer from a long text, and a check."""
    with reporting():
        with importing():
            from hfpad.cli.demo import run_demo

        run_demo(model, qa_model)
