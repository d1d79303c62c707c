"""Faults that only some batches have, and that no probe can therefore rule out."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from hfpad.arrays.ragged import Array, Ragged
from hfpad.errors import RowError, warn
from hfpad.modeling.facts import ModelFacts


class BatchWatch:
    """Looks at each padded batch on its way to a model, and warns once of each fault.

    A pickled copy starts afresh, so that use never changes a cache key.
    """

    def __init__(self, facts: ModelFacts, side: str, pad_id: int) -> None:
        self._facts, self._side, self._pad_id = facts, side, pad_id
        self._said: set[str] = set()

    @classmethod
    def of(cls, facts: ModelFacts, side: str, pad_id: int, *, is_padded: bool) -> BatchWatch | None:
        """None for most models, which then pay nothing.

        Args:
            is_padded: False where the model will skip the padding, which then counts towards no threshold.
        """
        if not is_padded or facts.difference(side):  # The probe's warning covers every width.
            facts = replace(facts, threshold=None)
        is_needed = facts.threshold or facts.skips_pad_id or facts.counted_id is not None
        return cls(facts, side, pad_id) if is_needed else None

    def __reduce__(self) -> tuple[Any, ...]:
        return BatchWatch, (self._facts, self._side, self._pad_id)

    def check(self, input_ids: Ragged, width: int) -> None:
        facts, threshold, lengths = self._facts, self._facts.threshold, input_ids.lengths
        if not len(lengths) or not lengths.all():
            return
        if threshold and threshold.disturbs(int(lengths.min()), width, self._side):
            remedy = "Use Padding(side='right')" if threshold.left_only else "Give such rows batches of their own"
            self._warn_once(
                f"{facts.name} was given a padded batch of more than {threshold.tokens:,} columns, where "
                f"{threshold.cause}. Its shorter rows may get other answers than they get alone. {remedy}, or lower "
                "max_length. hfpad's classify, embed, tag, generate and question answering keep such rows apart."
            )
        if facts.skips_pad_id and (input_ids.values[input_ids.starts + lengths - 1] == self._pad_id).any():
            self._warn_once(
                f"A row ends in the pad token. {facts.name} takes that for padding, and classifies from the token "
                "before it. To have it read, pad with another token: PadToken('add') if the tokenizer has none."
            )
        if facts.counted_id is not None:
            counts = times_held(input_ids, facts.counted_id)
            if (rows := np.flatnonzero(counts > counts.min())).size:
                raise RowError(rows, counting_problem(facts), "input_ids")

    def _warn_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            warn(message)


def times_held(input_ids: Ragged, number: int) -> Array:
    return input_ids.like(input_ids.values == number).row_sums()


def counting_problem(facts: ModelFacts) -> str:
    """What is wrong with a row whose text holds the token that a model's head counts."""
    return (
        f"has a separator (id {facts.counted_id}) inside its text, and {facts.name} finds its place in a row by "
        "counting those. To read it as plain text, set special_text='escape' in the policy."
    )
