"""What a policy and a stock tokenizer both have a word for: the pad token, the sides and the limit.

A policy is written into the attributes, and an assignment to one of them is written into the policy.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hfpad.encoding.vocabulary import give_pad_token
from hfpad.policies import Policy

Overwritten = Mapping[str, tuple[Any, Any]]
"""For each attribute that a policy set: the tokenizer's own value, and the policy's."""


def apply_policy(tokenizer: Any, policy: Policy | None, earlier: Overwritten) -> Overwritten:
    """Undo an earlier policy on a stock tokenizer. Then set the new one's sides, and a pad token if there is none."""
    for name, (own, written) in earlier.items():
        if getattr(tokenizer, name) == written:
            setattr(tokenizer, name, own)
    before = {name: getattr(tokenizer, name) for name in ("padding_side", "truncation_side", "pad_token")}
    if policy is not None:
        tokenizer.padding_side = policy.padding.side or tokenizer.padding_side
        if policy.truncation.side != "middle":
            tokenizer.truncation_side = policy.truncation.side
        if tokenizer.pad_token is None:
            give_pad_token(tokenizer, policy.pad_token)
    return {name: (own, getattr(tokenizer, name)) for name, own in before.items() if own != getattr(tokenizer, name)}


def policy_after_assignment(policy: Policy, name: str, value: Any) -> Policy:
    if name == "padding_side":
        return replace(policy, padding=replace(policy.padding, side=value))
    if name == "truncation_side":
        return replace(policy, truncation=replace(policy.truncation, side=value))
    if name == "model_max_length" and policy.max_length is not None and value < policy.max_length:
        return replace(policy, max_length=value)
    return policy
