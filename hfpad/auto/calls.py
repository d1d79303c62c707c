"""The arguments of a call to the stock tokenizer, with a policy filling in what they leave out."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from transformers.tokenization_utils_base import LARGE_INTEGER

from hfpad.planning.widths import target_width
from hfpad.policies import Padding, Policy


@dataclass(frozen=True)
class Call:
    """One call to the tokenizer.

    Attributes:
        arguments: By name, as the stock tokenizer takes them.
        padding: The policy whose widths apply, since stock knows no buckets and would round past the limit.
        cuts_middle: Whether the policy keeps both ends of a text, which stock cannot.
        forbids_cuts: Whether a row over the limit is an error.
        escapes: Whether the policy reads control tokens in a text as ordinary characters.
    """

    arguments: Mapping[str, Any]
    padding: Policy | None = None
    cuts_middle: bool = False
    forbids_cuts: bool = False
    escapes: bool = False

    @classmethod
    def under(cls, policy: Policy | None, arguments: Mapping[str, Any]) -> Call:
        """Fill in what the arguments leave out, or give as None. The policy's `max_length` is the limit in force."""
        if policy is None:
            return cls(arguments)
        given = {name: value for name, value in arguments.items() if value is not None}
        limit = given.get("max_length", policy.max_length)
        forbids_cuts = "truncation" not in given and policy.truncation.strategy == "error"
        filled: dict[str, Any] = {"truncation": False if limit is None else forbids_cuts or policy.truncation.strategy}
        if _strategy(given.get("truncation", filled["truncation"])) or given.get("padding") == "max_length":
            filled["max_length"] = limit
        if policy.windows and given.get("return_overflowing_tokens"):
            filled["stride"] = policy.windows.stride
        if escapes := policy.special_text == "escape" and "split_special_tokens" not in given:
            filled["split_special_tokens"] = True
        padding = None
        if given.get("padding", "return_tensors" in given) is True:
            given["padding"], padding = True, widths_of(policy, limit, given.get("pad_to_multiple_of"))
        return cls({**filled, **given}, padding, policy.truncation.side == "middle", forbids_cuts, escapes)

    @property
    def pads(self) -> bool:
        return self.get("padding") not in (None, False, "do_not_pad")

    def get(self, name: str, default: Any = None) -> Any:
        return self.arguments.get(name, default)

    def changed(self, **arguments: Any) -> Call:
        return replace(self, arguments={**self.arguments, **arguments})

    def without(self, *names: str) -> Call:
        return replace(self, arguments={name: value for name, value in self.arguments.items() if name not in names})

    def truncation(self, tokenizer: Any) -> tuple[str, int] | tuple[None, None]:
        """The strategy and the limit by which stock would cut."""
        truncation, max_length = self.get("truncation"), self.get("max_length")
        if truncation is None and max_length is not None and self.get("padding", False) is False:
            truncation = True
        strategy, limit = _strategy(truncation), declared_limit(tokenizer) if max_length is None else max_length
        if strategy is None or limit is None:
            return None, None
        return strategy, (self.get("text_target") is not None and self.get("max_target_length")) or limit

    def width(self, tokenizer: Any, longest: int) -> int | None:
        """How wide the rows are padded, or None if they are not. Padding never cuts, so no row is wider."""
        if self.padding is not None:
            return target_width(longest, self.padding)
        padding, width = self.get("padding", False), self.get("max_length")
        if padding is True or padding == "longest":
            width = longest
        elif padding != "max_length":
            return None
        elif width is None:
            width = declared_limit(tokenizer)
        multiple = self.get("pad_to_multiple_of") or 1
        return None if width is None else -(-width // multiple) * multiple


def by_name(method: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that were given to a method of the stock class, without its defaults."""
    names = _positional_names(method)
    arguments = dict(zip(names, args, strict=False))
    if len(args) > len(names) or not arguments.keys().isdisjoint(kwargs):
        inspect.signature(method).bind(None, *args, **kwargs)  # Raises Python's own TypeError.
    arguments.update(kwargs)
    return (
        {**arguments, **(arguments.pop("tokenizer_kwargs", None) or {})} if "tokenizer_kwargs" in kwargs else arguments
    )


def widths_of(policy: Policy, limit: int | None, multiple_of: int | None) -> Policy | None:
    """The policy's padding under a call's limit. None where `padding=True` means the same to stock."""
    padding = policy.padding
    if multiple_of is not None or (padding.strategy in ("longest", "free") and padding.multiple_of is None):
        return None
    if limit == policy.max_length:
        return policy
    if padding.buckets and limit is not None:
        padding = Padding("buckets", buckets=[min(width, limit) for width in padding.buckets])
    return Policy(limit, padding=padding)


def declared_limit(tokenizer: Any) -> int | None:
    return None if tokenizer.model_max_length > LARGE_INTEGER else tokenizer.model_max_length


def has_stock_methods(tokenizer: Any, base: type, *names: str) -> bool:
    """Whether neither the tokenizer's class nor the object itself replaces these methods of `base`."""
    kind = type(tokenizer)
    return all(getattr(kind, name, None) is getattr(base, name, None) and name not in vars(tokenizer) for name in names)


def _strategy(truncation: Any) -> str | None:
    if truncation is None or truncation is False or truncation == "do_not_truncate":
        return None
    return "longest_first" if truncation is True else getattr(truncation, "value", truncation)


@cache
def _positional_names(method: Callable[..., Any]) -> list[str]:
    parameters = list(inspect.signature(method).parameters.values())[1:]
    return [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
