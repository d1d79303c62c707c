"""Collating without a tokenizer: audio, time series, video features, or the ids of another alphabet.

The rows go through the same steps as text. Their main input is a column with a value for each token, beside stand-in
`input_ids` that are taken out again.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NoReturn, cast

import numpy as np

from hfpad.arrays.convert import TensorKind
from hfpad.arrays.ragged import Ragged
from hfpad.batches.batch import Batch
from hfpad.collating.columns import Columns, as_column
from hfpad.collating.steps import collate_rows
from hfpad.data.foreign_rows import main_input, schema_of_frames
from hfpad.encoding.setup import Setup
from hfpad.encoding.vocabulary import Vocabulary
from hfpad.errors import HfpadError, RowError
from hfpad.modeling.facts.model_facts import ModelFacts
from hfpad.policies import Policy
from hfpad.schema import Schema


class _NoVocabulary:
    max_length = processing = None

    @property
    def tokenizer(self) -> NoReturn:
        raise HfpadError("This needs a tokenizer, and was given a Policy. Pass the tokenizer in its place.")

    identity = tokenizer


def setup_without_tokenizer(policy: Policy) -> Setup:
    """What a policy resolves to by itself: its own limit, and by default padding on the right."""
    if policy.padding.strategy == "free":
        raise HfpadError("Padding('free') is for text, and needs a tokenizer. Use Padding('longest').")
    if policy.padding.strategy == "max_length" and policy.max_length is None:
        raise HfpadError("Padding('max_length') needs a limit. Set Policy(max_length=...).")
    facts = ModelFacts(inputs=("input_ids", "attention_mask", "token_type_ids"))
    return Setup(cast(Vocabulary, _NoVocabulary()), policy, facts, asked=policy, fills={}, first_position=None)


def main_input_of_row(row: Any, pad_values: Mapping[str, float]) -> str:
    return main_input(Columns.of([row]).values, pad_values)


def collate_frames(
    columns: Columns, setup: Setup, declared: Schema, pad_values: Mapping[str, float], kind: TensorKind
) -> Batch:
    """Collate rows whose main input has time as its first axis: `(time,)` or `(time, features)`."""
    if declared.masking:
        raise HfpadError("Masked language modelling needs a tokenizer's mask token. Pass the tokenizer, not a Policy.")
    values = columns.values
    values.update({name: as_column(cells) for name, cells in values.items() if isinstance(cells, list)})
    name = main_input(values, pad_values)
    frames = columns.numeric(name)
    if not isinstance(frames, Ragged):
        raise HfpadError(f"Column {name!r} needs a sequence for each row. For a single row, pass [row].")
    if setup.max_length and (rows := np.flatnonzero(frames.lengths > setup.max_length)).size:
        problem = f"has {frames.lengths[rows[0]]:,} frames, over max_length={setup.max_length}."
        raise RowError(rows, f"{problem} Nothing is cut while padding: split the row, or raise max_length.", name)

    schema = schema_of_frames(values, name, declared)
    if name == "input_ids":
        setup = replace(setup, fills={name: int(pad_values.get(name, 0))})
        return collate_rows(columns, setup, schema, pad_values, kind, None)
    if declared.copies_ids and "labels" not in values:
        raise HfpadError(f"These rows have no labels, and {name!r} holds no ids to predict. Give them labels.")
    values["input_ids"] = frames.like(np.zeros(len(frames.values), np.uint8))
    try:
        batch = collate_rows(columns, setup, schema, pad_values, kind, None)
    except RowError as error:
        column = name if error.column == "input_ids" else error.column
        raise RowError(error.rows, error.problem.replace(" tokens", " frames"), column) from None
    del batch["input_ids"]
    return batch
