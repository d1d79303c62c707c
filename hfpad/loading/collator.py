"""One collator for every task."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from hfpad.arrays.convert import with_room_for
from hfpad.arrays.ragged import Array, Ragged
from hfpad.encoding.batch import Batch
from hfpad.encoding.padder import IGNORE, TENSOR_KINDS, TensorKind, convert
from hfpad.errors import HfpadError, RowError, check_choice, show
from hfpad.loading import labels
from hfpad.loading.columns import Column, Columns
from hfpad.tasks.base import Task
from hfpad.tokenizer import PolicyTokenizer

_TOKEN_INPUTS = ("input_ids", "token_type_ids", "attention_mask", "position_ids")
_POSITIONS = ("start_positions", "end_positions")
_DECODER_INPUTS = ("decoder_input_ids", "decoder_attention_mask")
_LABEL_NAMES = ("labels", "label", "label_ids")
_BOOKKEEPING_FILLS = {"sequence_ids": -1, "word_ids": -1, "special_tokens_mask": 1}


class Collator:
    """Pads rows into a `Batch`: a `data_collator` for the Trainer, a `collate_fn`, or a function for `map`.

    The model's inputs and labels become keys. Every other column goes to `batch.extras`, padded if it has a value
    for each token. Nothing is cut: a row over `max_length` is an error.

    Args:
        task: A task, or the name of one (`"causal_lm"`, `"token_classification"`, `"seq2seq"`, `"classification"`).
            It says what lists of labels mean, and is asked for where that matters and neither the rows nor the model
            tell. With `"causal_lm"`, rows without labels are their own labels.
        pad_values: What to pad columns of your own with, such as `{"weights": 0.0}`. A column that is named here
            becomes a key, so that it reaches the model or `compute_loss`.
        return_tensors: `"pt"`, `"np"`, or None for lists.
    """

    def __init__(
        self,
        tok: PolicyTokenizer,
        *,
        task: Task | str | None = None,
        pad_values: Mapping[str, float] | None = None,
        return_tensors: TensorKind = "pt",
    ) -> None:
        if not isinstance(tok, PolicyTokenizer):
            raise HfpadError(f"Collator needs a PolicyTokenizer, not {type(tok).__name__}. Use PolicyTokenizer(it).")
        check_choice("return_tensors", return_tensors, TENSOR_KINDS)
        self._kind = task.name if isinstance(task, Task) else task
        check_choice("task", self._kind, (*labels.KINDS, None))
        self.tokenizer = tok  # The stock Trainer saves a collator's `tokenizer` with each checkpoint.
        self.pad_values = _checked_pad_values({} if pad_values is None else pad_values)
        self.return_tensors = return_tensors

    def __call__(self, rows: Any) -> Batch:
        """Collate a list of rows, a dict of columns or an Arrow table."""
        return self.collate(Columns.of(rows))

    def collate(self, columns: Columns) -> Batch:
        padder = self.tokenizer._padder
        tokens = self._token_inputs(columns)
        input_ids = tokens["input_ids"]
        cells = padder.cells(input_ids.lengths)
        inputs = padder.model_inputs(tokens, cells)
        batch = {name: convert(values, self.return_tensors) for name, values in inputs.items()}

        label_column = next((name for name in _LABEL_NAMES if name in columns.values), None)
        if label_column is not None:
            padded = self._labels(columns.numeric(label_column), input_ids, cells, inputs["attention_mask"])
            batch["labels"] = self._output(padded, columns.typed.get(label_column), widen=True)
        elif self._kind == "causal_lm":
            own = np.where(inputs["attention_mask"], inputs["input_ids"], IGNORE)
            labels.ignore_targets_after_padding(own, inputs["attention_mask"])
            batch["labels"] = self._output(own)

        extras = {}
        accepted = self.tokenizer._encoder.facts.inputs or self.tokenizer.tokenizer.model_input_names
        for name, column in columns.values.items():
            if name in tokens or name == label_column:
                continue
            if name in _POSITIONS or name in _DECODER_INPUTS or name in self.pad_values or name in accepted:
                padded = self._other_input(name, columns.numeric(name), input_ids, cells)
                batch[name] = self._output(padded, columns.typed.get(name), widen=name not in self.pad_values)
            else:
                extras[name] = self._extra(name, column, input_ids, cells, columns.typed.get(name))
        return Batch(batch, extras=extras, offset_mapping=extras.get("offset_mapping"))

    def _token_inputs(self, columns: Columns) -> dict[str, Ragged]:
        if "input_ids" not in columns.values:
            raise HfpadError(f"These rows have no input_ids, only {show(list(columns.values))}. Use tok.prepare first.")
        accepted = self.tokenizer._encoder.facts.inputs
        tokens: dict[str, Ragged] = {}
        for name in _TOKEN_INPUTS:
            if name not in columns.values or (name == "token_type_ids" and accepted and name not in accepted):
                continue
            column = columns.numeric(name)
            if not isinstance(column, Ragged) or column.values.ndim > 1:
                raise HfpadError(f"Column {name!r} needs one flat list for each row. For a single row, pass [row].")
            if column.values.dtype.kind == "f" and (rows := column.row_numbers()[column.values % 1 != 0]).size:
                raise RowError(np.unique(rows), "holds numbers that are not whole.", name)
            if tokens:
                labels.check_per_token(column, tokens["input_ids"], name)
            elif not column.lengths.all():
                empty = np.flatnonzero(column.lengths == 0)
                raise RowError(empty, "is empty, so a model would have nothing to read. Leave it out.", name)
            tokens[name] = column
        return tokens

    def _labels(self, column: Ragged | Array, input_ids: Ragged, cells: Array, mask: Array) -> Array:
        if not isinstance(column, Ragged):
            return column
        if not len(column):
            return np.zeros(cells.shape, np.int64)
        kind = self._kind or self.tokenizer._encoder.facts.labels
        if kind is None or (self._kind is None and kind == "seq2seq" and column.values.dtype.kind == "f"):
            kind = labels.infer_kind(column, input_ids, cells)
        if kind == "classification":
            return labels.stack_vectors(column, "labels")

        fill = self.pad_values.get("labels", IGNORE)
        column = _holding(column, fill)
        if kind == "seq2seq":
            return labels.pad_targets(column, fill, self.tokenizer.policy.padding.multiple_of)
        labels.check_per_token(column, input_ids, "labels")
        padded = column.padded(cells, fill)
        if kind == "causal_lm":
            labels.ignore_targets_after_padding(padded, mask)
        return padded

    def _other_input(self, name: str, column: Ragged | Array, input_ids: Ragged, cells: Array) -> Array:
        if name in _POSITIONS:
            positions = labels.stack_vectors(column, name) if isinstance(column, Ragged) else column
            return labels.shift_positions(positions, cells, name)
        if not isinstance(column, Ragged):
            return column
        if name in _DECODER_INPUTS:
            pad = self.tokenizer.pad_token_id if name == "decoder_input_ids" else 0
            return labels.pad_targets(column, pad, self.tokenizer.policy.padding.multiple_of)
        labels.check_per_token(column, input_ids, name)
        fill = self.pad_values.get(name, 0)
        return _holding(column, fill).padded(cells, fill)

    def _extra(self, name: str, column: Column, input_ids: Ragged, cells: Array, dtype: Any) -> Any:
        if isinstance(column, list):
            return column
        if not isinstance(column, Ragged):
            return self._output(column, dtype)
        if not np.array_equal(column.offsets, input_ids.offsets):
            return column.tolist()
        fill = _BOOKKEEPING_FILLS.get(name, 0)
        return self._output(_holding(column, fill).padded(cells, fill), dtype)

    def _output(self, values: Array, dtype: Any = None, *, widen: bool = False) -> Any:
        """Keep the `dtype` that a column came with, or else give what `torch.tensor` gives for Python numbers.

        With `widen`, whole numbers become int64 in any case, as losses and embeddings need.
        """
        if values.dtype.kind in ("biu" if widen else "iu") and (widen or dtype is None):
            values = values.astype(np.int64, copy=False)
        elif values.dtype == np.float64 and dtype is None and self.return_tensors == "pt":
            values = values.astype(np.float32)
        output = convert(values, self.return_tensors)
        return output.bfloat16() if dtype is torch.bfloat16 and self.return_tensors == "pt" else output


def _holding(column: Ragged, fill: float) -> Ragged:
    """The column in a dtype that holds the fill too."""
    return column.like(with_room_for(column.values, fill))


def _checked_pad_values(pad_values: Any) -> dict[str, float]:
    if not isinstance(pad_values, Mapping) or not all(isinstance(v, numbers.Real) for v in pad_values.values()):
        raise HfpadError(f"pad_values must map column names to numbers, not be {show(pad_values)}.")
    if fixed := [name for name in pad_values if name in (*_TOKEN_INPUTS, *_POSITIONS, *_DECODER_INPUTS)]:
        raise HfpadError(f"pad_values cannot set {fixed[0]!r}: the tokenizer and its policy decide how that is padded.")
    return dict(pad_values)
