import io
import re
from html.parser import HTMLParser

import datasets
import pytest
import torch
import transformers
from hypothesis import given
from rich.console import Console

import hfpad
from hfpad import Collator, HfpadError, Padding, Policy, tasks
from hfpad.checking.display import MARKS
from hfpad.errors import visible
from tests.support import LONG, SHORT, TEXTS, stock, texts, tok

EOS = "<|endoftext|>"


def lines(*args, **kwargs):
    return str(hfpad.show(*args, **kwargs)).split("\n")


def prepared(name, task, policy=None, **columns):
    return tok(name, policy).prepare(datasets.Dataset.from_dict(columns), task)


def completions(policy=None):
    return prepared("gpt2", tasks.Completion(), policy, prompt=["Chai is", "Yes"], completion=[" life", " no"])


def test_prepared_rows_and_their_batches_on_either_side():
    rows = completions()
    assert lines(rows, tok("gpt2"))[:2] == ["Row 0: 5 tokens, 2 trained", f"Chai is⟦ life{EOS}⟧"]
    assert lines(rows[1], stock("gpt2")) == ["Row 0: 3 tokens, 2 trained", f"Yes⟦ no{EOS}⟧"]
    assert lines(datasets.DatasetDict(train=rows), tok("gpt2")) == lines(rows.to_iterable_dataset(), tok("gpt2"))
    for side, expected in [("right", f"Yes⟦ no{EOS}⟧⟪pad ×2⟫"), ("left", f"⟪pad ×2⟫Yes⟦ no{EOS}⟧")]:
        batch = Collator(tok("gpt2", Policy(padding=Padding(side=side))))(list(rows))
        assert lines(batch, tok("gpt2"))[2:] == ["Row 1: 3 tokens, 2 trained, 2 of padding", expected]


def test_flat_batches_and_packs_of_any_make():
    rows, free = completions(), tok("gpt2", Policy(padding=Padding("free")))
    plain = list(rows.select_columns(["input_ids", "labels"]))
    flattening = transformers.DataCollatorWithFlattening
    for source in [
        Collator(free)(list(rows)),
        hfpad.pack(rows, 8),
        flattening()(plain),
        flattening(return_position_ids=False, return_seq_idx=True)(plain),
        flattening(return_position_ids=False, return_flash_attn_kwargs=True, return_tensors="np")(plain),
    ]:
        assert lines(source, free) == [
            "Row 0: 8 tokens in 2 sequences, 4 trained",
            f"Chai is⟦ life{EOS}⟧ ‖ Yes⟦ no{EOS}⟧",
        ]


def test_it_shows_what_stock_collators_get_wrong():
    tokenizer = stock("gpt2")
    rows = [tokenizer(text + EOS) for text in ("Yes", "It rained and it rained")]
    batch = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)(rows)
    assert lines(batch, tokenizer)[3] == f"It⟦ rained and it rained⟧{EOS}"
    unmasked = {"input_ids": batch["input_ids"], "labels": batch["input_ids"]}
    assert lines(unmasked, tokenizer)[:2] == [
        "Row 0: 2 tokens, 7 trained, 6 of padding that no mask hides",
        f"Yes⟦{EOS}⟧⟦⟪pad ×6⟫⟧",
    ]
    ids = tokenizer("It is so")["input_ids"]
    assert lines({"input_ids": ids, "labels": [*ids[1:], -100]}, tokenizer)[1] == "⟦It⟨is⟩ is⟨so⟩⟧ so"
    assert lines({"input_ids": ids, "shift_labels": [*ids[1:], -100]}, tokenizer)[1] == "It⟦ is so⟧"
    assert lines({"input_ids": ids, "completion_mask": [0, 0, 1]}, tokenizer)[1] == "It is⟦ so⟧"


def test_tags_classes_answers_targets_choices_and_masks():
    bert = tok("bert")
    rows = prepared(
        "bert", tasks.TokenClassification("words", tags="tags"), words=[["Chai", "rocks"]], tags=[["B-X", "O"]]
    )
    assert lines(rows, bert) == ["Row 0: 5 tokens, 2 tagged", "[CLS] cha⟨B-X⟩i rocks⟨O⟩ [SEP]"]
    batch = Collator(bert)(list(rows))
    assert lines(batch, bert, label_names=hfpad.Record.of(rows).label_names) == lines(rows, bert)
    assert re.findall("⟨(.*?)⟩", lines(batch, bert)[1]) == [str(label) for label in rows[0]["labels"] if label >= 0]

    rows = prepared("bert", tasks.Classification("text", label="label"), text=["yes", "no"], label=["good", "bad"])
    assert lines(rows, bert, rows=1) == ["Row 0: 3 tokens, label good", "[CLS] yes [SEP]"]

    answers = [{"text": ["life"], "answer_start": [8]}]
    rows = prepared(
        "bert", tasks.QuestionAnswering(answers="answers"), question=["What?"], context=[SHORT], answers=answers
    )
    assert lines(rows, bert)[1] == "[CLS] what? [SEP] chai is⟦ life⟧ [SEP]"

    rows = prepared("t5", tasks.Seq2Seq("source", target="target"), source=["Yes", "No"], target=["Ja", "Nein danke"])
    assert lines(Collator(tok("t5"), task="seq2seq")(list(rows)), tok("t5"))[1:4] == [
        "Yes</s>",
        "Its target: 2 tokens",
        "⟦Ja</s>⟧⟪pad ×3⟫",
    ]

    batch = {"input_ids": torch.tensor([[[101, 2748, 102], [101, 2053, 102]]]), "labels": torch.tensor([1])}
    assert lines(batch, bert)[2:] == ["Row 0, choice 1: 3 tokens, label 1", "[CLS] no [SEP]"]
    assert lines({"input_ids": [101, 103, 102], "labels": [-100, 2748, -100]}, bert)[1] == "[CLS]⟦ [MASK]⟨yes⟩⟧ [SEP]"


@given(texts)
def test_any_text_comes_back_as_typed(text):
    ids = stock("gpt2")(f"a{text}")["input_ids"]
    expected = visible(f"a{text}").translate({ord(mark): ascii(mark)[1:-1] for mark in MARKS})
    if EOS not in text:
        assert lines({"input_ids": ids}, stock("gpt2"), width=1000)[1] == expected


def test_text_stays_text_in_a_terminal_and_a_page():
    text = "<script>alert(1)</script> [bold red]x[/] \x1b[2J ⟦fake⟧"
    shown = hfpad.show(stock("gpt2")([text]), stock("gpt2"))
    console = Console(file=io.StringIO(), force_terminal=True, width=200)
    console.print(shown)
    expected = r"<script>alert(1)</script> [bold red]x[/] \x1b[2J \u27e6fake\u27e7"
    assert (
        re.sub(r"\x1b\[[0-9;]*m", "", console.file.getvalue()).splitlines()[1] == str(shown).split("\n")[1] == expected
    )

    parser, tags, data = HTMLParser(), set(), []
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), data.append
    parser.feed(shown._repr_html_())
    assert tags == {"style", "div", "span"}
    assert expected in "".join(data)


def test_what_is_left_out_of_long_rows_is_counted():
    ids = stock("gpt2")(" word" * 5000)["input_ids"]
    for labels in ([-100] * 4000 + ids[4000:], [-100, ids[0]] * 2500):
        caption, text = lines({"input_ids": ids, "labels": labels}, stock("gpt2"), width=40)
        left_out = sum(int(number.replace(",", "")) for number in re.findall(r"⟪([\d,]+) more⟫", text))
        assert caption.startswith("Row 0: 5,000 tokens")
        assert 40 <= text.count("word") == 5000 - left_out <= 60


def test_ids_outside_the_vocabulary_show_as_numbers():
    assert lines({"input_ids": [5297, 99999, -1]}, stock("gpt2"))[1] == "Yes #99999 #-1"


@pytest.mark.parametrize("source", [TEXTS, LONG, [], {}, None, datasets.Dataset.from_dict({"text": TEXTS})])
def test_what_has_no_ids_is_refused(source):
    with pytest.raises(HfpadError, match="needs rows with input_ids"):
        hfpad.show(source, stock("gpt2"))
    with pytest.raises(HfpadError, match="needs a tokenizer"):
        hfpad.show(completions(), source)


def test_the_length_report_has_one_labelled_row():
    data = datasets.Dataset.from_dict({"prompt": ["a", "<b> is", LONG], "completion": [" b", " bold", " c"]})
    report = hfpad.length_report(data, tok("gpt2"), tasks.Completion())
    assert f"Row 1: 6 tokens, 2 trained\n<b> is⟦ bold{EOS}⟧\n" in str(report)
    assert '<span class="trained"> bold</span>' in report.to_html()
    assert "<b>" not in report.to_html()
