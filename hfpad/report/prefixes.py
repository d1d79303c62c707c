"""What sharing prefixes would save, by the planners that the loader and the model use."""

from __future__ import annotations

import datasets
import numpy as np

from hfpad.data.mapper import Mapper
from hfpad.encoding.media_items import digests_in, joined_by_media
from hfpad.encoding.setup import Setup
from hfpad.loading.row_groups import rows_may_share
from hfpad.planning.batches import Budget, FlatPlanner
from hfpad.planning.prefix_trees import count_computed, with_items_apart
from hfpad.policies import Padding
from hfpad.report.outcomes import Outcome
from hfpad.report.waste import SEED
from hfpad.schema import MEDIA_ITEMS
from hfpad.tasks.base import Task

SAMPLE_TOKENS = 1_000_000


def shared_share(
    dataset: datasets.Dataset, task: Task, setup: Setup, outcome: Outcome, max_tokens: int
) -> float | None:
    """The share of an epoch's tokens that random flat batches need not compute. None unless the model is causal.

    Only here must the report hold tokens, so of a large dataset it takes a random sample.
    """
    if task.schema().loss != "next_tokens":
        return None
    drawn = np.random.default_rng(SEED).permutation(len(outcome.examples))
    count = outcome.tokens[drawn].cumsum().searchsorted(SAMPLE_TOKENS) + 1
    numbers = np.sort(outcome.examples[drawn[:count]]).tolist()
    rows, _ = Mapper(setup, task, "skip", ()).rows(dataset.with_format("arrow")[numbers], numbers)

    ids, groups = rows.input_ids, rows.source if rows_may_share(task.schema(), setup.policy) else None
    if (processing := setup.vocabulary.processing) and MEDIA_ITEMS in rows.columns:
        media = [*map(digests_in, rows.columns[MEDIA_ITEMS].tolist())]
        ids = with_items_apart(ids, media, setup.vocabulary.tokenizer.convert_tokens_to_ids([*processing.reserved]))
        groups = joined_by_media(rows.source, [next(iter(each), None) for each in media])
    planner = FlatPlanner(ids.lengths, Budget(None, max_tokens, padding=Padding("free")), shuffle=True, groups=groups)
    batches, _ = planner.plan(np.random.default_rng([SEED, 0]))
    return 1 - sum(count_computed(ids.take(batches[number])) for number in range(len(batches))) / len(ids.values)
