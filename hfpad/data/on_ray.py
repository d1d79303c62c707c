"""`prepare` on Ray Data: the same mapper, as one Ray task for each block."""

from __future__ import annotations

import uuid
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import datasets
import pyarrow as pa

from hfpad.data.mapper import Mapper
from hfpad.data.prepare import check_some_kept
from hfpad.data.ray_blocks import dataset_of, ordered_blocks, results_of, run
from hfpad.data.record import write_record
from hfpad.data.row_weights import UnweightedTaskError, weight_kind, with_token_weights
from hfpad.ledger import Ledger, warn_of_losses
from hfpad.schema import LOSS_WEIGHT
from hfpad.tasks.base import Task
from hfpad.tasks.companions import offered_columns
from hfpad.tasks.examples import check_columns
from hfpad.tasks.label_names import merged_spellings


def prepare_on_ray(source: Any, mapper: Mapper) -> Any:
    import ray

    blocks, firsts = ordered_blocks(source)
    task = _agreed(results_of(run(_settle, block, mapper.task, mapper.keep_columns) for block in blocks))
    encoder, reader = mapper.encoder, mapper.for_task(task)
    if LOSS_WEIGHT not in task.columns:  # Each block has its own types: "any" comes before "numbers".
        reader.weight_kind = min(filter(None, results_of(run(weight_kind, block) for block in blocks)), default=None)
    shared = ray.put(reader)
    runs = [run(_map, block, shared, first, results=2) for block, first in zip(blocks, firsts, strict=True)]
    try:
        ledger = sum(results_of(counts for counts, _ in runs), Ledger())
    except UnweightedTaskError:
        return prepare_on_ray(source, mapper.for_task(with_token_weights(mapper.task)))
    check_some_kept(ledger, task)

    prepared = dataset_of([table for _, table in runs])
    write_record(prepared, f"ray:{uuid.uuid4().hex}", encoder.policy, task, encoder.vocabulary.identity, ledger)
    warn_of_losses(ledger, task.remedy(encoder))
    return prepared


def _agreed(tasks: Sequence[Task]) -> Task:
    """The task that all the rows would have settled on, from those that each block did."""
    task: Any = tasks[0]
    if lists := {tuple(names) for other in tasks if (names := getattr(other, "label_names", None))}:
        are_numbers = all(names == tuple(map(str, range(len(names)))) for names in lists)
        names = max(lists, key=len) if are_numbers or len(lists) == 1 else merged_spellings(set().union(*lists))
        task = replace(task, label_names=names)
    if any(getattr(other, "integers", None) == "ids" for other in tasks):
        task = replace(task, integers="ids")
    if counts := Counter(filter(None, (getattr(other, "choice_count", None) for other in tasks))):
        task = replace(task, choice_count=counts.most_common(1)[0][0])
    return task


def _settle(block: pa.Table, task: Task, kept: Sequence[str]) -> Task:
    task = task.for_columns(offered_columns(block, kept))
    check_columns([*task.columns, *kept], block.column_names)
    return task.settled([datasets.Dataset(block, fingerprint="block")])


def _map(block: pa.Table, mapper: Mapper, first: int) -> tuple[Ledger, pa.Table]:
    if mapper.weight_kind and LOSS_WEIGHT not in block.column_names:
        block = block.append_column(LOSS_WEIGHT, pa.nulls(len(block)))
    schema = mapper.features(datasets.Features.from_arrow_schema(block.schema)).arrow_schema
    ledger, tables, size = mapper.unread(block), [], mapper.block_rows(block)
    for start in range(0, len(block), size):
        batch = block.slice(start, size)
        indices = range(first + start, first + start + len(batch))
        rows, used = mapper.rows_to_store(batch, indices)
        ledger += rows.costs.ledger(len(rows.source), len(batch) - len(used))
        tables.append(mapper.table(batch, indices, rows, used).cast(schema))
    return ledger, pa.concat_tables(tables)
