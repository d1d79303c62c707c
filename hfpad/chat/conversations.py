"""Conversations to ids that fit, in which no message can forge a control token."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from hfpad.arrays.ragged import Array, Ragged
from hfpad.chat.messages import Message, shortenings
from hfpad.chat.rendering import Rendered, Renderer
from hfpad.encoding.encoder import Encoder
from hfpad.encoding.engines.base import Tokens
from hfpad.errors import HfpadError


@dataclass(frozen=True, eq=False)
class Conversation:
    """What is left of a conversation.

    Attributes:
        tokens: Of `rendered.text`, as one row, with spans if it is for training.
        tokens_in: How many it had before any turn was left out.
    """

    messages: Sequence[Message]
    rendered: Rendered
    tokens: Tokens
    tokens_in: int


class ChatEncoder:
    """Renders, tokenizes and shortens conversations.

    Args:
        is_prompt: End with the assistant's header, for generation.
    """

    def __init__(self, encoder: Encoder, *, is_prompt: bool) -> None:
        self._encoder = encoder
        self._vocabulary = encoder.vocabulary
        self._is_prompt = is_prompt
        self.render = Renderer(encoder.vocabulary)

    def __call__(self, messages: Sequence[Message], tools: Any = None) -> Conversation:
        """The longest valid part of a conversation that fits."""
        whole, limit = self._encode(messages, tools), self._encoder.max_length
        if limit is None or whole.tokens_in <= limit:
            return whole
        truncation = self._encoder.policy.truncation
        if truncation.strategy == "error":
            raise HfpadError(
                f"has {whole.tokens_in:,} tokens, over max_length={limit}, and the policy forbids cutting."
            )

        def without(gap: tuple[int, int]) -> Conversation:
            return self._encode([*messages[: gap[0]], *messages[gap[1] :]], tools)

        gaps = shortenings(messages, truncation.side, is_prompt=self._is_prompt)
        fitting = bisect_left(gaps, True, key=lambda gap: without(gap).tokens_in > limit)
        if not fitting:
            needed = (without(gaps[0]) if gaps else whole).tokens_in
            raise HfpadError(
                f"needs {needed:,} tokens for a single exchange, which is never cut. Raise max_length (now {limit})."
            )
        kept = without(gaps[fitting - 1])
        return Conversation(kept.messages, kept.rendered, kept.tokens, whole.tokens_in)

    def _encode(self, messages: Sequence[Message], tools: Any) -> Conversation:
        rendered = self.render(messages, tools, is_prompt=self._is_prompt)
        tokens = self._vocabulary.tokenize([rendered.text], escape=False, spans=not self._is_prompt)
        ids, controls = tokens.ids.values, self._vocabulary.controls
        expected = [controls[rendered.text[start:stop]] for start, stop in rendered.controls]
        if ids[self._vocabulary.is_control[ids]].tolist() != expected and self._is_forged(ids, expected, rendered):
            tokens = self._around_controls(rendered, expected)
        return Conversation(messages, rendered, tokens, len(tokens.ids.values))

    def _is_forged(self, ids: Array, expected: list[int], rendered: Rendered) -> bool:
        """Whether more than unknown characters made the control tokens differ from the template's."""
        tokenizer = self._vocabulary.tokenizer
        if tokenizer.unk_token is None or tokenizer.unk_token in rendered.text:
            return True
        return ids[self._vocabulary.is_control[ids] & (ids != tokenizer.unk_token_id)].tolist() != expected

    def _around_controls(self, rendered: Rendered, control_ids: list[int]) -> Tokens:
        """Tokenize what lies between the template's control tokens as plain text."""
        bounds = np.array([0, *(edge for span in rendered.controls for edge in span), len(rendered.text)])
        texts = [rendered.text[start:stop] for start, stop in pairwise(bounds)][::2]
        try:
            between = self._vocabulary.tokenize(texts, escape=True, spans=not self._is_prompt)
        except HfpadError as error:
            raise HfpadError(getattr(error, "problem", str(error))) from None
        seams, spans = between.ids.offsets[1:-1], between.spans
        ids = np.insert(between.ids.values, seams, control_ids)
        if spans is not None:
            spans = np.insert(
                spans + bounds[::2][between.ids.row_numbers(), None], seams, bounds[1:-1].reshape(-1, 2), 0
            )
        return Tokens(Ragged.from_lengths(ids, [len(ids)]), spans)
