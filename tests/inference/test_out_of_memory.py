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
    assert len(expected) > 1
    assert 1 <= len(failures) <= 4  # The lower budget is kept.
    assert "Going on with max_tokens=" in caplog.text


@pytest.mark.parametrize("shots", ["", "The same words first, " * 4], ids=["padded", "shared"])
def test_scores_are_those_of_an_undisturbed_call(shots, caplog):
    model, tok = tiny("llama", "ForCausalLM")
    contexts = [
        f"{number * 7919} {text}" if not shots else f"{shots}{number} {text}" for number, text in enumerate(MANY)
    ]
    expected, failures = hfpad.score(model, tok, contexts, " yes"), short_of_memory(model, 150)
    assert hfpad.score(model, tok, contexts, " yes") == [pytest.approx(each, abs=1e-4) for each in expected]
    assert 1 <= len(failures) <= 5
    assert "Going on with max_tokens=" in caplog.text


def test_scores_survive_logits_that_do_not_fit(monkeypatch):
    model, tok = tiny("llama", "ForCausalLM")
    expected, log_softmax = hfpad.score(model, tok, TEXTS), torch.Tensor.log_softmax
    most = max(each["tokens"] for each in expected)

    def short(logits, dim):
        if len(logits) > most:
            raise torch.OutOfMemoryError
        return log_softmax(logits, dim)

    monkeypatch.setattr(torch.Tensor, "log_softmax", short)
    assert hfpad.score(model, tok, TEXTS) == [pytest.approx(each, abs=1e-4) for each in expected]


def test_generated_texts_are_those_of_an_undisturbed_call(caplog):
    model, tok = tiny("llama", "ForCausalLM")
    prompts, options = [f"{number} {text}" for number, text in enumerate(MANY * 2)], {"max_new_tokens": 3}
    expected, failures = hfpad.generate(model, tok, prompts, **options), short_of_memory(model, 60)
    assert hfpad.generate(model, tok, prompts, **options) == expected
    assert 1 <= len(failures) <= 6
    assert "ran out of memory" in caplog.text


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
