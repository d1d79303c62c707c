"""Reading anyone's rows or batch: which tokens are padding, where each sequence lies, and what is labelled."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from hfpad.arrays.convert import to_numpy
from hfpad.arrays.ragged import Array
from hfpad.batches.layout import FLAT_KEYS, SEQ_LENGTHS, layout_of
from hfpad.checking.special_ids import SpecialIds
from hfpad.collating.columns import is_sequence
from hfpad.data.foreign_rows import TARGET_MASKS, label_column
from hfpad.schema import IGNORE, TOKEN_INPUTS


@dataclass(frozen=True, eq=False)
class Line:
    """One row of ids: a prepared row, a row of a batch, or one choice of a multiple-choice row.

    Attributes:
        is_real: False at padding, whether or not a mask says so.
        is_attended: What the attention mask says; all True without one.
        cuts: The columns at which a second or later sequence begins.
        labels: One for each token.
        target: A decoder's labels.
        label: The label of the whole row.
        answer: The first and last column of an answer span.
    """

    ids: Array
    is_real: Array
    is_attended: Array
    cuts: Sequence[int] = ()
    labels: Array | None = None
    target: Array | None = None
    label: Any = None
    answer: tuple[int, int] | None = None

    @cached_property
    def spans(self) -> list[slice]:
        """Each sequence, from its first real token to its last."""
        spans = []
        for start, stop in pairwise([0, *self.cuts, len(self.ids)]):
            if len(real := np.flatnonzero(self.is_real[start:stop])):
                spans.append(slice(start + int(real[0]), start + int(real[-1]) + 1))
        return spans

    @property
    def token_labels(self) -> Array:
        """Its own tokens' labels, or a decoder's, or none."""
        return next((labels for labels in (self.labels, self.target) if labels is not None), self.ids[:0])

    @property
    def has_visible_padding(self) -> bool:
        return bool((self.is_attended & ~self.is_real).any())


def rows_of_batch(batch: Mapping[str, Any]) -> list[dict[str, Any]]:
    """A batch as rows. The sequences that a flat batch declares become each row's `seq_lengths`."""
    count = len(batch["input_ids"])
    names = [name for name in batch if name not in FLAT_KEYS and is_sequence(batch[name]) and len(batch[name]) == count]
    rows = [{name: batch[name][row] for name in names} for row in range(count)]
    if batch.keys() & FLAT_KEYS:
        layout = layout_of(batch)
        return [{**row, SEQ_LENGTHS: layout.lengths[layout.rows == place]} for place, row in enumerate(rows)]
    return rows


def read_lines(rows: Sequence[Mapping[str, Any]], special: SpecialIds, *, has_decoder: bool) -> list[Line]:
    """One line for each row, or for each of its choices. With `has_decoder`, lists of labels are a decoder's."""
    lines = [_line(part, has_decoder) for row in rows for part in _choices(row)]
    return lines if special.pad is None else _with_unmasked_padding(lines, special.pad, special.pad_is_text)


def with_padding_of_rows(lines: list[Line], rows: Sequence[Any]) -> list[Line]:
    """What fills the dataset's rows up to one length is padding too, whatever its ids, though no mask hides it."""
    if len(lines) != len(rows) or not all(line.is_real.all() and not line.cuts for line in lines):
        return lines
    stored: list[Any] = [row.get("input_ids", ()) if isinstance(row, Mapping) else () for row in rows]
    if not all(len(ids) and not is_sequence(ids[0]) for ids in stored) or len({*map(len, stored)}) < 2:
        return lines
    if not all(np.array_equal(line.ids[: len(ids)], to_numpy(ids)) for line, ids in zip(lines, stored, strict=True)):
        return lines
    added = len(lines[0].ids) - max(map(len, stored)) == 1  # to every row, as an EOS is
    columns = np.arange(len(lines[0].ids))
    return [replace(line, is_real=columns < len(ids) + added) for line, ids in zip(lines, stored, strict=True)]


def _choices(row: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    ids = row["input_ids"]
    if not len(ids) or not is_sequence(ids[0]):
        return [row]
    names = [name for name in TOKEN_INPUTS if row.get(name) is not None]
    return [{**row, **{name: row[name][choice] for name in names}} for choice in range(len(ids))]


def _line(row: Mapping[str, Any], has_decoder: bool) -> Line:
    row = {name: value for name, value in row.items() if value is not None}
    ids = to_numpy(row["input_ids"]).astype(np.int64)
    layout = layout_of(row)
    columns = layout.columns
    line = Line(ids, layout.is_real[0], layout.is_real[0], columns.values[columns.starts[1:]].tolist())
    if "start_positions" in row and "end_positions" in row:
        first, last = (int(to_numpy(row[f"{side}_positions"]).ravel()[0]) for side in ("start", "end"))
        line = replace(line, answer=(first, last))

    name = label_column(row)
    labels = to_numpy(row[name]) if name else None
    if "shift_labels" in row:
        labels = np.append(IGNORE, to_numpy(row["shift_labels"])[:-1])
    if masks := [to_numpy(row[name]) for name in TARGET_MASKS if name in row and (labels is None or not labels.ndim)]:
        return replace(line, labels=np.where(np.all(masks, 0), ids, IGNORE))
    if labels is None:
        return line
    if labels.ndim != 1 or labels.dtype.kind not in "iu":
        return replace(line, label=labels.tolist())
    if has_decoder or "decoder_input_ids" in row or labels.shape != ids.shape:
        return replace(line, target=labels)
    return replace(line, labels=labels)


def _with_unmasked_padding(lines: list[Line], pad_id: int, pad_is_text: bool) -> list[Line]:
    """Runs of the pad id at the ends of a sequence are padding too, though no mask hides them.

    If that id is also a real token, the one next to the text stays real. And the runs count only if one is longer than
    a doubled EOS, and none lies inside a sequence, as those do that empty documents leave in blocks of text.
    """
    marked, longest = [], 0
    for line in lines:
        is_real = line.is_real.copy()
        for span in line.spans:
            text, length = np.flatnonzero(line.ids[span] != pad_id), span.stop - span.start
            if pad_is_text and (np.diff(text) > 2).any():
                return lines
            before, after = (text[0], length - 1 - text[-1]) if len(text) else (length, 0)
            kept = pad_is_text and (len(text) > 0 or length == 1)
            is_real[span.start : span.start + max(before - kept, 0)] = False
            is_real[span.stop - max(after - kept, 0) : span.stop] = False
            longest = max(longest, before, after)
        marked.append(replace(line, is_real=is_real))
    return marked if longest > 2 * pad_is_text and any(line.spans for line in marked) else lines
