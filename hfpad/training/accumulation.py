"""Accumulating one optimizer step's gradient, in parts that fit into memory.

A backward pass that fails has added to some gradients and not to others. Keeping a copy of them would cost memory in
every step. So a step that runs out of memory starts over, from the micro-batches that it has kept on the host.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from accelerate.utils import gather_object
from torch.nn.parallel import DistributedDataParallel

from hfpad.errors import HfpadError
from hfpad.modeling.memory import is_out_of_memory, release_memory
from hfpad.training.ddp_reduction import Reduction
from hfpad.training.fitting import Fitting, OutOfMemory
from hfpad.training.objective import Objective, has_own_loss
from hfpad.training.ranks import is_sharded, ranks_per_batch
from hfpad.training.split_examples import Splitting

_NOTHING = contextlib.nullcontext()


def runs_in_lockstep(trainer: transformers.Trainer) -> str | None:
    """Why every rank must run the model equally often, if it must."""
    if is_sharded(trainer) or ranks_per_batch(trainer) > 1:
        return "the model is sharded"
    if trainer.args.world_size == 1:
        return None
    if has_own_loss(trainer):
        return "the Trainer's own loss may wait for other ranks"
    is_synced = any(isinstance(module, torch.nn.SyncBatchNorm) for module in trainer.model.modules())
    return "its batch norm waits for other ranks" if is_synced else None


def obstacle_to_retrying(trainer: transformers.Trainer, model: torch.nn.Module, objective: Objective) -> str | None:
    """Why a step cannot start over in smaller parts, if it cannot."""
    if objective.caution:
        return "the loss may depend on the split"
    if "lomo" in (optimizer := str(trainer.args.optim).lower()) or "layerwise" in optimizer:
        return "the optimizer changes weights during the backward pass"
    if (reason := runs_in_lockstep(trainer)) or trainer.args.world_size == 1:
        return reason
    syncs_always = trainer.accelerator.gradient_state.plugin_kwargs.get("sync_each_batch", False)
    is_plain = isinstance(model, DistributedDataParallel) and not model.static_graph and not syncs_always
    return None if is_plain else "other ranks cannot be told under these settings of DDP"


class Accumulation:
    """One optimizer step on one rank.

    Args:
        obstacle: See `obstacle_to_retrying`.
        backward: Runs one part's forward and backward passes, and returns its share of the step's loss.
    """

    def __init__(
        self,
        trainer: transformers.Trainer,
        model: torch.nn.Module,
        fitting: Fitting,
        splitting: Splitting | None,
        obstacle: str | None,
        backward: Callable[[Any], torch.Tensor],
    ) -> None:
        self._trainer, self._model, self._fitting, self._splitting = trainer, model, fitting, splitting
        self._obstacle, self._backward = obstacle, backward
        self._zero = self._reported = torch.zeros((), device=trainer.args.device)
        self._batches: list[Any] = []
        self._failure: int | OutOfMemory | None = None  # the budget to try, or why there is none
        self._reduction = self._new_reduction()

    def add(self, batch: Any, *, is_last: bool) -> torch.Tensor:
        """Add a micro-batch's gradient. What the calls of a step return adds up to its loss."""
        self._batches.append(batch)
        loss = self._attempt([batch], is_last)
        while (is_last or self._reduction is None) and (limit := self._agreed_limit()):
            self._model.zero_grad()
            self._fitting.lower(limit)
            self._failure, self._reduction = None, self._new_reduction()
            loss = self._attempt(self._batches, is_last) - self._reported
        self._reported = self._reported + loss
        return loss

    def _new_reduction(self) -> Reduction | None:
        is_watched = isinstance(self._model, DistributedDataParallel) and self._trainer.args.world_size > 1
        return Reduction(self._model) if is_watched and not self._obstacle else None  # type: ignore[arg-type]

    def _attempt(self, batches: list[Any], is_last: bool) -> torch.Tensor:
        """Run these batches' parts, up to one that runs out of memory."""
        parts, loss = [part for batch in batches for part in self._parts(batch)], self._zero
        for place, part in enumerate(parts, 1):
            if self._failure:
                break
            with self._syncing(place == len(parts)), self._reduction.watching() if self._reduction else _NOTHING:
                loss = loss + self._try(part)
        if self._failure and self._reduction and is_last:
            release_memory()
            self._reduction.finish()
        return loss

    def _try(self, part: Any) -> torch.Tensor:
        try:
            return self._backward(part)
        except Exception as error:
            if not is_out_of_memory(error) or self._trainer.args.auto_find_batch_size:
                raise
            try:
                self._failure = self._fitting.limit_after(part, self._splitting or Splitting(), error, self._obstacle)
            except OutOfMemory as refusal:
                if self._reduction is None:
                    raise refusal from error
                self._failure = OutOfMemory(str(refusal))  # for all ranks to raise, and without the failed pass
        return self._zero

    def _agreed_limit(self) -> int | None:
        """The lowest budget that any rank needs, or None if none has failed."""
        failures = [self._failure]
        if self._reduction:
            has_failed = torch.tensor(float(bool(self._failure)), device=self._zero.device)
            failures = gather_object(failures) if self._trainer.accelerator.reduce(has_failed, "sum") else []
        for failure in failures:
            if isinstance(failure, OutOfMemory):
                raise failure
        return min((failure for failure in failures if isinstance(failure, int)), default=None)

    def _parts(self, batch: Any) -> list[Any]:
        if self._splitting is None or self._fitting.budget is None:
            return [batch]
        if (plan := self._fitting.plan(batch, self._splitting)) is None:
            is_one_row = len(getattr(batch, "indices", None) or ()) == 1 and not runs_in_lockstep(self._trainer)
            if is_one_row or not self._trainer.global_batch_size:
                return [batch]
            raise HfpadError(
                "hfpad cannot tell which values of this collator's batches belong to which row, so it cannot split "
                "a step. Leave global_batch_size out, and use gradient_accumulation_steps."
            )
        examples, groups = plan
        missing = 0
        if self._trainer.args.world_size > 1 and runs_in_lockstep(self._trainer):
            counts = self._trainer.accelerator.gather(torch.tensor([len(groups)], device=self._zero.device))
            missing = int(counts.max()) - len(groups)
        fillers = examples.split([[int(examples.lengths.argmin())]] * missing)
        for filler in fillers:
            filler.indices = []
        return fillers + (examples.split(groups) if len(groups) > 1 else [batch])

    @contextlib.contextmanager
    def _syncing(self, is_final: bool) -> Iterator[None]:
        """The Trainer has said whether gradients are reduced after this micro-batch. Only its final part may."""
        accelerator = self._trainer.accelerator
        if is_final or not accelerator.sync_gradients:
            yield
            return
        keeps_syncing = is_sharded(self._trainer)
        accelerator.sync_gradients = False
        try:
            with _NOTHING if keeps_syncing else accelerator.no_sync(self._model):  # FSDP would keep whole gradients.
                yield
        finally:
            accelerator.sync_gradients = True
