"""One collator for every task."""

from __future__ import annotations

import copy
import numbers
from collections.abc import Iterable, Mapping
from dataclasses import replace
from multiprocessing.context import get_spawning_popen
from typing import Any

import torch

from hfpad.arrays.convert import TENSOR_KINDS, TensorKind
from hfpad.batches.batch import Batch
from hfpad.collating.columns import Columns
from hfpad.collating.frames import collate_frames, setup_without_tokenizer
from hfpad.collating.masking import MaskSeed
from hfpad.collating.steps import collate_rows
from hfpad.collating.stock_trainer import StockRun
from hfpad.data.foreign_rows import TARGET_MASKS, is_left_out, is_model_input, is_telling, label_column
from hfpad.data.record import find_record
from hfpad.encoding.holder import setup_of
from hfpad.encoding.media_items import REPLY_APART
from hfpad.encoding.setup import Setup
from hfpad.errors import HfpadError, check_choice, cite
from hfpad.modeling.facts.input_names import input_names, takes
from hfpad.modeling.facts.structure import PADDED_FRAMES
from hfpad.policies import Padding, Policy
from hfpad.schema import STANDARD, WEIGHT_COLUMNS, Schema
from hfpad.tasks.base import LABEL_KINDS, Task
from hfpad.tokenizer import PolicyTokenizer


class Collator:
    """Pads rows into a `Batch`: a `data_collator` for the Trainer, a `collate_fn`, or a function for `map`.

    The model's inputs and labels become keys. Every other column goes to `batch.extras`, padded if it has a value
    for each token. Nothing is cut: a row over `max_length` is an error. With a `PolicyProcessor` it makes the
    pixels and features of the rows' images and clips.

    Rows with weights give the key `loss_weight`: one for each sequence, or in the shape of `labels`. `hfpad.Trainer`
    applies it; a model's own loss does not.

    Packed rows are first taken apart. Under `Padding("free")`, a causal language model's rows are laid end to end.

    Args:
        tok: A tokenizer or a processor; or a `Policy`, for sequences that are not text, such as audio frames.
        task: A task, or the name of one (`"causal_lm"`, `"token_classification"`, `"seq2seq"`, `"classification"`).
            It says what lists of labels mean, and is asked for where that matters and neither the rows nor the model
            tell. With `"causal_lm"` or `"masked_lm"`, it makes the labels of rows that have none.
        pad_values: What to pad columns of your own with, such as `{"weights": 0.0}`. A column that is named here
            becomes a key, so that it reaches the model or `compute_loss`.
        return_tensors: `"pt"`, `"np"`, or None for lists.
    """

    _gives_type_ids = True
    _was_free = False
    _own_setup: Setup | None = None  # if there is no tokenizer to hold one
    _model_inputs: frozenset[str] = frozenset()  # those of a Trainer's model, which the tokenizer may not know
    _spawned_for: StockRun | None = None

    def __init__(
        self,
        tok: PolicyTokenizer | Policy,
        *,
        task: Task | str | None = None,
        pad_values: Mapping[str, float] | None = None,
        return_tensors: TensorKind = "pt",
    ) -> None:
        self._own_setup = setup_without_tokenizer(tok) if isinstance(tok, Policy) else None
        # The stock Trainer saves a collator's `tokenizer` with each checkpoint.
        self.tokenizer: Any = None if isinstance(tok, Policy) else tok
        if self._own_setup is None and (processing := setup_of(tok, "Collator").vocabulary.processing):
            processing.learn_merging()
        check_choice("return_tensors", return_tensors, TENSOR_KINDS)
        self.task = task
        self.pad_values = _checked_pad_values({} if pad_values is None else pad_values, self.tokenizer is not None)
        self.return_tensors = return_tensors

    @property
    def task(self) -> Task | str | None:
        return self._task

    @task.setter
    def task(self, task: Task | str | None) -> None:
        if isinstance(task, Task):
            self.schema = task.schema()
        else:
            check_choice("task", task, (*LABEL_KINDS, None))
            self.schema = Schema() if task is None else LABEL_KINDS[task]
        self._task = task

    @property
    def setup(self) -> Setup:
        return self._own_setup or setup_of(self.tokenizer, "Collator")

    def __call__(self, rows: Any, *, mask_seed: MaskSeed | None = None) -> Batch:
        """Collate a list of rows, a dict of columns or an Arrow table."""
        columns = rows if type(rows) is Columns else Columns.of(rows)
        setup, inputs, pad_values = self.setup, self._model_inputs, self.pad_values
        # Only hfpad's loader gives a seed, and no Trainer has removed a column before that.
        if run := None if mask_seed else self._spawned_for or StockRun.around(self):
            run.check(columns.values, [*pad_values, *TARGET_MASKS * self._makes_labels(columns)])
            for name in () if run.applies_weights else WEIGHT_COLUMNS:  # as in `predict`
                columns.values.pop(name, None)
            setup, inputs = setup.padded_to_longest() if run.predicts and setup.is_free else setup, run.inputs
        if not self._gives_type_ids:
            columns.values.pop("token_type_ids", None)
        if inputs:
            own = [name for name in columns.values if name in inputs and is_left_out(name, self.schema, setup)]
            pad_values = {**pad_values, **{name: 0 for name in own if name not in pad_values}}
        if not self._own_setup:
            return collate_rows(
                columns, setup, self.schema, pad_values, self.return_tensors, mask_seed, skips_padding=self._was_free
            )
        batch = collate_frames(columns, setup, self.schema, pad_values, self.return_tensors)
        if run and not run.takes_padded_frames and not batch["attention_mask"].all():
            raise HfpadError(f"{PADDED_FRAMES} Use hfpad.Trainer, or batches of one row.")
        return batch

    def _makes_labels(self, columns: Columns) -> bool:
        return self.schema.copies_ids and label_column(columns.values) is None

    def __getstate__(self) -> dict[str, Any]:
        """A worker that is spawned has none of its parent's frames, so it is told of the run."""
        return {**vars(self), "_spawned_for": StockRun.around(self)} if get_spawning_popen() else vars(self)


def reads(collator: Collator, name: str) -> bool:
    """Whether a column could matter to the keys of a batch, so that nothing may remove it before the collator."""
    is_named = name in collator.pad_values or name in collator._model_inputs
    return is_named or is_telling(name) or is_model_input(name, collator.schema, collator.setup)


def for_model(collator: Collator, model: torch.nn.Module, wanted: Iterable[str] = ()) -> Collator:
    """A copy that makes a key of every column that this model's `forward` names, and of those that a loss wants."""
    other = copy.copy(collator)
    other._model_inputs = input_names(model).union(wanted)
    other._gives_type_ids = takes(model.forward, "token_type_ids")
    return other


def for_dataset(collator: Collator, dataset: Any) -> Collator:
    """A copy that goes by the dataset's record, unless it has a task. The record must be of its tokenizer."""
    other, record = copy.copy(collator), find_record(dataset)
    if record is None:
        return other
    own = collator.setup.vocabulary.identity
    if record.tokenizer["vocabulary"] != own["vocabulary"]:
        raise HfpadError(
            f"This dataset was prepared with {cite(record.tokenizer['name'])}, whose vocabulary is not that of "
            f"{cite(own['name'])} as it is now. Use that tokenizer, or prepare the data again with this one."
        )
    processing = collator.setup.vocabulary.processing
    if processing and processing.makes_labels and record.schema.loss == "next_tokens":
        raise HfpadError(REPLY_APART)
    if collator.task is None:
        other.task, other.schema = record.task, record.schema
    return other


def never_flat(collator: Collator) -> Collator:
    """A collator that pads where this one would lay rows end to end."""
    if not collator.setup.is_free:
        return collator
    other, policy = copy.copy(collator), collator.setup.asked
    other._was_free = True
    other.tokenizer = collator.tokenizer.with_policy(replace(policy, padding=Padding(side=policy.padding.side)))
    return other


def _checked_pad_values(pad_values: Any, has_tokenizer: bool) -> dict[str, float]:
    if not isinstance(pad_values, Mapping) or not all(isinstance(v, numbers.Real) for v in pad_values.values()):
        raise HfpadError(f"pad_values must map column names to numbers, not be {cite(pad_values)}.")
    names = pad_values.keys() - (() if has_tokenizer else {"input_ids"})
    if fixed := [name for name, column in STANDARD.columns.items() if name in names and column.role != "bookkeeping"]:
        raise HfpadError(f"pad_values cannot set {fixed[0]!r}: the tokenizer and its policy decide how that is padded.")
    return dict(pad_values)
