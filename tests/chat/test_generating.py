"""A model is prompted as it was trained, and stops where a reply ends."""

import datasets
import pytest
import tokenizers
import torch
import transformers

import hfpad
from hfpad import HfpadError, PolicyTokenizer, tasks
from tests.chat.helpers import calls, reply, result, user
from tests.chat.real_templates import on_bytes, real
from tests.chat.sweep import TOOLS


def base_model(tok):
    """It knows only the tokenizer's EOS, which none of these templates writes."""
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    stock = tok.tokenizer
    ids = {"vocab_size": len(stock), "bos_token_id": stock.bos_token_id, "eos_token_id": stock.eos_token_id}
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **ids))


def prompt_ids(tok, prompt, **options):
    """What `hfpad.generate` gives the model."""
    model, seen = base_model(tok), []
    model.register_forward_pre_hook(lambda _, args, kwargs: seen.append(kwargs["input_ids"]), with_kwargs=True)
    hfpad.generate(model, tok, prompt, max_new_tokens=1, **options)
    return seen[-1][0].tolist()


def with_special_tokens(layout):
    stock = on_bytes("")
    added = [(token, stock.convert_tokens_to_ids(token)) for token in ("<|bos|>", "<|eos|>")]
    stock.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(layout, special_tokens=added)
    return PolicyTokenizer(stock)


@pytest.mark.parametrize(
    ("name", "stop", "collator"), [("qwen2", "<|im_end|>", None), ("glm4moe", "<|user|>", "the user's own")]
)
def test_a_tuned_model_stops_also_in_plain_transformers(name, stop, collator, tmp_path):
    tok, question, off = real(name), [{"role": "system", "content": "S"}, user("Tea?")], {"enable_thinking": False}
    data = datasets.Dataset.from_dict({"messages": [[*question, reply("Chai")]]})
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=30, learning_rate=0.02, save_strategy="no", use_cpu=True, disable_tqdm=True
    )
    collator = collator and transformers.DataCollatorForSeq2Seq(tok.tokenizer)
    rows = tok.prepare(data, tasks.Chat(template_kwargs=off))
    trainer = hfpad.Trainer(base_model(tok), arguments, collator, train_dataset=rows, processing_class=tok)
    trainer.train()
    assert hfpad.generate(trainer.model, tok, question, max_new_tokens=20, template_kwargs=off).strip() == "Chai"

    trainer.save_model()
    stock = transformers.AutoTokenizer.from_pretrained(tmp_path)
    inputs = stock.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt", **off)
    [ids] = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).generate(**inputs, max_new_tokens=20)
    assert stock.decode(ids[inputs["input_ids"].shape[1] :]).strip() == f"Chai{stop}"


@pytest.mark.parametrize(
    ("name", "stops"),
    [
        ("qwen2", ["<|im_end|>"]),
        ("glm4moe", ["<|user|>", "<|observation|>"]),
        ("gptoss", ["<|return|>", "<|call|>"]),
        ("mistral", []),
    ],
)
def test_configure_adds_each_stop_token_once(name, stops):
    tok = PolicyTokenizer(real(name).tokenizer)
    model = base_model(tok)
    for _ in range(2):
        tok.configure(model)
    expected = tok.tokenizer.convert_tokens_to_ids(["<|eos|>", *stops] if stops else "<|eos|>")
    assert model.generation_config.eos_token_id == expected


@pytest.mark.parametrize(("name", "stop"), [("qwen2", "<|im_end|>"), ("laguna", "</assistant>")])
def test_generate_stops_at_the_end_of_a_reply_without_changing_the_model(name, stop):
    tok, steps = real(name), []
    model = base_model(tok)
    says = tok.tokenizer.convert_tokens_to_ids(["a", stop, "b", "c"])

    def script(ids, scores):
        steps.append(ids)
        return scores.index_fill(1, torch.tensor(says[len(steps) - 1]), 99)

    assert hfpad.generate(model, tok, [user("A?")], max_new_tokens=4, logits_processor=[script]) == "a"
    steps.clear()
    options = {"max_new_tokens": 4, "logits_processor": [script], "skip_special_tokens": False}
    assert hfpad.generate(model, tok, [user("A?")], **options) == f"a{stop}"
    assert model.generation_config.eos_token_id == tok.tokenizer.eos_token_id


def test_tools_and_template_kwargs_make_the_prompt_that_was_trained_on():
    tok, off = real("qwen3"), {"enable_thinking": False}
    messages = [user("A?"), calls({"q": "x"}), result("7")]
    expected = tok.tokenizer.apply_chat_template(messages, tools=TOOLS, add_generation_prompt=True, **off)["input_ids"]
    assert prompt_ids(tok, messages, tools=TOOLS, template_kwargs=off) == expected
    block = {"messages": [[*messages, reply("a.")]], "tools": [TOOLS]}
    [labels] = tok.mapper(tasks.Chat(train_on="last", template_kwargs=off))(block, [0])["labels"]
    assert next(place for place, label in enumerate(labels) if label != -100) == len(expected)
    with pytest.raises(HfpadError, match="Give each prompt as a list of messages"):
        prompt_ids(tok, "A?", tools=TOOLS)


def test_each_conversation_has_its_own_tools():
    tok, chats, tools = real("qwen2_5"), [[user("A?")]] * 2, [TOOLS, None]
    model, options = base_model(tok), {"max_new_tokens": 2, "details": True}
    prompts = [tok.tokenizer.apply_chat_template(chats[0], tools=each, add_generation_prompt=True) for each in tools]
    expected = hfpad.generate(model, tok, [each["input_ids"] for each in prompts], **options)
    assert hfpad.generate(model, tok, chats, tools=tools, **options) == expected
    assert expected[0]["logprobs"] != expected[1]["logprobs"]
    with pytest.raises(HfpadError, match="tools has entries for 3 conversations, and there are 2"):
        hfpad.generate(model, tok, chats, tools=[*tools, None])


def test_a_tool_may_be_a_function():
    def look_up(q: str):
        """Finds.

        Args:
            q: What.
        """

    expected = real("qwen2_5").tokenizer.apply_chat_template([user("A?")], tools=[look_up], add_generation_prompt=True)
    assert prompt_ids(real("qwen2_5"), [user("A?")], tools=[look_up]) == expected["input_ids"]
    with pytest.raises(HfpadError, match=r"gives no schema: .*no docstring"):
        prompt_ids(real("qwen2_5"), [user("A?")], tools=[lambda q: q])


@pytest.mark.parametrize("layout", ["<|bos|> $A", "<|bos|> $A <|eos|>", "$A <|eos|>"])
@pytest.mark.parametrize("start", ["", "<|bos|>"])
def test_a_text_has_one_bos_and_its_prompt_no_eos(layout, start):
    tok, data = with_special_tokens(layout), {"text": [f"{start}ab"], "prompt": [f"{start}a"], "completion": ["b"]}
    bos = "<|bos|>" if "bos" in layout else start
    for task in (tasks.CausalLM(), tasks.Completion()):
        assert tok.decode(tok.mapper(task)(data, [0])["input_ids"][0]) == f"{bos}ab<|eos|>"
    assert tok.decode(prompt_ids(tok, f"{start}a")) == f"{bos}a"


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3", "smolvlm"])
@pytest.mark.parametrize("begun", ['{"size": ', ""])
def test_a_final_turn_of_the_assistants_is_continued(name, begun):
    messages = [user([{"type": "text", "text": "A?"}]), reply([{"type": "text", "text": begun}])]
    given = messages if name == "smolvlm" else [user("A?"), reply(begun)]
    expected = real(name).tokenizer.apply_chat_template(given, continue_final_message=True)["input_ids"]
    assert prompt_ids(real(name), messages) == expected


def test_a_final_tool_call_is_not_continued():
    with pytest.raises(HfpadError, match="ends in a tool call"):
        prompt_ids(real("qwen2_5"), [user("A?"), calls({"q": "x"})])
