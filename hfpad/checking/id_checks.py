"""Checks of what the ids and the class labels stand for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from hfpad.arrays.convert import to_numpy
from hfpad.checking.findings import NotApplicable, NotRun, Problem, share
from hfpad.checking.subject import Example, Subject
from hfpad.data.record import find_record
from hfpad.errors import cite
from hfpad.modeling.facts.heads import Classifier
from hfpad.modeling.facts.model_facts import find_model
from hfpad.modeling.pad_token import embedding_rows
from hfpad.schema import IGNORE
from hfpad.training.labels import label_names_of
from hfpad.training.trainer import TrainerMixin

_FEW = 0.1  # Where BOS is also EOS, so many rows may begin with two because a document was empty.


def ids_outside_vocabulary(subject: Subject) -> Problem | None:
    """An id that the model has no embedding for, or a label that it has no logit for."""
    examples, inner = subject.examples, find_model(subject.model)
    tables = (each.num_embeddings for each in subject.model.modules() if isinstance(each, torch.nn.Embedding))
    if (size := max(tables, default=None) if inner is None else embedding_rows(inner)) is None:
        raise NotApplicable("The model has no table of embeddings.")
    found: list[tuple[Example, str, int]] = []
    for example in examples:
        ids, labels = example.line.ids, example.line.token_labels
        ids = ids[~np.isin(ids, list(subject.special.placeholders))] if subject.special.placeholders else ids
        if subject.predicts_words and not subject.has_own_loss:
            logits = getattr(subject.inner.get_output_embeddings(), "out_features", size)
            found += [(example, "labels", bad) for bad in labels[_is_outside(labels, logits) & (labels != IGNORE)][:1]]
        found += [(example, "input_ids", bad) for bad in ids[_is_outside(ids, size)][:1]]
    if not found:
        return None
    example, column, number = next((each for each in found if each[1] == "input_ids"), found[0])
    known = f", and the tokenizer has {len(subject.tokenizer):,} tokens" if subject.tokenizer is not None else ""
    evidence = (
        f"The {column} of {example.name} hold {subject.token(number)}. The model has {size:,} embeddings{known}. "
        f"{share(len({each[0] for each in found}), len(examples))} are affected."
    )
    quote = subject.quote(example, whole_line=True)
    if number < 0:
        return Problem(evidence, "pad ids with the pad id, and labels with -100.", "hfpad.Collator(tok) does.", quote)
    return Problem(
        evidence,
        "use the model's own tokenizer; after adding tokens, call model.resize_token_embeddings(len(tokenizer)).",
        'for a new pad token, Policy(pad_token=PadToken("add")) and tok.configure(model) add the embedding.',
        quote,
    )


def double_bos(subject: Subject) -> Problem | None:
    """A chat template's text that was tokenized with special tokens; or a reply that was, apart from its prompt."""
    special, examples = subject.special, subject.examples
    repeats = (len(each.ids) > 2 and each.ids[0] == each.ids[1] for each in examples)
    if subject.tokenizer is None and not special.first and any(repeats):
        raise NotRun("There is no tokenizer. Pass tokenizer=.")
    starts = [each for each in examples if len(each.ids) > 2 and each.ids[0] in special.first]
    starts = [each for each in starts if each.ids[0] != special.pad or not each.line.has_visible_padding]
    doubled, where = [each for each in starts if each.ids[1] == each.ids[0]], "begin with {} twice"
    if not doubled and subject.is_causal and _adds_bos(subject):
        doubled, where = list(filter(_reply_has_bos, starts)), "have {} again where the reply begins"
    if len(doubled) <= _FEW * len(examples) * bool(special.first & special.stops):
        return None
    return Problem(
        f"{share(len(doubled), len(examples))} {where.format(subject.token(doubled[0].ids[0]))}, "
        f"such as {doubled[0].name}:",
        "tokenize with add_special_tokens=False what has its special tokens already, as a chat template's text has, "
        "and what is joined to a prompt.",
        "tasks.Chat and tasks.Completion take the messages or the two texts, and add one.",
        subject.quote(doubled[0], whole_line=True),
    )


def _adds_bos(subject: Subject) -> bool:
    """Whether the tokenizer adds one itself. If not, its BOS may be what begins each turn of a chat."""
    return subject.tokenizer is not None and subject.tokenizer("a")["input_ids"][0] in subject.special.first


def _reply_has_bos(example: Example) -> bool:
    first = np.flatnonzero(example.labels != IGNORE)[:1]
    return bool(first.any() and example.ids[first] == example.ids[0])


def label_names_disagree(subject: Subject) -> Problem | None:
    """A class id that means one thing in a dataset, and another to the model or in a second dataset."""
    head = Classifier.of(subject.model)
    if head is None or len(head.names) < 2 or head.config.problem_type == "regression":
        raise NotApplicable("The model is no classifier.")
    evidence, number = next(_disagreements(subject, head), ("", 0))
    if not evidence:
        return None
    counts = _class_ids(subject)
    holders = (each for each in subject.examples if each.line.label == number or number in each.line.token_labels)
    example = next(holders, subject.examples[0])
    uses = f"{share(counts[number], counts.total(), 'label')} are {number}, such as in" if counts[number] else "Here is"
    return Problem(
        f"{evidence} {uses} {example.name}:",
        "give every split one ClassLabel, and load the model with its names as id2label and label2id; to keep a "
        'trained head, call dataset.align_labels_with_mapping(model.config.label2id, "label").',
        "tok.prepare on all splits at once, then hfpad.Trainer, which matches labels to the model by name.",
        subject.quote(example),
    )


def _disagreements(subject: Subject, head: Classifier) -> Iterator[tuple[str, int]]:
    """Each in words, with the class id that shows it."""
    config, own, names = head.config, head.names, _names_in_force(subject, subject.dataset)
    if not subject.has_own_loss:
        for bad in filter(lambda number: _is_outside(number, len(own)), _class_ids(subject)):
            yield f"The model has the classes 0 to {len(own) - 1}, and no {bad}.", bad
    for name, number in (config.label2id or {}).items():
        if name in own and own.index(name) != int(number):
            ids = f"the id {number}, and its id2label {own.index(name)}"
            yield f"The model's label2id gives {cite(name)} {ids}.", int(number)
    if names and len(names) != len(own) and (any(own) or len(names) > len(own)) and not subject.has_own_loss:
        listed = cite(list(config.id2label.values()))
        yield f"The dataset has {len(names)} labels, {cite(names)}, and the model {len(own)}, {listed}.", 0
    yield from _moved(names, own, "the dataset", "the model")
    others = getattr(subject.trainer, "eval_dataset", None)
    for other in others.values() if isinstance(others, Mapping) else [others]:
        yield from _moved(names or own, _names_in_force(subject, other), "training", "the evaluation set")
    if not names and not isinstance(subject.trainer, TrainerMixin):
        raise NotApplicable("The dataset does not name its labels; their ids fit the model.")
    if any(own) and names and not any(_is_same(name, other) for name in names for other in own):
        raise NotApplicable(f"The dataset's labels, {cite(names)}, share no name with the model's, {cite(own)}.")


def _names_in_force(subject: Subject, dataset: Any) -> Sequence[str | None]:
    """A dataset's label names; none if hfpad's Trainer gives its labels the model's ids."""
    if dataset is None or (isinstance(subject.trainer, TrainerMixin) and find_record(dataset)):
        return ()
    return label_names_of(dataset) or ()


def _moved(
    names: Sequence[str | None], others: Sequence[str | None], here: str, there: str
) -> Iterator[tuple[str, int]]:
    for number, name in enumerate(names):
        places = [place for place, other in enumerate(others) if _is_same(name, other)]
        if places and number not in places:
            yield (
                f"{cite(name)} has the id {number} in {here}, and {places[0]} in {there}: "
                f"{cite(list(names))} against {cite(list(others))}.",
                number,
            )


def _class_ids(subject: Subject) -> Counter[int]:
    """How often each is a label in the batches."""
    batches = (to_numpy(drawn.batch.get("labels", ())) for drawn in subject.drawn)
    return Counter(number for each in batches if each.dtype.kind in "iu" for number in each[each != IGNORE].tolist())


def _is_same(name: str | None, other: str | None) -> bool:
    """Whatever the case, and with "pos" for "positive"."""
    short, long = sorted((str(name).casefold(), str(other).casefold()), key=len)
    return None not in (name, other) and (
        short == long or (len(short) == 3 and short.isalpha() and long.startswith(short))
    )


def _is_outside(ids: Any, size: int) -> Any:
    return (ids < 0) | (ids >= size)
