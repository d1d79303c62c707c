"""Keeping only a share of the windows that hold no target, which in long documents are most of them."""

from __future__ import annotations

import hashlib
import numbers
import re
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from hfpad.arrays.ragged import Array, Ragged
from hfpad.errors import HfpadError, cite
from hfpad.tasks.base import Rows, Task

T = TypeVar("T", bound=Task)


def checked_share(share: object) -> float:
    """The `keep_empty` that a user gave."""
    if isinstance(share, bool) or not isinstance(share, numbers.Real) or not 0 <= float(share) <= 1:
        raise HfpadError(f"keep_empty must be a share from 0 to 1, not {cite(share)}.")
    return float(share)


def thins_windows(task: Task) -> bool:
    return getattr(task, "keep_empty", 1) < 1


def for_split_named(task: T, name: str) -> T:
    """The task for a split of this name. Only one for training, or a dataset that has no name, may lose windows."""
    whole: dict[str, Any] = {"keep_empty": 1.0}
    is_training = not name or re.search("(?<![a-z])train", str(name).lower())
    return replace(task, **whole) if thins_windows(task) and not is_training else task


def thinned(rows: Rows, has_target: Array, share: float, seed: int) -> Rows:
    """The rows that have a target, and a share of the others. An example that would have no row keeps one.

    A window's lot is a hash of its ids, so it does not depend on the block or the process that it is made in.
    """
    if share == 1:
        return rows
    ids, lots = rows.input_ids, np.full(len(has_target), -1.0)
    for row in np.flatnonzero(~has_target).tolist():
        digest = hashlib.blake2b(f"{seed} ".encode() + ids[row].astype("<i4").tobytes(), digest_size=6).digest()
        lots[row] = int.from_bytes(digest, "big") / 2**48
    is_kept, order = lots < share, np.lexsort((lots, rows.source))
    is_kept[order[np.diff(rows.source, prepend=-1) > 0]] = True
    left_out = np.bincount(rows.source[~is_kept], minlength=len(rows.costs.tokens_in))
    return replace(take_rows(rows, np.flatnonzero(is_kept)), costs=replace(rows.costs, windows_left_out=left_out))


def take_rows(rows: Rows, chosen: Array) -> Rows:
    """Some of the rows, which may repeat."""
    columns: dict[str, Any] = dict(rows.columns)
    taken = {name: each.take(chosen) if isinstance(each, Ragged) else each[chosen] for name, each in columns.items()}
    return replace(rows, source=rows.source[chosen], columns=taken)
