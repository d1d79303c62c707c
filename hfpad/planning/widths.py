"""How wide a batch is padded."""

from __future__ import annotations

from bisect import bisect_left

from hfpad.errors import HfpadError
from hfpad.policies import Padding, Policy


def padded_width(longest: int, padding: Padding, max_length: int | None) -> int:
    """The width of a batch whose longest row, which is within `max_length`, has this length."""
    if padding.strategy in ("longest", "free"):
        multiple = padding.multiple_of or 1
        width = -(-longest // multiple) * multiple
        return width if max_length is None else min(width, max_length)
    buckets = padding.buckets or ()
    if (fitting := bisect_left(buckets, longest)) < len(buckets):
        return buckets[fitting]
    if max_length is None:
        raise HfpadError(f"A row of {longest:,} tokens fits no bucket. Add a wider one, or set max_length.")
    return max_length


def target_width(longest: int, policy: Policy) -> int:
    """The width of a decoder's columns. Unlike a source, a target may be longer than its policy's limit."""
    return max(padded_width(longest, policy.padding, policy.max_length), longest)
