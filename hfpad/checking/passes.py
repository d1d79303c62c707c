"""Running the user's model and loss as training would: what reaches the model, and what the loss does with it."""

from __future__ import annotations

import contextlib
import inspect
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from hfpad import _compat
from hfpad.arrays.convert import to_numpy
from hfpad.arrays.ragged import Array
from hfpad.checking.findings import NotApplicable, NotRun, describe
from hfpad.modeling.facts.model_facts import find_model
from hfpad.modeling.memory import is_out_of_memory
from hfpad.modeling.model_state import input_device
from hfpad.modeling.threads import in_this_thread
from hfpad.schema import IGNORE
from hfpad.training.dry_run import Step, cloned, dry_step

Inputs = Mapping[str, Any]

SOFT = -1
"""In place of a target, where a position is trained towards a whole distribution."""

_FAINT = 1e-4  # of the strongest gradient. A position with less is not trained.


@dataclass(frozen=True)
class Call:
    """What a model is called with.

    Attributes:
        is_one_dict: Whether it takes them as one argument, as a `SentenceTransformer` does.
    """

    inputs: Inputs
    is_one_dict: bool = False


class _Intercepted(BaseException):
    """Ends a training step at the model, with the `Call`. A loss's own `except Exception` lets it pass."""


@dataclass(frozen=True, eq=False)
class Passes:
    """The forward passes of one setup. The model must be on loan from a `ModelProbe`.

    Attributes:
        model: With the user's wrappers.
        trainer: None for a loop, which is taken to train on `model(**batch).loss`.
    """

    model: torch.nn.Module
    trainer: Any

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """For a check that runs the model. In float32 where the weights are, so that rounding hides nothing."""
        trainer = self.trainer
        if trainer and (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled):
            raise NotRun("The model is sharded. Run the check once without FSDP or DeepSpeed.")
        needs_half = "flash" in str(_compat.attention_of(getattr(find_model(self.model), "config", None)))
        device = input_device(self.model).type
        is_single = needs_half and next(self.model.parameters()).dtype == torch.float32
        with torch.autocast(device, torch.bfloat16) if is_single else contextlib.nullcontext():
            yield

    @property
    def is_spread(self) -> bool:
        return self.trainer is not None and self.trainer.args.world_size > 1

    def call_for(self, batch: Inputs) -> Call:
        """The first call that a training step makes of the model. A loss may add, drop, join or change inputs."""
        if self.trainer is None or self.is_spread:
            return Call(self._on_device(batch))
        inner = find_model(self.model)

        def intercept(module: torch.nn.Module, args: Any, kwargs: Any) -> None:
            is_one_dict = bool(args) and isinstance(args[0], Mapping)
            names = inspect.signature((inner or module).forward).parameters
            inputs = args[0] if is_one_dict else {**dict(zip(names, args, strict=False)), **kwargs}
            if torch.is_tensor(inputs.get("input_ids")):  # TRL may send its whole loss through `forward`.
                raise _Intercepted(Call(self._on_device(inputs), is_one_dict))

        with self._step([batch], is_plain=True) as step, contextlib.ExitStack() as hooks:
            for module in {self.model} if inner is None else {self.model, inner, inner.base_model}:
                hooks.enter_context(module.register_forward_pre_hook(in_this_thread(intercept), with_kwargs=True))
            try:
                step(lambda loss: None)
            except _Intercepted as call:
                return call.args[0]
        raise NotRun("The training step gives the model no input_ids.")

    def gradient(self, micro_batches: Sequence[Inputs], weights: Sequence[torch.Tensor], *, is_plain: bool) -> Any:
        """For each micro-batch of one step, what it adds to the loss and then to these weights' gradient, as a row."""
        rows: list[torch.Tensor] = []

        def take(loss: torch.Tensor) -> None:
            found = torch.autograd.grad(loss, weights, materialize_grads=True)
            rows.append(torch.cat([each.detach().flatten().float().cpu() for each in (loss, *found)]))

        with self._step(micro_batches, is_plain=is_plain) as step, self._training_only(weights):
            step(take)
        if not rows:
            raise NotRun("The training step runs its backward pass in a way of its own.")
        return torch.stack(rows)

    def reaches(self, batch: Inputs, weights: Sequence[torch.Tensor]) -> bool:
        """Whether a backward pass from this batch's loss gives any of these weights a gradient."""
        reached: list[bool] = []

        def take(loss: torch.Tensor) -> None:
            if loss.requires_grad:
                loss.backward(inputs=list(weights), retain_graph=True)
                if all(each.grad is None for each in weights):
                    loss.backward()  # A hook on the loss may run the real backward pass, as with cached embeddings.
            reached.append(any(each.grad is not None for each in weights))

        with self._step([batch], is_plain=True) as step, self._training_only(weights):
            step(take)
        if not reached:
            raise NotRun("The training step runs its backward pass in a way of its own.")
        return any(reached)

    def trained_logits(self, batch: Inputs, shape: Sequence[int]) -> Array | None:
        """For each position, the logit that the loss pulls hardest at, and -100 where it pulls at none.

        The head's output is replaced by zeros. A cross-entropy's gradient is then `1/V` less a one at the target, so it
        names each position's target, however the loss has shifted or masked the labels. Where it names no single one,
        as in distillation, that is `SOFT`. None if the loss does not depend on logits of this shape, rows by width.
        """
        head, logits = _head_of(self.model), []
        pulls: list[torch.Tensor] = []

        def blank(module: torch.nn.Module, args: Any, output: Any) -> Any:
            if output.ndim != 3 or len(output) != shape[0] or output.shape[1] < shape[1]:
                return None
            logits.append(torch.zeros_like(output, requires_grad=True))
            return logits[-1].clone()

        def take(loss: torch.Tensor) -> None:
            found = torch.autograd.grad(loss, logits, allow_unused=True) if logits and loss.requires_grad else ()
            pulls.extend(each[:, -shape[1] :] for each in found if each is not None)

        if head is not None:
            with self._step([batch], is_plain=True) as step, self._training_only([]):  # noqa: SIM117
                with head.register_forward_hook(in_this_thread(blank)):
                    step(take)
        if not pulls:
            return None
        (low, lowest), (high, highest) = pulls[0].min(-1), pulls[0].max(-1)
        size = to_numpy((high - low if pulls[0].shape[-1] > 1 else high.abs()).float())
        tokens = to_numpy(torch.where(high > -1.5 * low, highest, lowest))  # A rejected reply is pushed away.
        middle = pulls[0][..., :3].median(-1).values  # the gradient of all logits but the target
        is_soft = to_numpy(torch.minimum(high - middle, middle - low).float()) > _FAINT**2 * size
        tokens = np.where(is_soft, SOFT, tokens)
        return np.where(size > _FAINT * size.max(), tokens, IGNORE) if size.max() > 0 else None

    @contextlib.contextmanager
    def _step(self, micro_batches: Sequence[Inputs], *, is_plain: bool) -> Iterator[Step]:
        if self.is_spread:
            raise NotRun("A step's loss involves all ranks. Run the check once in a single process.")

        def loop(take: Callable[[torch.Tensor], Any]) -> None:
            for batch in micro_batches:
                take(self.model(**self._on_device(cloned(batch))).loss)

        with self.running():
            if self.trainer is None:
                yield loop
            else:
                with dry_step(self.trainer, micro_batches, is_plain=is_plain) as step:
                    yield step

    @contextlib.contextmanager
    def _training_only(self, weights: Sequence[torch.Tensor]) -> Iterator[None]:
        """Gradients for these weights alone, so that the layers before them keep no activations."""
        kept, chosen = [(each, each.requires_grad, each.grad) for each in self.model.parameters()], set(weights)
        try:
            for each, _, _ in kept:  # A loss may call `backward` itself.
                each.requires_grad, each.grad = each in chosen, None
            with torch.enable_grad():
                yield
        finally:
            for each, is_trained, gradient in kept:
                each.requires_grad, each.grad = is_trained, gradient
            torch.clear_autocast_cache()

    def _on_device(self, batch: Inputs) -> dict[str, Any]:
        device = input_device(self.model)
        return {name: value.to(device) if torch.is_tensor(value) else value for name, value in batch.items()}


@contextlib.contextmanager
def attempted() -> Iterator[None]:
    """An error in here means that a check has not run: the user's code has raised it, or a batch is not foreseen."""
    try:
        yield
    except (NotRun, NotApplicable):
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        logging.getLogger("hfpad").info("An error ended a check of hfpad.check.", exc_info=True)
        raise NotRun(f"It failed with {describe(error)}") from error


def _head_of(model: torch.nn.Module) -> torch.nn.Module | None:
    """The layer that makes the logits: a language model's output embeddings, or else the last linear layer."""
    inner = find_model(model)
    if inner is not None and (embeddings := inner.get_output_embeddings()) is not None:
        return embeddings
    return next((each for each in reversed(list(model.modules())) if isinstance(each, torch.nn.Linear)), None)
