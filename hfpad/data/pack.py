"""`pack`: several sequences to a row."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
from datasets.fingerprint import Hasher
from datasets.table import MemoryMappedTable

from hfpad import __version__
from hfpad.arrays.stored import row_order
from hfpad.data.packer import Packer
from hfpad.data.packing import REMEDY, Packing, attach, counted, ledger_of
from hfpad.errors import HfpadError, RowError, check_int, show
from hfpad.ledger import Tally, warn_of_losses
from hfpad.planning.pieces import PackRules, TooLong
from hfpad.storage import drafted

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
    """Put several sequences in each row of a `Dataset`, a `DatasetDict` or a stream. `Packing.of` tells what it did.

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
        warn_of_losses(ledger_of(Packing.of(packed)), REMEDY)
    return packed


def _pack(rows: Any, rules: PackRules, buffer_size: int, split: str = "") -> Any:
    if isinstance(rows, datasets.IterableDataset):
        return rows.with_format(None).map(_BufferPacker(rules), batched=True, batch_size=buffer_size, with_indices=True)
    if not isinstance(rows, datasets.Dataset):
        raise HfpadError(f"pack takes a Dataset, a DatasetDict or a stream, not {show(rows)}. See also plan_packs.")
    if rows.format["type"] == "custom":
        raise HfpadError("pack reads the stored rows, and would miss this dataset's transform. Apply it with map.")
    try:
        packer = Packer(rows.data.table, rules, order=row_order(rows))
    except RowError as error:
        raise error.renumbered(range(len(rows)), f"The split is {split!r}." if split else "") from None

    info = datasets.DatasetInfo(rows.info.description, features=packer.features(rows.features))
    schema, fingerprint = info.features.arrow_schema, Hasher.hash([__version__, rows._fingerprint, repr(rules)])
    blocks = (block.cast(schema) for block in packer.blocks())
    table = (
        _cached(blocks, schema, fingerprint)
        if rows.cache_files
        else pa.concat_tables([*blocks] or [schema.empty_table()])
    )
    packed = datasets.Dataset(table, info, rows.split, fingerprint=fingerprint)
    attach(counted(packer.lengths, packer.pieces, rules.max_length), packed)
    return packed


def _cached(blocks: Any, schema: pa.Schema, fingerprint: str) -> MemoryMappedTable:
    """What came from disk goes back to disk."""
    folder = Path(datasets.config.HF_DATASETS_CACHE, "hfpad", f"packed-{fingerprint}")
    try:
        if not folder.is_dir():
            with drafted(folder) as draft, pa.ipc.new_stream(str(draft / "rows.arrow"), schema) as writer:
                for block in blocks:
                    writer.write_table(block)
    except OSError as error:
        if not folder.is_dir():  # If it is, another process was faster.
            raise HfpadError(f"Cannot write to {folder.parent}: {error}. Set HF_DATASETS_CACHE.") from error
    return MemoryMappedTable.from_file(str(folder / "rows.arrow"))


class _BufferPacker:
    """Packs a stream, a buffer at a time."""

    def __init__(self, rules: PackRules) -> None:
        self._rules = rules
        self._tally = Tally("These are the counts so far, and this is the only warning.")

    def __call__(self, block: Mapping[str, Any], indices: Sequence[int]) -> dict[str, list[Any]]:
        try:
            packer = Packer(pa.table(dict(block)), self._rules, part=indices[0])
        except RowError as error:
            raise error.renumbered(indices) from None
        self._tally.add(ledger_of(counted(packer.lengths, packer.pieces, self._rules.max_length)), REMEDY)
        return pa.concat_tables(packer.blocks()).to_pydict()
