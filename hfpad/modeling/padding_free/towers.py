"""Running a vision or audio tower once for each distinct item of a batch."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import MethodType
from typing import Any

import numpy as np
import torch

from hfpad.arrays.ragged import Array, Ragged
from hfpad.modeling.compiling import uncompiled
from hfpad.modeling.memory import is_out_of_memory
from hfpad.modeling.threads import lent, variable_set

KINDS = ("image", "video", "audio")

_SAMPLED_VALUES = 64  # of an item, to tell most items apart without comparing them whole


@dataclass(frozen=True, eq=False)
class TowerLog:
    """What the towers of one backbone did in a forward pass.

    Attributes:
        sources: For each kind, and each token that its tower made, a number for the item. Equal items have one.
    """

    backbone: torch.nn.Module
    sources: dict[str, Array] = field(default_factory=dict)


tower_log: ContextVar[TowerLog | None] = ContextVar("hfpad_tower_log", default=None)
"""Set for the forward pass in progress, if it is to compute equal items once."""


class OnceTower:
    """Stands in for a backbone's `get_image_features`, or that of another kind.

        pixels  A B A A   ->   tower(A B)   ->   features  a b a a

    Items are equal if all their tensors are. The tower shows what an item is by giving features for each.
    """

    def __init__(self, backbone: torch.nn.Module, kind: str) -> None:
        self._backbone, self._kind, self._name = backbone, kind, f"get_{kind}_features"
        self._takes_subsets = True

    @classmethod
    def of(cls, backbone: torch.nn.Module) -> list[OnceTower]:
        return [cls(backbone, kind) for kind in KINDS if hasattr(type(backbone), f"get_{kind}_features")]

    @property
    def __signature__(self) -> inspect.Signature:
        """`generate` reads from it which inputs are the tower's."""
        return inspect.signature(MethodType(getattr(type(self._backbone), self._name), self._backbone))

    def install(self) -> None:
        vars(self._backbone).setdefault(self._name, self)

    def remove(self) -> None:
        if vars(self._backbone).get(self._name) is self:
            del vars(self._backbone)[self._name]

    @uncompiled
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        log, given = tower_log.get(), dict[Any, Any]([*enumerate(args), *kwargs.items()])
        backbone = log.backbone if log and type(log.backbone) is type(self._backbone) else self._backbone

        def run(changed: Mapping[Any, Any]) -> Any:
            values = {**given, **changed}
            return getattr(type(backbone), self._name)(backbone, *map(values.pop, range(len(args))), **values)

        if log is None or not self._takes_subsets or (items := _items_in(given)) is None:
            return run({})
        firsts, numbers = np.unique(_first_equals(items), return_inverse=True)
        is_tiled = next(iter(items.values()))[0].ndim <= 4
        if len(firsts) == len(numbers):
            return run({})
        try:
            output = run({key: torch.cat([parts[first] for first in firsts]) for key, parts in items.items()})
            tokens = _token_counts(output, len(firsts), is_tiled=is_tiled)
        except (RuntimeError, ValueError, IndexError) as error:
            if is_out_of_memory(error):
                raise
            tokens = None
        if tokens is None:
            self._takes_subsets = False
            return run({})
        for name in list(output):
            output[name] = _repeated(output[name], numbers, tokens)
        log.sources[self._kind] = numbers.repeat(tokens[numbers])
        return output


@contextlib.contextmanager
def items_once(backbone: torch.nn.Module) -> Iterator[None]:
    """For a while, equal items in this thread's calls go through their tower once."""

    @contextlib.contextmanager
    def installed() -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for tower in OnceTower.of(backbone):
                tower.install()
                undo.callback(tower.remove)
            yield

    with lent((backbone, "towers"), installed()), variable_set(tower_log, TowerLog(backbone)):
        yield


def _items_in(given: Mapping[Any, Any]) -> dict[Any, Sequence[torch.Tensor]] | None:
    """Each tensor, split by item: into its entries, or into as many patches as a grid says. None if one cannot be."""
    tensors = {key: value for key, value in given.items() if torch.is_tensor(value) and value.ndim}
    has_lists = any(isinstance(value, list | tuple) and "layer" not in str(key) for key, value in given.items())
    if has_lists or (count := min(map(len, tensors.values()), default=0)) < 2:
        return None
    grids = (each for each in tensors.values() if each.shape == (count, 3) and not each.is_floating_point())
    patches = next((grid.prod(1).tolist() for grid in grids), [])
    if any(len(each) not in (count, sum(patches)) for each in tensors.values()):
        return None
    return {key: each.split(1 if len(each) == count else patches) for key, each in tensors.items()}


def _first_equals(items: Mapping[Any, Sequence[torch.Tensor]]) -> list[int]:
    """For each item, the first that equals it."""
    by_item = list(zip(*items.values(), strict=True))
    samples = [parts[0].flatten()[:: parts[0].numel() // _SAMPLED_VALUES + 1] for parts in by_item]
    marks = torch.stack([sample.double().sum() for sample in samples]).tolist()
    seen: dict[float, list[int]] = {}
    firsts = []
    for number, (mark, parts) in enumerate(zip(marks, by_item, strict=True)):
        alike = seen.setdefault(mark, [])
        firsts.append(next((other for other in alike if all(map(torch.equal, parts, by_item[other]))), number))
        alike += [number] * (firsts[-1] == number)
    return firsts


def _token_counts(output: Any, count: int, *, is_tiled: bool) -> Array | None:
    """How many tokens a tower made of each of so many items, or None if its output is not by item.

    Args:
        is_tiled: Whether an entry of its input is no more than one image, so that one of a stacked output is its own.
    """
    features = output.get("pooler_output") if isinstance(output, Mapping) else None
    if torch.is_tensor(features) and not (is_tiled and features.ndim == 3 and features.shape[1] > 1):
        return None
    return None if features is None or len(features) != count else np.array([f.shape[:-1].numel() for f in features])


def _repeated(value: Any, numbers: Array, tokens: Array) -> Any:
    """A part of the output for the distinct items, as it would be for all."""
    if isinstance(value, list | tuple):
        counts = [each.shape[:-1].numel() if torch.is_tensor(each) else None for each in value]
        is_by_item = counts == tokens.tolist()
        return type(value)(
            [value[n] for n in numbers] if is_by_item else [_repeated(v, numbers, tokens) for v in value]
        )
    if not torch.is_tensor(value) or not value.ndim or len(value) not in (len(tokens), tokens.sum()):
        return value
    by_token = Ragged.from_lengths(np.arange(tokens.sum()), tokens)
    places = numbers if len(value) == len(tokens) else by_token.take(numbers).values
    return value.index_select(0, torch.from_numpy(places).to(value.device))
