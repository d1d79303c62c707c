"""A call that hfpad's encoder runs, with the result in the stock form.

That is faster on large batches, has right offsets and windows where `tokenizers` has not, and can do what only a
policy asks for: cut out the middle, and escape control tokens.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
import transformers

from hfpad import _compat
from hfpad.arrays.convert import TENSOR_KINDS, convert
from hfpad.arrays.ragged import Array, Ragged, real_cells
from hfpad.auto.calls import Call, has_stock_methods
from hfpad.auto.look_ups import LazyEncoding, LookUps
from hfpad.auto.stock_call import Outcome
from hfpad.encoding.encoder import Encoded
from hfpad.encoding.engines.copies import is_sampled
from hfpad.encoding.template import Template
from hfpad.encoding.texts import is_text
from hfpad.encoding.vocabulary import Vocabulary
from hfpad.errors import HfpadError
from hfpad.planning.cuts import plan_cuts
from hfpad.policies import Truncation, Windows

_OF_ANY_TOKENIZER = {
    *("text", "text_pair", "add_special_tokens", "truncation", "max_length", "verbose", "return_tensors", "padding"),
    *("pad_to_multiple_of", "padding_side", "return_token_type_ids", "return_attention_mask"),
    "return_special_tokens_mask",
}
_OF_FAST_TOKENIZERS = {*_OF_ANY_TOKENIZER, "return_offsets_mapping", "return_overflowing_tokens", "return_length"}
_PADDINGS = (True, False, "longest", "max_length", "do_not_pad")


def texts_of(call: Call, tokenizer: Any) -> list[list[str]] | None:
    """The first and second texts of a call. None if it has an input or a keyword that is left to the stock code."""
    is_fast = isinstance(tokenizer, transformers.PreTrainedTokenizerFast)
    base = transformers.PreTrainedTokenizerFast if is_fast else transformers.PreTrainedTokenizer
    known = _OF_FAST_TOKENIZERS if is_fast else _OF_ANY_TOKENIZER
    others = {name for name, value in call.arguments.items() if name not in known and value not in (None, False)}
    others -= {"stride"} if call.get("return_overflowing_tokens") else set()
    others -= {"split_special_tokens"} if call.escapes else set()
    if others or call.get("return_tensors") not in TENSOR_KINDS or call.get("padding", False) not in _PADDINGS:
        return None
    if call.get("split_special_tokens") is False and tokenizer.split_special_tokens:
        return None
    if not has_stock_methods(tokenizer, base, *_compat.ENCODE_METHODS) or (is_fast and is_sampled(tokenizer)):
        return None

    first, second = call.get("text"), call.get("text_pair")
    if isinstance(first, str):
        first, second = [first], None if second is None or (is_fast and second == "") else [second]
    columns = [first] if second is None else [first, second]
    is_plain = all(isinstance(texts, list | tuple) and len(texts) == len(first) > 0 for texts in columns)
    return [list(texts) for texts in columns] if is_plain and all(all(map(is_text, each)) for each in columns) else None


def call_encoder(
    vocabulary: Vocabulary, tokenizer: Any, call: Call, texts: list[list[str]], stock: Callable[[], Any]
) -> Outcome | None:
    """Encode a call's texts. None where stock would give ragged arrays or an error of its own.

    Args:
        tokenizer: The stock tokenizer, for its sides and its pad token as they are now.
        stock: Runs the same call through the stock code, if the result is asked for a look-up.
    """
    encoded = _encode(vocabulary, tokenizer, call, texts)
    columns, lengths = _columns(encoded, tokenizer, call), encoded.input_ids.lengths
    kind, width = call.get("return_tensors"), call.width(tokenizer, int(lengths.max()))
    side = call.get("padding_side") or tokenizer.padding_side
    if width is None and kind is not None:
        width = int(lengths.min())
    if width is not None:
        limit, multiple = call.truncation(tokenizer)[1], call.get("pad_to_multiple_of")
        is_refused = side not in ("left", "right") or tokenizer.pad_token_id is None or (limit or 0) % (multiple or 1)
        if is_refused or width < max(lengths.max(), 1):
            return None

    cells = None if width is None else real_cells(lengths, width, side)
    data = {name: _output(values, cells, fill, kind) for name, (values, fill) in columns.items()}
    if call.get("return_length"):
        data["length"] = convert(lengths if width is None else np.full_like(lengths, width), kind)
    if call.get("return_overflowing_tokens"):
        data["overflow_to_sample_mapping"] = convert(encoded.plan.source, kind)
    elif isinstance(call.get("text"), str) and kind is None:
        data = {name: values if name == "length" else values[0] for name, values in data.items()}

    result: Any = transformers.BatchEncoding(data)
    if vocabulary.engine.has_offsets:
        result = LazyEncoding(data, LookUps(encoded, cells, stock))
    costs = encoded.costs()
    return Outcome(result, len(lengths), costs.tokens_in.tolist(), costs.tokens_dropped.tolist())


def _encode(vocabulary: Vocabulary, tokenizer: Any, call: Call, texts: list[list[str]]) -> Encoded:
    template = vocabulary.template(len(texts))
    if not call.get("add_special_tokens", True):
        template = Template(tuple(slot for slot in template.slots if slot.text is not None))
    strategy, limit = call.truncation(tokenizer)
    room = None if limit is None else limit - template.special_count
    windows = Windows(call.get("stride", 0)) if call.get("return_overflowing_tokens") and room is not None else None
    if room is not None and room <= (windows.stride if windows else 0):
        raise HfpadError(f"max_length={limit} leaves no room for text beside the special tokens and the stride.")
    side = "middle" if call.cuts_middle and windows is None else tokenizer.truncation_side
    truncation = Truncation.from_dict({"strategy": strategy or "longest_first", "side": side})

    spans = bool(call.get("return_offsets_mapping"))
    tokens = [vocabulary.tokenize(each, escape=call.escapes, spans=spans) for each in texts]
    lengths = [each.ids.lengths for each in tokens]
    plan = plan_cuts(lengths, room, truncation, windows, ties_to_first=vocabulary.engine.ties_to_first)
    return Encoded(tokens, plan, template.lay_out([each.ids for each in tokens], plan), has_type_ids=False)


def _columns(encoded: Encoded, tokenizer: Any, call: Call) -> dict[str, tuple[Ragged, int]]:
    """The columns that the call asks for, in stock's order, each with its fill."""

    def is_wanted(name: str) -> bool:
        asked = call.get(f"return_{name}")
        return name in tokenizer.model_input_names if asked is None else asked

    ids, layout = encoded.input_ids, encoded.layout
    columns = {"input_ids": (ids, tokenizer.pad_token_id)}
    if is_wanted("token_type_ids"):
        columns["token_type_ids"] = layout.token_type_ids(), tokenizer.pad_token_type_id
    if is_wanted("attention_mask"):
        columns["attention_mask"] = ids.like(np.ones(len(ids.values), np.int8)), 0
    if call.get("return_special_tokens_mask"):
        columns["special_tokens_mask"] = ids.like((layout.sequence_ids().values < 0).astype(np.int8)), 1
    if call.get("return_offsets_mapping"):
        columns["offset_mapping"] = encoded.offset_mapping(), 0
    return columns


def _output(values: Ragged, cells: Array | None, fill: int, kind: Any) -> Any:
    if cells is not None:
        padded = values.padded(cells, fill, np.int64)
        if kind is not None or padded.ndim == 2:
            return convert(padded, kind)
        values = Ragged.from_lengths(padded.reshape(-1, 2), [cells.shape[1]] * len(cells))
    if values.values.ndim == 1:
        return values.tolist()
    spans = list(zip(*values.values.T.tolist(), strict=True))  # As tuples.
    return [spans[start:stop] for start, stop in pairwise(values.offsets.tolist())]
