"""Prompts with images or clips. Their pixels are made last, for whichever of them end up in one call of the model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
import transformers

from hfpad.arrays.convert import to_numpy
from hfpad.arrays.ragged import Array, Ragged
from hfpad.batches.layout import layout_of
from hfpad.encoding.media_items import MediaItem
from hfpad.encoding.setup import Setup
from hfpad.encoding.texts import as_list
from hfpad.errors import HfpadError
from hfpad.inference.runner import numbered_by
from hfpad.modeling.facts.batch_parts import Sharing
from hfpad.modeling.generation.continuations import MoreInputs
from hfpad.modeling.model_state import on_device_of
from hfpad.schema import MEDIA_ITEMS
from hfpad.tasks.base import Rows


def with_policy_processor(tok: Any) -> Any:
    """A stock processor under the default policy, and anything else as it is."""
    if not isinstance(tok, transformers.ProcessorMixin):
        return tok
    from hfpad.media.processor import PolicyProcessor

    return PolicyProcessor(tok)


def media_cells(
    given: Mapping[str, Any], count: int, setup: Setup, *, is_one: bool, is_chat: bool
) -> list[dict[str, Any]]:
    """For each prompt, its cell of each of the arguments `images` and `audios` that was given."""
    given = {name: cells for name, cells in given.items() if cells is not None}
    columns = {name: cells if _is_batch_of_one(cells) else [cells] for name, cells in given.items()}
    columns = columns if is_one else {name: as_list(cells, name) for name, cells in given.items()}
    for name, cells in columns.items():
        if setup.vocabulary.processing is None or not is_chat:
            raise HfpadError(f"{name} needs a PolicyProcessor, and each prompt as a list of messages.")
        if len(cells) != count:
            raise HfpadError(f"{name} has {len(cells):,} entries for {count:,} prompts. Give each one, a list or None.")
    return [{name: cells[row] for name, cells in columns.items()} for row in range(count)]


def _is_batch_of_one(cells: Any) -> bool:
    """`[[image]]`, as a stock processor takes one conversation's images. Lists of numbers are an array."""
    own = cells[0] if isinstance(cells, list) and len(cells) == 1 else None
    return isinstance(own, list) and not any(isinstance(item, int | float | list) for item in own[:1])


class MediaPrompts:
    """The items of some prompts."""

    def __init__(self, model: torch.nn.Module, setup: Setup, items: Sequence[Sequence[MediaItem]]) -> None:
        assert setup.vocabulary.processing is not None
        self._model, self._setup, self._processing, self._items = model, setup, setup.vocabulary.processing, items

    @classmethod
    def of(cls, model: torch.nn.Module, setup: Setup, rows: Rows) -> MediaPrompts | None:
        """None if no prompt has any."""
        cells = rows.columns[MEDIA_ITEMS].tolist() if MEDIA_ITEMS in rows.columns else []
        return cls(model, setup, [[*map(MediaItem.from_cell, cell)] for cell in cells]) if any(cells) else None

    def for_batch(self, chosen: Array) -> MoreInputs:
        return MoreInputs(partial(self._inputs, chosen), self._sharing(chosen))

    def _sharing(self, chosen: Array) -> Sharing:
        kinds = {frozenset(item.kind for item in self._items[row]) for row in chosen}
        if len(chosen) == 1 or (len(kinds) > 1 and not self._processing.takes_mixed_batches):
            return "none"
        facts = self._facts
        return "none" if facts.media_right_difference else "equal_lengths" if facts.media_left_difference else "any"

    @cached_property
    def _facts(self) -> Any:
        return replace(self._setup.facts, **self._processing.findings(self._model, self._setup.side))

    def _inputs(self, chosen: Array, rows: Sequence[int], inputs: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        layout = layout_of(inputs)
        ids = Ragged.from_lengths(to_numpy(inputs["input_ids"])[layout.is_real], layout.lengths)
        with numbered_by(to_numpy(rows)):
            made = self._processing.inputs(ids, [self._items[chosen[row]] for row in rows], layout)
        self._setup.facts.check_takes([name for name, column in made.columns.items() if column.per == "media_item"])
        return on_device_of(self._model, made.values)
