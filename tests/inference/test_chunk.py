"""chunk: pieces that fit, break well, and hold the whole text."""

import json
from itertools import pairwise

import pytest
import regex
from hypothesis import example, given, settings
from hypothesis import strategies as st

import hfpad
from hfpad import HfpadError, Policy
from hfpad.encoding.engines.rust import RustEngine
from tests.support import LONG, any_text, data_file, every_tokenizer, stock, tok


def pieces(text, name="bert", **options):
    return [piece["text"] for piece in hfpad.chunk(tok(name), text, **options)]


def length(name, text):
    return len(stock(name)(text, verbose=False)["input_ids"])


def check(name, text, chunks, max_length, overlap):
    """All that `chunk` promises of any text."""
    for piece in chunks:
        assert piece["text"] == text[piece["start"] : piece["end"]]
        assert piece["text"].strip()
        assert piece["tokens"] == length(name, piece["text"]) <= max_length
        before, after = text[: piece["end"]], text[piece["end"] :]
        if after and not (before[-1].isspace() or after[0].isspace() or set(before[-3:]) & set("。！？")):
            assert length(name, before.split()[-1] + after.split()[0]) > max_length
    for one, other in pairwise(chunks):
        assert one["start"] < other["start"]
        assert one["end"] < other["end"]
        assert overlap or one["end"] <= other["start"]
    gaps = zip([0, *(piece["end"] for piece in chunks)], [*(piece["start"] for piece in chunks), None], strict=True)
    assert not any(text[start:stop].strip() for start, stop in gaps)


@every_tokenizer
@given(st.lists(any_text, max_size=4).map(" ".join), st.integers(8, 50), st.integers(0, 4))
@example("x" * 99 + "\n" * 70 + " " * 300 + "a1" * 60, 8, 2)
def test_any_text(name, text, max_length, overlap):
    check(name, text, hfpad.chunk(tok(name), text, max_length=max_length, overlap=overlap), max_length, overlap)


@pytest.mark.parametrize("name", ["bert", "roberta", "xlmr", "smollm"])
@pytest.mark.parametrize("overlap", [0, 24])
def test_real_documents(name, overlap):
    with data_file("peps.jsonl").open(encoding="utf-8") as file:
        texts = [json.loads(next(file))["text"][:12_000] for _ in range(3)]
    for language in ("de", "zh"):
        articles = json.loads(data_file(f"xquad.{language}.json").read_text("utf-8"))["data"]
        texts.append("\n\n".join(paragraph["context"] for paragraph in articles[0]["paragraphs"]))
    together = hfpad.chunk(tok(name), texts, max_length=128, overlap=overlap)
    for text, chunks in zip(texts, together, strict=True):
        check(name, text, chunks, 128, overlap)
        assert overlap or "".join(piece["text"] for piece in chunks) == text
    assert hfpad.chunk(tok(name), texts[1], max_length=128, overlap=overlap) == together[1]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("One. Two.\r\n\r\n  Three. Four. Five.", ["One. Two.\r\n\r\n", "  Three. Four. Five."]),
        ("a\n\nb\n\nc d e f g h i", ["a\n\nb\n\n", "c d e f g h i"]),
        ('He said "go." Then he left us.', ['He said "go." ', "Then he left us."]),
        ("It is. Ask Dr. Who or me.", ["It is. ", "Ask Dr. Who or me."]),
        ("it is here. so are we all now", ["it is here. ", "so are we all now"]),
        ("a b c\nd e f g h i", ["a b c\n", "d e f g h i"]),
        ("a b c d e f g anne-marie", ["a b c d e f g ", "anne-marie"]),
        ("see aa/bb/cc/dd/ee", ["see ", "aa/bb/cc/dd/", "ee"]),
        ("我们在这里。他们在那里。", ["我们在这里。", "他们在那里。"]),
        (" \n", []),
        ("", []),
    ],
)
def test_the_strongest_break_wins(text, expected):
    assert pieces(text, max_length=10) == expected


def test_overlap_is_whole_words_and_gives_way_to_a_long_word():
    assert pieces("a b c d e f g h", max_length=6, overlap=2) == ["a b c d ", "c d e f ", "e f g h"]
    assert pieces("a b-c d e f", max_length=7, overlap=2) == ["a b-c d ", "d e f"]
    assert pieces("a b c d e-f", max_length=6, overlap=2) == ["a b c d ", "e-f"]
    assert pieces("一二三四五六", max_length=6, overlap=2) == ["一二三四", "三四五六"]


def test_the_default_length_is_the_policys_or_else_the_checkpoints():
    text = "word " * 600
    encoder = hfpad.PolicyTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    for tokenizer, expected in [(tok("bert", Policy(40)), 40), (stock("bert"), 512), (encoder, 256)]:
        assert hfpad.chunk(tokenizer, text)[0]["tokens"] == expected


def test_control_tokens_count_as_the_policy_reads_them():
    parsed, escaped = (
        hfpad.chunk(tok("bert", Policy(special_text=way)), "[SEP]")[0]["tokens"] for way in ("parse", "escape")
    )
    assert (parsed, escaped) == (3, 5)


def test_only_the_edges_are_tokenized_again(monkeypatch):
    tokenizer, text, seen = tok("roberta"), f"{LONG}. " * 300, []
    tokenize = RustEngine.tokenize
    monkeypatch.setattr(
        RustEngine, "tokenize", lambda *args, **kwargs: seen.extend(args[1]) or tokenize(*args, **kwargs)
    )
    hfpad.chunk(tokenizer, text, max_length=256)
    assert len(text) < sum(map(len, seen)) < 1.1 * len(text)


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        (["a", None], {}, "Row 1 .* not a string"),
        ("a", {"max_length": 8, "overlap": 6}, "The minimum is 9"),
        ("a", {"overlap": -1}, "overlap must be"),
        (["a", "b 😀"], {"max_length": 3}, "Row 1 has '😀', which alone"),
    ],
)
def test_misuse_is_explained(texts, options, message):
    with pytest.raises(HfpadError, match=message):
        hfpad.chunk(tok("roberta"), texts, **options)


CLUSTERS = [
    "🇵🇹",
    "🇮🇳",
    "👩\u200d🔬",
    "👍🏽",
    "1\ufe0f\u20e3",
    "\u1112\u1161\u11ab",
    "कि",
    "e\u0301",
    " \u0301",
    "\r\n",
    "。\ufe0f",
]


@pytest.mark.parametrize("name", ["gpt2", "bert"])
@settings(max_examples=30)
@given(
    st.lists(st.sampled_from([*CLUSTERS, "a", " "]), max_size=40).map("".join), st.integers(16, 24), st.integers(0, 5)
)
@example("🇵🇹🇮🇳" * 30, 16, 0)
@example("🇵🇹🇮🇳" * 30, 21, 5)
def test_edges_fall_between_grapheme_clusters(name, text, max_length, overlap):
    edges = {0, *(cluster.end() for cluster in regex.finditer(r"\X", text))}
    chunks = hfpad.chunk(tok(name), text, max_length=max_length, overlap=overlap)
    for piece in chunks:
        assert {piece["start"], piece["end"]} <= edges
        assert piece["tokens"] == length(name, piece["text"]) <= max_length
    held = {place for piece in chunks for place in range(piece["start"], piece["end"])}
    assert all(place in held or character.isspace() for place, character in enumerate(text))


def test_a_cluster_that_is_too_long_for_any_chunk_is_split():
    text = "e" + "\u0301" * 40
    assert "".join(pieces(text, "gpt2", max_length=8)) == text
