"""Prompts that are given as token ids."""

from __future__ import annotations

from numbers import Integral, Number
from typing import Any

import numpy as np

from hfpad.arrays.ragged import Array, Ragged
from hfpad.encoding.encoder import Encoder
from hfpad.encoding.engines.base import Tokens
from hfpad.encoding.template import Slot, Template
from hfpad.errors import HfpadError, RowError, cite
from hfpad.planning.cuts import plan_cuts
from hfpad.tasks.base import Rows
from hfpad.tasks.examples import Examples, as_python

_AS_GIVEN = Template((Slot(text=0),))


def holds_numbers(prompts: list[Any]) -> bool:
    """Whether the first list that is not empty begins with a number, and so is meant as ids and not as a chat."""
    return isinstance(next((each[0] for each in prompts if isinstance(each, list | tuple) and each), None), Number)


def without_arrays(prompt: Any) -> Any:
    """An array or a tensor, or a list of their elements, as a list. Anything else stays as it is."""
    [prompt] = as_python([prompt]) if hasattr(prompt, "tolist") else [prompt]
    return as_python(prompt) if isinstance(prompt, list | tuple) and prompt and hasattr(prompt[0], "tolist") else prompt


def refuse_padding(prompts: list[Any], pad_id: int) -> None:
    """Refuse what looks like a padded batch: rows of one length, of which only some begin or end with the pad id."""
    if not all(isinstance(prompt, list | tuple) and len(prompt) == len(prompts[0]) > 0 for prompt in prompts):
        return
    for edge in (0, -1):
        if 0 < len(padded := [row for row, prompt in enumerate(prompts) if prompt[edge] == pad_id]) < len(prompts):
            problem = f"seems to be padded with the id {pad_id}, which would be read as text. Tokenize without padding"
            raise RowError(padded, f"{problem}, or give such rows in a call of their own.", "prompts")


def id_rows(prompts: list[Any], encoder: Encoder) -> Rows:
    """One row for each list of ids, with nothing added. One that is too long is cut, and keeps its special tokens."""
    arrays = Examples({"prompts": prompts}).parse("prompts", _checked)
    ids = Ragged.from_lengths(np.concatenate(arrays), [*map(len, arrays)])
    plan = plan_cuts([ids.lengths], encoder.budget(_AS_GIVEN), encoder.policy.truncation)
    encoded = encoder.encode(Tokens(ids), plan=plan, template=_AS_GIVEN)
    slots, cut = encoder.vocabulary.template(1).slots, encoded.input_ids
    for edge in (0, -1):  # where the tokenizer puts a BOS or an EOS
        for row in np.flatnonzero((cut.lengths < ids.lengths) & (cut.lengths > 1)):
            if ids[row][edge] == slots[edge].token_id:
                cut[row][edge] = ids[row][edge]
    return Rows(plan.source, {"input_ids": cut}, encoded.costs())


def _is_id(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and 0 <= int(value) < 2**31


def _checked(prompt: Any) -> Array:
    if not isinstance(prompt, list | tuple) or not prompt:
        raise HfpadError(f"is {cite(prompt)}. Where prompts are token ids, each must be a list of one or more.")
    if wrong := [value for value in prompt if not _is_id(value)]:
        raise HfpadError(f"holds {cite(wrong[0])}, which is not a token id. Give whole numbers from 0 up.")
    return np.array(prompt, np.int32)
