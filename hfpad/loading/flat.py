"""Flat batches: a causal model's rows end to end, with no padding at all.

input_ids       a a a b b
position_ids    0 1 2 0 1
labels          - a a - b
cu_seq_lens_q   0     3   5
"""

from __future__ import annotations

from collections.abc import MutableMapping
from typing import Any

import numpy as np

from hfpad.arrays.ragged import Array, Ragged, offsets_of, ranges
from hfpad.encoding.encoder import Encoder
from hfpad.encoding.padder import IGNORE, TensorKind, convert
from hfpad.loading.frame import Frame
from hfpad.modeling.flat_ids import FlatIds


def suits(kind: str | None, labels: Ragged | Array | None, frame: Frame, encoder: Encoder) -> bool:
    """Whether these rows are for a causal language model. In doubt they are padded, which is right for any model."""
    if labels is not None and not (isinstance(labels, Ragged) and frame.fits(labels) and labels.values.ndim == 1):
        return False
    facts = encoder.facts
    if kind or facts.labels:
        return kind == "causal_lm" or (facts.labels == "causal_lm" and (kind is None or labels is None))
    is_decoder = encoder.vocabulary.tokenizer.cls_token is None if facts.is_decoder is None else facts.is_decoder
    if labels is None or not is_decoder:
        return is_decoder
    assert isinstance(labels, Ragged)
    return bool(np.all((labels.values == frame.input_ids.values) | (labels.values == IGNORE)))


def mark_boundaries(batch: MutableMapping[str, Any], lengths: Array, kind: TensorKind, *, has_positions: bool) -> None:
    """Make a batch of one long row say where its sequences are, in the keys that transformers uses for that."""
    bounds = offsets_of(lengths)
    del batch["attention_mask"]
    if not has_positions:
        batch["position_ids"] = convert(ranges(np.zeros_like(lengths), lengths)[None], kind)
    for side in "qk":
        batch[f"cu_seq_lens_{side}"] = convert(bounds.astype(np.int32), kind)
        batch[f"max_length_{side}"] = int(lengths.max())
    if kind == "pt":
        batch["input_ids"] = batch["input_ids"].as_subclass(FlatIds)
