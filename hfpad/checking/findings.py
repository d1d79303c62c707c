"""What `check` returns."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.text import Text

from hfpad.checking.display import html
from hfpad.errors import count, visible

_WIDTH = 100


class NotRun(Exception):
    """Raised by a check that applies to a setup and cannot run on it, with the reason."""


class NotApplicable(Exception):
    """Raised by a check for a fault that a setup of this kind cannot have, with the reason."""


@dataclass(frozen=True)
class Problem:
    """What a check found, and how to fix it in stock code and with hfpad."""

    evidence: str
    stock_fix: str
    hfpad_fix: str
    quote: str

    def finding(self, kind: str) -> Finding:
        evidence = f"{self.evidence}\n{self.quote}".rstrip("\n")
        return Finding(kind, evidence, f"In stock code: {self.stock_fix}\nWith hfpad: {self.hfpad_fix}")


@dataclass(frozen=True)
class Finding:
    """A fault or a note.

    Attributes:
        kind: Its name, such as `"stop_token_not_trained"`.
        evidence: What was measured, and on a second line a row that shows it.
        fix: One line for stock code, and one with hfpad.
    """

    kind: str
    evidence: str
    fix: str


@dataclass(frozen=True, repr=False)
class CheckResult:
    """What `check` found. It shows itself when printed and in a notebook; `rich.print` adds colour.

    Attributes:
        faults: What makes training or its results wrong.
        notes: What costs time, or may not be meant.
        passed: The kinds that were looked for and not found.
        not_run: For each kind that applies and could not be looked for, the reason.
        scope: How much was read.
        not_applicable: For each kind that such a setup cannot have, the reason.
    """

    faults: Sequence[Finding]
    notes: Sequence[Finding]
    passed: Sequence[str]
    not_run: Mapping[str, str]
    scope: str
    not_applicable: Mapping[str, str] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        """Whether every check that applies has run, and none has found a fault."""
        return self.problem is None

    @property
    def problem(self) -> str | None:
        """Why the result is not `ok`, in a sentence."""
        if self.faults:
            return f"hfpad.check found {', '.join(each.kind for each in self.faults)}. Print its result for the fixes."
        for kinds, reason in _by_reason(self.not_run):
            return f"hfpad.check could {f'not look for {kinds}' if self.passed else 'run none of its checks'}. {reason}"
        return None

    def __repr__(self) -> str:
        return "\n".join(
            textwrap.fill(text, _WIDTH, initial_indent=" " * indent, subsequent_indent=" " * max(indent, 2))
            for text, _, indent in self._lines()
        )

    def __rich__(self) -> RenderableType:
        texts = ((Text(text, style), indent) for text, style, indent in self._lines())
        return Group(*(Padding.indent(text, indent) if indent else text for text, indent in texts))

    def _repr_html_(self) -> str:
        return html("findings.html", lines=self._lines())

    def _lines(self) -> Iterator[tuple[str, str, int]]:
        """Each line's text, style and indent."""
        faults = count(len(self.faults), "fault") if self.faults else "no fault"
        notes = f" and {count(len(self.notes), 'note')}" if self.notes else ""
        found = f"found {faults}{notes} in {self.scope}" if self.faults or self.passed else "could run no check"
        missing = f", but could not run {count(len(self.not_run), 'check')}" * bool(self.not_run and self.passed)
        yield f"hfpad.check {found}{missing}.", "bold", 0
        for title, colour, findings in (("FAULT", "red", self.faults), ("note", "orange3", self.notes)):
            for finding in findings:
                evidence, *quotes = finding.evidence.split("\n")
                yield from (("", "", 0), (f"{title} {finding.kind}", f"bold {colour}", 0), (evidence, "", 2))
                yield from ((quote, "cyan", 4) for quote in quotes)
                yield from ((fix, "", 2) for fix in finding.fix.split("\n"))
        if any(re.search(r"\btok\b", finding.fix) for finding in [*self.faults, *self.notes]):
            yield "Here tok is hfpad.AutoTokenizer.from_pretrained(name).", "", 2
        yield "", "", 0
        for kinds, reason in _by_reason(self.not_run):
            yield f"NOT CHECKED: {kinds}. {reason}", "red", 0
        if self.passed:
            yield f"Passed: {', '.join(self.passed)}.", "green", 0
        for kinds, reason in _by_reason(self.not_applicable):
            yield f"Does not apply: {kinds}. {reason}", "dim", 0


def _by_reason(reasons: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """The kinds that have one reason, as a list in words, and that reason."""
    for reason in dict.fromkeys(reasons.values()):
        yield ", ".join(kind for kind, each in reasons.items() if each == reason), reason


def percent(size: float) -> str:
    """Two digits of a share, however small: `0.031%`."""
    return f"{np.format_float_positional(100 * size, 2, fractional=False, trim='-')}%"


def share(part: int, whole: int, noun: str = "example") -> str:
    """`3 of 40 examples`."""
    return f"{part:,} of {count(whole, noun)}"


def describe(error: Exception) -> str:
    """An error from a user's code, on one short line."""
    return visible(textwrap.shorten(f"{type(error).__name__}: {error}", 2 * _WIDTH))
