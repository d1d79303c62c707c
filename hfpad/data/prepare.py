"""A task over a whole dataset, with its record."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
from datasets.fingerprint import Hasher

from hfpad import __version__, _compat
from hfpad.arrays.stored import row_order
from hfpad.data.map_cache import cache_file, cached_shards
from hfpad.data.mapper import Mapper, rows_per_block
from hfpad.data.record import write_record
from hfpad.data.row_weights import UnweightedTaskError, lacks_token_weights, shows_token_weights, with_token_weights
from hfpad.encoding.costs import TEXT_COSTS, Costs
from hfpad.encoding.engines.base import Engine
from hfpad.encoding.engines.checked import CheckedEngine
from hfpad.encoding.media_items import Processing
from hfpad.errors import EngineError, HfpadError, RowError, check_int, cite, warn
from hfpad.ledger import Ledger, warn_of_losses
from hfpad.schema import MEDIA_ITEMS
from hfpad.tasks.base import Task
from hfpad.tasks.companions import offered_columns
from hfpad.tasks.empty_windows import for_split_named
from hfpad.tasks.examples import check_columns, texts_in

# The costs are written beside the rows and summed afterwards. That is what keeps the ledger right
# when the work was done by other processes, or long ago and cached.
_COST_COLUMNS = {field.name: f"hfpad_{field.name}" for field in fields(Costs)}
_COST_FEATURES = {
    column: datasets.Value("string" if name in TEXT_COSTS else "int32") for name, column in _COST_COLUMNS.items()
}

STREAM_BLOCK_CHARS = 1_000_000
"""A stream's rows are Python lists, which take many times the memory of Arrow's, so its blocks are smaller."""

IN_MEMORY_BYTES = 250_000_000
"""From a dataset in memory with more text than this, the rows go to a temporary file."""

HEAD_ROWS = 1000
"""How many rows of a stream are read ahead, where its features do not say whether its tokens have weights."""

_STREAM_ROWS, _BLOCK = 250, "hfpad_block"

_Jobs = Mapping[str, tuple[datasets.Dataset, Mapper]]
_Mapped = tuple[datasets.Dataset, Ledger, list[int]]  # the rows, their ledger, and the source rows that were skipped


def prepare(dataset: Any, mapper: Mapper, num_proc: int | None) -> Any:
    """Map a dataset, a stream or a dict of either, and warn once of what was lost."""
    if num_proc is not None:
        check_int("num_proc", num_proc)
    splits = dict(dataset) if isinstance(dataset, Mapping) else {"": dataset}
    for name, split in splits.items():
        try:
            _check_source(split, mapper.for_source(split))
        except HfpadError as error:
            raise HfpadError(f"In split {name!r}: {error}" if name else str(error)) from None
    if lacks_token_weights(mapper.task):
        streams = [split for split in splits.values() if isinstance(split, datasets.IterableDataset)]
        if not any(_needs_token_weights(stream, mapper) for stream in streams):
            with contextlib.suppress(UnweightedTaskError):  # The first such weight starts the work again.
                return _prepare(dataset, splits, mapper, num_proc)
        mapper = mapper.for_task(with_token_weights(mapper.task))
    return _prepare(dataset, splits, mapper, num_proc)


def _prepare(dataset: Any, splits: Mapping[str, Any], mapper: Mapper, num_proc: int | None) -> Any:
    encoder, task = mapper.encoder, mapper.task.settled(list(splits.values()))
    found = {name: task.for_columns(offered_columns(split, mapper.keep_columns)) for name, split in splits.items()}
    task = next(iter(found.values()), task)

    mappers = {
        name: mapper.for_task(for_split_named(found[name], name).for_split(split), split)
        for name, split in splits.items()
    }
    stored = {name: (split, mappers[name]) for name, split in splits.items() if isinstance(split, datasets.Dataset)}
    mapped = _map_exactly(stored, encoder.vocabulary.engine, num_proc)

    prepared, total = {}, Ledger()
    skipped: list[int] = []
    for name, split in splits.items():
        ledger = None
        if name in mapped:
            prepared[name], ledger, skipped = mapped[name]
            total += ledger
        else:
            prepared[name] = _map_stream(split, mappers[name])
        run = f"{name}:{_compat.fingerprint(split)}"
        write_record(
            prepared[name], run, encoder.policy, for_split_named(task, name), encoder.vocabulary.identity, ledger
        )

    check_some_kept(total, task)
    warn_of_losses(total, task.remedy(encoder), skipped=skipped if len(splits) == 1 else ())
    if not isinstance(dataset, Mapping):
        return prepared[""]
    has_streams = any(isinstance(split, datasets.IterableDataset) for split in splits.values())
    return (datasets.IterableDatasetDict if has_streams else datasets.DatasetDict)(prepared)


def check_some_kept(ledger: Ledger, task: Task) -> None:
    """Refuse a language model's dataset of which no row is left."""
    schema = task.schema()
    if ledger.rows_in and not ledger.rows_out and (schema.loss == "next_tokens" or schema.masking):
        raise HfpadError(
            "Every row was skipped, so there is no token to train on. To see why, pass on_invalid='error'."
        )


def _check_source(split: Any, mapper: Mapper) -> None:
    if not isinstance(split, datasets.Dataset | datasets.IterableDataset):
        raise HfpadError(
            f"prepare takes a Dataset, a DatasetDict or a stream, not {cite(split)}. "
            "Make one with Dataset.from_dict, from_list or from_pandas, or with hfpad.read_dataset."
        )
    if isinstance(split, datasets.Dataset) and split.format["type"] == "custom":
        raise HfpadError("prepare reads the stored rows, and would miss this dataset's transform. Apply it with map.")
    if split.column_names is not None:
        check_columns(mapper.columns, split.column_names)


def _needs_token_weights(stream: datasets.IterableDataset, mapper: Mapper) -> bool:
    """Whether a stream's rows must have `token_weight`. Joining streams would drop a column that only began later."""
    expected = mapper.for_source(stream).task.expects_weights(stream.features) if stream.features else None
    if expected is False or not (head := next(stream.with_format(None).iter(HEAD_ROWS), None)):
        return False
    may_go_on = max(map(len, head.values())) == HEAD_ROWS
    return (bool(expected) and may_go_on) or shows_token_weights(mapper.for_source(head).task, head)


def _map_stream(stream: datasets.IterableDataset, mapper: Mapper) -> datasets.IterableDataset:
    # Not in Arrow format: there, `datasets` numbers a stream's rows by what the function returns, which windows
    # and skipped rows throw off.
    features = stream.features and mapper.features(stream.features)
    mapper.has_fixed_columns = True
    source, options = stream.with_format(None), {"batched": True, "fn_kwargs": {"mapper": mapper}}
    if mapper.encoder.vocabulary.processing and stream.features:  # It needs only an image's file, not its pixels.
        source = source.decode(False)
    # `map` counts only rows. So each block is first made one row, and the mapper gets those one at a time.
    grouping = {"batch_size": _STREAM_ROWS, "with_indices": True, **options}
    if stream.column_names is None:  # The task finds its columns in each block.
        blocks = source.map(_into_blocks_of_any_columns, **grouping).select_columns(_BLOCK)
    else:
        blocks = source.select_columns(mapper.columns).map(_into_blocks, remove_columns=mapper.columns, **grouping)
    return blocks.map(_map_block, batch_size=1, remove_columns=_BLOCK, features=features, **options)


def _into_blocks(rows: dict[str, Any], indices: Sequence[int], mapper: Mapper) -> dict[str, list[Any]]:
    check_columns(read := mapper.for_source(rows).task.columns, rows)
    sizes = np.sum([[sum(map(len, texts_in(cell))) for cell in rows[name]] for name in read], axis=0)
    step = rows_per_block(sizes, STREAM_BLOCK_CHARS)
    parts = [slice(start, start + step) for start in range(0, len(indices), step)]
    return {_BLOCK: [({name: cells[part] for name, cells in rows.items()}, indices[part]) for part in parts]}


def _into_blocks_of_any_columns(rows: dict[str, Any], indices: Sequence[int], mapper: Mapper) -> dict[str, list[Any]]:
    """`map` removes only columns that it is told of, so the others are blanked to the length of the result."""
    blocks = _into_blocks(rows, indices, mapper)
    return {name: [None] * len(blocks[_BLOCK]) for name in rows} | blocks


def _map_block(blocks: dict[str, Any], mapper: Mapper) -> Any:
    [(block, indices)] = blocks[_BLOCK]
    return mapper(block, indices)


def _map_exactly(jobs: _Jobs, engine: Engine, num_proc: int | None) -> dict[str, _Mapped]:
    """Map some splits. If a fast engine is caught out in one, delete all that it wrote and start again without it."""
    keys = {name: _fingerprint(*job) for name, job in jobs.items()}
    is_forced = isinstance(engine, CheckedEngine) and engine.choice != "auto"
    mapped = {}
    for name, (split, mapper) in jobs.items():
        try:
            mapped[name] = _map_dataset(split, mapper, keys[name], num_proc)
        except RowError as error:
            raise error.renumbered(range(len(split)), f"The split is {name!r}." if name else "") from None
        except EngineError as error:
            assert isinstance(engine, CheckedEngine)
            engine.retire()  # It may have been a worker's copy that failed.
            for other, (source, _) in jobs.items():
                for shard in cached_shards(source, keys[other]):
                    shard.unlink(missing_ok=True)
            if is_forced:
                raise
            warn(f"{error} That is now being done for this dataset, but not for any that were prepared before.")
            return _map_exactly(jobs, engine, num_proc)
    return mapped


def _map_dataset(dataset: datasets.Dataset, mapper: Mapper, key: str, num_proc: int | None) -> _Mapped:
    features = mapper.features(dataset.features)
    if not len(dataset):
        empty = datasets.Dataset(pa.Table.from_batches([], features.arrow_schema), split=dataset.split)
        return empty, mapper.unread(dataset), []
    table, order = dataset.data.table, row_order(dataset)
    size = int(mapper.text_bytes(table, order).sum())
    cached = cached_shards(dataset, key) if mapper.encoder.vocabulary.processing else []
    mapped = dataset.with_format("arrow").map(
        _map_with_costs,
        fn_kwargs={"mapper": mapper, "job_size": size // (num_proc or 1)},
        batched=True,
        batch_size=mapper.block_rows(table, order),
        with_indices=True,
        features=datasets.Features({**features, **_COST_FEATURES}),
        num_proc=None if num_proc == 1 else num_proc,
        new_fingerprint=key,
        cache_file_name=cache_file(dataset, key) if dataset.cache_files or size > IN_MEMORY_BYTES else None,
        desc="Tokenizing",
    )
    if cached and (processing := mapper.encoder.vocabulary.processing) and _is_stale(mapped, len(dataset), processing):
        for shard in cached:
            shard.unlink(missing_ok=True)
        return _map_dataset(dataset, mapper, key, num_proc)
    used, first_rows = np.unique(mapped.data["example_index"].to_numpy(), return_index=True)
    costs = Costs(**{name: mapped.data[column].to_numpy()[first_rows] for name, column in _COST_COLUMNS.items()})
    skipped = np.delete(np.arange(len(dataset)), used).tolist()
    prepared = mapped.with_format(None).remove_columns(list(_COST_COLUMNS.values()))
    return prepared, costs.ledger(len(mapped), len(skipped)) + mapper.unread(dataset), skipped


def _is_stale(cached: datasets.Dataset, examples: int, processing: Processing) -> bool:
    """The cache key knows nothing of the files that rows name: one may have changed, or a missing one come back."""
    has_skipped = len(np.unique(cached.data["example_index"].to_numpy())) < examples
    return MEDIA_ITEMS in cached.column_names and (has_skipped or not processing.is_current(cached.data[MEDIA_ITEMS]))


def _map_with_costs(block: pa.Table, indices: Sequence[int], mapper: Mapper, job_size: int) -> pa.Table:
    mapper.encoder.vocabulary.expect(job_size)  # Here, because each worker process chooses its own engine.
    rows, used = mapper.rows_to_store(block, indices)
    table = mapper.table(block, indices, rows, used)
    for name, column in _COST_COLUMNS.items():
        costs = pa.array(getattr(rows.costs, name)[rows.source], _COST_FEATURES[column].pa_type)
        table = table.append_column(column, costs)
    return table


def _fingerprint(dataset: datasets.Dataset, mapper: Mapper) -> str:
    """The cache key: all that decides the rows, and nothing that differs between processes. Padding does neither."""
    encoder = mapper.encoder
    policy = encoder.policy
    rules = (encoder.max_length, policy.truncation, policy.windows, policy.special_text, encoder.setup.has_type_ids)
    options = (mapper.on_invalid, mapper.keep_columns, mapper.limits, mapper.weight_kind)
    tokenizer, task = encoder.vocabulary.fingerprint, (mapper.task.cache_key(encoder), mapper.task.code_key(dataset))
    return Hasher.hash([__version__, _compat.fingerprint(dataset), tokenizer, task, repr(rules), repr(options)])
