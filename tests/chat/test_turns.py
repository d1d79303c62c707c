"""Which turns are trained, and which are kept under a limit."""

import json

import datasets
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hfpad import HfpadError, Ledger, Policy, Truncation, Windows, tasks
from tests.chat.helpers import reply, said, said_in, user
from tests.chat.real_templates import real
from tests.chat.sweep import conversation, run, targets, words
from tests.support import data_file, tok

TALK = [user("A?"), reply("a."), user("B?"), reply("b."), user("C?"), reply("c.")]


def flagged(**flags):
    """`flagged(a={"weight": 0})` gives that key to the message whose text begins with "a"."""
    return [{**message, **flags.get(message["content"][0], {})} for message in TALK]


@pytest.mark.parametrize(
    ("messages", "train_on", "expected"),
    [
        (TALK, "assistant", "abc"),
        (TALK, "last", "c"),
        ([*TALK, user("D?")], "last", "c"),
        (flagged(a={"weight": 0}, b={"weight": 1.0}), "assistant", "bc"),
        (flagged(b={"train": False}), "assistant", "ac"),
        (flagged(a={"train": True}), "last", "ac"),
    ],
)
def test_choosing_replies(messages, train_on, expected):
    assert said(real("qwen2"), messages, train_on=train_on) == [f"{letter}.<|im_end|>" for letter in expected]


@pytest.mark.parametrize("name", ["qwen2", "llama3", "glm4moe", "mistral"])
@pytest.mark.parametrize("messages", [TALK, TALK[:-1]])
def test_all_trains_every_token(name, messages):
    rows = run(real(name), messages, None, {}, train_on="all")[0]
    assert rows["labels"] == rows["input_ids"]
    assert len(rows["labels"]) == 1


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "glm4_7", "qwen2_5"])
@settings(max_examples=6)
@given(st.integers(0, 10**6))
def test_all_trains_each_message_once_however_many_rows_there_are(name, seed):
    messages, tools, options = conversation(seed)
    rows, ledger, _ = run(real(name), messages, tools, options, train_on="all")
    trained = words([text for _, text in targets(real(name), rows)])
    wanted = words([message for message in messages if message.get("weight", 1)])
    assert len(trained) == len(set(trained))
    assert set(trained) <= set(wanted)
    assert len(wanted) - len(trained) <= ledger.fields_left_out


def test_a_question_can_ask_to_be_trained_or_not():
    assert said(real("qwen2"), flagged(B={"train": True}), train_on="last") == [
        "\n<|im_start|>user\nB?<|im_end|>\n<|im_start|>assistant\n",
        "c.<|im_end|>",
    ]
    assert "B?" not in "".join(said(real("qwen2"), flagged(B={"weight": 0}), train_on="all"))


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        (flagged(a={"weight": -0.5}), "weight=-0.5 in message 1. Give a finite number of at least 0"),
        (flagged(a={"train": "no"}), "train='no' in message 1"),
        ([user("A?"), reply("a.", weight=0)], "no token to train on: every reply has a weight of 0"),
    ],
)
def test_bad_choices(messages, message):
    with pytest.raises(HfpadError, match=message):
        said(real("qwen2"), messages)
    with pytest.raises(HfpadError, match="Did you mean 'last'"):
        tasks.Chat(train_on="lats")


def test_where_only_the_last_reply_is_trained_the_oldest_turns_go():
    expected = run(real("qwen2"), TALK[2:], None, {}, train_on="last")[0]
    limited = real("qwen2").with_policy(Policy(expected["length"][0]))
    assert run(limited, TALK, None, {}, train_on="last")[0] == expected


@pytest.mark.parametrize("name", ["qwen3", "glm4moe", "phi3"])
@pytest.mark.parametrize(("side", "kept"), [("right", TALK[:4]), ("left", TALK[2:])])
def test_a_cut_conversation_has_the_rows_of_the_turns_that_stay(name, side, kept):
    expected = run(real(name), kept, None, {})[0]
    limited = real(name).with_policy(Policy(max(expected["length"]), truncation=Truncation(side=side)))
    rows, ledger, _ = run(limited, TALK, None, {})
    assert rows == expected
    assert ledger.tokens_dropped == sum(run(real(name), TALK, None, {})[0]["length"]) - sum(rows["length"])


def test_windows_lose_no_reply_of_real_dialogues():
    dialogues = [json.loads(line)["messages"] for line in data_file("sgd_chat.jsonl").read_text("utf-8").splitlines()]
    dialogues, tokenizer = dialogues[::6], tok("smollm", Policy(256, windows=Windows(64)))
    prepared = tokenizer.prepare(datasets.Dataset.from_dict({"messages": dialogues}), tasks.Chat())
    replies = [f"{m['content']}<|im_end|>" for messages in dialogues for m in messages if m["role"] == "assistant"]
    assert said_in(tokenizer, prepared) == replies
    assert max(prepared["length"]) <= 256
    assert str(Ledger.of(prepared)) == f"100 rows in, {len(prepared)} out; nothing lost"
    assert len(prepared) > 130


@pytest.mark.parametrize(("stride", "windows"), [(0, [(0, 4), (4, 6)]), (30, [(0, 4), (2, 6)])])
def test_a_window_keeps_the_system_turn_and_the_exchanges_that_fit_in_the_stride(stride, windows):
    system, stock = {"role": "system", "content": "S"}, real("qwen2").tokenizer
    expected = [stock.apply_chat_template([system, *TALK[start:stop]])["input_ids"] for start, stop in windows]
    windowed = real("qwen2").with_policy(Policy(len(expected[0]) + 5, windows=Windows(stride)))
    assert run(windowed, [system, *TALK], None, {})[0]["input_ids"] == expected


@pytest.mark.parametrize("name", ["qwen3", "glm4moe", "qwen2_5"])
@settings(max_examples=8)
@given(st.integers(0, 10**6), st.integers(0, 200), st.sampled_from(["assistant", "last", "all"]))
def test_windows_train_what_no_limit_would(name, seed, stride, train_on):
    messages, _, options = conversation(seed)
    whole = run(real(name), messages, None, options, train_on=train_on)[0]
    limit = max(max(whole["length"]) * 3 // 4, stride + 1)
    try:
        rows = run(
            real(name).with_policy(Policy(limit, windows=Windows(stride))), messages, None, options, train_on=train_on
        )[0]
    except HfpadError as error:
        assert "for a single exchange" in str(error)  # noqa: PT017
        return
    assert max(rows["length"]) <= limit
    ours, theirs = (sorted(words([text for _, text in targets(real(name), each)])) for each in (rows, whole))
    assert ours == theirs
