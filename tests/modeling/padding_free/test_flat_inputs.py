"""What `padding_free` does with an input that it does not understand, with odd rows, and when it refuses."""

import functools

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from hfpad import HfpadError, padding_free
from hfpad.modeling.padding_free.flattening import flat_forward_of
from tests.modeling.families import WORDS, build
from tests.modeling.flat_support import TREE, alone, assert_flat_equals, causal_reference, examples, flat, padded
from tests.support import assert_close

IMAGE, VISION = 4, 3
ROWS = examples((6, 3, 5), WORDS)
PICTURED = [{"input_ids": [9, VISION, IMAGE, IMAGE, IMAGE, IMAGE, 8, 7]}, {"input_ids": [20, 21, 22]}]


def undeclared(rows):
    """A flat batch that only its position ids give away."""
    return dict(transformers.DataCollatorWithFlattening()(rows))


def pictures(batch):
    pixels = torch.randn(16, 12, generator=torch.Generator().manual_seed(0))
    types = (batch["input_ids"] == IMAGE).int()
    return {**batch, "pixel_values": pixels, "image_grid_thw": torch.tensor([[1, 4, 4]]), "mm_token_type_ids": types}


@functools.cache
def qwen2_vl():
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    text = {"vocab_size": WORDS, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "rope_parameters": rope, "initializer_range": 0.3}
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 2, "temporal_patch_size": 1}
    config = transformers.Qwen2VLConfig(
        text_config=text, vision_config=vision, image_token_id=IMAGE, vision_start_token_id=VISION
    )
    torch.manual_seed(0)
    model = transformers.Qwen2VLForConditionalGeneration(config).eval()
    pictured = model(**pictures({"input_ids": torch.tensor([PICTURED[0]["input_ids"]])})).logits[0]
    model.model.rope_deltas = None
    return causal_reference(model, ROWS), pictured, padding_free(model, share_prefixes=True)


@pytest.mark.parametrize("axes", [(), (3,), (4,)])
@pytest.mark.parametrize("flatten", [flat, undeclared])
def test_a_vision_model_takes_flat_text_and_flat_images(flatten, axes):
    reference, pictured, model = qwen2_vl()
    text, images = flatten(ROWS), pictures(flatten(PICTURED))
    for batch in (text, images):
        batch["position_ids"] = batch["position_ids"].repeat(*axes, 1, 1)
    assert_flat_equals(reference, model, {**text, "mm_token_type_ids": torch.zeros_like(text["input_ids"])})
    if axes:  # The caller gives M-RoPE's positions.
        images["position_ids"][-3:, 0, 2:8] = torch.tensor([[2, 2, 2, 2, 4, 5], [2, 2, 3, 3, 4, 5], [2, 3, 2, 3, 4, 5]])
    logits = model(**images).logits[0]
    assert_close(logits[:8], pictured)
    assert_close(logits[8:], model(torch.tensor([PICTURED[1]["input_ids"]])).logits[0])


def test_a_padded_batch_with_images_gives_each_row_alone():
    _, pictured, model = qwen2_vl()
    assert_close(model(**pictures(padded(PICTURED))).logits[0], pictured)


def test_an_argument_that_only_a_layer_takes_is_refused_and_one_that_none_takes_is_not():
    model = build("llama", "CausalLM")

    class Steered(type(model.model.layers[0])):
        def forward(self, *args, steering=0, **kwargs):
            return super().forward(*args, **kwargs) + steering

    model.model.layers[0].__class__ = Steered
    reference, batch, steering = causal_reference(model, ROWS), padded(ROWS), torch.randn(3, 6, 1)
    expected = model(**batch, steering=steering).logits
    padding_free(model, share_prefixes=True)
    assert_close(model(**batch, steering=steering).logits, expected)
    assert_flat_equals(reference, model, {**undeclared(ROWS), "weights": torch.ones(1, 14)})
    with pytest.raises(HfpadError, match="with steering"):
        model(**undeclared(ROWS), steering=torch.ones(1, 14, 1))


@pytest.mark.parametrize(("kind", "is_mask"), [("gpt2", False), ("hrm_text", True)])
def test_token_types_give_each_row_alone_or_are_refused(kind, is_mask):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {kind}")
    model, types = build(kind, "CausalLM"), [[0] * 6, [1, 1, 0], [1, 1, 1, 0, 0]]
    rows = [{"input_ids": row["input_ids"], "token_type_ids": each} for row, each in zip(ROWS, types, strict=True)]
    expected = [model(**{name: torch.tensor([values]) for name, values in row.items()}).logits[0] for row in rows]
    batch = {**undeclared(ROWS), "token_type_ids": torch.cat([torch.tensor(each) for each in types])[None]}
    if is_mask:
        with pytest.raises(HfpadError, match="with token_type_ids"):
            padding_free(model)(**batch)
    else:
        assert_close(padding_free(model)(**batch).logits[0], torch.cat(expected))


@functools.cache
def gpt2():
    model = build("gpt2", "CausalLM")
    return [output.logits[0] for output in alone(model, TREE)], padding_free(model, share_prefixes=True)


@settings(max_examples=20)
@given(st.lists(st.sampled_from(["empty", "hole", *range(len(TREE))]), min_size=1, max_size=5), st.booleans())
def test_an_empty_row_or_one_with_a_hole_changes_no_other(kinds, is_left):
    expected, model = gpt2()
    batch = padded([TREE[1 if isinstance(kind, str) else kind] for kind in kinds], "left" if is_left else "right")
    for mask, kind in zip(batch["attention_mask"], kinds, strict=True):
        mask[{"empty": slice(None), "hole": slice(3, 5)}.get(kind, slice(0))] = 0
    for logits, mask, kind in zip(model(**batch).logits, batch["attention_mask"], kinds, strict=True):
        if not isinstance(kind, str):
            assert_close(logits[mask == 1], expected[kind])


def test_an_empty_row_does_not_hide_the_boundaries_in_another():
    expected, model = gpt2()
    batch = {name: values.repeat(2, 1) for name, values in undeclared(TREE[:3]).items()}
    mask = torch.tensor([[1], [0]]).expand_as(batch["input_ids"])
    assert_close(model(**batch, attention_mask=mask).logits[0], torch.cat(expected[:3]))


@pytest.mark.parametrize("cause", ["a setting", "a leak", "an interruption"])
def test_a_second_call_that_is_refused_changes_nothing(cause, monkeypatch):
    model = build("llama", "CausalLM")
    reference = causal_reference(model, TREE)
    before = flat_forward_of(padding_free(model, share_prefixes=True))
    wrapper = model.model.forward = functools.partial(model.model.forward)  # as accelerate's hooks wrap it

    def disturb(module, args, output):
        if cause == "an interruption":
            raise KeyboardInterrupt
        return output + output.roll(1, 1)

    with model.model.norm.register_forward_hook(disturb), monkeypatch.context() as patch:
        patch.setattr(model.config, "token_dropout", cause == "a setting", raising=False)
        with pytest.raises(KeyboardInterrupt if cause == "an interruption" else HfpadError):
            padding_free(model)
    assert flat_forward_of(model) is before
    assert model.model.forward is wrapper
    assert_flat_equals(reference, model, flat(TREE))
    assert_flat_equals(reference, model, padded(TREE, "left"))


def test_a_first_call_that_is_refused_leaves_each_part_its_own_attention():
    model = build("gemma3", "CausalLM")
    model.set_attn_implementation({"": "sdpa", "text_config": "sdpa", "vision_config": "eager"})
    model.model.language_model.norm.register_forward_hook(lambda module, args, output: output + output.roll(1, 1))
    with pytest.raises(HfpadError, match="see each other"):
        padding_free(model)
    configs = model.config, model.config.text_config, model.config.vision_config
    assert [config._attn_implementation for config in configs] == ["sdpa", "sdpa", "eager"]
