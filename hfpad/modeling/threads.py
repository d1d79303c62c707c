"""Sharing a model between threads. What cannot be kept in one call is lent to all of them, or waits for its turn."""

from __future__ import annotations

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from itertools import takewhile
from typing import Any, TypeVar

import torch

from hfpad.modeling.facts.model_facts import find_model

T = TypeVar("T")

books = threading.Condition()
"""Guards the records of who uses what. No model runs while it is held."""

_loans: dict[Hashable, tuple[contextlib.ExitStack, Any]] = {}
_borrowers: Counter[Hashable] = Counter()
_turns: dict[tuple[torch.nn.Module, int], bool] = {}  # In order of arrival: whether a thread needs a model alone.


@contextlib.contextmanager
def lent(key: Hashable, change: contextlib.AbstractContextManager[T]) -> Iterator[T]:
    """A change that overlapping calls all need. The first with this key makes it, and the last undoes it."""
    with books:
        if key not in _loans:
            _loans[key] = (undo := contextlib.ExitStack()), undo.enter_context(change)
        _borrowers[key] += 1
    try:
        yield _loans[key][1]
    finally:
        with books:
            _borrowers[key] -= 1
            if not _borrowers[key]:
                del _borrowers[key]
                _loans.pop(key)[0].close()


@contextlib.contextmanager
def turn(model: torch.nn.Module, *, alone: bool = False) -> Iterator[None]:
    """Wait until this thread may run a model: beside other threads, or alone. First come, first served.

    Turns nest. A thread that comes to need the model alone goes to the back of the queue.
    """
    backbone = getattr(find_model(model), "base_model", model)  # Wrappers and heads around it share one queue.
    me = backbone, threading.get_ident()

    def may_run() -> bool:
        ahead = [_turns[other] for other in takewhile(me.__ne__, _turns) if other[0] is backbone]
        return not ahead if _turns[me] else not any(ahead)

    outer = _turns.get(me)
    try:
        with books:
            if outer is None or (alone and not outer):
                _turns.pop(me, None)
                _turns[me] = alone
                books.notify_all()
            books.wait_for(may_run)
        yield
    finally:
        with books:
            _turns[me] = bool(outer)
            if outer is None:
                del _turns[me]
            books.notify_all()


def in_this_thread(hook: Callable[..., T]) -> Callable[..., T | None]:
    """A module's hook that leaves the calls of other threads alone."""
    owner = threading.get_ident()
    return lambda *args: hook(*args) if threading.get_ident() == owner else None


@contextlib.contextmanager
def attribute_set(holder: object, name: str, value: Any) -> Iterator[Any]:
    """Set an attribute for a while, and yield the value that it had."""
    before = getattr(holder, name, None)
    setattr(holder, name, value)
    try:
        yield before
    finally:
        setattr(holder, name, before)


@contextlib.contextmanager
def variable_set(variable: ContextVar[T], value: T) -> Iterator[None]:
    """Set a context variable for a while, in this thread only."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
