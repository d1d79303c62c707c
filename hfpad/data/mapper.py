"""A task as a function for `datasets.map`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import datasets
import numpy as np
import pyarrow as pa

from hfpad.arrays.arrow import to_arrow
from hfpad.arrays.ragged import Array, Nested, Ragged
from hfpad.arrays.stored import text_sizes
from hfpad.data.row_weights import (
    WeightKind,
    check_weighted,
    lacks_token_weights,
    shows_token_weights,
    weight_kind,
    with_token_weights,
    with_weights,
)
from hfpad.encoding.encoder import Encoder
from hfpad.encoding.setup import Setup
from hfpad.errors import HfpadError, RejectedRowError, RowError, check_choice, check_list, check_type, cite
from hfpad.ledger import Ledger, Tally
from hfpad.schema import LOSS_WEIGHT
from hfpad.settings import limit_in_force, under_limits
from hfpad.tasks.base import Rows, Task
from hfpad.tasks.companions import offered_columns
from hfpad.tasks.examples import Examples, as_python, check_columns
from hfpad.tasks.unread_media import refuse_converted_images, refuse_unread_media

OnInvalid = Literal["error", "skip"]

BLOCK_ROWS = 1000
BLOCK_BYTES = 4_000_000


class Mapper:
    """Turns a block of source rows into model rows. `tok.mapper` makes one."""

    weight_kind: WeightKind | None = None  # if the source has weights
    has_fixed_columns = False  # whether they were declared, so that no block may add `token_weight`
    _weighs_tokens: bool | None = None  # what the first block of this pass showed

    def __init__(self, setup: Setup, task: Task, on_invalid: OnInvalid, keep_columns: Sequence[str]) -> None:
        if not isinstance(task, Task):
            raise HfpadError(
                "task must be a task, such as hfpad.tasks.Classification('text') or hfpad.tasks.CausalLM('text'), "
                f"not {cite(task)}. It names the columns to read."
            )
        if not task.columns:
            raise HfpadError(f"{type(task).__name__} reads no column. List the fields that name them in column_fields.")
        check_choice("on_invalid", on_invalid, ("error", "skip"))
        if setup.policy.windows and not task.takes_windows:
            raise HfpadError(f"{type(task).__name__} makes one row of each example. Leave windows out of the policy.")
        self.encoder = Encoder(setup)
        self.task = task
        self.on_invalid = on_invalid
        names = [keep_columns] if isinstance(keep_columns, str) else keep_columns or ()
        self.keep_columns = check_list("keep_columns", names, "column names")
        for name in self.keep_columns:
            check_type("Each of keep_columns", name, str, "a column's name")
        if LOSS_WEIGHT not in task.columns:  # It is carried along anyway.
            self.keep_columns = [name for name in self.keep_columns if name != LOSS_WEIGHT]
        self._limits: dict[str, int] | None = None
        self._tally = Tally(
            "These are the counts so far, and this is the only warning. For totals, see tok.mapper(task).ledger."
        )

    def __getstate__(self) -> dict[str, Any]:
        # `datasets` hashes this for its cache key, and sends it to workers. The limits decide which rows are refused.
        return {**vars(self), "_limits": self.limits, "_weighs_tokens": None, "_code_key": self.task.code_key()}

    @property
    def limits(self) -> dict[str, int]:
        """The limits on input that it follows: those of the process that it came from."""
        return self._limits or {name: limit_in_force(name) for name in ("text_chars", "windows_per_text")}

    def for_task(self, task: Task, source: Any = None) -> Mapper:
        """A mapper of another task. It also reads the source's `loss_weight`, unless the task does that itself."""
        if self.encoder.vocabulary.processing is not None:
            refuse_unread_media(source, [*task.columns, *self.keep_columns])
            refuse_converted_images(source, task.columns)
        mapper = Mapper(self.encoder.setup, task, self.on_invalid, self.keep_columns)
        mapper._limits = self._limits
        mapper.weight_kind = None if LOSS_WEIGHT in task.columns else self.weight_kind or weight_kind(source)
        return mapper

    def for_source(self, source: Any) -> Mapper:
        """This mapper, with the columns that its task finds in a dataset or a block, and its weights."""
        task = self.task.for_columns(offered_columns(source, self.keep_columns))
        if task is self.task and not weight_kind(source) and self.encoder.vocabulary.processing is None:
            return self
        return self.for_task(task, source)

    @property
    def ledger(self) -> Ledger:
        """The totals of the blocks that were mapped in this process."""
        return self._tally.ledger

    @property
    def columns(self) -> list[str]:
        """The source columns that are read."""
        return list(dict.fromkeys([*self._read_columns, *self.keep_columns]))

    @property
    def _read_columns(self) -> list[str]:
        return [*self.task.columns, *([LOSS_WEIGHT] if self.weight_kind else [])]

    def unread(self, source: Any) -> Ledger:
        """A ledger that only names the columns of a dataset or a block that this mapper leaves out."""
        names = source if isinstance(source, Mapping) else source.column_names
        return Ledger(columns_left_out=list(set(names) - {*self.columns, LOSS_WEIGHT}))

    def __call__(self, block: Any, indices: Sequence[int] | None = None) -> pa.Table | dict[str, list[Any]]:
        """Map a block, answering Arrow with Arrow and Python with Python."""
        if indices is None or isinstance(indices, int):
            raise HfpadError("A mapper needs the rows' numbers. Call map with batched=True and with_indices=True.")
        block = getattr(block, "pa_table", block)  # what `Dataset.map` passes is a lazy view of a table
        mapper = self.for_source(block)
        if lacks_token_weights(mapper.task) and not self.has_fixed_columns and len(indices):
            if self._weighs_tokens is None or indices[0] == 0:
                self._weighs_tokens = shows_token_weights(mapper.task, block)
            mapper = mapper.for_task(with_token_weights(mapper.task)) if self._weighs_tokens else mapper
        rows, used = mapper.rows_to_store(block, indices)
        skipped = np.delete(indices, used).tolist()
        ledger = rows.costs.ledger(len(rows.source), len(skipped)) + mapper.unread(block)
        self._tally.add(ledger, self.task.remedy(self.encoder), skipped=skipped)
        if isinstance(block, pa.Table):
            return self.table(block, indices, rows, used)
        made = {name: column.tolist() for name, column in self._made_columns(indices, rows, used).items()}
        kept = {name: as_python(block[name]) for name in self.keep_columns}
        return {**made, **{name: [values[i] for i in used[rows.source]] for name, values in kept.items()}}

    def text_bytes(self, table: pa.Table, order: Array | None = None) -> Array:
        """For each of a table's rows, in this order, the size of the text that the task reads."""
        sizes = np.sum([text_sizes(table[name]) for name in self.task.columns], axis=0)
        return sizes if order is None else sizes[order]

    def block_rows(self, table: pa.Table, order: Array | None = None) -> int:
        """How many of a table's rows to map at a time, so that no block holds much more text than `BLOCK_BYTES`."""
        return rows_per_block(self.text_bytes(table, order), BLOCK_BYTES)

    def rows(self, block: pa.Table | Mapping[str, Any], indices: Sequence[int]) -> tuple[Rows, Array]:
        """Run the task. Returns its rows, and the places in the block of the examples that were not skipped."""
        check_columns(self.keep_columns, block.column_names if isinstance(block, pa.Table) else block)
        return self.run(Examples.of(block, self._read_columns), indices)

    def rows_to_store(self, block: pa.Table | Mapping[str, Any], indices: Sequence[int]) -> tuple[Rows, Array]:
        """`rows`, which must have the same columns in every block."""
        rows, used = self.rows(block, indices)
        check_weighted(self.task, rows, np.asarray(indices, np.int64)[used[rows.source]])
        return rows, used

    def run(self, examples: Examples, indices: Sequence[int]) -> tuple[Rows, Array]:
        """`rows`, for a block that has been read."""
        used = np.arange(len(examples))
        while True:
            try:
                with under_limits(self._limits):
                    rows = self.task.rows(taken := examples.take(used), self.encoder)
                    rows = with_weights(rows, taken[LOSS_WEIGHT] if self.weight_kind else None, self.weight_kind)
                    return replace(rows, costs=self.encoder.with_unknown_example(rows.costs, taken.all_texts)), used
            except RowError as error:
                if self.on_invalid == "error" and not isinstance(error, RejectedRowError):
                    advice = "To leave out and count such rows, pass on_invalid='skip'."
                    raise error.renumbered(np.asarray(indices)[used], advice) from None
                used = np.delete(used, error.rows)

    def table(self, block: pa.Table, indices: Sequence[int], rows: Rows, used: Array) -> pa.Table:
        """The result of `rows` as Arrow."""
        made = {name: to_arrow(column) for name, column in self._made_columns(indices, rows, used).items()}
        return pa.table({**made, **{name: block[name].take(used[rows.source]) for name in self.keep_columns}})

    def features(self, source: datasets.Features) -> datasets.Features:
        """The features of the output, which are those of the output for no rows."""
        read = datasets.Features({name: source[name] for name in self.columns})
        empty = pa.Table.from_batches([], read.arrow_schema)  # `empty_table` fails on JSON inside a list.
        features = datasets.Features.from_arrow_schema(self.table(empty, [], *self.rows(empty, [])).schema)
        features.update({name: source[name] for name in self.keep_columns})
        names = self.task.schema().label_names
        if names and features.get("labels") == datasets.Value("int64"):
            features["labels"] = datasets.ClassLabel(names=list(names))
        return features

    def _made_columns(self, indices: Sequence[int], rows: Rows, used: Array) -> dict[str, Nested | Ragged | Array]:
        input_ids = rows.columns["input_ids"]
        assert isinstance(input_ids, Nested | Ragged)
        columns = {
            **rows.columns,
            "length": input_ids.lengths.astype(np.int32),
            "example_index": np.asarray(indices, np.int64)[used[rows.source]],
        }
        if clashes := [name for name in self.keep_columns if name in columns]:
            raise HfpadError(f"keep_columns names {clashes[0]!r}, which the task writes itself. Rename that column.")
        return columns


def rows_per_block(sizes: Array, limit: int) -> int:
    """How many rows to take at a time, so that no block exceeds `limit` by more than the largest row's size."""
    rows, most = BLOCK_ROWS, limit + sizes.max(initial=0)
    while len(sizes) and np.add.reduceat(sizes, np.arange(0, len(sizes), rows)).max() > most:
        rows //= 2
    return rows
