"""A backbone's `forward` that spends nothing on padding."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from hfpad.arrays.convert import to_numpy
from hfpad.arrays.ragged import Array, Ragged
from hfpad.errors import HfpadError
from hfpad.modeling.compiling import pass_over_decorators, passed_over, uncompiled
from hfpad.modeling.facts.adapters import virtual_tokens
from hfpad.modeling.facts.model_facts import ModelFacts
from hfpad.modeling.facts.structure import forward_parameters, pools
from hfpad.modeling.padding_free.attention import BASES, PREFIX
from hfpad.modeling.padding_free.flat_ids import FlatIds
from hfpad.modeling.padding_free.mixers import BOUNDS, FlatMixer, marked_mask
from hfpad.modeling.padding_free.neftune import noise_by_sequence
from hfpad.modeling.padding_free.rotary import FlatRotary, find_rescaling_rotaries
from hfpad.modeling.padding_free.scatter import CACHES, NoCache, Scatter, pending, scatter_before_pooler
from hfpad.modeling.padding_free.segments import Segments, running
from hfpad.modeling.stand_in import StandIn
from hfpad.planning.prefix_trees import PrefixTree, plan_prefixes

_PER_TOKEN = ("input_ids", "inputs_embeds", "token_type_ids", "mm_token_type_ids", "position_ids")
_SWITCHES = ("use_cache", "return_dict", "output_attentions", "output_hidden_states", "output_router_logits")


@dataclass(frozen=True, eq=False)
class _FlatCall:
    inputs: dict[str, Any]
    segments: Segments
    scatter: Scatter


class FlatForward(StandIn):
    """Stands in for a backbone's `forward`.

    A flat batch, known by its `cu_seq_lens_q` or by position ids that restart, runs as it is. A padded batch is
    flattened, and its outputs are scattered back with zeros at the padding. With an input that is not understood here,
    such as an image, a flat batch is refused and a padded one goes through untouched.

    Attributes:
        attention: The model's own attention implementation.
        may_fuse: Whether torch's variable-length kernel may be used.
        keeps_padding: Whether padded batches go through untouched, as those of a model that may want its cache do.
        shares_prefixes: Whether tokens that rows begin with alike are run once.
        takes_token_types: Whether token types other than 0 work in a flat row.
    """

    def __init__(self, model: Any, backbone: Any, attention: str, mixers: Sequence[Any]) -> None:
        super().__init__(backbone)
        self.attention = attention
        self.mixers = [FlatMixer(mixer) for mixer in mixers]
        self.may_fuse = False
        self.keeps_padding = self._generates = model.can_generate()
        self.shares_prefixes = False
        self.takes_token_types = False
        self.pools = pools(model)
        layers = {type(module): module for module in backbone.modules()}.values()
        self._inner_inputs = {name for layer in layers for name in forward_parameters(layer)}
        self._rotaries = [FlatRotary(rotary) for rotary in find_rescaling_rotaries(backbone)]
        self._facts = ModelFacts.of(model)
        self._hooks: list[Any] = []

    def attach(self, wrapper: Any) -> None:
        """Install it, and all that it needs in the backbone and in the user's wrapper."""
        for stand_in in (self, *self.mixers, *self._rotaries):
            stand_in.install()
        pass_over_decorators(wrapper.modules())
        self._hooks += scatter_before_pooler(self.module)
        if virtual_tokens(wrapper):
            self.keeps_padding = False
            self._hooks.append(wrapper.register_forward_pre_hook(_refuse_flat_batches, with_kwargs=True))

    def renew(self) -> None:
        """Stand in again for the layers whose `forward` has been replaced."""
        self.mixers = [mixer.renewed() for mixer in self.mixers]
        self._rotaries = [rotary.renewed() for rotary in self._rotaries]

    def detach(self) -> None:
        for part in (self, *self.mixers, *self._rotaries, *self._hooks):
            part.remove()

    def count_borrowed(self, inputs: dict[str, Any]) -> int:
        """How many tokens a call with these inputs would take from other rows."""
        call = self._plan((), inputs)
        return int(call.segments.tree.shared.sum()) if isinstance(call, _FlatCall) else 0

    @passed_over
    def run(self, *args: Any, **kwargs: Any) -> Any:
        call = self._plan(args, kwargs)
        return self._run_flat(call) if isinstance(call, _FlatCall) else self.original(*args, **kwargs | call)

    @passed_over
    def _run_flat(self, call: _FlatCall) -> Any:
        marks = running.set(call.segments), pending.set(call.scatter)
        try:
            with noise_by_sequence(self.module.get_input_embeddings(), call.segments):
                return call.scatter(self.original(**call.inputs))
        finally:
            running.reset(marks[0])
            pending.reset(marks[1])

    @uncompiled
    def _plan(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _FlatCall | dict[str, Any]:
        """The flat call to make in place of this one; or else the arguments to add to this one, usually none."""
        given = {name: value for name, value in self.by_name(args, kwargs).items() if value is not None}
        if any(isinstance(given.get(name), NoCache) for name in CACHES):
            raise HfpadError("The call before this one ran without padding, and kept no cache. Give it use_cache=True.")
        is_declared = "cu_seq_lens_q" in given or isinstance(given.get("input_ids"), FlatIds)
        if (is_real := _real_cells(given)) is None:
            if is_declared:
                raise _refusal("in this shape, or with this attention mask")
            return {}
        positions = given.get("position_ids")
        if positions is not None and positions.shape[1:] == is_real.shape and (positions == positions[0]).all():
            given["position_ids"] = positions[0]  # For text, all axes of M-RoPE agree.

        lengths = (
            _declared_lengths(given, is_real) if "cu_seq_lens_q" in given else _lengths_by_position(given, is_real)
        )
        is_packed = len(lengths) > is_real.any(1).sum()
        is_flat, obstacle = is_declared or is_packed, self._obstacle(given)
        if is_flat and obstacle:
            raise _refusal(f"with {obstacle}")
        if is_packed and self.pools:
            raise HfpadError("This model's head gives one answer a row, so it cannot take several sequences in one.")
        if not is_flat and (obstacle or self.keeps_padding or given.get("use_cache") or not len(lengths)):
            return {}
        if not is_flat and _have_holes(is_real):
            return self._positions_past_padding(given, is_real)
        rescales = self._rescales(given, lengths)  # A prefix is then not the same in a long row and in a short one.
        tree = PrefixTree.unshared(lengths) if rescales else self._tree(given, is_real, lengths)
        if not is_flat and tree.own.sum() == is_real.size:
            return {}
        segments = Segments(tree, _tokens(given).device, self.may_fuse, rescales)
        return self._flatten(given, is_real, segments, owes_cache=not is_flat and self._would_cache(given))

    def _positions_past_padding(self, given: Mapping[str, Any], is_real: Array) -> dict[str, Any]:
        """Position ids that count from each row's first token, as they would if the batch were flattened."""
        if "position_ids" in given or self._facts.position_pad_id is not None or not is_real.argmax(1).any():
            return {}
        positions = np.maximum(np.arange(is_real.shape[1]) - is_real.argmax(1)[:, None], 0)
        return {"position_ids": torch.from_numpy(positions).to(_tokens(given).device)}

    def _would_cache(self, given: Mapping[str, Any]) -> bool:
        """Whether stock code returns a cache unasked. A loop that decodes by hand may count on that."""
        by_default = getattr(self.module.config.get_text_config(), "use_cache", False)
        return self._generates and not self.module.training and given.get("use_cache", by_default)

    def _rescales(self, given: Mapping[str, Any], lengths: Array) -> bool:
        """Whether a sequence is so long that the rotary embedding takes other frequencies for it."""
        if not self._rotaries or self._facts.threshold is None:
            return False
        longest = given["position_ids"].max() + 1 if "position_ids" in given else lengths.max()
        return bool(longest >= self._facts.threshold.tokens)

    def _tree(self, given: Mapping[str, Any], is_real: Array, lengths: Array) -> PrefixTree:
        """Equal embeddings may each want their own gradient, and token types may make a prefix bidirectional."""
        config = self.module.config.get_text_config()
        is_causal = given.get("is_causal", getattr(config, "is_causal", True))
        may_share = self.shares_prefixes and is_causal and "inputs_embeds" not in given
        if not may_share or ("token_type_ids" in given and given["token_type_ids"].any()):
            return PrefixTree.unshared(lengths)
        ids = to_numpy(given["input_ids"]).astype(np.int64)
        if "position_ids" in given:  # A token at another position is another token.
            ids = ids + (to_numpy(given["position_ids"]).astype(np.int64) << 32)
        return plan_prefixes(Ragged.from_lengths(ids[is_real], lengths), config.hidden_size)

    def _obstacle(self, given: Mapping[str, Any]) -> str | None:
        """The inputs that keep this call from being flattened, if any do."""
        found = []
        for name, value in given.items():
            if name == "position_ids":
                is_obstacle = value.ndim > 2
            elif name in ("token_type_ids", "mm_token_type_ids"):
                is_obstacle = not (name == "token_type_ids" and self.takes_token_types) and value.any()
            elif name in (*_PER_TOKEN, *BOUNDS, *_SWITCHES, "attention_mask"):
                is_obstacle = name == "output_attentions" and value
            elif name in self.defaults:
                is_obstacle = value is not self.defaults[name]
            else:  # `**kwargs` carry it to the layers. One that no layer takes, such as a loss's weights, is harmless.
                is_obstacle = name in CACHES or (name in self._inner_inputs and torch.is_tensor(value))
            if is_obstacle:
                found.append("position ids of several axes" if name == "position_ids" else name)
        return ", ".join(found) or None

    def _flatten(self, given: dict[str, Any], is_real: Array, segments: Segments, *, owes_cache: bool) -> _FlatCall:
        expected = PREFIX + self.attention if self.attention in BASES else self.attention
        if self.module.config._attn_implementation != expected:
            raise HfpadError("The model's attention was changed after padding_free checked it. Call that again.")
        self.renew()
        tree, device = segments.tree, segments.device
        cells = torch.from_numpy(np.flatnonzero(is_real)[tree.computed]).to(device)

        inputs = {name: value for name, value in given.items() if name not in (*BOUNDS, "attention_mask")}
        for name in given.keys() & _PER_TOKEN:
            values = given[name].expand(*is_real.shape, *given[name].shape[2:])
            inputs[name] = values.flatten(0, 1).index_select(0, cells)[None]  # which is no `FlatIds`
        inputs["position_ids"] = self._positions(inputs, tree)
        if "use_cache" in self.defaults:
            inputs["use_cache"] = False
        if self.mixers:
            inputs["attention_mask"] = marked_mask(segments)
        elif self.attention in BASES:  # With no mask, transformers would look for the boundaries itself.
            inputs["attention_mask"] = torch.ones_like(inputs["position_ids"])
        if self.attention not in BASES:
            for side in "qk":
                inputs |= {f"cu_seq_lens_{side}": segments.bounds, f"max_length_{side}": int(tree.lengths.max())}

        tokens = np.full(is_real.shape, len(cells))
        tokens[is_real] = tree.sources.values
        cell_tokens = None if is_real.shape == (1, len(cells)) else torch.from_numpy(tokens).to(device)
        return _FlatCall(inputs, segments, Scatter(len(cells), cell_tokens, owes_cache))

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


def _refusal(how: str) -> HfpadError:
    return HfpadError(
        f"A flat batch cannot be run {how}. Use a padded batch with one example a row, such as tok(texts)."
    )


def _real_cells(given: Mapping[str, Any]) -> Array | None:
    """Where the tokens are. None if the call is no plain batch, as with a mask over a cache or one of the caller's."""
    tokens = _tokens(given)
    if tokens is None or tokens.ndim != (2 if "input_ids" in given else 3):
        return None
    if "attention_mask" not in given:
        return np.ones(tokens.shape[:2], bool)
    mask = given["attention_mask"]
    return to_numpy(mask) != 0 if getattr(mask, "shape", None) == tokens.shape[:2] else None


def _have_holes(is_real: Array) -> bool:
    """Whether a row has more than one run of tokens."""
    return bool((np.diff(is_real, axis=1, prepend=False, append=False).sum(1) > 2).any())


def _declared_lengths(given: Mapping[str, Any], is_real: Array) -> Array:
    bounds = to_numpy(given["cu_seq_lens_q"]).astype(np.int64).ravel()
    lengths = np.diff(bounds)
    if not len(lengths) or bounds[0] or bounds[-1] != is_real.sum() or lengths.min() < 0:
        raise HfpadError(
            f"cu_seq_lens_q does not describe this batch of {is_real.sum():,} tokens. "
            "Nothing may add tokens to a flat batch or split it, as prompt tuning and DataParallel do."
        )
    return lengths[lengths > 0]


def _lengths_by_position(given: Mapping[str, Any], is_real: Array) -> Array:
    """A sequence begins with its row, and wherever the row's first position comes again, on every axis it has."""
    lengths, positions = is_real.sum(1), given.get("position_ids")
    lengths = lengths[lengths > 0]
    if positions is None or positions.shape[-2:] not in (is_real.shape, (1, is_real.shape[1])) or not len(lengths):
        return lengths
    axes = np.broadcast_to(to_numpy(positions), (*positions.shape[:-2], *is_real.shape))[..., is_real]
    begins = np.atleast_2d(axes == np.repeat(axes[..., lengths.cumsum() - lengths], lengths, -1)).all(0)
    return np.diff(np.flatnonzero(begins), append=lengths.sum())


@uncompiled
def _refuse_flat_batches(wrapper: torch.nn.Module, args: Any, given: Mapping[str, Any]) -> None:
    """PEFT would put one prompt before the whole row, and drop the position ids that keep its sequences apart."""
    positions = given.get("position_ids")
    restarts = positions is not None and given.get("attention_mask") is None and (positions.diff() < 1).any()
    if restarts or "cu_seq_lens_q" in given:
        raise HfpadError(
            "A model with a learned prompt cannot take a flat batch, since each sequence needs the prompt. Give it "
            "padded batches, whose padding it skips. hfpad's collator makes those after tok.configure(model)."
        )
