"""Resizing and warping of arrays, of any dtype and number of channels."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from feedline.producer.image.boxes import Pixels, Size
from feedline.protocol.extras import need

FILTERS = {"bilinear": "bilinear", "bicubic": "catmull_rom", "lanczos": "lanczos3"}  # Pillow's names to the resizer's.
INTERPOLATIONS = (*FILTERS, "nearest")

_per_thread = threading.local()  # A resizer keeps scratch memory.


def _in_fours(pixels: Pixels, work: Callable[[Pixels, slice], Pixels]) -> Pixels:
    """Apply `work` to four channels at a time, the most that the libraries take."""
    groups = [slice(first, first + 4) for first in range(0, pixels.shape[2], 4)]
    parts = [np.atleast_3d(work(pixels[..., group], group)) for group in groups]
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=2)


def _interpolated(pixels: Pixels, work: Callable[[Pixels, slice], Pixels]) -> Pixels:
    """Apply `work` to uint8 as it is and to the rest as float32, keeping the dtype."""
    if pixels.dtype == np.uint8:
        return _in_fours(pixels, work)
    return to_dtype(_in_fours(pixels.astype(np.float32, copy=False), work), pixels.dtype)


def to_dtype(values: Pixels, dtype: np.dtype[Any]) -> Pixels:
    if dtype.kind in "iu":
        values = np.rint(values, dtype=np.float64).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return values.astype(dtype, copy=False)


def resized(pixels: Pixels, size: Size, interpolation: str, window: tuple[float, ...] | None = None) -> Pixels:
    """Resize with Pillow's filters, which widen as a picture shrinks so that it doesn't alias.

    `window` is the part to use, as (left, top, width, height) in fractions of a pixel.
    """
    if window is None and pixels.shape[:2] == size:
        return pixels
    if interpolation == "nearest":
        rows, columns = ((2 * np.arange(new) + 1) * old // (2 * new) for old, new in zip(pixels.shape, size))
        picked: Pixels = pixels.take(rows, axis=0).take(columns, axis=1)
        return picked

    if pixels.dtype == np.uint8 and pixels.shape[2] <= 4:
        return _convolved(pixels, size, interpolation, window)
    return _interpolated(pixels, lambda part, _: _convolved(part, size, interpolation, window))


def _convolved(pixels: Pixels, size: Size, interpolation: str, window: tuple[float, ...] | None) -> Pixels:
    height, width, channels = pixels.shape
    library, kind, options = _resizing(pixels.dtype, channels, interpolation)
    if window:
        options = options.copy()
        options.crop_box = library.CropBox(*window)
    if not hasattr(_per_thread, "resizer"):
        _per_thread.resizer = library.Resizer()
    target = library.ImageData(size[1], size[0], kind)
    _per_thread.resizer.resize(library.ImageData(width, height, kind, pixels.tobytes()), target, options)
    return np.ndarray((*size, channels), pixels.dtype, target.get_buffer())


@functools.cache
def _resizing(dtype: np.dtype[Any], channels: int, interpolation: str) -> tuple[Any, Any, Any]:
    """The library, its name for such pixels, and its options."""
    library = need("cykooz_resizer", "images")
    kind = library.PixelType[("U8" if dtype == np.uint8 else "F32") + (f"x{channels}" if channels > 1 else "")]
    algorithm = library.ResizeAlg.convolution(library.FilterType[FILTERS[interpolation]])
    return library, kind, library.ResizeOptions(algorithm, use_alpha=False)


def _moved(pixels: Pixels, work: Callable[[Pixels, slice], Pixels]) -> Pixels:
    """Apply `work`, which only moves pixels, to their bytes: every dtype then keeps its exact values."""
    return _in_fours(np.ascontiguousarray(pixels).view(np.uint8), work).view(pixels.dtype)


def flipped(pixels: Pixels, *, vertical: bool) -> Pixels:
    cv2 = need("cv2", "images")  # NumPy takes many times as long to copy a mirrored view.
    return _moved(pixels, lambda part, _: cv2.flip(part, 0 if vertical else 1))


def transposed(pixels: Pixels) -> Pixels:
    cv2 = need("cv2", "images")
    return _moved(pixels, lambda part, _: cv2.transpose(part))


def warped(pixels: Pixels, matrix: Pixels, fill: Pixels, *, nearest: bool) -> Pixels:
    """Move pixel centres by the 3×3 `matrix`. `fill` has a value for each channel, in the pixels' dtype."""
    cv2 = need("cv2", "images")
    affine = np.array_equal(matrix[2], (0, 0, 1))
    move, coefficients = (cv2.warpAffine, matrix[:2]) if affine else (cv2.warpPerspective, matrix)
    flags, border = (cv2.INTER_NEAREST, fill.view(np.uint8)) if nearest else (cv2.INTER_LINEAR, fill)

    def work(part: Pixels, channels: slice) -> Any:
        return move(part, coefficients, part.shape[1::-1], flags=flags, borderValue=border[channels].tolist())

    return _moved(pixels, work) if nearest else _interpolated(pixels, work)
