"""The same texts and settings give what AutoTokenizer gives."""

import pytest
import transformers
from hypothesis import assume, given
from hypothesis import strategies as st

from hfpad import HfpadError, Padding, Policy, PolicyTokenizer, Truncation, Windows
from tests.support import LONG, SHORT, every_tokenizer, expects_losses, plain_ids, stock, texts, tok

sides = st.sampled_from(["right", "left"])
singles = st.tuples(st.lists(texts, min_size=1, max_size=4))
pairs = st.lists(st.tuples(texts, texts), min_size=1, max_size=4).map(
    lambda rows: tuple(map(list, zip(*rows, strict=True)))
)


def run_stock(tokenizer, columns, policy, **options):
    tokenizer.truncation_side = policy.truncation.side
    try:
        return tokenizer(
            *columns,
            max_length=policy.max_length,
            truncation=policy.truncation.strategy,
            padding=policy.padding.strategy,
            padding_side=policy.padding.side,
            pad_to_multiple_of=policy.padding.multiple_of,
            **options,
        )
    finally:
        tokenizer.truncation_side = "right"


def assert_same(ours, theirs):
    for key in ours.keys() - {"position_ids"}:
        assert ours[key] == theirs[key]
    for row in range(len(ours["input_ids"])):
        assert ours.word_ids(row) == theirs.word_ids(row)
        # Under left padding, stock reports the sequence ids of a template without special tokens on the pads too.
        expected = zip(theirs.sequence_ids(row), theirs["attention_mask"][row], strict=True)
        assert ours.sequence_ids(row) == [number if is_real else None for number, is_real in expected]


@expects_losses
@every_tokenizer
@given(
    singles | pairs,
    st.integers(5, 48),
    st.sampled_from(["longest", "max_length"]),
    st.sampled_from([None, 8]),
    st.sampled_from(["longest_first", "only_first", "only_second"]),
    sides,
    sides,
)
def test_ids_and_masks(name, columns, limit, padding, multiple, truncation, pad_side, cut_side):
    policy = Policy(
        -(-limit // 8) * 8 if multiple else limit,
        padding=Padding(padding, side=pad_side, multiple_of=multiple),
        truncation=Truncation(truncation, side=cut_side),
    )
    try:
        ours = tok(name, policy)(*columns, return_tensors=None)
    except HfpadError:
        with pytest.raises(Exception, match="Truncation error"):
            run_stock(stock(name), columns, policy)
    else:
        assert_same(ours, run_stock(stock(name), columns, policy))


@expects_losses
@every_tokenizer
@given(singles | pairs, st.integers(1, 30), st.integers(0, 8), st.sampled_from([0, 1]), sides, sides)
def test_windows(name, columns, step, stride, sliding, pad_side, cut_side):
    sliding %= len(columns)
    fixed = max(len(plain_ids(name, text)) for text in columns[1 - sliding]) if len(columns) == 2 else 0
    limit = stock(name).num_special_tokens_to_add(len(columns) == 2) + fixed + stride + step
    truncation = Truncation(["only_first", "only_second"][sliding], side=cut_side)
    policy = Policy(limit, padding=Padding(side=pad_side), truncation=truncation, windows=Windows(stride))

    ours = tok(name, policy)(*columns, return_tensors=None)
    theirs = run_stock(stock(name), columns, policy, stride=stride, return_overflowing_tokens=True)
    assert ours.overflow_to_sample_mapping == theirs["overflow_to_sample_mapping"]
    for key in ours.keys() - {"position_ids"}:
        assert ours[key] == theirs[key]

    # Without their overlaps, the windows are the text.
    for sample, text in enumerate(columns[sliding]):
        windows = [
            [token for token, sequence in zip(ids, ours.sequence_ids(row), strict=True) if sequence == sliding]
            for row, ids in enumerate(ours["input_ids"])
            if ours.overflow_to_sample_mapping[row] == sample
        ]
        first, *others = windows if cut_side == "right" else windows[::-1]
        assert first + [token for window in others for token in window[stride:]] == plain_ids(name, text)
    assert ours.ledger.tokens_dropped == 0


@expects_losses
@every_tokenizer
@given(
    st.lists(
        st.text(st.characters(min_codepoint=32, max_codepoint=0x2FF, exclude_categories=["C"])), min_size=2, max_size=2
    )
)
def test_offsets(name, pair):
    columns = [pair[0] + "a"], [pair[1]]
    theirs = stock(name)(*columns, return_offsets_mapping=True)["offset_mapping"][0]
    ours = tok(name)(*columns, return_offsets_mapping=True).offset_mapping[0].tolist()
    assert ours == [list(span) for span in theirs]


@pytest.fixture(scope="module")
def slow():
    return transformers.ByT5Tokenizer(), PolicyTokenizer(transformers.ByT5Tokenizer())


@expects_losses
@given(singles | pairs, st.integers(4, 40), sides, sides)
def test_a_tokenizer_with_no_fast_backend(slow, columns, limit, pad_side, cut_side):
    assume(not any("</s>" in text for texts in columns for text in texts))
    policy = Policy(limit, padding=Padding(side=pad_side), truncation=Truncation(side=cut_side))
    ours, theirs = slow[1].with_policy(policy)(*columns, return_tensors=None), run_stock(slow[0], columns, policy)
    assert (ours["input_ids"], ours["attention_mask"]) == (theirs["input_ids"], theirs["attention_mask"])


def test_with_no_fast_backend_windows_work_and_offsets_say_why_not(slow):
    windowed = slow[1].with_policy(Policy(9, windows=Windows(0)))
    batch = windowed(LONG)
    assert "".join(windowed.batch_decode(batch["input_ids"], skip_special_tokens=True)) == LONG
    for use in (lambda: windowed(SHORT, return_offsets_mapping=True), batch.word_ids):
        with pytest.raises(HfpadError, match="no fast backend"):
            use()


def test_one_bare_string_gives_flat_lists_and_a_batch_of_tensors():
    assert tok()(SHORT, return_tensors=None)["input_ids"] == stock("distilbert")(SHORT)["input_ids"]
    assert tok()(SHORT)["input_ids"].shape == (1, 6)
