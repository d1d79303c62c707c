"""A pack plan applied to an Arrow table."""

from __future__ import annotations

from collections.abc import Iterator

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hfpad.arrays.arrow import is_list, to_arrow
from hfpad.arrays.convert import flatten
from hfpad.arrays.ragged import Array, Ragged, offsets_of, ranges
from hfpad.arrays.stored import NumberLists, list_lengths, reader_of
from hfpad.batches.layout import SEQ_LENGTHS
from hfpad.data.foreign_rows import label_column, schema_of_table
from hfpad.data.weights import Weights, from_text, is_numeric
from hfpad.encoding.media_items import first_digests, has_repeats, joined_by_media
from hfpad.errors import HfpadError, RowError, cite
from hfpad.planning.pack_rules import Pieces
from hfpad.schema import IGNORE, MEDIA_ITEMS, WEIGHT_COLUMNS, Schema

_BLOCK_TOKENS = 4_000_000
_PACKABLE = "Only rows with one label, or one for each token, can be packed."
_WEIGHT = datasets.Value("float32")
_OWN_FEATURES = {
    "position_ids": datasets.List(datasets.Value("int32")),
    SEQ_LENGTHS: datasets.List(datasets.Value("int32")),
    "length": datasets.Value("int32"),
}


class Packer:
    """Packs the rows of a table, or those in `order`, a block at a time.

    Attributes:
        per_token: The columns that are joined like the ids. Any other becomes a list, with a value for each piece.
            Weights are joined like the labels if they are lists, and are not named here.
    """

    def __init__(self, table: pa.Table, declared: Schema, order: Array | None = None) -> None:
        _check_columns(table.schema)
        self._table = table.drop_columns([name for name in table.column_names if name == "length"])
        self._rows = np.arange(len(table)) if order is None else order
        self._readers = {name: reader_of(table[name]) for name in self._table.column_names}
        self.lengths = list_lengths(table["input_ids"])[self._rows]
        declared.check_present(table.column_names)
        self._schema = schema_of_table(self._table, declared, order)
        self._label = label_column(table.column_names)
        self._weights = {name: _holds_lists(table[name]) for name in WEIGHT_COLUMNS if name in self._readers}
        self.per_token = {name for name in self._readers.keys() - self._weights.keys() if self._is_per_token(name)}
        self._check_unpadded()

    @property
    def groups(self) -> Array | None:
        """For each row a number, which rows that begin with the same image or clip share. None if none do."""
        firsts = first_digests(self._table[MEDIA_ITEMS], self._rows) if MEDIA_ITEMS in self._readers else []
        return joined_by_media(np.arange(len(firsts)), firsts) if has_repeats(firsts) else None

    def features(self, source: datasets.Features) -> datasets.Features:
        """The features of the packed rows."""
        items = {name: source[name].feature if name in self.per_token else source[name] for name in self._readers}
        for name, are_lists in self._weights.items():
            items[name] = datasets.List(_WEIGHT) if are_lists and not self._is_joined(name) else _WEIGHT
        return datasets.Features({**{name: datasets.List(item) for name, item in items.items()}, **_OWN_FEATURES})

    def blocks(self, pieces: Pieces) -> Iterator[pa.Table]:
        """The packed rows, a few million tokens at a time."""
        whole = {
            name
            for name in self._readers.keys() - self.per_token - self._weights.keys() - {MEDIA_ITEMS}
            if (column := self._schema.columns[name]).role in ("target", "position")
            or (column.role == "input" and column.per not in ("token", "row"))
        }
        if whole and (pieces.lengths < self.lengths[pieces.source]).any():
            raise HfpadError(
                f"Column {min(whole)!r} belongs to whole sequences, and would not fit a piece of one. "
                "Prepare with a lower max_length, and with windows to keep every token."
            )
        if MEDIA_ITEMS in self._readers:
            cut = np.unique(pieces.source[pieces.lengths < self.lengths[pieces.source]])
            if (rows := cut[list_lengths(self._table[MEDIA_ITEMS])[self._rows[cut]] > 0]).size:
                fix = "Prepare it with a max_length no higher than pack's, and pack it without concatenate=True."
                raise RowError(rows, f"has an image or a clip, and pack would cut it anywhere. {fix}")
        if self._schema.has_prompts and pieces.starts.any():
            self._check_no_prompt(np.unique(pieces.source[pieces.starts > 0]))
        return map(self._block, pieces.parts(_BLOCK_TOKENS))

    def _check_no_prompt(self, split: Array) -> None:
        """Refuse to split these rows, unless they are a mixture's plain text."""
        fix = "Prepare them with a max_length no higher than pack's, and pack them without concatenate=True."
        if self._schema.has_prompts != "some":
            raise HfpadError(f"Splitting these rows would train a reply without its prompt. {fix}")
        for part in np.array_split(split, self.lengths[split].sum() // _BLOCK_TOKENS + 1):
            labels = self._readers["labels"][self._rows[part]]
            labels = labels if isinstance(labels, Ragged) else Ragged.from_lengths(flatten(labels), self.lengths[part])
            # The first token may be a BOS.
            if (rows := part[labels.like((labels.values == IGNORE) & (labels.positions() > 0)).row_sums() > 0]).size:
                raise RowError(rows, f"would be split, and a reply trained without its prompt. {fix}")

    def _block(self, pieces: Pieces) -> pa.Table:
        by_piece, by_token = (pa.array(at, pa.int32()) for at in (pieces.bounds, offsets_of(pieces.row_lengths)))
        columns = {
            name: pa.ListArray.from_arrays(by_token if self._is_joined(name) else by_piece, self._values(name, pieces))
            for name in self._readers
        }
        columns["position_ids"] = pa.ListArray.from_arrays(by_token, _positions(pieces.lengths))
        columns[SEQ_LENGTHS] = pa.ListArray.from_arrays(by_piece, pieces.lengths.astype(np.int32))
        return pa.table({**columns, "length": pieces.row_lengths.astype(np.int32)})

    def _is_joined(self, name: str) -> bool:
        """Whether a column of the packed rows has a value for each token."""
        if name in self._weights:
            return self._weights[name] and (self._label is None or self._label in self.per_token)
        return name in self.per_token

    def _weight_values(self, name: str, pieces: Pieces) -> pa.Array:
        """The checked weights of the pieces, as float32 and with no null."""
        rows, places = np.unique(pieces.source, return_inverse=True)
        try:
            weights = Weights.read(self._readers[name][self._rows[rows]], name)
            if self._is_joined(name):
                lists = weights.spread(self.lengths[rows], "tokens")
                return to_arrow(lists.values[ranges(lists.starts[places] + pieces.starts, pieces.lengths)])
            if self._weights[name]:
                labels = self._table[self._label]
                counts = list_lengths(labels)[self._rows[rows]] if is_list(labels.type) else np.ones_like(rows)
                return to_arrow(weights.spread(counts).take(places))
            return pa.array(weights.cells.values[places])
        except RowError as error:
            raise error.renumbered(rows) from None

    def _values(self, name: str, pieces: Pieces) -> pa.Array:
        if name in self._weights:
            return self._weight_values(name, pieces)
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


def _holds_lists(weights: pa.ChunkedArray) -> bool:
    """Whether any row may have a list of weights. Of text, only the cells show it."""
    if is_list(weights.type) or is_numeric(weights.type):
        return is_list(weights.type)
    return any(isinstance(from_text(cell), list) for cell in weights.to_pylist())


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
