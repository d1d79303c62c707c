"""A report as HTML, with no script and no other file."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import resources

import jinja2

from hfpad.report.sections import Section


def fragment(sections: Sequence[Section], *, is_page: bool = False) -> str:
    """For a notebook. Its styles reach nothing outside it."""
    source = resources.files("hfpad.report").joinpath("page.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(source).render(sections=sections, is_page=is_page)


def whole(sections: Sequence[Section]) -> str:
    return fragment(sections, is_page=True)
