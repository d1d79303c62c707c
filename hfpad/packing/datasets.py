"""`pack`: several sequences to a row."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

import datasets
import pyarrow as pa
from datasets.fingerprint import Hasher

from hfpad import __version__, _compat
from hfpad.arrays.stored import row_order
from hfpad.data.ray_blocks import is_ray_dataset
from hfpad.data.record import declared_schema
from hfpad.errors import HfpadError, RowError, check_int, cite, count, warn
from hfpad.formats import is_joined
from hfpad.ledger import Tally
from hfpad.packing.counts import REMEDY, Packing, attach, counted, ledger_of
from hfpad.packing.ray_shards import pack_on_ray
from hfpad.packing.tables import Packer
from hfpad.planning.pack_rules import PackRules, TooLong
from hfpad.schema import WEIGHT_COLUMNS, Schema
from hfpad.storage import cached_rows, write_rows
from hfpad.tasks.examples import as_python

BUFFER_SIZE = 10_000


def pack(
    prepared: Any,
    max_length: int,
    *,
    too_long: TooLong = "error",
    max_sequences: int | None = None,
    concatenate: bool = False,
    shuffle: bool = True,
    seed: int = 0,
    buffer_size: int = BUFFER_SIZE,
) -> Any:
    """Put several sequences in each row of a `Dataset`, a `DatasetDict`, a stream or a Ray dataset. See `Packing`.

        input_ids      a a a b b c
        position_ids   0 1 2 0 1 0
        seq_lengths    3     2   1

    Args:
        too_long: A sequence over `max_length` is an `"error"`, is `"split"` into pieces, or is `"cut"` at its end.
        max_sequences: The most sequences in a row.
        concatenate: For pretraining: lay the sequences end to end, and split them wherever a row is full.
        shuffle, seed: Whether and how rows, and the company that a sequence keeps, are random.
        buffer_size: How many sequences of a stream are packed at a time.
    """
    rules = PackRules(
        max_length, too_long=too_long, max_sequences=max_sequences, concatenate=concatenate, shuffle=shuffle, seed=seed
    )
    check_int("buffer_size", buffer_size)
    if isinstance(prepared, datasets.IterableDatasetDict):
        return datasets.IterableDatasetDict({name: _pack(rows, rules, buffer_size) for name, rows in prepared.items()})
    if isinstance(prepared, datasets.DatasetDict):
        packed = datasets.DatasetDict({name: _pack(rows, rules, buffer_size, name) for name, rows in prepared.items()})
    else:
        packed = _pack(prepared, rules, buffer_size)
    if not isinstance(packed, datasets.IterableDataset):
        _warn_of(Packing.of(packed), packed)
    return packed


def _warn_of(packing: Packing, packed: Any) -> None:
    has_prompts = declared_schema(next(iter(packed.values())) if isinstance(packed, Mapping) else packed).has_prompts
    remedy = "Replies lose their ends. Let prepare shorten them." if has_prompts else REMEDY
    if packing.tokens_dropped:
        dropped = count(packing.tokens_dropped, "token")
        warn(f"pack: {count(packing.sequences_cut, 'row')} cut, {dropped} dropped. {remedy}")


def _pack(rows: Any, rules: PackRules, buffer_size: int, split: str = "") -> Any:
    if isinstance(rows, datasets.IterableDataset):
        packer = _BufferPacker(rules, declared_schema(rows))
        return rows.with_format(None).map(packer, batched=True, batch_size=buffer_size, with_indices=True)
    if is_ray_dataset(rows):
        return pack_on_ray(rows, rules)
    if not isinstance(rows, datasets.Dataset):
        raise HfpadError(f"pack takes a Dataset, a DatasetDict or a stream, not {cite(rows)}. See also plan_packs.")
    if rows.format["type"] == "custom":
        raise HfpadError("pack reads the stored rows, and would miss this dataset's transform. Apply it with map.")
    try:
        return _pack_dataset(rows, rules)
    except RowError as error:
        raise error.renumbered(range(len(rows)), f"The split is {split!r}." if split else "") from None


def _pack_dataset(rows: datasets.Dataset, rules: PackRules) -> datasets.Dataset:
    packer = Packer(rows.data.table, declared_schema(rows), row_order(rows))
    pieces = rules.plan(packer.lengths, groups=packer.groups)
    info = datasets.DatasetInfo(rows.info.description, features=packer.features(rows.features))
    schema, fingerprint = (
        info.features.arrow_schema,
        Hasher.hash([__version__, _compat.fingerprint(rows), repr(rules), sorted(packer.per_token)]),
    )
    blocks = (block.cast(schema) for block in packer.blocks(pieces))
    if rows.cache_files:  # What came from disk goes back to disk.
        table, _ = cached_rows(f"packed-{fingerprint}", lambda folder: write_rows(folder, schema, blocks))
    else:
        table = pa.concat_tables([*blocks] or [schema.empty_table()])
    packed = datasets.Dataset(table, info, rows.split, fingerprint=fingerprint)
    attach(counted(packer.lengths, pieces, rules.max_length), packed, is_joined=is_joined(rows))
    return packed


def _as_table(block: Mapping[str, Any]) -> pa.Table:
    """A stream's rows as Arrow, in which a column cannot hold both numbers and lists: such weights go as JSON."""
    columns = {name: block[name] for name in block}
    for name in filter(columns.__contains__, WEIGHT_COLUMNS):
        columns[name] = cells = as_python(columns[name])
        if len({type(cell) for cell in cells} - {type(None)}) > 1:
            columns[name] = [cell if isinstance(cell, str | None) else json.dumps(cell, default=str) for cell in cells]
    return pa.table(columns)


class _BufferPacker:
    """Packs a stream, a buffer at a time."""

    def __init__(self, rules: PackRules, declared: Schema) -> None:
        self._declared = declared
        self._rules = rules
        self._per_token: set[str] | None = None
        self._tally = Tally("These are the counts so far, and this is the only warning.")

    def __call__(self, block: Mapping[str, Any], indices: Sequence[int]) -> dict[str, list[Any]]:
        try:
            packer = Packer(_as_table(block), self._declared)
            pieces = self._rules.plan(packer.lengths, part=indices[0], groups=packer.groups)
            packer.per_token = self._settled(packer.per_token, indices[0])
            packed = pa.concat_tables(packer.blocks(pieces))
        except RowError as error:
            raise error.renumbered(indices) from None
        self._tally.add(ledger_of(counted(packer.lengths, pieces, self._rules.max_length)), REMEDY)
        return packed.to_pydict()

    def _settled(self, per_token: set[str], first_row: int) -> set[str]:
        """The first buffer says which lists go with the tokens. In a later one, lengths may agree by chance."""
        self._per_token = per_token if self._per_token is None else self._per_token
        if changed := self._per_token - per_token:
            raise HfpadError(
                f"Column {min(changed)!r} had a value for each token until row {first_row}, and then has not. "
                "Remove it, or raise buffer_size."
            )
        return self._per_token
