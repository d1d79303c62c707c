"""Chat data as people have it: every shape gives the rows of the plain one."""

import json
import os
from functools import reduce

import datasets
import pytest

import hfpad
from hfpad import HfpadError, HfpadWarning, Ledger, Policy, Record, Truncation, tasks
from tests.chat.helpers import calls, reply, result, said, said_in, user
from tests.chat.real_templates import real
from tests.chat.sweep import TOOLS, run
from tests.cli.test_cli import run as command
from tests.support import expects_losses

SYSTEM = {"role": "system", "content": "S"}
TALK = [user("A?"), reply("a."), user("B?"), reply("b.")]
SHAREGPT = [{"from": "human", "value": "A?"}, {"from": "gpt", "value": "a."}]


def table(*rows):
    return datasets.Dataset.from_list(list(rows))


def written(tmp_path, *rows):
    path = tmp_path / "chats.jsonl"
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


@pytest.mark.parametrize(
    ("row", "task", "messages"),
    [
        ({"prompt": TALK[:3], "completion": TALK[3:]}, tasks.Chat(), TALK),
        ({"prompt": TALK[:3], "completion": TALK[3:]}, tasks.Completion(), TALK),
        ({"q": TALK[:3], "a": "b."}, tasks.Chat("q", completion="a"), TALK),
        ({"prompt": "A?", "completion": "a."}, tasks.Chat(), TALK[:2]),
        ({"instruction": "A?", "input": "", "output": "a."}, tasks.Chat(), TALK[:2]),
        ({"instruction": "A?", "input": "x", "output": "a."}, tasks.Chat(), [user("A?\n\nx"), reply("a.")]),
        ({"messages": json.dumps(TALK)}, tasks.Chat(train_on="last"), TALK),
        ({"conversations": SHAREGPT, "system": "S"}, tasks.Chat(), [SYSTEM, *TALK[:2]]),
    ],
)
def test_the_usual_columns(row, task, messages):
    tok, expected = real("qwen2"), run(real("qwen2"), messages, None, {}, train_on="last")[0]
    prepared = tok.prepare(table(row), task)
    assert prepared[:] == expected
    assert tok.mapper(task)({name: [cell] for name, cell in row.items()}, [0]) == expected
    assert list(tok.prepare(table(row).to_iterable_dataset(), task)) == list(prepared)
    assert tok.prepare(table(row), Record.of(prepared).task)[:] == expected
    assert hfpad.length_report(table(row), tok, task).tokens == expected["length"][0]


@pytest.mark.parametrize("name", ["llama3", "qwen3_vl", "smolvlm", "llava_next"])
def test_content_as_parts_is_trained_as_text(name):
    def as_parts(*texts):
        return [{"type": "text", "text": text} for text in texts]

    expected = said(real(name), [user("A?"), reply("Hello.")])
    assert "Hello." in expected[0]
    assert said(real(name), [user(as_parts("A?")), reply(as_parts("Hello."))]) == expected
    assert "'type'" not in said(real(name), [user(as_parts("A", "?")), reply(as_parts("Hel", "lo."))])[0]


def test_a_role_of_the_templates_own():
    messages = [*TALK[:2], {"role": "environment", "content": "7"}, reply("b.")]
    [ids] = run(real("olmo3_think"), messages, None, {}, train_on="last")[0]["input_ids"]
    assert "environment\n7" in real("olmo3_think").decode(ids)
    with pytest.raises(HfpadError, match="unknown role 'environment' in message 2"):
        said(real("qwen2"), messages)


def test_a_part_that_the_template_would_print_or_drop_is_refused():
    for name in ("llama3", "qwen3_vl"):
        with pytest.raises(HfpadError, match=r"has the part .*'quote'.* cannot express"):
            said(real(name), [user([{"type": "quote", "source": "x"}]), reply("a.")])


@pytest.mark.parametrize("name", ["qwen2_5", "deepseekv3_v2", "glm4moe"])
@pytest.mark.parametrize(
    "message",
    [
        calls('{"q":"x"}'),
        calls({"q": "x"}, content=[]),
        {"role": "assistant", "tool_calls": [{"type": "tool_call", "name": "look_up", "args": {"q": "x"}}]},
        {"role": "assistant", "content": None, "function_call": {"name": "look_up", "arguments": '{"q": "x"}'}},
        {"role": "assistant", "tool_calls": '[{"name": "look_up", "arguments": {"q": "x"}}]'},
        {"from": "function_call", "value": '{"name": "look_up", "arguments": {"q": "x"}}'},
    ],
)
def test_every_form_of_a_tool_call(name, message):
    expected = said(real(name), [user("A?"), calls({"q": "x"}), result("7"), reply("a.")], TOOLS)
    assert "look_up" in expected[0]
    assert "\\" not in expected[0]
    assert said(real(name), [user("A?"), message, {**result("7"), "role": "function"}, reply("a.")], TOOLS) == expected


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_vl", "deepseekv3", "llama3_1"])
def test_a_result_that_is_data_is_shown_as_json(name):
    for data in ({"é": None}, [{"text": "hit", "score": 0.5}], [{"type": "bus"}], [], 7):
        rows = run(real(name), [user("A?"), calls({"q": "x"}), result(data), reply("a.")], TOOLS, {})[0]
        assert json.dumps(data, ensure_ascii=False) in real(name).decode(rows["input_ids"][-1]).rpartition("look_up")[2]


ARGUMENTS = [{"b": 2, "unit": None}, {"z": 0.3, "b": 2.5}, {"b": [1, "two"]}, {}]


@pytest.mark.skipif(not hasattr(datasets, "Json"), reason="needs datasets.Json")
def test_arguments_and_schemas_reach_the_template_as_the_file_has_them(tmp_path):
    tok, parts = real("qwen2_5"), [{"type": "text", "text": "A?"}]
    rows = [
        {"messages": [user(parts if each else "A?"), calls(each)], "tools": [{"name": "f", "default": each}]}
        for each in ARGUMENTS
    ]
    prepared = tok.prepare(hfpad.read_dataset(written(tmp_path, *rows)), tasks.Chat())
    for row, made, arguments in zip(rows, prepared, ARGUMENTS, strict=True):
        expected = tok.tokenizer.apply_chat_template([user("A?"), calls(arguments)], tools=row["tools"], tokenize=False)
        assert tok.decode(made["input_ids"]) == expected
        assert run(tok, row["messages"], row["tools"], {})[0]["input_ids"] == [made["input_ids"]]


def test_the_nulls_that_arrow_adds_are_not_trained():
    dataset = table(*({"messages": [user("A?"), calls(each)]} for each in ({"a": 1}, {"b": "x"})))
    for source in (dataset, dataset.to_iterable_dataset()):
        first, second = (real("qwen2_5").decode(row["labels"]) for row in real("qwen2_5").prepare(source, tasks.Chat()))
        assert ('{"a": 1}' in first, '{"b": "x"}' in second) == (True, True)


def test_template_kwargs_fixed_or_from_a_column():
    tok, off = real("qwen3"), {"enable_thinking": False}
    dataset = table(*({"messages": TALK[:2], "options": each} for each in (off, None)))
    expected = ["a.<|im_end|>", "<think>\n\n</think>\n\na.<|im_end|>"]
    fixed = tasks.Chat(template_kwargs=off)
    assert said_in(tok, tok.prepare(dataset, fixed)) == expected[:1] * 2
    assert {Record.of(tok.prepare(dataset, fixed)).task} == {fixed}
    assert said_in(tok, tok.prepare(dataset, tasks.Chat(template_kwargs="options"))) == expected
    unnamed = dataset.rename_column("options", "chat_template_kwargs")
    assert said_in(tok, tok.prepare(unnamed, tasks.Chat())) == expected
    assert said_in(tok, tok.prepare(unnamed, tasks.Chat(template_kwargs={"other": 1}))) == expected
    with pytest.warns(HfpadWarning, match="1 field left out .*column 'chat_template_kwargs'"):
        overruled = tok.prepare(unnamed, tasks.Chat(template_kwargs={"enable_thinking": True}))
    assert said_in(tok, overruled) == expected[1:] * 2


def test_a_stream_that_does_not_declare_its_columns_has_its_tools_too():
    def rows():
        yield {"messages": TALK, "tools": json.dumps(TOOLS), "id": 7}

    tok, stored = real("qwen2_5"), datasets.Dataset.from_list(list(rows()))
    streamed = tok.prepare(datasets.IterableDataset.from_generator(rows), tasks.Chat())
    assert list(streamed) == tok.prepare(stored, tasks.Chat()).to_list()
    assert "<tools>" in tok.decode(next(iter(streamed))["input_ids"])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "'chat_template', which is no variable"),
        ({"chat_template_kwargs": "thinking"}, "column 'chat_template_kwargs' is 'thinking', not a dict"),
        ({"tools": "weather"}, "column 'tools' is 'weather', not a list of tool schemas"),
        ({"messages": [user("A?"), calls(reduce(lambda inner, _: {"a": inner}, range(5000), {}))]}, "too deeply"),
        ({"messages": [user(3), reply("a.")]}, "has the content 3 in message 0"),
        ({"messages": [user("\ud800"), reply("a.")]}, "lone surrogate"),
        ({"messages": [user("A?"), reply("a.", thinking=["x"])]}, r"has the reasoning \['x'\] in message 1"),
        ({"messages": [user("A?"), {"from": "function_call", "value": "f(x)"}]}, r"has the tool call 'f\(x\)'"),
        ({"messages": [user("A?"), calls("{q: x")]}, "arguments '{q: x' in message 1.*only express a JSON object"),
    ],
)
def test_bad_cells_are_named(row, message):
    with pytest.raises(HfpadError, match=f"Row 0 .*{message}"):
        real("qwen2_5").mapper(tasks.Chat())({name: [cell] for name, cell in {"messages": TALK, **row}.items()}, [0])


@expects_losses
def test_a_conversation_as_the_text_of_classification():
    tok, dataset = real("llama3"), table({"text": TALK, "prompt": TALK[:3], "reply": "b.", "label": 1})
    ids = tok.tokenizer.apply_chat_template(TALK)["input_ids"]
    for task in (tasks.Classification(label="label"), tasks.Classification("prompt", text_pair="reply", label="label")):
        [row] = tok.prepare(dataset, task)
        assert (row["input_ids"], row["labels"]) == (ids, 1)
    cut = tok.with_policy(Policy(len(ids) - 1, truncation=Truncation(side="left")))
    assert (
        cut.prepare(dataset, tasks.Classification())[0]["input_ids"]
        == (tok.tokenizer.apply_chat_template(TALK[2:])["input_ids"])
    )
    reasoned = table({"text": [user("A?"), reply("a.", thinking="why")]})
    assert Ledger.of(tok.prepare(reasoned, tasks.Classification())).field_names == ("thinking",)


@expects_losses
@pytest.mark.parametrize("limit", [60, 90, 500])
def test_the_report_agrees_with_prepare_where_a_conversation_is_several_rows(limit):
    tok, dataset = real("qwen3").with_policy(Policy(limit)), table(*({"messages": TALK * n} for n in (1, 3, 2)))
    report, prepared = hfpad.length_report(dataset, tok, tasks.Chat()), tok.prepare(dataset, tasks.Chat())
    assert report.loss.ledger == Ledger.of(prepared)
    assert sum(each["rows"] for each in report.histogram) == 12
    assert "rows made" in str(report)


@pytest.mark.parametrize(
    ("row", "flags", "expected"),
    [
        ({"prompt": TALK[:3], "completion": TALK[3:]}, [], {"name": "chat", "completion": "completion"}),
        ({"prompt": "A?", "completion": "a."}, [], {"name": "completion"}),
        ({"Instruction": "A?", "Input": "", "Output": "a."}, [], {"name": "chat", "input": "Input"}),
        ({"instruction": "A?", "output": "a."}, ["--task", "chat"], {"name": "chat", "completion": "output"}),
        ({"messages": [user("A?"), calls({"q": 1})], "tools": TOOLS}, [], {"name": "chat", "tools": "tools"}),
        ({"messages": TALK, "good": 1}, ["--label", "good"], {"name": "classification", "text": "messages"}),
    ],
)
def test_the_command_line_recognises_the_shapes(row, flags, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    real("qwen2_5").save_pretrained(tmp_path / "tok")
    arguments = ["inspect", str(written(tmp_path, row, row)), "--tokenizer", str(tmp_path / "tok"), "--json", *flags]
    report = json.loads(command(*arguments).stdout)
    assert report["task"].items() >= expected.items()
    assert report["loss"]["ledger"]["rows_out"] == 2


@expects_losses
def test_json_columns_can_be_kept_skipped_and_cut(tmp_path):
    rows = [{"messages": [user("A?"), calls({"q": "x" * size}), result("7"), reply("a.")]} for size in (1, 900, 2)]
    dataset, tok = hfpad.read_dataset(written(tmp_path, *rows)), real("qwen2_5").with_policy(Policy(190))
    prepared = tok.prepare(dataset, tasks.Chat(), on_invalid="skip", keep_columns=["messages"])
    assert [row["messages"] for row in prepared] == [dataset[0]["messages"], dataset[2]["messages"]]
    assert hfpad.length_report(dataset, tok, tasks.Chat()).loss.ledger == Ledger.of(prepared)
