"""A report in a terminal. Everything goes in as `Text`, so that nothing is read as markup."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rich.console import Console, ConsoleOptions, Group, RenderableType
from rich.measure import Measurement
from rich.table import Table
from rich.text import Text

from hfpad.report.sections import Row, Section

_BAR_WIDTH = 32


def renderable(sections: Sequence[Section]) -> Group:
    return Group(*[part for section in sections for part in _parts(section)][1:])


def plain(sections: Sequence[Section]) -> str:
    console = Console(width=100, color_system=None, force_jupyter=False)
    with console.capture() as captured:
        console.print(renderable(sections))
    return "\n".join(line.rstrip() for line in captured.get().splitlines())


def _parts(section: Section) -> Iterator[RenderableType]:
    yield from (Text(), Text(section.title, "bold"))
    if section.code:
        yield Text(section.code, "cyan")
    yield from map(Text, section.sentences)
    for caption, kept, lost in section.quotes:
        yield from (Text(f"{caption}:", "dim"), Text.assemble(kept, (" [cut] ", "bold red"), (lost, "red")))
    if section.marked:
        yield section.marked
    if section.rows:
        table = Table(box=None, pad_edge=False, header_style="dim")
        for place, heading in enumerate(section.header):
            table.add_column(Text(heading), justify="right" if place else "left", no_wrap=True)
        table.add_column(overflow="crop")
        for row in section.rows:
            table.add_row(*map(Text, row.cells), _Bar(row), style="yellow" if row.is_marked else None)
        yield table


class _Bar:
    """A bar that takes the room which is left. Any amount above nothing shows."""

    def __init__(self, row: Row) -> None:
        self._share = row.bar

    def __rich_measure__(self, console: Console, options: ConsoleOptions) -> Measurement:
        return Measurement(1, _BAR_WIDTH)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        full, sliver = "#|" if options.ascii_only else "█▏"
        yield Text(full * round(self._share * options.max_width) or sliver * (self._share > 0))
