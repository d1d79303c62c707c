"""What the parts of `TrainerMixin` have in common."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import transformers

from hfpad.batches.batch import Batch
from hfpad.collating.collator import Collator
from hfpad.encoding.holder import is_hfpad_tokenizer, setup_of
from hfpad.modeling.facts.ctc import CTC_LABELS, ctc_reduction
from hfpad.schema import Schema
from hfpad.training.labels import LabelContract
from hfpad.training.progress import Meter

if TYPE_CHECKING:
    from hfpad.training.speech_batches import Speech

_Trainer: Any = transformers.Trainer if TYPE_CHECKING else object


class TrainerBase(_Trainer):
    """The state that the loaders, the losses and the evaluation share. `TrainerMixin.__init__` sets it."""

    share_prefixes: bool | None
    _head: Schema  # what the model's head makes of labels
    _labels: LabelContract
    _speech: Speech | None
    _meters: dict[str, Meter]
    _has_own_loader = False  # whether the training batches come from hfpad's loader

    @property
    def _is_free(self) -> bool:
        """Whether the model goes through `padding_free`."""
        tok = self.data_collator.tokenizer if isinstance(self.data_collator, Collator) else self.processing_class
        return bool(self.share_prefixes) or (is_hfpad_tokenizer(tok) and setup_of(tok, "Trainer").is_free)

    @property
    def _loss_scales_itself(self) -> bool:
        """Whether the user's loss divides a sum by `num_items_in_batch`. Any other loss is a mean over its batch."""
        return self.compute_loss_func is not None or bool(getattr(self, "loss_is_scaled_for_ga", False))

    @property
    def _ranks_per_batch(self) -> int:
        """How many ranks are given the same rows: under tensor, context or sequence parallelism, more than one."""
        return self.get_tp_size() * self.get_cp_size() * self.get_sp_size()

    @property
    def _leaves_scaling_to_stock(self) -> bool:
        """Whether ranks share a batch, and the loss must have the Trainer's own count of the targets."""
        splits_sequences = self._ranks_per_batch > self.get_tp_size()
        return splits_sequences or (self._ranks_per_batch > 1 and self._loss_scales_itself)

    @property
    def _loss_is_sum(self) -> bool:
        """Whether the model's loss is a sum over its batch's rows, as a CTC head's is by default."""
        return self._head is CTC_LABELS and not self._loss_scales_itself and ctc_reduction(self.model) == "sum"

    def _send_ahead(self, inputs: Any) -> None:
        """Under `non_blocking`, start moving a batch to the device, as accelerate's loaders do."""
        if self.args.accelerator_config.non_blocking and isinstance(inputs, Batch):
            inputs.to(self.args.device, non_blocking=True)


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
