"""The options that several commands share."""

from __future__ import annotations

from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand


def _option(help: str, panel: str, *flags: str, **settings: Any) -> Any:
    return typer.Option(*flags, help=help, rich_help_panel=panel, show_default=False, **settings)


Source = Annotated[str, typer.Argument(metavar="FILE", help="A file, a folder, a glob or a hub dataset.")]

Config = Annotated[Path | None, _option("A policy, or a config with tokenizer and task.", "Job", metavar="YAML")]
Tokenizer = Annotated[str | None, _option("A model's name or folder.", "Job", metavar="NAME")]
MaxLength = Annotated[int | None, _option("In place of the policy's, or the model's.", "Job")]
Task = Annotated[str | None, _option("Such as causal_lm. By default, what the columns suggest.", "Job", metavar="NAME")]
Text = Annotated[str | None, _option("The column of texts, conversations or words.", "Job", metavar="COLUMN")]
Pair = Annotated[str | None, _option("The column of second texts.", "Job", metavar="COLUMN")]
Label = Annotated[str | None, _option("The column of labels.", "Job", metavar="COLUMN")]

Format = Annotated[str | None, _option("Such as csv, jsonl or conll. By default, from the extension.", "Reading")]
Split = Annotated[str | None, _option("Of a folder or a hub dataset.", "Reading")]
Encoding = Annotated[str | None, _option("Such as utf-8 or cp1252.", "Reading")]
Delimiter = Annotated[str | None, _option("One character, or 'tab'.", "Reading")]
HeaderLine = Annotated[int | None, _option("From 1; or 0 if there is no header.", "Reading")]
Sheet = Annotated[str | None, _option("Of a workbook.", "Reading")]
MaxRecordChars = Annotated[int | None, _option("The longest line or record to accept.", "Limits")]
MaxDepth = Annotated[int | None, _option("The deepest JSON record to accept.", "Limits")]
Limits = Annotated[
    list[str] | None, _option("Set one of hfpad.limits, such as text_chars.", "Limits", "--limit", metavar="NAME=N")
]

READING = ("format", "split", "encoding", "delimiter", "header_line", "sheet", "max_record_chars", "max_depth")
"""The options that go to `read_dataset`."""


class RayCommand(TyperCommand):
    """Lets `--ray` go without its address. Typer has no option whose value is optional."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        def is_address(word: str) -> bool:
            return word in ("auto", "local") or word.startswith("ray://") or word.rpartition(":")[2].isdigit()

        args = [
            "--ray=local" if arg == "--ray" and not is_address(then) else arg for arg, then in pairwise([*args, ""])
        ]
        return super().parse_args(ctx, args)
