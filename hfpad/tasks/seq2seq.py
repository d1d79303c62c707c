"""A source for the encoder, and a target for the decoder."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Any

import transformers

from hfpad.encoding.costs import Costs
from hfpad.encoding.encoder import Encoder
from hfpad.encoding.holder import is_hfpad_tokenizer, setup_of
from hfpad.encoding.setup import Setup
from hfpad.encoding.vocabulary import Vocabulary
from hfpad.errors import HfpadError, cite
from hfpad.modeling.facts.model_facts import ModelFacts
from hfpad.policies import PadToken, Policy
from hfpad.schema import Schema
from hfpad.settings import Settings
from hfpad.tasks.base import Rows, Task
from hfpad.tasks.examples import Examples


@dataclass(frozen=True)
class Seq2Seq(Task):
    """`labels` are the target's ids, as `tokenizer(text_target=...)` gives them. They are padded with -100.

    Args:
        target: The target column, or None for rows without labels.
        target_policy: How targets are cut and how wide they are padded. By default, cut at the model's limit.
        target_tokenizer: A tokenizer, or the name of one, if targets have their own.
    """

    name = "seq2seq"
    label_kind = "seq2seq"
    column_fields = ("source", "target")
    takes_windows = False

    source: str = "source"
    _: KW_ONLY
    target: str | None = "target"
    target_policy: Policy | None = None
    target_tokenizer: Any = None

    @classmethod
    def _nested(cls) -> Mapping[str, type[Settings]]:
        return {"target_policy": Policy}

    def __post_init__(self) -> None:
        super().__post_init__()
        if is_hfpad_tokenizer(self.target_tokenizer):
            self._set("target_policy", self.target_policy or self.target_tokenizer.policy)
            self._set("target_tokenizer", setup_of(self.target_tokenizer, "Seq2Seq").vocabulary.tokenizer)
        if not isinstance(self.target_tokenizer, str | transformers.PreTrainedTokenizerBase | None):
            raise HfpadError(f"target_tokenizer must be a tokenizer or its name, not {cite(self.target_tokenizer)}.")
        policy = self.target_policy
        if policy is not None and (not isinstance(policy, Policy) or policy.windows or policy.padding.side == "left"):
            raise HfpadError(
                "target_policy must be a Policy without windows or left padding: a decoder starts at column 0."
            )

    def to_dict(self) -> dict[str, Any]:
        tokenizer = self.target_tokenizer
        return {**super().to_dict(), "target_tokenizer": getattr(tokenizer, "name_or_path", tokenizer)}

    def schema(self) -> Schema:
        return replace(super().schema(), target_policy=self.target_policy)

    def cache_key(self, encoder: Encoder) -> Any:
        targets = self._target_encoder(encoder)
        return super().cache_key(encoder), targets.vocabulary.fingerprint, targets.max_length

    def remedy(self, encoder: Encoder) -> str:
        limits = (
            f"sources (now {encoder.max_length}) or in target_policy (now {self._target_encoder(encoder).max_length})"
        )
        return f"To keep more, raise max_length for {limits}."

    def rows(self, examples: Examples, encoder: Encoder) -> Rows:
        source = encoder.encode(encoder.tokenize(examples.texts(self.source)))
        if self.target is None:
            return Rows.of(source)
        targets, texts = self._target_encoder(encoder), examples.texts(self.target, may_be_blank=False)
        target = targets.encode(targets.tokenize(texts))
        ours = source.costs()
        theirs = targets.with_unknown_example(target.costs(), lambda example: [texts[example]])
        costs = Costs(
            ours.tokens_in + theirs.tokens_in,
            ours.tokens_dropped + theirs.tokens_dropped,
            tokens_unknown=ours.tokens_unknown + theirs.tokens_unknown,
            unknown_example=theirs.unknown_example,
            target_tokens_in=theirs.tokens_in,
            target_tokens_dropped=theirs.tokens_dropped,
            target_tokens_unknown=theirs.tokens_unknown,
        )
        return Rows(source.plan.source, {**source.model_inputs(), "labels": target.input_ids}, costs)

    def _target_encoder(self, encoder: Encoder) -> Encoder:
        policy = self.target_policy or Policy(special_text=encoder.policy.special_text)
        policy = replace(policy, padding=replace(policy.padding, side="right"))
        if self.target_tokenizer is None:
            vocabulary, facts = encoder.vocabulary, encoder.setup.facts
        else:
            vocabulary, facts = self._own_vocabulary, ModelFacts()
        return Encoder(Setup.resolve(vocabulary.for_targets, policy, facts))

    @cached_property
    def _own_vocabulary(self) -> Vocabulary:
        given = self.target_tokenizer
        tokenizer = (
            transformers.AutoTokenizer.from_pretrained(given) if isinstance(given, str) else copy.deepcopy(given)
        )
        return Vocabulary(tokenizer, PadToken("add"))  # Any will do: targets are padded with -100.
