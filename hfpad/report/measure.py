"""`length_report`: measure first, then choose a policy."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any

import datasets
import numpy as np

from hfpad.arrays.ragged import Array
from hfpad.data.mapper import Mapper
from hfpad.encoding.holder import setup_of
from hfpad.encoding.setup import Setup
from hfpad.errors import HfpadError, RowError, check_int, cite
from hfpad.packing.counts import Packing, counted
from hfpad.planning.pack_rules import PackRules
from hfpad.policies import Padding, Policy, Windows
from hfpad.report import outcomes, waste
from hfpad.report.excerpts import excerpts, labelled_row
from hfpad.report.length_report import LengthReport
from hfpad.report.outcomes import Outcome
from hfpad.report.prefixes import shared_share
from hfpad.report.statistics import Loss
from hfpad.schema import Schema
from hfpad.tasks.base import Task
from hfpad.tasks.empty_windows import for_split_named
from hfpad.tasks.examples import check_columns
from hfpad.tokenizer import PolicyTokenizer

_QUANTILES = {"min": 0, "p25": 0.25, "p50": 0.5, "p75": 0.75, "p90": 0.9, "p95": 0.95, "p99": 0.99, "max": 1}
_MOST_BINS, _MOST_LIMITS = 16, 6


def length_report(
    dataset: Any,
    tok: PolicyTokenizer,
    task: Task,
    *,
    batch_size: int = 32,
    max_tokens: int | None = None,
    packing: Mapping[str, Any] | None = None,
) -> LengthReport:
    """How long a dataset's rows are, what `tok`'s policy and other limits would lose, and what batching would waste.

        report = length_report(dataset, tok, tasks.Classification("text"))
        print(report)
        tok = tok.with_policy(report.recommended)

    Args:
        dataset: A `Dataset`, or a `DatasetDict`, whose splits are taken end to end.
        batch_size, max_tokens: For the ways of batching. By default, as many tokens as so many rows hold on average.
        packing: The arguments for `pack`, if the rows will be packed. What it would cut then counts as dropped.
    """
    own = setup_of(tok, "length_report")
    check_int("batch_size", batch_size)
    first = next(iter(dataset.values()), None) if isinstance(dataset, Mapping) else dataset
    mapper = tok.mapper(task).for_source(first)
    dataset = _source(dataset, mapper)
    task = for_split_named(mapper.task, "all").settled([dataset]).for_split(dataset)  # keep_empty loses no text.
    schema = task.schema()

    whole, last_block = outcomes.run_whole(dataset, task, own)
    if not len(whole.examples):
        raise HfpadError(f"No row can be used. {outcomes.problem_with(dataset, 0, task, own)}")
    # What a task cuts at any limit, such as a long question, belongs to its row's length, unless it is a decoder's.
    always_cut = whole.costs.tokens_dropped * (not schema.names_per("target_token"))
    has_targets = bool(whole.targets.any())
    lengths = whole.widths + always_cut[np.searchsorted(whole.examples, whole.source)]
    best = own.with_policy(_recommended(own, task, int(whole.widths.max())))
    others = _other_limits(own, lengths)
    outcome, best_outcome, *other_outcomes = outcomes.run_limited(
        dataset, task, [own, best, *others], whole, last_block
    )
    skipped = np.delete(np.arange(len(dataset)), outcome.examples)
    problem = outcomes.problem_with(dataset, int(skipped[0]), task, own) if len(skipped) else None
    if not len(outcome.examples):
        raise HfpadError(f"No row can be used under this policy. {problem}")

    def loss(setup: Setup, made: Outcome) -> Loss:
        windows, lost = setup.policy.windows, int(whole.targets.sum() - made.targets.sum())
        stride = windows.stride if windows else None
        ledger = made.ledger(len(dataset)) + mapper.unread(first)
        return Loss(setup.max_length, stride, ledger, lost if has_targets else None)

    tried = sorted(
        [(own, outcome), *zip(others, other_outcomes, strict=True)], key=lambda run: run[0].max_length or np.inf
    )
    shown = (excerpts(dataset, task, *run) for run in [(own, outcome), *tried[::-1]])
    policy, choices = own.policy, schema.choices or 1
    max_tokens = waste.token_budget(outcome.widths, policy, batch_size, choices) if max_tokens is None else max_tokens
    packed = _packing(
        outcome, schema, PackRules.from_dict(packing or {"max_length": own.max_length or int(lengths.max())})
    )
    return LengthReport(
        tokenizer=own.vocabulary.tokenizer.name_or_path,
        task={"name": task.name, **task.to_dict()},
        policy=policy,
        rows=len(dataset),
        tokens=int(whole.tokens.sum() + always_cut.sum()),
        targets=int(whole.targets.sum()) if has_targets else None,
        quantiles={name: int(np.quantile(lengths, q, method="inverted_cdf")) for name, q in _QUANTILES.items()},
        histogram=_histogram(lengths),
        loss=loss(own, outcome),
        limits=[loss(*run) for run in tried],
        excerpts=next(filter(None, shown), []),
        first_problem=problem,
        batching=waste.wastes(
            *(outcome.widths, int(outcome.tokens.sum()), policy, batch_size, check_int("max_tokens", max_tokens)),
            choices=choices,
            packing=packed,
        ),
        packing=packed,
        max_tokens=max_tokens,
        recommended=best.asked,
        recommended_loss=loss(best, best_outcome),
        shared=shared_share(dataset, task, own, outcome, max_tokens),
        labelled_row=labelled_row(dataset, task, own, outcome),
    )


def _source(dataset: Any, mapper: Mapper) -> datasets.Dataset:
    splits = list(dataset.values()) if isinstance(dataset, Mapping) else [dataset]
    for split in splits:
        if not isinstance(split, datasets.Dataset) or split.format["type"] == "custom":
            raise HfpadError(
                f"length_report takes a Dataset or a DatasetDict with no transform, not {cite(split)}. "
                "For a stream, take a sample: Dataset.from_list(list(stream.take(10_000)))."
            )
        check_columns(mapper.columns, split.column_names)
    if not sum(map(len, splits)):
        raise HfpadError("This dataset has no rows to measure.")
    return datasets.concatenate_datasets([split.with_format(None).select_columns(mapper.columns) for split in splits])


def _packing(outcome: Outcome, schema: Schema, rules: PackRules) -> Packing | None:
    if schema.choices or schema.names_per("target_token"):
        return None
    try:
        return counted(outcome.widths, rules.plan(outcome.widths), rules.max_length)
    except RowError as error:
        raise error.renumbered(outcome.source, "That is pack's max_length.") from None


def _power_of_two(least: int) -> int:
    return max(1 << (least - 1).bit_length(), 8)


def _other_limits(own: Setup, lengths: Array) -> list[Setup]:
    """The policy at powers of two, from the median up to the longest row or the model's limit."""
    highest = min(_power_of_two(int(lengths.max())), own.model_limit or 2**62)
    lowest = min(_power_of_two(int(np.median(lengths))), highest // 4)
    limits = [limit for power in range(3, 40) if lowest <= (limit := 2**power) < highest][: _MOST_LIMITS - 1]
    setups = []
    for limit in {*limits, highest} - {own.max_length}:
        windows = own.policy.windows and Windows(min(own.policy.windows.stride, limit // 3))
        with contextlib.suppress(HfpadError):  # no room for text
            policy = replace(own.policy, max_length=limit, windows=windows, padding=Padding(side=own.side))
            setups.append(own.with_policy(policy))
    return setups


def _recommended(own: Setup, task: Task, longest: int) -> Policy:
    """A limit that no row reaches, which costs nothing unless rows are padded to it; or windows, if there is none."""
    policy, limit = own.asked, min(_power_of_two(longest), own.model_limit or 2**62)
    if policy.padding.strategy in ("max_length", "buckets"):
        policy = replace(policy, padding=Padding(side=policy.padding.side, multiple_of=policy.padding.multiple_of))
    if policy.windows:
        return replace(policy, max_length=own.max_length)
    policy = replace(policy, max_length=limit)
    return policy if longest <= limit else task.with_windows(policy, Windows(limit // 4))


def _histogram(lengths: Array) -> list[dict[str, int]]:
    """Rows with `min` to `max` tokens. Bins are equal, of a round width, but the last takes in a long tail."""
    shortest, most, longest = np.quantile(lengths, [0, 0.99, 1], method="inverted_cdf").tolist()
    width = 1 << (-(-(most - shortest + 1) // (_MOST_BINS - 2)) - 1).bit_length()
    edges = list(range((shortest - 1) // width * width, most + width, width))
    edges += [longest] * (longest > edges[-1])
    counts = np.bincount(np.searchsorted(edges, lengths) - 1, minlength=len(edges) - 1).tolist()
    return [{"min": low + 1, "max": high, "rows": n} for (low, high), n in zip(pairwise(edges), counts, strict=True)]
