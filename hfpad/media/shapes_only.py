"""An image processor that works out shapes, and computes no pixel.

The tokens of an image depend only on its size, through the family's own arithmetic. That is run as it is, over a
backend whose resizing, rescaling and normalising do nothing.
"""

from __future__ import annotations

import copy
from functools import cache
from typing import Any

import numpy as np
import torch
from transformers.image_processing_backends import PilBackend, TorchvisionBackend

_LARGE = 2**16  # No processor reads the values of a larger array to write its text.


def without_pixels(image_processor: Any, *, pads: bool) -> Any | None:
    """A copy that gives blank arrays of the right shapes. None for one that has another backend than transformers'.

    Args:
        pads: False also leaves out the padding between images, of which a single image has none.
    """
    kind: type = type(image_processor)
    backend = next((base for base in (PilBackend, TorchvisionBackend) if issubclass(kind, base)), None)
    if backend is None or kind is backend:
        return None
    twin = copy.copy(image_processor)
    twin.__class__ = _class_without_pixels(kind, backend)
    if not pads:
        twin.do_pad = False
    return twin


@cache
def _class_without_pixels(kind: type, backend: type[Any]) -> type:
    class Blank(backend):
        def resize(self, image: Any, size: Any, *args: Any, **options: Any) -> Any:
            if not (size.height and size.width) or size.shortest_edge or size.max_height:
                return super().resize(image, size, *args, **options)
            return _broadcast(image, (*image.shape[:-2], size.height, size.width))

        def rescale(self, image: Any, *args: Any, **options: Any) -> Any:
            return image

        normalize = rescale_and_normalize = rescale

    return type(kind.__name__, (kind, Blank), {})  # The family's own overrides come first, and call on to these.


def hollow(value: Any) -> Any:
    """A large array as one of its shape that takes no memory, at any depth of lists. Anything else stays as it is."""
    if isinstance(value, list):
        return [*map(hollow, value)]
    is_array = isinstance(value, np.ndarray | torch.Tensor)
    return _broadcast(value, value.shape) if is_array and np.prod(value.shape) > _LARGE else value


def _broadcast(like: Any, shape: tuple[int, ...]) -> Any:
    first = like[(0,) * like.ndim]
    return first.clone().expand(shape) if torch.is_tensor(like) else np.broadcast_to(first, shape)
