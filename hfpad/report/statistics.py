"""The figures in a length report."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from hfpad.checking.display import MarkedRow
from hfpad.ledger import Ledger
from hfpad.packing.counts import Packing
from hfpad.policies import Policy
from hfpad.report.excerpts import Excerpt
from hfpad.report.waste import Waste


@dataclass(frozen=True)
class Loss:
    """What one policy loses.

    Attributes:
        stride: That of its windows, if it has any.
        targets_lost: Tokens or words that would have been trained on; None if the task has no such labels.
    """

    max_length: int | None
    stride: int | None
    ledger: Ledger
    targets_lost: int | None


@dataclass(frozen=True, repr=False)
class LengthStatistics:
    """All that `length_report` measures. docs/report.md describes the fields."""

    tokenizer: str
    task: Mapping[str, Any]
    policy: Policy
    rows: int
    tokens: int
    targets: int | None
    quantiles: Mapping[str, int]
    histogram: Sequence[Mapping[str, int]]
    loss: Loss
    limits: Sequence[Loss]
    excerpts: Sequence[Excerpt]
    first_problem: str | None
    batching: Sequence[Waste]
    packing: Packing | None
    max_tokens: int
    recommended: Policy
    recommended_loss: Loss
    shared: float | None = field(default=None, kw_only=True)
    labelled_row: Sequence[MarkedRow] = field(default=(), kw_only=True)

    @property
    def dropped(self) -> float:
        """The largest share that the policy loses of anything: tokens, rows, answers, spans or targets."""
        ledger = self.loss.ledger
        return max(
            (ledger.tokens_dropped + (self.packing.tokens_dropped if self.packing else 0)) / max(ledger.tokens_in, 1),
            min(max(ledger.rows_skipped, ledger.answers_lost) / self.rows, 1),
            ledger.spans_lost / max(ledger.spans_in, 1),
            (self.loss.targets_lost or 0) / (self.targets or 1),
        )

    def to_dict(self) -> dict[str, Any]:
        """The report as plain data, fit for JSON."""
        policies = {"policy": self.policy.to_dict(), "recommended": self.recommended.to_dict()}
        return {**asdict(self), **policies, "dropped": self.dropped}
