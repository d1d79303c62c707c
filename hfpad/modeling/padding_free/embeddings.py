"""Embeddings that depend on the length of their input, so that on a flat row they must take each sequence's own."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from hfpad.arrays.convert import to_numpy, upload
from hfpad.modeling.compiling import passed_over, uncompiled
from hfpad.modeling.facts.thresholds import Threshold
from hfpad.modeling.padding_free.segments import Segments, running
from hfpad.modeling.stand_in import StandIn
from hfpad.modeling.threads import attribute_set, in_this_thread, lent


class FlatRotary(StandIn):
    """Stands in for a rotary embedding that rescales, so that one long sequence does not rescale its neighbours."""

    _threshold: Threshold | None = None

    def __init__(self, module: torch.nn.Module, threshold: Threshold | None) -> None:
        super().__init__(module)
        self._threshold = threshold

    @passed_over
    def run(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(self.by_name(args, kwargs))

    @uncompiled
    def _run(self, given: dict[str, Any]) -> Any:
        segments = running.get()
        if segments is None or not segments.rescales:
            return self.original(**given)
        positions, lengths = given["position_ids"], segments.tree.lengths
        ends = (
            np.maximum.reduceat(to_numpy(positions).reshape(-1, lengths.sum()).max(0), lengths.cumsum() - lengths) + 1
        )
        # Each call waits for the device, so all sequences that are too short to rescale share one.
        scales = np.where(ends < (self._threshold.tokens if self._threshold else 0), 0, ends).repeat(lengths)
        order = np.argsort(scales, kind="stable")
        sizes = np.unique(scales, return_counts=True)[1].tolist()
        groups = positions.index_select(-1, upload(order, positions.device)).split(sizes, -1)
        # Dynamic NTK keeps the frequencies of its longest input, until a short one comes.
        self.original(**{**given, "position_ids": torch.zeros_like(groups[0])})
        outputs = [self.original(**{**given, "position_ids": group}) for group in groups]

        def joined(parts: Sequence[torch.Tensor]) -> torch.Tensor:
            return torch.cat(list(parts), 1).index_select(1, upload(np.argsort(order), parts[0].device))

        # It gives cosines and sines, or else complex numbers.
        return joined(outputs) if torch.is_tensor(outputs[0]) else tuple(map(joined, zip(*outputs, strict=True)))


@uncompiled
@contextlib.contextmanager
def noise_by_sequence(embedding: torch.nn.Module, segments: Segments) -> Iterator[None]:
    """Scale NEFTune's noise by each sequence's own length.

    transformers divides it by the root of the row's length, so on a flat row of 64 sequences it would be an eighth as
    strong. Its hook is turned down to nothing meanwhile.
    """
    if "neftune_noise_alpha" not in vars(embedding) or not embedding.training:
        yield
        return

    def add_noise(module: torch.nn.Module, args: Any, embedded: torch.Tensor) -> torch.Tensor:
        sizes = np.repeat(alpha / np.sqrt(segments.tree.lengths * embedded.shape[-1]), segments.tree.own)
        return embedded + torch.empty_like(embedded).uniform_(-1, 1) * embedded.new_tensor(sizes)[:, None]

    turned_down = lent((embedding, "neftune"), attribute_set(embedding, "neftune_noise_alpha", 0.0))
    with turned_down as alpha, embedding.register_forward_hook(uncompiled(in_this_thread(add_noise))):
        yield
