"""`prepare` under a processor: ids, labels, the shapes of data, and cuts."""

import copy
import json
import pickle

import datasets
import numpy as np
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import hfpad
from hfpad import HfpadError, HfpadWarning, Ledger, Policy, PolicyProcessor, Truncation, Windows, tasks
from tests.media.tiny import (
    EXCHANGES,
    SMOLVLM,
    TALL,
    TWIN,
    WIDE,
    WITH_AUDIO,
    WITH_IMAGES,
    conversation,
    dataset,
    exchanges_of,
    needs_idefics3,
    picture,
    prepared,
    proc,
    stock_inputs,
    stock_processor,
)
from tests.support import expects_losses, tok

USER, REPLY = ({"role": role, "content": text} for role, text in (("user", "what is it?"), ("assistant", "a pear")))


def rows_of(processor, *rows, task=None, **options):
    """Through a mapper, which takes Python objects of any shape."""
    columns = {name: [row.get(name) for row in rows] for name in {name for row in rows for name in row}}
    return processor.mapper(task or tasks.Chat(), **options)(columns, range(len(rows)))


def trained(processor, labels):
    return processor.decode(labels)


@pytest.mark.parametrize("family", [*WITH_IMAGES, *WITH_AUDIO, "mllama"])
def test_ids_are_the_stock_processors_and_only_replies_are_trained(family):
    for row, exchange in zip(prepared(family), exchanges_of(family), strict=True):
        assert row["input_ids"] == stock_inputs(stock_processor(family), exchange)["input_ids"][0].tolist()
        assert row["length"] == len(row["input_ids"])
        assert trained(proc(family), row["labels"]) == f"{exchange[2]}</s>"
        assert len(row["media_items"]) == len(exchange[0])


def test_the_real_smolvlm_processor_saves_and_loads(tmp_path):
    needs_idefics3()
    small = {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 64}}
    PolicyProcessor.from_pretrained(SMOLVLM, Policy(900), **small).save_pretrained(tmp_path)
    loaded, stock = PolicyProcessor.from_pretrained(tmp_path), transformers.AutoProcessor.from_pretrained(tmp_path)
    assert (loaded.max_length, stock.image_processor.size["longest_edge"]) == (900, 128)
    for row, exchange in zip(loaded.prepare(dataset(EXCHANGES), tasks.Chat()), EXCHANGES, strict=True):
        assert row["input_ids"] == stock_inputs(stock, exchange)["input_ids"][0].tolist()
        assert trained(loaded, row["labels"]) == f" {exchange[2]}<end_of_utterance>"


@settings(max_examples=25)
@given(
    st.sampled_from(["qwen2_vl", "idefics3"]), st.lists(st.tuples(*[st.integers(4, 90)] * 2), min_size=1, max_size=2)
)
def test_any_sizes_give_the_stock_ids(family, sizes):
    exchange = [picture(*size) for size in sizes], "what?", "that"
    made = rows_of(proc(family), {"messages": conversation(*exchange, inline=True)})
    assert made["input_ids"] == stock_inputs(stock_processor(family), exchange)["input_ids"].tolist()


def test_after_a_few_sizes_no_pixel_is_made(monkeypatch):
    processor, resized = PolicyProcessor(stock_processor("idefics3")), []
    rows = [{"messages": [USER, REPLY], "images": [picture(20 + n, 50 - n)]} for n in range(20)]
    rows_of(processor, *rows[:8])
    monkeypatch.setattr("PIL.Image.Image.resize", lambda *args, **kwargs: resized.append(args))
    assert len(rows_of(processor, *rows[8:])["input_ids"]) == 12
    assert not resized


def test_a_stand_in_that_gives_other_tokens_is_not_used():
    stock = copy.deepcopy(stock_processor("qwen2_vl"))

    class Halving(type(stock.image_processor)):
        def rescale(self, image, *args, **options):
            return super().rescale(image, *args, **options)

        def preprocess(self, images, **options):
            has_padding = self.do_pad is not False
            return super().preprocess([each[0].reduce(1 + has_padding) for each in images], **options)

    stock.image_processor.__class__ = Halving
    exchanges = [([picture(32 + 8 * n, 32)], "what?", "that") for n in range(9)]
    made = rows_of(PolicyProcessor(stock), *({"messages": conversation(*each, inline=True)} for each in exchanges))
    assert made["input_ids"] == [stock_inputs(stock, each)["input_ids"][0].tolist() for each in exchanges]


def in_parts(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "what is it?"}]}, REPLY]


SHAPES = {
    "an image in its part": {"messages": in_parts({"type": "image", "image": WIDE})},
    "a part with no type": {"messages": in_parts({"image": WIDE})},
    "a column of lists": {"messages": in_parts({"type": "image"}), "images": [WIDE]},
    "a column of single images": {"messages": in_parts({"type": "image", "text": None, "index": 0}), "image": WIDE},
    "a column beside plain strings": {"messages": [USER, REPLY], "images": [WIDE]},
    "the column that the messages were made from": {"messages": in_parts({"image": WIDE}), "image": WIDE},
    "a message's key": {"messages": [{**USER, "images": [WIDE]}, REPLY]},
    "ShareGPT with a tag": {
        "conversations": [{"from": "human", "value": "<image>what is it?"}, {"from": "gpt", "value": "a pear"}],
        "image": WIDE,
    },
    "Alpaca with a tag": {"instruction": "<image>what is it?", "output": "a pear", "images": [WIDE]},
    "a prompt and a completion": {"prompt": in_parts({"type": "image"})[:1], "completion": [REPLY], "images": [WIDE]},
    "The Cauldron": {"texts": [{"user": "what is it?", "assistant": "a pear", "source": None}], "images": [WIDE]},
    "an array": {"messages": [USER, REPLY], "image": np.asarray(WIDE).transpose(2, 0, 1) / 255},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_of_data_gives_the_same_row_and_pixels(shape):
    processor = proc("qwen2_vl")
    batch, expected = hfpad.Collator(processor)(rows_of(processor, SHAPES[shape])), EXCHANGES[0]
    for name, value in stock_inputs(stock_processor("qwen2_vl"), expected).items():
        assert batch[name].tolist() == value.tolist()


@pytest.mark.parametrize(
    ("family", "text", "expected"),
    [
        ("llava", "<image>\nwhy?", [WIDE, "why?"]),
        ("llava", "why?\n<image>", ["why?", WIDE]),
        ("qwen2_vl", "<image>\nwhy?", [WIDE, "\nwhy?"]),
    ],
)
def test_a_tags_line_break_is_not_doubled_by_the_templates(family, text, expected):
    parts = [
        {"type": "text", "text": each} if isinstance(each, str) else {"type": "image", "image": each}
        for each in expected
    ]
    made = rows_of(proc(family), {"messages": [{**USER, "content": text}, REPLY], "image": WIDE})
    assert made["input_ids"] == [stock_ids(family, [{**USER, "content": parts}, conversation([], "", "a pear")[1]])]


@pytest.mark.parametrize("name", ["choices", "options"])
def test_choices_that_the_question_lacks_are_counted(name):
    row = {"question": "which?", name: ["a fig", "a pear"], "answer": "B", "image": WIDE}
    with pytest.warns(HfpadWarning, match=f"column '{name}'"):
        rows_of(proc("llava"), row)


def test_a_conversation_to_classify_may_be_json_text(tmp_path):
    WIDE.save(path := str(tmp_path / "a.png"))
    messages, task = in_parts({"type": "image", "path": path}), tasks.Classification("messages", label="score")
    messages[1] = conversation([], "", "a pear")[1]
    cells = (messages, json.dumps(messages), "A pear.")
    tables = (datasets.Dataset.from_dict({"messages": [cell], "score": [0.5]}) for cell in cells)
    given, spelt, plain = (proc("llava").prepare(table, task)[0] for table in tables)
    assert spelt == given
    assert spelt["input_ids"] == prepared("llava")[0]["input_ids"]
    assert (
        hfpad.Collator(proc("llava"))([plain])["input_ids"].tolist()
        == stock_processor("llava")(text="A pear.")["input_ids"]
    )


def test_a_tools_result_may_be_an_image_or_mcps_record_of_one():
    def made(result):
        return rows_of(proc("llava"), {"messages": [USER, REPLY, {"role": "tool", "content": result}, REPLY]})

    part = {"type": "image", "image": WIDE}
    assert len(made([part])["media_items"][0]) == 1
    assert made(part) == made({"content": [part], "isError": False}) == made([part])
    assert made({"type": "image", "url": "a.png", "title": "A pear"})["media_items"] == [[]]


def test_indices_choose_among_a_columns_images():
    row = {"messages": in_parts(*({"type": "image", "index": n} for n in (1, 0, 1))), "images": [WIDE, TALL]}
    [items] = rows_of(proc("llava"), row)["media_items"]
    assert [tuple(item["size"]) for item in items] == [TALL.size, WIDE.size, TALL.size]


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"messages": in_parts({"type": "image"}), "images": [WIDE, TALL]}, "2 images in column 'images', and 1 place"),
        ({"messages": in_parts(*[{"type": "image"}] * 2), "images": [WIDE]}, "1 image in column 'images', and 2 place"),
        ({"messages": in_parts(), "images": [WIDE]}, "1 image in column 'images', and 0 placeholders"),
        ({"messages": [{**USER, "content": "<image>so?"}, REPLY], "images": []}, "0 images in .* and 1 placeholder"),
        ({"messages": in_parts({"type": "video", "path": "a.mp4"})}, "does not take video"),
        ({"messages": [USER, REPLY], "videos": ["a.mp4"]}, "does not take video"),
        ({"messages": in_parts({"type": "audio", "audio": np.zeros(9)})}, "LlavaProcessor takes no clips"),
        ({"messages": in_parts({"type": "image", "image": 2.5})}, "the image 2.5, which cannot be read"),
    ],
)
def test_a_bad_row_is_named_or_skipped(row, problem):
    good = {"messages": [USER, REPLY], "images": [WIDE]}
    with pytest.raises(HfpadError, match=f"Row 1 of column 'messages' .*{problem}"):
        rows_of(proc("llava"), good, row)
    with pytest.warns(HfpadWarning, match="1 row skipped"):
        assert rows_of(proc("llava"), good, row, on_invalid="skip")["example_index"] == [0]


def test_a_placeholder_with_no_image_anywhere_is_refused():
    with pytest.raises(HfpadError, match=r"Row 0 .* 1 image placeholder, and no image"):
        rows_of(proc("llava"), {"messages": in_parts({"type": "image"})})


def test_an_image_that_the_template_leaves_out_is_refused():
    stock = copy.copy(stock_processor("llava"))
    stock.chat_template = stock.chat_template.replace("if p.type == 'image'", "if m.role == 'user'")
    system = {"role": "system", "content": [{"type": "image", "image": TALL}, {"type": "text", "text": "Look."}]}
    with pytest.raises(HfpadError, match="2 image parts, and the chat template writes 1 placeholder"):
        rows_of(PolicyProcessor(stock), {"messages": [system, *in_parts({"image": WIDE})]})


def test_a_parts_other_keys_and_a_second_column_are_counted():
    row = {"messages": in_parts({"type": "image", "max_pixels": 64}), "image": WIDE, "image_url": "ftp://a/b.png"}
    with pytest.warns(HfpadWarning, match=r"2 fields left out \(column 'image_url', max_pixels of image part\)"):
        rows_of(proc("llava"), row)


@pytest.mark.parametrize(("family", "token"), [("llava", "<image>"), ("gemma3", "<boi><image_soft_token>")])
def test_text_that_spells_a_placeholder_stays_text(family, token):
    processor = proc(family)
    made = rows_of(processor, {"messages": conversation([WIDE], f"is {token} a tag?", f"{token} is", inline=True)})
    reserved = processor.tokenizer(token, add_special_tokens=False)["input_ids"]
    assert np.isin(made["input_ids"][0], reserved).sum() == np.isin(prepared(family)[0]["input_ids"], reserved).sum()
    assert trained(processor, made["labels"][0]) == f"{token} is</s>"
    assert len(hfpad.Collator(processor)(made)["pixel_values"]) == 1


@pytest.mark.parametrize("family", ["qwen2_vl", "idefics3"])
def test_placeholders_are_no_targets_even_where_all_is_trained(family):
    parts = [{"image": WIDE}, {"type": "text", "text": "\n"}, {"image": TALL}]
    made = rows_of(proc(family), {"messages": in_parts(*parts)}, task=tasks.Chat(train_on="all"))
    assert (
        trained(proc(family), made["labels"][0]) == "<|turn|>user\n\nwhat is it?</s>\n<|turn|>assistant\na pear</s>\n"
    )


TURNS = [([WIDE], "one?", "1"), ([TALL, TWIN], "two?", "2"), ([TWIN], "three?", "3")]
LONG = [message for exchange in TURNS for message in conversation(*exchange, inline=True)]


def stock_ids(family, messages):
    return stock_processor(family).apply_chat_template(messages, tokenize=True)[0]


@expects_losses
@pytest.mark.parametrize("family", ["llava", "idefics3"])
@pytest.mark.parametrize(("side", "kept", "dropped"), [("right", slice(0, 4), 1), ("left", slice(4, 6), 3)])
def test_a_cut_takes_whole_turns_with_their_images(family, side, kept, dropped):
    expected = stock_ids(family, LONG[kept])
    processor = proc(family, Policy(len(expected) + 3, truncation=Truncation(side=side)))
    mapper = processor.mapper(tasks.Chat())
    made = mapper({"messages": [LONG]}, [0])
    assert made["input_ids"] == [expected]
    assert (mapper.ledger.media_in, mapper.ledger.media_dropped) == (4, dropped)
    assert mapper.ledger.tokens_dropped == len(stock_ids(family, LONG)) - len(expected)
    assert f"{dropped} of 4 images and clips dropped" in str(mapper.ledger)
    pixels = stock_processor(family).apply_chat_template(LONG[kept], tokenize=True, return_dict=True)["pixel_values"]
    assert np.allclose(hfpad.Collator(processor)(made)["pixel_values"], np.array(pixels))


def test_windows_keep_every_image_and_one_that_cannot_fit_is_refused():
    longest = len(stock_ids("llava", LONG[2:4]))
    made = rows_of(proc("llava", Policy(longest, windows=Windows(0))), {"messages": LONG})
    assert made["input_ids"] == [stock_ids("llava", LONG[start : start + 2]) for start in (0, 2, 4)]
    assert [len(items) for items in made["media_items"]] == [1, 2, 1]
    with pytest.raises(HfpadError, match=f"needs {longest} tokens for a single exchange"):
        rows_of(proc("llava", Policy(20)), {"messages": LONG[2:4]})


@pytest.mark.parametrize("family", ["llava", "idefics3"])
def test_each_window_has_the_image_that_its_questions_are_about(family):
    def chat(*exchanges):
        return [message for items, n in exchanges for message in conversation(items, f"q{n}?", f"a{n}", inline=True)]

    expected = [chat(([item], n), ([], n + 1)) for item, n in ((WIDE, 0), (WIDE, 2), (TWIN, 4), (TWIN, 6))]
    whole = chat(*(({0: [WIDE], 4: [TWIN]}.get(n, []), n) for n in range(8)))
    processor = proc(family, Policy(len(stock_ids(family, expected[0])), windows=Windows(0)))
    made = rows_of(processor, {"messages": whole})
    assert made["input_ids"] == [stock_ids(family, each) for each in expected]
    assert [trained(processor, labels) for labels in made["labels"]] == [f"a{n}</s>a{n + 1}</s>" for n in (0, 2, 4, 6)]
    first, second, third, fourth = (items[0]["digest"] for items in made["media_items"])
    assert first == second != third == fourth


def test_where_the_template_rewrites_earlier_turns_each_row_has_the_images_before_its_reply():
    stock = copy.copy(stock_processor("llava"))
    stock.chat_template = stock.chat_template.replace(
        "{{ m.role }}\n", "{{ m.role }}\n{{ m.thinking if loop.last and m.thinking else '' }}"
    )
    messages = [{**message, "thinking": "hm, "} if message["role"] == "assistant" else message for message in LONG]
    made = rows_of(processor := PolicyProcessor(stock), {"messages": messages})
    assert made["input_ids"] == [stock.apply_chat_template(messages[:stop], tokenize=True)[0] for stop in (2, 4, 6)]
    assert [len(items) for items in made["media_items"]] == [1, 3, 4]
    assert [trained(processor, labels) for labels in made["labels"]] == [f"hm, {n}</s>" for n in (1, 2, 3)]


def test_the_cache_tells_image_sizes_apart_and_is_used_otherwise(tmp_path):
    dataset(EXCHANGES).save_to_disk(tmp_path)
    data, smaller = datasets.load_from_disk(tmp_path), copy.deepcopy(stock_processor("idefics3"))
    smaller.image_processor.size.longest_edge = 16
    processors = proc("idefics3"), PolicyProcessor(stock_processor("idefics3")), PolicyProcessor(smaller)
    first, again, other = (processor.prepare(data, tasks.Chat()) for processor in processors)
    assert first.cache_files == again.cache_files != other.cache_files
    assert other[0]["length"] < first[0]["length"]


def test_streams_and_worker_processes_give_the_same_rows():
    data, processor = dataset(EXCHANGES), pickle.loads(pickle.dumps(proc("idefics3")))
    expected = prepared("idefics3").to_list()
    assert list(processor.prepare(data.to_iterable_dataset(), tasks.Chat())) == expected
    assert processor.prepare(data, tasks.Chat(), num_proc=2).to_list() == expected
    assert Ledger.of(prepared("idefics3")).media_in == 5


def test_conversations_with_images_can_be_classified():
    data = dataset(EXCHANGES[:2]).add_column("label", [0, 1])
    rows = proc("llava").prepare(data, tasks.Classification("messages"))
    assert hfpad.Collator(proc("llava"))(rows.to_list())["pixel_values"].shape == (2, 3, 16, 16)


def test_what_is_no_processor_or_has_no_template_is_refused():
    with pytest.raises(HfpadError, match="wraps a transformers processor"):
        PolicyProcessor(tok().tokenizer)
    stock = copy.copy(stock_processor("llava"))
    stock.chat_template = None
    with pytest.raises(HfpadError, match="has no chat template"):
        PolicyProcessor(stock)
    with pytest.raises(HfpadError, match="takes no images"):
        proc("llava")("a text", images=[WIDE])
    with pytest.raises(HfpadError, match=r"Use hfpad.PolicyProcessor"):
        tok("smollm").prepare(datasets.Dataset.from_dict({"messages": [[USER, REPLY]], "image": ["a"]}), tasks.Chat())
