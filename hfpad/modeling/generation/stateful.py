"""Arguments of `model.generate` that a run changes: logits processors, stopping criteria and a cache."""

from __future__ import annotations

import copy
import gc
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from logging import Logger
from queue import Queue
from threading import Event
from typing import Any

import tokenizers
import torch
import transformers

from hfpad.errors import HfpadError

Processor = Callable[..., torch.Tensor]

_CODE = (type, types.FunctionType, types.BuiltinFunctionType)
_RESOURCES = (torch.nn.Module, torch.nn.Parameter, transformers.PreTrainedTokenizerBase, tokenizers.Tokenizer)
_CHANNELS = (Event, Queue, Logger)
_MOST_BYTES = 2**23  # in a copy, if each prompt of a batch is to have one


class StatefulArguments:
    """Makes copies of them, so that what one prompt leaves in them, such as its length, does not reach the next.

    They are copied together, since a criterion may read what a processor writes. Functions, models, tokenizers, events,
    queues and what Python cannot copy are shared.
    """

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self._given = {
            name: value
            for name, value in arguments.items()
            if isinstance(value, transformers.Cache) or (name in ("logits_processor", "stopping_criteria") and value)
        }

    def fresh(self) -> dict[str, Any]:
        try:
            return copy.deepcopy(self._given, {id(each): each for each, is_shared in self._contents if is_shared})
        except (TypeError, RecursionError, copy.Error) as error:
            problem = f"Each prompt needs its own copy of {' and '.join(self._given)}, and copying fails ({error})"
            raise HfpadError(f"{problem}. Define __deepcopy__, or generate one sequence in a call.") from error

    @cached_property
    def is_large(self) -> bool:
        copied = (each for each, is_shared in self._contents if not is_shared)
        return sum(each.nbytes if torch.is_tensor(each) else sys.getsizeof(each) for each in copied) > _MOST_BYTES

    @cached_property
    def _contents(self) -> list[tuple[Any, bool]]:
        return list(_held_by(self._given))


def _held_by(root: object) -> Iterator[tuple[Any, bool]]:
    """Each object that copying `root` comes to, and whether the copy should share it."""
    waiting, seen = [root], set()
    while waiting:
        if id(each := waiting.pop()) not in seen:
            seen.add(id(each))
            yield each, (is_shared := _is_shared(each))
            waiting += [] if is_shared or torch.is_tensor(each) else gc.get_referents(each)


def _is_shared(value: object) -> bool:
    if isinstance(value, _CODE + _RESOURCES + _CHANNELS):
        return True
    if isinstance(value, torch.Tensor):
        return not value.is_leaf  # torch does not copy a part of a graph.
    try:
        return not (hasattr(value, "__deepcopy__") or value.__reduce_ex__(4))
    except Exception:  # a lock, an open file, a compiled grammar
        return True


class ProcessorPerPrompt:
    """A logits processor for a batch, which shows each prompt's own processor that prompt's rows, without padding.

    Args:
        starts: The column at which each prompt begins.
        width: The column at which new tokens begin.
        eos: A prompt whose rows have all ended is not shown the filler that follows.
    """

    def __init__(self, processors: Sequence[Processor], starts: Sequence[int], width: int, eos: torch.Tensor) -> None:
        self._processors, self._starts, self._width, self._eos = processors, starts, width, eos

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        count = len(self._processors)
        have_ended = torch.isin(ids[:, self._width :], self._eos.to(ids)).any(1).view(count, -1).all(1).tolist()
        prompts = zip(self._processors, self._starts, have_ended, ids.chunk(count), scores.chunk(count), strict=True)
        return torch.cat([own if ended else run(rows[:, start:], own) for run, start, ended, rows, own in prompts])


class IdsWereRead(Exception):
    """A logits processor of the user's looked at padded ids, so prompts must run without padding."""


class _UnreadableIds(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise IdsWereRead


def without_ids(processor: Processor) -> Processor:
    """Wrap a logits processor to raise `IdsWereRead` if it reads the ids. If it does not, padding cannot matter."""
    return lambda ids, scores: processor(ids.as_subclass(_UnreadableIds), scores)
