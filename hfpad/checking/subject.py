"""The setup under test, whether a Trainer or a loop, and the sample of its batches that all checks read."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from hfpad import _compat
from hfpad.arrays.convert import to_numpy
from hfpad.arrays.ragged import Array
from hfpad.batches.layout import SEQ_LENGTHS
from hfpad.checking.display import plain
from hfpad.checking.drawing import Drawn
from hfpad.checking.findings import NotRun
from hfpad.checking.lines import Line, read_lines, rows_of_batch
from hfpad.checking.marking import LabelKind, Marker, target_line
from hfpad.checking.special_ids import SpecialIds
from hfpad.data.foreign_rows import schema_of_head
from hfpad.modeling.facts.model_facts import ModelFacts, find_model
from hfpad.modeling.model_state import input_device
from hfpad.schema import IGNORE, Schema
from hfpad.training.dry_run import step_losses
from hfpad.training.restoring import LIBRARIES, package_of

_QUOTED_TOKENS = 36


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
        trainer: None for a loop, which is taken to train on `model(**batch).loss`.
        loader: torch's own kind.
    """

    model: torch.nn.Module
    trainer: Any
    loader: Any
    dataset: Any
    tokenizer: Any
    special: SpecialIds
    drawn: Sequence[Drawn]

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

    @property
    def is_causal(self) -> bool:
        return self.head.loss == "next_tokens"

    @property
    def has_decoder(self) -> bool:
        return "labels" in self.head.names_per("target_token")

    def takes(self, name: str) -> bool:
        """Whether the model's `forward` has this parameter."""
        return name in (self.facts.inputs or ())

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
        return not self.loss_authors <= LIBRARIES

    @cached_property
    def examples(self) -> list[Example]:
        """Every sequence of every batch."""
        if not all(getattr(each.batch.get("input_ids"), "ndim", 0) > 1 for each in self.drawn):
            raise NotRun("The batches have no tensor of input_ids.")
        return [example for each in self.drawn for example in self.examples_in(each, each.batch)]

    @cached_property
    def by_batch(self) -> dict[Drawn, list[Example]]:
        batches: dict[Drawn, list[Example]] = {}
        for example in self.examples:
            batches.setdefault(example.drawn, []).append(example)
        return batches

    def examples_in(self, drawn: Drawn, batch: Mapping[str, Any]) -> list[Example]:
        rows = rows_of_batch(batch)
        lines = read_lines(rows, self.special, has_decoder=self.has_decoder)
        lines = self._with_cuts_of_rows(lines, drawn.rows)
        places = [(place, span) for place, line in enumerate(lines) for span in line.spans]
        owners = _owners([place for place, _ in places], len(lines), len(rows), drawn.rows)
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
            raise NotRun("The batches have no labels for tokens.")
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
        return inner is not None and inner.get_output_embeddings() is not None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """For a check that runs the model. In float32 where the weights are, so that rounding hides nothing."""
        trainer = self.trainer
        if trainer and (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled):
            raise NotRun("The model is sharded. Run the check once without FSDP or DeepSpeed.")
        needs_half = "flash" in str(_compat.attention_of(getattr(find_model(self.model), "config", None)))
        device = input_device(self.model).type
        is_single = needs_half and next(self.model.parameters()).dtype == torch.float32
        with torch.autocast(device, torch.bfloat16) if is_single else contextlib.nullcontext():
            yield

    def losses(self, micro_batches: Sequence[Mapping[str, Any]]) -> list[float]:
        """What each micro-batch adds to the loss of a step."""
        if self.trainer and self.trainer.args.world_size > 1:
            raise NotRun("A step's loss involves all ranks. Run the check once in a single process.")
        with self.running():
            if self.trainer:
                return step_losses(self.trainer, micro_batches, is_plain=self.has_own_loss)
            return [float(self.model(**on_device(batch, self.model)).loss) for batch in micro_batches]


def on_device(batch: Mapping[str, Any], model: torch.nn.Module) -> dict[str, Any]:
    device = input_device(model)
    return {name: value.to(device) if torch.is_tensor(value) else value for name, value in batch.items()}


def _owners(places: list[int], lines: int, batch_rows: int, rows: Sequence[Any]) -> Sequence[int | None]:
    """For each sequence, the dataset's row that it came from. `places` has each one's line."""
    sizes = [len(row[SEQ_LENGTHS]) if isinstance(row, Mapping) and SEQ_LENGTHS in row else 1 for row in rows]
    if rows and sum(sizes) == len(places):
        return np.repeat(np.arange(len(rows)), sizes).tolist()
    if rows and batch_rows % len(rows) == 0:  # A preference collator gives all chosen rows, then all rejected ones.
        return [place // (lines // batch_rows) % len(rows) for place in places]
    return [None] * len(places)
