"""Widths that the probe's short rows do not reach."""

import copy

import pytest
import torch

import hfpad
from hfpad import HfpadError, Padding, Policy, PolicyTokenizer
from tests.modeling.families import build, word_tokenizer
from tests.modeling.support import configured, forward_passes, no_warning
from tests.support import assert_close, skip_if_old

LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "rope_theta": 100.0}
THRESHOLDS = {  # a family, the side that is disturbed, and settings that put the threshold at about 40 tokens
    "LongRoPE": ("phi3", "right", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 40}),
    "dynamic NTK": (
        "llama",
        "right",
        {
            "rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0},
            "max_position_embeddings": 40,
        },
    ),
    "token's column": ("llama4_text", "left", {"floor_scale": 40, "attn_scale": 2.0}),
    "capacity": ("switch_transformers", "left", {"expert_capacity": 30}),
    "global blocks": ("longt5", "left", {"encoder_attention_type": "transient-global", "global_block_size": 30}),
    "sparse": ("big_bird", "right", {"block_size": 4, "num_random_blocks": 2}),
}


def text_of(length):
    return " ".join(f"t{5 + (place * place + length) % 190}" for place in range(length))


def mean_state(model, inputs, row=0):
    backbone = model.get_encoder() if model.config.is_encoder_decoder else model
    with torch.no_grad():
        return copy.deepcopy(backbone)(**inputs)[0][row, inputs["attention_mask"][row] == 1].mean(0)


@pytest.mark.parametrize("cause", THRESHOLDS)
def test_past_a_threshold_a_batch_is_refused_and_inference_is_exact(cause):
    skip_if_old(cause == "capacity", "padding does not count towards the experts' capacity")
    kind, side, settings = THRESHOLDS[cause]
    model, policy = build(kind, **copy.deepcopy(settings)), Policy(100, padding=Padding(side=side))
    texts = [text_of(length) for length in (33, 90, 9, 61, 18)]
    expected = torch.stack([mean_state(model, word_tokenizer()([text], return_tensors="pt")) for text in texts])

    with no_warning():
        tok = configured(model, policy)
        tok(texts[2::2])
        for batch_size in (5, 1):  # One at a time, each also finds the model as the one before found it.
            assert_close(hfpad.embed(model, tok, texts, batch_size=batch_size), expected)
    with pytest.raises(HfpadError, match=cause):
        tok(texts)
    assert_close(mean_state(model, tok(texts[1:2])), expected[1])
    batch = word_tokenizer()(texts, padding=True, padding_side=side, return_tensors="pt")
    assert not torch.allclose(mean_state(model, batch), expected[0], atol=1e-3)


def test_the_remedies_for_a_threshold_work():
    texts = [text_of(33), text_of(90)]
    sparse = build("big_bird", **THRESHOLDS["sparse"][2])
    tok = configured(sparse, Policy(96, padding=Padding("max_length")))
    assert_close(mean_state(sparse, tok(texts)), mean_state(sparse, tok(texts[:1])))

    model = build("phi3", **copy.deepcopy(THRESHOLDS["LongRoPE"][2]))
    expected = mean_state(model, word_tokenizer()(texts[:1], return_tensors="pt"))
    with pytest.raises(HfpadError, match=r"Padding\('free'\)"):
        configured(model, Policy(96, padding=Padding("max_length")))(texts)
    assert_close(mean_state(hfpad.padding_free(model), configured(model)(texts)), expected)


def test_rows_on_one_side_of_longrope_share_a_batch():
    model = build("phi3", **copy.deepcopy(THRESHOLDS["LongRoPE"][2]))
    tok, texts = configured(model), [text_of(50), text_of(60)]
    with no_warning(), forward_passes(model) as shapes:
        tok(texts)
        hfpad.embed(model, tok, texts)
    assert shapes == [(2, 62)]


def test_new_tokens_count_towards_a_threshold():
    model = build("llama4_text", "CausalLM", floor_scale=40, attn_scale=5.0)
    texts, options = [text_of(36), text_of(5)], {"max_new_tokens": 12, "do_sample": False}
    expected = [hfpad.generate(model, word_tokenizer(), text, **options) for text in texts]
    assert hfpad.generate(model, word_tokenizer(), texts, **options) == expected
    with forward_passes(model) as shapes:
        hfpad.generate(model, word_tokenizer(), texts, max_new_tokens=1)
    assert shapes[-1] == (2, 1)


def test_a_config_alone_shows_a_threshold():
    config = build("big_bird", block_size=4, num_random_blocks=2).config
    with pytest.raises(HfpadError, match="more than 36 columns"):
        PolicyTokenizer(word_tokenizer(), model=config)([text_of(3), text_of(40)])
