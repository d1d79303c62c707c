"""Keeping batches of ever new shapes away from cuDNN's attention.

On an H100 or a B200, torch's `scaled_dot_product_attention` prefers cuDNN. That builds a plan for each new shape, and
keeps it in host memory. Where shapes do not repeat, torch's other kernels serve better: they need no plan.
"""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator

import torch

from hfpad.modeling.threads import lent

MOST_SHAPES = 32  # A batch of one shape may or may not have padding, and so a mask: two plans.


def without_cudnn() -> contextlib.AbstractContextManager[None]:
    """For a while, attention takes torch's other kernels. torch has one switch for all threads."""
    return lent("no cuDNN attention", _switched_off())


@contextlib.contextmanager
def _switched_off() -> Iterator[None]:
    switches = torch.backends.cuda
    was_on = switches.cudnn_sdp_enabled()
    # Only the math kernel takes every call. A user who has turned it off has chosen the kernels.
    switches.enable_cudnn_sdp(was_on and not switches.math_sdp_enabled())
    try:
        yield
    finally:
        switches.enable_cudnn_sdp(was_on)


class PlannedShapes:
    """Leaves cuDNN the first shapes of a run, and no others. Batches of a fixed or rounded width keep it throughout."""

    def __init__(self, most: int = MOST_SHAPES) -> None:
        self._most = most
        self._shapes: set[Hashable] = set()

    def running(self, shape: Hashable) -> contextlib.AbstractContextManager[None]:
        """Around a batch's forward and backward passes. Gradient checkpointing must find the same kernel in both."""
        if len(self._shapes) < self._most and torch.backends.cuda.cudnn_sdp_enabled():  # as it is not in a trial
            self._shapes.add(shape)
        return contextlib.nullcontext() if shape in self._shapes else without_cudnn()
