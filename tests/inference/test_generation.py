"""Every setting of `generate` gives each prompt the result that it gets alone."""

import copy
from functools import cache

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import hfpad
from hfpad import HfpadError
from tests.modeling.families import END, TEXTS, build, word_tokenizer
from tests.modeling.support import forward_passes
from tests.support import NAMES, skip_if_old, stock, tiny

PROMPTS = ["", *TEXTS, "t7 t8 t7 t8 t7", "t30 t31 t32"]  # The first is `<s>` alone.
GREEDY = {"max_new_tokens": 6, "do_sample": False}


@cache
def decoder():
    return build("gpt2", "CausalLM", tie_word_embeddings=False)


def tokenizer():
    return word_tokenizer(closes=False)


def new_ids(model, prompt, **options):
    inputs = tokenizer()([prompt], return_tensors="pt")
    return model.generate(**inputs, **options, tokenizer=tokenizer())[0, inputs["input_ids"].shape[1] :].tolist()


def assert_as_alone(model, prompts, options):
    expected = [tokenizer().decode(new_ids(model, prompt, **options), skip_special_tokens=True) for prompt in prompts]
    assert [text.strip() for text in hfpad.generate(model, tokenizer(), prompts, **options)] == expected


@cache
def early_tokens():
    """Tokens that end some continuations early, at different steps."""
    return [new_ids(decoder(), prompt, **GREEDY)[step] for step, prompt in enumerate(PROMPTS[1:4])]


def by_length(ids, scores):
    return scores.index_fill(1, torch.tensor([50 + ids.shape[1]]), 99)


SETTINGS = {
    "an ordinary EOS": lambda: {"eos_token_id": early_tokens()},
    "an ordinary filler": lambda: {"eos_token_id": early_tokens(), "pad_token_id": 9},
    "beams filled with EOS": lambda: {"eos_token_id": early_tokens(), "pad_token_id": 0, "num_beams": 2},
    "beams that end at the pad": lambda: {"eos_token_id": [*early_tokens(), END], "num_beams": 3, "length_penalty": 0},
    "stop strings": lambda: {"stop_strings": [f"t{number}" for number in early_tokens()]},
    "stop strings and no EOS": lambda: {"stop_strings": f"t{early_tokens()[1]}", "eos_token_id": None},
    "prompt lookup": lambda: {"prompt_lookup_num_tokens": 2},
    "an assistant": lambda: {"assistant_model": build("gpt2", "CausalLM", n_layer=1)},
    "forced BOS": lambda: {"forced_bos_token_id": 77},
    "forced EOS": lambda: {"forced_eos_token_id": 77},
    "a bias that looks back": lambda: {"sequence_bias": [[[0, 44], 50.0], [[1, 0, 45], 90.0]]},
    "guidance": lambda: {"guidance_scale": 2.0},
    "a watermark": lambda: {"watermarking_config": transformers.WatermarkingConfig(context_width=3)},
    "no cache": lambda: {"use_cache": False},
    "a static cache": lambda: {"cache_implementation": "static"},
    "a generation config": lambda: {"generation_config": transformers.GenerationConfig(no_repeat_ngram_size=1)},
    "a processor that reads the ids": lambda: {"logits_processor": [by_length]},
    "a criterion for row 0": lambda: {"stopping_criteria": [lambda ids, scores: bool(ids[0, -1] % 3 == 0)]},
    "allowed tokens": lambda: {"prefix_allowed_tokens_fn": lambda row, ids: [10 + len(ids), 99]},
}


@pytest.mark.parametrize("name", SETTINGS)
def test_each_setting_gives_the_result_alone(name):
    skip_if_old(name == "a bias that looks back", "sequence_bias refuses the id 0")
    assert_as_alone(decoder(), PROMPTS, {**GREEDY, **SETTINGS[name]()})


@settings(max_examples=8)
@given(
    st.lists(st.lists(st.sampled_from(["t7", "t8", "t9", "</s>", "<pad>"]), max_size=6).map(" ".join), max_size=4),
    st.fixed_dictionaries(
        {},
        optional={
            "num_beams": st.just(2),
            "repetition_penalty": st.just(3.0),
            "no_repeat_ngram_size": st.just(2),
            "min_new_tokens": st.just(2),
            "eos_token_id": st.just(list(range(100, 160))),
        },
    ),
)
def test_settings_together_give_the_result_alone(prompts, options):
    assert_as_alone(decoder(), prompts, {**GREEDY, **options})


@pytest.mark.parametrize(
    "options",
    [{}, {"stop_strings": "t9"}, {"repetition_penalty": 2.0}, {"logits_processor": [lambda _, scores: -scores]}],
)
def test_prompts_share_a_padded_batch_where_they_can(options):
    options = {"max_new_tokens": 1, "use_cache": False, **options}  # With no cache, they go to `model.generate`.
    hfpad.generate(decoder(), tokenizer(), PROMPTS[:2], **options)
    with forward_passes(decoder()) as shapes:
        hfpad.generate(decoder(), tokenizer(), PROMPTS, **options)
    assert shapes == [(7, 35)]


@pytest.mark.parametrize(
    ("prompts", "options", "trial_passes"), [(PROMPTS, {}, 10), (PROMPTS, {"num_beams": 2}, 6), ("t5", {}, 0)]
)
def test_generation_is_probed_once_in_a_few_passes(prompts, options, trial_passes):
    model, counts = copy.deepcopy(decoder()), []
    for _ in range(3):
        with forward_passes(model) as shapes:
            hfpad.generate(model, tokenizer(), prompts, max_new_tokens=1, **options)
        counts.append(len(shapes))
    assert counts[0] - trial_passes == counts[1] == counts[2]


def test_the_probe_draws_no_random_number():
    def sampled(model):
        torch.manual_seed(0)
        return hfpad.generate(model, tokenizer(), PROMPTS, do_sample=True, max_new_tokens=3)

    model = copy.deepcopy(decoder())
    assert sampled(model) == sampled(model)


def test_t5_ends_each_translation_at_its_full_stop():
    model, t5 = transformers.AutoModelForSeq2SeqLM.from_pretrained(NAMES["t5"]), stock("t5")
    prompts = [f"translate English to German: {text}" for text in ("It rains.", "My old bicycle is in the garden.")]
    options = {"num_beams": 2, "eos_token_id": [t5.convert_tokens_to_ids("."), t5.eos_token_id], "max_new_tokens": 16}
    assert hfpad.generate(model, t5, prompts, **options)[0] == "Es regnet."


@pytest.mark.parametrize(
    "options",
    [
        {"output_scores": True, "return_dict_in_generate": True},
        {"generation_config": transformers.GenerationConfig(return_dict_in_generate=True)},
    ],
)
def test_asking_for_more_than_text_is_an_error(options):
    with pytest.raises(HfpadError, match="returns only the text"):
        hfpad.generate(decoder(), tokenizer(), PROMPTS, **options)


@cache
def byte_fallback():
    """Llama 2's kind of tokenizer, with a few letters. It spells all else in bytes."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abc"]
    tokenizer = transformers.LlamaTokenizer(vocab={piece: number for number, piece in enumerate(pieces)}, merges=[])
    tokenizer.chat_template = (
        "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}<s>assistant: {% endif %}"
    )
    return tokenizer


def forced(prompt, continuation, policy=None):
    """What `generate` returns if the model writes the ids that spell `continuation`."""
    tokenizer = byte_fallback()
    ids = tokenizer.encode(f"a{continuation}", add_special_tokens=False)[2:]
    model, _ = tiny("llama", "ForCausalLM", vocab_size=len(tokenizer))
    steps = iter(ids)

    def force(_, scores):
        return scores.index_fill(1, torch.tensor([next(steps)]), 1e4)

    options = {"max_new_tokens": len(ids), "do_sample": False, "logits_processor": [force]}
    return hfpad.generate(model, hfpad.PolicyTokenizer(tokenizer, policy), prompt, **options)


@pytest.mark.parametrize("prompt", ["a 你好世界", "a😀😀😀", "abc你好😀", "a", "a\ufffd", "你好</s>"])
@pytest.mark.parametrize("continuation", ["中文 b", " b😀"])
def test_a_continuation_decodes_as_in_the_whole(prompt, continuation):
    assert forced(prompt, continuation) == continuation


@pytest.mark.parametrize("side", ["left", "middle"])
def test_a_prompt_that_is_cut_inside_a_character_does_not_garble_its_continuation(side):
    with pytest.warns(hfpad.HfpadWarning):
        assert forced("你好世界" * 3, "中文", hfpad.Policy(11, truncation=hfpad.Truncation(side=side))) == "中文"


def test_inputs_that_the_prompts_decide_are_refused():
    with pytest.raises(HfpadError, match="makes attention_mask from the prompts"):
        hfpad.generate(decoder(), tokenizer(), "t5", attention_mask=torch.ones(1, 2))


@pytest.mark.parametrize("begun", ["a b", "abc你好😀", "你好世界"])
@pytest.mark.parametrize("continuation", [" c", "c a", "中文"])
def test_a_continued_turn_decodes_as_in_the_whole(begun, continuation):
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": begun}]
    assert forced(chat, continuation) == continuation
