"""A pack plan applied to an Arrow table."""

from __future__ import annotations

from collections.abc import Iterator

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hfpad.arrays.arrow import is_list, to_arrow
from hfpad.arrays.ragged import Array, Ragged, offsets_of, ranges
from hfpad.arrays.stored import NumberLists, list_lengths, reader_of
from hfpad.batches.layout import SEQ_LENGTHS
from hfpad.data.foreign_rows import schema_of_table
from hfpad.errors import HfpadError, RowError, cite
from hfpad.planning.pack_rules import Pieces
from hfpad.schema import Schema

_BLOCK_TOKENS = 4_000_000
_PACKABLE = "Only rows with one label, or one for each token, can be packed."
_OWN_FEATURES = {
    "position_ids": datasets.List(datasets.Value("int32")),
    SEQ_LENGTHS: datasets.List(datasets.Value("int32")),
    "length": datasets.Value("int32"),
}


class Packer:
    """Packs the rows of a table, or those in `order`, a block at a time.

    Attributes:
        per_token: The columns that are joined like the ids. Any other becomes a list, with a value for each piece.
    """

    def __init__(self, table: pa.Table, declared: Schema, order: Array | None = None) -> None:
        _check_columns(table.schema)
        self._table = table.drop_columns([name for name in table.column_names if name == "length"])
        self._rows = np.arange(len(table)) if order is None else order
        self._readers = {name: reader_of(table[name]) for name in self._table.column_names}
        self.lengths = list_lengths(table["input_ids"])[self._rows]
        declared.check_present(table.column_names)
        self._schema = schema_of_table(self._table, declared, order)
        self.per_token = {name for name in self._readers if self._is_per_token(name)}
        self._check_unpadded()

    def features(self, source: datasets.Features) -> datasets.Features:
        """The features of the packed rows."""
        items = {name: source[name].feature if name in self.per_token else source[name] for name in self._readers}
        return datasets.Features({**{name: datasets.List(item) for name, item in items.items()}, **_OWN_FEATURES})

    def blocks(self, pieces: Pieces) -> Iterator[pa.Table]:
        """The packed rows, a few million tokens at a time."""
        whole = {
            name
            for name in self._readers.keys() - self.per_token
            if (column := self._schema.columns[name]).role in ("target", "position")
            or (column.role == "input" and column.per not in ("token", "row"))
        }
        if whole and (pieces.lengths < self.lengths[pieces.source]).any():
            raise HfpadError(
                f"Column {min(whole)!r} belongs to whole sequences, and would not fit a piece of one. "
                "Prepare with a lower max_length, and with windows to keep every token."
            )
        if self._schema.has_prompts and pieces.starts.any():
            raise HfpadError(
                "Splitting these rows would train a reply without its prompt. Prepare them with a max_length no higher "
                "than pack's, and pack them without concatenate=True."
            )
        return map(self._block, pieces.parts(_BLOCK_TOKENS))

    def _block(self, pieces: Pieces) -> pa.Table:
        by_piece, by_token = (pa.array(at, pa.int32()) for at in (pieces.bounds, offsets_of(pieces.row_lengths)))
        columns = {
            name: pa.ListArray.from_arrays(by_token if name in self.per_token else by_piece, self._values(name, pieces))
            for name in self._readers
        }
        columns["position_ids"] = pa.ListArray.from_arrays(by_token, _positions(pieces.lengths))
        columns[SEQ_LENGTHS] = pa.ListArray.from_arrays(by_piece, pieces.lengths.astype(np.int32))
        return pa.table({**columns, "length": pieces.row_lengths.astype(np.int32)})

    def _values(self, name: str, pieces: Pieces) -> pa.Array:
        reader, rows = self._readers[name], self._rows[pieces.source]
        if isinstance(reader, np.ndarray):
            return pa.array(reader[rows])
        if isinstance(reader, NumberLists):
            is_per_token = name in self.per_token
            return to_arrow(reader.parts(rows, pieces.starts, pieces.lengths) if is_per_token else reader[rows])
        whole = reader.take(rows)
        if name not in self.per_token:
            return whole
        starts = offsets_of(self.lengths[pieces.source])[:-1] + pieces.starts
        return whole.flatten().take(ranges(starts, pieces.lengths))

    def _is_per_token(self, name: str) -> bool:
        column = self._schema.columns[name]
        if column.per not in ("token", "target_token") or not is_list(self._table[name].type):
            return False
        if column.per == "target_token":
            raise HfpadError(f"Column {name!r} holds a decoder's tokens. {_PACKABLE}")
        lengths = list_lengths(self._table[name])[self._rows]
        if (odd := np.flatnonzero(lengths != self.lengths)).size:
            raise RowError(odd, f"has {lengths[odd[0]]} values for {self.lengths[odd[0]]} tokens. {_PACKABLE}", name)
        return True

    def _check_unpadded(self) -> None:
        if "attention_mask" in self.per_token and pc.min(pc.list_flatten(self._table["attention_mask"])).as_py() == 0:
            raise HfpadError("These rows are padded, and their padding would be packed too. Tokenize without padding.")


def _check_columns(schema: pa.Schema) -> None:
    if "input_ids" not in schema.names:
        raise HfpadError(f"These rows have no input_ids, only {cite(schema.names)}. Use tok.prepare first.")
    kind = schema.field("input_ids").type
    if not is_list(kind) or not (pa.types.is_integer(kind.value_type) or pa.types.is_null(kind.value_type)):
        raise HfpadError(f"pack needs one flat list of ids for each row, and input_ids is {kind}.")
    if SEQ_LENGTHS in schema.names:
        raise HfpadError("These rows are packed already. Pack the prepared rows instead.")
    if "position_ids" in schema.names:
        raise HfpadError("pack writes position_ids of its own. Remove that column first.")


def _positions(lengths: Array) -> Array:
    """`[2, 3]` -> `[0, 1, 0, 1, 2]`. Copying the start of one range is faster than counting."""
    longest, zeros = lengths.max(), np.zeros_like(lengths)
    counting = Ragged.from_lengths(np.arange(longest, dtype=np.int32), [longest])
    return NumberLists([counting]).parts(zeros, zeros, lengths)
