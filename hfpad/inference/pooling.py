"""Pooling the hidden states of a text's windows into one vector, in each of sentence-transformers' modes."""

from __future__ import annotations

import numpy as np
import torch

from hfpad.arrays.convert import to_numpy
from hfpad.arrays.ragged import Array, Ragged
from hfpad.encoding.encoder import Encoded
from hfpad.inference.runner import Runner, require_output
from hfpad.modeling.backbone import run_backbone
from hfpad.tasks.base import Rows


def pooled_states(runner: Runner, encoded: Encoded, modes: tuple[str, ...], unpooled: int) -> Array:
    """For each text, the vectors of each mode end to end. The first `unpooled` tokens of a row are left out.

    1. Each token gets a weight, which is 0 in all windows but the one where it has the most context.
    2. Each window becomes its weighted sum, or its maximum, as its batch comes out of the model.
    3. A text's windows are added up and divided by their weights, or give their maximum.
    """
    rows, counted = Rows.of(encoded), encoded.is_in_best_window()
    is_pooled = counted.positions() >= np.minimum(unpooled, counted.lengths - 1)[counted.row_numbers()]
    weights = {
        mode: counted.like(_weights(mode, counted.like(is_pooled), counted.values & is_pooled)) for mode in modes
    }
    windows: dict[str, Array] = {}
    for chosen, cells, inputs in runner.batches(rows):
        hidden = require_output(run_backbone(runner.model, inputs), "last_hidden_state", "AutoModel")
        hidden = runner.text_columns(hidden, cells).float()
        for mode in modes:
            weight = torch.from_numpy(weights[mode].take(chosen).padded(cells, 0)).to(hidden)[:, None]
            real = hidden.masked_fill(weight.mT == 0, -torch.inf if mode == "max" else 0)  # Padding may hold NaN.
            if mode not in windows:
                windows[mode] = np.empty((len(rows.source), hidden.shape[-1]))
            windows[mode][chosen] = to_numpy(real.amax(1) if mode == "max" else (weight @ real)[:, 0])

    firsts = np.flatnonzero(np.diff(rows.source, prepend=-1))
    return np.hstack([_joined(mode, windows[mode], weights[mode].row_sums(), firsts) for mode in modes])


def _weights(mode: str, is_pooled: Ragged, is_counted: Array) -> Array:
    """Each token's weight in its text's vector. A window's first or last token stands for all that count in it."""
    if mode == "weightedmean":
        return is_counted * (is_pooled.positions() + 1)
    if mode not in ("cls", "lasttoken"):
        return is_counted.astype(np.int64)
    chosen: Array = is_pooled.offsets[1:] - (is_pooled.row_sums() if mode == "cls" else 1)
    weights = np.zeros(len(is_counted), np.int64)
    weights[chosen] = is_pooled.like(is_counted).row_sums()
    return weights


def _joined(mode: str, windows: Array, weights: Array, firsts: Array) -> Array:
    """One vector for each text, from a vector and a total weight for each window. `firsts` are the texts' first."""
    if mode == "max":
        return np.maximum.reduceat(windows, firsts)
    total = np.add.reduceat(weights, firsts)[:, None]
    return np.add.reduceat(windows, firsts) / (np.sqrt(total) if mode == "mean_sqrt_len_tokens" else total)
