"""What a tagger's label names say about where entities begin and end."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hfpad.arrays.ragged import Array
from hfpad.errors import HfpadError, cite, count

OUTSIDE = "O"

# Begin; inside or middle; end or last; single, unit or whole.
_OPENING, _CLOSING, _MARKS = set("BSUW"), set("ELSUW"), set("BIMELSUW")
_PREFIXED = re.compile(r"(?:[A-Za-z]-|[BIMELSUW]_).+", re.DOTALL)
_SUFFIXED = re.compile(r".+[-_][BIMELSUW]", re.DOTALL)


@dataclass(frozen=True, eq=False)
class Scheme:
    """For each label id: its mark and kind of entity, whether it always opens an entity, and whether it closes one."""

    marks: Array
    kinds: Array
    opens: Array
    closes: Array

    @classmethod
    def of(cls, names: Sequence[str]) -> Scheme:
        """Read BIO, BIOES, BILOU, BMES and their like, as `B-PER`, `B_PER`, `PER-B` or `B`; or names with no marks."""
        parsed = _marks_and_kinds([name for name in names if name != OUTSIDE])
        unknown = [name for name, (mark, _) in parsed.items() if mark and mark not in _MARKS]
        if unknown := unknown or _spelt_out([name for name, (mark, _) in parsed.items() if not mark]):
            raise HfpadError(
                f"The labels {cite(unknown)} are of no scheme that hfpad knows, so entities cannot be told apart. "
                "In config.id2label, begin each with B-, I-, M-, E-, L-, S-, U- or W-, or name only its kind."
            )
        marks, kinds = np.array([parsed.get(name, ("", OUTSIDE)) for name in names]).T
        return cls(marks, kinds, np.isin(marks, list(_OPENING)), np.isin(marks, list(_CLOSING)))

    def continues(self, labels: Array, is_same_word: Array) -> Array:
        """For each label but the first, whether it belongs with the one before. Within a word only the kind counts."""
        is_open = ~self.opens[labels[1:]] & ~self.closes[labels[:-1]]
        return (self.kinds[labels[1:]] == self.kinds[labels[:-1]]) & (is_open | is_same_word)


@dataclass(frozen=True, eq=False)
class Tags:
    """The tags that spans are written in."""

    names: tuple[str, ...]
    scheme: Scheme

    @classmethod
    def of(cls, label_names: Sequence[str] | None) -> Tags:
        """Names with "O" among them are tags. Others are kinds: `["PER"]` -> `("O", "B-PER", "I-PER")`."""
        names = tuple(label_names or ())
        if OUTSIDE not in names:
            if any(name.startswith("B-") and f"I{name[1:]}" in names for name in names):
                raise HfpadError(
                    f"label_names has tags, {cite(names)}, and no {OUTSIDE!r}. Add it, or list only kinds."
                )
            names = (OUTSIDE, *(f"{mark}-{kind}" for kind in names for mark in "BI"))
        return cls(names, Scheme.of(names))

    @property
    def outside(self) -> int:
        return self.names.index(OUTSIDE)

    @cached_property
    def kinds(self) -> list[str]:
        return [kind for kind in dict.fromkeys(self.scheme.kinds.tolist()) if kind != OUTSIDE]

    def of_span(self, kind: str, tokens: int) -> list[int]:
        """The ids for an entity of so many tokens."""
        by_mark = self._ids[kind]
        wanted = (
            [("S", "U", "W", "B", "I", "")] if tokens == 1 else [("B", "I", ""), ("M", "I", ""), ("E", "L", "I", "")]
        )
        ids = [next((by_mark[mark] for mark in marks if mark in by_mark), -1) for marks in wanted]
        ids = ids if tokens == 1 else [ids[0], *[ids[1]] * (tokens - 2), ids[2]]
        if -1 in ids:
            raise HfpadError(f"label_names cannot spell a {cite(kind)} of {count(tokens, 'token')}. Add its I- tag.")
        return ids

    @cached_property
    def _ids(self) -> dict[str, dict[str, int]]:
        ids: dict[str, dict[str, int]] = {}
        for number, (kind, mark) in enumerate(zip(self.scheme.kinds.tolist(), self.scheme.marks.tolist(), strict=True)):
            ids.setdefault(kind, {})[mark] = number
        return ids


def _marks_and_kinds(names: Sequence[str]) -> dict[str, tuple[str, str]]:
    """`["B-PER", "DATE"]` -> `{"B-PER": ("B", "PER"), "DATE": ("", "DATE")}`."""
    if {"B", "I"} <= set(names) <= _MARKS:
        return {name: (name, "ENTITY") for name in names}
    # In `B-E` the mark could be either letter, and is taken to be the first.
    if all(map(_SUFFIXED.fullmatch, names)) and not all(name[0] in _MARKS and name[1] in "-_" for name in names):
        return {name: (name[-1], name[:-2]) for name in names}
    parsed = {name: (name[0].upper(), name[2:]) for name in names if _PREFIXED.fullmatch(name)}
    if len(parsed) < len(names):  # Beside plain names, `E-MAIL` and `T-SHIRT` are plain too: no `B-MAIL` opens them.
        opened = {kind for mark, kind in parsed.values() if mark in "BI"}
        parsed = {name: parts for name, parts in parsed.items() if parts[1] in opened}
    return {name: parsed.get(name, ("", name)) for name in names}


def _spelt_out(names: Sequence[str]) -> list[str]:
    """The names, if they look like `BEGIN-PER` and `INSIDE-PER`: every kind comes with each of several prefixes."""
    parts = [name.partition("-") for name in names]
    prefixes, kinds = {part[0] for part in parts}, {part[2] for part in parts}
    return list(names) if len(prefixes) > 1 and "" not in kinds and len(prefixes) * len(kinds) == len(names) else []
