"""Drawing the masks of masked language modelling."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from hfpad.arrays.ragged import Array, Ragged
from hfpad.encoding.vocabulary import Vocabulary
from hfpad.schema import IGNORE, Masking


@dataclass(frozen=True)
class MaskSeed:
    """All that a batch's masks depend on, so that they are the same in any batch, worker or rank."""

    seed: int
    epoch: int
    rows: Sequence[int]

    @classmethod
    def fresh(cls, rows: int) -> MaskSeed:
        """A seed from torch's generator, which `DataLoader` seeds differently in each worker."""
        return cls(int(torch.randint(2**62, ())), 0, range(rows))

    def unpacked(self, packs: Ragged) -> MaskSeed:
        """The seed for each sequence of packed rows."""
        return replace(self, rows=(np.array(self.rows)[packs.row_numbers()] + (packs.positions() << 40)).tolist())

    def uniform(self, purpose: int, places: Array) -> Array:
        """A number in [0, 1) for each place in each row."""
        start = np.random.SeedSequence([self.seed, self.epoch, purpose]).generate_state(1, np.uint64)
        by_row = _scrambled(start + np.array(self.rows, np.uint64))
        return (_scrambled(by_row[:, None] + places.astype(np.uint64)) >> np.uint64(11)) / 2.0**53


def mask_tokens(input_ids: Array, is_real: Array, masking: Masking, vocabulary: Vocabulary, seed: MaskSeed) -> Array:
    """Corrupt a padded batch in place, and return its labels."""
    is_text = is_real & ~vocabulary.is_control[input_ids]
    places = units = is_real.cumsum(1)
    if masking.whole_word:
        continues = vocabulary.continues_word[input_ids] & is_text
        continues[:, 1:] &= is_text[:, :-1]
        continues[:, :1] = False
        units = (is_real & ~continues).cumsum(1)
    is_chosen = is_text & (seed.uniform(0, units) < masking.probability)
    labels = np.where(is_chosen, input_ids, IGNORE)

    fate, ordinary = seed.uniform(1, units), np.flatnonzero(~vocabulary.is_control)
    is_replaced = is_chosen & (fate >= 0.9)
    input_ids[is_chosen & (fate < 0.8)] = vocabulary.mask_id
    input_ids[is_replaced] = ordinary[(seed.uniform(2, places)[is_replaced] * len(ordinary)).astype(np.int64)]
    return labels


def _scrambled(counters: Array) -> Array:
    """SplitMix64. NumPy's generators cannot give one number for each of many counters at once."""
    bits = counters * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(factor)
    return bits ^ bits >> np.uint64(31)
