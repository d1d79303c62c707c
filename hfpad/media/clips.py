"""Audio files: reading one as mono samples at a processor's rate, and making one of an array."""

from __future__ import annotations

import io
import math
from typing import Any

import numpy as np
import soundfile
import soxr

from hfpad.arrays.ragged import Array
from hfpad.errors import HfpadError


def open_clip(content: bytes, rate: int) -> Array:
    """The samples that transformers would load."""
    channels, own_rate = soundfile.read(io.BytesIO(content), dtype="float32", always_2d=True)
    if not len(channels) or not np.isfinite(channels).all():
        raise HfpadError("it has no samples, or some that are not numbers")
    samples = channels.mean(1)
    if own_rate == rate:
        return samples
    count, resampled = math.ceil(len(samples) * rate / own_rate), soxr.resample(samples, own_rate, rate)
    return np.pad(resampled, (0, max(count - len(resampled), 0)))[:count]


def clip_file(value: Any, rate: int) -> bytes:
    """A lossless file of samples, with any channels first or last. Whole numbers are 16-bit PCM."""
    samples = np.asarray(value)
    if samples.dtype.kind not in "if" or samples.ndim not in (1, 2):
        raise HfpadError("it is no array of samples")
    if samples.dtype.kind == "i":
        if np.abs(samples.astype(np.int64)).max(initial=0) > 2**15:
            raise HfpadError("its samples are whole numbers of more than 16 bits")
        samples = samples / 2**15
    if samples.ndim == 2 and samples.shape[0] < samples.shape[1]:
        samples = samples.T
    soundfile.write(file := io.BytesIO(), samples.astype(np.float32), int(rate), "FLOAT", format="AU")
    return file.getvalue()
