"""One tokenizer of every kind that a fast engine may take, with a vocabulary that hides no difference.

A real vocabulary hides most: it has no merge across a misplaced word boundary, and reads a wrongly normalized character
as unknown either way. Here any two bytes can merge, and every character that a fast engine sees is a piece.
"""

import random
import unicodedata
from collections import defaultdict
from functools import cache
from itertools import product

import tokenizers
import transformers
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers

from hfpad.encoding.checked_engine import CheckedEngine
from hfpad.encoding.fast_engines import FAST_ENGINES
from hfpad.encoding.kinds import WORD_PATTERNS
from hfpad.encoding.rust_engine import RustEngine


def _bpe(pattern=None, normalizer=None, *, add_prefix_space=False, ignore_merges=False):
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = list(product(letters, letters))
    random.Random(0).shuffle(merges)
    pieces = [*letters, *map("".join, merges), "the", "Ġthe"]  # Only `ignore_merges` reaches the last two.
    backend = tokenizers.Tokenizer(
        models.BPE({piece: number for number, piece in enumerate(pieces)}, merges, ignore_merges=ignore_merges)
    )
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space, use_regex=pattern is None)
    backend.pre_tokenizer = (
        pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), to_bytes]) if pattern else to_bytes
    )
    backend.normalizer = normalizer
    return backend


def _wordpiece(*, lowercase):
    characters = [chr(code) for code in [*range(0xD800), *range(0xF900, 0x10000), *range(0x1F300, 0x1FA00)]]
    pieces = ["[UNK]", "the", "##ing", *characters, *(f"##{character}" for character in characters)]
    backend = tokenizers.Tokenizer(models.WordPiece({piece: n for n, piece in enumerate(pieces)}, unk_token="[UNK]"))
    backend.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return backend


KINDS = {
    "gpt2 pattern": _bpe,
    "gpt2 pattern, NFC, prefix space": lambda: _bpe(None, normalizers.NFC(), add_prefix_space=True),
    "qwen2": lambda: _bpe(WORD_PATTERNS["qwen2"], normalizers.NFC()),
    "llama3": lambda: _bpe(WORD_PATTERNS["llama3"], ignore_merges=True),
    "o200k": lambda: _bpe(WORD_PATTERNS["o200k"], ignore_merges=True),
    "bert, uncased": lambda: _wordpiece(lowercase=True),
    "bert, cased": lambda: _wordpiece(lowercase=False),
}
FLAGS = ("lstrip", "rstrip", "single_word", "normalized", "special")
ADDED = [
    *(
        AddedToken(shape.format(f"Q{number}"), **dict(zip(FLAGS, flags, strict=True)))
        for number, flags in enumerate(product([False, True], repeat=len(FLAGS)))
        for shape in ("<{}>", "w{}")
    ),
    *(AddedToken(content, normalized=True) for content in ("   ", "    ", "New York", "café", "东京", "1><", "Q")),
]
_COMMON = [
    *map(chr, range(0x20, 0x7F)),
    *" " * 20,
    *"\n\n\r\t\xa0\u0301\u0323é中’İΣßſ\u212a",
    *["'s", "'LL", "'", "the", " the", "ing", "##", "123", "a" * 50, " " * 40, "\u1112\u1161\u11ab"],
]


@cache
def of_kind(kind):
    """A transformers tokenizer of this kind, with every sort of added token that the kind allows."""
    backend = KINDS[kind]()
    simple = [
        token for token in ADDED if not token.single_word and token.content.isascii() and " " not in token.content
    ]
    backend.add_tokens(simple if "bert" in kind else ADDED)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>")


@cache
def _characters_by_category():
    groups = defaultdict(list)
    for character in map(
        chr, [*range(0x3500), *range(0xA000, 0xAD00), *range(0xF900, 0x10100), *range(0x1F300, 0x1FB00)]
    ):
        groups[unicodedata.category(character)].append(character)
    return list(groups.values())


def random_texts(tokenizer, count, seed=0, longest=10):
    """Short mixtures of ASCII, of characters of every category, and of the tokenizer's added tokens."""
    draw, categories = random.Random(seed), _characters_by_category()
    added = sorted(token.content for token in tokenizer.added_tokens_decoder.values())
    added += [token.swapcase() for token in added]

    def piece():
        return draw.choice(draw.choices([_COMMON, added, draw.choice(categories)], [6, 1, 2])[0])

    return ["".join(piece() for _ in range(draw.randint(0, longest))) for _ in range(count)]


def differences(tokenizer, texts, *, escape=False):
    """The texts on which hfpad, with its fast engine, disagrees with the transformers tokenizer."""
    engine = _engine(tokenizer)
    assert engine.name in FAST_ENGINES
    ours = engine.tokenize(texts, escape=escape).ids.tolist()
    theirs = tokenizer(texts, add_special_tokens=False, split_special_tokens=escape, verbose=False)["input_ids"]
    return [text for text, row, true in zip(texts, ours, theirs, strict=True) if row != true]


@cache
def _engine(tokenizer):
    return CheckedEngine(RustEngine(tokenizer), "auto")
