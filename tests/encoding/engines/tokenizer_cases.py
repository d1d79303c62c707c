"""One tokenizer of every kind that a fast engine may take, with a vocabulary that hides no difference.

A real vocabulary hides most: it has no merge across a misplaced word boundary, and reads a wrongly normalized character
as unknown either way. Here any two bytes can merge, and every character that a fast engine sees is a piece.
"""

import copy
import json
import random
import unicodedata
from collections import defaultdict
from functools import cache
from itertools import product

import tokenizers
import transformers
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers

from hfpad.encoding.engines.backends import Backends
from hfpad.encoding.engines.checked import CheckedEngine
from hfpad.encoding.engines.fast import FAST_ENGINES
from hfpad.encoding.engines.rust import RustEngine
from hfpad.encoding.engines.safe_tokenizers import WORD_PATTERNS, has_independent_words
from hfpad.encoding.engines.unsafe_text import MAX_BYTES, is_stable
from tests.support import stock


def _bpe(pattern=None, normalizer=None, *, add_prefix_space=False, ignore_merges=False, alphabet=None):
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = list(product(alphabet or letters, repeat=2))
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


def _wordpiece(*, lowercase, codes=None):
    characters = [chr(code) for code in codes or [*range(0xD800), *range(0xF900, 0x10000), *range(0x1F300, 0x1FA00)]]
    pieces = ["[UNK]", "the", "##ing", "ab", *characters, *(f"##{character}" for character in characters)]
    backend = tokenizers.Tokenizer(models.WordPiece({piece: n for n, piece in enumerate(pieces)}, unk_token="[UNK]"))
    backend.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return backend


def _unigram(*, normalized, scheme="always"):
    """Its pieces span spaces and word marks too, so a word boundary in the wrong place changes the ids."""
    draw, characters = random.Random(0), [chr(code) for code in [*range(0x3500), *range(0xA000, 0xAD00)]]
    pairs = map("".join, product([*map(chr, range(0x20, 0x7F)), *"▁\u0301é中"], repeat=2))
    backend = tokenizers.Tokenizer(
        models.Unigram([(piece, -draw.uniform(1, 9)) for piece in ["<unk>", *characters, *pairs]], 0)
    )
    backend.normalizer = stock("t5").backend_tokenizer.normalizer if normalized else None
    steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=scheme)]
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    return backend


UNIGRAM_KINDS = {
    "unigram, SentencePiece's normalizer": lambda: _unigram(normalized=True),
    "unigram, no normalizer or prefix": lambda: _unigram(normalized=False, scheme="never"),
}
"""These get no fast engine, but the word cache."""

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
_COMMON = [
    *map(chr, range(0x20, 0x7F)),
    *" " * 20,
    *"\n\n\r\t\xa0\u0301\u0323é中’İΣßſ\u212a",
    *["'s", "'LL", "'", "the", " the", "ing", "##", "123", "a" * 50, " " * 40, "\u1112\u1161\u11ab"],
]


@cache
def of_kind(kind):
    """A transformers tokenizer of this kind."""
    return transformers.PreTrainedTokenizerFast(tokenizer_object={**KINDS, **UNIGRAM_KINDS}[kind](), pad_token="<pad>")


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


RUNS = ("ACGT", "今天下雨", "한국", "aé中😀", " ", "\n", "a", "1", "=", " \n", "ab ")


def long_texts(tokenizer, sizes=(101, 4097, 2**14 + 1, 2**15 + 1, MAX_BYTES, 2**16 + 1), runs=RUNS):
    """For each size in bytes: runs with few or no word boundaries, and a mixture of everything."""
    draw = random.Random(0)
    mixture = [text for text in random_texts(tokenizer, 2000, seed=2) if all(map(is_stable, text))]
    return [
        f"hello {''.join(draw.choices(parts, k=size))}".encode()[: size - 1].decode(errors="ignore") + "x"
        for size in sizes
        for parts in (*runs, mixture)
    ]


def small_batch_differences(tokenizer, texts):
    """An engine may share out a batch by rows, but split the texts of a small one between its threads."""
    batches = (batch for text in texts for batch in ([text], ["a", text], [text, *"abcdefgh"]))
    return [text for batch in batches for text in differences(tokenizer, batch)]


def differences(tokenizer, texts, *, escape=False):
    """The texts on which hfpad, with its fast engine or its word cache, disagrees with the transformers tokenizer."""
    engine = _engine(tokenizer)
    name = engine.name
    assert name in FAST_ENGINES or has_independent_words(_backend(tokenizer).config)
    ours = engine.tokenize(texts, escape=escape).ids.tolist()
    assert engine.name == name, "It panicked."
    theirs = tokenizer(texts, add_special_tokens=False, split_special_tokens=escape, verbose=False)["input_ids"]
    return [text for text, row, true in zip(texts, ours, theirs, strict=True) if row != true]


@cache
def _backend(tokenizer):
    return RustEngine(tokenizer)


@cache
def _engine(tokenizer):
    return CheckedEngine(_backend(tokenizer), "auto")


def added_token_differences(rounds, seed=0, *, unigram=False):
    """Give small tokenizers added tokens that overlap, with any flags. Yields, for each that a fast engine would take,
    those tokens and the texts that it gets wrong. There is no probe here, so the kinds alone must be right."""
    draw, letters = random.Random(seed), "aaabbBc<>1_ é中"
    small = [
        *(_bpe(None, normalizer, alphabet="ab") for normalizer in (None, normalizers.NFC())),
        _bpe(None, add_prefix_space=True, alphabet="ab"),
        _bpe(WORD_PATTERNS["llama3"], ignore_merges=True, alphabet="ab"),
        *(_wordpiece(lowercase=lowercase, codes=sorted(map(ord, set(letters + "ACe")))) for lowercase in (False, True)),
    ]
    if unigram:
        pieces = ["<unk>", "▁", *letters, *map("".join, product(f"{letters}▁", repeat=2))]
        small = [make() for make in UNIGRAM_KINDS.values()]
        for backend in small:
            backend.model = models.Unigram([(piece, -draw.uniform(1, 9)) for piece in dict.fromkeys(pieces)], 0)
    for _ in range(rounds):
        backend = copy.deepcopy(draw.choice(small))
        contents = sorted({"".join(draw.choices(letters, k=draw.randint(1, 3))) for _ in range(draw.randint(1, 4))})
        added = [AddedToken(content, **{flag: draw.random() < 0.3 for flag in FLAGS}) for content in contents]
        backend.add_tokens(added)
        spec = json.loads(backend.to_str())
        engines = [engine.load(backend.to_str()) for engine in FAST_ENGINES.values() if engine.supports(spec)]
        if has_independent_words(spec):
            engines.append(Backends(spec, backend.model, split_special_tokens=False).to_ids)
        for to_ids in engines:
            parts = [*contents * 3, *map(str.swapcase, contents), *letters, *" \n\xa0\u0301"]
            texts = ["".join(draw.choices(parts, k=draw.randint(1, 6))) for _ in range(200)]
            rows = zip(texts, to_ids(texts).tolist(), backend.encode_batch_fast(texts), strict=True)
            yield added, [text for text, row, true in rows if row != true.ids]
