"""Which piece of which sequence goes where, when a dataset is packed."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from itertools import pairwise
from typing import Literal

import numpy as np

from hfpad.arrays.ragged import Array, offsets_of, ranges
from hfpad.errors import HfpadError, RowError, check_choice, check_int, cite
from hfpad.planning.bin_packing import check_filled, plan_packs
from hfpad.settings import Settings

TooLong = Literal["error", "split", "cut"]


@dataclass(frozen=True, eq=False)
class Pieces:
    """Packed row `i` holds pieces `bounds[i]` up to `bounds[i + 1]`. A piece is `lengths` tokens of sequence `source`,
    from token `starts` on."""

    source: Array
    starts: Array
    lengths: Array
    bounds: Array

    def __len__(self) -> int:
        return len(self.bounds) - 1

    @property
    def row_lengths(self) -> Array:
        return np.diff(offsets_of(self.lengths)[self.bounds])

    def take(self, rows: Array) -> Pieces:
        """The given packed rows, in the given order."""
        counts = self.bounds[rows + 1] - self.bounds[rows]
        chosen = ranges(self.bounds[rows], counts)
        return Pieces(self.source[chosen], self.starts[chosen], self.lengths[chosen], offsets_of(counts))

    def parts(self, tokens: int) -> Iterator[Pieces]:
        """The packed rows in order, about so many tokens at a time."""
        numbers = offsets_of(self.row_lengths)[:-1] // tokens
        for start, stop in pairwise([*np.flatnonzero(np.diff(numbers, prepend=-1)).tolist(), len(self)]):
            yield self.take(np.arange(start, stop))


@dataclass(frozen=True)
class PackRules(Settings):
    """The arguments of `pack`, which describes them."""

    max_length: int
    _: KW_ONLY
    too_long: TooLong = "error"
    max_sequences: int | None = None
    concatenate: bool = False
    shuffle: bool = True
    seed: int = 0

    def __post_init__(self) -> None:
        self._set("max_length", check_int("max_length", self.max_length))
        self._set("seed", check_int("seed", self.seed, minimum=0))
        check_choice("too_long", self.too_long, ("error", "split", "cut"))
        for name in ("concatenate", "shuffle"):
            if not isinstance(getattr(self, name), bool):
                raise HfpadError(f"{name} must be true or false, not {cite(getattr(self, name))}.")
        if self.max_sequences is not None:
            self._set("max_sequences", check_int("max_sequences", self.max_sequences))
        if self.concatenate and (self.max_sequences or self.too_long == "cut"):
            raise HfpadError("concatenate fills every row and cuts nothing. Leave out max_sequences and too_long.")

    def plan(self, lengths: Array, part: int = 0, groups: Array | None = None) -> Pieces:
        """Pack sequences of these lengths.

        Args:
            part: It tells the buffers of a stream apart, so that they shuffle apart.
            groups: For each sequence a number. Those with the same one share rows, unless `max_sequences` is set.
        """
        check_filled(lengths)
        rng = np.random.default_rng([self.seed, part])
        source = rng.permutation(len(lengths)) if self.shuffle else np.arange(len(lengths))
        pieces = self._chunked(source, lengths[source]) if self.concatenate else self._fitted(source, lengths, groups)
        return pieces.take(rng.permutation(len(pieces))) if self.shuffle else pieces

    def _fitted(self, source: Array, lengths: Array, groups: Array | None) -> Pieces:
        limit = self.max_length
        if self.too_long == "error" and (rows := np.flatnonzero(lengths > limit)).size:
            raise RowError(
                rows,
                f"has {lengths[rows[0]]:,} tokens, over max_length={limit}. Raise max_length to {lengths.max():,}, "
                "or pass too_long='split' or too_long='cut'.",
            )
        counts = -(-lengths[source] // limit) if self.too_long == "split" else np.ones_like(source)
        source, starts = np.repeat(source, counts), ranges(np.zeros_like(counts), counts) * limit
        sizes = np.minimum(lengths[source] - starts, limit)
        if groups is None or self.max_sequences:
            rows = plan_packs(sizes, limit, max_sequences=self.max_sequences)
        else:
            bundles = _bundles(groups[source], sizes, limit)
            rows = plan_packs(np.bincount(bundles, sizes).astype(np.int64), limit)[bundles]
        order = np.argsort(rows, kind="stable")
        return Pieces(source[order], starts[order], sizes[order], offsets_of(np.bincount(rows)))

    def _chunked(self, source: Array, lengths: Array) -> Pieces:
        """Lay the sequences end to end, and cut wherever one of them or a row ends."""
        offsets = offsets_of(lengths)
        row_starts = np.arange(0, offsets[-1], self.max_length)
        cuts = np.union1d(offsets[:-1], row_starts)
        owners = np.searchsorted(offsets, cuts, "right") - 1
        bounds = np.append(np.searchsorted(cuts, row_starts), len(cuts))
        return Pieces(source[owners], cuts - offsets[owners], np.diff(cuts, append=offsets[-1]), bounds)


def _bundles(groups: Array, sizes: Array, limit: int) -> Array:
    """Number the pieces so that those of a group have one number for as long as they fit in a row together.

    groups [7, 3, 7, 7] and sizes [4, 2, 4, 4], with a limit of 10 -> [0, 1, 0, 2]
    """
    latest: dict[int, int] = {}
    used: list[int] = []
    bundles = []
    for group, size in zip(groups.tolist(), sizes.tolist(), strict=True):
        if group not in latest or used[latest[group]] + size > limit:
            latest[group] = len(used)
            used.append(0)
        used[latest[group]] += size
        bundles.append(latest[group])
    return np.array(bundles, np.int64)
