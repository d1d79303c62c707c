"""`prepare` and `pack` on Ray Data: the same mapper and packer, as one task for each block.

A task's result is a function of its block alone, and its counts come back with it. So a task that Ray runs again, after
its worker died, changes neither the rows nor the ledger. Only row lengths and counts pass through the driver.
"""

from __future__ import annotations

import sys
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import datasets
import numpy as np
import pyarrow as pa

from hfpad.arrays.ragged import Array, offsets_of
from hfpad.arrays.stored import Objects
from hfpad.data.mapper import Mapper
from hfpad.data.packer import Packer
from hfpad.data.packing import attach, counted
from hfpad.data.record import Record
from hfpad.errors import HfpadError, RowError
from hfpad.ledger import Ledger, warn_of_losses
from hfpad.planning.pieces import PackRules, Pieces
from hfpad.policies import Policy
from hfpad.tasks.base import Task
from hfpad.tasks.examples import check_columns

_BATCH_ROWS = 1000
_SHARD_TOKENS = 16_000_000


def is_ray_dataset(value: object) -> bool:
    return "ray.data" in sys.modules and isinstance(value, sys.modules["ray.data"].Dataset)


def prepare(source: Any, mapper: Mapper, policy: Policy) -> Any:
    import ray

    blocks, firsts = _blocks(source)
    encoder, task = (
        mapper.encoder,
        _agreed(_results(_run(_settle, block, mapper.task, mapper.columns) for block in blocks)),
    )
    shared = ray.put(Mapper(encoder, task, mapper.on_invalid, mapper.keep_columns))
    runs = [_run(_map, block, shared, first, results=2) for block, first in zip(blocks, firsts, strict=True)]
    ledger = sum(_results(counts for counts, _ in runs), Ledger())
    if not ledger.rows_out and task.label_kind in ("causal_lm", "masked_lm"):
        raise HfpadError(
            "Every row was skipped, so there is no token to train on. To see why, pass on_invalid='error'."
        )

    prepared = _dataset([table for _, table in runs])
    Record(policy, task, encoder.vocabulary.identity, ledger)._attach(prepared, f"ray:{uuid.uuid4().hex}")
    warn_of_losses(ledger, task.remedy(encoder))
    return prepared


def pack(prepared: Any, rules: PackRules) -> Any:
    """One plan over all rows, as on one machine. Each block then sends each shard the rows that it needs."""
    import ray

    blocks, firsts = _blocks(prepared)
    measured = _results(_run(_measure, block, first) for block, first in zip(blocks, firsts, strict=True))
    lengths, per_token = np.concatenate([each for each, _ in measured]), set.intersection(*(s for _, s in measured))
    pieces = rules.plan(lengths)
    shards = list(pieces.parts(_SHARD_TOKENS))
    needed = [np.unique(shard.source) for shard in shards]
    wanted = zip(*(np.split(rows, np.searchsorted(rows, firsts[1:])) for rows in needed), strict=True)
    sent = [
        _run(_take, block, [rows - first for rows in each], results=len(shards) + 1)[1:]
        for block, first, each in zip(blocks, firsts, wanted, strict=True)
    ]
    runs = [
        _run(_join, ray.put(replace(shard, source=np.searchsorted(rows, shard.source))), per_token, *parts, results=2)
        for shard, rows, *parts in zip(shards, needed, *sent, strict=True)
    ]
    _results(outcome for outcome, _ in runs)

    packed = _dataset([table for _, table in runs], getattr(getattr(prepared, "info", None), "description", ""))
    attach(counted(lengths, pieces, rules.max_length), packed)
    return packed


# On the driver


def _blocks(dataset: Any) -> tuple[list[Any], list[int]]:
    """A dataset's blocks that have rows, in order, and the number of each one's first row."""
    ordered = type(dataset).copy(dataset, _deep_copy=True)
    ordered.context.execution_options.preserve_order = True
    blocks = ordered.to_arrow_refs()
    sizes = np.array(_results(_run(len, block) for block in blocks), np.int64)
    if not sizes.any():
        raise HfpadError("This Ray dataset has no rows.")
    return [block for block, size in zip(blocks, sizes, strict=True) if size], offsets_of(sizes[sizes > 0])[
        :-1
    ].tolist()


def _dataset(tables: list[Any], description: str = "") -> Any:
    import ray

    dataset = ray.data.from_arrow_refs(tables)
    dataset.info = datasets.DatasetInfo(description)  # where records go
    return dataset


def _run(work: Callable[..., Any], *arguments: Any, results: int = 1) -> Any:
    import ray

    return ray.remote(_guarded).options(num_returns=results).remote(work, results, *arguments)


def _results(references: Any) -> list[Any]:
    """The first results of some tasks. Of their errors, that of the earliest block is raised, as it was."""
    import ray

    results = []
    for reference in list(references):
        results.append(ray.get(reference))
        if isinstance(results[-1], HfpadError):
            raise results[-1]
    return results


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


# On the workers


def _guarded(work: Callable[..., Any], results: int, *arguments: Any) -> Any:
    """Bad input is a result. Raised, it would come back wrapped in Ray's own error and traceback."""
    try:
        return work(*arguments)
    except HfpadError as error:
        return error if results == 1 else [error] * results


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


def _measure(block: pa.Table, first: int) -> tuple[Array, set[str]]:
    try:
        packer = Packer(block)
    except RowError as error:
        raise error.renumbered(range(first, first + len(block))) from None
    return packer.lengths, packer.per_token


def _take(block: pa.Table, wanted: Sequence[Array]) -> list[pa.Table | None]:
    """None, so that there are several results even for one shard, and then each shard's rows."""
    columns = [Objects(column) for column in block.columns]
    return [None, *(pa.table([c.take(rows) for c in columns], block.schema) if len(rows) else None for rows in wanted)]


def _join(pieces: Pieces, per_token: set[str], *parts: pa.Table | None) -> tuple[None, pa.Table]:
    table = pa.concat_tables([part for part in parts if part is not None], promote_options="permissive")
    packer = Packer(table)
    packer.per_token = per_token  # which these rows alone may not show
    schema = packer.features(datasets.Features.from_arrow_schema(table.schema)).arrow_schema
    return None, pa.concat_tables([block.cast(schema) for block in packer.blocks(pieces)])
