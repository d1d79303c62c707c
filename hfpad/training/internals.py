"""All that hfpad uses of the Trainer and of accelerate that is private, or differs between their releases."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import datasets
import torch
import transformers

from hfpad.errors import HfpadError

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


def check_private_names(trainer: transformers.Trainer) -> None:
    """Refuse a release of transformers that has lost one of the names used here."""
    for name in _NEEDED:
        if not hasattr(trainer, name):
            raise HfpadError(
                f"The Trainer of transformers {transformers.__version__} has no {name}, which hfpad's Trainers need. "
                "Upgrade hfpad, or install an earlier transformers."
            )


@contextlib.contextmanager
def overriding(owner: object, **attributes: Any) -> Iterator[None]:
    """Give an object other attributes or methods for a while. They go before those of any subclass."""
    own = {name: value for name, value in vars(owner).items() if name in attributes}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(owner)[name]
        vars(owner).update(own)


def train_batch_size(trainer: transformers.Trainer) -> int:
    """The batch size in force, which `auto_find_batch_size` lowers."""
    return trainer._train_batch_size


def has_own_sampler(trainer: transformers.Trainer) -> bool:
    return type(trainer)._get_train_sampler is not transformers.Trainer._get_train_sampler


def worker_options(args: transformers.TrainingArguments) -> tuple[bool, str | None]:
    """`dataloader_in_order` and `dataloader_multiprocessing_context`, which older releases lack."""
    return getattr(args, "dataloader_in_order", True), getattr(args, "dataloader_multiprocessing_context", None)


def align_special_tokens(model: torch.nn.Module, tokenizer: transformers.PreTrainedTokenizerBase) -> None:
    """Give a model's configs the tokenizer's EOS, BOS and pad ids, as `Trainer.train` does."""
    transformers.trainer_utils.align_special_tokens(model, tokenizer)


def without_unused_columns(trainer: transformers.Trainer, dataset: Any, collate: Any) -> tuple[Any, Any]:
    """A dataset and a collator that leave out what `remove_unused_columns` would."""
    if isinstance(dataset, datasets.Dataset):
        return trainer._remove_unused_columns(dataset), collate
    return dataset, trainer._get_collator_with_removed_columns(collate)


def keeping_columns(trainer: transformers.Trainer, names: Sequence[str]) -> dict[str, Any]:
    """The attributes under which `remove_unused_columns` leaves these columns too."""
    trainer._set_signature_columns_if_needed()
    return {"_signature_columns": [*trainer._signature_columns, *names]}


def accumulating(micro_batches: int) -> dict[str, Any]:
    """The attributes that the training loop sets for a step of so many micro-batches."""
    return {"current_gradient_accumulation_steps": micro_batches}


def not_dividing() -> dict[str, Any]:
    """The attributes under which `training_step` leaves a loss undivided. The flag came with transformers 5.19."""
    has_flag = hasattr(transformers.Trainer, "loss_is_scaled_for_ga")
    return {"loss_is_scaled_for_ga": True} if has_flag else accumulating(1)


def gathering_with(gather: Callable[[Any], Any]) -> dict[str, Any]:
    """The attributes that make the evaluation loop gather its outputs with this function."""
    return {"gather_function": gather}


def generation_arguments(trainer: transformers.Trainer) -> dict[str, Any]:
    """What `Seq2SeqTrainer.evaluate` or `predict` was given for `generate`."""
    return dict(getattr(trainer, "_gen_kwargs", {}))


def allow_wrapping(model: Any) -> None:
    """Evaluating marks a model as prepared. accelerate would then not wrap it in DDP for training."""
    model._is_accelerate_prepared = False
