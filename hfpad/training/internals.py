"""Everything that hfpad uses of transformers' Trainer and of accelerate that is not their public API."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import datasets
import torch
import transformers

from hfpad.errors import HfpadError
from hfpad.training.progress import size_of
from hfpad.training.trainer_base import TrainerBase

_NEEDED = (
    "_get_collator_with_removed_columns",
    "_get_train_sampler",
    "_remove_unused_columns",
    "_set_signature_columns_if_needed",
    "_signature_columns",
    "_track_num_input_tokens",
    "_train_batch_size",
    "gather_function",
)


class TokenCountMixin(TrainerBase):
    """Makes `include_num_input_tokens_seen="non_padding"` count real tokens."""

    def _track_num_input_tokens(self, inputs: Any) -> None:
        # The Trainer would count a filler's tokens, and in a batch with no mask skip an EOS that is the pad id.
        if "cu_seq_lens_q" in inputs or getattr(inputs, "is_filler", False):
            inputs = {**inputs, "attention_mask": torch.tensor(size_of(inputs, skips_padding=False)[0])}
        super()._track_num_input_tokens(inputs)


def check(trainer: Any) -> None:
    """Refuse a release of transformers that has lost one of the names used here."""
    for name in _NEEDED:
        _read(trainer, name)


def _read(trainer: Any, name: str) -> Any:
    if not hasattr(trainer, name):
        raise HfpadError(
            f"The Trainer of transformers {transformers.__version__} has no {name}, which hfpad's Trainers need. "
            "Upgrade hfpad, or install an earlier transformers."
        )
    return getattr(trainer, name)


def train_batch_size(trainer: Any) -> int:
    """The batch size in force, which `auto_find_batch_size` lowers."""
    return trainer._train_batch_size


def has_own_sampler(trainer: Any) -> bool:
    return type(trainer)._get_train_sampler is not transformers.Trainer._get_train_sampler


def align_special_tokens(model: Any, tokenizer: Any) -> None:
    """Give a model's configs the tokenizer's EOS, BOS and pad ids, as `Trainer.train` does."""
    transformers.trainer_utils.align_special_tokens(model, tokenizer)


def without_unused_columns(trainer: Any, dataset: Any, collate: Any) -> tuple[Any, Any]:
    """A dataset and a collator that leave out what `remove_unused_columns` would."""
    if isinstance(dataset, datasets.Dataset):
        return trainer._remove_unused_columns(dataset), collate
    return dataset, trainer._get_collator_with_removed_columns(collate)


def keeping_columns(trainer: Any, names: Sequence[str]) -> dict[str, Any]:
    """The attributes under which `remove_unused_columns` leaves these columns too."""
    trainer._set_signature_columns_if_needed()
    return {"_signature_columns": [*trainer._signature_columns, *names]}


def loss_divisor(trainer: Any) -> int:
    """What `training_step` divides a loss by, in releases before 5.19, where it cannot be told not to."""
    return _read(trainer, "current_gradient_accumulation_steps")


def accumulating(micro_batches: int) -> dict[str, Any]:
    """The attributes that the training loop sets for a step of so many micro-batches."""
    return {"current_gradient_accumulation_steps": micro_batches}


def gathering_with(gather: Any) -> dict[str, Any]:
    """The attributes that make the evaluation loop gather its outputs with this function."""
    return {"gather_function": gather}


def generation_arguments(trainer: Any) -> dict[str, Any]:
    """What `Seq2SeqTrainer.evaluate` or `predict` was given for `generate`."""
    return dict(getattr(trainer, "_gen_kwargs", {}))


def allow_wrapping(model: Any) -> None:
    """Evaluating marks a model as prepared. accelerate would then not wrap it in DDP for training."""
    model._is_accelerate_prepared = False
