"""One view of the forms that a picture arrives in: encoded bytes, a Pillow image or an array."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from feedline.producer.image.boxes import Box, Pixels, Size
from feedline.producer.image.decoding import in_mode, open_upright
from feedline.producer.image.jpeg import read_header
from feedline.producer.image.resample import resized
from feedline.protocol.errors import ShapeError

ENCODED = (bytes, bytearray, memoryview)
CODED_COLOURS = {"1": "L", "P": "RGB", "PA": "RGBA", "CMYK": "RGB", "YCbCr": "RGB"}  # Pillow modes to plain ones.


def is_pillow(value: Any) -> bool:
    return "PIL.Image" in sys.modules and isinstance(value, sys.modules["PIL.Image"].Image)


def is_picture(value: Any) -> bool:
    return isinstance(value, ENCODED) or is_pillow(value) or getattr(value, "ndim", 0) >= 2


def stored_values(value: Any) -> Pixels:
    """A picture's own numbers, such as a palette's indices, with two axes or three as it has them."""
    if not is_picture(value):
        raise ShapeError(
            f"expected a picture (encoded bytes, a PIL image or an array of 2 or 3 axes), not {value!r:.80}. "
            "Choose the picture's field with .map(step, field=...); fl.read_files reads files by their paths."
        )
    values = np.asarray(open_upright(bytes(value)) if isinstance(value, ENCODED) else value)
    if values.ndim > 3 or not values.size or values.dtype.kind not in "buif":
        raise ShapeError(
            f"expected one picture of numbers, height × width × channel, not {values.dtype} of shape {values.shape}. "
            "Image steps go before .batch()."
        )
    if values.dtype == bool:
        return np.not_equal(values.view(np.uint8), 0)  # Pillow stores True as 255.
    return values.astype(values.dtype.newbyteorder("="), copy=False)


def _channels_last(value: Any) -> Pixels:
    if is_pillow(value) and value.mode in CODED_COLOURS:
        value = in_mode(value, CODED_COLOURS[value.mode])
    pixels = np.atleast_3d(stored_values(value))
    if pixels.shape[0] in (1, 3) and pixels.shape[2] > 4:
        raise ShapeError(
            f"a picture of shape {pixels.shape} seems to have its channels first. Image steps take height × width × "
            "channel: transpose it, or give channels_first=True to the last step only."
        )
    return pixels.astype(np.uint8) * np.uint8(255) if pixels.dtype == bool else pixels


class Picture:
    """An image whose size is known. A JPEG is decoded only once it is known which part is wanted."""

    def __init__(self, value: Any) -> None:
        self._jpeg = read_header(bytes(value)) if isinstance(value, ENCODED) else None
        self._value = value
        self._pixels: Pixels | None = None
        self.size: Size = self._jpeg.size if self._jpeg else self._decoded().shape[:2]

    def _decoded(self) -> Pixels:
        if self._pixels is None:
            value = self._value
            self._pixels = _channels_last(
                in_mode(open_upright(bytes(value)), "RGB") if isinstance(value, ENCODED) else value
            )
        return self._pixels

    def region(self, box: Box, size: Size, interpolation: str = "bilinear") -> Pixels:
        if self._jpeg and interpolation == "nearest" and box.size != size:
            return resized(self.region(box, box.size), size, interpolation)
        pixels = self._jpeg.region(box, size, interpolation) if self._jpeg else None
        return resized(box.of(self._decoded()), size, interpolation) if pixels is None else pixels

    def whole(self) -> Pixels:
        return self.region(Box(0, 0, *self.size), self.size)
