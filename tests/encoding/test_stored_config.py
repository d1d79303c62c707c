"""What a config alone says of rows is what the model's structure says."""

import pickle

import datasets
import pytest
import transformers

import hfpad
from hfpad import HfpadError, Policy, PolicyTokenizer, tasks
from hfpad.modeling.facts.model_facts import ModelFacts
from tests.support import LONG, NAMES, expects_losses, stock

ROWS = datasets.Dataset.from_dict({"text": ["Yes", LONG * 800]})


def config_of(name):
    return transformers.AutoConfig.from_pretrained(NAMES[name])


@expects_losses
@pytest.mark.parametrize("name", ["bert", "distilbert", "gpt2", "roberta", "smollm", "t5"])
def test_the_rows_are_those_of_a_tokenizer_that_has_read_the_model(name):
    unread, read = (
        PolicyTokenizer(stock(name), model=model) for model in (config_of(name), ModelFacts.of(config_of(name)))
    )
    assert (
        unread.prepare(ROWS, tasks.Classification()).to_dict() == read.prepare(ROWS, tasks.Classification()).to_dict()
    )
    assert unread._setup.facts == read._setup.facts


@expects_losses
def test_a_limit_that_only_the_structure_shows():
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAMES["roberta"], model_max_length=514)
    assert (
        max(PolicyTokenizer(tokenizer, model=config_of("roberta")).prepare(ROWS, tasks.Classification())["length"])
        == 512
    )
    with pytest.raises(HfpadError, match="more than the 512 positions"):
        PolicyTokenizer(stock("roberta"), Policy(514), model=config_of("roberta"))


def test_reading_the_model_changes_no_cache_key():
    tok = hfpad.AutoTokenizer.from_pretrained(NAMES["distilbert"], Policy(16))
    before = datasets.fingerprint.Hasher.hash(tok)
    hfpad.Collator(tok)
    assert datasets.fingerprint.Hasher.hash(tok) == before
    assert pickle.loads(pickle.dumps(tok))._setup.facts.name == "DistilBertForMaskedLM"
