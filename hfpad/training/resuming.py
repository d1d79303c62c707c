"""Resuming a run with the very next batch."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from itertools import islice, repeat
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer_utils import has_length

from hfpad.errors import HfpadError, warn
from hfpad.loading.gather import sampled_rows
from hfpad.loading.indexed import IndexedSource
from hfpad.loading.loader import Loader, unchanged
from hfpad.loading.sampler import Position, changed_run
from hfpad.storage import write_atomically

STATE_FILE = "hfpad_sampler.json"


class EpochKeeper(transformers.TrainerCallback):
    """Sets the loader's epoch, and saves with each checkpoint what a resumed run must have in common with this one.

    The Trainer itself skips the batches that were seen. Older releases forget the epoch in doing so.
    """

    loader: Loader | None = None  # None while the stock loader serves

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.loader is not None and self.loader.batch_sampler is not None:
            self.loader.set_epoch(int(state.epoch or 0))

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
        if args.should_save and folder.is_dir() and self.loader is not None and self.loader.can_resume:
            write_atomically(
                folder / STATE_FILE, json.dumps({**self.loader.state_dict(), "sample": _sample(self.loader)})
            )

    def follow(self, loader: Any, checkpoint: str | Path | None, micro_batches: int) -> Any:
        """The loader to train on. With a checkpoint, it gives the batches that the saved run would have gone on to."""
        self.loader = loader if isinstance(loader, Loader) else None
        if checkpoint is None or not Path(checkpoint, "trainer_state.json").is_file():
            return loader  # Without that file, the Trainer takes the weights and begins at step 0.
        progress = transformers.TrainerState.load_from_json(Path(checkpoint, "trainer_state.json"))
        if self.loader is None:
            _check_place(loader, checkpoint, progress, micro_batches)
            return loader
        is_stream, path = loader.batch_sampler is None, Path(checkpoint, STATE_FILE)
        if has_state := path.is_file():
            with _resuming_from(checkpoint):
                loader.load_state_dict(state := json.loads(path.read_bytes()))
                if state.get("sample") not in (None, _sample(loader)):
                    raise changed_run("other data")
        elif is_stream or progress.epoch % 1:
            warn(
                f"{checkpoint} has no {STATE_FILE}, so hfpad cannot verify that the data and its order are the saved "
                "run's. If they may differ, as after the stock Trainer, set ignore_data_skip=True."
            )
        if not is_stream:
            _check_place(loader, checkpoint, progress, micro_batches)
            loader.epochs.start = Position()  # The Trainer goes to the place.
            return loader
        stream = _ResumedStream(loader, checkpoint, progress.global_step, micro_batches, is_placed=has_state)
        return torch.utils.data.DataLoader(stream, batch_size=None, collate_fn=unchanged, generator=torch.Generator())


def _check_place(loader: Any, checkpoint: str | Path, progress: transformers.TrainerState, micro_batches: int) -> None:
    """Refuse to resume if the Trainer, which works out its place from the step count alone, would go to another."""
    if not has_length(loader) or not (batches := len(loader)):
        return
    epochs, steps = divmod(progress.global_step, -(-batches // micro_batches))
    place = epochs + steps * micro_batches / batches
    with _resuming_from(checkpoint):
        if abs(place - progress.epoch) * batches > 0.5:
            raise HfpadError(
                f"Its step {progress.global_step} was at epoch {progress.epoch:.4g}, and would be at {place:.4g} with "
                f"gradient_accumulation_steps={micro_batches} and {batches:,} batches an epoch, so rows would be "
                "repeated or missed. Use the settings of the saved run."
            )


def _sample(loader: Loader) -> int | None:
    """A checksum of some of a dataset's rows. Without it, a sampler that does not group would compare only sizes."""
    rows = sampled_rows(loader.dataset.dataset) if isinstance(loader.dataset, IndexedSource) else []
    return loader.batching.measure.checksum(rows) if rows else None


@contextlib.contextmanager
def _resuming_from(checkpoint: str | Path) -> Iterator[None]:
    try:
        yield
    except (HfpadError, json.JSONDecodeError) as error:
        problem = error if isinstance(error, HfpadError) else f"Its {STATE_FILE} is damaged."
        advice = "To start the epoch afresh, set ignore_data_skip=True."
        raise HfpadError(f"Cannot resume from {checkpoint}. {problem} {advice}") from None


class _ResumedStream(torch.utils.data.IterableDataset[Any]):
    """A stream's batches after so many optimizer steps, which may have taken several passes over it.

    The Trainer skips `steps x micro_batches` items of the first pass alone, so it is given that many blanks to skip.

    Args:
        is_placed: Whether the loader has a state that says where to go on. If not, the steps are counted off here,
            where a pass that ends makes a short step.
    """

    def __init__(
        self, loader: Loader, checkpoint: str | Path, steps: int, micro_batches: int, *, is_placed: bool
    ) -> None:
        self._loader, self._checkpoint, self._micro_batches = loader, checkpoint, micro_batches
        self._skips = (steps * micro_batches, 0 if is_placed else steps)

    def __iter__(self) -> Iterator[Any]:
        (blanks, steps), self._skips = self._skips, (0, 0)
        yield from repeat({}, blanks)
        for _ in range(steps + 2):  # A state may be at the very end of a pass.
            batches = iter(self._loader)
            with _resuming_from(self._checkpoint) if blanks else contextlib.nullcontext():
                while (step := list(islice(batches, self._micro_batches))) and steps:
                    steps -= 1
            if step:
                yield from step
                yield from batches
                return
