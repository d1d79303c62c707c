"""Who runs a call, the stock code or hfpad's encoder; and its entry in the ledger, which is the same either way."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Any

from hfpad.auto.calls import Call
from hfpad.auto.own_call import call_encoder, texts_of
from hfpad.auto.snapshots import Snapshots
from hfpad.auto.stock_call import Outcome, call_stock, uncut, unknown_in
from hfpad.encoding.engines.copies import copy_tokenizer
from hfpad.encoding.vocabulary import Vocabulary
from hfpad.errors import HfpadError, RowError, cite, warn
from hfpad.ledger import Ledger, Tally
from hfpad.policies import PadToken

SMALL_BATCH_CHARS = 2_000
"""Up to here the stock code is faster, since hfpad's encoder has a fixed cost for each call."""

Method = Callable[..., Any]


def encode_call(
    tokenizer: Any, method: Method, call: Call, snapshots: Snapshots, pad_token: PadToken, tally: Tally
) -> Any:
    """The result of a call, after counting what it cut.

    Args:
        method: Takes a stock tokenizer and the call's arguments, and runs the stock code.
    """
    if call.escapes:
        _warn_of_escaped_eos(call, tokenizer.eos_token)
    outcome = _by_encoder(tokenizer, method, call, snapshots, pad_token)
    if outcome is None:
        with snapshots.lock:
            outcome = _by_stock(tokenizer, method, call)
    cut = [row for row, count in enumerate(outcome.tokens_dropped) if count]
    limit = call.truncation(tokenizer)[1] if cut else None
    if cut and call.forbids_cuts:
        problem = (
            f"is {outcome.tokens_dropped[cut[0]]:,} tokens over max_length={limit}, and Truncation('error') forbids "
            "cutting. Raise max_length, or pass truncation=True."
        )
        raise RowError(cut, problem)
    unknown = in_targets = 0
    if snapshots.has_unknown_tokens(tokenizer):
        unknown, in_targets = _unknown_tokens(outcome.result, tokenizer)
        if unknown + in_targets and "overflow_to_sample_mapping" in outcome.result:  # Windows repeat tokens.
            with snapshots.lock:
                unknown, in_targets = _unknown_tokens(_by_stock(tokenizer, method, uncut(call)).result, tokenizer)
    ledger = Ledger(
        rows_in=len(outcome.tokens_in),
        rows_out=outcome.rows_out,
        rows_truncated=len(cut),
        tokens_in=sum(outcome.tokens_in),
        tokens_dropped=sum(outcome.tokens_dropped),
        tokens_unknown=unknown + in_targets,
        target_tokens_in=outcome.of_targets[0],
        target_tokens_dropped=outcome.of_targets[1],
        target_tokens_unknown=in_targets,
    )
    tally.add(ledger, f"To keep more, raise max_length (now {limit}) or pass return_overflowing_tokens=True.")
    return outcome.result


def _unknown_tokens(result: Any, tokenizer: Any) -> tuple[int, int]:
    """How many there are in a result's ids, and in its labels."""
    return unknown_in(result, "input_ids", tokenizer), unknown_in(result, "labels", tokenizer)


def _warn_of_escaped_eos(call: Call, eos: str | None) -> None:
    """Many scripts append EOS to a text as a string, and so do TRL's trainers. Escaped, it would never be trained."""
    given = (call.get(name) for name in ("text", "text_pair", "text_target"))
    texts = (text for each in given for text in (each if isinstance(each, list | tuple) else [each]))
    if eos and any(isinstance(text, str) and text.rstrip().endswith(eos) for text in texts):
        warn(
            f"A text ends in {cite(eos)}, which special_text='escape' reads as ordinary characters. If your code or "
            "a trainer appended it, the model will not learn to stop: use special_text='parse'."
        )


def _by_encoder(
    tokenizer: Any, method: Method, call: Call, snapshots: Snapshots, pad_token: PadToken
) -> Outcome | None:
    is_for_policy = call.cuts_middle or call.escapes
    is_needed = is_for_policy or call.get("return_offsets_mapping") or call.get("return_overflowing_tokens")
    characters = _characters(call)
    if not (is_needed or (hasattr(tokenizer, "backend_tokenizer") and characters > SMALL_BATCH_CHARS)):
        return None
    if (texts := texts_of(call, tokenizer)) is None:
        return None
    # What hfpad's encoder refuses, such as windows over both texts of a pair, stock may well do.
    with contextlib.nullcontext() if is_for_policy else contextlib.suppress(HfpadError):
        if not (is_needed or snapshots.repays(tokenizer, characters)):
            return None
        vocabulary = snapshots.vocabulary(tokenizer, pad_token)
        again = call.changed(text=texts[0], text_pair=(*texts, None)[1], return_tensors=None, verbose=False)
        stock = partial(_as_it_was, vocabulary, tokenizer.padding_side, tokenizer.truncation_side, again)
        return call_encoder(vocabulary, tokenizer, call, texts, stock)
    return None


def _by_stock(tokenizer: Any, method: Method, call: Call) -> Outcome:
    """Sources and targets are two calls to stock as well, but it returns too little of the second to count it."""
    run = partial(call_stock, tokenizer, partial(method, tokenizer))
    if call.get("text_target") is None:
        return run(call)
    targets = run(call.without("text", "text_pair"))
    if call.get("text") is None:
        return targets
    sources = run(call.without("text_target", "text_pair_target", "max_target_length"))
    sources.result["labels"] = targets.result["input_ids"]
    return replace(
        sources,
        tokens_in=_added(sources.tokens_in, targets.tokens_in),
        tokens_dropped=_added(sources.tokens_dropped, targets.tokens_dropped),
        of_targets=(sum(targets.tokens_in), sum(targets.tokens_dropped)),
    )


def _as_it_was(vocabulary: Vocabulary, padding_side: str, truncation_side: str, call: Call) -> Any:
    """Run the stock code on a copy of the tokenizer from the time of the call."""
    tokenizer = copy_tokenizer(vocabulary.tokenizer)
    tokenizer.padding_side, tokenizer.truncation_side = padding_side, truncation_side
    return call_stock(tokenizer, tokenizer, replace(call, cuts_middle=False)).result


def _characters(call: Call) -> int:
    """The size of a batch of plain strings, and 0 for any other input."""
    batches = [texts for texts in (call.get("text"), call.get("text_pair")) if isinstance(texts, list | tuple)]
    return sum(len(text) for texts in batches for text in texts if type(text) is str)


def _added(first: Sequence[int], second: Sequence[int]) -> list[int]:
    return list(map(sum, zip_longest(first, second, fillvalue=0)))
