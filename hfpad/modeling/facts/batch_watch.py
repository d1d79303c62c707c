"""Faults that only some batches have, and that no probe can therefore rule out."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from hfpad.arrays.convert import to_numpy
from hfpad.arrays.ragged import Array, Ragged
from hfpad.errors import HfpadError, RowError, warn
from hfpad.modeling.facts.model_facts import ModelFacts


class BatchWatch:
    """Looks at each padded batch on its way to a model, and refuses one that would change an answer.

    A pickled copy starts afresh, so that use never changes a cache key.
    """

    def __init__(self, facts: ModelFacts, side: str, pad_id: int, is_fixed: bool = False) -> None:
        self._facts, self._side, self._pad_id, self._is_fixed = facts, side, pad_id, is_fixed
        self._said: set[str] = set()

    @classmethod
    def of(cls, facts: ModelFacts, side: str, pad_id: int, strategy: str) -> BatchWatch | None:
        """None for most models, which then pay nothing."""
        if strategy == "free" and not (facts.left_difference and facts.right_difference):  # It will skip the padding.
            facts = replace(facts, threshold=None, left_difference=None, right_difference=None)
        is_needed = facts.minds_padding(side) or facts.skips_pad_id or facts.counted_id is not None
        return cls(facts, side, pad_id, strategy == "max_length") if is_needed else None

    def __reduce__(self) -> tuple[Any, ...]:
        return BatchWatch, (self._facts, self._side, self._pad_id, self._is_fixed)

    def check(self, input_ids: Ragged, width: int) -> None:
        facts, lengths = self._facts, input_ids.lengths
        if not len(lengths) or not lengths.all():
            return
        if problem := _problem(facts, lengths, width, self._side, self._is_fixed):
            raise HfpadError(problem)
        if facts.skips_pad_id and (input_ids.values[input_ids.starts + lengths - 1] == self._pad_id).any():
            self._warn_once(
                f"A row ends in the pad token. {facts.name} takes that for padding, and classifies from the token "
                "before it. If that token is EOS, call tok.configure(model), which makes the head read it."
            )
        if facts.counted_id is not None:
            counts = times_held(input_ids, facts.counted_id)
            if (rows := np.flatnonzero(counts > counts.min())).size:
                raise RowError(rows, counting_problem(facts), "input_ids")

    def _warn_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            warn(message)


def padding_problem(facts: ModelFacts, attention_mask: Any, *, is_fixed: bool) -> str | None:
    """Why a row's answer would depend on the other rows of this batch, with the remedy; or None if it would not.

    Args:
        is_fixed: Whether every batch has this width, so that a row always has the same padding.
    """
    is_real = to_numpy(attention_mask) != 0
    side = "left" if is_real.argmax(1).any() else "right"
    return _problem(facts, is_real.sum(1), is_real.shape[1], side, is_fixed)


def _problem(facts: ModelFacts, lengths: Array, width: int, side: str, is_fixed: bool) -> str | None:
    shortest, threshold = int(lengths[lengths > 0].min(initial=width)), facts.threshold
    is_disturbed = (shortest < width and not is_fixed) or (facts.rows_interact and len(lengths) > 1)
    if is_disturbed and (caution := facts.caution(side)):
        return caution
    if threshold is None or not threshold.disturbs(shortest, width, side):
        return None
    remedy = "Lower max_length, or use batches of one row, or of equal lengths"
    if threshold.left_only:
        remedy = "Use Padding(side='right'), or lower max_length"
    elif threshold.is_rotary:
        remedy += ", or Padding('free')"
    elif not threshold.counts_all_rows:
        if is_fixed:
            return None
        remedy += ", or Padding('max_length')"
    return (
        f"{facts.name} cannot take a padded batch of more than {threshold.tokens:,} columns, where {threshold.cause}: "
        f"a row of {shortest:,} tokens would get another answer than it gets alone. {remedy}. If your model was loaded "
        "with other settings, call tok.configure(model). hfpad's inference functions keep such rows apart."
    )


def times_held(input_ids: Ragged, number: int) -> Array:
    return input_ids.like(input_ids.values == number).row_sums()


def counting_problem(facts: ModelFacts) -> str:
    """What is wrong with a row whose text holds the token that a model's head counts."""
    return (
        f"has a separator (id {facts.counted_id}) inside its text, and {facts.name} finds its place in a row by "
        "counting those. To read it as plain text, set special_text='escape' in the policy."
    )
