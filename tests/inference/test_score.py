"""`score` gives what a forward pass over each request alone gives."""

import gc
import weakref

import numpy as np
import peft
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import hfpad
from hfpad import HfpadError, HfpadWarning, Policy, PolicyTokenizer, Truncation, Windows
from hfpad.encoding.encoder import Encoder
from hfpad.encoding.holder import setup_of
from hfpad.inference import log_probs
from hfpad.inference.choice_tokens import tokenize_choices
from hfpad.modeling.padding_free.flattening import is_padding_free, shares_prefixes
from tests.modeling.families import START, build, word_tokenizer
from tests.support import LONG, any_text, plain_ids, stock, texts, tiny
from tests.support import tok as real_tok

WORDS = word_tokenizer()  # It puts BOS before a text and EOS after it.


@pytest.fixture(autouse=True)
def every_trial_pays(monkeypatch):
    monkeypatch.setattr(log_probs, "TOKENS_TO_TRY_HEAD", 0)
    monkeypatch.setattr(log_probs, "TOKENS_TO_TRY_SHARING", 0)


def text(ids):
    return "".join(f" t{number}" for number in ids)


@torch.no_grad()
def alone(model, context, targets):
    ids = torch.tensor([*context, *targets])
    logits = model(input_ids=ids[None]).logits[0, -len(targets) - 1 : -1]
    logprob = logits.log_softmax(-1)[range(len(targets)), targets].sum().item()
    is_greedy = logits.argmax(-1).tolist() == list(targets)
    return {"logprob": pytest.approx(logprob, rel=1e-4, abs=1e-4), "tokens": len(targets), "is_greedy": is_greedy}


SHOTS = list(range(20, 40))
CONTEXTS = [[*SHOTS, 50, 51], [60, 61], [*SHOTS, 52]]
CHOICES = [[[70], [70, 71, 72], [73, 74]], [[75, 76]], [[77], [77], [78, 79]]]


def check(model, tok=WORDS, **options):
    found = hfpad.score(model, tok, map(text, CONTEXTS), [map(text, some) for some in CHOICES], **options)
    pairs = zip(CONTEXTS, CHOICES, strict=True)
    assert found == [[alone(model, [START, *context], choice) for choice in some] for context, some in pairs]


def tokens_run(model):
    sizes = []
    model.get_input_embeddings().register_forward_hook(lambda module, args, output: sizes.append(args[0].numel()))
    return sizes


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt2", "lfm2", "bloom", "rwkv", "prophetnet"])
def test_choices_equal_each_alone(kind):
    model = build(kind, "CausalLM")
    check(model)
    assert not is_padding_free(model)


@pytest.mark.parametrize(
    "adapter",
    [
        peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
        peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    ],
)
def test_adapters(adapter):
    check(peft.get_peft_model(build("llama", "CausalLM"), adapter).eval())


def test_each_distinct_token_is_run_once():
    model = build("llama", "CausalLM")
    sizes = tokens_run(model)
    hfpad.score(model, WORDS, [text(ids) for ids in CONTEXTS], [[text(ids) for ids in some] for some in CHOICES])
    rows = [(START, *context, *choice) for context, some in zip(CONTEXTS, CHOICES, strict=True) for choice in some]
    assert sizes[-1] == len({row[: stop + 1] for row in rows for stop in range(len(row))})


@pytest.mark.parametrize("shares", [False, True])
def test_a_model_without_padding_is_handed_back_as_it_was(shares):
    model = hfpad.padding_free(build("llama", "CausalLM"), share_prefixes=shares)
    check(model, batch_size=2)
    model.train()
    hfpad.score(model, WORDS, text(SHOTS), [" t50", " t51"])
    assert (is_padding_free(model), shares_prefixes(model), model.training) == (True, shares, True)


@pytest.fixture(scope="module")
def sharing():
    return hfpad.padding_free(build("mistral", "CausalLM"), share_prefixes=True), build("mistral", "CausalLM")


few_words = st.lists(st.integers(5, 6), max_size=8)


@settings(max_examples=15)
@given(st.lists(st.tuples(few_words, few_words.filter(len)), min_size=1, max_size=9), st.integers(17, 60))
def test_any_requests_under_any_budget(sharing, requests, max_tokens):
    contexts, choices = ([text(ids) for ids in side] for side in zip(*requests, strict=True))
    found = hfpad.score(sharing[0], WORDS, contexts, choices, max_tokens=max_tokens)
    assert found == [alone(sharing[1], [START, *context], choice) for context, choice in requests]


def test_is_greedy():
    model = build("llama", "CausalLM")
    best = model.generate(torch.tensor([[START, 20, 21]]), max_new_tokens=3, do_sample=False)[0, 3:].tolist()
    found = hfpad.score(model, WORDS, " t20 t21", [text(best), text([*best[:2], best[2] + 1])])
    assert [each["is_greedy"] for each in found] == [True, False]


def test_whole_texts_get_no_eos_and_one_bos():
    model = build("llama", "CausalLM")
    expected = alone(model, [START], SHOTS)
    assert hfpad.score(model, WORDS, text(SHOTS)) == expected
    assert hfpad.score(model, WORDS, [f"<s>{text(SHOTS)}", text(SHOTS)]) == [expected] * 2
    assert hfpad.score(model, WORDS, []) == []


def test_windows_score_each_token_once():
    model, tok = build("llama", "CausalLM"), PolicyTokenizer(WORDS, Policy(13, windows=Windows(4)))
    parts = [alone(model, [START], SHOTS[:12]), alone(model, [START, *SHOTS[8:12]], SHOTS[12:])]
    found = hfpad.score(model, tok, text(SHOTS))
    assert (found["logprob"], found["tokens"]) == (pytest.approx(sum(each["logprob"].expected for each in parts)), 20)
    assert hfpad.score(model, tok, text(SHOTS[:2]), text(SHOTS[2:]))["tokens"] == 18


def test_a_text_longer_than_the_model_is_read_whole():
    model = build("gpt2", "CausalLM")
    assert hfpad.score(model, WORDS, text(SHOTS * 15))["tokens"] == 300


def test_a_long_context_loses_its_start_with_a_warning():
    model, tok = build("llama", "CausalLM"), PolicyTokenizer(WORDS, Policy(10))
    with pytest.warns(HfpadWarning, match="13 of 22 tokens"):
        assert hfpad.score(model, tok, text(SHOTS), " t50 t51") == alone(model, [START, *SHOTS[-7:]], [50, 51])
    with pytest.raises(HfpadError, match="forbids cutting"):
        hfpad.score(model, tok.with_policy(Policy(10, truncation=Truncation("error"))), text(SHOTS), " t50")


def test_without_bos_and_across_the_boundary():
    model, tok = tiny("gpt2", "ForCausalLM")
    ids = stock("gpt2").encode("Chai is life")
    assert hfpad.score(model, tok, ["Chai is life", "Yes"]) == [
        alone(model, ids[:1], ids[1:]),
        {"logprob": 0, "tokens": 0, "is_greedy": True},
    ]
    found = hfpad.score(model, tok, ["Chai is", "Chai is ", "Chai is li"], [" life", "life", "fe"])
    assert found == [alone(model, ids[:-1], ids[-1:])] * 3
    with pytest.raises(HfpadError, match=r"Row 1.*no token before its continuation"):
        hfpad.score(model, tok, ["Chai", ""], [[" is", " was"], ["Yes"]])


@pytest.mark.parametrize(
    ("texts", "continuations", "message"),
    [
        (["t5", "t6"], ["t7"], "texts has 2 rows and continuations has 1"),
        (["t5", None], None, "Row 1.*not a string"),
        (["t5", "t6"], [[" t7"], [" t7", 3]], "Row 1.*is 3, not a string"),
        (["t5", "t6"], [" t7", None], "Row 1.*not a string or a list"),
        (["t5", "t6"], [" t7", ""], "Row 1.*is empty"),
        (["t5", "t6"], [[" t7", " t8"], " "], "Row 1.*makes no token"),
    ],
)
def test_bad_requests(sharing, texts, continuations, message):
    with pytest.raises(HfpadError, match=message):
        hfpad.score(sharing[1], WORDS, texts, continuations)


def test_a_masked_model_is_refused():
    with pytest.raises(HfpadError, match="AutoModelForCausalLM"):
        hfpad.score(build("bert", "MaskedLM"), WORDS, "t5")


def test_a_model_is_tried_for_sharing_again_only_once_it_has_changed():
    model = build("llama", "CausalLM")
    sizes, passes = tokens_run(model), []
    for change in (None, None, model.double):
        sizes.clear()
        hfpad.score(change() if change else model, WORDS, text(SHOTS), [" t50", " t51"])
        passes.append(len(sizes))
    assert passes[0] == passes[2] > passes[1] == 1  # the one batch
    reference = weakref.ref(model)
    del model, change
    gc.collect()
    assert reference() is None


def test_a_head_that_has_changed_since_the_last_call_is_read_again():
    model = build("gemma2", "CausalLM")
    check(model)
    model.config.final_logit_softcapping = 0.5
    check(model)
    model.lm_head.register_forward_hook(lambda module, args, logits: -logits)
    check(model)


def test_a_model_that_sees_ahead_is_refused():
    with pytest.raises(hfpad.HfpadError, match="sees the tokens that it is to predict"):
        hfpad.score(*tiny("bert", "ForCausalLM"), "Chai is life")
    assert hfpad.score(*tiny("bert", "ForCausalLM", is_decoder=True), "Chai is life")["logprob"] < 0


def test_an_id_that_the_model_lacks_names_its_row():
    model, _ = tiny("gpt2", "ForCausalLM")
    other = hfpad.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    other.add_tokens(["<new>"])
    with pytest.raises(hfpad.HfpadError, match=r"[Rr]ow 1 .*id 50,257.*50,257 embeddings"):
        hfpad.score(model, other, ["Chai is life", "Chai is <new>"])


@pytest.mark.parametrize(
    ("context", "choices"),
    [
        ("Wheels on a sledge: ", ["none", "2"]),
        ("Chai is li", ["fe", " 2", "quid"]),
        ("Wheels on a sledge:\n", ["\nnone", "2"]),
        (f"{LONG}. Wheels on a sled", ["ge", "s", "."]),
    ],
)
def test_the_odds_of_choices_are_those_of_the_whole_texts(context, choices):
    model, tok = tiny("llama", "ForCausalLM")
    whole = [alone(model, ids[:1], ids[1:]) for ids in (plain_ids("smollm", context + each) for each in choices)]
    calls = [hfpad.score(model, tok, context, choices)]
    if context.endswith(" "):
        calls.append(hfpad.score(model, tok, [context] * len(choices), choices))
    for found in calls:
        gaps = [full["logprob"].expected - each["logprob"] for full, each in zip(whole, found, strict=True)]
        assert gaps == pytest.approx([gaps[0]] * len(choices), abs=1e-3)


def test_choices_of_any_length_follow_the_same_cut_context():
    model, tok = build("llama", "CausalLM"), PolicyTokenizer(WORDS, Policy(10))
    with pytest.warns(HfpadWarning):
        found = hfpad.score(model, tok, text(SHOTS), [" t50", " t51 t52 t53"])
    assert found == [alone(model, [START, *SHOTS[-6:]], choice) for choice in ([50], [51, 52, 53])]


def test_a_context_is_tokenized_once(monkeypatch):
    (model, tok), sizes, tokenize = tiny("gpt2", "ForCausalLM"), [], Encoder.tokenize

    def counted(encoder, texts, **options):
        sizes.extend(map(len, texts))
        return tokenize(encoder, texts, **options)

    monkeypatch.setattr(Encoder, "tokenize", counted)
    context = f"{LONG}. " * 40
    hfpad.score(model, tok, context, [str(number) for number in range(20)])
    assert len(context) <= sum(sizes) < 1.6 * len(context)


@pytest.mark.parametrize("name", ["gpt2", "roberta", "xlmr", "smollm", "bert"])
@settings(max_examples=25)
@given(any_text, st.lists(texts, min_size=2, max_size=3))
@example("=" * 700, ["=" * 70 + "a", "-a"])
@example("1" * 100, ["11", "a"])
def test_choices_get_the_ids_of_the_whole_texts(name, context, choices):
    context, encoder = f"{LONG} {context}", Encoder(setup_of(real_tok(name), "test"))
    whole, shared = tokenize_choices([context] * len(choices), choices, np.zeros(len(choices), int), encoder)
    assert whole.tolist() == [plain_ids(name, context + choice) for choice in choices]
    assert len({tuple(ids[:size]) for ids, size in zip(whole.tolist(), shared, strict=True)}) == 1
