"""Replacing the `forward` of one module, in a way that survives copies, replicas and other libraries' wrappers."""

from __future__ import annotations

import contextlib
import copy
import inspect
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import torch

from hfpad import _compat
from hfpad.modeling.compiling import passed_over, skip_frames, uncompiled
from hfpad.modeling.threads import books

S = TypeVar("S", bound="StandIn")

_MARK = "_hfpad_stand_in"


class StandIn:
    """Takes the place of a module's `forward`. A subclass says in `run` what happens instead."""

    is_lent = False  # It is there only while some calls of hfpad's last, and passes on all others.

    def __new__(cls: type[S], *_: Any) -> S:
        skip_frames()  # Not in `__init__`, which unpickling skips.
        return super().__new__(cls)

    def __init__(self, module: torch.nn.Module) -> None:
        self.module: Any = module
        self._replaced = vars(module).get("forward")  # accelerate's, if it has put one there
        self._is_installed = False
        parameters = self.__signature__.parameters.values()
        self.defaults = {p.name: p.default for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}

    @classmethod
    def on(cls: type[S], module: torch.nn.Module) -> S | None:
        """The stand-in that a module has, even if its `forward` has since been wrapped again."""
        found = vars(module).get(_MARK)
        return found if isinstance(found, cls) else None

    @property
    def original(self) -> Callable[..., Any]:
        return self._replaced or partial(type(self.module).forward, self.module)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.original)

    def install(self) -> None:
        """Become the module's `forward`, unless another was set meanwhile: that may be a wrapper around this one."""
        self._is_installed, own = True, vars(self.module)
        own.update({_MARK: self, _compat.REPLICATE: self._replicate})
        if own.get("forward") == self._replaced:
            own["forward"] = self

    def renewed(self: S) -> S:
        """This stand-in if the module still calls it, even through accelerate; or else a newly installed copy.

        A model with hub kernels sets the `forward` of its layers anew whenever `train` or `eval` changes its mode.
        """
        own = vars(self.module)
        if own.get("forward") is self or _compat.wrapped_forward(self.module) is self:
            return self
        twin = copy.copy(self)
        self._is_installed, twin._replaced = False, own.get("forward")
        twin.install()
        return twin

    def remove(self) -> None:
        """Give the module its `forward` back. If a later wrapper holds this one, it passes every call on."""
        self._is_installed, own = False, vars(self.module)
        del own[_MARK], own[_compat.REPLICATE]
        if own.get("forward") is self:
            own["forward"] = self.original  # in one step, for other threads
            if not self._replaced:
                del own["forward"]

    @passed_over
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(*args, **kwargs) if self._is_installed else self.original(*args, **kwargs)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        names = list(self.defaults)  # torch 2.7 cannot compile `zip(..., strict=False)`.
        return {**{names[place]: args[place] for place in range(min(len(names), len(args)))}, **kwargs}

    def _replicate(self) -> Any:
        """`DataParallel` copies a module's attributes, so a replica's `forward` would run the original's weights."""
        twin = copy.copy(self)
        twin.module = getattr(type(self.module), _compat.REPLICATE)(self.module)
        twin.install()
        twin.module.forward = twin
        return twin.module


class _ByThread(StandIn):
    """Gives each call to the function that its thread has chosen, if any."""

    is_lent = True

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__(module)
        self.functions: dict[int, Callable[..., Any]] = {}

    @passed_over
    def run(self, *args: Any, **kwargs: Any) -> Any:
        return self._chosen()(*args, **kwargs)

    @uncompiled
    def _chosen(self) -> Callable[..., Any]:
        return self.functions.get(threading.get_ident(), self.original)


@contextlib.contextmanager
def replaced_forward(module: torch.nn.Module, function: Callable[..., Any]) -> Iterator[None]:
    """For a while, this thread's calls of a module go to `function(its own forward, *args, **kwargs)`."""
    with books:
        stand_in = _ByThread.on(module) or _ByThread(module)
        stand_in.install()
        stand_in.functions[threading.get_ident()] = partial(function, stand_in.original)
    try:
        yield
    finally:
        with books:
            del stand_in.functions[threading.get_ident()]
            if not stand_in.functions:
                stand_in.remove()


def lasting_forward(module: torch.nn.Module) -> Callable[..., Any] | None:
    """The `forward` that is set on a module itself, apart from a stand-in that is only lent."""
    forward = vars(module).get("forward")
    return forward._replaced if isinstance(forward, StandIn) and forward.is_lent else forward
