"""Flat rows for a model that merges images or audio into its text before its decoder.

Such a backbone reads a batch by rows: for its positions (M-RoPE), its masks and its items. So it gets a padded batch,
which costs it only a look-up of embeddings, and all that it works out is its own. Its decoder, where the work is, is
what runs flat.

    flat batch -> padded -> towers, merging, positions, masks -> flat -> decoder -> padded -> flat

A decoder call that is not understood runs padded, which is slower and no less right.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch

from hfpad.arrays.convert import to_numpy
from hfpad.arrays.ragged import Array, Ragged
from hfpad.batches.layout import BOUNDARY_KEYS, BatchLayout
from hfpad.modeling.compiling import passed_over, uncompiled
from hfpad.modeling.padding_free.given_masks import GivenMasks, tokens_ahead, without_torn_blocks
from hfpad.modeling.padding_free.scatter import Scatter
from hfpad.modeling.padding_free.segments import Segments, running
from hfpad.modeling.padding_free.towers import KINDS, TowerLog
from hfpad.modeling.stand_in import StandIn
from hfpad.planning.prefix_trees import PrefixTree, plan_prefixes
from hfpad.schema import IGNORE, WEIGHT_COLUMNS

_OF_ITEMS = re.compile("pixel|image|video|audio|feature|patch|aspect")  # Such a key may have the ids' shape by chance.
_PER_TOKEN = ("input_ids", "inputs_embeds", "per_layer_inputs", "visual_pos_masks")
_AT_VISUAL_TOKENS = "deepstack_visual_embeds"  # For some layers, a vector for each token of `visual_pos_masks`.


class Outer(Protocol):
    """What is needed of the `FlatForward` on the backbone."""

    may_fuse: bool

    @property
    def takes_given_masks(self) -> bool: ...

    def boundary_inputs(self, segments: Segments) -> dict[str, Any]: ...

    def rescales(self, given: Mapping[str, Any], layout: BatchLayout) -> bool: ...


@dataclass(frozen=True, eq=False)
class NestedCall:
    """A backbone's call with a padded batch, whose decoder is to run flat.

    Attributes:
        layout: Of that batch, with one sequence a row.
        shares: Whether the decoder is to share prefixes.
        scatter: From the backbone's outputs to the caller's.
    """

    outer: Outer
    inputs: dict[str, Any]
    layout: BatchLayout
    log: TowerLog
    shares: bool
    scatter: Scatter


nested: ContextVar[NestedCall | None] = ContextVar("hfpad_nested_call", default=None)
"""The NestedCall of the forward pass in progress."""


def as_padded(given: Mapping[str, Any], flat: BatchLayout, pad_id: int) -> tuple[dict[str, Any], BatchLayout, Scatter]:
    """A flat batch with each sequence in a row of its own; its layout; and the way back for the outputs."""
    padded = BatchLayout.padded(flat.lengths[flat.lengths > 0])
    device, shape = given["input_ids"].device, flat.is_real.shape
    sources, places = (torch.from_numpy(np.flatnonzero(each.is_real)).to(device) for each in (flat, padded))

    def in_rows(values: torch.Tensor, fill: int = 0) -> torch.Tensor:
        tokens = values.expand(*shape, *values.shape[2:]).flatten(0, 1).index_select(0, sources)  # with no guard
        cells = tokens.new_full((padded.is_real.size, *tokens.shape[1:]), fill)
        return cells.index_copy(0, places, tokens).unflatten(0, padded.is_real.shape)

    inputs = {name: value for name, value in given.items() if name not in (*BOUNDARY_KEYS, "position_ids")}
    for name, value in inputs.items():
        if torch.is_tensor(value) and value.shape[:2] == shape and not _OF_ITEMS.search(name):
            inputs[name] = in_rows(value, pad_id if name == "input_ids" else IGNORE if name.endswith("labels") else 0)
    inputs["attention_mask"] = torch.from_numpy(padded.is_real).long().to(device)
    if (positions := given.get("position_ids")) is not None:
        positions = in_rows(positions) if positions.ndim == 2 else torch.stack([*map(in_rows, positions)])
        if not _only_count(positions, padded):
            inputs["position_ids"] = positions

    tokens = np.full(shape, padded.is_real.size)
    tokens[flat.is_real] = np.flatnonzero(padded.is_real)
    return inputs, padded, Scatter(padded.is_real.shape, torch.from_numpy(tokens).to(device))


def _only_count(positions: torch.Tensor, layout: BatchLayout) -> bool:
    """Whether position ids only count each sequence's tokens, and so would keep the model from making its own."""
    cells = np.broadcast_to(to_numpy(positions), (*positions.shape[:-2], *layout.is_real.shape))
    return positions.ndim == 2 and np.array_equal(cells[layout.is_real], layout.columns.positions())


class InnerForward(StandIn):
    """Stands in for the `forward` of a backbone's decoder. It acts only in a `NestedCall`.

    Attributes:
        is_trusted: Whether the probe found it right. Otherwise every call runs padded.
        takes_axes: The same, for position ids of several axes.
    """

    is_trusted = takes_axes = False

    @passed_over
    def run(self, *args: Any, **kwargs: Any) -> Any:
        plan = self._plan(args, kwargs)
        if plan is None:
            return self.original(*args, **kwargs)
        inputs, segments, scatter = plan
        mark = running.set(segments)
        try:
            return scatter(self.original(**inputs))
        finally:
            running.reset(mark)

    @uncompiled
    def _plan(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[dict[str, Any], Segments, Scatter] | None:
        call = nested.get()
        given = {name: value for name, value in self.by_name(args, kwargs).items() if value is not None}
        if call is None or not self.is_trusted or not self._understands(given, call):
            return None
        layout, device, masks = call.layout, given["inputs_embeds"].device, _given_masks(given)
        is_rescaled = call.outer.rescales(given, layout)
        tree = self._tree(given, call, masks) if call.shares and not is_rescaled else layout.tree
        if tree.own.sum() == layout.is_real.size:
            return None
        segments = Segments(tree, device, call.outer.may_fuse, is_rescaled)
        cells = torch.from_numpy(np.flatnonzero(layout.is_real)[tree.computed]).to(device)

        def computed(values: torch.Tensor) -> torch.Tensor:
            return values.expand(*layout.is_real.shape, *values.shape[2:]).flatten(0, 1).index_select(0, cells)[None]

        inputs = {name: computed(value) if name in _PER_TOKEN else value for name, value in given.items()}
        inputs.pop("attention_mask", None)
        positions = given.get("position_ids", torch.from_numpy(layout.is_real.cumsum(1) - 1).to(device))
        inputs["position_ids"] = (
            computed(positions) if positions.ndim == 2 else torch.stack([*map(computed, positions)])
        )
        if _AT_VISUAL_TOKENS in given:
            places = (given["visual_pos_masks"].flatten().cumsum(0) - 1)[cells][inputs["visual_pos_masks"][0]]
            inputs[_AT_VISUAL_TOKENS] = [each[places.to(each.device)] for each in given[_AT_VISUAL_TOKENS]]
        inputs |= call.outer.boundary_inputs(segments) | {"use_cache": False}
        if masks:
            inputs["attention_mask"] = {name: GivenMasks(segments, mask, layout) for name, mask in masks.items()}
        return inputs, segments, Scatter.of(layout.is_real, tree, device)

    def _understands(self, given: Mapping[str, Any], call: NestedCall) -> bool:
        shape = call.layout.is_real.shape

        def understands(name: str, value: Any) -> bool:
            if name in _PER_TOKEN:
                return value.shape[:2] == shape
            if name == "position_ids":
                return value.shape[-1] == shape[1] and (value.ndim == 2 or (value.ndim == 3 and self.takes_axes))
            if name == "attention_mask" and isinstance(value, Mapping):
                shapes = {tuple(mask.shape[1:]) for mask in value.values() if mask is not None}
                return call.outer.takes_given_masks and shapes <= {(1, shape[1], shape[1])}
            if name == "attention_mask":
                return value.shape == shape
            if name == _AT_VISUAL_TOKENS:
                return "visual_pos_masks" in given and all(map(torch.is_tensor, value))
            if name.endswith("labels") or name in WEIGHT_COLUMNS:  # Some heads hand the loss's inputs down, unread.
                return name not in self.defaults
            return isinstance(value, bool | int | float | str) or getattr(value, "ndim", None) == 0

        return "inputs_embeds" in given and all(understands(*item) for item in given.items())

    def _tree(self, given: Mapping[str, Any], call: NestedCall, masks: Mapping[str, torch.Tensor]) -> PrefixTree:
        """Plan the shared prefixes. Tokens are the same if their ids, items, positions and masks are."""
        layout, ids = call.layout, to_numpy(call.inputs["input_ids"])[call.layout.is_real]
        features = [ids, _item_numbers(ids, call.log)]
        if "position_ids" in given:
            positions = to_numpy(given["position_ids"])
            axes = positions.reshape(-1, *positions.shape[-2:])
            features += [np.broadcast_to(axis, layout.is_real.shape)[layout.is_real] for axis in axes]
        ahead = np.max([np.zeros_like(ids), *(tokens_ahead(mask, layout) for mask in masks.values())], 0)
        numbers = np.unique(np.stack([*features, ahead], 1), axis=0, return_inverse=True)[1].ravel()
        tree = plan_prefixes(Ragged.from_lengths(numbers, layout.lengths), self.module.config.hidden_size)
        if ahead.any():
            tree = replace(tree, shared=without_torn_blocks(tree.shared, Ragged.from_lengths(ahead, layout.lengths)))

        # Whatever else went into the embeddings, such as noise or media that no known token stands for, shows there.
        embeddings, cells = given["inputs_embeds"].detach().flatten(0, 1), np.flatnonzero(layout.is_real)
        sources = cells[tree.computed][tree.sources.values]
        borrowed, lent = (torch.from_numpy(each[sources != cells]).to(embeddings.device) for each in (cells, sources))
        return tree if torch.equal(embeddings[borrowed], embeddings[lent]) else layout.tree


def _given_masks(given: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """The masks that the backbone made for each kind of layer, if it did. It leaves out one that is only causal."""
    masks, embeddings = given.get("attention_mask"), given["inputs_embeds"]
    if not isinstance(masks, Mapping):
        return {}
    width = embeddings.shape[1]
    return {
        name: embeddings.new_ones((1, 1, width, width), dtype=torch.bool).tril() if mask is None else mask
        for name, mask in masks.items()
    }


def _item_numbers(ids: Array, log: TowerLog) -> Array:
    """For each token, 0 for text, and otherwise a number that only the tokens of equal pixels or samples have.

    Equal features would not do: a projector that starts at zero makes them of any two images, whose gradients differ.
    """
    numbers = np.zeros_like(ids)
    for kind in KINDS:
        places = np.flatnonzero(ids == getattr(log.backbone.config, f"{kind}_token_id", None))
        sources = log.sources.get(kind, places[:0])
        numbers[places] = 1 + sources if len(sources) == len(places) else -1 - places
    return numbers
