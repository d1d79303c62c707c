"""With no policy, a call gives what the stock tokenizer gives, whoever runs it."""

import pickle
from functools import cache

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from hfpad import HfpadError
from hfpad.auto import routing
from hfpad.auto.look_ups import LazyEncoding
from tests.auto.support import assert_same, auto, byte_tokenizer_folder, warmed
from tests.support import LONG, SHORT, TEXTS, any_text, expects_losses, stock

WORDS = [*LONG.split(), "tokenization", "1,024", "don't", "naïve", "中文", "😀", "?"]
plain_text = st.lists(st.sampled_from(WORDS), max_size=25).map(" ".join)
KEYWORDS = {
    "add_special_tokens": st.booleans(),
    "padding": st.sampled_from([True, False, "longest", "max_length", transformers.utils.PaddingStrategy.LONGEST]),
    "truncation": st.sampled_from([True, True, False, None, "only_first", "only_second", "do_not_truncate"]),
    "max_length": st.sampled_from([None, 8, 13, 16, 24]),
    "stride": st.sampled_from([0, 0, 2]),
    "pad_to_multiple_of": st.sampled_from([None, 4, 8]),
    "padding_side": st.sampled_from([None, "left", "right"]),
    "return_tensors": st.sampled_from([None, "pt", "np"]),
    "return_token_type_ids": st.sampled_from([None, True, False]),
    "return_attention_mask": st.sampled_from([None, True, False]),
    "return_overflowing_tokens": st.booleans(),
    "return_special_tokens_mask": st.booleans(),
    "return_offsets_mapping": st.booleans(),
    "return_length": st.booleans(),
}


@st.composite
def calls(draw):
    keywords = draw(st.fixed_dictionaries({}, optional=KEYWORDS))
    # Stock's offsets are wrong beside some characters, which tests/encoding/engines/test_offsets.py covers.
    text = plain_text if keywords.get("return_offsets_mapping") else st.one_of(plain_text, any_text)
    shape = draw(st.sampled_from(["batch", "batch", "batch", "one", "words", "targets", "tuples"]))
    if shape == "words":
        text, keywords["is_split_into_words"] = st.lists(st.sampled_from(WORDS), min_size=1, max_size=12), True
    size = draw(st.integers(1, 4))
    texts = text if shape == "one" else st.lists(text, min_size=size, max_size=size)
    if shape == "targets":
        keywords["text_target"] = draw(texts)
    if shape == "tuples":
        return [list(zip(draw(texts), draw(texts), strict=True))], keywords
    return draw(st.lists(texts, min_size=1, max_size=2)), keywords


@pytest.fixture(scope="module", params=["bert", "gpt2", "roberta", "t5", "python"])
def pair(request, tmp_path_factory):
    """hfpad's tokenizer, and a stock one that this module may change."""
    name = request.param
    if name == "python":
        name = byte_tokenizer_folder(tmp_path_factory.getbasetemp())
        return warmed(auto(name)), transformers.AutoTokenizer.from_pretrained(name)
    return warmed(auto(name)), stock.__wrapped__(name)


def attempt(function, *args, **kwargs):
    try:
        return function(*args, **kwargs)
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        return error


@expects_losses
@pytest.mark.filterwarnings("ignore:`max_length` is ignored")
@settings(max_examples=max(200, settings.default.max_examples))
@given(call=calls(), side=st.sampled_from(["right", "left"]), by_encoder=st.sampled_from([True, True, False]))
def test_any_call(pair, call, side, by_encoder):
    (tok, reference), (args, keywords) = pair, call
    tok.truncation_side = reference.truncation_side = side
    expected = attempt(reference, *args, **keywords)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(routing, "SMALL_BATCH_CHARS", -1 if by_encoder else 10**9)
        before, actual = tok.ledger, attempt(tok, *args, **keywords)
    if isinstance(expected, BaseException):
        assert isinstance(actual, type(expected) if isinstance(expected, Exception) else HfpadError)
        return
    if isinstance(actual, BaseException):
        raise actual
    assert_same(actual, expected)
    assert (actual.is_fast, actual.n_sequences) == (expected.is_fast, expected.n_sequences)
    for row, encoding in enumerate(expected.encodings or ()):
        assert actual.sequence_ids(row) == expected.sequence_ids(row)
        assert (actual.word_ids(row), actual.tokens(row)) == (encoding.word_ids, encoding.tokens)
        assert actual.char_to_token(row, 1) == expected.char_to_token(row, 1)

    if not keywords.keys() & {"text_target", "return_overflowing_tokens"}:
        words = {"is_split_into_words": keywords.get("is_split_into_words", False)}
        counted = {**keywords, "return_tensors": None, "return_attention_mask": True}
        whole = reference(*args, **words, add_special_tokens=keywords.get("add_special_tokens", True))
        dropped = total(whole["attention_mask"]) - total(reference(*args, **counted)["attention_mask"])
        assert tok.ledger.tokens_dropped - before.tokens_dropped == dropped


def total(mask):
    return sum(map(total, mask)) if isinstance(mask, list) else mask


def test_a_large_batch_goes_to_the_encoder_once_enough_text_has_come():
    tok = auto("bert")
    tok.add_tokens(["a change, which drops the vocabulary"])
    texts = TEXTS * 1000
    first, second = tok(texts), tok(texts)
    assert (type(first), type(second)) == (transformers.BatchEncoding, LazyEncoding)
    assert_same(second, first)


@expects_losses
def test_look_ups_are_of_the_tokenizer_as_it_was():
    tok = warmed(auto("bert"))
    result = tok([LONG] * 100, truncation=True, max_length=6)
    tok.add_tokens(["the mumbai"])
    tok.truncation_side = "left"
    expected = stock("bert")(LONG, truncation=True, max_length=6)
    assert result.tokens(-1) == pickle.loads(pickle.dumps(result)).tokens(0) == expected.tokens()
    assert result.copy().word_to_chars(0, 1) == expected.word_to_chars(1)
    assert type(result)(dict(result)).encodings is None


@pytest.mark.parametrize("keywords", [{}, {"max_length": 5}, {"padding": "max_length", "max_length": 30}])
def test_encode_and_tokenize(pair, keywords):
    tok, reference = pair
    assert tok.encode(SHORT, LONG, **keywords) == reference.encode(SHORT, LONG, **keywords)
    assert tok.encode(SHORT, None, False) == reference.encode(SHORT, None, False)
    assert tok.tokenize(LONG) == reference.tokenize(LONG)


@st.composite
def features(draw):
    lengths = draw(st.lists(st.integers(1, 9), min_size=1, max_size=4))
    names = draw(st.sets(st.sampled_from(["attention_mask", "token_type_ids", "special_tokens_mask", "labels"])))
    kind = draw(st.sampled_from([list, list, np.array, torch.tensor]))
    label = draw(st.sampled_from([1, 0.5, True, [0.0, 1.0], np.array([0.5, 1.0])]))
    bits = st.sampled_from([1, 1, 1, 1, 0])
    rows = [
        {"input_ids": kind(list(range(5, 5 + size))), "label": label}
        | {name: kind(draw(st.lists(bits, min_size=size, max_size=size))) for name in sorted(names)}
        for size in lengths
    ]
    shape = draw(st.sampled_from(["rows", "rows", "columns", "one"]))
    return {"rows": rows, "one": rows[0], "columns": {name: [row[name] for row in rows] for name in rows[0]}}[shape]


PAD_KEYWORDS = ("padding", "max_length", "pad_to_multiple_of", "padding_side", "return_attention_mask")


@pytest.mark.filterwarnings("ignore:`max_length` is ignored")
@settings(max_examples=max(200, settings.default.max_examples))
@given(
    batch=features(),
    kind=st.sampled_from(["pt", "pt", "np", None]),
    keywords=st.fixed_dictionaries({}, optional={name: KEYWORDS[name] for name in PAD_KEYWORDS}),
)
def test_any_pad(batch, kind, keywords):
    expected = attempt(stock("bert").pad, batch.copy(), return_tensors=kind, **keywords)
    actual = attempt(_bert().pad, batch.copy(), return_tensors=kind, **keywords)
    if isinstance(expected, Exception):
        assert type(actual) is type(expected)
    else:
        assert_same(actual, expected)


@cache
def _bert():
    return auto("bert")
