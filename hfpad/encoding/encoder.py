"""Texts to unpadded rows: engine, cut plan, template."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hfpad.arrays.ragged import Array, Ragged
from hfpad.encoding.engines.base import Tokens
from hfpad.encoding.template import Layout, Template
from hfpad.encoding.vocabulary import Vocabulary
from hfpad.errors import HfpadError, RowError
from hfpad.ledger import Ledger
from hfpad.modeling.facts import ModelFacts
from hfpad.planning.cuts import CutPlan, plan_cuts
from hfpad.policies import Policy


@dataclass(frozen=True, eq=False)
class Costs:
    """What became of each example: the ledger, before it is summed."""

    tokens_in: Array
    tokens_dropped: Array
    answers_lost: Array

    def ledger(self, rows_out: int, rows_skipped: int = 0) -> Ledger:
        return Ledger(
            rows_in=len(self.tokens_in) + rows_skipped,
            rows_out=rows_out,
            rows_truncated=int(np.count_nonzero(self.tokens_dropped)),
            rows_skipped=rows_skipped,
            tokens_in=int(self.tokens_in.sum()),
            tokens_dropped=int(self.tokens_dropped.sum()),
            answers_lost=int(self.answers_lost.sum()),
        )


@dataclass(frozen=True, eq=False)
class Encoded:
    """Examples of one or more texts, cut into rows, with their special tokens."""

    tokens: Sequence[Tokens]
    plan: CutPlan
    layout: Layout
    has_type_ids: bool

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

    def costs(self) -> Costs:
        tokens_in = np.sum([text.ids.lengths for text in self.tokens], axis=0)
        return Costs(tokens_in, tokens_in - self.plan.kept, np.zeros_like(tokens_in))


class Encoder:
    """A vocabulary under a policy, for a model. It never changes, so threads can share it."""

    def __init__(self, vocabulary: Vocabulary, policy: Policy, facts: ModelFacts) -> None:
        self.vocabulary = vocabulary
        self.policy = policy
        self.facts = facts
        known = [limit for limit in (vocabulary.max_length, facts.max_length) if limit]
        self.model_limit = min(known, default=None)
        self.max_length = policy.max_length or self.model_limit
        declared = vocabulary.tokenizer.model_input_names
        self.has_type_ids = "token_type_ids" in declared and "token_type_ids" in (facts.inputs or declared)
        self._check_limit()

    def _check_limit(self) -> None:
        policy, facts = self.policy, self.facts
        if self.max_length is None:
            if policy.windows or policy.padding.strategy == "max_length":
                need = "Windows need" if policy.windows else "Padding('max_length') needs"
                raise HfpadError(f"{need} a limit, and none is known for this model. Set Policy(max_length=...).")
            return
        if facts.limit_is_hard and facts.max_length and self.max_length > facts.max_length:
            raise HfpadError(
                f"max_length={self.max_length} is more than the {facts.max_length} positions of {facts.name}. "
                "Lower it, and add windows=Windows() to keep longer texts whole."
            )
        policy._check_fits(self.max_length)
        self.budget(self.vocabulary.template(1), policy.windows.stride if policy.windows else 0)

    def budget(self, template: Template, stride: int = 0) -> int | None:
        """How many tokens of text fit in a row."""
        if self.max_length is None:
            return None
        if self.max_length <= template.special_count + stride:
            overlap = f" and an overlap of stride={stride}" if stride else ""
            raise HfpadError(
                f"max_length={self.max_length} leaves no room for text beside {template.special_count} special "
                f"tokens{overlap}. The minimum is {template.special_count + stride + 1}."
            )
        return self.max_length - template.special_count

    @property
    def remedy(self) -> str:
        """How to drop fewer tokens."""
        stride = (self.max_length or 0) // 4
        return f"To keep more, raise max_length (now {self.max_length}) or add windows=Windows({stride}) to the policy."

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
        return Encoded(tokens, plan, layout, self.has_type_ids)
