"""Fitting a Trainer's batches into memory: the budget that they are split to, which falls when one runs out."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from hfpad.errors import HfpadError, count
from hfpad.modeling.memory import is_out_of_memory, release_memory
from hfpad.planning.batches import Budget
from hfpad.training.split_examples import Examples, Splitting

Prediction = tuple[torch.Tensor | None, Any, Any]


class OutOfMemory(HfpadError, torch.OutOfMemoryError):
    """A batch ran out of memory, and could not be split. Also torch's error, for code that catches that."""


class Fitting:
    """The budget of training, or that of evaluation.

    Attributes:
        budget: None while batches run as the loader made them.
        remedy: What to do about a batch that cannot be split, where `max_tokens` would not help.
    """

    def __init__(self, stage: str) -> None:
        self.budget: Budget | None = None
        self._stage, self.remedy = stage, ""

    def plan(self, batch: Any, splitting: Splitting) -> tuple[Examples, list[list[int]]] | None:
        """A batch's examples, and which of them run together. None if it runs whole."""
        if self.budget is None or (examples := splitting.examples_of(batch)) is None:
            return None
        return examples, examples.groups(self.budget)

    def parts(self, batch: Any, splitting: Splitting | None) -> list[Any]:
        """A batch in parts that fit the budget. It stays whole if it fits, or cannot be split."""
        plan = splitting and self.plan(batch, splitting)
        return plan[0].split(plan[1]) if plan and len(plan[1]) > 1 else [batch]

    def limit_after(self, part: Any, splitting: Splitting, error: BaseException, obstacle: str | None) -> int:
        """The `max_tokens` to try after this part ran out of memory.

        Raises:
            OutOfMemory: If it is one example, or if there is an `obstacle` to splitting it.
        """
        if (examples := splitting.examples_of(part)) is None:
            problem = "A batch ran out of memory, and hfpad cannot tell which of its values belong to which row."
            raise OutOfMemory(f"{problem} Lower the batch size.\n{error}")
        tokens = examples.tokens(range(len(examples)))
        if len(examples) == 1:
            name, size = examples.name(0), count(tokens, "token")
            raise OutOfMemory(
                f"In {self._stage}, {name} runs out of memory even alone, with {size}. Prepare the rows with a lower "
                f"max_length, or save memory, as with gradient_checkpointing=True.\n{error}"
            )
        if obstacle:
            least = max(examples.tokens([each]) for each in range(len(examples)))
            remedy = self.remedy or f"Set max_tokens={max(tokens // 2, least)}."
            raise OutOfMemory(
                f"In {self._stage}, a batch of {tokens:,} tokens ran out of memory, and cannot be tried again in "
                f"parts, since {obstacle}. {remedy}\n{error}"
            )
        return tokens // 2

    def lower(self, max_tokens: int) -> None:
        """Split all later batches to this budget, and free what the failed one held."""
        budget = self.budget or Budget(max_tokens=max_tokens)
        self.budget = replace(budget, max_tokens=max_tokens, quadratic_length=None)
        logging.getLogger("hfpad").warning(
            f"hfpad: out of memory in {self._stage}. Going on in parts of at most max_tokens={max_tokens}, with the "
            "same results."
        )
        release_memory()

    def predict(
        self,
        batch: Mapping[str, Any],
        splitting: Splitting,
        obstacle: str | None,
        step: Callable[[Any], Prediction],
        join: Callable[[Examples, list[list[int]], list[Any], list[Prediction]], Prediction],
    ) -> Prediction:
        """Run a step of evaluation on a batch, or on its parts, whose results are then joined."""
        while True:
            plan = None if obstacle else self.plan(batch, splitting)
            is_whole = plan is None or len(plan[1]) == 1
            parts, results = [batch] if plan is None or is_whole else plan[0].split(plan[1]), []
            try:
                for part in parts:
                    results.append(step(part))
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                limit = self.limit_after(parts[len(results)], splitting, error, obstacle)
            else:
                return results[0] if plan is None or is_whole else join(*plan, parts, results)
            results.clear()
            self.lower(limit)
