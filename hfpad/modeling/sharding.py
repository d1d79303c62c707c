"""Running a model that FSDP has sharded outside a training step, and leaving it sharded."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
import transformers

from hfpad import _compat

_held: set[torch.nn.Module] = set()  # The roots that `root_gathered` is keeping whole.


def _is_fsdp1(module: torch.nn.Module) -> bool:
    return hasattr(type(module), "summon_full_params")


def _is_fsdp2(module: torch.nn.Module) -> bool:
    return hasattr(type(module), "unshard")


def has_shards(model: torch.nn.Module) -> bool:
    """Whether its layers gather their weights from other ranks as they run, under FSDP or ZeRO-3."""
    is_fsdp = any(_is_fsdp1(module) or _is_fsdp2(module) for module in model.modules())
    return is_fsdp or transformers.integrations.is_deepspeed_zero3_enabled()


@contextlib.contextmanager
def root_gathered(model: torch.nn.Module) -> Iterator[None]:
    """FSDP gathers the embedding and the head in the outermost `forward`. This is for calls that go around it."""
    if (root := _root_of(model)) is None or root in _held:
        yield
        return
    with contextlib.ExitStack() as undo:
        undo.callback(reshard, model)
        if _is_fsdp1(root):
            undo.enter_context(root.summon_full_params(root, recurse=False, writeback=False))  # type: ignore[operator]
        else:
            _gather_fsdp2(root)
        _held.add(root)
        undo.callback(_held.remove, root)
        yield


def _root_of(model: torch.nn.Module) -> torch.nn.Module | None:
    """The outermost sharded module, if that is the transformers model or a wrapper around it."""
    for module in model.modules():
        if _is_fsdp1(module) or _is_fsdp2(module):
            return module
        if isinstance(module, transformers.PreTrainedModel):
            break
    return None


@torch.no_grad()
def _gather_fsdp2(root: torch.nn.Module) -> None:
    """FSDP 2 takes the first module that is called for its root, for good. So call the real one, with nothing to do."""
    with _compat.overriding(root, forward=lambda input_ids: input_ids):
        root(input_ids=torch.zeros(1, 1, dtype=torch.long))
    root.unshard()  # type: ignore[operator]


def reshard(model: torch.nn.Module) -> None:
    """Free what forward passes have left gathered. FSDP keeps that for a backward pass, which a trial never makes."""
    for module in model.modules():
        if _is_fsdp2(module) and module not in _held:
            module.reshard()  # type: ignore[operator]
        elif _is_fsdp1(module) and module not in _held:
            _compat.reshard_fsdp1(module)
