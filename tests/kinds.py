"""One tokenizer of every kind that a fast engine may take, with a vocabulary that hides no difference.

A real vocabulary hides most: it has no merge across a misplaced word boundary, and reads a wrongly normalized character
as unknown either way. Here any two bytes can merge, and every character is a piece.
"""

import random
from functools import cache
from itertools import product

import tokenizers
import transformers
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers

from hfpad.encoding.kinds import WORD_PATTERNS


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
    characters = [chr(code) for code in [*range(0xD800), *range(0xF900, 0x1FB00)]]
    pieces = ["[UNK]", "the", "##ing", *characters, *(f"##{character}" for character in characters)]
    backend = tokenizers.Tokenizer(models.WordPiece({piece: n for n, piece in enumerate(pieces)}, unk_token="[UNK]"))
    backend.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return backend


KINDS = {
    "gpt2": _bpe,
    "gpt2, NFC, prefix space": lambda: _bpe(None, normalizers.NFC(), add_prefix_space=True),
    "qwen2": lambda: _bpe(WORD_PATTERNS["qwen2"], normalizers.NFC()),
    "llama3": lambda: _bpe(WORD_PATTERNS["llama3"], ignore_merges=True),
    "o200k": lambda: _bpe(WORD_PATTERNS["o200k"], ignore_merges=True),
    "bert, uncased": lambda: _wordpiece(lowercase=True),
    "bert, cased": lambda: _wordpiece(lowercase=False),
}
FLAGS = ("lstrip", "rstrip", "single_word", "normalized", "special")
ADDED = [
    *(
        AddedToken(shape.format("".join("nY"[flag] for flag in flags)), **dict(zip(FLAGS, flags, strict=True)))
        for flags in product([False, True], repeat=len(FLAGS))
        for shape in ("<{}>", "w{}")
    ),
    *(AddedToken(content, normalized=True) for content in ("   ", "    ", "New York", "café", "东京")),
]


@cache
def of_kind(kind, added=()):
    """A transformers tokenizer of this kind."""
    backend = KINDS[kind]()
    backend.add_tokens(list(added))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>")
