"""Checks of which tokens the loss counts."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hfpad.arrays.convert import to_numpy
from hfpad.checking.findings import NotApplicable, NotRun, Problem, share
from hfpad.checking.lines import Line
from hfpad.checking.subject import Example, Subject
from hfpad.errors import cite, count
from hfpad.schema import IGNORE

_NEARLY_ALL = 0.9
_WHOLE_TEXTS = 0.25  # With a smaller share of rows below the longest, the rows are blocks of running text.


def padding_is_trained(subject: Subject) -> Problem | None:
    """Labels at padding, or a first token that is predicted from the padding before it."""
    examples = list({each.line: each for each in subject.examples}.values())
    if all(each.line.labels is None and each.line.target is None and each.line.answer is None for each in examples):
        raise NotApplicable("The batches have no labels for tokens.")
    counts = [_trained_padding(subject, each.line) for each in examples]
    worst = examples[int(np.argmax(counts))]
    if max(counts) and worst.line.answer:
        return Problem(
            f"In {share(sum(counts), len(examples), 'row')} the answer points at padding, such as {worst.name}.",
            'pad on the right, with tokenizer.padding_side = "right".',
            "data_collator=hfpad.Collator(tok) moves the positions along with the tokens.",
            subject.quote(worst),
        )
    if max(counts) and all((each.line.ids[each.line.is_attended] == subject.special.pad).all() for each in examples):
        return Problem(
            f"The attention mask is 0 at the text and 1 at the padding, so no label is at a token that the model sees. "
            f"Here is {worst.name}:",
            "invert it: in transformers, unlike in torch's key_padding_mask, 1 marks the tokens to attend to.",
            "data_collator=hfpad.Collator(tok) makes the mask.",
            subject.quote(worst, whole_line=True),
        )
    if max(counts) and subject.has_own_loss:  # It may leave padding out by itself.
        examples = list({each.line: each for each in _as_the_loss_reads(subject, worst)}.values())
        counts = [_trained_padding(subject, each.line) for each in examples]
        worst = examples[int(np.argmax(counts))]
    if max(counts):
        labelled = sum(len(subject.counted_labels(each.line)) for each in examples)
        return Problem(
            f"{sum(counts) / labelled:.0%} of the labels that the loss counts are at padding: "
            f"{share(sum(counts), labelled, 'label')}. In {worst.name} there are {max(counts):,}:",
            "pad labels with -100, as DataCollatorForSeq2Seq and DataCollatorForTokenClassification do; for rows that "
            "are padded already, set labels[attention_mask == 0] = -100.",
            "data_collator=hfpad.Collator(tok) pads labels with -100, and takes off padding that a row's mask marks."
            if worst.line.target is None and not worst.line.has_visible_padding
            else "tok.prepare(dataset, task) makes rows with no padding, and each batch is then padded with -100.",
            subject.quote(worst),
        )
    examples = subject.examples
    follow = [each for each in examples if subject.is_causal and _is_predicted_from_padding(each)]
    if follow and subject.has_own_loss:
        examples = _as_the_loss_reads(subject, follow[0])
        follow = [*filter(_is_predicted_from_padding, examples)]
    if not follow:
        return None
    return Problem(
        f"In {share(len(follow), len(examples))} the first token is a target that is predicted from the "
        f"padding before it, so the loss depends on the batch. Such as {follow[0].name}:",
        'train with tokenizer.padding_side = "right", and keep the left for generation.',
        "data_collator=hfpad.Collator(tok) leaves that label out, on either side.",
        subject.quote(follow[0]),
    )


def _trained_padding(subject: Subject, line: Line) -> int:
    """Where the pad id is also EOS, the first one after a text that lacks it is a target like any other."""
    pad, pad_is_text = subject.special.pad, subject.special.pad_is_text
    if line.answer is not None:
        return int(any(0 <= column < len(line.ids) and not line.is_real[column] for column in line.answer))
    labels = line.token_labels
    is_real = line.is_real if line.labels is not None else labels != pad
    is_end = np.append(False, (is_real & (labels != pad))[:-1]) & (labels == pad) & pad_is_text
    return int(((labels != IGNORE) & ~is_real & ~is_end)[int(subject.is_causal) :].sum())


def _is_predicted_from_padding(example: Example) -> bool:
    line, start = example.line, example.span.start
    return line.labels is not None and start > 0 and not line.is_real[start - 1] and line.labels[start] != IGNORE


def _as_the_loss_reads(subject: Subject, example: Example) -> list[Example]:
    """The examples of a batch whose labels look wrong for the model's own loss, as the user's loss trains them."""
    examples = subject.read_from_loss(example.drawn)
    if examples is None and subject.call_for(example.drawn).inputs.get("labels") is None:
        raise NotRun("The labels would be wrong for the model's own loss, and yours does not show how it reads them.")
    return examples or subject.at_model(example.drawn)


def no_targets(subject: Subject) -> Problem | None:
    """Examples that teach nothing. A masked or tagged row may be one by chance, so there it takes nearly all."""
    examples = subject.examples
    if subject.is_generated:
        return _no_completion_counts(subject)
    if all(_has_no_labels(each.line) for each in examples):
        if not (subject.trainer and subject.head.loss and subject.loss_authors <= {"transformers", "peft", "hfpad"}):
            raise NotApplicable("The batches have no labels.")
        return Problem(
            f"The batches have no labels, only {cite(list(subject.drawn[0].batch))}, so the model gives no loss. "
            f"Here is {examples[0].name}:",
            'name the column "labels"; for a language model, use DataCollatorForLanguageModeling.',
            "tok.prepare(dataset, task) makes the labels.",
            subject.quote(examples[0]),
        )
    if all(_points_at_no_answer(each) for each in examples):
        return Problem(
            f"In all {count(len(examples), 'example')} the answer is the first token, which stands for no answer. "
            f"Such as {examples[0].name}:",
            "find each answer's tokens with char_to_token(row, character, sequence_index=1), and keep the context's "
            "end with return_overflowing_tokens=True.",
            "tasks.QuestionAnswering finds the tokens, and refuses an answer that is not where it is said to be.",
            subject.quote(examples[0]),
        )
    if subject.is_causal:  # A split may leave a single token, and TRL makes a sequence of a pack's padding.
        examples = [each for each in examples if len(each.ids) > 1 and (each.ids != subject.special.pad).any()]
    empty = [each for each in examples if each.line.answer is None and _is_untrained(subject, each)]
    generates = subject.is_causal or subject.has_decoder
    if len(empty) <= (0 if generates else _NEARLY_ALL * len(examples)):
        return None
    is_cut = len(empty[0].ids) == max(len(each.ids) for each in examples)
    cause = f"It has {len(empty[0].ids):,} tokens, as many as any, so its targets may have been cut off:"
    return Problem(
        f"{share(len(empty), len(examples))} have no label but -100, such as {empty[0].name}. {cause * is_cut}".strip(),
        "raise max_length so that the reply fits, or drop such rows; check that what marks the reply matches the text.",
        "tasks.Completion and tasks.Chat find the reply themselves, and cut the prompt before it.",
        subject.quote(empty[0], whole_line=subject.has_decoder),
    )


def _no_completion_counts(subject: Subject) -> Problem | None:
    """A Trainer that generates may mask some completions on purpose."""
    if any(len(subject.targets(each)) for each in subject.examples):
        return None
    return Problem(
        f"All {count(len(subject.examples), 'completion')} are masked, as those are that reach max_completion_length "
        f"under mask_truncated_completions. Such as that of {subject.examples[0].name}:",
        "raise max_completion_length, or set mask_truncated_completions=False.",
        "hfpad.generate(..., details=True) shows how long the model's completions are.",
        subject.quote(subject.examples[0]),
    )


def _has_no_labels(line: Line) -> bool:
    return all(part is None for part in (line.labels, line.target, line.label, line.answer))


def _points_at_no_answer(example: Example) -> bool:
    return example.line.answer == (example.span.start, example.span.start)


def _is_untrained(subject: Subject, example: Example) -> bool:
    return not len(subject.targets(example)) if example.line.label is None else example.line.label == IGNORE


def labels_shifted_twice(subject: Subject) -> Problem | None:
    """Labels that hold the next token already, for a loss that shifts them itself."""
    if not subject.is_causal:
        raise NotApplicable("The model is no causal language model.")
    examples = [each for each in subject.examples if len(subject.targets(each))]
    if not examples:
        raise NotApplicable("There are no targets.")
    ahead, total = _labels_ahead(examples)
    if subject.has_own_loss:
        is_ahead = ahead > _NEARLY_ALL * total
        trained = _as_the_loss_reads(subject, examples[0]) if is_ahead else subject.as_trained(subject.telling_batch)
        examples = [each for each in trained if each.line.labels is not None]
        ahead, total = _labels_ahead(examples)
    if ahead <= _NEARLY_ALL * total:
        return None
    return Problem(
        f"{share(ahead, total, 'label')} are the id of the next token. The loss shifts them again, so the model learns "
        f"to skip a token. In {examples[0].name}, with each label after its token:",
        "let labels be a copy of input_ids; or pass labels that you have shifted as shift_labels.",
        "tok.prepare(dataset, tasks.CausalLM()) makes the labels.",
        subject.quote(examples[0]),
    )


def _labels_ahead(examples: Sequence[Example]) -> tuple[int, int]:
    """How many labels are the id of the next token, and of how many that could be told."""
    ahead = total = 0
    for example in examples:
        ids, labels = example.ids, example.labels
        tells = (labels[:-1] != IGNORE) & (ids[:-1] != ids[1:])
        ahead, total = ahead + int((labels[:-1] == ids[1:])[tells].sum()), total + int(tells.sum())
    return ahead, total


def labels_are_not_the_text(subject: Subject) -> Problem | None:
    """Next-token labels that lie beside other tokens, or hide a prompt by an id. Noise in a few inputs is no fault."""
    if not subject.is_causal:
        raise NotApplicable("The model is no causal language model.")
    examples = subject.as_trained(subject.telling_batch) if subject.has_own_loss else subject.examples
    examples = [each for each in examples if each.line.labels is not None and (each.labels[1:] != IGNORE).any()]
    if not examples:
        raise NotApplicable("There are no targets.")
    ahead, total = _labels_ahead(examples)
    if ahead > _NEARLY_ALL * total:  # That is for `labels_shifted_twice` to judge.
        return None
    wrong = [each for each in examples if _has_other_labels(each)]
    if len(wrong) <= len(examples) / 2:
        return None
    return Problem(
        f"In {share(len(wrong), len(examples))} the labels are not the tokens at their places, so the model learns to "
        f"write something else than the text. Such as {wrong[0].name}, with each label after its token:",
        "let labels be a copy of input_ids, with -100 and no other number at what is not to be trained.",
        "tasks.CausalLM, Completion and Chat make the labels.",
        subject.quote(wrong[0]),
    )


def _has_other_labels(example: Example) -> bool:
    """Whether most of its labels are other ids than their tokens, or three in a row are one such id."""
    ids, labels = example.ids[1:], example.labels[1:]
    differs = (labels != IGNORE) & (labels != ids)
    repeats = differs[1:] & differs[:-1] & (labels[1:] == labels[:-1])
    return bool(differs.sum() > (labels != IGNORE).sum() / 2 or (repeats[1:] & repeats[:-1]).any())


def loss_is_detached(subject: Subject) -> Problem | None:
    """A loss from which no gradient reaches a weight: all are frozen, or the user's own loss has cut the graph."""
    drawn, weights = subject.telling_batch, [each for each in subject.model.parameters() if each.requires_grad]
    if weights and (
        not subject.has_own_loss or subject.read_from_loss(drawn) or subject.passes.reaches(drawn.batch, weights)
    ):
        return None
    example = subject.by_batch[drawn][0]
    return Problem(
        f"The loss gives no weight a gradient, so training changes nothing. Its batch has {example.name}:",
        "compute the loss from the logits by torch's operations, with no detach, item, argmax or torch.tensor between."
        if weights
        else "all weights are frozen, so unfreeze some; load an adapter with is_trainable=True.",
        "mend it in the same way.",
        subject.quote(example),
    )


def stop_token_not_trained(subject: Subject) -> Problem | None:
    """Texts that end with no stop token among their targets, so that the model never learns to end one."""
    if not (subject.is_causal or subject.has_decoder):
        raise NotApplicable("The model does not generate.")
    if subject.is_generated:
        raise NotApplicable("The targets are the model's own completions.")
    special, examples = subject.special, [each for each in subject.examples if len(subject.targets(each))]
    if examples and not special.stops and subject.tokenizer is None:
        raise NotRun("There is no tokenizer. Pass tokenizer=.")
    if not special.stops or not examples:
        raise NotApplicable("There are no targets." if special.stops else "The model has no stop token.")
    if subject.has_own_loss and subject.is_causal:  # It may ignore the stop token's id as the pad id.
        trained = [each for each in subject.read_from_loss(subject.telling_batch) or () if len(subject.targets(each))]
        is_masked = [not _trains_stop(subject, each) and _masked_stop(subject, each) is not None for each in trained]
        examples = trained if sum(is_masked) > len(trained) / 2 else examples
    endless = [each for each in examples if not _trains_stop(subject, each)]
    masked = {each: number for each in endless if (number := _masked_stop(subject, each)) is not None}
    if len(masked) > len(examples) - len(endless):
        example, number = next(iter(masked.items()))
        is_pad = number == special.pad
        cause = " It is also the pad token, and labels were masked by that id." * is_pad
        return Problem(
            f"{share(len(masked), len(examples))} end with {subject.token(number)}, but its label is -100, so the "
            f"model does not learn to stop.{cause} Such as {example.name}:",
            "give the rows labels of their own, and pad them with DataCollatorForSeq2Seq; or use another pad token."
            + " In your loss, ignore -100 and not the pad id." * subject.has_own_loss
            if is_pad
            else "keep the label of the token that ends each reply.",
            'data_collator=hfpad.Collator(tok, task="causal_lm") masks by length, not by id.'
            if is_pad
            else "tasks.Completion and tasks.Chat train it.",
            subject.quote(example),
        )
    if len(endless) < len(examples):
        return None
    lengths = np.array([len(each.ids) for each in examples])
    has_prompts = any(len(subject.targets(each)) < len(each.ids) - 1 for each in examples)
    if subject.is_causal and not has_prompts and (lengths < lengths.max()).mean() < _WHOLE_TEXTS:
        raise NotApplicable("The rows are of one length, like blocks of running text, which need not end.")
    example, stop = examples[int(lengths.argmin())], getattr(subject.tokenizer, "eos_token_id", None)
    return Problem(
        f"None of {count(len(examples), 'example')} has {subject.token(min(special.stops) if stop is None else stop)} "
        f"among its targets, so the model does not learn to stop. Such as {example.name}:",
        "end each text with tokenizer.eos_token, and leave room for it in max_length."
        + " Since that is the pad token too, pad labels with DataCollatorForSeq2Seq." * (special.pad in special.stops),
        "tasks.CausalLM, Completion, Chat and Seq2Seq add it.",
        subject.quote(example),
    )


def _trains_stop(subject: Subject, example: Example) -> bool:
    """A chat template may end a turn with a special token that is not EOS, and a newline after it."""
    targets, special = subject.targets(example).tolist(), subject.special
    ends = special.others - special.first - {special.pad, getattr(subject.tokenizer, "unk_token_id", None)}
    return not special.stops.isdisjoint(targets) or not ends.isdisjoint(targets[-2:])


def _masked_stop(subject: Subject, example: Example) -> int | None:
    """The stop token that follows a target without being one; also where the attention mask left it out."""
    line, stops = example.line, subject.special.stops
    if line.labels is None:
        return None
    ids, labels = example.ids, example.labels
    followers = ids[1:][(labels[:-1] != IGNORE) & (labels[1:] == IGNORE)].tolist()
    stored = to_numpy(example.source.get("input_ids", ()))
    if len(stored) == len(ids) + 1 and labels[-1] != IGNORE:
        followers.append(int(stored[-1]))
    return next((number for number in followers if number in stops), None)
