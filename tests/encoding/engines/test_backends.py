"""The private backends share the tokenizer's model and nothing else, and their failures name the row."""

import copy
import hashlib
import json
import pickle
from itertools import product

import datasets
import pytest
import tokenizers
import transformers
from tokenizers import AddedToken, models, pre_tokenizers

from hfpad import HfpadError, Ledger, PolicyTokenizer, tasks
from hfpad.encoding.engines.rust import RustEngine, ids_by_piece
from hfpad.encoding.vocabulary import Vocabulary
from hfpad.policies import PadToken
from tests.support import LONG, SHORT, expects_losses, stock

WORDS = ["<pad>", "a", "b", *["one", "two", "three", "four", "five", "six", "seven"]]


def word_level(words):
    backend = tokenizers.Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>")


@pytest.mark.parametrize("name", ["bert", "gpt2", "t5"])
def test_added_tokens_keep_their_ids_also_after_pickling(name):
    tokenizer = copy.deepcopy(stock(name))
    awkward = ',"model":{"type":"BPE","vocab":'
    tokenizer.add_tokens(["zebra-fish", "is", AddedToken("<x>", special=True, lstrip=True), awkward])
    texts = [f"{SHORT} zebra-fish <x>{awkward}"]
    expected = tokenizer(texts, add_special_tokens=False)["input_ids"]
    engine = RustEngine(tokenizer)
    for each, spans in product((engine, pickle.loads(pickle.dumps(engine))), (False, True)):
        assert each.tokenize(texts, escape=False, spans=spans).ids.tolist() == expected
    whole = json.loads(tokenizer.backend_tokenizer.to_str())
    assert json.loads(engine.json_for_ids()) == {**whole, "post_processor": None, "decoder": None}


def test_a_later_call_to_the_tokenizer_does_not_truncate_the_engine():
    tokenizer = copy.deepcopy(stock("bert"))
    engine, expected = RustEngine(tokenizer), tokenizer([LONG], add_special_tokens=False)["input_ids"]
    tokenizer([LONG], truncation=True, max_length=4, padding="max_length")
    assert engine.tokenize([LONG], escape=False).ids.tolist() == expected


def test_the_digest_is_that_of_the_sorted_vocabulary():
    tokenizer = word_level([*WORDS, '"', "\\", "a b", "a!", "\n", "\0", "é", "\uffff", "😀", ""])
    expected = hashlib.sha256(json.dumps(sorted(tokenizer.get_vocab().items())).encode()).hexdigest()
    assert Vocabulary(tokenizer, PadToken()).identity["vocabulary"] == expected


def test_a_vocabulary_is_read_as_stock_reads_it():
    backend = tokenizers.Tokenizer(models.Unigram([(piece, -1.0) for piece in ["<unk>", "a", "b", "a", "c"]], 0))
    repeating = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>")
    repeating.add_tokens(["b", "new"])
    models_with_gaps = (models.WordLevel({"<unk>": 0, "a": 1, "b": last}, "<unk>") for last in (1, 5))
    with_gaps = (
        transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(m)) for m in models_with_gaps
    )
    for tokenizer in (repeating, *with_gaps, stock("t5"), stock("smollm")):
        assert ids_by_piece(tokenizer) == tokenizer.get_vocab()


def panicking():
    """The backend panics when one added token strips the white space that another consists of."""
    tokenizer = word_level([*WORDS, "<unk>"])
    tokenizer.add_tokens([AddedToken("<x>", rstrip=True), AddedToken("\t", lstrip=True)])
    with pytest.raises(BaseException, match="AddedVocabulary") as caught:
        tokenizer("a <x>\t\t b")
    assert type(caught.value).__name__ == "PanicException"
    return tokenizer


@expects_losses
@pytest.mark.parametrize("make", [panicking, lambda: word_level(WORDS)], ids=["a panic", "no unknown token"])
def test_a_failure_of_the_backend_names_the_row(make):
    tokenizer, texts = PolicyTokenizer(make()), ["a b", "a b", "a <x>\t\t b", "b", "a <x>\t\t b"]
    with pytest.raises(HfpadError, match=r"^Row 2 .*holds 'a <x>\\t\\t b', on which the tokenizers .* affected: row 4"):
        tokenizer(texts)
    prepared = tokenizer.prepare(datasets.Dataset.from_dict({"text": texts}), tasks.Classification(), on_invalid="skip")
    assert (list(prepared["example_index"]), Ledger.of(prepared).rows_skipped) == ([0, 1, 3], 2)
