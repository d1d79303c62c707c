"""NEFTune on a flat row."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from hfpad.modeling.compiling import uncompiled
from hfpad.modeling.padding_free.segments import Segments


@uncompiled
@contextlib.contextmanager
def noise_by_sequence(embedding: Any, segments: Segments) -> Iterator[None]:
    """Scale NEFTune's noise by each sequence's own length.

    transformers divides it by the root of the row's length, so on a flat row of 64 sequences it would be an eighth as
    strong. Its hook is turned down to nothing meanwhile.
    """
    alpha = vars(embedding).get("neftune_noise_alpha")
    if not alpha or not embedding.training:
        yield
        return

    @uncompiled
    def add_noise(module: Any, args: Any, embedded: torch.Tensor) -> torch.Tensor:
        if module is not embedding:  # DataParallel's replicas share their hooks.
            return embedded
        sizes = np.repeat(alpha / np.sqrt(segments.tree.lengths * embedded.shape[-1]), segments.tree.own)
        return embedded + torch.empty_like(embedded).uniform_(-1, 1) * embedded.new_tensor(sizes)[:, None]

    embedding.neftune_noise_alpha = 0.0
    try:
        with embedding.register_forward_hook(add_noise):
            yield
    finally:
        embedding.neftune_noise_alpha = alpha
