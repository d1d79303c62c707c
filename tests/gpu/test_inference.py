"""`generate` and `score` give each input what it gets alone, and give cuDNN nothing to plan for."""

import accelerate
import pytest
import torch

import hfpad
from hfpad.inference import log_probs
from tests.gpu.support import DEVICE, TREE, WORDS, assert_rounding, build, either_dtype, tokenizer
from tests.gpu.watching import Kernels
from tests.modeling.families import word_tokenizer
from tests.modeling.support import stock_loop_reasons

PROMPTS = [list(row[:length]) for row, length in zip(TREE, (30, 33, 5, 20), strict=False)]
TEXTS = [" ".join(f"t{number}" for number in row) for row in TREE]


@torch.no_grad()
def log_probs_alone(model, ids):
    """For each token but the last, the log-probabilities of the next."""
    return model(torch.tensor([ids], device=DEVICE)).logits[0, :-1].float().log_softmax(-1).cpu()


def chosen(model, ids, start=1):
    return log_probs_alone(model, ids)[start - 1 :].gather(1, torch.tensor(ids[start:])[:, None])[:, 0]


@either_dtype
@pytest.mark.parametrize("options", [{}, {"do_sample": True, "top_k": 5}, {"num_beams": 2}], ids=str)
def test_generation(options, precision):
    """A near tie may fall either way, so each row is compared along the tokens that it took."""
    exact, model = build("mistral"), build("mistral", precision)
    with Kernels() as kernels, stock_loop_reasons() as reasons:
        results = hfpad.generate(model, tokenizer(), PROMPTS, max_new_tokens=4, details=True, progress=False, **options)
    assert bool(reasons) == ("num_beams" in options)
    assert not kernels.plans
    rows = [(prompt + result["ids"], len(prompt)) for prompt, result in zip(PROMPTS, results, strict=True)]
    expected, rounded = (torch.cat([chosen(each, *row) for row in rows]) for each in (exact, model))
    assert_rounding([value for result in results for value in result["logprobs"]], expected, rounded, 1e-3)
    if not options:
        best = torch.cat([log_probs_alone(exact, ids)[start - 1 :].amax(1) for ids, start in rows])
        assert (best - expected).max() < (1e-3 if precision == "float32" else 0.1)


def scored(model):
    return [result["logprob"] for result in hfpad.score(model, tokenizer(), TEXTS, progress=False)]


def scored_alone(model):
    return torch.stack([chosen(model, word_tokenizer().encode(text)[:-1]).sum() for text in TEXTS])


@either_dtype
def test_scores_with_shared_prefixes(precision, monkeypatch):
    monkeypatch.setattr(log_probs, "TOKENS_TO_TRY_SHARING", 0)
    model = build("llama", precision)
    with Kernels() as kernels:
        scores = scored(model)
    assert_rounding(scores, scored_alone(build("llama")), scored_alone(model), 1e-3)
    assert not kernels.plans


@pytest.mark.parametrize("obstacle", ["offloaded", "hooked"])
def test_score_holds_few_logits_when_the_head_is(obstacle, monkeypatch):
    """Offloaded, it runs a chunk at a time. With a hook it sees whole batches, which are then made small."""
    monkeypatch.setattr(log_probs, "MOST_LOGITS", 200 * WORDS)
    monkeypatch.setattr("hfpad.modeling.head.output_layer.CHUNK_LOGITS", 64 * WORDS)
    model, sizes, linear = build("llama"), [], torch.nn.functional.linear
    expected = scored_alone(model)
    if obstacle == "offloaded":
        accelerate.cpu_offload(model.cpu(), DEVICE)
    else:
        model.lm_head.register_forward_hook(lambda *args: None)

    def measured(states, weight, bias=None):
        sizes.extend([states.shape[:-1].numel()] if len(weight) == WORDS else [])
        return linear(states, weight, bias)

    scored(model)  # which tries the model
    monkeypatch.setattr(torch.nn.functional, "linear", measured)
    assert_rounding(scored(model), expected, expected)
    assert 0 < max(sizes) <= (64 if obstacle == "offloaded" else 200)
