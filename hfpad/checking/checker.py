"""`check`: try anyone's training setup for the properties that every sound one has."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sized
from typing import Any

import torch
import transformers

from hfpad._compat import overriding
from hfpad.checking import (
    id_checks,
    label_checks,
    leak_checks,
    media_checks,
    notes,
    output_checks,
    target_checks,
    trainer_checks,
)
from hfpad.checking.drawing import draw, plain_loader
from hfpad.checking.findings import CheckResult, Finding, NotApplicable, NotRun, Problem
from hfpad.checking.passes import Passes, attempted
from hfpad.checking.special_ids import SpecialIds, stock_tokenizer
from hfpad.checking.subject import Subject
from hfpad.errors import HfpadError, check_int, cite, count, warn
from hfpad.loading.indexed import IndexedSource
from hfpad.modeling.facts.model_facts import find_model
from hfpad.modeling.pad_token import pad_id_in_config
from hfpad.modeling.probes.probe import ModelProbe
from hfpad.training.restoring import state_kept

Check = Callable[[Subject], Problem | None]

# A finding's kind is the name of its check.
_OF_ROWS: tuple[Check, ...] = (
    id_checks.ids_outside_vocabulary,
    id_checks.label_names_disagree,
    id_checks.double_bos,
    target_checks.no_targets,
    target_checks.stop_token_not_trained,
    target_checks.padding_is_trained,
    target_checks.labels_shifted_twice,
    label_checks.wrong_turns_trained,
    label_checks.pair_is_identical,
    media_checks.placeholders_are_trained,
    trainer_checks.predictions_out_of_order,
)
_OF_OUTPUTS: tuple[Check, ...] = (
    media_checks.image_is_lost,
    leak_checks.model_sees_its_targets,
    label_checks.labels_overwritten,
    target_checks.labels_are_not_the_text,
    target_checks.loss_is_detached,
    output_checks.padding_changes_output,
    output_checks.examples_see_each_other,
    trainer_checks.loss_depends_on_accumulation,
)
_NOTES: tuple[Check, ...] = (
    notes.padding_waste,
    notes.shared_prefixes,
    notes.rows_at_the_limit,
    notes.prompt_is_trained,
)
_ALL = (*_OF_ROWS, *_OF_OUTPUTS, *_NOTES)
# A fault that others would cause too, and that is reported only once they are mended.
_FOLLOWS_FROM: dict[Check, tuple[Check, ...]] = {
    label_checks.labels_overwritten: (target_checks.labels_shifted_twice, leak_checks.model_sees_its_targets),
    target_checks.labels_are_not_the_text: (
        target_checks.padding_is_trained,
        leak_checks.model_sees_its_targets,
        label_checks.labels_overwritten,
    ),
    output_checks.padding_changes_output: (media_checks.image_is_lost,),
    trainer_checks.loss_depends_on_accumulation: (
        output_checks.padding_changes_output,
        output_checks.examples_see_each_other,
    ),
}


def check(
    trainer_or_model: transformers.Trainer | torch.nn.Module,
    *,
    dataset: Any = None,
    collator: Any = None,
    tokenizer: Any = None,
    batch_size: int = 8,
) -> CheckResult:
    """Find the faults in the batches, the labels and the loss of a training setup, whether or not it uses hfpad.

        print(hfpad.check(trainer))
        print(hfpad.check(model, dataset=rows, collator=collate, tokenizer=tokenizer))

    It reads some hundred rows through the real collator, and experiments on the real model and loss: it runs examples
    alone, changes a target and an image, and splits a step. It takes no optimizer step, and leaves weights, gradients,
    random state and the order of the data as they were. The result is `ok` if every check that applies has run and
    found no fault. Otherwise it also warns.

    Args:
        trainer_or_model: A Trainer of transformers, TRL or hfpad; or a model that is trained on `model(**batch).loss`.
        dataset: The rows, or a loop's `DataLoader`. For a Trainer, by default its training set.
        collator: For a loop, unless its `DataLoader` is given.
        tokenizer: By default the Trainer's or the collator's.
        batch_size: For a loop, unless its `DataLoader` is given.
    """
    trainer = trainer_or_model if isinstance(trainer_or_model, transformers.Trainer) else None
    model = trainer_or_model if trainer is None else trainer.model
    if not isinstance(model, torch.nn.Module):
        raise HfpadError(f"check takes a Trainer or a model, not {cite(trainer_or_model)}.")
    if tokenizer is not None and stock_tokenizer(tokenizer) is None:
        raise HfpadError(f"tokenizer must be one of transformers or of hfpad, not {cite(tokenizer)}.")
    check_int("batch_size", batch_size)

    probe = ModelProbe(model)
    with probe.borrowed(), state_kept(trainer, dataset, collator), _pad_id_aligned(trainer):
        try:
            result = _run(_subject(probe.model, trainer, dataset, collator, tokenizer, batch_size))
        except NotRun as reason:
            result = CheckResult((), (), (), {each.__name__: str(reason) for each in _ALL}, "no rows")
    if result.problem:
        warn(result.problem)
    return result


def _subject(
    model: torch.nn.Module, trainer: Any, dataset: Any, collator: Any, tokenizer: Any, batch_size: int
) -> Subject:
    is_loader = isinstance(dataset, torch.utils.data.DataLoader)
    if collator is not None and (trainer or is_loader):
        raise HfpadError(f"A {'Trainer' if trainer else 'DataLoader'} has its own collator. Leave collator= out.")
    if dataset is None and trainer:
        dataset = trainer.eval_dataset if trainer.train_dataset is None else trainer.train_dataset
    if isinstance(dataset, Mapping | str | None):
        raise HfpadError(f"check needs one dataset, such as dataset=splits['train'], not {cite(dataset)}.")

    if is_loader:
        loader = plain_loader(dataset)
        dataset, collator = loader.dataset, loader.collate_fn
        dataset = dataset.dataset if isinstance(dataset, IndexedSource) else dataset
    elif trainer:
        with overriding(trainer, train_dataset=dataset):
            loader, collator = plain_loader(trainer.get_train_dataloader()), trainer.data_collator
    else:
        is_indexed = isinstance(dataset, Sized) and not isinstance(dataset, torch.utils.data.IterableDataset)
        if not is_indexed and not isinstance(dataset, torch.utils.data.IterableDataset):
            raise HfpadError(f"dataset must be a dataset, a list or a DataLoader, not {cite(dataset)}.")
        loader = torch.utils.data.DataLoader(
            dataset,
            batch_size,
            shuffle=is_indexed and len(dataset) > 0,
            collate_fn=collator or transformers.default_data_collator,
            generator=torch.Generator().manual_seed(0),
        )
    holders = (tokenizer, getattr(trainer, "processing_class", None), collator)
    tokenizer = next((found for holder in holders if (found := stock_tokenizer(holder)) is not None), None)
    special = SpecialIds.of(tokenizer, find_model(model), collator)
    passes = Passes(model, trainer)
    return Subject(model, trainer, loader, dataset, tokenizer, special, draw(loader, dataset, passes), passes)


def _pad_id_aligned(trainer: Any) -> contextlib.AbstractContextManager[Any]:
    """When training starts, a Trainer writes its tokenizer's pad id into the model's config."""
    pad_id = getattr(stock_tokenizer(getattr(trainer, "processing_class", None)), "pad_token_id", None)
    if pad_id is None or find_model(trainer.model) is None:
        return contextlib.nullcontext()
    return pad_id_in_config(trainer.model, pad_id)


def _run(subject: Subject) -> CheckResult:
    found: dict[Check, Finding] = {}
    passed, not_run, not_applicable = [], {}, {}
    for each in _ALL:
        try:
            if each in _OF_OUTPUTS and id_checks.ids_outside_vocabulary in found:
                raise NotRun("The model cannot run on ids outside its vocabulary.")
            with attempted():
                problem = each(subject)
            if problem is None:
                passed.append(each.__name__)
            elif causes := [other.__name__ for other in _FOLLOWS_FROM.get(each, ()) if other in found]:
                raise NotRun(f"Its result would follow from {causes[0]}. Mend that, and check again.")
            else:
                found[each] = problem.finding(each.__name__)
        except NotApplicable as reason:
            not_applicable[each.__name__] = str(reason)
        except NotRun as reason:
            not_run[each.__name__] = str(reason)
    rows = sum(len(each.rows) or sum(len(side["input_ids"]) for side in each.sides) for each in subject.drawn)
    faults, noted = ([found[each] for each in found if (each in _NOTES) == is_note] for is_note in (False, True))
    batches = "1 batch" if len(subject.drawn) == 1 else f"{len(subject.drawn)} batches"
    return CheckResult(faults, noted, passed, not_run, f"{count(rows, 'row')} ({batches})", not_applicable)
