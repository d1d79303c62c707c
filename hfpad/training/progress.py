"""Keeping a training run's place in its data, and measuring what it spends on padding."""

from __future__ import annotations

import json
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import transformers

from hfpad.errors import HfpadError
from hfpad.loading.loader import Loader
from hfpad.loading.sampler import EpochSampler

STATE_FILE = "hfpad_sampler.json"


class EpochKeeper(transformers.TrainerCallback):
    """Sets the loader's epoch, and saves with each checkpoint what a resumed run must have in common with this one.

    The Trainer itself skips the batches that were seen. Older releases forget the epoch in doing so.
    """

    def __init__(self) -> None:
        self.loader: Loader | None = None

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.loader is not None:
            self.loader.set_epoch(int(state.epoch or 0))

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
        if args.should_save and folder.is_dir() and (sampler := self._sampler):
            (folder / STATE_FILE).write_text(json.dumps(sampler.state_dict()), encoding="utf-8")

    def check(self, checkpoint: str | Path) -> None:
        """Refuse a checkpoint whose batches were not those of this run."""
        path, sampler = Path(checkpoint, STATE_FILE), self._sampler
        if sampler and path.is_file():
            try:
                sampler.load_state_dict({**json.loads(path.read_bytes()), "epoch": 0, "batch": 0})
            except ValueError as error:
                advice = "To start the epoch afresh, set ignore_data_skip=True."
                raise HfpadError(f"Cannot resume from {checkpoint}. {error} {advice}") from None

    @property
    def _sampler(self) -> EpochSampler | None:
        sampler = getattr(self.loader, "batch_sampler", None)
        return sampler if isinstance(sampler, EpochSampler) else None


def size_of(batch: Mapping[str, Any], *, skips_padding: bool) -> tuple[int, int]:
    """A batch's real tokens, and the cells that the model works on."""
    if "cu_seq_lens_q" in batch:
        real = cells = int(batch["cu_seq_lens_q"][-1])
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
