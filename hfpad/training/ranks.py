"""How a Trainer is spread over ranks, and adding up or gathering from ranks whose batches differ in size."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
import transformers
from accelerate import Accelerator
from accelerate.utils import gather, recursively_apply

from hfpad._compat import overriding
from hfpad.errors import HfpadError


def is_sharded(trainer: transformers.Trainer) -> bool:
    return trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled


def is_spread(trainer: transformers.Trainer) -> bool:
    """Whether the model is sharded, or copied by `DataParallel`. It must then be run once a batch, and whole."""
    return is_sharded(trainer) or trainer.args.n_gpu > 1


def ranks_per_batch(trainer: transformers.Trainer) -> int:
    """How many ranks are given the same rows: under tensor, context or sequence parallelism, more than one."""
    return trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size()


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
    if not torch.is_tensor(outputs):
        return recursively_apply(gather_rows, outputs)
    if outputs.ndim == 0:
        return gather(outputs)
    counts = gather(torch.tensor([len(outputs)], device=outputs.device)).tolist()
    even = outputs.new_zeros(max(counts), *outputs.shape[1:])
    even[: len(outputs)] = outputs.detach()
    return torch.cat([part[:count] for part, count in zip(gather(even).chunk(len(counts)), counts, strict=True)])


def uneven_gathering(accelerator: Accelerator) -> contextlib.AbstractContextManager[None]:
    """Let a subclass's `compute_loss` gather a value for each row, as TRL's do for their logs, without a deadlock."""
    return overriding(accelerator, **({"gather": gather_rows} if accelerator.num_processes > 1 else {}))
