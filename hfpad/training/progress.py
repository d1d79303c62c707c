"""Measuring what a training run spends on padding, and saves by sharing prefixes."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


def size_of(batch: Mapping[str, Any], *, skips_padding: bool) -> tuple[int, int]:
    """A batch's real tokens, and the cells that the model works on."""
    if "cu_seq_lens_q" in batch:
        cells = int(batch["cu_seq_lens_q"][-1])
        real = getattr(batch, "real_tokens", None) or cells
    elif "attention_mask" in batch:
        real = int(batch["attention_mask"].sum())
        cells = real if skips_padding else batch["attention_mask"].numel()
    else:
        return 0, 0
    return 0 if getattr(batch, "is_filler", False) else real, cells


@dataclass
class Meter:
    """Real tokens, padded cells, and the tokens that rows borrowed from others, over all ranks since some moment."""

    real: int = 0
    cells: int = 0
    borrowed: int = 0
    started: float = field(default_factory=time.perf_counter)

    def add(self, real: int, cells: int, borrowed: int) -> None:
        self.real, self.cells, self.borrowed = self.real + real, self.cells + cells, self.borrowed + borrowed

    def logs(self, *, shares_prefixes: bool) -> dict[str, float]:
        if not self.cells:
            return {}
        speed = self.real / (time.perf_counter() - self.started)
        logs = {"padding_share": round(1 - self.real / self.cells, 4), "real_tokens_per_second": round(speed, 1)}
        if shares_prefixes:
            logs["computed_share"] = round(1 - self.borrowed / max(self.real, 1), 4)
        return logs
