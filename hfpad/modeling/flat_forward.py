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
from hfpad.modeling.adapters import virtual_tokens
from hfpad.modeling.attention import BASES, PREFIX
from hfpad.modeling.compiling import pass_over_decorators, passed_over, uncompiled
from hfpad.modeling.facts import ModelFacts
from hfpad.modeling.flat_ids import FlatIds
from hfpad.modeling.mixers import BOUNDS, FlatMixer, marked_mask
from hfpad.modeling.neftune import noise_by_sequence
from hfpad.modeling.rotary import FlatRotary, find_rescaling_rotaries
from hfpad.modeling.scatter import CACHES, NoCache, Scatter, pending, scatter_before_pooler
from hfpad.modeling.segments import Segments, running
from hfpad.modeling.stand_in import StandIn
from hfpad.modeling.structure import pools
from hfpad.planning.prefix_trees import PrefixTree, plan_prefixes

_PER_TOKEN = ("input_ids", "inputs_embeds", "token_type_ids", "position_ids")
_SWITCHES = ("use_cache", "return_dict", "output_attentions", "output_hidden_states", "output_router_logits")


@dataclass(frozen=True, eq=False)
class _FlatCall:
    inputs: dict[str, Any]
    segments: Segments
    scatter: Scatter


class FlatForward(StandIn):
    """Stands in for a backbone's `forward`.

    A flat batch, known by its `cu_seq_lens_q` or by position ids that restart, runs as it is. A padded batch is
    flattened, and its outputs are scattered back with zeros at the padding. Any other call goes through untouched.

    Attributes:
        attention: The model's own attention implementation.
        may_fuse: Whether torch's variable-length kernel may be used.
        keeps_padding: Whether padded batches go through untouched, as those of a model that may want its cache do.
        shares_prefixes: Whether tokens that rows begin with alike are run once.
    """

    def __init__(self, model: Any, backbone: Any, attention: str, mixers: Sequence[Any]) -> None:
        super().__init__(backbone)
        self.attention = attention
        self.mixers = [FlatMixer(mixer) for mixer in mixers]
        self.may_fuse = False
        self.keeps_padding = self._generates = model.can_generate()
        self.shares_prefixes = False
        self.pools = pools(model)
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

    def detach(self) -> None:
        for part in (self, *self.mixers, *self._rotaries, *self._hooks):
            part.remove()

    def count_borrowed(self, inputs: dict[str, Any]) -> int:
        """How many tokens a call with these inputs would take from other rows."""
        call = self._plan((), inputs)
        return 0 if call is None else int(call.segments.tree.shared.sum())

    @passed_over
    def run(self, *args: Any, **kwargs: Any) -> Any:
        call = self._plan(args, kwargs)
        return self.original(*args, **kwargs) if call is None else self._run_flat(call)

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
    def _plan(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _FlatCall | None:
        """The flat call to make in place of this one, if any."""
        given = {name: value for name, value in self.by_name(args, kwargs).items() if value is not None}
        if any(isinstance(given.get(name), NoCache) for name in CACHES):
            raise HfpadError("The call before this one ran without padding, and kept no cache. Give it use_cache=True.")
        obstacle = self._obstacle(given)
        is_declared = "cu_seq_lens_q" in given or isinstance(given.get("input_ids"), FlatIds)
        if obstacle and is_declared:
            raise HfpadError(f"A flat batch cannot be run {obstacle}. Use a padded batch, such as tok(texts).")
        if obstacle:
            return None

        shape = _tokens(given).shape[:2]
        is_real = to_numpy(given["attention_mask"]) != 0 if "attention_mask" in given else np.ones(shape, bool)
        lengths = (
            _declared_lengths(given, is_real) if "cu_seq_lens_q" in given else _lengths_by_position(given, is_real)
        )
        if len(lengths) > len(is_real) and self.pools:
            raise HfpadError("This model's head gives one answer a row, so it cannot take several sequences in one.")
        is_flat = is_declared or len(lengths) > len(is_real)
        if not is_flat and (self.keeps_padding or given.get("use_cache") or not _are_unbroken(is_real)):
            return None
        rescales = self._rescales(given, lengths)  # A prefix is then not the same in a long row and in a short one.
        tree = PrefixTree.unshared(lengths) if rescales else self._tree(given, is_real, lengths)
        if not is_flat and tree.own.sum() == is_real.size:
            return None
        segments = Segments(tree, _tokens(given).device, self.may_fuse, rescales)
        return self._flatten(given, is_real, segments, owes_cache=not is_flat and self._would_cache(given))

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
        """Why this call cannot be flattened, if it cannot."""
        tokens = _tokens(given)
        if tokens is None or tokens.ndim != (2 if "input_ids" in given else 3):
            return "in this shape"
        if "attention_mask" in given and getattr(given["attention_mask"], "shape", None) != tokens.shape[:2]:
            return "with this attention mask"
        if "position_ids" in given and given["position_ids"].ndim > 2:
            return "with position ids of several axes"
        if given.get("output_attentions"):
            return "with output_attentions"
        for name in given.keys() - {*_PER_TOKEN, *BOUNDS, *_SWITCHES, "attention_mask"}:
            is_given = name in self.defaults and given[name] is not self.defaults[name]
            if is_given or name in CACHES:
                return f"with {name}"
        return None

    def _flatten(self, given: dict[str, Any], is_real: Array, segments: Segments, *, owes_cache: bool) -> _FlatCall:
        expected = PREFIX + self.attention if self.attention in BASES else self.attention
        if self.module.config._attn_implementation != expected or not all(mixer.is_reached for mixer in self.mixers):
            raise HfpadError("The model's attention was changed after padding_free checked it. Call that again.")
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


def _are_unbroken(is_real: Array) -> bool:
    """Whether each row is one run of tokens."""
    return bool((np.diff(is_real, axis=1, prepend=False, append=False).sum(1) == 2).all())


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
    """A sequence begins with its row, and wherever the row's first position comes again."""
    lengths = is_real.sum(1)
    if "position_ids" not in given or given["position_ids"].ndim != 2 or not lengths.all():
        return lengths
    rows = Ragged.from_lengths(np.broadcast_to(to_numpy(given["position_ids"]), is_real.shape)[is_real], lengths)
    begins = rows.values == np.repeat(rows.values[rows.starts], lengths)
    return np.diff(np.flatnonzero(begins), append=len(begins))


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
