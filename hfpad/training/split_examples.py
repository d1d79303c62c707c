"""Splitting a collated batch into parts that fit a budget, whoever collated it, and joining their predictions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from hfpad.arrays.convert import to_numpy
from hfpad.arrays.ragged import Array, Ragged, real_cells
from hfpad.batches.batch import Batch
from hfpad.batches.layout import BatchLayout, layout_of
from hfpad.batches.splitting import scattered
from hfpad.errors import HfpadError, name_rows
from hfpad.loading.lengths import has_pairs
from hfpad.loading.loader import Loader
from hfpad.planning.batches import Budget
from hfpad.planning.widths import padded_width
from hfpad.policies import Policy
from hfpad.schema import IGNORE

Groups = Sequence[Sequence[int]]


@dataclass(frozen=True)
class Splitting:
    """What it takes to split a Trainer's batches.

    Attributes:
        has_pairs: Whether a batch holds all chosen sequences, and then all rejected ones.
        keeps_width: Whether the model's answers depend on the padded width.
        skips_padding: Whether padding costs nothing. Rows then stay in order, since neighbours may share a prefix.
        policy: The widths that parts are padded to, so that they come in the shapes that whole batches have.
    """

    has_pairs: bool = False
    keeps_width: bool = False
    skips_padding: bool = False
    policy: Policy = field(default_factory=Policy)

    @classmethod
    def of(cls, loader: Any, keeps_width: bool, skips_padding: bool) -> Splitting:
        """For the batches of a loader, which need not be hfpad's."""
        source: Any = getattr(loader, "dataset", None)
        if not isinstance(loader, Loader):
            return cls(has_pairs(source), keeps_width, skips_padding)
        policy = loader.batching.foreign_policy or loader.batching.policy
        rows = source.stream if loader.batch_sampler is None else source.dataset
        return cls(has_pairs(rows), keeps_width, skips_padding, policy)

    def examples_of(self, batch: Any) -> Examples | None:
        """None if it is unknown which of the batch's values belong together."""
        if not isinstance(batch, Mapping) or any(map(_is_nested, batch.values())):
            return None
        try:
            layout = layout_of(batch)
            examples = Examples(batch, layout, self._members(batch, layout), self)
            examples.split([[0]])
        except HfpadError:
            return None
        return examples

    def _members(self, batch: Mapping[str, Any], layout: BatchLayout) -> Ragged:
        count = int(layout.examples.max(initial=-1)) + 1
        numbers, rows = np.arange(count), getattr(batch, "indices", None)
        if self.has_pairs and not layout.is_flat and count % 2 == 0:
            numbers = numbers % (count // 2)
        elif np.shape(batch.get("example_index", ())) == (count,):
            numbers = to_numpy(batch["example_index"])
        elif rows and len(rows) != count and not layout.is_flat and getattr(batch, "schema", None) is None:
            raise HfpadError("The collator makes several rows of one.")
        return Ragged.from_lengths(np.argsort(numbers, kind="stable"), np.unique(numbers, return_counts=True)[1])


def _contiguous(value: Any) -> Any:
    """Models call `view` on their labels."""
    return value.contiguous() if torch.is_tensor(value) else value


def _is_nested(value: Any) -> bool:
    parts = value if isinstance(value, list | tuple) else ()
    return isinstance(value, Mapping) or any(isinstance(part, Mapping | torch.Tensor) for part in parts)


@dataclass(frozen=True, eq=False)
class Examples:
    """A batch, as the examples that it may be split between.

    Attributes:
        members: For each, the examples of the layout that it is made of: one, or a pair, or a text's windows.
    """

    batch: Mapping[str, Any]
    layout: BatchLayout
    members: Ragged
    splitting: Splitting

    def __len__(self) -> int:
        return len(self.members)

    @cached_property
    def _sizes(self) -> tuple[Array, Array, Array]:
        """For each example: its sequences, the length of its longest, and its tokens. Targets may be the longer."""
        layout, labels = self.layout, self.batch.get("labels")
        lengths = np.maximum(layout.lengths if self._is_free else self._cutter.is_real.sum(1), 1)
        if torch.is_tensor(labels) and labels.ndim == 2 and len(labels) == len(lengths) and not layout.is_flat:
            lengths = np.maximum(lengths, to_numpy((labels != IGNORE).sum(1)) * (not labels.is_floating_point()))
        owners = self.members.row_numbers()[np.argsort(self.members.values)][layout.examples]
        longest = np.zeros(len(self), np.int64)
        np.maximum.at(longest, owners, lengths)
        return np.bincount(owners), longest, np.bincount(owners, lengths).astype(np.int64)

    @property
    def lengths(self) -> Array:
        return self._sizes[1]

    @property
    def _is_free(self) -> bool:
        return self.splitting.skips_padding or self.layout.is_flat

    def tokens(self, group: Sequence[int]) -> int:
        """What a part counts for against `max_tokens`."""
        sequences, longest, tokens = (each[list(group)] for each in self._sizes)
        return int(tokens.sum() if self._is_free else sequences.sum() * longest.max())

    def groups(self, budget: Budget) -> list[list[int]]:
        """Fill one part after another, longest first if they are padded. An example over the budget is alone."""
        sequences, longest, tokens = (each.tolist() for each in self._sizes)
        groups: list[list[int]] = []
        used = 0
        for example in range(len(self)) if self._is_free else np.argsort(-self.lengths, kind="stable").tolist():

            def cost(first: int, example: int = example) -> int:
                if self._is_free:
                    return int(tokens[example] * budget.row_cost(longest[example]) // longest[example])
                return int(sequences[example] * budget.row_cost(longest[first]))

            has_room = bool(groups) and len(groups[-1]) < (budget.batch_size or len(self))
            if not has_room or used + cost(groups[-1][0]) > (budget.max_tokens or np.inf):
                groups, used = [*groups, []], 0
            groups[-1].append(example)
            used += cost(groups[-1][0])
        return groups

    def split(self, groups: Groups) -> list[Batch]:
        """A batch for each group of examples."""
        by_pair = {name: value for name, value in self.batch.items() if self._is_by_pair(value)}
        rest = {name: value for name, value in self.batch.items() if name not in by_pair}
        schema, parts = getattr(self.batch, "schema", None), []
        for group, taken in zip(groups, self._cutter.split(rest, self._rows(groups), schema=schema), strict=True):
            taken |= {name: value[sorted(group)] for name, value in by_pair.items()}
            parts.append(Batch({name: _contiguous(taken[name]) for name in self.batch if name in taken}))
            parts[-1].schema, parts[-1].indices = schema, self._indices(group)
            if self.layout.media:
                parts[-1].made_layout = self.layout.of_part(parts[-1], self._rows([group])[0])
        return parts

    def join(self, outputs: Sequence[Any], groups: Groups, *, follows_tokens: bool) -> Any:
        """The parts' predictions or labels as those of the whole batch, with -100 between them.

        Args:
            follows_tokens: Whether an output as wide as its part's ids has a value for each of those.
        """
        if isinstance(first := outputs[0], Mapping):
            return {
                key: self.join([each[key] for each in outputs], groups, follows_tokens=follows_tokens) for key in first
            }
        if isinstance(first, list | tuple):
            return tuple(self.join(each, groups, follows_tokens=follows_tokens) for each in zip(*outputs, strict=True))
        if not torch.is_tensor(first):
            return None
        if not first.ndim:
            return torch.stack(list(outputs)).mean()
        rows = self._rows(groups)
        if len(first) != len(rows[0]):  # one for each pair
            return scattered(outputs, [(sorted(group),) for group in groups], (len(self),), IGNORE)
        shapes = (np.shape(part.get("input_ids", ())) for part in self.split(groups))
        fits = all(len(shape) == 2 and each.shape[:2] == shape for each, shape in zip(outputs, shapes, strict=True))
        return self._cutter.join(outputs, rows, per="token" if fits and follows_tokens else "row", fill=IGNORE)

    def name(self, example: int) -> str:
        """An example as the user can find it, such as `row 3`."""
        rows = self._indices([example])
        return "a row" if not rows else name_rows(rows) if self._has_rows else f"a sequence of {name_rows(rows)}"

    @cached_property
    def _cutter(self) -> BatchLayout:
        """The layout, with the padding that a row keeps in any part as real."""
        layout, policy = self.layout, self.splitting.policy
        if layout.is_flat:
            return layout
        is_real, width = layout.is_real, layout.is_real.shape[1]
        if self.splitting.keeps_width:
            return replace(layout, is_real=np.ones_like(is_real))
        widths = [padded_width(length, policy.padding, policy.max_length) for length in layout.lengths.tolist()]
        if layout.has_holes or (is_real[:, :1].all() and is_real[:, -1:].all()):
            return layout
        side = "right" if is_real[:, 0].all() else "left" if is_real[:, -1].all() else None
        kept = is_real | real_cells(np.minimum(widths, width), width, side) if side else is_real
        return replace(layout, is_real=kept)

    def _rows(self, groups: Groups) -> list[list[int]]:
        return [np.sort(self.members.take(np.asarray(group)).values).tolist() for group in groups]

    def _is_by_pair(self, value: Any) -> bool:
        return torch.is_tensor(value) and value.shape[:1] == (len(self),) != (len(self.members.values),)

    @property
    def _has_rows(self) -> bool:
        """Whether each example is known rows of the dataset. A pack's sequences are not."""
        return len(getattr(self.batch, "indices", None) or ()) in (len(self), len(self.members.values))

    def _indices(self, group: Sequence[int]) -> list[int] | None:
        rows = getattr(self.batch, "indices", None)
        if not rows or not self._has_rows:
            return rows
        return [rows[place] for place in (sorted(group) if len(rows) == len(self) else self._rows([group])[0])]
