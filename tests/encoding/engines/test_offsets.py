"""Offsets point into the caller's own string, also where the backend's do not."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hfpad import Policy, Windows
from tests.support import every_tokenizer, plain_ids, stock, texts, tok


def slices(name, text):
    batch = tok(name)([text], return_offsets_mapping=True)
    spans = zip(batch.offset_mapping[0].tolist(), batch.sequence_ids(0), strict=True)
    return [text[start:stop] for (start, stop), sequence in spans if sequence is not None]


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


@pytest.mark.parametrize("name", ["modernbert", "xlmr", "t5"])
def test_a_composed_accent_stays_with_its_letter(name):
    assert slices(name, "cafe\u0301")[-1].endswith("e\u0301")


def test_composed_hangul_is_covered():
    assert set(slices("modernbert", "\u1112\u1161\u11ab")) == {"\u1112\u1161\u11ab"}


@pytest.mark.parametrize("name", ["xlmr", "t5"])
@pytest.mark.parametrize("start", ["\x01\x02", "a</s>\x1b", "…\x1b"])
def test_a_leading_control_character_shifts_nothing(name, start):
    assert slices(name, f"{start}small big world")[-2:] == ["big", "world"]


def test_sentencepiece_ids_survive_the_mended_normalizer():
    texts = [f"{chr(code)}{tail}" for code in range(0xA1) for tail in ("", "a b", "\u0301", " \x01")]
    assert [
        row[: sum(mask)] for row, mask in zip(*tok("t5")(texts, return_tensors=None).values(), strict=True)
    ] == stock("t5")(texts)["input_ids"]


def test_a_byte_that_the_vocabulary_lacks_shifts_nothing():
    assert slices("smollm", "a\x04!? b") == ["a", *slices("smollm", "!?"), " b"]


@pytest.mark.parametrize("name", ["xlmr", "t5"])
def test_an_expanded_character_before_a_control_character_is_covered(name):
    assert slices(name, "¯\x1fa")[0] == "¯"
