"""Keeping what depends on a batch's values out of `torch.compile`, which would make a graph for each batch."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])


def uncompiled(function: F) -> F:
    """The graph breaks here, and nothing inside is compiled."""
    return torch.compiler.disable(function)


def passed_over(function: F) -> F:
    """No graph starts at this function. It may be part of its caller's, and what it calls is compiled."""
    torch._dynamo.eval_frame.skip_code(function.__code__)
    return function


def pass_over_decorators(modules: Iterable[torch.nn.Module]) -> None:
    """Let graphs start at each `forward` itself, and not at the decorators around it.

    After a break in attention, each function around it is compiled by itself. A decorator of transformers has one code
    object for all the functions that it wraps, so together they would use up its limit of eight compilations.
    """
    for kind in {type(module) for module in modules}:
        forward: Any = kind.forward
        while hasattr(forward, "__wrapped__") and hasattr(forward, "__code__"):
            forward = passed_over(forward).__wrapped__
