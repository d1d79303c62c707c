"""The experiment that finds a model which is shown its targets: change one in the inputs, and watch its prediction.

ids      The cat sat  on  the mat     ->     The cat sat  X   X   X
logits           ^ predict "on"                      ^ must be the same
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from hfpad.arrays.convert import to_numpy
from hfpad.arrays.ragged import Array
from hfpad.checking.findings import NotApplicable, Problem, percent, share
from hfpad.checking.reruns import model_inputs, outputs_at
from hfpad.checking.subject import Example, Subject
from hfpad.modeling.facts.model_facts import find_model
from hfpad.modeling.padding_free.flattening import shares_prefixes
from hfpad.modeling.probes.probe import ModelProbe
from hfpad.schema import IGNORE

_LINES = 4
_EXACT = 1e-5  # Two passes of the same shapes round alike, so in a sound model they do not differ at all.


@dataclass(frozen=True, eq=False)
class _Change:
    """A target whose prediction is watched, while it and the later `targets` of its example are changed."""

    example: Example
    targets: Array  # columns of the labels


def model_sees_its_targets(subject: Subject) -> Problem | None:
    if not subject.predicts_words:
        raise NotApplicable("The model predicts no tokens.")
    examples = [each for each in subject.as_trained(subject.telling_batch) if len(_target_columns(subject, each))]
    if not examples:
        raise NotApplicable("There are no targets.")
    inputs = model_inputs(subject, subject.telling_batch)
    key = "decoder_input_ids" if subject.has_decoder else "input_ids"
    offset = _offset(subject, examples, inputs.get(key))
    if offset is None:
        return None

    # One example of each line, so that none is changed by another's change. A single line takes two passes.
    by_line = [[each for each in examples if each.place == place] for place in {each.place for each in examples}]
    chosen = [each[len(each) // 2] for each in by_line[:_LINES]]
    changes = []
    for number, example in enumerate(chosen if len(chosen) > 1 else chosen * 2):
        columns = _target_columns(subject, example)
        if key in inputs:
            shown = _is_shown(example, columns, inputs[key], offset)
            columns = columns[shown] if shown.any() else columns
        changes.append(_Change(example, columns[len(columns) // 2 * (number % 2) :]))
    places = [(each.example.place, each.targets[:1] - subject.predicts_next) for each in changes]

    probe = ModelProbe(subject.model)
    with subject.passes.running(), probe.borrowed():
        before: list[torch.Tensor] = []

        def unchanged() -> torch.Tensor:
            before.append(torch.cat(outputs_at(subject, inputs, places)))
            return before[-1]

        def changed(numbers: Sequence[int]) -> list[torch.Tensor]:
            other = _with_changes(subject, inputs, key, offset, [changes[number] for number in numbers])
            return probe.run(lambda: outputs_at(subject, other, [places[number] for number in numbers]))

        reference = probe.compare([unchanged])
        after = torch.cat(changed(range(len(changes))) if len(chosen) > 1 else changed([0]) + changed([1]))
        error = reference.difference(after)
        if error <= _EXACT or (not _rounds_alike(subject) and reference.is_rounding(error)):
            return None
    worst = changes[int((after - before[0]).float().abs().amax(-1).argmax())]
    example, column = worst.example, int(worst.targets[0])
    cause, stock_fix, hfpad_fix = _cause(subject, inputs, offset)
    if not (subject.predicts_next or subject.has_decoder):
        shown = np.concatenate([_is_shown(each, _target_columns(subject, each), inputs[key], 0) for each in examples])
        cause = f"{share(int(shown.sum()), len(shown), 'target')} are not masked in input_ids."
    return Problem(
        f"When the target {subject.token(example.line.token_labels[column])} of {example.name} and those after it are "
        f"changed in the model's inputs, its prediction moves by {percent(error)}. So the model can copy its targets, "
        f"and a low loss means nothing. {cause}",
        stock_fix,
        hfpad_fix,
        subject.quote(example),
    )


def _target_columns(subject: Subject, example: Example) -> Array:
    """The columns of an example's labels that are predicted from its own tokens, less those of images."""
    labels = example.line.token_labels
    columns = np.flatnonzero((labels != IGNORE) & ~np.isin(labels, list(subject.special.placeholders)))
    if subject.has_decoder:
        return columns
    return columns[(columns >= example.span.start + subject.predicts_next) & (columns < example.span.stop)]


def _is_shown(example: Example, columns: Array, ids: torch.Tensor, offset: int) -> Array:
    """Whether each of these targets is in the ids, so many columns after its label."""
    given, at = to_numpy(ids[example.place]), columns + offset
    return (at >= 0) & (at < len(given)) & (given[at.clip(0, len(given) - 1)] == example.line.token_labels[columns])


def _offset(subject: Subject, examples: Sequence[Example], ids: torch.Tensor | None) -> int | None:
    """How many columns after its label a target lies in the inputs. None if most are masked, as they should be."""
    usual = int(subject.has_decoder)
    if ids is None:  # The model makes its decoder's inputs from the labels.
        return usual
    columns = {each: _target_columns(subject, each) for each in examples}
    total = sum(map(len, columns.values()))
    generates = subject.predicts_next or subject.has_decoder
    for offset in (usual, usual - 1) if generates else (0,):
        shown = sum(int(_is_shown(each, columns[each], ids, offset).sum()) for each in examples)
        if shown > (total + math.sqrt(total)) / 2:  # more than half, and not by chance
            return offset
    return usual if generates else None


def _with_changes(
    subject: Subject, inputs: dict[str, Any], key: str, offset: int, changes: Sequence[_Change]
) -> dict[str, Any]:
    """The inputs with other tokens wherever these targets are: in the ids, and in labels that a decoder is fed."""
    words = np.concatenate([each.ids for each in subject.by_batch[subject.telling_batch]])
    words = np.setdiff1d(words, [*subject.special.others, *subject.special.placeholders])
    first, second = np.append(words, [1, 2])[:2].tolist()
    other = dict(inputs)
    for name, shift in {key: offset, "labels": 0}.items():
        if name in inputs:
            other[name] = values = inputs[name].clone()
            for change in changes:
                at = change.targets + shift
                cells = change.example.place, at[(at >= 0) & (at < values.shape[1])]
                values[cells] = torch.where(values[cells] == first, second, first).to(values.dtype)
    return other


def _rounds_alike(subject: Subject) -> bool:
    """Whether a token's arithmetic is the same whatever the others are. Routing, scaling and sharing change it."""
    inner = find_model(subject.model)
    has_experts = any("expert" in name for name, _ in subject.model.named_modules())
    return not (has_experts or getattr(inner, "is_quantized", False) or (inner and shares_prefixes(subject.model)))


def _cause(subject: Subject, inputs: dict[str, Any], offset: int) -> tuple[str, str, str]:
    """The likeliest cause, its fix in stock code, and its fix with hfpad."""
    config = getattr(find_model(subject.model), "config", None)
    if subject.has_decoder and offset < 1:
        return (
            "The decoder_input_ids are the labels, and not the labels moved one to the right.",
            "leave decoder_input_ids out, or make them with model.prepare_decoder_input_ids_from_labels(labels).",
            "tok.prepare(dataset, tasks.Seq2Seq(...)) makes the labels alone, and the model shifts them.",
        )
    if not (subject.predicts_next or subject.has_decoder):
        return (
            "",
            "mask the targets, as DataCollatorForLanguageModeling(tokenizer, mlm=True) does.",
            "tok.prepare(dataset, tasks.MaskedLM()) masks each batch anew.",
        )
    if offset < 0:
        return (
            "The loss compares each position's logits with that position's own token.",
            "shift in the loss: compare logits[:, :-1] with labels[:, 1:].",
            "hfpad.Trainer with no compute_loss takes the model's own loss, which shifts.",
        )
    if any("attention_mask" in name and getattr(value, "ndim", 0) > 2 for name, value in inputs.items()):
        return (
            "The batch brings its own attention mask, which the model uses as it is, and that mask is not causal.",
            "keep only the lower triangle of each example's block in the mask, as with torch.tril.",
            'hfpad.pack and Policy(padding=Padding("free")) keep examples apart with no mask of yours.',
        )
    if getattr(config, "is_decoder", None) is False and not subject.facts.is_decoder and not subject.has_decoder:
        return (
            f"This {subject.facts.name} attends both ways, since its config has is_decoder=False.",
            "load it with is_decoder=True; or train it as a masked language model.",
            "hfpad.Trainer refuses such a model.",
        )
    return (
        "Attention, or another layer, lets a position see those after it.",
        "keep attention causal over the targets: check the config, token_type_ids, and any layer of your own.",
        "tasks.Completion and tasks.Chat make rows for a causal model as it is loaded.",
    )
