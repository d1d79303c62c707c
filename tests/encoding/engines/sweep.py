"""Compare the fast engines and the word cache with stock tokenizers: on every code point, random and long texts.

    make sweep-engines [ONLY="kind or name ..."]

Run it before allowing another release of an engine, or another kind of tokenizer. It takes some minutes.
"""

import sys

from hfpad.encoding.engines.unsafe_text import is_stable
from tests.encoding.engines.tokenizer_cases import (
    KINDS,
    UNIGRAM_KINDS,
    added_token_differences,
    differences,
    long_texts,
    of_kind,
    random_texts,
    small_batch_differences,
)
from tests.support import NAMES, stock

REAL = ("gpt2", "roberta", "modernbert", "smollm", "bert", "xlmr", "t5")
BLOCK = 5000


def corpus(tokenizer):
    characters = [chr(code) for code in range(sys.maxunicode + 1) if not 0xD800 <= code < 0xE000]
    # Each is put beside every class of character. Those that go to the backend share texts, which is quicker.
    texts = [f"{c}a{c}1{c}!{c} {c}A'{c}e\n{c}{c}" for c in characters if is_stable(c)]
    unstable = [c for c in characters if not is_stable(c)]
    texts += ["a".join(unstable[start : start + 64]) for start in range(0, len(unstable), 64)]
    return texts + random_texts(tokenizer, 50_000, seed=1) + long_texts(tokenizer)


def main(chosen):
    results = [*added_token_differences(5000, seed=1), *added_token_differences(1000, seed=1, unigram=True)]
    misread = [added for added, wrong in results if wrong]
    print(f"sets of added tokens: {len(misread)} of {len(results):,} differ", *misread[:3], flush=True)
    is_exact = not misread
    for name in chosen or [*KINDS, *UNIGRAM_KINDS, *REAL]:
        tokenizer = stock(name) if name in NAMES else of_kind(name)
        texts = corpus(tokenizer)
        wrong = [text for at in range(0, len(texts), BLOCK) for text in differences(tokenizer, texts[at : at + BLOCK])]
        wrong += small_batch_differences(tokenizer, long_texts(tokenizer) + random_texts(tokenizer, 200, seed=3))
        print(f"{name}: {len(wrong)} of {len(texts):,} differ", *(ascii(text[:60]) for text in wrong[:10]), flush=True)
        is_exact &= not wrong
    return int(not is_exact)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
