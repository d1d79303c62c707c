"""Where special tokens and type ids go, learned from the tokenizer's own post-processing."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import numpy as np

from hfpad.arrays.ragged import Array, Ragged, offsets_of, ranges
from hfpad.errors import HfpadError
from hfpad.planning.cuts import CutPlan

_PROBES = ("one two three", "four five six seven")


@dataclass(frozen=True)
class Slot:
    """One special token, or the place of the first (0) or second (1) text."""

    type_id: int = 0
    token_id: int = -1
    text: int | None = None


@dataclass(frozen=True)
class Template:
    """The slots of a row. For a BERT pair: `[CLS]`, text 0, `[SEP]`, text 1, `[SEP]`."""

    slots: tuple[Slot, ...]

    @classmethod
    def learn(cls, tokenizer: Any, texts: int) -> Template:
        """Encode one or two probe texts, and see what surrounds them."""
        probes = _PROBES[:texts]
        parameters = inspect.signature(tokenizer.__call__).parameters
        is_asked = "return_token_type_ids" in parameters or "token_type_ids" in tokenizer.model_input_names
        options = {"return_token_type_ids": True} if is_asked else {}
        try:
            encoded = tokenizer(*probes, **options, verbose=False)
            parts = [tokenizer(probe, add_special_tokens=False, verbose=False)["input_ids"] for probe in probes]
        except (AssertionError, TypeError, ValueError) as error:
            raise HfpadError(f"{type(tokenizer).__name__} does not tokenize plain text: {error}") from error
        ids = list(encoded["input_ids"])
        types = list(encoded.get("token_type_ids", ()))
        if len(types) != len(ids):
            types = [0] * len(ids)

        slots = [Slot(type_id, token_id) for type_id, token_id in zip(types, ids, strict=True)]
        for text, part in enumerate(parts):
            free = [slot.token_id for slot in slots]
            start = next((i for i in range(len(free)) if part and free[i : i + len(part)] == part), None)
            if start is None:
                raise HfpadError(
                    f"{type(tokenizer).__name__} does more than put special tokens around "
                    f"{'a pair' if texts == 2 else 'a text'}, so hfpad cannot reproduce its ids."
                )
            slots[start : start + len(part)] = [Slot(slots[start].type_id, text=text)]
        return cls(tuple(slots))

    @property
    def special_count(self) -> int:
        return sum(slot.text is None for slot in self.slots)

    def opening(self, texts: int = 1) -> Template:
        """The special tokens that come before the text, then so many texts, and nothing after."""
        before = takewhile(lambda slot: slot.text is None, self.slots)
        return Template((*before, *(Slot(text=number) for number in range(texts))))

    def lay_out(self, texts: Sequence[Ragged], plan: CutPlan) -> Layout:
        """Work out where every token of every planned row comes from."""
        # Places are in a pool that holds one value for each slot, then the values of each text.
        bases = len(self.slots) + offsets_of([len(text.values) for text in texts])
        ones = np.ones((len(plan.source), 1), np.int64)
        starts, sizes, slot_of_piece = [], [], []
        for number, slot in enumerate(self.slots):
            if slot.text is None:
                starts.append(ones * number)
                sizes.append(ones)
            else:
                spans = plan.spans[slot.text]
                starts.append(bases[slot.text] + texts[slot.text].starts[plan.source, None] + spans.starts)
                sizes.append(spans.stops - spans.starts)
            slot_of_piece += [number] * sizes[-1].shape[1]
        piece_sizes = np.hstack(sizes)
        places = Ragged.from_lengths(ranges(np.hstack(starts).ravel(), piece_sizes.ravel()), piece_sizes.sum(1))
        return Layout(self, places, piece_sizes, np.array(slot_of_piece))


@dataclass(frozen=True, eq=False)
class Layout:
    """Finished rows, as places to gather from. Every per-token column goes through it, so none can drift."""

    template: Template
    places: Ragged
    piece_sizes: Array
    slot_of_piece: Array

    def gather(self, texts: Sequence[Array], special: int | Sequence[int]) -> Ragged:
        """A per-token column, from a value for each token of each text and the value at special tokens."""
        slots = np.empty((len(self.template.slots), *texts[0].shape[1:]), texts[0].dtype)
        slots[:] = special
        return self.places.like(np.concatenate([slots, *texts]).take(self.places.values, 0))

    def input_ids(self, texts: Sequence[Array]) -> Ragged:
        return self.gather(texts, [slot.token_id for slot in self.template.slots])

    def token_type_ids(self) -> Ragged:
        return self._by_slot([slot.type_id for slot in self.template.slots])

    def sequence_ids(self) -> Ragged:
        """0 in the first text, 1 in the second, and -1 at special tokens."""
        return self._by_slot([-1 if slot.text is None else slot.text for slot in self.template.slots])

    def first_columns(self, text: int) -> Array:
        """For each row, the column where this text begins."""
        slot = next(number for number, slot in enumerate(self.template.slots) if slot.text == text)
        return self.piece_sizes[:, self.slot_of_piece < slot].sum(1)

    def _by_slot(self, values: Sequence[int]) -> Ragged:
        by_piece = np.tile(np.array(values, np.int8)[self.slot_of_piece], len(self.piece_sizes))
        return self.places.like(np.repeat(by_piece, self.piece_sizes.ravel()))
