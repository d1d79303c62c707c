"""Which tokens each forward pass of generation computes, and where the cache keeps them.

The cache has a numbered slot for each token, and a row is a list of slots. Rows that begin alike list the same ones.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from hfpad.arrays.ragged import Array, Ragged, real_cells
from hfpad.planning.prefix_trees import plan_prefixes

NO_SLOT = 0
"""Of a token that is not in the cache. Padding is written to this slot, and nothing reads it."""

_MOST_PADDING = 1 / 8  # of a prefill pass's real tokens
_MOST_REPEATED = 1 / 64  # of a pass's tokens: a cached prefix as short as a BOS is computed again
_REFILL_AT = 3 / 4  # A prefill stops all rows, so it waits until only this share of them is left.
_FREE_PADDING = 4096  # Attention over so many padded keys costs less than another pass.


@dataclass(frozen=True)
class Capacity:
    """What may be in flight. One row is let in whatever its size.

    Attributes:
        rows: The most rows.
        tokens: The most slots, counting those that the rows may yet fill.
        cells: The most that `rows x longest row` may come to: one layer at a time has its keys in that shape.
        prefill_tokens: The most tokens in one pass over several prompts.
        idle_tokens: How much padding takes this device less time than another pass would.
    """

    rows: int
    tokens: float
    cells: float
    prefill_tokens: int
    idle_tokens: int = 0


@dataclass(frozen=True, eq=False)
class Pass:
    """One forward pass: rows padded on the left, of which the last columns are computed and the others are cached.

    Here the first row computes `c d`, and the second `e`. Its `b` fills the batch, and is not kept.

        ids   a b c d     reads  1 2 3 4     writes  3 4
              . a b e            . 1 2 5             0 5

    Attributes:
        ids, reads: Each row's tokens, and their slots. Padding repeats its first, so nothing comes from another row.
        writes: The slots for the computed columns.
        slots: How many the cache must have.
    """

    ids: Array
    reads: Array
    is_real: Array
    writes: Array
    slots: int


class Schedule:
    """Takes rows from waiting to running to finished. `passes` and `advance` take turns, until no row is left.

    1. Waiting rows are let in while there is room, with those that begin alike next to each other.
    2. Prefill computes the tokens of their prefix tree that the cache lacks. A row's last token is left for step 3,
       so prefill needs no logits, and rows that are equal, or end inside another, are nothing special.
    3. A step computes the last token of each running row, which then gets another, or finishes and frees its slots.

    Args:
        rows: The prompts, one for each sample.
        growth: The most tokens that each may get.
    """

    def __init__(self, rows: Ragged, growth: Array, capacity: Capacity) -> None:
        self._rows, self._capacity = rows, capacity
        self._lengths, self._widths = rows.lengths.copy(), rows.lengths + growth - 1  # The last token is never read.
        tree = plan_prefixes(rows.slice(0, rows.lengths - 1))
        self._nodes = tree.sources
        self._node_slots = np.full(len(tree.computed), NO_SLOT)
        self._node_users = np.zeros(len(tree.computed), np.int64)
        self._waiting = deque(tree.longest_first().tolist())
        self.running: list[int] = []
        self._ids: dict[int, Array] = {}  # These two are for running rows, with room to grow.
        self._slots: dict[int, Array] = {}
        self._free: list[int] = []
        self._size = NO_SLOT + 1
        self._reserved = self._most_reserved = 0
        self._refill_at = 0.0

    def __bool__(self) -> bool:
        return bool(self.running or self._waiting)

    @property
    def cells(self) -> int:
        """What the running rows count for in `Capacity.cells`."""
        return len(self.running) * int(self._widths[self.running].max())

    def passes(self) -> Iterator[Pass]:
        """The prefill passes of any rows that are let in, and then a step of all that are `running`."""
        if self._waiting and len(self.running) <= self._refill_at:
            admitted = self._admit()
            self._refill_at = _REFILL_AT * len(self.running) if admitted else len(self.running) - 1
            yield from self._prefill(admitted)
        lengths = self._lengths[self.running]
        for row, length, slot in zip(self.running, lengths, self._take_slots(len(lengths)), strict=True):
            self._slots[row][length - 1] = slot
        yield self._pass(self.running, lengths, np.ones_like(lengths))

    def advance(self, tokens: Sequence[int | None]) -> None:
        """Give each running row its next token, or None if it has finished."""
        for row, token in zip(self.running, tokens, strict=True):
            if token is None:
                self._release(row)
            else:
                self._ids[row][self._lengths[row]] = token
                self._lengths[row] += 1
        self.running = [row for row in self.running if row in self._ids]

    def _admit(self) -> list[int]:
        before = len(self.running)
        while self._waiting and (not self.running or self._fits(self._waiting[0])):
            self.running.append(row := self._waiting.popleft())
            self._reserved += self._slots_needed_by(row)
            self._node_users[self._nodes[row]] += 1
            self._ids[row] = np.resize(self._rows[row], self._widths[row]).astype(np.int64)
            self._slots[row] = np.full(self._widths[row], NO_SLOT)
        self._most_reserved = max(self._most_reserved, self._reserved)
        if len(self.running) > before:  # A finished row's prefix has been kept until now, for those that follow it.
            unused = (self._node_users == 0) & (self._node_slots != NO_SLOT)
            self._free += self._node_slots[unused].tolist()
            self._node_slots[unused] = NO_SLOT
        return self.running[before:]

    def _fits(self, row: int) -> bool:
        widths, capacity = self._widths[[*self.running, row]], self._capacity
        return bool(
            len(widths) <= capacity.rows
            and self._reserved + self._slots_needed_by(row) <= capacity.tokens
            and len(widths) * widths.max() <= min(capacity.cells, 2 * widths.sum() + _FREE_PADDING)
        )

    def _slots_needed_by(self, row: int) -> int:
        """A row's tokens, with those to come, less those that a running row has too."""
        return int(self._widths[row] - np.count_nonzero(self._node_users[self._nodes[row]]))

    def _release(self, row: int) -> None:
        nodes = self._nodes[row]
        self._node_users[nodes] -= 1
        self._reserved -= self._slots_needed_by(row)
        self._free += self._slots.pop(row)[len(nodes) : self._lengths[row]].tolist()
        del self._ids[row]

    def _prefill(self, rows: list[int]) -> Iterator[Pass]:
        """Passes that each take the row which lacks most, and the others that lack nearly as much.

        A token that one row of a pass computes is lacking in no other: a layer writes all its keys before it reads.
        """
        lacking = rows
        while lacking := sorted(filter(self._count_lacking, lacking), key=self._count_lacking, reverse=True):
            width, taken = self._count_lacking(lacking[0]), dict[int, int]()
            for row in lacking:
                count, size = self._count_lacking(row), width * (len(taken) + 1)
                is_dense = size <= (1 + _MOST_PADDING) * (sum(taken.values()) + count) + self._capacity.idle_tokens
                if not taken or (count and is_dense and size <= self._capacity.prefill_tokens):
                    self._node_slots[self._nodes[row][-count:]] = self._take_slots(count)
                    self._look_up_prefix(row)
                    taken[row] = count
            yield self._pass([*taken], self._lengths[[*taken]] - 1, np.array([*taken.values()]))
        for row in rows:
            self._look_up_prefix(row)

    def _count_lacking(self, row: int) -> int:
        return int(np.count_nonzero(self._node_slots[self._nodes[row]] == NO_SLOT))

    def _look_up_prefix(self, row: int) -> None:
        self._slots[row][: len(self._nodes[row])] = self._node_slots[self._nodes[row]]

    def _take_slots(self, count: int) -> list[int]:
        """Free slots. The cache grows by doubling, but never past the most that rows have reserved."""
        if (short := count - len(self._free)) > 0:
            size = min(2 * (self._size + short), self._most_reserved + 1)
            self._free[:0] = range(size - 1, self._size - 1, -1)
            self._size = size
        return [self._free.pop() for _ in range(count)]

    def _pass(self, rows: list[int], lengths: Array, counts: Array) -> Pass:
        """The pass over the first `lengths` tokens of some rows, which computes the last `counts` of those."""
        is_real, width = real_cells(lengths, int(lengths.max()), "left"), int(counts.max())
        if is_real.all() and is_real.shape[1] <= (1 + _MOST_REPEATED) * counts.min():
            width = is_real.shape[
                1
            ]  # With nothing cached before it, a pass needs no mask, and skips half of attention.
        ids, reads = np.empty((2, *is_real.shape), np.int64)
        for table, values in ((ids, self._ids), (reads, self._slots)):
            for line, row, length in zip(table, rows, lengths.tolist(), strict=True):
                line[:-length], line[-length:] = values[row][0], values[row][:length]
        writes = np.where(real_cells(counts, width, "left"), reads[:, -width:], NO_SLOT)
        return Pass(ids, reads, is_real, writes, self._size)
