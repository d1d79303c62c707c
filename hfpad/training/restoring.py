"""Putting back what drawing a batch or computing a loss changes: counters, logged metrics and random generators."""

from __future__ import annotations

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import datasets
import torch
import transformers

from hfpad import _compat
from hfpad.encoding.vocabulary import Vocabulary
from hfpad.ledger import Tally

LIBRARIES = frozenset({"accelerate", "datasets", "hfpad", "peft", "torch", "transformers", "trl"})
"""Code from any other package is taken to be the user's."""

_DEPTH, _BREADTH = 10, 300  # The items of a longer container are data, and are not looked into.
_LEFT_ALONE = (
    *(type, types.ModuleType, torch.nn.Module, torch.Tensor, torch.optim.Optimizer),
    *(transformers.TrainerCallback, Vocabulary),
)


def keeper_of(*roots: Any) -> Callable[[], None]:
    """What puts back the attributes, items, tensors and random states of these objects and of all that they hold."""
    undoers = [undo for each in reachable(*roots) if (undo := _compat.undoer(each)) is not None]

    def restore() -> None:
        for undo in undoers:
            undo()

    return restore


@contextlib.contextmanager
def state_kept(*roots: Any) -> Iterator[None]:
    """On exit, do what `keeper_of` describes."""
    restore = keeper_of(*roots)
    try:
        yield
    finally:
        restore()


def reachable(*roots: Any) -> Iterator[Any]:
    """The roots and what they hold, through attributes, containers, closures and the globals of users' functions."""
    seen: dict[int, Any] = {}
    level = list(roots)
    for _ in range(_DEPTH):
        level = [seen.setdefault(id(each), each) for each in level if id(each) not in seen]
        yield from level
        level = [part for each in level for part in islice(_parts(each), _BREADTH)]


def _parts(holder: Any) -> Iterator[Any]:
    if isinstance(holder, _LEFT_ALONE):
        return
    if isinstance(holder, dict | list | tuple):
        if len(holder) <= _BREADTH:
            yield from holder.values() if isinstance(holder, dict) else holder
    elif isinstance(holder, datasets.Dataset):  # Its rows cannot change, but a transform may draw random numbers.
        yield from holder.format["format_kwargs"].values()
    elif isinstance(holder, transformers.PreTrainedTokenizerBase):
        yield from (each for each in vars(holder).values() if isinstance(each, Tally))
    elif isinstance(holder, functools.partial):
        yield from (holder.func, *holder.args, *holder.keywords.values())
    elif isinstance(holder, types.MethodType):
        yield holder.__self__
    elif isinstance(holder, types.FunctionType):
        if package_of(holder) not in sys.stdlib_module_names | LIBRARIES:
            yield from (holder.__globals__.get(name) for name in holder.__code__.co_names)
        for cell in holder.__closure__ or ():
            with contextlib.suppress(ValueError):  # It is empty.
                yield cell.cell_contents
    elif package_of(type(holder)) not in sys.stdlib_module_names:  # not a lock, a file or a logger
        yield getattr(holder, "__dict__", None)


def package_of(defined: Any) -> str:
    """The top-level package of a class or a function."""
    return str(getattr(defined, "__module__", "")).partition(".")[0]
