"""The images and clips that a processor and its model are tried on."""

from __future__ import annotations

from typing import Any

import numpy as np
from PIL import Image

from hfpad.media.stand_ins import sampling_rate

# Wide, tall, and large enough to be tiled. A processor that enlarges images makes few tiles of a narrow one.
_IMAGE_SIZES = ((448, 112), (100, 400), (1100, 700))
_CLIP_SECONDS = (1.3, 0.9, 3.1)


def sample(processor: Any, kind: str, number: int) -> Any:
    """Noise, in one of three sizes."""
    random = np.random.default_rng(number)
    if kind == "audio":
        return random.uniform(-0.5, 0.5, int(_CLIP_SECONDS[number] * sampling_rate(processor))).astype(np.float32)
    width, height = _IMAGE_SIZES[number]
    return Image.fromarray(random.integers(0, 256, (height, width, 3), np.uint8))
