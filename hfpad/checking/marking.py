"""`show`: a few rows as text, with what is trained, the padding, the boundaries, tags and answers marked."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, groupby, islice
from typing import Any, Literal

import numpy as np

from hfpad.arrays.convert import to_numpy
from hfpad.arrays.ragged import Array
from hfpad.checking.display import BOUNDARY, MARKS, MarkedRow, MarkedRows, Piece
from hfpad.checking.lines import Line, read_lines, rows_of_batch
from hfpad.checking.special_ids import SpecialIds, stock_tokenizer
from hfpad.data.foreign_rows import label_column
from hfpad.data.record import declared_schema
from hfpad.errors import HfpadError, check_int, cite, count, visible
from hfpad.schema import IGNORE, Schema

LabelKind = Literal["next_tokens", "tokens", "tags"]

_CONTEXT = 4  # How a token is spelt depends on so many before it, at most.
_MOST_TAGS = 1000  # Larger labels are token ids.
_LEAST_PLACEHOLDERS = 4
_PLACEHOLDER = re.compile("im(age|g)|patch|audio|sound|video", re.IGNORECASE)
_ESCAPES = {ord(mark): ascii(mark)[1:-1] for mark in MARKS}


def show(
    rows_or_batch: Any, tok: Any, *, rows: int = 4, width: int = 240, label_names: Sequence[str] | None = None
) -> MarkedRows:
    """The tokens of a few rows, with what is trained, padding, sequence boundaries, tags and answers marked.

        print(hfpad.show(collator(rows), tok))
        # Row 0: 5 tokens, 2 trained
        # Chai is⟦ life<|endoftext|>⟧

    It shows itself when printed and in a notebook; `rich.print` adds colour.

    Args:
        rows_or_batch: A dataset, a list of rows, one row, or any collator's batch, padded or flat.
        tok: One of hfpad's tokenizers, or a stock one.
        rows: How many rows to show.
        width: About how many tokens of each. The middles of longer stretches are left out, and counted.
        label_names: The names of classes or tags, where the rows do not carry them.
    """
    tokenizer = stock_tokenizer(tok)
    if tokenizer is None:
        raise HfpadError(f"show needs a tokenizer as its second argument, not {cite(tok)}.")
    check_int("width", width)
    found, schema, names = _rows_of(rows_or_batch, check_int("rows", rows))
    return marked_rows(found, tokenizer, schema, label_names or names, limit=rows, width=width)


def marked_rows(
    rows: Sequence[Mapping[str, Any]],
    tokenizer: Any,
    schema: Schema,
    label_names: Sequence[str] | None = None,
    *,
    limit: int = 1,
    width: int = 240,
    first_number: int = 0,
) -> MarkedRows:
    """The first `limit` rows, marked. The others help to tell padding from text."""
    if schema.copies_ids:
        rows = [{"labels": row["input_ids"], **row} for row in rows]
    special, has_decoder = SpecialIds.of(tokenizer), "labels" in schema.names_per("target_token")
    lines = read_lines(rows, special, has_decoder=has_decoder)
    names = label_names or schema.label_names
    marker = Marker(tokenizer, _label_kind(lines, tokenizer, schema, names), names, width)
    choices, marked = max(len(lines) // max(len(rows), 1), 1), []
    for place, line in enumerate(lines[: limit * choices]):
        title = f"Row {first_number + place // choices}" + f", choice {place % choices}" * (choices > 1)
        marked.append(MarkedRow(f"{title}: {marker.summary(line)}", marker.pieces(line)))
        if line.target is not None:
            target = target_line(line.target, special)
            caption = f"Its target: {count(int(target.is_real.sum()), 'token')}"
            marked.append(MarkedRow(caption, Marker(tokenizer, "tokens", width=width).pieces(target)))
    return MarkedRows(marked)


def target_line(labels: Array, special: SpecialIds) -> Line:
    """A decoder's labels as a line of their own."""
    row = {"input_ids": labels, "attention_mask": labels != IGNORE, "labels": labels}
    return read_lines([row], special, has_decoder=False)[0]


@dataclass(frozen=True)
class Marker:
    """Turns lines into pieces of text.

    Attributes:
        tokenizer: None to show ids.
        label_kind: What labels that come one to a token are.
    """

    tokenizer: Any
    label_kind: LabelKind
    label_names: Sequence[str] | None = None
    width: int = 240

    def summary(self, line: Line) -> str:
        parts, padding = [count(int(line.is_real.sum()), "token")], int((~line.is_real).sum())
        if len(line.spans) > 1:
            parts[0] += f" in {len(line.spans):,} sequences"
        if line.labels is not None:
            parts.append(f"{self._is_trained(line).sum():,} {'tagged' if self.label_kind == 'tags' else 'trained'}")
        if padding:
            parts.append(f"{padding:,} of padding" + " that no mask hides" * line.has_visible_padding)
        if line.label is not None:
            parts.append(f"label {self._name(line.label)}")
        return ", ".join(parts)

    def pieces(self, line: Line) -> list[Piece]:
        """A line is stretches of like tokens. They share the width equally; the last ones may be left out."""
        is_marked = self._is_trained(line) & ((self.label_kind != "tags") | ~line.is_real)
        if line.answer is not None:
            is_marked[max(line.answer[0], 0) : line.answer[1] + 1] = True
        numbers = np.searchsorted([span.start for span in line.spans[1:]], np.arange(len(line.ids)), "right")
        keys = list(zip(numbers.tolist(), line.is_real.tolist(), is_marked.tolist(), strict=True))
        stretches = [(key, list(columns)) for key, columns in groupby(range(len(keys)), keys.__getitem__)]
        longest = _longest_stretch([len(columns) for (_, is_real, _), columns in stretches if is_real], self.width)

        pieces: list[Piece] = []
        room = self.width * 3 // 2
        for (number, is_real, is_bracketed), columns in stretches:
            if is_real and room <= 0:
                return [*pieces, _omitted(len(line.ids) - columns[0])]
            if columns[0] and number != numbers[columns[0] - 1]:
                pieces.append(Piece(BOUNDARY, "boundary"))
            kind = ("answer" if line.answer else "trained") if is_bracketed else "context"
            inner = self._stretch(line, columns, kind, longest) if is_real else [_padding(len(columns))]
            pieces += [Piece("⟦", "bracket"), *inner, Piece("⟧", "bracket")] if is_bracketed else inner
            room -= len(inner)
        return pieces

    def _is_trained(self, line: Line) -> Array:
        if line.labels is None:
            return np.zeros(len(line.ids), bool)
        is_trained = line.labels != IGNORE
        is_trained[:1] &= self.label_kind != "next_tokens"  # Nothing comes before it to predict it from.
        return is_trained

    def _stretch(self, line: Line, columns: list[int], kind: Any, longest: int) -> list[Piece]:
        runs = [list(run) for _, run in groupby(columns, line.ids.__getitem__)]
        if any(self._is_placeholders(line, run) for run in runs):
            return self._with_placeholders(line, runs, kind, longest)
        if len(columns) <= longest:
            return list(self._tokens(line, columns, kind))
        half = longest // 2
        head, tail = (self._tokens(line, part, kind) for part in (columns[:half], columns[-half:]))
        return [*head, _omitted(len(columns) - 2 * half), *tail]

    def _is_placeholders(self, line: Line, run: list[int]) -> bool:
        return len(run) >= _LEAST_PLACEHOLDERS and line.ids[run[0]] in self._placeholder_ids

    @cached_property
    def _placeholder_ids(self) -> set[int]:
        """The added tokens that could stand for the features of an image or a clip."""
        added = {} if self.tokenizer is None else self.tokenizer.get_added_vocab()
        return {number for token, number in added.items() if _PLACEHOLDER.search(token)}

    def _with_placeholders(self, line: Line, runs: list[list[int]], kind: Any, longest: int) -> list[Piece]:
        """A stretch in which each run of placeholders is one piece."""
        sized: list[tuple[Piece, int]] = []
        for are_placeholders, group in groupby(runs, partial(self._is_placeholders, line)):
            if are_placeholders:
                names = ((_escaped(self._text([], line.ids[run[:1]])), len(run)) for run in group)
                sized += [(Piece(f"⟪{name} ×{size:,}⟫", "omitted"), size) for name, size in names]
            else:
                sized += [(piece, 1) for piece in self._tokens(line, [*chain(*group)], kind)]
        half, pieces = longest // 2, [piece for piece, _ in sized]
        if len(pieces) <= longest:
            return pieces
        return [*pieces[:half], _omitted(sum(size for _, size in sized[half:-half])), *pieces[-half:]]

    def _tokens(self, line: Line, columns: list[int], kind: Any) -> Iterator[Piece]:
        """Each token's text, and its label where that is not itself. The bytes of one character stay together."""
        begin = next(span.start for span in line.spans if span.start <= columns[0] < span.stop)
        start = columns[0]
        for column in columns:
            before = line.ids[max(start - _CONTEXT, begin) : start]
            text = self._text(before[before >= 0], line.ids[start : column + 1])
            label = IGNORE if line.labels is None else int(line.labels[column])
            is_other = label != IGNORE and (self.label_kind == "tags" or label != line.ids[column])
            if text.endswith("\ufffd") and column != columns[-1] and column - start < _CONTEXT and not is_other:
                continue
            yield Piece(_escaped(text), kind)
            if is_other:
                name = self._name(label) if self.label_kind == "tags" else _escaped(self._text([], [label]).strip(" "))
                yield Piece(f"⟨{name}⟩", "tag")
            start = column + 1

    @cached_property
    def _vocabulary_size(self) -> int:
        return 0 if self.tokenizer is None else len(self.tokenizer)

    def _text(self, before: Any, ids: Any) -> str:
        """What these ids add to the text of those before them."""
        if not all(0 <= number < self._vocabulary_size for number in ids):
            return "".join(f" #{number}" for number in ids)
        before = [int(number) for number in before if number < self._vocabulary_size]
        old, new = (
            self.tokenizer.decode(part, clean_up_tokenization_spaces=False)
            for part in (before, [*before, *map(int, ids)])
        )
        return new[len(old) :] if new.startswith(old) else new[len(old.rstrip("\ufffd")) :]

    def _name(self, label: Any) -> str:
        names = self.label_names or ()
        if isinstance(label, list) and len(label) == len(names) and set(label) <= {0, 1}:
            return ", ".join(_escaped(str(name)) for name, is_set in zip(names, label, strict=True) if is_set) or "none"
        is_named = isinstance(label, int) and 0 <= label < len(names)
        return _escaped(str(names[label]) if is_named else cite(label))


def _escaped(text: str) -> str:
    """Text that can neither act on a terminal nor pass for a mark."""
    return visible(text).translate(_ESCAPES)


def _padding(tokens: int) -> Piece:
    return Piece(f"⟪pad ×{tokens:,}⟫", "padding")


def _omitted(tokens: int) -> Piece:
    return Piece(f"⟪{tokens:,} more⟫", "omitted")


def _longest_stretch(lengths: list[int], width: int) -> int:
    """The most tokens to show of one stretch, so that all fit the width: lengths 2, 50, 90 and width 62 give 30."""
    for done, length in enumerate(sorted(lengths)):
        if length * (len(lengths) - done) > width:
            return max(width // (len(lengths) - done), 8)
        width -= length
    return max(lengths, default=0)


def _label_kind(lines: Sequence[Line], tokenizer: Any, schema: Schema, names: Sequence[str] | None) -> LabelKind:
    """What the schema says, or else what the labels look like."""
    pairs = [np.stack([line.ids, line.labels])[:, line.labels != IGNORE] for line in lines if line.labels is not None]
    ids, labels = np.concatenate([np.zeros((2, 0), np.int64), *pairs], axis=1)
    if schema.loss == "next_tokens" or (schema.loss is None and np.array_equal(ids, labels)):
        return "next_tokens"
    are_in_text = np.isin(labels, np.concatenate([line.ids[line.is_real] for line in lines])).all()
    are_tokens = are_in_text or (ids == tokenizer.mask_token_id).any() or labels.max(initial=0) >= _MOST_TAGS
    return "tokens" if are_tokens and not names else "tags"


def _rows_of(source: Any, limit: int) -> tuple[list[Any], Schema, Sequence[str] | None]:
    """Some rows of whatever was given, with the schema and the label names that it carries."""
    schema, names = getattr(source, "schema", None), None
    rows: list[Any] = []
    if isinstance(source, Mapping) and "input_ids" in source:
        ids = source["input_ids"]
        rows = [source] if len(ids) and not to_numpy(ids[0]).ndim else rows_of_batch(source)
    elif isinstance(source, Mapping) and source and all(hasattr(split, "features") for split in source.values()):
        return _rows_of(next(iter(source.values())), limit)
    elif isinstance(source, Mapping):
        rows = [source]
    elif isinstance(source, Iterable) or hasattr(source, "__getitem__"):
        rows = list(islice(source, limit))
        if features := getattr(source, "features", None):
            schema, feature = declared_schema(source), features.get(label_column(features))
            names = getattr(getattr(feature, "feature", feature), "names", None)
    if not rows or not all(isinstance(row, Mapping) and "input_ids" in row for row in rows):
        given = list(rows[0]) if rows and isinstance(rows[0], Mapping) else source
        raise HfpadError(
            f"show needs rows with input_ids, not {cite(given)}. Pass tokenized rows, or a collator's batch."
        )
    return rows, schema if isinstance(schema, Schema) else Schema(), names
