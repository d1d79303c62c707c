"""Tokenizing each distinct word once gives the ids of the whole text."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
from tokenizers import AddedToken, normalizers, pre_tokenizers

from hfpad.encoding.engines import backends, word_cache
from hfpad.encoding.engines.rust import RustEngine
from hfpad.encoding.engines.safe_tokenizers import has_independent_words
from tests.encoding.engines.tokenizer_cases import (
    UNIGRAM_KINDS,
    added_token_differences,
    differences,
    of_kind,
    random_texts,
)
from tests.support import LONG, plain_ids, stock


@pytest.fixture
def sent(monkeypatch):
    """The texts that reach the backend."""
    seen, run = [], backends.run
    monkeypatch.setattr(backends, "run", lambda encode, texts: seen.extend(texts) or run(encode, texts))
    return seen


def ids(engine, texts, *, escape=False):
    return engine.tokenize(texts, escape=escape).ids.tolist()


@pytest.mark.parametrize("kind", [*UNIGRAM_KINDS, "t5"])
def test_random_texts_give_stock_ids(kind):
    tokenizer = of_kind(kind) if kind in UNIGRAM_KINDS else stock(kind)
    assert differences(tokenizer, random_texts(tokenizer, 3000)) == []


def test_added_tokens_give_stock_ids():
    results = list(added_token_differences(40, unigram=True))
    assert len(results) > 5
    assert [(added, wrong) for added, wrong in results if wrong] == []


def test_escaped_and_parsed_words_are_kept_apart():
    engine, texts = RustEngine(stock("t5")), ["a </s> b"]
    assert [1 in ids(engine, texts, escape=escape)[0] for escape in (False, True, False)] == [True, False, True]


def test_a_word_reaches_the_backend_once(sent):
    engine, texts = RustEngine(stock("t5")), ["to be or\n not to be", " ", "be quick"]
    assert [ids(engine, [text])[0] for text in texts] == [plain_ids("t5", text) for text in texts]
    assert sorted(sent) == ["be", "not", "or", "quick", "to"]


def test_a_full_cache_is_emptied_while_threads_read_it(monkeypatch, sent):
    monkeypatch.setattr(word_cache, "MAX_BYTES", 100)
    engine, texts = RustEngine(stock("t5")), [f"{LONG} {number}" for number in range(400)]
    with ThreadPoolExecutor(4) as pool:
        rows = list(pool.map(lambda text: ids(engine, [text])[0], texts))
    assert rows == [plain_ids("t5", text) for text in texts]
    assert sent.count("Mumbai") > 10


def test_a_space_that_is_normalized_with_its_accent_keeps_the_texts_whole():
    def encode(texts):
        return texts

    def normalize(text):
        return text.replace(" \u0301", "´")

    assert word_cache.WordCache(encode, normalize).encode(["a \u0301b"]) == ["a \u0301b"]
    assert not word_cache.keeps_white_space(lambda text: text.replace("\n", ""))


@pytest.mark.parametrize(
    "change",
    [
        lambda backend: backend.add_tokens(["rush hour"]),
        lambda backend: backend.add_tokens([AddedToken("rush▁hour", normalized=True)]),
        lambda backend: backend.add_tokens([AddedToken("rush", rstrip=True)]),
        lambda backend: setattr(backend, "normalizer", normalizers.Replace("rush hour", "night")),
        lambda backend: setattr(backend, "pre_tokenizer", pre_tokenizers.Metaspace(split=False)),
    ],
    ids=["added token", "normalized token", "stripping token", "normalizer", "pre-tokenizer"],
)
def test_a_tokenizer_that_reads_across_spaces_gets_whole_texts(change):
    tokenizer = copy.deepcopy(stock("t5"))
    change(tokenizer.backend_tokenizer)
    engine = RustEngine(tokenizer)
    assert not has_independent_words(engine.config)
    assert ids(engine, [LONG]) == tokenizer([LONG], add_special_tokens=False)["input_ids"]
