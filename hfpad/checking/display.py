"""How marked rows and findings appear in a terminal and in a notebook. Nothing is read as markup in either."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any, Literal

import jinja2
from rich.console import Group
from rich.text import Text

MARKS = "⟦⟧⟨⟩⟪⟫‖"
"""They carry the meaning without colour. In users' text they are spelt out."""

BOUNDARY = " ‖ "

# Neighbouring tokens alternate between two shades. Each sets both colours, so it reads on a dark or a light terminal.
_STYLES = {
    "context": ("grey89 on grey19", "grey89 on grey27"),
    "trained": ("grey100 on dark_green", "grey100 on green4"),
    "answer": ("grey100 on deep_sky_blue4", "grey100 on dodger_blue3"),
    "bracket": ("bold",),
    "tag": ("bold magenta",),
    "padding": ("orange3",),
    "boundary": ("bold red",),
    "omitted": ("dim",),
}


@dataclass(frozen=True)
class Piece:
    """A token's text, or a mark. It is safe to print."""

    text: str
    kind: Literal["context", "trained", "answer", "bracket", "tag", "padding", "boundary", "omitted"]


@dataclass(frozen=True)
class MarkedRow:
    caption: str
    pieces: Sequence[Piece]


@dataclass(frozen=True, repr=False)
class MarkedRows:
    """What `show` returns. It shows itself when printed and in a notebook; `rich.print` adds colour."""

    rows: Sequence[MarkedRow]

    def __repr__(self) -> str:
        return "\n".join(f"{row.caption}\n{plain(row.pieces)}" for row in self.rows)

    def __rich__(self) -> Group:
        return Group(*(part for row in self.rows for part in (Text(row.caption, "dim"), _coloured(row.pieces))))

    def _repr_html_(self) -> str:
        return self.to_html()

    def to_html(self) -> str:
        """A fragment with no script, whose styles reach nothing outside it."""
        return html("rows.html", rows=self.rows)


def plain(pieces: Sequence[Piece]) -> str:
    return "".join(piece.text for piece in pieces)


def html(template: str, **values: Any) -> str:
    source = resources.files("hfpad.checking").joinpath(template).read_text(encoding="utf-8")
    return jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True).from_string(source).render(values)


def _coloured(pieces: Sequence[Piece]) -> Text:
    shades = (_STYLES[piece.kind] for piece in pieces)
    styles = (shade[place % len(shade)] for place, shade in enumerate(shades))
    return Text.assemble(*((piece.text, style) for piece, style in zip(pieces, styles, strict=True)))
