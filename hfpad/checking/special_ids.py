"""The special tokens of a setup, from whichever of its tokenizer and its model it has."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import transformers


def stock_tokenizer(holder: Any) -> Any | None:
    """A transformers tokenizer, or the one that a `PolicyTokenizer`, a processor or a collator holds."""
    for _ in range(3):
        if isinstance(holder, transformers.PreTrainedTokenizerBase):
            return holder
        holder = getattr(holder, "tokenizer", None) or getattr(holder, "processor", None)
    return None


@dataclass(frozen=True)
class SpecialIds:
    """The ids that have a meaning of their own.

    Attributes:
        pad_is_text: Whether the pad id is also a real token, such as EOS.
        first: Those that begin a text: BOS and CLS.
        stops: Those that end generation.
        others: All the tokenizer's special tokens.
        placeholders: Those that stand in for an image, a video or a clip.
    """

    pad: int | None
    pad_is_text: bool
    first: frozenset[int]
    stops: frozenset[int]
    others: frozenset[int]
    placeholders: frozenset[int]

    @classmethod
    def of(cls, tokenizer: Any, model: transformers.PreTrainedModel | None = None, collator: Any = None) -> SpecialIds:
        config = None if model is None else model.config.get_text_config()
        own = config if tokenizer is None else tokenizer
        pads = [*_ids(collator, "pad"), *_ids(own, "pad")]
        first, stops = _ids(own, "bos", "cls"), _ids(own, "eos")
        for each in (config, getattr(model, "generation_config", None)):
            stops |= _ids(each, "eos")
        added = getattr(tokenizer, "added_tokens_decoder", {})
        others = frozenset(number for number, token in added.items() if token.special)
        pad = pads[0] if pads else None
        is_text = pad in first | stops | _ids(own, "unk", "sep") or (tokenizer is not None and pad not in others)
        media = _ids(getattr(model, "config", None), "image", "video", "audio", suffixes=("id", "index"))
        return cls(pad, is_text, first, stops, others, media - {pad})


def _ids(holder: Any, *names: str, suffixes: tuple[str, ...] = ("id",)) -> frozenset[int]:
    values = [getattr(holder, f"{name}_token_{suffix}", None) for name in names for suffix in suffixes]
    numbers = (each for value in values for each in (value if isinstance(value, list | tuple) else [value]))
    return frozenset(number for number in numbers if isinstance(number, int))
