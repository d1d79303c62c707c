"""The setup under test, whether a Trainer or a loop, and the sample of its batches that all checks read."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from inspect import signature
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from hfpad import _compat
from hfpad.arrays.convert import to_numpy
from hfpad.arrays.ragged import Array
from hfpad.batches.layout import SEQ_LENGTHS
from hfpad.checking.chat_turns import TurnFinder
from hfpad.checking.display import plain
from hfpad.checking.drawing import Drawn, media_in
from hfpad.checking.findings import NotApplicable, NotRun
from hfpad.checking.lines import Line, read_lines, rows_of_batch, with_padding_of_rows
from hfpad.checking.marking import LabelKind, Marker, target_line
from hfpad.checking.passes import SOFT, Call, Passes, attempted
from hfpad.checking.special_ids import SpecialIds
from hfpad.data.foreign_rows import schema_of_head
from hfpad.modeling.facts.model_facts import ModelFacts, find_model
from hfpad.schema import IGNORE, Schema
from hfpad.training.restoring import LIBRARIES, package_of

_QUOTED_TOKENS = 36
_NEARLY_ALL = 0.9


@dataclass(frozen=True, eq=False)
class Example:
    """One sequence in one batch.

    Attributes:
        place: Which line of the batch it lies in.
        row: Its row's place among the batch's rows, if that can be told.
    """

    drawn: Drawn
    line: Line
    place: int
    span: slice
    row: int | None

    @property
    def ids(self) -> Array:
        return self.line.ids[self.span]

    @property
    def labels(self) -> Array:
        """One for each token, in a line that has such."""
        return self.line.token_labels[self.span]

    @property
    def source(self) -> Mapping[str, Any]:
        """Its row in the dataset; empty if that is unknown."""
        source = None if self.row is None else self.drawn.rows[self.row]
        return source if isinstance(source, Mapping) else {}

    @property
    def name(self) -> str:
        return "a row" if self.row is None else f"row {self.drawn.numbers[self.row]}"


@dataclass(frozen=True, eq=False)
class Subject:
    """What is checked.

    Attributes:
        model: With the user's wrappers.
        trainer: None for a loop.
        loader: torch's own kind.
    """

    model: torch.nn.Module
    trainer: Any
    loader: Any
    dataset: Any
    tokenizer: Any
    special: SpecialIds
    drawn: Sequence[Drawn]
    passes: Passes
    _calls: dict[Drawn, Call] = field(default_factory=dict)
    _trained: dict[Drawn, list[Example] | None] = field(default_factory=dict)

    @cached_property
    def inner(self) -> PreTrainedModel:
        """The transformers model."""
        if (inner := find_model(self.model)) is None:
            raise NotRun("The model holds no transformers model.")
        return inner

    @cached_property
    def facts(self) -> ModelFacts:
        return ModelFacts() if find_model(self.model) is None else ModelFacts.of(self.model)

    @cached_property
    def head(self) -> Schema:
        return schema_of_head(self.facts)

    @cached_property
    def is_causal(self) -> bool:
        """Whether it is trained on next tokens. For a model of the user's own, the labels tell."""
        if find_model(self.model) is not None:
            return self.head.loss == "next_tokens"
        pairs = [
            (each.ids, each.labels) for each in self.examples if each.line.labels is not None and len(each.ids) > 2
        ]
        fits = [((labels[:-1] == ids[:-1]) | (labels[:-1] == ids[1:]))[labels[:-1] != IGNORE] for ids, labels in pairs]
        return bool(fits) and np.concatenate(fits).mean() > _NEARLY_ALL

    @property
    def predicts_next(self) -> bool:
        """Whether a label is predicted from the column before it. After a learned prompt, even a row's first is."""
        return self.is_causal or schema_of_head(replace(self.facts, virtual_columns=0)).loss == "next_tokens"

    @cached_property
    def turns(self) -> TurnFinder:
        if self.tokenizer is None:
            raise NotRun("There is no tokenizer. Pass tokenizer=.")
        return TurnFinder(self.tokenizer)

    @property
    def has_decoder(self) -> bool:
        return "labels" in self.head.names_per("target_token")

    def takes(self, name: str) -> bool:
        """Whether the model's `forward` has this parameter. A wrapper of the user's may not pass on what it lacks."""
        is_passed_on = package_of(type(self.model)) in LIBRARIES or name in signature(self.model.forward).parameters
        return is_passed_on and name in (self.facts.inputs or ())

    @cached_property
    def loss_authors(self) -> set[str]:
        """The packages whose code makes the loss. Any but `LIBRARIES` may read labels in a way of its own."""
        holders = [] if self.trainer is None else [self.trainer, *type(self.trainer).__mro__]
        parts = [vars(holder).get("compute_loss") for holder in holders]
        parts += [
            getattr(self.trainer, "compute_loss_func", None),
            type(self.model),
            type(find_model(self.model) or self.model),
        ]
        return {package_of(part) for part in parts if part is not None}

    @property
    def has_own_loss(self) -> bool:
        """Whether the labels may be read otherwise than the model's own loss reads them."""
        return not self.loss_authors <= LIBRARIES or getattr(self.trainer, "label_smoother", None) is not None

    @cached_property
    def needs_labels(self) -> bool:
        """Whether the model is the user's own, and fails without labels since it always computes its loss."""
        inputs = self.call_for(self.telling_batch).inputs
        classes = (type(self.model), type(find_model(self.model) or self.model))
        if inputs.get("labels") is None or {*map(package_of, classes)} <= LIBRARIES:
            return False
        try:
            with attempted(), torch.no_grad():
                self.model(**{name: value for name, value in inputs.items() if name != "labels"})
        except NotRun:
            return True
        return False

    @property
    def is_generated(self) -> bool:
        """Whether the batches hold what the model has written, as GRPO's do."""
        return _compat.has_rollouts(self.trainer)

    @cached_property
    def has_pairs(self) -> bool:
        """Whether each row is a chosen and a rejected sequence."""
        names = {name for drawn in self.drawn[:1] for row in drawn.rows[:1] if isinstance(row, Mapping) for name in row}
        return all(any(side in str(name) for name in names) for side in ("chosen", "rejected"))

    @cached_property
    def examples(self) -> list[Example]:
        """Every sequence of every batch."""
        if not all(each.sides for each in self.drawn):
            raise NotRun("The batches have no tensor of input_ids.")
        if not (examples := [example for each in self.drawn for example in self._examples_in(each, each.sides)]):
            raise NotRun("The batches' attention masks hide every token.")
        return examples

    @cached_property
    def by_batch(self) -> dict[Drawn, list[Example]]:
        batches: dict[Drawn, list[Example]] = {}
        for example in self.examples:
            batches.setdefault(example.drawn, []).append(example)
        return batches

    @cached_property
    def telling_batch(self) -> Drawn:
        """The smallest of the batches that have most of what goes wrong: targets, packs, images and padding."""

        def rank(drawn: Drawn) -> tuple[int, ...]:
            lines = {each.line for each in self.by_batch[drawn]}
            has_targets = any((line.token_labels != IGNORE).any() for line in lines)
            is_packed, is_padded = len(lines) < len(self.by_batch[drawn]), not all(x.is_real.all() for x in lines)
            return has_targets, is_packed, bool(media_in(drawn.batch)), is_padded, -sum(len(x.ids) for x in lines)

        return max(self.by_batch, key=rank)

    def call_for(self, drawn: Drawn) -> Call:
        """What a training step on this batch calls the model with."""
        if drawn not in self._calls:
            self._calls[drawn] = self.passes.call_for(drawn.batch)
        return self._calls[drawn]

    def at_model(self, drawn: Drawn) -> list[Example]:
        """A batch's examples as the model gets them. They keep the batch's labels unless it gets others."""
        inputs, examples = self.call_for(drawn).inputs, self.by_batch[drawn]
        if "input_ids" not in inputs:
            raise NotRun("The batch's input_ids go by other names, and it is not known how they reach the model.")
        ids = [to_numpy(each["input_ids"]) for each in (inputs, *drawn.sides)]
        if (
            len(ids) == 2
            and np.array_equal(ids[0], ids[1])
            and not (self.has_own_loss and inputs.get("labels") is not None)
        ):
            return examples
        labels = {each.ids.tobytes(): each.labels for each in examples if each.line.labels is not None}
        examples = self._examples_in(drawn, [{name: value for name, value in inputs.items() if value is not None}])
        found = {each.line: np.full_like(each.line.ids, IGNORE) for each in examples if each.line.labels is None}
        for each in examples:
            if each.line in found and each.ids.tobytes() in labels:
                found[each.line][each.span] = labels[each.ids.tobytes()]
        return _relabelled(examples, {line: replace(line, labels=own) for line, own in found.items() if labels})

    def as_trained(self, drawn: Drawn) -> list[Example]:
        """A batch's examples at the model, with the labels that the loss trains, aligned as the model's own takes them.

        A loss of the user's own may shift, mask or ignore the labels, so it is asked. If it cannot tell, they stay.
        """
        return self.read_from_loss(drawn) or self.at_model(drawn)

    def read_from_loss(self, drawn: Drawn) -> list[Example] | None:
        """`as_trained`, or None if the loss is the model's own, or does not show what it trains."""
        if not self.has_own_loss:
            return None
        if drawn not in self._trained:
            self._trained[drawn] = self._read_from_loss(drawn)
        return self._trained[drawn]

    def _read_from_loss(self, drawn: Drawn) -> list[Example] | None:
        inputs, examples = self.call_for(drawn).inputs, self.at_model(drawn)
        names = ("decoder_input_ids", "labels") if self.has_decoder else ("input_ids",)
        shape = next((inputs[name].shape for name in names if inputs.get(name) is not None), ())
        has_tags = all(each.line.labels is not None for each in examples)
        if len(shape) != 2 or not (self.predicts_words or has_tags):
            return None
        if (trained := self.passes.trained_logits(drawn.batch, shape)) is None:
            return None
        if self.predicts_next:
            trained = np.pad(trained[:, :-1], ((0, 0), (1, 0)), constant_values=IGNORE)
        lines = {}
        for each in examples:
            own = trained[each.place]
            usual = each.line.ids if self.predicts_next else each.line.token_labels
            if len(usual) != len(own):
                usual = to_numpy(inputs["decoder_input_ids"][each.place].roll(-1))
            own = np.where((own == SOFT) | ((own != IGNORE) & (not self.predicts_words)), usual, own)
            lines[each.line] = replace(each.line, target=own) if self.has_decoder else replace(each.line, labels=own)
        return _relabelled(examples, lines)

    def _examples_in(self, drawn: Drawn, sides: Sequence[Mapping[str, Any]]) -> list[Example]:
        rows = [row for side in sides for row in rows_of_batch(side)]
        lines = read_lines(rows, self.special, has_decoder=self.has_decoder)
        lines = with_padding_of_rows(self._with_cuts_of_rows(lines, drawn.rows), drawn.rows)
        places = [(place, span) for place, line in enumerate(lines) for span in line.spans]
        owners = _owners([place for place, _ in places], len(lines), len(rows), drawn.rows)
        if self.has_pairs and len(places) == 2 * len(drawn.rows):  # also in one flat row
            owners = [*range(len(drawn.rows))] * 2
        return [
            Example(drawn, lines[place], place, span, row) for (place, span), row in zip(places, owners, strict=True)
        ]

    def _with_cuts_of_rows(self, lines: list[Line], rows: Sequence[Any]) -> list[Line]:
        """Where a batch marks no boundaries, the dataset's rows may know of some."""
        if any(line.cuts for line in lines) or not all(isinstance(row, Mapping) and "input_ids" in row for row in rows):
            return lines
        lengths = [row.get(SEQ_LENGTHS, [len(row["input_ids"])]) for row in rows]
        if len(lines) == 1 < len(rows):
            lengths = [np.concatenate([to_numpy(each) for each in lengths])]
        if len(lines) != len(lengths):
            return lines
        is_packed = getattr(getattr(self.trainer, "args", None), "packing", False)
        cut = []
        for line, parts in zip(lines, map(to_numpy, lengths), strict=True):
            cuts = parts.cumsum()[:-1] + line.is_real.argmax() if parts.sum() == line.is_real.sum() else parts[:0]
            if is_packed and SEQ_LENGTHS not in rows[0]:  # TRL's "wrapped" packing leaves only the EOS.
                cuts = np.flatnonzero(np.isin(line.ids, list(self.special.stops))[:-1] & line.is_real[1:]) + 1
            cut.append(replace(line, cuts=cuts.tolist()))
        return cut

    def targets(self, example: Example) -> Array:
        """An example's labels that a loss counts. An EOS that the mask leaves out may still be one."""
        line, span = example.line, example.span
        labels = line.target
        if line.labels is not None:
            ends_masked = span.stop < len(line.ids) and not line.is_real[span.stop]
            labels = line.labels[span.start + self.is_causal : span.stop + ends_masked]
        if labels is None:
            raise NotApplicable("The batches have no labels for tokens.")
        return labels[labels != IGNORE]

    def counted_labels(self, line: Line) -> Array:
        """All the labels of a line that a loss counts, also those at padding."""
        labels = line.token_labels[int(self.is_causal) :]
        return labels[labels != IGNORE]

    def quote(self, example: Example, *, whole_line: bool = False) -> str:
        """An example as `show` gives it, shortened."""
        line = example.line
        kind: LabelKind = "next_tokens" if self.is_causal else "tokens" if self.predicts_words else "tags"
        if line.target is not None and self.has_decoder and not whole_line:
            line = target_line(line.target, self.special)
        elif len(line.spans) > 1 and not whole_line:
            part = {name: getattr(line, name) for name in ("ids", "is_real", "is_attended", "labels")}
            line = Line(**{name: values[example.span] for name, values in part.items() if values is not None})
        return plain(Marker(self.tokenizer, kind, width=_QUOTED_TOKENS).pieces(line))

    def token(self, number: int) -> str:
        name = self.tokenizer is not None and number >= 0 and self.tokenizer.convert_ids_to_tokens(int(number))
        return f"{name!r} (id {number})" if name else f"id {number}"

    @cached_property
    def predicts_words(self) -> bool:
        """Whether labels are token ids, and not classes."""
        inner = find_model(self.model)
        return self.is_causal or (inner is not None and inner.get_output_embeddings() is not None)


def _relabelled(examples: Sequence[Example], lines: Mapping[Line, Line]) -> list[Example]:
    return [replace(each, line=lines.get(each.line, each.line)) for each in examples]


def _owners(places: list[int], lines: int, batch_rows: int, rows: Sequence[Any]) -> Sequence[int | None]:
    """For each sequence, the dataset's row that it came from. `places` has each one's line."""
    sizes = [len(row[SEQ_LENGTHS]) if isinstance(row, Mapping) and SEQ_LENGTHS in row else 1 for row in rows]
    if rows and sum(sizes) == len(places):
        return np.repeat(np.arange(len(rows)), sizes).tolist()
    if rows and batch_rows % len(rows) == 0:  # A preference collator gives all chosen rows, then all rejected ones.
        return [place // (lines // batch_rows) % len(rows) for place in places]
    return [None] * len(places)
