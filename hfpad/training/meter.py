"""Measuring what a training run spends on padding, and saves by sharing prefixes."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import transformers

from hfpad.batches.layout import BOUNDARY_KEYS, layout_of
from hfpad.modeling.facts.model_facts import find_model
from hfpad.modeling.padding_free.flattening import shares_prefixes
from hfpad.modeling.padding_free.prefix_sharing import borrowed_tokens
from hfpad.training.placement import runs_flat, skipping_padding


def is_sharing(trainer: transformers.Trainer) -> bool:
    return find_model(trainer.model) is not None and shares_prefixes(trainer.model)


def tokens_of(trainer: transformers.Trainer, batch: Mapping[str, Any]) -> tuple[int, int, int]:
    """What the `Meter` counts of a batch: its real tokens, its cells, and the tokens that rows borrow."""
    borrowed = 0
    if is_sharing(trainer):
        with skipping_padding(trainer.model):
            borrowed = borrowed_tokens(trainer.model, batch)
    return *size_of(batch, skips_padding=runs_flat(trainer)), borrowed


def size_of(batch: Mapping[str, Any], *, skips_padding: bool) -> tuple[int, int]:
    """A batch's real tokens, and the cells that the model works on."""
    if not batch.keys() & {"attention_mask", "position_ids", *BOUNDARY_KEYS}:  # Nothing says which tokens are real.
        return 0, 0
    is_real = layout_of(batch).is_real
    unmasked = int(is_real.sum())
    real = 0 if getattr(batch, "is_filler", False) else getattr(batch, "real_tokens", None) or unmasked
    return real, unmasked if skips_padding else is_real.size


def countable(batch: Mapping[str, Any], tokens_seen: str) -> Mapping[str, Any]:
    """A batch with a mask whose sum is its real tokens, for `include_num_input_tokens_seen="non_padding"`.

    The Trainer would count a filler's tokens, and in a flat batch skip each EOS that is also the pad id.
    """
    is_counted = tokens_seen == "non_padding" and isinstance(batch, Mapping)
    if is_counted and (getattr(batch, "is_filler", False) or layout_of(batch).is_flat):
        return {**batch, "attention_mask": torch.tensor(size_of(batch, skips_padding=False)[0])}
    return batch


class Meter:
    """Running totals over all ranks: real tokens, cells, tokens that rows borrowed from others, and seconds."""

    def __init__(self) -> None:
        self._totals = np.array([0, 0, 0, -time.perf_counter()])  # The clock is added at each reading.
        self._last_read = dict.fromkeys(("loss", "train_loss"), np.zeros(4))

    def add(self, tokens: Sequence[float]) -> None:
        self._totals[:3] += tokens

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._totals[3] -= time.perf_counter() - started

    def write_to(self, logs: dict[str, float], *, shares_prefixes: bool) -> None:
        """Beside a `loss`, log the figures since the last one; beside the `train_loss`, those of the whole run."""
        now = self._totals + np.array([0, 0, 0, time.perf_counter()])
        for key in self._last_read.keys() & logs.keys():
            real, cells, borrowed, seconds = (now - self._last_read[key]).tolist()
            self._last_read[key] = now
            if cells:
                logs.update(padding_share=round(1 - real / cells, 4), real_tokens_per_second=round(real / seconds, 1))
                if shares_prefixes:
                    logs["computed_share"] = round(1 - borrowed / max(real, 1), 4)
