"""One collator for every task."""

from __future__ import annotations

import copy
import numbers
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from hfpad.arrays.ragged import Array, Ragged, offsets_of
from hfpad.encoding.batch import Batch
from hfpad.encoding.padder import IGNORE, TENSOR_KINDS, TensorKind, convert
from hfpad.errors import HfpadError, RowError, check_choice, show
from hfpad.ledger import warn
from hfpad.loading import flat, labels
from hfpad.loading.choices import has_choices, unfolded
from hfpad.loading.columns import Column, Columns
from hfpad.loading.frame import Frame
from hfpad.loading.masking import Draw, mask_tokens
from hfpad.loading.unpacking import Packs
from hfpad.policies import Padding, Policy
from hfpad.tasks import MaskedLM, Seq2Seq
from hfpad.tasks.base import Task
from hfpad.tokenizer import PolicyTokenizer

_TOKEN_INPUTS = ("input_ids", "token_type_ids", "attention_mask", "position_ids")
_POSITIONS = ("start_positions", "end_positions")
_DECODER_INPUTS = ("decoder_input_ids", "decoder_attention_mask")
_LABEL_NAMES = ("labels", "label", "label_ids")
_KNOWN_INPUTS = frozenset((*_TOKEN_INPUTS, *_POSITIONS, *_DECODER_INPUTS, *_LABEL_NAMES, "seq_lengths"))
_BOOKKEEPING_FILLS = {"sequence_ids": -1, "word_ids": -1, "special_tokens_mask": 1}


class Collator:
    """Pads rows into a `Batch`: a `data_collator` for the Trainer, a `collate_fn`, or a function for `map`.

    The model's inputs and labels become keys. Every other column goes to `batch.extras`, padded if it has a value
    for each token. Nothing is cut: a row over `max_length` is an error.

    Packed rows are first taken apart. Under `Padding("free")`, a causal language model's rows are laid end to end.

    Args:
        task: A task, or the name of one (`"causal_lm"`, `"token_classification"`, `"seq2seq"`, `"classification"`).
            It says what lists of labels mean, and is asked for where that matters and neither the rows nor the model
            tell. With `"causal_lm"` or `"masked_lm"`, it makes the labels of rows that have none.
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
        self.task = task
        check_choice("task", self._kind, (*labels.KINDS, None))
        self.tokenizer = tok  # The stock Trainer saves a collator's `tokenizer` with each checkpoint.
        self.pad_values = _checked_pad_values({} if pad_values is None else pad_values)
        self.return_tensors = return_tensors

    @property
    def _kind(self) -> str | None:
        return self.task.label_kind if isinstance(self.task, Task) else self.task

    @property
    def _is_free(self) -> bool:
        """Whether its batches are for a model that went through `padding_free`."""
        return self.tokenizer.policy.padding.strategy == "free"

    @property
    def _target_policy(self) -> Policy:
        own = self.task.target_policy if isinstance(self.task, Seq2Seq) else None
        if own is None:
            return Policy(padding=Padding(multiple_of=self.tokenizer.policy.padding.multiple_of))
        return replace(own, max_length=own.max_length or self.tokenizer._encoder.model_limit)

    def _for_task(self, task: Task | None) -> Collator:
        """This collator, or if it has no task, a copy with that one."""
        other = copy.copy(self)
        other.task = self.task or task
        return other

    def _padded(self) -> Collator:
        """A copy that pads where this one would lay rows end to end."""
        other, policy = copy.copy(self), self.tokenizer.policy
        other.tokenizer = self.tokenizer.with_policy(replace(policy, padding=Padding(side=policy.padding.side)))
        return other

    def __call__(self, rows: Any) -> Batch:
        """Collate a list of rows, a dict of columns or an Arrow table."""
        return self._collate(Columns.of(rows))

    def _collate(self, columns: Columns, draw: Draw | None = None) -> Batch:
        """Collate columns. `draw` settles the masks of masked language modelling, which are otherwise random."""
        packs = Packs.find(columns)
        if packs is None:
            return self._of_sequences(columns, draw)
        if packs.are_shared and not self._is_free:
            warn("Packed rows are taken apart and padded, which saves nothing. Use Padding('free') in the policy.")
        # Stored positions count from 0, which not every model does.
        keeps_positions = not packs.are_shared and self.tokenizer._encoder.facts.counts_from_zero
        try:
            return self._of_sequences(packs.unpacked(columns, keeps_positions), draw and draw.unpacked(packs.sequences))
        except RowError as error:
            raise error.renumbered(packs.owners) from None

    def _of_sequences(self, columns: Columns, draw: Draw | None) -> Batch:
        padder = self.tokenizer._padder
        tokens, choices = self._token_inputs(columns)
        label_column = next((name for name in _LABEL_NAMES if name in columns.values), None)
        try:
            frame = Frame.of(tokens["input_ids"], tokens.get("attention_mask"), padder)
            if is_flat := self._is_free and not choices and self._lies_flat(columns, label_column, frame):
                frame = frame.flat()
            inputs = padder.model_inputs(
                {name: frame.trimmed(rows, name) for name, rows in tokens.items()}, frame.cells
            )
        except RowError as error:
            raise error.renumbered(np.arange(len(tokens["input_ids"])) // (choices or 1)) from None

        targets: Array | None
        if label_column is not None:
            targets = self._labels(columns.numeric(label_column), frame, inputs["attention_mask"])
        else:
            targets = self._own_labels(inputs["input_ids"], inputs["attention_mask"], draw)
        if is_flat and targets is not None:
            targets[0, offsets_of(frame.lengths)[:-1]] = IGNORE  # Nothing is predicted across a boundary.
        if choices:
            inputs = {name: values.reshape(-1, choices, values.shape[1]) for name, values in inputs.items()}
        batch = {name: convert(values, self.return_tensors) for name, values in inputs.items()}
        if targets is not None:
            batch["labels"] = self._output(targets, columns.typed.get(label_column or ""), widen=True)

        if is_flat:
            flat.mark_boundaries(batch, frame.lengths, self.return_tensors, has_positions="position_ids" in tokens)

        if self.pad_values and len(frame.cells):
            self._check_pad_values_apply(columns)
        extras = {}
        for name, column in columns.values.items():
            if name in tokens or name == label_column:
                continue
            if self._is_input(name) and name not in (*_TOKEN_INPUTS, *_LABEL_NAMES, "seq_lengths"):
                padded = self._other_input(name, columns.numeric(name), frame)
                batch[name] = self._output(padded, columns.typed.get(name), widen=name not in self.pad_values)
            else:
                extras[name] = self._extra(name, column, frame, columns.typed.get(name))
        return Batch(batch, extras=extras, offset_mapping=extras.get("offset_mapping"))

    def _lies_flat(self, columns: Columns, label_column: str | None, frame: Frame) -> bool:
        mask = columns.values.get("attention_mask")
        has_holes = isinstance(mask, Ragged) and not frame.trimmed(mask, "attention_mask").values.all()
        if has_holes or not len(frame.cells) or columns.values.keys() & {*_POSITIONS, *_DECODER_INPUTS}:
            return False
        targets = None if label_column is None else columns.numeric(label_column)
        return flat.suits(self._kind, targets, frame, self.tokenizer._encoder)

    def _is_input(self, column: str) -> bool:
        """Whether a column is among a batch's keys, or is needed to make them."""
        accepted = self.tokenizer._encoder.facts.inputs or self.tokenizer.tokenizer.model_input_names
        return column in _KNOWN_INPUTS or column in self.pad_values or column in accepted

    def _check_pad_values_apply(self, columns: Columns) -> None:
        for name in self.pad_values.keys() - {*columns.values, "labels"}:
            warn(
                f"pad_values names {name!r}, which the rows do not have. Check its spelling, "
                "and in the stock Trainer set remove_unused_columns=False."
            )

    def _token_inputs(self, columns: Columns) -> tuple[dict[str, Ragged], int]:
        """The standard inputs. If the rows have choices, there is a row for each, and their number is given too."""
        if "input_ids" not in columns.values:
            raise HfpadError(f"These rows have no input_ids, only {show(list(columns.values))}. Use tok.prepare first.")
        accepted = self.tokenizer._encoder.facts.inputs
        tokens, choices, is_nested = {}, 0, has_choices(columns.values["input_ids"])
        for name in _TOKEN_INPUTS:
            if name not in columns.values or (name == "token_type_ids" and accepted and name not in accepted):
                continue
            column, choices = unfolded(columns.values[name], name) if is_nested else (columns.numeric(name), 0)
            if not isinstance(column, Ragged) or column.values.ndim > 1:
                raise HfpadError(f"Column {name!r} needs one flat list for each row. For a single row, pass [row].")
            if column.values.dtype.kind == "f" and (rows := column.row_numbers()[column.values % 1 != 0]).size:
                raise RowError(np.unique(rows), "holds numbers that are not whole.", name)
            tokens[name] = column
        return tokens, choices

    def _own_labels(self, input_ids: Array, mask: Array, draw: Draw | None) -> Array | None:
        """The labels of a language model's rows, which bring none. Masking changes `input_ids`."""
        if self._kind == "masked_lm":
            task = self.task if isinstance(self.task, MaskedLM) else MaskedLM()
            return mask_tokens(
                input_ids, mask != 0, task, self.tokenizer._encoder.vocabulary, draw or Draw.fresh(len(mask))
            )
        if self._kind != "causal_lm":
            return None
        own = np.where(mask, input_ids, IGNORE)
        labels.ignore_targets_after_padding(own, mask)
        return own

    def _labels(self, column: Ragged | Array, frame: Frame, mask: Array) -> Array:
        if not isinstance(column, Ragged):
            return column
        if not len(column):
            return np.zeros(frame.cells.shape, np.int64)
        kind = self._kind or self.tokenizer._encoder.facts.labels
        if kind is None or (self._kind is None and kind == "seq2seq" and column.values.dtype.kind == "f"):
            kind = labels.infer_kind(column, frame)
        if kind == "classification":
            return labels.stack_vectors(column, "labels")

        fill = self.pad_values.get("labels", IGNORE)
        if kind == "seq2seq":
            return labels.pad_targets(column, fill, self._target_policy)
        padded = frame.padded(column, "labels", fill)
        if kind == "causal_lm":
            labels.ignore_targets_after_padding(padded, mask)
        return padded

    def _other_input(self, name: str, column: Ragged | Array, frame: Frame) -> Array:
        if name in _POSITIONS:
            positions = labels.stack_vectors(column, name) if isinstance(column, Ragged) else column
            return frame.shifted(positions, name)
        if not isinstance(column, Ragged):
            return column
        if name in _DECODER_INPUTS:
            pad = self.tokenizer.pad_token_id if name == "decoder_input_ids" else 0
            return labels.pad_targets(column, pad, self._target_policy)
        return frame.padded(column, name, self.pad_values.get(name, 0))

    def _extra(self, name: str, column: Column, frame: Frame, dtype: Any) -> Any:
        if isinstance(column, list):
            return column
        if not isinstance(column, Ragged):
            return self._output(column, dtype)
        if not frame.fits(column):
            return column.tolist()
        return self._output(frame.padded(column, name, _BOOKKEEPING_FILLS.get(name, 0)), dtype)

    def _output(self, values: Array, dtype: Any = None, *, widen: bool = False) -> Any:
        """Keep the `dtype` that a column came with, or else give what `torch.tensor` gives for Python numbers.

        With `widen`, whole numbers become int64 in any case, as losses and embeddings need.
        """
        kind = values.dtype.kind
        if (kind in "biu" and widen) or (kind in "iu" and dtype is None):
            values = values.astype(np.int64, copy=False)
        elif kind == "f" and values.itemsize == 8 and dtype is None and self.return_tensors == "pt":
            values = values.astype(np.float32)
        output = convert(values, self.return_tensors)
        return output.bfloat16() if dtype is torch.bfloat16 and self.return_tensors == "pt" else output


def _checked_pad_values(pad_values: Any) -> dict[str, float]:
    if not isinstance(pad_values, Mapping) or not all(isinstance(v, numbers.Real) for v in pad_values.values()):
        raise HfpadError(f"pad_values must map column names to numbers, not be {show(pad_values)}.")
    if fixed := [name for name in pad_values if name in (*_TOKEN_INPUTS, *_POSITIONS, *_DECODER_INPUTS)]:
        raise HfpadError(f"pad_values cannot set {fixed[0]!r}: the tokenizer and its policy decide how that is padded.")
    return dict(pad_values)
