"""Encoded pictures to upright Pillow images."""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from feedline.protocol.errors import FeedlineError
from feedline.protocol.extras import need


@contextmanager
def _decoding() -> Iterator[None]:
    unidentified = need("PIL", "images").UnidentifiedImageError
    try:
        yield
    except unidentified:
        raise FeedlineError("the picture is damaged, or in no format that Pillow knows") from None
    except Exception as error:  # Pillow's plugins raise OSError, SyntaxError, ValueError and more.
        raise FeedlineError(f"the picture can't be decoded: {error}") from None


def open_upright(data: bytes) -> Any:
    """Decode `data` in the mode that it was saved in, turned as its EXIF tag says."""
    if not data:
        raise FeedlineError("the picture is empty (0 bytes)")
    images, operations = need("PIL.Image", "images"), need("PIL.ImageOps", "images")
    with _decoding():
        picture = images.open(io.BytesIO(data))
        picture.load()
        operations.exif_transpose(picture, in_place=True)
    return picture


def in_mode(picture: Any, mode: str) -> Any:
    """Convert a Pillow image to an 8-bit mode. 16-bit grey is scaled, where Pillow would clip it to white."""
    if picture.mode.startswith("I"):
        scaled = (np.asarray(picture).clip(0, 65535).astype(np.uint32) + 128) // 257
        picture = need("PIL.Image", "images").fromarray(scaled.astype(np.uint8))
    elif picture.mode == "P" and "transparency" in picture.info:
        picture = picture.convert("RGBA")  # Straight to RGB, Pillow warns.
    return picture if picture.mode == mode else picture.convert(mode)
