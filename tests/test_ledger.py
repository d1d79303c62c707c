"""The ledger says "nothing lost" only of what it looked at."""

import warnings

import pytest
from datasets import Dataset, DatasetDict
from hypothesis import given
from hypothesis import strategies as st

import hfpad
from hfpad import HfpadError, HfpadWarning, Ledger, Policy, Windows, tasks
from tests.chat.helpers import reply, user
from tests.stored import make
from tests.support import LONG, NAMES, SHORT, plain_ids, stock, tok

CODE = "if a < b { stop }"


def unknown_in(name, *texts):
    return sum(plain_ids(name, text).count(stock(name).unk_token_id) for text in texts)


def test_targets_that_t5_cannot_spell():
    data = Dataset.from_dict({"source": [SHORT, "~"], "target": [CODE, SHORT]})
    with pytest.warns(HfpadWarning, match="4 unknown tokens, such as '<': 1 in sources, 3 in targets"):
        ledger = Ledger.of(tok("t5").prepare(data, tasks.Seq2Seq()))
    assert (ledger.tokens_unknown, ledger.target_tokens_unknown) == (unknown_in("t5", CODE, "~"), 3)
    assert "4 unknown tokens, such as '<'" in str(hfpad.length_report(data, tok("t5"), tasks.Seq2Seq()))


@pytest.mark.parametrize(
    ("task", "row"),
    [
        (tasks.Classification(), {"text": f"{LONG} 😀 {LONG}"}),
        (tasks.MaskedLM(), {"text": f"{LONG} 😀"}),
        (tasks.TokenClassification(tags=None), {"tokens": ["so", "😀", "good"]}),
    ],
)
def test_an_unknown_token_counts_once_whatever_windows_hold_it(task, row):
    with pytest.warns(HfpadWarning, match="1 unknown token, such as '😀'"):
        prepared = tok("bert", Policy(8, windows=Windows(4))).prepare(Dataset.from_list([row]), task)
    assert Ledger.of(prepared).tokens_unknown == 1


@pytest.mark.parametrize("kind", [None, "np"])
def test_an_unknown_token_counts_once_in_the_windows_of_a_stock_call(kind):
    tokenizer = hfpad.AutoTokenizer.from_pretrained(NAMES["bert"])
    windows = {"max_length": 12, "stride": 4, "truncation": "only_second", "return_overflowing_tokens": True}
    with pytest.warns(HfpadWarning, match="2 unknown tokens"):
        made = tokenizer(["😀?"], [f"{LONG} 😀 {LONG}"], padding=True, return_tensors=kind, **windows)
    assert sum(list(row).count(tokenizer.unk_token_id) for row in made["input_ids"]) > 3


@pytest.mark.parametrize(
    ("old_turn", "exchanges"), [("", 4), ("{% if m.role == 'assistant' and not loop.last %}bo {% endif %}", 20)]
)
def test_an_unknown_token_counts_once_in_the_windows_of_a_conversation(old_turn, exchanges):
    stock_tokenizer, content = make.tokenizer().tokenizer, "{{ m.content }}"
    stock_tokenizer.chat_template = stock_tokenizer.chat_template.replace(content, old_turn + content)
    messages = [user("cat"), reply("dog")] * (exchanges - 2) + [user("cat"), reply("😀"), user("cat"), reply("dog")]
    data = Dataset.from_list([{"messages": messages}])
    with pytest.warns(HfpadWarning, match="1 unknown token, such as '😀'"):
        prepared = hfpad.PolicyTokenizer(stock_tokenizer, Policy(14, windows=Windows(8))).prepare(data, tasks.Chat())
    assert sum(row.count(stock_tokenizer.unk_token_id) for row in prepared["input_ids"]) == 2


def test_unknown_tokens_in_choices_and_in_a_call():
    data = Dataset.from_dict({"context": [SHORT], "choices": [["yes", "😀"]]})
    with pytest.warns(HfpadWarning, match="such as '😀'"):
        assert Ledger.of(tok("bert").prepare(data, tasks.MultipleChoice())).tokens_unknown == 1
    with pytest.warns(HfpadWarning, match="3 unknown tokens"):
        assert tok("t5")([SHORT, CODE]).ledger.tokens_unknown == 3


@pytest.mark.parametrize("name", ["gpt2", "smollm"])
def test_an_unknown_token_that_only_ends_texts_is_no_loss(name):
    prepared = tok(name).prepare(Dataset.from_dict({"text": [f"{CODE} 😀<|endoftext|>more"]}), tasks.CausalLM())
    assert str(Ledger.of(prepared)) == "1 row in, 1 out; nothing lost"


def test_sources_and_targets_are_told_apart():
    data = Dataset.from_dict({"source": [LONG, SHORT], "target": [SHORT, LONG]})
    long, short = len(plain_ids("t5", LONG)), len(plain_ids("t5", SHORT))
    with pytest.warns(HfpadWarning, match=f"{long - 9} in sources, {long - 7} in targets"):
        ledger = Ledger.of(tok("t5", Policy(10)).prepare(data, tasks.Seq2Seq(target_policy=Policy(8))))
    assert (ledger.tokens_in, ledger.tokens_dropped) == (2 * (long + short), 2 * long - 16)
    assert (ledger.target_tokens_in, ledger.target_tokens_dropped) == (long + short, long - 7)


VALID = [
    ("bert", tasks.Classification(label="label"), {"text": SHORT, "label": 1}),
    ("bert", tasks.MaskedLM(), {"text": SHORT}),
    ("bert", tasks.MultipleChoice(), {"context": SHORT, "choices": ["yes", "no"]}),
    ("bert", tasks.QuestionAnswering(), {"question": "What?", "context": SHORT}),
    ("bert", tasks.TokenClassification(), {"tokens": ["Chai"], "ner_tags": [0]}),
    ("gpt2", tasks.CausalLM(), {"text": SHORT}),
    ("gpt2", tasks.Completion(), {"prompt": SHORT, "completion": " Yes"}),
    ("t5", tasks.Seq2Seq(), {"source": SHORT, "target": "Yes"}),
    ("smollm", tasks.Chat(), {"messages": [{"role": role, "content": "Hi"} for role in ("user", "assistant")]}),
]


@given(
    st.sampled_from(VALID), st.from_regex(r"x_[a-z]{1,8}", fullmatch=True), st.sampled_from([1, "text", [0.5], True])
)
def test_a_column_that_no_task_knows_is_named(case, column, value):
    name, task, row = case
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", HfpadWarning)
        try:
            ledger = Ledger.of(tok(name).prepare(Dataset.from_list([{**row, column: value}]), task))
        except HfpadError as error:
            ledger = error
    assert column in str(ledger)
    assert "nothing lost" not in str(ledger)


def test_ordinary_columns_are_named_without_a_warning():
    data = Dataset.from_dict({"text": [SHORT], "id": [7], "source\x1b": ["web"]})
    task, said = tasks.Classification(), "1 row in, 1 out; no token lost; columns left out: id, source\\x1b"
    mapper = tok().mapper(task)
    with warnings.catch_warnings():
        warnings.simplefilter("error", HfpadWarning)
        assert str(Ledger.of(tok().prepare(DatasetDict(train=data), task))) == said
        assert Ledger.of(tok().prepare(data, task, keep_columns=["id"])).columns_left_out == ("source\x1b",)
        data.map(mapper, batched=True, with_indices=True, remove_columns=data.column_names)
    assert str(mapper.ledger) == str(hfpad.length_report(data, tok(), task).loss.ledger) == said


@pytest.mark.parametrize("kind", [None, "pt", "np"])
def test_a_stock_call_counts_unknown_tokens_and_tells_targets_apart(kind):
    tokenizer = hfpad.AutoTokenizer.from_pretrained(NAMES["t5"])
    with pytest.warns(HfpadWarning, match="4 unknown tokens: 1 in sources, 3 in targets"):
        tokenizer([SHORT, "~"], text_target=[CODE, SHORT], padding=True, return_tensors=kind)
    assert tokenizer.ledger.target_tokens_in == len(plain_ids("t5", CODE) + plain_ids("t5", SHORT))
