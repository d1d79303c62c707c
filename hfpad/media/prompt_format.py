"""What a processor's template writes for media, and what the processor makes of that. It is learned from probes."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hfpad.chat.rendering import Renderer, any_of
from hfpad.errors import HfpadError
from hfpad.media.item_reader import NOUNS
from hfpad.media.samples import sample
from hfpad.media.stand_ins import call, part_name, strings_in
from hfpad.modeling.probes.probe import summary

QUESTION = "Text0"


@dataclass(frozen=True)
class Frame:
    """The ids that a processor puts around those of its text.

    Attributes:
        added: How many of those before and after are its own doing, and not its tokenizer's.
    """

    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    added: tuple[int, int] = (0, 0)


class PromptFormat:
    """One processor's way of writing media into text.

    Args:
        tokenizer: With the processor's chat template.

    Attributes:
        placeholders: For each kind that works, the token that the template writes for one item.
        refusals: For each other kind, why it does not.
        examples: For each kind that works, a question about one item as the tokenizer gets it.
        reserved: The tokens that are written only for media.
        ends_line: The kinds after whose items the template writes a line break.
    """

    def __init__(self, processor: Any, tokenizer: Any) -> None:
        self._processor, self._render = processor, Renderer(tokenizer)
        self._frames: dict[frozenset[str], Frame] = {}
        self._prompts: dict[tuple[str, ...], str] = {}
        self.placeholders: dict[str, str] = {}
        self.examples: dict[str, str] = {}
        self.ends_line: set[str] = set()
        self.refusals = {"video": "hfpad does not take video. Give its frames as images, or leave out the row."}
        named = (getattr(processor, f"{kind}_token", None) for kind in (*NOUNS, "video"))
        self.reserved = {str(token) for token in named if token}
        added = any_of(token for token in tokenizer.get_added_vocab() if token.strip())
        for kind in NOUNS:
            try:
                self._learn(kind, added)
            except HfpadError as error:
                self.refusals[kind] = str(error)
        self.reserved -= {*added.findall(self.prompt([])), tokenizer.eos_token, tokenizer.bos_token}

    def prompt(self, kinds: Sequence[str]) -> str:
        """A question about items of these kinds."""
        if (key := tuple(kinds)) not in self._prompts:
            parts = [*({"type": kind, kind: "item"} for kind in kinds), {"type": "text", "text": QUESTION}]
            self._prompts[key] = self._render.plain([{"role": "user", "content": parts}], is_prompt=True)
        return self._prompts[key]

    def frame(self, kinds: Collection[str]) -> Frame:
        """That of a row with media of these kinds."""
        if (key := frozenset(kinds)) not in self._frames:
            self._frames[key], _ = self._probe(sorted(key))
        return self._frames[key]

    def _learn(self, kind: str, added: re.Pattern[str]) -> None:
        name = type(self._processor).__name__
        if part_name(self._processor, kind) is None:
            raise HfpadError(f"{name} takes no {NOUNS[kind]}s. Leave out the row, or use another model.")
        with_item, without = self.prompt([kind]), self.prompt([])
        own = str(getattr(self._processor, f"{kind}_token", None) or "\0")
        written = [token for token in (own, *added.findall(with_item)) if with_item.count(token) > without.count(token)]
        if not written:
            raise HfpadError(f"the chat template writes no token for the part {{'type': {kind!r}}}. Use another.")
        self._frames[frozenset([kind])], expanded = self._probe([kind])
        self.placeholders[kind], self.examples[kind] = written[0], expanded
        self.ends_line |= {kind} if f"\n{QUESTION}" in with_item.rpartition(written[0])[2] else set()
        self.reserved |= {*written, *added.findall(expanded)}

    def _probe(self, kinds: Sequence[str]) -> tuple[Frame, str]:
        """Run the processor, and find the text that it tokenized among the ids that it returned."""
        name, tokenizer = type(self._processor).__name__, self._processor.tokenizer
        seen: list[tuple[str, list[int]]] = []

        def tokenize(real: Any, texts: Any, **options: Any) -> Any:
            encoded = real(texts, **options)
            seen.extend(
                (text, np.ravel(encoded["input_ids"]).tolist()) for text in strings_in(texts) if QUESTION in text
            )
            return encoded

        try:
            media = [(kind, sample(self._processor, kind, 0)) for kind in kinds]
            ids = call(self._processor, [self.prompt(kinds)], [media], tokenize=tokenize)["input_ids"][0].tolist()
        except Exception as error:  # It is the user's processor, and may raise anything.
            what = " and ".join(kinds) or "text alone"
            raise HfpadError(f"{name} fails on a plain question with {what} ({summary(error)}).") from error
        text, tokenized = seen[0] if len(seen) == 1 else ("", [])
        bare = tokenizer(text, add_special_tokens=False)["input_ids"]
        start, own_start = _find(bare, ids), _find(tokenized, ids)
        if start is None or own_start is None:
            raise HfpadError(
                f"{name} does not make its ids by tokenizing one text, so hfpad cannot tell where a reply lies in them."
            )
        added = own_start, len(ids) - own_start - len(tokenized)
        return Frame(tuple(ids[:start]), tuple(ids[start + len(bare) :]), added), text


def _find(part: list[int], whole: list[int]) -> int | None:
    starts = range(len(whole) - len(part) + 1) if part else ()
    return next((start for start in starts if whole[start : start + len(part)] == part), None)
