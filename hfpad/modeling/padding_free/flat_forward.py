"""A backbone's `forward` that spends nothing on padding."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import transformers

from hfpad import _compat
from hfpad.arrays.convert import to_numpy
from hfpad.batches.layout import BOUNDARY_KEYS, BatchLayout, layout_of
from hfpad.errors import HfpadError
from hfpad.modeling.compiling import pass_over_decorators, passed_over, uncompiled
from hfpad.modeling.facts.backbone import inner_decoder
from hfpad.modeling.facts.model_facts import ModelFacts
from hfpad.modeling.facts.structure import forward_parameters, pools, virtual_tokens
from hfpad.modeling.model_state import ATTENTION_PREFIX, rescales
from hfpad.modeling.padding_free.attention import BASES
from hfpad.modeling.padding_free.embeddings import FlatRotary, noise_by_sequence
from hfpad.modeling.padding_free.flash import flash_inputs
from hfpad.modeling.padding_free.flat_ids import FlatIds
from hfpad.modeling.padding_free.inner_forward import InnerForward, NestedCall, as_padded, nested
from hfpad.modeling.padding_free.mixers import FlatMixer
from hfpad.modeling.padding_free.scatter import CACHES, NoCache, Scatter
from hfpad.modeling.padding_free.segments import Segments, running
from hfpad.modeling.padding_free.towers import OnceTower, TowerLog, tower_log
from hfpad.modeling.stand_in import StandIn
from hfpad.planning.prefix_trees import PrefixTree

_PER_TOKEN = ("input_ids", "inputs_embeds", "token_type_ids", "mm_token_type_ids", "position_ids")
_SWITCHES = ("use_cache", "return_dict", "output_attentions", "output_hidden_states", "output_router_logits")

_pending: ContextVar[Scatter | None] = ContextVar("hfpad_scatter", default=None)
"""The Scatter of the forward pass in progress."""

asked_to_share: ContextVar[torch.nn.Module | None] = ContextVar("hfpad_asked_to_share", default=None)
"""The backbone that is to share prefixes in this thread's calls only."""


@dataclass(frozen=True, eq=False)
class _FlatCall:
    inputs: dict[str, Any]
    segments: Segments
    scatter: Scatter


class FlatForward(StandIn):
    """Stands in for a backbone's `forward`.

    A flat batch runs as it is. A padded batch is flattened, and its outputs are scattered back with zeros at the
    padding. With an input that is not understood here, a flat batch is refused and a padded one goes through
    untouched; unless the backbone has a decoder inside it, as for images, which is then what runs flat.

    Attributes:
        attention: The model's own attention implementation.
        may_fuse: Whether torch's variable-length kernel may be used.
        keeps_padding: Whether padded batches go through untouched, as those of a model that may want its cache do.
        shares_prefixes: Whether tokens that rows begin with alike are run once.
        takes_token_types: Whether token types other than 0 work in a flat row.
        inner: The stand-in on a decoder inside the backbone.
        shares_items: Whether equal images and clips of a batch go through their tower once.
        always_nests: Whether even text alone takes the way of images, as it does in the probe.
    """

    inner: InnerForward | None = None
    shares_items = always_nests = False
    _towers: Sequence[OnceTower] = ()

    def __init__(
        self,
        model: transformers.PreTrainedModel,
        backbone: torch.nn.Module,
        attention: str,
        mixers: Sequence[torch.nn.Module],
    ) -> None:
        super().__init__(backbone)
        self.is_lent = asked_to_share.get() is backbone
        self.attention = attention
        self.mixers = [FlatMixer(mixer) for mixer in mixers]
        self.may_fuse = False
        self.keeps_padding = self._generates = model.can_generate()
        self.shares_prefixes = False
        self.takes_token_types = False
        self.pools = pools(model)
        if decoder := inner_decoder(backbone):
            self.inner, self._towers = InnerForward(decoder), OnceTower.of(backbone)
        layers = {type(module): module for module in backbone.modules()}.values()
        self._inner_inputs = {name for layer in layers for name in forward_parameters(layer)}
        self._facts = ModelFacts.of(model)
        self._rotaries = [FlatRotary(each, self._facts.threshold) for each in backbone.modules() if rescales(each)]
        self._hooks: list[Any] = []

    def attach(self, wrapper: torch.nn.Module) -> None:
        """Install this stand-in, those of the backbone's layers, and the hooks that they need."""
        for stand_in in self._stand_ins:
            stand_in.is_lent = self.is_lent
            stand_in.install()
        for tower in self._towers:
            tower.install()
        pass_over_decorators(wrapper.modules())
        self._hooks += _scatter_before_pooler(self.module)
        if virtual_tokens(wrapper):
            self.keeps_padding = False
            self._hooks.append(wrapper.register_forward_pre_hook(_refuse_flat_batches, with_kwargs=True))

    def renew(self) -> None:
        """Stand in again for the layers whose `forward` has been replaced."""
        self.mixers = [mixer.renewed() for mixer in self.mixers]
        self._rotaries = [rotary.renewed() for rotary in self._rotaries]

    def detach(self) -> None:
        parts: list[Any] = [*self._stand_ins, *self._towers, *self._hooks]
        for part in parts:
            part.remove()

    @property
    def _stand_ins(self) -> list[StandIn]:
        return [self, *self.mixers, *self._rotaries, *filter(None, [self.inner])]

    @property
    def takes_given_masks(self) -> bool:
        return self.attention in BASES and not self.mixers

    def count_borrowed(self, inputs: dict[str, Any]) -> int:
        """How many tokens a call with these inputs would take from other rows."""
        call = self._plan((), inputs)
        return int(call.segments.tree.shared.sum()) if isinstance(call, _FlatCall) else 0

    @passed_over
    def run(self, *args: Any, **kwargs: Any) -> Any:
        call = self._plan(args, kwargs)
        if isinstance(call, NestedCall):
            return self._run_nested(call)
        if not isinstance(call, _FlatCall):
            return self.original(*args, **kwargs | call)
        marks = running.set(call.segments), _pending.set(call.scatter)
        try:
            with noise_by_sequence(self.module.get_input_embeddings(), call.segments):
                return call.scatter(self.original(**call.inputs))
        finally:
            running.reset(marks[0])
            _pending.reset(marks[1])

    @passed_over
    def _run_nested(self, call: NestedCall) -> Any:
        marks = nested.set(call), tower_log.set(call.log if self.shares_items else None)
        try:
            return call.scatter(self.original(**call.inputs))
        finally:
            nested.reset(marks[0])
            tower_log.reset(marks[1])

    @uncompiled
    def _plan(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _FlatCall | NestedCall | dict[str, Any]:
        """The call to make in place of this one; or else the arguments to add to this one, usually none."""
        if self.is_lent and asked_to_share.get() is not self.module:
            return {}
        given = {name: value for name, value in self.by_name(args, kwargs).items() if value is not None}
        if any(isinstance(given.get(name), NoCache) for name in CACHES):
            raise HfpadError("The call before this one ran without padding, and kept no cache. Give it use_cache=True.")
        given.pop("logits_to_keep", None)  # A backbone may drop the other columns early. The head drops them anyway.
        is_declared = "cu_seq_lens_q" in given or isinstance(given.get("input_ids"), FlatIds)
        if not _is_plain_batch(given):
            if is_declared:
                raise _refusal("in this shape, or with this attention mask")
            return {}
        layout, positions = layout_of(given), given.get("position_ids")
        if positions is not None and positions.shape[1:] == layout.is_real.shape and (positions == positions[0]).all():
            given["position_ids"] = positions[0]  # For text, all axes of M-RoPE agree.

        is_flat, obstacle = is_declared or layout.is_flat, self._obstacle(given)
        has_state = given.get("output_attentions") or not given.keys().isdisjoint(CACHES)
        nests = self.inner and (obstacle or self.always_nests) and "input_ids" in given and not has_state
        obstacle = None if nests else obstacle
        if is_flat and obstacle:
            raise _refusal(f"with {obstacle}")
        if layout.is_packed and self.pools:
            raise HfpadError("This model's head gives one answer a row, so it cannot take several sequences in one.")
        if not is_flat and (obstacle or self.keeps_padding or given.get("use_cache") or not layout.lengths.any()):
            return {}
        if nests:
            return self._nest(given, layout, is_flat=is_flat)
        if not is_flat and layout.has_holes:
            return self._positions_past_padding(given, layout)
        layout = replace(layout, lengths=layout.lengths[layout.lengths > 0])  # An empty row has no place in a flat one.
        is_rescaled = self.rescales(given, layout)  # A prefix is then not the same in a long row and in a short one.
        tree = layout.tree if is_rescaled else self._tree(given, layout)
        if not is_flat and tree.own.sum() == layout.is_real.size:
            return {}
        segments = Segments(tree, _tokens(given).device, self.may_fuse, is_rescaled)
        return self._flatten(given, layout, segments, owes_cache=not is_flat and self._would_cache(given))

    def _nest(self, given: dict[str, Any], layout: BatchLayout, *, is_flat: bool) -> NestedCall | dict[str, Any]:
        scatter = Scatter(layout.is_real.shape, None, self._would_cache(given))
        if is_flat:
            pad_id = getattr(self.module.config.get_text_config(), "pad_token_id", None)
            given, layout, scatter = as_padded(given, layout, pad_id or 0)
        elif layout.has_holes or not layout.lengths.all():
            return {}
        inputs = given | ({"use_cache": False} if "use_cache" in self.defaults else {})
        return NestedCall(self, inputs, layout, TowerLog(self.module), self._may_share(given), scatter)

    def _positions_past_padding(self, given: Mapping[str, Any], layout: BatchLayout) -> dict[str, Any]:
        """Position ids that count from each row's first token, as they would if the batch were flattened."""
        firsts = layout.is_real.argmax(1)
        if "position_ids" in given or self._facts.position_pad_id is not None or not firsts.any():
            return {}
        positions = np.maximum(np.arange(layout.is_real.shape[1]) - firsts[:, None], 0)
        return {"position_ids": torch.from_numpy(positions).to(_tokens(given).device)}

    def _would_cache(self, given: Mapping[str, Any]) -> bool:
        """Whether stock code returns a cache unasked. A loop that decodes by hand may count on that."""
        by_default = getattr(self.module.config.get_text_config(), "use_cache", False)
        return self._generates and not self.module.training and given.get("use_cache", by_default)

    def rescales(self, given: Mapping[str, Any], layout: BatchLayout) -> bool:
        """Whether a sequence is so long that the rotary embedding takes other frequencies for it."""
        if not self._rotaries or self._facts.threshold is None:
            return False
        longest = given["position_ids"].max() + 1 if "position_ids" in given else layout.lengths.max()
        return bool(longest >= self._facts.threshold.tokens)

    def _tree(self, given: Mapping[str, Any], layout: BatchLayout) -> PrefixTree:
        """Plan the shared prefixes. There are none with embeddings, which each need a gradient, or with token types."""
        if not self._may_share(given) or ("token_type_ids" in given and given["token_type_ids"].any()):
            return layout.tree
        ids = to_numpy(given["input_ids"]).astype(np.int64)
        if "position_ids" in given:  # A token at another position is another token.
            ids = ids + (to_numpy(given["position_ids"]).astype(np.int64) << 32)
        return layout.sharing_prefixes(ids, hidden_size=self.module.config.get_text_config().hidden_size).tree

    def _may_share(self, given: Mapping[str, Any]) -> bool:
        is_causal = given.get("is_causal", getattr(self.module.config.get_text_config(), "is_causal", True))
        is_asked = self.shares_prefixes or (asked_to_share.get() is self.module and not self.is_lent)
        return is_asked and is_causal and "inputs_embeds" not in given

    def _obstacle(self, given: Mapping[str, Any]) -> str | None:
        """The inputs that keep this call from being flattened, if any do."""
        found = []
        for name, value in given.items():
            if name == "position_ids":
                is_obstacle = value.ndim > 2
            elif name in ("token_type_ids", "mm_token_type_ids"):
                is_obstacle = not (name == "token_type_ids" and self.takes_token_types) and value.any()
            elif name in (*_PER_TOKEN, *BOUNDARY_KEYS, *_SWITCHES, "attention_mask"):
                is_obstacle = name == "output_attentions" and value
            elif name in self.defaults:  # A head may pass on its config's settings for a tower.
                is_obstacle = value is not self.defaults[name] and not _is_tower_setting(name, value)
            else:  # `**kwargs` carry it to the layers. One that no layer takes, such as a loss's weights, is harmless.
                is_obstacle = name in CACHES or (name in self._inner_inputs and torch.is_tensor(value))
            if is_obstacle:
                found.append("position ids of several axes" if name == "position_ids" else name)
        return ", ".join(found) or None

    def _flatten(
        self, given: dict[str, Any], layout: BatchLayout, segments: Segments, *, owes_cache: bool
    ) -> _FlatCall:
        tree, device, is_real = segments.tree, segments.device, layout.is_real
        cells = torch.from_numpy(np.flatnonzero(is_real)[tree.computed]).to(device)

        inputs = {name: value for name, value in given.items() if name not in (*BOUNDARY_KEYS, "attention_mask")}
        for name in given.keys() & _PER_TOKEN:
            values = given[name].expand(*is_real.shape, *given[name].shape[2:])
            inputs[name] = values.flatten(0, 1).index_select(0, cells)[None]  # `index_select` strips the guard.
        inputs["position_ids"] = self._positions(inputs, tree)
        if "use_cache" in self.defaults:
            inputs["use_cache"] = False
        inputs |= self.boundary_inputs(segments)
        return _FlatCall(inputs, segments, Scatter.of(is_real, tree, device, owes_cache=owes_cache))

    def boundary_inputs(self, segments: Segments) -> dict[str, Any]:
        """Ready the layers for a flat row, and return the inputs that tell them where its sequences begin."""
        expected = ATTENTION_PREFIX + self.attention if self.attention in BASES else self.attention
        if _compat.attention_of((self.inner or self).module.config) != expected:
            raise HfpadError("The model's attention was changed after padding_free checked it. Call that again.")
        self.renew()
        inputs: dict[str, Any] = {}
        if self.mixers:
            inputs["attention_mask"] = _compat.marked_mask(segments.numbers)
        elif self.attention in BASES:  # With no mask, transformers would look for the boundaries itself.
            inputs["attention_mask"] = torch.ones(
                1, len(segments.tree.computed), dtype=torch.long, device=segments.device
            )
        if self.attention not in BASES:  # FlashAttention's calls are the model's own, and take the stock keys.
            inputs |= flash_inputs(self.attention, segments)
        return inputs

    def _positions(self, inputs: Mapping[str, torch.Tensor], tree: PrefixTree) -> torch.Tensor:
        """The positions that each sequence would have alone, unless the caller gave others than 0, 1, 2."""
        rows = tree.sources
        positions = rows.positions()
        given = inputs.get("position_ids")
        if given is not None and not np.array_equal(to_numpy(given[0]), positions[tree.computed]):
            return given
        pad_id = self._facts.position_pad_id
        if pad_id is not None:  # RoBERTa counts from just above its pad id, and skips that token.
            ids = inputs.get("input_ids")
            counts = np.ones(len(positions), bool) if ids is None else to_numpy(ids[0])[rows.values] != pad_id
            totals = counts.cumsum()
            positions = (totals - np.repeat((totals - counts)[rows.starts], rows.lengths)) * counts + pad_id
        return torch.from_numpy(positions[tree.computed]).to(_tokens(inputs).device)[None]


def _tokens(given: Mapping[str, Any]) -> Any:
    return given.get("input_ids", given.get("inputs_embeds"))


def _is_tower_setting(name: str, value: Any) -> bool:
    return name.startswith("vision_") and isinstance(value, str | int | list | tuple)


def _refusal(how: str) -> HfpadError:
    return HfpadError(
        f"A flat batch cannot be run {how}. Use a padded batch with one example a row, such as tok(texts)."
    )


def _is_plain_batch(given: Mapping[str, Any]) -> bool:
    """Whether it has rows of tokens, and no mask over a cache or of the caller's own. No value is read."""
    tokens = _tokens(given)
    if tokens is None or tokens.ndim != (2 if "input_ids" in given else 3):
        return False
    return "attention_mask" not in given or getattr(given["attention_mask"], "shape", None) == tokens.shape[:2]


def _scatter_before_pooler(backbone: transformers.PreTrainedModel) -> list[Any]:
    """Hook the backbone so that its pooler, which reads column 0 of each row, gets the padded shape."""
    if not isinstance(pooler := getattr(backbone, "pooler", None), torch.nn.Module):
        return []
    if hasattr(backbone, "encoder"):  # ALBERT's pooler is given only that column.
        return [backbone.encoder.register_forward_hook(_scatter_pending)]
    return [pooler.register_forward_pre_hook(_scatter_pending)]


@uncompiled
def _scatter_pending(module: torch.nn.Module, *inputs_and_output: Any) -> Any:
    scatter = _pending.get()
    return None if scatter is None else scatter(inputs_and_output[-1])


@uncompiled
def _refuse_flat_batches(wrapper: torch.nn.Module, args: Any, given: Mapping[str, Any]) -> None:
    """A hook for PEFT's wrapper, which would put one prompt before the whole row, and drop its position ids."""
    if layout_of({"input_ids": args[0], **given} if args else given).is_flat:
        raise HfpadError(
            "A model with a learned prompt cannot take a flat batch, since each sequence needs the prompt. Give it "
            "padded batches, whose padding it skips. hfpad's collator makes those after tok.configure(model)."
        )
