"""Texts to unpadded rows: engine, cut plan, template."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from hfpad.arrays.ragged import Array, Ragged
from hfpad.encoding.costs import Costs
from hfpad.encoding.engines.base import Tokens
from hfpad.encoding.setup import Setup
from hfpad.encoding.template import Layout, Template
from hfpad.encoding.unknown_tokens import count_unknown, first_unknown
from hfpad.errors import RowError
from hfpad.planning.cuts import CutPlan, best_window_bounds, plan_cuts


@dataclass(frozen=True, eq=False)
class Encoded:
    """Examples of one or more texts, cut into rows, with their special tokens."""

    tokens: Sequence[Tokens]
    plan: CutPlan
    layout: Layout
    has_type_ids: bool
    tokens_unknown: Array | int = 0

    @cached_property
    def input_ids(self) -> Ragged:
        return self.layout.input_ids([text.ids.values for text in self.tokens])

    def model_inputs(self) -> dict[str, Ragged]:
        types = {"token_type_ids": self.layout.token_type_ids()} if self.has_type_ids else {}
        return {"input_ids": self.input_ids, **types}

    def offset_mapping(self) -> Ragged:
        """Each token's characters in its own text, and (0, 0) at special tokens. The tokens must have spans."""
        return self.layout.gather([text.spans for text in self.tokens if text.spans is not None], 0)

    def word_ids(self) -> Ragged:
        """Each token's word in its own text, and -1 at special tokens. The tokens must have words."""
        return self.layout.gather([text.words for text in self.tokens if text.words is not None], -1)

    def is_in_best_window(self, places: Array | None = None) -> Ragged:
        """For each token of each row, whether this is the window where it has the most context.

        Special tokens before the text count in its first window, and those after it in its last. The rows must be of
        single texts, with windows that run from left to right.

        Args:
            places: For each token of the texts, the place to judge it by, such as its word's start. By default its own.
        """
        is_after_text = np.cumsum([slot.text is not None for slot in self.layout.template.slots]) > 0
        places = self.tokens[0].ids.positions() if places is None else places
        gathered = self.layout.gather([places], np.where(is_after_text, np.iinfo(np.int32).max, -1).tolist())
        starts, stops = (
            edge[gathered.row_numbers()] for edge in best_window_bounds(self.plan.source, self.plan.spans[0])
        )
        return gathered.like((starts <= gathered.values) & (gathered.values < stops))

    def costs(self) -> Costs:
        tokens_in = np.sum([text.ids.lengths for text in self.tokens], axis=0)
        unknown = np.zeros_like(tokens_in) + self.tokens_unknown
        return Costs(tokens_in, tokens_in - self.plan.kept, tokens_unknown=unknown)


class Encoder:
    """What a task is given: it tokenizes texts, and cuts them into rows, under one setup."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.vocabulary = setup.vocabulary
        self.policy = setup.policy
        self.max_length = setup.max_length

    def budget(self, template: Template, stride: int = 0) -> int | None:
        """How many tokens of text fit in a row."""
        return self.setup.room(template, stride)

    @property
    def remedy(self) -> str:
        """How to drop fewer tokens."""
        stride = (self.max_length or 0) // 4
        return f"To keep more, raise max_length (now {self.max_length}) or add windows=Windows({stride}) to the policy."

    @property
    def pair_remedy(self) -> str:
        """How to drop fewer tokens of pairs, whose windows must know which text to slide over."""
        limit, stride = self.max_length or 0, (self.max_length or 0) // 4
        longer = "" if limit >= (self.setup.model_limit or limit + 1) else f"raise max_length (now {limit}) or "
        return (
            f"To keep more, {longer}give the policy truncation=Truncation('only_second'), windows=Windows({stride}). "
            "If the first text is the long one, use 'only_first'."
        )

    def tokenize(self, texts: Sequence[str], *, spans: bool = False, words: bool = False) -> Tokens:
        """Whole texts to tokens. The texts must have passed `check_texts`."""
        return self.vocabulary.tokenize(texts, escape=self.policy.special_text == "escape", spans=spans, words=words)

    def plan(self, lengths: Sequence[Array]) -> CutPlan:
        """Cut texts or pairs of these lengths as the policy says."""
        budget = self.budget(self.vocabulary.template(len(lengths)))
        ties_to_first = self.vocabulary.engine.ties_to_first
        return plan_cuts(lengths, budget, self.policy.truncation, self.policy.windows, ties_to_first=ties_to_first)

    def encode(self, *tokens: Tokens, plan: CutPlan | None = None, template: Template | None = None) -> Encoded:
        """Make rows of tokenized texts or pairs, by the policy's plan and the tokenizer's template unless given."""
        plan = plan or self.plan([text.ids.lengths for text in tokens])
        template = template or self.vocabulary.template(len(tokens))
        layout = template.lay_out([text.ids for text in tokens], plan)
        if (empty := plan.source[layout.places.lengths == 0]).size:
            raise RowError(
                empty,
                "has no tokens, and this tokenizer adds no special ones, so a model would have nothing to read. "
                "Leave it out, or give it some text, such as the tokenizer's BOS token.",
            )
        unknown = sum(count_unknown(self.vocabulary, text.ids) for text in tokens)
        return Encoded(tokens, plan, layout, self.setup.has_type_ids, unknown)

    def with_unknown_example(self, costs: Costs, texts_of: Callable[[int], Iterable[str]]) -> Costs:
        """The costs, quoting the first example that has an unknown token. `texts_of` gives an example's texts."""
        if not costs.tokens_unknown.any() or costs.unknown_example.any():
            return costs
        first, quotes = int(np.flatnonzero(costs.tokens_unknown)[0]), costs.unknown_example.copy()
        quotes[first] = first_unknown(self.vocabulary, texts_of(first))
        return replace(costs, unknown_example=quotes)
