"""Pooling the hidden states of a text's windows into one vector, in each of sentence-transformers' modes."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from hfpad.arrays.convert import to_numpy
from hfpad.arrays.ragged import Array, Ragged
from hfpad.batches.layout import BatchLayout
from hfpad.encoding.encoder import Encoded
from hfpad.inference.checkpoint import Checkpoint
from hfpad.inference.framing import unpooled_tokens
from hfpad.inference.layers import ALL_LAYERS, TOKENS, run_layers
from hfpad.inference.runner import Inputs, Runner, require_output
from hfpad.modeling.facts.backbone import run_backbone
from hfpad.tasks.base import Rows


def pooled_texts(runner: Runner, encoded: Encoded, checkpoint: Checkpoint) -> torch.Tensor:
    """A vector for each text, in which a token counts in the window where it has the most context."""
    rows = Rows.of(encoded)
    firsts = np.flatnonzero(np.diff(rows.source, prepend=-1))
    return _pooled(runner, rows, encoded.is_in_best_window(), firsts, checkpoint)


def pooled_rows(runner: Runner, rows: Rows, checkpoint: Checkpoint) -> torch.Tensor:
    """A vector for each window."""
    everything = rows.input_ids.like(np.ones(len(rows.input_ids.values), bool))
    return _pooled(runner, rows, everything, np.arange(len(rows.source)), checkpoint)


def _pooled(runner: Runner, rows: Rows, counted: Ragged, firsts: Array, checkpoint: Checkpoint) -> torch.Tensor:
    """For the windows from each of `firsts` to the next, the vectors of each mode end to end.

    1. Each token gets a weight, which is 0 unless it is `counted`.
    2. Each window becomes its weighted sum, or its maximum, as its batch comes out of the model.
    3. A text's windows are added up and divided by their weights, or give their maximum.
    """
    modes, unpooled = checkpoint.pooling, unpooled_tokens(checkpoint, runner.encoder)
    is_pooled = counted.positions() >= np.minimum(unpooled, counted.lengths - 1)[counted.row_numbers()]
    weights = {
        mode: counted.like(_weights(mode, counted.like(is_pooled), counted.values & is_pooled)) for mode in modes
    }

    def pool(chosen: Array, layout: BatchLayout, inputs: Inputs) -> Array:
        with runner.running("states"):
            output = run_backbone(runner.model, inputs)
        hidden, vectors = runner.text_columns(_token_states(output, checkpoint), layout), []
        for mode in modes:
            weight = torch.from_numpy(weights[mode].take(chosen).padded(layout.is_real, 0)).to(hidden)[:, None]
            real = hidden.masked_fill(weight.mT == 0, -torch.inf if mode == "max" else 0)  # Padding may hold NaN.
            vectors.append(real.amax(1) if mode == "max" else (weight @ real)[:, 0])
        return to_numpy(torch.stack(vectors))

    windows: dict[str, Array] = {}
    for chosen, _, pooled in runner.results(rows, pool):
        for mode, vectors in zip(modes, pooled, strict=True):
            if mode not in windows:
                windows[mode] = np.empty((len(rows.source), vectors.shape[-1]))
            windows[mode][chosen] = vectors

    joined = [_joined(mode, windows[mode], weights[mode].row_sums(), firsts) for mode in modes]
    return torch.from_numpy(np.hstack(joined)).float()


def _token_states(output: Any, checkpoint: Checkpoint) -> torch.Tensor:
    features = {TOKENS: require_output(output, "last_hidden_state", "AutoModel").float()}
    if checkpoint.token_layers and getattr(output, "hidden_states", None):
        features[ALL_LAYERS] = torch.stack(output.hidden_states).float()
    return run_layers(checkpoint.token_layers, features, TOKENS)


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
