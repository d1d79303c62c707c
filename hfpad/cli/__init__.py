"""The command line. Commands import their work when they run, so that `--help` answers at once."""

from __future__ import annotations

from typing import Annotated

import typer

_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_READER = "distilbert/distilbert-base-cased-distilled-squad"

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """Padding, truncation and window policies for HuggingFace models."""


@app.command()
def demo(
    model: Annotated[str, typer.Option(help="An encoder's name or folder.")] = _ENCODER,
    qa_model: Annotated[str, typer.Option(help="A question-answering model's name or folder.")] = _READER,
) -> None:
    """Run real models on a small sample: what each policy wastes and loses, and an answer from a long text."""
    from hfpad.cli.demo import run_demo

    try:
        run_demo(model, qa_model)
    except (OSError, ValueError) as error:
        typer.echo(f"hfpad: {error}", err=True)
        raise typer.Exit(1) from None
