"""Telling the nulls that Arrow filled in from those that the data has.

Arrow gives each dict of a column the keys of all the others, as None, and a template would print them. But
`{"unit": null}` is also a valid argument of a tool call, and `"default": null` a valid part of a schema.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


def without_filled_nulls(value: Any, feature: Any) -> Any:
    """A cell as it was before Arrow stored it, going by its `datasets` feature, or by its looks if that is None."""
    if feature is not None:
        return _by_feature(value, feature)
    return _without_nulls(value) if _looks_filled(value) else value


def _by_feature(value: Any, feature: Any) -> Any:
    if isinstance(value, list) and hasattr(feature, "feature"):
        return [_by_feature(item, feature.feature) for item in value]
    if not isinstance(value, Mapping) or not isinstance(feature, Mapping):
        return value  # What is stored as JSON comes back as it was.
    nulls = [key for key, item in value.items() if item is None]
    # A key that no row has a value for cannot have come from another row's value.
    are_own = all(getattr(feature.get(key), "dtype", None) == "null" for key in nulls)
    return {key: _by_feature(item, feature.get(key)) for key, item in value.items() if are_own or item is not None}


def _looks_filled(value: Any) -> bool:
    """Whether a null stands where only Arrow puts one: outside a call's arguments and a schema's constants."""
    if isinstance(value, Mapping):
        items = (item for key, item in value.items() if key not in ("arguments", "content", "default", "const", "enum"))
        return any(item is None or _looks_filled(item) for item in items)
    return isinstance(value, list | tuple) and any(map(_looks_filled, value))


def _without_nulls(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list | tuple) else value
