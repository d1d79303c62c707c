"""Gathering from ranks whose batches have different numbers of rows."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from accelerate.utils import gather, recursively_apply

from hfpad.errors import HfpadError
from hfpad.training.trainer_base import overriding


def checksum_of(batch: Any) -> int:
    """For a batch of a stream, a number that is the same on all ranks if they read the same rows. Otherwise 0."""
    return getattr(batch, "buffer_checksum", None) or 0


def check_same_rows(own: int, total: int, ranks: int) -> None:
    """Compare this rank's checksum with the sum over all ranks."""
    if own * ranks != total:
        raise HfpadError(
            "The ranks read different rows from this stream. Each takes only its share of what it reads, so rows "
            "would be missed. Give every rank the whole stream, and seed whatever is random in it."
        )


def gather_rows(outputs: Any) -> Any:
    """`accelerator.gather`, for tensors whose first axis differs among the ranks."""
    return recursively_apply(_gather_rows, outputs)


def _gather_rows(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.ndim == 0:
        return gather(tensor)
    counts = gather(torch.tensor([len(tensor)], device=tensor.device)).tolist()
    even = tensor.new_zeros(max(counts), *tensor.shape[1:])
    even[: len(tensor)] = tensor.detach()
    parts = gather(even).chunk(len(counts))
    return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])


@contextlib.contextmanager
def uneven_gathering(accelerator: Any) -> Iterator[None]:
    """Let a subclass's `compute_loss` gather a value for each row, as TRL's do for their logs, without a deadlock."""
    with overriding(accelerator, **({"gather": gather_rows} if accelerator.num_processes > 1 else {})):
        yield
