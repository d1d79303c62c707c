"""A schema for rows that hfpad did not make, and for the columns that a task did not declare.

This is the only module that guesses what a column means. It goes by what is declared, then by the model's head, then by
the column's name and lengths. Where a doubt is left that would change a batch, it asks.
"""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from hfpad.arrays.arrow import is_list
from hfpad.arrays.ragged import Array, Ragged
from hfpad.arrays.stored import list_lengths
from hfpad.batches.layout import SEQ_LENGTHS
from hfpad.encoding.setup import Setup
from hfpad.errors import HfpadError, cite
from hfpad.modeling.facts.model_facts import ModelFacts
from hfpad.planning.widths import padded_width
from hfpad.policies import Policy
from hfpad.schema import IGNORE, STANDARD, WEIGHT_COLUMNS, Column, Schema
from hfpad.tasks.base import LABEL_KINDS

LABEL_COLUMNS = ("labels", "label", "label_ids")
"""The names that labels go by. The first that the rows have counts."""

TARGET_MASKS = ("completion_mask", "assistant_masks")
"""TRL's marks of the tokens to train on."""

# What transformers calls the inputs that come with text. They are known by name, since the model may not be.
_MEDIA = re.compile(
    r"(\w+_)?pixel_(values|mask|attention_mask)\w*|input_(features|values)(_mask)?|\w+_grid_thw|image_(sizes|patches)"
    r"|flattened_patches|visual_(feats|embeds)|audio_values|(decoder_)?inputs_embeds"
)
_BESIDE_TEXT = re.compile(
    r"bbox|(global|cross|entity)_attention_mask|mm_token_type_ids|(next_sentence|sentence_order)_label"
)
_READ_BY_COLLATOR = frozenset([*LABEL_COLUMNS, SEQ_LENGTHS, *WEIGHT_COLUMNS])
_ROW_LABELS, _TOKEN_LABELS = (LABEL_KINDS[kind].columns["labels"] for kind in ("classification", "causal_lm"))
_ROW_EXTRA, _TOKEN_EXTRA = Column("bookkeeping", per="row"), Column("bookkeeping")
_HEADS = {kind: replace(schema, copies_ids=False, masking=None) for kind, schema in LABEL_KINDS.items()}


def schema_of_head(facts: ModelFacts) -> Schema:
    """The labels that a model's head takes. A head never has labels made for it."""
    schema = _HEADS.get(facts.labels or "") or Schema()
    # After a learned prompt, even a row's first token is predicted.
    return replace(schema, loss="tokens") if facts.virtual_columns and schema.loss == "next_tokens" else schema


def label_column(names: Any) -> str | None:
    for name in LABEL_COLUMNS:
        if name in names:
            return name
    return None


def is_model_input(name: str, known: Schema, setup: Setup) -> bool:
    """Whether a column is among a batch's keys, or is needed to make them."""
    column = known.columns.get(name) or STANDARD.columns.get(name)
    is_needed = name in _READ_BY_COLLATOR or (column is not None and column.role != "bookkeeping")
    return is_needed or name in (setup.facts.inputs or setup.vocabulary.tokenizer.model_input_names)


def is_left_out(name: str, known: Schema, setup: Setup) -> bool:
    """Whether a column would go to a batch's extras only because nothing is known of it."""
    return name not in STANDARD.columns and not _MEDIA.fullmatch(name) and not is_model_input(name, known, setup)


def is_telling(name: str) -> bool:
    """Whether a column's name says that it changes what a model reads or learns, whatever the model."""
    return name in TARGET_MASKS or bool(_MEDIA.fullmatch(name) or _BESIDE_TEXT.fullmatch(name))


def check_left_out(rows: Mapping[str, Any], known: Schema, setup: Setup, pad_values: Collection[str]) -> None:
    """Refuse a column that is named like a model's input, if it would not reach the model as it must."""
    facts = setup.facts
    for name in rows.keys() - STANDARD.columns.keys() - known.columns.keys():
        if name in pad_values or not is_telling(name) or _is_text_or_missing(rows[name]):
            continue
        if _MEDIA.fullmatch(name):
            raise HfpadError(
                f"Column {name!r} holds a model's images, audio or embeddings, which hfpad's collator cannot batch "
                "beside the main input. Prepare the conversations with hfpad.PolicyProcessor; or to do without, "
                "remove the column."
            )
        was_tried = facts.right_difference is not None  # so the inputs are the model's own, and not a config's guess
        if _BESIDE_TEXT.fullmatch(name) and not was_tried and not is_model_input(name, known, setup):
            raise HfpadError(
                f"Column {name!r} is an input of some models, and hfpad cannot tell whether yours takes it. Call "
                f"tok.configure(model); or pass pad_values={{{name!r}: 0}} to give it to the model; or remove it."
            )


def _is_text_or_missing(values: Any) -> bool:
    return isinstance(values, list) and all(isinstance(cell, str | None) for cell in values)


def check_spelling(pad_values: Iterable[str], names: Collection[str]) -> None:
    """Refuse a name in `pad_values` that only resembles a column's. That column would not reach the model."""
    others = set(names) - {*pad_values, *STANDARD.columns, *_READ_BY_COLLATOR}
    for name in set(pad_values) - {*names, "labels"}:
        if close := difflib.get_close_matches(name, others, n=1, cutoff=0.8):
            raise HfpadError(f"pad_values names {cite(name)}, which the rows lack. Did you mean {cite(close[0])}?")


def schema_of_table(table: pa.Table, known: Schema, order: Array | None = None) -> Schema:
    """A schema for all the columns of a table, judged by all its rows or those in `order`. No token is read."""
    rows = slice(None) if order is None else order
    tokens, columns = list_lengths(table["input_ids"])[rows], {}
    for name, kind in zip(table.column_names, table.schema.types, strict=True):
        lengths = list_lengths(table[name])[rows] if is_list(kind) else None
        fits = lengths is not None and np.array_equal(lengths, tokens)
        is_vector = lengths is not None and pa.types.is_floating(kind.value_type) and _are_equal(lengths)
        fits |= name in WEIGHT_COLUMNS and lengths is not None  # whose nulls stand for lists
        is_alias = name in LABEL_COLUMNS[1:]
        columns[name] = _column(
            name, known, is_list=fits if is_alias else lengths is not None, fits=fits, is_vector=is_vector
        )
    return known.with_columns(**columns)


def schema_of_batch(rows: Mapping[str, Any], known: Schema, setup: Setup, pad_values: Mapping[str, float]) -> Schema:
    """A schema for exactly these columns, of which `labels` holds the labels."""
    ids, labels, inputs = rows["input_ids"], rows.get("labels"), setup.facts.inputs
    are_lists = isinstance(labels, Ragged)
    is_vector = isinstance(labels, Ragged) and labels.values.dtype.kind == "f" and _are_equal(labels.lengths)
    if are_lists and known.loss is None:
        head = schema_of_head(setup.facts)
        if head.loss and not (is_vector and head.names_per("target_token")):  # An encoder-decoder may classify.
            known = replace(known.with_columns(**head.columns), loss=head.loss)

    columns = {}
    for name, values in rows.items():
        is_ragged = isinstance(values, Ragged)
        fits = values is ids or (is_ragged and values.has_rows_of(ids))
        column = _column(name, known, is_list=is_ragged, fits=fits, is_vector=is_vector)
        if name == "token_type_ids" and inputs and name not in inputs:
            column = _TOKEN_EXTRA if fits else _ROW_EXTRA
        elif name != "labels" and name in _READ_BY_COLLATOR:
            column = _ROW_EXTRA
        elif column.role == "bookkeeping" and (name in pad_values or is_model_input(name, known, setup)):
            are_features = is_ragged and not fits and values.values.dtype.kind == "f" and _are_equal(values.lengths)
            column = Column("input", per="row" if are_features else "token", fill=pad_values.get(name, 0))
        elif name in pad_values:
            column = replace(column, fill=pad_values[name])
        columns[name] = column
    return Schema(columns, known.loss, target_policy=known.target_policy)


def main_input(rows: Mapping[str, Any], pad_values: Mapping[str, float]) -> str:
    """Which column holds the sequences of rows that no tokenizer made.

    It is `input_ids`; or else the one sequence whose name begins with "input"; or the first that `pad_values` names;
    or the only one.
    """
    if "input_ids" in rows:
        return "input_ids"
    others = (*LABEL_COLUMNS, *WEIGHT_COLUMNS, *STANDARD.columns)
    names = [name for name, values in rows.items() if name not in others and _holds_sequences(values)]
    inputs = [name for name in names if name.startswith("input")]
    found = inputs if len(inputs) == 1 else [name for name in pad_values if name in names][:1] or names
    if len(found) == 1:
        return found[0]
    if found:
        raise HfpadError(
            f"The sequences could be any of {cite(found)}. Name the model's inputs in pad_values, the main one first, "
            f"as in pad_values={{{cite(found[0])}: 0}}."
        )
    raise HfpadError(f"None of the columns {cite(list(rows))} holds sequences of numbers, or of vectors of numbers.")


def _holds_sequences(values: Any) -> bool:
    """Whether a column holds sequences of numbers, if only in some rows: the others then get an error of their own."""
    if not isinstance(values, list):
        return isinstance(values, Ragged)
    cell = next((cell for cell in values if cell is not None), None)
    while isinstance(cell, list | tuple) and cell:
        cell = cell[0]
        if isinstance(cell, int | float):
            return True
    return getattr(cell, "ndim", 0) > 0


def schema_of_frames(rows: Mapping[str, Any], name: str, known: Schema) -> Schema:
    """A schema for rows whose main input is `name`. Labels that are not one for each frame have their own length."""
    labels = rows.get(label_column(rows) or "")
    # Here the frames are the batch's tokens.
    frames = {each: replace(known.columns[each], per="token") for each in known.names_per("frame")}
    known = known.with_columns(**{name: known.columns.get(name, Column("input")), **frames})
    if known.loss or not isinstance(labels, Ragged):
        return known
    column = _TOKEN_LABELS if labels.has_rows_of(rows[name]) else LABEL_KINDS["seq2seq"].columns["labels"]
    return replace(known.with_columns(labels=column), loss="tokens", target_policy=Policy())


def _column(name: str, known: Schema, *, is_list: bool, fits: bool, is_vector: bool) -> Column:
    """What is declared, or else the best guess. `fits` says that each row's list is as long as its ids."""
    is_label = name in LABEL_COLUMNS
    column = known.columns.get("labels" if is_label else name) or STANDARD.columns.get(name)
    if is_label and (column is None or not is_list):
        return _ROW_LABELS if not is_list or known.choices or (is_vector and not fits) else _TOKEN_LABELS
    if column is None:
        return _TOKEN_EXTRA if fits else _ROW_EXTRA
    is_stale = column.role == "bookkeeping" and column.per == "token" and not fits  # The ids were changed since.
    return _ROW_EXTRA if is_stale else column


def _are_equal(lengths: Array) -> bool:
    return len(lengths) > 0 and lengths.min() == lengths.max()


def loss_of_batch(ids: Ragged, labels: Ragged, setup: Setup) -> Literal["tokens", "next_tokens"]:
    """What undeclared labels, one for each token, are: tags or next-token targets. Often both pad alike."""
    lengths = ids.lengths
    is_padded = lengths < padded_width(int(lengths.max(initial=0)), setup.policy.padding, setup.max_length)
    are_floats = labels.values.dtype.kind == "f"
    if are_floats and len(labels) > 1 and _are_equal(lengths) and is_padded.any():
        raise _ask("a vector for each row, or one for each token", "classification", "token_classification")
    # Only the first label of a row with padding before it is treated differently by a causal model.
    firsts = labels.values[labels.starts[is_padded]]
    if setup.side == "right" or are_floats or labels.values.ndim > 1 or (firsts == IGNORE).all():
        return "tokens"
    if np.array_equal(labels.values, ids.values):
        return "next_tokens"
    raise _ask("next-token targets or tags, which left padding treats differently", "causal_lm", "token_classification")


def _ask(doubt: str, *kinds: str) -> HfpadError:
    options = " or ".join(f"Collator(tok, task={kind!r})" for kind in kinds)
    return HfpadError(f"The labels could be {doubt}. Say which: {options}.")


def is_for_causal_model(ids: Ragged, labels: Ragged | None, declared: Schema, setup: Setup) -> bool:
    """Whether rows are for a causal language model. In doubt they are not, since padding is right for any model."""
    head = schema_of_head(setup.facts)
    if declared.loss or head.loss:
        head_decides = declared.loss is None or (labels is None and declared.masking is None)
        return declared.loss == "next_tokens" or (head_decides and head.loss == "next_tokens")
    is_decoder = setup.facts.is_decoder
    if is_decoder is None:
        is_decoder = setup.vocabulary.tokenizer.cls_token is None
    return is_decoder and (labels is None or bool(np.all((labels.values == ids.values) | (labels.values == IGNORE))))


def packed_per(sizes: Array, ids: Ragged, sequences: Ragged, declared: Column | None) -> str:
    """What lists of these sizes in packed rows have a value for: each `"token"`, each `"sequence"`, or the `"row"`."""
    fitting = {"token": np.array_equal(sizes, ids.lengths), "sequence": np.array_equal(sizes, sequences.lengths)}
    order = ("sequence",) if declared and declared.per != "token" else ("token", "sequence")
    return next((per for per in order if fitting[per]), "row")
