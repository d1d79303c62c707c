"""Comparing what is trained with what the dataset holds: its own labels, its replies, and the sides of its pairs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from hfpad.arrays.convert import to_numpy
from hfpad.arrays.ragged import Array
from hfpad.checking.chat_turns import Exchange
from hfpad.checking.findings import NotApplicable, NotRun, Problem, share
from hfpad.checking.lines import Line, read_lines
from hfpad.checking.subject import Example, Subject
from hfpad.collating.columns import is_sequence
from hfpad.data.foreign_rows import TARGET_MASKS, label_column
from hfpad.errors import cite
from hfpad.schema import IGNORE

_CHATS = 128  # that are decoded
_FEW = 0.1  # So many pairs may be the same in the dataset itself.
_KEEPS = "data_collator=hfpad.Collator(tok) pads the labels that rows have, and changes none."


def labels_overwritten(subject: Subject) -> Problem | None:
    """Labels that reach the loss and are not the dataset's own. Hiding more tokens is no fault, nor is renumbering."""
    if subject.is_generated or not any(_has_labels(subject, each.source) for each in subject.examples):
        raise NotApplicable("The dataset has no labels of its own.")
    examples = _trained_examples(subject)
    if examples[0].line.label is not None:
        return _classes_changed(subject, list(_with_classes(subject)))
    pairs = [(each, own) for each in examples if (own := _own_labels(subject, each)) is not None]
    if not pairs and any(_stored(subject, each) for each in examples):
        raise NotRun("The batches' tokens cannot be found in the dataset's rows, so their labels cannot be compared.")
    if not pairs:
        raise NotApplicable("The collator makes the tokens, and the labels with them.")
    if not subject.predicts_words:
        by_tag = [(each, *both) for each, own in pairs for both in zip(own.tolist(), each.labels.tolist(), strict=True)]
        return _classes_changed(subject, by_tag)

    hidden = {
        each: int(((own == IGNORE) & (each.labels != IGNORE))[1:].sum())
        for each, own in pairs
        if not subject.has_decoder
    }
    changed = [each for each, own in pairs if hidden.get(each) or _has_other_words(subject, each, own)]
    if not changed:
        return None
    example = changed[0]
    what = f"{hidden[example]:,} tokens that it hides are trained" if hidden.get(example) else "it has other targets"
    return Problem(
        f"In {share(len(changed), len(pairs))} the labels that reach the loss are not the dataset's. In "
        f"{example.name}, {what}:",
        "pad the dataset's labels with DataCollatorForSeq2Seq, and let the loss read them. "
        "DataCollatorForLanguageModeling replaces them with a copy of input_ids.",
        _KEEPS,
        subject.quote(example),
    )


def _trained_examples(subject: Subject) -> Sequence[Example]:
    """All that were drawn; or under a loss of the user's own, which must be asked, those of one batch."""
    has_tokens = subject.examples[0].line.label is None
    return subject.as_trained(subject.telling_batch) if subject.has_own_loss and has_tokens else subject.examples


def _has_labels(subject: Subject, row: Mapping[str, Any]) -> bool:
    reads_masks = getattr(subject.trainer, "completion_only_loss", True) is not False
    return row.get(label_column(row) or "") is not None or (reads_masks and any(name in row for name in TARGET_MASKS))


def _stored(subject: Subject, example: Example) -> Line | None:
    """An example's row in the dataset, if it has tokens and labels for tokens."""
    row = example.source
    if row.get("input_ids") is None or not _has_labels(subject, row):
        return None
    names = ("input_ids", label_column(row) or "", *TARGET_MASKS)
    lines = read_lines(
        [{name: row[name] for name in names if name in row}], subject.special, has_decoder=subject.has_decoder
    )
    return lines[0] if (lines[0].target if subject.has_decoder else lines[0].labels) is not None else None


def _own_labels(subject: Subject, example: Example) -> Array | None:
    """The dataset's labels for an example's tokens, which may be a part of its row, masked, or more than it."""
    stored = _stored(subject, example)
    if stored is None or not len(example.line.token_labels):
        return None
    labels = stored.token_labels
    if subject.has_decoder:
        return labels
    is_target = labels[:-1] != IGNORE
    if subject.has_own_loss and subject.predicts_next and (labels[:-1] == stored.ids[1:])[is_target].all():
        labels = np.append(IGNORE, labels[:-1]) if is_target.any() else labels  # for a loss that does not shift
    # Sequences of one pack may be the same, so each is looked for where it would be.
    before = sum(len(each.ids) for each in _earlier(subject, example))
    unmasked = np.where(example.labels == IGNORE, example.ids, example.labels)
    for ids in (example.ids, unmasked):
        if (start := _find(stored.ids, ids, before)) is not None:
            return labels[start : start + len(ids)]
        if (start := _find(ids, stored.ids, 0)) is not None:
            return np.concatenate([example.labels[:start], labels, example.labels[start + len(labels) :]])
    return labels if len(labels) == len(example.ids) else None


def _earlier(subject: Subject, example: Example) -> Iterator[Example]:
    """The sequences of its row that come before it in the batch."""
    place = (example.place, example.span.start)
    return (x for x in subject.by_batch[example.drawn] if x.row == example.row and (x.place, x.span.start) < place)


def _find(whole: Array, part: Array, likely: int) -> int | None:
    if np.array_equal(whole[likely : likely + len(part)], part):
        return likely
    starts = np.flatnonzero(whole[: max(len(whole) - len(part) + 1, 0)] == part[0]) if len(part) else ()
    return next((int(start) for start in starts if np.array_equal(whole[start : start + len(part)], part)), None)


def _has_other_words(subject: Subject, example: Example, own: Array) -> bool:
    if not subject.has_decoder:
        return bool(((own != example.labels) & (own != IGNORE) & (example.labels != IGNORE))[1:].any())
    first, second = (each[(each != IGNORE) & (each != subject.special.pad)] for each in (own, subject.targets(example)))
    short, long = sorted((first, second), key=len)
    return len(short) > 1 and _find(long, short[:-1], 0) is None  # A cut may have put EOS at its end.


def _with_classes(subject: Subject) -> Iterator[tuple[Example, Any, Any]]:
    """Each example with the class that the dataset gives its tokens, and with the one that it is trained on."""
    for drawn, examples in subject.by_batch.items():
        rows = [row for row in drawn.rows if isinstance(row, Mapping)]
        for example in examples:
            # A collator may have put the rows in another order.
            own = next((row for row in (example.source, *rows) if _holds(row, example)), example.source)
            label = own.get(label_column(own) or "")
            label = label if label is None or isinstance(label, str) else to_numpy(label).tolist()
            if isinstance(label, int | str) and isinstance(example.line.label, int):
                yield example, label, example.line.label


def _holds(row: Mapping[str, Any], example: Example) -> bool:
    ids = row.get("input_ids", ())
    return len(ids) > 0 and not is_sequence(ids[0]) and np.array_equal(to_numpy(ids)[: len(example.ids)], example.ids)


def _classes_changed(subject: Subject, labels: Sequence[tuple[Example, Any, Any]]) -> Problem | None:
    """One class of the dataset that becomes two, or several that all become one."""
    becomes: dict[Any, dict[Any, Example]] = defaultdict(dict)
    for example, own, trained in labels:
        if trained != IGNORE:
            becomes[own].setdefault(trained, example)
    if not becomes:
        raise NotApplicable("The dataset's labels are no classes.")
    is_one = len(becomes) > 1 and len({trained for each in becomes.values() for trained in each}) == 1
    changed = [
        (own, trained, example)
        for own, each in becomes.items()
        for trained, example in each.items()
        if own != trained and (is_one or len(each) > 1 or own == IGNORE)
    ]
    if not changed:
        return None
    own, trained, example = changed[0]
    return Problem(
        f"The labels that reach the loss are not the dataset's: {cite(own)} there becomes "
        f"{' or '.join(map(str, becomes[own]))}. It is {trained} in {example.name}:",
        "keep each label with its row and its token: sort, cut and pad the labels just as the ids.",
        _KEEPS,
        subject.quote(example),
    )


def wrong_turns_trained(subject: Subject) -> Problem | None:
    """Chats in which a user's turn is trained and no reply, or in which the replies are trained from their middle."""
    chats = {
        each: turns for each, turns in read_chats(subject).items() if any(len(each.ids[x.reply]) > 2 for x in turns)
    }
    wrong = [
        each
        for each, turns in chats.items()
        if any(count_trained(each, turn.prompt) > 1 for turn in turns)
        and not any(count_trained(each, slice(turn.reply.start, turn.reply.stop - 2)) for turn in turns)
    ]
    what = "a user's turn is trained, and no reply"
    if not wrong:
        # What every reply begins with may be a part of the prompt, as a prefill is.
        starts = {each: start for each, turns in chats.items() if (start := _hidden_start(subject, each, turns))}
        if len(starts) <= len(chats) / 2 or len({start[0] for start in starts.values()}) < 2:
            return None
        wrong, what = list(starts), "the first tokens of a reply are not trained, though the rest of it is"
    return Problem(
        f"In {share(len(wrong), len(chats), 'chat')} {what}. Such as {wrong[0].name}:",
        "set the labels of all but the replies to -100, and find those in the very tokens that are trained on; in TRL, "
        "use prompt and completion columns, or assistant_only_loss=True.",
        "tasks.Chat finds the replies by the chat template.",
        subject.quote(wrong[0]),
    )


def read_chats(subject: Subject) -> dict[Example, list[Exchange]]:
    """The exchanges of the first examples that have targets."""
    if not subject.predicts_next:
        raise NotApplicable("The model is no causal language model.")
    if subject.is_generated:
        raise NotApplicable("The targets are the model's own completions.")
    examples = [each for each in _trained_examples(subject)[:_CHATS] if len(subject.targets(each))]
    if not examples:
        raise NotApplicable("There are no targets.")
    if subject.tokenizer is None and all(len(subject.targets(each)) >= len(each.ids) - 2 for each in examples):
        raise NotApplicable("Whole texts are trained.")
    chats = {each: turns for each in examples if (turns := subject.turns.exchanges(each.ids, each.source))}
    if not chats:
        raise NotApplicable("The rows have no chat turns and no column of prompts.")
    return chats


def count_trained(example: Example, tokens: slice) -> int:
    return int((example.labels[tokens] != IGNORE).sum())


def _hidden_start(subject: Subject, example: Example, turns: Sequence[Exchange]) -> list[int]:
    """The tokens that a trained reply has before its first target, unless those are reasoning or other markup."""
    for turn in turns:
        targets = np.flatnonzero(example.labels[turn.reply] != IGNORE)
        ids = example.ids[turn.reply][: targets[0] if len(targets) else 0].tolist()
        if turn.is_exact and ids and not {"<", "["} & set(subject.tokenizer.decode(ids)):
            return ids
    return []


def pair_is_identical(subject: Subject) -> Problem | None:
    """The two sides of a pair, or all the choices of a question, that are the same tokens in the batch."""
    rows: dict[Any, list[Example]] = defaultdict(list)
    for each in subject.examples:
        has_choices = each.drawn.sides[0]["input_ids"].ndim == 3
        if each.row is not None and (subject.has_pairs or has_choices or len(each.drawn.sides) > 1):
            rows[each.drawn, each.row].append(each)
    pairs = [sides for sides in rows.values() if len(sides) > 1]
    if not pairs:
        raise NotApplicable("The rows are no pairs.")
    longest = max(len(each.ids) for each in subject.examples)
    same = [first for first, *others in pairs if all(_are_the_same(first, each) for each in others)]
    cut = [each for each in same if _was_cut(subject, each, longest)]
    if not cut and not (subject.has_pairs and len(same) > _FEW * len(pairs)):
        return None
    example = (cut or same)[0]
    return Problem(
        f"In {share(len(same), len(pairs), 'row')} the sides that are compared are the same tokens, so there is "
        f"nothing to learn from them. "
        + (
            f"What differs was cut off, at {len(example.ids):,} tokens in"
            if cut
            else "They are so in the dataset, as in"
        )
        + f" {example.name}:",
        "raise max_length, or cut the beginning that they share; drop the rows whose sides are the same.",
        "hfpad.length_report shows what each limit loses.",
        subject.quote(example),
    )


def _are_the_same(first: Example, second: Example) -> bool:
    targets = (each.line.token_labels[each.line.token_labels != IGNORE] for each in (first, second))
    return np.array_equal(first.ids, second.ids) and (first.line.target is None or np.array_equal(*targets))


def _was_cut(subject: Subject, example: Example, longest: int) -> bool:
    """Whether sides that are the same differ in the dataset; or, where it has only their tokens, fill the limit."""
    row, is_full = example.source, len(example.ids) == longest
    if not subject.has_pairs:  # Some losses want one text twice.
        texts = [value for value in row.values() if isinstance(value, str)]
        return is_full and (len(texts) < 2 or len(set(texts)) == len(texts))
    names = [(name, name.replace("chosen", "rejected")) for name in row if "chosen" in name]
    return any(repr(row[name]) != repr(row.get(other)) for name, other in names) or (is_full and "chosen" not in row)
