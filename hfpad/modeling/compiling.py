"""Keeping what depends on a batch's values out of `torch.compile`, which would make a graph for each batch."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any, TypeVar

import torch

from hfpad import _compat
from hfpad.modeling.threads import books

F = TypeVar("F", bound=Callable[..., Any])

_to_skip: list[CodeType] = []


def uncompiled(function: F) -> F:
    """The graph breaks here, and nothing inside is compiled."""
    return torch.compiler.disable(function)


def passed_over(function: F) -> F:
    """No graph starts at this function. It may be part of its caller's, and what it calls is compiled."""
    _to_skip.append(function.__code__)
    return function


def skip_frames() -> None:
    """Tell dynamo of the functions that are `passed_over`."""
    with books:
        while _to_skip:
            _compat.skip_code(_to_skip.pop())


def pass_over_decorators(modules: Iterable[torch.nn.Module]) -> None:
    """Let graphs start at each `forward` itself, and not at the decorators around it.

    After a break in attention, each function around it is compiled by itself. A decorator of transformers has one code
    object for all the functions that it wraps, so together they would use up its limit of eight compilations.
    """
    for kind in {type(module) for module in modules}:
        forward: Any = kind.forward
        while hasattr(forward, "__wrapped__") and hasattr(forward, "__code__"):
            forward = passed_over(forward).__wrapped__
    skip_frames()
