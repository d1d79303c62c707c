"""The few made-up rows that the probe runs."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from hfpad.batches.layout import BatchLayout

TEXT = -1
"""In a template, the place of a text."""


@dataclass(frozen=True)
class ProbeTokens:
    """What the probe must know of a tokenizer. Heads look for its special tokens, so the rows hold them.

    Attributes:
        templates: The ids around one text, and around a pair if it takes pairs: `(101, TEXT, 102)`.
        size: How many ids it has.
    """

    templates: tuple[tuple[int, ...], ...]
    pad_id: int
    size: int

    def within(self, rows: int | None) -> ProbeTokens:
        """Only ids that an embedding of so many rows has. On a GPU, any other would end the process."""
        size = min(self.size, rows or self.size)
        limit = rows or max(self.size, self.pad_id + 1)
        templates = tuple(tuple(slot for slot in template if slot < limit) for template in self.templates)
        return ProbeTokens(templates, self.pad_id if self.pad_id < limit else 0, size)

    def rows(self, template: Sequence[int], lengths: Sequence[int]) -> list[list[int]]:
        """Rows of about these lengths, with text from the middle of the vocabulary, where no id is special."""
        draw, texts = random.Random(0), template.count(TEXT)
        ordinary = range(self.size // 4, self.size // 2 + 1)
        rows = []
        for length in lengths:
            each = max((length - len(template)) // texts + 1, 1)
            pieces = [draw.choices(ordinary, k=each) if slot == TEXT else [slot] for slot in template]
            rows.append([number for piece in pieces for number in piece])
        return rows

    def batch(
        self, rows: Sequence[Sequence[int]], side: str = "right", first_position: int | None = None
    ) -> dict[str, torch.Tensor]:
        """Rows as a model's inputs, laid out as hfpad's own batches are."""
        mask = torch.from_numpy(BatchLayout.padded([len(row) for row in rows], side=side).is_real)
        ids = torch.full(mask.shape, max(self.pad_id, 0))
        ids[mask] = torch.tensor([number for row in rows for number in row])
        inputs = {"input_ids": ids, "attention_mask": mask.long()}
        if first_position is not None:
            inputs["position_ids"] = (mask.cumsum(1) + first_position - 1) * mask
        return inputs
