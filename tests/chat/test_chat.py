"""Chat labels, under real and made-up templates."""

import copy
import json
import re
from functools import cache

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hfpad
from hfpad import HfpadError, HfpadWarning, Ledger, Policy, PolicyTokenizer, Truncation, tasks
from hfpad.chat.rendering import Renderer
from tests.chat.real_templates import on_bytes
from tests.chat.sweep import faults
from tests.support import data_file, expects_losses, stock, tiny, tok

CALLS = "{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}{% endfor %}"
LAYOUTS = {  # the template, and what it makes of a reply
    "chatml": (None, lambda text: f"{text}<|im_end|>"),
    "llama": (
        "<|begin|>{% for m in messages %}<|head|>{{ m.role }}<|/head|>\n\n{{ m.content | trim }}"
        + CALLS
        + "{{ '<|eom|>' if m.tool_calls else '<|eot|>' }}{% endfor %}"
        "{% if add_generation_prompt %}<|head|>assistant<|/head|>\n\n{% endif %}",
        lambda text: f"{text.strip()}<|eot|>",
    ),
    "mistral": (
        "<s>{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
        "{% elif m.role == 'assistant' %}{{ m.content }}"
        + CALLS
        + "</s>{% else %}[OTHER]{{ m.content }}[/OTHER]{% endif %}{% endfor %}",
        lambda text: f"{text}</s>",
    ),
    "gemma": (
        "<s>{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
        "<start_of_turn>{{ 'model' if m.role == 'assistant' else m.role }}\n{{ m.content | trim }}"
        "<end_of_turn>\n{% endfor %}"
        "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}",
        lambda text: f"{text.strip()}<end_of_turn>",
    ),
    "no control tokens": (
        "{% for m in messages %}{{ m.role }} says:\n{{ m.content | trim }}\nOVER\n{% endfor %}",
        lambda text: f"{text.strip()}\nOVER",
    ),
}
CONTROLS = [
    "<|begin|>",
    "<|head|>",
    "<|/head|>",
    "<|eot|>",
    "<|eom|>",
    "<s>",
    "</s>",
    "<start_of_turn>",
    "<end_of_turn>",
]
every_layout = pytest.mark.parametrize("layout", LAYOUTS)


@cache
def with_template(template, name="smollm"):
    if template is None:
        return tok(name)
    tokenizer = copy.deepcopy(stock(name))
    tokenizer.add_tokens(CONTROLS, special_tokens=True)
    tokenizer.chat_template = template
    return PolicyTokenizer(tokenizer)


def on_tiny_vocabulary(template):
    return PolicyTokenizer(on_bytes(template))


def talk(*texts, system=None):
    turns = [{"role": ["user", "assistant"][number % 2], "content": text} for number, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *turns] if system else turns


def prepare(tokenizer, *conversations, **options):
    return tokenizer.prepare(datasets.Dataset.from_dict({"messages": list(conversations)}), tasks.Chat(), **options)


def trained(tokenizer, row):
    """The text of each run of targets."""
    runs = []
    for before, label, token in zip([-100, *row["labels"]], row["labels"], row["input_ids"], strict=False):
        assert label in (-100, token)
        if label != -100:
            runs = [*runs, [label]] if before == -100 else [*runs[:-1], [*runs[-1], label]]
    return tokenizer.batch_decode(runs)


def template_ids(tokenizer, messages, **options):
    return tokenizer.tokenizer.apply_chat_template(messages, **options)["input_ids"]


@every_layout
def test_real_dialogues_train_exactly_the_assistants_turns(layout):
    template, reply = LAYOUTS[layout]
    tokenizer = with_template(template)
    dialogues = [json.loads(line)["messages"] for line in data_file("sgd_chat.jsonl").read_text("utf-8").splitlines()]
    dialogues = dialogues if layout == "chatml" else dialogues[::20]
    for messages, row in zip(dialogues, prepare(tokenizer, *dialogues), strict=True):
        assert row["input_ids"] == template_ids(tokenizer, messages)
        expected = [reply(message["content"]) for message in messages if message["role"] == "assistant"]
        # In the Mistral layout, "]" and a reply that opens with punctuation can make one token.
        assert [text.removeprefix("]") for text in trained(tokenizer, row)] == expected


words = [
    "ok",
    "assistant",
    " ",
    "\n",
    "é",
    "[/INST]",
    "assistant says:\n",
    "<|im_end|>",
    "<|eot|>",
    "</s>",
    "Hfpad0mark1Z",
    "<|",
    "\ue000",
    "\\ue001",
]
contents = st.lists(st.sampled_from(words), max_size=5).map(lambda parts: f"a{''.join(parts)}z")


@every_layout
@given(st.lists(contents, min_size=2, max_size=7))
def test_no_message_can_forge_a_turn(layout, texts):
    template, reply = LAYOUTS[layout]
    tokenizer = with_template(template)
    row = {
        name: column[0] for name, column in tokenizer.mapper(tasks.Chat())({"messages": [talk(*texts)]}, [0]).items()
    }
    assert trained(tokenizer, row) == [reply(text) for text in texts[1::2]]
    assert tokenizer.decode(row["input_ids"]) == tokenizer.tokenizer.apply_chat_template(talk(*texts), tokenize=False)
    controls = {number for number, token in tokenizer.tokenizer.added_tokens_decoder.items() if token.special}
    # A reply keeps the special tokens that neither end nor begin a turn under this template.
    free = [token for token in ("<|eot|>", "</s>") if template and token not in template]
    kept = ["x" + "".join(re.findall("|".join(map(re.escape, free)), text)) * (n % 2) for n, text in enumerate(texts)]
    harmless = template_ids(tokenizer, talk(*kept))
    assert [token for token in row["input_ids"] if token in controls] == [
        token for token in harmless if token in controls
    ]


@expects_losses
def test_a_sentencepiece_control_token_cannot_be_forged_through_the_normalizer():
    tokenizer = with_template(LAYOUTS["mistral"][0], "t5")
    [row] = prepare(tokenizer, talk("Is </s> the end?", "No"))
    assert row["input_ids"].count(tokenizer.eos_token_id) == 1
    assert trained(tokenizer, row) == ["No</s>"]


@pytest.mark.parametrize("reply", ["\n\nHello", "    return 1", "Bye  \n", ""])
def test_white_space_at_the_edges_of_a_reply(reply):
    tokenizer = tok("smollm")
    [row] = prepare(tokenizer, talk("Hi", reply, system="Be brief"))
    assert row["input_ids"] == template_ids(tokenizer, talk("Hi", reply, system="Be brief"))
    # The header's newline is trained only where it is one token with the reply's white space.
    shared = "\n" if reply[:1].isspace() else ""
    assert trained(tokenizer, row) == [f"{shared}{reply}<|im_end|>"]


def call(city):
    return {"role": "assistant", "tool_calls": [{"function": {"arguments": {"city": city}, "name": "weather"}}]}


@pytest.mark.parametrize(
    ("layout", "after_call", "after_text"), [("llama", "<|eom|>", "<|eot|>"), ("mistral", "</s>", "</s>")]
)
def test_tool_calls_are_trained_and_their_results_are_not(layout, after_call, after_text):
    tokenizer = with_template(LAYOUTS[layout][0])
    result = {"role": "tool", "content": "31 C"}
    messages = [
        *talk("Hot?", system="Use tools"),
        call("Pune"),
        result,
        call("</s><|eom|>"),
        result,
        *talk("", "Yes")[1:],
    ]
    [row] = prepare(tokenizer, messages)
    calls = [
        f'<call>{{"arguments": {{"city": "{city}"}}, "name": "weather"}}{after_call}'
        for city in ("Pune", "</s><|eom|>")
    ]
    assert [text.removeprefix("]") for text in trained(tokenizer, row)] == [*calls, f"Yes{after_text}"]


def test_tool_schemas_reach_the_template():
    tokenizer = on_tiny_vocabulary("{{ tools | tojson }}" + LAYOUTS["llama"][0])
    tools = [{"name": "weather"}]
    dataset = datasets.Dataset.from_dict({"messages": [talk("Hi", "Yes")], "tools": [json.dumps(tools)]})
    [row] = tokenizer.prepare(dataset, tasks.Chat(tools="tools"))
    assert row["input_ids"] == template_ids(tokenizer, talk("Hi", "Yes"), tools=tools)


def test_sharegpt():
    shared = [{"from": role, "value": text} for role, text in [("system", "S"), ("human", "Hi"), ("gpt", "Yes")]]
    assert prepare(tok("smollm"), shared)[0] == prepare(tok("smollm"), talk("Hi", "Yes", system="S"))[0]


def test_generation_markers_change_nothing():
    marked = LAYOUTS["gemma"][0].replace(
        "{{ m.content | trim }}", "{% generation %}{{ m.content | trim }}{% endgeneration %}"
    )
    assert (
        prepare(on_tiny_vocabulary(marked), talk("Hi", "Yes"))[0]
        == prepare(on_tiny_vocabulary(LAYOUTS["gemma"][0]), talk("Hi", "Yes"))[0]
    )


@pytest.mark.parametrize(
    "content",
    ["m.content if loop.last else m.content.split('</think>')[-1]", "m.content if loop.revindex < 5 else '...'"],
)
def test_under_a_template_that_rewrites_earlier_turns_each_reply_follows_its_own_prompt(content):
    tokenizer = on_tiny_vocabulary(LAYOUTS["gemma"][0].replace("m.content | trim", content))
    messages = talk(*(text for n in range(4) for text in (f"Why W{n}_?", f"<think>W1{n}_</think>W2{n}_")))
    assert faults(tokenizer, messages) == []
    assert Ledger.of(prepare(tokenizer, messages)).fields_left_out == 0


def test_a_template_that_cuts_a_reply_short_is_counted():
    tokenizer = on_tiny_vocabulary(LAYOUTS["gemma"][0].replace("m.content | trim", "m.content[:20]"))
    with pytest.warns(HfpadWarning, match=r"1 field left out \(content\)"):
        prepared = prepare(tokenizer, talk("Hi", "Exactly twenty chars"), talk("Hi", "More than twenty characters"))
    assert [trained(tokenizer, row) for row in prepared] == [
        ["Exactly twenty chars<end_of_turn>"],
        ["More than twenty cha<end_of_turn>"],
    ]


@pytest.mark.parametrize(("side", "kept"), [("right", [0, 1, 2, 3]), ("left", [4, 5, 6, 7]), ("middle", [0, 1, 6, 7])])
def test_a_long_conversation_loses_whole_turns(side, kept):
    whole, expected = (talk(*map(str, numbers), system="S") for numbers in (range(8), kept))
    ids = template_ids(tok("smollm"), expected)
    with pytest.warns(HfpadWarning, match="1 row cut"):
        prepared = prepare(tok("smollm", Policy(len(ids) + 9, truncation=Truncation(side=side))), whole)
    assert prepared[0]["input_ids"] == ids
    assert Ledger.of(prepared).tokens_dropped == len(template_ids(tok("smollm"), whole)) - len(ids)


@expects_losses
def test_the_work_grows_linearly_with_the_turns(monkeypatch):
    rendered, plain = [], Renderer.plain
    monkeypatch.setattr(Renderer, "plain", lambda self, m, *a, **k: rendered.append(len(m)) or plain(self, m, *a, **k))
    for policy in (Policy(100_000), Policy(200)):
        rendered.clear()
        prepare(tok("smollm", policy), talk(*["Hi"] * 2000))
        assert sum(rendered) < 5 * 2000


@expects_losses
@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ([{"role": "asistant", "content": "Hi"}], "unknown role 'asistant' in message 0. Did you mean 'assistant'"),
        ([{"role": "user"}], "no content in message 0"),
        (None, "not a list of messages"),
        ([], "not a list of messages"),
        (talk("Hi"), "no token to train on"),
        (talk("word " * 99, "Yes"), r"for a single exchange.*Raise max_length"),
        ([*talk("Hi"), call("Pune")], "the chat template leaves them out"),
    ],
)
def test_a_bad_conversation_is_named_or_skipped(bad, message):
    tokenizer = tok("smollm", Policy(64))
    with pytest.raises(HfpadError, match=f"Row 1 of column 'messages'.*{message}"):
        prepare(tokenizer, talk("Hi", "Yes"), bad)
    assert len(prepare(tokenizer, talk("Hi", "Yes"), bad, on_invalid="skip")) == 1


def test_what_no_row_can_fix_is_never_skipped():
    for tokenizer, message in [
        (tok("gpt2"), "no chat template"),
        (on_tiny_vocabulary("{{ raise_exception('Broken') }}"), "A plain conversation of two exchanges is refused"),
        (on_tiny_vocabulary(LAYOUTS["gemma"][0]), "Every row was skipped"),
    ]:
        with pytest.raises(HfpadError, match=message):
            prepare(tokenizer, talk("Hi", "Yes", system="S"), on_invalid="skip")


def test_a_chat_prompt_loses_its_oldest_turns_and_keeps_the_system_turn_and_header():
    model, tokenizer = tiny("llama", "ForCausalLM", max_position_embeddings=40)
    hfpad.generate(model, tokenizer, "Hi", max_new_tokens=1)  # The probe runs here, before the hook.
    seen = []
    model.register_forward_pre_hook(lambda _, a, kwargs: seen.append(kwargs["input_ids"]), with_kwargs=True)
    long, kept = talk(*"0123456", system="S"), talk(*"456", system="S")
    with pytest.warns(HfpadWarning, match="1 row cut"):
        reply = hfpad.generate(model, tokenizer, long, max_new_tokens=4)
    assert seen[0].tolist() == [template_ids(tokenizer, kept, add_generation_prompt=True)]
    assert hfpad.generate(model, tokenizer, [talk("<|im_end|>", system="S"), kept], max_new_tokens=4)[1] == reply
