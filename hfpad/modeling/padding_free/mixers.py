"""The layers of a hybrid that mix tokens without attention: short convolutions, state spaces, linear attention."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import transformers

from hfpad import _compat
from hfpad.batches.layout import BOUNDARY_KEYS, layout_of
from hfpad.modeling.compiling import passed_over, uncompiled
from hfpad.modeling.padding_free.attention import SegmentMasks
from hfpad.modeling.padding_free.segments import Rectangles, Segments, running
from hfpad.modeling.stand_in import StandIn


def find_mixers(module: torch.nn.Module) -> list[torch.nn.Module]:
    """The innermost modules that take a mask, and hold a `Conv1d` or call themselves linear attention."""
    if inner := [mixer for child in module.children() for mixer in find_mixers(child)]:
        return list(dict.fromkeys(inner))
    mixes = getattr(module, "layer_type", None) == "linear_attention" or any(
        isinstance(part, torch.nn.Conv1d) for part in module.modules()
    )
    if not mixes or isinstance(module, transformers.PreTrainedModel):
        return []
    return [module] if any("mask" in name for name in StandIn(module).defaults) else []


class FlatMixer(StandIn):
    """Stands in for a mixer's `forward`, and keeps the sequences of a flat row apart in it.

    Where its own kernels do that, they are given `seq_idx` and `cu_seq_lens_q`. Otherwise it runs once for each group
    of sequences of nearly equal length, padded on the right, where a causal layer does not look.
    """

    _trusted: tuple[Any, ...] = ()  # Hub kernels bring one `forward` for training and another for inference.

    def trust_kernels(self, is_trusted: bool) -> None:
        """Trust the mixer's present `forward` to keep sequences apart; or, if False, trust none of them any more."""
        self._trusted = (*self._trusted, self._replaced) if is_trusted else ()

    @passed_over
    def run(self, *args: Any, **kwargs: Any) -> Any:
        given = self.by_name(args, kwargs)
        masks = {name: mask for name, mask in given.items() if "mask" in name and mask is not None}
        marked = [mask for mask in masks.values() if isinstance(mask, SegmentMasks) or _may_be_marked(mask)]
        if not marked or (segments := _segments_in(marked[0])) is None:
            return self.original(*args, **kwargs)
        inputs = {name: None if name in masks else value for name, value in given.items() if name not in BOUNDARY_KEYS}
        return self._run_apart(inputs, segments)

    @uncompiled
    def _run_apart(self, inputs: dict[str, Any], segments: Segments) -> Any:
        if self._replaced in self._trusted:
            return self.original(**inputs, seq_idx=segments.numbers, cu_seq_lens_q=segments.bounds)
        rectangles, size = segments.for_mixers, int(segments.tree.lengths.sum())
        calls = zip(*(_split(value, rectangles, size) for value in inputs.values()), strict=True)
        return _joined([self.original(**dict(zip(inputs, call, strict=True))) for call in calls], rectangles)


def _may_be_marked(mask: Any) -> bool:
    return torch.is_tensor(mask) and mask.ndim == 2 and len(mask) == 1 and mask.is_floating_point()


@uncompiled
def _segments_in(mask: Any) -> Segments | None:
    """The Segments of a marked mask. They are kept on the tensor, for when a checkpointed layer runs again."""
    if "segments" not in vars(mask):
        mask.segments = running.get() or _read_segments(mask)
    return mask.segments


def _read_segments(mask: torch.Tensor) -> Segments | None:
    """From the marks themselves, which waits for the device. Reentrant checkpointing hands a layer a copy."""
    begins = _compat.marked_starts(mask).cpu()
    layout = layout_of({"input_ids": begins, "seq_idx": begins.cumsum(1)})
    return Segments(layout.tree, mask.device) if layout.is_flat else None


def _split(value: Any, rectangles: Rectangles, size: int) -> Sequence[Any]:
    """One argument, for each group's call. A value for each token is split, and any other is repeated."""
    if torch.is_tensor(value) and value.shape[:2] == (1, size):
        return rectangles.split(value[0])
    if isinstance(value, tuple) and value:
        return list(zip(*(_split(part, rectangles, size) for part in value), strict=True))
    return [value] * len(rectangles.shapes)


def _joined(outputs: Sequence[Any], rectangles: Rectangles) -> Any:
    """The groups' outputs as one flat row. A recurrent state is dropped, since a flat row has no cache."""
    if isinstance(outputs[0], tuple):
        return tuple(_joined(parts, rectangles) for parts in zip(*outputs, strict=True))
    is_per_token = [getattr(output, "shape", ())[:2] for output in outputs] == rectangles.shapes
    return rectangles.join(outputs)[None] if is_per_token else None
