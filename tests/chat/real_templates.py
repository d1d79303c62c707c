"""The chat templates that TRL installs, each on a tiny byte-level vocabulary that has its tokens."""

import importlib.util
import re
import sys
from functools import cache
from pathlib import Path

import tokenizers
import transformers

from hfpad import PolicyTokenizer

_APART = Path(sys.prefix, "templates", "trl")  # Where `make test-lowest` puts a TRL that it could not import.
FOLDER = (_APART if _APART.is_dir() else Path(importlib.util.find_spec("trl").origin).parent) / "chat_templates"
_TAG = re.compile(r"""<\|"\|>|<[^<>\s'"{}()+~=,.:\\]{1,40}>|\[/?[A-Z_]{3,}\]""")
_SPECIAL = re.compile(r"[|｜\[]|_of_|</s>")


def names():
    """Those that end in `_training` are TRL's own patched copies."""
    return sorted(path.stem for path in FOLDER.glob("*.jinja") if "_training" not in path.stem)


def on_bytes(template, *, all_special=False):
    """A stock tokenizer for a template. Each tag in it is a token, and special if it looks like a control token."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({letter: n for n, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<|bos|>", eos_token="<|eos|>", pad_token="<|pad|>", chat_template=template
    )
    built = ["<|user|>", "<|assistant|>", "<|system|>", "<|tool|>"]  # Some templates put these together from the role.
    for tag in sorted({*_TAG.findall(template), *built}):
        special = all_special or bool(_SPECIAL.search(tag))
        tokenizer.add_tokens([tokenizers.AddedToken(tag, special=special, normalized=False)], special_tokens=special)
    return tokenizer


@cache
def real(name, *, all_special=False):
    return PolicyTokenizer(on_bytes((FOLDER / f"{name}.jinja").read_text("utf-8"), all_special=all_special))
