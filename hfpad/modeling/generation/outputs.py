"""What generation gives for one sample of one prompt."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length"]


@dataclass(eq=False)
class Output:
    """The new tokens of one sequence.

    Attributes:
        ids: Through the token that ended it.
        logprobs: Of each id under the model itself, before any logits processor. Empty unless they were asked for.
        finish_reason: None while it runs.
    """

    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finish_reason: FinishReason | None = None
