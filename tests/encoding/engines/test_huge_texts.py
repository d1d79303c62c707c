"""A text in pieces has the tokens of the whole, and a text that is too large is refused."""

import copy
import pickle
import random

import datasets
import numpy as np
import pytest
from tokenizers import Regex, normalizers, pre_tokenizers

from hfpad import HfpadError, Ledger, Policy, PolicyTokenizer, Windows, limits, tasks
from hfpad.encoding.engines import long_texts
from hfpad.encoding.engines.rust import RustEngine
from tests.support import LONG, PIECES, SHORT, every_tokenizer, expects_losses, stock, tok

_draw = random.Random(0)
MESSY = ["".join(_draw.choices([*PIECES, "\x04", "，", " " * 90, "x" * 120], k=size)) for size in (2000, 3, 0, 900)]


@pytest.fixture
def sizes(monkeypatch):
    """Makes pieces small, and notes the size of each text that the backend gets."""
    monkeypatch.setattr(long_texts, "PIECE_CHARS", 256)
    monkeypatch.setattr(long_texts, "BATCH_CHARS", 2000)
    seen, tokenize = [], RustEngine.tokenize
    monkeypatch.setattr(
        RustEngine, "tokenize", lambda self, texts, **kw: seen.extend(map(len, texts)) or tokenize(self, texts, **kw)
    )
    return seen


def assert_as_whole(wrapped, texts, sizes):
    """Returns the size of the largest piece."""
    engine, options = wrapped._setup.vocabulary.engine, {"escape": False, "spans": True, "words": True}
    stitched, largest = long_texts.tokenize_in_pieces(engine, texts, **options), max(sizes)
    whole = engine.tokenize(texts, **options)
    assert stitched.ids.tolist() == wrapped.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
    np.testing.assert_array_equal(stitched.spans, whole.spans)
    np.testing.assert_array_equal(stitched.words, whole.words)
    return largest


@every_tokenizer
def test_pieces_have_the_ids_offsets_and_words_of_the_whole(name, sizes):
    assert assert_as_whole(tok(name), MESSY, sizes) < len(MESSY[0]) / 8


def test_text_without_spaces_is_cut_at_punctuation(sizes):
    assert assert_as_whole(tok("bert"), ["今天下雨，明天也下雨。" * 300], sizes) < 600


@pytest.mark.parametrize(
    ("stage", "step", "is_cut"),
    [
        ("pre_tokenizer", pre_tokenizers.Metaspace(prepend_scheme="first"), True),
        ("normalizer", normalizers.Sequence([normalizers.Strip(), normalizers.Prepend("so ")]), True),
        ("pre_tokenizer", pre_tokenizers.Metaspace(split=False), False),
        ("normalizer", normalizers.Replace(Regex("<[^>]*>"), ""), False),
    ],
    ids=["marks the start", "changes both ends", "has no words", "looks far ahead"],
)
def test_unusual_tokenizers_get_correct_splits_or_none(stage, step, is_cut, sizes):
    tokenizer, text = copy.deepcopy(stock("t5")), f"{LONG} <{f'{LONG} ' * 30}> {SHORT}"
    setattr(tokenizer.backend_tokenizer, stage, step)
    assert (assert_as_whole(PolicyTokenizer(tokenizer), [text], sizes) < len(text)) == is_cut


def test_windows_of_a_huge_text_are_those_of_stock():
    text = "\n".join(f"{number}. {LONG}" for number in range(800))
    assert len(text) > 3 * long_texts.PIECE_CHARS
    options = {"truncation": True, "max_length": 64, "stride": 16, "padding": True, "return_offsets_mapping": True}
    expected = stock("roberta")(text, return_overflowing_tokens=True, **options)
    batch = tok("roberta", Policy(64, windows=Windows(16)))([text], return_tensors="np")
    assert batch["input_ids"].tolist() == expected["input_ids"]
    np.testing.assert_array_equal(batch.offset_mapping, expected["offset_mapping"])


@expects_losses
def test_a_text_over_the_limit_is_refused_or_skipped(monkeypatch):
    source, task = datasets.Dataset.from_dict({"text": [SHORT, LONG]}), tasks.Classification()
    whole = tok().prepare(source, task, on_invalid="skip")
    monkeypatch.setattr(limits, "text_chars", len(SHORT))
    with pytest.raises(HfpadError, match=r"Row 1 of column 'text' has 66 characters.* hfpad\.limits\.text_chars"):
        tok()([SHORT, LONG])
    skipping = tok().prepare(source, task, on_invalid="skip")
    assert (Ledger.of(skipping).rows_skipped, list(skipping["example_index"])) == (1, [0])
    assert skipping._fingerprint != whole._fingerprint


def test_a_conversation_is_one_text(monkeypatch):
    turns = [[{"role": "user", "content": text}, {"role": "assistant", "content": "Yes"}] for text in ("a", LONG * 9)]
    monkeypatch.setattr(limits, "text_chars", 500)
    with pytest.raises(HfpadError, match=r"^Row 1 of column 'messages' has \d+ characters"):
        tok("smollm").prepare(datasets.Dataset.from_dict({"messages": turns}), tasks.Chat())


@expects_losses
@pytest.mark.parametrize("task", [tasks.Classification(), tasks.TokenClassification(tags=None)], ids=["text", "words"])
def test_too_many_windows_are_refused_or_skipped(monkeypatch, task):
    source = datasets.Dataset.from_dict({"text": [SHORT, LONG], "tokens": [SHORT.split(), LONG.split()]})
    sliding = tok(policy=Policy(8, windows=Windows(4)))
    monkeypatch.setattr(limits, "windows_per_text", 3)
    with pytest.raises(HfpadError, match=r"Row 1 would make \d windows.* hfpad\.limits\.windows_per_text"):
        sliding.prepare(source, task)
    assert Ledger.of(sliding.prepare(source, task, on_invalid="skip")).rows_skipped == 1


def test_a_mapper_takes_the_limits_to_its_worker(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(limits, "text_chars", 5)
        sent = pickle.dumps(tok().mapper(tasks.Classification()))
    monkeypatch.setattr(limits, "text_chars", limits.text_chars)  # as in a new process, and restored after the test
    with pytest.raises(HfpadError, match="over the limit of 5"):
        pickle.loads(sent)({"text": [SHORT]}, [0])


def test_unpickling_a_mapper_leaves_this_process_its_limits(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(limits, "text_chars", 5)
        sent = pickle.dumps(tok().mapper(tasks.Classification()))
    before = limits.text_chars
    with pytest.raises(HfpadError, match="over the limit of 5"):
        pickle.loads(sent)({"text": [SHORT]}, [0])
    assert limits.text_chars == before
    assert tok()(SHORT)
