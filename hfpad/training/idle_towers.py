"""Keeping a rank whose batch has no image or clip in step with the ranks whose batches have some.

DDP waits for a gradient of every weight, and FSDP for every rank to gather each layer. So on such a rank the tower runs
on a sample, at the point where it would have run, and its output is added to the text's embeddings times zero.
"""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import transformers
from torch.nn.parallel import DistributedDataParallel

from hfpad.encoding.holder import setup_of
from hfpad.modeling.compiling import uncompiled
from hfpad.modeling.facts.backbone import inner_decoder, module_under_head
from hfpad.modeling.facts.model_facts import find_model, unwrap
from hfpad.modeling.model_state import on_device_of
from hfpad.training.collators import collators_tokenizer
from hfpad.training.ranks import is_sharded


class _Merged(Exception):
    """Ends a backbone's pass at its decoder, and carries that one's arguments."""


class IdleTowers(transformers.TrainerCallback):
    """Runs the towers that a batch leaves idle, where other ranks would wait for them."""

    def __init__(self, trainer: transformers.Trainer) -> None:
        self._trainer = trainer
        self._has_seen_media = False

    @classmethod
    def of(cls, trainer: transformers.Trainer) -> IdleTowers | None:
        """One for a Trainer with several ranks and a `PolicyProcessor`."""
        tok = collators_tokenizer(trainer)
        has_media = tok is not None and setup_of(tok, "Trainer").vocabulary.processing is not None
        return cls(trainer) if has_media and trainer.args.world_size > 1 else None

    @contextlib.contextmanager
    def running(self, batch: Mapping[str, Any], *, is_training: bool) -> Iterator[None]:
        """Around a forward pass."""
        samples = self._trainer.data_collator.setup.vocabulary.processing.sample_inputs()
        idle = [inputs for inputs in samples if batch.get(_features_key(inputs)) is None]
        self._has_seen_media |= len(idle) < len(samples) and is_training
        is_awaited = is_sharded(self._trainer) or (is_training and self._awaited_weights())
        if not idle or not is_awaited or (decoder := self._decoder) is None:
            yield
            return
        hook = uncompiled(_TowerHook(module_under_head(self._trainer.model), idle))
        with decoder.register_forward_pre_hook(hook, prepend=True, with_kwargs=True):
            yield

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """After a step with no media on any rank, the towers have no gradient, so that no momentum moves them."""
        has_seen, self._has_seen_media = torch.tensor(float(self._has_seen_media), device=args.device), False
        if (weights := self._awaited_weights()) and not self._trainer.accelerator.reduce(has_seen, "sum"):
            for weight in weights:
                weight.grad = None

    @property
    def _decoder(self) -> Any | None:
        return find_model(self._trainer.model) and inner_decoder(module_under_head(self._trainer.model))

    def _awaited_weights(self) -> list[torch.Tensor]:
        """The towers' trained weights, under a DDP that waits for them.

        One that looks for unused weights does so only once some weight has got a gradient.
        """
        trainer, wrapper = self._trainer, self._trainer.model_wrapped
        wrappers = [each for each in (wrapper, *wrapper.children()) if isinstance(each, DistributedDataParallel)]
        if not wrappers or (all(each.find_unused_parameters for each in wrappers) and not trains_only_towers(trainer)):
            return []
        return _tower_weights(trainer.model)


def trains_only_towers(trainer: transformers.Trainer) -> bool:
    """Whether no weight that text goes through is trained, as when a projector is aligned."""
    trained = sum(each.requires_grad for each in trainer.model.parameters())
    return 0 < trained == len(_tower_weights(trainer.model))


def _tower_weights(wrapper: torch.nn.Module) -> list[torch.Tensor]:
    """The trained weights of a backbone that are not its decoder's."""
    if not (decoder := find_model(wrapper) and inner_decoder(module_under_head(wrapper))):
        return []
    model = unwrap(wrapper)
    of_text = {*decoder.parameters(), *(model.get_output_embeddings() or decoder).parameters()}
    return [each for each in module_under_head(model).parameters() if each.requires_grad and each not in of_text]


class _TowerHook:
    """Before the decoder: run the backbone on each sample as far as this same decoder, and tie that into the graph."""

    def __init__(self, backbone: torch.nn.Module, samples: Sequence[Mapping[str, Any]]) -> None:
        self._backbone, self._samples = backbone, samples
        self._is_in_sample = False

    def __call__(self, decoder: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._is_in_sample:
            raise _Merged(kwargs)
        # In a context of its own, a sample is no part of the flat row that may be running.
        merged = [contextvars.Context().run(self._merged, sample) for sample in self._samples]
        zero = sum(tensor.float().mul(0).sum() for each in merged for tensor in _with_gradients(each))
        embeddings = kwargs["inputs_embeds"]
        return args, {**kwargs, "inputs_embeds": embeddings + torch.as_tensor(zero).to(embeddings)}

    def _merged(self, sample: Mapping[str, Any]) -> Any:
        self._is_in_sample = True
        try:
            type(self._backbone).forward(self._backbone, **on_device_of(self._backbone, sample))
        except _Merged as merged:
            return merged.args[0]
        finally:
            self._is_in_sample = False


def _features_key(inputs: Mapping[str, Any]) -> str:
    return next(name for name, value in inputs.items() if torch.is_tensor(value) and value.is_floating_point())


def _with_gradients(value: Any) -> Iterator[torch.Tensor]:
    if torch.is_tensor(value) and value.requires_grad:
        yield value
    for part in value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ():
        yield from _with_gradients(part)
