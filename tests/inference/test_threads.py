"""Threads share a model. Hooks hold each call inside the model until the others are there too, so nothing is timed."""

import contextlib
import copy
import logging
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import transformers
from transformers.integrations.neftune import activate_neftune

import hfpad
from hfpad import PolicyTokenizer
from hfpad.inference import log_probs
from hfpad.modeling.model_state import evaluating, on_trial, unnoticed
from hfpad.modeling.threads import turn
from tests.modeling.families import END, WORDS, build, word_tokenizer
from tests.modeling.flat_support import examples, flat, padded
from tests.modeling.support import alone, configured, scores_of
from tests.support import assert_close

NO_PAD = PolicyTokenizer(word_tokenizer(closes=False, pads=False))
TOK = PolicyTokenizer(word_tokenizer())
SHOTS = " ".join(f"t{number}" for number in range(20, 40))
STUCK = 30  # seconds, after which a deadlock fails the test


def texts(thread):
    """Rows of several lengths, which end in EOS, in the lowest id, and in a word."""
    return [f"t{10 + thread} t9 </s>", f"t{20 + thread} t8 t7 t6 <s>", f"t{30 + thread}"]


def classify(model, thread):
    return scores_of(hfpad.classify(model, NO_PAD, texts(thread)))


def score(model, thread):
    return [each["logprob"] for each in hfpad.score(model, TOK, f"t{5 + thread} {SHOTS}", [" t50", " t51 t52"])]


def embed(model, thread):
    return hfpad.embed(model, NO_PAD, texts(thread)).tolist()


def tag(model, thread):
    return [entity["score"] for each in hfpad.tag(model, TOK, texts(thread)) for entity in each]


def rerank(model, thread):
    return [each["logit"] for each in hfpad.rerank(model, NO_PAD, "t5", texts(thread))]


def generate(model, thread):
    return hfpad.generate(model, TOK, texts(thread), max_new_tokens=2)


def answer(model, thread):
    found = hfpad.pipeline(model=model, tokenizer=TOK)(question=[f"t{5 + thread}", "t6 t7"], context=[SHOTS, "t8 t9"])
    return [value for each in found for value in (each["score"], each["start"], each["end"])]


def classifier(kind="gpt2", **settings):
    model = build(kind, "SequenceClassification", **settings)
    model.config.pad_token_id = None
    return model


def configured_classifier():
    model = classifier()
    configured(model, tokenizer=NO_PAD.tokenizer)
    return model


language_model = partial(build, "llama", "CausalLM", attention_dropout=0.5)
CASES = {
    "classify": (classifier, [classify] * 4),
    "classify, configured": (configured_classifier, [classify, classify, embed, embed]),
    "score": (language_model, [score] * 4),
    "score, padding-free": (lambda: hfpad.padding_free(language_model()), [score] * 4),
    "embed": (partial(build, "bert"), [embed] * 4),
    "tag": (partial(build, "bert", "TokenClassification"), [tag] * 4),
    "generate": (language_model, [generate] * 4),
    "question answering": (partial(build, "bert", "QuestionAnswering"), [answer] * 4),
    "a classifier's functions": (partial(classifier, "llama", num_labels=2), [classify, rerank, rerank, embed]),
    "a language model's functions": (language_model, [score, generate, embed, score]),
}


@pytest.fixture(autouse=True)
def every_trial_pays(monkeypatch):
    monkeypatch.setattr(log_probs, "TOKENS_TO_TRY_HEAD", 0)
    monkeypatch.setattr(log_probs, "TOKENS_TO_TRY_SHARING", 0)


def traces(model):
    """All that a call might leave behind."""
    modules = [(each.training, "forward" in vars(each), len(each._forward_hooks)) for each in model.modules()]
    handlers = [list(handler.filters) for handler in logging.getLogger("transformers").handlers]
    settings = model.config.to_dict(), model.config._attn_implementation, torch._dynamo.eval_frame._stance.stance
    return modules, settings, handlers, transformers.logging.get_verbosity(), list(warnings.filters)


def at_once(*calls):
    start = threading.Barrier(len(calls), timeout=STUCK)

    def run(call):
        start.wait()
        return call()

    pool = ThreadPoolExecutor(len(calls))
    try:
        return list(pool.map(run, calls, timeout=STUCK))
    finally:
        pool.shutdown(wait=False)


@contextlib.contextmanager
def meeting_in(model, threads):
    """Each thread's first pass waits at the embedding until all are in the model."""
    barrier, arrived = threading.Barrier(threads, timeout=STUCK), set()

    def wait(*_):
        if threading.get_ident() not in arrived:
            arrived.add(threading.get_ident())
            barrier.wait()

    with model.get_input_embeddings().register_forward_pre_hook(wait):
        yield
    assert len(arrived) == threads


@contextlib.contextmanager
def between_layers(model, action):
    """Another thread does `action` in the middle of each of this thread's passes. Yields its results."""
    results, owner = [], threading.get_ident()

    def interrupt(*_):
        if threading.get_ident() == owner:
            results.extend(at_once(action))

    with model.get_input_embeddings().register_forward_hook(interrupt):
        yield results


@pytest.mark.parametrize("case", CASES)
def test_four_threads_get_what_one_gets_and_leave_nothing_behind(case):
    make, functions = CASES[case]
    model = make().train()
    twin = copy.deepcopy(model).eval()
    expected = [function(twin, thread) for thread, function in enumerate(functions)]
    calls = [partial(function, model, thread) for thread, function in enumerate(functions)]
    before = traces(model)
    for overlap in (contextlib.nullcontext(), meeting_in(model, 4)):  # The first calls probe, one at a time.
        with overlap:
            for found, right in zip(at_once(*calls), expected, strict=True):
                assert (
                    found == right
                    if isinstance(right[0], str)
                    else torch.allclose(*map(torch.tensor, (found, right)), atol=1e-4)
                )
        assert traces(model) == before


@pytest.mark.parametrize("kind", ["gpt2", "llama", "bloom"])
def test_a_classifier_with_no_pad_token_reads_each_texts_last_token(kind):
    model = classifier(kind)
    assert_close(classify(model, 0), alone(model, texts(0), NO_PAD.tokenizer).softmax(1))


def test_the_last_call_to_end_hands_the_mode_back():
    model = language_model().train()
    model.lm_head.eval()
    before, first, second = traces(model), evaluating(model), evaluating(model.model)
    with torch.enable_grad():  # which these two, ending out of order in one thread, would leave off
        first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
        assert model.training
        assert not any(module.training for module in model.model.modules())
        second.__exit__(None, None, None)
    assert traces(model) == before


@pytest.mark.parametrize("pad_id", [None, 7, "configured"])
def test_a_users_thread_classifies_meanwhile(pad_id):
    model = configured_classifier() if pad_id == "configured" else classifier()
    batch = {"input_ids": torch.tensor([[9, 8, END]])}
    if pad_id is not None:
        model.config.pad_token_id = pad_id = END if pad_id == "configured" else pad_id
        batch = {"input_ids": torch.tensor([[9, 8, 6], [9, pad_id, pad_id]])}
        batch["attention_mask"] = batch["input_ids"] != pad_id
    expected = model(**batch).logits
    with between_layers(model, lambda: model(**batch).logits) as found:
        classify(model, 0)
    assert len(found) > 1
    assert_close(torch.stack(found), expected.expand(len(found), -1, -1))


@pytest.mark.parametrize("is_flat", [False, True])
def test_a_users_thread_gets_its_logits_and_cache_during_score(is_flat):
    model, rows = language_model(), examples([5, 3], WORDS)
    batch = flat(rows) if is_flat else padded(rows)
    hfpad.padding_free(model, enabled=is_flat)
    expected, scores = model(**batch), score(copy.deepcopy(model), 0)
    with between_layers(model, lambda: model(**batch)) as found:
        assert score(model, 0) == pytest.approx(scores)
    assert len(found) > 1
    for output in found:
        assert_close(output.logits, expected.logits)
        assert [type(part) for part in output.values()] == [type(part) for part in expected.values()]


def test_a_users_thread_keeps_its_warnings_logs_and_filters(caplog, monkeypatch):
    log = logging.getLogger("transformers.test")
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)

    def complain(who):
        warnings.warn(who, stacklevel=1)
        log.warning(who)
        warnings.filterwarnings("ignore", f"set by {who}")

    with caplog.at_level(logging.WARNING, "transformers"), pytest.warns(UserWarning, match="the user") as shown:  # noqa: PT031
        with unnoticed():
            complain("a probe")
            at_once(partial(complain, "the user"))
        assert warnings.filters[0][1].pattern == "set by the user"
    assert {str(each.message) for each in shown} == set(caplog.messages) == {"the user"}


@pytest.mark.parametrize("rope", [None, {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}])
def test_a_model_that_keeps_state_runs_for_one_thread_at_a_time(rope):
    model, order = language_model(**{"rope_parameters": rope} if rope else {}), []

    def second():
        with turn(model):
            order.append("second")

    with evaluating(model) as switches, switches.running():
        (thread := threading.Thread(target=second)).start()
        while not order and len(hfpad.modeling.threads._turns) < 2:  # until it has run, or is in the queue
            thread.join(0.001)
        thread.join(0 if rope else STUCK)
        order.append("first")
    thread.join(STUCK)
    assert order == (["first", "second"] if rope else ["second", "first"])


def test_two_calls_may_both_start_a_trial_from_inside_the_model():
    model, both = language_model(), threading.Barrier(2, timeout=STUCK)

    def call():
        with turn(model):
            both.wait()
            with on_trial(model):
                return True

    assert at_once(call, call) == [True, True]


def test_each_threads_flat_row_gets_its_own_neftune_noise():
    model = hfpad.padding_free(language_model()).train()
    activate_neftune(model, 5.0)
    embedding = model.get_input_embeddings()

    def loudest(length):
        batch = flat(examples([length, length], WORDS))
        noise = model(**batch, output_hidden_states=True).hidden_states[0] - embedding.weight[batch["input_ids"]]
        return noise.abs().max().item() * (length * noise.shape[-1]) ** 0.5

    with meeting_in(model, 2):
        assert at_once(partial(loudest, 4), partial(loudest, 25)) == pytest.approx([5, 5], rel=0.05)
    assert embedding.neftune_noise_alpha == 5
