"""Resuming a run with the very next batch."""

from __future__ import annotations

import json
from collections.abc import Iterator
from itertools import islice, repeat
from pathlib import Path
from typing import Any

import torch
import transformers

from hfpad.errors import HfpadError, warn
from hfpad.loading.loader import Loader, unchanged
from hfpad.loading.sampler import EpochSampler

STATE_FILE = "hfpad_sampler.json"


class EpochKeeper(transformers.TrainerCallback):
    """Sets the loader's epoch, and saves with each checkpoint what a resumed run must have in common with this one.

    The Trainer itself skips the batches that were seen. Older releases forget the epoch in doing so.
    """

    def __init__(self) -> None:
        self.sampler: EpochSampler | None = None

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.sampler is not None:
            self.sampler.set_epoch(int(state.epoch or 0))

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
        if args.should_save and folder.is_dir() and self.sampler is not None:
            (folder / STATE_FILE).write_text(json.dumps(self.sampler.state_dict()), encoding="utf-8")

    def follow(self, loader: Loader, checkpoint: str | Path | None, micro_batches: int) -> Any:
        """The loader to train on. With a checkpoint, it gives the batches that the saved run would have gone on to."""
        self.sampler = loader.batch_sampler if isinstance(loader.batch_sampler, EpochSampler) else None
        if checkpoint is None:
            return loader
        if loader.num_workers and not loader.in_order:
            warn("With dataloader_in_order=False, the resumed epoch may repeat and miss a few batches.")
        if self.sampler is None:
            steps = transformers.TrainerState.load_from_json(Path(checkpoint, "trainer_state.json")).global_step
            stream = _ResumedStream(loader, steps, micro_batches)
            return torch.utils.data.DataLoader(
                stream, batch_size=None, collate_fn=unchanged, generator=torch.Generator()
            )
        if (path := Path(checkpoint, STATE_FILE)).is_file():
            try:
                self.sampler.load_state_dict({**json.loads(path.read_bytes()), "epoch": 0, "batch": 0})
            except ValueError as error:
                advice = "To start the epoch afresh, set ignore_data_skip=True."
                raise HfpadError(f"Cannot resume from {checkpoint}. {error} {advice}") from None
        return loader


class _ResumedStream(torch.utils.data.IterableDataset[Any]):
    """A stream's batches after so many optimizer steps, which may have taken several passes over it.

    The Trainer skips `steps x micro_batches` items of the first pass alone. So it is given that many blanks to skip,
    and the steps are counted off here, where a pass that ends makes a short step.
    """

    def __init__(self, loader: Loader, steps: int, micro_batches: int) -> None:
        self._loader = loader
        self._steps = steps
        self._micro_batches = micro_batches

    def __iter__(self) -> Iterator[Any]:
        steps, self._steps = self._steps, 0
        yield from repeat({}, steps * self._micro_batches)
        while True:
            batches, steps_before = iter(self._loader), steps
            while step := list(islice(batches, self._micro_batches)):
                if not steps:
                    yield from step
                    yield from batches
                    return
                steps -= 1
            if steps == steps_before:  # The stream is empty.
                return
