"""Batches with images and clips: their keys, and what models make of them, padded, flat and packed."""

import copy
from os.path import commonprefix

import datasets
import numpy as np
import pytest
import torch
import transformers

import hfpad
from hfpad import Collator, HfpadError, HfpadWarning, Padding, Policy, PolicyProcessor, padding_free, tasks
from hfpad.batches.layout import layout_of
from hfpad.modeling.padding_free.prefix_sharing import borrowed_tokens
from tests.media.tiny import (
    EXCHANGES,
    MORE_WITH_IMAGES,
    SPOKEN,
    TALL,
    WIDE,
    WITH_AUDIO,
    WITH_IMAGES,
    alone,
    conversation,
    dataset,
    exchanges_of,
    gradient_of,
    picture,
    prepared,
    proc,
    stock_inputs,
    stock_processor,
    tiny_model,
)
from tests.support import assert_close, tok

FREE = Policy(padding=Padding("free"))
every_family = pytest.mark.parametrize("family", [*WITH_IMAGES, *MORE_WITH_IMAGES, *WITH_AUDIO])


def batch_of(family, policy=None):
    return Collator(proc(family, policy), task="causal_lm")(prepared(family).to_list())


def assert_as_alone(family, model, batch):
    """The logits of each sequence, and the gradient."""
    output, layout, (logits, gradient) = model(**batch), layout_of(batch), alone(family)
    assert_close(output.logits[torch.from_numpy(layout.is_real)], torch.cat(logits))
    output.loss.backward()
    assert_close(gradient_of(model), gradient)


def sizes_at(module):
    """The shape of a module's first input, in each call from now on."""
    shapes = []
    module.register_forward_pre_hook(
        lambda _, args, kwargs: shapes.append([*args, *kwargs.values()][0].shape), with_kwargs=True
    )
    return shapes


@pytest.mark.parametrize("family", [*WITH_IMAGES, *WITH_AUDIO, "mllama"])
def test_every_key_is_that_of_the_processors_own_batch(family):
    exchanges = [exchange for exchange in exchanges_of(family) if exchange[0]]
    batch = Collator(proc(family))([row for row in prepared(family) if row["media_items"]])
    expected = stock_inputs(stock_processor(family), *exchanges)
    assert batch.keys() == {*expected, "labels"}
    for name, value in expected.items():
        torch.testing.assert_close(batch[name], value, check_dtype=False)


def test_a_key_that_no_rule_fits_comes_from_a_call_on_the_batch():
    stock = copy.deepcopy(stock_processor("llava"))

    class Numbering(type(stock)):
        def __call__(self, **inputs):
            made = super().__call__(**inputs)
            return (
                {**made, "image_numbers": torch.arange(len(made["pixel_values"]))} if "pixel_values" in made else made
            )

    stock.__class__ = Numbering
    batch = Collator(PolicyProcessor(stock))(prepared("llava").to_list())
    assert batch["image_numbers"].tolist() == [0, 1, 2, 3, 4]
    with pytest.raises(HfpadError, match="cannot be split"):
        layout_of(batch).split(batch, [[0]])


def test_an_image_of_several_rows_goes_through_the_image_processor_once(monkeypatch):
    collator, rows, calls = Collator(proc("qwen2_vl")), prepared("qwen2_vl").to_list()[:3], []
    kind = type(stock_processor("qwen2_vl").image_processor)
    monkeypatch.setattr(
        kind, "__call__", lambda self, *args, **options: calls.append(1) or self.preprocess(*args, **options)
    )
    collator(rows)
    assert len(calls) == 2


@every_family
@pytest.mark.parametrize("side", ["right", "left"])
def test_padded_rows_give_what_they_give_alone(family, side):
    assert_as_alone(family, tiny_model(family), batch_of(family, Policy(padding=Padding(side=side, multiple_of=8))))


@every_family
def test_flat_rows_give_what_they_give_alone_and_the_decoder_sees_no_padding(family):
    model, batch = padding_free(tiny_model(family)), batch_of(family, FREE)
    computed = sizes_at(model.get_decoder().layers[0])
    assert_as_alone(family, model, batch)
    assert computed == [(1, sum(prepared(family)["length"]), 32)]


@pytest.mark.parametrize("family", WITH_IMAGES)
@pytest.mark.parametrize("policy", [FREE, Policy(padding=Padding(side="left"))], ids=["flat", "left"])
def test_a_shared_image_is_computed_once_and_its_twin_apart(family, policy):
    model, batch = padding_free(tiny_model(family), share_prefixes=True).train(), batch_of(family, policy)
    model.gradient_checkpointing_enable()
    backbone, rows = model.base_model, prepared(family)["input_ids"]
    tower = sizes_at(
        next(getattr(backbone, n) for n in ("visual", "vision_tower", "vision_model") if hasattr(backbone, n))
    )
    computed = sizes_at(model.get_decoder().layers[0])
    assert_as_alone(family, model, batch)

    saved = sum(map(len, rows)) - computed[0][1]
    assert saved > len(commonprefix(rows[:2])) > rows[0].count(model.config.image_token_id)
    distinct = [exchange for number, exchange in enumerate(EXCHANGES) if number in (0, 2)] + [([TALL], "", "")]
    if family == "idefics3":  # Its items are rows of tiles.
        assert tower[0][0] == 3 + 3 + 5 + 3
    else:
        assert tower[0][0] == len(stock_inputs(stock_processor(family), *distinct)["pixel_values"])


@pytest.mark.parametrize(("other", "shares_image"), [(1, True), (2, False)])
def test_the_count_of_borrowed_tokens_goes_by_the_images(other, shares_image):
    model, rows = padding_free(tiny_model("llava"), share_prefixes=True), prepared("llava").select([0, other])
    batch, computed = Collator(proc("llava", FREE))(rows.to_list()), sizes_at(model.get_decoder().layers[0])
    model(**batch)
    assert borrowed_tokens(model, batch) == sum(rows["length"]) - computed[0][1]
    assert (borrowed_tokens(model, batch) > 16) == shares_image


def test_images_with_equal_features_are_not_shared():
    """A projector of zeros gives any two images the same embeddings, and yet other gradients."""
    stock, batch = tiny_model("llava"), batch_of("llava")
    torch.nn.init.zeros_(stock.model.multi_modal_projector.linear_2.weight)
    sharing = padding_free(copy.deepcopy(stock), share_prefixes=True)
    for model in (stock, sharing):
        model(**batch).loss.backward()
    assert_close(gradient_of(sharing), gradient_of(stock))


def test_undoing_it_leaves_nothing_on_the_model():
    model = tiny_model("qwen2_vl")
    before = [set(vars(module)) for module in model.modules()]
    padding_free(padding_free(model, share_prefixes=True), enabled=False)
    assert [set(vars(module)) for module in model.modules()] == before


@pytest.mark.parametrize(
    "given", [{"vision_config": "eager"}, {"text_config": "eager"}, {}], ids=["tower", "decoder", "audio"]
)
def test_each_part_keeps_its_own_attention(given):
    """Gemma 4's audio tower has only eager attention."""
    model = tiny_model("gemma4")
    model.set_attn_implementation(given)
    parts = [model.config, *(getattr(model.config, name) for name in model.config.sub_configs)]
    before = [part._attn_implementation for part in parts]
    assert_as_alone("gemma4", padding_free(model), batch_of("gemma4", FREE))
    padding_free(model, enabled=False)
    assert [str(part._attn_implementation) for part in parts] == before


@pytest.mark.parametrize("rows", [[0, 1, 4], [4, 4]], ids=["images", "text"])
def test_a_decoder_that_would_drop_columns_early_keeps_each_rows_last(rows):
    model, chosen = padding_free(tiny_model("gemma4"), share_prefixes=True), prepared("gemma4").select(rows).to_list()
    batch = Collator(proc("gemma4", Policy(padding=Padding(side="left"))))(chosen)
    del batch["labels"]
    assert_close(model(**batch, logits_to_keep=2).logits, torch.stack([alone("gemma4")[0][row][-2:] for row in rows]))


@pytest.mark.parametrize("policy", [None, FREE], ids=["padded", "flat"])
def test_images_and_clips_in_one_row_and_in_one_batch(policy):
    short, long = SPOKEN[0][0][0], SPOKEN[2][0][0]
    exchanges = [([WIDE, short], "is it?", "yes"), ([long], "who?", "Ida"), ([TALL], "and?", "a fig"), EXCHANGES[4]]
    chats = {"messages": [conversation(*exchange) for exchange in exchanges]}
    media = {"images": [[WIDE], [], [TALL], []], "audios": [[short], [long], [], []]}
    processor, model = proc("gemma4", policy), tiny_model("gemma4")
    columns = processor.mapper(tasks.Chat())(chats | media, range(4))
    expected = [model(**stock_inputs(stock_processor("gemma4"), exchange)).logits[0] for exchange in exchanges]
    batch = Collator(processor)(
        [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
    )
    logits = padding_free(model, enabled=bool(policy))(**batch).logits
    assert_close(logits[torch.from_numpy(layout_of(batch).is_real)], torch.cat(expected))


@pytest.mark.parametrize("family", ["qwen2_vl", "idefics3", "qwen2_audio"])
def test_packs_give_the_gradient_of_their_rows(family):
    packs = hfpad.pack(prepared(family), 200)
    assert len(packs) < len(prepared(family))
    [batch] = hfpad.make_loader(packs, proc(family, FREE), batch_size=8)
    model = padding_free(tiny_model(family), share_prefixes=True)
    model(**batch).loss.backward()
    assert_close(gradient_of(model), alone(family)[1])


def test_pack_never_cuts_a_row_with_an_image():
    with pytest.raises(HfpadError, match="Row 0 has an image or a clip, and pack would cut it"):
        hfpad.pack(prepared("llava").select([0]), 30, concatenate=True)


def test_a_mixture_with_plain_text_loads_and_packs():
    processor = proc("llava", FREE)
    text = processor.prepare(datasets.Dataset.from_dict({"text": ["plain " * 40]}), tasks.CausalLM())
    mixture = datasets.concatenate_datasets([prepared("llava"), text])
    for rows in (mixture, hfpad.pack(mixture, 128, too_long="split")):
        [batch] = hfpad.make_loader(rows, processor, batch_size=8)
        assert len(batch["pixel_values"]) == 5


@pytest.mark.parametrize("family", ["qwen2_vl", "idefics3", "gemma3"])
@pytest.mark.parametrize("policy", [None, FREE], ids=["padded", "flat"])
def test_a_batch_splits_by_example(family, policy):
    model, batch, groups = padding_free(tiny_model(family)), batch_of(family, policy), [[0, 3], [4], [1, 2]]
    parts = layout_of(batch).split(batch, groups)
    assert "pixel_values" not in parts[1]
    for part, group in zip(parts, groups, strict=True):
        logits = model(**part).logits[torch.from_numpy(layout_of(part).is_real)]
        assert_close(logits, torch.cat([alone(family)[0][row] for row in group]))


def test_a_clips_features_do_not_depend_on_the_batch():
    stock = copy.deepcopy(stock_processor("audioflamingo3"))

    class Normalised(type(stock.feature_extractor)):
        def __call__(self, *args, **options):
            made = super().__call__(*args, **options)
            made["input_features"] = made["input_features"] - made["input_features"].mean()
            return made

    stock.feature_extractor.__class__ = Normalised
    batch = Collator(PolicyProcessor(stock))(prepared("audioflamingo3").to_list())
    expected = [stock_inputs(stock, exchange)["input_features"] for exchange in SPOKEN if exchange[0]]
    assert_close(batch["input_features"], torch.cat(expected))


def test_a_model_that_minds_padded_images_or_its_neighbours_is_refused():
    def wrapped(change):
        model = tiny_model("idefics3")
        model.model.register_forward_pre_hook(change, with_kwargs=True)
        return Collator(PolicyProcessor(stock_processor("idefics3"), model=model))

    def by(shift):
        def change(module, args, inputs):
            pixels = inputs.get("pixel_values")
            return args, inputs if pixels is None else {**inputs, "pixel_values": pixels * (1 + shift(pixels))}

        return change

    rows = prepared("idefics3").to_list()
    minds_padding = wrapped(by(lambda pixels: pixels.shape[1]))
    assert len(minds_padding(rows[:3])["pixel_values"]) == 3
    with pytest.raises(HfpadError, match=r"differ by .* padded to another's size"):
        minds_padding(rows)
    minds_others = wrapped(by(len))
    assert len(minds_others(rows[:1])["pixel_values"]) == 1
    with pytest.raises(HfpadError, match="has others beside it"):
        minds_others(rows[:3])


def test_rows_that_lost_their_images_or_their_processor_are_refused():
    rows = prepared("qwen2_vl")
    with pytest.raises(HfpadError, match="Row 0 has the tokens of image, and no image"):
        Collator(proc("qwen2_vl"))(rows.remove_columns("media_items").to_list())
    with pytest.raises(HfpadError, match="Give the collator their PolicyProcessor"):
        Collator(tok("smollm"))(rows.to_list())
    other = copy.deepcopy(stock_processor("qwen2_vl"))
    other.image_processor.size.longest_edge = 256
    with pytest.raises(HfpadError, match=r"Row 0 .* Prepare the rows with this processor"):
        Collator(PolicyProcessor(other))(rows.to_list())


def test_a_model_of_text_alone_is_refused_and_a_towers_positions_are_no_limit():
    model = tiny_model("llava")
    assert PolicyProcessor(stock_processor("llava"), Policy(2000), model=model.config).max_length == 2000
    text_model = transformers.AutoModelForCausalLM.from_config(model.config.text_config)
    with pytest.raises(HfpadError, match=r"takes none of \['pixel_values'\]"):
        Collator(PolicyProcessor(stock_processor("llava"), model=text_model))(prepared("llava").to_list())
    with pytest.raises(HfpadError, match=r"takes none of \['pixel_values'\]"):
        hfpad.generate(text_model, proc("llava"), conversation([WIDE], "what?", inline=True))


def test_cross_attention_to_a_blank_image_is_refused():
    """Mllama's tokens that have no image to attend to attend to all of them, padding included."""
    model, rows = tiny_model("mllama"), prepared("mllama").to_list()
    collator = Collator(PolicyProcessor(stock_processor("mllama"), model=model))
    batch = collator(rows[:3])
    for logits, mask, exchange in zip(model(**batch).logits, batch["attention_mask"], EXCHANGES, strict=False):
        assert_close(logits[mask == 1], model(**stock_inputs(stock_processor("mllama"), exchange)).logits[0])
    for other in rows[3:]:
        with pytest.raises(HfpadError, match=r"padded to another's size|cannot put it in one batch"):
            collator([rows[0], other])


def test_a_processor_that_makes_no_mixed_batch_is_not_made_to():
    stock = copy.deepcopy(stock_processor("idefics3"))

    class Unmixed(type(stock)):
        def __call__(self, **inputs):
            assert all(inputs.get("images", ()))
            return super().__call__(**inputs)

    stock.__class__ = Unmixed
    with pytest.raises(HfpadError, match="Row 4 has no image, and Unmixed cannot put it in one batch"):
        Collator(PolicyProcessor(stock))(prepared("idefics3").to_list())


def test_a_processor_that_wants_the_reply_apart_is_not_trained_on():
    rows = proc("paligemma").prepare(dataset(EXCHANGES[:2]), tasks.Chat())
    with pytest.raises(HfpadError, match="see each token before it predicts it"):
        hfpad.make_loader(rows, proc("paligemma"), batch_size=2)
    with pytest.warns(HfpadWarning, match="see each token before it predicts it"):
        Collator(proc("paligemma"))(rows.to_list())


@pytest.mark.parametrize("budget", [{"batch_size": 3}, {"max_tokens": 200}])
def test_rows_that_share_an_image_are_batched_together(budget):
    exchanges = [([picture(16, 16, row % 4)], f"question {row % 9}", "answer") for row in range(12)]
    processor = proc("llava", FREE)
    loader = hfpad.make_loader(processor.prepare(dataset(exchanges), tasks.Chat()), processor, shuffle=True, **budget)
    epochs = [[batch.indices for batch in loader] for _ in range(2)]
    assert epochs[0] != epochs[1]
    assert all(sorted(np.array(rows) % 4) == [rows[0] % 4] * 3 for epoch in epochs for rows in epoch)


@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize("room", [2, 3])
def test_rows_that_share_an_image_are_packed_together(is_stream, room):
    exchanges = [([picture(16, 16, row % 3)], f"question {row % 9}", "answer") for row in range(3 * 2 * room)]
    data = dataset(exchanges)
    rows = proc("llava").prepare(data.to_iterable_dataset() if is_stream else data, tasks.Chat())
    packs = [pack["example_index"] for pack in hfpad.pack(rows, room * len(next(iter(rows))["input_ids"]))]
    assert sorted(row for pack in packs for row in pack) == [*range(len(exchanges))]
    assert all([row % 3 for row in pack] == [pack[0] % 3] * room for pack in packs)


def test_rows_that_cannot_share_a_batch_are_refused_before_the_first():
    processor = PolicyProcessor(stock_processor("mllama"), model=tiny_model("mllama"))
    alike = prepared("mllama").select([0, 1, 2] * 4)
    assert len(list(hfpad.make_loader(alike, processor, batch_size=4))) == 3
    for odd in (3, 4):
        rows = prepared("mllama").select([0, 1, 2] * 4 + [odd])
        with pytest.raises(HfpadError, match="batches of one row"):
            hfpad.make_loader(rows, processor, batch_size=4)
    assert len(hfpad.make_loader(rows, processor, batch_size=1)) == 13


def test_workers_make_the_pixels():
    rows, processor = prepared("idefics3"), proc("idefics3")
    here, there = (list(hfpad.make_loader(rows, processor, batch_size=8, num_workers=count)) for count in (0, 1))
    assert torch.equal(here[0]["pixel_values"], there[0]["pixel_values"])


def test_show_and_the_report_count_an_images_tokens():
    assert "user\\n⟪<image> ×16⟫\\nwhat is it?" in str(hfpad.show(prepared("llava"), proc("llava"), rows=1))
    assert "⟪<image> ×16⟫" in str(hfpad.show(batch_of("llava"), proc("llava")))

    def report(seeds):
        exchanges = [([picture(64, 16, seed)], "what is it?", str(row)) for row, seed in enumerate(seeds)]
        return hfpad.length_report(dataset(exchanges), proc("llava"), tasks.Chat())

    same, different = report([0] * 4), report(range(4))
    assert same.tokens == 4 * len(stock_inputs(stock_processor("llava"), ([WIDE], "what is it?", "0"))["input_ids"][0])
    assert different.shared < 0.2 < 0.6 < same.shared
