"""The base of policies and tasks: frozen dataclasses that go to plain data and back, and refuse unknown keys."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, TypeVar

from hfpad import limits
from hfpad.errors import HfpadError, check_int, cite, suggest

S = TypeVar("S", bound="Settings")

_own_limits: ContextVar[Mapping[str, int] | None] = ContextVar("hfpad_limits", default=None)


class UnknownSettingError(HfpadError, TypeError):
    """A misspelt key. Also a `TypeError`, as Python's own answer to an unknown keyword is."""


@dataclasses.dataclass(frozen=True)
class Settings:
    """A frozen dataclass whose misspelt keywords fail with the right spelling."""

    def __new__(cls: type[S], *args: Any, **kwargs: Any) -> S:
        cls._check_keys(kwargs)
        return super().__new__(cls)

    @classmethod
    def _check_keys(cls, keys: Iterable[object]) -> None:
        names = [field.name for field in dataclasses.fields(cls)]
        for key in keys:
            if key not in names:
                raise UnknownSettingError(f"{cls.__name__} has no setting {cite(key)}. {suggest(key, names)}")

    def _set(self, name: str, value: object) -> None:
        """Normalise a field during `__post_init__`."""
        object.__setattr__(self, name, value)

    @classmethod
    def _nested(cls) -> Mapping[str, type[Settings]]:
        """The fields that hold settings of their own."""
        return {}

    def to_dict(self) -> dict[str, Any]:
        """The settings as plain data, fit for JSON and YAML."""
        return {field.name: _plain(getattr(self, field.name)) for field in dataclasses.fields(self)}

    @classmethod
    def from_dict(cls: type[S], data: object) -> S:
        """The inverse of `to_dict`. Missing keys take their defaults."""
        if not isinstance(data, Mapping):
            first = dataclasses.fields(cls)[0].name
            raise HfpadError(f"{cls.__name__} needs a mapping such as {{{first}: ...}}, not {cite(data)}.")
        cls._check_keys(data)
        nested = {key: kind.from_dict(data[key]) for key, kind in cls._nested().items() if data.get(key) is not None}
        return cls(**{**data, **nested})


def _plain(value: object) -> object:
    if isinstance(value, Settings):
        return value.to_dict()
    return list(value) if isinstance(value, tuple) else value


def limit_in_force(name: str) -> int:
    """One of `hfpad.limits`, unless the work at hand brought its own from another process."""
    return check_int(f"hfpad.limits.{name}", (_own_limits.get() or vars(limits))[name])


@contextlib.contextmanager
def under_limits(values: Mapping[str, int] | None) -> Iterator[None]:
    token = _own_limits.set(values)
    try:
        yield
    finally:
        _own_limits.reset(token)


def as_code(value: object) -> str:
    """Settings as a user would write them, with the first field and those that are not at their defaults."""
    if not isinstance(value, Settings):
        return repr(value)
    first, *others = (field.name for field in dataclasses.fields(value))
    changed = [name for name in others if getattr(value, name) != getattr(type(value)(), name)]
    arguments = [repr(getattr(value, first)), *(f"{name}={as_code(getattr(value, name))}" for name in changed)]
    return f"{type(value).__name__}({', '.join(arguments)})"
