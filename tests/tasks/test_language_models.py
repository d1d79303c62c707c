"""CausalLM, Completion, MaskedLM and Custom."""

import copy
from functools import cache

import datasets
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hfpad
from hfpad import (
    Collator,
    HfpadError,
    Ledger,
    Padding,
    Policy,
    PolicyTokenizer,
    Record,
    Truncation,
    Windows,
    make_loader,
    tasks,
)
from tests.support import LONG, SHORT, TEXTS, assert_close, expects_losses, plain_ids, stock, tiny, tok
from tests.training.jobs import arguments

EOS = 50256


def prepare(tokenizer, task, on_invalid="error", **columns):
    return tokenizer.prepare(datasets.Dataset.from_dict(columns), task, on_invalid=on_invalid)


def targets(row):
    return [label for label in row["labels"][1:] if label != -100]


@pytest.mark.parametrize("name", ["gpt2", "roberta", "t5"])
def test_eos_is_appended_once_and_trained(name):
    tokenizer = tok(name)
    prepared = prepare(tokenizer, tasks.CausalLM(), text=[SHORT, SHORT + tokenizer.tokenizer.eos_token])
    expected = [0] * (name == "roberta") + plain_ids(name, SHORT) + [tokenizer.eos_token_id]
    assert prepared["input_ids"][:] == [expected] * 2
    assert targets(prepared[0]) == expected[1:]
    assert Ledger.of(prepared).tokens_in == 2 * len(plain_ids(name, SHORT)) + 1


@expects_losses
def test_a_text_that_was_cut_does_not_end_in_eos():
    prepared = prepare(tok("gpt2", Policy(5)), tasks.CausalLM(), text=[LONG])
    assert prepared[0]["input_ids"] == plain_ids("gpt2", LONG)[:5]
    assert Ledger.of(prepared).tokens_dropped == len(plain_ids("gpt2", LONG)) - 5


@pytest.mark.parametrize("name", ["gpt2", "roberta"])
@given(st.integers(1, 40), st.integers(0, 6), st.integers(3, 9))
def test_with_windows_each_token_is_a_target_exactly_once(name, words, stride, step):
    text = " ".join((LONG.split() * 4)[:words])
    prepared = prepare(tok(name, Policy(stride + step, windows=Windows(stride))), tasks.CausalLM(), text=[text, SHORT])
    found = [target for row in prepared if row["example_index"] == 0 for target in targets(row)]
    assert found == [*plain_ids(name, text)[name == "gpt2" :], stock(name).eos_token_id]
    assert max(prepared["length"]) <= stride + step
    assert Ledger.of(prepared).tokens_dropped == 0


def test_sliding_window_perplexity_is_exact(tmp_path):
    model, tokenizer = tiny("gpt2", "ForCausalLM", Policy(6, windows=Windows(5)))
    ids = torch.tensor([*plain_ids("gpt2", LONG), EOS])
    losses = [-model(ids[None, max(i - 5, 0) : i]).logits[0, -1].log_softmax(0)[ids[i]] for i in range(1, len(ids))]
    trainer = hfpad.Trainer(model, arguments(tmp_path), processing_class=tokenizer)
    assert_close(
        trainer.evaluate(prepare(tokenizer, tasks.CausalLM(), text=[LONG]))["eval_loss"],
        (sum(losses) / len(losses)).item(),
    )


def test_gpt2_with_pad_as_eos_learns_to_stop(tmp_path):
    model, tokenizer = tiny("gpt2", "ForCausalLM", initializer_range=0.02)
    prepared = prepare(tokenizer, tasks.CausalLM(), text=[SHORT, "Yes it is so very much so"] * 2)
    args = arguments(tmp_path, optim="adamw_torch", learning_rate=0.03, max_steps=80, logging_steps=999)
    hfpad.Trainer(model, args, train_dataset=prepared, processing_class=tokenizer).train()
    assert hfpad.generate(model, tokenizer, ["Chai", "Yes it"], max_new_tokens=20) == [
        " is life",
        " is so very much so",
    ]


@pytest.mark.parametrize(
    ("name", "prompt", "completion", "trained"),
    [
        ("gpt2", "Q: Who?\nA:", " Me", " Me<|endoftext|>"),
        ("gpt2", "A: ", "Me", " Me<|endoftext|>"),
        ("gpt2", "A: hel", "lo there", " hello there<|endoftext|>"),
        ("gpt2", "A:\n\n", "Me<|endoftext|>", "Me<|endoftext|>"),
        ("roberta", "A:", "  Me", "  Me</s>"),
        ("roberta", "", "Me", "Me</s>"),
    ],
)
def test_the_completion_and_one_eos_are_trained(name, prompt, completion, trained):
    [row] = prepare(tok(name), tasks.Completion(), prompt=[prompt], completion=[completion])
    assert tok(name).decode(targets(row)) == trained
    text = prompt + completion.removesuffix("<|endoftext|>")
    assert row["input_ids"] == [0] * (name == "roberta") + plain_ids(name, text) + [stock(name).eos_token_id]


@expects_losses
@pytest.mark.parametrize(
    ("limit", "kept", "dropped"),
    [(8, "a b c d x y z<|endoftext|>", 0), (6, " c d x y z<|endoftext|>", 2), (4, " d x y z", 3), (2, " d x", 5)],
)
def test_the_prompt_is_cut_before_the_completion(limit, kept, dropped):
    prepared = prepare(tok("gpt2", Policy(limit)), tasks.Completion(), prompt=["a b c d"], completion=[" x y z"])
    assert tok("gpt2").decode(prepared[0]["input_ids"]) == kept
    assert tok("gpt2").decode(prepared[0]["labels"]) == kept[kept.index(" x") :]
    assert (Ledger.of(prepared).tokens_in, Ledger.of(prepared).tokens_dropped) == (7, dropped)


@expects_losses
@pytest.mark.parametrize(
    ("name", "task", "columns"),
    [
        ("gpt2", tasks.CausalLM(), {"text": [SHORT, ""]}),
        ("gpt2", tasks.Completion(), {"prompt": ["a", "a"], "completion": [" b", ""]}),
        ("bert", tasks.MaskedLM(), {"text": [SHORT, "[SEP]"]}),
    ],
)
def test_a_row_or_a_dataset_with_nothing_to_learn_is_an_error(name, task, columns):
    with pytest.raises(HfpadError, match="Row 1 "):
        prepare(tok(name), task, **columns)
    assert len(prepare(tok(name), task, "skip", **columns)) == 1
    with pytest.raises(HfpadError, match="no token to train on"):
        prepare(tok(name), task, "skip", **{column: values[1:] for column, values in columns.items()})


def test_the_trainer_refuses_labels_that_are_all_ignored(tmp_path):
    model, tokenizer = tiny("gpt2", "ForCausalLM")
    data = datasets.Dataset.from_dict({"input_ids": [[5, 6]], "labels": [[-100, -100]]})
    with pytest.raises(HfpadError, match="no token to train on"):
        hfpad.Trainer(model, arguments(tmp_path), train_dataset=data, processing_class=tokenizer).train()


@cache
def to_mask(name="bert", **options):
    texts = [f"{LONG} [SEP] </s> Thiruvananthapuram tokenization " * (1 + row % 3) for row in range(300)]
    return prepare(tok(name), tasks.MaskedLM(**options), text=texts)


def masks_by_row(loader):
    found = {}
    for batch in loader:
        for row, ids, labels, mask in zip(
            batch.indices, batch["input_ids"], batch["labels"], batch["attention_mask"].bool(), strict=True
        ):
            found[row] = ids[mask].tolist(), labels[mask].tolist()
    return found


def test_masks_have_berts_proportions_and_spare_special_tokens():
    clean, masked = (
        Collator(tok("bert"))(to_mask()[:]),
        Collator(tok("bert"), task=tasks.MaskedLM(probability=0.3))(to_mask()[:]),
    )
    chosen, is_text = masked["labels"] != -100, clean["input_ids"] > 103
    assert not (chosen & ~is_text).any()
    assert torch.equal(masked["input_ids"].where(~chosen, masked["labels"]), clean["input_ids"])
    new = masked["input_ids"][chosen]
    shares = [chosen[is_text], new == 103, new == masked["labels"][chosen]]
    assert [share.float().mean().item() for share in shares] == pytest.approx([0.3, 0.8, 0.1], abs=0.03)
    assert not torch.isin(new, torch.tensor([0, 100, 101, 102])).any()


def test_under_the_loader_masks_depend_only_on_seed_epoch_and_row():
    loader = make_loader(to_mask(), tok("bert"), batch_size=16)
    first, second = masks_by_row(loader), masks_by_row(loader)
    left = tok("bert", Policy(padding=Padding(side="left", multiple_of=32)))
    assert masks_by_row(make_loader(to_mask(), left, max_tokens=700, num_workers=2)) == first
    assert masks_by_row(make_loader(to_mask(), tok("bert"), batch_size=16, seed=1)) != first
    assert sum(first[row] == second[row] for row in first) < 10
    assert len({str(masks) for masks in first.values()}) > 280


def test_elsewhere_masks_differ_in_each_worker_and_epoch():
    collator = Collator(tok("bert"), task="masked_lm")
    loader = torch.utils.data.DataLoader([to_mask()[2]] * 16, 8, collate_fn=collator, num_workers=2)
    assert len({str(batch["labels"].tolist()) for _ in range(2) for batch in loader}) == 4


@pytest.mark.parametrize("name", ["bert", "roberta", "xlmr"])
def test_whole_words_are_masked_together(name):
    text = "Thiruvananthapuram needs tokenization in every nook"
    prepared = prepare(tok(name), tasks.MaskedLM(probability=0.5, whole_word=True), text=[text] * 200)
    [batch] = make_loader(prepared, tok(name), batch_size=200)
    words = stock(name)(text).word_ids()
    by_word = [batch["labels"][:, [i for i, word in enumerate(words) if word == n]] != -100 for n in range(6)]
    assert all(torch.equal(chosen.all(1), chosen.any(1)) for chosen in by_word)
    assert len({str(chosen[:, 0].tolist()) for chosen in by_word}) == 6


def test_tokens_that_a_task_needs_are_asked_for():
    with pytest.raises(HfpadError, match="no mask token"):
        prepare(tok("gpt2"), tasks.MaskedLM(), text=TEXTS)
    with pytest.raises(HfpadError, match="no EOS token"):
        prepare(tok("bert"), tasks.CausalLM(), text=TEXTS)
    with pytest.raises(HfpadError, match="Row 0 has 8 tokens"):
        prepare(
            tok("gpt2", Policy(4, truncation=Truncation("error"))),
            tasks.Completion(),
            prompt=["a b c d"],
            completion=[" x y z"],
        )


def answer_only(row):
    if not row["a"]:
        raise HfpadError("has no answer.")
    return [(f"Q: {row['q']}\nA:", False), (f" {row['a']}", True)]


@expects_losses
def test_a_task_of_ones_own(tmp_path):
    task = tasks.Custom(answer_only, reads=["q", "a"])
    prepared = prepare(tok("gpt2"), task, "skip", q=["Who?", "Why?"], a=["Me", ""])
    expected = prepare(tok("gpt2"), tasks.Completion(), prompt=["Q: Who?\nA:"], completion=[" Me"])
    assert prepared.to_list() == expected.to_list()
    assert (Ledger.of(prepared).rows_skipped, Record.of(prepared).task.label_kind) == (1, "causal_lm")
    with pytest.raises(HfpadError, match=r"Row 0 .*gave the piece 'oops'"):
        prepare(tok("gpt2"), tasks.Custom(lambda row: ["oops"], reads="q"), q=["Who?"])


def test_a_tagging_task_of_ones_own_scores_each_token_in_one_window():
    task = tasks.Custom(
        lambda row: [("a b c ", 0), ("d e f g", 1), (" h i j", None)], reads="q", kind="token_classification"
    )
    prepared = prepare(tok(policy=Policy(7, windows=Windows(2))), task, q=[""])
    assert [label for row in prepared for label in targets(row)] == [0, 0, 0, 1, 1, 1, 1]


def test_the_cache_misses_when_a_function_or_a_chat_template_changes(tmp_path):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]
    datasets.Dataset.from_dict({"messages": [messages]}).save_to_disk(tmp_path / "source")
    source, other = datasets.load_from_disk(tmp_path / "source"), copy.deepcopy(stock("smollm"))
    other.chat_template = "Note " + other.chat_template
    runs = [(tokenizer, tasks.Chat()) for tokenizer in (PolicyTokenizer(stock("smollm")), PolicyTokenizer(other))]
    runs += [(tok("gpt2"), tasks.Custom(lambda row, text=text: [(text, True)], reads="messages")) for text in "ab"]
    assert len({str(tokenizer.prepare(source, task)[0]) for tokenizer, task in runs}) == 4
