"""From the columns of some rows to a batch.

1. Take packed rows apart, and give each choice of a multiple-choice row a row of its own.
2. Complete the schema, check the columns against it, and give the loss weights the axis of the labels.
3. Take off any padding that the rows came with, since it may be on the wrong side.
4. Pad, or lay the rows end to end.
5. Make the labels that a language model's rows lack, and convert.
6. Add what a processor makes of the rows' images and clips.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from hfpad.arrays.convert import TensorKind, convert
from hfpad.arrays.ragged import Array, Ragged
from hfpad.batches.batch import Batch
from hfpad.batches.layout import BatchLayout, layout_of
from hfpad.batches.pad_rows import pad_rows, stack_vectors
from hfpad.collating.batch_weights import add_weights, take_weights
from hfpad.collating.choices import fold_choices, has_choices, unfold_choices
from hfpad.collating.columns import Columns, as_column
from hfpad.collating.masking import MaskSeed, mask_tokens
from hfpad.collating.media_keys import converted, media_keys, take_items
from hfpad.collating.unpacking import Packs
from hfpad.data.foreign_rows import (
    TARGET_MASKS,
    check_left_out,
    check_spelling,
    is_for_causal_model,
    label_column,
    loss_of_batch,
    schema_of_batch,
)
from hfpad.data.weights import Weights
from hfpad.encoding.setup import Setup
from hfpad.errors import HfpadError, RowError, cite, warn
from hfpad.modeling.padding_free.flat_ids import FlatIds
from hfpad.schema import IGNORE, LOSS_WEIGHT, TOKEN_INPUTS, WEIGHT_COLUMNS, Schema


def collate_rows(
    columns: Columns,
    setup: Setup,
    declared: Schema,
    pad_values: Mapping[str, float],
    kind: TensorKind,
    seed: MaskSeed | None,
    *,
    skips_padding: bool = False,
) -> Batch:
    """Collate rows.

    Args:
        seed: Settles the masks of masked language modelling, which are otherwise random.
        skips_padding: Whether the model runs without padding, though these batches have some.
    """
    if "input_ids" not in columns.values:
        others = f", only {cite(list(columns.values))}" if columns.values else ""  # A Trainer removes raw columns.
        raise HfpadError(f"These rows have no input_ids{others}. Use tok.prepare first.")
    label = label_column(columns.values)
    # A class beside a language model's text, as IMDB has one, is no label of that model's.
    is_class = label == "label" and not isinstance(columns.values["label"], Ragged)
    if label is not None and not (is_class and (declared.copies_ids or declared.masking)):
        columns.rename(label, "labels", columns.numeric(label))
    if (declared.columns or pad_values) and len(columns.values["input_ids"]):
        declared.check_present(columns.values)
        check_spelling(pad_values, columns.values)
        for name in pad_values.keys() - {*columns.values, "labels"}:
            warn(f"pad_values names {cite(name)}, which the rows do not have.")
    check_left_out(columns.values, declared, setup, pad_values)

    owners, choices = None, 0  # for each sequence, its row
    packs = Packs.find(columns)
    weights, items = take_weights(columns, packs), take_items(columns, packs, setup)
    if packs:
        if packs.are_shared and not (setup.is_free or skips_padding):
            warn("Packed rows are taken apart and padded, which saves nothing. Use Padding('free') in the policy.")
        # Stored positions count from 0, which not every model does.
        keeps_positions = not packs.are_shared and setup.facts.counts_from_zero
        columns = packs.unpacked(columns, declared, keeps_positions=keeps_positions)
        owners, seed = packs.owners, seed and seed.unpacked(packs.sequences)
    elif has_choices(columns.values["input_ids"]):
        choices = unfold_choices(columns, declared)
        owners, declared = np.arange(len(columns.values["input_ids"])) // choices, replace(declared, choices=choices)
    try:
        arrays, schema, layout = _arrays(columns, weights, setup, declared, pad_values, seed)
        of_media: dict[str, Any] = {}
        if setup.vocabulary.processing and len(layout.lengths):
            of_media, schema, layout = media_keys(arrays, items, schema, layout, setup)
    except RowError as error:
        is_by_row = owners is None or (choices and error.column in WEIGHT_COLUMNS)
        raise error if is_by_row else error.renumbered(owners) from None
    if choices:
        layout = fold_choices(arrays, layout, declared, choices)
    batch = _as_batch(arrays, columns, schema, {*pad_values, *declared.columns}, kind)
    batch.update(converted(of_media, kind))
    batch.schema, batch.made_layout = schema, layout
    if layout.is_flat and kind == "pt":
        batch["input_ids"] = batch["input_ids"].as_subclass(FlatIds)
    return batch


def _as_batch(arrays: Mapping[str, Any], columns: Columns, schema: Schema, named: Set[str], kind: TensorKind) -> Batch:
    """Convert the arrays, and sort the columns into keys and extras. Inputs that the user `named` keep their dtype."""
    inputs, extras = {}, {}
    for name, values in arrays.items():
        column = schema.columns.get(name)
        if column is None or (name in TOKEN_INPUTS and column.role == "input"):
            inputs[name] = convert(values, kind) if isinstance(values, np.ndarray) else values
        elif column.role == "bookkeeping":
            extras[name] = _output(values, kind, columns.dtypes.get(name), widen=False)
        else:
            is_users = column.role == "input" and name in named
            inputs[name] = _output(values, kind, columns.dtypes.get(name), widen=not is_users)
    for name, values in columns.values.items():
        if name not in arrays and name != "attention_mask":
            extras[name] = values.tolist() if isinstance(values, Ragged) else values
    return Batch(inputs, extras=extras, offset_mapping=extras.get("offset_mapping"))


def _arrays(
    columns: Columns,
    weights: Sequence[Weights],
    setup: Setup,
    declared: Schema,
    pad_values: Mapping[str, float],
    seed: MaskSeed | None,
) -> tuple[dict[str, Any], Schema, BatchLayout]:
    """Steps 2 to 5, on single sequences. Bookkeeping that makes no array is left out."""
    ids = _flat_ids(columns.numeric("input_ids"), "input_ids")
    if is_copy := declared.copies_ids and "labels" not in columns.values:
        columns.values["labels"] = ids.like(ids.values.astype(np.int64))
    for name in TARGET_MASKS:
        if name in columns.values and name not in pad_values:  # One that is named there is the user's to apply.
            _mask_labels(columns, name, ids)
    schema = schema_of_batch(columns.values, declared, setup, pad_values)
    rows = _checked(columns, schema, ids)
    if weights:
        schema = add_weights(rows, weights, schema, declared)
    rows = _without_padding(rows, schema)

    ids, labels = rows["input_ids"], rows.get("labels")
    flat = setup.is_free and not declared.choices and _can_flatten(rows, schema)
    flat = flat and is_for_causal_model(ids, labels, declared, setup)
    if isinstance(labels, Ragged) and schema.columns["labels"].per == "token" and (flat or schema.loss is None):
        schema = replace(schema, loss="next_tokens" if flat else loss_of_batch(ids, labels, setup))

    arrays, layout = pad_rows(rows, schema, setup, flat=flat)
    if weights and arrays[LOSS_WEIGHT].ndim == 1 and not (flat or declared.choices) and _is_packed(rows):
        arrays[LOSS_WEIGHT] = arrays[LOSS_WEIGHT][layout_of(arrays).rows]
    if is_copy and "attention_mask" in arrays:
        arrays["labels"][arrays["attention_mask"] == 0] = IGNORE
    if declared.masking and labels is None:
        is_real, seed = arrays["attention_mask"] != 0, seed or MaskSeed.fresh(len(ids))
        arrays["labels"] = mask_tokens(arrays["input_ids"], is_real, declared.masking, setup.vocabulary, seed)
    return arrays, schema, layout


def _mask_labels(columns: Columns, name: str, ids: Ragged) -> None:
    """Where there is a label for each token, ignore those at which this column is 0."""
    labels = columns.values.get("labels")
    if isinstance(labels, Ragged) and labels.values.ndim == 1 and labels.has_rows_of(ids):
        mask = _flat_ids(columns.numeric(name), name)
        _check_per_token(mask, ids, name)
        columns.values["labels"] = labels.like(np.where(mask.values == 0, np.int64(IGNORE), labels.values))


def _check_per_token(values: Ragged, ids: Ragged, name: str) -> None:
    if not values.has_rows_of(ids):
        odd = np.flatnonzero(values.lengths != np.resize(ids.lengths, len(values)))
        how = "Collator(task=...)" if name == "labels" else "Column(per='row') in the schema of a task"
        advice = f" If they are not one per token, say so with {how}." * (name not in TOKEN_INPUTS)
        raise RowError(odd, f"has {values.lengths[odd[0]]} values for {ids.lengths[odd[0]]} tokens.{advice}", name)


def _flat_ids(values: Ragged | Array, name: str) -> Ragged:
    if not isinstance(values, Ragged) or values.values.ndim > 1:
        raise HfpadError(f"Column {name!r} needs one flat list for each row. For a single row, pass [row].")
    if values.values.dtype.kind == "f" and (rows := values.row_numbers()[values.values % 1 != 0]).size:
        raise RowError(np.unique(rows), "holds numbers that are not whole.", name)
    return values


def _checked(columns: Columns, schema: Schema, ids: Ragged) -> dict[str, Any]:
    """The columns that become arrays, each as the schema describes it."""
    rows: dict[str, Any] = {"input_ids": ids}
    for name, column in schema.columns.items():
        values = columns.values[name]
        if column.role == "bookkeeping":
            if column.per == "token" or isinstance(values, np.ndarray):
                rows[name] = values
        elif name != "input_ids":
            rows[name] = values = (
                _flat_ids(columns.numeric(name), name) if name in TOKEN_INPUTS else columns.numeric(name)
            )
            if column.per == "token" and isinstance(values, Ragged):
                _check_per_token(values, ids, name)
            elif column.per not in ("token", "row") and isinstance(values, np.ndarray):
                rows[name] = as_column(list(values))  # The lists of packed sequences were equally long.
    return rows


def _without_padding(rows: dict[str, Any], schema: Schema) -> dict[str, Any]:
    """Each row from its first real token to its last, by its own attention mask. Positions move along."""
    mask, lengths = rows.get("attention_mask"), rows["input_ids"].lengths
    starts = None
    if mask is not None and np.count_nonzero(mask.values) < len(mask.values):
        real = mask.values != 0
        starts, stops = mask.lengths, np.zeros_like(lengths)
        np.minimum.at(starts, mask.row_numbers()[real], mask.positions()[real])
        np.maximum.at(stops, mask.row_numbers()[real], mask.positions()[real] + 1)
        lengths = np.maximum(stops - starts, 0)
    if np.count_nonzero(lengths) < len(lengths):
        problem = "is empty, so a model would have nothing to read. Leave it out."
        raise RowError(np.flatnonzero(lengths == 0), problem, "input_ids")

    for name, values in rows.items():
        column = schema.columns[name]
        if column.role == "position":
            given = stack_vectors(values, name) if isinstance(values, Ragged) else values
            rows[name] = (moved := given.T - (0 if starts is None else starts)).T
            if (outside := np.argwhere(((moved < 0) | (moved >= lengths)).T)).size:
                problem = f"points at token {given[tuple(outside[0])]} of {lengths[outside[0, 0]]}."
                raise RowError(np.unique(outside[:, 0]), f"{problem} For no answer, point at the first token.", name)
        elif starts is not None and column.per == "token" and isinstance(values, Ragged):
            rows[name] = values.slice(starts, lengths)
    return rows


def _can_flatten(rows: Mapping[str, Any], schema: Schema) -> bool:
    """Whether nothing in these rows needs a rectangle.

    These do: a hole in a mask, a row that still holds several sequences, a position, and a target of another shape.
    """
    mask, labels = rows.get("attention_mask"), rows.get("labels")
    if not len(rows["input_ids"]) or (mask is not None and not mask.values.all()):
        return False
    if _is_packed(rows):
        return False
    if labels is not None and not (schema.columns["labels"].per == "token" and labels.values.ndim == 1):
        return False
    return not any(column.role == "position" or column.per == "target_token" for column in schema.columns.values())


def _is_packed(rows: Mapping[str, Any]) -> bool:
    """Whether the mask or the position ids of some row show several sequences."""
    if "position_ids" not in rows and not (
        "attention_mask" in rows and rows["attention_mask"].values.max(initial=0) > 1
    ):
        return False
    is_real = BatchLayout.padded(rows["input_ids"].lengths).is_real
    marks = {name: rows[name].padded(is_real, 0) for name in ("attention_mask", "position_ids") if name in rows}
    return layout_of({"attention_mask": is_real, **marks}).is_packed


def _output(values: Array, kind: TensorKind, dtype: Any, *, widen: bool) -> Any:
    """Keep the `dtype` that a column came with, or else give what `torch.tensor` gives for Python numbers.

    With `widen`, whole numbers become int64 in any case, as losses and embeddings need.
    """
    numbers = values.dtype.kind
    if (numbers in "biu" and widen) or (numbers in "iu" and dtype is None):
        values = values.astype(np.int64, copy=False)
    elif numbers == "f" and values.itemsize == 8 and dtype is None and kind == "pt":
        values = values.astype(np.float32)
    output = convert(values, kind)
    return output.bfloat16() if dtype is torch.bfloat16 and kind == "pt" else output
