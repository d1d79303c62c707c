"""Checking that spans point at what their annotator meant, and finding the cause where they do not."""

from __future__ import annotations

import unicodedata
from collections.abc import Sequence
from itertools import product
from typing import Literal

import numpy as np

from hfpad.arrays.ragged import offsets_of
from hfpad.encoding.words import is_hangul, is_unspaced
from hfpad.errors import HfpadError, cite
from hfpad.tasks.span_formats import Span

Units = Literal["characters", "utf-16", "utf-8"] | None
LineEnds = Literal["lf", "crlf"] | None

UNITS = {
    None: "",
    "characters": "",
    "utf-16": "UTF-16 units, as JavaScript does, where an emoji is two",
    "utf-8": "UTF-8 bytes",
}
LINE_ENDS = {
    None: "",
    "lf": "line ends as one character (LF), where the text has CRLF",
    "crlf": "line ends as two characters (CRLF), where the text has LF",
}


def checked_spans(text: str, spans: Sequence[Span], units: Units, line_ends: LineEnds) -> list[Span]:
    """The spans in Python's characters, if they lie in the text and match what they quote.

    Spans that quote nothing are refused where they cut words apart, and all fit whole words if counted another way.
    That test is left out if the user said how they count.
    """
    found = _recounted(text, spans, units, line_ends)
    wrong = [number for number, span in enumerate(found) if not _matches(text, span)]
    if wrong:
        given, counted = spans[wrong[0]], found[wrong[0]]
        if not 0 <= given.start <= given.end:
            raise HfpadError(f"has a span from {given.start} to {given.end}. It needs 0 <= start <= end.")
        there = f"where the text has {cite(text[max(counted.start, 0) : max(counted.end, 0)])}"
        there = there if given.quote is not None else f"and the text has {len(text):,} characters"
        quote = "a span" if given.quote is None else f"the span {cite(given.quote)}"
        raise HfpadError(f"has {quote} from {given.start} to {given.end}, {there}. {_cause(text, spans, given)}")
    if units is None and line_ends is None:
        torn = [span for span in spans if span.quote is None and span.end - span.start > 2 and _tears(text, span)]
        if torn and (counting := _other_counting(text, spans)):
            start, end = torn[0][:2]
            raise HfpadError(
                f"has a span from {start} to {end}, {cite(text[start:end])}, which cuts a word apart. {counting} "
                "If the span is right as it is, pass units='characters'."
            )
    return found


def _recounted(text: str, spans: Sequence[Span], units: Units, line_ends: LineEnds) -> list[Span]:
    """The spans with their offsets turned into characters. One that is inside a character becomes -1."""
    if not spans or not (UNITS[units] or line_ends):
        return list(spans)
    codes = np.frombuffer(text.encode("utf-32-le"), np.uint32)
    steps = {"utf-16": [0x10000], "utf-8": [0x80, 0x800, 0x10000]}.get(units or "", [])
    widths = 1 + np.searchsorted(steps, codes, "right")
    is_pair = (codes[:-1] == ord("\r")) & (codes[1:] == ord("\n"))
    if line_ends:
        widths[:-1][is_pair] = 0
        widths[codes == ord("\n")] = 2 if line_ends == "crlf" else 1
    edges, given = offsets_of(widths), np.array([span[:2] for span in spans])
    places = np.minimum(np.searchsorted(edges, given), len(text))
    places = np.where(edges[places] == given, places, -1).tolist()
    return [span._replace(start=start, end=end) for span, (start, end) in zip(spans, places, strict=True)]


def _matches(text: str, span: Span) -> bool:
    if not 0 <= span.start <= span.end <= len(text):
        return False
    there = text[span.start : span.end]
    return span.quote in (None, there) or _visible_part(span.quote or "") == _visible_part(there)


def _visible_part(text: str) -> list[str]:
    """Tools trim a quote, and Label Studio writes a line end in it as a backslash and an n."""
    return text.replace("\\r", " ").replace("\\n", " ").split()


def _tears(text: str, span: Span) -> bool:
    """Whether a span begins or ends between two letters of a script that has spaces."""
    pairs = (text[place - 1 : place + 1] for place in span[:2] if 0 < place < len(text))
    return any(pair.isalnum() and not any(is_unspaced(each) or is_hangul(each) for each in pair) for pair in pairs)


def _fits(text: str, span: Span) -> bool:
    """Whether a span is what it quotes; or, if it quotes nothing, whole words with no space around them."""
    there = text[span.start : span.end]
    return _matches(text, span) and (span.quote is not None or (there == there.strip() and not _tears(text, span)))


def _other_counting(text: str, spans: Sequence[Span]) -> str | None:
    """The way of counting under which all the spans fit, with the arguments that say so."""
    ways: list[Units] = [None] if text.isascii() else [None, "utf-16", "utf-8"]
    ends: list[LineEnds] = [None, "lf", "crlf"] if "\n" in text else [None]
    for line_ends, units in product(ends, ways):
        if all(_fits(text, span) for span in _recounted(text, spans, units, line_ends)):
            what = ", and ".join(filter(None, (UNITS[units], LINE_ENDS[line_ends]))) or "the text's own characters"
            options = ", ".join(f"{name}={way!r}" for name, way in (("units", units), ("line_ends", line_ends)) if way)
            return f"The offsets seem to count {what}. Give the task {options or 'neither units nor line_ends'}."
    return None


def _cause(text: str, spans: Sequence[Span], wrong: Span) -> str:
    if counting := _other_counting(text, spans):
        return counting
    for form in ("NFC", "NFD"):
        if all(_fits(unicodedata.normalize(form, text), span) for span in spans):
            return f"The offsets fit the text in the Unicode form {form}. Apply unicodedata.normalize({form!r}, text)."
    if wrong.quote is None:
        return "Check that the text was not changed or cut after it was annotated."
    if all(_fits(text, span._replace(end=span.end + 1)) for span in spans):
        return "The ends seem to be inclusive. Add 1 to each."
    found = [
        place for place in (text.find(wrong.quote, wrong.start), text.rfind(wrong.quote, 0, wrong.end)) if place >= 0
    ]
    if not found:
        return "It is nowhere in the text. Check that this is the text that was annotated."
    nearest = min(found, key=lambda place: abs(place - wrong.start))
    return f"It is at {nearest}. The text may have been stripped or edited after it was annotated: use the original."
