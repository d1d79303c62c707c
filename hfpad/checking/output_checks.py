"""Checks that an example gives the same outputs in its batch as alone."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from hfpad.checking.findings import NotApplicable, Problem, percent, share
from hfpad.checking.reruns import Rerun, rerun
from hfpad.checking.subject import Example, Subject
from hfpad.errors import count
from hfpad.schema import IGNORE

_BATCHES = 2
_NEARLY_ALL = 0.9
_COLLATOR = "data_collator=hfpad.Collator(tok)"


def padding_changes_output(subject: Subject) -> Problem | None:
    """Rows of one example each, from the batches with most padding."""

    def padding(examples: Sequence[Example]) -> float:
        return max(1 - each.line.is_real.mean() if len(each.line.spans) == 1 else -1 for each in examples)

    worst = _worst(subject, padding, is_shared=False)
    if worst is None:
        return None
    example, line = worst.example, worst.example.line
    padding_tokens, side = int((~line.is_real).sum()), "left" if example.span.start else "right"
    where = f"With {count(padding_tokens, 'token')} of padding on the {side}" if padding_tokens else "In its batch"
    cause, stock_fix, hfpad_fix = _cause(subject, worst)
    quote = subject.quote(example, whole_line=True)
    return Problem(f"{where}, {example.name} {_size(worst)}. {cause}", stock_fix, hfpad_fix, quote)


def _cause(subject: Subject, worst: Rerun) -> tuple[str, str, str]:
    """The likeliest cause, its fix in stock code, and its fix with hfpad."""
    example, facts, pad = worst.example, subject.facts, subject.special.pad
    line, right = example.line, 'pad on the right, with tokenizer.padding_side = "right"'
    if worst.is_unmasked:
        fix = "give the model an attention_mask that is 0 at padding: keep that column, and pass it on in any loss."
        ours = "tok.prepare(dataset, task) makes rows with no padding, and hfpad.Trainer masks what it adds."
        return "No attention mask hides the padding from the model.", fix, ours
    if not line.is_real[example.span].all():
        fix = "make the attention mask from the rows' lengths, not with input_ids != pad_token_id."
        return "The attention mask hides tokens inside the text.", fix, f"{_COLLATOR} does that."
    if facts.skips_pad_id and (own := subject.inner.config.get_text_config().pad_token_id) != pad:
        cause = f"The head finds the last token by the config's pad id, {own}, and the rows are padded with {pad}."
        return cause, "set model.config.pad_token_id = tokenizer.pad_token_id.", "tok.configure(model) sets it."
    if subject.has_decoder and line.target is not None and line.target[0] == IGNORE:
        return "Its labels are padded on the left.", f"{right}.", f"{_COLLATOR} pads labels on the right."
    if example.span.start and (objection := facts.objection("left")):
        return f"{facts.name} {objection}.", f"{right}.", "tok.configure(model) refuses a side that is wrong."
    if example.span.start and facts.positions == "supplied":
        cause = "Padding on the left shifts its positions, and no position ids undo that."
        fix = f"{right}; or pass position_ids = (attention_mask.cumsum(-1) - 1).clamp(min=0)."
        return cause, fix, f"{_COLLATOR} adds the position ids."
    cause = "The mask is right, so the position ids are wrong, or a layer lets padding or the other rows through."
    fix = "leave position_ids to the model, and check the axes in any layer of your own; else use batches of one row."
    return cause, fix, "tok.configure(model) measures both sides, and says which is exact."


def examples_see_each_other(subject: Subject) -> Problem | None:
    """Rows that hold several examples, from the batches with most of those."""
    later = [each for each in subject.examples if each.span.start > each.line.spans[0].start]
    worst = _worst(subject, lambda examples: sum(len(each.line.spans) > 1 for each in examples) - 1, is_shared=True)
    flat = 'Policy(padding=Padding("free")) with hfpad.Trainer, or hfpad.padding_free(model), keeps them apart.'
    if worst is not None:
        example = worst.example
        spans = example.line.spans
        return Problem(
            f"As sequence {spans.index(example.span) + 1} of {len(spans):,} in one row of the batch, {example.name} "
            f"{_size(worst)}. Nothing keeps attention or positions within each example:",
            'use attn_implementation="flash_attention_2", with position ids that restart and no attention_mask; on '
            "SDPA that also needs use_cache=False, and not every model honours it. Otherwise pad.",
            flat,
            subject.quote(example, whole_line=True),
        )
    crossed = [each for each in later if subject.is_causal and _first_is_target(each)]
    if not crossed and not later and _are_blocks_of_texts(subject):
        raise NotApplicable(
            "The rows are blocks of texts that were joined with no boundaries, so each text sees those before it. That "
            "is usual in pretraining; if they are separate examples, use hfpad.pack."
        )
    if not crossed:
        return None
    return Problem(
        f"In {share(len(crossed), len(subject.examples))} the first token is a target that is predicted from the "
        f"example before it, such as {crossed[0].name}:",
        "set the label of each example's first token to -100, as DataCollatorWithFlattening does.",
        flat,
        subject.quote(crossed[0], whole_line=True),
    )


def _are_blocks_of_texts(subject: Subject) -> bool:
    """Whether rows have one length, and some have a stop token before more text. Cut chats do too, but begin alike."""
    examples, stops = subject.examples, list(subject.special.stops)
    longest = max(len(each.ids) for each in examples)
    full = [each for each in examples if len(each.ids) == longest]
    is_joined = any(np.isin(each.ids[1:-2], stops).any() for each in full)
    is_joined &= len({int(each.ids[0]) for each in full}) > 1
    return subject.is_causal and is_joined and len(full) >= max(2, _NEARLY_ALL * len(examples))


def _first_is_target(example: Example) -> bool:
    return example.line.labels is not None and example.line.labels[example.span.start] != IGNORE


def _worst(subject: Subject, risk: Callable[[Sequence[Example]], float], *, is_shared: bool) -> Rerun | None:
    """The example that differs most, if any does, in the batches of highest risk. One below 0 is not run."""
    risks = {drawn: risk(examples) for drawn, examples in subject.by_batch.items()}
    for drawn in sorted(risks, key=risks.__getitem__, reverse=True)[:_BATCHES]:
        if risks[drawn] >= 0 and (differing := rerun(subject, drawn, is_shared=is_shared)):
            return max(differing, key=lambda each: each.error)
    return None


def _size(worst: Rerun) -> str:
    if worst.error == math.inf:
        return "gives NaN or infinity, which it does not alone"
    flipped = f", and {worst.flipped:.0%} of its top predictions change" * (worst.flipped > 0)
    return f"gives outputs that differ by {percent(worst.error)} from its outputs alone{flipped}"
