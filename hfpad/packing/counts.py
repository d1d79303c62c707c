"""What packing did."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from hfpad.arrays.ragged import Array
from hfpad.errors import HfpadError, check_int, count
from hfpad.formats import attach_record, has_grown, read_records
from hfpad.ledger import Ledger
from hfpad.planning.pack_rules import Pieces

REMEDY = "To keep every token, raise pack's max_length or pass too_long='split'."


@dataclass(frozen=True)
class Packing:
    """The counts of one `pack` run.

    Attributes:
        sequences: The rows that went in.
        rows: The rows that came out.
        tokens: The tokens in them.
        sequences_split: Sequences that became several pieces. No piece sees another.
        sequences_cut, tokens_dropped: What `too_long="cut"` lost.
    """

    max_length: int
    sequences: int = 0
    rows: int = 0
    tokens: int = 0
    sequences_split: int = 0
    sequences_cut: int = 0
    tokens_dropped: int = 0

    @classmethod
    def of(cls, packed: Any) -> Packing:
        """The counts of the `pack` run that made a dataset, whatever was filtered since."""
        if isinstance(packed, Mapping) and packed:
            runs: dict[str, list[Any]] = {}
            for split in packed.values():
                runs.setdefault(getattr(getattr(split, "info", None), "description", ""), []).append(split)
            parts = []
            for splits in runs.values():  # Splits that were made of one packed dataset count once.
                counts = cls.of(splits[0])
                is_one_run = len(splits) == 1 or sum(map(len, splits)) <= counts.rows
                parts += [asdict(counts)] * (1 if is_one_run else len(splits))
            totals = {name: sum(part[name] for part in parts) for name in parts[0]}
            return cls(**{**totals, "max_length": parts[0]["max_length"]})
        records = read_records(packed, "packing")
        if len(records) != 1 or has_grown(packed):
            raise HfpadError("This dataset does not come from one run of pack on a Dataset, so it has no such counts.")
        return cls(**records[0])

    @property
    def fill(self) -> float:
        """The share of `rows x max_length` that holds tokens."""
        return self.tokens / (self.rows * self.max_length) if self.rows else 1.0

    def steps(self, batch_size: int) -> tuple[int, int]:
        """The optimizer steps of an epoch, at so many rows a step: unpacked, and packed."""
        size = check_int("batch_size", batch_size)
        return -(-self.sequences // size), -(-self.rows // size)

    def __str__(self) -> str:
        parts = [f"{count(self.sequences, 'sequence')} in {count(self.rows, 'row')} of {self.max_length}"]
        parts[0] += f", {self.fill:.1%} full"
        if self.sequences_split:
            parts.append(f"{self.sequences_split:,} split")
        if self.sequences_cut:
            parts.append(f"{self.sequences_cut:,} cut, {count(self.tokens_dropped, 'token')} dropped")
        if self.rows:
            parts.append(f"at the same batch size, {self.rows / self.sequences:.2g} times the optimizer steps")
        return "; ".join(parts)


def counted(lengths: Array, pieces: Pieces, max_length: int) -> Packing:
    """What a plan does to sequences of these lengths."""
    kept = np.bincount(pieces.source, pieces.lengths, len(lengths))
    return Packing(
        max_length,
        sequences=len(lengths),
        rows=len(pieces),
        tokens=int(pieces.lengths.sum()),
        sequences_split=int(np.count_nonzero(np.bincount(pieces.source) > 1)),
        sequences_cut=int(np.count_nonzero(kept < lengths)),
        tokens_dropped=int(lengths.sum() - pieces.lengths.sum()),
    )


def ledger_of(packing: Packing) -> Ledger:
    dropped = packing.tokens_dropped
    return Ledger(packing.sequences, packing.rows, packing.sequences_cut, 0, packing.tokens + dropped, dropped)


def attach(packing: Packing, packed: Any, *, is_joined: bool = False) -> None:
    """Store the counts, and add what was cut to the ledger of `prepare`. Of joined rows, that tells of only a part."""
    attach_record(packed, asdict(packing), "packing")
    records = read_records(packed)
    if is_joined and len(records) == 1:
        attach_record(packed, {**records[0], "ledger": None})
    elif packing.sequences_cut and len(records) == 1 and records[0]["ledger"]:
        cut = Ledger(rows_truncated=packing.sequences_cut, tokens_dropped=packing.tokens_dropped)
        attach_record(packed, {**records[0], "ledger": asdict(Ledger(**records[0]["ledger"]) + cut)})
