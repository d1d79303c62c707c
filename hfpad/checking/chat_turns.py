"""Finding the replies in anyone's tokens: by what the chat template writes between turns, or by the row's own texts.

Texts are compared without white space, which tokenizers spell in ways of their own.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import jinja2
import numpy as np

from hfpad.arrays.ragged import Array
from hfpad.chat.messages import is_conversation, read_messages
from hfpad.errors import HfpadError

_PROMPT_COLUMNS = ("prompt", "question", "instruction")
_CHARACTER = 4  # tokens at most
_PROBE = [("user", "QQ1"), ("assistant", "AA1"), ("user", "QQ2"), ("assistant", "AA2")]

Span = tuple[int, int]


@dataclass(frozen=True)
class Exchange:
    """The tokens of a user's turn, and of the reply to it, which is empty if it was cut off.

    Attributes:
        is_exact: False if the reply is only whatever follows the prompt.
    """

    prompt: slice
    reply: slice
    is_exact: bool


class TurnFinder:
    """Reads the exchanges of rows that one tokenizer has made."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._decoded = cache(lambda *ids: _dense(tokenizer.decode(list(ids))))

    def exchanges(self, ids: Array, row: Mapping[str, Any]) -> list[Exchange]:
        """Those in a sequence, given its row in the dataset. None are found in a text that has no such parts."""
        pieces = self._pieces(ids.tolist())
        text, ends = "".join(pieces), np.cumsum([*map(len, pieces)])

        def tokens(span: Span) -> slice:
            """Those that begin in a span of characters, from its first visible one."""
            return slice(int(ends.searchsorted(span[0], "right")), int(ends.searchsorted(span[1], "right")))

        exact = list(self._by_template(text)) or list(_by_messages(text, row))
        return [Exchange(tokens(asked), tokens(reply), bool(exact)) for asked, reply in exact or _by_column(text, row)]

    def _pieces(self, ids: list[int]) -> list[str]:
        """Each token's text. A character that takes several tokens goes to the last of them."""
        pieces, pending = [], []
        for number in ids:
            pending += [number] * (0 <= number < self._size)
            text = self._decoded(*pending)
            is_partial = text.endswith("\ufffd") and len(pending) < _CHARACTER
            pieces.append("" if is_partial else text)
            pending = pending if is_partial else []
        return pieces

    @cached_property
    def _size(self) -> int:
        return len(self._tokenizer)

    @cached_property
    def _delimiters(self) -> tuple[str, str]:
        """What the template writes between a user's turn and a reply, and between a reply and a user's turn."""
        if not getattr(self._tokenizer, "chat_template", None):
            return "", ""
        for as_parts in (False, True):  # A processor's template may take only parts.
            chat = [{"role": r, "content": [{"type": "text", "text": t}] if as_parts else t} for r, t in _PROBE]
            try:
                text = _dense(self._tokenizer.apply_chat_template(chat, tokenize=False))
            except (jinja2.TemplateError, TypeError):
                continue
            if found := re.search("QQ1(.*)AA1(.*)QQ2(.*)AA2", text):
                return os.path.commonprefix([found[1], found[3]]), found[2]
        return "", ""

    def _by_template(self, text: str) -> Iterator[tuple[Span, Span]]:
        opener, closer = self._delimiters
        if not opener or not closer or opener in closer or closer in opener:
            return
        start = 0
        while (at := text.find(opener, start)) >= 0:
            asked, begin = text.rfind(closer, start, at), at + len(opener)
            end = len(text) if (found := text.find(closer, begin)) < 0 else found
            yield (start if asked < 0 else asked + len(closer), at), (begin, end)
            start = end


def _by_messages(text: str, row: Mapping[str, Any]) -> Iterator[tuple[Span, Span]]:
    """Where the messages of the row's conversations are, in whatever format they were written."""
    start, asked = 0, None
    for value in filter(is_conversation, row.values()):
        try:
            messages = read_messages(value)
        except HfpadError:  # a list of something else
            continue
        for message in messages:
            content = message.get("content")
            if isinstance(content, str) and (content := _dense(content)) and (at := text.find(content, start)) >= 0:
                start = at + len(content)
                if message["role"] == "assistant" and asked:
                    yield asked, (at, start)
                asked = (at, start) if message["role"] == "user" else None


def _by_column(text: str, row: Mapping[str, Any]) -> list[tuple[Span, Span]]:
    prompts = (_dense(value) for name in _PROMPT_COLUMNS if isinstance(value := row.get(name), str))
    spans = ((text.find(prompt), text.find(prompt) + len(prompt)) for prompt in prompts if prompt and prompt in text)
    return [(span, (span[1], len(text))) for span in spans][:1]


def _dense(text: str) -> str:
    return "".join(text.split())
