"""A backbone's `forward` that spends nothing on padding."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np
import torch

from hfpad.arrays.convert import to_numpy
from hfpad.arrays.ragged import Array, Ragged
from hfpad.errors import HfpadError
from hfpad.modeling.attention import BASES, PREFIX, Segments, running
from hfpad.modeling.facts import ModelFacts, pools
from hfpad.modeling.flat_ids import FlatIds

_PER_TOKEN = ("input_ids", "inputs_embeds", "token_type_ids", "position_ids")
_BOUNDS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
_SWITCHES = ("use_cache", "return_dict", "output_attentions", "output_hidden_states", "output_router_logits")

_scatter: ContextVar[Callable[[Any], Any] | None] = ContextVar("hfpad_scatter", default=None)


class FlatForward:
    """Stands in for a backbone's `forward`.

    A flat batch, known by its `cu_seq_lens_q` or by position ids that restart, runs as it is. A padded batch is
    flattened, and its outputs are scattered back with zeros at the padding. Any other call goes through untouched,
    and so does a padded one to a model that generates, which may want its cache.

    Attributes:
        attention: The model's own attention implementation.
    """

    def __init__(self, model: Any, backbone: Any, attention: str) -> None:
        self.backbone = backbone
        self.attention = attention
        self.may_fuse = True
        self._replaced = vars(backbone).get("forward")  # accelerate's, if it has put one there
        self._generates = model.can_generate()
        self.pools = pools(model)
        self._pad_id = ModelFacts.of(model).position_pad_id
        self._defaults = {name: p.default for name, p in self.__signature__.parameters.items() if name != "kwargs"}
        self._hook: Any = None

    @property
    def _forward(self) -> Callable[..., Any]:
        return self._replaced or partial(type(self.backbone).forward, self.backbone)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._forward)

    def install(self) -> None:
        self.backbone.forward = self
        if getattr(self.backbone, "pooler", None) is not None and hasattr(self.backbone, "encoder"):
            self._hook = self.backbone.encoder.register_forward_hook(_scatter_for_pooler)

    def remove(self) -> None:
        del self.backbone.forward
        if self._replaced:
            self.backbone.forward = self._replaced
        if self._hook:
            self._hook.remove()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = {**dict(zip(self._defaults, args, strict=False)), **kwargs}
        given = {name: value for name, value in given.items() if value is not None}
        obstacle = self._obstacle(given)
        is_declared = "cu_seq_lens_q" in given or isinstance(given.get("input_ids"), FlatIds)
        if obstacle and is_declared:
            raise HfpadError(f"A flat batch cannot be run {obstacle}. Use a padded batch, such as tok(texts).")
        if obstacle:
            return self._forward(*args, **kwargs)

        shape = _tokens(given).shape[:2]
        is_real = to_numpy(given["attention_mask"]) != 0 if "attention_mask" in given else np.ones(shape, bool)
        lengths = (
            _declared_lengths(given, is_real) if "cu_seq_lens_q" in given else _lengths_by_position(given, is_real)
        )
        if len(lengths) > len(is_real):
            if self.pools:
                raise HfpadError(
                    "This model's head gives one answer a row, so it cannot take several sequences in one."
                )
        elif not is_declared and (self._generates or given.get("use_cache") or not _is_padded(is_real)):
            return self._forward(*args, **kwargs)
        return self._run_flat(given, is_real, lengths)

    def _obstacle(self, given: Mapping[str, Any]) -> str | None:
        """Why this call cannot be flattened, if it cannot."""
        tokens = _tokens(given)
        if tokens is None or tokens.ndim != (2 if "input_ids" in given else 3):
            return "in this shape"
        if (
            getattr(given.get("attention_mask", tokens[..., 0] if tokens.ndim == 3 else tokens), "shape", None)
            != (tokens.shape[:2])
        ):
            return "with this attention mask"
        if given.get("output_attentions"):
            return "with output_attentions"
        for name in given.keys() - {*_PER_TOKEN, *_BOUNDS, *_SWITCHES, "attention_mask"}:
            is_given = name in self._defaults and given[name] is not self._defaults[name]
            if is_given or name in ("cache", "past_key_values"):
                return f"with {name}"
        return None

    def _run_flat(self, given: dict[str, Any], is_real: Array, lengths: Array) -> Any:
        expected = PREFIX + self.attention if self.attention in BASES else self.attention
        if self.backbone.config._attn_implementation != expected:
            raise HfpadError("The model's attention was changed after padding_free checked it. Call that again.")
        device = _tokens(given).device
        segments, cells = Segments(lengths, device, self.may_fuse), torch.from_numpy(np.flatnonzero(is_real)).to(device)

        inputs = {name: value for name, value in given.items() if name not in (*_BOUNDS, "attention_mask")}
        for name in given.keys() & _PER_TOKEN:
            values = given[name].expand(*is_real.shape, *given[name].shape[2:])
            inputs[name] = values.flatten(0, 1).index_select(0, cells)[None]  # which is no `FlatIds`
        inputs["position_ids"] = self._positions(inputs, segments)
        if "use_cache" in self._defaults:
            inputs["use_cache"] = False
        if self.attention in BASES:  # With no mask, transformers would look for the boundaries itself.
            inputs["attention_mask"] = torch.ones_like(inputs["position_ids"])
        else:
            inputs.update(zip(_BOUNDS, [segments.bounds] * 2 + [int(lengths.max())] * 2, strict=True))

        scatter = partial(_scattered, cells=cells, shape=is_real.shape)
        marks = running.set(segments), _scatter.set(scatter)
        try:
            return scatter(self._forward(**inputs))
        finally:
            running.reset(marks[0])
            _scatter.reset(marks[1])

    def _positions(self, inputs: Mapping[str, torch.Tensor], segments: Segments) -> torch.Tensor:
        """The positions that each sequence would have alone, unless the caller gave others than 0, 1, 2."""
        rows = Ragged.from_lengths(np.ones(segments.lengths.sum(), bool), segments.lengths)
        positions = rows.positions()
        if "position_ids" in inputs and not np.array_equal(to_numpy(inputs["position_ids"][0]), positions):
            return inputs["position_ids"]
        if self._pad_id is not None:  # RoBERTa counts from just above its pad id, and skips that token.
            counts = to_numpy(inputs["input_ids"][0]) != self._pad_id if "input_ids" in inputs else rows.values
            totals = counts.cumsum()
            positions = (totals - np.repeat((totals - counts)[rows.starts], rows.lengths)) * counts + self._pad_id
        return torch.from_numpy(positions).to(segments.device)[None]


def _tokens(given: Mapping[str, Any]) -> Any:
    return given.get("input_ids", given.get("inputs_embeds"))


def _is_padded(is_real: Array) -> bool:
    """Whether there is padding, and each row is one unbroken run of tokens."""
    runs = np.diff(is_real, axis=1, prepend=False, append=False).sum(1) // 2
    return bool((runs == 1).all() and not is_real.all())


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


def _scattered(output: Any, cells: torch.Tensor, shape: tuple[int, ...]) -> Any:
    """An output with each flat tensor in it back in the batch's shape."""
    if torch.is_tensor(output) and output.ndim == 3 and output.shape[:2] == (1, len(cells)) != shape:
        padded = output.new_zeros(shape[0] * shape[1], output.shape[2])
        return padded.index_copy(0, cells.to(output.device), output[0]).unflatten(0, shape)
    if isinstance(output, dict):
        for name in list(output):
            output[name] = _scattered(output[name], cells, shape)
    return tuple(_scattered(part, cells, shape) for part in output) if isinstance(output, tuple) else output


def _scatter_for_pooler(encoder: torch.nn.Module, args: Any, output: Any) -> Any:
    """BERT's pooler is inside the backbone, and reads column 0 of each row."""
    scatter = _scatter.get()
    return None if scatter is None else scatter(output)
