"""A call that transformers' own code runs. hfpad counts what it cut, and turns its panics into errors."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from hfpad.auto.calls import Call
from hfpad.encoding.engines.base import RustPanicError, catching_panics
from hfpad.errors import HfpadError, RowError


@dataclass(frozen=True)
class Outcome:
    """A call's result, and for each example how many tokens it had and how many of those are in no row.

    Attributes:
        of_targets: The sums of those two counts over `text_target` alone, in a call that has sources too.
    """

    result: Any
    rows_out: int
    tokens_in: Sequence[int]
    tokens_dropped: Sequence[int]
    of_targets: tuple[int, int] = (0, 0)


def call_stock(tokenizer: Any, method: Callable[..., Mapping[str, Any]], call: Call) -> Outcome:
    """Run a method of the stock tokenizer. No other thread may use that tokenizer meanwhile.

    Stock does not say what it cut, so the rows that reach the limit are tokenized once more, whole.
    """
    strategy, limit = call.truncation(tokenizer)
    if call.padding is not None:
        call = _with_width(tokenizer, method, call, limit)
    result = run(tokenizer, method, call.arguments)
    if "input_ids" not in result:
        return Outcome(result, 0, (), ())

    lengths = _lengths(result)
    is_pair = call.get("text_pair") is not None or call.get("text_pair_target") is not None
    is_pair = is_pair or getattr(result, "n_sequences", None) == 2
    specials = tokenizer.num_special_tokens_to_add(is_pair) if call.get("add_special_tokens", True) else 0
    if strategy is not None and "overflow_to_sample_mapping" in result:
        return _with_windows(tokenizer, method, call, result, lengths, specials)

    is_padding_unknown = call.get("padding") and "attention_mask" not in result
    # A Python tokenizer that cuts a pair may also drop the special token of its empty second text.
    full = math.inf if limit is None else limit - specials
    unsure = [row for row, length in enumerate(lengths) if is_padding_unknown or length >= full]
    whole = list(lengths)
    for row, length in zip(unsure, _whole_lengths(tokenizer, method, call, unsure, len(lengths)), strict=True):
        whole[row] = length
    kept = lengths if limit is None or not is_padding_unknown else [min(length, limit) for length in lengths]
    dropped = [0 if limit is None else max(length - own, 0) for length, own in zip(whole, kept, strict=True)]
    if call.cuts_middle and any(dropped):
        problem = (
            "is over the limit, and hfpad cuts out the middle only of plain strings, not of split words or targets. "
            "Use tok.prepare, or set tok.truncation_side."
        )
        raise RowError([row for row, count in enumerate(dropped) if count], problem)
    if "overflowing_tokens" in result:  # A Python tokenizer hands back what it cut.
        dropped = [0] * len(dropped)
    return Outcome(result, len(lengths), [max(length - specials, 0) for length in whole], dropped)


def run(tokenizer: Any, method: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    """Call a method, and leave the backend without the truncation and padding that the call set on it."""
    try:
        with catching_panics():
            return method(**arguments)
    except Exception as error:
        if type(error) not in (Exception, RustPanicError):  # The `tokenizers` library raises a bare `Exception`.
            raise
        named = ("max_length", "stride", "truncation")
        settings = ", ".join(f"{name}={arguments[name]!r}" for name in named if arguments.get(name) is not None)
        advice = f" Raise max_length, lower the stride or cut the other text (now {settings})." if settings else ""
        raise HfpadError(f"The tokenizers library failed on this call: {str(error).rstrip('.')}.{advice}") from error
    finally:
        if (backend := getattr(tokenizer, "backend_tokenizer", None)) is not None:
            backend.no_truncation()
            backend.no_padding()


def _with_width(tokenizer: Any, method: Callable[..., Any], call: Call, limit: int | None) -> Call:
    """The call with the policy's width spelt out. That width is the limit if any row is cut, so the cuts stay."""
    unpadded = run(tokenizer, method, call.changed(padding=False, return_tensors=None, verbose=False).arguments)
    width = call.width(tokenizer, max(_lengths(unpadded), default=0))
    call = call.without("max_target_length").changed(padding="max_length", max_length=width)
    return call.changed(truncation=False) if limit is None else call


def _with_windows(
    tokenizer: Any, method: Callable[..., Any], call: Call, result: Any, lengths: Sequence[int], specials: int
) -> Outcome:
    """Windows should hold every token, but those of some `tokenizers` releases do not: so that is counted too."""
    sources = [int(source) for source in result["overflow_to_sample_mapping"]]
    examples = max(sources, default=-1) + 1
    whole = [length - specials for length in _whole_lengths(tokenizer, method, call, range(examples), examples)]
    stride = call.get("stride", 0)
    covered = [stride] * examples
    for source, length in zip(sources, lengths, strict=True):
        covered[source] += length - specials - stride
    return Outcome(result, len(lengths), whole, [max(a - b, 0) for a, b in zip(whole, covered, strict=True)])


def _whole_lengths(
    tokenizer: Any, method: Callable[..., Any], call: Call, rows: Sequence[int], examples: int
) -> list[int]:
    """The lengths of some of a call's examples when nothing is cut or padded."""
    if not rows:
        return []
    arguments = dict(uncut(call).arguments)
    if len(rows) < examples:
        for name, value in arguments.items():
            if isinstance(value, list | tuple) and len(value) == examples:
                arguments[name] = [value[row] for row in rows]
    return _lengths(run(tokenizer, method, arguments))


def uncut(call: Call) -> Call:
    """The call that gives each example whole, as one list with no padding."""
    limits = ("max_length", "max_target_length", "stride", "return_overflowing_tokens", "pad_to_multiple_of")
    whole = call.without(*limits, "return_tensors").changed(truncation=False, padding=False, verbose=False)
    return replace(whole, padding=None)


def unknown_in(result: Mapping[str, Any], name: str, tokenizer: Any) -> int:
    """How many unknown tokens a column of a call's result holds, if they are not also its padding."""
    ids, unknown_id = result.get(name, ()), tokenizer.unk_token_id
    if not len(ids) or tokenizer.pad_token_id == unknown_id:
        return 0
    if hasattr(ids, "ndim") and ids.dtype != object:
        return int((ids == unknown_id).sum())
    return sum(list(row).count(unknown_id) for row in (ids if hasattr(ids[0], "__len__") else [ids]))


def _lengths(result: Mapping[str, Any]) -> list[int]:
    """Each row's length: without its padding if there is a mask, and otherwise with it."""
    has_mask = "attention_mask" in result
    rows = result["attention_mask" if has_mask else "input_ids"]
    if getattr(rows, "ndim", 0) == 2:
        return rows.sum(1).tolist() if has_mask else [rows.shape[1]] * len(rows)
    if not len(rows) or not hasattr(rows[0], "__len__"):
        rows = [rows]
    return [int(sum(row)) if has_mask else len(row) for row in rows]
