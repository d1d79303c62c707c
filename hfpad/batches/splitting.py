"""How `BatchLayout.split` cuts a column, and `join` puts outputs back. Both follow from the column's axis."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hfpad.arrays.convert import is_tensor, to_numpy
from hfpad.arrays.ragged import Array, offsets_of, ranges
from hfpad.errors import HfpadError
from hfpad.schema import IGNORE, MEDIA_ITEMS, PADDED_AXES, STANDARD, Column, Schema


@dataclass(frozen=True, eq=False)
class Part:
    """Where some examples lie in a batch.

    Attributes:
        sequences: Their places in `sizes`.
        cells: The index that takes them from a value for each token.
        entries: The index that takes them from a value for each row, by how many values the whole batch has.
        sizes: The whole batch's `BatchLayout.sizes`.
    """

    sequences: Array
    cells: tuple[Any, ...]
    entries: Mapping[int, Array]
    sizes: Mapping[str, Array]

    def take(self, batch: Mapping[str, Any], columns: Mapping[str, Column]) -> dict[str, Any]:
        """Its share of each of these columns. Other keys, such as switches, stay as they are."""
        part = {**batch, **{name: self._column(name, batch[name], column) for name, column in columns.items()}}
        for axis in PADDED_AXES:
            own = {name: column for name, column in columns.items() if column.per == axis and part[name].ndim > 1}
            width = self._width(part, own)
            part |= {name: part[name][:, :width] for name in own}
        # A tower cannot run on no items, or on a row that is all padding.
        has_none = MEDIA_ITEMS in self.sizes and not len(self.items(MEDIA_ITEMS))
        of_media = [
            name for name, column in columns.items() if column.per == "media_item" and MEDIA_ITEMS in self.sizes
        ]
        return {name: value for name, value in part.items() if name not in of_media or (len(value) and not has_none)}

    def items(self, name: str) -> Array:
        """The index that takes them from a column of media items."""
        return ranges(offsets_of(self.sizes[name])[self.sequences], self.sizes[name][self.sequences])

    def _column(self, name: str, values: Any, column: Column) -> Any:
        if column.per == "token" and name == "position_ids":  # One row may stand for all, and M-RoPE's axes are first.
            return values[(..., self.cells[0] % values.shape[-len(self.cells)], *self.cells[1:])]
        if column.per == "token":  # Indexing strips a tensor's subclass, and so the guard from a flat batch's ids.
            return values[self.cells].as_subclass(type(values)) if is_tensor(values) else values[self.cells]
        if column.per == "media_item" and name in self.sizes and self.sizes[name].sum() == len(values):
            return values[self.items(name)]
        if column.per == "media_item" or len(values) not in self.entries:
            raise HfpadError(
                f"This batch cannot be split: nothing says whose the {len(values)} values of {name!r} are."
            )
        taken = values[self.entries[len(values)]]
        return taken - getattr(self.cells[-1], "start", 0) if column.role == "position" else taken

    def _width(self, part: Mapping[str, Any], columns: Mapping[str, Column]) -> int | None:
        """How wide the columns of one axis must stay: as the collator knew them, and up to the last value in them."""
        widths = [self.sizes[name][self.sequences].max() for name in columns.keys() & self.sizes.keys()]
        for name in columns.keys() - {"decoder_input_ids"}:  # Those are padded with an id that may also be text.
            if columns[name].per == "frame" and name not in self.sizes:  # So are frames, with silence.
                return None
            widths.append((to_numpy(part[name]) != columns[name].fill).nonzero()[1].max(initial=0) + 1)
        return int(max(widths)) if widths else None


def columns_of(batch: Mapping[str, Any], schema: Schema, is_real: Array) -> dict[str, Column]:
    """The axis of each array in a batch: what the schema says, and otherwise what its shape does."""
    columns = {}
    for name, values in batch.items():
        if getattr(values, "ndim", 0):
            column = schema.columns.get(name) or STANDARD.columns.get(name) or _undeclared(name, batch, is_real)
            fits = values.shape[: is_real.ndim] == is_real.shape or (name == "position_ids" and values.ndim > 1)
            columns[name] = Column(per="row") if column.per == "token" and not fits else column
    if [name for name, column in columns.items() if column.per == "token"] == ["attention_mask"]:
        columns["attention_mask"] = Column(per="row")  # It masks an input whose time is not axis 1, as Whisper's.
    return columns


def _undeclared(name: str, batch: Mapping[str, Any], is_real: Array) -> Column:
    """Labels may have the ids' shape by chance. Those of tokens are ignored at the padding, or copy the ids."""
    if name != "labels":
        return Column()
    if any(batch.get(each) is not None for each in STANDARD.names_per("target_token")):
        return Column("target", per="target_token", fill=IGNORE)
    labels = to_numpy(batch[name])
    if labels.shape != is_real.shape or (labels[~is_real] == IGNORE).all():
        return Column("target")
    are_copies = ((labels == IGNORE) | (labels == to_numpy(batch.get("input_ids", np.nan)))).all()
    return Column("target", per="token" if are_copies else "row")


def scattered(outputs: Sequence[Any], places: Sequence[tuple[Any, ...]], shape: tuple[int, ...], fill: float) -> Any:
    """One array or tensor that begins with `shape`, with each output at its place. Gradients flow through it."""
    rest = np.max([output.shape[len(shape) :] for output in outputs], axis=0).astype(int).tolist()
    first, size = outputs[0], (*shape, *rest)
    whole = first.new_full(size, fill) if is_tensor(first) else np.full(size, fill, first.dtype)
    for output, place in zip(outputs, places, strict=True):
        whole[(*place, *map(slice, output.shape[len(shape) :]))] = output
    return whole
