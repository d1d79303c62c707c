"""Fractional marks on replies."""

import json
from itertools import groupby

import datasets
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hfpad import Collator, HfpadError, Policy, Truncation, Windows, make_loader, tasks
from hfpad.data import mapper, prepare
from tests.chat.helpers import calls, reply, user
from tests.chat.real_templates import real
from tests.data.test_weights import SOURCES, as_untyped_stream, every_source
from tests.support import expects_losses

END = "<|im_end|>"


def weighed(tokenizer, rows):
    """Each run of targets that have one weight, as its text and that weight."""
    runs = []
    for row in rows:
        batch = Collator(tokenizer, task="causal_lm")([row])
        labels = batch["labels"][0].tolist()
        weights = (
            batch["loss_weight"].flatten().expand(len(labels)).tolist() if "loss_weight" in batch else [1] * len(labels)
        )
        pairs = zip(labels, weights, strict=True)
        for weight, run in groupby(pairs, lambda pair: None if pair[0] == -100 else pair[1]):
            runs += [] if weight is None else [(tokenizer.decode([label for label, _ in run]), weight)]
    return runs


def rows_of(tokenizer, messages, **settings):
    columns = tokenizer.mapper(tasks.Chat(**settings))({"messages": [messages]}, [0])
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]


def text(words, **marks):
    return {"type": "text", "text": words, **marks}


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        *(
            (reply("Yes.", **{key: 0.5}), [(f"Yes.{END}", 0.5)])
            for key in ("weight", "loss_weight", "loss_scale", "loss_mask", "train")
        ),
        (reply("Yes.", weight=3, loss_scale=0.5), [(f"Yes.{END}", 1.5)]),
        (reply([text("Yes.", weight=0.5)]), [(f"Yes.{END}", 0.5)]),
        (
            reply([text("No.", weight=0), text(" Well,", weight=0.25), text(" yes.")], weight=2),
            [(" Well,", 0.5), (f" yes.{END}", 2)],
        ),
        (
            reply("No. Yes.", train_detail=[{"begin_offset": 3, "end_offset": 7, "train": True, "weight": 0.5}]),
            [(" Yes.", 0.5), (END, 1)],
        ),
    ],
)
def test_a_mark_weights_what_it_stands_on(message, expected):
    tokenizer = real("qwen2_5")
    assert weighed(tokenizer, rows_of(tokenizer, [user("Tea?"), message])) == expected


def test_calls_and_other_roles_have_weights():
    tokenizer = real("qwen2_5")
    messages = [user("Tea?", weight=0.25), reply("Wait.", weight=2), calls({"a": 1}, weight=0.5)]
    texts, weights = zip(*weighed(tokenizer, rows_of(tokenizer, messages)), strict=True)
    assert weights == (0.25, 2, 0.5, 2)
    assert "Tea?" in texts[0]
    assert "look_up" in texts[2]
    assert texts[1::2] == ("Wait.", "\n")  # With every turn trained, so is the template's last line break.


def test_a_scale_chooses_no_reply():
    tokenizer, messages = real("qwen2_5"), [user("A?"), reply("a", loss_scale=2), user("B?"), reply("b", loss_scale=3)]
    assert weighed(tokenizer, rows_of(tokenizer, messages, train_on="last")) == [(f"b{END}", 3)]


@pytest.mark.parametrize("marks", [{"weight": float("nan")}, {"weight": 1e39}, {"weight": "0.5"}, {"masked": 0.5}])
def test_a_bad_weight_is_refused(marks):
    with pytest.raises(HfpadError, match=r"Row 0 .* in message 1\. Give"):
        rows_of(real("qwen2_5"), [user("A?"), reply("a.", **marks)])


@expects_losses
@settings(max_examples=25)
@given(
    st.lists(st.sampled_from([0, 0.5, 1, 2]), max_size=5),
    st.sampled_from(["qwen2_5", "qwen3"]),  # The second makes a row for each reply.
    st.sampled_from(
        [Policy(), Policy(150, windows=Windows(50)), Policy(150), Policy(150, truncation=Truncation(side="left"))]
    ),
)
def test_weights_change_no_row_and_stay_with_their_replies(weights, template, policy):
    weights, tokenizer = [0.25, *weights], real(template).with_policy(policy)

    def talk(marks):
        pairs = ((user(f"Q{n}?"), reply(f"A{n}.", reasoning_content="Hm", weight=mark)) for n, mark in enumerate(marks))
        return [message for pair in pairs for message in pair]

    rows, plain = rows_of(tokenizer, talk(weights)), rows_of(tokenizer, talk([int(bool(each)) for each in weights]))
    assert [{name: row[name] for name in row if name != "token_weight"} for row in rows] == plain
    expected = [(said, weights[int(said[said.index("A") + 1])]) for said, _ in weighed(tokenizer, plain)]
    assert weighed(tokenizer, rows) == expected


def chats(marks, **columns):
    return datasets.Dataset.from_dict(
        {"messages": [[user("A?"), reply("a", weight=mark)] for mark in marks], **columns}
    )


def as_json(data):
    return data.map(
        lambda row: {"text": json.dumps(row["messages"]).replace(', "weight": null', "")}, remove_columns="messages"
    ).rename_column("text", "messages")


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(mapper, "BLOCK_ROWS", 2)
    monkeypatch.setattr(prepare, "_STREAM_ROWS", 2)
    monkeypatch.setattr(prepare, "HEAD_ROWS", 6)


@every_source
@pytest.mark.parametrize("form", [lambda data: data, as_json], ids=["lists", "json"])
def test_one_late_fraction_gives_every_row_the_column(source, form, small_blocks):
    data = form(chats([1, 1, 1, 1, 0.5, 1, 1], loss_weight=[2, 1, 1, 1, 3, 1, None]))
    prepared = real("qwen2_5").prepare(source(data), tasks.Chat())
    assert [weight for _, weight in weighed(real("qwen2_5"), prepared)] == [2, 1, 1, 1, 1.5, 1, 1]
    assert all(batch["loss_weight"].ndim == 2 for batch in make_loader(prepared, real("qwen2_5"), batch_size=1))


@every_source
def test_marks_of_zero_and_one_add_no_column(source):
    [row] = real("qwen2_5").prepare(source(chats([1.0])), tasks.Chat())
    assert row.keys() == {"input_ids", "labels", "length", "example_index"}


def test_a_fraction_beyond_the_head_of_a_stream(small_blocks):
    data, tokenizer = chats([1] * 8 + [0.5]), real("qwen2_5")
    assert weighed(tokenizer, tokenizer.prepare(SOURCES["stream"](data), tasks.Chat()))[-1][1] == 0.5
    for stream in (as_untyped_stream(data), SOURCES["stream"](as_json(data))):
        with pytest.raises(HfpadError, match=r"Row 8 has a weight .* weighted=True"):
            list(tokenizer.prepare(stream, tasks.Chat(), on_invalid="skip"))
        assert weighed(tokenizer, tokenizer.prepare(stream, tasks.Chat(weighted=True)))[-1][1] == 0.5


def test_all_splits_and_a_map_of_ones_own_have_the_column():
    tokenizer = real("qwen2_5")
    splits = tokenizer.prepare(datasets.DatasetDict(train=chats([1.0]), test=chats([0.5])), tasks.Chat())
    assert splits["train"].features == splits["test"].features
    options = {"batched": True, "with_indices": True, "batch_size": 1, "remove_columns": "messages"}
    mapped = chats([1, 0.5, 1]).map(tokenizer.mapper(tasks.Chat()), **options)
    assert [weight for _, weight in weighed(tokenizer, mapped)] == [1, 0.5, 1]


@every_source
def test_completions_that_are_messages_have_weights(source):
    data = datasets.Dataset.from_dict({"prompt": [[user("A?")]], "completion": [[reply("a", weight=0.5)]]})
    assert weighed(real("qwen2_5"), real("qwen2_5").prepare(source(data), tasks.Completion())) == [(f"a{END}", 0.5)]
