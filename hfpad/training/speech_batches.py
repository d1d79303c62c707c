"""Training a speech model under any collator, so that each clip gets what it gets alone."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial, wraps
from typing import Any

import numpy as np
import torch

from hfpad import _compat
from hfpad._compat import overriding
from hfpad.batches.layout import BatchLayout
from hfpad.collating.columns import is_sequence
from hfpad.errors import HfpadError
from hfpad.loading.indexed import Collate
from hfpad.modeling.facts.heads import ctc_reduction, end_in_blanks, without_start_token
from hfpad.modeling.facts.input_names import takes
from hfpad.modeling.facts.model_facts import find_model, unwrap
from hfpad.modeling.facts.structure import PADDED_FRAMES, SPEECH_INPUTS, normalizes_over_time
from hfpad.modeling.model_state import input_device
from hfpad.modeling.probes.speech import Forward, Inputs, PaddedClips, first_output
from hfpad.schema import IGNORE, Schema
from hfpad.training.collators import main_input_of
from hfpad.training.objective import Objective
from hfpad.training.terms import Targets


def _collate_clips(collate: Collate, name: str, side: str, start_token: int | None, rows: Sequence[Inputs]) -> Any:
    """Collate, then add a mask for the frames in `name`, padded on `side`, and take the start token off the labels."""
    clips: list[Any] = [row.get(name) for row in rows]  # before the collator, which may change the rows
    batch: Any = collate(rows)
    frames, labels = batch.get(name), batch.get("labels")
    if "attention_mask" not in batch and torch.is_tensor(frames) and _has_time_second(frames, clips):
        is_real = BatchLayout.padded([*map(len, clips)], width=frames.shape[1], side=side).is_real
        if not is_real.all():
            batch["attention_mask"] = torch.from_numpy(is_real).long()
    is_shifted = torch.is_tensor(labels) and labels.ndim == 2 and "decoder_input_ids" not in batch
    if is_shifted and start_token is not None:
        batch["labels"] = without_start_token(labels, start_token)
    return batch


def _has_time_second(frames: torch.Tensor, clips: Sequence[Any]) -> bool:
    """Whether a batch's frames are these clips, padded along their first axis."""
    if len(frames) != len(clips) or not all(is_sequence(clip) and len(clip) for clip in clips):
        return False
    return torch.as_tensor(clips[0][0]).shape == frames.shape[2:]


class Speech:
    """A Trainer's speech model, or a module that holds one. It is tried at its first padded batch.

    Args:
        may_split: Whether a batch may be run in parts. Under FSDP and DeepSpeed all ranks must run the model equally
            often, and `DataParallel` runs copies of it.
    """

    def __init__(self, model: torch.nn.Module, *, may_split: bool) -> None:
        inner = unwrap(model)
        self._model, self._may_split, self._name = model, may_split, main_input_of(model)
        self._reduction = ctc_reduction(inner)
        self._count_frames = _compat.frame_counter(inner) if self._reduction else None
        self._start_token = getattr(inner.config, "decoder_start_token_id", None) if inner.can_generate() else None
        self._hides_padding: bool | None = None
        self.blank = inner.config.pad_token_id if self._reduction else None

    @classmethod
    def of(cls, model: torch.nn.Module, *, may_split: bool) -> Speech | None:
        is_speech = find_model(model) is not None and main_input_of(model) in SPEECH_INPUTS
        return cls(model, may_split=may_split) if is_speech else None

    def collator(self, collate: Collate, extractor: Any) -> Collate:
        side = getattr(extractor, "padding_side", "right")
        return partial(_collate_clips, collate, self._name, side, self._start_token)

    def unpadded(self, batch: Inputs, head: Schema) -> contextlib.AbstractContextManager[None]:
        """For a step, keep this batch's padding from the model's answers."""
        is_padded, forward = PaddedClips.find(batch, self._name) is not None, self._model.forward
        if not is_padded or not self._may_split:
            if is_padded and normalizes_over_time(self._model):
                raise HfpadError(f"{PADDED_FRAMES} Use plain DDP, or else batches of one row.")
            return contextlib.nullcontext()

        @wraps(forward)
        def unpadded_forward(*args: Any, **inputs: Any) -> Any:
            inputs.update(zip(inspect.signature(forward).parameters, args, strict=False))
            clips = PaddedClips.find({"attention_mask": batch["attention_mask"].to(device), **inputs}, self._name)
            return forward(**inputs) if clips is None else self._run(forward, clips, objective)

        device, objective = (
            input_device(self._model),
            Objective(Targets(head), "sum" if self._reduction == "sum" else "mean"),
        )
        return overriding(self._model, forward=unpadded_forward)

    def _run(self, forward: Forward, clips: PaddedClips, objective: Objective) -> Any:
        """Run the batch whole if its mask hides the padding, and otherwise once for each length in it."""
        if self._hides_padding is None:
            can_be_cut = not self._reduction or self._count_frames is not None
            self._hides_padding = can_be_cut and clips.is_padding_hidden(self._model, forward)
        if self._hides_padding and clips.is_real[:, 0].all():
            return forward(**clips.inputs)
        layout = clips.layout
        groups = [np.flatnonzero(layout.lengths == length).tolist() for length in np.unique(layout.lengths)]
        parts, left_out = clips.split(groups), () if takes(forward, "attention_mask") else ("attention_mask",)

        def join(values: Sequence[torch.Tensor]) -> torch.Tensor:
            if values[0].ndim:
                return layout.join(values, groups, per="row", fill=IGNORE if self._reduction else 0)
            return objective.joined(values, [*map(objective.weight, parts)])

        return _zipped(join, [forward(**{key: part[key] for key in part if key not in left_out}) for part in parts])

    def check_generation(self, batch: Inputs) -> None:
        """`generate` calls the encoder itself, on the whole batch."""
        if PaddedClips.find(batch, self._name) is not None and normalizes_over_time(self._model):
            raise HfpadError(f"{PADDED_FRAMES} For predict_with_generate, use batches of one row.")

    def cut(self, predictions: Any, batch: Inputs) -> None:
        """End each row of a CTC head's logits where its clip ends, in place."""
        logits, clips = first_output(predictions), PaddedClips.find(batch, self._name)
        if logits is None or logits.ndim != 3 or clips is None:
            return
        if self._count_frames is not None:
            frames = self._count_frames(clips.lengths).to(logits.device)
            logits[torch.arange(logits.shape[1], device=logits.device) >= frames[:, None]] = IGNORE
        end_in_blanks(logits, self.blank)


def _zipped(join: Callable[[Sequence[torch.Tensor]], torch.Tensor], outputs: Sequence[Any]) -> Any:
    """Several outputs of a model as one, tensor by tensor. A cache becomes None."""
    if isinstance(first := outputs[0], Mapping):
        return type(first)(**{key: _zipped(join, [output[key] for output in outputs]) for key in first})
    if isinstance(first, tuple):  # LayerDrop may leave some shorter.
        return tuple(_zipped(join, each) for each in zip(*outputs, strict=False))
    return join(outputs) if torch.is_tensor(first) else None
