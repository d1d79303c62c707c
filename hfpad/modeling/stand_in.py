"""Replacing the `forward` of one module, in a way that survives copies, replicas and other libraries' wrappers."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from hfpad.modeling.compiling import passed_over

S = TypeVar("S", bound="StandIn")

_MARK = "_hfpad_stand_in"


class StandIn:
    """Takes the place of a module's `forward`. A subclass says in `run` what happens instead."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self._replaced = vars(module).get("forward")  # accelerate's, if it has put one there
        self._is_installed = False
        parameters = self.__signature__.parameters.values()
        self.defaults = {p.name: p.default for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}

    @classmethod
    def on(cls: type[S], module: Any) -> S | None:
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
        """A `forward` that was set since this one was made stays: it may be a wrapper that still holds this one."""
        self._is_installed, own = True, vars(self.module)
        own.update({_MARK: self, "_replicate_for_data_parallel": self._replicate})
        if own.get("forward") == self._replaced:
            own["forward"] = self

    def renewed(self: S) -> S:
        """This stand-in, or a new one in front of whatever has taken its place. accelerate only wraps it.

        A model with hub kernels sets the `forward` of its layers anew whenever `train` or `eval` changes its mode.
        """
        own = vars(self.module)
        if own.get("forward") is self or own.get("_old_forward") is self:
            return self
        twin = copy.copy(self)
        self._is_installed, twin._replaced = False, own.get("forward")
        twin.install()
        return twin

    def remove(self) -> None:
        """Inside a later wrapper it cannot be taken out, so there it passes every call on."""
        self._is_installed, own = False, vars(self.module)
        del own[_MARK], own["_replicate_for_data_parallel"]
        if own.get("forward") is self:
            del own["forward"]
            if self._replaced:
                own["forward"] = self._replaced

    @passed_over
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(*args, **kwargs) if self._is_installed else self.original(*args, **kwargs)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return {**dict(zip(self.defaults, args, strict=False)), **kwargs}

    def _replicate(self) -> Any:
        """`DataParallel` copies a module's attributes, so a replica's `forward` would run the original's weights."""
        twin = copy.copy(self)
        twin.module = type(self.module)._replicate_for_data_parallel(self.module)
        twin.install()
        twin.module.forward = twin
        return twin.module
