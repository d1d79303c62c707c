"""`ModelProbe`: the one way in which hfpad tries a user's model."""

from __future__ import annotations

import contextlib
import logging
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, TypeVar

import torch

from hfpad.errors import HfpadError
from hfpad.modeling.facts.model_facts import find_model, unwrap
from hfpad.modeling.memory import is_out_of_memory
from hfpad.modeling.model_state import input_device, on_trial, own_attention, random_state_kept, unnoticed
from hfpad.modeling.pad_token import embedding_rows
from hfpad.modeling.probes.comparison import Comparison
from hfpad.modeling.probes.rows import TEXT, ProbeTokens
from hfpad.modeling.threads import turn

T = TypeVar("T")

_answers: weakref.WeakKeyDictionary[torch.nn.Module, dict[Hashable, Any]] = weakref.WeakKeyDictionary()
_log = logging.getLogger("hfpad")


class CouldNotTry(HfpadError):
    """A trial ended in an error, which is its `__cause__`. It has found nothing."""


class BatchFails(Exception):
    """A finding: the model fails on a batch, again and again, though it takes a row of it alone."""


class ModelProbe:
    """Puts questions to a model. Probes of one model share its answers, and take turns.

        with probe.trial():
            alone = probe.compare([lambda: model(row).logits[0] for row in ...])
            logits = probe.attempt(lambda: model(batch).logits, alone)
            return alone.is_rounding(alone.worst(logits))

    Args:
        model: With the user's wrappers, less those for data parallelism: DDP would wait for the other ranks.
        tokens: What the rows are made of. By default, ordinary tokens of the model's vocabulary.
    """

    def __init__(self, model: torch.nn.Module, tokens: ProbeTokens | None = None) -> None:
        while isinstance(model, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
            model = model.module
        self.model, self.device, self._tokens = model, input_device(model), tokens
        self._inner = find_model(model) or model

    @cached_property
    def tokens(self) -> ProbeTokens:
        size = embedding_rows(self.model)
        return self._tokens.within(size) if self._tokens else ProbeTokens(((TEXT,),), 0, size or 256)

    def rows(self, *lengths: int) -> list[torch.Tensor]:
        """Rows of ordinary tokens, on the model's device."""
        return [torch.tensor(row, device=self.device) for row in self.tokens.rows([TEXT], lengths)]

    def once(self, question: Hashable, ask: Callable[[], T]) -> T:
        """What `ask` returns, kept until the model is moved, cast or given other attention. An error is not kept."""
        inner, answers = unwrap(self.model), _answers.setdefault(self.model, {})
        with turn(self.model):  # No other trial has changed the model meanwhile.
            key = (question, self._tokens, self.device, inner.dtype, own_attention(inner))
        if key not in answers:
            with turn(self.model, alone=True):
                if key not in answers:  # Another thread may have asked first.
                    answers[key] = ask()
        return answers[key]

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """Have the model in evaluation mode, and hand it back as it was."""
        with on_trial(self.model) as self._switches, unnoticed():
            yield

    @contextlib.contextmanager
    def trial(self) -> Iterator[None]:
        """`borrowed`, in which any error but a lack of memory becomes `CouldNotTry`."""
        try:
            with self.borrowed():
                yield
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise CouldNotTry(f"hfpad could not try {type(self._inner).__name__} ({summary(error)}).") from error

    def run(self, call: Callable[[], T]) -> T:
        """One pass of a trial. All start from the same switches and random state, so only their inputs differ."""
        try:
            with random_state_kept(self.device):
                return call()
        finally:
            self._switches.restore()

    def compare(self, runs: Sequence[Callable[[], torch.Tensor]]) -> Comparison:
        """Take what these give, usually for one row alone each, as the reference."""
        config = getattr(find_model(self.model), "config", None)
        words = config and getattr(config.get_text_config(), "vocab_size", None)
        return Comparison([partial(self.run, run) for run in runs], words)

    def attempt(self, batch: Callable[[], T], reference: Comparison) -> T:
        """Run a batch. If that fails, run the reference's first row and then the batch again, to see what is at fault.

        Raises:
            BatchFails: If only the batch fails, and both times.
        """
        try:
            return self._or_fails(batch)
        except BatchFails:
            _log.info("%s failed on a trial batch.", type(self._inner).__name__, exc_info=True)
        reference.runs[0]()
        return self._or_fails(batch)

    def _or_fails(self, batch: Callable[[], T]) -> T:
        try:
            return self.run(batch)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise BatchFails(summary(error)) from error


def answer_in(output: Any) -> torch.Tensor:
    """The part of an output that is the model's answer: its logits, or else the first tensor with a batch axis."""
    if isinstance(output, Mapping):
        if "start_logits" in output:
            return torch.stack([output["start_logits"], output["end_logits"]], -1)
        output = [output["logits"]] if "logits" in output else list(output.values())
    for part in output if isinstance(output, list | tuple) else [output]:
        if torch.is_tensor(part) and part.ndim:
            return part
    raise TypeError("The model's output holds no tensor with a batch axis.")


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
