"""The report's figures are what `prepare` and the loader then do."""

import io
import json
from dataclasses import replace
from html.parser import HTMLParser

import datasets
import numpy as np
import pytest
from rich.console import Console

import hfpad
from hfpad import HfpadError, Ledger, Padding, Policy, Truncation, Windows, length_report, make_loader, tasks
from tests.support import LONG, SHORT, TEXTS, data_file, expects_losses, stock, tiny, tok
from tests.training.jobs import arguments

WORDS = [text.split() for text in [*TEXTS, LONG * 5]]
DATA = datasets.Dataset.from_dict(
    {
        "text": [" ".join(words) for words in WORDS],
        "other": [*TEXTS[::-1], SHORT],
        "tokens": WORDS,
        "ner_tags": [["O"] * len(words) for words in WORDS],
        "choices": [["Yes", LONG]] * 5,
        "answers": [{"text": [words[-1]], "answer_start": [len(" ".join(words)) - len(words[-1])]} for words in WORDS],
        "messages": [
            [{"role": role, "content": " ".join(words[:9])} for role in ["user", "assistant"] * turns]
            for turns, words in enumerate(WORDS, 1)
        ],
    }
)
QA = tasks.QuestionAnswering("other", context="text", answers="answers", max_question_length=5)
JOBS = [
    ("bert", tasks.Classification(), Policy(12)),
    ("roberta", tasks.Classification(text_pair="other"), Policy(12, truncation=Truncation(side="middle"))),
    ("bert", tasks.Classification(), Policy(12, truncation=Truncation("error"))),
    ("bert", tasks.MaskedLM(), Policy(16, windows=Windows(4), padding=Padding(multiple_of=8))),
    ("gpt2", tasks.CausalLM(), Policy(12, truncation=Truncation(side="left"))),
    ("gpt2", tasks.CausalLM(), Policy(12, windows=Windows(3))),
    ("gpt2", tasks.Completion("other", completion="text"), Policy(12)),
    ("smollm", tasks.Chat(), Policy(90)),
    ("bert", tasks.TokenClassification(), Policy(12, padding=Padding("buckets", buckets=[6]))),
    ("t5", tasks.Seq2Seq("text", target="other", target_policy=Policy(6)), Policy(12)),
    ("bert", tasks.MultipleChoice("text"), Policy(24)),
    ("bert", QA, Policy(20, truncation=Truncation("only_second"))),
    ("bert", QA, Policy.for_qa(20, 4)),
]


def targets_in(prepared, task):
    return sum(label != -100 for labels in prepared["labels"] for label in labels[task.label_kind == "causal_lm" :])


def spent(batches):
    masks = [batch["attention_mask"] for batch in batches]
    return len(masks), pytest.approx(1 - sum(int(mask.sum()) for mask in masks) / sum(mask.numel() for mask in masks))


def assert_true_to_life(report, data, tokenizer, task, batch_size):
    def prepared_under(policy):
        return tokenizer.with_policy(policy).prepare(data, task, on_invalid="skip")

    prepared = prepared_under(tokenizer.policy)
    assert report.loss.ledger == Ledger.of(prepared)
    assert report.recommended_loss.ledger == Ledger.of(prepared_under(report.recommended))
    for loss in report.limits:
        windows = None if loss.stride is None else Windows(loss.stride)
        made = prepared_under(replace(tokenizer.policy, max_length=loss.max_length, windows=windows))
        assert loss.ledger == Ledger.of(made)
        assert loss.targets_lost is None or loss.targets_lost == report.targets - targets_in(made, task)

    ways = {way.name: (way.steps, way.padding) for way in report.batching}
    fixed = tokenizer.with_policy(replace(tokenizer.policy, padding=Padding("max_length")))
    assert ways["fixed"] == spent(make_loader(prepared, fixed, batch_size=batch_size))
    assert ways["grouped"] == spent(make_loader(prepared, tokenizer, batch_size=batch_size))
    assert ways["token budget"] == spent(make_loader(prepared, tokenizer, max_tokens=report.max_tokens))
    if "packed" in ways:
        assert ways["packed"][0] == hfpad.Packing.of(hfpad.pack(prepared, tokenizer.max_length)).steps(batch_size)[1]


@expects_losses
@pytest.mark.parametrize(("name", "task", "policy"), JOBS, ids=[task.name for _, task, _ in JOBS])
def test_the_figures_are_those_of_prepare_and_the_loader(name, task, policy):
    tokenizer = tok(name, policy)
    report = length_report(DATA, tokenizer, task, batch_size=2)
    assert_true_to_life(report, DATA, tokenizer, task, 2)
    assert sum(each["rows"] for each in report.histogram) == report.rows == 5
    assert json.loads(json.dumps(report.to_dict()))["rows"] == 5


@expects_losses
@pytest.mark.parametrize(
    ("file", "name", "task", "policy"),
    [
        ("banking77_test.csv", "bert", tasks.Classification(), Policy(32)),
        ("xquad.zh.json", "xlmr", tasks.QuestionAnswering(answers="answers"), Policy(128)),
    ],
)
def test_on_real_data(file, name, task, policy):
    data, tokenizer = hfpad.read_dataset(data_file(file)).shard(4, 0, contiguous=False), tok(name, policy)
    assert_true_to_life(length_report(data, tokenizer, task), data, tokenizer, task, 32)


def test_random_batches_are_those_of_the_trainer(tmp_path):
    model, tokenizer = tiny("bert", "ForMaskedLM")
    report = length_report(DATA, tokenizer, tasks.MaskedLM(), batch_size=2)
    args, prepared = (
        arguments(tmp_path, per_device_train_batch_size=2, seed=0),
        tokenizer.prepare(DATA, tasks.MaskedLM()),
    )
    batches = list(
        hfpad.Trainer(model, args, train_dataset=prepared, processing_class=tokenizer).get_train_dataloader()
    )
    cells = sum(batch["input_ids"].numel() * batch["input_ids"].shape[1] for batch in batches)
    dynamic = report.batching[1]
    assert (dynamic.steps, dynamic.padding) == spent(batches)
    assert dynamic.attention == pytest.approx(cells / np.square(prepared["length"][:]).sum())


@pytest.mark.parametrize(("task", "columns"), [(tasks.Classification(), ["text"]), (QA, ["other", "text"])])
def test_lengths_are_the_stock_tokenizers_before_any_cut(task, columns):
    lengths = sorted(map(len, stock("bert")(*(DATA[column][:] for column in columns))["input_ids"]))
    report = length_report(DATA, tok("bert", Policy(20)), task)
    assert report.tokens == sum(lengths)
    assert [report.quantiles[name] for name in ("min", "p50", "max")] == lengths[::2]
    assert all(each["rows"] == sum(each["min"] <= n <= each["max"] for n in lengths) for each in report.histogram)


@pytest.mark.parametrize(
    ("side", "kept", "lost"),
    [
        ("right", "The Mumbai local at rush hour ", "is an experience nobody ever forgets"),
        ("left", "", "The Mumbai local at rush hour is"),
        ("middle", "The Mumbai local ", "at rush hour is an experience nobody"),
    ],
)
def test_what_falls_off(side, kept, lost):
    data = datasets.Dataset.from_dict({"text": [SHORT, LONG]})
    report = length_report(data, tok(policy=Policy(8, truncation=Truncation(side=side))), tasks.Classification())
    assert [(each.row, each.tokens_dropped, each.kept, each.lost) for each in report.excerpts] == [(1, 7, kept, lost)]
    assert report.dropped == 7 / 17


def test_the_recommended_policy_loses_nothing():
    short, long = (datasets.Dataset.from_dict({"text": [SHORT, LONG * times]}) for times in (3, 50))
    assert length_report(short, tok(policy=Policy(8)), tasks.Classification()).recommended == Policy(64)
    report = length_report(datasets.DatasetDict(a=short, b=long), tok(), tasks.Classification())
    assert (report.rows, report.recommended) == (4, Policy(512, windows=Windows(128)))
    assert report.recommended_loss.ledger.tokens_dropped == 0 < report.loss.ledger.tokens_dropped
    assert "Policy(512, windows=Windows(128))" in str(report)


def test_invalid_rows_are_counted_and_the_first_is_named():
    report = length_report(datasets.Dataset.from_dict({"text": [SHORT, None]}), tok(), tasks.Classification())
    assert (report.rows, report.tokens, report.dropped) == (2, 6, 0.5)
    assert "Row 1 of column 'text'" in str(report)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (DATA.select([]), "no rows"),
        (DATA.to_iterable_dataset(), "take a sample"),
        (DATA.remove_columns("text"), "no column 'text'"),
        (datasets.Dataset.from_dict({"text": [1]}), "No row can be used. Row 0"),
    ],
)
def test_what_cannot_be_measured(data, message):
    with pytest.raises(HfpadError, match=message):
        length_report(data, tok(), tasks.Classification())


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags |= {tag, *(name for name, _ in attributes)}

    def handle_data(self, data):
        self.text += data


def test_text_shows_as_typed():
    typed = "<script>A()</script> [bold]B[/bold] :smile: {{ 7*7 }} \x1b[2J\u202e &amp;"
    shown = typed.replace("\x1b", r"\x1b").replace("\u202e", r"\u202e")
    report = length_report(
        datasets.Dataset.from_dict({"text": [f"a b {typed}"]}), tok(policy=Policy(4)), tasks.MaskedLM()
    )
    terminal = io.StringIO()
    Console(file=terminal, force_terminal=True, width=200).print(report)
    assert shown in terminal.getvalue()
    assert shown in str(report)
    for page in map(Page, (report.to_html(), report._repr_html_())):
        assert shown in page.text
        assert "svg" in page.tags
        assert not page.tags & {"script", "link", "src", "href"}


@pytest.mark.parametrize("batch_size", [3, 7, 50])
def test_budgets_are_round(batch_size):
    report = length_report(DATA, tok(policy=Policy(50)), tasks.Classification(), batch_size=batch_size)
    Console(file=(text := io.StringIO()), width=200).print(report)
    advised = int(text.getvalue().split("Batch with max_tokens=")[1].split(".")[0])
    assert {report.max_tokens, advised} <= {64, 96, 128, 192, 256, 384, 512, 768, 1024}
    assert advised >= report.recommended.max_length
