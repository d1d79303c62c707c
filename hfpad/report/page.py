"""A report as HTML, with no script and no other file."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import resources

import jinja2

from hfpad.report.sections import Section


def render(sections: Sequence[Section], *, is_page: bool) -> str:
    """A whole page, or a fragment for a notebook, whose styles reach nothing outside it."""
    source = resources.files("hfpad.report").joinpath("page.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(source).render(sections=sections, is_page=is_page)
