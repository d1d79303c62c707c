"""Image files: measuring one without decoding it, opening it upright, and making one of an object."""

from __future__ import annotations

import io
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from hfpad.errors import HfpadError

_TURNED = (5, 6, 7, 8)  # the EXIF orientations that swap width and height
_ORIENTED_PNG = (b"eXIf", b"profile type exif", b"XML:com.adobe.xmp")
_RUN_BY_A_PROGRAM = ("EPS",)  # Pillow would hand such a file to Ghostscript.


def image_size(content: bytes) -> tuple[int, int]:
    """The width and height that `open_image` gives. It raises for a damaged file, as that would."""
    image = _opened(content)
    width, height = image.size
    if image.format in ("JPEG", "MPO"):
        image.draft("L", (1, 1))  # Only decoding shows damage, and at an eighth of the size that costs little.
        image.load()
        return (height, width) if image.getexif().get(ExifTags.Base.Orientation) in _TURNED else (width, height)
    if image.format == "PNG" and not any(mark in content for mark in _ORIENTED_PNG):
        image.verify()  # the checksums
        return width, height
    return open_image(content).size


def open_image(content: bytes) -> Image.Image:
    """An image as a viewer shows it: turned as its EXIF data says, and with 8 bits to a channel."""
    image = _opened(content)
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I;16"):  # Converting it to RGB would turn all that is over 255 white.
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image


def image_file(value: Any) -> bytes:
    """A lossless file of a Pillow image, or of an array with its channels first or last."""
    image = ImageOps.exif_transpose(value) if isinstance(value, Image.Image) else Image.fromarray(_pixels(value))
    if image.mode not in ("1", "L", "LA", "I;16", "P", "RGB", "RGBA"):
        image = image.convert("RGB")
    image.save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def blank_image(size: tuple[int, ...]) -> Image.Image:
    width, height = size
    return Image.new("RGB", (width, height))


def _opened(content: bytes) -> Image.Image:
    Image.init()
    return Image.open(io.BytesIO(content), formats=[name for name in Image.ID if name not in _RUN_BY_A_PROGRAM])


def _pixels(value: Any) -> Any:
    pixels = np.asarray(value)
    if pixels.ndim == 3 and pixels.shape[-1] not in (1, 3, 4):
        pixels = np.moveaxis(pixels, 0, -1)
    if pixels.dtype.kind not in "biuf" or not pixels.size or pixels.shape[2:] not in ((), (1,), (3,), (4,)):
        raise HfpadError("it is no array of pixels")
    if pixels.dtype.kind in "bf" and pixels.max() <= 1:
        pixels = pixels * 255.0
    if pixels.ndim < 2 or not 0 <= pixels.min() <= pixels.max() <= 255:
        raise HfpadError("its values are not from 0 to 255, or from 0 to 1")
    return (pixels[..., 0] if pixels.shape[2:] == (1,) else pixels).round().astype(np.uint8)
