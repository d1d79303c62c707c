"""How far two answers of a model differ, and whether rounding explains it.

In 16 bits no fixed tolerance will do. Rounding moves one model's answers by 0.1% and another's by 15%, while a dropped
mask may move them by 10%. So the noise is measured: the reference runs again with its matrix products rounded the
other way at random, as another kernel or batch shape would round them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import cycle, islice
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

FLOAT32_TOLERANCE = 3e-4  # A wrong position makes about 1, and rounding in float32 about 1e-6.
_TF32_TOLERANCE = 5e-3  # Other devices than a CPU may multiply float32 with fewer bits.
_MARGIN = 3  # On pretrained models a right kernel differs by up to twice the noise.
_DRAWS = 6  # of the noise, at most. One says little about a head with a single logit.
_MOST_FEATURES = 2048  # Of a large vocabulary, a sample is enough.
_MASKED = -1e4  # A logit below this stands for minus infinity, and would drown all others.
_PRODUCTS = {"linear", "addmm", "matmul", "bmm", "baddbmm", "einsum", "conv1d", "scaled_dot_product_attention"}


class Comparison:
    """Reference answers, to compare others with. Make it with `ModelProbe.compare`, and use it in the same trial.

    Args:
        runs: Each computes one row's answer, with no batch axis.
        words: The size of the vocabulary. An answer that wide is compared as log-probabilities, since a constant in a
            token's logits means nothing, and GPT-2's is about -100.

    Attributes:
        tops: For each row, its top predictions.
        noise: The largest difference that rounding has made in the draws so far.
        floor: The difference that float32 explains.
    """

    def __init__(self, runs: Sequence[Callable[[], torch.Tensor]], words: int | None) -> None:
        self.runs, self._words = runs, words
        answers = [run() for run in runs]
        self.expected = [self._consumed(answer) for answer in answers]
        self.tops = [answer.argmax(-1) for answer in answers]
        values = torch.cat([answer.flatten() for answer in self.expected])
        self._scale = max(_rms(values - values.mean() if answers[0].shape[-1] == words else values), 1e-30)
        if not values.isfinite().all():
            raise FloatingPointError("It gives NaN or infinity for a row alone.")
        self.floor = FLOAT32_TOLERANCE if values.device.type == "cpu" else _TF32_TOLERANCE
        self.noise, self._draws = 0.0, self._draw_noise()

    def difference(self, answer: torch.Tensor, row: int = 0, tokens: int | None = None) -> float:
        """The root mean square of an answer's error, or that of its first `tokens`, over that of the references."""
        expected = self.expected[row][:tokens]
        error = self._consumed(answer[:tokens]) - expected
        if expected.ndim > 1 and answer.shape[-1] != self._words:  # States: a token's error counts by its own size.
            error = error / (expected.square().mean(-1, keepdim=True).sqrt() / self._scale).clamp(min=1)
        return math.inf if error.isnan().any() else _rms(error) / self._scale

    def worst(self, answers: Sequence[torch.Tensor]) -> float:
        """The largest difference among answers for all the rows."""
        return max(self.difference(answer, row) for answer, row in zip(answers, range(len(self.runs)), strict=True))

    def is_rounding(self, difference: float) -> bool:
        """Whether rounding explains a difference. The noise is drawn only as often as it takes to tell."""
        while difference > max(self.floor, _MARGIN * self.noise):
            if difference == math.inf or (noise := next(self._draws, None)) is None:
                return False
            self.noise = max(self.noise, noise)
        return True

    def measure_noise(self) -> None:
        """Take all draws at once, for a model that is about to be changed."""
        self.noise = max([self.noise, *self._draws])

    @property
    def spread(self) -> float:
        """How far the first and last rows' answers lie apart. A head of zeros has none, and hides every fault."""
        first, last = self.expected[0].flatten(), self.expected[-1].flatten()
        return _rms(first[: len(last)] - last[: len(first)]) / self._scale

    def _draw_noise(self) -> Iterator[float]:
        rounding = RandomRounding()
        for row, run in islice(cycle(enumerate(self.runs)), _DRAWS):
            with rounding:
                answer = run()
            if not rounding.generators:  # No product had fewer than 32 bits.
                return
            noise = self.difference(answer, row)
            # A few values may all come out as before, though each can be one step of its dtype away.
            yield max(noise if noise < math.inf else 0, torch.finfo(answer.dtype).eps / _MARGIN)

    def _consumed(self, answer: torch.Tensor) -> torch.Tensor:
        answer = answer.detach().float()
        sample = answer[..., :: math.ceil(answer.shape[-1] / _MOST_FEATURES)]
        constant = answer.logsumexp(-1, keepdim=True) if answer.shape[-1] == self._words else 0
        return (sample - constant).masked_fill(sample < _MASKED, 0)


class RandomRounding(TorchFunctionMode):
    """Rounds each 16-bit product up or down at random. Unlike a hook, it acts only in its own thread."""

    def __init__(self) -> None:
        super().__init__()
        self.generators: dict[torch.device, torch.Generator] = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if getattr(function, "__name__", "") not in _PRODUCTS or not result.is_floating_point() or result.itemsize > 2:
            return result
        generator = self.generators.setdefault(result.device, torch.Generator(result.device).manual_seed(0))
        shake = torch.rand(result.shape, generator=generator, device=result.device) - 0.5
        return (result * (1 + torch.finfo(result.dtype).eps * shake)).to(result.dtype)


def _rms(values: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(values)) / max(values.numel(), 1) ** 0.5
