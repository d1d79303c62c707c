"""Rows for scoring replies, each after the prompt that `generate` would make of its conversation."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hfpad.arrays.ragged import Array, Ragged
from hfpad.encoding.costs import Costs
from hfpad.encoding.encoder import Encoder
from hfpad.errors import RowError
from hfpad.inference.choice_tokens import common_length, least_by_owner, tokenize_choices
from hfpad.policies import Padding
from hfpad.schema import IGNORE
from hfpad.tasks.base import Rows
from hfpad.tasks.causal_lm import without_bos
from hfpad.tasks.generation_prompts import prompt_rows

_TAIL = 8  # A reply is tokenized together with so many of its prompt's last tokens.


class ChatContexts:
    """Some conversations as prompts. Text that spells a control token stays text in them, as in training."""

    def __init__(
        self, chats: Sequence[Any], tools: Sequence[Any], template_kwargs: Mapping[str, Any] | None, encoder: Encoder
    ) -> None:
        self._chats, self._tools, self._template_kwargs, self._encoder = chats, tools, template_kwargs, encoder
        self._prompts = self._encoded(range(len(chats)), encoder.max_length)
        if (rows := np.flatnonzero(self._prompts.costs.media_in)).size:
            raise RowError(rows, "has an image or a clip, which score does not take. Use Trainer.evaluate.", "texts")

    def rows(self, choices: list[str], owners: Array) -> Rows:
        """A row for each choice. A conversation loses its oldest turns until the longest of its choices fits."""
        prompts = [self._prompts.input_ids[owner] for owner in owners]
        costs = [self._prompts.costs.take(np.array([owner])) for owner in owners]
        removed, scored = self._tokenized(prompts, choices, owners)
        sizes = np.array([*map(len, scored)])
        growth, limit = -least_by_owner(removed - sizes, owners), self._encoder.max_length
        shortened: dict[int, Rows] = {}
        for row, owner in enumerate(owners.tolist()):
            if limit is not None and len(prompts[row]) + growth[row] > limit:
                shortened[owner] = shortened.get(owner) or self._shortened(owner, row, limit - int(growth[row]))
                prompts[row], costs[row] = shortened[owner].input_ids[0], shortened[owner].costs

        parts = [(prompt[: len(prompt) - cut], ids) for prompt, cut, ids in zip(prompts, removed, scored, strict=True)]
        ids = Ragged.from_lengths(
            np.concatenate([*map(np.concatenate, parts)]), [sum(map(len, each)) for each in parts]
        )
        is_scored = ids.positions() >= (ids.lengths - sizes)[ids.row_numbers()]
        joined = Costs.joined(costs)
        return Rows(
            np.arange(len(owners)),
            {"input_ids": ids, "labels": ids.like(np.where(is_scored, ids.values, IGNORE))},
            replace(joined, tokens_in=joined.tokens_in + sizes - removed),
        )

    def _tokenized(self, prompts: list[Array], choices: list[str], owners: Array) -> tuple[Array, list[Array]]:
        """How many of its prompt's last ids each choice takes the place of, as by merging with them; and its ids."""
        encoder = self._encoder
        decode = encoder.vocabulary.tokenizer.decode
        tails = [decode(prompt[-_TAIL:].tolist(), clean_up_tokenization_spaces=False) for prompt in prompts]
        whole, context = tokenize_choices(tails, choices, owners, encoder)
        alone = without_bos(encoder.tokenize(tails), encoder).ids
        removed, scored = np.zeros(len(prompts), np.int64), []
        for row, prompt in enumerate(prompts):
            kept = common_length(whole[row][: context[row]], alone[row])
            if len(alone[row]) - kept <= common_length(alone[row][::-1], prompt[:0:-1]):
                removed[row] = len(alone[row]) - kept
                scored.append(whole[row][kept:])
            else:  # The tail's text does not give its ids back, so the choice follows them as it is.
                scored.append(encoder.tokenize([choices[row]]).ids[0])
        return removed, scored

    def _shortened(self, chat: int, row: int, limit: int) -> Rows:
        """A conversation's prompt under a lower limit. An error names `row`."""
        if limit < _TAIL:
            room = f"leaves its conversation no room in max_length={self._encoder.max_length}"
            raise RowError(
                [row], f"{room}. Shorten it, or score the rendered text, which has windows.", "continuations"
            )
        try:
            return self._encoded([chat], limit)
        except RowError as error:
            raise error.renumbered([row]) from None

    def _encoded(self, numbers: Sequence[int], limit: int | None) -> Rows:
        setup = self._encoder.setup
        policy = replace(setup.policy, max_length=limit, padding=Padding(side=setup.side), windows=None)
        chats, tools = ([values[number] for number in numbers] for values in (self._chats, self._tools))
        encoder = Encoder(setup.with_policy(policy))
        try:
            return prompt_rows(chats, encoder, is_decoder=True, tools=tools, template_kwargs=self._template_kwargs)
        except RowError as error:
            raise RowError(error.rows, error.problem, "texts") from None
