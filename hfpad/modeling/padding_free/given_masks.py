"""Masks that a model made for a padded batch, as for an image whose tokens all see each other, on a flat row."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
import torch

from hfpad.arrays.ragged import Array, Ragged
from hfpad.batches.layout import BatchLayout
from hfpad.modeling.padding_free.attention import SegmentMasks
from hfpad.modeling.padding_free.segments import Segments


class GivenMasks(SegmentMasks):
    """Each sequence's part of a mask of `(rows, 1, width, width)`, for a layout with one sequence a row."""

    are_plain = False

    def __init__(self, segments: Segments, mask: torch.Tensor, layout: BatchLayout) -> None:
        self.segments = segments
        self._mask, self._columns = mask.expand(len(layout.lengths), -1, -1, -1), layout.columns

    @cached_property
    def by_group(self) -> list[Any]:
        return [self._of(group) for group in self.segments.groups]

    def _of(self, group: Array) -> torch.Tensor:
        tree, columns, mask = self.segments.tree, self._columns, self._mask
        lengths, keys = tree.lengths[group, None], np.arange(tree.lengths[group[0]])
        queries = tree.shared[group, None] + np.arange(tree.own[group[0]])
        # As in `Rectangles`, padding repeats a sequence's last token.
        queries_at, keys_at = (
            columns.values[columns.starts[group, None] + np.minimum(each, lengths - 1)] for each in (queries, keys)
        )
        places = (group[:, None, None], queries_at[:, :, None], keys_at[:, None], (keys >= lengths)[:, None])
        *cells, is_padding = (torch.from_numpy(each).to(mask.device) for each in places)
        hidden = torch.finfo(mask.dtype).min if mask.is_floating_point() else False
        return mask[:, 0][tuple(cells)].masked_fill(is_padding, hidden)[:, None]


def tokens_ahead(mask: torch.Tensor, layout: BatchLayout) -> Array:
    """For each real token, how many of those after it it attends to."""
    allowed = mask[:, 0] == 0 if mask.is_floating_point() else mask[:, 0]
    return np.broadcast_to(allowed.triu(1).sum(-1).cpu().numpy(), layout.is_real.shape)[layout.is_real]


def without_torn_blocks(shared: Array, ahead: Ragged) -> Array:
    """Shorten each borrowed prefix until none of its tokens attends beyond it."""
    shared = shared.copy()
    for row in np.flatnonzero(shared).tolist():
        places = np.arange(shared[row])
        is_whole = np.maximum.accumulate(places + ahead[row][: shared[row]]) == places
        shared[row] = np.flatnonzero(is_whole).max(initial=-1) + 1
    return shared
