"""A vocabulary, a policy and a model, resolved against each other once."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from hfpad.encoding.template import Template
from hfpad.encoding.vocabulary import Vocabulary
from hfpad.errors import HfpadError, warn
from hfpad.modeling.facts.batch_watch import BatchWatch
from hfpad.modeling.facts.model_facts import ModelFacts, find_config
from hfpad.policies import Padding, Policy, Side, check_fits
from hfpad.schema import Schema


@dataclass(frozen=True, eq=False)
class Setup:
    """All that decides how texts become rows, and rows a batch. It never changes, so threads can share it.

    Attributes:
        policy: The policy in force: `asked`, with the limit and the padding side filled in.
        asked: The policy as the user gave it.
        fills: What the tokenizer pads its own columns with.
        first_position: The number to count position ids from, or None if the model needs none.
        watch: What looks at each padded batch, for the few models that only some batches disturb.
    """

    vocabulary: Vocabulary
    policy: Policy
    facts: ModelFacts
    asked: Policy
    fills: Mapping[str, int]
    first_position: int | None
    watch: BatchWatch | None = None

    @classmethod
    def resolve(cls, vocabulary: Vocabulary, policy: Policy, facts: ModelFacts, *, is_watched: bool = True) -> Setup:
        """Fill in what the policy leaves to the tokenizer and the model, and refuse what they cannot do.

        Args:
            is_watched: False for inference, which takes a batch apart wherever padding would disturb the model.
        """
        tokenizer = vocabulary.tokenizer
        max_length, side = policy.max_length or model_limit(vocabulary, facts), policy.padding.side
        side, pad_id = side or tokenizer.padding_side, tokenizer.pad_token_id
        if max_length and facts.max_length and 0 < max_length - facts.max_length <= facts.virtual_tokens:
            max_length = facts.max_length  # A learned prompt takes the rest.
        _check_limit(policy, max_length, facts)
        if is_watched:
            facts.check_side(side, is_padded=policy.padding.strategy != "free")
        self = cls(
            vocabulary,
            replace(policy, max_length=max_length, padding=replace(policy.padding, side=side)),
            facts,
            asked=policy,
            fills={"input_ids": pad_id, "decoder_input_ids": pad_id, "token_type_ids": tokenizer.pad_token_type_id},
            first_position=_first_position(vocabulary, facts) if side == "left" else None,
            watch=BatchWatch.of(facts, side, pad_id, policy.padding.strategy) if is_watched else None,
        )
        if max_length is not None:
            self.room(vocabulary.template(1), policy.windows.stride if policy.windows else 0)
        return self

    def with_policy(self, policy: Policy) -> Setup:
        return Setup.resolve(self.vocabulary.with_pad_token(policy.pad_token), policy, self.facts).announced(self)

    def with_facts(self, facts: ModelFacts) -> Setup:
        return Setup.resolve(self.vocabulary, self.asked, facts).announced(self)

    def announced(self, before: Setup | None = None) -> Setup:
        """This setup, after notice if its watch will refuse padded batches, unless the setup before it gave that."""
        if self._caution and not (before and before._caution and before.facts.name == self.facts.name):
            warn(self._caution)
        return self

    @property
    def _caution(self) -> str | None:
        strategy = self.policy.padding.strategy
        is_harmless = strategy == "free" or (strategy == "max_length" and not self.facts.rows_interact)
        return None if is_harmless else self.facts.caution(self.side)

    def padded_to_longest(self) -> Setup:
        """This setup, padding each batch to its longest row on the same side."""
        return replace(self, policy=replace(self.policy, padding=Padding(side=self.side)))

    def unlimited(self) -> Setup:
        """This setup cutting nothing, not even at the model's limit."""
        return replace(self, policy=replace(self.padded_to_longest().policy, max_length=None, windows=None))

    @property
    def max_length(self) -> int | None:
        return self.policy.max_length

    @property
    def model_limit(self) -> int | None:
        return model_limit(self.vocabulary, self.facts)

    @property
    def side(self) -> Side:
        return self.policy.padding.side or "right"

    @property
    def pad_id(self) -> int:
        return self.fills["input_ids"]

    @property
    def is_free(self) -> bool:
        """Whether batches are for a model that went through `padding_free`."""
        return self.policy.padding.strategy == "free"

    @property
    def has_type_ids(self) -> bool:
        """Whether the tokenizer makes `token_type_ids`, and the model takes them."""
        declared = self.vocabulary.tokenizer.model_input_names
        return "token_type_ids" in declared and "token_type_ids" in (self.facts.inputs or declared)

    def target_policy(self, schema: Schema) -> Policy:
        """How a decoder's columns are padded. By default, to the longest, rounded like the sources."""
        own = schema.target_policy
        if own is None:
            return Policy(padding=Padding(multiple_of=self.policy.padding.multiple_of))
        return replace(own, max_length=own.max_length or self.model_limit)

    def room(self, template: Template, stride: int = 0) -> int | None:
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


def model_limit(vocabulary: Vocabulary, facts: ModelFacts) -> int | None:
    """The lower of the limits that the tokenizer and the model declare."""
    return min(filter(None, (vocabulary.max_length, facts.max_length)), default=None)


def _check_limit(policy: Policy, max_length: int | None, facts: ModelFacts) -> None:
    if max_length is None:
        if policy.windows or policy.padding.strategy == "max_length":
            need = "Windows need" if policy.windows else "Padding('max_length') needs"
            raise HfpadError(f"{need} a limit, and none is known for this model. Set Policy(max_length=...).")
        return
    if facts.limit_is_hard and facts.max_length and max_length > facts.max_length:
        raise HfpadError(
            f"max_length={max_length} is more than the {facts.max_length} positions of {facts.name}. "
            "Lower it, and add windows=Windows() to keep longer texts whole."
        )
    check_fits(policy, max_length)


def _first_position(vocabulary: Vocabulary, facts: ModelFacts) -> int | None:
    # Position ids that start at the wrong number do harm in silence, so look for the tokenizer's model.
    if facts.inputs is None and (config := find_config(vocabulary.tokenizer.name_or_path, local_files_only=True)):
        facts = ModelFacts.of(config)
    return facts.first_position(vocabulary.tokenizer.pad_token_id)
