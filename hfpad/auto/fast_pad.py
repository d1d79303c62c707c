"""`tokenizer.pad` straight into arrays, for the batches that stock collators hand it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import transformers

from hfpad import _compat
from hfpad.arrays.convert import convert, flatten
from hfpad.arrays.ragged import Array, Ragged, real_cells
from hfpad.auto.calls import Call, has_stock_methods
from hfpad.data.foreign_rows import LABEL_COLUMNS
from hfpad.errors import HfpadError, warn
from hfpad.schema import IGNORE


def columns_of(features: Any) -> Any:
    """A list of rows as a column for each key of the first. Anything else stays as it is."""
    if isinstance(features, list | tuple) and features and isinstance(features[0], Mapping):
        return {name: [row[name] for row in features] for name in features[0]}
    return features


def lengths_of(columns: Any, tokenizer: Any) -> list[int] | None:
    """The lengths of the rows of a batch. None if this is one row, or nothing that stock can pad."""
    try:
        return list(map(len, columns[tokenizer.model_input_names[0]])) or None
    except (KeyError, TypeError):
        return None


def check_eos_is_trained(columns: Any, tokenizer: Any, *, warns: bool) -> None:
    """For rows that are about to be padded with EOS, though nobody chose that.

    Stock's language-model collator masks labels by id, so it is refused rows that hold an EOS. With `warns`, any other
    caller gets a warning, as it may do the same.
    """
    is_refused = _is_called_by_causal_collator()
    if not (is_refused or warns) or not lengths_of(columns, tokenizer):
        return
    if any(tokenizer.eos_token_id in row for row in columns[tokenizer.model_input_names[0]]):
        problem = (
            f"This tokenizer has no pad token, so hfpad pads with {tokenizer.eos_token!r}, which these rows hold too. "
            "A collator that masks labels by id, as DataCollatorForLanguageModeling does, then never trains it. Use "
            "hfpad.Collator(tok, task='causal_lm'), or set tok.pad_token."
        )
        if is_refused:
            raise HfpadError(problem)
        if not columns.keys() & set(LABEL_COLUMNS):
            warn(problem)


def _is_called_by_causal_collator() -> bool:
    """`pad` gets the same arguments from every collator, so only the stack tells."""
    for _, variables in _compat.callers("torch_call", "numpy_call"):
        if (collator := variables.get("self")) is not None:
            return isinstance(collator, transformers.DataCollatorForLanguageModeling) and not collator.mlm
    return False


def pad_to_tensors(tokenizer: Any, columns: Mapping[str, Any], call: Call, *, pads_labels: bool) -> Any:
    """Pad a batch as stock does. None for whatever is unusual, which stock then pads or refuses in its own way.

    Args:
        pads_labels: Also pad `labels` that have an integer for each token, with -100. Stock fails on those.
    """
    kind, pad_id = call.get("return_tensors"), tokenizer.pad_token_id
    side = call.get("padding_side") or tokenizer.padding_side
    if kind not in ("pt", "np") or side not in ("left", "right") or pad_id is None:
        return None
    has_mask = call.get("return_attention_mask") or (
        call.get("return_attention_mask") is None and "attention_mask" in tokenizer.model_input_names
    )
    if not has_mask or not has_stock_methods(tokenizer, transformers.PreTrainedTokenizerBase, *_compat.PAD_METHODS):
        return None
    lengths = lengths_of(columns, tokenizer)
    width = lengths and call.width(tokenizer, max(lengths))
    if not lengths or not width or width < max(lengths) or any(len(rows) != len(lengths) for rows in columns.values()):
        return None

    fills = {
        tokenizer.model_input_names[0]: pad_id,
        "attention_mask": 0,
        "token_type_ids": tokenizer.pad_token_type_id,
        "special_tokens_mask": 1,
    }
    # Stock turns every column into lists if the ids come as arrays, and so float64 into float32.
    as_lists = list if isinstance(columns[next(iter(fills))][0], list | tuple) else transformers.utils.to_py_obj
    sizes = np.array(lengths)
    cells, batch = real_cells(sizes, width, side), transformers.BatchEncoding()
    for name, rows in columns.items():
        padded: Array | None = None
        if name == "attention_mask" and _is_all_ones(rows, lengths):
            padded = cells.astype(np.int64)
        elif name in fills or (name == "labels" and pads_labels and side == "right"):
            if (values := _integers(rows, lengths)) is not None:
                padded = Ragged.from_lengths(values, sizes).padded(cells, fills.get(name, IGNORE), np.int64)
            elif name in fills:
                return None
        elif set(map(type, rows)) == {int}:
            padded = np.array(rows, np.int64)
        batch[name] = as_lists(rows) if padded is None else convert(padded, kind)
    if "attention_mask" not in batch:
        batch["attention_mask"] = convert(cells.astype(np.int64), kind)
    return batch.convert_to_tensors(kind)


def _is_all_ones(rows: Sequence[Any], lengths: Sequence[int]) -> bool:
    return all(type(row) is list and len(row) == row.count(1) == size for row, size in zip(rows, lengths, strict=True))


def _integers(rows: Sequence[Any], lengths: list[int]) -> Any:
    """The values of rows that have one integer for each token, or else None."""
    try:
        values = flatten(rows) if list(map(len, rows)) == lengths else None
    except (TypeError, ValueError):
        return None
    return values if values is not None and values.ndim == 1 and values.dtype.kind == "i" else None
