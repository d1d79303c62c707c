"""Notes: what is not wrong, but costs time or may not be meant."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np

from hfpad.arrays.ragged import Ragged
from hfpad.checking.drawing import media_in
from hfpad.checking.findings import NotApplicable, Problem, share
from hfpad.checking.label_checks import count_trained, read_chats
from hfpad.checking.media_checks import media_of
from hfpad.checking.subject import Example, Subject
from hfpad.data.record import find_record
from hfpad.errors import count
from hfpad.modeling.facts.model_facts import find_model
from hfpad.modeling.padding_free.flattening import is_padding_free, shares_prefixes
from hfpad.modeling.padding_free.mixers import find_mixers
from hfpad.planning.prefix_trees import count_computed, with_items_apart

_WORTH_SAVING = 0.15  # of a batch's tokens
_CUT_ROWS = 0.02


def padding_waste(subject: Subject) -> Problem | None:
    """The padding of the real batches, against that of the same rows sorted by length."""
    if subject.is_generated:
        raise NotApplicable("The targets are the model's own completions.")
    batches = [list({each.line for each in examples}) for examples in subject.by_batch.values()]
    if find_model(subject.model) and is_padding_free(subject.model) and not subject.is_causal:
        return None
    lengths = np.sort([line.is_real.sum() for lines in batches for line in lines])
    cells, size = sum(len(line.ids) for lines in batches for line in lines), max(map(len, batches))
    grouped = sum(int(part[-1]) * len(part) for part in np.split(lengths, range(size, len(lengths), size)))
    if grouped > (1 - _WORTH_SAVING) * cells:
        return None
    worst = max(subject.examples, key=lambda each: (~each.line.is_real).sum())
    is_fixed = len(batches) > 1 and len({len(line.ids) for lines in batches for line in lines}) == 1
    if getattr(getattr(subject.trainer, "args", None), "train_sampling_strategy", None) == "group_by_length":
        grouping = 'use smaller batches, or cut the longest rows: "group_by_length" sorts only parts of the data.'
    else:
        grouping = 'set train_sampling_strategy="group_by_length", which reorders predict() too.'
    return Problem(
        f"{1 - lengths.sum() / cells:.0%} of the tokens in these batches are padding. Grouped by length and padded to "
        f"the longest, it would be {1 - lengths.sum() / grouped:.0%}, "
        f"which saves {1 - grouped / cells:.0%} of all tokens. The most is in {worst.name}:",
        'pad each batch to its longest row, not to "max_length"; and ' * is_fixed + grouping,
        'hfpad.Trainer(..., max_tokens="auto") or hfpad.make_loader groups by length; Padding("free") pads nothing.',
        subject.quote(worst, whole_line=True),
    )


def shared_prefixes(subject: Subject) -> Problem | None:
    """Tokens that a batch computes more than once, because its examples begin alike, with the same images."""
    if not (subject.is_causal or subject.facts.is_decoder):
        raise NotApplicable("The model is no causal language model.")
    inner, facts = find_model(subject.model), subject.facts
    if inner is None or find_mixers(inner.get_decoder()) or facts.positions != "supplied" or facts.virtual_tokens:
        raise NotApplicable("A model of this kind, such as a hybrid, cannot share prefixes.")
    total, saved = sum(len(each.ids) for each in subject.examples), {}
    for drawn, examples in subject.by_batch.items():
        rows = _with_media_apart(subject, examples)
        saved[drawn] = len(rows.values) - count_computed(rows)
    if (savings := sum(saved.values())) < _WORTH_SAVING * total or shares_prefixes(subject.model):
        return None
    example = subject.by_batch[max(saved, key=saved.__getitem__)][0]
    return Problem(
        f"Examples of one batch begin alike. Computing each beginning once would save {savings / total:.0%} "
        f"of the tokens: {savings:,} of {total:,}. Such as {example.name}:",
        "shorten the prompt that they share; transformers computes it for every row.",
        "hfpad.padding_free(model, share_prefixes=True) computes it once, with the same gradient.",
        subject.quote(example),
    )


def _with_media_apart(subject: Subject, examples: Sequence[Example]) -> Ragged:
    """A batch's ids, with placeholders that are equal only in examples which are known to have the same images."""
    rows = Ragged.from_lengths(np.concatenate([each.ids for each in examples]), [len(each.ids) for each in examples])
    if not media_in(examples[0].drawn.batch):
        return rows
    media = [media_of(each.source) or each for each in examples]
    placeholders = sorted(subject.special.placeholders) or np.unique(rows.values).tolist()
    return with_items_apart(rows, [*map(media.index, media)], placeholders)


def rows_at_the_limit(subject: Subject) -> Problem | None:
    """More examples of exactly the greatest length than the lengths just below it explain."""
    if subject.is_generated:
        raise NotApplicable("The targets are the model's own completions.")
    examples, record = subject.examples, find_record(subject.dataset)
    if record and record.ledger and not record.ledger.rows_truncated:
        return None
    for noun, is_target in [("tokens", False), *[("target tokens", True)] * subject.has_decoder]:
        lengths = [len(subject.targets(each) if is_target else each.ids) for each in examples]
        counts, limit = Counter(lengths), max(lengths)
        cut = [each for each, length in zip(examples, lengths, strict=True) if length == limit]
        if subject.is_causal:
            cut = [each for each in cut if subject.special.stops.isdisjoint(each.ids[-2:].tolist())]
        is_round = limit % 4 == 0 or limit % 10 == 0 or len(cut) > len(examples) / 4
        if is_round and len(cut) > max(1, _CUT_ROWS * len(examples), 2 * max(counts[limit - 1], counts[limit - 2])):
            return Problem(
                f"{share(len(cut), len(examples))} have exactly {limit:,} {noun}, and none has more. They look cut, "
                f"such as {cut[0].name}:",
                "raise max_length, or keep the rest with return_overflowing_tokens=True.",
                "hfpad.length_report shows what each limit loses, and Policy(windows=Windows(...)) loses nothing.",
                subject.quote(cut[0], whole_line=not is_target),
            )
    return None


def prompt_is_trained(subject: Subject) -> Problem | None:
    """Targets in what a user would type, beside those in the replies."""
    chats = read_chats(subject)
    trained = {each: sum(count_trained(each, turn.prompt) for turn in turns) for each, turns in chats.items()}
    if sum(trained.values()) <= sum(len(each.ids[turn.prompt]) for each in chats for turn in chats[each]) / 4:
        return None
    total, example = sum(len(subject.targets(each)) for each in chats), max(chats, key=lambda each: trained[each] > 0)
    return Problem(
        f"In {count(len(chats), 'example')}, {sum(trained.values()) / total:.0%} of the targets are in the user's "
        f"turns: {sum(trained.values()):,} of {total:,}. Such as {example.name}:",
        "set the prompt's labels to -100; in TRL, use prompt and completion columns, or assistant_only_loss=True.",
        "tasks.Completion and tasks.Chat train on the replies alone.",
        subject.quote(example),
    )
