"""Checks that a row's image or audio reaches the model, and that its placeholders are not taken for text."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from hfpad.checking.drawing import media_in
from hfpad.checking.findings import NotApplicable, Problem, share
from hfpad.checking.reruns import inputs_of_rows, model_inputs, outputs_at
from hfpad.checking.subject import Example, Subject
from hfpad.modeling.probes.probe import ModelProbe
from hfpad.schema import IGNORE

_COLUMNS = ("image", "images", "audio", "audios", "media_items")
_WATCHED = 8  # targets of an example
_PROCESSOR = "hfpad.PolicyProcessor(processor).prepare(dataset, tasks.Chat()) and its collator"
_NO_MEDIA = "There are no images or clips."


def placeholders_are_trained(subject: Subject) -> Problem | None:
    placeholders = list(subject.special.placeholders)
    holders = [each for each in subject.examples if np.isin(each.ids, placeholders).any()]
    if not holders:
        raise NotApplicable(_NO_MEDIA)
    examples = subject.as_trained(holders[0].drawn) if subject.has_own_loss else subject.examples
    targets = {each: subject.targets(each) for each in examples}
    trained = {each: int(np.isin(labels, placeholders).sum()) for each, labels in targets.items()}
    if not (total := sum(trained.values())):
        return None
    example = max(trained, key=trained.__getitem__)
    [number, *_] = np.intersect1d(targets[example], placeholders)
    return Problem(
        f"{share(total, sum(map(len, targets.values())), 'target')} are {subject.token(number)}, which only holds the "
        f"place of an image or a clip. The model learns to write it. Such as in {example.name}:",
        f"set labels[input_ids == {number}] = -100, or train the replies alone.",
        f"{_PROCESSOR} train the replies alone.",
        subject.quote(example),
    )


def image_is_lost(subject: Subject) -> Problem | None:
    """Change one row's image: the predictions of its targets must move."""
    takes_media = subject.special.placeholders or media_in(dict.fromkeys(subject.facts.inputs or (), torch.zeros(())))
    holders = [each for each in subject.examples if takes_media and _has_media(subject, each)]
    if not holders:
        raise NotApplicable(_NO_MEDIA)
    bare = [each for each in holders if not media_in(each.drawn.batch)]
    drawn = (bare or [each for each in holders if each.drawn is subject.telling_batch] or holders)[0].drawn
    inputs = model_inputs(subject, drawn)
    examples = [each for each in subject.at_model(drawn) if _has_media(subject, each)]
    example = examples[-1]
    if not media_in(inputs):
        return Problem(
            f"{example.name.capitalize()} has an image or a clip, but the model is called with only "
            f"{', '.join(name for name in inputs if torch.is_tensor(inputs[name]))}, so it never sees that:",
            "let the collator return all that the processor gives, and pass it on in any loss; keep the images' "
            "column with remove_unused_columns=False.",
            f"{_PROCESSOR} make the pixels for each batch.",
            subject.quote(example),
        )

    # In the dataset's row where that can be done, so that the collator is tried too.
    rows = [_with_images(row, _recoloured) if place == example.row else row for place, row in enumerate(drawn.given)]
    if example.row is not None and rows and _images_in(rows[example.row]):
        inputs, other = inputs_of_rows(subject, drawn.given), inputs_of_rows(subject, rows)
    else:
        # Zeros stay, since a model may know padding by them.
        other = inputs | {name: -each for name, each in media_in(inputs).items() if each.is_floating_point()}
    labels = example.line.token_labels
    columns = np.flatnonzero(labels != IGNORE) if len(labels) else np.arange(len(example.line.ids))
    if not subject.has_decoder:
        columns = columns[(columns > example.span.start) & (columns < example.span.stop)] - subject.predicts_next
    places = [(example.place, columns[-_WATCHED:] if len(columns) else np.array([example.span.stop - 1]))]
    probe = ModelProbe(subject.model)
    with subject.passes.running(), probe.borrowed():
        reference = probe.compare([lambda: outputs_at(subject, inputs, places)[0]])
        if reference.difference(probe.run(lambda: outputs_at(subject, other, places)[0])) > 0:
            return None
    return Problem(
        f"When the image or clip of {example.name} is changed, the predictions of its targets stay as they are. It "
        "reaches another row or none, comes after the targets, has no placeholders, or meets weights of zero:",
        "give the processor each row's own images in the rows' order, with a placeholder for each before the reply, "
        "and do not cut or mask those.",
        f"{_PROCESSOR} keep each image with its row.",
        subject.quote(example),
    )


def media_of(row: Mapping[str, Any]) -> list[Any]:
    """A row's images, or else what its columns for images and clips hold, in a form that can be compared."""
    return _images_in(row) or [
        repr(row[name]) for name in _COLUMNS if isinstance(row.get(name), str | list) and row[name]
    ]


def _has_media(subject: Subject, example: Example) -> bool:
    """Whether it has placeholders or its row an image. A model without placeholders has an image for every row."""
    placeholders = list(subject.special.placeholders)
    if np.isin(example.ids, placeholders).any() or (not placeholders and media_in(example.drawn.batch)):
        return True
    return len(example.line.spans) == 1 and bool(media_of(example.source))


def _images_in(row: Any) -> list[Any]:
    found: list[Any] = []
    _with_images(row, found.append)
    return found


def _with_images(value: Any, change: Callable[[Any], Any]) -> Any:
    """A row, with each of Pillow's images in it changed, also inside its messages."""
    if isinstance(value, dict):
        return {name: _with_images(each, change) for name, each in value.items()}
    if isinstance(value, list) and value and not isinstance(value[0], int | float):
        return [_with_images(each, change) for each in value]
    return change(value) if hasattr(value, "getpixel") else value


def _recoloured(image: Any) -> Any:
    return image.convert("RGB").point(lambda level: (level + 128) % 256)
