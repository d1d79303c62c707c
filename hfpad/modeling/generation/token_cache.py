"""A cache that holds the keys and values of each token once, however many rows have that token.

Each layer gathers them into the left-padded batch that transformers' own cache would give it, so the model's attention
and masks stay as they are. That is one copy in each pass, as the stock cache makes when it appends.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
import transformers
from transformers.cache_utils import DynamicLayer

from hfpad.modeling.generation.stock_setup import StockSetup, holds_nothing
from hfpad.planning.schedule import Pass


class CachedModel:
    """Runs the passes of one `Schedule` on a model, and keeps the cache between them."""

    def __init__(self, model: transformers.PreTrainedModel, setup: StockSetup, device: torch.device) -> None:
        self._model, self._device = model, device
        name = str(setup.cache_name)
        layers = [
            stock if holds_nothing(stock) else _TokenLayer(getattr(stock, "sliding_window", None))
            for stock in setup.model_inputs[name].layers
        ]
        self._layers = [layer for layer in layers if isinstance(layer, _TokenLayer)]
        self._inputs = {**setup.model_inputs, name: transformers.Cache(layers=layers), "return_dict": True}

    def __call__(self, batch: Pass) -> torch.Tensor:
        """The logits at each row's last token."""
        width = batch.writes.shape[1]
        inputs = {"input_ids": batch.ids[:, -width:], "attention_mask": batch.is_real}
        if "position_ids" in self._inputs:
            inputs["position_ids"] = np.maximum(batch.is_real.sum(1, keepdims=True) + np.arange(-width, 0), 0)
        on_device = {name: torch.tensor(each, dtype=torch.long, device=self._device) for name, each in inputs.items()}
        slots_on = cache(partial(_slots_on, batch))  # Layers share them: a copy for each would wait for the device.
        for layer in self._layers:
            layer.begin(batch, slots_on)
        return self._model(**self._inputs | on_device).logits[:, -1]


def _slots_on(batch: Pass, device: torch.device, columns: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The slots to write, and those to read for the last columns, as flat indices."""
    writes, reads = batch.writes.ravel(), batch.reads[:, -columns:].ravel()
    return torch.tensor(writes, device=device), torch.tensor(reads, device=device)


class _TokenLayer(DynamicLayer):
    """One layer's keys and values, each as `(slots, heads, size)`."""

    def __init__(self, sliding_window: int | None) -> None:
        super().__init__()
        self.is_sliding, self.sliding_window = sliding_window is not None, sliding_window
        self._stores: dict[str, torch.Tensor] = {}

    def begin(self, batch: Pass, slots_on: Callable[[torch.device, int], tuple[torch.Tensor, torch.Tensor]]) -> None:
        """Act in the next pass as a stock layer that holds all of the batch but its computed columns."""
        self._length, self._size, self._slots_on = batch.reads.shape[1] - batch.writes.shape[1], batch.slots, slots_on

    def get_seq_length(self) -> int:
        return self._length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        """How many columns of keys a pass gets, and how many before those have slid out of the window."""
        hidden = max(self._length - self.sliding_window + 1, 0) if self.sliding_window else 0
        return self._length + query_length - hidden, hidden

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        slots = self._slots_on(keys.device, self.get_mask_sizes(keys.shape[2])[0])
        self._length += keys.shape[2]
        return self._exchange("keys", keys, *slots), self._exchange("values", values, *slots)

    def _exchange(self, name: str, states: torch.Tensor, writes: torch.Tensor, reads: torch.Tensor) -> torch.Tensor:
        """Store `(rows, heads, computed columns, size)`, and return the same for all columns."""
        new = states.transpose(1, 2).flatten(0, 1)
        store = self._stores.get(name, new[:0])
        if len(store) < self._size:
            self._stores[name] = grown = new.new_empty(self._size, *new.shape[1:])
            grown[: len(store)], store = store, grown
        store.index_copy_(0, writes, new)
        return store.index_select(0, reads).unflatten(0, (len(states), -1)).transpose(1, 2)
