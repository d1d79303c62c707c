"""What the parts of `TrainerMixin` have in common."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import transformers

from hfpad.collating.collator import Collator
from hfpad.schema import Schema
from hfpad.tokenizer import PolicyTokenizer
from hfpad.training.labels import LabelContract
from hfpad.training.progress import Meter

_Trainer: Any = transformers.Trainer if TYPE_CHECKING else object


class TrainerBase(_Trainer):
    """The state that the loaders, the losses and the evaluation share. `TrainerMixin.__init__` sets it."""

    _head: Schema  # what the model's head makes of labels
    _labels: LabelContract
    _meters: dict[str, Meter]
    _has_own_loader = False  # whether the training batches come from hfpad's loader

    @property
    def _is_free(self) -> bool:
        tok = self.data_collator.tokenizer if isinstance(self.data_collator, Collator) else self.processing_class
        return isinstance(tok, PolicyTokenizer) and tok.policy.padding.strategy == "free"

    @property
    def _loss_scales_itself(self) -> bool:
        """Whether the user's loss divides a sum by `num_items_in_batch`. Any other loss is a mean over its batch."""
        return self.compute_loss_func is not None or bool(getattr(self, "loss_is_scaled_for_ga", False))


@contextlib.contextmanager
def overriding(trainer: Any, **attributes: Any) -> Iterator[None]:
    """Give a Trainer other attributes or methods for a while. They go before those of any subclass."""
    own = {name: value for name, value in vars(trainer).items() if name in attributes}
    vars(trainer).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(trainer)[name]
        vars(trainer).update(own)
