"""Notes: what is not wrong, but costs time or may not be meant."""

from __future__ import annotations

import os
from collections import Counter

import jinja2
import numpy as np

from hfpad.arrays.ragged import Ragged
from hfpad.checking.findings import NotRun, Problem, describe, share
from hfpad.checking.subject import Example, Subject
from hfpad.data.record import find_record
from hfpad.modeling.facts.model_facts import find_model
from hfpad.modeling.padding_free.flattening import is_padding_free, shares_prefixes
from hfpad.planning.prefix_trees import count_computed
from hfpad.schema import IGNORE

_WORTH_SAVING = 0.15  # of a batch's tokens
_CUT_ROWS = 0.02
_PROMPT_COLUMNS = ("prompt", "question", "instruction")
_DECODED = 32  # rows


def padding_waste(subject: Subject) -> Problem | None:
    """The padding of the real batches, against that of the same rows sorted by length."""
    batches = [list({each.line for each in examples}) for examples in subject.by_batch.values()]
    if find_model(subject.model) and is_padding_free(subject.model) and not subject.is_causal:
        return None
    lengths = np.sort([line.is_real.sum() for lines in batches for line in lines])
    cells, size = sum(len(line.ids) for lines in batches for line in lines), max(map(len, batches))
    grouped = sum(int(part[-1]) * len(part) for part in np.split(lengths, range(size, len(lengths), size)))
    if grouped > (1 - _WORTH_SAVING) * cells:
        return None
    is_fixed = len(batches) > 1 and len({len(line.ids) for lines in batches for line in lines}) == 1
    if getattr(getattr(subject.trainer, "args", None), "train_sampling_strategy", None) == "group_by_length":
        grouping = 'use smaller batches, or cut the longest rows: "group_by_length" sorts only parts of the data.'
    else:
        grouping = 'set train_sampling_strategy="group_by_length", which reorders predict() too.'
    return Problem(
        f"{1 - lengths.sum() / cells:.0%} of the tokens in these batches are padding. Grouped by length and padded to "
        f"the longest, it would be {1 - lengths.sum() / grouped:.0%}, "
        f"which saves {1 - grouped / cells:.0%} of all tokens.",
        'pad each batch to its longest row, not to "max_length"; and ' * is_fixed + grouping,
        'hfpad.Trainer(..., max_tokens="auto") or hfpad.make_loader groups by length; Padding("free") pads nothing.',
    )


def shared_prefixes(subject: Subject) -> Problem | None:
    """Tokens that a batch computes more than once, because its examples begin alike."""
    if not (subject.is_causal or subject.facts.is_decoder):
        raise NotRun("The model is no causal language model.")
    total, computed = sum(len(each.ids) for each in subject.examples), 0
    for examples in subject.by_batch.values():
        ids = [each.ids for each in examples]
        computed += count_computed(Ragged.from_lengths(np.concatenate(ids), [len(each) for each in ids]))
    if computed > (1 - _WORTH_SAVING) * total or shares_prefixes(subject.model):
        return None
    return Problem(
        f"Examples of one batch begin alike. Computing each beginning once would save {1 - computed / total:.0%} of "
        f"the tokens: {total - computed:,} of {total:,}.",
        "shorten the prompt that they share; transformers computes it for every row.",
        "hfpad.padding_free(model, share_prefixes=True) computes it once, with the same gradient.",
    )


def rows_at_the_limit(subject: Subject) -> Problem | None:
    """More examples of exactly the greatest length than the lengths just below it explain."""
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
    """Targets in what a user would type: before a chat template's first reply, or in a column such as `prompt`."""
    if not subject.is_causal:
        raise NotRun("The model is no causal language model.")
    if subject.tokenizer is None:
        raise NotRun("There is no tokenizer. Pass tokenizer=.")
    examples = [each for each in subject.examples[:_DECODED] if len(subject.targets(each))]
    if not examples:
        raise NotRun("There are no targets.")
    if all((each.labels[1:3] == IGNORE).all() for each in examples):
        return None
    opener = _reply_opener(subject)
    prompts = {each: length for each in examples if (length := _prompt_length(subject, each, opener))}
    if not prompts:
        raise NotRun("The rows have no chat turns and no column of prompts.")
    trained = sum(int((each.labels[1:length] != IGNORE).sum()) for each, length in prompts.items())
    if trained <= sum(prompts.values()) / 2:
        return None
    total, example = sum(len(subject.targets(each)) for each in prompts), next(iter(prompts))
    return Problem(
        f"In {len(prompts)} examples, {trained / total:.0%} of the targets come before the reply: "
        f"{trained:,} of {total:,}. Such as {example.name}:",
        "set the prompt's labels to -100; in TRL, use prompt and completion columns, or assistant_only_loss=True.",
        "tasks.Completion and tasks.Chat train on the replies alone.",
        subject.quote(example),
    )


def _reply_opener(subject: Subject) -> str:
    """What the chat template writes before a reply; empty if there is none."""
    if not getattr(subject.tokenizer, "chat_template", None):
        return ""
    try:
        closed, opened = (
            subject.tokenizer.apply_chat_template(
                [{"role": "user", "content": "?"}], tokenize=False, add_generation_prompt=opens
            )
            for opens in (False, True)
        )
    except jinja2.TemplateError as error:
        raise NotRun(f"The chat template refuses a lone user message: {describe(error)}") from error
    return opened[len(os.path.commonprefix([closed, opened])) :].strip().partition("\n")[0]


def _prompt_length(subject: Subject, example: Example, opener: str) -> int:
    """About how many tokens come before the first reply; 0 if that cannot be told."""
    text = subject.tokenizer.decode(example.ids.tolist(), clean_up_tokenization_spaces=False)
    for end in (opener, *map(example.source.get, _PROMPT_COLUMNS)):
        if isinstance(end, str) and end and end in text:
            prompt = text[: text.index(end) + len(end)]
            return len(subject.tokenizer(prompt, add_special_tokens=False, verbose=False)["input_ids"])
    return 0
