"""Putting back what drawing a batch or computing a loss changes: counters, logged metrics and random generators."""

from __future__ import annotations

import contextlib
import functools
import operator
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import datasets
import numpy as np
import torch
import transformers

from hfpad.encoding.vocabulary import Vocabulary
from hfpad.ledger import Tally

LIBRARIES = frozenset({"accelerate", "datasets", "hfpad", "peft", "torch", "transformers", "trl"})
"""Code from any other package is taken to be the user's."""

_DEPTH, _BREADTH = 10, 300  # The items of a longer container are data, and are not looked into.
_LEFT_ALONE = (
    *(type, types.ModuleType, torch.nn.Module, torch.Tensor, torch.optim.Optimizer),
    *(transformers.TrainerCallback, Vocabulary),
)


@contextlib.contextmanager
def state_kept(*roots: Any) -> Iterator[None]:
    """On exit, put back the attributes, items and random states of these objects and of all that they hold.

    This writes into the objects of users and of other libraries. Working on copies would be safer, but a Trainer cannot
    be copied, and a copy of a closure or a function still shares its generator. Only what has changed is written.
    """
    undoers = [undo for each in reachable(*roots) if (undo := _undoer(each)) is not None]
    try:
        yield
    finally:
        for undo in undoers:
            undo()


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


def _undoer(holder: Any) -> Callable[[], Any] | None:
    if isinstance(holder, torch.Generator):
        return functools.partial(holder.set_state, holder.get_state())
    if isinstance(holder, np.random.RandomState):
        return functools.partial(holder.set_state, holder.get_state())
    if isinstance(holder, np.random.Generator):
        return functools.partial(setattr, holder.bit_generator, "state", holder.bit_generator.state)
    if type(holder) is random.Random:
        return functools.partial(holder.setstate, holder.getstate())
    if isinstance(holder, dict):
        return functools.partial(_refill_dict, holder, dict(dict.items(holder)))
    if isinstance(holder, set):  # such as the warnings that were given, which nobody sees during a check
        return functools.partial(holder.intersection_update, set(holder))
    if isinstance(holder, list | deque):
        return functools.partial(_refill_list, holder, list(holder))
    return None


def _refill_dict(holder: dict[Any, Any], items: dict[Any, Any]) -> None:
    for key in holder.keys() - items.keys():
        del holder[key]
    for key, value in items.items():
        if key not in holder or dict.get(holder, key) is not value:
            holder[key] = value


def _refill_list(holder: Any, items: list[Any]) -> None:
    if len(holder) != len(items) or any(map(operator.is_not, holder, items)):
        holder.clear()
        holder.extend(items)
