"""How the keys of single examples make those of a batch, learned by comparing them with the processor's own batch."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
import torch

from hfpad.media.samples import sample
from hfpad.media.stand_ins import Media

Inputs = Mapping[str, Any]

OWN_KEYS = ("input_ids", "attention_mask", "labels")
"""The keys of a processor's that hfpad makes itself."""


@dataclass(frozen=True)
class Rule:
    """How one key is merged: the examples' tensors are joined on one axis, and padded at the end of all others.

        Qwen's pixels     (112, 1176) + (144, 1176)            ->  (256, 1176)           axis 0
        SmolVLM's         (1, 5, 3, ...) + (1, 13, 3, ...)     ->  (2, 13, 3, ...)       axis 0, fill 0, has_gaps

    Attributes:
        fill: What it is padded with. None if no padding was seen, or none that is one value.
        has_gaps: Whether an example without the key gets an entry of padding.
        is_per_token: Whether its first two axes are those of the ids.
    """

    axis: int = 0
    fill: float | None = None
    has_gaps: bool = False
    is_per_token: bool = False

    def entries(self, values: Sequence[Any]) -> list[Any]:
        """What each example adds, given its value or None."""
        like = next(value for value in values if value is not None)
        if not torch.is_tensor(like):
            return [[] if value is None else value for value in values]
        shape = [0] * like.ndim
        shape[self.axis] = int(self.has_gaps)
        return [like.new_empty(shape) if value is None else value for value in values]

    def pads(self, entries: Sequence[Any]) -> bool:
        tensors = [entry for entry in entries if torch.is_tensor(entry) and entry.shape[self.axis]]
        return len({entry.shape[: self.axis] + entry.shape[self.axis + 1 :] for entry in tensors}) > 1

    def merge(self, entries: Sequence[Any]) -> Any:
        if not torch.is_tensor(entries[0]):
            return [value for entry in entries for value in entry]
        if not self.pads(entries):
            return torch.cat([entry for entry in entries if entry.shape[self.axis]] or [entries[0]], self.axis)
        merged = entries[0].new_full(self.shape(entries), self.fill or 0)
        for entry, place in zip(entries, self.places(entries, merged), strict=True):
            place[_corner(entry)] = entry
        return merged

    def shape(self, entries: Sequence[torch.Tensor]) -> tuple[int, ...]:
        shape = np.max([entry.shape for entry in entries], 0).tolist()
        shape[self.axis] = sum(entry.shape[self.axis] for entry in entries)
        return tuple(shape)

    def places(self, entries: Sequence[torch.Tensor], merged: torch.Tensor) -> Sequence[torch.Tensor]:
        """Each entry's part of a merged tensor, with its padding."""
        return merged.split([entry.shape[self.axis] for entry in entries], self.axis)


def _corner(entry: torch.Tensor) -> tuple[slice, ...]:
    return tuple(map(slice, entry.shape))


@dataclass(frozen=True)
class Merging:
    """The rules for one kind of media.

    Attributes:
        rules: A key that no rule fits has none.
        takes_text_rows: Whether a batch may also hold rows without such media.
        shapes: Those of the keys in the batch that was tried.
        takes_text_alone: Whether the processor takes an example with no media at all.
        makes_labels: Whether it has labels of its own, as for a reply that it wants apart from the prompt.
    """

    rules: Mapping[str, Rule]
    takes_text_rows: bool
    shapes: Mapping[str, tuple[int, ...]]
    takes_text_alone: bool
    makes_labels: bool


def learn_merging(processor: Any, kind: str | None, run: Callable[[Sequence[Media]], Inputs]) -> Merging:
    """Run three examples alone and as a batch: one with two items, one with none and one with one.

    Args:
        kind: None for the keys of text alone.
        run: The processor's inputs for a question about each example's media, of another length for each.
    """
    first, second, third = ([(kind, sample(processor, kind, n))] if kind else [] for n in range(3))
    pair, text, single = first + second, first[:0], third
    alone = {id(media): _attempt(run, [media]) for media in (pair, text, single)}
    if takes_pairs := alone[id(pair)] is not None:
        examples = [pair, text, single]
    else:
        examples, alone[id(first)] = [first, text, single], _attempt(run, [first])
    batch = _attempt(run, examples) if alone[id(text)] is not None else None
    if not (is_mixed := batch is not None):
        del examples[1]
        batch = _attempt(run, examples)
    singles = [alone[id(media)] or {} for media in examples]

    rules = {}
    for name in (batch or singles[-1]).keys() - OWN_KEYS:
        values = [inputs.get(name) for inputs in singles]
        if all(value is None for value in values):
            continue
        is_per_token = all(_is_per_token(inputs, name) for inputs in singles if name in inputs)
        if rule := _fitting(values, batch and batch[name], is_per_token, is_exact=kind == "image"):
            rules[name] = rule
    # Where the processor shows no mixed batch, a key with an entry for each row has nothing to say for a row of text.
    of_media = (name for name, rule in rules.items() if not rule.axis and name not in (alone[id(text)] or {}))
    is_by_row = takes_pairs and any(len(singles[0].get(name, ())) == 1 for name in of_media)
    shapes = {name: tuple(value.shape) for name, value in (batch or {}).items() if torch.is_tensor(value)}
    return Merging(rules, is_mixed or not is_by_row, shapes, alone[id(text)] is not None, "labels" in singles[-1])


def without_labels(inputs: Inputs) -> dict[str, Any]:
    return {name: value for name, value in inputs.items() if name != "labels"}


def _attempt(run: Callable[[Sequence[Media]], Inputs], examples: Sequence[Media]) -> Inputs | None:
    with contextlib.suppress(Exception):  # Many processors refuse text alone, or two clips, or a mixed batch.
        return run(examples)
    return None


def _is_per_token(inputs: Inputs, name: str) -> bool:
    return torch.is_tensor(inputs[name]) and inputs[name].shape[:2] == inputs["input_ids"].shape


def _fitting(values: Sequence[Any], expected: Any, is_per_token: bool, *, is_exact: bool) -> Rule | None:
    """The rule that makes the processor's batch of these values.

    Args:
        is_exact: False where only axis 0 need agree. The frames of audio may depend on the batch, and must not here.
    """
    like = next(value for value in values if value is not None)
    if not torch.is_tensor(like) or not torch.is_tensor(expected):
        is_joined = isinstance(like, list) and repr(Rule().merge(Rule().entries(values))) == repr(expected)
        return Rule() if is_joined else Rule(is_per_token=True) if is_per_token else None
    for axis, has_gaps in product(range(like.ndim if is_exact and not is_per_token else 1), (False, True)):
        rule = Rule(axis, None, has_gaps, is_per_token)
        entries = rule.entries(values)
        if rule.shape(entries) == expected.shape:
            pairs = [*zip(entries, rule.places(entries, expected), strict=True)]
            if not is_exact or all(_is_close(entry, place[_corner(entry)]) for entry, place in pairs):
                fill = _fill_in(pairs)
                return replace(rule, fill=0 if fill is None and not is_exact else fill)
        elif not is_exact and rule.shape(entries)[0] == len(expected):
            return replace(rule, fill=0)
    return None


def _is_close(first: torch.Tensor, second: torch.Tensor) -> bool:
    return torch.equal(first, second) or torch.allclose(first.float(), second.float(), atol=1e-5)


def _fill_in(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> float | None:
    """The one value that pads each entry in its place, if there is one."""
    margins = (
        place.narrow(axis, size, place.shape[axis] - size)
        for entry, place in pairs
        for axis, size in enumerate(entry.shape)
    )
    fills = {bound.item() for margin in margins if margin.numel() for bound in (margin.amin(), margin.amax())}
    return fills.pop() if len(fills) == 1 else None
