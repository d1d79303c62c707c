"""However rows are split, the `Objective` gives the loss and the gradient of a plain loop over all their terms."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hfpad.batches.batch import Batch
from hfpad.batches.layout import BatchLayout
from hfpad.modeling.facts.heads import CTC_LABELS
from hfpad.schema import IGNORE, Schema
from hfpad.training.objective import Objective
from hfpad.training.terms import Targets
from tests.support import assert_close

HEADS = {"tokens": Schema(loss="tokens"), "next_tokens": Schema(loss="next_tokens"), "rows": CTC_LABELS}
label_rows = st.lists(
    st.lists(st.sampled_from([IGNORE, IGNORE, 0, 1, 2, 3]), min_size=1, max_size=5), min_size=1, max_size=9
)


def terms_of(rows, unit, parameter):
    """The slow, obvious way: one loss for each target, or for each row."""
    if unit == "rows":
        return [(parameter - len(row)) ** 2 for row in rows]
    return [(parameter - label) ** 2 for row in rows for label in row[unit == "next_tokens" :] if label != IGNORE]


def batch_of(rows):
    """No rows make a filler, as the loader gives a rank that has run out."""
    padded = [row + [IGNORE] * (5 - len(row)) for row in rows or [[1, 2]]]
    batch = Batch({"labels": torch.tensor(padded)})
    batch.indices = list(range(len(rows)))
    return batch


def batch_loss(objective, rows, unit, parameter, count):
    """What `compute_loss` returns."""
    terms = terms_of(rows or [[1, 2]], unit, parameter)
    total = sum(terms, 0 * parameter)
    if objective.reduction == "counted":  # The stock Trainer multiplies by the ranks.
        return total / count * (objective.ranks if objective.counts_all_ranks else 1)
    return total if objective.reduction == "sum" else total / len(terms) if terms else total + math.nan


@pytest.mark.parametrize("reduction", ["mean", "sum", "counted"])
@given(rows=label_rows, unit=st.sampled_from(list(HEADS)), ranks=st.integers(1, 3), data=st.data())
def test_any_split_gives_the_loss_and_the_gradient_of_the_whole(reduction, rows, unit, ranks, data):
    objective = Objective(Targets(HEADS[unit]), reduction, ranks, counts_all_ranks=data.draw(st.booleans()))
    places = range(ranks * data.draw(st.integers(1, 3)))  # each rank's micro-batches
    chosen = [data.draw(st.sampled_from(places)) for _ in rows]
    parts = [[row for row, its in zip(rows, chosen, strict=True) if its == place] for place in places]
    parameter = torch.tensor(0.3, requires_grad=True)
    terms = terms_of(rows, unit, parameter)
    mean = sum(terms, 0 * parameter) / max(len(terms), 1)
    expected = mean * len(terms) if reduction == "sum" else mean

    weights = [objective.weight(batch_of(part)) for part in parts]
    assert sum(weights) == len(terms)
    count = objective.count(0, sum(weights), "cpu")
    losses = [batch_loss(objective, part, unit, parameter, count) for part in parts]
    step = sum(objective.for_backward(*each, sum(weights)) for each in zip(losses, weights, strict=True)) / ranks
    wholes = [step] if reduction == "counted" else [step, objective.joined(losses, weights)]
    for whole in wholes:
        assert_close(whole, expected, 1e-5)
        assert_close(*(torch.autograd.grad(loss, parameter, retain_graph=True)[0] for loss in (whole, expected)), 1e-5)

    means = [  # as in evaluation
        objective.per_term(batch_loss(objective, part, unit, parameter, objective.count_alone(weight, "cpu")), weight)
        for part, weight in zip(parts, weights, strict=True)
    ]
    assert_close(replace(objective, reduction="mean").joined(means, weights), mean, 1e-5)


@pytest.mark.parametrize(
    ("head", "batch", "weight"),
    [
        ("next_tokens", {"labels": [[1, 2, IGNORE]], "shift_labels": [[2, 3, IGNORE]]}, 2),
        ("rows", {"labels": [0.5, -100.0, 1.0]}, 3),
        ("rows", {"labels": [[0.0, 1.0, 1.0], [1.0, 0.0, 0.0]]}, 6),
        ("rows", {"labels": [1, IGNORE, 0]}, 2),
        (None, {"input_ids": [[[1, 2]] * 4] * 3}, 3),
        (None, {"input_ids": [[5] * 6], **BatchLayout.flat([3, 1, 2]).model_inputs()}, 3),
        (None, {}, 1),
    ],
    ids=["shifted", "regression", "multi-label", "classes", "choices", "flat", "no tensors"],
)
def test_weight(head, batch, weight):
    assert (
        Objective(Targets(Schema(loss=head))).weight({name: torch.tensor(values) for name, values in batch.items()})
        == weight
    )


def test_the_batchs_schema_speaks_only_for_an_unknown_head():
    batch = batch_of([[1, 2, 3]])
    batch.schema = HEADS["next_tokens"]
    assert [Objective(Targets(head)).weight(batch) for head in (Schema(), HEADS["tokens"])] == [2, 3]


def test_a_loss_that_is_left_to_stock_is_not_scaled():
    objective = Objective(Targets(HEADS["tokens"]), ranks=2, is_left_to_stock=True)
    assert (objective.for_backward(torch.tensor(3.0), 1, 4), objective.applies_shares) == (3, False)
