"""What became of each example: the ledger, before it is summed."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any

import numpy as np

from hfpad.arrays.ragged import Array
from hfpad.ledger import EXAMPLES, Ledger

TEXT_COSTS = ("field_names", *EXAMPLES)
"""The fields of `Costs` that hold strings. The others hold counts."""

_NOT_GIVEN: Any = None


@dataclass(frozen=True, eq=False)
class Costs:
    """For each example, its part of the `Ledger` field of the same name. Those not given are zero, or empty.

    Attributes:
        field_names: The names as one string, which `joined_names` makes.
    """

    tokens_in: Array
    tokens_dropped: Array
    answers_lost: Array = _NOT_GIVEN
    _: KW_ONLY
    fields_left_out: Array = _NOT_GIVEN
    field_names: Array = _NOT_GIVEN
    tokens_unknown: Array = _NOT_GIVEN
    unknown_example: Array = _NOT_GIVEN
    target_tokens_in: Array = _NOT_GIVEN
    target_tokens_dropped: Array = _NOT_GIVEN
    target_tokens_unknown: Array = _NOT_GIVEN
    spans_in: Array = _NOT_GIVEN
    spans_lost: Array = _NOT_GIVEN
    lost_span_example: Array = _NOT_GIVEN
    windows_left_out: Array = _NOT_GIVEN
    media_in: Array = _NOT_GIVEN
    media_dropped: Array = _NOT_GIVEN

    def __post_init__(self) -> None:
        zeros, blanks = np.zeros_like(self.tokens_in), np.full(len(self.tokens_in), "", object)
        for name in [name for name, values in vars(self).items() if values is None]:
            object.__setattr__(self, name, blanks if name in TEXT_COSTS else zeros)

    @classmethod
    def joined(cls, parts: Sequence[Costs]) -> Costs:
        """The examples of several parts, end to end."""
        return cls(**{each.name: np.concatenate([getattr(part, each.name) for part in parts]) for each in fields(cls)})

    def take(self, examples: Array) -> Costs:
        """Some examples, by their numbers or by a mask."""
        return Costs(**{name: values[examples] for name, values in vars(self).items()})

    def summed(self, groups: Array) -> Costs:
        """The counts added up by group, where an example was encoded as several texts."""
        counts = {name: values for name, values in vars(self).items() if name not in TEXT_COSTS}
        return Costs(**{name: np.bincount(groups, values).astype(np.int64) for name, values in counts.items()})

    def ledger(self, rows_out: int, rows_skipped: int = 0) -> Ledger:
        totals: dict[str, Any] = {
            name: int(values.sum()) for name, values in vars(self).items() if name not in TEXT_COSTS
        }
        totals |= {name: next(filter(None, getattr(self, name)), "") for name in EXAMPLES}
        return Ledger(
            rows_in=len(self.tokens_in) + rows_skipped,
            rows_out=rows_out,
            rows_truncated=int(np.count_nonzero(self.tokens_dropped)),
            rows_skipped=rows_skipped,
            field_names=[name for names in set(self.field_names) if names for name in json.loads(names)],
            **totals,
        )


def joined_names(names: Iterable[Iterable[str]]) -> Array:
    """For each example, the names of the fields that it lost, as `Costs.field_names` holds them."""
    return np.array([json.dumps(listed) if (listed := sorted(each)) else "" for each in names], object)
