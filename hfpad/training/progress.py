"""Measuring what a training run spends on padding."""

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
    """Real tokens and padded cells, over all ranks, since some moment."""

    real: int = 0
    cells: int = 0
    started: float = field(default_factory=time.perf_counter)

    def logs(self) -> dict[str, float]:
        if not self.cells:
            return {}
        speed = self.real / (time.perf_counter() - self.started)
        return {"padding_share": round(1 - self.real / self.cells, 4), "real_tokens_per_second": round(speed, 1)}
