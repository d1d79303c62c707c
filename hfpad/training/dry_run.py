"""Running a Trainer's own training step for its loss alone: no backward pass, no optimizer, and no change of mode."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import transformers

from hfpad._compat import accumulating, overriding
from hfpad.modeling.model_state import random_state_kept


def step_losses(trainer: transformers.Trainer, micro_batches: Sequence[Any], *, is_plain: bool) -> list[float]:
    """What each micro-batch adds to the loss of one optimizer step that is made of exactly these.

    Args:
        is_plain: Keep hfpad's Trainer from skipping logits, and from first trying that on rows that it makes up.
    """
    model, number = trainer.model, len(micro_batches)
    with (
        overriding(trainer, **({"head_at_targets": False} if is_plain else {})),
        overriding(trainer, optimizer=None, is_in_train=True, **accumulating(number)),
        overriding(trainer.accelerator, backward=lambda loss, **kwargs: None),
        overriding(model, train=lambda mode=True: model),
    ):
        batches, targets = trainer.get_batch_samples(iter(micro_batches), number, trainer.args.device)
        losses = []
        for batch in batches:
            with random_state_kept(trainer.args.device):  # A reference model may have its dropout on.
                losses.append(float(trainer.training_step(model, batch, targets)))
        return losses
