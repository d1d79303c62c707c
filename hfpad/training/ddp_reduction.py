"""Keeping a rank whose pass has failed in step with the others, which wait for it in DDP's reduction of gradients."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch.nn.parallel import DistributedDataParallel

from hfpad import _compat


class Reduction:
    """One step's reduction. After `finish` the gradients mean nothing, so every rank must run the step again."""

    def __init__(self, model: DistributedDataParallel) -> None:
        self._model = model
        self._weights = [each for each in model.parameters() if each.requires_grad]
        self._sent: set[int] = set()
        self._has_run = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Around a pass: note how far DDP gets."""
        with contextlib.ExitStack() as hooks:
            hooks.enter_context(self._model.register_forward_pre_hook(lambda *_: setattr(self, "_has_run", True)))
            for each in self._weights if self._model.require_backward_grad_sync else ():
                hooks.enter_context(each.register_post_accumulate_grad_hook(lambda each: self._sent.add(id(each))))
            yield

    def finish(self) -> None:
        """Send a gradient of zero for each weight whose own was not sent."""
        if not self._sent:
            self._model.require_forward_param_sync &= not self._has_run  # Buffers are broadcast once a step.
            with _compat.ddp_running(self._model, lambda: sum(each.sum() * 0 for each in self._weights)):
                self._model().backward()
            return
        for each in reversed(self._weights):
            if id(each) not in self._sent:
                try:
                    (each.sum() * 0).backward()
                except RuntimeError as error:  # DDP has itself sent those that the failed pass did not use.
                    if "ready only once" not in str(error):
                        raise
