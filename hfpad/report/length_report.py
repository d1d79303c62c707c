"""The length report: its statistics, and the ways to show them."""

from __future__ import annotations

from typing import Any

from hfpad.report import page, terminal
from hfpad.report.sections import sections
from hfpad.report.statistics import LengthStatistics


class LengthReport(LengthStatistics):
    """Lengths, loss and waste. It shows itself in a terminal and in a notebook; docs/report.md has the fields."""

    def to_html(self) -> str:
        """One page that needs no other file."""
        return page.render(sections(self), is_page=True)

    def _repr_html_(self) -> str:
        return page.render(sections(self), is_page=False)

    def __rich__(self) -> Any:
        return terminal.renderable(sections(self))

    def __repr__(self) -> str:
        return terminal.plain(sections(self))
