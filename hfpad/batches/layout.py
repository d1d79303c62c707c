"""Where the sequences of a batch lie. `layout_of` is the one function that works it out from a batch's keys."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from hfpad.arrays.convert import convert, is_tensor, to_numpy
from hfpad.arrays.ragged import Array, Ragged, offsets_of, ranges, real_cells
from hfpad.batches.splitting import Part, columns_of, scattered
from hfpad.errors import HfpadError, cite
from hfpad.planning.prefix_trees import PrefixTree, plan_prefixes
from hfpad.schema import IGNORE, Axis, Schema

SEQ_LENGTHS = "seq_lengths"
"""The column of a packed row that lists the lengths of its sequences."""

FLAT_KEYS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
"""The keys that describe a flat batch as a whole, and no row of it."""

BOUNDARY_KEYS = (*FLAT_KEYS, "seq_idx", SEQ_LENGTHS)
"""The keys that do nothing but say where sequences begin."""


@dataclass(frozen=True, eq=False)
class BatchLayout:
    """Which cells of a batch belong to which sequence, and which sequence to which example. NumPy, on the host.

        padded   a a a    lengths 3 2      flat   a a a b b    lengths 3 2
                 b b .    rows    0 1                          rows    0 0

    Attributes:
        is_real: Rows by width, and False at padding. Each choice of a multiple-choice example is a row.
        lengths: The real tokens of each sequence, in reading order. A row with none holds one sequence of length 0.
        rows: Each sequence's row.
        examples: Each sequence's example, from 0. An example is one sequence, or its choices, or its windows.
        is_flat: Whether a row holds several sequences, or the batch has `cu_seq_lens_q`.
        choices: How many an example has, or 0 if the batch has no such axis.
        has_own_mask: The attention mask is not one value a token, but 4D or over a cache. It was not read.
        sizes: For each column that runs over target tokens, frames or media items, how many each sequence has.
        media: From the collator, if the batch has images or clips: the digests of each sequence's.
        shared_prefixes: Set by `sharing_prefixes`. Read `tree`.
    """

    is_real: Array
    lengths: Array
    rows: Array
    examples: Array
    is_flat: bool = False
    choices: int = 0
    has_own_mask: bool = False
    sizes: Mapping[str, Array] = field(default_factory=dict)
    shared_prefixes: PrefixTree | None = None
    media: Sequence[tuple[str, ...]] = ()

    @classmethod
    def padded(cls, lengths: Array | Sequence[int], *, width: int | None = None, side: str = "right") -> BatchLayout:
        """A sequence to a row. By default the batch is as wide as the longest."""
        lengths, rows = np.asarray(lengths, np.int64), np.arange(len(lengths))
        return cls(
            real_cells(lengths, int(lengths.max(initial=0)) if width is None else width, side), lengths, rows, rows
        )

    @classmethod
    def flat(cls, lengths: Array | Sequence[int]) -> BatchLayout:
        """Sequences end to end in one row, with no padding."""
        lengths = np.asarray(lengths, np.int64)
        return cls(np.ones((1, lengths.sum()), bool), lengths, np.zeros_like(lengths), np.arange(len(lengths)), True)

    @property
    def is_packed(self) -> bool:
        """Whether some row holds several sequences."""
        return len(self.lengths) > len(self.is_real)

    @property
    def has_holes(self) -> bool:
        """Whether some row has padding between its tokens."""
        return bool((np.diff(self.is_real, axis=1, prepend=False, append=False).sum(1) > 2).any())

    @property
    def columns(self) -> Ragged:
        """For each sequence, the columns that its tokens have in its row."""
        return Ragged.from_lengths(self.is_real.nonzero()[1], self.lengths)

    @property
    def tree(self) -> PrefixTree:
        """Which tokens each sequence borrows from others: none, unless prefixes are shared."""
        return self.shared_prefixes or PrefixTree.unshared(self.lengths)

    def sharing_prefixes(self, ids: Array, *, hidden_size: int | None = None) -> BatchLayout:
        """This layout for a causal model that computes once what these ids, rows by width, begin with alike."""
        sequences = Ragged.from_lengths(ids[self.is_real], self.lengths)
        return replace(self, shared_prefixes=plan_prefixes(sequences, hidden_size))

    def model_inputs(self) -> dict[str, Any]:
        """The stock keys that tell a model this layout: a mask, or for sequences of 3 and 2 tokens in a flat row

        position_ids 0 1 2 0 1, cu_seq_lens_q and _k 0 3 5, max_length_q and _k 3.
        """
        if not self.is_flat:
            return {"attention_mask": self.is_real.astype(np.int64)}
        inputs: dict[str, Any] = {"position_ids": ranges(np.zeros_like(self.lengths), self.lengths)[None]}
        for side in "qk":
            inputs[f"cu_seq_lens_{side}"] = offsets_of(self.lengths).astype(np.int32)
            inputs[f"max_length_{side}"] = int(self.lengths.max(initial=0))
        return inputs

    def split(
        self, batch: Mapping[str, Any], groups: Sequence[Sequence[int]], *, schema: Schema | None = None
    ) -> list[dict[str, Any]]:
        """A smaller batch for each group of examples, with no padding that its own rows do not need.

            a a a                    b b       a a a
            b b .   [1, 2], [0] ->   c .
            c . .

        Each part of a flat batch is one flat row. `schema` names the columns' axes, and is by default the batch's own.
        """
        if self.has_own_mask:
            raise HfpadError("This batch cannot be split: its attention mask is not one value for each token.")
        schema = schema or getattr(batch, "schema", None) or Schema()
        arrays = {name: _as_array(values) for name, values in batch.items()}
        rest = {name: values for name, values in arrays.items() if not (self.is_flat and name in BOUNDARY_KEYS)}
        columns, parts = columns_of(rest, schema, self.is_real.reshape(self._shape)), []
        for part in self._parts(groups):
            taken = part.take(rest, columns)
            if self.is_flat:
                self._mark_boundaries(taken, arrays, part.sequences, schema)
            are_lists = (name for name in taken if isinstance(batch.get(name), list | tuple))
            parts.append(taken | {name: taken[name].tolist() for name in are_lists})
        return parts

    def of_part(self, part: Mapping[str, Any], group: Sequence[int]) -> BatchLayout:
        """The layout of the part that `split` made of a group, with what only this one knows of its media."""
        own, sequences = layout_of(part), self._parts([group])[0].sequences
        media = [self.media[sequence] for sequence in sequences] if self.media else []
        sizes = {name: each[sequences] for name, each in self.sizes.items()}
        return replace(own, sizes=sizes, media=media) if any(media) else own

    def join(
        self,
        outputs: Sequence[Any],
        groups: Sequence[Sequence[int]],
        *,
        per: Axis = "token",
        column: str = "",
        fill: float = 0,
    ) -> Any:
        """What a model gave for each part of a `split`, as one array or tensor in this layout, with `fill` between.

        Args:
            per: What the outputs run over.
            column: With `per="media_item"`, the column whose items they follow.
        """
        parts = self._parts(groups)
        if per == "token":
            return scattered(outputs, [part.cells for part in parts], self._shape, fill)
        if per == "media_item":
            return scattered(outputs, [(part.items(column),) for part in parts], (self.sizes[column].sum(),), fill)
        count = len(self.lengths) if self.is_flat else self._shape[0]
        return scattered(outputs, [(part.entries[count],) for part in parts], (count,), fill)

    @property
    def _shape(self) -> tuple[int, ...]:
        rows, width = self.is_real.shape
        return (rows // self.choices, self.choices, width) if self.choices else (rows, width)

    def _parts(self, groups: Sequence[Sequence[int]]) -> list[Part]:
        by_example = Ragged.from_lengths(np.argsort(self.examples, kind="stable"), np.bincount(self.examples))
        tokens, parts = self.columns if self.is_flat else None, []
        for group in map(np.asarray, groups):
            if not len(group) or group.min() < 0 or group.max() >= len(by_example):
                raise HfpadError(f"A part needs some of the examples 0 to {len(by_example) - 1}, not {cite(group)}.")
            sequences = by_example.take(group).values
            rows = self.rows[sequences]
            if tokens is not None:
                cells: tuple[Any, ...] = rows.repeat(self.lengths[sequences])[None], tokens.take(sequences).values[None]
                entries = {len(self.is_real): rows, len(self.lengths): sequences}
            else:
                used = np.flatnonzero(self.is_real[rows].any(0))
                window = slice(int(used[0]), int(used[-1]) + 1) if len(used) else slice(0, None)
                cells = (group, slice(None), window) if self.choices else (rows, window)
                entries = {self._shape[0]: cells[0]}
            # With choices, a column of another axis has its sizes by example.
            parts.append(Part(group if self.choices else sequences, cells, entries, self.sizes))
        return parts

    def _mark_boundaries(
        self, part: dict[str, Any], whole: Mapping[str, Any], sequences: Array, schema: Schema
    ) -> None:
        """Say where a flat part's sequences begin, by the keys that said it in the whole batch."""
        lengths = self.lengths[sequences]
        inputs, numbers = BatchLayout.flat(lengths).model_inputs(), np.arange(len(lengths)).repeat(lengths)[None]
        marks = {name: inputs[name] for name in FLAT_KEYS} | {
            "seq_idx": numbers.astype(np.int32),
            SEQ_LENGTHS: lengths[None],
        }
        if whole.get("attention_mask") is not None and whole["attention_mask"].max() > 1:
            marks["attention_mask"] = numbers + 1
        part |= {name: _like(whole[name], values) for name, values in marks.items() if whole.get(name) is not None}
        if "cu_seq_lens_q" not in part and len(layout_of(part).lengths) != np.count_nonzero(lengths):
            # Position ids show no boundary between sequences such as 0 1 and 5 6.
            part |= {name: _like(part["position_ids"], inputs[name]) for name in FLAT_KEYS}
        if np.shape(part.get("labels", ())) == numbers.shape and schema.loss != "tokens":
            # The label of a row's first token was never predicted, and must not be from the sequence now before it.
            was_first = (np.diff(self.rows, prepend=-1) > 0)[sequences] & (lengths > 0) & (lengths.cumsum() > lengths)
            part["labels"][0, offsets_of(lengths)[:-1][was_first]] = IGNORE


def _as_array(values: Any) -> Any:
    """A list as an array of its Python objects. Anything else stays as it is."""
    if not isinstance(values, list | tuple):
        return values
    return np.array(values, object) if all(isinstance(row, list) for row in values) else np.fromiter(values, object)


def _like(other: Any, values: Any) -> Any:
    """An array as a tensor on the other's device, if that is one."""
    return convert(values, "pt").to(other.device) if is_tensor(other) and isinstance(values, np.ndarray) else values


def layout_of(batch: Mapping[str, Any]) -> BatchLayout:
    """The layout of a batch, of the keywords of a model call, or of one row. Keys that are None count as absent.

    Anyone may change a batch's tensors, so the keys are always read. The layout that a `Batch` was made with knows
    more than they say, such as which windows are one example, and is returned as long as they agree with it.
    A batch with no ids, embeddings or mask has rows of width 0.
    """
    given = {name: value for name, value in batch.items() if value is not None}
    shape, mask = _token_shape(given), given.get("attention_mask")
    has_own_mask = mask is not None and tuple(np.shape(mask)) != shape
    mask = np.ones(shape, bool) if mask is None or has_own_mask else to_numpy(mask)
    mask = mask.reshape(math.prod(shape[:-1]), shape[-1])
    is_real = mask != 0

    lengths, rows = is_real.sum(1), np.arange(len(mask))
    if len(inner := _inner_starts(given, shape, mask, is_real, offsets := offsets_of(lengths))):
        rows = np.sort(np.append(rows, offsets.searchsorted(inner, "right") - 1))
        lengths = np.diff(np.sort(np.append(offsets, inner)))
    choices, is_flat = shape[1] if len(shape) == 3 else 0, len(inner) > 0 or "cu_seq_lens_q" in given
    examples = rows // choices if choices else np.arange(len(rows))
    made = getattr(batch, "made_layout", None)
    is_same_kind = made and (made.is_flat, made.choices, made.has_own_mask) == (is_flat, choices, has_own_mask)
    if made and is_same_kind and np.array_equal(made.lengths, lengths) and np.array_equal(made.is_real, is_real):
        return made
    return BatchLayout(is_real, lengths, rows, examples, is_flat, choices, has_own_mask)


def _token_shape(given: Mapping[str, Any]) -> tuple[int, ...]:
    """The shape of a value for each token: (width,), (rows, width) or (examples, choices, width)."""
    try:
        for name, axes in (("input_ids", None), ("inputs_embeds", -1), ("attention_mask", None)):
            if name in given and (shape := tuple(np.shape(given[name]))[:axes]):
                return shape
    except ValueError:
        raise HfpadError(f"The rows of {name!r} differ in length, so this is no batch. Collate them first.") from None
    return next((len(value) for value in given.values() if getattr(value, "ndim", 0)), 0), 0


def _inner_starts(
    given: Mapping[str, Any], shape: tuple[int, ...], mask: Array, is_real: Array, offsets: Array
) -> Array:
    """Where the second and later sequences of rows begin, counted in real tokens, as the rows' `offsets` are.

    The first of these that the batch has decides:
    1. `cu_seq_lens_q`.
    2. `seq_lengths`, a list for each row.
    3. A number for each token's sequence, in `seq_idx` or in the mask.
    4. Position ids that fall back to their row's first, or below it, on every axis that they have.
    """
    counts = offsets[1:] - offsets[:-1]

    def inner(starts: Array) -> Array:
        begins = np.zeros(offsets[-1] + 1, bool)
        begins[starts], begins[offsets] = True, False
        return begins.nonzero()[0]

    if "cu_seq_lens_q" in given:
        return inner(_declared_bounds(to_numpy(given["cu_seq_lens_q"]).ravel(), is_real))
    if SEQ_LENGTHS in given:
        lists = given[SEQ_LENGTHS] if len(shape) > 1 else [given[SEQ_LENGTHS]]
        cuts = [to_numpy(sizes).cumsum()[:-1].clip(0, counts[row]) + offsets[row] for row, sizes in enumerate(lists)]
        return inner(np.concatenate([offsets, *cuts]).astype(np.int64))
    has_numbers = "seq_idx" in given and np.shape(given["seq_idx"]) == shape
    if has_numbers or (mask.dtype.kind in "iu" and mask.max(initial=0) > 1):
        numbers = to_numpy(given["seq_idx"]).reshape(mask.shape) if has_numbers else mask
        if len(starts := inner(np.diff(numbers[is_real]).nonzero()[0] + 1)):
            return starts
    positions = to_numpy(given.get("position_ids", ()))
    if not offsets[-1] or positions.shape[-len(shape) :] not in (shape, (1, *shape[1:]), shape[-1:]):
        return offsets[:0]
    if positions.shape != shape:
        positions = np.broadcast_to(positions, np.broadcast_shapes(positions.shape, shape))
    axes = positions.reshape(-1, mask.size).compress(is_real.ravel(), 1)
    falls = inner(np.flatnonzero((axes[:, 1:] <= axes[:, :-1]).all(0)) + 1)
    return falls[(axes[:, falls] <= axes[:, offsets[offsets.searchsorted(falls, "right") - 1]]).all(0)]


def _declared_bounds(bounds: Array, is_real: Array) -> Array:
    """`cu_seq_lens_q`, counted in real tokens. Some collators count the padding too."""
    total = is_real.sum()
    if len(bounds) < 2 or bounds[0] or bounds[-1] not in (total, is_real.size) or np.diff(bounds).min() < 0:
        raise HfpadError(
            f"cu_seq_lens_q does not describe this batch of {total:,} tokens. "
            "Nothing may add tokens to a flat batch or split it, as prompt tuning and DataParallel do."
        )
    bounds = bounds.astype(np.int64)
    return bounds if bounds[-1] == total else offsets_of(is_real.ravel())[bounds]
