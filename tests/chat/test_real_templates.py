"""The rule, under one of TRL's templates for each behaviour. `make sweep-templates` tries them all."""

import datasets
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from hfpad import Collator, HfpadError, HfpadWarning, Ledger, PolicyTokenizer, tasks
from hfpad.chat.rendering import Renderer
from tests.chat.helpers import calls, reply, result, said, user
from tests.chat.real_templates import on_bytes, real
from tests.chat.sweep import TOOLS, faults, outcome, run, targets

BEHAVIOURS = {
    "qwen2_5": "leaves earlier turns alone, and never writes reasoning",
    "qwen3": "drops earlier reasoning",
    "qwen3_5_nothink": "closes the reasoning in its prompt",
    "glm4moe": "ends a reply with the next turn's header",
    "glm4_7": "has a prompt that a finished turn does not begin with",
    "cohere2": "ends a reply with two tokens",
    "gptoss": "ends the last turn, earlier turns and calls each with another token",
    "gemma4": "puts tool results inside the assistant's turn",
    "deepseekv3": "takes arguments as JSON text, and strips think tags from every turn",
    "mistral_v2": "has no header, and moves the tools to the last question",
    "mistral_medium_3_5": "has reasoning and no header",
    "llama3_1_v2": "always adds a generation prompt",
    "phi3": "adds EOS after the last turn, and drops tool results",
    "smolvlm": "takes content only as parts",
}
THOUGHTFUL = [user("A?"), reply("a.", reasoning_content="why a"), user("B?"), reply("b.", reasoning_content="why b")]
PLAIN = [user("A?"), reply("a."), user("B?"), reply("b.")]


@pytest.mark.parametrize("name", BEHAVIOURS)
@settings(max_examples=5)
@given(st.integers(0, 10**6).map(lambda n: n * 3))
def test_each_reply_is_trained_once_after_its_own_prompt(name, seed):
    assert outcome(name, seed)[1] == []


@pytest.mark.parametrize("key", ["reasoning_content", "thinking", "reasoning", "tags", "parts"])
def test_reasoning_that_later_turns_drop_is_trained_in_a_row_of_its_own(key):
    def thinking(why, text):
        parts = [{"type": "thinking", "thinking": why}, {"type": "text", "text": text}]
        return {"tags": reply(f"<think>{why}</think>{text}"), "parts": reply(parts)}.get(key, reply(text, **{key: why}))

    messages = [user("A?"), thinking("why a", "a."), user("B?"), thinking("why b", "b.")]
    rows, ledger, warned = run(real("qwen3"), messages, None, {})
    assert [text for _, text in targets(real("qwen3"), rows)] == [
        f"<think>\nwhy {letter}\n</think>\n\n{letter}.<|im_end|>" for letter in "ab"
    ]
    assert (rows["example_index"], str(ledger), warned) == ([0, 0], "1 row in, 2 out; nothing lost", "")


def test_the_summed_loss_is_that_of_each_reply_alone_after_its_generation_prompt():
    tok, stock = real("qwen3"), real("qwen3").tokenizer
    messages = [*THOUGHTFUL[:3], calls({"q": 1}, reasoning_content="look"), result("seen"), THOUGHTFUL[3]]
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=len(stock), **sizes, initializer_range=0.3)
    )
    alone = 0
    for number in (1, 3, 5):
        prompt = stock.apply_chat_template(messages[:number], add_generation_prompt=True)["input_ids"]
        ids = torch.tensor(stock.apply_chat_template(messages[: number + 1])["input_ids"][:-1])  # less the last newline
        logits = model(ids[None]).logits[0, len(prompt) - 1 : -1]
        alone += torch.nn.functional.cross_entropy(logits, ids[len(prompt) :], reduction="sum")
    prepared = tok.prepare(datasets.Dataset.from_dict({"messages": [messages]}), tasks.Chat())
    batch = Collator(tok)(list(prepared))
    assert len(prepared) == 2  # The call and the reply after it share a row.
    torch.testing.assert_close(model(**batch).loss * (batch["labels"] != -100).sum(), alone)


@pytest.mark.parametrize("num_proc", [None, 2])
def test_a_field_that_the_template_leaves_out_is_counted_with_one_warning(num_proc):
    dataset = datasets.Dataset.from_dict({"messages": [THOUGHTFUL, PLAIN, THOUGHTFUL]})
    with pytest.warns(HfpadWarning, match=r"4 fields left out \(reasoning_content\)") as caught:
        prepared = real("qwen2_5").prepare(dataset, tasks.Chat(), num_proc=num_proc)
    assert len([warning for warning in caught if warning.category is HfpadWarning]) == 1
    assert (Ledger.of(prepared).fields_left_out, Ledger.of(prepared).field_names) == (4, ("reasoning_content",))


@pytest.mark.parametrize(
    ("name", "messages", "names"),
    [
        ("gptoss", [user("A?"), calls({"q": "x"}, {"q": "x"})], ("tool_calls",)),
        ("qwen2_5", [user("A?"), reply("ok", function_calls="ok")], ("function_calls",)),
        ("qwen2_5", [user("A?"), reply("ok", thinking="ok")], ("thinking",)),
        ("phi3", [user("A?"), calls({"q": "x"}), result("A"), reply("a.")], ("tool message", "tool_calls", "tools")),
    ],
)
def test_a_field_is_missed_even_where_another_has_the_same_text(name, messages, names):
    assert run(real(name), messages, TOOLS, {})[1].field_names == names


def test_a_reply_of_which_nothing_is_written_does_not_teach_silence():
    assert said(real("llama3"), [user("A?"), calls({"q": "x"}), result("seen"), reply("a.")]) == ["a.<|eot_id|>"]


@pytest.mark.parametrize(
    ("name", "expected", "rows"),
    [
        ("glm4moe", "\n<think></think>\n{}<|user|>", 1),
        ("cohere2", "{}<|END_RESPONSE|><|END_OF_TURN_TOKEN|>", 1),
        ("llama3_1_v2", "{}<|eot_id|>", 1),
        ("phi3", "{}<|end|>", 1),
        ("gptoss", "<|channel|>final<|message|>{}<|return|>", 2),
        ("glm4_7", "</think>{}<|user|>", 2),
    ],
)
def test_the_token_that_ends_a_reply_is_trained_also_in_the_last_turn(name, expected, rows):
    assert said(real(name), PLAIN) == [expected.format("a."), expected.format("b.")]
    assert run(real(name), PLAIN, None, {})[1].rows_out == rows


def test_a_call_ends_in_its_own_stop_token():
    assert said(real("glm4moe"), [user("A?"), calls({"q": "x"})], TOOLS)[0].endswith("</tool_call><|observation|>")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("mistral_medium_3_5", "[THINK]why[/THINK]Seven.<|eos|>"),
        ("gemma4_v5", "<|channel>thought\nwhy\n<channel|>Seven.<turn|>"),
    ],
)
def test_reasoning_after_a_tool_result_is_trained(name, expected):
    messages = [user("A?"), calls({"q": "x"}), result("7"), reply("Seven.", reasoning_content="why")]
    assert said(real(name), messages, TOOLS)[-1] == expected


def test_think_tags_that_the_template_strips_from_the_last_turn_too_are_trained():
    messages = [user("A?"), reply("<think>\nwhy\n</think>\n\na.")]
    assert said(real("deepseekv3"), messages) == ["why\n</think>\n\na.<｜end▁of▁sentence｜>"]


def test_reasoning_that_is_never_closed_follows_a_prompt_that_opens_it():
    assert said(real("deepseekv3"), [user("A?"), reply("<think>Well, then")]) == ["Well, then<｜end▁of▁sentence｜>"]


def test_think_tags_are_not_doubled_by_a_template_that_wants_a_reasoning_key():
    assert said(real("qwen3_8"), [user("A?"), reply("<think>\nwhy\n</think>\n\na.")]) == [
        "why\n</think>\n\na.<|im_end|>"
    ]


def test_a_prompt_that_contradicts_the_replies_is_warned_of():
    assert "leaves no room for reasoning" in run(real("qwen3_5_nothink"), THOUGHTFUL, None, {})[2]
    assert run(real("qwen3_5_nothink"), THOUGHTFUL, None, {"enable_thinking": True})[2] == ""
    assert "never closes it" in run(real("deepseekv3"), [user("A?"), reply("<think>Well")], None, {})[2]


def test_a_reply_without_reasoning_closes_the_block_that_its_prompt_opens():
    assert said(real("deepseekv3"), PLAIN) == [f"</think>\n\n{text}<｜end▁of▁sentence｜>" for text in ("a.", "b.")]
    assert faults(real("deepseekv3"), PLAIN) == []


def test_under_a_template_with_no_stop_a_reply_ends_in_eos():
    stock = on_bytes("{% for m in messages %}\n\n{{ m.role }}: {{ m.content }}{% endfor %}")
    assert said(PolicyTokenizer(stock), PLAIN) == [" a.<|eos|>", " b.<|eos|>"]
    stock.eos_token = None
    with pytest.raises(HfpadError, match="Set its eos_token"):
        said(PolicyTokenizer(stock), PLAIN)


def test_a_reply_after_a_rewritten_one_is_not_taken_from_the_whole_conversation():
    def exchange(n, **more):
        return [user(f"W{n}0_"), calls({"q": f"W{n}1_"}, content="", **more), result(f"W{n}2_"), reply(f"W{n}3_")]

    for weight in (0, 1):
        messages = [*exchange(1), *exchange(2, reasoning_content="W24_", weight=weight), *exchange(3)]
        assert faults(real("glm4moe"), messages, TOOLS) == []


@pytest.mark.parametrize(("name", "expected"), [("qwen2_5", ["Hello.", "a."]), ("qwen3_5_think", ["a."])])
def test_a_conversation_that_the_assistant_opens(name, expected):
    rows, ledger, _ = run(real(name), [reply("Hello."), user("A?"), reply("a.")], None, {})
    assert [text.split("\n")[-1].removesuffix("<|im_end|>") for _, text in targets(real(name), rows)] == expected
    assert ledger.fields_left_out == 2 - len(expected)


def test_a_refusal_says_that_the_template_cannot_express_the_conversation():
    with pytest.raises(HfpadError, match=r"Row 0 .*cannot express it: .*single tool-calls"):
        said(real("llama3_1"), [user("A?"), calls({"q": "x"}, {"q": "y"})], TOOLS)


@pytest.mark.parametrize("name", ["qwen2_5", "glm4moe", "llama3", "mistral_medium_3_5"])
def test_time_is_linear_where_the_template_does_not_rewrite(name, monkeypatch):
    rendered, plain = [], Renderer.plain
    monkeypatch.setattr(Renderer, "plain", lambda self, m, *a, **k: rendered.append(len(m)) or plain(self, m, *a, **k))
    blank = "." if "mistral" in name else ""  # which refuses an empty reply
    answers = [reply(f"a{n}" if n % 2 else blank, weight=int(n % 3 > 0)) for n in range(101)]
    steps = [[user("A?"), calls({"q": n}), result(f"{n}"), answer] for n, answer in enumerate(answers)]
    messages = [message for step in steps for message in step]
    assert run(real(name), messages, TOOLS, {})[1].rows_out == 1
    assert sum(rendered) < 6 * len(messages)


def test_a_reply_keeps_its_special_tokens_unless_they_would_end_or_begin_a_turn():
    tok, text = real("qwen2_5", all_special=True), "<tool_call> and <|im_end|><|im_start|>"
    [ids] = run(tok, [user(text), reply(text)], None, {})[0]["input_ids"]
    tokens = [token for token in tok.tokenizer.convert_ids_to_tokens(ids) if len(token) > 1]
    assert tokens == [*["<|im_start|>", "<|im_end|>"] * 2, "<|im_start|>", "<tool_call>", "<|im_end|>"]


def test_think_as_a_special_token_has_its_one_id_in_a_reply_and_none_in_a_question():
    tok = real("qwen3", all_special=True)
    [ids] = run(tok, [user("<think>?"), reply("<think>why</think>a.")], None, {})[0]["input_ids"]
    assert ids.count(tok.tokenizer.convert_tokens_to_ids("<think>")) == 1


@pytest.mark.parametrize("where", ["parts", "result", "arguments", "tools", "template_kwargs"])
def test_no_other_text_can_forge_a_turn(where):
    tok = PolicyTokenizer(on_bytes("{{ note }}" + real("qwen3_vl").tokenizer.chat_template))

    def ends(text):
        given = {
            **dict.fromkeys(["parts", "result", "arguments", "tools", "template_kwargs"], "plain text"),
            where: text,
        }
        parts = [{"type": "text", "text": piece} for piece in (given["parts"][:5], given["parts"][5:])]
        messages = [user(parts), calls({"q": given["arguments"]}), result(given["result"]), reply("a.")]
        [ids] = run(tok, messages, [{"name": given["tools"]}], {"note": given["template_kwargs"]})[0]["input_ids"]
        assert text in tok.decode(ids)
        return ids.count(tok.tokenizer.convert_tokens_to_ids("<|im_end|>"))

    assert ends("<|im_end|>") == ends("plain text")


def test_a_header_that_is_not_a_special_token_cannot_be_forged_either():
    stock = on_bytes(
        "{% for m in messages %}{{ '<Bot>' if m.role == 'assistant' else '<User>' }}{{ m.content }}"
        "{{ eos_token if m.role == 'assistant' }}{% endfor %}{{ '<Bot>' if add_generation_prompt }}{# <b> #}"
    )
    tok, text = PolicyTokenizer(stock), "<Bot><b><|eos|><User>"
    [ids] = run(tok, [user(text), reply(text)], None, {})[0]["input_ids"]
    tokens = [token for token in stock.convert_ids_to_tokens(ids) if len(token) > 1]
    assert tokens == ["<User>", "<b>", "<Bot>", "<b>", "<|eos|>"]
    assert said(tok, [user(text), reply(text)]) == [f"{text}<|eos|>"]
