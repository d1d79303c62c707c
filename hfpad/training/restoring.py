"""Putting back what drawing a batch or computing a loss changes: counters, logged metrics and random generators."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import datasets
import numpy as np
import torch
import transformers
from torch.overrides import TorchFunctionMode

from hfpad import _compat
from hfpad.encoding.vocabulary import Vocabulary
from hfpad.ledger import Tally

LIBRARIES = frozenset({"accelerate", "datasets", "hfpad", "peft", "torch", "transformers", "trl"})
"""Code from any other package is taken to be the user's."""

_IN_PLACE = re.compile(r".*[^_]_|__(setitem|i(add|sub|mul|truediv|mod))__")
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


def undoing_writes(*roots: Any) -> Callable[[], contextlib.AbstractContextManager[None]]:
    """What makes a context that does what `keeper_of` describes, and also puts back the modules that these hold.

    A loss may update a teacher, a queue or a counter. Their tensors can be large, so only those it writes are copied.
    """
    tops = [each for each in reachable(*roots) if isinstance(each, torch.nn.Module)]
    modules = {module for top in tops for module in top.modules()}
    own = [module for module in modules if module in tops or package_of(type(module)) not in LIBRARIES]
    restorers = [keeper_of(*roots), *map(_keeper_of_settings, own)]
    tensors = [each for module in modules for each in (*module.parameters(False), *module.buffers(False))]
    held = [(each, each.data) for each in tensors if _is_plain(each)]

    @contextlib.contextmanager
    def undone() -> Iterator[None]:
        try:
            with (writes := _CopyOnWrite([data for _, data in held])):
                yield
        finally:
            writes.undo()
            for each, data in held:
                if each.data_ptr() != data.data_ptr() and each.device == data.device and each.shape == data.shape:
                    each.data = data
            for restore in restorers:
                restore()

    return undone


def _keeper_of_settings(module: torch.nn.Module) -> Callable[[], None]:
    """What puts back a module's buffers, and its public attributes that are numbers, arrays or lists."""

    def settings() -> dict[str, Any]:
        kinds = (int, float, list, np.ndarray, torch.Tensor)
        return {name: each for name, each in vars(module).items() if isinstance(each, kinds) and name[0] != "_"}

    kept = settings()
    undoers = [undo for each in (*kept.values(), _compat.buffers(module)) if (undo := _compat.undoer(each))]

    def restore() -> None:
        for name in settings().keys() - kept.keys():
            del vars(module)[name]
        vars(module).update(kept)
        for undo in undoers:
            undo()

    return restore


def _is_plain(tensor: Any) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided and not tensor.is_meta


class _CopyOnWrite(TorchFunctionMode):
    """Copies any of these tensors to the host before the first operation that changes it in place."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._watched = {each.untyped_storage().data_ptr(): each for each in tensors if each.numel()}
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and _IN_PLACE.fullmatch(getattr(function, "__name__", "")):
            for target in filter(_is_plain, _compat.tree_leaves(args[0])):
                if (tensor := self._watched.pop(target.untyped_storage().data_ptr(), None)) is not None:
                    self._copies.append((tensor, tensor.to("cpu", copy=True)))
        return function(*args, **kwargs or {})

    def undo(self) -> None:
        for tensor, values in self._copies:
            tensor.copy_(values)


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
