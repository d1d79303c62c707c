"""A record names the vocabulary that its ids belong to, whatever pads them."""

import copy

import datasets

from hfpad import PadToken, Policy, PolicyTokenizer, Record, tasks
from tests.support import SHORT, stock, tok


def digest(wrapped):
    prepared = wrapped.prepare(datasets.Dataset.from_dict({"text": [SHORT]}), tasks.Classification())
    return Record.of(prepared).tokenizer["vocabulary"]


def test_a_pad_token_that_hfpad_added_is_no_part_of_it(tmp_path):
    added = tok("gpt2", Policy(pad_token=PadToken("add")))
    added.save_pretrained(tmp_path)
    assert len(added.tokenizer) == len(stock("gpt2")) + 1
    assert digest(added) == digest(tok("gpt2")) == digest(PolicyTokenizer.from_pretrained(tmp_path))


def test_a_token_that_the_user_added_is():
    grown = copy.deepcopy(stock("bert"))
    grown.add_tokens(["<chai>"])
    assert digest(PolicyTokenizer(grown)) != digest(tok("bert"))
