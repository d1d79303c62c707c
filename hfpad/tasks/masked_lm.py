"""Masked language modelling. The masks are drawn by the collator."""

from __future__ import annotations

import numbers
from dataclasses import KW_ONLY, dataclass, replace

import numpy as np

from hfpad.encoding.encoder import Encoder
from hfpad.errors import HfpadError, RowError, cite
from hfpad.schema import Masking, Schema
from hfpad.tasks.base import Rows, Task
from hfpad.tasks.examples import Examples


@dataclass(frozen=True)
class MaskedLM(Task):
    """Rows without labels, which the collator masks afresh each time, never at padding or special tokens.

    As in BERT, 80% of the chosen tokens become the mask token, 10% a random one, and 10% stay.

    Args:
        probability: The chance that a token is chosen.
        whole_word: Choose all the pieces of a word together.
    """

    name = "masked_lm"
    label_kind = "masked_lm"
    column_fields = ("text",)

    text: str = "text"
    _: KW_ONLY
    probability: float = 0.15
    whole_word: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.probability, numbers.Real) or not 0 < self.probability <= 1:
            raise HfpadError(f"probability must be above 0 and at most 1, not {cite(self.probability)}.")
        self._set("probability", float(self.probability))

    def schema(self) -> Schema:
        return replace(super().schema(), masking=Masking(self.probability, self.whole_word))

    def rows(self, examples: Examples, encoder: Encoder) -> Rows:
        vocabulary = encoder.vocabulary
        _ = vocabulary.mask_id  # Fail now, not at the first batch.
        tokens = encoder.tokenize(examples.texts(self.text))
        maskable = tokens.ids.like(~vocabulary.is_control[tokens.ids.values]).row_sums()
        if not maskable.all():
            raise RowError(np.flatnonzero(maskable == 0), "has no token to train on.", self.text)
        return Rows.of(encoder.encode(tokens))
