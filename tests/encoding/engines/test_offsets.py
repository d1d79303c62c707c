"""Offsets point into the caller's own string, also where the backend's do not."""

from functools import cache

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import pre_tokenizers, processors

from hfpad import Policy, PolicyTokenizer, Windows
from tests.support import NAMES, every_tokenizer, expects_losses, plain_ids, stock, texts, tok


def slices(name, text):
    batch = tok(name)([text], return_offsets_mapping=True)
    spans = zip(batch.offset_mapping[0].tolist(), batch.sequence_ids(0), strict=True)
    return [text[start:stop] for (start, stop), sequence in spans if sequence is not None]


@expects_losses
@every_tokenizer
@given(texts, st.integers(8, 20))
def test_every_character_that_produced_a_token_is_in_a_span(name, text, limit):
    batch = tok(name, Policy(limit, windows=Windows(2)))([text])
    spans = batch.offset_mapping.reshape(-1, 2).tolist()
    assert all(0 <= start <= stop <= len(text) for start, stop in spans)
    covered = {place for start, stop in spans for place in range(start, stop)}
    ids = plain_ids(name, text)
    for place in set(range(len(text))) - covered:
        # A character made no token if it could as well be absent, a space, or a control character that has none.
        without = [plain_ids(name, text[:place] + other + text[place + 1 :]) for other in ("", " ", "\x04")]
        assert text[place].isspace() or ids in without, (place, text[place])


@cache
def with_prefix_space(name, trimming=None):
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAMES[name], add_prefix_space=True)
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    if trimming:
        tokenizer.backend_tokenizer.post_processor = processors.Sequence([processors.ByteLevel(**dict(trimming))])
    tokenizer.add_tokens(["rush"])
    return PolicyTokenizer(tokenizer)


def test_a_prefix_space_after_an_added_token_takes_no_character():
    batch = with_prefix_space("roberta")(["a <mask>b c", "<s>中"], return_offsets_mapping=True)
    assert batch.offset_mapping[:, 1:5].tolist() == [
        [[0, 1], [2, 8], [8, 9], [10, 11]],
        [[0, 3], [3, 3], [3, 4], [0, 0]],
    ]


@pytest.mark.parametrize(
    ("name", "trimming"),
    [("roberta", None), ("modernbert", (("trim_offsets", True), ("add_prefix_space", False)))],
    ids=["after added tokens", "at the start too"],
)
@given(st.lists(texts, min_size=1, max_size=3))
def test_with_prefix_spaces_trimmed_spans_are_in_order_and_lose_only_spaces(name, trimming, rows):
    tokenizer = with_prefix_space(name, trimming)
    batch = tokenizer(rows, return_offsets_mapping=True)
    for row, text in enumerate(rows):
        spans = batch.offset_mapping[row][[sequence == 0 for sequence in batch.sequence_ids(row)]].tolist()
        assert [start for start, _ in spans] == sorted(start for start, _ in spans)
        covered = {place for start, stop in spans for place in range(start, stop)}
        assert all(character.isspace() for place, character in enumerate(text) if place not in covered)


@pytest.mark.parametrize("name", ["modernbert", "xlmr", "t5"])
def test_a_composed_accent_stays_with_its_letter(name):
    assert slices(name, "cafe\u0301")[-1].endswith("e\u0301")


def test_composed_hangul_is_covered():
    assert set(slices("modernbert", "\u1112\u1161\u11ab")) == {"\u1112\u1161\u11ab"}


@pytest.mark.parametrize("name", ["xlmr", "t5"])
@pytest.mark.parametrize("start", ["\x01\x02", "a</s>\x1b", "…\x1b"])
def test_a_leading_control_character_shifts_nothing(name, start):
    assert slices(name, f"{start}small big world")[-2:] == ["big", "world"]


@expects_losses
def test_sentencepiece_ids_survive_the_mended_normalizer():
    texts = [f"{chr(code)}{tail}" for code in range(0xA1) for tail in ("", "a b", "\u0301", " \x01")]
    texts += [f"{head}\x01{tail}" for head in "e\r¯ｶ\u1112\u0600" for tail in "\u0301\nﾞ\u1161ﬁ"]
    assert [
        row[: sum(mask)] for row, mask in zip(*tok("t5")(texts, return_tensors=None).values(), strict=True)
    ] == stock("t5")(texts)["input_ids"]


def test_a_byte_that_the_vocabulary_lacks_shifts_nothing():
    assert slices("smollm", "a\x04!? b") == ["a", *slices("smollm", "!?"), " b"]


@expects_losses
@pytest.mark.parametrize("name", ["xlmr", "t5"])
@pytest.mark.parametrize("after", ["a", "¸a", "\u0301", "ไทย", "😀"])
def test_an_expanded_character_before_a_control_character_is_covered(name, after):
    assert slices(name, f"¯\x1f{after}")[0] == "¯"
