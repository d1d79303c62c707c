"""The marks, parts and columns of other tools' chat files: each is understood, refused or named."""

import json
import warnings

import datasets
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hfpad
from hfpad import HfpadError, HfpadWarning, Ledger, PolicyTokenizer, Record, tasks
from tests.chat.helpers import calls, reply, result, said, said_in, user
from tests.chat.real_templates import on_bytes, real
from tests.chat.sweep import TOOLS, run
from tests.chat.test_generating import base_model
from tests.chat.test_shapes import SYSTEM, TALK, table

CALL = {"name": "look_up", "arguments": {"q": "x"}}
OTHER_CALL = {"name": "look_up", "arguments": {"q": "y"}}


def text(words, **more):
    return {"type": "text", "text": words, **more}


def tool_call(call, **more):
    return {"role": "tool_call", "content": json.dumps(call), **more}


def mapped(row, task=None, name="qwen2_5"):
    """The rows and the ledger of one example."""
    mapper = real(name).mapper(task or tasks.Chat())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", HfpadWarning)
        return mapper({column: [cell] for column, cell in row.items()}, [0]), mapper.ledger


@pytest.mark.parametrize(
    ("message", "named"),
    [
        (user([{"type": "image"}, text("A?")]), "{'type': 'image'}"),
        (user([{"type": "image_url", "value": "a.png"}]), "image_url"),
        (user([{"type": "input_audio", "input_audio": {"data": "AA"}}]), "input_audio"),
        (user([{"type": "file", "file": {"file_id": "f"}}]), "file_id"),
        (user([{"video": "a.mp4"}, {"text": "A?"}]), "a.mp4"),
        (user("A?", images=["a.png"]), r"images=\['a.png'\]"),
        (result([text("Seen:"), {"type": "input_image", "image_url": "a.png"}]), "input_image"),
        (user([{"type": "tool_result", "content": [{"type": "image", "source": {}}]}]), "'image'"),
    ],
)
def test_media_are_refused_by_name(message, named):
    tok, problem = real("qwen3_vl"), f"{named}.* in message 0, and a tokenizer reads only text"
    for task in (tasks.Chat(), tasks.Classification("messages")):
        with pytest.raises(HfpadError, match=problem):
            mapped({"messages": [message, reply("a.")]}, task, "qwen3_vl")
    with pytest.raises(HfpadError, match=problem):
        hfpad.generate(base_model(tok), tok, [message])


@pytest.mark.parametrize("task", [tasks.Chat(), tasks.Classification("messages"), tasks.Completion()])
@pytest.mark.parametrize("column", ["images", "audios", "video"])
def test_a_column_of_media_is_refused_where_it_holds_something(task, column):
    row = {"messages": TALK, "prompt": "A?", "completion": "a."}
    dataset = table({**row, column: []}, {**row, column: ["a.bin"]})
    with pytest.raises(HfpadError, match=f"Row 1 of column '{column}' .*reads only text"):
        real("qwen2").prepare(dataset, task)


@pytest.mark.parametrize(
    "mark",
    [
        *({key: 0} for key in ("loss", "loss_scale", "loss_weight", "training", "step_loss_mask")),
        {"loss": False},
        {"masked": True},
        {"loss": True, "loss_scale": 0.0},
        {"content": [text("a.", train=False)]},
        {"train_detail": [{"begin_offset": 0, "end_offset": 1, "train": False}]},
    ],
)
def test_a_reply_that_is_marked_is_not_trained(mark):
    rows, ledger = mapped({"messages": [TALK[0], {**TALK[1], **mark}, *TALK[2:]]})
    assert rows == mapped({"messages": TALK}, tasks.Chat(train_on="last"))[0]
    assert str(ledger).endswith("nothing lost")


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"messages": [user("A?"), reply("a.", loss=2.0)]}, "loss=2.0 in message 1"),
        ({"messages": [user("A?"), reply("a.", skip_loss=True)]}, "'skip_loss': True in message 1, which may say"),
        ({"messages": [user("A?"), reply("a.", train_detail=[[0, 1]])]}, r"train_detail=\[\[0, 1\]\]"),
        ({"messages": [user([text("A", train=0), text("?")]), reply("a.")]}, "only a part of message 0"),
        ({"messages": [user("A?"), reply([{"type": "tool_use", **CALL, "train": 0}])]}, "a mark on a tool call"),
        ({"messages": [user("A?"), tool_call(CALL, loss=1), tool_call(CALL, loss=0)]}, "only some of the tool calls"),
        ({"messages": TALK, "loss_mask": [0, 1]}, r"has 4 messages, and column 'loss_mask' has \[0, 1\]"),
        ({"messages": TALK, "weight": 0.5}, "column 'weight' is 0.5"),
        ({"instruction": "A?", "output": "a.", "history": ["B?"]}, "column 'history' .*not a list of pairs"),
    ],
)
def test_what_cannot_be_followed_is_refused(row, problem):
    with pytest.raises(HfpadError, match=problem):
        mapped(row)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3", "phi3"])
@pytest.mark.parametrize(
    "message",
    [
        reply([text("No. ", train=False), text("Yes."), text(" Or no.", weight=0)]),
        reply("No. Yes. Or no.", train_detail=[{"begin_offset": 4, "end_offset": 7, "train": True}]),
    ],
)
def test_only_the_marked_pieces_of_a_reply_are_trained(name, message):
    whole = [*TALK[:2], user("B?"), reply("No. Yes. Or no."), *TALK[2:]]
    expected = [part for run in said(real(name), whole) for part in run.replace("No.", "\0").split("\0")]
    expected = [part for run in expected for part in run.split(" Or no.") if part]
    assert said(real(name), [*whole[:3], message, *whole[4:]]) == expected
    assert " Yes." in expected


@pytest.mark.parametrize(
    "message",
    [
        reply("Four.", reasoning_content=[text("Five?", train=False), text("\nFour.", train=True)]),
        reply(
            [
                {"type": "thinking", "thinking": "Five?", "loss": 0},
                {"type": "reasoning", "value": "Four."},
                text("Four."),
            ]
        ),
    ],
)
def test_so_are_those_of_its_reasoning(message):
    assert said(real("qwen3"), [user("A?"), message]) == ["<think>\n", "\nFour.\n</think>\n\nFour.<|im_end|>"]
    assert said(real("qwen2"), [user("A?"), message]) == ["Four.<|im_end|>"]


TWO_CALLS = [user("A?"), calls({"q": "x"}, {"q": "y"}), result("1"), result("2"), reply("a.")]
AFTER_TEXT = [user("A?"), calls({"q": "x"}, content="Wait."), result("1"), reply("a.")]
WITH_IDS = {"role": "assistant", "tool_calls": [{"id": "i", **CALL}, {"id": "j", **OTHER_CALL}]}


@pytest.mark.parametrize(
    ("messages", "plain"),
    [
        ([user("A?"), tool_call(CALL), tool_call(OTHER_CALL), *TWO_CALLS[2:]], TWO_CALLS),
        ([user("A?"), reply("Wait."), tool_call(CALL), *AFTER_TEXT[2:]], AFTER_TEXT),
        (
            [user("A?"), WITH_IDS, *({**result(n), "tool_call_id": i} for n, i in ("2j", "1i")), reply("a.")],
            TWO_CALLS,
        ),
        (
            [
                user("A?"),
                reply([text("Wait."), {"type": "tool_use", "id": "i", "name": "look_up", "input": {"q": "x"}}]),
                user([{"type": "tool_result", "tool_use_id": "i", "content": "1", "is_error": False}]),
                reply("a."),
            ],
            AFTER_TEXT,
        ),
        (
            [
                user([{"type": "text", "value": "A?"}], loss_weight=0.0),
                reply([{"type": "text", "value": "Wait."}, {"type": "tool_call", "value": json.dumps(CALL)}]),
                result([{"type": "text", "value": "1"}]),
                reply([{"type": "refusal", "refusal": "a."}], loss_weight=1.0),
            ],
            AFTER_TEXT,
        ),
        ([{"human": "A?", "assistant": "a."}, {"user": "B?", "bot": "b."}], TALK),
    ],
)
def test_other_forms_give_the_rows_of_the_plain_one(messages, plain):
    for task in (tasks.Chat(), tasks.Classification("messages")):
        rows, ledger = mapped({"messages": messages}, task)
        assert rows["input_ids"] == [real("qwen2_5").tokenizer.apply_chat_template(plain)["input_ids"]]
        assert (rows, ledger) == mapped({"messages": plain}, task)


def test_text_and_the_call_after_it_keep_their_own_marks():
    def trained(of_text, of_call):
        return said(real("qwen2_5"), [user("A?"), reply("Wait.", loss=of_text), tool_call(CALL, loss=of_call)])

    [whole] = trained(True, True)
    assert (trained(True, False), trained(False, True)) == (["Wait."], [whole.removeprefix("Wait.")])


@pytest.mark.parametrize(
    ("row", "messages", "left_out"),
    [
        ({"instruction": "B?", "input": "", "output": "b.", "history": [["A?", "a."]]}, TALK, ()),
        ({"query": "B?", "response": "b.", "history": '[["A?", "a."]]', "system": "S"}, [SYSTEM, *TALK], ()),
        ({"instruction": "A?", "context": "x", "response": "a.", "id": 1}, [user("A?\n\nx"), reply("a.")], ("id",)),
        ({"question": "A?", "response": "a.", "system_prompt": "S"}, [SYSTEM, *TALK[:2]], ()),
        ({"messages": TALK[:2], "system": "S"}, [SYSTEM, *TALK[:2]], ()),
        ({"messages": TALK, "loss_mask": [0, 0, 0, 1], "source": "web"}, TALK, ("source",)),
        ({"messages": TALK[:2], "label": True, "rejected_response": "z"}, TALK[:2], ("rejected_response",)),
        ({"conversations": TALK[:3], "chosen": TALK[3], "rejected": reply("z")}, TALK, ("rejected",)),
        ({"prompt": "A?", "chosen": TALK[:2], "rejected": TALK[:2]}, TALK[:2], ("rejected",)),
        ({"prompt": "A?", "chosen": TALK[:2], "messages": TALK[:2]}, TALK[:2], ("prompt",)),
    ],
)
def test_other_columns(row, messages, left_out):
    tok = real("qwen2_5")
    prepared = tok.prepare(table(row), tasks.Chat())
    assert prepared[0]["input_ids"] == tok.tokenizer.apply_chat_template(messages)["input_ids"]
    assert said_in(tok, prepared) == [f"{messages[-1]['content']}<|im_end|>"]
    assert (Ledger.of(prepared).columns_left_out, Ledger.of(prepared).fields_left_out) == (left_out, 0)
    assert tok.prepare(table(row), Record.of(prepared).task)[:] == prepared[:]


@pytest.mark.parametrize("task", [tasks.Chat(), tasks.Classification("messages")])
def test_functions_are_tools(task):
    old = [user("A?"), {"role": "assistant", "function_call": CALL}, {**result("1"), "role": "function"}]
    new = [user("A?"), calls({"q": "x"}), result("1")]
    rows = mapped({"messages": old, "functions": [TOOLS[0]["function"]]}, task)[0]
    assert rows["input_ids"] == [real("qwen2_5").tokenizer.apply_chat_template(new, tools=TOOLS)["input_ids"]]


def test_a_bare_schema_is_wrapped_for_a_template_that_needs_it():
    assert run(real("gptoss"), TALK, [TOOLS[0]["function"]], {}) == run(real("gptoss"), TALK, TOOLS, {})


@pytest.mark.parametrize(
    ("column", "good", "bad"), [("label", True, False), ("kto_tag", 1, 0), ("label", "true", "false")]
)
@pytest.mark.parametrize("task", [tasks.Chat(), tasks.Completion()])
def test_replies_that_are_rated_as_bad_are_refused_with_a_filter_that_works(column, good, bad, task):
    dataset = table(*({"prompt": "A?", "completion": "a.", column: each} for each in (good, bad)))
    with pytest.raises(HfpadError, match=f"Row 1 of column '{column}'") as caught:
        real("qwen2").prepare(dataset, task)
    assert f"dataset.filter(lambda row: row['{column}'] != {bad!r})" in str(caught.value)
    assert len(real("qwen2").prepare(dataset.filter(lambda row: row[column] != bad), task)) == 1


def test_class_labels_beside_a_chat_are_no_ratings():
    topics = table(*({"messages": TALK, "label": each} for each in (0, 1, 2)))
    for dataset in (topics, topics.select([0, 1]).cast_column("label", datasets.ClassLabel(names=["a", "b"]))):
        with pytest.warns(HfpadWarning, match="column 'label'"):
            assert len(real("qwen2").prepare(dataset, tasks.Chat())) == len(dataset)
    with pytest.raises(HfpadError, match="'label' holds only 1 and 0"):
        real("qwen2").prepare(topics.select([0, 1]), tasks.Chat())


@pytest.mark.parametrize("task", [tasks.Chat(), tasks.Completion()])
def test_text_that_may_belong_in_the_prompt_is_counted_unless_it_is_there(task):
    dataset = table(
        *({"prompt": "Porto is wet. Is it?", "completion": "a.", "context": c} for c in ("Porto is", "Goa"))
    )
    with pytest.warns(HfpadWarning, match="1 field left out .*column 'context'"):
        real("qwen2").prepare(dataset, task)


def test_a_key_is_named_unless_the_template_writes_it():
    messages = [user("A?", name="Ida"), reply("a.", thought="Hm"), user("B?"), reply([text("b.", cited="x")])]
    assert run(real("qwen2"), messages, None, {})[1].field_names == ("cited", "name", "thought")
    template = (
        "{% for m in messages %}<|start|>{{ m.name or m.role }} {{ m.thought if loop.last }}{{ m.content }}<|end|>"
        "{% endfor %}{% if add_generation_prompt %}<|start|>assistant {% endif %}"
    )
    tok = PolicyTokenizer(on_bytes(template))
    assert said(tok, messages) == ["Hma.<|end|>", "b.<|end|>"]
    assert run(tok, messages, None, {})[1].field_names == ("cited",)


@settings(max_examples=80)
@given(
    st.sampled_from(["qwen2_5", "qwen3_vl", "gptoss"]),
    st.sampled_from([tasks.Chat(), tasks.Classification("messages")]),
    st.sampled_from(["column", "key", "part", "key of a part", "key of a call", "key of a function"]),
    st.integers(0, 3),
    st.from_regex(r"zq[a-z_]{0,6}", fullmatch=True) | st.sampled_from(["context", "documents", "audio", "use_loss"]),
    st.sampled_from(["Porto", 0, 2.5, False, ["Porto"], {"city": "Porto"}]),
)
def test_nothing_unknown_passes_as_nothing_lost(name, task, where, number, unknown, value):
    messages = [user([text("A?")]), calls({"q": "x"}), result([text("7")]), reply([text("a.")])]
    row, call = {"messages": messages}, messages[1]["tool_calls"][0]
    assert str(mapped(row, task, name)[1]).endswith("nothing lost")
    if where == "part":
        messages[number].setdefault("content", []).append({"type": unknown, unknown: value})
    else:
        part = messages[number if number != 1 else 0]["content"][0]
        holders = {"column": row, "key": messages[number], "key of a part": part, "key of a call": call}
        holders.get(where, call["function"])[unknown] = value
    try:
        rows, ledger = mapped(row, task, name)
    except HfpadError as error:
        assert unknown in str(error)  # noqa: PT017
    else:
        is_data = (where, number) == ("part", 2)  # A tool's result may be any records, which are written as JSON.
        assert unknown in (real(name).decode(rows["input_ids"][-1]) if is_data else str(ledger))


@pytest.mark.parametrize(
    ("row", "messages"),
    [
        (
            {"instruction": "Be true.", "question": "Tea?", "answer": "Chai."},
            [user("Be true.\n\nTea?"), reply("Chai.")],
        ),
        ({"instruction": "2 + 2?", "output": 4}, [user("2 + 2?"), reply("4")]),
        ({"question": "Tea?", "context": ["A.", "B."], "answer": "C."}, [user("Tea?\n\nA.\n\nB."), reply("C.")]),
        ({"conversation": [{"input": "Tea?", "output": "Chai."}]}, [user("Tea?"), reply("Chai.")]),
        ({"conversations": ["Tea?", "Chai."]}, [user("Tea?"), reply("Chai.")]),
    ],
)
def test_more_shapes_give_the_rows_of_plain_messages(row, messages):
    assert mapped(row) == mapped({"messages": messages})


@pytest.mark.parametrize("more", [{"chosen": "Chai.", "rejected": "No."}, {"question": "Hot?"}])
def test_two_columns_that_could_be_the_same_thing_must_be_named(more):
    row = {"prompt": "Tea?", "response": "Coffee.", **more}
    with pytest.raises(HfpadError, match="Name them, as in"):
        mapped(row)
    assert mapped(row, tasks.Chat("prompt", completion="response"))[1].columns_left_out


def test_context_that_only_the_reply_quotes_is_left_out():
    ledger = mapped({"messages": [user("Capital?"), reply("It says: Paris.")], "context": "Paris."})[1]
    assert ledger.field_names == ("column 'context'",)


def test_verdicts_from_a_csv_file_are_refused_and_alpacas_classes_are_not():
    verdicts = datasets.Dataset.from_dict({"prompt": ["Tea?"] * 2, "completion": ["Yes.", "Go."], "label": ["1", "0"]})
    with pytest.raises(HfpadError, match="!= '0'"):
        real("qwen2_5").prepare(verdicts, tasks.Chat())
    classes = verdicts.rename_columns({"prompt": "instruction", "completion": "output"})
    with pytest.warns(HfpadWarning, match="column 'label'"):
        assert len(real("qwen2_5").prepare(classes, tasks.Chat())) == 2


@pytest.mark.parametrize("task", [tasks.Chat(), tasks.Completion()])
def test_a_weight_that_is_kept_is_the_users_own(task):
    data = datasets.Dataset.from_dict({"prompt": ["Tea?"], "completion": ["Yes."], "weight": [0.5]})
    assert real("qwen2_5").prepare(data, task, keep_columns=["weight"])["weight"][:] == [0.5]
