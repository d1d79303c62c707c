"""A Trainer's collator: telling the stock default from a chosen one, and reading how another library's pads."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers

from hfpad.arrays.convert import to_numpy
from hfpad.arrays.padding import pad_sequences
from hfpad.collating.collator import Collator
from hfpad.collating.columns import column_names, is_sequence
from hfpad.data.foreign_rows import label_column
from hfpad.encoding.holder import is_hfpad_tokenizer, setup_of
from hfpad.errors import HfpadError
from hfpad.loading.indexed import Collate
from hfpad.modeling.facts.model_facts import find_model, unwrap
from hfpad.policies import Padding, Policy
from hfpad.schema import IGNORE, MEDIA_ITEMS, WEIGHT_COLUMNS
from hfpad.tasks.base import Task
from hfpad.tokenizer import as_hfpad_tokenizer


def choose_collator(
    trainer: transformers.Trainer, arguments: Iterable[Any], task: Task | str | None, pads: Mapping[str, float] | None
) -> Any:
    """hfpad's collator in place of the stock default. One that is among the `arguments`, or a subclass made, stays."""
    collator, tok = trainer.data_collator, trainer.processing_class
    can_pad = isinstance(tok, transformers.PreTrainedTokenizerBase | transformers.SequenceFeatureExtractor)
    default = transformers.DataCollatorWithPadding(tok) if can_pad else transformers.default_data_collator
    is_default = collator == default and not any(collator is argument for argument in arguments)
    if is_default and isinstance(tok, transformers.ProcessorMixin) and _has_media(trainer):
        from hfpad.media.processor import PolicyProcessor

        tok = PolicyProcessor(tok)
    if is_default and is_tokenizer(tok):
        own = as_hfpad_tokenizer(tok)
        own = own.with_policy(setup_of(own, "Trainer").asked)  # a copy, which learns about the model
        return Collator(own, task=task, pad_values=pads)
    if task is not None or pads is not None:
        raise HfpadError("task and pad_values are for the Trainer's own collator. Pass processing_class=tok alone.")
    extractor = extractor_for(trainer.model, tok) if is_default else None
    return partial(_pad_frames, extractor) if extractor else collator


def _has_media(trainer: transformers.Trainer) -> bool:
    return any(MEDIA_ITEMS in column_names(rows) for rows in (trainer.train_dataset, trainer.eval_dataset))


def with_media_required(collate: Collate, dataset: Any, model: torch.nn.Module) -> Collate:
    """Someone else's collator, made to refuse a batch of prepared rows whose images or clips it has left out."""
    if MEDIA_ITEMS not in column_names(dataset) or find_model(model) is None:
        return collate
    ids = (getattr(unwrap(model).config, f"{kind}_token_id", None) for kind in ("image", "audio"))
    return partial(_collate_with_media, collate, [number for number in ids if number is not None])


def _collate_with_media(collate: Collate, placeholders: Sequence[int], rows: Any) -> Any:
    batch = collate(rows)
    if not has_features(batch) and np.isin(to_numpy(batch.get("input_ids", ())), placeholders).any():
        raise HfpadError(
            "These rows have images or audio, and the collator made no pixels or features of them, so the model would "
            "never see them. Pass data_collator=hfpad.Collator(proc)."
        )
    return batch


def has_features(batch: Mapping[str, Any]) -> bool:
    """Whether a batch of token ids also has pixels or audio features, which are its only floats but for weights."""
    values = (value for name, value in batch.items() if name not in WEIGHT_COLUMNS)
    return any(torch.is_tensor(each) and each.is_floating_point() and each.ndim > 1 for each in values)


def is_tokenizer(processor: object) -> bool:
    return is_hfpad_tokenizer(processor) or isinstance(processor, transformers.PreTrainedTokenizerBase)


def collators_tokenizer(trainer: transformers.Trainer) -> Any | None:
    """The tokenizer of the Trainer's collator, if that is hfpad's and has one."""
    return trainer.data_collator.tokenizer if isinstance(trainer.data_collator, Collator) else None


def stacking_collator(rows: Any) -> Any:
    """The stock Trainer's collator where it has no tokenizer, with the fix for rows that it cannot stack."""
    try:
        return transformers.default_data_collator(rows)
    except (RuntimeError, ValueError) as error:
        raise HfpadError(f"These rows cannot be stacked: {error}. To pad them, pass processing_class=tok.") from error


def main_input_of(model: torch.nn.Module) -> str:
    inner = find_model(model) or model
    name = getattr(inner, "main_input_name", "input_ids")
    # A model that takes any encoder calls its input just "inputs", and also takes it under the encoder's name.
    return getattr(getattr(inner, "encoder", None), "main_input_name", name) if name == "inputs" else name


def sequence_column(row: Any, *, main_input: str) -> str:
    """The column to group rows by: a text's ids where they have some, and otherwise the model's main input."""
    return "input_ids" if isinstance(row, Mapping) and "input_ids" in row else main_input


def extractor_for(model: torch.nn.Module, processor: Any) -> Any | None:
    """The feature extractor that pads a model's main input, if the processing class is one or has one."""
    extractor = getattr(processor, "feature_extractor", processor)
    is_padder = isinstance(extractor, transformers.SequenceFeatureExtractor)
    return extractor if is_padder and extractor.model_input_names[0] == main_input_of(model) else None


def _pad_frames(extractor: transformers.SequenceFeatureExtractor, rows: Sequence[Mapping[str, Any]]) -> Any:
    """The stock collator for a feature extractor, which can also pad labels of a length of their own, as in CTC.

    The extractor knows its padding value, and whether its model must be given no attention mask.
    """
    pad, label = transformers.DataCollatorWithPadding(extractor), label_column(rows[0])
    if label is None or not is_sequence(rows[0][label]):
        return pad(rows)
    batch = pad([{name: value for name, value in row.items() if name != label} for row in rows])
    labels = torch.as_tensor(pad_sequences([row[label] for row in rows], IGNORE))
    batch["labels"] = labels.float() if labels.is_floating_point() else labels.long()
    return batch


def foreign_policy(collator: Any) -> Policy | None:
    """How a collator pads, by the attributes that those of transformers and TRL have. None for the longest row."""
    if lays_end_to_end(collator):
        return Policy(padding=Padding("free"))
    multiple, width = getattr(collator, "pad_to_multiple_of", None), getattr(collator, "max_length", None)
    if getattr(collator, "padding", None) == "max_length" and isinstance(width, int):
        return Policy(width, padding=Padding("max_length"))
    if isinstance(multiple, int) and multiple > 1:
        return Policy(padding=Padding(multiple_of=multiple))
    if is_hfpad_tokenizer(tok := getattr(collator, "tokenizer", None)):  # whose `pad` follows its policy
        setup = setup_of(tok, "Trainer")
        return None if setup.is_free else setup.policy
    return None


def lays_end_to_end(collator: Any) -> bool:
    return isinstance(collator, transformers.DataCollatorWithFlattening) or getattr(collator, "padding_free", 0) is True
