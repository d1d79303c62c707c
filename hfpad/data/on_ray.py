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
from hfpad.data.ray_blocks import dataset_of, ordered_blocks, results_of, run
from hfpad.data.record import Record
from hfpad.errors import HfpadError
from hfpad.ledger import Ledger, warn_of_losses
from hfpad.policies import Policy
from hfpad.tasks.base import Task
from hfpad.tasks.examples import check_columns

_BATCH_ROWS = 1000


def prepare_on_ray(source: Any, mapper: Mapper, policy: Policy) -> Any:
    import ray

    blocks, firsts = ordered_blocks(source)
    encoder, task = (
        mapper.encoder,
        _agreed(results_of(run(_settle, block, mapper.task, mapper.columns) for block in blocks)),
    )
    shared = ray.put(Mapper(encoder, task, mapper.on_invalid, mapper.keep_columns))
    runs = [run(_map, block, shared, first, results=2) for block, first in zip(blocks, firsts, strict=True)]
    ledger = sum(results_of(counts for counts, _ in runs), Ledger())
    if not ledger.rows_out and task.label_kind in ("causal_lm", "masked_lm"):
        raise HfpadError(
            "Every row was skipped, so there is no token to train on. To see why, pass on_invalid='error'."
        )

    prepared = dataset_of([table for _, table in runs])
    Record(policy, task, encoder.vocabulary.identity, ledger)._attach(prepared, f"ray:{uuid.uuid4().hex}")
    warn_of_losses(ledger, task.remedy(encoder))
    return prepared


def _agreed(tasks: Sequence[Task]) -> Task:
    """The task that all the rows would have settled on, from those that each block did."""
    task: Any = tasks[0]
    if lists := {tuple(names) for other in tasks if (names := getattr(other, "label_names", None))}:
        are_numbers = all(names == tuple(map(str, range(len(names)))) for names in lists)
        names = max(lists, key=len) if are_numbers or len(lists) == 1 else sorted(set().union(*lists))
        task = replace(task, label_names=names)
    if counts := Counter(filter(None, (getattr(other, "choice_count", None) for other in tasks))):
        task = replace(task, choice_count=counts.most_common(1)[0][0])
    return task


def _settle(block: pa.Table, task: Task, columns: Sequence[str]) -> Task:
    check_columns(columns, block.column_names)
    return task.settled([datasets.Dataset(block, fingerprint="block")])


def _map(block: pa.Table, mapper: Mapper, first: int) -> tuple[Ledger, pa.Table]:
    schema = mapper.features(datasets.Features.from_arrow_schema(block.schema)).arrow_schema
    ledger, tables = Ledger(), []
    for start in range(0, len(block), _BATCH_ROWS):
        batch = block.slice(start, _BATCH_ROWS)
        indices = range(first + start, first + start + len(batch))
        rows, used = mapper.rows(batch, indices)
        ledger += rows.costs.ledger(len(rows.source), len(batch) - len(used))
        tables.append(mapper.table(batch, indices, rows, used).cast(schema))
    return ledger, pa.concat_tables(tables)
