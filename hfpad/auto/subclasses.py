"""The class of an `hfpad.AutoTokenizer`: hfpad's methods in front of the stock class, under the stock class's name."""

from __future__ import annotations

from functools import cache
from typing import Any


@cache
def subclass(front: type, stock: type) -> type:
    """transformers goes by a tokenizer's class name, and `datasets` hashes a class by where it is found."""
    found_as = f"{stock.__module__}.{stock.__qualname__}".replace(".", "_")
    members = {"__module__": __name__, "__qualname__": found_as, "__doc__": stock.__doc__, "_hfpad_class": stock}
    globals()[found_as] = made = type(stock)(stock.__name__, (front, stock), members)
    return made


def new(front: type, stock: type) -> Any:
    """An empty instance, for unpickling in a process that has not made the class yet."""
    return object.__new__(subclass(front, stock))


def view(kind: type, tokenizer: Any) -> Any:
    """An object of another class with the very same attributes: what is set on one shows on the other."""
    other: Any = object.__new__(kind)
    object.__setattr__(other, "__dict__", vars(tokenizer))
    return other
