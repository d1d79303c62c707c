"""What each way of batching spends, by the planners that the loader uses."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from hfpad.arrays.ragged import Array
from hfpad.packing.counts import Packing
from hfpad.planning.batches import BatchPlanner, Budget, PlainPlanner, Planner
from hfpad.planning.budgets import round_budget
from hfpad.planning.widths import padded_width
from hfpad.policies import Padding, Policy

SEED = 0


@dataclass(frozen=True)
class Waste:
    """One epoch under one way of batching.

    Attributes:
        padding: The share of the cells that are padding.
        attention: The cells of all attention matrices, as a multiple of what the rows need alone.
    """

    name: str
    how: str
    steps: int
    padding: float
    attention: float


def token_budget(lengths: Array, policy: Policy, batch_size: int, choices: int) -> int:
    """A round number near as many tokens as `batch_size` rows hold on average, with room for the longest."""
    longest = padded_width(int(lengths.max()), _dynamic(policy), policy.max_length)
    return round_budget(round(float(lengths.mean()) * batch_size) * choices, longest * choices)


def wastes(
    lengths: Array,
    tokens: int,
    policy: Policy,
    batch_size: int,
    max_tokens: int,
    *,
    choices: int,
    packing: Packing | None,
) -> list[Waste]:
    """Each way of batching rows of these lengths, which hold so many tokens.

    Args:
        choices: How many sequences a row has. `lengths` are those of the longest.
        packing: What `pack` makes of them, if it can.
    """
    limit, needed = policy.max_length or int(lengths.max()), np.square(lengths, dtype=float).sum()

    def measured(name: str, how: str, planner: Planner, padding: Padding) -> Waste:
        batches, _ = planner.plan(np.random.default_rng([SEED, 0]))
        longest = np.maximum.reduceat(lengths[batches.values], batches.starts).tolist()
        widths = np.array([padded_width(length, padding, limit) for length in longest], float)
        cells = batches.lengths * widths
        return Waste(
            name, how, planner.steps, float(1 - tokens / cells.sum() / choices), float(cells @ widths / needed)
        )

    dynamic, plain = _dynamic(policy), PlainPlanner(len(lengths), batch_size)
    by_rows = Budget(batch_size, padding=dynamic, max_length=limit)
    by_tokens = replace(by_rows, batch_size=None, max_tokens=max(max_tokens // choices, 1))
    found = [
        measured("fixed", f"{batch_size} rows, padded to {limit:,}", plain, Padding("max_length")),
        measured("dynamic", f"{batch_size} random rows", plain, dynamic),
        measured("grouped", f"{batch_size} rows of like length", BatchPlanner(lengths, by_rows), dynamic),
        measured("token budget", f"max_tokens={max_tokens}", BatchPlanner(lengths, by_tokens), dynamic),
    ]
    if packing:
        how = f"{batch_size} rows of {packing.max_length:,}, {packing.fill:.1%} full"
        found.append(Waste("packed", how, packing.steps(batch_size)[1], 0.0, 1.0))
    return found


def _dynamic(policy: Policy) -> Padding:
    padding = policy.padding
    return padding if padding.strategy in ("longest", "buckets") else Padding(multiple_of=padding.multiple_of)
