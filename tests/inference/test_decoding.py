"""hfpad's own loop gives each prompt what stock code gives it alone, from little more than the least work."""

import contextlib
import copy
import logging
import warnings
from collections import Counter
from functools import cache

import numpy as np
import peft
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode

import hfpad
from hfpad import HfpadError, HfpadWarning
from hfpad.inference import runner
from hfpad.modeling.generation import continuations
from tests.modeling.families import END, PAD, START, build, word_tokenizer
from tests.modeling.flat_support import TREE, distinct_tokens
from tests.modeling.support import forward_passes, generated_alone, stock_loop_reasons
from tests.planning.trees import prompt_trees
from tests.support import skip_if_old

PROMPTS = [row["input_ids"] for row in TREE] + [[START], [10]]
STOPS = list(range(100, 130))
GREEDY = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": STOPS}
SAMPLING = {"max_new_tokens": 6, "do_sample": True, "num_return_sequences": 3, "eos_token_id": STOPS}
TOK = hfpad.PolicyTokenizer(word_tokenizer(closes=False))


@cache
def tried(kind="llama", head="CausalLM", **settings):
    """A model that has had its trial, so that only real work is counted. Mistral's window is 12 tokens."""
    model = build(kind, head, **{"tie_word_embeddings": False, **settings})
    hfpad.generate(model, TOK, [[5], [6, 7]], max_new_tokens=1, details=True)
    return model


def generated(model, prompts=PROMPTS, *, in_own_loop=True, **options):
    with stock_loop_reasons() as reasons:
        found = hfpad.generate(model, TOK, prompts, details=True, **options)
    assert (not reasons) == in_own_loop, reasons
    return found


def ids_of(results):
    return [
        [*map(tuple, (sample["ids"] for sample in each))] if isinstance(each, list) else each["ids"] for each in results
    ]


def assert_as_alone(model, found, prompts=PROMPTS, **options):
    expected = [generated_alone(model, prompt, **options) for prompt in prompts]
    assert ids_of(found) == ids_of(expected)
    for got, want in zip(found, expected, strict=True):
        assert got["logprobs"] == pytest.approx(want["logprobs"], abs=1e-4)


@torch.no_grad()
def assert_logprobs_of_a_forward_pass(model, prompt, result):
    ids, new = torch.tensor([prompt]), torch.tensor([result["ids"]])
    if model.config.is_encoder_decoder:
        logits = model(ids, decoder_input_ids=torch.cat([torch.tensor([[START]]), new], 1)).logits[0, :-1]
    else:
        logits = model(torch.cat([ids, new], 1)).logits[0, len(prompt) - 1 : -1]
    assert result["logprobs"] == pytest.approx(logits.log_softmax(-1).gather(1, new.T)[:, 0].tolist(), abs=1e-4)


@settings(max_examples=30)
@given(
    st.sampled_from(["llama", "mistral", "gpt2"]),
    prompt_trees(),
    st.fixed_dictionaries(
        {"max_new_tokens": st.integers(1, 7), "eos_token_id": st.sampled_from([END, STOPS, list(range(60, 160))])},
        optional={
            "stop_strings": st.sampled_from([["7", "t5"], ["3t1", "9"]]),
            "repetition_penalty": st.sampled_from([0.3, 3.0]),
            "min_new_tokens": st.just(1),
        },
    ),
    st.none() | st.integers(0, 30),
    st.none() | st.integers(1, 4),
)
def test_any_tree_gives_each_prompt_alone_from_few_tokens(kind, prompts, options, room, batch_size):
    model, max_tokens = tried(kind), room and max(map(len, prompts)) + options["max_new_tokens"] + room - 1
    with forward_passes(model) as shapes:
        found = generated(model, prompts, batch_size=batch_size, max_tokens=max_tokens or None, **options)
    assert_as_alone(model, found, prompts, **options)
    least = distinct_tokens([{"input_ids": ids} for ids in prompts]) + sum(map(len, ids_of(found)))
    assert sum(rows * width for rows, width in shapes) <= 1.35 * least
    assert max(rows for rows, _ in shapes) <= (batch_size or len(prompts))


IN_OWN_LOOP = {
    "no repeated bigram": {"no_repeat_ngram_size": 2, "repetition_penalty": 0.2},
    "no repeated token": {"no_repeat_ngram_size": 1, "repetition_penalty": 0.2},
    "no repeated trigram": {"no_repeat_ngram_size": 3, "sequence_bias": [[[10], 50.0]]},
    "nothing from the prompt": {"encoder_no_repeat_ngram_size": 1, "repetition_penalty": 0.2},
    "more from the prompt": {"encoder_repetition_penalty": 3.0},
    "a least length": {"min_new_tokens": 3, "eos_token_id": list(range(60, 160))},
    "a least total length": {"generation_config": transformers.GenerationConfig(min_length=12)},
    "a rising wish to stop": {"exponential_decay_length_penalty": (1, 3.0)},
    "forced ends": {"forced_bos_token_id": 77, "forced_eos_token_id": 78},
    "suppressed after a forced start": {"forced_bos_token_id": 77, "begin_suppress_tokens": list(range(78, 200))},
    "suppressed tokens": {"suppress_tokens": list(range(60)), "begin_suppress_tokens": list(range(60, 140))},
    "a bias that looks back": {"sequence_bias": [[[10, 10, 44], 50.0], [[33, 45], 90.0]]},
    "bad words": {"bad_words_ids": [[number] for number in range(130, 200)], "renormalize_logits": True},
    "a stop string longer than a prompt": {"stop_strings": ["t10t10t44", "9"], "sequence_bias": [[[44], 50.0]]},
    "a stock processor": {"logits_processor": [transformers.SuppressTokensLogitsProcessor(list(range(90)))]},
    "the default cache by name": {"cache_implementation": "dynamic"},
}
IN_STOCK_LOOP = {
    "a processor of the user's": {"logits_processor": [lambda _, scores: -scores]},
    "a criterion of the user's": {"stopping_criteria": [lambda ids, _: ids[:, -1] % 3 == 0]},
    "beams": {"num_beams": 3},
    "prompt lookup": {"prompt_lookup_num_tokens": 2, "repetition_penalty": 0.2},
    "guidance": {"guidance_scale": 2.0},
    "a static cache": {"cache_implementation": "static"},
    "no cache": {"use_cache": False},
    "prefill in chunks": {"prefill_chunk_size": 64},
}


@pytest.mark.filterwarnings("ignore:Unfeasible length constraints")
@pytest.mark.parametrize("name", IN_OWN_LOOP)
def test_each_setting_keeps_its_meaning_while_rows_come_and_go(name):
    options = {**GREEDY, **IN_OWN_LOOP[name]}
    assert_as_alone(tried(), generated(tried(), batch_size=4, **options), **options)


@pytest.mark.parametrize("name", IN_STOCK_LOOP)
def test_details_from_the_stock_loop(name):
    options, prompts = {**GREEDY, **IN_STOCK_LOOP[name]}, PROMPTS[:4]
    for prompt, result in zip(prompts, generated(tried(), prompts, in_own_loop=False, **options), strict=True):
        assert result["ids"] == generated_alone(tried(), prompt, **options)["ids"]
        assert_logprobs_of_a_forward_pass(tried(), prompt, result)
        is_cut = len(result["ids"]) == 6 and result["ids"][-1] not in STOPS
        assert result["finish_reason"] == ("length" if is_cut else "stop")


@pytest.mark.parametrize(
    ("kind", "head", "options"),
    [("t5", "Seq2SeqLM", {}), ("t5", "Seq2SeqLM", {"num_beams": 2}), ("lfm2", "CausalLM", {})],
)
def test_details_from_models_that_keep_the_stock_loop(kind, head, options, monkeypatch):
    monkeypatch.setattr(continuations, "_MOST_LOGITS", 5000)  # which splits the batch of beams
    model = tried(kind, head)
    for prompt, result in zip(
        PROMPTS[:3], generated(model, PROMPTS[:3], in_own_loop=False, **GREEDY, **options), strict=True
    ):
        assert_logprobs_of_a_forward_pass(model, prompt, result)


def test_the_models_own_generation_config_is_followed():
    model = copy.deepcopy(tried())
    model.generation_config.update(repetition_penalty=0.3, max_new_tokens=4, eos_token_id=STOPS, stop_strings=["7"])
    assert_as_alone(model, generated(model))


def test_a_streamer_hears_each_prompt_alone_and_in_order():
    heard = []
    streamer = type("Streamer", (), {"put": lambda _, ids: heard.extend(ids.flatten().tolist()), "end": lambda _: None})
    found = generated(tried(), PROMPTS[:2], in_own_loop=False, streamer=streamer(), batch_size=1, **GREEDY)
    assert heard == PROMPTS[0] + found[0]["ids"] + PROMPTS[1] + found[1]["ids"]


def lora(model, **settings):
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], init_lora_weights=False, **settings
    )
    return peft.get_peft_model(model, config).eval()


def with_own_generate(model):
    stock = model.generate
    model.generate = lambda **inputs: stock(**inputs, suppress_tokens=list(range(90)))
    return model


CHANGES = {
    "LoRA": (lora, True),
    "eager attention": (lambda model: model.set_attn_implementation("eager") or model, True),
    "padding-free": (lambda model: hfpad.padding_free(model, share_prefixes=True), True),
    "a generate of its own": (with_own_generate, False),
    "a learned prefix": (
        lambda model: peft.get_peft_model(model, peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)),
        False,
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_changed_models(name):
    change, in_own_loop = CHANGES[name]
    model = change(build("llama", "CausalLM"))
    assert_as_alone(model, generated(model, PROMPTS[:4], in_own_loop=in_own_loop, **GREEDY), PROMPTS[:4], **GREEDY)


def test_an_activated_lora_keeps_the_stock_loop():
    generated(
        lora(build("llama", "CausalLM"), alora_invocation_tokens=[11, 12]), PROMPTS[:2], in_own_loop=False, **GREEDY
    )


@pytest.mark.parametrize("part", ["forward", "layer", "layer in place"])
def test_a_compiled_model_keeps_the_stock_loop(part):
    model = copy.deepcopy(tried())
    if part == "forward":
        model.forward = torch.compile(model.forward, backend="eager", fullgraph=True)
    elif part == "layer":
        model.model.layers[0] = torch.compile(model.model.layers[0], backend="eager")
    else:
        model.model.layers[0].compile(backend="eager")
    with torch.compiler.set_stance("force_eager"):  # Compiling would take seconds.
        generated(model, PROMPTS[:2], in_own_loop=False, **GREEDY)


def test_a_model_that_the_trial_finds_different_keeps_the_stock_loop():
    model = build("llama", "CausalLM")
    model.model.norm.register_forward_hook(lambda _, args, states: states + states.mean(1, keepdim=True))
    generated(model, in_own_loop=False, **GREEDY)


def test_bfloat16_is_as_near_to_float32_as_stock_code_is():
    model = copy.deepcopy(tried()).bfloat16()
    options = {"max_new_tokens": 4, "sequence_bias": [[[44], 50.0]]}
    exact, stock = ([generated_alone(each, ids, **options) for ids in PROMPTS] for each in (tried(), model))
    exact, stock, own = (
        np.array([one["logprobs"] for one in each]) for each in (exact, stock, generated(model, **options))
    )
    assert np.linalg.norm(own - exact) < 2 * np.linalg.norm(stock - exact)


def test_past_a_threshold_of_the_model_prompts_keep_the_stock_loop():
    model = build(
        "llama", "CausalLM", max_position_embeddings=28, rope_parameters={"rope_type": "dynamic", "factor": 2.0}
    )
    tok = hfpad.PolicyTokenizer(word_tokenizer(closes=False), hfpad.Policy(64))
    for prompts, is_past in ((PROMPTS[2:4], False), (PROMPTS[:2], True)):
        with stock_loop_reasons() as reasons:
            hfpad.generate(model, tok, prompts, **GREEDY)
        assert bool(reasons) == is_past


def test_a_window_that_only_the_cache_has_keeps_the_stock_loop():
    model = build("llama", "CausalLM", sliding_window=30)  # wider than the trial's rows
    prompts = [[*PROMPTS[1], *range(50, end)] for end in (70, 60)]
    assert_as_alone(model, generated(model, prompts, in_own_loop=False, **GREEDY), prompts, **GREEDY)
    assert_as_alone(model, generated(model, **GREEDY), **GREEDY)


def test_eight_samples_compute_their_prompt_once():
    model = tried()
    for budget in ({}, {"batch_size": 3}):
        with forward_passes(model) as shapes:
            [samples] = generated(model, [PROMPTS[1]], **{**SAMPLING, "num_return_sequences": 8}, **budget)
        assert sum(rows * width for rows, width in shapes) == len(PROMPTS[1]) - 1 + sum(map(len, ids_of(samples)))
        assert len({*map(tuple, ids_of(samples))}) == 8
    assert_logprobs_of_a_forward_pass(model, PROMPTS[1], samples[-1])


def test_a_prefix_is_computed_once_across_batches():
    prompts = [[*PROMPTS[1], 50 + number, 60] for number in range(9)]
    with forward_passes(model := tried()) as shapes:
        generated(model, prompts, max_new_tokens=1, max_tokens=30)
    assert sum(rows * width for rows, width in shapes) == len(PROMPTS[1]) + 2 * 9


def sampled(seed, prompts=PROMPTS[:4], **options):
    model = tried()  # Building it draws random numbers.
    torch.manual_seed(seed)
    return ids_of(generated(model, prompts, **{**SAMPLING, **options}))


def test_a_seed_repeats_the_samples_under_any_budget():
    assert sampled(0) == sampled(0, batch_size=1) == sampled(0, max_tokens=40) != sampled(1)


def test_equal_prompts_get_samples_of_their_own():
    first, second = sampled(0, [PROMPTS[0]] * 2)
    assert len({*first, *second}) == 6


def test_samples_follow_the_warped_distribution_step_by_step():
    options = {"temperature": 0.5, "top_k": 3, "max_new_tokens": 2, "eos_token_id": None}
    [samples] = sampled(0, [[10, 11]], num_return_sequences=1500, **options)

    def odds(*ids):
        top = tried()(torch.tensor([[10, 11, *ids]])).logits[0, -1].topk(3)
        return zip(top.indices.tolist(), (top.values / 0.5).softmax(0).tolist(), strict=True)

    expected = {(first, second): 1500 * p * q for first, p in odds() for second, q in odds(first)}
    counts = Counter(samples)
    assert counts.keys() <= expected.keys()
    assert sum((counts[pair] - mean) ** 2 / mean for pair, mean in expected.items()) < 26  # p = 0.001 for 8 degrees


def test_greedy_decoding_draws_no_random_number():
    model, state = tried(), torch.get_rng_state()
    generated(model, **GREEDY)
    assert torch.equal(state, torch.get_rng_state())


def test_a_prompt_with_nan_is_named_and_harms_no_other():
    model = copy.deepcopy(tried())
    model.get_input_embeddings().weight.data[9] = torch.nan
    prompts = [[10, 11], [9, 10, 11, 12, 13], [12]]
    assert_as_alone(model, generated(model, prompts, **GREEDY)[::2], prompts[::2], **GREEDY)
    with pytest.raises(HfpadError, match="Row 1 of column 'prompts' has no token to sample"):
        generated(model, prompts, **SAMPLING)


@contextlib.contextmanager
def out_of_memory(model, when):
    """The last layer fails if `when(rows, columns, number of the pass)`. The layers before have then written keys."""
    failures, passes = [], []

    def fail(_, args):
        passes.append(args[0].shape[:2])
        if when(*passes[-1], len(passes)):
            failures.append(passes[-1])
            raise torch.OutOfMemoryError("CUDA out of memory.")

    with model.model.layers[-1].register_forward_pre_hook(fail):
        yield
    assert failures


@pytest.fixture
def _no_collection(monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: 0)  # It takes longer than these tests.


@pytest.mark.usefixtures("_no_collection")
@pytest.mark.parametrize(
    "when", [lambda rows, *_: rows > 2, lambda rows, columns, number: number in (1, 7, 12)], ids=["rows", "midway"]
)
def test_running_out_of_memory_changes_no_output(when, caplog):
    expected = sampled(0, repetition_penalty=2.0, min_new_tokens=3)
    with out_of_memory(tried(), when), caplog.at_level(logging.WARNING, "hfpad"):
        assert sampled(0, repetition_penalty=2.0, min_new_tokens=3) == expected
    assert "ran out of memory" in caplog.text


@pytest.mark.usefixtures("_no_collection")
def test_a_prefill_that_is_too_large_does_not_cost_most_of_the_rows():
    prompts = [[10 + number] * 20 for number in range(160)]
    with out_of_memory(tried(), lambda rows, columns, _: rows * columns > 600), forward_passes(tried()) as shapes:
        generated(tried(), prompts, max_new_tokens=1)
    assert shapes[-1] == (80, 1)


@pytest.mark.usefixtures("_no_collection")
def test_the_stock_loop_survives_running_out_of_memory():
    with out_of_memory(tried(), lambda rows, *_: rows > 2):
        found = generated(tried(), PROMPTS[:5], in_own_loop=False, use_cache=False, **GREEDY)
        samples = generated(tried(), PROMPTS[0], in_own_loop=False, use_cache=False, **SAMPLING)
    assert_as_alone(tried(), found, PROMPTS[:5], **GREEDY)
    assert len({*map(tuple, ids_of(samples))}) == 3


@pytest.mark.usefixtures("_no_collection")
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}])
def test_a_prompt_that_cannot_fit_is_named(options, monkeypatch):
    monkeypatch.setattr(runner, "BLOCK_ROWS", 2)
    hfpad.generate(tried(), TOK, [[10], [11]], **GREEDY, **options)  # for the trial, whose rows are longer than 20
    with (
        out_of_memory(tried(), lambda _, columns, __: columns > 20),
        pytest.raises(HfpadError, match=r"Row 3 of column 'prompts' does not fit in memory even alone, with 24 tokens"),
    ):
        hfpad.generate(tried(), TOK, [[10], [11], [12], PROMPTS[1]], **GREEDY, **options)


def test_a_prompt_over_the_budget_is_named():
    with pytest.raises(HfpadError, match="Row 1 counts for 30 tokens, over max_tokens=29"):
        generated(tried(), PROMPTS[:2], max_tokens=29, **GREEDY)


@pytest.mark.parametrize("options", [{}, {"use_cache": False}])
def test_outputs_that_reach_the_limit_are_counted_in_one_warning(options, monkeypatch):
    monkeypatch.setattr(runner, "BLOCK_ROWS", 5)
    with warnings.catch_warnings():
        warnings.simplefilter("error", HfpadWarning)
        found = hfpad.generate(tried(), TOK, PROMPTS, details=True, **GREEDY, **options)
        hfpad.generate(tried(), TOK, PROMPTS, max_new_tokens=1, eos_token_id=list(range(200)), **options)
    cut = [each["ids"][-1] not in STOPS for each in found]
    assert [each["finish_reason"] for each in found] == ["length" if each else "stop" for each in cut]
    assert 0 < sum(cut) < len(cut)
    with pytest.warns(HfpadWarning, match=f"{sum(cut)} of 9 outputs reached max_new_tokens=6") as heard:
        assert hfpad.generate(tried(), TOK, PROMPTS, **GREEDY, **options) == [each["text"] for each in found]
    assert len(heard) == 1
    assert list(found[0]) == ["text", "ids", "logprobs", "finish_reason"]


def test_an_eos_that_the_limit_forces_is_the_limits():
    found = generated(tried(), PROMPTS[:2], max_new_tokens=2, forced_eos_token_id=END)
    assert [(each["ids"][-1], each["finish_reason"]) for each in found] == [(END, "length")] * 2


def test_progress_counts_prompts_and_tokens(monkeypatch):
    calls = []
    monkeypatch.setattr(runner.Runner, "advance", lambda _, *args: calls.append(args))
    found = sampled(0)
    assert sum(done for done, _ in calls) == 4
    assert calls[-1][1] == f"{sum(len(ids) for each in found for ids in each)} new tokens"


def mixed_containers(rows):
    return [list(torch.tensor(rows[0])), np.array(rows[1])]


@pytest.mark.parametrize("convert", [list, tuple, np.array, torch.tensor, mixed_containers])
def test_ids_in_any_container_give_what_their_texts_give(convert):
    texts = ["t10 t11", "t10 t12"]
    expected = hfpad.generate(tried(), TOK, texts, **GREEDY)
    ids = convert([[START, 10, 11], [START, 10, 12]])
    assert hfpad.generate(tried(), TOK, ids, **GREEDY) == expected
    assert hfpad.generate(tried(), TOK, ids[1], **GREEDY) == expected[1]


def test_ids_that_are_too_long_are_cut_as_their_text_is():
    tok = hfpad.PolicyTokenizer(word_tokenizer(closes=False), hfpad.Policy(3))
    with pytest.warns(HfpadWarning, match="Prompts may have 3 tokens"):
        found = hfpad.generate(tried(), tok, [[START, 10, 11, 12], [9, 10, 11, 12]], details=True, **GREEDY)
    assert_as_alone(tried(), found, [[START, 11, 12], [10, 11, 12]], **GREEDY)


@pytest.mark.parametrize(
    ("prompts", "message"),
    [
        ([[], [10]], r"Row 0 of column 'prompts' is \[\]. Where prompts are token ids"),
        ([[10], "t10"], "Row 1 of column 'prompts' is 't10'. Where prompts are token ids"),
        ([[10], [11, -100]], "Row 1 of column 'prompts' holds -100, which is not a token id"),
        ([[10], [11, 1.5]], "holds 1.5"),
        (torch.tensor([[10.0, 11.0]]), "Row 0 of column 'prompts' holds 10.0"),
        ([[10], [200]], "Row 1 has the id 200, and the model has 200 embeddings"),
        ([[200], [10]], "Row 0 has the id 200, and the model has 200 embeddings"),
        (torch.tensor([[10, 11], [PAD, 12]]), "Row 1 of column 'prompts' seems to be padded"),
    ],
)
def test_bad_ids_are_named(prompts, message):
    with pytest.raises(HfpadError, match=message):
        hfpad.generate(tried(), TOK, prompts, **GREEDY)


@pytest.mark.parametrize("stop_strings", ["你好", [7], 7])
@pytest.mark.parametrize("prompts", [PROMPTS, "t5"])
def test_stop_strings_that_cannot_match_are_refused(prompts, stop_strings):
    with pytest.raises(HfpadError, match="stop_strings must be a string or a list of strings that this tokenizer can"):
        hfpad.generate(tried(), TOK, prompts, stop_strings=stop_strings, **GREEDY)


class Transfers(TorchFunctionMode):
    """Counts the calls that would copy between the host and a GPU, and so wait for it."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in ("tensor", "as_tensor", "tolist", "item", "numpy", "__bool__", "__int__")
        return function(*args, **kwargs or {})


def test_waiting_for_the_device_does_not_grow_with_the_rows_or_the_layers():
    skip_if_old(True, "no_repeat_ngram_size itself copies each row to the host")
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "repetition_penalty": 2.0, "no_repeat_ngram_size": 2}

    def transfers(model, rows):
        with Transfers() as counter:
            generated(model, [[10 + row, 9] for row in range(rows)], do_sample=True, top_p=0.9, **options)
        return counter.count

    assert 0 < transfers(tried(), 2) == transfers(tried(), 40) == transfers(tried(num_hidden_layers=1), 2)
