"""Where the sequences of a flat row lie, and how they are regrouped for layers that must see each one alone."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from hfpad.arrays.convert import upload
from hfpad.arrays.ragged import Array, Ragged, offsets_of
from hfpad.planning.prefix_trees import PrefixTree

# What one more call costs, on a CPU and on an accelerator. Less padding than this is cheaper than the call.
_ATTENTION_CALL_IN_SCORES = (32**2, 256**2)
_MIXER_CALL_IN_TOKENS = (8, 128)


class Rectangles:
    """Groups of sequences as right-padded batches.

        tokens [[0, 1, 2], [3], [4, 5]], groups [[0, 2], [1]]  ->  0 1 2    3
                                                                   4 5 5

    Padding repeats a token of its own sequence, so that not even a NaN can cross over.

    Args:
        tokens: For each sequence, where its tokens are in the flat row.
        groups: The sequences of each batch, longest first.
    """

    def __init__(self, tokens: Ragged, groups: Sequence[Array], device: torch.device) -> None:
        lengths, cells, is_real = tokens.lengths, [], []
        self.shapes = [(len(group), int(lengths[group[0]])) for group in groups]
        for group, (_, width) in zip(groups, self.shapes, strict=True):
            columns, ends = np.arange(width), lengths[group, None]
            cells.append((tokens.starts[group, None] + np.minimum(columns, ends - 1)).ravel())
            is_real.append((columns < ends).ravel())
        self._tokens, self._real = tokens.values[np.concatenate(cells)], np.flatnonzero(np.concatenate(is_real))
        self._there = upload(self._tokens, device)

    @cached_property
    def _back(self) -> torch.Tensor:
        return upload(self._real[np.argsort(self._tokens[self._real], kind="stable")], self._there.device)

    def split(self, flat: torch.Tensor) -> list[torch.Tensor]:
        """`(tokens, ...)` to a `(rows, width, ...)` for each group."""
        # One gather and one split: a slice for each sequence would give each a gradient the size of the whole row.
        parts = flat.index_select(0, self._there.to(flat.device)).split([rows * width for rows, width in self.shapes])
        return [part.unflatten(0, shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def join(self, parts: Sequence[torch.Tensor]) -> torch.Tensor:
        """The reverse of `split`."""
        return torch.cat([part.flatten(0, 1) for part in parts]).index_select(0, self._back.to(parts[0].device))


@dataclass(frozen=True, eq=False)
class Segments:
    """The sequences of a flat row.

    Attributes:
        tree: What they share. The row holds only each sequence's own tokens: those are its queries, while its keys are
            all its tokens, wherever they lie.
        may_fuse: Whether torch's variable-length kernel may be used where it applies.
        rescales: Whether one is so long that a rotary embedding takes other frequencies for it. Nothing is shared.
    """

    tree: PrefixTree
    device: torch.device
    may_fuse: bool = False
    rescales: bool = False

    @cached_property
    def shares(self) -> bool:
        return bool(self.tree.shared.any())

    @cached_property
    def bounds(self) -> torch.Tensor:
        """Where each sequence's queries start, and where the last one's stop."""
        return self._on_device(offsets_of(self.tree.own[self._active]))

    @cached_property
    def longest(self) -> tuple[int, int]:
        """The most queries that a sequence has, and the most keys."""
        return int(self.tree.own.max()), int(self.tree.lengths.max())

    @cached_property
    def all_keys(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The place in the row of each key, one sequence after another; and the bounds of each sequence's keys."""
        keys = self.tree.sources.take(self._active)
        return self._on_device(keys.values), self._on_device(keys.offsets)

    @cached_property
    def numbers(self) -> torch.Tensor:
        """`seq_idx`: for each token of the row, its sequence."""
        return self._on_device(self._tokens.row_numbers())[None]

    @cached_property
    def groups(self) -> list[Array]:
        """The sequences of each call to attention. Those with no shared prefix need no mask, and go apart."""
        tree, cost = self.tree, _ATTENTION_CALL_IN_SCORES[self.device.type != "cpu"]
        borrows = tree.shared[self._active] > 0
        kinds = self._active[~borrows], self._active[borrows]
        return [rows[group] for rows in kinds for group in _group(tree.own[rows], tree.lengths[rows], cost)]

    @cached_property
    def queries(self) -> Rectangles:
        return Rectangles(self._tokens, self.groups, self.device)

    @cached_property
    def keys(self) -> Rectangles:
        return Rectangles(self.tree.sources, self.groups, self.device) if self.shares else self.queries

    @cached_property
    def for_mixers(self) -> Rectangles:
        lengths, cost = self.tree.lengths, _MIXER_CALL_IN_TOKENS[self.device.type != "cpu"]
        return Rectangles(self._tokens, _group(lengths, np.ones_like(lengths), cost), self.device)

    @cached_property
    def _active(self) -> Array:
        """The sequences with any token of their own."""
        return np.flatnonzero(self.tree.own)

    @cached_property
    def _tokens(self) -> Ragged:
        return Ragged.from_lengths(np.arange(self.tree.own.sum()), self.tree.own)

    def _on_device(self, values: Array) -> torch.Tensor:
        return upload(values.astype(np.int32), self.device)


def _group(heights: Array, widths: Array, call_cost: int) -> list[Array]:
    """Group rectangles, largest first. One joins a group if it fits, and its padding costs less than another call."""
    areas, groups = heights * widths, []
    rest = np.argsort(-areas, kind="stable")
    while len(rest):
        first = rest[0]
        joins = (heights[rest] <= heights[first]) & (widths[rest] <= widths[first])
        joins &= areas[rest] >= areas[first] - call_cost
        groups.append(rest[joins])
        rest = rest[~joins]
    return groups


running: ContextVar[Segments | None] = ContextVar("hfpad_segments", default=None)
"""The Segments of the flat forward pass in progress. Layers get them in their masks."""
