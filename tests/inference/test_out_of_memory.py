"""A batch that runs out of memory is split, and the results stay."""

import pytest
import torch

import hfpad
from hfpad.modeling.memory import is_out_of_memory
from tests.support import LONG, TEXTS, assert_close, short_of_memory, tiny

MANY = TEXTS * 12


def scores(model, tok, texts):
    return [each["score"] for each in hfpad.classify(model, tok, texts)]


def tags(model, tok, texts):
    return [each["score"] for entities in hfpad.tag(model, tok, texts) for each in entities]


@pytest.mark.parametrize(
    ("head", "run"), [("ForSequenceClassification", scores), ("ForTokenClassification", tags), ("", hfpad.embed)]
)
def test_the_results_are_those_of_an_undisturbed_call(head, run, caplog):
    model, tok = tiny("bert", head)
    expected, failures = run(model, tok, MANY), short_of_memory(model, 60)
    assert_close(run(model, tok, MANY), expected)
    assert len(expected) > 1 and 1 <= len(failures) <= 4  # The lower budget is kept.
    assert "Going on with max_tokens=" in caplog.text


def test_a_text_that_cannot_fit_is_named():
    model, tok = tiny("bert", "ForSequenceClassification")
    short_of_memory(model, 60)
    with pytest.raises(hfpad.HfpadError, match="Row 2 runs out of memory even alone"):
        hfpad.classify(model, tok, ["Yes", "No", LONG * 6, "Maybe"])


def test_a_real_failure_to_allocate_is_recognised():
    with pytest.raises(RuntimeError) as failure:
        torch.empty(2**60, dtype=torch.uint8)
    assert is_out_of_memory(failure.value)
    assert not is_out_of_memory(RuntimeError("shapes cannot be multiplied"))
