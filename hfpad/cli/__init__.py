"""The command line. Commands import their work when they run, so that `--help` answers at once."""

from __future__ import annotations

from typing import Annotated

import typer

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """Padding, truncation and window policies for HuggingFace models."""


@app.command()
def demo(
    model: Annotated[str, typer.Option(help="An encoder's name or folder.")] = "sentence-transformers/all-MiniLM-L6-v2",
) -> None:
    """Run a real model on a small sample, and show what each policy wastes and loses."""
    from hfpad.cli.demo import run_demo

    try:
        run_demo(model)
    except (OSError, ValueError) as error:
        typer.echo(f"hfpad: {error}", err=True)
        raise typer.Exit(1) from None
