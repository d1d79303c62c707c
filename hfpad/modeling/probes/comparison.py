"""Run rows alone and in a batch, and measure how far the answers differ."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from hfpad.modeling.model_state import (
    TOLERANCE,
    TOLERANCE_IN_HALF_PRECISION,
    Switches,
    input_device,
    magnitude,
    on_trial,
    random_state_kept,
    relative_error,
    unnoticed,
)

Inputs = Mapping[str, torch.Tensor]

_TOLERANCE_ON_A_CPU = 3e-4  # Other devices may multiply float32 with fewer bits.
_FEW_VALUES = 100  # With fewer, such as a classifier's logits, rounding errors do not average out.
_MOST_FEATURES = 2048  # Of a large vocabulary's logits, a sample is enough.
_MASKED = -1e4  # A logit below this stands for minus infinity, and would drown all others.


class Comparison:
    """What a model makes of some rows alone, to compare batches of the same rows with. Make it with `compared`.

    Attributes:
        tolerance: The largest difference that rounding explains, in the precision that the model was seen to run in.
    """

    def __init__(self, model: Any, run: Callable[[Inputs], Any], rows: Sequence[Inputs], switches: Switches) -> None:
        self._run, self._device, self._switches = run, input_device(model), switches
        with dtypes_seen(model) as dtypes:
            first = self._answer(rows[0])
        self._alone = [answer[0] for answer in (first, *map(self._answer, rows[1:]))]
        self._scale = magnitude(torch.cat([answer.flatten() for answer in self._alone]))

        # An answer for each token may follow some columns that the model added, as for a learned prompt.
        lengths = [row["input_ids"].shape[-1] for row in rows]
        added = {len(answer) - length for answer, length in zip(self._alone, lengths, strict=True) if answer.ndim}
        self._added_columns = added.pop() if len(added) == 1 and min(added) >= 0 else None

        self.tolerance = tolerance_for(self._device, dtypes, sum(answer.numel() for answer in self._alone))

    @property
    def is_finite(self) -> bool:
        """Whether the rows alone gave numbers. If not, nothing can be learned about batches."""
        return math.isfinite(self._scale)

    @property
    def spread(self) -> float:
        """How far the first and last rows' answers lie apart. A head of zeros has none, and hides every fault."""
        first, last = self._alone[0].flatten(), self._alone[-1].flatten()
        size = min(len(first), len(last))
        return relative_error(first[:size], last[:size], self._scale)

    def differences(self, batch: Inputs, rows: Sequence[int] | None = None) -> list[float]:
        """For each row of a padded batch, its relative error against the row alone; infinite if the batch fails.

        Args:
            rows: Which rows the batch holds, if not all of them in order.
        """
        rows = range(len(self._alone)) if rows is None else rows
        masks = batch["attention_mask"].reshape(len(rows), -1).bool()
        try:
            answers = self._answer(batch)
            return [self._error(answer, mask, row) for answer, mask, row in zip(answers, masks, rows, strict=True)]
        except torch.OutOfMemoryError:
            raise
        except Exception:
            return [math.inf] * len(rows)

    def _error(self, answer: torch.Tensor, mask: torch.Tensor, row: int) -> float:
        expected = self._alone[row]
        if self._added_columns is not None:
            real = torch.cat([mask.new_ones(self._added_columns), mask])
            answer = answer[: len(real)][real.to(answer.device)]
        elif answer.shape != expected.shape:  # The model pools neighbouring tokens.
            answer = answer[: len(expected)]
        return relative_error(answer, expected, self._scale)

    def _answer(self, inputs: Inputs) -> torch.Tensor:
        """Every run starts from the same switches and random state, so only the inputs can make a difference."""
        try:
            with random_state_kept(self._device):
                answer = answer_in(self._run({name: values.to(self._device) for name, values in inputs.items()}))
        finally:
            self._switches.restore()
        return comparable(answer)


@contextlib.contextmanager
def compared(model: Any, rows: Sequence[Inputs], run: Callable[[Inputs], Any] | None = None) -> Iterator[Comparison]:
    """Run each row alone, and then compare batches with that. The model is left as it was.

        with compared(model, [tokenizer([text], return_tensors="pt") for text in texts]) as comparison:
            comparison.differences(tokenizer(texts, padding=True, return_tensors="pt"))  # [0.16, 0.0]

    Args:
        rows: Batches of one row each, of at least two different lengths.
        run: From inputs to the model's output. By default the model is called with them.
    """
    with on_trial(model) as switches, unnoticed():
        yield Comparison(model, run or (lambda inputs: model(**inputs)), rows, switches)


def answer_in(output: Any) -> torch.Tensor:
    """The part of an output that is the model's answer: its logits, or else the first tensor with a batch axis."""
    if isinstance(output, Mapping):
        if "start_logits" in output:
            return torch.stack([output["start_logits"], output["end_logits"]], -1)
        output = [output["logits"]] if "logits" in output else list(output.values())
    for part in output if isinstance(output, list | tuple) else [output]:
        if torch.is_tensor(part) and part.ndim:
            return part
    raise TypeError("The model's output holds no tensor with a batch axis.")


def comparable(answer: torch.Tensor) -> torch.Tensor:
    """An answer in float32, with a sample of each token's features, and without masked logits."""
    if answer.ndim > 2:
        answer = answer[..., :: math.ceil(answer.shape[-1] / _MOST_FEATURES)]
    return answer.float().masked_fill(answer < _MASKED, 0)


def tolerance_for(device: torch.device, dtypes: set[torch.dtype], values: int) -> float:
    """The largest relative error that rounding explains in so many values, from layers that gave out these dtypes."""
    if any(dtype.itemsize < 4 for dtype in dtypes):
        return TOLERANCE_IN_HALF_PRECISION * (3 if values < _FEW_VALUES else 1)
    return _TOLERANCE_ON_A_CPU if device.type == "cpu" else TOLERANCE


@contextlib.contextmanager
def dtypes_seen(model: Any) -> Iterator[set[torch.dtype]]:
    """The dtypes that layers give out. Weights do not tell: accelerate and FSDP cast inside `forward`."""
    dtypes: set[torch.dtype] = set()

    def note(module: Any, args: Any, output: Any) -> None:
        if torch.is_tensor(output) and output.is_floating_point():
            dtypes.add(output.dtype)

    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            if not module._modules and not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_hook(note))
        yield dtypes
