"""`pack` on Ray Data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import datasets
import numpy as np
import pyarrow as pa

from hfpad.arrays.ragged import Array
from hfpad.arrays.stored import Objects
from hfpad.data.ray_blocks import dataset_of, ordered_blocks, results_of, run
from hfpad.data.record import declared_schema
from hfpad.errors import RowError
from hfpad.packing.counts import attach, counted
from hfpad.packing.tables import Packer
from hfpad.planning.pack_rules import PackRules, Pieces
from hfpad.schema import Schema

_SHARD_TOKENS = 16_000_000


def pack_on_ray(prepared: Any, rules: PackRules) -> Any:
    """One plan over all rows, as on one machine. Each block then sends each shard the rows that it needs."""
    import ray

    blocks, firsts = ordered_blocks(prepared)
    declared = declared_schema(prepared)
    measured = results_of(run(_measure, block, declared, first) for block, first in zip(blocks, firsts, strict=True))
    lengths, per_token = np.concatenate([each for each, _ in measured]), set.intersection(*(s for _, s in measured))
    pieces = rules.plan(lengths)
    shards = list(pieces.parts(_SHARD_TOKENS))
    needed = [np.unique(shard.source) for shard in shards]
    wanted = zip(*(np.split(rows, np.searchsorted(rows, firsts[1:])) for rows in needed), strict=True)
    sent = [
        run(_take, block, [rows - first for rows in each], results=len(shards) + 1)[1:]
        for block, first, each in zip(blocks, firsts, wanted, strict=True)
    ]
    runs = [
        run(
            _join,
            ray.put(replace(shard, source=np.searchsorted(rows, shard.source))),
            declared,
            per_token,
            *parts,
            results=2,
        )
        for shard, rows, *parts in zip(shards, needed, *sent, strict=True)
    ]
    results_of(outcome for outcome, _ in runs)

    packed = dataset_of([table for _, table in runs], getattr(getattr(prepared, "info", None), "description", ""))
    attach(counted(lengths, pieces, rules.max_length), packed)
    return packed


def _measure(block: pa.Table, declared: Schema, first: int) -> tuple[Array, set[str]]:
    try:
        packer = Packer(block, declared)
    except RowError as error:
        raise error.renumbered(range(first, first + len(block))) from None
    return packer.lengths, packer.per_token


def _take(block: pa.Table, wanted: Sequence[Array]) -> list[pa.Table | None]:
    """None, so that there are several results even for one shard, and then each shard's rows."""
    columns = [Objects(column) for column in block.columns]
    return [None, *(pa.table([c.take(rows) for c in columns], block.schema) if len(rows) else None for rows in wanted)]


def _join(pieces: Pieces, declared: Schema, per_token: set[str], *parts: pa.Table | None) -> tuple[None, pa.Table]:
    table = pa.concat_tables([part for part in parts if part is not None], promote_options="permissive")
    packer = Packer(table, declared)
    packer.per_token = per_token  # which these rows alone may not show
    schema = packer.features(datasets.Features.from_arrow_schema(table.schema)).arrow_schema
    return None, pa.concat_tables([block.cast(schema) for block in packer.blocks(pieces)])
