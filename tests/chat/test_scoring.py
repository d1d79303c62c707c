"""`score` takes a conversation as a context, and scores a reply after the prompt that stock code renders."""

import pytest

import hfpad
from hfpad import HfpadError, HfpadWarning, Policy, PolicyTokenizer
from tests.chat.helpers import reply, user
from tests.chat.real_templates import real
from tests.chat.sweep import TOOLS
from tests.chat.test_generating import base_model
from tests.inference.test_score import alone
from tests.support import tiny

SYSTEM = {"role": "system", "content": "S"}
CHATS = [[user("Tea?")], [SYSTEM, user("A?"), reply("a."), user("B?")]]


def rendered(tok, chat, **options):
    is_open = chat[-1]["role"] == "assistant"
    options |= {"add_generation_prompt": not is_open, "continue_final_message": is_open}
    return tok.tokenizer.apply_chat_template(chat, tokenize=False, **options)


def expected(model, tok, chat, choice, **options):
    texts = [rendered(tok, chat, **options), choice]
    return alone(model, *tok.tokenizer(texts, add_special_tokens=False)["input_ids"])


@pytest.mark.parametrize("name", ["qwen3", "llama3", "mistral"])
def test_replies_are_scored_after_the_generation_prompt(name):
    model, choices = base_model(tok := real(name)), ["Yes", "No, thanks."]
    found = hfpad.score(model, tok, CHATS, [choices, "b."])
    assert found == [[expected(model, tok, CHATS[0], each) for each in choices], expected(model, tok, CHATS[1], "b.")]
    assert hfpad.score(model, tok, CHATS[0], "Yes") == expected(model, tok, CHATS[0], "Yes")


def test_each_conversation_has_its_own_tools():
    model, off = base_model(tok := real("qwen3")), {"enable_thinking": False}
    found = hfpad.score(model, tok, CHATS, "Yes", tools=[TOOLS, None], template_kwargs=off)
    assert found == [
        expected(model, tok, CHATS[0], "Yes", tools=TOOLS, **off),
        expected(model, tok, CHATS[1], "Yes", **off),
    ]


def test_a_reply_that_merges_with_an_open_turn_is_scored_as_in_the_rendered_text():
    model, tok = tiny("llama", "ForCausalLM")
    chat, choices = [user("Where?"), reply("In New Yo")], ["rk", " yo"]
    as_text = hfpad.score(model, tok, rendered(tok, chat), choices)
    assert hfpad.score(model, tok, chat, choices) == [pytest.approx(each, abs=1e-4) for each in as_text]


def test_a_greedy_output_scores_its_own_log_probabilities():
    model = base_model(tok := real("qwen3"))
    letters = tok.tokenizer.convert_tokens_to_ids([*"abcdefgh"])
    options = {"max_new_tokens": 4, "sequence_bias": [[[letter], 50.0] for letter in letters], "details": True}
    outputs = hfpad.generate(model, tok, CHATS, **options)
    scores = hfpad.score(model, tok, CHATS, [each["text"] for each in outputs])
    assert [each["logprob"] for each in scores] == pytest.approx([sum(each["logprobs"]) for each in outputs], abs=1e-4)


def test_a_long_conversation_loses_its_oldest_turns_for_all_its_choices():
    model, choices, kept = base_model(whole := real("llama3")), ["b", "b" * 9], [SYSTEM, user("B?")]
    limit = len(whole.tokenizer.encode(rendered(whole, CHATS[1]), add_special_tokens=False)) + 5
    with pytest.warns(HfpadWarning, match="cut"):
        found = hfpad.score(model, PolicyTokenizer(whole.tokenizer, Policy(limit)), CHATS[1], choices)
    assert found == [expected(model, whole, kept, each) for each in choices]


@pytest.mark.parametrize(
    ("texts", "continuations", "message"),
    [
        (CHATS, None, "Give the replies to score as continuations"),
        ([CHATS[0], "Tea?"], "Yes", "Row 1 of column 'texts'"),
        ([CHATS[0], [{"content": "A?"}]], [["a", "b"], "c"], "Row 1 of column 'texts'"),
        (CHATS, [["a", "b"], "c" * 3000], "Row 1 of column 'continuations' leaves its conversation no room"),
    ],
)
def test_bad_requests_are_named(texts, continuations, message):
    with pytest.raises(HfpadError, match=message):
        hfpad.score(base_model(real("qwen3")), real("qwen3"), texts, continuations)
