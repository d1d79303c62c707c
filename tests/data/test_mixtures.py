"""Rows of several language-model tasks, joined."""

from functools import partial
from itertools import permutations

import datasets
import numpy as np
import pytest
import torch

import hfpad
from hfpad import Collator, HfpadError, Ledger, Padding, Policy, Record, Windows, make_loader, pack, tasks
from hfpad.batches.layout import layout_of
from tests.chat.helpers import reply, user
from tests.chat.real_templates import real
from tests.data.test_weights import SOURCES
from tests.stored import make
from tests.support import LONG, ROOT, SHORT, assert_close, tiny, tok
from tests.training.jobs import arguments, weights

FREE = Policy(padding=Padding("free"))
PARTS = {
    "chat": (
        tasks.Chat(),
        Policy(),
        {"messages": [[user("Tea?"), reply("Yes.")], [user("Hm"), reply("No.", weight=0.5)]]},
    ),
    "completion": (
        tasks.Completion(),
        Policy(32),
        {"prompt": [SHORT, "Two and two"], "completion": [" indeed", " four"]},
    ),
    "text": (tasks.CausalLM(), Policy(32, windows=Windows(8)), {"text": [LONG, SHORT], "loss_weight": [2, 0.25]}),
}
JOINS = {
    "concatenated": datasets.concatenate_datasets,
    "interleaved": partial(datasets.interleave_datasets, stopping_strategy="all_exhausted"),
}


def on_bytes(policy=None):
    """A tokenizer that is quick to copy, as `datasets` does whenever it joins streams."""
    return real("qwen3").with_policy(policy or Policy())


def part(name, source="dataset"):
    task, policy, columns = PARTS[name]
    return on_bytes(policy).prepare(SOURCES[source](datasets.Dataset.from_dict(columns)), task)


def sequences(batches):
    """The distinct sequences, each as its ids and the weight of each token that is predicted."""
    found = set()
    for batch in batches:
        layout = layout_of(batch)
        ids, labels = (batch[name].numpy()[layout.is_real] for name in ("input_ids", "labels"))
        given = batch.get("loss_weight", torch.ones(len(layout.lengths))).numpy()
        by_token = (given.repeat(layout.lengths) if given.ndim == 1 else given[layout.is_real]) * (labels != -100)
        for own, weighed in zip(
            *(np.split(each, layout.lengths.cumsum()[:-1]) for each in (ids, by_token)), strict=True
        ):
            found.add((tuple(own), tuple(weighed[1:])))
    return found


def loaded(rows, tokenizer=None):
    return sequences(make_loader(rows, tokenizer or on_bytes(FREE), batch_size=3))


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("join", JOINS.values(), ids=JOINS)
def test_each_row_keeps_its_labels_and_weights(source, join):
    alone = set().union(*(loaded(part(name)) for name in PARTS))
    parts = [part(name, source) for name in PARTS]
    for order in (parts, parts[::-1]):
        mixture = join(order)
        assert loaded(mixture) == loaded(mixture, on_bytes(Policy(padding=Padding(side="left")))) == alone
        assert sequences([Collator(on_bytes(FREE))(list(mixture))]) == alone
        assert loaded(pack(mixture, 256)) == loaded(join([pack(rows, 256) for rows in order])) == alone


def test_a_stream_that_was_given_features_joins_one_that_had_them():
    task, policy, columns = PARTS["text"]
    data = datasets.Dataset.from_dict(columns)
    text = on_bytes(policy).prepare(SOURCES["untyped"](data).cast(data.features), task)
    mixture = JOINS["interleaved"]([part("chat", "stream"), text])
    assert loaded(pack(mixture, 256)) == loaded(part("chat")) | loaded(part("text"))


def test_packed_rows_join_unpacked_ones():
    packed, unpacked = pack(part("chat"), 256), part("text")
    mixture = datasets.concatenate_datasets([rows.remove_columns("example_index") for rows in (packed, unpacked)])
    assert loaded(mixture) == loaded(packed) | loaded(unpacked)


@pytest.mark.parametrize("source", ["dataset", "stream"])
def test_only_plain_text_is_split(source):
    text = on_bytes().prepare(SOURCES[source](datasets.Dataset.from_dict({"text": [LONG * 3]})), tasks.CausalLM())
    for order in permutations([text, part("completion", source)]):
        mixture = datasets.concatenate_datasets(list(order))
        assert loaded(pack(mixture, 32, too_long="split")) == loaded(pack(text, 32, too_long="split")) | loaded(
            part("completion")
        )
        with pytest.raises(HfpadError, match=r"Row \d would be split, and a reply trained without its prompt"):
            list(pack(mixture, 3, too_long="split"))


def test_labels_that_hide_a_prompt_are_never_made_again():
    text = on_bytes().prepare(datasets.Dataset.from_dict({"text": [SHORT]}), tasks.CausalLM())
    with pytest.raises(HfpadError, match="schema has the column 'labels'"):
        loaded(datasets.concatenate_datasets([text, part("completion")]).remove_columns("labels"))


def test_the_record_has_the_parts_and_no_ledger():
    parts = [part(name) for name in PARTS]
    mixture = datasets.concatenate_datasets(parts)
    for rows in (mixture, pack(mixture, 256)):
        record = Record.of(rows)
        assert (record.task.name, record.ledger) == ("mixture", None)
        assert record.parts == tuple(map(Record.of, parts))
        with pytest.raises(HfpadError, match="joins several"):
            Ledger.of(rows)
    with pytest.raises(HfpadError, match="A mixture has no one task"):
        on_bytes().prepare(datasets.Dataset.from_dict({"text": [SHORT]}), record.task)
    assert Record.of(pack(datasets.concatenate_datasets([parts[0]] * 2), 256)).ledger is None


def test_rows_of_the_last_release_mix():
    parts = [
        datasets.load_from_disk(ROOT / "tests" / "stored" / "0.2.0" / name)
        for name in ("causal_lm", "chat", "completion")
    ]
    tokenizer = make.tokenizer().with_policy(FREE)
    parts.append(
        tokenizer.prepare(datasets.Dataset.from_dict({"text": [make.WORDS[0]], "loss_weight": [2]}), tasks.CausalLM())
    )
    alone, mixture = set().union(*(loaded(rows, tokenizer) for rows in parts)), datasets.concatenate_datasets(parts)
    assert loaded(mixture, tokenizer) == loaded(pack(mixture, 256), tokenizer) == alone


def test_what_cannot_be_right_is_refused():
    data = datasets.Dataset.from_dict({"text": [SHORT]})
    tags = tasks.Custom(lambda row: [(row["text"], 1)], reads=["text"], kind="token_classification")
    for other, problem in [
        (tok("gpt2").prepare(data, tasks.CausalLM()), "different tokenizers.* Prepare each part again"),
        (on_bytes().prepare(data, tags), "different tasks.* tasks.Completion"),
    ]:
        with pytest.raises(HfpadError, match=problem):
            loaded(datasets.concatenate_datasets([part("completion"), other]))


@pytest.mark.parametrize("source", ["dataset", "stream"])
def test_a_step_on_a_packed_mixture_is_that_on_its_rows_alone(source, tmp_path):
    tokenizer = on_bytes(FREE)
    model, _ = tiny("llama", "ForCausalLM", hidden_size=8, vocab_size=len(tokenizer.tokenizer))
    before, found = weights(model), [sorted(loaded(part(name))) for name in PARTS]
    terms = [(torch.tensor(ids), torch.tensor(weighed)) for each in found for ids, weighed in each]
    losses = (
        torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none") @ w.float()
        for ids, w in terms
    )
    gradients = torch.autograd.grad(sum(losses) / sum(w.sum() for _, w in terms), list(model.parameters()))

    mixture = pack(datasets.concatenate_datasets([part(name, source) for name in PARTS]), 256)
    args = arguments(tmp_path, per_device_train_batch_size=1, gradient_accumulation_steps=99, max_steps=1)
    hfpad.Trainer(model, args, train_dataset=mixture, processing_class=tokenizer).train()
    assert_close(before - weights(model), torch.cat([each.flatten() for each in gradients]))
